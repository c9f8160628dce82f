/*
 * counter.h
 *	  The instructions that read the CPU's cycle counter.
 *
 * There are three reads, from the cheapest to the most strictly ordered: ReadCounter, ReadCounterOrdered and
 * ReadCounterFenced. On a platform without a supported counter, or if the build defines TSC_NO_COUNTER, they return
 * zero. CpuFacts.has_counter (clock.h) is then false, and PrepareCounter refuses to use the counter.
 */
#ifndef TSC_COUNTER_H
#define TSC_COUNTER_H

#include <stdint.h>

#if defined(__x86_64__) && !defined(TSC_NO_COUNTER)
#define COUNTER_X86_64 1

/* Reads the counter at once, while earlier instructions may still be in flight. */
static inline int64_t
ReadCounter(void)
{
	return (int64_t) __builtin_ia32_rdtsc();
}

/* Reads the counter after earlier instructions have executed. Needs CpuFacts.has_ordered. */
static inline int64_t
ReadCounterOrdered(void)
{
	unsigned int cpu;

	return (int64_t) __builtin_ia32_rdtscp(&cpu);
}

/* Reads the counter after earlier instructions and before later ones. Does not need CpuFacts.has_ordered. */
static inline int64_t
ReadCounterFenced(void)
{
	int64_t ticks;

	__builtin_ia32_lfence();
	ticks = ReadCounter();
	__builtin_ia32_lfence();
	return ticks;
}

#elif defined(__aarch64__) && !defined(TSC_NO_COUNTER)
#define COUNTER_ARM64 1

static inline int64_t
ReadCounter(void)
{
	int64_t ticks;

	__asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
	return ticks;
}

static inline int64_t
ReadCounterOrdered(void)
{
	__asm__ volatile("isb" ::: "memory");
	return ReadCounter();
}

static inline int64_t
ReadCounterFenced(void)
{
	int64_t ticks = ReadCounterOrdered();

	__asm__ volatile("isb" ::: "memory");
	return ticks;
}

#else

#define ReadCounter() INT64_C(0)
#define ReadCounterOrdered() INT64_C(0)
#define ReadCounterFenced() INT64_C(0)

#endif

#endif
