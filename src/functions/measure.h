/*
 * measure.h
 *	  Reading a clock back to back inside a backend.
 */
#ifndef TSC_MEASURE_H
#define TSC_MEASURE_H

#include "diagnose/sources.h"

typedef struct Measurement
{
	Histogram histogram;
	double loop_ns; /* without time off the CPU */
} Measurement;

extern Clock *TryOpenClock(ClockKind kind, ClockProblem *problem);
extern Clock *OpenClockOrFail(ClockKind kind);
extern Measurement *MeasureClock(Clock *clock, int64 duration_ns);
extern int64 *RecordClock(Clock *clock, int count);

#endif
