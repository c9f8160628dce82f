/*
 * histogram.c
 *	  A histogram of the differences (steps) between successive readings of a clock.
 *
 * The buckets are log-linear: each doubling of the value is divided into the same number of equal buckets. That gives
 * percentiles within 1% for any value, in a fixed amount of memory.
 */
#include "clock/diagnose.h"

/* Returns the index of the bucket that holds "ns", which must not be negative. */
static int
BucketOf(int64_t ns)
{
	int shift = 63 - __builtin_clzll((uint64_t) ns | (1 << BUCKET_BITS)) - BUCKET_BITS;

	return (shift << BUCKET_BITS) + (int) (ns >> shift);
}

/* Returns the least value in a bucket. */
static int64_t
BucketStart(int bucket)
{
	int shift = bucket < (1 << BUCKET_BITS) ? 0 : (bucket >> BUCKET_BITS) - 1;

	return (int64_t) (bucket - (shift << BUCKET_BITS)) << shift;
}

void
AddSteps(Histogram *histogram, int64_t ticks, int64_t count)
{
	int64_t ns = TicksToNs(ticks, histogram->scale);

	histogram->count += count;
	if (ticks < 0)
	{
		histogram->backward_steps += count;
		return;
	}
	histogram->buckets[BucketOf(ns)] += count;
	if (ns > histogram->max_ns)
		histogram->max_ns = ns;
	if (ns > 0 && (histogram->smallest_step_ns == 0 || ns < histogram->smallest_step_ns))
		histogram->smallest_step_ns = ns;
}

void
FinishHistogram(Histogram *histogram)
{
	for (int ticks = 0; ticks < SMALL_STEPS; ticks++)
		if (histogram->small[ticks] > 0)
			AddSteps(histogram, ticks, histogram->small[ticks]);
}

int64_t
CountBelow(const Histogram *histogram, int64_t ns)
{
	int64_t count = 0;

	for (int bucket = BucketOf(ns) - 1; bucket >= 0; bucket--)
		count += histogram->buckets[bucket];
	return count;
}

int64_t
PercentileNs(const Histogram *histogram, double percent)
{
	double wanted = (double) (histogram->count - histogram->backward_steps) * percent / 100;
	int64_t seen = 0;

	for (int bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++)
	{
		seen += histogram->buckets[bucket];
		if ((double) seen >= wanted)
			return BucketStart(bucket);
	}
	return histogram->max_ns;
}
