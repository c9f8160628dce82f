/*
 * clocks.c
 *	  pg_test_timing, pg_tsc_clocks and pg_tsc_samples: how good is a clock?
 */
#include "postgres.h"

#include "compat.h"

#include "clock/system.h"
#include "functions/arguments.h"
#include "functions/measure.h"
#include "functions/rows.h"

#define MAX_SAMPLES 10000000

/* A good clock has more of its reads than this under a microsecond. */
#define GOOD_PERCENT_UNDER_1US 90

SQL_FUNCTION(pg_test_timing);
SQL_FUNCTION(pg_tsc_clocks);
SQL_FUNCTION(pg_tsc_samples);

static double
PercentOf(const Histogram *histogram, int64 count)
{
	return 100.0 * (double) count / (double) histogram->count;
}

Datum
pg_test_timing(PG_FUNCTION_ARGS)
{
	int64 duration_ns = GetDurationArg(fcinfo, 0);
	ClockKind kind = GetClockArg(fcinfo, 1);
	Rows rows = BeginRows(fcinfo);
	Measurement *result = MeasureClock(OpenClockOrFail(kind), duration_ns);
	const Histogram *histogram = &result->histogram;
	int64 shown = 0;

	/* Rows run from the first bucket in use to the last; the one below zero stands alone. */
	for (int bit = -1; bit < 63 && shown < histogram->count; bit++)
	{
		int64 below_ns = bit < 0 ? 0 : INT64CONST(1) << bit;
		int64 forward = bit < 62 ? CountBelow(histogram, below_ns) : histogram->count - histogram->backward_steps;
		int64 count = histogram->backward_steps + forward - shown;

		if (count == 0 && forward == 0)
			continue;
		shown += count;
		AddText(&rows, ClockName(kind));
		AddBigint(&rows, below_ns);
		AddBigint(&rows, count);
		AddNumeric(&rows, PercentOf(histogram, count), 4);
		AddNumeric(&rows, PercentOf(histogram, shown), 4);
		AddNumeric(&rows, result->loop_ns, 2);
		AddBar(&rows, PercentOf(histogram, count) / 100);
		EndRow(&rows);
	}

	if (histogram->backward_steps > 0)
		ereport(WARNING, errmsg("clock \"%s\" stepped backwards", ClockName(kind)),
			errdetail("It did so in %lld of %lld reads.", (long long) histogram->backward_steps,
				(long long) histogram->count),
			errhint("Do not rely on its times. A member of pg_monitor can run pg_tsc_check_cpus() "
					"to see whether the CPUs disagree."));
	return (Datum) 0;
}

static const char *
Verdict(const Measurement *result, double under_1us_percent)
{
	const Histogram *histogram = &result->histogram;

	if (histogram->backward_steps > 0)
		return "backwards";
	if (result->loop_ns >= SLOW_READ_NS || under_1us_percent <= GOOD_PERCENT_UNDER_1US)
		return "slow";
	if (histogram->smallest_step_ns == 0 || histogram->smallest_step_ns > ONE_MICROSECOND)
		return "too coarse";
	return "good";
}

static void
AddClockFigures(Rows *rows, const Measurement *result)
{
	const Histogram *histogram = &result->histogram;
	double under_1us_percent = PercentOf(histogram, CountBelow(histogram, ONE_MICROSECOND));

	AddNumeric(rows, result->loop_ns, 2);
	if (histogram->smallest_step_ns > 0)
		AddBigint(rows, histogram->smallest_step_ns);
	else
		AddNulls(rows, 1);
	AddBigint(rows, PercentileNs(histogram, 50));
	AddBigint(rows, PercentileNs(histogram, 99));
	AddBigint(rows, histogram->max_ns);
	AddNumeric(rows, under_1us_percent, 4);
	AddBigint(rows, histogram->backward_steps);
	AddText(rows, Verdict(result, under_1us_percent));
}

Datum
pg_tsc_clocks(PG_FUNCTION_ARGS)
{
	int64 duration_ns = GetDurationArg(fcinfo, 0);
	Rows rows = BeginRows(fcinfo);

	for (ClockKind kind = 0; kind < CLOCK_KINDS; kind++)
	{
		ClockProblem problem;
		Clock *clock = TryOpenClock(kind, &problem);

		AddText(&rows, ClockName(kind));
		if (clock)
			AddClockFigures(&rows, MeasureClock(clock, duration_ns));
		else
		{
			AddNulls(&rows, 7);
			AddText(&rows, problem.brief);
		}
		EndRow(&rows);
	}
	return (Datum) 0;
}

Datum
pg_tsc_samples(PG_FUNCTION_ARGS)
{
	ClockKind kind = GetClockArg(fcinfo, 0);
	int count = GetCountArg(fcinfo, 1, "samples", MAX_SAMPLES);
	Rows rows = BeginRows(fcinfo);
	Clock *clock = OpenClockOrFail(kind);
	int64 *steps = RecordClock(clock, count);

	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		AddBigint(&rows, i + 1);
		AddBigint(&rows, TicksToNs(steps[i], clock->scale));
		EndRow(&rows);
	}
	pfree(steps);
	return (Datum) 0;
}
