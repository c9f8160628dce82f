/*
 * trust.h
 *	  Deciding whether to use the counter. Pure functions of gathered facts.
 */
#ifndef TSC_TRUST_H
#define TSC_TRUST_H

#include "calibrate.h"
#include "facts.h"

typedef enum TrustLevel
{
	COUNTER_UNUSABLE, /* no mode may read it */
	COUNTER_DOUBTED,  /* read only when asked for by name */
	COUNTER_TRUSTED,
} TrustLevel;

typedef struct Trust
{
	TrustLevel level;
	const char *reason;
} Trust;

typedef struct Frequency
{
	double hz;
	const char *source;
} Frequency;

extern const char *WhyCpuCannotCount(const CpuFacts *cpu, bool ordered);
extern Trust JudgeFacts(const ClockFacts *facts);
extern Trust JudgeCounter(const ClockFacts *facts, CounterRate measured);
extern Frequency ChooseFrequency(const CpuFacts *cpu, CounterRate measured);
extern const char *HypervisorName(const CpuFacts *cpu);
extern const char *BetterClocksource(const KernelFacts *kernel);

#endif
