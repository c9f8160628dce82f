/*
 * tally.h
 *	  The raw counters of one run of a plan, and the pure function that turns them into times.
 *
 * The array is in the order of first calls. Its first element stands for the run
 * itself, which is the caller of the top node.
 */
#ifndef TSC_TALLY_H
#define TSC_TALLY_H

#include "clock/scale.h"

/* Time in calls, callees included. */
typedef struct Spent
{
	int64 ticks;   /* of the run's clock, in exact calls */
	int64 sampled; /* nanoseconds, estimated for hot calls */
} Spent;

typedef struct Tally
{
	int64 since; /* when the exact call in progress began; else 0 */
	int64 calls; /* exact ones */
	Spent total;
	Spent startup; /* of the total, in the first call of each loop */
	int32 caller;  /* the latest */
	bool estimated;
	bool adopted; /* the call in progress began hot, and is timed exactly since the ticks stopped */

	/* A subplan may have several callers. */
	Spent handed_on; /* of its total, what its earlier callers have in "pulled" */
	Spent pulled;

	/* Nanoseconds that others measured. */
	int64 aside_ns;	  /* inner statements and JIT, which the profile shows apart */
	int64 core_ns;	  /* calls that core timed */
	int64 workers_ns; /* calls in parallel workers */
	bool workers_estimated;
} Tally;

typedef struct RunLength
{
	int64 now; /* closes the calls in progress */
	int64 ticks;
	int64 ns;
	TickScale scale;
	double sample_ns; /* how much time the typical sampled moment's tick stands for */
	double hooks_ns;  /* known to lie outside the top node, so no estimate may take it */
} RunLength;

/* Nanoseconds. */
typedef struct Times
{
	double total; /* with callees, and with core_ns */
	double startup;
	double self;
	double workers_self;
	double variance; /* of the two self times together */

	/* Working space. */
	double exact;
	double least;
	double guess;
	double needed;
	double wanted;
	double share;
} Times;

extern void SettleTimes(const Tally *tallies, int32 count, const RunLength *run, Times *times);

/* A faulty counter may have counted anything, but a time is never negative or longer than its run. */
static inline int64
ExactNs(int64 ticks, const RunLength *run)
{
	return TicksToNs(Max(0, Min(ticks, run->ticks)), run->scale);
}

#endif
