/*
 * rounds.h
 *	  What the times of paired runs say, if anything. Pure functions.
 */
#ifndef TSC_ROUNDS_H
#define TSC_ROUNDS_H

#include <stdbool.h>

#define MAX_ROUNDS 1000

typedef struct RunTime
{
	double ns;
	double queued_ns; /* how much of that was spent waiting for a CPU */
} RunTime;

typedef struct Slowdown
{
	double median_ns;
	double ratio;		/* the median ratio to the baseline of the same round */
	double noise;		/* half of that median's 95% confidence interval, as a fraction of it */
	double added_ns;	/* never negative */
	bool starved;		/* too many rounds waited for a CPU for the median to escape them */
	bool contradictory; /* the figures cannot all be true */
} Slowdown;

extern Slowdown JudgeRounds(const RunTime *runs, const RunTime *baseline, int rounds);

#endif
