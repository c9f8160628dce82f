/*
 * sites.c
 *	  Wraps a plan's nodes. The wrappers have no state, so nothing needs undoing.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"

#include "history/backend.h"
#include "timing/timing.h"

static TupleTableSlot *NoteFirstCall(PlanState *node);

static pg_attribute_always_inline TupleTableSlot *
CallNoted(PlanState *node, ExecProcNodeMtd function)
{
	int32 caller = LOAD(my_history_slot->at.site);
	TupleTableSlot *slot;

	STORE(my_history_slot->at.site, node->plan->plan_node_id);
	slot = function(node);
	STORE(my_history_slot->at.site, caller);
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

/*
 * Names lines, for the profile and the history.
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
	int32 *items;

	if (likely(function->nstatements < capacities[depth]))
		return;
	items = MemoryContextAlloc(TopMemoryContext, (function->nstatements + 1) * sizeof(int32));
	if (outer_sites[depth])
		pfree(outer_sites[depth]);
	outer_sites[depth] = items;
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

/* Makes up as much of a statement as its name depends on. */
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
