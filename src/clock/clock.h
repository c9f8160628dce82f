/*
 * clock.h
 *	  Reading the operating system's clocks, in integer nanoseconds.
 */
#ifndef TSC_CLOCK_H
#define TSC_CLOCK_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

#define ONE_MICROSECOND INT64_C(1000)
#define ONE_MILLISECOND INT64_C(1000000)
#define ONE_SECOND INT64_C(1000000000)

/* The clock behind PostgreSQL's own instr_time. NTP may slew it. */
#ifdef __APPLE__
#define SYSTEM_CLOCK CLOCK_MONOTONIC_RAW
#else
#define SYSTEM_CLOCK CLOCK_MONOTONIC
#endif

/*
 * The clock that the counter is checked against, and how far the rates of the
 * two may differ before that is a fault. A hypervisor can pass on up to 500 ppm
 * of its own corrections. FreeBSD has no raw clock, and slews by up to 5000.
 */
#ifdef CLOCK_MONOTONIC_RAW
#define HAVE_RAW_CLOCK 1
#define RAW_CLOCK CLOCK_MONOTONIC_RAW
#define RAW_CLOCK_DRIFT 0.001
#else
#define HAVE_RAW_CLOCK 0
#define RAW_CLOCK CLOCK_MONOTONIC
#define RAW_CLOCK_DRIFT 0.012
#endif

/* A clock that moves once per scheduler tick, and is cheap with any clock source. */
#if defined(__linux__)
#define COARSE_CLOCK CLOCK_MONOTONIC_COARSE
#elif defined(CLOCK_MONOTONIC_FAST)
#define COARSE_CLOCK CLOCK_MONOTONIC_FAST
#elif defined(__APPLE__)
#define COARSE_CLOCK CLOCK_MONOTONIC_RAW_APPROX
#else
#define COARSE_CLOCK CLOCK_MONOTONIC
#endif

static inline int64_t
TimespecToNs(const struct timespec *time)
{
	return (int64_t) time->tv_sec * ONE_SECOND + time->tv_nsec;
}

static inline int64_t
ReadPosixClock(clockid_t id)
{
	struct timespec now;

	clock_gettime(id, &now);
	return TimespecToNs(&now);
}

static inline int64_t
ReadSystemClock(void)
{
	return ReadPosixClock(SYSTEM_CLOCK);
}

/*
 * Converting ticks to nanoseconds in integers.
 */

/* Nanoseconds per tick, with 32 bits after the binary point. */
typedef uint64_t TickScale;

/* The scale of a clock that counts nanoseconds. */
#define SCALE_NS (UINT64_C(1) << 32)

/* Returns the scale at which "ticks" last "ns". A tick must be under two seconds. */
static inline TickScale
MakeScale(double ns, double ticks)
{
	return (TickScale) (ns / ticks * (double) SCALE_NS + 0.5);
}

/*
 * Converts to the nearest nanosecond. The product is formed from 32-bit halves,
 * so nothing overflows before the result does, at 292 years; there it saturates.
 */
static inline int64_t
TicksToNs(int64_t ticks, TickScale scale)
{
	uint64_t count = ticks < 0 ? -(uint64_t) ticks : (uint64_t) ticks;
	uint64_t low = (uint32_t) count;
	uint64_t from_low = low * (scale >> 32) + ((low * (uint32_t) scale + SCALE_NS / 2) >> 32);
	int64_t ns;

	if (__builtin_mul_overflow(count >> 32, scale, &ns) || __builtin_add_overflow(ns, from_low, &ns))
		ns = INT64_MAX;
	return ticks < 0 ? -ns : ns;
}

/* Converts a reading in one multiplication. Only differences between the results mean anything. */
static inline int64_t
ReadingToNs(int64_t ticks, TickScale scale)
{
#ifdef __SIZEOF_INT128__
	return (int64_t) (((__int128) ticks * (int64_t) scale) >> 32);
#else
	return TicksToNs(ticks, scale);
#endif
}

/*
 * Measuring the counter against a reference clock.
 */

/* The counter and a reference clock at one instant. */
typedef struct ClockPoint
{
	int64_t ticks;
	int64_t ns;
	int64_t error_ns; /* the true time is within this of "ns" */
} ClockPoint;

typedef struct CounterRate
{
	double hz;	  /* zero if unknown */
	double error; /* a bound, as a fraction of hz */
} CounterRate;

typedef struct Calibration
{
	CounterRate rate;
	ClockPoint origin;		/* on RAW_CLOCK; later points refine the rate from here */
	int64_t point_error_ns; /* what a point achieves here when nothing disturbs it */
} Calibration;

/* Subtracts modulo 2^64, because a broken counter may return anything. */
static inline int64_t
TicksBetween(int64_t from, int64_t to)
{
	return (int64_t) ((uint64_t) to - (uint64_t) from);
}

extern ClockPoint TakeClockPoint(clockid_t reference, int64_t good_error_ns);
extern CounterRate RateBetween(const ClockPoint *from, const ClockPoint *to);
extern bool RatesAgree(CounterRate a, CounterRate b, double allowance);
extern Calibration Calibrate(void);

/*
 * What the CPU and the kernel say about the cycle counter.
 */

typedef struct CpuFacts
{
	bool has_counter;
	bool has_ordered;	 /* rdtscp, or isb */
	bool invariant;		 /* one rate in all power states */
	char hypervisor[16]; /* its CPUID signature, or empty */

	/* Claims about the frequency, each zero where there is none. */
	uint32_t crystal_hz; /* CPUID 0x15, and the ratio of the counter to it */
	uint32_t ratio_numerator;
	uint32_t ratio_denominator;
	uint32_t base_mhz;		 /* CPUID 0x16 */
	uint32_t hypervisor_khz; /* CPUID 0x40000010 */
	uint32_t cntfrq_hz;		 /* ARM64's cntfrq_el0 */
} CpuFacts;

/* Both are empty where the kernel does not tell. */
typedef struct KernelFacts
{
	char clocksource[64];
	char available[256]; /* names, separated by spaces */
} KernelFacts;

typedef struct ClockFacts
{
	CpuFacts cpu;
	KernelFacts kernel;
} ClockFacts;

extern void GatherCpuFacts(CpuFacts *facts);
extern void GatherKernelFacts(KernelFacts *facts);
extern const char *ClocksourceCommand(void);

/*
 * Deciding whether to use the counter. Pure functions of gathered facts.
 */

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

/*
 * This process's view of the counter: calibrated on first use, then kept
 * under watch.
 */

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

/*
 * Finding out, without dying of it, whether a system call is allowed.
 */

/* "attempt" makes the call, and says whether it worked. It must be async-signal-safe. */
extern const char *WhyCallIsUnsafe(bool (*attempt)(void));

/*
 * Sleeping and waking on time, and the kernel's accounts of where a process's time went.
 *
 * All but MayAskForShortSlice allocate nothing, so a thread may call them.
 */

typedef struct SchedStat
{
	int64_t running_ns; /* of a process that is on a CPU now, this may lag by a scheduler tick */
	int64_t queued_ns;	/* ready to run, but not running */
} SchedStat;

/* Sleeps while the word, which may be in shared memory, has this value. May return early. */
extern void SleepOnWord(const uint32_t *word, uint32_t value, int64_t ns);
extern void WakeSleeperOnWord(uint32_t *word);

/* A thread with a short slice takes the CPU from others as soon as it wakes. Linux grants one from 6.12. */
extern bool MayAskForShortSlice(void);
extern bool AskForShortSlice(void);

/* Returns a descriptor, or -1 where the kernel does not tell. Pid 0 is the calling thread. */
extern int OpenSchedStat(pid_t pid);
extern bool ReadSchedStat(int descriptor, SchedStat *accounts);
extern int64_t ReadQueuedNs(void);

/* A clock of this process's CPU time that others can read, and one of this thread's that its process can. */
extern clockid_t CpuClockOfProcess(void);
extern clockid_t CpuClockOfThread(void);

/* Takes a system call. Returns 0 if the clock cannot be read. */
extern int64_t ReadCpuClock(clockid_t id);

#endif
