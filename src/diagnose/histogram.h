/*
 * histogram.h
 *	  The distribution of the differences between back-to-back clock reads.
 */
#ifndef TSC_HISTOGRAM_H
#define TSC_HISTOGRAM_H

#include "clock/scale.h"

/* Differences of fewer ticks than this are counted first and converted later. */
#define SMALL_STEPS 4096

/* Buckets are one nanosecond wide up to 256, and 128 to an octave from there. */
#define BUCKET_BITS 7
#define BUCKETS ((64 - BUCKET_BITS) << BUCKET_BITS)

/* Starts out zeroed but for the scale. */
typedef struct Histogram
{
	TickScale scale;
	int64_t small[SMALL_STEPS];

	/* Complete after FinishHistogram. */
	int64_t buckets[BUCKETS];
	int64_t count; /* backward steps included */
	int64_t backward_steps;
	int64_t smallest_step_ns; /* zero if the clock never advanced */
	int64_t max_ns;
} Histogram;

extern void AddSteps(Histogram *histogram, int64_t ticks, int64_t count);
extern void FinishHistogram(Histogram *histogram);
extern int64_t CountBelow(const Histogram *histogram, int64_t ns);
extern int64_t PercentileNs(const Histogram *histogram, double percent);

/* Counts one difference, usually in a single increment. */
static inline void
AddStep(Histogram *histogram, int64_t ticks)
{
	if (__builtin_expect((uint64_t) ticks < SMALL_STEPS, 1))
		histogram->small[ticks]++;
	else
		AddSteps(histogram, ticks, 1);
}

#endif
