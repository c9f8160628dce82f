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

/* A timed batch is cut to about this long, so that most fit in a time slice. */
#define BATCH_NS (100 * ONE_MICROSECOND)
#define SMALLEST_BATCH 64

/* Enough batches for one to be undisturbed, however short the duration. */
#define FEWEST_BATCHES 5

/* A batch whose reads cost this many times the others' was off the CPU. */
#define DISTURBED 3

/* The sums over the undisturbed batches. */
typedef struct LoopCost
{
	double ns;
	double reads;
} LoopCost;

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
		*problem = (ClockProblem){"needs pg_monitor", "only members of pg_monitor may open its device"};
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

/* Leaves out a disturbed batch, or all earlier ones if this shows that they were. */
static void
AddBatch(LoopCost *cost, double ns, double reads)
{
	double ratio = cost->ns > 0 ? (ns / reads) / (cost->ns / cost->reads) : 1;

	if (ratio < 1.0 / DISTURBED)
		*cost = (LoopCost){ns, reads};
	else if (ratio <= DISTURBED)
		*cost = (LoopCost){cost->ns + ns, cost->reads + reads};
}

/* The duration is by the system clock, since the one under test may be broken. */
Measurement *
MeasureClock(Clock *clock, int64 duration_ns)
{
	Measurement *result = palloc0(sizeof(Measurement));
	int64 start = ReadSystemClock();
	int64 now = start;
	int64 reading = ReadClock(clock);
	LoopCost cost = {0};
	bool batches_show = true;
	int reads = BATCH;

	result->histogram.scale = clock->scale;
	for (int64 batches = 0; batches < FEWEST_BATCHES || now - start < duration_ns; batches++)
	{
		int64 before = now;

		CHECK_FOR_INTERRUPTS();
		reading = TallyReads(clock, reading, reads, &result->histogram);
		now = ReadSystemClock();
		batches_show &= now > before;
		if (batches_show)
		{
			AddBatch(&cost, (double) (now - before), reads);
			reads = (int) Max(SMALLEST_BATCH, Min(BATCH, BATCH_NS * cost.reads / cost.ns));
		}
	}
	FinishHistogram(&result->histogram);

	/* A system clock that is too coarse to time a batch leaves only the plain mean. */
	if (!batches_show)
		cost = (LoopCost){(double) (now - start), (double) result->histogram.count};
	result->loop_ns = cost.ns / cost.reads;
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
