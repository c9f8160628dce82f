/*
 * simulated.c
 *	  Calibration and the watch, on a machine whose time is simulated.
 *
 * The build uses test/scripted/counter.h, and renames the C library's clock
 * functions to the ones here. Each scenario has a process of its own.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "clock/counter.h"
#include "clock/clock.h"
#include "tap.h"

static int64_t now = 1000 * ONE_SECOND;
static double ticks;
static double ghz = 2.5;
static double acceleration;
static double slew = 1;
static int64_t read_cost = 25;
static int64_t resolution = 1;
static int64_t tick_step = 1;
static int preempt_every;

static void
Pass(int64_t ns)
{
	now += ns;
	ticks += (double) ns * ghz;
	ghz += (double) ns * acceleration;
}

int
clock_gettime(clockid_t id, struct timespec *time)
{
	int64_t step = id == COARSE_CLOCK ? 4 * ONE_MILLISECOND : resolution;
	int64_t ns;

	Pass(preempt_every > 0 && random() % preempt_every == 0 ? 3 * ONE_MILLISECOND : read_cost);
	ns = (id == CLOCK_MONOTONIC ? (int64_t) ((double) now * slew) : now) / step * step;
	*time = (struct timespec){ns / ONE_SECOND, ns % ONE_SECOND};
	return 0;
}

int
clock_getres(clockid_t id, struct timespec *step)
{
	/* Linux owns up only to the steps of jiffies. */
	*step = (struct timespec){0, resolution >= ONE_MILLISECOND ? resolution : 1};
	return 0;
}

int64_t
ReadScriptedCounter(void)
{
	Pass(10);
	return (int64_t) ticks / tick_step * tick_step;
}

void
GatherCpuFacts(CpuFacts *facts)
{
	*facts = (CpuFacts){.has_counter = true, .invariant = true};
}

void
GatherKernelFacts(KernelFacts *facts)
{
	*facts = (KernelFacts){"tsc", "tsc"};
}

static bool
Calibrates(void)
{
	return PrepareCounter(COUNTER_TRUSTED, false) == NULL && Near(GetCounterFrequency().hz, ghz * 1e9, ghz * 1e7);
}

static bool
CalibratesQuickly(void)
{
	int64_t before = now;

	return Calibrates() && now - before < 600 * ONE_MICROSECOND;
}

static bool
GivesUp(void)
{
	int64_t before = now;
	const char *reason = PrepareCounter(COUNTER_DOUBTED, false);

	return reason && strstr(reason, "no steady rate") && now - before < 20 * ONE_MILLISECOND;
}

/* Times a span of "ns", in the middle of which the counter steps and takes a new rate. */
static SpanLength
TimeSpan(int64_t ns, double step_ns, double new_ghz)
{
	TickSpan span;

	BeginTickSpan(&span);
	Pass(ns / 2);
	ticks += step_ns * ghz;
	ghz = new_ghz;
	Pass(ns / 2);
	return EndTickSpan(&span);
}

/* Spans from a microsecond to a day, with pauses between, are right and raise no alarm. */
static bool
StaysRight(void)
{
	bool right = Calibrates();

	for (int i = 0; i < 3000 && right; i++)
	{
		int64_t ns = ONE_MICROSECOND << (i % 1000 == 999 ? 36 : random() % 22);
		int64_t before = now;
		SpanLength length = TimeSpan(ns, 0, ghz);
		double slack = ns >= ONE_SECOND ? 0.0001 : 0.1;

		right = length.is_reliable && (double) length.ns >= (double) ns * slew * (1 - slack) &&
			(double) length.ns <= (double) (now - before) * slew * (1 + slack);
		Pass(random() % ONE_MILLISECOND);
	}
	return right && GetCounterHealth()->faults == 0;
}

static bool
BoundsItsError(void)
{
	bool right = true;

	for (int i = 0; i < 200; i++)
	{
		CounterRate rate = Calibrate().rate;

		right &= rate.hz > 0 && Near(rate.hz, ghz * 1e9, rate.hz * rate.error);
		Pass(random() % ONE_MICROSECOND);
	}
	return right;
}

static bool
CatchesDuring(double step_ns, double new_ghz, const char *fault)
{
	SpanLength length = Calibrates() ? TimeSpan(100 * ONE_MILLISECOND, step_ns, new_ghz) : (SpanLength){0};

	return !length.is_reliable && Near((double) length.ns, 105e6, 5.1e6) &&
		strstr(GetCounterHealth()->last_fault, fault) && PrepareCounter(COUNTER_DOUBTED, false) != NULL;
}

/* A fault between spans costs a new calibration, until the third. */
static bool
RecoversTwice(void)
{
	bool right = Calibrates();

	for (int fault = 1; fault <= 3; fault++)
	{
		SpanLength length;

		ghz /= 2;
		Pass(ONE_SECOND);
		length = TimeSpan(100 * ONE_MICROSECOND, 0, ghz);
		right &= GetCounterHealth()->faults == fault && GetCounterHealth()->abandoned == (fault == 3);
		right &= fault == 3 || (length.is_reliable && Near((double) length.ns, 100e3, 500));
	}
	return right;
}

/* Over one millisecond, a change of 1% is within the slack. */
static bool
CatchesDriftAmongShortSpans(void)
{
	bool right = Calibrates();

	for (int i = 0; i < 2000; i++)
		TimeSpan(20 * ONE_MICROSECOND, 0, i == 500 ? ghz * 1.01 : ghz);
	return right && GetCounterHealth()->faults == 1;
}

static bool
ChildSucceeded(void)
{
	int status;

	return wait(&status) > 0 && status == 0;
}

#define SCENARIO(name, setup, check) \
	Report(fork() == 0 ? ((setup), _exit(!(check)), false) : ChildSucceeded(), name, #check)
#define ORDINARY (void) 0

int
main(void)
{
	SCENARIO("ordinary", ORDINARY, CalibratesQuickly());
	SCENARIO("24 MHz", ghz = 0.024, CalibratesQuickly());
	SCENARIO("slow reference", read_cost = 2000, CalibratesQuickly());
	SCENARIO("preempted", preempt_every = 7, Calibrates());
	SCENARIO("never settles", acceleration = 1e-5, GivesUp());
	SCENARIO("stopped counter", ghz = 0, GivesUp());
	SCENARIO("backward counter", ghz = -2, GivesUp());
	SCENARIO("jiffies", resolution = 4 * ONE_MILLISECOND, GivesUp());

	SCENARIO("ordinary", ORDINARY, StaysRight());
	SCENARIO("24 MHz", ghz = 0.024, StaysRight());
	SCENARIO("slow reference", read_cost = 2000, StaysRight());
	SCENARIO("preempted", preempt_every = 7, StaysRight());
	SCENARIO("counter moves once a microsecond", tick_step = 2503, BoundsItsError());
	SCENARIO("reference moves every 100 ns", (resolution = 100, read_cost = 22), BoundsItsError());
	SCENARIO("reference moves every 100 ns", resolution = 100, StaysRight());
	SCENARIO("reference moves about once a read", (resolution = 100, read_cost = 93), BoundsItsError());
	SCENARIO("reference moves twice a read", (resolution = 100, read_cost = 170), BoundsItsError());
	SCENARIO("reference moves once a microsecond", resolution = 1000, BoundsItsError());
	SCENARIO("NTP slews up", slew = 1.08, StaysRight());
	SCENARIO("NTP slews down", slew = 0.92, StaysRight());

	SCENARIO("long step", ORDINARY, CatchesDuring(1e15, ghz, "forwards"));
	SCENARIO("short step", ORDINARY, CatchesDuring(1e6, ghz, "forwards"));
	SCENARIO("step back", ORDINARY, CatchesDuring(-1e12, ghz, "backwards"));
	SCENARIO("step that hides the span", ORDINARY, CatchesDuring(-99.9e6, ghz, "backwards"));
	SCENARIO("new rate", ORDINARY, CatchesDuring(0, 2.6, "changed its rate"));
	SCENARIO("stop", ORDINARY, CatchesDuring(0, 0, "steady rate"));
	SCENARIO("slightly new rate", ORDINARY, CatchesDriftAmongShortSpans());
	SCENARIO("new rates while idle", ORDINARY, RecoversTwice());
	return DoneTesting();
}
