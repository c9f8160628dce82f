/*
 * executions.h
 *	  The backend's side of the history's exact figures: how long each top-level statement took, and what it used.
 *
 * An execution lasts from core's timestamp of the client's message to the end of its handling. Over the extended
 * protocol it has several such parts, and the client's pauses between them do not count:
 *
 *	  Parse |--|    Bind |---|    Execute |----------|    Sync |--|      2 + 3 + 10 + 2
 *
 * A cursor, or a portal that is fetched in pieces, is one execution until its portal is dropped.
 *
 * When an execution has ended, the backend adds it to the EndedExecutions in its history slot (backend.h): to the
 * counts of its Call, which stands for the statement there, and to a "cell", which counts the executions of one Call in
 * one bin of latency. The history worker takes both by exchanging them with zero, which is why the backend's additions
 * are atomic. An execution of SLOW_CALL_US or more is also queued as a SlowExecution.
 */
#ifndef TSC_HISTORY_EXECUTIONS_H
#define TSC_HISTORY_EXECUTIONS_H

#include "port/pg_bitutils.h"

#include "shmem.h"
#include "statement/statement.h"

/* How many Calls a slot has; see backend.h. */
#define MAX_CALLS 2048

/* What is counted of a statement. These values are stored in the history's file. */
typedef enum CountKind
{
	COUNT_STARTED, /* executions of any statement or plan, as they start. All the others are of top-level statements */
	COUNT_ENDED,   /* executions, with or without an error */
	COUNT_US,	   /* how long those took */
	COUNT_MAX_US,

	/* As in pg_stat_statements, these five cover only the statement's run, and leave out the executions that failed. */
	COUNT_ROWS,
	COUNT_BLOCKS_HIT,
	COUNT_BLOCKS_READ,
	COUNT_WAL_BYTES,
	COUNT_TEMP_BLOCKS,

	COUNT_ERRORS,
	COUNT_UNMEASURED, /* executions that are not in COUNT_ENDED: a background worker's, or those that 1.2.0 counted */
	COUNT_KINDS
} CountKind;

/* A backend adds to the counts from COUNT_ENDED to COUNT_ERRORS. */
#define SLOT_COUNTS (COUNT_ERRORS - COUNT_ENDED + 1)

/*
 * Latencies are counted in bins, four for each doubling: 0, 1, 2, 3, 4, 5, 6, 7, 8 to 9, 10 to 11 microseconds, and so
 * on. The middle of a bin is then within 12% of all that is in it.
 */
#define BINS_PER_DOUBLING 4
#define LATENCY_BINS (44 * BINS_PER_DOUBLING)

static inline int
BinOfLatency(int64 us)
{
	int shift = pg_leftmost_one_pos64((uint64) us | BINS_PER_DOUBLING) - 2;

	return Min(BINS_PER_DOUBLING * shift + (int) (us >> shift), LATENCY_BINS - 1);
}

/* Returns the least latency in a bin. Also takes LATENCY_BINS. */
static inline int64
StartOfBin(int bin)
{
	return bin < BINS_PER_DOUBLING
		? bin
		: (int64) (BINS_PER_DOUBLING + bin % BINS_PER_DOUBLING) << (bin / BINS_PER_DOUBLING - 1);
}

/*
 * A cell is one word, so that the worker can take it by one atomic exchange. From the highest bit: a Call's serial, a
 * bin, and a count.
 */
#define LATENCY_CELLS 4096
#define CELL_COUNT_BITS 24
#define CELL_BIN_BITS 8

#define SLOW_CALL_US (50 * 1000)
#define MAX_SLOW_EXECUTIONS 64

typedef struct SlowExecution
{
	uint32 call;
	pid_t pid;
	TimestampTz started;
	TimestampTz ended;

	/* Any parsing that was sampled outside this time was another statement's. It may begin long before "started". */
	TimestampTz parsed_from;
	TimestampTz parsed_by;
	uintptr_t portal; /* HistorySlot.portal while it ran */
	int64 us;
	int32 sqlstate;
	uint8 outcome; /* an Outcome */
	char application[NAMEDATALEN];
} SlowExecution;

typedef struct EndedExecutions
{
	uint32 cells_begun; /* how often the backend has taken a free cell */
	uint32 slow_end;	/* how many slow executions it has added to the queue */

	/* The worker writes these: cells_begun when it last took all cells, and how much of the queue it has read. */
	uint32 seen_cells_begun pg_attribute_aligned(64);
	uint32 slow_read;

	SlowExecution slow[MAX_SLOW_EXECUTIONS] pg_attribute_aligned(64);
	uint64 cells[LATENCY_CELLS];		  /* a hash table, in which a free cell is 0 */
	int64 counts[MAX_CALLS][SLOT_COUNTS]; /* for each of the slot's Calls */
} EndedExecutions;

/* Has the Call with this index any count that the worker has not taken? */
static inline bool
HasEndedCounts(const EndedExecutions *ended, uint32 index)
{
	int64 any = 0;

	for (int i = 0; i < SLOT_COUNTS; i++)
		any |= LOAD(ended->counts[index][i]);
	return any != 0;
}

/*
 * executions.c. Except for KeepExecutionInPortal, these functions cannot fail, and may be called while a transaction
 * aborts.
 */

/* Call this when a message's statement is first seen. Continues that statement's execution, or begins a new one. */
extern void BeginExecutionPart(uint64 statement_id);

/* Says which Call the execution counts for. */
extern void SetExecutionsCall(uint32 serial);

/* Call these around each hook in which the client's statement runs, to count its rows, buffers and WAL. */
extern void BeginUsage(void);
extern void EndUsage(uint64 rows);

/* Makes the present execution part of the one that lasts as long as this portal. Returns true for the first part. */
extern bool KeepExecutionInPortal(Portal portal);

/* Call this when a commit begins. A Sync's commit is timed as a further part of the execution that awaits the Sync. */
extern void BeginExecutionsCommit(void);

/* For the end of the client's statement in a message, which has come as far as "phase". */
extern void EndExecutionPart(StatementPhase phase, bool awaits_sync);

/*
 * For an error, or the process's exit. An execution whose part is in progress ends as failed, with the error code in
 * client.sqlstate. One that only awaits its Sync ends as finished.
 */
extern void AbortExecutions(void);

/* Adds an execution that began at "started" and ends now, and of which no hook has told us. */
extern void AddWholeExecution(uint32 serial, uint64 statement_id, TimestampTz started, bool has_failed);

/*
 * set_aside.c. These cannot fail either.
 */

/* The time of a Parse, or of a Bind together with its Parse. */
typedef struct TimeSetAside
{
	uint64 key;
	int64 us;
	TimestampTz ended; /* 0 if there is no such time */
} TimeSetAside;

/* How many times are set aside. If there are none, TakeTimeSetAside need not be called. */
extern int set_aside_count __attribute__((visibility("hidden")));

/* Of two times with the same key, as when a statement is parsed again, the longer is kept. */
extern void SetTimeAside(TimeSetAside time);

/* Removes and returns the time with this key, or returns a zeroed one. */
extern TimeSetAside TakeTimeSetAside(uint64 key);

#endif
