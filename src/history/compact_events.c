/*
 * compact_events.c
 *	  Merges the store's slow calls and lock holds as their steps grow longer, and thins them out. See compact.h.
 *
 * Both are called events. The history keeps them by "step", an interval of time. A "hold" is the sum of a step's waits
 * behind lock holders that have the same statement, application, table and roles, which LockHold.kind hashes.
 *
 * The newest events always stay, since they are what a DBA in an incident asks for. Of the older slow calls, each
 * statement keeps the same number of its slowest. So one that is always slow cannot crowd out the one slow call of a
 * quick statement. Of the older holds, those that caused the most waiting stay. Readers show the time of the rest as
 * "other".
 */
#include "postgres.h"

#include "history/compact.h"

/* The newest events may take this fraction of the room, whatever they are. */
#define NEWEST_FILL 0.25

/* The store's steps in the order of time. */
typedef struct Intervals
{
	Step *steps;
	uint32 count;
} Intervals;

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int
CompareStarts(const void *a, const void *b)
{
	return ORDER(((const Step *) a)->start, ((const Step *) b)->start);
}

static Intervals
SortIntervals(const Store *store)
{
	Intervals intervals = {palloc(store->header->used.steps * sizeof(Step)), store->header->used.steps};

	memcpy(intervals.steps, store->steps, intervals.count * sizeof(Step));
	qsort(intervals.steps, intervals.count, sizeof(Step), CompareStarts);
	return intervals;
}

/* Moves an event's bucket to the start of the step that has it now. Returns false if it is older than all steps. */
static bool
MoveToStep(Intervals intervals, int32 *bucket)
{
	uint32 low = 0;

	for (uint32 high = intervals.count; low < high;)
	{
		uint32 middle = (low + high) / 2;

		if (intervals.steps[middle].start <= *bucket)
			low = middle + 1;
		else
			high = middle;
	}
	if (low > 0 && *bucket < intervals.steps[low - 1].start + intervals.steps[low - 1].buckets)
		*bucket = intervals.steps[low - 1].start;
	return low > 0;
}

/* Newest first. Within a step by statement, and then slowest first. */
static int
CompareCallsByStep(const void *a, const void *b)
{
	const SlowCall *first = a;
	const SlowCall *second = b;

	if (first->bucket != second->bucket)
		return ORDER(second->bucket, first->bucket);
	return first->statement != second->statement ? ORDER(first->statement, second->statement)
												 : ORDER(second->us, first->us);
}

static int
CompareCallsBySlowness(const void *a, const void *b)
{
	return ORDER(((const SlowCall *) b)->us, ((const SlowCall *) a)->us);
}

/* Keeps each statement's slowest call in each step. Returns how many remain, and leaves the newest first. */
static uint32
MergeSlowCalls(SlowCall *calls, uint32 count, Intervals intervals)
{
	uint32 kept = 0;

	for (uint32 i = 0; i < count; i++)
		if (MoveToStep(intervals, &calls[i].bucket))
			calls[kept++] = calls[i];
	count = kept;
	qsort(calls, count, sizeof(SlowCall), CompareCallsByStep);
	kept = 0;
	for (uint32 i = 0; i < count; i++)
		if (i == 0 || calls[i].bucket != calls[kept - 1].bucket || calls[i].statement != calls[kept - 1].statement)
			calls[kept++] = calls[i];
	return kept;
}

/* Moves "most" of the calls to the front: each statement's slowest, then each one's second slowest, and so on. */
static void
ThinSlowCalls(const Store *store, SlowCall *calls, uint32 count, uint32 most)
{
	uint32 *seen = AllocatePerNode(store, sizeof(uint32));
	uint32 *ranks = palloc(count * sizeof(uint32));
	uint32 *by_rank = palloc0(count * sizeof(uint32));
	uint32 last_rank = 0;
	uint32 kept = 0;

	qsort(calls, count, sizeof(SlowCall), CompareCallsBySlowness);
	for (uint32 i = 0; i < count; i++)
		by_rank[ranks[i] = seen[calls[i].statement]++]++;
	for (; by_rank[last_rank] <= most; last_rank++)
		most -= by_rank[last_rank];

	/* "most" is now what is left for the calls of last_rank. */
	for (uint32 i = 0; i < count; i++)
	{
		if (ranks[i] > last_rank || (ranks[i] == last_rank && most == 0))
			continue;
		most -= ranks[i] == last_rank;
		calls[kept++] = calls[i];
	}
}

/* Newest first, and within a step by kind. */
static int
CompareHoldsByStep(const void *a, const void *b)
{
	const LockHold *first = a;
	const LockHold *second = b;

	return first->bucket != second->bucket ? ORDER(second->bucket, first->bucket) : ORDER(first->kind, second->kind);
}

static int
CompareHoldsByWait(const void *a, const void *b)
{
	return ORDER(((const LockHold *) b)->us, ((const LockHold *) a)->us);
}

/* Merges the holds of each kind in each step into one. Returns how many remain, and leaves the newest first. */
static uint32
MergeHolds(LockHold *holds, uint32 count, Intervals intervals)
{
	uint32 kept = 0;

	for (uint32 i = 0; i < count; i++)
		if (MoveToStep(intervals, &holds[i].bucket))
			holds[kept++] = holds[i];
	count = kept;
	qsort(holds, count, sizeof(LockHold), CompareHoldsByStep);
	kept = 0;
	for (uint32 i = 0; i < count; i++)
	{
		if (i > 0 && CompareHoldsByStep(&holds[kept - 1], &holds[i]) == 0)
			MergeHold(&holds[kept - 1], &holds[i]);
		else
			holds[kept++] = holds[i];
	}
	return kept;
}

bool
CompactEvents(Compaction *compaction)
{
	Store *store = &compaction->store;
	StoreCounts *used = &store->header->used;
	Intervals intervals = SortIntervals(store);
	uint32 calls = MergeSlowCalls(store->slow_calls, used->slow_calls, intervals);
	uint32 holds = MergeHolds(store->holds, used->holds, intervals);
	uint32 newest_calls = (uint32) (NEWEST_FILL * compaction->room.slow_calls);
	uint32 newest_holds = (uint32) (NEWEST_FILL * compaction->room.holds);

	used->slow_calls = Min(calls, (uint32) (FILL * compaction->room.slow_calls));
	used->holds = Min(holds, (uint32) (FILL * compaction->room.holds));
	if (calls > used->slow_calls)
		ThinSlowCalls(store, store->slow_calls + newest_calls, calls - newest_calls, used->slow_calls - newest_calls);
	if (holds > used->holds)
		qsort(store->holds + newest_holds, holds - newest_holds, sizeof(LockHold), CompareHoldsByWait);
	return calls > used->slow_calls || holds > used->holds;
}
