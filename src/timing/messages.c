/*
 * messages.c
 *	  Tells whoever reads a plan that its times are estimates, or wrong.
 *
 * A message goes where the plan goes: to the client under EXPLAIN, and otherwise only to the server log, so that no
 * application sees a message that it did not get before.
 */
#include "postgres.h"

#include <math.h>

#include "access/parallel.h"

#include "timing/timing.h"

/*
 * The message does not advise switching to a mode that times every call, because reading a clock for every row distorts
 * the nodes' shares more than sampling does.
 */
#define ESTIMATES_MESSAGE \
	"times of busy nodes are estimates from %lld samples; a node's share can be off by %.0f points"

static bool have_warned; /* this session has reported a fault of the cycle counter */

static int
LevelFor(const TimedQuery *query)
{
	return query->is_explained ? WARNING : LOG_SERVER_ONLY;
}

/* Returns a sentence that says what has been done about the counter's latest fault. */
static const char *
Remedy(void)
{
	if (IsParallelWorker())
		return "Only this parallel worker has seen the fault.";
	return GetCounterHealth()->abandoned ? "This session uses the system clock from now on."
										 : "The counter has been calibrated again.";
}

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

void
ReportUnreliableQuery(const TimedQuery *query)
{
	have_warned = true;
	ereport(LevelFor(query), errcode(ERRCODE_WARNING),
		errmsg("the cycle counter %s during this query", GetCounterHealth()->last_fault),
		errdetail("The times of this plan's nodes are unreliable. %s", Remedy()),
		errhint("Run the query again for correct times. See pg_tsc_status()."));
}

EstimateNote
MakeEstimateNote(const TimedQuery *query)
{
	/*
	 * The largest error of any node, as a share of the time of all processes. A profile's error_ms can differ a
	 * little, chiefly because a profile knows which part of a node's time was waits, and those have no bias.
	 */
	double share = FindLargestErrorNs(query) / (double) Max(query->ns, 1);

	return (EstimateNote){query->samples, Min(ceil(100 * share), 100)};
}

void
ReportEstimates(const TimedQuery *query)
{
	EstimateNote note = MakeEstimateNote(query);

	ereport(NOTICE, errmsg(ESTIMATES_MESSAGE, (long long) note.samples, note.points));
}

void
AddEstimateNote(void *argument)
{
	const EstimateNote *note = argument;

	if (geterrcode() == ERRCODE_SUCCESSFUL_COMPLETION)
		errcontext(ESTIMATES_MESSAGE, (long long) note->samples, note->points);
}
