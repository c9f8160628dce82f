/*
 * core_clock.c
 *	  Finds the rate of core's clock against the system clock, where core reads the cycle counter itself.
 *
 * From PostgreSQL 19, core can time a plan by the cycle counter. NTP slews the system clock, in which we keep times,
 * but not core's reading of the counter. Core still times some nodes of a plan that we time, such as a Hash, and a
 * child must not take longer than its parent. So our times for a run are rescaled by how fast core's clock ran during
 * that run.
 */
#include "postgres.h"

#include "timing/timing.h"

/* If the two clocks differ by more than this fraction, the cause is not NTP but a fault or a change of clock. */
#define MAX_SLEW 0.11

/* A shorter run is not rescaled. */
#define MIN_SPAN_NS ONE_MILLISECOND

/* A pair of readings is taken again if they are further apart than this, which is a thousandth of MIN_SPAN_NS. */
#define MAX_GAP_NS ONE_MICROSECOND
#define MAX_TRIES 3

/* An interrupt between the two readings would pass for a difference in rate, so this keeps the closest pair. */
ClockPair
ReadBothClocks(void)
{
	ClockPair best = {0};
	int64 best_gap = PG_INT64_MAX;

	for (int tries = 0; tries < MAX_TRIES && best_gap > MAX_GAP_NS; tries++)
	{
		int64 before = ReadCoreClock();
		int64 system_ns = ReadSystemClock();
		int64 gap = ReadCoreClock() - before;

		if (gap < best_gap)
		{
			best = (ClockPair){before + gap / 2, system_ns};
			best_gap = gap;
		}
	}
	return best;
}

double
FindCoreClockRate(ClockPair began, int64 span_ns)
{
	ClockPair now;
	double rate;

	if (began.core_ns == 0 || span_ns < MIN_SPAN_NS || !CoreUsesCounter())
		return 1;
	now = ReadBothClocks();
	rate = (double) (now.core_ns - began.core_ns) / (double) (now.system_ns - began.system_ns);
	return rate >= 1 - MAX_SLEW && rate <= 1 + MAX_SLEW ? rate : 1;
}
