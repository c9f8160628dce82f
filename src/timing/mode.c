/*
 * mode.c
 *	  Finds a clock for the mode that was asked for. Never fails.
 */
#include "postgres.h"

#include "clock/clock.h"
#include "timing/state.h"

#define COST_BURSTS 4
#define COST_READS 32

const struct config_enum_entry timing_mode_options[] = {
	[MODE_AUTO] = {"auto", MODE_AUTO, false},
	[MODE_TSC] = {"tsc", MODE_TSC, false},
	[MODE_TSC_ORDERED] = {"tsc_ordered", MODE_TSC_ORDERED, false},
	[MODE_SYSTEM] = {"system", MODE_SYSTEM, false},
	[MODE_SAMPLED] = {"sampled", MODE_SAMPLED, false},
	[MODE_OFF] = {"off", MODE_OFF, false},
	{"rdtsc", MODE_TSC, true},
	{"rdtscp", MODE_TSC_ORDERED, true},
	{NULL, 0, false},
};

int timing_mode = MODE_AUTO;
double sample_interval_ms = 1;

const char *
ModeName(TimingMode mode)
{
	return timing_mode_options[mode].name;
}

/* May calibrate the counter, the first time. */
ClockChoice
ChooseClock(TimingMode mode)
{
	bool ordered = mode == MODE_TSC_ORDERED;
	const char *no_counter;

	if (mode == MODE_OFF || mode == MODE_SYSTEM)
		return (ClockChoice){MODE_SYSTEM, NULL};
	no_counter = PrepareCounter(ModeSamples(mode) ? COUNTER_TRUSTED : COUNTER_DOUBTED, ordered);
	return (ClockChoice){no_counter ? MODE_SYSTEM : ordered ? MODE_TSC_ORDERED : MODE_TSC, no_counter};
}

/* Measures the nanoseconds of one read, the first time. The best of a few bursts is proof against a busy machine. */
double
MeasureReadCost(TimingMode clock)
{
	static double costs[MODE_OFF];

	if (costs[clock] > 0)
		return costs[clock];
	costs[clock] = ONE_SECOND;
	for (int burst = 0; burst < COST_BURSTS; burst++)
	{
		int64 start = ReadSystemClock();
		int64 elapsed;

		for (int i = 0; i < COST_READS; i++)
			(void) ReadTicks(clock);
		elapsed = ReadSystemClock() - start;
		costs[clock] = Min(costs[clock], (double) Max(elapsed, 1) / (COST_READS + 1));
	}
	return costs[clock];
}
