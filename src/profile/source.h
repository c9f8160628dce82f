/*
 * source.h
 *	  A statement's own text, out of a source text that may hold several.
 */
#ifndef TSC_SOURCE_H
#define TSC_SOURCE_H

#include "nodes/parsenodes.h"

#include "profile/label.h"

/* Texts that begin with the same so many bytes are taken for copies, so that comparing takes constant time. */
#define COMPARED_BYTES 128

typedef struct StatementText
{
	const char *start;
	int length;
} StatementText;

extern void NoteParsed(const char *source, const Query *query, bool is_for_client);
extern StatementText CutStatement(const char *source, int location, int length);
extern bool IsFirstStatement(const char *source, int location);
extern bool IsLastStatement(const char *source, int location, int length);

/* Returns the key that LabelStatement gives a text. */
extern uint64 HashStatement(StatementText text);

/* A label lasts until the next call, unless it is retained. The second has no constants. */
extern Label *LabelStatement(StatementText text);
extern Label *LabelScrubbed(StatementText text);
extern void ForgetRecentLabels(void);

static inline bool
IsSameSource(const char *a, const char *b)
{
	return a && b && (a == b || strncmp(a, b, COMPARED_BYTES) == 0);
}

#endif
