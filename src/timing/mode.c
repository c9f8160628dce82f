/*
 * mode.c
 *	  The setting pg_tsc_instr.mode, and the choice of a clock for each mode.
 *
 * A mode that wants the cycle counter gets the system clock if the counter cannot be used, so nothing here fails.
 */
#include "postgres.h"

#include "timing/state.h"

/* MeasureReadCost times this many bursts of this many reads. It keeps the fastest, in case the machine is busy. */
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

ClockChoice
ChooseClock(TimingMode mode)
{
	bool ordered = mode == MODE_TSC_ORDERED;
	const char *no_counter;

	if (mode == MODE_OFF || mode == MODE_SYSTEM)
		return (ClockChoice){MODE_SYSTEM, NULL};

	/* A counter that clock/trust.c doubts is used only by the modes that ask for it by name: tsc and tsc_ordered. */
	no_counter = PrepareCounter(ModeSamples(mode) ? COUNTER_TRUSTED : COUNTER_DOUBTED, ordered);
	return (ClockChoice){no_counter ? MODE_SYSTEM : ordered ? MODE_TSC_ORDERED : MODE_TSC, no_counter};
}

double
MeasureReadCost(TimingMode clock)
{
	static double costs[MODE_OFF];

	Assert(clock < MODE_OFF);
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
