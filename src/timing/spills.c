/*
 * spills.c
 *	  Divides the process's count of blocks written to temporary files among the nodes that can write any.
 *
 * Watching each call would slow the plans that never spill. So the count is looked
 * at only with the samples, between frames, and when a loop's first call returns. The
 * first blocks go to the node whose state shows a file, or else to the nearest one
 * that may have. From then on, the calls of all such nodes are watched.
 */
#include "postgres.h"

#include "executor/hashjoin.h"
#include "utils/tuplestore.h"

#include "timing/timing.h"

int64 charged_spills;

static bool
IsGather(const PlanState *node)
{
	return IsA(node, GatherState) || IsA(node, GatherMergeState);
}

static Tuplestorestate *
FindStore(const PlanState *node)
{
	switch (nodeTag(node))
	{
		case T_MaterialState:
			return ((const MaterialState *) node)->tuplestorestate;
		case T_WindowAggState:
			return ((const WindowAggState *) node)->buffer;
		case T_CteScanState:
			return ((const CteScanState *) node)->leader->cte_table;
		default:
			return NULL;
	}
}

static bool
ShowsFile(const PlanState *node)
{
	if (IsA(node, HashState))
		return ((const HashState *) node)->hashtable && ((const HashState *) node)->hashtable->nbatch > 1;
	if (IsA(node, AggState))
		return ((const AggState *) node)->hash_ever_spilled;
	return FindStore(node) && !tuplestore_in_memory(FindStore(node));
}

static bool
WritesInFirstCall(const PlanState *node)
{
	return IsA(node, SortState) || IsA(node, FunctionScanState) || IsA(node, TableFuncScanState);
}

/* Could it be sorting or storing rows now, without telling where? */
static bool
MayHideFile(const PlanState *node)
{
	if (WritesInFirstCall(node))
		return !InstrLoopHasBegun(node->instrument);
	return IsA(node, IncrementalSortState) || IsA(node, AggState) || IsA(node, ProjectSetState) ||
		IsA(node, RecursiveUnionState) || IsA(node, CustomScanState);
}

static bool
CanSpill(const PlanState *node)
{
	return WritesInFirstCall(node) || MayHideFile(node) || IsGather(node) || IsA(node, HashState) ||
		IsA(node, HashJoinState) || IsA(node, MaterialState) || IsA(node, WindowAggState) || IsA(node, CteScanState);
}

static TimedNode *
FindAbove(TimedNode *timed, bool (*test)(const PlanState *node))
{
	while (timed && !test(timed->node))
		timed = timed->parent;
	return timed;
}

static TimedNode *
GuessFirstWriter(const TimedQuery *query, TimedNode *innermost)
{
	for (TimedNode *timed = query->called; timed; timed = timed->next_called)
		if (ShowsFile(timed->node))
			return timed;
	return FindAbove(innermost, MayHideFile);
}

static void
WrapSpillers(TimedQuery *query)
{
	query->has_spilled = true;
	for (TimedNode *timed = query->first; timed; timed = timed->next)
		if (CanSpill(timed->node))
			MakeSpiller(timed);
}

/* A Gather adds its workers' counts to ours, at the latest when the run ends. They report theirs by node. */
pg_noinline void
ChargeSpills(TimedNode *innermost)
{
	const Frame *frame = running.frame;
	TimedQuery *query = frame ? frame->query : NULL;
	int64 blocks = pgBufferUsage.temp_blks_written - charged_spills;
	TimedNode *writer = FindAbove(innermost, CanSpill);

	charged_spills += blocks;
	if (frame == NULL || (query && !query->is_timed) || (writer ? IsGather(writer->node) : query && query->is_parallel))
		return;
	if (query && !query->has_spilled)
	{
		writer = GuessFirstWriter(query, innermost);
		WrapSpillers(query);
	}
	(writer ? writer->stats : frame->activation ? frame->function : frame->root)->diagnostics.spilled += blocks;
}
