/*
 * plan.c
 *	  Walks a Plan tree, hashes it, and finds the tables and indexes that its nodes read.
 *
 * Everything here works on the PlannedStmt alone. It needs no executor state and reads no catalog. The exported
 * functions are documented in plan.h.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pathnodes.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"

#include "statement/plan.h"

/* The planner numbers nodes densely from 0. A larger id was made up by some extension, and must not size an array. */
#define MAX_NODE_ID (1 << 20)

Index
ScannedRangeIndex(const Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_SeqScan:
		case T_SampleScan:
		case T_IndexScan:
		case T_IndexOnlyScan:
		case T_BitmapHeapScan:
		case T_TidScan:
		case T_TidRangeScan:
		case T_SubqueryScan:
		case T_FunctionScan:
		case T_TableFuncScan:
		case T_ValuesScan:
		case T_CteScan:
		case T_WorkTableScan:
		case T_ForeignScan:
		case T_CustomScan:
			return ((const Scan *) plan)->scanrelid;
		case T_ModifyTable:
			return ((const ModifyTable *) plan)->nominalRelation;
		default:
			return 0;
	}
}

Oid
ScannedIndex(const Plan *plan)
{
	if (IsA(plan, IndexScan))
		return ((const IndexScan *) plan)->indexid;
	if (IsA(plan, IndexOnlyScan))
		return ((const IndexOnlyScan *) plan)->indexid;
	return IsA(plan, BitmapIndexScan) ? ((const BitmapIndexScan *) plan)->indexid : InvalidOid;
}

/* Returns a node's join type, strategy or scan direction as a small number, because these change its label too. */
static int
PlanVariant(const Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_NestLoop:
		case T_MergeJoin:
		case T_HashJoin:
			return ((const Join *) plan)->jointype;
		case T_Agg:
			return (int) (((const Agg *) plan)->aggstrategy | ((const Agg *) plan)->aggsplit << 2);
		case T_SetOp:
			return ((const SetOp *) plan)->strategy;
		case T_IndexScan:
			return ((const IndexScan *) plan)->indexorderdir + 1;
		case T_IndexOnlyScan:
			return ((const IndexOnlyScan *) plan)->indexorderdir + 1;
		default:
			return 0;
	}
}

uint64
PlanNodeKey(const PlannedStmt *stmt, const Plan *plan)
{
	Index scanned = ScannedRangeIndex(plan);
	Oid relation = scanned > 0 ? rt_fetch(scanned, stmt->rtable)->relid : InvalidOid;
	uint64 kind = (uint64) nodeTag(plan) << 16 | PlanVariant(plan) << 1 | plan->parallel_aware;

	return MixKey(MixKey(kind << 32 | (uint32) plan->plan_node_id, 0), (uint64) relation << 32 | ScannedIndex(plan));
}

/* Returns the children that a node keeps in a list of its own, rather than in lefttree and righttree. */
static const List *
ListedChildren(const Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Append:
			return ((const Append *) plan)->appendplans;
		case T_MergeAppend:
			return ((const MergeAppend *) plan)->mergeplans;
		case T_BitmapAnd:
			return ((const BitmapAnd *) plan)->bitmapplans;
		case T_BitmapOr:
			return ((const BitmapOr *) plan)->bitmapplans;
		case T_CustomScan:
			return ((const CustomScan *) plan)->custom_plans;
		default:
			return NIL;
	}
}

/* Core has a walker for PlanState trees, but none for Plan trees. */
pg_attribute_always_inline void
WalkPlanChildren(const Plan *plan, PlanVisitor visit, void *context)
{
	const List *children = ListedChildren(plan);
	const ListCell *lc;

	if (plan->lefttree)
		visit(plan->lefttree, CHILD_OUTER, context);
	if (plan->righttree)
		visit(plan->righttree, CHILD_INNER, context);
	if (IsA(plan, SubqueryScan))
		visit(((const SubqueryScan *) plan)->subplan, CHILD_SUBQUERY, context);
	foreach (lc, children)
		visit(lfirst(lc), CHILD_LISTED, context);
}

/* A PlanVisitor that adds a node and all nodes below it to the PlanSurvey in "context". */
static void
SurveyNode(const Plan *plan, ChildRole role, void *context)
{
	PlanSurvey *survey = context;

	check_stack_depth();
	survey->hash = MixKey(survey->hash, PlanNodeKey(survey->stmt, plan));
	survey->has_custom_scan |= IsA(plan, CustomScan);
	if ((uint32) plan->plan_node_id < MAX_NODE_ID)
		survey->id_limit = Max(survey->id_limit, (uint32) plan->plan_node_id + 1);
	WalkPlanChildren(plan, SurveyNode, survey);
}

PlanSurvey
SurveyPlan(const PlannedStmt *stmt)
{
	PlanSurvey survey = {.stmt = stmt};
	const ListCell *lc;

	SurveyNode(stmt->planTree, CHILD_OUTER, &survey);
	foreach (lc, stmt->subplans)
		if (lfirst(lc))
			SurveyNode(lfirst(lc), CHILD_OUTER, &survey);
	return survey;
}

uint64
HashPlan(const PlannedStmt *stmt)
{
	return SurveyPlan(stmt).hash;
}

Oid
FindPartitionedTable(PlanSurvey *survey, const Plan *plan)
{
	const List *rtable = survey->stmt->rtable;
	Oid table = InvalidOid;
	Index scanned;
	const ListCell *lc;

	if (survey->parents == NULL)
	{
		survey->parents =
			MemoryContextAllocZero(GetMemoryChunkContext(survey), (list_length(rtable) + 1) * sizeof(Index));
		foreach (lc, survey->stmt->appendRelations)
		{
			const AppendRelInfo *link = lfirst(lc);

			/* Each link that we accept leads to a lower index, so the climb below cannot loop forever. */
			if (link->parent_relid < link->child_relid && link->child_relid <= (Index) list_length(rtable))
				survey->parents[link->child_relid] = link->parent_relid;
		}
	}
	while (plan->lefttree && ScannedRangeIndex(plan) == 0)
		plan = plan->lefttree;
	scanned = IsA(plan, BitmapIndexScan) ? ((const Scan *) plan)->scanrelid : ScannedRangeIndex(plan);

	/* Climb to the topmost table. A parent may also be a UNION ALL subquery, which does not count. */
	for (Index above = survey->parents[scanned]; above != 0; above = survey->parents[above])
		if (rt_fetch(above, rtable)->rtekind == RTE_RELATION)
			table = rt_fetch(above, rtable)->relid;
	return table;
}
