/*
 * mode.c
 *	  Turns the mode that was asked for into one that works. Never fails.
 */
#include "postgres.h"

#include "clock/sampler.h"
#include "clock/watch.h"
#include "executor/mode.h"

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
ModeChoice
ResolveMode(TimingMode requested)
{
	bool ordered = requested == MODE_TSC_ORDERED;
	bool by_name = ordered || requested == MODE_TSC;
	ModeChoice choice = {requested, KIND_system, NULL};

	if (requested == MODE_OFF || requested == MODE_SYSTEM)
		return choice;

	choice.no_counter = PrepareCounter(by_name ? COUNTER_DOUBTED : COUNTER_TRUSTED, ordered);
	if (choice.no_counter)
		choice.mode = MODE_SYSTEM;
	else
	{
		choice.mode = ordered ? MODE_TSC_ORDERED : MODE_TSC;
		choice.clock = ordered ? KIND_tsc_ordered : KIND_tsc;
	}
	if (requested == MODE_SAMPLED && !SamplerHasFailed())
		choice.mode = MODE_SAMPLED;
	return choice;
}
