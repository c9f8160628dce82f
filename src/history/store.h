/*
 * store.h
 *	  The history's store: where the server's time went, by call stack, wait event and time of day.
 *
 * The history worker (worker.h) samples every backend about a hundred times a second. A month of such samples must fit
 * in a fixed amount of shared memory, and be readable at any moment without a lock. So the store keeps totals rather
 * than samples, in five arrays:
 *
 *	  nodes     a tree of stack nodes, one for each call path that was seen: statement > plan > plan node > ...
 *	  text      the labels of the stack nodes
 *	  waits     the names of the wait events that were seen
 *	  steps     the intervals of time for which totals are kept; a new step begins every ten seconds
 *	  entries   the totals, grouped by step: the time of one node in one wait, or one node's number of calls
 *
 * For example, if a query ran 40 times between 12:00:00 and 12:00:10:
 *
 *	  stack nodes                       entries of the step that starts at 12:00:00
 *	  2  SELECT count(*) FROM t         node 2, CALL_COUNT, 40
 *	  3    Plan 8143                    node 3, CALL_COUNT, 40
 *	  4      Aggregate                  node 4, RUNNING, 0.9 s
 *	  5        Seq Scan on t            node 5, RUNNING, 2.1 s
 *	                                    node 5, IO:DataFileRead, 0.4 s
 *
 * An entry has a node's self time, which excludes the time of its children. Readers add up the subtrees; see window.h.
 *
 * Only the worker writes the shared store. It appends to the arrays and adds to the entries of the last step, neither
 * of which disturbs a reader. When an array is nearly full, the worker compacts the store in place: it merges old
 * steps into longer ones, and "folds" the cheapest nodes, which means giving their time to an ancestor. A reader copies
 * the store, and tries again if HistoryState.changes shows that the store was rewritten meanwhile.
 *
 * Stack nodes are referred to by number, which is their index in the array. A compaction changes the numbers, so
 * whatever must outlast one refers to a node by its key.
 *
 * The store is saved in a file; see file.h. A new field reaches the file only if file_format.c lists it, and changing a
 * constant that is stored changes the file's format.
 */
#ifndef TSC_HISTORY_STORE_H
#define TSC_HISTORY_STORE_H

#include "storage/latch.h"

#include "history/backend.h"
#include "profile/record.h"

/*
 * A bucket is ten seconds, the store's unit of time. Buckets are numbered from PostgreSQL's epoch, and every step
 * consists of whole buckets.
 */
#define BUCKET_US (10 * USECS_PER_SEC)
#define BUCKETS_PER_HOUR 360

#define NO_STACK_NODE PG_UINT32_MAX

/*
 * The first two stack nodes of every store. OTHER_NODE takes the time of top-level nodes that were folded, and any time
 * that has no known node. HIDDEN_NODE has no entries: a reader uses it as the placeholder for the top-level
 * statements that the user may not see.
 */
#define OTHER_NODE 0
#define HIDDEN_NODE 1
#define FIXED_NODES 2

/*
 * Entry.wait is an index into the array of waits, which always begins with these two. RUNNING is time without a wait
 * event. OTHER_WAIT is for waits whose names were not kept.
 */
#define RUNNING 0
#define OTHER_WAIT 1
#define FIXED_WAITS 2

/* In Entry.wait, says that the entry's value is a number of executions rather than a time. */
#define CALL_COUNT PG_UINT32_MAX

/* The label of every ROW_BLOCKER node begins with this. */
#define BLOCKED_BY "Blocked by "

/* The label of a statement or a function whose backend could not send its text. */
#define UNKNOWN_TEXT_LABEL "(a text that is not known)"

#define MAX_WAITS 512
#define MAX_STEPS 5120

/*
 * One call path. The node itself is the path's last element: a statement, a plan, a plan node, a function, a line, a
 * phase such as planning, or the holder of a lock.
 */
typedef struct StackNode
{
	uint64 key; /* a hash of the path from the root; a compaction does not change it */

	/*
	 * A statement's statementid, a plan's id, a function's oid, or the query id of a ROW_QUERY_ID; else 0. A statement
	 * that release 1.2.0 stored has no statementid.
	 */
	int64 id;
	union
	{
		int64 query_id; /* of a statement: the latest that core gave it, or 0. The worker changes this in place */
		int64 tables;	/* of a plan: a hash of the tables that the statement's names stood for, or 0 if unknown */
	};
	uint32 parent; /* a lower node number, or NO_STACK_NODE for a root */
	uint32 label;  /* offset in Store.text of two strings: the label, then a remark such as "CTE c" or "" */
	Oid database;  /* the label is in this database's encoding */
	Oid role;	   /* the role that a statement, function or blocker ran as; decides who may see it */
	uint32 rank;   /* siblings are shown in ascending order of rank */

	int32 added_at; /* the bucket in which the node was first seen */

	/* The buckets in which this node's counts of calls may be incomplete; none if from >= until. */
	int32 uncounted_from;
	int32 uncounted_until;

	/* Before this bucket, a count of calls may have been moved to an earlier step of the same hour; 0 if none was. */
	int32 hourly_until;
	uint16 kind;	  /* a RowKind */
	uint8 has_folded; /* may include the time of descendants that were folded into it */
	uint8 node_class; /* a NodeClass */
} StackNode;

/* A total within one step. A step may have several entries for the same node and wait, which readers add up. */
typedef struct Entry
{
	uint32 node;
	uint32 wait;
	int64 value; /* microseconds of self time; a number of calls if "wait" is CALL_COUNT */
} Entry;

/*
 * An entry is "held" if it has samples of a statement that its backend has not identified yet, so that the worker may
 * still move it to another node; see held.c. The bits of Entry.wait above WAIT_BITS then have the backend's number plus
 * one. Only the shared store has such marks: CopyStore removes them, so they never reach a reader's copy or the file.
 */
#define WAIT_BITS 10

static inline bool
IsHeld(const Entry *entry)
{
	return entry->wait != CALL_COUNT && entry->wait >> WAIT_BITS != 0;
}

/* Returns Entry.wait without the mark of a held entry. */
static inline uint32
WaitOfEntry(const Entry *entry)
{
	return IsHeld(entry) ? entry->wait & ((1 << WAIT_BITS) - 1) : entry->wait;
}

/* Returns the Entry.wait for an entry that is held for the backend with this PGPROC number. */
static inline uint32
MarkAsHeld(uint32 wait, int number)
{
	Assert(wait < MAX_WAITS);
	return wait | (uint32) (number + 1) << WAIT_BITS;
}

/*
 * An interval of time, and its entries. Steps are stored in the order in which they were made. That is not the order of
 * their start times if the system clock was set back.
 */
typedef struct Step
{
	int32 start;		/* the number of its first bucket */
	uint16 buckets;		/* its length: 1 at first, and up to an hour's worth as it ages */
	uint32 first_entry; /* its entries run from here to EndOfStep */
	uint32 period_us;	/* the longest sampling period (mean time between rounds) during the step */
	int64 covered_us;	/* the time for which the worker was sampling */
} Step;

/* A wait event's name, such as "IO:DataFileRead". */
typedef struct WaitLabel
{
	char text[2 * NAMEDATALEN];
} WaitLabel;

/* A number of elements for each array: either how many are in use, or how many there is room for. */
typedef struct StoreCounts
{
	uint32 entries;
	uint32 steps;
	uint32 nodes;
	uint32 waits;
	uint32 text; /* in bytes */
} StoreCounts;

typedef struct StoreHeader
{
	TimestampTz reset_at; /* when the history began, or was last reset */
	int64 samples;		  /* how many samples have found a backend at work */
	int64 folds;		  /* how many compactions have had to fold something */
	StoreCounts used;
} StoreHeader;

/*
 * A statement or a plan may lose counts of calls while it has no node: a compaction has removed that, or there has been
 * none yet. If it gets a node later, readers must know that its earlier counts are incomplete, without doubting those
 * of any other statement. So the store has a Bloom filter of such losses, whose cells hold a bucket instead of a bit. A
 * loss raises the LOSS_PROBES cells of its key to the bucket after the loss. The lowest of a key's cells is then a
 * bucket from which on nothing of that key was lost. A cell that was never raised has PG_INT32_MIN.
 */
#define LOSS_CELLS 32768
#define LOSS_BITS_PER_CELL (LOSS_BITS / LOSS_CELLS)

typedef struct Store
{
	StoreHeader *header;
	Entry *entries;
	Step *steps;
	StackNode *nodes;
	WaitLabel *waits;
	char *text;

	/* The rest is set only by LayOutWithIndexes, so a reader's copy lacks it. */
	StoreCounts room;	 /* the capacity of each array */
	uint32 *node_index;	 /* hash table of node numbers by key, with 2 * room.nodes slots */
	uint32 *entry_index; /* hash table of the last step's entries; a slot that points elsewhere is free */
	uint32 entry_index_size;
	int32 *losses; /* has LOSS_CELLS elements */
} Store;

/*
 * store.c: laying out a store, and adding to it
 */

/*
 * A block is one piece of memory with a StoreHeader and then the five arrays, of the sizes given by "counts".
 * LayOutBlock only computes the pointers into it.
 */
extern Size SizeOfBlock(StoreCounts counts);
extern Store LayOutBlock(char *block, StoreCounts counts);

/*
 * A store that is written to also needs its two hash tables, which follow the block. FindRoom returns the capacities
 * for which the block and the tables together fit in "bytes".
 */
extern StoreCounts FindRoom(Size bytes);
extern Size SizeWithIndexes(StoreCounts room);
extern Store LayOutWithIndexes(char *block, StoreCounts room);

/*
 * Returns the node with this key, or NO_STACK_NODE. The fixed nodes are never found. A reader may call this on the
 * shared store, between BeginStoreRead and ReadWasStable.
 */
extern uint32 FindStackNode(const Store *store, uint64 key);

/* Empties the store, except for the fixed nodes and waits. It then has no step. */
extern void ClearStore(Store *store, TimestampTz now);

/* Rebuilds node_index, after the array of nodes has been replaced or renumbered. */
extern void IndexNodes(Store *store);

/*
 * Adds a node whose key is not in the store yet, and returns its number. If there is no room, returns the node's parent
 * instead, or OTHER_NODE for a root.
 */
extern uint32 AddStackNode(Store *store, StackNode node, const char *label, const char *remark);

/*
 * Returns a hash that tells a node from its siblings, but is the same for every role and database, and for a statement
 * whether or not its text is known. Readers show such nodes as one.
 */
extern uint64 HashNodeIdentity(const Store *store, uint32 node);

/* Records in Store.losses that some calls of this node, before the bucket "until", are not in the store. */
extern void NoteLostCalls(Store *store, const StackNode *node, int32 until);

/* Returns the bucket before which Store.losses says that calls of this node may be missing. */
extern int32 FindLostCalls(const Store *store, const StackNode *node);

/* Extends a node's range of buckets with incomplete counts, so that it includes those from "from" to before "until". */
extern void MarkUncounted(StackNode *node, int32 from, int32 until);

/* Returns the index of the wait with this name, adding it if it is new. Returns OTHER_WAIT if there is no room. */
extern uint32 EnsureWait(Store *store, const char *label);

/*
 * AppendStep begins a new step. AddEntry adds a value to the last step, which must exist. For both, the caller must
 * have made sure that there is room; see MakeRoom.
 */
extern void AppendStep(Store *store, Step step);
extern void AddEntry(Store *store, Entry entry);

static inline const char *
LabelOfNode(const Store *store, uint32 node)
{
	return store->text + store->nodes[node].label;
}

static inline const char *
RemarkOfNode(const Store *store, uint32 node)
{
	return LabelOfNode(store, node) + strlen(LabelOfNode(store, node)) + 1;
}

static inline uint32
FindRootNode(const Store *store, uint32 node)
{
	while (store->nodes[node].parent != NO_STACK_NODE)
		node = store->nodes[node].parent;
	return node;
}

/* Returns the index just past a step's last entry. */
static inline uint32
EndOfStep(const Store *store, uint32 step)
{
	return step + 1 < store->header->used.steps ? store->steps[step + 1].first_entry : store->header->used.entries;
}

/* Rounds towards minus infinity, also for a negative value. */
static inline int64
FloorToMultiple(int64 value, int64 unit)
{
	return value - (value % unit + unit) % unit;
}

static inline TimestampTz
TimeOfBucket(int32 bucket)
{
	return (int64) bucket * BUCKET_US;
}

/*
 * shared.c: the counters
 *
 * Dashboards need totals that only rise. Totals from the store can fall, because its steps expire and its nodes are
 * folded. So the worker also adds each sample to a counter for its type of wait, and to one for its top-level
 * statement. The counters are not saved in the file.
 *
 * A query id selects one set of statement counters. A statement that has no counter takes over the one with the lowest
 * priority in its set, and counts from 0. It inherits that priority, as in the Space-Saving algorithm, so that a
 * statement which is costly now can displace one that used to be.
 */

#define COUNTER_SETS 256
#define COUNTERS_PER_SET 8

typedef struct StatementCounter
{
	int64 query_id; /* 0 while the counter is unused */
	int64 us;
	int64 inherited_us; /* the counter's priority is this plus "us" */
} StatementCounter;

typedef struct CounterSet
{
	ChangeCounter changes; /* for when a counter passes to another statement */
	StatementCounter counters[COUNTERS_PER_SET];
} CounterSet;

typedef struct Counters
{
	int64 by_type[WAIT_TYPES];
	CounterSet by_statement[COUNTER_SETS];
} Counters;

/* Only for the worker. AddToStatementCounter does nothing for the query id 0. */
extern void AddToWaitCounter(Counters *counters, WaitType type, int64 us);
extern void AddToStatementCounter(Counters *counters, int64 query_id, int64 us);

/*
 * shared.c: the history's shared memory, and copying from it
 *
 * The memory has a HistoryState, the store, and a SampledBackend for each PGPROC. Only the worker writes it, except for
 * HistoryState.requests and reset_wanted. Nobody locks it. HistoryState.changes is odd while the worker compacts,
 * resets or loads the store, so a copy is good if that count was even and the same before and after.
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
	uint64 top;			   /* key of the top-level statement's node */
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

/*
 * Compacts the shared store if it is nearly full, which changes the nodes' numbers. The worker calls this before it
 * adds a step, or the nodes and entries for one sample or one count.
 */
extern void MakeRoom(void);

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
 * Returns a private copy of the steps that overlap these times, with their entries and with all nodes, waits and text.
 * The copy is one palloc'd block, which begins at its "header".
 */
extern Store CopyStore(TimestampTz since, TimestampTz until);

/*
 * compact.c: making room in the store
 */

/*
 * Rewrites the store in place, so that its nodes, text and entries take well under "room". Steps older than about a
 * month are dropped. No other time is lost, but it may move to a longer step or to an ancestor of its node. Nodes get
 * new numbers, and keep their keys.
 */
extern void CompactStore(Store *store, StoreCounts room);

#endif
