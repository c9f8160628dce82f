/*
 * attach.c
 *	  Sets up our state for a query and for each node of its plan, and wraps the nodes that can be wrapped.
 *
 * InstrStartNode and InstrStopNode have no hook. So to time a node we "wrap" it: we replace its ExecProcNode pointer,
 * which leads to the function of core that calls those two. A node that we cannot wrap is left for core to time. A
 * "run" is one call of ExecutorRun or ExecutorFinish, and a CallStats holds the times that we measure for one node; see
 * state.h.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"

#include "timing/timing.h"

/* The planner numbers nodes densely. An id this large was made up by some module, and would make by_id huge. */
#define MAX_NODE_ID (1 << 24)

/* A value for TimedQuery.why_exact. */
#define RUN_BY_OTHERS "another module runs some of its nodes"

typedef struct AttachContext
{
	TimedQuery *query;
	TimedNode *parent;
	TimedNode **end; /* where to link the next node into the list query->first */
	bool is_in_tree; /* false while walking subplans that the plan tree does not refer to */
} AttachContext;

void
InitTimedQuery(TimedQuery *query, QueryDesc *desc, TimingMode mode, bool is_profiled)
{
	ZeroWords(query, offsetof(TimedQuery, exact_wrapper));
	query->desc = desc;
	query->mode = mode;
	query->options = desc->estate->es_instrument;
	query->is_timed = is_profiled || (query->options & INSTRUMENT_TIMER);
	query->needs_anchor = (query->options & INSTRUMENT_TIMER) != 0;
	query->is_parallel = desc->plannedstmt->parallelModeNeeded;
}

static inline void *
Allocate(const TimedQuery *query, Size size)
{
	return MemoryContextAlloc(query->desc->estate->es_query_cxt, size);
}

CallStats *
UsePrivateStats(TimedQuery *query, CallStats **kept, CallStats *charged_to)
{
	if (*kept == NULL)
		*kept = Allocate(query, sizeof(CallStats));
	ZeroWords(*kept, sizeof(CallStats));
	(*kept)->row = charged_to ? charged_to->row : NO_ROW;
	(*kept)->charged_to = charged_to;

	/*
	 * The CallStats is freed with the query, so it must not stay in the list sampling.estimated. needs_anchor makes the
	 * end of each run take it off that list.
	 */
	query->needs_anchor = true;
	return *kept;
}

/* Enlarges query->by_id so that it has an entry for "id". */
static pg_noinline void
GrowTable(TimedQuery *query, uint32 id)
{
	uint32 limit = pg_nextpower2_32(Max(id + 1, 16));
	TimedNode **by_id = memset(Allocate(query, limit * sizeof(TimedNode *)), 0, limit * sizeof(TimedNode *));

	query->by_id = memcpy(by_id, query->by_id, query->id_limit * sizeof(TimedNode *));
	query->id_limit = limit;
}

/*
 * Gives a node an Instrumentation, because core counts its loops nowhere else. We leave es_instrument as it is, because
 * other modules take a non-zero value to mean EXPLAIN ANALYZE.
 */
static inline void
Instrument(TimedQuery *query, PlanState *node)
{
	int32 index = query->node_count;
	NodeInstrumentation *instr =
		index < INLINE_NODES ? &query->inline_instruments[index] : Allocate(query, sizeof(*instr));

	ZeroWords(instr, sizeof(NodeInstrumentation));
	InstrMarkAsync(instr, node->async_capable);
	node->instrument = instr;
}

/*
 * Makes a TimedNode and enters it in query->by_id. Returns NULL, and leaves the node to core, if the node belongs to
 * another EState, or if its plan_node_id is out of range or already taken.
 */
static pg_attribute_always_inline TimedNode *
AddNode(TimedQuery *query, PlanState *node)
{
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed;

	if (unlikely(id >= MAX_NODE_ID || node->state != query->desc->estate || (id < query->id_limit && query->by_id[id])))
	{
		query->why_exact = RUN_BY_OTHERS;
		return NULL;
	}
	if (id >= query->id_limit)
		GrowTable(query, id);
	if (node->instrument == NULL)
		Instrument(query, node);

	timed =
		query->node_count < INLINE_NODES ? &query->inline_nodes[query->node_count] : Allocate(query, sizeof(*timed));
	ZeroWords(timed, sizeof(TimedNode));
	timed->node = node;
	timed->id = (int32) id;
	timed->plan_rows = node->plan->plan_rows;
	query->node_count++;
	return query->by_id[id] = timed;
}

/*
 * Lists a node as "unwrapped", which means without a wrapper of ours, and has core time it.
 *
 * The time that core measures is later taken out of the parent's self time, so the parent's call must be "exact", that
 * is, read the clock. A Hash or bitmap node (see TimesItself), or a Parallel Hash Join before it is wrapped, runs only
 * during the parent's first call in a loop, which CallPublishing keeps exact. Any other unwrapped node may run in any
 * call, so is_never_hot keeps all of its parent's calls exact.
 */
static pg_noinline void
LeaveToCore(TimedQuery *query, TimedNode *timed)
{
	TimedNode *parent = timed->parent;
	TimedNode **list = parent ? &parent->first_unwrapped : &query->first_unwrapped;
	bool is_expected = TimesItself(timed->node) || AwaitsWrapper(timed->node);

	timed->next_unwrapped = *list;
	*list = timed;
	if (parent)
		parent->publishes_children |= TimesItself(timed->node) || (is_expected && IsA(parent->node, GatherState));
	if (!query->is_timed)
		return;
	InstrEnableCoreTimer(timed->node->instrument);
	if (!is_expected && !timed->node->async_capable)
		query->why_exact = RUN_BY_OTHERS;
	if (parent)
		parent->is_never_hot |= !is_expected;
}

/* Returns the number of workers planned for a Gather, or of children planned for an Append; 0 for other nodes. */
static int32
CountPlannedParts(const Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Gather:
			return ((const Gather *) plan)->num_workers;
		case T_GatherMerge:
			return ((const GatherMerge *) plan)->num_workers;
		case T_Append:
			return list_length(((const Append *) plan)->appendplans);
		case T_MergeAppend:
			return list_length(((const MergeAppend *) plan)->mergeplans);
		default:
			return 0;
	}
}

/* Attaches a node under context->parent, then attaches its children, and then wraps the node if that is possible. */
static bool
AttachWalker(PlanState *node, void *arg)
{
	AttachContext *context = arg;
	TimedQuery *query = context->query;
	TimedNode *parent = context->parent;
	uint32 id = node ? (uint32) node->plan->plan_node_id : 0;
	TimedNode *timed =
		node && id < query->id_limit && query->by_id[id] && query->by_id[id]->node == node ? query->by_id[id] : NULL;

	/* The walker comes to a subplan once for each reference to it. */
	if (node == NULL || (timed && timed->is_listed))
		return false;
	if (timed || (timed = AddNode(query, node)) != NULL)
	{
		timed->parent = parent;
		timed->is_listed = true;
		timed->is_in_tree = context->is_in_tree;
		timed->planned_parts = CountPlannedParts(node->plan);
		timed->is_spiller = IsA(node, GatherState) || IsA(node, GatherMergeState);
		*context->end = context->parent = timed;
		context->end = &timed->next;

		/* A custom scan may call its children at any time, so they are treated like subplans. */
		timed->has_dynamic_caller |= parent && IsA(parent->node, CustomScanState);
		timed->feeds_hash = parent && IsA(parent->node, HashState) && !timed->has_dynamic_caller;
		timed->is_wrapped = !TimesItself(node) && !AwaitsWrapper(node) && MayWrap(query, node);
		if (unlikely(!timed->is_wrapped))
			LeaveToCore(query, timed);
	}
	else if (parent)
		parent->is_never_hot = true;

	planstate_tree_walker(node, AttachWalker, context);
	context->parent = parent;
	if (timed && timed->is_wrapped)
		WrapNode(query, timed);
	return false;
}

/* A shortcut for AttachWalker, for a plan that has only one node. */
static inline void
AttachLoneNode(TimedQuery *query, PlanState *node)
{
	TimedNode *timed = query->first = AddNode(query, node);

	if (timed == NULL)
		return;
	timed->is_in_tree = true;
	if (MayWrap(query, node))
		WrapNode(query, timed);
	else
		LeaveToCore(query, timed);
}

/* Attaches all nodes of a plan. Subplans come from the executor's list, because the tree may not refer to all yet. */
static pg_noinline void
AttachTree(TimedQuery *query)
{
	AttachContext context = {query, NULL, &query->first, true};
	const List *subplans = query->desc->estate->es_subplanstates;
	const ListCell *lc;

	foreach (lc, subplans)
	{
		TimedNode *timed = lfirst(lc) ? AddNode(query, lfirst(lc)) : NULL;

		if (timed)
			timed->has_dynamic_caller = true;
	}
	AttachWalker(query->desc->planstate, &context);
	context.is_in_tree = false;
	foreach (lc, subplans)
		AttachWalker(lfirst(lc), &context);
}

INLINE_CALLEES void
AttachNodes(TimedQuery *query)
{
	PlanState *top = query->desc->planstate;

	Assert(query->by_id == NULL);
	query->by_id = memset(query->inline_by_id, 0, sizeof(query->inline_by_id));
	query->id_limit = INLINE_NODES;
	if (query->desc->estate->es_subplanstates == NIL && IsLoneNode(top))
		AttachLoneNode(query, top);
	else
		AttachTree(query);
	if (unlikely(!ModeSamples(query->mode)) && query->is_timed)
	{
		query->tallies = MemoryContextAllocZero(query->desc->estate->es_query_cxt, query->id_limit * sizeof(Tally));
		query->tally_limit = query->id_limit;
	}
}
