/*
 * cycles.c
 *	  pg_tsc_cycles, pg_tsc_cycles_to_seconds and pg_tsc_check_cpus: direct access to the CPU's cycle counter.
 */
#include "postgres.h"

#include "compat.h"

#include "clock/clock.h"
#include "clock/counter.h"
#include "functions/functions.h"

SQL_FUNCTION(pg_tsc_cycles);
SQL_FUNCTION(pg_tsc_cycles_to_seconds);
SQL_FUNCTION(pg_tsc_check_cpus);

/*
 * Raises an error unless the counter is usable and calibrated. A COUNTER_DOUBTED one, which only the modes tsc and
 * tsc_ordered would read, passes, because the caller has asked for the counter explicitly.
 */
static void
RequireCounter(void)
{
	Trust trust = GetCounterTrust();

	if (trust.level == COUNTER_UNUSABLE)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("there is no usable cycle counter"),
			errdetail("It cannot be used, because %s.", trust.reason),
			errhint("Use clock_timestamp() to measure time. pg_tsc_status() tells more."));
}

Datum
pg_tsc_cycles(PG_FUNCTION_ARGS)
{
	RequireCounter();
	PG_RETURN_INT64(ReadCounterFenced());
}

Datum
pg_tsc_cycles_to_seconds(PG_FUNCTION_ARGS)
{
	RequireCounter();
	PG_RETURN_FLOAT8((double) PG_GETARG_INT64(0) / GetCounterFrequency().hz);
}

/* Raises an error unless it is safe to call sched_setaffinity(). A system-call filter might kill the backend for it. */
static void
RequireAffinityCalls(void)
{
	const char *obstacle = WhyCannotSetAffinity();

	if (obstacle)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("this backend cannot be moved between CPUs"),
			errdetail("It cannot call sched_setaffinity(), because %s.", obstacle),
			errhint("Timing does not need the call. Under systemd, root can allow it by adding "
					"SystemCallFilter=sched_setaffinity to the server's unit."));
}

static void
ReportAffinityFailure(void)
{
	ereport(ERROR, errcode(ERRCODE_SYSTEM_ERROR), errmsg("could not move this backend between CPUs: %m"));
}

/*
 * Says whether a CPU's counter agrees with the first CPU's. "middle" is the estimate of the offset between them. If the
 * offset's lower bound, at_least, exceeds its upper bound, the offset is not constant.
 */
static const char *
Verdict(const CpuOffset *offset, int64 middle)
{
	if (offset->backward_steps == 0)
		return "in step";
	if (offset->at_least > offset->at_most)
		return "out of step: unsteady";
	return middle > 0 ? "out of step: ahead" : "out of step: behind";
}

/*
 * Returns a row for each CPU that this backend may run on, with the offset of its counter from the first CPU's. The
 * first CPU is compared with itself.
 */
Datum
pg_tsc_check_cpus(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	int *cpus = palloc(MAX_CPUS * sizeof(int));
	int count;
	TickScale scale;

	RequireAffinityCalls();
	count = ListAllowedCpus(cpus);
	if (count < 0)
		ReportAffinityFailure();

	/*
	 * Only the scale of the counter is needed here. A session that has abandoned the counter after faults would fail
	 * RequireCounter, and is the very session that needs this check.
	 */
	if (GetCounterScale() == 0)
		RequireCounter();
	scale = GetCounterScale();

	for (int i = 0; i < count; i++)
	{
		CpuOffset offset;
		int64 middle;

		CHECK_FOR_INTERRUPTS();
		if (!CompareCpus(cpus[0], cpus[i], &offset))
			ReportAffinityFailure();
		middle = i == 0 ? 0 : offset.at_least / 2 + offset.at_most / 2;

		AddValue(&rows, Int32GetDatum(cpus[i]));
		AddBigint(&rows, TicksToNs(middle, scale));
		AddBigint(&rows, i == 0 ? 0 : TicksToNs(Max(offset.at_most, offset.at_least) - middle, scale));
		AddBigint(&rows, offset.backward_steps);
		AddText(&rows, Verdict(&offset, middle));
		EndRow(&rows);
	}
	return (Datum) 0;
}
