/*
 * slowdown.c
 *	  Turns the times of paired runs into a slowdown, and says when not to believe it.
 *
 * The spread of the ratios is not enough for that. A busy scheduler hands out
 * whole time slices, so runs can be wrong by the same factor round after round.
 */
#include <math.h>
#include <stdlib.h>

#include "clock/diagnose.h"

/* A run that waited for a CPU for more than this share of its time is spoiled. */
#define MAX_QUEUED_SHARE 0.1

/* Two figures for the same thing may differ by this factor. */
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

static double
Quantile(const double *sorted, int count, double fraction)
{
	double position = fraction * (count - 1);
	int below = (int) position;

	return below + 1 < count ? sorted[below] + (position - below) * (sorted[below + 1] - sorted[below]) : sorted[below];
}

/* Summarizes times, each divided by its divisor if there are any. The noise is a box plot's notch. */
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

/* For the baseline against itself, the noise is that of its time. */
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

	/* Instruments speed nothing up: a ratio a little under 1 is noise, and one well under it is nonsense. */
	result.added_ns = fmax(ratio.median - 1, 0) * base.median;
	result.contradictory =
		disagreement > MAX_DISAGREEMENT || disagreement < 1 / MAX_DISAGREEMENT || ratio.median < 1 / MAX_DISAGREEMENT;
	return result;
}
