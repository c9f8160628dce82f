/*
 * sites.c
 *	  Publishes which plan node or PL/pgSQL line a backend is running, for the history worker to sample.
 *
 * That place is the "site" in the backend's history slot; see backend.h. A plan that we time already stores its current
 * node, by the wrappers in timing/. For any other plan, this file replaces each node's ExecProcNode with a minimal
 * wrapper, which stores the node's plan_node_id for the length of the call. These wrappers have no state of their own,
 * so they need not be removed when the query ends or fails.
 *
 * Hash and the bitmap nodes are run through MultiExecProcNode, which passes no wrapper. While one of them may run, it
 * is lent an Instrumentation in the slot, in which core notes the start and the end of its call without reading a
 * clock; see PublishedInstr in sampler/position.h. The site then names the parent, and FindInnermostSite goes on from
 * there.
 *
 * The second part of the file supports HistoryEnterLine, and makes the labels of lines.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"

#include "history/backend.h"
#include "timing/timing.h"

/* For each entry of my_history_slot->lent_instrs: the node that has it, and that node's own Instrumentation or NULL. */
static struct
{
	PlanState *node;
	NodeInstrumentation *home;
} borrowers[MAX_PUBLISHED_INSTRS];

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
 * Lends an Instrumentation to a node whose call will pass no wrapper, and likewise to the nodes below it. That is also
 * true of a Parallel Hash Join that has not been called yet, because the walk reaches one only from a Gather or a Hash,
 * and a starting Gather removes its wrapper. A node for which the slot has no room counts as part of its parent.
 * Returns false, so that it can be used as a tree walker.
 */
static bool
LendInstrs(PlanState *node, void *parent)
{
	HistorySlot *slot = my_history_slot;
	int32 index = slot->lent_count;

	if (node == NULL || index == MAX_PUBLISHED_INSTRS ||
		!(TimesItself(node) || (AwaitsWrapper(node) && node->ExecProcNode == FirstSiteWrapper)))
		return false;
	borrowers[index].node = node;
	borrowers[index].home = node->instrument;
	PublishInstr(&slot->lent_instrs[index], slot->at.activation, parent, node);
	STORE_RELEASE(slot->lent_count, index + 1);
	return !IsA(node, BitmapIndexScanState) && planstate_tree_walker(node, LendInstrs, node);
}

/* Takes back what LendInstrs has lent, until only the first "keep" entries are left. Cannot fail. */
static void
TakeBackInstrs(int32 keep)
{
	for (int32 index = my_history_slot->lent_count - 1; index >= keep; index--)
	{
		PlanState *node = borrowers[index].node;

		STORE(my_history_slot->lent_count, index);
		UnpublishInstr(&my_history_slot->lent_instrs[index], node, borrowers[index].home);

		/*
		 * Core's wrapper of a Parallel Hash Join would go on using the Instrumentation just taken back, so replace it.
		 */
		if (IsA(node, HashJoinState) && HasCoreWrapper(node))
			node->ExecProcNode = FirstSiteWrapper;

		/*
		 * A starting Gather gives a Hash with an Instrumentation room in its segment of shared memory. Core only drops
		 * that pointer along with the segment if the whole plan is instrumented, and a later EXPLAIN would follow it.
		 * So clear it here.
		 */
		if (IsA(node, HashState) && borrowers[index].home == NULL)
			((HashState *) node)->shared_info = NULL;
	}
}

/*
 * Calls "node", and for the length of that call lends an Instrumentation to "child", whose own call will pass no
 * wrapper. It is taken back after an error too, so that the slot keeps no stale entries.
 */
static pg_noinline TupleTableSlot *
CallLending(PlanState *node, PlanState *child)
{
	int32 earlier_count = my_history_slot->lent_count;
	TupleTableSlot *volatile slot = NULL;

	PG_TRY();
	{
		LendInstrs(child, node);
		slot = CallAtSite(node, node->instrument ? CallAsCore : node->ExecProcNodeReal);
	}
	PG_FINALLY();
	{
		TakeBackInstrs(earlier_count);
	}
	PG_END_TRY();
	return slot;
}

/* The wrapper for a Hash Join, which runs its Hash in a call that begins without a hash table. */
static NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *HashJoinSiteWrapper(PlanState *node)
{
	if (unlikely(((HashJoinState *) node)->hj_HashTable == NULL))
		return CallLending(node, innerPlanState(node));
	return unlikely(node->instrument) ? InstrumentedSiteWrapper(node) : CallAtSite(node, node->ExecProcNodeReal);
}

/* The wrapper for a Bitmap Heap Scan, which builds its bitmap in the first call of each loop. */
static NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *BitmapSiteWrapper(PlanState *node)
{
	if (unlikely(!((BitmapHeapScanState *) node)->initialized))
		return CallLending(node, outerPlanState(node));
	return unlikely(node->instrument) ? InstrumentedSiteWrapper(node) : CallAtSite(node, node->ExecProcNodeReal);
}

/* Returns the wrapper for all calls of a node but the first. */
static inline ExecProcNodeMtd
ChooseSiteWrapper(const PlanState *node)
{
	if (IsA(node, HashJoinState))
		return HashJoinSiteWrapper;
	if (IsA(node, BitmapHeapScanState))
		return BitmapSiteWrapper;
	return node->instrument ? InstrumentedSiteWrapper : SiteWrapper;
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

/* Wraps the nodes that a node calls: its children, and the child of its Hash. */
static bool
WrapCallee(PlanState *node, void *unused)
{
	return WrapOne(node && IsA(node, HashState) ? outerPlanState(node) : node, NULL);
}

/*
 * Makes a node's first call in a plan that runs in parallel mode. Core resets the ExecProcNode of a Parallel Hash Join
 * when the Gather above it starts, which removes our wrapper. So each node wraps its callees again.
 *
 * A Gather starts within its first call, so the joins directly below it begin their first calls without a wrapper. They
 * are lent an Instrumentation for those calls, and the first node to run below them wraps them again for later calls.
 */
static pg_noinline TupleTableSlot *
CallFirstInLeader(PlanState *node, ExecProcNodeMtd wrapper)
{
	for (int32 index = 0; index < my_history_slot->lent_count; index++)
		WrapOne(borrowers[index].node, NULL);
	planstate_tree_walker(node, WrapCallee, NULL);
	return IsA(node, GatherState) ? CallLending(node, outerPlanState(node)) : wrapper(node);
}

/*
 * The wrapper for a node's first call. Like core's ExecProcNodeFirst, it checks the stack depth and installs the
 * wrapper for later calls. If another module has put its own wrapper around this one meanwhile, that wrapper is left in
 * place.
 */
static TupleTableSlot *
FirstSiteWrapper(PlanState *node)
{
	ExecProcNodeMtd wrapper = ChooseSiteWrapper(node);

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
		return top->ExecProcNode == ChooseSiteWrapper(top);
	if (desc->estate->es_subplanstates == NIL && IsLoneNode(top))
		WrapOne(top, NULL);
	else
		WrapTree(top, NULL);
	return top->ExecProcNode == FirstSiteWrapper;
}

/* A tree walker. We wrap whole plans, so it need only look below a node that another module has wrapped. */
static bool
FindSiteWrapper(PlanState *node, void *unused)
{
	if (node == NULL || node->ExecProcNode == node->ExecProcNodeReal || HasCoreWrapper(node))
		return false;
	return node->ExecProcNode == FirstSiteWrapper || node->ExecProcNode == ChooseSiteWrapper(node) ||
		planstate_tree_walker(node, FindSiteWrapper, NULL);
}

bool
HasSiteWrappers(const QueryDesc *desc)
{
	return FindSiteWrapper(desc->planstate, NULL);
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
