/*
 * diagnose.h
 *	  The distribution of the differences between back-to-back clock reads.
 */
#ifndef TSC_CLOCK_DIAGNOSE_H
#define TSC_CLOCK_DIAGNOSE_H

#include <stdbool.h>
#include <stdint.h>

#include "clock/clock.h"

/* Differences of fewer ticks than this are counted first and converted later. */
#define SMALL_STEPS 4096

/* Buckets are one nanosecond wide up to 256, and 128 to an octave from there. */
#define BUCKET_BITS 7
#define HISTOGRAM_BUCKETS ((64 - BUCKET_BITS) << BUCKET_BITS)

/* Starts out zeroed but for the scale. */
typedef struct Histogram
{
	TickScale scale;
	int64_t small[SMALL_STEPS];

	/* Complete after FinishHistogram. */
	int64_t buckets[HISTOGRAM_BUCKETS];
	int64_t count; /* backward steps included */
	int64_t backward_steps;
	int64_t smallest_step_ns; /* zero if the clock never advanced */
	int64_t max_ns;
} Histogram;

extern void AddSteps(Histogram *histogram, int64_t ticks, int64_t count);
extern void FinishHistogram(Histogram *histogram);
extern int64_t CountBelow(const Histogram *histogram, int64_t ns);
extern int64_t PercentileNs(const Histogram *histogram, double percent);

/* Counts one difference, usually in a single increment. */
static inline void
AddStep(Histogram *histogram, int64_t ticks)
{
	if (__builtin_expect((uint64_t) ticks < SMALL_STEPS, 1))
		histogram->small[ticks]++;
	else
		AddSteps(histogram, ticks, 1);
}

/*
 * Reading the High Precision Event Timer through its mapped registers.
 */

#ifndef HPET_DEVICE
#define HPET_DEVICE "/dev/hpet"
#endif

typedef enum HpetResult
{
	HPET_OK,
	HPET_ABSENT,
	HPET_DENIED,
	HPET_BUSY,
	HPET_UNOPENABLE,
	HPET_UNMAPPABLE,
	HPET_INVALID,
} HpetResult;

typedef struct Hpet
{
	void *registers; /* NULL unless open */
	const volatile void *counter;
	bool is_64_bit;
	int64_t extended; /* a 32-bit counter's last value, with the wraps it has made */
	TickScale scale;
} Hpet;

extern HpetResult OpenHpet(Hpet *hpet, const char *path);
extern void CloseHpet(Hpet *hpet);

/*
 * Returns the main counter. A 32-bit one wraps within minutes, so it is taken to
 * have moved by the shorter way round.
 */
static inline int64_t
ReadHpet(Hpet *hpet)
{
	if (hpet->is_64_bit)
		return *(const volatile int64_t *) hpet->counter;
	hpet->extended += (int32_t) (*(const volatile uint32_t *) hpet->counter - (uint32_t) hpet->extended);
	return hpet->extended;
}

/*
 * Every clock that can be tested by name, and loops that read it back to back.
 */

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
extern int64_t CountReads(Clock *clock, int64_t previous, int reads, Histogram *histogram);
extern int64_t RecordReads(Clock *clock, int64_t previous, int reads, int64_t *steps);

/* The most "reads" that QuickReadCost takes. */
#define MAX_BURST 500
extern double QuickReadCost(Clock *clock, int reads);

/*
 * Comparing the counter between CPUs.
 */

/* As many as Linux can be built for. */
#define MAX_CPUS 8192

/* How far one CPU's counter is ahead of another's, in ticks. */
typedef struct CpuOffset
{
	int64_t at_least;
	int64_t at_most;
	int64_t backward_steps;
} CpuOffset;

/* Ask this first: a system-call filter may kill for the others. Returns NULL if all is well. */
extern const char *WhyCpusAreOffLimits(void);

/* On failure these set errno; to ENOSYS where a process cannot choose its CPU. */
extern int ListAllowedCpus(int *cpus);
extern bool CompareCpus(int home, int other, CpuOffset *offset);

/*
 * What the times of paired runs say, if anything. Pure functions.
 */

#define MAX_ROUNDS 1000

typedef struct RunTime
{
	double ns;
	double queued_ns; /* how much of that was spent waiting for a CPU */
} RunTime;

typedef struct Slowdown
{
	double median_ns;
	double ratio;		/* the median ratio to the baseline of the same round */
	double noise;		/* half of that median's 95% confidence interval, as a fraction of it */
	double added_ns;	/* never negative */
	bool starved;		/* too many rounds waited for a CPU for the median to escape them */
	bool contradictory; /* the figures cannot all be true */
} Slowdown;

extern Slowdown JudgeRounds(const RunTime *runs, const RunTime *baseline, int rounds);

#endif
