/*
 * statement.h
 *	  Which record and which row a statement's time goes to.
 */
#ifndef TSC_STATEMENT_H
#define TSC_STATEMENT_H

#include "profile/session.h"
#include "profile/source.h"

/* Where a statement stands. */
typedef struct Place
{
	Record *record;
	Row *caller; /* NULL if the record is not open, so that the statement is its top */
	Row *statement;
} Place;

/* The innermost utility statement, if it runs plans that are its own and no inner statements. */
typedef struct Carrier
{
	const char *source; /* those plans have this source text; NULL if there is no carrier */
	int depth;			/* and their frames this depth */
	Label *text;		/* NULL unless it is profiled, as is the next */
	Row *statement;
	bool explains_times;
} Carrier;

extern Carrier carrier __attribute__((visibility("hidden")));
extern bool IsCarried(const char *source);

/* "source" is NULL unless the statement is a client's, whose time so far is to count. */
extern Place PlaceTopStatement(Label *text, Oid role, const char *source, int location);
extern Row *PlaceInnerStatement(Record *record, const Row *parent, Label *text, Oid role, uint64 shape);

/* Only what stands in a function's source keeps its constants. */
extern Label *LabelInnerStatement(const Row *parent, StatementText text);
extern Row *EnsureStartUp(Record *record, const Row *statement, uint64 shape);

extern void StopExpecting(const Record *record);
extern bool IsExpected(const Record *record);

/* A portal has a copy of its client's text. */
static inline bool
IsClientText(const char *source)
{
	return IsSameSource(source, debug_query_string);
}

#endif
