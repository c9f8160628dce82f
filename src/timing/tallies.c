/*
 * tallies.c
 *	  Turns the tallies of plan nodes into self times, in the modes that never sample.
 *
 * An exact call converts two clock readings to nanoseconds, and keeps two self times current. A mode that never samples
 * makes millions of calls, so its nodes do less. A "tallied" call reads the clock at both ends too, but only adds the
 * difference, in ticks, to its node's "tally". It does not become the "owner": that is the innermost
 * exact call, which gets all the passing time (see state.h).
 *
 * Before anything reads the self times, we "apply" the tallies. Each node then takes its time from its caller. For an
 * Aggregate over a Seq Scan, in a run of 100 ms:
 *
 *	             tally  self time before  self time after
 *	  statement                100          100 - 99 =  1
 *	  Aggregate     99           0           99 - 60 = 39
 *	  Seq Scan      60           0                     60
 *
 * If the scan calls a function for 10 ms, that call is exact, so the statement never gets those 10 ms. AddToCallers
 * adds them to total_ns of both nodes instead. A node therefore takes only what its tally has beyond total_ns, here 89
 * and 50. Applying a tally raises total_ns to the tally, so it can be repeated, and the order of the nodes does not
 * matter.
 *
 * All this assumes that a node's time was first counted as its caller's, so that it can be taken from there. So a node
 * is tallied only for as long as its calls come straight from its parent's wrapper. Any other node makes exact calls,
 * and both kinds can be mixed in one plan.
 */
#include "postgres.h"

#include "timing/timing.h"

pg_noinline void
BeginTally(const TimedQuery *query, TimedNode *timed)
{
	/* A ModifyTable's self time must always be current, because the time of its triggers is moved out of it. */
	if (!timed->is_wrapped || timed->has_dynamic_caller || IsA(timed->node, ModifyTableState))
		return;

	/* The exact wrapper checks timed->key. It refuses this key, and so passes any call of the node to Dispatch. */
	timed->key = WrapperKey(timed->node, query->tallying_wrapper_id);
	timed->tally = &query->tallies[timed->id];
	*timed->tally = (Tally){.key = timed->key, .caller = timed->parent ? timed->parent->id : NO_NODE};
}

void
DropTally(TimedNode *timed)
{
	timed->tally->key = 0;
	timed->tally = NULL;
}

pg_noinline void
ReturnToExactCalls(const TimedQuery *query, TimedNode *timed)
{
	ApplyTally(query, timed);
	DropTally(timed);
	timed->key = WrapperKey(timed->node, query->exact_wrapper_id);

	/*
	 * This call did not come from the parent's wrapper. If the parent has a wrapper, another module must have bypassed
	 * it. The node's time must then go to total_ns of the calls that are really in progress, or their tallies would
	 * claim that time a second time.
	 */
	if (timed->parent && timed->parent->is_wrapped)
		timed->stats->caller = GetInnermostStats();
}

/*
 * Returns how much of an unfinished tallied call has been charged to the exact call around it. If an exact call is in
 * progress inside the tallied one, that time ends where the inner call began.
 */
static int64
MeasureOpenCall(const TimedQuery *query, const TimedNode *timed)
{
	const TimedNode *outermost = timed;

	while (outermost->parent && outermost->parent->tally)
		outermost = outermost->parent;
	return TicksBetween(ReadingToNs(timed->tally->began, query->scale), outermost->stats->caller->charged_at);
}

void
ApplyTally(const TimedQuery *query, const TimedNode *timed)
{
	CallStats *stats = timed->stats;
	int64 ns = TicksBetween(stats->total_ns, ReadingToNs(timed->tally->ticks, query->scale));

	if (unlikely(timed->tally->began != 0))
		ns += MeasureOpenCall(query, timed);
	stats->caller->self_ns -= ns;
	stats->self_ns += ns;
	stats->total_ns += ns;
	stats->startup_ns = ReadingToNs(timed->tally->startup_ticks, query->scale);
}

pg_noinline void
ApplyEachTally(const TimedQuery *query)
{
	for (const TimedNode *timed = query->called; timed; timed = timed->next_called)
		if (timed->tally)
			ApplyTally(query, timed);
}
