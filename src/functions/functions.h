/*
 * functions.h
 *	  What the SQL functions of the extension share.
 *
 * The SQL functions are thin: each checks its arguments, calls another subsystem, and turns the result into rows. Most
 * return a set, which they build one column at a time:
 *
 *	Rows rows = BeginRows(fcinfo);
 *
 *	AddText(&rows, "tsc");
 *	AddNumeric(&rows, 7.25, 2);
 *	EndRow(&rows);
 *	return (Datum) 0;
 *
 * The sections below are for the files that export something to other C files. These files have only SQL functions:
 *
 *	compare.c         pg_tsc_compare
 *	cycles.c          pg_tsc_cycles, pg_tsc_cycles_to_seconds, pg_tsc_check_cpus
 *	flamegraph.c      the aggregate pg_tsc_flamegraph
 *	history_calls.c   pg_tsc_calls, pg_tsc_latency, pg_tsc_slowest
 *	history_causes.c  pg_tsc_blockers, pg_tsc_changes
 *	history_load.c    pg_tsc_load, pg_tsc_top_by
 *	history_trees.c   pg_tsc_history, pg_tsc_history_nodes, pg_tsc_history_stacks
 *	profile.c         pg_tsc_profile and its variants, pg_tsc_stacks, pg_tsc_activity
 *	status.c          pg_tsc_status
 *	timeline.c        pg_tsc_timeline
 *
 * A backend that still has an older library loaded can only report which symbol it failed to find. The suffix
 * "_needs_..._reconnect_or_restart" of the C names puts the remedy into that error message.
 */
#ifndef TSC_FUNCTIONS_H
#define TSC_FUNCTIONS_H

#include "fmgr.h"
#include "funcapi.h"
#include "nodes/pg_list.h"
#include "nodes/plannodes.h"

#include "clock/diagnose.h"
#include "timing/state.h"
#include "output/output.h"

/*
 * rows.c: returning rows from a set-returning function, one column at a time.
 */

#define MAX_COLUMNS 17

/* A function's result set, and the row that is being built. */
typedef struct Rows
{
	ReturnSetInfo *set;
	MemoryContext scratch; /* for one row's allocations; created by the first BeginRow */
	MemoryContext caller;  /* the context to return to after the row; NULL unless BeginRow began it */
	int column;			   /* the number of columns added so far */
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Rows;

/* Begins the result of a function that is declared with named columns. */
extern Rows BeginRows(FunctionCallInfo fcinfo);

/* Begins the result of a function that returns SETOF text. */
extern Rows BeginTextRows(FunctionCallInfo fcinfo);

/*
 * Checks for interrupts, and switches to a memory context that EndRow or ClearRow will reset. Calling this is
 * optional, and is worthwhile for a function that returns many rows.
 */
extern void BeginRow(Rows *rows);

/* Discards the row that is being built. */
extern void ClearRow(Rows *rows);

/* Each of these adds the next column of the row, except that AddNulls adds "count" columns. */
extern void AddValue(Rows *rows, Datum value);
extern void AddValueIf(Rows *rows, bool is_known, Datum value); /* NULL unless is_known */
extern void AddNulls(Rows *rows, int count);
extern void AddText(Rows *rows, const char *text);				/* NULL for a null pointer */
extern void AddNumeric(Rows *rows, double value, int decimals); /* NULL unless the value is finite */
extern void AddBar(Rows *rows, double fraction);				/* text: a bar of '#', full at 1 */
extern void AddFigure(Rows *rows, Figure figure);				/* numeric */
extern void AddMilliseconds(Rows *rows, int64 us);				/* numeric */
extern void AddCount(Rows *rows, int64 count);					/* bigint; NULL for NO_COUNT */
extern void AddWaits(Rows *rows, const ViewLine *line);			/* jsonb; NULL if the waits are unknown */

static inline void
AddBigint(Rows *rows, int64 value)
{
	AddValue(rows, Int64GetDatum(value));
}

/* Adds the row to the result. Raises an error if the SQL declaration has a different number of columns. */
extern void EndRow(Rows *rows);

/* Adds a whole row of one text column. "rows" is a Rows *, so that this function can be a StackReceiver. */
extern void AddTextRow(const char *text, void *rows);

/*
 * clocks.c: pg_test_timing, pg_tsc_clocks and pg_tsc_samples, and the checks of their arguments.
 *
 * "index" is the number of an argument, from 0. An invalid argument raises an error.
 */

/* Takes an argument in seconds, and returns nanoseconds. */
extern int64 GetDurationArg(FunctionCallInfo fcinfo, int index);

/* Returns an argument from 1 to "limit". "name" says what is counted, for the error message. */
extern int GetCountArg(FunctionCallInfo fcinfo, int index, const char *name, int limit);

/* Returns the clock that an argument names. NULL means the clock that the current timing mode reads. */
extern ClockKind GetClockArg(FunctionCallInfo fcinfo, int index);

/*
 * Returns the clock that a timing mode reads on this machine. For "off", it is the clock that PostgreSQL itself reads.
 */
extern ClockKind ClockOfMode(TimingMode mode);

/*
 * trial.c: planning a user's statement, and timing runs of it that are rolled back. For pg_tsc_compare.
 */

/* The caller sets the first two fields, and zeroes the others. */
typedef struct Trial
{
	const char *text;
	bool allow_writes;
	const char *writes_hint; /* the errhint for a write that is refused */
	PlannedStmt *plan;
	double node_calls; /* calls of plan nodes per process, in the last instrumented run */
} Trial;

/* Plans the statement and calls "body", which may call RunTrial any number of times. All is rolled back afterwards. */
extern void WithTrial(Trial *trial, void (*body)(Trial *trial, void *arg), void *arg);

/*
 * Runs the statement once and rolls it back. Returns what EXPLAIN would call the execution time, and how long this
 * backend waited for a CPU meanwhile.
 */
extern RunTime RunTrial(Trial *trial, TimingMode mode, int instrument_options);

/*
 * history_arguments.c: the steps that every reader of the history takes.
 */

#define WORKER_IS_ABSENT "the sampler's background worker is not running"

/*
 * Raises an error if the server keeps no history. Also keeps this statement from replacing the session's last profile.
 */
extern void RequireHistory(void);

/*
 * Waits until the history has been loaded from its file. Then asks the history worker to collect the latest counts and
 * to carry out any reset, or warns that the worker is not running.
 */
extern void AskWorkerOrWarn(void);

/* Calls RequireHistory and AskWorkerOrWarn. */
extern void BeginReadingHistory(void);

/*
 * Reads the arguments "since", which has the number "first", and "until", which follows it. NULL stands for an open
 * end, and becomes DT_NOBEGIN or DT_NOEND.
 */
extern void GetWindowArguments(FunctionCallInfo fcinfo, int first, TimestampTz *since, TimestampTz *until);

/*
 * Calls GetWindowArguments and BeginReadingHistory, and returns a Window (history/window.h): a private copy of the
 * history between the two times. "options" are those of ReadWindow.
 */
extern const Window *ReadWindowOfArguments(FunctionCallInfo fcinfo, int first, uint32 options);

/*
 * The arguments since, until and step, which must be a function's first three, and their window. Such a function cuts
 * the window into "periods" of the length "step". Time is counted in buckets of 10 seconds.
 */
typedef struct Periods
{
	const Window *window;
	TimestampTz since;
	TimestampTz until;
	int64 buckets; /* the length of a period; 0 if "step" is NULL */
} Periods;

/* Raises an error if the step is not valid, or would give too many periods. */
extern Periods ReadPeriodsOfArguments(FunctionCallInfo fcinfo, uint32 options);

/*
 * The history keeps older times in longer intervals, which are also called steps. Raises a NOTICE if a period is not a
 * multiple of the window's longest such interval. "effect" ends the message, and says what that does to the result.
 */
extern void MentionLongSteps(const Periods *periods, const char *effect);

/* Adds the column "time": the start of the period at this bucket, or of the whole window if "step" was NULL. */
extern void AddPeriodsStart(Rows *rows, const Periods *periods, int64 bucket);

/* Adds the columns statementid and queryid of a top-level statement. */
extern void AddStatementIds(Rows *rows, const Window *window, uint32 statement);

/* Adds a float8, rounded to microseconds. */
extern void AddSeconds(Rows *rows, double us);

/* The width to which labels are cut in the columns "chiefly" and "why". */
#define LABEL_COLUMNS 40

/*
 * history.c: the functions about the history as a whole.
 */

/* For pg_tsc_status: returns "yes" if this session is recorded in the history, or else the reason why not. */
extern const char *DescribeHistory(void);

/*
 * preload.c: how the library was loaded, and whether new connections will load it.
 */

/* For _PG_init. Remembers what is loading the library, for HowLoaded. */
extern void NoteHowLoaded(void);

/* Returns the name of the setting that loaded the library, or words that say that the session itself did. */
extern const char *HowLoaded(void);

/*
 * Returns advice as SQL with comments, or NULL if none is needed. It says how to make new connections load the library,
 * or how to raise max_worker_processes if the background worker could not be registered.
 */
extern char *PreloadAdvice(void);

/*
 * other_backend.c: finding out what another backend is running, if the current user may see it.
 */

typedef enum ReadResult
{
	FOUND_STATEMENT,
	FOUND_NO_BACKEND,
	FOUND_NO_STATEMENT,
	FOUND_NO_RIGHTS,
	FOUND_UNSTABLE_SLOT, /* the backend's profile kept changing while we tried to copy it */
} ReadResult;

typedef struct BackendProfile
{
	ReadResult result;
	const Record *record; /* the statement's tree of times; NULL unless the result is FOUND_STATEMENT */
	uint32 wait_event;	  /* what the backend is waiting for, or 0 */
	bool is_blocked;	  /* the backend or one of its parallel workers is waiting for a lock */
	int32 blocker;		  /* who holds the lock that the backend itself waits for; NO_BLOCKER until that is known */
} BackendProfile;

/* Raises an error if the library has no shared memory. Call this before ListBusyBackends or ReadBackendProfile. */
extern void RequireProfileSlots(void);

/* Returns the sorted pids of the backends that may have a statement to show, without ours and parallel workers'. */
extern List *ListBusyBackends(void);

/* Returns the profile so far of the statement that a backend is running, or the reason why there is none. */
extern BackendProfile ReadBackendProfile(int pid);

/* Does pg_stat_activity show this backend as idle, in a transaction or not? */
extern bool IsIdle(int pid);

/* Returns the result of pg_blocking_pids() as text for a note, or NULL if nothing blocks the backend. */
extern char *ListBlockers(int pid);

#endif
