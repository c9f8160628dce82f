/*
 * statement.h
 *	  Which record and which entry a statement's time goes to.
 */
#ifndef TSC_STATEMENT_H
#define TSC_STATEMENT_H

#include "executor/state.h"
#include "profile/history.h"

/* One statement of a source text that may hold several. */
typedef struct StatementText
{
	const char *source;
	const char *start;
	int length;
	bool first_in_message; /* a client sent it, and the statement's start timestamp is its own */
} StatementText;

extern StatementText CutStatement(const char *source, int location, int length);
extern StatementText CutPlannedStatement(const Frame *frame, const char *source, int location, int length);
extern bool IsClientText(const char *source);
extern bool IsFirstStatement(const StatementText *text);
extern void NoteParsed(const char *source, const Query *query);

extern bool PlaceStatement(Frame *frame, const StatementText *text, StatementKey *key, bool may_begin);
extern int32 EnsureStartUp(const Frame *frame, const StatementKey *key);
extern void StopExpecting(const Record *record);

extern void ResumeStatement(Record *record, int64 now_ns);
extern void PauseStatement(const Frame *frame, Outcome outcome);
extern void EndStatement(Record *record, bool finished);
extern void NoteReader(void);

static inline bool
ProfilingIsOn(void)
{
	return profile_scope != PROFILE_OFF && timing_mode != MODE_OFF;
}

#endif
