/*
 * calibrate.c
 *	  Measures the cycle counter's frequency, with a bound on the error.
 *
 * A ClockPoint is a read of the counter that is bracketed by two reads of a reference clock. The width of the bracket
 * bounds the point's error, and two points give a rate. Preemption or a slow reference clock widens the bound, but
 * never puts the true rate outside it. That is what lets check.c tell a faulty counter from a busy machine.
 */
#include <math.h>

#include "clock/clock.h"
#include "clock/counter.h"

/* TakeClockPoint keeps the best of up to this many brackets. */
#define POINT_TRIES 5

/* MeasureStep stops after STEP_READS reads, or once it has seen the clock move STEP_MOVES times. */
#define STEP_READS 400
#define STEP_MOVES 40

/*
 * A calibration measures the rate twice in a row, and the two halves must agree. A half lasts at least HALF_MIN_NS, and
 * ends once its relative error is down to GOOD_ERROR or after HALF_MAX_NS. A half whose error is still above
 * WORST_ERROR fails the attempt.
 */
#define HALF_MIN_NS (50 * ONE_MICROSECOND)
#define HALF_MAX_NS (200 * ONE_MICROSECOND)
#define GOOD_ERROR 0.001
#define WORST_ERROR 0.02

/* Calibrate makes up to this many attempts, each with four times the time limit of the one before. */
#define ATTEMPTS 3

/* No CPU's counter lies outside this range. */
#define LOWEST_HZ 1e6
#define HIGHEST_HZ 1e11

/* The resolution of the counter, in ticks, and of the reference clock. Zero if it is finer than one read takes. */
static int64_t counter_step;
static int64_t reference_step_ns;

static int64_t
ReadPlainCounter(void)
{
	return ReadCounter();
}

static int64_t
ReadReference(void)
{
	return ReadPosixClock(RAW_CLOCK);
}

/*
 * Returns the smallest amount by which a clock moves, if the clock ever returns the same value twice, and otherwise 0.
 *
 * Some ARM64 counters move in steps of many ticks, and Hyper-V's clock in steps of 100 ns, whatever clock_getres says.
 * Such steps add to a point's error. A step too short to cause repeated values is already covered by the bracket.
 */
static int64_t
MeasureStep(int64_t (*read_clock)(void))
{
	int64_t previous = read_clock();
	int64_t smallest = INT64_MAX;
	bool repeats = false;

	for (int i = 0, moves = 0; i < STEP_READS && moves < STEP_MOVES; i++)
	{
		int64_t now = read_clock();
		int64_t step = TicksBetween(previous, now);

		repeats |= step == 0;
		moves += step != 0;
		smallest = step > 0 && step < smallest ? step : smallest;
		previous = now;
	}
	return repeats && smallest < INT64_MAX ? smallest : 0;
}

/* A reading of the reference can be up to one step behind the true time, so the bracket is extended by one step. */
ClockPoint
TakeClockPoint(clockid_t reference, int64_t good_error_ns)
{
	ClockPoint best = {.error_ns = INT64_MAX};

	for (int i = 0; i < POINT_TRIES && best.error_ns > good_error_ns; i++)
	{
		int64_t before = ReadPosixClock(reference);
		int64_t ticks = ReadCounterFenced();
		int64_t half = (ReadPosixClock(reference) + reference_step_ns - before) / 2;
		int64_t error_ns = (half < 0 ? -half : half) + 1;

		if (error_ns < best.error_ns)
			best = (ClockPoint){ticks, before + half, error_ns};
	}
	return best;
}

CounterRate
RateBetween(const ClockPoint *from, const ClockPoint *to)
{
	double ticks = (double) TicksBetween(from->ticks, to->ticks);
	double ns = (double) (to->ns - from->ns);
	double error_ticks = counter_step > 0 ? (double) counter_step : 1;

	if (ticks <= 0 || ns <= 0)
		return (CounterRate){0, INFINITY};
	return (CounterRate){ticks / ns * ONE_SECOND, (double) (from->error_ns + to->error_ns) / ns + error_ticks / ticks};
}

bool
RatesAgree(CounterRate a, CounterRate b, double allowance)
{
	return a.hz > 0 && b.hz > 0 && fabs(a.hz - b.hz) <= a.hz * a.error + b.hz * (b.error + allowance);
}

/* Takes points until one gives a rate since "from" that is within GOOD_ERROR, or until limit_ns has passed. */
static ClockPoint
MeasureHalf(const ClockPoint *from, int64_t limit_ns)
{
	ClockPoint to = *from;

	/* No read takes under a nanosecond, so the limit on "points" is reached only if the reference clock is stuck. */
	for (int64_t points = 0; points < limit_ns / POINT_TRIES; points++)
	{
		int64_t elapsed;

		to = TakeClockPoint(RAW_CLOCK, 0);
		elapsed = to.ns - from->ns;
		if (elapsed >= limit_ns || (elapsed >= HALF_MIN_NS && RateBetween(from, &to).error <= GOOD_ERROR))
			break;
	}
	return to;
}

/* Is the reference clock too coarse to bracket a read? It is with the jiffies clock source, for example. */
static bool
ReferenceIsCoarse(void)
{
	struct timespec step;

	return clock_getres(RAW_CLOCK, &step) != 0 || TimespecToNs(&step) > ONE_MICROSECOND;
}

Calibration
Calibrate(void)
{
	int64_t limit_ns = HALF_MAX_NS;

	counter_step = MeasureStep(ReadPlainCounter);
	reference_step_ns = MeasureStep(ReadReference);
	for (int attempt = 0; attempt < ATTEMPTS && !ReferenceIsCoarse(); attempt++, limit_ns *= 4)
	{
		ClockPoint start = TakeClockPoint(RAW_CLOCK, 0);
		ClockPoint middle = MeasureHalf(&start, limit_ns);
		ClockPoint end = MeasureHalf(&middle, limit_ns);
		CounterRate first = RateBetween(&start, &middle);
		CounterRate second = RateBetween(&middle, &end);
		CounterRate rate = RateBetween(&start, &end);

		if (first.error <= WORST_ERROR && second.error <= WORST_ERROR && RatesAgree(first, second, RAW_CLOCK_DRIFT) &&
			rate.hz >= LOWEST_HZ && rate.hz <= HIGHEST_HZ)
			return (Calibration){rate, start, start.error_ns < end.error_ns ? start.error_ns : end.error_ns};
	}
	return (Calibration){.rate = {0, INFINITY}};
}
