/*
 * dispatch.c
 *	  The life of a node's ExecProcNode pointer.
 *
 *	                     first call of a run             1000 calls, and sampling is on
 *	  core's -> Dispatch -------------------> CallExact -------------------------------> CallHot
 *	               ^                            |   ^                                     |  |
 *	               |                            |   +---------- sampling stops -----------+  |
 *	               +------ the run ends --------+--------------------------------------------+
 *
 * Dispatch takes every arrow. Without timing, a node is hot from the start. A node
 * that needs more has CallSpecial, and these states behind that.
 */
#include "postgres.h"

#include "timing/timing.h"

/* ExecProcNodeFirst and ExecProcNodeInstr, which core keeps static. */
static ExecProcNodeMtd core_first_call;
static ExecProcNodeMtd core_wrapper;

static TupleTableSlot *
ReturnNothing(PlanState *node)
{
	return NULL;
}

/* Watches core set up and call a dummy node, to tell its wrappers from other modules'. */
void
LearnCoreWrappers(void)
{
	NodeInstrumentation instr = {0};
	PlanState node = {.instrument = &instr};

	ExecSetExecProcNode(&node, ReturnNothing);
	core_first_call = node.ExecProcNode;
	ExecProcNode(&node);
	core_wrapper = node.ExecProcNode;
}

bool
HasCoreWrapper(const PlanState *node)
{
	return node->ExecProcNode == core_first_call || node->ExecProcNode == core_wrapper;
}

/* Is the node instrumented in the ordinary way, and wrapped by no one else? */
bool
MayWrap(const TimedQuery *query, const PlanState *node)
{
	ExecProcNodeMtd present = node->ExecProcNode;

	return (HasCoreWrapper(node) || present == Dispatch || present == CallSpecial) && !node->async_capable &&
		InstrHasUsageOptions(node->instrument, query->options);
}

void
WrapNode(const TimedQuery *query, TimedNode *timed)
{
	timed->is_wrapped = true;
	timed->is_special =
		query->is_timed && (timed->is_on_demand || timed->feeds_hash || timed->publishes_children || timed->is_spiller);
	timed->wrapper = Dispatch;
	timed->node->ExecProcNode = timed->installed = timed->is_special ? CallSpecial : Dispatch;
}

void
MakeSpiller(TimedNode *timed)
{
	timed->is_spiller = true;
	if (!timed->is_wrapped)
		return;
	timed->is_special = true;
	timed->wrapper = Dispatch;
	if (timed->node->ExecProcNode == timed->installed)
		timed->node->ExecProcNode = timed->installed = CallSpecial;
}

/* Some modules call our wrapper from one of their own, which must then stay. */
static inline void
Install(const TimedQuery *query, TimedNode *timed, ExecProcNodeMtd wrapper)
{
	if (unlikely(timed->is_special))
	{
		bool only_publishes = !timed->is_on_demand && !timed->feeds_hash && !timed->is_spiller;

		timed->wrapper = wrapper;
		wrapper = only_publishes && wrapper == query->hot_wrapper ? query->hot_publishing_wrapper : CallSpecial;
	}
	if (timed->node->ExecProcNode == timed->installed)
		timed->node->ExecProcNode = timed->installed = wrapper;
}

/* Does what core's wrappers do, for any node. */
pg_noinline TupleTableSlot *
CallAsCore(PlanState *node)
{
	TupleTableSlot *slot;

	check_stack_depth();
	if (node->instrument == NULL)
		return node->ExecProcNodeReal(node);
	InstrStartNode(node->instrument);
	slot = node->ExecProcNodeReal(node);
	InstrStopNode(node->instrument, TupIsNull(slot) ? 0 : 1);
	return slot;
}

/* Wraps the Parallel Hash Joins among some unwrapped children, whose Gather has started. */
static pg_noinline void
WrapParallelJoins(const TimedQuery *query, TimedNode **link)
{
	while (*link)
	{
		TimedNode *timed = *link;

		if (!AwaitsWrapper(timed) || !MayWrap(query, timed->node))
		{
			WrapParallelJoins(query, &timed->first_unwrapped);
			link = &timed->next_unwrapped;
			continue;
		}
		*link = timed->next_unwrapped;
		WrapNode(query, timed);

		/* If core has run it already, no first call is left to do these, and core has that time. */
		if (timed->key != 0 && timed->stats)
		{
			timed->stats->instr = timed->node->instrument;
			timed->stats->total_ns -= timed->core_ns;
			WrapParallelJoins(query, &timed->first_unwrapped);
		}
	}
}

void
BeginNodes(TimedQuery *query, CallStats *root)
{
	query->is_running = query->has_run = true;
	query->seen_processed = 0;
	if (likely(query->first_unwrapped == NULL))
		return;
	WrapParallelJoins(query, &query->first_unwrapped);
	for (TimedNode *timed = query->first_unwrapped; timed; timed = timed->next_unwrapped)
		NoteCalled(query, timed, root);
}

static inline void
BeginFirstCall(TimedNode *timed)
{
	const Frame *frame = running.frame;

	check_stack_depth();
	if (unlikely(timed->first_unwrapped) && !IsA(timed->node, GatherState))
		WrapParallelJoins(frame->query, &timed->first_unwrapped);
	NoteCalled(frame->query, timed, frame->root);
	if (observer && timed->stats)
		observer->call(timed->stats);
}

/* Outside its query's run, as in ExecutorRewind, a node is not found. */
pg_noinline TupleTableSlot *
Dispatch(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);
	TimedQuery *query;
	ExecProcNodeMtd wrapper;

	if (unlikely(timed == NULL || !timed->is_wrapped))
		return CallAsCore(node);
	query = running.frame->query;
	if (unlikely(GuardsAreTripped() || (LOAD(my_position->hot_key) == 0 && (sampling.is_on || !query->is_timed))))
		RunSlowPath();
	if (timed->key == 0)
		BeginFirstCall(timed);

	if (timed->stats && !DecideHotCall(timed->stats))
		wrapper = query->exact_wrapper;
	else
	{
		wrapper = query->hot_wrapper;
		query->is_estimated |= query->is_timed;
	}
	Install(query, timed, wrapper);
	return wrapper(node);
}

static void
TakeCoreTimesBelow(const TimedNode *timed)
{
	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
	{
		TakeCoreTimesBelow(child);
		TakeCoreTime(child);
	}
}

/* The call is exact, so that the children's time is surely part of this node's, to be taken from there. */
static pg_noinline TupleTableSlot *
CallPublishing(TimedNode *timed)
{
	TimedQuery *query = running.frame->query;
	int32 earlier_count = my_position->published_count;
	int64 calls = timed->stats->calls;
	TupleTableSlot *slot;

	PublishChildrenInstr(timed);
	timed->stats->calls = PG_INT64_MIN;
	slot = query->exact_wrapper(timed->node);
	timed->stats->calls = calls + 1;
	UnpublishInstrs(earlier_count);

	TakeCoreTimesBelow(timed);
	if (IsA(timed->node, GatherState))
		WrapParallelJoins(query, &timed->first_unwrapped);
	return slot;
}

static inline TupleTableSlot *
CallOrPublish(TimedNode *timed, PlanState *node)
{
	return unlikely(timed->publishes_children && !InstrLoopHasBegun(node->instrument)) ? CallPublishing(timed)
																					   : timed->wrapper(node);
}

static pg_noinline TupleTableSlot *
CallSpiller(TimedNode *timed, PlanState *node)
{
	TupleTableSlot *slot;

	NoticeSpills();
	slot = CallOrPublish(timed, node);
	if (HasNewSpills())
		ChargeSpills(timed);
	return slot;
}

static inline TupleTableSlot *
CallBehindSpecial(TimedNode *timed, PlanState *node)
{
	return unlikely(timed->is_spiller) ? CallSpiller(timed, node) : CallOrPublish(timed, node);
}

static pg_noinline void
OpenHash(TimedNode *hash)
{
	hash->opened_at = RunSlowPath();
	hash->outer_owner = running.owner;
	hash->outer_node = LOAD(my_position->node);
	hash->is_open = true;
	running.owner = hash->stats;
	STORE(my_position->node, hash->id);
}

static pg_noinline TupleTableSlot *
CloseHash(TimedNode *hash, TupleTableSlot *slot)
{
	int64 ns = TicksBetween(hash->opened_at, RunSlowPath());

	hash->is_open = false;
	running.owner = hash->outer_owner;
	STORE(my_position->node, hash->outer_node);
	AddToCallers(hash->stats, running.owner, ns);
	return slot;
}

/* A Hash reads its child to the end. From the first call to the last, it counts as an exact call of ours. */
static pg_noinline TupleTableSlot *
CallForHash(TimedNode *timed, PlanState *node)
{
	TupleTableSlot *slot;

	if (unlikely(!timed->parent->is_open))
		OpenHash(timed->parent);
	slot = CallBehindSpecial(timed, node);
	return unlikely(TupIsNull(slot)) ? CloseHash(timed->parent, slot) : slot;
}

/* A hot subplan may have another owner now, which Dispatch has to see. */
static pg_noinline void
ChangeCaller(TimedNode *timed, CallStats *caller)
{
	timed->stats->caller = caller;
	timed->wrapper = Dispatch;
	if (observer)
		observer->call(timed->stats);
}

static pg_noinline TupleTableSlot *
CallOnDemand(TimedNode *timed, PlanState *node)
{
	CallStats *caller = GetInnermostStats();

	NoticeSpills();
	if (unlikely(caller != timed->stats->caller))
		ChangeCaller(timed, caller);
	return CallBehindSpecial(timed, node);
}

static pg_noinline TupleTableSlot *
BeginSpecialCall(TimedNode *timed, PlanState *node)
{
	if (timed == NULL || !timed->is_wrapped)
		return CallAsCore(node);
	if (!timed->is_special)
		return Dispatch(node);
	BeginFirstCall(timed);
	return CallSpecial(node);
}

TupleTableSlot *
CallSpecial(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);

	if (unlikely(timed == NULL || timed->key == 0 || !timed->is_special))
		return BeginSpecialCall(timed, node);
	if (timed->is_on_demand)
		return CallOnDemand(timed, node);
	return timed->feeds_hash ? CallForHash(timed, node) : CallBehindSpecial(timed, node);
}

/* The next run learns anew which nodes it calls. A subplan's caller may not outlive this one. */
void
ResetWrappers(TimedQuery *query)
{
	for (TimedNode *timed = query->called; timed; timed = timed->next_called)
	{
		timed->key = 0;
		if (unlikely(timed->is_on_demand) && timed->stats && timed->stats->caller->charged_to)
			timed->stats->caller = timed->stats->caller->charged_to;
		if (timed->is_wrapped)
			Install(query, timed, Dispatch);
	}
	query->called = NULL;
	query->is_running = false;
}
