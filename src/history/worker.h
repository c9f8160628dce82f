/*
 * worker.h
 *	  One backend's row of pg_stat_activity. Core's own reader would copy them all, and wait for each.
 */
#ifndef TSC_HISTORY_WORKER_H
#define TSC_HISTORY_WORKER_H

#include "storage/proc.h"
#include "utils/backend_status.h"

#include "history/backend.h"
#include "history/store.h"

typedef struct BackendStatus
{
	pid_t pid; /* 0 if the process has no status, or that kept changing */
	BackendState state;
	BackendType type;
	Oid database;
	Oid role;
	int64 query_id;
	TimestampTz message;
	TimestampTz transaction;
	TimestampTz state_start;
} BackendStatus;

extern BackendStatus ReadStatus(const PGPROC *process);

/* Also copies the text as it is, into track_activity_query_size bytes. */
extern BackendStatus CopyStatus(const PGPROC *process, char *text);

/* Returns the text without its constants, or NULL if the status has changed. It lasts until that does. */
extern const char *ReadStatusText(const PGPROC *process, const BackendStatus *status);

static inline bool
IsAtWork(const BackendStatus *status)
{
	return status->state == STATE_RUNNING || status->state == STATE_FASTPATH ||
		(status->state == STATE_DISABLED && (status->type == B_BACKEND || status->type == B_AUTOVAC_WORKER));
}

/*
 * One look at one backend. For the worker.
 */

typedef struct BackendSample
{
	uint32 node; /* NO_STACK_NODE if it is idle, or not followed */
	uint32 event;
	int leader; /* its own number, unless it is a parallel worker */
} BackendSample;

/* Takes the setting of the sessions that have none of their own. */
extern BackendSample SampleBackend(int number, bool is_followed_by_default);

/*
 * From a trail's calls and items to the names of the sums. For the worker.
 *
 * A name's number holds until the next compaction. Where there is no room for one, its parent's is returned.
 */

/* These return NO_STACK_NODE if the trail has moved on. */
extern uint32 ResolveSite(int number, uint32 call, int32 site);

/* For a call that is counted: its plan, or without one its statement. */
extern uint32 ResolveCall(int number, uint32 call);

/* What a leader's workers stand under: its parallel plan, or else where it is. */
extern uint32 ResolveLeadersWork(int leader);

/* Returns NO_STACK_NODE unless a statement with this id has a name already. */
extern uint32 FindTopStatement(int64 query_id, Oid database, Oid role);

extern uint32 EnsureTextNode(uint32 parent, RowKind kind, const char *text, Oid database, Oid role);
extern uint32 EnsurePhaseNode(uint32 statement, Site phase);

/*
 * Moving the counts of calls from a trail to the sums. For the worker.
 */

extern void TakeAllCounts(int number);

/* For each look. Takes only what the rings might soon overwrite, and new calls, whose outlines they might. */
extern void TakeUrgentCounts(int number);

extern bool HasNewCalls(int number);

/*
 * How much time a look at a backend stands for.
 */

typedef struct Weight
{
	int64 us;
	int64 owed_us; /* running time that no look has come for, and the last name that was seen running */
	uint32 owed_to;
} Weight;

/* For the start of a round. */
extern void BeginWeighing(int64 period_ns, int64 late_ns);

/* For every backend in every round, also one that is idle or gone. */
extern Weight WeighBackend(int number, pid_t pid, const BackendSample *sample, int64 elapsed_ns);

/*
 * The samples of the statement that each backend is running, for those that have no profile.
 */

/* For the worker, after each look. */
extern void AddLiveSample(int number, const BackendSample *sample, int64 us);

/*
 * The history's work in the background worker's main thread.
 */

extern int history_interval_ms;

/* Takes the server's setting of the history. Returns the milliseconds until it wants to be called again. */
extern long RunHistoryWorker(bool is_on);

#endif
