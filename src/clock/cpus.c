/*
 * cpus.c
 *	  Measures the offset between two CPUs' cycle counters, by moving this process back and forth between them.
 *
 * Each reading on the other CPU happens between two readings on the home CPU. That bounds the offset to within the time
 * that a move takes. The system clock could not narrow the bounds, because it is often based on the same counter and
 * then has the same offset.
 */
#include <errno.h>
#include <sched.h>

#include "clock/counter.h"
#include "clock/diagnose.h"

#ifdef __linux__

/* A comparison makes ROUND_TRIPS round trips, or as many as fit in TIME_LIMIT_NS. */
#define ROUND_TRIPS 200
#define TIME_LIMIT_NS (50 * ONE_MILLISECOND)

typedef cpu_set_t CpuMask[MAX_CPUS / CPU_SETSIZE];

static bool
TryAffinityCalls(void)
{
	CpuMask allowed;

	return sched_getaffinity(0, sizeof(allowed), allowed) == 0 && sched_setaffinity(0, sizeof(allowed), allowed) == 0;
}

const char *
WhyCannotSetAffinity(void)
{
	return WhyCallIsUnsafe(TryAffinityCalls);
}

int
ListAllowedCpus(int *cpus)
{
	CpuMask allowed;
	int count = 0;

	if (sched_getaffinity(0, sizeof(allowed), allowed) != 0)
		return -1;
	for (int cpu = 0; cpu < MAX_CPUS; cpu++)
		if (CPU_ISSET_S(cpu, sizeof(allowed), allowed))
			cpus[count++] = cpu;
	return count;
}

/* Pins this process to one CPU, and reads the counter there. */
static bool
ReadCounterOn(int cpu, int64_t *ticks)
{
	CpuMask only;

	CPU_ZERO_S(sizeof(only), only);
	CPU_SET_S(cpu, sizeof(only), only);
	if (sched_setaffinity(0, sizeof(only), only) != 0)
		return false;
	*ticks = ReadCounterFenced();
	return true;
}

/* Narrows the bounds on the offset with each round trip. Leaves the process pinned to one CPU. */
static bool
MeasureOffset(int home, int other, CpuOffset *offset)
{
	int64_t deadline = ReadSystemClock() + TIME_LIMIT_NS;
	int64_t before;

	*offset = (CpuOffset){INT64_MIN, INT64_MAX, 0};
	if (!ReadCounterOn(home, &before))
		return false;
	for (int trip = 0; trip < ROUND_TRIPS && (trip == 0 || ReadSystemClock() < deadline); trip++)
	{
		int64_t there, after, out, back;

		if (!ReadCounterOn(other, &there) || !ReadCounterOn(home, &after))
			return false;
		out = TicksBetween(before, there);
		back = TicksBetween(there, after);
		offset->backward_steps += (out < 0) + (back < 0);
		if (out < offset->at_most)
			offset->at_most = out;
		if (-back > offset->at_least)
			offset->at_least = -back;
		before = after;
	}
	return true;
}

/* Nothing in here can raise a PostgreSQL error, so the affinity is always restored. */
bool
CompareCpus(int home, int other, CpuOffset *offset)
{
	CpuMask allowed;
	bool measured;

	if (sched_getaffinity(0, sizeof(allowed), allowed) != 0)
		return false;
	measured = MeasureOffset(home, other, offset);
	return sched_setaffinity(0, sizeof(allowed), allowed) == 0 && measured;
}

#else

const char *
WhyCannotSetAffinity(void)
{
	return "this platform is not Linux";
}

int
ListAllowedCpus(int *cpus)
{
	errno = ENOSYS;
	return -1;
}

bool
CompareCpus(int home, int other, CpuOffset *offset)
{
	errno = ENOSYS;
	return false;
}

#endif
