/*
 * mode.h
 *	  The timing modes, and what each comes to on this machine.
 */
#ifndef TSC_MODE_H
#define TSC_MODE_H

#include "utils/guc.h"

#include "diagnose/sources.h"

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

typedef struct ModeChoice
{
	TimingMode mode;		/* never MODE_AUTO */
	ClockKind clock;		/* for exact timing */
	const char *no_counter; /* why the clock is not the counter, if that was wanted */
} ModeChoice;

extern const struct config_enum_entry timing_mode_options[];
extern int timing_mode;
extern double sample_interval_ms;

extern const char *ModeName(TimingMode mode);
extern ModeChoice ResolveMode(TimingMode requested);

#endif
