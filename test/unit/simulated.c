/*
 * simulated.c
 *	  Calibration, the watch and the ticker, on a machine whose time is simulated.
 *
 * The build uses test/scripted/counter.h, and renames the C library's clock
 * functions to the ones here. Each scenario has a process of its own.
 */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "clock/counter.h"
#include "clock/ticker.h"
#include "clock/watch.h"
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
static int64_t timer_due;

static void
Advance(int64_t ns)
{
	now += ns;
	ticks += (double) ns * ghz;
	ghz += (double) ns * acceleration;
}

/* Calls the ticker's handler, which is the only one on a realtime signal. */
static void
FireTimer(void)
{
	static struct sigaction action;

	for (int signo = SIGRTMIN; action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN; signo++)
		sigaction(signo, NULL, &action);
	timer_due = 0;
	action.sa_handler(0);
}

static void
Pass(int64_t ns)
{
	while (timer_due > 0 && timer_due <= now + ns)
	{
		ns -= timer_due - now;
		Advance(timer_due - now);
		FireTimer();
	}
	Advance(ns);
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

int
timer_settime(timer_t timer, int flags, const struct itimerspec *value, struct itimerspec *old)
{
	timer_due = TimespecToNs(&value->it_value) > 0 ? now + TimespecToNs(&value->it_value) : 0;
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

		right = length.sound && (double) length.ns >= (double) ns * slew * (1 - slack) &&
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

	return !length.sound && Near((double) length.ns, 105e6, 5.1e6) && strstr(GetCounterHealth()->last_fault, fault) &&
		PrepareCounter(COUNTER_DOUBTED, false) != NULL;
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
		right &= fault == 3 || (length.sound && Near((double) length.ns, 100e3, 500));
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

static int64_t samples;
static int64_t uncollected_ns;

static void
CountTick(int64_t now_ns, int64_t weight_ns)
{
	samples++;
	uncollected_ns += weight_ns;
}

static void
StartTicks(TickPurpose purpose)
{
	StartTicker(CountTick, ONE_MILLISECOND, 0);
	SetTickPurpose(purpose);
}

/* Spends time in a node's call, and returns the estimate that the node gets at its end. */
static int64_t
Call(int64_t ns)
{
	int64_t estimate = 0;

	Pass(ns);
	if (uncollected_ns > 0)
		estimate = EndQuietSpell() + uncollected_ns;
	uncollected_ns = 0;
	return estimate;
}

/* Returns the number of ticks in a stretch of short calls. */
static double
TicksWhileBusy(int64_t ms)
{
	int64_t before = samples;

	for (int64_t call = 0; call < 50 * ms; call++)
		Call(20 * ONE_MICROSECOND);
	return (double) (samples - before);
}

/* Code that waits, and then is busy for as long, must get half of the time for each. */
static bool
SamplesWithoutBias(int64_t ms)
{
	double waited = 0;
	double busy = 0;
	int64_t began = now;

	StartTicks(TICK_FOR_TIMES);
	while (now - began < 200 * ONE_SECOND)
	{
		waited += (double) Call(ms * ONE_MILLISECOND);
		for (int call = 0; call < 100; call++)
			busy += (double) Call(ms * ONE_MILLISECOND / 100);
	}
	return Near(waited / (double) (now - began), 0.5, 0.02) && Near(busy / (double) (now - began), 0.5, 0.02);
}

/* No tick sees a run's tail, yet the estimates of runs this short must add up to their time. */
static bool
ShortRunsAddUp(int64_t ns)
{
	double sum = 0;

	for (int run = 0; run < 20000; run++)
	{
		StartTicks(TICK_FOR_TIMES);
		sum += (double) Call(ns);
		StopTicker();
	}
	return Near(sum / 20000 / (double) ns, 1, 0.05);
}

static bool
TicksAtRate(TickPurpose purpose, int64_t ms, double expected)
{
	StartTicks(purpose);
	return Near(TicksWhileBusy(ms), expected, expected / 10);
}

/* After ten seconds the period is ten intervals, and an inner statement's start must leave it so. */
static bool
KeepsItsAge(void)
{
	StartTicks(TICK_FOR_TIMES);
	TicksWhileBusy(10000);
	StartTicker(CountTick, ONE_MILLISECOND / 10, 0);
	SetTickPurpose(TICK_FOR_EXPLAIN);
	SetTickPurpose(TICK_FOR_TIMES);
	return Near(TicksWhileBusy(1000), 100, 10);
}

/* A spinlock's waiter gives up after 1000 sleeps. The wait is still measured, and the rate comes back after it. */
static bool
BacksOff(TickPurpose purpose)
{
	int64_t estimate;

	StartTicks(purpose);
	estimate = Call(600 * ONE_SECOND);
	return samples < 1000 && Near((double) estimate, 600e9, 1e7) && TicksWhileBusy(1000) > 90;
}

/* At rest, the pending shot is not a sample and arms no other. A start before it comes takes it over. */
static bool
Rests(void)
{
	int64_t shot;
	bool right;

	StartTicks(TICK_FOR_WAITS);
	shot = timer_due;
	RestTicker();
	StartTicks(TICK_FOR_WAITS);
	right = shot > 0 && timer_due == shot;
	RestTicker();
	right &= TickMayCome();
	Pass(ONE_SECOND);
	return right && samples == 0 && timer_due == 0 && !TickMayCome();
}

/* With slow reads, many shots fall while the rate is being changed. */
static bool
LosesNoShot(void)
{
	bool right = true;

	StartTicks(TICK_FOR_TIMES);
	for (int i = 0; i < 2000; i++)
	{
		SetTickPurpose(i % 2 ? TICK_FOR_TIMES : TICK_FOR_EXPLAIN);
		right &= timer_due > 0;
	}
	StopTicker();
	return right && timer_due == 0;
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

	SCENARIO("short waits", ORDINARY, SamplesWithoutBias(2));
	SCENARIO("waits in which ticks back off", ORDINARY, SamplesWithoutBias(500));
	SCENARIO("runs shorter than a period", ORDINARY, ShortRunsAddUp(300 * ONE_MICROSECOND));
	SCENARIO("runs of a few periods", ORDINARY, ShortRunsAddUp(3 * ONE_MILLISECOND));
	SCENARIO("a log's first second", ORDINARY, TicksAtRate(TICK_FOR_TIMES, 1000, 1000));
	SCENARIO("a log's first 20 seconds", ORDINARY, TicksAtRate(TICK_FOR_TIMES, 20000, 3929));
	SCENARIO("EXPLAIN's first 30 ms", ORDINARY, TicksAtRate(TICK_FOR_EXPLAIN, 30, 180));
	SCENARIO("inner statement", ORDINARY, KeepsItsAge());
	SCENARIO("blocked under a log", ORDINARY, BacksOff(TICK_FOR_TIMES));
	SCENARIO("blocked under EXPLAIN", ORDINARY, BacksOff(TICK_FOR_EXPLAIN));
	SCENARIO("between statements", ORDINARY, Rests());
	SCENARIO("shots during changes", read_cost = 50 * ONE_MICROSECOND, LosesNoShot());
	return DoneTesting();
}
