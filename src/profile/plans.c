/*
 * plans.c
 *	  Walks a Plan tree, for which core has no walker, and keeps what it found for as long as the plan lasts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pathnodes.h"
#include "parser/parsetree.h"
#include "utils/memutils.h"

#include "profile/plans.h"

/* Planners number nodes densely. A larger id is some module's invention. */
#define MAX_NODE_ID (1 << 20)

typedef struct PlanEntry
{
	const PlannedStmt *stmt;
	PlanInfo *info;
	char status;
} PlanEntry;

#define SH_PREFIX plantable
#define SH_ELEMENT_TYPE PlanEntry
#define SH_KEY_TYPE const PlannedStmt *
#define SH_KEY stmt
#define SH_HASH_KEY(table, key) ((uint32) MixKey((uintptr_t) (key), 0))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static plantable_hash *plans;
static PlanInfo *latest;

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
static uint64
PlanNodeKey(const PlannedStmt *stmt, const Plan *plan)
{
	Index scanned = ScannedRangeIndex(plan);
	Oid relation = scanned > 0 ? rt_fetch(scanned, stmt->rtable)->relid : InvalidOid;
	uint64 kind = (uint64) nodeTag(plan) << 16 | PlanVariant(plan) << 1 | plan->parallel_aware;

	return MixKey(MixKey(kind << 32 | (uint32) plan->plan_node_id, 0), (uint64) relation << 32 | ScannedIndex(plan));
}

const List *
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
SurveyNode(PlanInfo *info, const Plan *plan)
{
	const List *children = ListedChildren(plan);
	const ListCell *lc;

	check_stack_depth();
	info->shape = MixKey(info->shape, PlanNodeKey(info->stmt, plan));
	info->has_custom_scan |= IsA(plan, CustomScan);
	if ((uint32) plan->plan_node_id < MAX_NODE_ID)
		info->id_limit = Max(info->id_limit, (uint32) plan->plan_node_id + 1);

	if (plan->lefttree)
		SurveyNode(info, plan->lefttree);
	if (plan->righttree)
		SurveyNode(info, plan->righttree);
	if (IsA(plan, SubqueryScan))
		SurveyNode(info, ((const SubqueryScan *) plan)->subplan);
	foreach (lc, children)
		SurveyNode(info, lfirst(lc));
}

PlanInfo
SurveyPlan(const PlannedStmt *stmt)
{
	PlanInfo info = {.stmt = stmt};
	const ListCell *lc;

	SurveyNode(&info, stmt->planTree);
	foreach (lc, stmt->subplans)
		if (lfirst(lc))
			SurveyNode(&info, lfirst(lc));
	return info;
}

uint64
HashPlanShape(const PlannedStmt *stmt)
{
	return SurveyPlan(stmt).shape;
}

/* Runs when the plan's memory goes, after which another plan may have its address. */
static void
ForgetPlan(void *argument)
{
	PlanInfo *info = argument;

	latest = NULL;
	plantable_delete(plans, info->stmt);
	ReleaseLabel(info->text);
	for (uint32 id = 0; id < info->id_limit; id++)
	{
		ReleaseLabel(info->nodes[id] ? info->nodes[id]->label : NULL);
		ReleaseLabel(info->nodes[id] ? info->nodes[id]->remark : NULL);
	}
}

static pg_noinline PlanInfo *
AddPlanInfo(const PlannedStmt *stmt)
{
	MemoryContext context = GetMemoryChunkContext((void *) stmt);
	PlanInfo survey = SurveyPlan(stmt);
	PlanInfo *info = MemoryContextAllocZero(context, sizeof(PlanInfo) + survey.id_limit * sizeof(NodeInfo *));
	bool found;

	*info = survey;
	info->nodes = (NodeInfo **) (info + 1);
	info->on_free = (MemoryContextCallback){ForgetPlan, info};
	if (plans == NULL)
		plans = plantable_create(TopMemoryContext, 16, NULL);
	plantable_insert(plans, stmt, &found)->info = info;
	MemoryContextRegisterResetCallback(context, &info->on_free);
	return info;
}

PlanInfo *
GetPlanInfo(const PlannedStmt *stmt)
{
	const PlanEntry *entry;

	if (latest && latest->stmt == stmt)
		return latest;
	entry = plans ? plantable_lookup(plans, stmt) : NULL;
	return latest = entry ? entry->info : AddPlanInfo(stmt);
}

/* Returns NULL for a node that is not the planner's. */
NodeInfo *
GetNodeInfo(PlanInfo *info, const Plan *plan)
{
	uint32 id = (uint32) plan->plan_node_id;

	if (id < info->id_limit && info->nodes[id] == NULL)
	{
		info->nodes[id] = MemoryContextAllocZero(GetMemoryChunkContext(info), sizeof(NodeInfo));
		info->nodes[id]->plan = plan;
		info->nodes[id]->key = PlanNodeKey(info->stmt, plan);
	}
	return FindNodeInfo(info, plan);
}

/* For a child of an Append. Returns the table that the query names, if the child reads a partition of that. */
Oid
FindPartitionedTable(PlanInfo *info, const Plan *plan)
{
	const List *rtable = info->stmt->rtable;
	Oid table = InvalidOid;
	Index scanned;
	const ListCell *lc;

	if (info->parents == NULL)
	{
		info->parents = MemoryContextAllocZero(GetMemoryChunkContext(info), (list_length(rtable) + 1) * sizeof(Index));
		foreach (lc, info->stmt->appendRelations)
		{
			const AppendRelInfo *link = lfirst(lc);

			if (link->parent_relid < link->child_relid && link->child_relid <= (Index) list_length(rtable))
				info->parents[link->child_relid] = link->parent_relid;
		}
	}
	while (plan->lefttree && ScannedRangeIndex(plan) == 0)
		plan = plan->lefttree;
	scanned = IsA(plan, BitmapIndexScan) ? ((const Scan *) plan)->scanrelid : ScannedRangeIndex(plan);
	for (Index above = info->parents[scanned]; above != 0; above = info->parents[above])
		if (rt_fetch(above, rtable)->rtekind == RTE_RELATION)
			table = rt_fetch(above, rtable)->relid;
	return table;
}
