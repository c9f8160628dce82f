/*
 * sources.h
 *	  Every clock that can be tested by name, and loops that read it back to back.
 */
#ifndef TSC_SOURCES_H
#define TSC_SOURCES_H

#include "diagnose/histogram.h"
#include "diagnose/hpet.h"

/* A read that costs this much is slow, as in PostgreSQL's pg_test_timing manual. */
#define SLOW_READ_NS 100

/* Each clock's name, and the expression that reads it from "clock". */
#define FOR_EACH_CLOCK(X) \
	X(tsc, ReadCounter()) \
	X(tsc_ordered, ReadCounterOrdered()) \
	X(system, ReadSystemClock()) \
	X(monotonic_raw, ReadPosixClock(RAW_CLOCK)) \
	X(coarse, ReadPosixClock(COARSE_CLOCK)) \
	X(gettimeofday, ReadTimeOfDay()) \
	X(syscall, ReadBySystemCall()) \
	X(hpet, ReadHpet(&clock->hpet))

#define CLOCK_KIND(name, read) KIND_##name,

typedef enum ClockKind
{
	FOR_EACH_CLOCK(CLOCK_KIND) CLOCK_KINDS
} ClockKind;

typedef struct Clock
{
	ClockKind kind;
	TickScale scale;
	Hpet hpet;
} Clock;

/* Why a clock cannot be read. Both are NULL if it can. */
typedef struct ClockProblem
{
	const char *brief; /* fits a narrow column */
	const char *full;
} ClockProblem;

extern const char *ClockName(ClockKind kind);
extern ClockProblem OpenClock(Clock *clock, ClockKind kind);
extern void CloseClock(Clock *clock);
extern int64_t ReadClock(Clock *clock);
extern int64_t TallyReads(Clock *clock, int64_t previous, int reads, Histogram *histogram);
extern int64_t RecordReads(Clock *clock, int64_t previous, int reads, int64_t *steps);

/* The most "reads" that QuickReadCost takes. */
#define MAX_BURST 500
extern double QuickReadCost(Clock *clock, int reads);

#endif
