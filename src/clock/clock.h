/*
 * clock.h
 *	  Reading the system's clocks, and deciding when and how to time things by the CPU's cycle counter instead.
 *
 * The cycle counter ("the counter": the TSC on x86-64, cntvct_el0 on ARM64) is much cheaper to read than clock_gettime.
 * But it counts ticks of an unknown length, and on some machines it jumps or changes its rate, for example when a
 * virtual machine migrates. Each process therefore asks the CPU and the kernel about the counter (facts.c), judges
 * their answers (trust.c), measures the frequency (calibrate.c), and keeps comparing the counter with the kernel's
 * clocks for as long as it uses the counter (check.c):
 *
 *	  if (PrepareCounter(COUNTER_TRUSTED, false) == NULL)
 *	  {
 *		  BeginTickSpan(&span);
 *		  ... add up differences between values of ReadCounter() in "ticks" ...
 *		  length = EndTickSpan(&span);
 *		  if (length.is_reliable)
 *			  ns = TicksToNs(ticks, length.scale);
 *	  }
 *
 * counter.h has the instructions that read the counter. diagnose.h has the tests of clocks that the SQL functions run.
 *
 * This directory uses only the C library, so that the unit tests can link it without a server. Nothing here raises a
 * PostgreSQL error. Times are integer nanoseconds unless their name or type says otherwise.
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
 * RAW_CLOCK is the clock that the counter is checked against. RAW_CLOCK_DRIFT is the fraction by which the rates of the
 * counter and RAW_CLOCK may drift apart before we call that a fault. NTP does not slew CLOCK_MONOTONIC_RAW, but a
 * hypervisor can pass on up to 500 ppm of its own corrections. FreeBSD has no raw clock, and slews CLOCK_MONOTONIC by
 * up to 5000 ppm.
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

/* Returns the scale of a clock that counts "ticks" ticks in "ns" nanoseconds. A tick must last under two seconds. */
static inline TickScale
MakeScale(double ns, double ticks)
{
	return (TickScale) (ns / ticks * (double) SCALE_NS + 0.5);
}

/*
 * Converts ticks to the nearest nanosecond. The product is formed from 32-bit halves, so nothing overflows before the
 * result does. A result beyond 292 years saturates at INT64_MAX or its negative.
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

/*
 * Converts a raw reading of the counter in one multiplication, for hot paths. The result may wrap around, so only the
 * differences between results mean anything.
 */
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
 * calibrate.c: measuring the counter's frequency against a reference clock, with a bound on the error.
 */

/* The counter and a reference clock at one instant. */
typedef struct ClockPoint
{
	int64_t ticks;
	int64_t ns;
	int64_t error_ns; /* when "ticks" was read, the reference was within this much of "ns" */
} ClockPoint;

/* A measured frequency of the counter. */
typedef struct CounterRate
{
	double hz;	  /* zero if unknown */
	double error; /* a bound on the error of hz, as a fraction of hz */
} CounterRate;

typedef struct Calibration
{
	CounterRate rate;
	ClockPoint origin;		/* the first point, on RAW_CLOCK; check.c refines the rate from here */
	int64_t point_error_ns; /* the error_ns of an undisturbed ClockPoint on this machine */
} Calibration;

/* Returns to - from, modulo 2^64. A broken counter may return anything, and signed overflow is undefined. */
static inline int64_t
TicksBetween(int64_t from, int64_t to)
{
	return (int64_t) ((uint64_t) to - (uint64_t) from);
}

/*
 * Reads the counter between two reads of "reference". Tries a few times and returns the point with the least error,
 * stopping early once the error is at most good_error_ns.
 */
extern ClockPoint TakeClockPoint(clockid_t reference, int64_t good_error_ns);

/* Returns the mean rate between two points. Unless both clocks advanced, hz is zero and the error is infinite. */
extern CounterRate RateBetween(const ClockPoint *from, const ClockPoint *to);

/* Are both rates known, and equal within their error bounds plus the fraction "allowance"? */
extern bool RatesAgree(CounterRate a, CounterRate b, double allowance);

/* Measures the frequency against RAW_CLOCK, typically within 0.2 ms. rate.hz is zero if no steady rate was found. */
extern Calibration Calibrate(void);

/*
 * facts.c: what the CPU and the kernel say about the counter.
 */

typedef struct CpuFacts
{
	bool has_counter;
	bool has_ordered;	 /* ReadCounterOrdered works: the CPU has rdtscp, or is an ARM64 */
	bool invariant;		 /* the counter keeps one rate in all power states */
	char hypervisor[16]; /* the hypervisor's CPUID signature, or empty */

	/* What the CPU claims about the counter's frequency. A field is zero if the CPU makes no such claim. */
	uint32_t crystal_hz; /* CPUID 0x15: the counter runs at crystal_hz times the ratio below */
	uint32_t ratio_numerator;
	uint32_t ratio_denominator;
	uint32_t base_mhz;		 /* CPUID 0x16 */
	uint32_t hypervisor_khz; /* CPUID 0x40000010 */
	uint32_t cntfrq_hz;		 /* ARM64's cntfrq_el0 */
} CpuFacts;

/* The kernel's clock sources. Both strings are empty if the kernel does not report them. */
typedef struct KernelFacts
{
	char clocksource[64]; /* the name of the source in use */
	char available[256];  /* the names of the sources on offer, separated by spaces */
} KernelFacts;

typedef struct ClockFacts
{
	CpuFacts cpu;
	KernelFacts kernel;
} ClockFacts;

extern void GatherCpuFacts(CpuFacts *facts);
extern void GatherKernelFacts(KernelFacts *facts);

/* Returns the shell command with which root selects the clock source named in $name, or NULL if there is none. */
extern const char *ClocksourceCommand(void);

/*
 * trust.c: deciding whether to use the counter. These are pure functions of the facts, so tests can make facts up.
 */

typedef enum TrustLevel
{
	COUNTER_UNUSABLE, /* no timing mode may read the counter */
	COUNTER_DOUBTED,  /* read only by the modes that name it: tsc and tsc_ordered */
	COUNTER_TRUSTED,  /* also read by the modes that choose a clock themselves */
} TrustLevel;

typedef struct Trust
{
	TrustLevel level;
	const char *reason; /* for the user; never NULL */
} Trust;

typedef struct Frequency
{
	double hz;
	const char *source; /* where the figure comes from, for the user */
} Frequency;

/* Returns why this CPU cannot run ReadCounter, or ReadCounterOrdered if "ordered" is set. Returns NULL if it can. */
extern const char *WhyCpuCannotCount(const CpuFacts *cpu, bool ordered);

/* Judges the counter before it is calibrated. A calibration can only lower this verdict. */
extern Trust JudgeFacts(const ClockFacts *facts);

/* Like JudgeFacts, but the counter is also unusable if the calibration found no rate. */
extern Trust JudgeCounter(const ClockFacts *facts, CounterRate measured);

/* Returns the first frequency claimed by the CPU that the measurement confirms, or else the measured frequency. */
extern Frequency ChooseFrequency(const CpuFacts *cpu, CounterRate measured);

/*
 * Returns the hypervisor's usual name, or its CPUID signature if we know no name for it. Returns NULL without a
 * hypervisor.
 */
extern const char *HypervisorName(const CpuFacts *cpu);

/* Returns an available clock source that is usually faster than the one in use, or NULL. */
extern const char *BetterClocksource(const KernelFacts *kernel);

/*
 * check.c: this process's use of the counter. The counter is calibrated on first use, and is then checked against the
 * kernel's clocks at "checkpoints". A check that fails is a "fault".
 */

/* Disagreement between clocks that is too small to call a fault. */
#define FAULT_SLACK_NS (20 * ONE_MICROSECOND)

/* The faults that this process has seen. */
typedef struct CounterHealth
{
	int faults;
	const char *last_fault; /* words that follow "the cycle counter" in a message */
	bool abandoned;			/* this process will never time anything by the counter again */
} CounterHealth;

/* A stretch of time, such as one run of a plan, during which the caller times things by the counter. */
typedef struct TickSpan
{
	int64_t start_ticks;
	ClockPoint checkpoint; /* the last checkpoint up to the start, on SYSTEM_CLOCK */
	int faults;			   /* CounterHealth.faults at the start */
} TickSpan;

/* How long a TickSpan lasted. */
typedef struct SpanLength
{
	int64_t end_ticks;
	int64_t ticks;
	TickScale scale;  /* converts ticks that were counted during this span */
	int64_t ns;		  /* by SYSTEM_CLOCK, so that it adds up with core's timings */
	bool is_reliable; /* false after a fault; "ticks" is then computed from "ns" */
} SpanLength;

/* Returns the CPU's facts, which are gathered on the first call. */
extern const CpuFacts *GetCpuFacts(void);

/*
 * Returns NULL if the counter has at least the "needed" level of trust and, if "ordered" is set, ReadCounterOrdered
 * works. Otherwise returns the reason. Calibrates the counter on first use, unless the facts alone rule it out.
 */
extern const char *PrepareCounter(TrustLevel needed, bool ordered);

/* Returns the current verdict, after calibrating the counter or taking a checkpoint if either is due. */
extern Trust GetCounterTrust(void);

extern const CounterHealth *GetCounterHealth(void);

/* Stops this process from using the counter, for good. "fault" becomes last_fault; pass NULL to count no new fault. */
extern void AbandonCounter(const char *fault);

/*
 * The next four functions may be called only after PrepareCounter has returned NULL. GetCounterScale converts ticks to
 * SYSTEM_CLOCK, at the rate at which that clock has recently run.
 */
extern Frequency GetCounterFrequency(void);
extern TickScale GetCounterScale(void);

/*
 * Begin and end a span, each taking a checkpoint if one is due. If a fault was found during the span, the ticks that
 * the caller has counted are unreliable: EndTickSpan then clears "is_reliable" and abandons the counter.
 */
extern void BeginTickSpan(TickSpan *span);
extern SpanLength EndTickSpan(const TickSpan *span);

/*
 * scheduler.c: what the sampler, the thread that samples where backends are, needs from the kernel. That is to try a
 * system call safely, to sleep and wake on time, and to read how much CPU time a process got.
 *
 * WhyCallIsUnsafe and MayAskForShortSlice may allocate memory and fork. The other functions do neither, so the
 * sampler's thread may call them.
 */

/*
 * Returns NULL if this process may make a system call, or else the reason why not. A seccomp filter can kill a process
 * for a forbidden call, so under a filter the call is first tried in a child process. Without a filter nothing is
 * tried. "attempt" makes the call and returns whether it worked; it must be async-signal-safe.
 */
extern const char *WhyCallIsUnsafe(bool (*attempt)(void));

/* The kernel's running totals for one process or thread, from /proc/PID/schedstat. */
typedef struct SchedStat
{
	int64_t running_ns; /* time on a CPU; may lag by a scheduler tick while the process is running */
	int64_t queued_ns;	/* time spent ready to run, but waiting for a CPU */
} SchedStat;

/*
 * SleepOnWord sleeps for up to "ns" while *word equals "value", and may return early. The word may be in shared memory.
 * To end the sleep, change the word and then call WakeSleeperOnWord.
 */
extern void SleepOnWord(const uint32_t *word, uint32_t value, int64_t ns);
extern void WakeSleeperOnWord(uint32_t *word);

/*
 * A thread with a short scheduler time slice takes the CPU from other threads as soon as it wakes. Linux grants one
 * from 6.12. AskForShortSlice asks for the calling thread, and returns whether it got one. Call it only if
 * MayAskForShortSlice has returned true, which means that no system-call filter stands in the way.
 */
extern bool MayAskForShortSlice(void);
extern bool AskForShortSlice(void);

/*
 * Takes away this thread's timer slack. Linux otherwise lets a timeout end up to 50 microseconds late, together with
 * another process's. A sampler would then often wake just when a sleeping client does, which is always before that
 * client's statement. Try it with WhyCallIsUnsafe first.
 */
extern bool AskForExactTimeouts(void);

/* Opens the schedstat file of a process, or of the calling thread if pid is 0. Returns a file descriptor, or -1. */
extern int OpenSchedStat(pid_t pid);

/* Reads the current totals. Returns false if "descriptor" is -1 or the kernel reports none. */
extern bool ReadSchedStat(int descriptor, SchedStat *schedstat);

/* Returns the total time that the calling thread has waited for a CPU, or 0 if that is unknown. */
extern int64_t ReadQueuedNs(void);

/*
 * Return the ids of CPU-time clocks, for ReadCpuClock. Other processes can read the clock of this process. The clock of
 * the calling thread can be read only within this process.
 */
extern clockid_t CpuClockOfProcess(void);
extern clockid_t CpuClockOfThread(void);

/* Returns the CPU time used so far, or 0 if the clock cannot be read. Costs a system call. */
extern int64_t ReadCpuClock(clockid_t id);

#endif
