/*
 * store.h
 *	  The history itself: a tree of names, and for each step of time the cells that say what each name took.
 *
 * It is five arrays that only grow, until a compaction rewrites them. They are the
 * same in shared memory, in a reader's copy and in the file, so changing a struct
 * or a number here changes the file's format.
 */
#ifndef TSC_HISTORY_STORE_H
#define TSC_HISTORY_STORE_H

#include "storage/latch.h"

#include "history/backend.h"
#include "profile/record.h"
#include "sampler/sampler.h"

/* Steps begin and end at multiples of this, counted in "beats" from PostgreSQL's epoch. */
#define BUCKET_US (10 * USECS_PER_SEC)
#define BUCKETS_PER_HOUR 360

#define NO_STACK_NODE PG_UINT32_MAX

/* Every history begins with these. The first takes what is folded at the top; the second is for readers. */
#define OTHER_NODE 0
#define HIDDEN_NODE 1
#define FIXED_NODES 2

/* A cell's wait is one of these, or a later entry of the waits. */
#define RUNNING 0
#define OTHER_WAIT 1
#define FIXED_WAITS 2
#define CALL_COUNT PG_UINT32_MAX

/* Begins the label of a row for a lock's holder. */
#define BLOCKED_BY "Blocked by "

#define MAX_WAITS 512
#define MAX_STEPS 5120

typedef struct StackNode
{
	uint64 key;	   /* a hash of its path from the top */
	int64 id;	   /* a statement's query id, or a plan's id; else 0 */
	uint32 parent; /* an earlier name, or NO_STACK_NODE */
	uint32 label;  /* an offset into the text. A remark follows it */
	Oid database;  /* whose encoding the label has */
	Oid role;	   /* what it ran as, if it is a statement, a function or a blocker */
	uint32 rank;   /* orders it among its siblings */

	/* Counts of its calls may be missing in these beats. There are none unless from < until. */
	int32 uncounted_from;
	int32 uncounted_until;
	uint16 kind; /* a RowKind */
	uint8 has_folded;
	uint8 node_class; /* a NodeClass */
} StackNode;

typedef struct Entry
{
	uint32 node;
	uint32 wait;
	int64 value; /* microseconds, or calls */
} Entry;

/*
 * In shared memory, the upper bits of "wait" may say that the worker holds the entry for a
 * backend, and may yet change its node; see held.c. Copies and the file have no such marks.
 */
#define WAIT_BITS 10

static inline bool
IsHeld(const Entry *entry)
{
	return entry->wait != CALL_COUNT && entry->wait >> WAIT_BITS != 0;
}

static inline uint32
WaitOfEntry(const Entry *entry)
{
	return IsHeld(entry) ? entry->wait & ((1 << WAIT_BITS) - 1) : entry->wait;
}

static inline uint32
MarkAsHeld(uint32 wait, int number)
{
	Assert(wait < MAX_WAITS);
	return wait | (uint32) (number + 1) << WAIT_BITS;
}

/* Steps are in the order in which they were made, which is not that of their times if the clock was set back. */
typedef struct Step
{
	int32 start;
	uint16 buckets;
	uint16 lost_counts; /* a bit for each ClassOfCount */
	uint32 first_entry;
	uint32 period_us; /* the longest mean time between looks */
	int64 covered_us; /* how much of it the looks stand for */
} Step;

typedef struct WaitLabel
{
	char text[2 * NAMEDATALEN];
} WaitLabel;

typedef struct StoreCounts
{
	uint32 entries;
	uint32 steps;
	uint32 nodes;
	uint32 waits;
	uint32 text;
} StoreCounts;

typedef struct StoreHeader
{
	TimestampTz reset_at;
	int64 samples;
	int64 folds;
	StoreCounts used;
	int32 forgotten_until; /* a name that is new now may have had calls before this beat */
} StoreHeader;

typedef struct Store
{
	StoreHeader *header;
	Entry *entries;
	Step *steps;
	StackNode *nodes;
	WaitLabel *waits;
	char *text;

	/* Only sums that are written have these. */
	StoreCounts room;
	uint32 *node_index;	 /* twice as many entries as there is room for names */
	uint32 *entry_index; /* of one step's cells; an entry outside those is free */
	uint32 entry_index_size;
} Store;

/* A block is a census, and then the arrays. */
extern Size SizeOfBlock(StoreCounts counts);
extern Store LayOutBlock(char *block, StoreCounts counts);

/* Sums that are written have their indexes after the block. */
extern StoreCounts FindRoom(Size bytes);
extern Size SizeWithIndexes(StoreCounts room);
extern Store LayOutWithIndexes(char *block, StoreCounts room);

/* Returns NO_STACK_NODE if there is none. A reader may call this one too. */
extern uint32 FindStackNode(const Store *store, uint64 key);

extern void ClearStore(Store *store, TimestampTz now);
extern void IndexNodes(Store *store);

/* Without room, returns the parent, or OTHER_NODE. */
extern uint32 AddStackNode(Store *store, StackNode node, const char *label, const char *remark);
extern uint32 EnsureWait(Store *store, const char *label);

/* These need room. A cell goes to the last step. */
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

static inline uint32
EndOfStep(const Store *store, uint32 step)
{
	return step + 1 < store->header->used.steps ? store->steps[step + 1].first_entry : store->header->used.entries;
}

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
 * Totals that only rise, for dashboards. The sums do not: their steps expire, and their rows are folded.
 *
 * A new statement takes the lowest meter of its set, and counts on from there. So one
 * that loses its meter and comes back has no less than it had.
 */

#define COUNTER_SETS 256
#define COUNTERS_PER_SET 8

typedef struct StatementCounter
{
	int64 query_id; /* 0 while it is unused */
	int64 us;
	int64 inherited_us;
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

/* For the worker. The second does nothing for the query id 0. */
extern void AddToWaitCounter(Counters *counters, WaitType type, int64 us);
extern void AddToStatementCounter(Counters *counters, int64 query_id, int64 us);

/*
 * The history's shared memory. Only the worker writes it, but for the two requests.
 *
 * Nobody locks it. The seen is odd while the worker changes the sums in any
 * other way than by adding, and a copy is good if it was even and the same before and after.
 */

#define HISTORY_MEMORY_SETTING "pg_tsc_instr.history_memory"
#define MAX_LIVE_SAMPLES 64

typedef struct HistoryState
{
	ChangeCounter changes; /* for rewrites of the store. Its count is 0 until the file has been read */
	Latch *latch;		   /* the worker's, while it runs */
	int64 period_us;
	int64 late_us;
	int64 most_late_us;
	Counters counters;

	/* Readers ask for the latest counts by adding to the first, and for a reset by setting the last. */
	uint32 requests;
	uint32 answered;
	TimestampTz reset_wanted;
} HistoryState;

/* The looks that found the same, in the statement that a backend is running. */
typedef struct LiveSample
{
	uint64 node; /* a key */
	uint32 event;
	bool is_workers;
	int64 us;
} LiveSample;

/* What the worker keeps of each backend. It outlasts the worker, and the backend. */
typedef struct SampledBackend
{
	uint32 seen_serial;
	uint32 seen_losses[COUNT_CLASSES];

	ChangeCounter changes; /* guards the rest */
	pid_t pid;			   /* 0 unless it was at work in the last look */
	TimestampTz message;
	TimestampTz began;
	uint64 top; /* a key, as is the next */
	uint64 innermost;
	int64 rest_us; /* of the samples that had to make way */
	int count;
	LiveSample samples[MAX_LIVE_SAMPLES];
} SampledBackend;

extern int history_memory_mb;

/* For _PG_init, while preloading. Returns whether there is a history. */
extern bool RequestHistoryState(void);

/* Returns NULL if there is no history. Otherwise the rest may be called. */
extern HistoryState *GetHistoryState(void);
extern Store *GetSharedStore(void);
extern SampledBackend *GetSampledBackend(int number);

/* For the worker, before each path of names and its cells. May compact the sums. */
extern void MakeRoom(void);

/* For a reader. Like BeginRead on HistoryState.changes, but first waits until the store is loaded and not being
 * rewritten. */
extern uint32 BeginStoreRead(void);

/* Has the worker take all counts, and any reset. Waits for that only briefly. */
extern void AskWorker(void);

/* Copies the steps that overlap these times. It is one allocation, which begins with the census. */
extern Store CopyStore(TimestampTz since, TimestampTz until);

/*
 * Making room in the sums, without losing any time.
 */

/* Afterwards the sums take well under this room. Names get other numbers, and keep their keys. */
extern void CompactStore(Store *store, StoreCounts room);

/*
 * The history on disk. Whatever goes wrong with the file is only logged.
 */

/* Fills empty sums, if there is a good file. */
extern void LoadHistory(Store *store);

/* A thread writes, so that a slow disk costs no looks. Each save must be ended before the next begins. */
extern void BeginSaving(void);

/* Returns whether no save is under way any more. */
extern bool EndSaving(bool waits);

#endif
