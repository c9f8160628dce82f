/*
 * pace.c
 *	  Weighs clock reads against ticks, as shares of the run's time.
 */
#include "executor/pace.h"

/* Exact times are worth something, so ticks must be clearly cheaper. The gap keeps a run from wavering. */
#define START_RATIO 1.5
#define STOP_RATIO 0.75

/* A short run stays exact: until its reads have cost this many ticks, there is little to save. */
#define PATIENCE_TICKS 16

bool
ShouldSample(const Pace *pace, bool is_sampling)
{
	double reads = 2 * pace->read_ns * pace->calls_per_ms / 1e6;
	double ticks = pace->tick_ns / pace->period_ns;

	if (is_sampling)
		return reads > STOP_RATIO * ticks;
	return reads > START_RATIO * ticks && 2 * pace->read_ns * pace->calls >= PATIENCE_TICKS * pace->tick_ns;
}
