/*
 * nodes.c
 *	  Wraps a plan's nodes. The wrappers have no state, so nothing needs undoing.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"

#include "position/trail.h"
#include "timing/wrappers.h"
#include "trail/nodes.h"

static TupleTableSlot *NoteFirstCall(PlanState *node);

static pg_attribute_always_inline TupleTableSlot *
CallNoted(PlanState *node, ExecProcNodeMtd function)
{
	int32 caller = LOAD(my_trail->item);
	TupleTableSlot *slot;

	STORE(my_trail->item, node->plan->plan_node_id);
	slot = function(node);
	STORE(my_trail->item, caller);
	return slot;
}

static NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *NoteCall(PlanState *node)
{
	return CallNoted(node, node->ExecProcNodeReal);
}

static TupleTableSlot *
NoteInstrumentedCall(PlanState *node)
{
	return CallNoted(node, CallAsCore);
}

/* Another module's wrapper stays. */
static bool
WrapOne(PlanState *node, void *unused)
{
	if (node && (HasCoreWrapper(node) || (node->ExecProcNode == node->ExecProcNodeReal && !node->instrument)))
		node->ExecProcNode = NoteFirstCall;
	return false;
}

/* The walker comes to a subplan once for each reference to it. */
static bool
WrapTree(PlanState *node, void *unused)
{
	if (node == NULL || node->ExecProcNode == NoteFirstCall)
		return false;
	WrapOne(node, NULL);
	return planstate_tree_walker(node, WrapTree, NULL);
}

/* A Parallel Hash Join drops its wrapper when its Gather starts, which is before or within its parent's first call. */
static pg_noinline TupleTableSlot *
CallFirstInLeader(PlanState *node, ExecProcNodeMtd wrapper)
{
	TupleTableSlot *slot;

	planstate_tree_walker(node, WrapOne, NULL);
	slot = wrapper(node);
	planstate_tree_walker(node, WrapOne, NULL);
	return slot;
}

static TupleTableSlot *
NoteFirstCall(PlanState *node)
{
	ExecProcNodeMtd wrapper = node->instrument ? NoteInstrumentedCall : NoteCall;

	check_stack_depth();
	if (node->ExecProcNode != NoteFirstCall)
		return wrapper(node);
	node->ExecProcNode = wrapper;
	return unlikely(node->state->es_use_parallel_mode) ? CallFirstInLeader(node, wrapper) : wrapper(node);
}

bool
FollowNodes(const QueryDesc *desc)
{
	PlanState *top = desc->planstate;

	if (desc->already_executed)
		return top->ExecProcNode == NoteCall || top->ExecProcNode == NoteInstrumentedCall;
	if (desc->estate->es_subplanstates == NIL && IsLoneNode(top))
		WrapOne(top, NULL);
	else
		WrapTree(top, NULL);
	return top->ExecProcNode == NoteFirstCall;
}
