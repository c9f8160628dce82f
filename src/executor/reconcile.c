/*
 * reconcile.c
 *	  Corrects sampled times by what is known exactly.
 *
 * By chance a hot node's estimate may exceed the exact time of its caller, or
 * fall short of the exact time of its callees. Going up the call tree we find
 * the least that each node can have taken; going down we shrink callees'
 * estimates until they fit their caller. Exact times are never changed.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "executor/reconcile.h"

/* All times are nanoseconds, and include the node's callees. */
typedef struct Estimate
{
	TimedNode *timed;
	struct Estimate *first_callee;
	struct Estimate *next_callee;
	double exact;
	double least;
	double guess;
} Estimate;

/*
 * Does core's own figure for this node belong to this process and cover all its
 * calls? Not if workers' times are mixed in, or if it seems never to have run.
 */
static bool
IsComparable(const TimedNode *timed)
{
	const Instrumentation *instr = timed->node->instrument;

	return instr && instr->need_timer && !timed->node->worker_instrument && (instr->running || instr->nloops > 0);
}

static void
FindLeast(Estimate *estimate)
{
	const TimedNode *timed = estimate->timed;
	const Instrumentation *instr = timed->node->instrument;
	double callees = 0;

	check_stack_depth();
	for (Estimate *callee = estimate->first_callee; callee; callee = callee->next_callee)
	{
		FindLeast(callee);
		callees += callee->least;
	}

	estimate->exact = (double) timed->exact.total;
	if (IsComparable(timed))
		estimate->exact += (instr->total + INSTR_TIME_GET_DOUBLE(instr->counter)) * ONE_SECOND;
	estimate->least = timed->hot ? Max(estimate->exact, callees) : estimate->exact;
	estimate->guess = Max(estimate->least, estimate->exact + (double) timed->sampled.total);
}

/* Gives a node "total", as far as its exact time allows, and fits its callees into that. */
static void
Settle(const Estimate *estimate, double total)
{
	NodeTime *sampled = &estimate->timed->sampled;
	double room;
	double wanted = 0;
	int64 settled;

	check_stack_depth();
	room = total = Max(total, estimate->exact);
	settled = (int64) (total - estimate->exact);
	if (settled < sampled->total)
		sampled->startup = (int64) ((double) sampled->startup / (double) sampled->total * (double) settled);
	sampled->total = settled;

	for (const Estimate *callee = estimate->first_callee; callee; callee = callee->next_callee)
	{
		room -= callee->least;
		wanted += callee->guess - callee->least;
	}
	for (const Estimate *callee = estimate->first_callee; callee; callee = callee->next_callee)
	{
		double share = wanted > Max(room, 0) ? Max(room, 0) / wanted : 1;

		Settle(callee, Min(total, callee->least + (callee->guess - callee->least) * share));
	}
}

static bool
HasKnownCaller(const TimedNode *timed)
{
	return timed->caller && IsComparable(timed) && IsComparable(timed->caller);
}

/* Adjusts each node's "sampled". Its "exact" must be in nanoseconds by now. */
void
ReconcileSamples(TimedQuery *query)
{
	Estimate *estimates =
		MemoryContextAllocZero(query->desc->estate->es_query_cxt, query->node_count * sizeof(Estimate));
	uint32 count = 0;

	for (TimedNode *timed = query->nodes; timed; timed = timed->next)
	{
		timed->estimate = &estimates[count++];
		timed->estimate->timed = timed;
	}
	for (TimedNode *timed = query->nodes; timed; timed = timed->next)
	{
		if (HasKnownCaller(timed))
		{
			timed->estimate->next_callee = timed->caller->estimate->first_callee;
			timed->caller->estimate->first_callee = timed->estimate;
		}
	}

	/* Of the rest we know only that they ran within the query. */
	for (TimedNode *timed = query->nodes; timed; timed = timed->next)
	{
		if (!HasKnownCaller(timed))
		{
			FindLeast(timed->estimate);
			Settle(timed->estimate, Min(timed->estimate->guess, (double) query->run_ns));
		}
	}
}
