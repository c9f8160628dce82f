/*
 * attach.c
 *	  Takes in each node of a plan, once, and wraps those that it can.
 *
 * InstrStartNode and InstrStopNode have no hook, so we take the place of the
 * wrapper that calls them.
 */
#include "postgres.h"

#include "compat.h"

#include "nodes/nodeFuncs.h"
#include "port/pg_bitutils.h"

#include "executor/attach.h"
#include "executor/count.h"
#include "executor/wrappers.h"

/* Planners number nodes densely. A larger id is some module's invention. */
#define MAX_NODE_ID (1 << 24)

typedef struct AttachContext
{
	TimedQuery *query;
	TimedNode *parent;
	TimedNode *last; /* of the query's list */
	bool in_tree;
} AttachContext;

static void
GrowTable(TimedQuery *query, uint32 id)
{
	uint32 limit = pg_nextpower2_32(Max(id + 1, 32));
	TimedNode **by_id = MemoryContextAllocZero(query->desc->estate->es_query_cxt, limit * sizeof(TimedNode *));

	memcpy(by_id, query->by_id, query->id_limit * sizeof(TimedNode *));
	query->by_id = by_id;
	query->id_limit = limit;
}

/* Returns NULL, and leaves the node to core, if its id is of no use. */
static inline TimedNode *
AddNode(TimedQuery *query, PlanState *node)
{
	EState *estate = query->desc->estate;
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed;

	if (id >= MAX_NODE_ID || node->state != estate || (id < query->id_limit && query->by_id[id]))
	{
		query->unfollowed = true;
		return NULL;
	}
	if (id >= query->id_limit)
		GrowTable(query, id);

	if (query->node_count <= INLINE_NODES)
		timed = &query->inline_nodes[query->node_count - 1];
	else
		timed = MemoryContextAlloc(estate->es_query_cxt, sizeof(TimedNode));
	*timed = (TimedNode){.node = node, .instr = node->instrument};
	timed->wrapped = TakeOverNode(timed, estate->es_instrument);
	query->node_count++;
	return query->by_id[id] = timed;
}

/* Gives a node its place under a parent, and goes on to its children. */
static bool
AttachWalker(PlanState *node, void *arg)
{
	AttachContext *context = arg;
	TimedQuery *query = context->query;
	TimedNode *parent = context->parent;
	TimedNode *timed = node ? LookUpNode(query->by_id, query->id_limit, node) : NULL;

	/* The walker comes to a subplan once for each reference to it. */
	if (node == NULL || (timed && timed->parent))
		return false;
	if (timed || (timed = AddNode(query, node)) != NULL)
	{
		timed->parent = parent;
		timed->in_tree = context->in_tree;
		context->last = context->last->next = context->parent = timed;

		/* A custom scan may drive its children in any way. */
		timed->on_demand |= parent->node && IsA(parent->node, CustomScanState);
		if (!timed->wrapped)
			AddUnwrappedChild(parent, timed);
		query->unfollowed |= timed->on_demand && !timed->wrapped;
	}
	planstate_tree_walker(node, AttachWalker, context);
	context->parent = parent;
	return false;
}

/* Subplans come from the executor's list, because the tree may not refer to all of them yet. */
pg_noinline void
AttachWrappers(TimedQuery *query)
{
	AttachContext context = {query, &query->root, &query->root, true};
	const List *subplans = query->desc->estate->es_subplanstates;
	const ListCell *lc;

	query->by_id = memset(query->inline_by_id, 0, sizeof(query->inline_by_id));
	query->id_limit = INLINE_NODES;
	query->node_count = 1;
	query->tallies = query->inline_tallies;
	query->tallied = query->inline_tallied;
	query->times = query->inline_times;
	query->capacity = INLINE_NODES + 1;

	foreach (lc, subplans)
	{
		TimedNode *timed = lfirst(lc) ? AddNode(query, lfirst(lc)) : NULL;

		if (timed)
			timed->on_demand = true;
	}
	AttachWalker(query->desc->planstate, &context);
	context.in_tree = false;
	foreach (lc, subplans)
		AttachWalker(lfirst(lc), &context);
	if (query->node_count > query->capacity)
		ReserveTallies(query);
}
