/*
 * custom_scan.c
 *	  Puts a Custom Scan on top of each plan while custom_scan.enabled is on.
 *	  No module that comes with PostgreSQL has one.
 *
 * With custom_scan.pause on, it pauses at its start and after its last row. Citus
 * takes es_instrument to mean EXPLAIN ANALYZE; with custom_scan.strict on, that flag is an error.
 */
#include "postgres.h"

#include "compat.h"

#include "nodes/extensible.h"
#include "optimizer/planner.h"

#include "pause.h"

PG_MODULE_MAGIC;

static bool enabled;
static bool pauses;
static bool is_strict;
static int shutdown_ms;
static planner_hook_type next_planner;

static void
BeginScan(CustomScanState *node, EState *estate, int eflags)
{
	if (pauses)
		Pause("start");
	node->custom_ps =
		list_make1(ExecInitNode(linitial(((CustomScan *) node->ss.ps.plan)->custom_plans), estate, eflags));
}

static TupleTableSlot *
NextRow(CustomScanState *node)
{
	TupleTableSlot *slot = ExecProcNode(linitial(node->custom_ps));

	if (is_strict && node->ss.ps.state->es_instrument)
		elog(ERROR, "es_instrument is set");
	if (pauses && TupIsNull(slot))
		Pause("scan");
	return slot;
}

static void
EndScan(CustomScanState *node)
{
	ExecEndNode(linitial(node->custom_ps));
}

static void
ShutDownScan(CustomScanState *node)
{
	pg_usleep(1000L * shutdown_ms);
}

static const CustomExecMethods exec_methods = {.CustomName = "pass",
	.BeginCustomScan = BeginScan,
	.ExecCustomScan = NextRow,
	.EndCustomScan = EndScan,
	.ShutdownCustomScan = ShutDownScan};

static Node *
CreateState(CustomScan *plan)
{
	CustomScanState *state = makeNode(CustomScanState);

	state->methods = &exec_methods;
	return (Node *) state;
}

static const CustomScanMethods scan_methods = {"pass", CreateState};

/* Suits queries that return no columns. */
static PlannedStmt *
AddScan(PLANNER_PARAMS)
{
	PlannedStmt *stmt = next_planner(PLANNER_ARGS);

	if (enabled && stmt->planTree->targetlist == NIL)
	{
		CustomScan *scan = makeNode(CustomScan);

		scan->scan.plan.plan_node_id = 1000;
		scan->custom_plans = list_make1(stmt->planTree);
		scan->methods = &scan_methods;
		stmt->planTree = &scan->scan.plan;
	}
	return stmt;
}

void
_PG_init(void)
{
	DefineCustomBoolVariable("custom_scan.enabled", "Add it.", NULL, &enabled, false, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("custom_scan.pause", "Pause.", NULL, &pauses, false, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("custom_scan.strict", "Fail.", NULL, &is_strict, false, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"custom_scan.shutdown_ms", "Linger.", NULL, &shutdown_ms, 0, 0, 1000, PGC_USERSET, 0, NULL, NULL, NULL);
	next_planner = planner_hook ? planner_hook : standard_planner;
	planner_hook = AddScan;
}
