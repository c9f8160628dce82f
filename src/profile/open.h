/*
 * open.h
 *	  The record whose clock is running. It runs only while a frame of the record is open.
 */
#ifndef TSC_OPEN_H
#define TSC_OPEN_H

#include "profile/statement.h"
#include "timing/frames.h"

extern Record *open_record __attribute__((visibility("hidden")));

/* Returns the row of the innermost call; NULL if no record is open, or nothing is profiled within that call. */
extern Row *FindCallerRow(void);

/* Enters a row's frame. If that opens the record, it must be done within GUARDED. */
extern Frame *EnterRow(const Place *place, Row *row, TimedQuery *query, TimingMode mode);

/* Says that a query will do no more. Its record ends, unless a utility statement or a rule has more. */
extern void EndStatement(Record *record, bool has_finished);

extern void RefreshWatchers(void);
extern void NoteReader(void);

/* For GUARDED: an error context callback, and what its catch does. */
extern void NoteWhereStopped(void *unused);
extern void NoteFailure(int depth, int sqlstate);

#endif
