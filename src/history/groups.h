/*
 * groups.h
 *	  Grouping a window of the history by who sent what, by statement, by lock holder, and by what changed.
 *
 * A Window (window.h) is a private copy of a range of the history, to which the user's rights have been applied. The
 * functions here group its entries (totals), slow calls and lock waits for the SQL functions and the report, which only
 * format the results. Whatever belongs to a role that the user may not see is left out, or else summed under
 * HIDDEN_NODE where times have to add up.
 *
 * Most of them collect their results in Groups, an array with a hash table:
 *
 *	  Groups *groups = CreateGroups(sizeof(Sum));
 *
 *	  ((Sum *) EnsureGroup(groups, statement, wait))->us += us;
 *
 * Everything is allocated in the current memory context. Texts are in this session's encoding.
 */
#ifndef TSC_HISTORY_GROUPS_H
#define TSC_HISTORY_GROUPS_H

#include "history/window.h"

/*
 * groups.c
 */

typedef struct Groups
{
	Size item_size;
	uint32 count;
	Bytes items; /* in the order in which they were added */
	struct groupmap_hash *map;
} Groups;

extern Groups *CreateGroups(Size item_size);

/* Returns the item with this key of two parts, which begins zeroed. It may move when another is added. */
extern void *EnsureGroup(Groups *groups, uint64 first, uint64 second);

/* The same, but returns NULL rather than add one. */
extern void *FindGroup(const Groups *groups, uint64 first, uint64 second);

/* Sorts the items, after which none can be found or added. */
extern void SortGroups(Groups *groups, int (*compare)(const void *a, const void *b));

static inline void *
GetGroup(const Groups *groups, uint32 index)
{
	return groups->items.data + index * groups->item_size;
}

/* Raises an error if a result by period has grown to too many rows. */
extern void CheckResultSize(Size rows);

/* The result of a comparison for qsort that puts the greater value first. */
#define GREATER_FIRST(a, b) (((a) < (b)) - ((a) > (b)))

/*
 * senders.c: the sampled time by who sent it. The window must have been read WITH_SENDERS.
 */

/*
 * A top-level statement's time in one period, for one wait and one sender (the application and the statement's tags).
 */
typedef struct Load
{
	int64 period; /* the bucket at which it starts */
	uint32 statement;
	uint32 wait;
	Sender sender; /* both are HIDDEN_NODE if the statement is */
	double us;
} Load;

/* Returns Loads, in the order of their periods. "buckets" is as for VisitPeriods. */
extern Groups *GroupLoad(const Window *window, int64 buckets);

typedef enum Dimension
{
	BY_DATABASE,
	BY_ROLE,
	BY_APPLICATION,
	BY_BACKEND_TYPE,
	BY_WAIT,
	BY_TABLE,
	BY_INDEX,
	BY_TAG,
} Dimension;

/* Return a name, or the oid as text if the object has been dropped; or NULL for InvalidOid. */
extern const char *NameDatabase(Oid database);
extern const char *NameRole(Oid role);

/*
 * Returns the database, role, application or backend type of a Sender.application, as "dimension" asks; or NULL if it
 * has none or that is unknown.
 */
extern const char *NameApplication(const Window *window, uint32 application, Dimension dimension);

/* Returns a sender's tags as WriteTags does, or NULL if they are hidden or were not recorded. */
extern const char *ImportTags(const Window *window, Sender sender);

/* Has any statement that the user may see had a tag with this key, at any time? */
extern bool HasTagKey(const Window *window, const char *key);

/* The time of one value of a Dimension, such as one database or one table. */
typedef struct Share
{
	const char *name; /* NULL for the time that has none, such as that of statements without the tag */
	double us;
	uint32 statement; /* the top-level statement that had most of it */
	double statement_us;
} Share;

/*
 * Returns Shares that add up to the window's time, the largest first. "load" is from GroupLoad, and "key" is the tag's.
 * Unless "statement" is NO_STACK_NODE, only the time of that top-level statement counts.
 */
extern Groups *GroupByName(
	const Window *window, const Groups *load, Dimension dimension, const char *key, uint32 statement);

/*
 * calls.c: the counted figures of top-level statements
 */

typedef struct Calls
{
	int64 period; /* as in Load */
	uint32 statement;
	bool is_counted; /* false if some of the counts may be missing */
	int64 counts[COUNT_KINDS];
	double p50_us; /* NaN if unknown */
	double p99_us;
} Calls;

/* Returns an array of Calls, in the order of their periods. The window must have been read WITH_LATENCIES. */
extern const Calls *GroupCalls(const Window *window, int64 buckets, uint32 *count);

/*
 * Sums the latencies of the statements for which matches[node] is true into "bins", which has LATENCY_BINS elements.
 * Returns false if some of their executions may be missing. The window must have been read WITH_LATENCIES.
 */
extern bool SumLatencies(const Window *window, const bool *matches, int64 *bins);

/* Returns the latency in the middle of a bin. */
static inline double
MiddleOfBin(int bin)
{
	return (double) (StartOfBin(bin) + StartOfBin(bin + 1) - 1) / 2;
}

/*
 * Returns the window's SlowCalls, the slowest first, with each node replaced by its Total.shown_as. "matches" is as for
 * SumLatencies, or NULL for all statements.
 */
extern Groups *GroupSlowCalls(const Window *window, const bool *matches);

/*
 * lock_holders.c
 */

/* The lock holders that have the same statement, role, application and table. The texts may be NULL. */
typedef struct LockHolder
{
	LockHold hold; /* the sum of their waits; "blocker" has been replaced by its Total.shown_as */
	const char *query;
	const char *role;
	const char *application;
	const char *relation;
} LockHolder;

/* Returns LockHolders, those that caused the most waiting first. */
extern Groups *GroupLockHolders(const Window *window);

/* Return a holder's mode as pg_locks has it, and its state as pg_stat_activity has it; or NULL. */
extern const char *NameLockMode(const LockHolder *holder);
extern const char *NameHolderState(const LockHolder *holder);

/*
 * Of the ROW_BLOCKER nodes that are known to stand for this holder, returns the one with the most self time. Its
 * ancestors are the statements that queued behind the holder.
 */
extern uint32 FindLongestQueue(const Window *window, const LockHolder *holder);

/*
 * changes.c
 */

/*
 * What has changed about a statement. From REASON_NEW on, causes come before their possible effects: a new plan can
 * cause a spill, for example.
 */
typedef enum ChangeReason
{
	REASON_ERRORS,
	REASON_NEW,
	REASON_PLAN,
	REASON_SPILL,
	REASON_CALLS,
	REASON_ROWS,
	REASON_BUFFERS,
	REASON_WAL,
	REASON_WAIT,
	REASON_SLOWER, /* only if no other reason explains the added time */
	REASONS
} ChangeReason;

/* How a top-level statement differs between two windows. The earlier one is scaled to the length of the later. */
typedef struct Change
{
	uint32 statement; /* in the later window, as "plan" and "wait" are */
	double added_us;
	double calls_before; /* these four are NaN if unknown */
	double calls;
	double mean_before_us;
	double mean_us;
	bool holds[REASONS]; /* which reasons apply */
	bool fails_more;	 /* REASON_ERRORS applies, and the errors have grown by more than chance explains */

	/*
	 * By how much each figure has grown. For errors it is their number, and for a plan or a wait the added
	 * microseconds.
	 */
	double factors[REASONS];
	uint32 plan; /* for REASON_PLAN: the new plan, which may be that of an inner statement */
	uint32 wait; /* for REASON_WAIT */
} Change;

/*
 * Returns the window to compare "later" with. An open "until" means the start of "later", and an open "since" makes the
 * range as long as "later". An "until" that is less than the longest step past the start of "later" is moved back to
 * that start, so that the two windows do not share a step.
 */
extern const Window *ReadEarlierWindow(const Window *later, TimestampTz since, TimestampTz until);

/*
 * Returns a List of the Changes that are more than chance, those that added the most time first. "later" must have been
 * read WITH_LATENCIES.
 */
extern List *FindChanges(const Window *earlier, const Window *later);

/*
 * onset.c
 */

typedef struct TimeRange
{
	TimestampTz first;
	TimestampTz last;
} TimeRange;

/*
 * Returns the part of the later window in which a changed statement took its added time, or with by_errors, had its
 * errors. "window" is the later one of FindChanges.
 */
extern TimeRange FindWhenWorse(const Window *window, const Change *change, bool by_errors);

#endif
