/*
 * mode.h
 *	  The timing modes, and the clock that each comes to on this machine.
 *
 * A clock goes by the name of the exact mode that reads it.
 */
#ifndef TSC_MODE_H
#define TSC_MODE_H

#include "utils/guc.h"

#include "clock/counter.h"
#include "clock/system.h"

#define MODE_SETTING "pg_tsc_instr.mode"

typedef enum TimingMode
{
	MODE_AUTO,
	MODE_TSC,
	MODE_TSC_ORDERED,
	MODE_SYSTEM,
	MODE_SAMPLED,
	MODE_OFF,
} TimingMode;

typedef struct ClockChoice
{
	TimingMode clock;		/* MODE_TSC, MODE_TSC_ORDERED or MODE_SYSTEM */
	const char *no_counter; /* why it is not the counter, if that was wanted */
} ClockChoice;

extern const struct config_enum_entry timing_mode_options[];
extern int timing_mode __attribute__((visibility("hidden")));
extern double sample_interval_ms __attribute__((visibility("hidden")));

extern const char *ModeName(TimingMode mode);
extern ClockChoice ChooseClock(TimingMode mode);
extern double MeasureReadCost(TimingMode clock);

/* The other modes never estimate a time, and know no waits. */
static inline bool
ModeSamples(TimingMode mode)
{
	return mode == MODE_AUTO || mode == MODE_SAMPLED;
}

/* Exact timing by such a clock is dear, and wrong. */
static inline bool
IsSlowClock(TimingMode clock)
{
	return MeasureReadCost(clock) >= 100;
}

static inline int64
SampleIntervalNs(void)
{
	return (int64) (sample_interval_ms * ONE_MILLISECOND);
}

static pg_attribute_always_inline int64
ReadTicks(TimingMode clock)
{
	if (clock == MODE_TSC)
		return ReadCounter();
	return clock == MODE_TSC_ORDERED ? ReadCounterOrdered() : ReadSystemClock();
}

#endif
