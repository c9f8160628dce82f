/*
 * parsing.h
 *	  A client's statement before our first hook: parsing, and the locks that it takes.
 */
#ifndef TSC_PARSING_H
#define TSC_PARSING_H

#include "profile/record.h"

/* For the end of a client statement's parse analysis, which may be a message of its own and reach no other hook. */
extern void NoteSlowParse(const char *source);

/* Adds the time that the statement has taken so far, as far as it is not counted yet. Returns its microseconds. */
extern int64 AddTimeBeforeHook(Record *record, const char *source, int location, TimestampTz now);

/* For a lock wait that has begun in this message, and that no record has counted. */
extern bool HasUncountedLockWait(void);
extern int64 AddUncountedLockWait(Record *record, Label *label);

/* Returns when it began. */
extern TimestampTz LastLockWait(void);
extern void ForgetLockWait(void);

#endif
