/*
 * outsider.c
 *	  Code that does not expect a signal: a foreign data wrapper that pauses at every step.
 *
 * A table of this wrapper has no rows, and forgets those that it is given.
 */
#include "postgres.h"

#include "compat.h"

#include "foreign/fdwapi.h"
#include "optimizer/pathnode.h"
#include "optimizer/planmain.h"

#include "pause.h"

PG_MODULE_MAGIC;

SQL_FUNCTION(outsider_handler);

static void
EstimateSize(PlannerInfo *root, RelOptInfo *rel, Oid table)
{
	Pause("planning");
	rel->rows = 1;
}

/* Not by create_foreignscan_path, whose parameters differ between versions. */
static void
AddPaths(PlannerInfo *root, RelOptInfo *rel, Oid table)
{
	ForeignPath *scan = makeNode(ForeignPath);

	scan->path.pathtype = T_ForeignScan;
	scan->path.parent = rel;
	scan->path.pathtarget = rel->reltarget;
	scan->path.rows = rel->rows;
	add_path(rel, &scan->path);
}

static ForeignScan *
MakePlan(PlannerInfo *root, RelOptInfo *rel, Oid table, ForeignPath *path, List *targets, List *clauses, Plan *outer)
{
	return make_foreignscan(targets, NIL, rel->relid, NIL, NIL, NIL, NIL, outer);
}

static void
BeginScan(ForeignScanState *node, int eflags)
{
	Pause("start");
}

static TupleTableSlot *
NextRow(ForeignScanState *node)
{
	Pause("scan");
	return ExecClearTuple(node->ss.ss_ScanTupleSlot);
}

static void
DoNothing(ForeignScanState *node)
{
}

static void
BeginRouting(ModifyTableState *node, ResultRelInfo *partition)
{
	Pause("routing");
}

static TupleTableSlot *
InsertRow(EState *estate, ResultRelInfo *table, TupleTableSlot *row, TupleTableSlot *planned)
{
	Pause("insert");
	return row;
}

Datum
outsider_handler(PG_FUNCTION_ARGS)
{
	FdwRoutine *routine = makeNode(FdwRoutine);

	routine->GetForeignRelSize = EstimateSize;
	routine->GetForeignPaths = AddPaths;
	routine->GetForeignPlan = MakePlan;
	routine->BeginForeignScan = BeginScan;
	routine->IterateForeignScan = NextRow;
	routine->ReScanForeignScan = DoNothing;
	routine->EndForeignScan = DoNothing;
	routine->BeginForeignInsert = BeginRouting;
	routine->ExecForeignInsert = InsertRow;
	PG_RETURN_POINTER(routine);
}
