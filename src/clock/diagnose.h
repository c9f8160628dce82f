/*
 * diagnose.h
 *	  Tests of the machine's clocks, for the SQL functions that report on them.
 *
 * A slow or faulty clock makes every timing slow or wrong, so users need to see how their clocks behave. As in
 * pg_test_timing, the main test reads a clock back to back. The difference between two successive readings is called a
 * step. The steps show what a read costs, how fine the clock is, and whether it ever runs backwards:
 *
 *	  if (OpenClock(&clock, KIND_system).brief == NULL)
 *	  {
 *		  histogram->scale = clock.scale;
 *		  CountReads(&clock, ReadClock(&clock), 1000000, histogram);
 *		  FinishHistogram(histogram);
 *		  median_ns = PercentileNs(histogram, 50);
 *		  CloseClock(&clock);
 *	  }
 *
 * The other tests compare the cycle counter between CPUs, and work out how much timing slows a query down.
 */
#ifndef TSC_CLOCK_DIAGNOSE_H
#define TSC_CLOCK_DIAGNOSE_H

#include "clock/clock.h"

/*
 * histogram.c: the distribution of steps.
 */

/* A step of fewer ticks than this only increments Histogram.small. FinishHistogram converts those to nanoseconds. */
#define SMALL_STEPS 4096

/* Buckets are 1 ns wide up to 256 ns. From there, each doubling of the value is divided into 128 buckets. */
#define BUCKET_BITS 7
#define HISTOGRAM_BUCKETS ((64 - BUCKET_BITS) << BUCKET_BITS)

/* The caller zeroes this struct and sets "scale". */
typedef struct Histogram
{
	TickScale scale;
	int64_t small[SMALL_STEPS]; /* the number of steps of each size in ticks */

	/* These fields are complete only after FinishHistogram. */
	int64_t buckets[HISTOGRAM_BUCKETS];
	int64_t count; /* backward steps included */
	int64_t backward_steps;
	int64_t smallest_step_ns; /* zero if the clock never advanced */
	int64_t max_ns;
} Histogram;

/* Counts "count" steps of the same size. */
extern void AddSteps(Histogram *histogram, int64_t ticks, int64_t count);

/* Moves the small steps into the buckets. Call it once, after the last AddStep. */
extern void FinishHistogram(Histogram *histogram);

/* Returns the number of steps in [0, ns). Exact if "ns" starts a bucket, as powers of two and 1000 do. */
extern int64_t CountBelow(const Histogram *histogram, int64_t ns);

/* Returns a percentile of the steps that did not go backwards, rounded down to the start of its bucket. */
extern int64_t PercentileNs(const Histogram *histogram, double percent);

/* Counts one step, usually with a single increment. */
static inline void
AddStep(Histogram *histogram, int64_t ticks)
{
	if (__builtin_expect((uint64_t) ticks < SMALL_STEPS, 1))
		histogram->small[ticks]++;
	else
		AddSteps(histogram, ticks, 1);
}

/*
 * sources.c, first part: reading the High Precision Event Timer (HPET) through its memory-mapped registers.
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
	int64_t extended; /* a 32-bit counter's last value, extended to 64 bits */
	TickScale scale;
} Hpet;

extern HpetResult OpenHpet(Hpet *hpet, const char *path);
extern void CloseHpet(Hpet *hpet);

/*
 * Returns the HPET's main counter. A 32-bit counter wraps around within minutes, so it is extended to 64 bits on the
 * assumption that it has moved by less than 2^31 ticks, in either direction, since the last read.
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
 * sources.c, second part: every clock that can be tested by name, and loops that read a clock back to back.
 */

/* A read that costs this much is slow, as in PostgreSQL's pg_test_timing manual. */
#define SLOW_READ_NS 100

/* Each clock's name, and the expression that reads it. The expression may use a variable "Clock *clock". */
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
	TickScale scale; /* converts readings to nanoseconds */
	Hpet hpet;		 /* only for KIND_hpet */
} Clock;

/* Why a clock cannot be read. Both strings are NULL if it can. */
typedef struct ClockProblem
{
	const char *brief; /* fits a narrow column */
	const char *full;
} ClockProblem;

extern const char *ClockName(ClockKind kind);

/* Makes a clock ready to read, or returns why it cannot be read. */
extern ClockProblem OpenClock(Clock *clock, ClockKind kind);
extern void CloseClock(Clock *clock);

/* Returns a reading to start a loop from. An extra read before it warms the caches. */
extern int64_t ReadClock(Clock *clock);

/*
 * Both read the clock "reads" times and return the last reading. The first step is measured from the reading
 * "previous". CountReads adds the steps to a histogram, and RecordReads stores each of them in steps[], in ticks.
 */
extern int64_t CountReads(Clock *clock, int64_t previous, int reads, Histogram *histogram);
extern int64_t RecordReads(Clock *clock, int64_t previous, int reads, int64_t *steps);

/* Returns the cost of one read in nanoseconds, from a few bursts of "reads" reads, which must be at most MAX_BURST. */
#define MAX_BURST 500
extern double QuickReadCost(Clock *clock, int reads);

/*
 * cpus.c: comparing the cycle counter between CPUs.
 */

/* The most CPUs that a Linux kernel can be built for. */
#define MAX_CPUS 8192

/* Bounds on how far another CPU's counter is ahead of the home CPU's, in ticks. */
typedef struct CpuOffset
{
	int64_t at_least;
	int64_t at_most;
	int64_t backward_steps; /* moves between the CPUs after which the counter read less than before */
} CpuOffset;

/*
 * Returns why this process may not choose its CPU, or NULL if it may. Call this before the next two functions, because
 * a system-call filter may kill the process for the calls that they make.
 */
extern const char *WhyCannotSetAffinity(void);

/*
 * Stores the numbers of the CPUs that this process may run on, ascending, in an array of MAX_CPUS. Returns their count.
 * On failure returns -1 and sets errno, to ENOSYS on a platform where a process cannot choose its CPU.
 */
extern int ListAllowedCpus(int *cpus);

/*
 * Measures the offset between two CPUs, and restores the process's affinity. On failure returns false and sets errno.
 */
extern bool CompareCpus(int home, int other, CpuOffset *offset);

/*
 * slowdown.c: how much slower a query runs with timing than without. In each round, the caller runs the query once
 * without timing (the baseline) and once with each variant of timing.
 */

#define MAX_ROUNDS 1000

typedef struct RunTime
{
	double ns;
	double queued_ns; /* the part of "ns" that was spent waiting for a CPU */
} RunTime;

typedef struct Slowdown
{
	double median_ns;
	double ratio;		/* the median of each run's ratio to the baseline of its round */
	double noise;		/* half of the ratio's 95% confidence interval, as a fraction of it; NaN if rounds < 3 */
	double added_ns;	/* the time added to the baseline; never negative */
	bool starved;		/* at least half the rounds waited for a CPU, so the median is affected */
	bool contradictory; /* the ratio disagrees with the median times, or is well under 1 */
} Slowdown;

/*
 * Compares two arrays of "rounds" runs, at most MAX_ROUNDS. If both arguments are the same array, the ratio is 1 and
 * the noise is that of the baseline's own time.
 */
extern Slowdown JudgeRounds(const RunTime *runs, const RunTime *baseline, int rounds);

#endif
