/*
 * sampling.c
 *	  Times each node exactly until it proves hot, and by the sampled clock after.
 *
 * A hot node is timed like any other, by the difference between two readings.
 * So time follows the call stack, and a wait is charged to the call that waited.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"

#include "clock/counter.h"
#include "clock/sampler.h"
#include "executor/sampling.h"
#include "executor/wrappers.h"

/* A node is hot after this many calls, in a run that has lasted a sample interval. */
#define HOT_CALLS 1000

/* A slow clock makes exact timing dear and wrong, so both limits shrink by this. */
#define SLOW_CLOCK_HASTE 10

/* How many calls of hot nodes pass between looks at the length of the run. */
#define CALLS_PER_LOOK 64

static int
Haste(const TimedQuery *query)
{
	static int system_haste;

	if (query->choice.clock != KIND_system)
		return 1;
	if (system_haste == 0)
		system_haste = QuickReadCost(&(Clock){.kind = KIND_system}, 20) >= SLOW_READ_NS ? SLOW_CLOCK_HASTE : 1;
	return system_haste;
}

static int64
RunAgeNs(const TimedQuery *query)
{
	if (query->choice.clock == KIND_system)
		return ReadSystemClock() - query->span.start_ticks;
	return TicksToNs(TicksBetween(query->span.start_ticks, ReadCounter()), GetCounterScale());
}

/* Starts the timer if this run is worth it. Most of a cursor's fetches are not. */
static bool
StartSampling(TimedQuery *query)
{
	int64 interval_ns = (int64) (sample_interval_ms * ONE_MILLISECOND);

	if (++query->calls_in_run % CALLS_PER_LOOK != 0 || RunAgeNs(query) * Haste(query) < interval_ns ||
		!AcquireSampler(interval_ns))
		return false;
	query->holds_sampler = true;
	query->samples -= CountSamples();
	return true;
}

void
StopSampling(TimedQuery *query)
{
	query->holds_sampler = false;
	query->samples += CountSamples();
	ReleaseSampler();
}

/* Descends into nodes that core is timing right now, such as a Hash that is being built. */
static bool
FindInnermostCall(PlanState *node, void *innermost)
{
	if (node == NULL || node->instrument == NULL || INSTR_TIME_IS_ZERO(node->instrument->starttime))
		return false;
	*(PlanState **) innermost = node;
	planstate_tree_walker(node, FindInnermostCall, innermost);
	return true;
}

/* Records who called a subplan, so that its estimate can be held within the caller's. */
static void
NoteCaller(TimedNode *timed, PlanState *node)
{
	TimedNode *caller = node ? FindRunningNode(node) : NULL;

	if (caller && caller->has_unwrapped_child && !timed->many_callers)
	{
		planstate_tree_walker(node, FindInnermostCall, &node);
		caller = FindRunningNode(node);
	}
	timed->many_callers |= caller == NULL || (timed->caller && timed->caller != caller);
	timed->caller = timed->many_callers ? NULL : caller;
}

/* The wrapper for a node that is not hot yet, or whose run has no timer yet. */
TupleTableSlot *
CallCold(PlanState *node)
{
	TimedQuery *query = running.query;
	TimedNode *timed = FindRunningNode(node);
	PlanState *caller = running.node;
	TupleTableSlot *slot;

	if (timed == NULL || !timed->wrapped)
		return CallAsCore(node);

	if (timed->on_demand)
		NoteCaller(timed, caller);
	running.node = node;
	slot = query->exact_wrapper.function(node);
	running.node = caller;

	if (timed->cold_calls < HOT_CALLS / SLOW_CLOCK_HASTE || timed->cold_calls * Haste(query) < HOT_CALLS)
		timed->cold_calls++;
	else if (query->choice.mode == MODE_SAMPLED && (query->holds_sampler || StartSampling(query)) &&
		node->ExecProcNode == CallCold)
	{
		node->ExecProcNode = query->hot_wrapper.function;
		timed->hot = query->any_hot = true;
	}
	return slot;
}

/* Begins a hot call for which the sampled clock has no reading. */
TupleTableSlot *
CallStale(PlanState *node)
{
	if (SamplerIsRunning())
		ReadSampler();
	return PeekSampler() == SAMPLER_STALE ? CallCold(node) : running.query->hot_wrapper.function(node);
}

/* Ends the innermost call, a hot one during which the sampled clock moved on from "start". Returns "slot". */
TupleTableSlot *
ChargeSamples(PlanState *caller, int64 start, TupleTableSlot *slot)
{
	PlanState *node = running.node;
	int64 elapsed = ReadSampler() - start;
	TimedNode *timed = FindRunningNode(node);
	Instrumentation *instr = node->instrument;

	if (timed)
	{
		timed->hot = running.query->any_hot = true;
		AddCallTime(&timed->sampled, instr, elapsed);
		if (timed->on_demand)
			NoteCaller(timed, caller);
	}
	else
	{
		/* Another module lent our wrapper to a node that we never took in. */
		instr->total += (double) elapsed / ONE_SECOND;
		instr->startup += instr->running ? 0 : (double) elapsed / ONE_SECOND;
	}
	return slot;
}
