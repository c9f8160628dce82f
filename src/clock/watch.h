/*
 * watch.h
 *	  This process's view of the counter: calibrated on first use, then kept
 *	  under watch.
 */
#ifndef TSC_WATCH_H
#define TSC_WATCH_H

#include "scale.h"
#include "trust.h"

/* Disagreement between clocks that is too small to call a fault. */
#define FAULT_SLACK_NS (20 * ONE_MICROSECOND)

typedef struct CounterHealth
{
	int faults;
	const char *last_fault; /* completes "the cycle counter ..." */
	bool abandoned;			/* this process no longer times anything by it */
} CounterHealth;

/* A stretch of time in which counter reads are being added up. */
typedef struct TickSpan
{
	int64_t start_ticks;
	ClockPoint checkpoint; /* the latest before the start, on SYSTEM_CLOCK */
	int faults;
} TickSpan;

typedef struct SpanLength
{
	int64_t end_ticks;
	int64_t ticks;
	TickScale scale;
	int64_t ns; /* by SYSTEM_CLOCK, so that it adds up with core's figures */
	bool sound; /* if not, "ticks" is what a sound counter would have counted */
} SpanLength;

extern const CpuFacts *GetCpuFacts(void);
extern const char *PrepareCounter(TrustLevel needed, bool ordered);
extern Trust GetCounterTrust(void);
extern const CounterHealth *GetCounterHealth(void);
extern void AbandonCounter(const char *fault);

/* These need a counter that PrepareCounter has accepted. */
extern Frequency GetCounterFrequency(void);
extern TickScale GetCounterScale(void);
extern void BeginTickSpan(TickSpan *span);
extern SpanLength EndTickSpan(const TickSpan *span);

#endif
