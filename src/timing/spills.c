/*
 * spills.c
 *	  Works out which plan nodes wrote to temporary files ("spilled"), and how many blocks.
 *
 * Without BUFFERS, core counts those blocks only for the whole process, in pgBufferUsage.temp_blks_written. Checking
 * that count around every call of every node would slow down the plans that never spill. So at first it is checked only
 * at rare moments: in RunSlowPath (which collects samples), when a query's run, a function or a trigger begins or ends,
 * before a subplan's call, and when the first call of a loop returns.
 *
 * For the first blocks of a query we therefore have to guess the writer. It is a node whose executor state shows a
 * temporary file, or else the nearest running node that may have one without showing it. From then on, the count is
 * checked around each call of every node of that query that can spill; see MakeSpiller.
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

/* Is this a Nested Loop that has just rescanned a Gather on its inner side, and so has ended that Gather's workers? */
static bool
HasJustEndedWorkers(const PlanState *node)
{
	for (node = IsA(node, NestLoopState) ? innerPlanState(node) : NULL; node; node = outerPlanState(node))
	{
		if (IsA(node, GatherState))
			return ((const GatherState *) node)->pei && !((const GatherState *) node)->initialized;
		if (IsA(node, GatherMergeState))
			return ((const GatherMergeState *) node)->pei && !((const GatherMergeState *) node)->initialized;
	}
	return false;
}

/* Returns the tuplestore in which a node buffers rows, or NULL. */
static Tuplestorestate *
FindTuplestore(const PlanState *node)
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

/* Does the node's executor state show that it has spilled? */
static bool
HasVisibleFile(const PlanState *node)
{
	/* The batches may come from the planner's estimate, before the Hash has had a row to write. */
	if (IsA(node, HashState))
		return ((const HashState *) node)->hashtable && ((const HashState *) node)->hashtable->nbatch > 1 &&
			(outerPlanState(node)->instrument == NULL || InstrLoopHasBegun(outerPlanState(node)->instrument));
	if (IsA(node, AggState))
		return ((const AggState *) node)->hash_ever_spilled;
	return FindTuplestore(node) && !tuplestore_in_memory(FindTuplestore(node));
}

/* Does the node sort or store all its rows during the first call of a loop? */
static bool
WritesInFirstCall(const PlanState *node)
{
	return IsA(node, SortState) || IsA(node, FunctionScanState) || IsA(node, TableFuncScanState);
}

/* Could the node be sorting or storing rows right now, in a temporary file that HasVisibleFile cannot see? */
static bool
MayHaveHiddenFile(const PlanState *node)
{
	if (WritesInFirstCall(node))
		return !InstrLoopHasBegun(node->instrument);
	return IsA(node, IncrementalSortState) || IsA(node, AggState) || IsA(node, ProjectSetState) ||
		IsA(node, RecursiveUnionState) || IsA(node, CustomScanState);
}

/* Can temp_blks_written rise because of this node? That includes a Gather, which adds its workers' counts to ours. */
static bool
CanSpill(const PlanState *node)
{
	return WritesInFirstCall(node) || MayHaveHiddenFile(node) || IsGather(node) || IsA(node, HashState) ||
		IsA(node, HashJoinState) || IsA(node, MaterialState) || IsA(node, WindowAggState) || IsA(node, CteScanState);
}

/* Returns the node itself or its nearest ancestor that passes the test, or NULL. */
static TimedNode *
FindAbove(TimedNode *timed, bool (*test)(const PlanState *node))
{
	while (timed && !test(timed->node))
		timed = timed->parent;
	return timed;
}

/* Returns the node that most likely wrote a query's first blocks, or NULL. */
static TimedNode *
GuessFirstWriter(const TimedQuery *query, TimedNode *innermost)
{
	for (TimedNode *timed = query->called; timed; timed = timed->next_called)
		if (HasVisibleFile(timed->node))
			return timed;
	return FindAbove(innermost, MayHaveHiddenFile);
}

/* Makes each of the query's nodes that can spill check temp_blks_written around its calls from now on. */
static void
WrapSpillers(TimedQuery *query)
{
	query->has_spilled = true;
	for (TimedNode *timed = query->first; timed; timed = timed->next)
		if (CanSpill(timed->node))
			MakeSpiller(timed);
}

RARELY_CALLED void
ChargeSpills(TimedNode *innermost)
{
	const Frame *frame = running.frame;
	TimedQuery *query = frame ? frame->query : NULL;
	int64 blocks = pgBufferUsage.temp_blks_written - charged_spills;
	TimedNode *writer = FindAbove(innermost, CanSpill);

	charged_spills += blocks;

	/*
	 * A Gather adds its workers' blocks to this process's count, at the latest when it is rescanned or the run ends.
	 * Skip those blocks, because the workers report them per node; see ReportToLeader.
	 */
	if (frame == NULL || (query && !query->is_timed) ||
		(writer ? IsGather(writer->node) || HasJustEndedWorkers(innermost->node) : query && query->is_parallel))
		return;
	if (query && !query->has_spilled)
	{
		writer = GuessFirstWriter(query, innermost);
		WrapSpillers(query);
	}
	(writer ? writer->stats : frame->activation ? frame->function : frame->root)->diagnostics.spilled += blocks;
}
