/*
 * totals.c
 *	  Converts each node's ticks, once, and adds them to its Instrumentation.
 *
 * We add to "total" and "startup", which are seconds on every version. Core
 * adds there too: its own calls, each loop's end, and the workers' figures.
 */
#include "postgres.h"

#include "executor/reconcile.h"
#include "executor/totals.h"

/* Finds a counter that stepped away and back again, which no checkpoint can see. */
static void
CheckNodeTicks(TimedQuery *query, const NodeTime *ticks)
{
	int64 excess = Max(ticks->total - query->run_ticks, Max(-ticks->startup, ticks->startup - ticks->total));

	if (unlikely(excess > 0) && !query->spoiled && TicksToNs(excess, GetCounterScale()) > FAULT_SLACK_NS)
	{
		AbandonCounter("jumped back and forth");
		query->spoiled = true;
	}
}

/* Turns ticks into nanoseconds, which can then be neither negative nor longer than the query. */
static void
ConvertTicks(TimedQuery *query)
{
	TickScale scale = query->run_ticks > 0 ? MakeScale((double) query->run_ns, (double) query->run_ticks) : 0;

	for (TimedNode *timed = query->nodes; timed; timed = timed->next)
	{
		NodeTime *time = &timed->exact;

		CheckNodeTicks(query, time);
		time->total = TicksToNs(Max(0, Min(time->total, query->run_ticks)), scale);
		time->startup = Min(TicksToNs(Max(0, time->startup), scale), time->total);
	}
}

void
PublishTotals(TimedQuery *query)
{
	if (query->choice.clock != KIND_system)
		ConvertTicks(query);
	if (query->any_hot)
		ReconcileSamples(query);

	for (const TimedNode *timed = query->nodes; timed; timed = timed->next)
	{
		Instrumentation *instr = timed->node->instrument;

		if (instr == NULL)
			continue;
		instr->total += (double) (timed->exact.total + timed->sampled.total) * (1.0 / ONE_SECOND);
		instr->startup += (double) (timed->exact.startup + timed->sampled.startup) * (1.0 / ONE_SECOND);
	}
}
