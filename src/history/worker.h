/*
 * worker.h
 *	  The history's worker, which samples all backends and is the only process that writes the store.
 *
 * A backend knows what it is doing but must not spend time on recording it. So about a
 * hundred times a second, the main thread of the sampler's background worker visits each one:
 *
 *	  readings.c  reads the backend's slot and its wait event: "site 1 of Call 9, IO:DataFileRead"
 *	  sample.c    decides whether the backend is at work
 *	  resolve.c   finds the stack node for that: SELECT f() > Plan > Result > f > line 3 > ... > Seq Scan on t
 *	  names.c     finds the nodes for who sent the statement: its application, and its tags
 *	  weights.c   says how much time the sample stands for, usually the time since the last round
 *	  worker.c    adds that time to the node, and takes the counts of executions from the slot
 *
 * A backend may wait for a table's lock before any hook has told it which statement it is
 * parsing. held.c keeps such samples apart until it has. status.c reads pg_stat_activity's
 * data for what no slot tells. live.c also keeps the samples of each running statement,
 * which slow_calls.c needs when that ends. holders.c notes who is in the way of a lock wait.
 *
 * One visit to all backends is a "round". Slots, Calls, sites and descriptors are explained in backend.h; stack nodes,
 * steps and holds in store.h. An "int number" is the index of a PGPROC. Stack nodes are passed by their own numbers,
 * which are valid until the next MakeRoom, because that may compact the store.
 */
#ifndef TSC_HISTORY_WORKER_H
#define TSC_HISTORY_WORKER_H

#include "utils/backend_status.h"

#include "history/shared.h"

/*
 * progress.c: the phases of VACUUM, ANALYZE, CREATE INDEX and CLUSTER
 */

typedef struct Progress
{
	const char *phase; /* NULL unless such a command is in progress */
	const char *part;  /* of that phase, or NULL */
	uint32 rank;	   /* orders the phases as they follow each other */
} Progress;

/* The entry may be changing, in which case the caller must discard the result. */
extern Progress DescribeProgress(const volatile PgBackendStatus *entry);

/* Returns the node below a statement's for its phase, or "node" itself if there is none. */
extern uint32 EnsureProgressNode(uint32 node, Progress progress);

/*
 * status.c: one backend's row of pg_stat_activity. Readers of other backends use these too.
 */

typedef struct BackendStatus
{
	pid_t pid; /* 0 if the process has no status, or if that kept changing */
	BackendState state;
	BackendType type;
	Oid database;
	Oid role; /* the session's */
	int64 query_id;
	TimestampTz message; /* query_start */
	TimestampTz transaction;
	TimestampTz state_start;
	Progress progress;
	char application[NAMEDATALEN];
} BackendStatus;

extern BackendStatus ReadStatus(const PGPROC *process);

/* For an auxiliary process, such as the checkpointer, which ReadStatus does not find. Sets only the pid and type. */
extern BackendStatus ReadAuxiliaryStatus(const PGPROC *process);

/* Also copies the query's text as it is, to a buffer of track_activity_query_size bytes. */
extern BackendStatus CopyStatus(const PGPROC *process, char *text);

/* Returns the query's text as it is, until the next call; or NULL if the status is no longer of this message. */
extern const char *ReadRawStatusText(const PGPROC *process, const BackendStatus *status);

/*
 * Says what is known of the text in a status. It has parsed if the backend has identified a statement of that message,
 * or is waiting for the lock of a user's table, which it asks for only after the parser has accepted the text. Call
 * this after reading "status", and before reading the text, which checks that the message is still the same.
 */
extern TextOrigin FindTextOrigin(const PGPROC *process, const BackendStatus *status);

/*
 * Writes the normalized form of a text from a status to a buffer of MAX_KEPT_TEXT bytes, and returns its statementid.
 */
extern uint64 NormalizeStatusText(char *buffer, const char *raw, TextOrigin origin);

/* Returns the normalized text, until the next call for this process; or NULL if another session has taken its place. */
extern const char *ReadStatusText(const PGPROC *process, const BackendStatus *status);

/* Returns the statementid of the text that ReadStatusText last returned for this process. */
extern uint64 IdOfStatusText(const PGPROC *process);

/*
 * Is the process running a command? With track_activities off, the state does not tell. This then returns true for a
 * client backend or an autovacuum worker, and the caller must go by the wait event.
 */
static inline bool
IsAtWork(const BackendStatus *status)
{
	return status->state == STATE_RUNNING || status->state == STATE_FASTPATH ||
		(status->state == STATE_DISABLED && (status->type == B_BACKEND || status->type == B_AUTOVAC_WORKER));
}

/*
 * readings.c
 */

/* A backend's slot, its wait event and its status, at one moment. */
typedef struct BackendReading
{
	SlotState state;
	uint32 call;
	int32 site;
	uint32 event;
	uint32 identified_count;
	TimestampTz message;
	uint64 tags;
	BackendStatus status; /* left zeroed if the slot and the event show that the backend is idle */
} BackendReading;

/* Is this a wait for the client, or in a background process's main loop? */
static inline bool
IsIdleWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_CLIENT || (event & WAIT_CLASS_MASK) == PG_WAIT_ACTIVITY;
}

/* Has the process in this PGPROC taken its history slot? Until it does, the slot has the data of an earlier process. */
extern bool OwnsSlot(int number);

/* Reads a backend's slot and wait event now, but not its status. */
extern BackendReading ReadSlot(int number);

/* Call this first in each round, as soon after waking as possible. */
extern void ReadBusyBackends(void);

/* Returns this round's reading of a backend. Call it at most once for each, in ascending order of number. */
extern BackendReading TakeReading(int number, TimestampTz now);

/*
 * sample.c
 */

typedef enum SampleKind
{
	SAMPLE_IDLE,	   /* or it has pg_tsc_instr.history off */
	SAMPLE_RESOLVED,   /* BackendSample.node says where the backend is */
	SAMPLE_PARSING,	   /* a statement that the backend has not identified yet */
	SAMPLE_CONNECTING, /* a backend that is connecting, and has no Call for that yet */
} SampleKind;

/* For a sample of a lock wait: the last process in the chain of blockers; see FollowBlockerChain. */
typedef struct Holder
{
	const PGPROC *process; /* NULL if the backend was in no queue, or the holder could not be found */
	BackendStatus status;  /* zeroed unless it is a session that is followed */
	HolderState state;
	LockWait wait; /* the lock wait of the process that it blocks directly */
	int waiter;	   /* that process's number */
} Holder;

typedef struct BackendSample
{
	SampleKind kind;
	uint32 node; /* NO_STACK_NODE unless it is resolved, or held.c has given it a provisional one */
	uint32 event;
	int leader; /* the number of a parallel worker's leader; otherwise the backend's own */

	/*
	 * HistorySlot.identified_count at the sample. For SAMPLE_PARSING and SAMPLE_CONNECTING, the Identified entry with
	 * this count will say which Call the sample belongs to.
	 */
	uint32 identified_count;
	BackendStatus status; /* only the pid is set for a connection */
	uint64 tags;		  /* their position in the leader's ring, or NO_TEXT */
	Sender sender;		  /* only if the sample is resolved */
	Holder holder;
	uint32 call; /* the serial of the Call that the backend's slot showed, if the node is from that; else NO_CALL */
} BackendSample;

/* "is_followed_by_default" is the server's pg_tsc_instr.history, for processes that have not taken their slots. */
extern BackendSample SampleBackend(int number, const BackendReading *reading, bool is_followed_by_default);

/* Returns the node that a backend is in now, or NO_STACK_NODE if its slot shows no statement. */
extern uint32 ResolveBackend(int number);

/* Is pg_tsc_instr.history on for the backend with this PGPROC number? */
extern bool IsFollowed(int number);

/*
 * processes.c: the server's own work
 */

/*
 * For a process whose slot shows no statement, with the sample's event and leader set. Completes the sample and returns
 * true, unless the process is a client's or works on SQL of its own. An idle sample may get a node too, for live.c.
 */
extern bool SampleServerProcess(int number, BackendSample *sample);

/* Returns backend_type as pg_stat_activity has it. */
extern const char *NameBackendType(int number, const BackendStatus *status);

/* Adds "us" to the store for each auxiliary process that is at work. Returns whether there was any. */
extern bool SampleAuxiliaryProcesses(int64 us);

/*
 * holders.c
 */

/*
 * For a sample of a lock wait. Below the sample's node, adds a node for the process that now blocks this one, below
 * that a node for its own blocker, and so on. Moves the sample to the last of them, and sets sample->holder. Does
 * nothing if no blocker is found.
 */
extern void FollowBlockerChain(int number, BackendSample *sample);

/* Adds the time of a sample that has a holder to the store's holds. "now" is when its round began. */
extern void AddLockHold(const BackendSample *sample, int64 us, TimestampTz now);

/*
 * names.c: the nodes of the kind ROW_NAME. For a name that has no room, each function returns OTHER_NODE or the name's
 * parent.
 */

/* Call this once in each round. */
extern void RefillNameAllowance(int64 now_ns);

/* Returns the Sender.application for a process that works on behalf of this role. */
extern uint32 EnsureApplication(Oid database, Oid role, const char *backend_type, const char *application);

/* Returns the sender of the statement that "node" is part of. "tags" is a position in the leader's ring, or NO_TEXT. */
extern Sender EnsureSender(uint32 node, int number, const BackendStatus *status, int leader, uint64 tags);

/* Takes either the table's name, or else NULL and its oid. */
extern uint32 EnsureRelationName(Oid database, const char *name, Oid relation);

/*
 * resolve.c: from a slot's calls and sites to stack nodes, which are added as needed.
 * If the store has no room for the node of a phase, a plan node or a line, its parent is returned.
 */

/*
 * Returns the node that "wanted" describes, or NO_STACK_NODE. On entry, wanted->key need only tell the node from its
 * siblings. It is replaced by the hash of the whole path, under which the caller can add the node.
 */
extern uint32 FindChildNode(StackNode *wanted);

/* These three return NO_STACK_NODE if the backend has replaced the call, or the store has no room for its node. */
extern uint32 ResolveSite(int number, uint32 call, int32 site);

typedef struct CallNodes
{
	uint32 callee; /* the statement, function or request */
	uint32 own;	   /* its plan if it has one, and otherwise the same */
} CallNodes;

extern CallNodes ResolveCall(const CopiedCall *call);

/* Returns the node for a parallel worker outside any hook: under its leader's parallel plan or utility statement. */
extern uint32 ResolveLeadersWork(int leader);

/* Does the worker have this call's node or its descriptors, so that ResolveCall needs no placeholder? */
extern bool IsDescribed(const CopiedCall *call);

/* Makes a call's query id the latest of its statement's node, which also remembers the earlier ones. */
extern void NoteQueryId(uint32 statement, const CallFacts *facts);

/* Resets a Call's seen_count and node_key and sets its seen_serial, if they still belong to an earlier serial. */
extern void AdoptCall(Call *call, uint32 serial);

/* For a node that no backend has a Call for. It is identified by its text, which must have no constants. */
extern uint32 EnsureTextNode(uint32 parent, RowKind kind, const char *text, Oid database, Oid role);

/* For a phase of a command without a plan, such as VACUUM. It is shown after parsing and planning, in order of rank. */
extern uint32 EnsureStageNode(uint32 statement, const char *label, uint32 rank);

/* These two return the same nodes as for a backend's Call. */
extern uint32 EnsureTopStatement(uint64 statement_id, const char *text, Oid database, Oid role);
extern uint32 EnsureRequestNode(const Label *label, Oid database, Oid role);
extern uint32 EnsurePhaseNode(uint32 statement, Site phase);

/*
 * held.c
 */

/* Call this for each backend in each round. It holds the time of a SAMPLE_PARSING or a SAMPLE_CONNECTING. */
extern void UpdateHeldSamples(int number, BackendSample *sample, int64 us);

/* Moves a backend's held samples to their statement's node, if the backend has identified that statement by now. */
extern void SettleHeldSamples(int number);

/* For the worker's start, and for a reset. Held samples that are in the store stay where they are. */
extern void ForgetHeldSamples(void);

/*
 * counts.c
 */

extern void TakeAllCounts(int number);

/* For each backend in each round. TakeUrgentCounts takes its descriptors, and only the counts that cannot wait. */
extern bool HasUrgentCounts(int number);
extern void TakeUrgentCounts(int number);

/* Marks the statements whose counts were reported as lost. Call it before the last step is closed or read. */
extern void TakeLosses(void);

/*
 * slow_calls.c
 */

/* Moves a backend's slow executions to the store. Call it before the backend's next sample is taken. */
extern void TakeSlowExecutions(int number);

/* Keeps what TakeSlowExecutions needs of a backend's live samples, which are about to be discarded. */
extern void RememberLiveSamples(int number);

/*
 * descriptor_cache.c
 */

/* Call this before any of the others, and then once in each round. */
extern void BeginEpochIfDue(int64 now_ns);

/* Moves the descriptors in a backend's queue to the cache. */
extern void ReceiveDescriptors(int number);

/*
 * Returns NULL if the backend with this number has not sent it. The result lasts until any of these three is called
 * again.
 */
extern const Descriptor *FindDescriptor(int number, DescriptorKey key);

/*
 * weights.c
 */

typedef struct Weight
{
	int64 us;
	int64 owed_us;	/* CPU time of the backend's that no sample has found */
	uint32 owed_to; /* the node that gets that: the last in which the backend was found running */
	Sender owed_sender;
} Weight;

/* For the start of a round, which is "late_ns" late. */
extern void BeginWeighing(int64 period_ns, int64 late_ns);

/* For every backend in every round, also one that is idle or gone. */
extern Weight WeighBackend(int number, pid_t pid, const BackendSample *sample, int64 elapsed_ns);

/*
 * live.c, which has its reader's side in window.h
 */

extern void AddLiveSample(int number, const BackendSample *sample, int64 us, TimestampTz now);

/*
 * worker.c
 */

extern int history_interval_ms;

/* Adds a sample's time to the present step and to the counters. "held_by" is a backend's number, or NOT_HELD. */
#define NOT_HELD (-1)
extern void AddSampleToStore(uint32 node, uint32 event, int64 us, Sender sender, int held_by);

/* Returns the index in Store.waits for a wait_event_info, adding the wait if it is new. */
extern uint32 FindWait(uint32 event);

/* "is_on" is the server's pg_tsc_instr.history. Returns the milliseconds until it wants to be called again. */
extern long RunHistoryWorker(bool is_on);

#endif
