/*
 * window.h
 *	  Reading the history: its totals between two times, as far as the current user may see them.
 *
 * The store (store.h) has a tree of stack nodes, one for each call path. It keeps each node's time by step, which is an
 * interval of one or more ten-second "buckets", and it changes all the time. A reader wants stable totals for a range
 * of time, and must not see the statements of roles whose privileges it lacks. So a SQL function that shows a range of
 * time first makes a Window: a private copy of the steps that overlap the range, with a Total for each stack node. The
 * user's rights are applied once, while those totals are made.
 *
 * For example, to list the top-level statements of a range, costliest first:
 *
 *	  Window *window = ReadWindow(since, until, 0);
 *	  WindowTree *tree = BuildWindowTree(window);
 *
 *	  for (uint32 i = 0; i < tree->root_count; i++)
 *	      show(ImportNodeLabel(window, tree->roots[i]), window->totals[tree->roots[i]].total_us);
 *
 * A node is passed by its number, which indexes both window->store.nodes and window->totals. The copy has all the
 * store's nodes, including those that the user may not see and those with nothing in the range. Show only nodes for
 * which IsInWindow is true, as a WindowTree does. Everything is allocated in the current memory context.
 */
#ifndef TSC_HISTORY_WINDOW_H
#define TSC_HISTORY_WINDOW_H

#include "history/shared.h"

/*
 * window.c: making a window, and walking its tree
 */

/* Ends a list of WaitTotals. Element 0 of Window.waits is therefore unused. */
#define NO_WAITS 0

/* The time that one node spent in one wait. */
typedef struct WaitTotal
{
	uint32 wait; /* an index into Store.waits; never RUNNING */
	uint32 next; /* the index in Window.waits of the node's next wait, or NO_WAITS */
	int64 us;
} WaitTotal;

/* One stack node's totals over the window. */
typedef struct Total
{
	int64 self_us;		  /* running and waiting, without the node's descendants */
	int64 total_us;		  /* with the descendants */
	int64 calls;		  /* may be incomplete; use CountCalls */
	int64 *counts;		  /* by CountKind, without COUNT_STARTED; NULL if it has none. May be incomplete too */
	float variance;		  /* of self_us, which is estimated from samples */
	float total_variance; /* of total_us */
	uint32 waits;		  /* the index in Window.waits of the node's first wait, or NO_WAITS */
	uint32 shown_as;	  /* what takes its time: itself, a node that it is merged into, or a hidden placeholder */
	uint32 top;			  /* the root of the node's tree, or HIDDEN_NODE if the user may not see that root */

	/*
	 * The buckets from "first" up to but excluding "last" span the steps in which the node or a descendant has entries.
	 * If there is no such step, first >= last.
	 */
	int32 first;
	int32 last;
} Total;

typedef struct Window
{
	Store store;	  /* a private copy of the steps that overlap the window */
	Total *totals;	  /* by node */
	WaitTotal *waits; /* the elements of all nodes' lists of waits */
	int64 total_us;	  /* of all nodes */
	int64 covered_us; /* the time for which the worker was sampling */
	TimestampTz now;  /* when the copy was made */
	int32 first;	  /* the bucket at which the earliest step starts */
	int32 last;		  /* the bucket after the latest step; first >= last if there is no step */

	/*
	 * The window's start if that leaves out a part of its first hour; else its end if that leaves out a part of its
	 * last hour; else PG_INT32_MAX. Counts that a compaction added up by the hour are wrong for a part of an hour; see
	 * StackNode.hourly_until.
	 */
	int32 hour_cut_at;
} Window;

/* Options of ReadWindow. Without the first two, the window's steps lack those sections. */
#define WITH_LATENCIES SECTION_BIT(SECTION_LATENCIES)
#define WITH_SENDERS SECTION_BIT(SECTION_SENDERS)
#define BY_ROLE_AND_DATABASE SECTION_BIT(SECTIONS) /* do not merge a statement's roles and databases */

/*
 * Pass DT_NOBEGIN or DT_NOEND for an open end; the latter means the present. The window includes the whole of each step
 * that overlaps the range, and a NOTICE is raised if that adds ten seconds or more at either end.
 */
extern Window *ReadWindow(TimestampTz since, TimestampTz until, uint32 options);

/* Returns a node's number of executions, or NO_COUNT if it has none, is hidden, or its count may be incomplete. */
extern int64 CountCalls(const Window *window, uint32 node);

/*
 * Like CountCalls, for dividing the node's sampled time by. Also returns NO_COUNT if some of that time may have been
 * folded away, since the calls are kept.
 */
extern int64 CountTimedCalls(const Window *window, uint32 node);

/* Returns a top-level statement's counts, or NULL if it is hidden, or if they do not cover all its executions. */
extern const int64 *FindMeasuredCounts(const Window *window, uint32 node);

/* Returns the mean time of a node's executions: as measured if possible, and otherwise from samples; or else NaN. */
extern double FindMeanUs(const Window *window, uint32 node);

/*
 * The store keeps each text in the encoding of the database that it came from. These functions return it in this
 * session's encoding.
 */
extern const char *ImportNodeLabel(const Window *window, uint32 node);
extern const char *ImportNodeRemark(const Window *window, uint32 node);

/* Does the node or any descendant have time or calls to show in this window? */
static inline bool
IsInWindow(const Window *window, uint32 node)
{
	return window->totals[node].first < window->totals[node].last;
}

/* May the window lack some of this node's calls, or have some from outside it? */
static inline bool
IsUncounted(const Window *window, const StackNode *node)
{
	return MayLackCalls(node, window->first, window->last) || window->hour_cut_at < node->hourly_until;
}

/* Is this a placeholder for statements, functions or blockers that ran as roles which the user may not see? */
static inline bool
IsHiddenNode(const Window *window, uint32 node)
{
	return window->store.nodes[node].label == window->store.nodes[HIDDEN_NODE].label;
}

/* Does the node stand for the holder of a lock that its parent waited for? */
static inline bool
IsBlocker(const Window *window, uint32 node)
{
	return window->store.nodes[node].kind == ROW_BLOCKER;
}

/*
 * Must the node's waits be kept from the user? Those of a hidden blocker need not be, because they are the waits of the
 * blocked statement, which the user may see.
 */
static inline bool
HidesWaits(const Window *window, uint32 node)
{
	return IsHiddenNode(window, node) && !IsBlocker(window, node);
}

/*
 * Returns the start of the window's first step in which the node's subtree has entries, or the last reset if that came
 * later in the step.
 */
static inline TimestampTz
FirstSeenInWindow(const Window *window, uint32 node)
{
	return Max(TimeOfBucket(window->totals[node].first),
		Min(window->store.header->reset_at, TimeOfBucket(window->totals[node].last)));
}

/*
 * Returns when the history first saw a node, which may be long before the window. If that is not known, or the node is
 * hidden, returns FirstSeenInWindow.
 */
static inline TimestampTz
FirstSeen(const Window *window, uint32 node)
{
	int32 added_at = window->store.nodes[node].added_at;

	if (added_at == PG_INT32_MIN || IsHiddenNode(window, node))
		return FirstSeenInWindow(window, node);
	return Min(Max(TimeOfBucket(added_at), window->store.header->reset_at), FirstSeenInWindow(window, node));
}

/*
 * Returns the end of the last step in which the node's subtree has entries, or the present if that step has not ended.
 */
static inline TimestampTz
LastSeen(const Window *window, uint32 node)
{
	return Min(TimeOfBucket(window->totals[node].last), Max(window->now, FirstSeenInWindow(window, node)));
}

/* Returns when the window begins. Its first step may have begun before the last reset. */
static inline TimestampTz
StartOfWindow(const Window *window)
{
	return Max(TimeOfBucket(window->first), Min(window->store.header->reset_at, TimeOfBucket(window->first + 1)));
}

/* The nodes for which IsInWindow is true, linked in the order in which they are shown. */
typedef struct WindowTree
{
	const Window *window;
	uint32 *first_children; /* by node; NO_STACK_NODE for a leaf */
	uint32 *next_siblings;	/* by node; NO_STACK_NODE for the last child, and not set for a root */
	uint32 *roots;			/* costliest first */
	uint32 root_count;
} WindowTree;

extern WindowTree *BuildWindowTree(const Window *window);

/* Fills "roots" as in a WindowTree, and returns their number. The array must have room for all the window's nodes. */
extern uint32 ListRootNodes(const Window *window, uint32 *roots);

/*
 * merge.c: showing several stack nodes as one
 */

/*
 * Sets Total.shown_as so that siblings which stand for the same thing are shown as one. With by_role, those of
 * different roles or databases stay apart. Call it after the hidden nodes have been dealt with, and before any entry is
 * summed.
 */
extern void MergeNodes(Window *window, bool by_role);

/*
 * Returns an array that says for each node whether it is a statement that has this statementid, or has had this query
 * id.
 */
extern bool *FindStatementsById(const Window *window, int64 id);

/*
 * live.c: stack nodes as the rows of a record, and the record of a statement that is still running
 *
 * A Record (profile/record.h) is the tree of rows that holds one statement's profile. Turning stack nodes into rows
 * lets the code that shows a profile show the history too.
 */

/* Marks a new record as one whose times all come from samples. */
extern void BeginSampledRecord(Record *record);

/*
 * Adds a row for the stack node with this number. "parent" is NULL for the top row. Past the record's limits, returns
 * its overflow row.
 */
extern Row *AddStackNodeRow(
	Record *record, const Row *parent, uint32 number, const StackNode *node, const char *label, const char *remark);

/*
 * Adds time to a row. "event" is a wait_event_info, or 0 for running. period_us is the time between the samples, from
 * which the row's variance grows; pass 0 to leave the variance alone.
 */
extern void AddSampledTime(Record *record, Row *row, uint32 event, int64 us, int64 period_us);

/*
 * A row's key is its node's number plus this. The lower keys belong to constant labels, such as that of the overflow
 * row.
 */
#define FIRST_NODE_KEY 100

static inline uint64
RowKeyOfNode(uint32 node)
{
	return (uint64) node + FIRST_NODE_KEY;
}

/* Returns the stack node that a line of a View shows, or NO_STACK_NODE for the line of the overflow row. */
static inline uint32
NodeOfLine(const ViewLine *line)
{
	return line->key < FIRST_NODE_KEY ? NO_STACK_NODE : (uint32) (line->key - FIRST_NODE_KEY);
}

/* A quick test of whether the history worker's last sample found the backend with this PGPROC number at work. */
extern bool MayHaveLiveSamples(int number);

/*
 * Returns a record of the history's samples of the statement that a process is running. Its summary.active is the row
 * that the last sample found. Returns NULL if the statement has ended or has no samples, or if no worker runs.
 * Otherwise sets *is_in_statement to whether the backend's slot shows a statement in progress, which it does not early
 * in parsing. The caller must check the user's rights.
 */
extern Record *ReadLiveRecord(const PGPROC *process, bool *is_in_statement);

/*
 * periods.c: a window cut into periods of equal length
 */

/* The part of one step that lies in a period. */
typedef struct StepShare
{
	uint32 step;
	double share;  /* the fraction of its length */
	bool is_first; /* no earlier period has a part of it */
} StepShare;

typedef struct PeriodSteps
{
	int64 start; /* in buckets */
	int64 end;
	const StepShare *steps;
	uint32 count;
} PeriodSteps;

typedef void (*PeriodVisitor)(const PeriodSteps *period, void *context);

/*
 * Calls "visit" for each period of this many buckets, in order. The periods start at multiples of that length, and
 * cover the range from "since" to "until", except what lies before the first step or after the last. The caller must
 * make sure that they are not too many. With 0 buckets, the whole window is one period.
 */
extern void VisitPeriods(
	const Window *window, int64 buckets, TimestampTz since, TimestampTz until, PeriodVisitor visit, void *context);

/* Returns the length in buckets of the window's longest step. */
extern int32 FindLongestStep(const Window *window);

/*
 * timeline.c: the active sessions in each period
 */

/*
 * The totals of one period, in microseconds. A step that overlaps several periods is divided among them in proportion
 * to the overlap.
 */
typedef struct Period
{
	TimestampTz start;
	double covered;				/* the time for which the history worker was sampling; 0 if it was absent */
	double busy;				/* the time of all sessions together, running or waiting */
	double by_type[WAIT_TYPES]; /* "busy", split by WaitType */

	/* The wait with the most time, of the WaitType with the most time. It indexes Store.waits, and may be RUNNING. */
	uint32 top_wait;
	double top_wait_time;
	uint32 top_statement; /* the root node with the most time in top_wait */
} Period;

typedef struct Timeline
{
	Period *periods;
	int32 count;
} Timeline;

/*
 * Returns a round length for the periods, in buckets, that gives no more than about "most" of them and is not shorter
 * than any step of the window.
 */
extern int64 ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most);

/* The arguments are as for VisitPeriods. */
extern Timeline CutTimeline(const Window *window, int64 buckets, TimestampTz since, TimestampTz until);

/* Converts one of a period's times to the mean number of sessions that it stands for. */
static inline double
MeanSessions(const Period *period, double us)
{
	return period->covered > 0 ? us / period->covered : 0;
}

/*
 * plan_changes.c: where one plan took over from another
 */

/* The numbers are those of stack nodes. The statement may be top-level or nested. */
typedef struct PlanChange
{
	uint32 statement;
	uint32 old_plan;
	uint32 new_plan;
	TimestampTz at; /* the start of the step in which the new plan began to take over */
} PlanChange;

/*
 * Returns a list of PlanChanges, in which those of a statement are together. A plan is the new plan of at most one.
 * Plans that serve side by side, that read different tables, or that were hardly used make no change.
 */
extern List *FindPlanChanges(const Window *window);

/*
 * ranking.c: the usual causes of an incident, ranked by their time in a window
 */

#define MAX_RANKED 10

/* The costliest nodes of one kind, each with the time by which it was ranked, costliest first. */
typedef struct Ranking
{
	int count;
	uint32 nodes[MAX_RANKED];
	int64 us[MAX_RANKED];
} Ranking;

/* Ranks the statements of a list of PlanChanges. Each change counts with the time of the costlier of its plans. */
extern Ranking RankChangedStatements(const Window *window, const List *changes);

/*
 * Ranks PL/pgSQL lines by their time. That includes the statements that a line ran, but neither nested lines nor waits
 * for heavyweight locks.
 */
extern Ranking FindSlowLines(const Window *window);

/*
 * Returns each node's total time less its waits for heavyweight locks, in an array by node. Those waits are the doing
 * of the lock's holder.
 */
extern int64 *SumWithoutLocks(const Window *window);

#endif
