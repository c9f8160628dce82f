/*
 * read_cost.c
 *	  The cost of a read that decisions go by, on a simulated machine that is busy.
 *
 * The build renames clock_gettime to the one here.
 */
#include "clock/clock.h"
#include "clock/diagnose.h"
#include "tap.h"

#define COARSE_READ_NS 5

static int64_t now;
static int64_t system_read_ns;
static int64_t reads_until_preempted;

int
clock_gettime(clockid_t id, struct timespec *time)
{
	now += id == COARSE_CLOCK ? COARSE_READ_NS : system_read_ns;
	if (--reads_until_preempted == 0)
		now += 20 * ONE_MILLISECOND;
	*time = (struct timespec){now / ONE_SECOND, now % ONE_SECOND};
	return 0;
}

/* Is the cost right, at whichever read the process loses its CPU? */
static bool
CostHolds(ClockKind kind, int reads, double expected_ns)
{
	bool right = true;

	for (int at = 1; at < 6 * (reads + 4); at++)
	{
		reads_until_preempted = at;
		right &= Near(QuickReadCost(&(Clock){.kind = kind}, reads), expected_ns, 0.01);
	}
	return right;
}

int
main(void)
{
	system_read_ns = 97;
	CHECK(CostHolds(KIND_system, 20, 97));
	CHECK(CostHolds(KIND_system, MAX_BURST, 97));
	system_read_ns = 2000;
	CHECK(CostHolds(KIND_coarse, 20, COARSE_READ_NS));
	return DoneTesting();
}
