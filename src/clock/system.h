/*
 * system.h
 *	  Reading the operating system's clocks, in integer nanoseconds.
 */
#ifndef TSC_SYSTEM_H
#define TSC_SYSTEM_H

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

#endif
