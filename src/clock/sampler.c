/*
 * sampler.c
 *	  The sampled clock and its timer.
 *
 * Time is cut into periods, and each period has one random instant at which the
 * sampled clock jumps by the whole period. The difference between two readings
 * is thus an unbiased estimate of the time between them, and is off by at most
 * a period at each end. The instants do not depend on what the process does;
 * restarting the period at each reading would favour code that waits.
 *
 * The signal handler only marks the clock stale. The next reader moves it, and
 * arms the timer for one more shot. So a process that stops reading, because it
 * is blocked, is interrupted once, and the handler can reach no freed memory.
 */
#include "sampler.h"

#include <signal.h>
#include <stddef.h>
#include <unistd.h>

#include "system.h"

/* The period grows with each second of sampling, up to this many intervals. */
#define MAX_STRETCH 10

int64_t sampler_time = SAMPLER_STALE;

static const char *problem;
static int users;
static int64_t interval;
static int64_t acquired_at;
static int64_t period_start;
static int64_t period_length;
static int64_t instant;
static int64_t samples;
static uint64_t random_state;

static void
SetSamplerTime(int64_t time)
{
	__atomic_store_n(&sampler_time, time, __ATOMIC_RELAXED);
}

#if (defined(__linux__) || defined(__FreeBSD__)) && __GCC_ATOMIC_LLONG_LOCK_FREE == 2

static timer_t timer;
static int timer_signal;

/* One lock-free store: async-signal-safe, and errno is untouched. */
static void
HandleTimerSignal(int signo)
{
	(void) signo;
	SetSamplerTime(SAMPLER_STALE);
}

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
	struct sigaction action = {.sa_handler = HandleTimerSignal, .sa_flags = SA_RESTART};
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL};

	if (timer_signal)
		return SignalGoesTo(timer_signal, HandleTimerSignal) ? NULL : "another library took the timer's signal";

	/* Libraries that take a signal without looking start from either end. */
	event.sigev_signo = (SIGRTMIN + SIGRTMAX) / 2;
	while (!SignalGoesTo(event.sigev_signo, SIG_DFL))
		if (++event.sigev_signo > SIGRTMAX)
			return "no realtime signal is free for a timer";

	sigemptyset(&action.sa_mask);
	if (timer_create(SYSTEM_CLOCK, &event, &timer) != 0 || sigaction(event.sigev_signo, &action, NULL) != 0)
		return "the kernel refused to create a timer";
	timer_signal = event.sigev_signo;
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
	return "this platform has no POSIX timers";
}

static bool
SetTimer(int64_t ns)
{
	(void) ns;
	return false;
}

#endif

/* Returns NULL if this process can have a timer. A failure is final. */
const char *
PrepareSampler(void)
{
	if (!problem)
		problem = PrepareTimer();
	return problem;
}

/* Is it known, without a system call, that there is no timer? */
bool
SamplerHasFailed(void)
{
	return problem != NULL;
}

/* Begins the period that holds "now", or the next, and draws its instant. */
static void
BeginPeriod(int64_t now)
{
	int64_t stretch = 1 + (now - acquired_at) / ONE_SECOND;

	period_length = interval * (stretch < MAX_STRETCH ? stretch : MAX_STRETCH);
	if (now > period_start)
		period_start += (now - period_start) / period_length * period_length;

	/* Knuth's MMIX generator, whose high bits are the good ones. */
	random_state = random_state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
	instant = period_start + (int64_t) ((random_state >> 24) % (uint64_t) period_length);
}

/* Moves the clock past every instant that has gone by, and waits for the next. */
static int64_t
AdvanceSampler(void)
{
	int64_t now = ReadSystemClock();

	samples += now >= instant;
	while (now >= instant)
	{
		period_start += period_length;
		BeginPeriod(now);
	}

	/* Store first: the timer may fire at once. Unarmed, every reader comes here. */
	SetSamplerTime(period_start);
	if (!SetTimer(instant - now))
		SetSamplerTime(SAMPLER_STALE);
	return period_start;
}

/* Starts the clock, or joins those who have. Each success needs a ReleaseSampler. */
bool
AcquireSampler(int64_t interval_ns)
{
	if (PrepareSampler())
		return false;

	interval = interval_ns;
	acquired_at = ReadSystemClock();
	if (users++ == 0)
	{
		random_state += (uint64_t) acquired_at;
		period_start = acquired_at;
		BeginPeriod(acquired_at);
	}
	return true;
}

void
ReleaseSampler(void)
{
	if (--users == 0)
	{
		SetTimer(0);
		SetSamplerTime(SAMPLER_STALE);
	}
}

bool
SamplerIsRunning(void)
{
	return users > 0;
}

/* Returns the sampled time. The sampler must be running. */
int64_t
ReadSampler(void)
{
	int64_t time = PeekSampler();

	return time == SAMPLER_STALE ? AdvanceSampler() : time;
}

/* Returns how often the clock has moved in this process. */
int64_t
CountSamples(void)
{
	return samples;
}
