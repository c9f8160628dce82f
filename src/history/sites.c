/*
 * sites.c
 *	  Publishes which plan node or PL/pgSQL line a backend is running, for the history worker to sample.
 *
 * That place is the "site" in the backend's history slot; see backend.h. A plan that we time already stores its current
 * node, by the wrappers in timing/. For any other plan, this file replaces each node's ExecProcNode with a minimal
 * wrapper, which stores the node's plan_node_id for the length of the call. These wrappers have no state of their own,
 * so they need not be removed when the query ends or fails.
 *
 * The second part of the file supports HistoryEnterLine, and makes the labels of lines.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"

#include "history/backend.h"
#include "timing/timing.h"

static TupleTableSlot *FirstSiteWrapper(PlanState *node);

/* Calls "function" with the node as the backend's site, and then restores the caller's site. */
static pg_attribute_always_inline TupleTableSlot *
CallAtSite(PlanState *node, ExecProcNodeMtd function)
{
	int32 caller = LOAD(my_history_slot->at.site);
	TupleTableSlot *slot;

	STORE(my_history_slot->at.site, node->plan->plan_node_id);
	slot = function(node);
	STORE(my_history_slot->at.site, caller);
	return slot;
}

/* The wrapper for a node without an Instrumentation. */
static NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *SiteWrapper(PlanState *node)
{
	return CallAtSite(node, node->ExecProcNodeReal);
}

/* The wrapper for a node with an Instrumentation, which it updates as core's wrapper would. */
static TupleTableSlot *
InstrumentedSiteWrapper(PlanState *node)
{
	return CallAtSite(node, CallAsCore);
}

/*
 * Wraps one node, unless it already has a wrapper of ours or of another module. Returns false, so that it can be used
 * as a tree walker.
 */
static bool
WrapOne(PlanState *node, void *unused)
{
	if (node && (HasCoreWrapper(node) || (node->ExecProcNode == node->ExecProcNodeReal && !node->instrument)))
		node->ExecProcNode = FirstSiteWrapper;
	return false;
}

/*
 * Wraps a node and all below it. planstate_tree_walker visits a subplan once for each reference to it, so we stop at a
 * node that is already wrapped.
 */
static bool
WrapTree(PlanState *node, void *unused)
{
	if (node == NULL || node->ExecProcNode == FirstSiteWrapper)
		return false;
	WrapOne(node, NULL);
	return planstate_tree_walker(node, WrapTree, NULL);
}

/*
 * Makes a node's first call in a plan that runs in parallel mode. Core resets the ExecProcNode of a Parallel Hash Join
 * when the Gather above it starts, which removes our wrapper. That happens before or during the first call of the
 * join's parent, so the node's children are wrapped again both before and after this call.
 */
static pg_noinline TupleTableSlot *
CallFirstInLeader(PlanState *node, ExecProcNodeMtd wrapper)
{
	TupleTableSlot *slot;

	planstate_tree_walker(node, WrapOne, NULL);
	slot = wrapper(node);
	planstate_tree_walker(node, WrapOne, NULL);
	return slot;
}

/*
 * The wrapper for a node's first call. Like core's ExecProcNodeFirst, it checks the stack depth and installs the
 * wrapper for later calls. If another module has put its own wrapper around this one meanwhile, that wrapper is left in
 * place.
 */
static TupleTableSlot *
FirstSiteWrapper(PlanState *node)
{
	ExecProcNodeMtd wrapper = node->instrument ? InstrumentedSiteWrapper : SiteWrapper;

	check_stack_depth();
	if (node->ExecProcNode != FirstSiteWrapper)
		return wrapper(node);
	node->ExecProcNode = wrapper;
	return unlikely(node->state->es_use_parallel_mode) ? CallFirstInLeader(node, wrapper) : wrapper(node);
}

bool
FollowNodes(const QueryDesc *desc)
{
	PlanState *top = desc->planstate;

	if (desc->already_executed)
		return top->ExecProcNode == SiteWrapper || top->ExecProcNode == InstrumentedSiteWrapper;
	if (desc->estate->es_subplanstates == NIL && IsLoneNode(top))
		WrapOne(top, NULL);
	else
		WrapTree(top, NULL);
	return top->ExecProcNode == FirstSiteWrapper;
}

/*
 * PL/pgSQL lines. The profile uses LabelLine too.
 */

const uint8 line_flag_offsets[LINE_TYPES] = {
	[PLPGSQL_STMT_EXIT] = offsetof(PLpgSQL_stmt_exit, is_exit),
	[PLPGSQL_STMT_GETDIAG] = offsetof(PLpgSQL_stmt_getdiag, is_stacked),
	[PLPGSQL_STMT_FETCH] = offsetof(PLpgSQL_stmt_fetch, is_move),
	[PLPGSQL_STMT_CALL] = offsetof(PLpgSQL_stmt_call, is_call),
};

int32 *outer_sites[MAX_OPEN_CALLS + 1];

void
MakeRoomForLines(const PLpgSQL_function *function)
{
	static unsigned int capacities[MAX_OPEN_CALLS + 1];
	int depth = call_stack.depth;
	int32 *sites;

	if (likely(function->nstatements < capacities[depth]))
		return;
	sites = MemoryContextAlloc(TopMemoryContext, (function->nstatements + 1) * sizeof(int32));
	if (outer_sites[depth])
		pfree(outer_sites[depth]);
	outer_sites[depth] = sites;
	capacities[depth] = function->nstatements + 1;
}

char *
LabelLine(PLpgSQL_stmt *stmt)
{
	static const char *(*name_type)(PLpgSQL_stmt *);

	if (name_type == NULL)
		name_type = (const char *(*) (PLpgSQL_stmt *) ) load_external_function(
			"$libdir/plpgsql", "plpgsql_stmt_typename", true, NULL);
	return psprintf("line %d: %s", stmt->lineno, name_type(stmt));
}

/*
 * Decodes a site that HistoryEnterLine made. plpgsql_stmt_typename needs a statement, so we build a dummy with only the
 * fields that the label depends on: the type, the flag and the line number.
 */
char *
LabelLineSite(int32 site)
{
	uint8 *bytes = palloc0(PG_UINT8_MAX + 1);
	PLpgSQL_stmt *stmt = (PLpgSQL_stmt *) bytes;

	bytes[line_flag_offsets[site % LINE_TYPES]] = site / LINE_TYPES % 2;
	stmt->cmd_type = site % LINE_TYPES;
	stmt->lineno = site >> LINE_SITE_SHIFT;
	return LabelLine(stmt);
}
