/*
 * window.h
 *	  The history between two times, as one reader may see it: a total for each name.
 */
#ifndef TSC_HISTORY_WINDOW_H
#define TSC_HISTORY_WINDOW_H

#include "history/store.h"
#include "profile/record.h"
#include "sampler/sampler.h"

/* The end of a list of waits. */
#define NO_WAITS 0

typedef struct WaitTotal
{
	uint32 wait;
	uint32 next;
	int64 us;
} WaitTotal;

typedef struct Total
{
	int64 self_us;
	int64 total_us;
	int64 calls;
	float variance; /* of self_us */
	uint32 waits;
	uint32 shown_as; /* itself, or the hidden name that stands for it */
	uint32 top;

	/* In beats, for it and all below it. There is nothing of it in the window unless first < last. */
	int32 first;
	int32 last;
} Total;

typedef struct Window
{
	Store store; /* a private copy of the steps that overlap the window */
	Total *totals;
	WaitTotal *waits;
	int64 total_us;
	TimestampTz now;
	int32 first; /* in beats, as is the next */
	int32 last;
	int lost_counts;
} Window;

/* Takes DT_NOBEGIN and DT_NOEND for open ends. Says so if the history's steps are coarser than these times. */
extern Window *ReadWindow(TimestampTz since, TimestampTz until);

/* Returns NO_COUNT if there is no count, or it may be incomplete. */
extern int64 CountCalls(const Window *window, uint32 node);

/* These return text in the reader's encoding. */
extern const char *ImportFrom(const char *text, Oid database);
extern const char *ImportNodeLabel(const Window *window, uint32 node);
extern const char *ImportNodeRemark(const Window *window, uint32 node);

static inline bool
IsInWindow(const Window *window, uint32 node)
{
	return window->totals[node].first < window->totals[node].last;
}

/* It stands for what ran as roles whose statements the reader may not see. */
static inline bool
IsHiddenNode(const Window *window, uint32 node)
{
	return window->store.nodes[node].label == window->store.nodes[HIDDEN_NODE].label;
}

static inline bool
IsBlocker(const Window *window, uint32 node)
{
	return window->store.nodes[node].kind == ROW_BLOCKER;
}

/* A hidden blocker's waits are the reader's own. */
static inline bool
HidesWaits(const Window *window, uint32 node)
{
	return IsHiddenNode(window, node) && !IsBlocker(window, node);
}

static inline TimestampTz
FirstSeen(const Window *window, uint32 node)
{
	return Max(TimeOfBucket(window->totals[node].first),
		Min(window->store.header->reset_at, TimeOfBucket(window->totals[node].last)));
}

static inline TimestampTz
LastSeen(const Window *window, uint32 node)
{
	return Min(TimeOfBucket(window->totals[node].last), Max(window->now, FirstSeen(window, node)));
}

/*
 * Names as the rows of a record, so that the history is shown by the same code as a profile.
 */

/* The names of a window that have anything in it, linked in the order in which they are shown. */
typedef struct WindowTree
{
	const Window *window;
	uint32 *first_children;
	uint32 *next_siblings;
	uint32 *roots; /* costliest first */
	uint32 root_count;
} WindowTree;

extern WindowTree *BuildWindowTree(const Window *window);
extern uint32 ListRootNodes(const Window *window, uint32 *roots);

/* For any record that is made of samples. */
extern void BeginSampledRecord(Record *record);
extern Row *AddStackNodeRow(
	Record *record, const Row *parent, uint32 number, const StackNode *node, const char *label, const char *remark);
extern void AddSampledTime(Record *record, Row *row, uint32 event, int64 us, int64 period_us);

/* Above those of the constant labels. */
#define FIRST_NODE_KEY 100

static inline uint64
RowKeyOfNode(uint32 node)
{
	return (uint64) node + FIRST_NODE_KEY;
}

/* The overflow row has none. */
static inline uint32
NodeOfLine(const ViewLine *line)
{
	return line->key < FIRST_NODE_KEY ? NO_STACK_NODE : (uint32) (line->key - FIRST_NODE_KEY);
}

/*
 * A window cut into equal periods.
 */

/* A step that is longer than a period is spread evenly. Times are in microseconds. */
typedef struct Period
{
	TimestampTz start;
	double covered; /* 0 if the worker was absent */
	double busy;
	double by_type[WAIT_TYPES];
	uint32 top_wait; /* perhaps RUNNING */
	double top_wait_time;
	uint32 top_statement;
} Period;

typedef struct Timeline
{
	Period *periods;
	int32 count;
	int32 longest_step; /* in beats */
} Timeline;

/* Returns a round length in beats that gives about so many periods at most, and that no step exceeds. */
extern int64 ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most);

/* Takes a period's length in beats. Covers the part of the window that has steps, which the caller has bounded. */
extern Timeline CutTimeline(const Window *window, int64 buckets, TimestampTz since, TimestampTz until);

static inline double
CountSessions(const Period *period, double us)
{
	return period->covered > 0 ? us / period->covered : 0;
}

/*
 * The usual causes of an incident, as far as a window has them.
 */

#define MAX_RANKED 10

/* The costliest names of one kind, in that order. */
typedef struct Ranking
{
	int count;
	uint32 nodes[MAX_RANKED];
	int64 us[MAX_RANKED];
} Ranking;

/* Holders at the head of a queue, with all the time that any statement waited for them. Equal labels count as one. */
extern Ranking FindBlockers(const Window *window);

/* Statements at any depth that had several plans, with their time. */
extern Ranking FindChangedPlans(const WindowTree *tree);

/* Lines, with their time but for that of lines within them, and for lock waits. */
extern Ranking FindSlowLines(const Window *window);

/* Returns a statement's plans, in the order in which they were first seen. */
extern List *ListPlans(const WindowTree *tree, uint32 statement);

/* These are for readers. The second returns NULL if the statement has ended, and else says where it is now. */
extern bool MayHaveLiveSamples(int number);
extern Record *ReadLiveRecord(const PGPROC *process, bool *is_in_statement);

#endif
