/*
 * store.h
 *	  The history's store: where the server's time went, by call stack, wait event and time of day.
 *
 * The history worker (worker.h) samples every backend about a hundred times a second. A month of such samples must fit
 * in a fixed amount of shared memory, and be readable at any moment without a lock. So the store keeps totals rather
 * than samples, in these arrays:
 *
 *	  nodes       a tree of stack nodes, one for each call path that was seen: statement > plan > plan node > ...
 *	  text        the labels of the stack nodes
 *	  waits       the names of the wait events that were seen
 *	  steps       the intervals of time for which totals are kept; a new step begins every ten seconds
 *	  entries     the totals of the last step, such as the time of one node in one wait
 *	  packed      those of the earlier steps, in a few bytes each; see entries.h
 *	  slow_calls  single executions that took long
 *	  holds       who held the locks that others waited for
 *
 * For example, if the application "shop" ran a query 40 times between 12:00:00 and 12:00:10:
 *
 *	  stack nodes                       entries of the step that starts at 12:00:00
 *	  2  SELECT count(*) FROM t         times      node 4, running, 0.9 s
 *	  3    Plan 8143                               node 5, running, 2.1 s
 *	  4      Aggregate                             node 5, IO:DataFileRead, 0.4 s
 *	  5        Seq Scan on t            counts     node 2, COUNT_STARTED, 40; COUNT_ENDED, 40; COUNT_ROWS, 40; ...
 *	  6  client backend                 latencies  node 2, 82 to 98 ms, 31; 98 to 115 ms, 9
 *	  7    shop                         senders    node 2, application 7, running, 3.0 s; IO:DataFileRead, 0.4 s
 *
 * A time is a node's self time, which excludes the time of its children. Readers add up the subtrees; see window.h.
 *
 * Only the worker writes the shared store; see shared.h. It appends to the arrays and adds to the entries of the last
 * step, neither of which disturbs a reader. When an array is nearly full, the worker compacts the store: it merges old
 * steps into longer ones, and "folds" the cheapest nodes, which means giving their time to an ancestor.
 *
 * Stack nodes are referred to by number, which is their index in the array. A compaction changes the numbers, so
 * whatever must outlast one refers to a node by its key.
 *
 * The store is saved in a file; see file.h. A new field reaches the file only if file_format.c lists it, and changing a
 * constant that is stored changes the file's format.
 */
#ifndef TSC_HISTORY_STORE_H
#define TSC_HISTORY_STORE_H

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
 * Waits are numbered by their place in the array of waits, which always begins with these two. RUNNING is time without
 * a wait event. OTHER_WAIT is for waits whose names were not kept.
 */
#define RUNNING 0
#define OTHER_WAIT 1
#define FIXED_WAITS 2

/* The label of each of the server's own processes begins with this. */
#define SERVER_PREFIX "Server: "

/* The label of every ROW_BLOCKER node begins with this. */
#define BLOCKED_BY "Blocked by "

/* What a holder of a lock was doing, as in pg_stat_activity. These values are stored in the file. */
typedef enum HolderState
{
	HOLDER_UNKNOWN, /* its state was not known, or it is not a session */
	HOLDER_ACTIVE,
	HOLDER_IDLE_IN_TRANSACTION,
	HOLDER_IDLE,
	HOLDER_STATES
} HolderState;

/* Returns false if "text" is NULL. */
static inline bool
StartsWith(const char *text, const char *start)
{
	return text && strncmp(text, start, strlen(start)) == 0;
}

/* For each state, what comes between BLOCKED_BY and the holder's statement in a label. */
extern const char *const holder_prefixes[HOLDER_STATES];

/* The label of a statement or a function whose backend could not send its text. */
#define UNKNOWN_TEXT_LABEL "(a text that is not known)"

#define MAX_WAITS 512
#define MAX_STEPS 5120

/*
 * A node of the kind ROW_NAME is not a call path, and has no time of its own. It only holds a name for entries, slow
 * calls and holds to refer to. Its node_class is one of these, which are stored in the file.
 */
typedef enum NameClass
{
	NAME_SESSION,	  /* a database, a role, and as its label a backend_type, which is empty if that is not known */
	NAME_APPLICATION, /* the child of a NAME_SESSION, with an application_name */
	NAME_TAGS,		  /* the tags of a statement, in the form of WriteTags */
	NAME_RELATION,	  /* a table's name, or else its oid in "id" */
	NAME_CLASSES
} NameClass;

/* What readers show for a name that the history had no room for. */
#define OTHER_NAME "other"

/*
 * One call path. The node itself is the path's last element: a statement, a plan, a plan node, a function, a line, a
 * phase such as planning, or the holder of a lock.
 */
typedef struct StackNode
{
	uint64 key; /* a hash of the path from the root; a compaction does not change it */

	/*
	 * A statement's statementid, a plan's id, a function's oid, or the query id of a ROW_QUERY_ID; else 0. A root
	 * such as Connecting has its label's key for a statementid. A statement that release 1.2.0 stored has none.
	 */
	int64 id;
	union
	{
		int64 query_id; /* of a statement: the latest that core gave it, or 0. The worker changes this in place */
		int64 tables;	/* of a plan: a hash of the tables that the statement's names stood for, or 0 if unknown */
	};
	uint32 parent; /* a lower node number, or NO_STACK_NODE for a root */
	uint32 label;  /* offset in Store.text of the node's NodeTexts, one after the other */
	Oid database;  /* the label is in this database's encoding */
	Oid role;	   /* the role that a statement, function or blocker ran as; decides who may see it */
	uint32 rank;   /* siblings are shown in ascending order of rank */

	int32 added_at; /* the bucket in which the node was first seen */

	/* The buckets in which this node's counts of calls may be incomplete; none if from >= until. */
	int32 uncounted_from;
	int32 uncounted_until;

	/*
	 * A compaction may add up a cheap node's counts by the hour, in one step of that hour. Before this bucket, the
	 * node's counts are therefore right only for whole hours. It is 0 if no count was moved.
	 */
	int32 hourly_until;
	uint16 kind;	  /* a RowKind */
	uint8 has_folded; /* may include the time of descendants that were folded into it */
	uint8 node_class; /* a NodeClass, or for a ROW_NAME a NameClass */

	/*
	 * Before this bucket, some of the node's time may have been folded into an ancestor or OTHER_NODE. It is 0 if none
	 * was. The type is wide so that the struct has no padding, since its bytes are hashed.
	 */
	int64 folded_until;
} StackNode;

/* A node's strings. When they are passed to the store, NULL stands for an empty one. */
typedef struct NodeTexts
{
	const char *label;
	const char *remark; /* such as "CTE c" */
	const char *table;	/* the table that a plan node reads, writes or locks */
	const char *index;	/* the index that it reads */
} NodeTexts;

/*
 * The kinds of entry, with what Entry.measure and Entry.value are in each. These values are stored in the file.
 * SECTION_TIMES and SECTION_SENDERS divide the same time in two ways.
 */
typedef enum Section
{
	SECTION_TIMES,	   /* a wait, and the node's self time in it, in microseconds */
	SECTION_COUNTS,	   /* a CountKind, and that count */
	SECTION_LATENCIES, /* a bin (see BinOfLatency), and how many executions of a top-level statement took that long */
	SECTION_SENDERS,   /* a wait, and the time of a top-level statement's whole tree in it, for one Sender */
	SECTIONS
} Section;

/* A bit for each Section. */
typedef uint32 SectionSet;

#define SECTION_BIT(section) (1U << (section))
#define ALL_SECTIONS (SECTION_BIT(SECTIONS) - 1)

#define NO_TAGS NO_STACK_NODE

/* Who sent a statement. Either member is OTHER_NODE if the history had no room for it. */
typedef struct Sender
{
	uint32 application; /* a NAME_APPLICATION; or a NAME_SESSION, if there was room only for that */
	uint32 tags;		/* a NAME_TAGS, or NO_TAGS */
} Sender;

/* A total within one step. A step may have several entries for the same thing, which readers combine. */
typedef struct Entry
{
	uint32 node;
	uint16 section;
	uint16 measure;
	int64 value;
	Sender sender; /* zeroed, except in SECTION_SENDERS */

	/*
	 * An entry is "held" if it has samples of a statement that its backend has not identified yet, so that the worker
	 * may still move it to another node; see held.c. This is then the backend's number plus one. Held entries are not
	 * packed.
	 */
	uint32 held_by;
} Entry;

/*
 * An interval of time, and its entries. Steps are stored in the order in which they were made. That is not the order of
 * their start times if the system clock was set back.
 */
typedef struct Step
{
	int32 start;		/* the number of its first bucket */
	uint16 buckets;		/* its length: 1 at first, and up to an hour's worth as it ages */
	uint32 first_entry; /* its entries that are not packed run from here to EndOfStep */
	uint32 period_us;	/* the longest sampling period (mean time between a backend's samples) during the step */
	int64 covered_us;	/* the time for which the worker was sampling */

	/* Where each of its sections ends in Store.packed. Each begins where the one before ends, also across steps. */
	uint32 packed_ends[SECTIONS];
} Step;

/*
 * Slow calls and holds are the store's "events". Each has the start of the step in which it was recorded. The worker
 * still changes those of the last step. They are "pending": they follow the used part of their array, and are not in
 * the file yet.
 */

/* The slowest execution of a statement in one step, if that took at least SLOW_CALL_US. */
typedef struct SlowCall
{
	int32 bucket;
	uint32 statement;
	uint32 application; /* as in Sender */
	int32 pid;
	TimestampTz started;
	int64 us;
	int32 sqlstate;
	uint32 top_row;	   /* the node in which most of its own samples found it, or NO_STACK_NODE if it had none */
	uint16 top_wait;   /* what it mostly did there */
	uint8 top_percent; /* that wait's share of its samples */
	uint8 outcome;	   /* an Outcome */
} SlowCall;

/*
 * A "hold": the waits in one step behind all lock holders that have the same "kind", which is defined below. If a
 * holder is itself waiting for a lock, the wait counts for the holder at the head of that chain.
 */
typedef struct LockHold
{
	int32 bucket;
	uint32 blocker;		/* one of the ROW_BLOCKER nodes that name the holder; any other node if that has been folded */
	uint32 application; /* the holder's, as in Sender */
	uint32 relation;	/* a NAME_RELATION, or OTHER_NODE if none is known */
	uint64 kind;		/* a hash of those three, and of the roles that decide who may see the wait */
	int64 us;			/* the sum of the waits */
	TimestampTz first_seen;
	TimestampTz last_seen;
	uint32 max_waiters; /* behind one holder at one time; 0 if unknown */

	/*
	 * The other fields describe the one holder that blocked others for longest, which was for held_us. In each, 0
	 * stands for unknown.
	 */
	int32 pid;
	int64 held_us;
	TimestampTz xact_start;
	uint8 mode;	 /* a LOCKMODE */
	uint8 state; /* a HolderState */
} LockHold;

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
	uint32 text;   /* in bytes */
	uint32 packed; /* in bytes */
	uint32 slow_calls;
	uint32 holds;
} StoreCounts;

typedef struct StoreHeader
{
	TimestampTz reset_at; /* when the history began, or was last reset */
	int64 samples;		  /* how many samples have found a backend at work */
	int64 folds;		  /* how many compactions have had to fold something */
	StoreCounts used;

	/* How many events follow those in use; see SlowCall. A reader's copy has them in "used". */
	ChangeCounter pending_changes; /* guards those events, and their numbers here and in "used" */
	uint32 pending_slow_calls;
	uint32 pending_holds;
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
	SlowCall *slow_calls;
	LockHold *holds;
	char *text;
	uint8 *packed;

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
 * A block is one piece of memory with a StoreHeader and then the arrays, of the sizes given by "counts".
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

/* Empties entry_index, after the entries have moved. */
extern void ClearEntryIndex(Store *store);

/*
 * Adds a node whose key is not in the store yet, and returns its number. If there is no room, returns the node's parent
 * instead, or OTHER_NODE for a root.
 */
extern uint32 AddStackNode(Store *store, StackNode node, NodeTexts texts);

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

/* Begins a new step, which has no entries. The caller must have made sure that there is room; see MakeRoom. */
extern void AppendStep(Store *store, Step step);

/* Counts the pending events in StoreHeader.used. The worker then adds no more to them, and the next save has them. */
extern void PublishEvents(Store *store);

/* Adds the waits of one LockHold to another of the same kind. */
extern void MergeHold(LockHold *to, const LockHold *from);

/* Finds the strings that follow a label. SizeOfTexts returns the bytes that all take with their terminators. */
extern NodeTexts SplitTexts(const char *label);
extern uint32 SizeOfTexts(NodeTexts texts);

static inline const char *
LabelOfNode(const Store *store, uint32 node)
{
	return store->text + store->nodes[node].label;
}

static inline NodeTexts
TextsOfNode(const Store *store, uint32 node)
{
	return SplitTexts(LabelOfNode(store, node));
}

/*
 * Returns the name of the table that a node works on, or "". A ROW_INDEX takes the table of the plan node above it, so
 * that insertions into a partition's index count for the table that the statement names.
 */
static inline const char *
TableOfNode(const Store *store, uint32 node)
{
	uint32 parent = store->nodes[node].kind == ROW_INDEX ? store->nodes[node].parent : NO_STACK_NODE;

	return TextsOfNode(store, parent != NO_STACK_NODE && store->nodes[parent].kind == ROW_NODE ? parent : node).table;
}

static inline bool
IsNameOfClass(const Store *store, uint32 node, NameClass class)
{
	return node < store->header->used.nodes && store->nodes[node].kind == ROW_NAME &&
		store->nodes[node].node_class == class;
}

static inline uint32
FindRootNode(const Store *store, uint32 node)
{
	while (store->nodes[node].parent != NO_STACK_NODE)
		node = store->nodes[node].parent;
	return node;
}

static inline Step *
GetLastStep(const Store *store)
{
	return store->header->used.steps > 0 ? &store->steps[store->header->used.steps - 1] : NULL;
}

/* Returns the index just past the last of a step's entries that are not packed. */
static inline uint32
EndOfStep(const Store *store, uint32 step)
{
	return step + 1 < store->header->used.steps ? store->steps[step + 1].first_entry : store->header->used.entries;
}

/* Returns the offset in Store.packed at which a section of a step begins. */
static inline uint32
StartOfSection(const Store *store, uint32 step, Section section)
{
	if (section > 0)
		return store->steps[step].packed_ends[section - 1];
	return step > 0 ? store->steps[step - 1].packed_ends[SECTIONS - 1] : 0;
}

/* Maps a hash to the range from 0 to size - 1, without a division. */
static inline uint32
HashToSlot(uint64 hash, uint32 size)
{
	return (uint32) (((hash >> 32) * size) >> 32);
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

/* Returns the first bucket after a step. */
static inline int32
EndBucket(const Step *step)
{
	return step->start + step->buckets;
}

/* May the node's counts of calls be incomplete in any bucket from "from" to before "until"? */
static inline bool
MayLackCalls(const StackNode *node, int64 from, int64 until)
{
	return Max(node->uncounted_from, from) < Min(node->uncounted_until, until);
}

/*
 * compact.c: making room in the store
 */

/*
 * Rewrites the store, so that its arrays use well under the capacities in "room". Steps older than about a month are
 * dropped. No other time is lost, but it may move to a longer step or to an ancestor of its node. Nodes may get new
 * numbers, but keep their keys.
 */
extern void CompactStore(Store *store, StoreCounts room);

#endif
