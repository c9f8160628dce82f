/*
 * plans.c
 *	  Walks a Plan tree, for which core has no walker, and hashes its shape.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "parser/parsetree.h"

#include "executor/plans.h"
#include "profile/record.h"

/* Returns the range table index of what EXPLAIN names after "on", or 0. */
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

/* Returns what, besides its type and its objects, makes a difference to a node's label. */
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

/* Tells a node from the others of its plan, and is the same in a parallel worker. */
uint64
PlanNodeKey(const PlannedStmt *stmt, const Plan *plan)
{
	Index scanned = ScannedRangeIndex(plan);
	Oid relation = scanned > 0 ? rt_fetch(scanned, stmt->rtable)->relid : InvalidOid;
	uint64 kind = (uint64) nodeTag(plan) << 16 | PlanVariant(plan) << 1 | plan->parallel_aware;

	return MixKey(MixKey(kind << 32 | (uint32) plan->plan_node_id, 0), (uint64) relation << 32 | ScannedIndex(plan));
}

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

static void
SurveyNode(PlanSurvey *survey, const Plan *plan)
{
	const List *children = ListedChildren(plan);
	const ListCell *lc;

	check_stack_depth();
	survey->shape = MixKey(survey->shape, PlanNodeKey(survey->stmt, plan));
	survey->has_custom_scan |= IsA(plan, CustomScan);

	if (plan->lefttree)
		SurveyNode(survey, plan->lefttree);
	if (plan->righttree)
		SurveyNode(survey, plan->righttree);
	if (IsA(plan, SubqueryScan))
		SurveyNode(survey, ((const SubqueryScan *) plan)->subplan);
	foreach (lc, children)
		SurveyNode(survey, lfirst(lc));
}

PlanSurvey
SurveyPlan(const PlannedStmt *stmt)
{
	PlanSurvey survey = {stmt, 0, false};
	const ListCell *lc;

	SurveyNode(&survey, stmt->planTree);
	foreach (lc, stmt->subplans)
		if (lfirst(lc))
			SurveyNode(&survey, lfirst(lc));
	return survey;
}
