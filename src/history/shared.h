/*
 * shared.h
 *	  The history's shared memory: the store (store.h), the state of its worker, and the counters for dashboards.
 *
 * The memory has a HistoryState, the store, and a SampledBackend for each PGPROC. Only the worker writes it, except for
 * HistoryState.requests and reset_wanted. Nobody locks it. HistoryState.changes is odd while the worker packs a step
 * (encodes the totals of one interval of time), or compacts, resets or loads the store. So a copy is good if that count
 * was even and the same before and after.
 */
#ifndef TSC_HISTORY_SHARED_H
#define TSC_HISTORY_SHARED_H

#include "storage/latch.h"

#include "history/entries.h"

/*
 * counters.c
 *
 * Dashboards need totals that only rise. Totals from the store can fall, because its steps expire and its cheap nodes
 * are folded into their ancestors. So the worker also adds each sample to a counter for its database and type of wait,
 * and to two for its top-level statement: one by its statementid, and one by core's query id, which several statements
 * may share. The counters are not saved in the file.
 *
 * An id selects one set of statement counters. A statement that has no counter takes over the one with the lowest
 * priority in its set, and counts from 0. It inherits that priority, as in the Space-Saving algorithm, so that a
 * statement which is costly now can displace one that used to be.
 */

#define COUNTER_SETS 256
#define COUNTERS_PER_SET 8

typedef struct StatementCounter
{
	int64 id; /* 0 while the counter is unused */
	int64 us;
	int64 inherited_us; /* the counter's priority is this plus "us" */
} StatementCounter;

typedef struct CounterSet
{
	ChangeCounter changes; /* for when a counter passes to another statement */
	StatementCounter counters[COUNTERS_PER_SET];
} CounterSet;

/* Counters.by_database[0] is for work outside any database, and for databases that found no free element. */
#define COUNTED_DATABASES 1024

typedef struct DatabaseCounters
{
	Oid database; /* InvalidOid while the element is free */
	int64 us[WAIT_TYPES];
	int64 calls; /* of top-level statements that have ended */
	int64 errors;
	int64 connections;
} DatabaseCounters;

typedef struct Counters
{
	DatabaseCounters by_database[COUNTED_DATABASES];
	CounterSet by_statement_id[COUNTER_SETS];
	CounterSet by_query_id[COUNTER_SETS];
} Counters;

/* Only for the worker. AddToStatementCounters takes a root of the store, and skips any id that this lacks. */
extern DatabaseCounters *EnsureDatabaseCounters(Oid database);
extern void AddToStatementCounters(const StackNode *statement, int64 us);

static inline void
AddToCounter(int64 *counter, int64 amount)
{
	STORE(*counter, *counter + amount);
}

/*
 * shared.c: requesting the memory, keeping room in the store, and copying from it
 */

#define HISTORY_MEMORY_SETTING "pg_tsc_instr.history_memory"
#define MAX_LIVE_SAMPLES 64

/* How far the last reset has reached the history's file. */
typedef enum ResetState
{
	RESET_SAVED, /* or there has been none */
	RESET_SAVING,
	RESET_FILE_REMOVED,	  /* the old file is gone, but no new one could be written */
	RESET_IN_MEMORY_ONLY, /* the old file could be neither removed nor replaced, so a restart would load it */
} ResetState;

typedef struct HistoryState
{
	ChangeCounter changes; /* guards rewrites of the store; its count is 0 until the worker first loads the store */
	uint32 rewrites;	   /* counts the changes that renumbered the nodes, which packing a step does not */
	Latch *latch;		   /* the worker's, or NULL while no worker runs */
	int64 period_us;	   /* the present mean time between rounds of sampling */
	int64 late_us;		   /* the total delay of the rounds that were late by a period or more */
	int64 most_late_us;	   /* the longest such delay */
	Counters counters;

	/*
	 * A reader that wants the latest counts of calls increments "requests", and waits until the worker has copied that
	 * value to "answered"; see AskWorker. To ask for a reset, it first sets reset_wanted to the current time. The
	 * worker clears that field after the reset.
	 */
	uint32 requests;
	uint32 answered;
	TimestampTz reset_wanted;
	ResetState reset_state; /* becomes RESET_SAVING before reset_wanted is cleared */
	int reset_error;		/* the errno of the save after the reset, if that failed */
} HistoryState;

/* The sum of the samples that found the same node and wait event, in the statement that a backend is running now. */
typedef struct LiveSample
{
	uint64 node;	 /* a StackNode.key */
	uint32 event;	 /* a wait_event_info, or 0 for running */
	bool is_workers; /* the samples are of the backend's parallel workers */
	int64 us;
} LiveSample;

/* The samples of the statement that a backend is running; see live.c. There is one for each PGPROC. */
typedef struct SampledBackend
{
	ChangeCounter changes; /* guards the fields below */
	pid_t pid;			   /* 0 unless the last sample found the backend at work in a known node */
	TimestampTz message;   /* the backend's query_start, which identifies the client's message */
	TimestampTz began;	   /* when the statement began, as far as the worker knows */
	TimestampTz sampled;   /* when the round of the last sample began */
	bool was_parsing;	   /* the last sample found the statement unidentified, so "top" is provisional */
	uint64 top;			   /* key of the top-level statement's node */
	uintptr_t portal;	   /* HistorySlot.portal, if any sample found one; else 0 */
	uint64 innermost;	   /* key of the node that the last sample found */
	int64 rest_us;		   /* the time of the samples that were evicted from the full array */
	int count;
	LiveSample samples[MAX_LIVE_SAMPLES];
} SampledBackend;

extern int history_memory_mb;

/* For _PG_init, while preloading. Returns whether there is a history. */
extern bool RequestHistoryState(void);

/* GetHistoryState returns NULL if the server has no history. The functions after it must not be called in that case. */
extern HistoryState *GetHistoryState(void);
extern Store *GetSharedStore(void);
extern SampledBackend *GetSampledBackend(int number);

/* For the worker, around anything that gives the nodes new numbers. */
extern void BeginRewrite(void);
extern void EndRewrite(void);

/*
 * Packs the last step or compacts the store if an array is nearly full, which may change the nodes' numbers. The worker
 * calls this before it adds the nodes, entries and events of one sample or one Call.
 */
extern void MakeRoom(void);

/*
 * Packs the last step, if there is one, and makes its slow calls and lock holds final. The caller must then append a
 * step.
 */
extern void CloseLastStep(void);

/*
 * For a reader. Like BeginRead on HistoryState.changes, but first waits until the store is loaded and is not being
 * rewritten. Raises an error if that takes too long.
 */
extern uint32 BeginStoreRead(void);

/*
 * Asks the worker to take the latest counts of calls from all backends, and to carry out any reset that is wanted.
 * Waits for the answer for at most two seconds, and not at all if no worker runs.
 */
extern void AskWorker(void);

/*
 * Returns a private copy of the steps that overlap these times, with all nodes, waits, text, slow calls and lock holds.
 * The steps have the packed entries of only these sections. The copy is one palloc'd block, which begins at its
 * "header".
 */
extern Store CopyStore(TimestampTz since, TimestampTz until, SectionSet sections);

#endif
