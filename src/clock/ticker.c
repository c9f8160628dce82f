/*
 * ticker.c
 *	  The timer, its signal and its rate.
 *
 * Each tick arms the next, after a random period that does not depend on what
 * the process does, and stands for the time since the one before. So sums of
 * weights are unbiased estimates of time.
 *
 * Signals cut pg_usleep short, and a spinlock's waiter PANICs after 1000 sleeps
 * however short. So the period grows to a twentieth of a quiet spell, the time
 * in which nobody has collected a tick: 1000 ticks then take over ten minutes.
 */
#include "ticker.h"

#include <errno.h>
#include <signal.h>
#include <stddef.h>
#include <unistd.h>

#include "system.h"

/* The period grows by an interval with each second of age, up to this many. */
#define MAX_STRETCH 10

#define INTERVALS_BEFORE_WAITS 4

/* For EXPLAIN: this many ticks however young the query, within a limit on the rate. */
#define EXPLAIN_TICKS 250
#define EXPLAIN_TICKS_PER_INTERVAL 6
#define EXPLAIN_STRETCH_DIVISOR 3

#define QUIET_DIVISOR 20
#define LONGEST_PERIOD_NS ONE_SECOND

#define COST_TRIES 4
#define COST_PERIOD_NS (20 * ONE_MICROSECOND)
#define COST_PATIENCE_NS (2 * ONE_MILLISECOND)

#define Fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)

/* The handler uses the rest only while "ticking" is set, and others change it only while it is not. */
static volatile sig_atomic_t ticking;
static volatile sig_atomic_t armed;
static volatile sig_atomic_t quiet;
static volatile sig_atomic_t backed_off;
static TickFunction on_tick;
static TickPurpose purpose;
static int64_t interval;
static int64_t started_at;
static int64_t last_tick;
static int64_t quiet_since;
static int64_t due;
static uint64_t random_state;

static const char *problem;

static void HandleSignal(int signo);

#if defined(__linux__) || defined(__FreeBSD__)

/* A Go runtime in the process requires SA_ONSTACK of every handler. */
#ifndef HANDLER_FLAGS
#define HANDLER_FLAGS (SA_RESTART | SA_ONSTACK)
#endif

static timer_t timer;
static int timer_signal;

/* Would this signal reach this handler right now? */
static bool
SignalGoesTo(int signo, void (*handler)(int))
{
	struct sigaction action;
	sigset_t blocked;

	return sigaction(signo, NULL, &action) == 0 && action.sa_handler == handler &&
		sigprocmask(SIG_BLOCK, NULL, &blocked) == 0 && !sigismember(&blocked, signo);
}

/*
 * Creates the timer on first use, and returns what is wrong with it, if anything.
 * Core's timeouts would set the latch at every tick, so it has its own signal.
 */
static const char *
PrepareTimer(void)
{
	struct sigaction action = {.sa_handler = HandleSignal, .sa_flags = HANDLER_FLAGS};
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL};

	if (timer_signal)
		return SignalGoesTo(timer_signal, HandleSignal) ? NULL : "another library took the timer's signal";

#ifdef __linux__
	/* Another library's threads must not run the handler. */
	event.sigev_notify = SIGEV_THREAD_ID;
#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif
	event.sigev_notify_thread_id = getpid();
#endif

	/* Libraries that take a signal without looking start from either end. */
	event.sigev_signo = (SIGRTMIN + SIGRTMAX) / 2;
	while (!SignalGoesTo(event.sigev_signo, SIG_DFL))
		if (++event.sigev_signo > SIGRTMAX)
			return "no realtime signal is free for a timer";

	/* Some of the server's handlers do not return, and must not cut ours short. */
	sigfillset(&action.sa_mask);
	if (timer_create(SYSTEM_CLOCK, &event, &timer) != 0 || sigaction(event.sigev_signo, &action, NULL) != 0)
		return "the kernel refused to create a timer";
	timer_signal = event.sigev_signo;
	random_state = (uint64_t) ReadSystemClock();
	return NULL;
}

/* Arms the timer for one shot, or with zero disarms it. */
static bool
SetTimer(int64_t ns)
{
	struct itimerspec shot = {.it_value = {.tv_sec = ns / ONE_SECOND, .tv_nsec = ns % ONE_SECOND}};

	return timer_settime(timer, 0, &shot, NULL) == 0;
}

#else

static const char *
PrepareTimer(void)
{
	(void) HandleSignal;
	return "this platform has no POSIX timers";
}

static bool
SetTimer(int64_t ns)
{
	(void) ns;
	return false;
}

#endif

static int64_t
Clamp(int64_t value, int64_t least, int64_t most)
{
	return value < least ? least : value > most ? most : value;
}

int64_t
MeanTickPeriod(TickPurpose for_what, int64_t interval_ns, int64_t age_ns)
{
	int64_t period = interval_ns * Clamp(1 + age_ns / ONE_SECOND, 1, MAX_STRETCH);

	if (for_what == TICK_FOR_WAITS)
		return Clamp(INTERVALS_BEFORE_WAITS * interval_ns - age_ns, period, INT64_MAX);
	if (for_what == TICK_FOR_EXPLAIN)
		return Clamp(age_ns / EXPLAIN_TICKS, interval_ns / EXPLAIN_TICKS_PER_INTERVAL,
			Clamp(period / EXPLAIN_STRETCH_DIVISOR, interval_ns, period));
	return period;
}

/* Returns the period that a purpose would have now. "age_ns" counts only if the ticker has yet to start. */
int64_t
GetTickPeriod(TickPurpose for_what, int64_t interval_ns, int64_t age_ns)
{
	return MeanTickPeriod(for_what, interval_ns, ticking ? ReadSystemClock() - started_at : age_ns);
}

/* Knuth's MMIX generator, whose high bits are the good ones. */
static int64_t
RandomUpTo(int64_t limit)
{
	random_state = random_state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
	return 1 + (int64_t) ((random_state >> 24) % (uint64_t) limit);
}

static void
Arm(int64_t now, int64_t ns)
{
	due = now + ns;
	armed = true;
	Fence();
	if (!SetTimer(ns))
	{
		armed = false;
		problem = "the kernel refused to arm the timer";
	}
}

static void
ArmNext(int64_t now)
{
	int64_t period = MeanTickPeriod(purpose, interval, now - started_at);
	int64_t back_off = quiet ? Clamp((now - quiet_since) / QUIET_DIVISOR, 0, LONGEST_PERIOD_NS) : 0;

	backed_off = back_off > period;
	Arm(now, backed_off ? back_off : period / 2 + RandomUpTo(period));
}

/* A shot that finds nothing ticking arms no other. */
static void
HandleSignal(int signo)
{
	int saved_errno = errno;

	(void) signo;
	armed = false;
	if (ticking)
	{
		int64_t now = ReadSystemClock();

		if (!quiet)
			quiet_since = now;
		quiet = true;
		on_tick(now, now - last_tick);
		last_tick = now;
		ArmNext(now);
	}
	errno = saved_errno;
}

/* Keeps the handler away, and returns the time. */
static int64_t
Hold(void)
{
	ticking = false;
	Fence();
	return ReadSystemClock();
}

/* Lets the handler in again, and replaces a shot that was spent meanwhile. */
static void
Release(int64_t now)
{
	do
	{
		ticking = false;
		Fence();
		if (!armed)
			ArmNext(now);
		Fence();
		ticking = true;
		Fence();
	} while (!armed && !problem);
}

/* Returns NULL if this process can have a timer. A failure is final. */
const char *
PrepareTicker(void)
{
	if (!problem)
		problem = PrepareTimer();
	return problem;
}

/* Returns the failure that is known so far, without a system call. */
const char *
GetTickerProblem(void)
{
	return problem;
}

bool
TickMayCome(void)
{
	return armed || ticking;
}

/* Joins a series of ticks at a random point, which makes up for the tail that no tick will see. */
static void
JoinSeries(int64_t now)
{
	int64_t period = MeanTickPeriod(purpose, interval, now - started_at);
	int64_t first = RandomUpTo(period);

	last_tick = now + first - period;
	Arm(now, first);
}

/*
 * Starts ticks for waits, unless ticks run already, for work that began at some
 * time of the system clock, or with 0 now. For young work, a shot that is still
 * pending saves all system calls.
 */
bool
StartTicker(TickFunction function, int64_t interval_ns, int64_t began_ns)
{
	int64_t now;

	if (ticking || problem)
		return !problem;
	now = ReadSystemClock();
	if (armed && (now > due || due - now > 2 * INTERVALS_BEFORE_WAITS * interval_ns))
		StopTicker();
	if (!armed && PrepareTicker())
		return false;

	on_tick = function;
	interval = interval_ns;
	purpose = TICK_FOR_WAITS;
	started_at = began_ns ? began_ns : now;
	last_tick = now;
	quiet = backed_off = false;
	if (now - started_at >= interval)
		JoinSeries(now);
	Release(now);
	return !problem;
}

/* Changes the rate of a running ticker, and keeps its age. */
void
SetTickPurpose(TickPurpose new_purpose)
{
	bool is_faster = new_purpose > purpose;
	int64_t now;

	if (!ticking || purpose == new_purpose)
		return;
	now = Hold();
	purpose = new_purpose;
	if (is_faster)
		JoinSeries(now);
	Release(now);
}

/*
 * Says that the ticks so far are being collected. If they had slowed down, brings
 * the next one forward, and returns the time since the last, which it left open.
 */
int64_t
EndQuietSpell(void)
{
	int64_t now;
	int64_t rest;

	quiet = false;
	Fence();
	if (!backed_off || !ticking)
		return 0;
	now = Hold();
	rest = now - last_tick;
	last_tick = now;
	quiet = false;
	ArmNext(now);
	Release(now);
	return rest;
}

/* Ends the ticks, but leaves the pending shot for the next start. */
void
RestTicker(void)
{
	ticking = false;
	Fence();
}

/* No signal arrives after this returns. */
void
StopTicker(void)
{
	RestTicker();
	if (armed)
		SetTimer(0);
	armed = false;
}

/* Returns what arming the timer and being interrupted by it take from a busy loop. */
static int64_t
TimeOneTick(void)
{
	int64_t start = ReadSystemClock();
	int64_t previous = start;
	int64_t longest = 0;
	int64_t second = 0;
	bool was_armed = true;

	Arm(start, COST_PERIOD_NS);
	while (was_armed && previous - start < COST_PATIENCE_NS)
	{
		int64_t now;
		int64_t gap;

		was_armed = armed;
		now = ReadSystemClock();
		gap = now - previous;
		second = gap > longest ? longest : gap > second ? gap : second;
		longest = gap > longest ? gap : longest;
		previous = now;
	}
	return longest + second;
}

/* Measures the cost of a tick, the first time. The least of a few tries is proof against a busy machine. */
int64_t
MeasureTickCost(void)
{
	static int64_t cost;
	bool was_ticking = ticking;

	if (cost > 0)
		return cost;
	Hold();
	cost = INT64_MAX;
	for (int i = 0; i < COST_TRIES; i++)
		cost = Clamp(TimeOneTick(), 1, cost);
	StopTicker();
	if (was_ticking)
		Release(ReadSystemClock());
	return cost;
}
