/*
 * pace.c
 *	  Whether sampling pays, on a table of machines and plans; and the rate of ticks.
 */
#include "clock/system.h"
#include "clock/ticker.h"
#include "executor/pace.h"
#include "tap.h"

typedef enum Verdict
{
	EXACT,	  /* it does not start, and would stop */
	AS_IT_IS, /* it neither starts nor stops */
	SAMPLED,
} Verdict;

/* The cost of a read and of a tick. */
#define AMD_METAL 10, 2000
#define AMD_GUEST 10, 25000
#define INTEL_GUEST 25, 30000
#define XEN_CLOCK 600, 30000
#define ACPI_PM 1500, 30000
#define EMULATED_TIMER 10, 1000000

typedef struct Case
{
	const char *name;
	double read_ns;
	double tick_ns;
	double call_ns; /* the time from one call to the next */
	double age_ms;
	double period_ms;
	Verdict verdict;
} Case;

static const Case cases[] = {
	{"AMD on metal, a count", AMD_METAL, 40, 100, 1, SAMPLED},
	{"AMD on metal, index lookups", AMD_METAL, 1500, 100, 1, SAMPLED},
	{"AMD on metal, a function for each row", AMD_METAL, 50000, 1000, 1, EXACT},
	{"AMD guest, a count", AMD_GUEST, 40, 100, 1, SAMPLED},
	{"AMD guest, a count under EXPLAIN", AMD_GUEST, 40, 5, 0.17, SAMPLED},
	{"AMD guest, a count that has just begun", AMD_GUEST, 40, 0.2, 1, AS_IT_IS},
	{"AMD guest, a tie", AMD_GUEST, 800, 100, 1, AS_IT_IS},
	{"AMD guest, index lookups", AMD_GUEST, 1500, 100, 1, EXACT},
	{"AMD guest, index lookups for a minute", AMD_GUEST, 1500, 60000, 10, SAMPLED},
	{"Intel guest, a count", INTEL_GUEST, 80, 100, 1, SAMPLED},
	{"Intel guest, a hash join", INTEL_GUEST, 800, 100, 1, SAMPLED},
	{"Intel guest, a hash join under EXPLAIN", INTEL_GUEST, 800, 20, 0.17, EXACT},
	{"Intel guest, reads from disk", INTEL_GUEST, 100000, 10000, 10, EXACT},
	{"Xen's clock, a short count", XEN_CLOCK, 1300, 1, 0.17, SAMPLED},
	{"Xen's clock, index lookups", XEN_CLOCK, 2700, 100, 1, SAMPLED},
	{"Xen's clock, reads from disk", XEN_CLOCK, 100000, 100, 1, EXACT},
	{"acpi_pm, a function for each row", ACPI_PM, 50000, 100, 1, SAMPLED},
	{"a tick as long as its period, a count", EMULATED_TIMER, 40, 500, 1, EXACT},
	{"a hot node that now waits", AMD_GUEST, INFINITY, 100, 1, EXACT},
};

static void
TestDecision(const Case *c)
{
	Pace pace = {.calls = c->age_ms * 1e6 / c->call_ns,
		.calls_per_ms = 1e6 / c->call_ns,
		.read_ns = c->read_ns,
		.tick_ns = c->tick_ns,
		.period_ns = c->period_ms * 1e6};

	CHECK_FOR(c->name, ShouldSample(&pace, false) == (c->verdict == SAMPLED));
	CHECK_FOR(c->name, ShouldSample(&pace, true) == (c->verdict != EXACT));
}

static int64_t
Period(TickPurpose purpose, int64_t age_ms)
{
	return MeanTickPeriod(purpose, ONE_MILLISECOND, age_ms * ONE_MILLISECOND);
}

static void
TestPeriods(void)
{
	bool explain_slows_down = true;
	bool explain_is_never_slower = true;

	for (int64_t age_ms = 1; age_ms < 100000000; age_ms *= 2)
	{
		explain_slows_down &= Period(TICK_FOR_EXPLAIN, age_ms) >= Period(TICK_FOR_EXPLAIN, age_ms / 2);
		explain_is_never_slower &= Period(TICK_FOR_EXPLAIN, age_ms) <= Period(TICK_FOR_TIMES, age_ms);
	}
	CHECK(explain_slows_down);
	CHECK(explain_is_never_slower);
	CHECK(Period(TICK_FOR_EXPLAIN, 0) >= ONE_MILLISECOND / 10 && Period(TICK_FOR_EXPLAIN, 30) <= ONE_MILLISECOND / 4);
	CHECK(Period(TICK_FOR_EXPLAIN, 1000) >= ONE_MILLISECOND);

	CHECK(Period(TICK_FOR_TIMES, 0) == ONE_MILLISECOND && Period(TICK_FOR_TIMES, 999) == ONE_MILLISECOND);
	CHECK(Period(TICK_FOR_TIMES, 3600000) == 10 * ONE_MILLISECOND);
	CHECK(Period(TICK_FOR_WAITS, 0) > ONE_MILLISECOND && Period(TICK_FOR_WAITS, 10) == ONE_MILLISECOND);
}

int
main(void)
{
	for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++)
		TestDecision(&cases[i]);
	TestPeriods();
	return DoneTesting();
}
