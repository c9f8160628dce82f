/*
 * faults.c
 *	  Warns of a bad counter wherever the plan goes: to the client under EXPLAIN,
 *	  and otherwise to the log alone, so that no application sees a new message.
 */
#include "postgres.h"

#include "access/parallel.h"

#include "executor/faults.h"

static bool have_warned;

static int
LevelFor(const TimedQuery *query)
{
	return query->explained ? WARNING : LOG_SERVER_ONLY;
}

static const char *
Remedy(void)
{
	if (IsParallelWorker())
		return "Only this parallel worker has seen the fault.";
	return GetCounterHealth()->abandoned ? "This session uses the system clock from now on."
										 : "The counter has been calibrated again.";
}

/* Reports, once a session, a fault that was found before it could do harm. */
void
ReportEarlierFault(const TimedQuery *query)
{
	if (have_warned)
		return;
	have_warned = true;
	ereport(LevelFor(query), errcode(ERRCODE_WARNING),
		errmsg("the cycle counter %s before this query", GetCounterHealth()->last_fault),
		errdetail("The times in this plan are not affected. %s", Remedy()),
		errhint("A migration or suspension of the machine can cause this. See pg_tsc_status()."));
}

/* Reports a plan whose times are wrong. Only queries already under way can follow it. */
void
ReportSpoiledQuery(const TimedQuery *query)
{
	have_warned = true;
	ereport(LevelFor(query), errcode(ERRCODE_WARNING),
		errmsg("the cycle counter %s during this query", GetCounterHealth()->last_fault),
		errdetail("The times of this plan's nodes are unreliable. %s", Remedy()),
		errhint("Run the query again for correct times. See pg_tsc_status()."));
}
