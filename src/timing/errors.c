/*
 * errors.c
 *	  Works out how far a time that was estimated from samples can be from the truth.
 *
 * The error has two parts. The random part, "chance", shrinks as samples accumulate, and follows from the estimate's
 * variance. The other part is a bias, which stays however long a query runs. A "hot" call reads no clock, and only
 * stores which node or line is running for the sampler to read. But a CPU works on a hundred or more instructions at
 * once, and other CPUs see its stores late and in bursts. So the sampler sees each call begin and end a little away
 * from where it did, and in a loop that shift is the same for every row. Its direction depends on the CPU and even on
 * the process's memory layout, so it cannot be corrected, only bounded.
 *
 * For a scan that returns a million rows in 60 ms of a query's 200, sampled 800 times:
 *
 *	chance  1.96 * sqrt(800 * 0.3 * 0.7) samples of 0.25 ms           6 ms
 *	bias    the lesser of 1000000 * 15 ns and 0.2 * sqrt(60 * 140)   15 ms
 *	error                                                            21 ms, or 11 points of the query's time
 *
 * The suite "stated_error" of the benchmark checks these errors against perf, on whatever CPU it is run.
 */
#include "postgres.h"

#include <math.h>

#include "timing/timing.h"

/* Standard deviations in the half-width of a 95% interval. */
#define Z_95 1.96

/*
 * How much time one hot call can misplace. This is how long a server's CPU takes for the one or two hundred
 * instructions that it has in flight, at 3 or 4 instructions a cycle and about 3 GHz.
 */
#define BIAS_NS_PER_CALL 15

/*
 * A loop that does almost nothing per row is only about a hundred instructions long, and BIAS_NS_PER_CALL would then
 * allow a node any share of the time. But each sample still finds the loop at one of its instructions. If each
 * instruction is seen too often or too rarely at random, a node's share has the error of one that was estimated from
 * this many independent samples.
 */
#define SHORTEST_LOOP_INSTRUCTIONS 100

double
ChanceErrorNs(double variance)
{
	return Z_95 * sqrt(Max(variance, 0));
}

/* The bound is at most own_ns: we assume that a node or line which few samples found took at most twice that time. */
double
BiasBoundNs(double calls, double own_ns, double around_ns)
{
	double own = Max(own_ns, 0);
	double in_tight_loop = ChanceErrorNs(own * (around_ns - own) / SHORTEST_LOOP_INSTRUCTIONS);

	return Min(calls * BIAS_NS_PER_CALL, Min(in_tight_loop, own));
}

/* Sums over a node's children. Their calls count toward its bias, and their time is not part of its self time. */
typedef struct ChildSums
{
	double calls;
	double ns;
} ChildSums;

/*
 * Returns the number of a node's calls if its time is an estimate, else 0. That is one call per row, plus the last call
 * of each loop, which returns no row.
 */
static double
CountEstimatedCalls(const TimedNode *timed)
{
	return timed->variance > 0 ? InstrRows(timed->node->instrument) + InstrLoops(timed->node->instrument) : 0;
}

double
FindLargestErrorNs(const TimedQuery *query)
{
	ChildSums *children = palloc0(query->id_limit * sizeof(ChildSums));
	double largest = 0;

	for (const TimedNode *timed = query->first; timed; timed = timed->next)
	{
		const TimedNode *parent = timed->parent;

		if (parent == NULL)
			continue;
		children[parent->id].calls += CountEstimatedCalls(timed);

		/* A parent that no worker ran, such as a Gather, does not include the workers' time, so leave that out. */
		children[parent->id].ns += (double) (parent->node->worker_instrument ? InstrTotalNs(timed->node->instrument)
																			 : OwnCoreTimeNs(timed->node));
	}
	for (const TimedNode *timed = query->first; timed; timed = timed->next)
	{
		double calls = CountEstimatedCalls(timed) + children[timed->id].calls;
		double own_ns = (double) InstrTotalNs(timed->node->instrument) - children[timed->id].ns;

		if (timed->variance > 0)
			largest = Max(largest, ChanceErrorNs(timed->variance) + BiasBoundNs(calls, own_ns, (double) query->ns));
	}
	pfree(children);
	return largest;
}
