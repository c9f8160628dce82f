/*
 * measure.c
 *	  Adds privileges, clean-up and cancellation to the clock layer's loops.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/acl.h"

#include "clock/system.h"
#include "functions/measure.h"

/* Reads between checks for interrupts: a few milliseconds of the slowest clock. */
#define BATCH 4096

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

static bool
MayOpen(ClockKind kind)
{
	return kind != KIND_hpet || has_privs_of_role(GetUserId(), ROLE_PG_MONITOR);
}

/* Returns a clock that is closed with the current memory context, or NULL. */
Clock *
TryOpenClock(ClockKind kind, ClockProblem *problem)
{
	OwnedClock *owned = palloc0(sizeof(OwnedClock));

	owned->on_free.func = CloseOwnedClock;
	owned->on_free.arg = &owned->clock;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, &owned->on_free);

	if (MayOpen(kind))
		*problem = OpenClock(&owned->clock, kind);
	else
		*problem = (ClockProblem){"needs\npg_monitor", "only members of pg_monitor may open its device"};
	return problem->full ? NULL : &owned->clock;
}

Clock *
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

/* The duration is by the system clock, since the one under test may be broken. */
Measurement *
MeasureClock(Clock *clock, int64 duration_ns)
{
	Measurement *result = palloc0(sizeof(Measurement));
	int64 start = ReadSystemClock();
	int64 reading = ReadClock(clock);
	int64 elapsed;

	result->histogram.scale = clock->scale;
	do
	{
		CHECK_FOR_INTERRUPTS();
		reading = TallyReads(clock, reading, BATCH, &result->histogram);
		elapsed = ReadSystemClock() - start;
	} while (elapsed < duration_ns);

	FinishHistogram(&result->histogram);
	result->loop_ns = (double) elapsed / (double) result->histogram.count;
	return result;
}

/* Returns consecutive differences, in ticks. */
int64 *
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
