/*
 * functions.h
 *	  Checking the arguments of SQL functions.
 */
#ifndef TSC_FUNCTIONS_H
#define TSC_FUNCTIONS_H

#include "fmgr.h"
#include "funcapi.h"
#include "nodes/pg_list.h"
#include "nodes/plannodes.h"

#include "clock/diagnose.h"
#include "history/window.h"
#include "profile/record.h"
#include "timing/state.h"
#include "output/output.h"

extern int64 GetDurationArg(FunctionCallInfo fcinfo, int index);
extern int GetCountArg(FunctionCallInfo fcinfo, int index, const char *name, int limit);
extern ClockKind ClockOfMode(TimingMode mode);
extern ClockKind GetClockArg(FunctionCallInfo fcinfo, int index);

/*
 * Returning rows from a set-returning function, one column at a time.
 */

#define MAX_COLUMNS 15

typedef struct Rows
{
	ReturnSetInfo *set;
	MemoryContext scratch; /* see BeginRow */
	MemoryContext caller;
	int column;
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Rows;

extern Rows BeginRows(FunctionCallInfo fcinfo);
extern Rows BeginTextRows(FunctionCallInfo fcinfo);

/* Optional. What is allocated from here on is freed when the row is ended or cleared. */
extern void BeginRow(Rows *rows);
extern void ClearRow(Rows *rows);

extern void AddValue(Rows *rows, Datum value);
extern void AddValueIf(Rows *rows, bool is_known, Datum value);
extern void AddNulls(Rows *rows, int count);
extern void AddText(Rows *rows, const char *text);
extern void AddNumeric(Rows *rows, double value, int decimals);
extern void AddBar(Rows *rows, double fraction);
extern void AddMilliseconds(Rows *rows, int64 us);
extern void AddCount(Rows *rows, int64 count);
extern void AddWaits(Rows *rows, const ViewLine *line);
extern void EndRow(Rows *rows);

/* A whole row of one column. It is a StackReceiver. */
extern void AddTextRow(const char *text, void *rows);

static inline void
AddBigint(Rows *rows, int64 value)
{
	AddValue(rows, Int64GetDatum(value));
}

/*
 * Planning a user's statement, and running it without keeping anything.
 */

typedef struct Trial
{
	const char *text;
	bool allow_writes;
	const char *writes_hint; /* what this caller can do about a write that is refused */
	PlannedStmt *plan;
	double node_calls; /* per process, in the last instrumented run */
} Trial;

extern void WithTrial(Trial *trial, void (*body)(Trial *trial, void *arg), void *arg);
extern RunTime RunTrial(Trial *trial, TimingMode mode, int instrument_options);

/*
 * What the history's functions have in common.
 */

/* Raises an error if there is no history, warns if its worker is absent, and otherwise brings its counts up to date. */
extern void BeginReadingHistory(void);

/* Takes the number of the argument "since", which "until" follows. */
extern void GetWindowArguments(FunctionCallInfo fcinfo, int first, TimestampTz *since, TimestampTz *until);
extern const Window *ReadWindowOfArguments(FunctionCallInfo fcinfo, int first);

/* For the status. */
extern const char *DescribeHistory(void);

/*
 * How the library got here, and whether new connections will have it.
 */

extern void NoteHowLoaded(void);
extern const char *HowLoaded(void);
extern char *PreloadAdvice(void);

/*
 * Finding out what another backend is running, and whether the reader may know.
 */

typedef enum ReadResult
{
	FOUND_STATEMENT,
	FOUND_NO_BACKEND,
	FOUND_NO_STATEMENT,
	FOUND_NO_RIGHTS,
	FOUND_NO_PAUSE, /* its slot kept changing */
} ReadResult;

typedef struct BackendProfile
{
	ReadResult result;
	const Record *record; /* only if a statement was found */
	uint32 wait_event;
	bool is_blocked; /* it or one of its workers waits for a lock */
	int32 blocker;	 /* in its own wait, once that has lasted */
} BackendProfile;

/* Comes before the others. Raises an error without shared memory. */
extern void RequireProfileSlots(void);

/* The pids that may have something to show, in order, without this one and parallel workers. */
extern List *ListBusyBackends(void);

extern BackendProfile ReadBackendProfile(int pid);
extern bool IsIdle(int pid);

/* Returns a list for reading, or NULL. */
extern char *ListBlockers(int pid);

#endif
