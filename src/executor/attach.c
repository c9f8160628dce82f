/*
 * attach.c
 *	  Replaces each node's ExecProcNode pointer, where it is still core's.
 *
 * InstrStartNode and InstrStopNode have no hook, so we take the place of the
 * wrapper that calls them. Every node is visited once.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"

#include "executor/attach.h"
#include "executor/sampling.h"
#include "executor/wrappers.h"

/* Planners number nodes densely. A larger id is some module's invention. */
#define MAX_NODE_ID (1 << 24)

/* ExecProcNodeFirst and ExecProcNodeInstr, which core keeps static. */
static ExecProcNodeMtd core_first_call;
static ExecProcNodeMtd core_wrapper;

typedef struct AttachContext
{
	TimedQuery *query;
	TimedNode *parent;
} AttachContext;

static TupleTableSlot *FirstCall(PlanState *node);
static void AttachChildren(TimedQuery *query, PlanState *node, TimedNode *timed);

static TupleTableSlot *
ReturnNothing(PlanState *node)
{
	return NULL;
}

/* Watches core set up and call a dummy node, to tell its wrappers from other modules'. */
void
LearnCoreWrappers(void)
{
	Instrumentation instr = {0};
	PlanState node = {.instrument = &instr};

	ExecSetExecProcNode(&node, ReturnNothing);
	core_first_call = node.ExecProcNode;
	ExecProcNode(&node);
	core_wrapper = node.ExecProcNode;
}

static bool
HasCoreWrapper(const PlanState *node)
{
	return node->ExecProcNode == core_first_call || node->ExecProcNode == core_wrapper;
}

/*
 * In the leader, a Parallel Hash Join drops our wrapper after Gather has been
 * called. The first call of a node below it is our next chance to put it back.
 */
static void
RewrapParallelJoin(const TimedNode *child)
{
	TimedNode *join = child->caller;

	if (join && IsA(join->node, HashState))
		join = join->caller;
	if (join && join->wrapped && HasCoreWrapper(join->node))
		join->node->ExecProcNode = FirstCall;
}

/*
 * Stands in for ExecProcNodeFirst. Some modules copy this pointer from one node
 * to others, or call it from a wrapper of their own, which must then stay.
 */
static TupleTableSlot *
FirstCall(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);
	ExecProcNodeMtd wrapper = CallAsCore;

	check_stack_depth();
	if (timed && timed->wrapped)
	{
		wrapper = running.query->choice.mode == MODE_SAMPLED ? CallCold : running.query->exact_wrapper.function;
		RewrapParallelJoin(timed);
	}

	/* Outside its query's run, as in ExecutorRewind, a node is not found. */
	if (node->ExecProcNode == FirstCall && node->state == running.estate)
		node->ExecProcNode = wrapper;
	return wrapper(node);
}

/* Is the node instrumented in the ordinary way, and by no one else? */
static bool
CanWrap(const PlanState *node, int options)
{
	const Instrumentation *instr = node->instrument;

	/* These are run through MultiExecProcNode, and time themselves. */
	if (IsA(node, HashState) || IsA(node, BitmapIndexScanState) || IsA(node, BitmapAndState) ||
		IsA(node, BitmapOrState))
		return false;

	return instr && !node->async_capable && (HasCoreWrapper(node) || node->ExecProcNode == FirstCall) &&
		instr->need_timer == ((options & INSTRUMENT_TIMER) != 0) &&
		instr->need_bufusage == ((options & INSTRUMENT_BUFFERS) != 0) &&
		instr->need_walusage == ((options & INSTRUMENT_WAL) != 0);
}

static void
GrowTable(TimedQuery *query, uint32 id)
{
	uint32 limit = pg_nextpower2_32(Max(id + 1, 32));
	TimedNode **by_id = MemoryContextAllocZero(query->desc->estate->es_query_cxt, limit * sizeof(TimedNode *));

	memcpy(by_id, query->by_id, query->id_limit * sizeof(TimedNode *));
	query->by_id = by_id;
	query->id_limit = limit;
}

/* Takes a node in. Returns NULL, and leaves it to core, if its id is of no use. */
static TimedNode *
AddNode(TimedQuery *query, PlanState *node)
{
	EState *estate = query->desc->estate;
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed;

	if (id >= MAX_NODE_ID || node->state != estate || (id < query->id_limit && query->by_id[id]))
		return NULL;
	if (id >= query->id_limit)
		GrowTable(query, id);

	if (query->node_count < INLINE_NODES)
		timed = &query->inline_nodes[query->node_count];
	else
		timed = MemoryContextAllocZero(estate->es_query_cxt, sizeof(TimedNode));
	query->node_count++;
	timed->node = node;
	timed->next = query->nodes;
	query->nodes = query->by_id[id] = timed;

	timed->wrapped = CanWrap(node, estate->es_instrument);
	if (timed->wrapped)
		node->ExecProcNode = FirstCall;
	return timed;
}

static bool
AttachWalker(PlanState *node, void *arg)
{
	AttachContext *context = arg;
	TimedQuery *query = context->query;
	TimedNode *timed;

	/* The walker comes to a subplan once for each reference to it. */
	if (node == NULL || LookUpNode(query->by_id, query->id_limit, node))
		return false;

	timed = AddNode(query, node);
	if (timed && context->parent && IsA(context->parent->node, CustomScanState))
		timed->on_demand = true; /* a custom scan may drive its children in any way */
	else if (timed)
		timed->caller = context->parent;
	if (context->parent && !(timed && timed->wrapped))
		context->parent->has_unwrapped_child = true;
	AttachChildren(query, node, timed);
	return false;
}

static void
AttachChildren(TimedQuery *query, PlanState *node, TimedNode *timed)
{
	AttachContext context = {query, timed};

	planstate_tree_walker(node, AttachWalker, &context);
}

/* Subplans come from the executor's list, because the tree may not refer to all of them yet. */
void
AttachWrappers(TimedQuery *query)
{
	AttachContext context = {query, NULL};
	ListCell *lc;

	query->by_id = query->inline_by_id;
	query->id_limit = INLINE_NODES;

	foreach (lc, query->desc->estate->es_subplanstates)
	{
		TimedNode *timed = lfirst(lc) ? AddNode(query, lfirst(lc)) : NULL;

		if (timed)
			timed->on_demand = true;
	}

	/* New nodes go to the front of the list, so this loop meets only the subplans. */
	for (TimedNode *subplan = query->nodes; subplan; subplan = subplan->next)
		AttachChildren(query, subplan->node, subplan);
	AttachWalker(query->desc->planstate, &context);
}
