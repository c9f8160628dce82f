/*
 * slowdown.c
 *	  Works out how much timing slows a query down, from rounds of runs with and without it, and says when the result
 *	  should not be believed.
 *
 * A small spread of the ratios does not prove the result right. A busy scheduler hands out whole time slices, so runs
 * can be wrong by the same factor round after round. We therefore also look at how long each run waited for a CPU, and
 * at whether the median ratio agrees with the ratio of the median times.
 */
#include <math.h>
#include <stdlib.h>

#include "clock/diagnose.h"

/* A run is unreliable if it waited for a CPU for more than this share of its time. */
#define MAX_QUEUED_SHARE 0.1

/* The median ratio and the ratio of the median times may differ by this factor. */
#define MAX_DISAGREEMENT 1.15

typedef struct Summary
{
	double median;
	double noise;
} Summary;

static int
CompareDoubles(const void *a, const void *b)
{
	return (*(const double *) a > *(const double *) b) - (*(const double *) a < *(const double *) b);
}

/* Returns a quantile of a sorted array, interpolating between neighbours. */
static double
Quantile(const double *sorted, int count, double fraction)
{
	double position = fraction * (count - 1);
	int below = (int) position;

	return below + 1 < count ? sorted[below] + (position - below) * (sorted[below + 1] - sorted[below]) : sorted[below];
}

/*
 * Returns the median of the runs' times, each divided by the time in divisors[] unless that is NULL. The noise is half
 * of the median's 95% confidence interval, as a fraction of the median. It is computed like the notch of a box plot:
 * 1.57 times the interquartile range, over the square root of the count.
 */
static Summary
Summarize(const RunTime *runs, const RunTime *divisors, int count)
{
	double sorted[MAX_ROUNDS] = {0};
	double median;
	double spread;

	for (int i = 0; i < count; i++)
		sorted[i] = divisors ? runs[i].ns / fmax(divisors[i].ns, 1) : runs[i].ns;
	qsort(sorted, count, sizeof(double), CompareDoubles);
	median = Quantile(sorted, count, 0.5);
	spread = Quantile(sorted, count, 0.75) - Quantile(sorted, count, 0.25);
	return (Summary){median, count >= 3 ? 1.57 * spread / sqrt(count) / median : NAN};
}

static bool
IsDisturbed(const RunTime *run)
{
	return run->queued_ns > MAX_QUEUED_SHARE * run->ns;
}

Slowdown
JudgeRounds(const RunTime *runs, const RunTime *baseline, int rounds)
{
	Summary base = Summarize(baseline, NULL, rounds);
	Summary ratio = runs == baseline ? (Summary){1, base.noise} : Summarize(runs, baseline, rounds);
	Slowdown result = {.median_ns = Summarize(runs, NULL, rounds).median, .ratio = ratio.median, .noise = ratio.noise};
	double disagreement = ratio.median * base.median / result.median_ns;
	int disturbed = 0;

	for (int i = 0; i < rounds; i++)
		disturbed += IsDisturbed(&runs[i]) || IsDisturbed(&baseline[i]);
	result.starved = 2 * disturbed >= rounds;

	/* Timing cannot speed a query up. A ratio a little under 1 is noise, and one well under 1 is a bad measurement. */
	result.added_ns = fmax(ratio.median - 1, 0) * base.median;
	result.contradictory =
		disagreement > MAX_DISAGREEMENT || disagreement < 1 / MAX_DISAGREEMENT || ratio.median < 1 / MAX_DISAGREEMENT;
	return result;
}
