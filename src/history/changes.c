/*
 * changes.c
 *	  Finds the top-level statements that take more time or fail more often than in an earlier window, and why. See
 *	  groups.h.
 *
 * No two windows of a steady load are equal: calls arrive at random, differ in length, and are only sampled. So a
 * statement has changed only if its added time is large beside the whole window's time, and several times what chance
 * explains. Then each of its figures is compared by the call, so that thirty times the calls are not also reported as
 * thirty times the buffers:
 *
 *					 calls     buffers     waiting
 *	  earlier		   100         400       0.1 s
 *	  later			 3,000      12,000       3.0 s		calls x30
 *	  or later		   100       3,600       0.1 s		buffers per row x9
 *
 * A window has a tree of stack nodes: statements, plans, plan nodes and so on. The two windows number those
 * differently, so they are matched by a hash of the path from the root.
 */
#include "postgres.h"

#include <math.h>

#include "utils/timestamp.h"

#include "history/groups.h"

/* Added time or calls must be this many standard deviations of chance. Errors are rarer, and need fewer. */
#define MIN_DEVIATIONS 4
#define MIN_ERROR_DEVIATIONS 3

/*
 * Mean latencies are compared only if each window has this many executions. Their standard deviation is taken to be at
 * least this fraction of the mean.
 */
#define MIN_COMPARED_CALLS 3
#define MIN_VARIATION 0.05

/* A statement's time must have grown by this factor, by this share of the window's time, and by this much. */
#define MIN_TIME_FACTOR 1.25
#define MIN_SHARE 0.01
#define MIN_ADDED_US (100 * 1000)

/*
 * A busy machine alone makes statements slower and waits longer, and the server's own processes work in bursts. So a
 * slowdown without a new plan, and without more calls, rows, buffers or WAL, must pass these higher thresholds.
 */
#define MIN_UNCOUNTED_SHARE 0.1
#define MIN_UNCOUNTED_US (500 * 1000)
#define MIN_SLOWER_FACTOR 3

/*
 * A statement that the earlier window lacks, but that ran at some time before, is reported as new only with this many
 * calls. A process such as the checkpointer has no calls, and must take this share of the later window's time.
 */
#define FEW_CALLS 10
#define MIN_BURST_SHARE 0.25

/* By how much the calls, or any figure of a call, must have grown to be a reason. */
#define MIN_CALLS_FACTOR 1.5
#define MIN_FACTOR 2

/* A plan or a wait is a reason only if it accounts for this share of the added time. */
#define MIN_REASON_SHARE 0.25

/* A plan is new if its share of the calls of its rivals (see Rivals) has grown by this factor. */
#define NEW_PLAN_FACTOR 10

/*
 * The earlier window's counts are scaled to the later one's length, unless the two differ by less than this fraction.
 */
#define SAME_LENGTH 0.01

/* Sums over the latencies of a top-level statement. */
typedef struct Spread
{
	double squares;		/* of their distances from their mean */
	double bins;		/* of the numbers of their bins, which grow with the logarithm of the latency */
	double bin_squares; /* of the squares of those numbers */
} Spread;

/* One of the two windows, with what it takes to match its nodes. */
typedef struct Side
{
	const Window *window;
	uint64 *paths;	 /* by node: the hash of its path from the root */
	Spread *spreads; /* by node */
	Groups *waits;	 /* for the path of a top-level statement and the hash of a wait's name: a WaitSum */
	Groups *rivals;	 /* by a statement and a set of tables: the Rivals that are its plans over just those */
	int64 *times;	 /* by node: from SumWithoutLocks */
} Side;

/* A plan's "rivals" are all plans of the same statement over the same tables, itself included. These are their sums. */
typedef struct Rivals
{
	int64 calls;
	int64 us;		 /* without lock waits */
	bool is_inexact; /* the calls or the time may be incomplete */
} Rivals;

typedef struct WaitSum
{
	uint32 statement;
	uint32 wait;
	int64 us;
} WaitSum;

typedef struct Comparison
{
	Side earlier;
	Side later;
	Groups *nodes;	 /* for a path: the earlier window's node, as a uint32 */
	double scale;	 /* the later window's length, in lengths of the earlier */
	Change *changes; /* one for each top-level statement of the later window */
	uint32 *places;	 /* by the later window's node: the index of its Change */
} Comparison;

const Window *
ReadEarlierWindow(const Window *later, TimestampTz since, TimestampTz until)
{
	TimestampTz start = TimeOfBucket(later->first);
	int64 length = Min(TimeOfBucket(later->last), Max(later->now, start + 1)) - start;

	if (until == DT_NOEND || (since < start && until > start && until < start + TimeOfBucket(FindLongestStep(later))))
		until = start;
	if (since == DT_NOBEGIN)
		since = Max(until, MIN_TIMESTAMP) - length;
	return ReadWindow(since, until, WITH_LATENCIES);
}

static void
SumWaits(Side *side, uint32 node)
{
	const Window *window = side->window;
	uint32 top = window->totals[node].top;

	for (uint32 at = window->totals[node].waits; at != NO_WAITS && !HidesWaits(window, node);
		 at = window->waits[at].next)
	{
		uint32 wait = window->waits[at].wait;
		WaitSum *sum = EnsureGroup(side->waits, side->paths[top], HashText(window->store.waits[wait].text));

		*sum = (WaitSum){top, wait, sum->us + window->waits[at].us};
	}
}

/* Returns a plan's Rivals in the window "in". "plan" is a node of the window "of". */
static Rivals *
EnsureRivals(const Side *in, const Side *of, uint32 plan)
{
	const StackNode *node = &of->window->store.nodes[plan];

	return EnsureGroup(in->rivals, of->paths[node->parent], (uint64) node->tables);
}

static Spread *
SumSpreads(const Window *window)
{
	Spread *spreads = palloc0(window->store.header->used.nodes * sizeof(Spread));

	for (uint32 step = 0; step < window->store.header->used.steps; step++)
	{
		uint32 node = NO_STACK_NODE;
		double mean_us = 0;

		foreach_entry (cursor, &window->store, step, SECTION_LATENCIES)
		{
			double calls = (double) cursor.entry.value;
			double bin = cursor.entry.measure;
			double distance;

			if (window->totals[cursor.entry.node].shown_as != node)
				mean_us = FindMeanUs(window, node = window->totals[cursor.entry.node].shown_as);
			distance = MiddleOfBin(cursor.entry.measure) - mean_us;
			spreads[node].squares += calls * distance * distance;
			spreads[node].bins += calls * bin;
			spreads[node].bin_squares += calls * bin * bin;
		}
	}
	return spreads;
}

static Side
BuildSide(const Window *window)
{
	uint32 count = window->store.header->used.nodes;
	Side side = {window, palloc(count * sizeof(uint64)), SumSpreads(window), CreateGroups(sizeof(WaitSum)),
		CreateGroups(sizeof(Rivals)), SumWithoutLocks(window)};

	for (uint32 node = 0; node < count; node++)
	{
		uint32 parent = window->store.nodes[node].parent;

		if (!IsInWindow(window, node))
			continue;
		side.paths[node] =
			MixKey(HashNodeIdentity(&window->store, node), parent == NO_STACK_NODE ? 0 : side.paths[parent] + 1);
		SumWaits(&side, node);
		if (window->store.nodes[node].kind == ROW_PLAN)
		{
			Rivals *rivals = EnsureRivals(&side, &side, node);

			rivals->calls += window->totals[node].calls;
			rivals->us += side.times[node];
			rivals->is_inexact |= window->totals[node].calls > 0 && CountTimedCalls(window, node) == NO_COUNT;
		}
	}
	return side;
}

/* Returns the earlier window's node for one of the later's, or NO_STACK_NODE if it has nothing of that. */
static uint32
FindEarlierNode(const Comparison *comparison, uint32 node)
{
	const uint32 *found = FindGroup(comparison->nodes, comparison->later.paths[node], 0);

	return found ? *found : NO_STACK_NODE;
}

static const Total *
FindEarlierTotal(const Comparison *comparison, uint32 node)
{
	static const Total none = {0};
	uint32 earlier = FindEarlierNode(comparison, node);

	return earlier == NO_STACK_NODE ? &none : &comparison->earlier.window->totals[earlier];
}

static void
IndexEarlierWindow(Comparison *comparison)
{
	const Window *window = comparison->earlier.window;

	comparison->nodes = CreateGroups(sizeof(uint32));
	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		if (IsInWindow(window, node))
			*(uint32 *) EnsureGroup(comparison->nodes, comparison->earlier.paths[node], 0) = node;
}

/*
 * Returns by how many standard deviations the later count exceeds what a steady rate would give. At such a rate, each
 * of the events of both windows falls into the later one with a chance that is its share of their length.
 */
static double
CountDeviations(double earlier, double later, double scale)
{
	double chance = scale / (1 + scale);
	double all = earlier + later;

	return all > 0 ? (later - all * chance) / sqrt(all * chance * (1 - chance)) : 0;
}

/*
 * Returns the added time in standard deviations of chance. One part of chance is sampling. The other is that calls
 * arrive at random, so that the variance of their total time is the sum of their squared latencies. Both windows are
 * taken to have the earlier one's latencies, so that one very slow call in the later is not excused by its own size.
 */
static double
TimeDeviations(const Comparison *comparison, const Change *change)
{
	const Total *before = FindEarlierTotal(comparison, change->statement);
	uint32 old = FindEarlierNode(comparison, change->statement);
	double squares =
		before->calls > 0 ? (double) before->total_us * (double) before->total_us / (double) before->calls : 0;
	double sampling = comparison->later.window->totals[change->statement].total_variance;
	double scale = comparison->scale;

	/* Without latencies, we assume that they varied by as much as their mean. */
	squares += old != NO_STACK_NODE && FindMeasuredCounts(comparison->earlier.window, old)
		? comparison->earlier.spreads[old].squares
		: squares;

	/* A much shorter earlier window may have no samples at all, so its variance is estimated from the later one's. */
	if (scale > MIN_FACTOR)
		sampling *= 1 + scale;
	return change->added_us / sqrt(sampling + scale * scale * before->total_variance + scale * (1 + scale) * squares);
}

/* Returns the number of a statement's latencies in a window, or 0 unless it has those of all the executions. */
static double
CountLatencies(const Side *side, uint32 node)
{
	const int64 *counts = node != NO_STACK_NODE ? FindMeasuredCounts(side->window, node) : NULL;

	return counts ? (double) counts[COUNT_ENDED] : 0;
}

/* Returns the variance of a statement's mean latency, or NaN if that is not known. */
static double
FindVarianceOfMean(const Side *side, uint32 node)
{
	double calls = CountLatencies(side, node);

	if (calls < MIN_COMPARED_CALLS)
		return NAN;
	return Max(side->spreads[node].squares / (calls - 1), pow(MIN_VARIATION * FindMeanUs(side->window, node), 2)) /
		calls;
}

/*
 * Returns the growth of the mean latency in standard deviations of chance, or NaN. Unlike in TimeDeviations, each
 * window has its own variance, so a few slow calls are no change. The number of calls plays no part.
 */
static double
LatencyDeviations(const Comparison *comparison, const Change *change)
{
	return (change->mean_us - change->mean_before_us) /
		sqrt(FindVarianceOfMean(&comparison->earlier, FindEarlierNode(comparison, change->statement)) +
			FindVarianceOfMean(&comparison->later, change->statement));
}

static double
FindVarianceOfMeanBin(const Spread *spread, double calls)
{
	return Max(spread->bin_squares - spread->bins * spread->bins / calls, 0) / (calls - 1) / calls;
}

/*
 * Does a typical call surely take twice as long as before? One call that stalled can make the mean latency too
 * uncertain for LatencyDeviations, although all the others are slower too. It hardly moves the mean of the bins.
 */
static bool
HasTypicalLatencyDoubled(const Comparison *comparison, const Change *change)
{
	uint32 old = FindEarlierNode(comparison, change->statement);
	double old_calls = CountLatencies(&comparison->earlier, old);
	double calls = CountLatencies(&comparison->later, change->statement);
	const Spread *before;
	const Spread *after;
	double deviation;

	if (Min(old_calls, calls) < MIN_COMPARED_CALLS)
		return false;
	before = &comparison->earlier.spreads[old];
	after = &comparison->later.spreads[change->statement];
	deviation = sqrt(FindVarianceOfMeanBin(before, old_calls) + FindVarianceOfMeanBin(after, calls));
	return after->bins / calls - before->bins / old_calls >= Max(BINS_PER_DOUBLING, MIN_DEVIATIONS * deviation);
}

static void
NoteFactor(Change *change, ChangeReason reason, double before, double after)
{
	change->factors[reason] = after / before;
	change->holds[reason] = after > 0 && after >= MIN_FACTOR * before;
}

/* Returns a count per successful execution. */
static double
PerCall(const int64 *counts, CountKind kind)
{
	return (double) counts[kind] / (double) (counts[COUNT_ENDED] - counts[COUNT_ERRORS]);
}

/* A call that finds no row still reads buffers, so it counts as one row. */
static double
BuffersPerRow(const int64 *counts)
{
	return (PerCall(counts, COUNT_BLOCKS_HIT) + PerCall(counts, COUNT_BLOCKS_READ)) /
		Max(PerCall(counts, COUNT_ROWS), 1);
}

static double
WalPerRow(const int64 *counts)
{
	return PerCall(counts, COUNT_WAL_BYTES) / Max(PerCall(counts, COUNT_ROWS), 1);
}

/*
 * Compares the rows, buffers, WAL and spills of two windows. The earlier figures are raised to at least one row, one
 * buffer and 64 bytes of WAL, so that growth from next to nothing does not give a huge factor.
 */
static void
CompareCounts(Change *change, const int64 *before, const int64 *after)
{
	if (before[COUNT_ENDED] == before[COUNT_ERRORS] || after[COUNT_ENDED] == after[COUNT_ERRORS])
		return;
	NoteFactor(change, REASON_ROWS, Max(PerCall(before, COUNT_ROWS), 1), PerCall(after, COUNT_ROWS));
	NoteFactor(change, REASON_BUFFERS, Max(BuffersPerRow(before), 1), BuffersPerRow(after));
	NoteFactor(change, REASON_WAL, Max(WalPerRow(before), 64), WalPerRow(after));
	NoteFactor(change, REASON_SPILL, PerCall(before, COUNT_TEMP_BLOCKS), PerCall(after, COUNT_TEMP_BLOCKS));
}

/*
 * Returns a statement's Change, with all that can be worked out from its own node. ComparePlans and CompareWaits add
 * what needs its descendants.
 */
static Change
CompareStatement(const Comparison *comparison, uint32 statement)
{
	const Window *later = comparison->later.window;
	const Window *earlier = comparison->earlier.window;
	uint32 old = FindEarlierNode(comparison, statement);
	int64 calls = CountCalls(later, statement);
	int64 old_calls = old == NO_STACK_NODE ? 0 : CountCalls(earlier, old);
	const int64 *counts = FindMeasuredCounts(later, statement);
	const int64 *old_counts = old == NO_STACK_NODE ? NULL : FindMeasuredCounts(earlier, old);
	double scale = comparison->scale;
	Change change = {statement,
		(double) later->totals[statement].total_us - scale * (double) FindEarlierTotal(comparison, statement)->total_us,
		old_calls == NO_COUNT || (old == NO_STACK_NODE && IsUncounted(earlier, &later->store.nodes[statement]))
			? NAN
			: scale * (double) old_calls,
		calls == NO_COUNT ? NAN : (double) calls, old == NO_STACK_NODE ? NAN : FindMeanUs(earlier, old),
		FindMeanUs(later, statement)};

	/*
	 * If a client sends as fast as it can, slower calls mean fewer calls and the same total. So go by the time per
	 * call. A long call may have run mostly outside the window, so that is capped at the statement's time within it.
	 */
	if (counts && old_counts && change.calls < change.calls_before)
		change.added_us = Min(Max(change.added_us, change.calls * (change.mean_us - change.mean_before_us)),
			(double) later->totals[statement].total_us);
	change.holds[REASON_NEW] = old == NO_STACK_NODE;
	change.factors[REASON_CALLS] = change.calls / change.calls_before;
	change.holds[REASON_CALLS] = change.calls_before > 0 && change.factors[REASON_CALLS] >= MIN_CALLS_FACTOR &&
		CountDeviations((double) old_calls, change.calls, scale) >= MIN_DEVIATIONS;
	if (counts && old_counts)
		CompareCounts(&change, old_counts, counts);
	if (counts && (old_counts || change.calls_before == 0))
	{
		NoteFactor(&change, REASON_ERRORS,
			old_counts ? (double) old_counts[COUNT_ERRORS] / (double) old_counts[COUNT_ENDED] : 0,
			(double) counts[COUNT_ERRORS] / (double) counts[COUNT_ENDED]);
		change.factors[REASON_ERRORS] = (double) counts[COUNT_ERRORS];
	}
	return change;
}

/*
 * Returns the time that a plan of the later window took beyond what its calls would have taken with the earlier plans.
 * So a new plan is not blamed for more calls or for a lock. Without exact figures for the plans, all its time counts if
 * the calls of its top-level statement have become slower, and otherwise none.
 */
static double
FindTimeAddedByPlan(const Comparison *comparison, const Change *change, uint32 plan, Rivals old)
{
	int64 calls = CountTimedCalls(comparison->later.window, plan);
	double us = (double) comparison->later.times[plan];

	if (old.is_inexact || calls == NO_COUNT)
		return change->mean_us >= MIN_FACTOR * change->mean_before_us ? us : 0;
	return us - (double) calls * (double) old.us / (double) old.calls;
}

/* Gives each Change the plan in its tree that has taken over from others, and that added the most time. */
static void
ComparePlans(const Comparison *comparison)
{
	const Window *later = comparison->later.window;

	for (uint32 plan = 0; plan < later->store.header->used.nodes; plan++)
	{
		const Total *total = &later->totals[plan];
		const Total *before;
		Change *change;
		Rivals old;
		double added_us;

		if (later->store.nodes[plan].kind != ROW_PLAN || total->calls == 0)
			continue;
		before = FindEarlierTotal(comparison, plan);
		change = &comparison->changes[comparison->places[total->top]];
		old = *EnsureRivals(&comparison->earlier, &comparison->later, plan);
		if (old.calls == 0)
			continue;
		added_us = FindTimeAddedByPlan(comparison, change, plan, old);
		if (added_us <= Max(change->factors[REASON_PLAN], MIN_REASON_SHARE * change->added_us) ||
			(double) total->calls / (double) EnsureRivals(&comparison->later, &comparison->later, plan)->calls <
				NEW_PLAN_FACTOR * (double) before->calls / (double) old.calls)
			continue;
		change->holds[REASON_PLAN] = true;
		change->factors[REASON_PLAN] = added_us;
		change->plan = plan;
	}
}

/* Gives each Change the wait that added the most time, beyond what more calls explain. */
static void
CompareWaits(const Comparison *comparison)
{
	const Side *later = &comparison->later;

	for (uint32 i = 0; i < later->waits->count; i++)
	{
		const WaitSum *sum = GetGroup(later->waits, i);
		Change *change = &comparison->changes[comparison->places[sum->statement]];
		const WaitSum *before = FindGroup(comparison->earlier.waits, later->paths[sum->statement],
			HashText(later->window->store.waits[sum->wait].text));
		double due_us = before ? (double) before->us * comparison->scale : 0;

		if (change->holds[REASON_CALLS] || change->factors[REASON_CALLS] < 1)
			due_us *= change->factors[REASON_CALLS];
		if ((double) sum->us < MIN_FACTOR * due_us ||
			(double) sum->us - due_us <= Max(change->factors[REASON_WAIT], MIN_REASON_SHARE * change->added_us))
			continue;
		change->holds[REASON_WAIT] = true;
		change->factors[REASON_WAIT] = (double) sum->us - due_us;
		change->wait = sum->wait;
	}
}

static bool
HasMoreErrors(const Comparison *comparison, const Change *change)
{
	const int64 *before = FindEarlierTotal(comparison, change->statement)->counts;

	return change->holds[REASON_ERRORS] &&
		CountDeviations(before ? (double) before[COUNT_ERRORS] : 0, change->factors[REASON_ERRORS],
			comparison->scale) >= MIN_ERROR_DEVIATIONS;
}

/*
 * A statement that the earlier window lacks need not be new. It may only be rare, or it may have been folded into
 * "other" there for lack of memory.
 */
static bool
IsSurelyNew(const Comparison *comparison, const Change *change)
{
	const Window *later = comparison->later.window;

	if (isnan(change->calls_before))
		return false;
	if (change->calls / comparison->scale >= FEW_CALLS)
		return true;
	return comparison->scale <= MIN_FACTOR &&
		(later->store.nodes[change->statement].added_at >= later->first ||
			(isnan(change->calls) && change->added_us >= MIN_BURST_SHARE * (double) later->total_us));
}

/* Decides whether a statement's added time is a change. Sets REASON_SLOWER if it is one that nothing explains. */
static bool
HasMoreTime(const Comparison *comparison, Change *change)
{
	const Window *later = comparison->later.window;
	const bool *holds = change->holds;
	double us = (double) later->totals[change->statement].total_us;
	double share = change->added_us / (double) later->total_us;
	bool is_slower =
		LatencyDeviations(comparison, change) >= MIN_DEVIATIONS || HasTypicalLatencyDoubled(comparison, change);
	bool has_grown = us >= MIN_TIME_FACTOR * (us - change->added_us);

	if (share < MIN_SHARE || change->added_us < MIN_ADDED_US)
		return false;

	/*
	 * A few calls with unusual parameters can raise the rows, buffers, WAL or spills of a steady statement. So these
	 * reasons count only if the calls as a whole have surely become slower too.
	 */
	if (is_slower &&
		(holds[REASON_SPILL] || (has_grown && (holds[REASON_ROWS] || holds[REASON_BUFFERS] || holds[REASON_WAL]))))
		return true;
	if (!has_grown || !(is_slower || TimeDeviations(comparison, change) >= MIN_DEVIATIONS) ||
		(holds[REASON_NEW] && !IsSurelyNew(comparison, change)))
		return false;
	if (holds[REASON_CALLS] || holds[REASON_PLAN] || (holds[REASON_NEW] && !isnan(change->calls)))
		return true;
	if (share < MIN_UNCOUNTED_SHARE || change->added_us < MIN_UNCOUNTED_US)
		return false;
	if (holds[REASON_WAIT] || holds[REASON_NEW])
		return true;
	change->factors[REASON_SLOWER] =
		is_slower ? change->mean_us / change->mean_before_us : us / (us - change->added_us);
	return change->holds[REASON_SLOWER] =
			   change->factors[REASON_SLOWER] >= MIN_SLOWER_FACTOR && (is_slower || isnan(change->calls));
}

static int
CompareAddedTimes(const ListCell *a, const ListCell *b)
{
	return GREATER_FIRST(((const Change *) lfirst(a))->added_us, ((const Change *) lfirst(b))->added_us);
}

List *
FindChanges(const Window *earlier, const Window *later)
{
	Comparison comparison = {
		BuildSide(earlier), BuildSide(later), .scale = (double) later->covered_us / (double) earlier->covered_us};
	uint32 *roots = palloc(later->store.header->used.nodes * sizeof(uint32));
	uint32 count = ListRootNodes(later, roots);
	List *changes = NIL;

	if (earlier->covered_us == 0 || later->covered_us == 0)
		return NIL;
	if (fabs(comparison.scale - 1) < SAME_LENGTH)
		comparison.scale = 1;
	IndexEarlierWindow(&comparison);
	comparison.changes = palloc_extended(count * sizeof(Change), MCXT_ALLOC_HUGE);
	comparison.places = palloc(later->store.header->used.nodes * sizeof(uint32));
	for (uint32 i = 0; i < count; i++)
		comparison.changes[comparison.places[roots[i]] = i] = CompareStatement(&comparison, roots[i]);
	ComparePlans(&comparison);
	CompareWaits(&comparison);
	for (Change *change = comparison.changes; change < comparison.changes + count; change++)
	{
		bool has_more_time = change->statement >= FIXED_NODES && HasMoreTime(&comparison, change);

		change->fails_more = HasMoreErrors(&comparison, change);
		if (!has_more_time && !change->fails_more)
			continue;

		/* If the statement is reported only for its errors, drop the reasons that would explain added time. */
		for (ChangeReason reason = REASON_PLAN; reason < REASONS; reason++)
			change->holds[reason] &= has_more_time;
		changes = lappend(changes, change);
	}
	list_sort(changes, CompareAddedTimes);
	return changes;
}
