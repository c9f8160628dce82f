/*
 * clocks.c
 *	  pg_test_timing, pg_tsc_clocks and pg_tsc_samples, which show how good a clock is.
 *
 * All three read a clock many times back to back, and report on the differences between consecutive reads, called
 * steps. The loops that do the reading are in src/clock/, which knows nothing of PostgreSQL. This file checks the
 * arguments and privileges, keeps the loops cancellable, and makes the rows.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "catalog/pg_authid.h"
#include "lib/stringinfo.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/float.h"

#include "clock/clock.h"
#include "functions/functions.h"

typedef struct Measurement
{
	Histogram histogram;
	double loop_ns; /* the mean cost of one read, without the batches in which we lost the CPU */
} Measurement;

/*
 * Checking arguments. The SQL functions are not STRICT, so that a NULL duration or count raises an error instead of
 * silently giving no rows.
 */

#define MAX_DURATION_SECONDS 3600

int64
GetDurationArg(FunctionCallInfo fcinfo, int index)
{
	double seconds = PG_ARGISNULL(index) ? NAN : PG_GETARG_FLOAT8(index);

	if (!(seconds > 0 && seconds <= MAX_DURATION_SECONDS))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("invalid duration: %s", PG_ARGISNULL(index) ? "NULL" : float8out_internal(seconds)),
			errhint("Give a number of seconds above 0 and at most %d.", MAX_DURATION_SECONDS));
	return (int64) ceil(seconds * ONE_SECOND);
}

int
GetCountArg(FunctionCallInfo fcinfo, int index, const char *name, int limit)
{
	int count = PG_ARGISNULL(index) ? 0 : PG_GETARG_INT32(index);

	if (count < 1 || count > limit)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("invalid number of %s: %s", name, PG_ARGISNULL(index) ? "NULL" : psprintf("%d", count)),
			errhint("Give a number from 1 to %d.", limit));
	return count;
}

ClockKind
ClockOfMode(TimingMode mode)
{
	TimingMode clock = ChooseClock(mode == MODE_OFF && CoreUsesCounter() ? MODE_TSC : mode).clock;

	return clock == MODE_TSC ? KIND_tsc : clock == MODE_TSC_ORDERED ? KIND_tsc_ordered : KIND_system;
}

ClockKind
GetClockArg(FunctionCallInfo fcinfo, int index)
{
	const char *name;
	StringInfoData valid;

	if (PG_ARGISNULL(index))
		return ClockOfMode(timing_mode);

	/* The hidden values of pg_tsc_instr.mode are aliases of modes. Accept them for the clocks of the same names. */
	name = text_to_cstring(PG_GETARG_TEXT_PP(index));
	for (const struct config_enum_entry *option = timing_mode_options; option->name; option++)
		if (option->hidden && pg_strcasecmp(name, option->name) == 0)
			name = ModeName(option->val);

	initStringInfo(&valid);
	for (ClockKind kind = 0; kind < CLOCK_KINDS; kind++)
	{
		if (pg_strcasecmp(name, ClockName(kind)) == 0)
			return kind;
		appendStringInfo(&valid, "%s%s", kind > 0 ? ", " : "", ClockName(kind));
	}
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("unknown clock \"%s\"", name),
		errhint("The clocks are: %s.", valid.data));
}

/*
 * Opening a clock, and reading it in batches.
 */

/* The most reads between two checks for interrupts. With the slowest clock they take a few milliseconds. */
#define BATCH 4096

/* MeasureClock sizes its batches to take about this long, so that most finish without being preempted. */
#define BATCH_NS (100 * ONE_MICROSECOND)
#define MIN_BATCH 64

/* However short the duration, we run this many batches, so that one is likely to be undisturbed. */
#define MIN_BATCHES 5

/* A batch is disturbed, meaning that we lost the CPU during it, if its reads cost over this many times the others'. */
#define DISTURBED_FACTOR 3

/* The sums over the undisturbed batches. */
typedef struct LoopCost
{
	double ns;
	double reads;
} LoopCost;

/* A clock that is closed when its memory context goes away, so that an error cannot leak a mapped device. */
typedef struct OwnedClock
{
	Clock clock;
	MemoryContextCallback on_free;
} OwnedClock;

static void
CloseOwnedClock(void *clock)
{
	CloseClock(clock);
}

/* Opening the HPET maps a hardware device, which only members of pg_monitor may do. */
static bool
MayOpen(ClockKind kind)
{
	return kind != KIND_hpet || has_privs_of_role(GetUserId(), ROLE_PG_MONITOR);
}

/* Returns a clock that will be closed with the current memory context, or NULL with the reason in *problem. */
static Clock *
TryOpenClock(ClockKind kind, ClockProblem *problem)
{
	OwnedClock *owned = palloc0(sizeof(OwnedClock));

	owned->on_free.func = CloseOwnedClock;
	owned->on_free.arg = &owned->clock;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &owned->on_free);

	if (MayOpen(kind))
		*problem = OpenClock(&owned->clock, kind);
	else
		*problem = (ClockProblem){"needs pg_monitor", "only members of pg_monitor may open its device"};
	return problem->full ? NULL : &owned->clock;
}

static Clock *
OpenClockOrFail(ClockKind kind)
{
	ClockProblem problem;
	Clock *clock = TryOpenClock(kind, &problem);

	if (clock == NULL)
		ereport(ERROR, errcode(MayOpen(kind) ? ERRCODE_FEATURE_NOT_SUPPORTED : ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("clock \"%s\" is not available", ClockName(kind)),
			errdetail("It cannot be read, because %s.", problem.full),
			errhint(MayOpen(kind) ? "Choose a clock that has figures in pg_tsc_clocks()."
								  : "Ask a superuser to grant you pg_monitor."));
	return clock;
}

/*
 * Adds a batch to the sums, unless it was disturbed. If the batch is so much faster than the earlier ones that those
 * must have been disturbed, it replaces them.
 */
static void
AddBatch(LoopCost *cost, double ns, double reads)
{
	double ratio = cost->ns > 0 ? (ns / reads) / (cost->ns / cost->reads) : 1;

	if (ratio < 1.0 / DISTURBED_FACTOR)
		*cost = (LoopCost){ns, reads};
	else if (ratio <= DISTURBED_FACTOR)
		*cost = (LoopCost){cost->ns + ns, cost->reads + reads};
}

/*
 * Reads a clock back to back for duration_ns, and returns the histogram of its steps and the cost of a read. The
 * duration is measured by the system clock, since the clock under test may be broken.
 */
static Measurement *
MeasureClock(Clock *clock, int64 duration_ns)
{
	Measurement *result = palloc0(sizeof(Measurement));
	int64 start = ReadSystemClock();
	int64 now = start;
	int64 reading = ReadClock(clock);
	LoopCost cost = {0};
	bool can_time_batches = true;
	int reads = BATCH;

	result->histogram.scale = clock->scale;
	for (int64 batches = 0; batches < MIN_BATCHES || now - start < duration_ns; batches++)
	{
		int64 before = now;

		CHECK_FOR_INTERRUPTS();
		reading = CountReads(clock, reading, reads, &result->histogram);
		now = ReadSystemClock();
		can_time_batches &= now > before;
		if (can_time_batches)
		{
			AddBatch(&cost, (double) (now - before), reads);
			reads = (int) Max(MIN_BATCH, Min(BATCH, BATCH_NS * cost.reads / cost.ns));
		}
	}
	FinishHistogram(&result->histogram);

	/* If the system clock is too coarse to time a single batch, fall back on the mean over all reads. */
	if (!can_time_batches)
		cost = (LoopCost){(double) (now - start), (double) result->histogram.count};
	result->loop_ns = cost.ns / cost.reads;
	return result;
}

/* Returns "count" consecutive steps of a clock, in its own ticks. */
static int64 *
RecordClock(Clock *clock, int count)
{
	int64 *steps = palloc(count * sizeof(int64));
	int64 reading;

	/* Touch every page now, or the page faults would be in the series. */
	memset(steps, 0xFF, count * sizeof(int64));
	reading = ReadClock(clock);
	for (int done = 0; done < count; done += BATCH)
	{
		CHECK_FOR_INTERRUPTS();
		reading = RecordReads(clock, reading, Min(BATCH, count - done), (int64_t *) steps + done);
	}
	return steps;
}

/*
 * The SQL functions.
 */

#define MAX_CLOCK_SAMPLES 10000000

/* A clock is "good" only if more than this percentage of its steps are under a microsecond. */
#define GOOD_PERCENT_UNDER_1US 90

SQL_FUNCTION(pg_test_timing);
SQL_FUNCTION(pg_tsc_clocks);
SQL_FUNCTION(pg_tsc_samples);

static double
PercentOf(const Histogram *histogram, int64 count)
{
	return 100.0 * (double) count / (double) histogram->count;
}

/* Returns a histogram of one clock's steps, with a row for each power of two of nanoseconds. */
Datum
pg_test_timing(PG_FUNCTION_ARGS)
{
	int64 duration_ns = GetDurationArg(fcinfo, 0);
	ClockKind kind = GetClockArg(fcinfo, 1);
	Rows rows = BeginRows(fcinfo);
	Measurement *result = MeasureClock(OpenClockOrFail(kind), duration_ns);
	const Histogram *histogram = &result->histogram;
	int64 shown = 0;

	/*
	 * The pass with bit = -1 counts the backward steps, and adds a row only if there were any. The other rows run from
	 * the first power of two that has steps to the last, and include any empty ones between them.
	 */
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

/* Adds the columns of pg_tsc_clocks that follow the name. */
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

/* Measures every clock, and returns a row for each. An unavailable clock has the reason in place of a verdict. */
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

/* Returns a series of one clock's steps, in nanoseconds, with a row for each step. */
Datum
pg_tsc_samples(PG_FUNCTION_ARGS)
{
	ClockKind kind = GetClockArg(fcinfo, 0);
	int count = GetCountArg(fcinfo, 1, "samples", MAX_CLOCK_SAMPLES);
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
