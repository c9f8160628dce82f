/*
 * bare_wrapper.c
 *	  The least that any instrumentation of a plan can cost, for the benchmark to compare with.
 *
 * With bare_wrapper.enabled on, each call of a plan node passes through a wrapper that only counts the rows.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "utils/guc.h"

#include "compat.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void);

#define COUNTERS 256

static bool is_enabled;
static ExecutorStart_hook_type next_start;
static volatile int64 row_counts[COUNTERS];

static TupleTableSlot *
CountRow(PlanState *node)
{
	TupleTableSlot *slot = node->ExecProcNodeReal(node);

	if (!TupIsNull(slot))
		row_counts[(uint32) node->plan->plan_node_id % COUNTERS]++;
	return slot;
}

static bool
WrapTree(PlanState *node, void *unused)
{
	node->ExecProcNode = CountRow;
	return planstate_tree_walker(node, WrapTree, NULL);
}

static void
StartAndWrap(QueryDesc *desc, int flags)
{
	(next_start ? next_start : standard_ExecutorStart)(desc, flags);
	if (is_enabled)
		WrapTree(desc->planstate, NULL);
}

void
_PG_init(void)
{
	DefineCustomBoolVariable(
		"bare_wrapper.enabled", "Counts each node's rows.", NULL, &is_enabled, false, PGC_USERSET, 0, NULL, NULL, NULL);
	next_start = ExecutorStart_hook;
	ExecutorStart_hook = StartAndWrap;
}
