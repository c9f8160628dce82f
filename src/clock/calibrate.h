/*
 * calibrate.h
 *	  Measuring the counter against a reference clock.
 */
#ifndef TSC_CALIBRATE_H
#define TSC_CALIBRATE_H

#include <stdbool.h>

#include "system.h"

/* The counter and a reference clock at one instant. */
typedef struct ClockPoint
{
	int64_t ticks;
	int64_t ns;
	int64_t error_ns; /* the true time is within this of "ns" */
} ClockPoint;

typedef struct CounterRate
{
	double hz;	  /* zero if unknown */
	double error; /* a bound, as a fraction of hz */
} CounterRate;

typedef struct Calibration
{
	CounterRate rate;
	ClockPoint origin;		/* on RAW_CLOCK; later points refine the rate from here */
	int64_t point_error_ns; /* what a point achieves here when nothing disturbs it */
} Calibration;

/* Subtracts modulo 2^64, because a broken counter may return anything. */
static inline int64_t
TicksBetween(int64_t from, int64_t to)
{
	return (int64_t) ((uint64_t) to - (uint64_t) from);
}

extern ClockPoint TakeClockPoint(clockid_t reference, int64_t good_error_ns);
extern CounterRate RateBetween(const ClockPoint *from, const ClockPoint *to);
extern bool RatesAgree(CounterRate a, CounterRate b, double allowance);
extern Calibration Calibrate(void);

#endif
