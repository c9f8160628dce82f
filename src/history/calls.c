/*
 * calls.c
 *	  Groups a window's counted figures by top-level statement: their sums, latencies and slowest calls. See groups.h.
 *
 * These figures are counted by the backends, not sampled. The store keeps them by "step", an interval of ten seconds or
 * more, and GroupCalls sums them by "period", the interval that the user asked for.
 */
#include "postgres.h"

#include <math.h>

#include "history/groups.h"

/*
 * A statement's latencies are shown only if their number is within this fraction of that of its executions. They can
 * lack some if the worker was away, and an execution's latency can land in the step after its counts.
 */
#define MAX_MISSING_LATENCIES 0.002

/* One statement's sums in the period that is being visited. */
typedef struct Sums
{
	bool is_listed;
	int lowest_bin; /* no bin outside these two has a count */
	int highest_bin;
	int64 counts[COUNT_KINDS];
	int64 bins[LATENCY_BINS];
} Sums;

typedef struct CallsBuilder
{
	const Window *window;
	int64 buckets;
	Sums **sums;	/* by node; NULL until the statement has any */
	uint32 *listed; /* the statements that have sums in this period */
	uint32 listed_count;
	StackNode doubts;	 /* only for the union of all visible statements' uncounted ranges and hourly_until */
	int64 counted_until; /* the end of the present period, or of the last step that begins in it if that is later */
	Bytes calls;
} CallsBuilder;

static inline Sums *
TouchSums(CallsBuilder *builder, uint32 node)
{
	uint32 statement = builder->window->totals[node].shown_as;
	Sums *sums = builder->sums[statement];

	if (likely(sums && sums->is_listed))
		return sums;
	if (sums == NULL)
		sums = builder->sums[statement] = palloc0(sizeof(Sums));
	sums->is_listed = true;
	sums->lowest_bin = LATENCY_BINS;
	sums->highest_bin = -1;
	builder->listed[builder->listed_count++] = statement;
	return sums;
}

static bool
HasAllLatencies(int64 latencies, int64 executions)
{
	return executions > 0 && fabs((double) (latencies - executions)) <= MAX_MISSING_LATENCIES * (double) executions;
}

/* Returns the least latency that this fraction of the executions did not exceed, or NaN. */
static double
FindPercentile(const Sums *sums, double fraction)
{
	int64 all = 0;
	int64 seen = 0;
	int bin = sums->lowest_bin;

	for (int i = sums->lowest_bin; i <= sums->highest_bin; i++)
		all += sums->bins[i];
	if (all == 0 || !HasAllLatencies(all, sums->counts[COUNT_ENDED]))
		return NAN;
	while (bin < sums->highest_bin && (double) (seen += sums->bins[bin]) < fraction * (double) all)
		bin++;

	/* Where the answer is the slowest execution itself, it is known exactly. */
	if (fraction * (double) all > (double) (all - 1))
		return (double) sums->counts[COUNT_MAX_US];
	return Min(MiddleOfBin(bin), (double) sums->counts[COUNT_MAX_US]);
}

/*
 * Like IsUncounted, but for one period. Before node->hourly_until, a compaction may have added up the node's counts by
 * the hour, so they are right only for periods of whole hours.
 */
static bool
IsUncountedIn(const CallsBuilder *builder, const PeriodSteps *period, const StackNode *node)
{
	if (builder->buckets == 0)
		return IsUncounted(builder->window, node);
	return MayLackCalls(node, period->start, builder->counted_until) ||
		(period->start < node->hourly_until &&
			(builder->buckets % BUCKETS_PER_HOUR != 0 || builder->window->hour_cut_at < node->hourly_until));
}

/* Appends the Calls of a statement that has sums, and empties those for the next period. */
static void
ListCalls(CallsBuilder *builder, const PeriodSteps *period, uint32 statement)
{
	Sums *sums = builder->sums[statement];
	Calls calls = {period->start, statement, !IsUncountedIn(builder, period, &builder->window->store.nodes[statement]),
		.p50_us = FindPercentile(sums, 0.5), .p99_us = FindPercentile(sums, 0.99)};

	memcpy(calls.counts, sums->counts, sizeof(calls.counts));
	if (!IsHiddenNode(builder->window, statement) && calls.counts[COUNT_ENDED] + calls.counts[COUNT_UNMEASURED] > 0)
		AppendToBytes(&builder->calls, &calls, sizeof(Calls));
	memset(sums->counts, 0, sizeof(sums->counts));
	for (int bin = sums->lowest_bin; bin <= sums->highest_bin; bin++)
		sums->bins[bin] = 0;
	sums->is_listed = false;
}

/* A PeriodVisitor. Counts cannot be divided, so a step that spans several periods counts for the first. */
static void
AddPeriodsCalls(const PeriodSteps *period, void *context)
{
	CallsBuilder *builder = context;
	const Store *store = &builder->window->store;

	builder->counted_until = period->end;
	for (const StepShare *step = period->steps; step < period->steps + period->count; step++)
	{
		if (!step->is_first)
			continue;
		builder->counted_until = Max(builder->counted_until, EndBucket(&store->steps[step->step]));
		foreach_entry (cursor, store, step->step, SECTION_COUNTS)
		{
			CountKind kind = cursor.entry.measure;
			int64 *count = kind == COUNT_STARTED ? NULL : &TouchSums(builder, cursor.entry.node)->counts[kind];

			if (count)
				*count = CombineCounts(kind, *count, cursor.entry.value);
		}
		foreach_entry (cursor, store, step->step, SECTION_LATENCIES)
		{
			Sums *sums = TouchSums(builder, cursor.entry.node);

			sums->bins[cursor.entry.measure] += cursor.entry.value;
			sums->lowest_bin = Min(sums->lowest_bin, cursor.entry.measure);
			sums->highest_bin = Max(sums->highest_bin, cursor.entry.measure);
		}
	}
	for (uint32 i = 0; i < builder->listed_count; i++)
		ListCalls(builder, period, builder->listed[i]);
	builder->listed_count = 0;

	/*
	 * A statement whose counts a compaction moved or dropped may have none left in this period, and then has no row of
	 * its own. A row for OTHER_NODE with is_counted false tells the user that something may be missing.
	 */
	if (period->count > 0 && IsUncountedIn(builder, period, &builder->doubts))
		AppendToBytes(&builder->calls, &(Calls){period->start, OTHER_NODE}, sizeof(Calls));
	if (builder->buckets > 0)
		CheckResultSize(builder->calls.size / sizeof(Calls));
}

static int
CompareCalls(const void *a, const void *b)
{
	const Calls *first = a;
	const Calls *second = b;

	if (first->period != second->period)
		return GREATER_FIRST(second->period, first->period);
	return GREATER_FIRST(first->counts[COUNT_US], second->counts[COUNT_US]);
}

const Calls *
GroupCalls(const Window *window, int64 buckets, uint32 *count)
{
	uint32 nodes = window->store.header->used.nodes;
	CallsBuilder builder = {window, buckets, palloc0(nodes * sizeof(Sums *)), palloc(nodes * sizeof(uint32))};

	for (const StackNode *node = window->store.nodes; node < window->store.nodes + nodes; node++)
	{
		if (node->parent != NO_STACK_NODE || window->totals[node - window->store.nodes].shown_as == HIDDEN_NODE)
			continue;
		MarkUncounted(&builder.doubts, node->uncounted_from, node->uncounted_until);
		builder.doubts.hourly_until = Max(builder.doubts.hourly_until, node->hourly_until);
	}
	EnlargeBytes(&builder.calls, 0);
	VisitPeriods(window, buckets, DT_NOBEGIN, DT_NOEND, AddPeriodsCalls, &builder);
	*count = builder.calls.size / sizeof(Calls);
	qsort(builder.calls.data, *count, sizeof(Calls), CompareCalls);
	return (const Calls *) builder.calls.data;
}

bool
SumLatencies(const Window *window, const bool *matches, int64 *bins)
{
	int64 latencies = 0;
	int64 executions = 0;

	memset(bins, 0, LATENCY_BINS * sizeof(int64));
	for (uint32 step = 0; step < window->store.header->used.steps; step++)
	{
		foreach_entry (cursor, &window->store, step, SECTION_LATENCIES)
		{
			if (!matches[window->totals[cursor.entry.node].shown_as])
				continue;
			bins[cursor.entry.measure] += cursor.entry.value;
			latencies += cursor.entry.value;
		}
	}
	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
	{
		const int64 *counts = window->totals[node].counts;

		if (!matches[node] || window->store.nodes[node].parent != NO_STACK_NODE)
			continue;
		if (IsUncounted(window, &window->store.nodes[node]))
			return false;
		executions += counts ? counts[COUNT_ENDED] + counts[COUNT_UNMEASURED] : 0;
	}
	return executions == 0 || HasAllLatencies(latencies, executions);
}

static int
CompareSlowCalls(const void *a, const void *b)
{
	return GREATER_FIRST(((const SlowCall *) a)->us, ((const SlowCall *) b)->us);
}

/*
 * A slow call belongs to each window in which it ran. The store can have several for one statement and step, until a
 * compaction merges them, so keep only the slowest.
 */
Groups *
GroupSlowCalls(const Window *window, const bool *matches)
{
	const Store *store = &window->store;
	Groups *calls = CreateGroups(sizeof(SlowCall));

	for (const SlowCall *call = store->slow_calls; call < store->slow_calls + store->header->used.slow_calls; call++)
	{
		uint32 statement = window->totals[call->statement].shown_as;
		SlowCall *slowest;

		if (call->bucket < window->first || call->started >= TimeOfBucket(window->last) ||
			IsHiddenNode(window, statement) || (matches && !matches[statement]))
			continue;
		slowest = EnsureGroup(calls, statement, (uint32) call->bucket);
		if (call->us < slowest->us)
			continue;
		*slowest = *call;
		slowest->statement = statement;
		slowest->top_row = call->top_row == NO_STACK_NODE ? NO_STACK_NODE : window->totals[call->top_row].shown_as;
	}
	SortGroups(calls, CompareSlowCalls);
	return calls;
}
