/*
 * node_rows.c
 *	  Walks a Plan tree, for which core has no walker, and keeps what it found for as long as the plan lasts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/pathnodes.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "profile/profile.h"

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

/* Runs when the plan's memory goes, after which another plan may have its address. */
static void
ForgetPlan(void *argument)
{
	PlanInfo *info = argument;

	latest = NULL;
	plantable_delete(plans, info->survey.stmt);
	ReleaseLabel(info->text);
	for (uint32 id = 0; id < info->survey.id_limit; id++)
	{
		ReleaseLabel(info->nodes[id] ? info->nodes[id]->label : NULL);
		ReleaseLabel(info->nodes[id] ? info->nodes[id]->remark : NULL);
	}
}

static pg_noinline PlanInfo *
AddPlanInfo(const PlannedStmt *stmt)
{
	MemoryContext context = GetMemoryChunkContext((void *) stmt);
	PlanSurvey survey = SurveyPlan(stmt);
	PlanInfo *info = MemoryContextAllocZero(context, sizeof(PlanInfo) + survey.id_limit * sizeof(NodeInfo *));
	bool found;

	info->survey = survey;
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

	if (latest && latest->survey.stmt == stmt)
		return latest;
	entry = plans ? plantable_lookup(plans, stmt) : NULL;
	return latest = entry ? entry->info : AddPlanInfo(stmt);
}

/* Returns NULL for a node that is not the planner's. */
NodeInfo *
GetNodeInfo(PlanInfo *info, const Plan *plan)
{
	uint32 id = (uint32) plan->plan_node_id;

	if (id < info->survey.id_limit && info->nodes[id] == NULL)
	{
		info->nodes[id] = MemoryContextAllocZero(GetMemoryChunkContext(info), sizeof(NodeInfo));
		info->nodes[id]->plan = plan;
		info->nodes[id]->key = PlanNodeKey(info->survey.stmt, plan);
	}
	return FindNodeInfo(info, plan);
}

static const SubPlan *
FindSubplan(const TimedNode *timed)
{
	const PlanState *parent = timed->parent ? timed->parent->node : NULL;
	const List *lists[] = {parent ? parent->initPlan : NIL, parent ? parent->subPlan : NIL};
	const ListCell *lc;

	for (int i = 0; i < (int) lengthof(lists); i++)
		foreach (lc, lists[i])
			if (((SubPlanState *) lfirst(lc))->planstate == timed->node)
				return ((SubPlanState *) lfirst(lc))->subplan;
	return NULL;
}

static void
DescribeRemark(NodeInfo *info, PlanInfo *plan, const TimedNode *timed)
{
	const PlanState *parent = timed->parent ? timed->parent->node : NULL;
	const SubPlan *subplan = timed->has_dynamic_caller ? FindSubplan(timed) : NULL;
	bool is_appended = parent && (IsA(parent, AppendState) || IsA(parent, MergeAppendState));
	Oid table = is_appended && subplan == NULL ? FindPartitionedTable(&plan->survey, info->plan) : InvalidOid;
	NodeLabel remark;

	remark.length = 0;
	if (subplan)
	{
		AppendToLabel(&remark, SubplanPrefix(subplan));
		AppendToLabel(&remark, subplan->plan_name);
	}
	else if (OidIsValid(table))
		AppendIdentifier(&remark, NULL, get_rel_name(table));
	else
		return;
	info->is_partition = OidIsValid(table);
	info->remark = RetainLabel(MakeLabel(NULL, remark.text, remark.length));
}

static pg_noinline void
DescribeNode(NodeInfo *info, const PlannedStmt *stmt)
{
	NodeLabel label;

	WriteNodeLabel(&label, info->plan, stmt, InvalidOid);
	info->relation = FindRelation(info->plan, stmt);
	info->label = RetainLabel(MakeLabel(NULL, label.text, label.length));
}

static bool
ReadsAll(const Plan *plan)
{
	if (IsA(plan, Agg))
		return ((const Agg *) plan)->aggstrategy == AGG_PLAIN || ((const Agg *) plan)->aggstrategy == AGG_HASHED;
	return IsA(plan, Sort) || IsA(plan, Hash) || IsA(plan, BitmapHeapScan);
}

/* Can a parent that runs to its own end leave rows of this child unread? */
static bool
MayCut(const Plan *parent, const Plan *child)
{
	if (IsA(parent, NestLoop) && child == parent->righttree)
	{
		const Join *join = (const Join *) parent;

		return join->inner_unique || join->jointype == JOIN_SEMI || join->jointype == JOIN_ANTI;
	}
	return IsA(parent, Limit) || IsA(parent, MergeJoin) || IsA(parent, WindowAgg) || IsA(parent, CustomScan);
}

Row *
AddNodeRow(Record *record, const Row *parent, NodeInfo *info, PlanInfo *plan, const TimedNode *timed)
{
	Row *row;

	if (info->label == NULL)
	{
		DescribeNode(info, plan->survey.stmt);
		DescribeRemark(info, plan, timed);
	}
	row = AddRow(record, parent, info->key, ROW_NODE, info->label);
	if (row == record->overflow)
		return row;
	row->facts.node = timed->id;
	row->facts.node_class = ClassOfNode(info->plan);
	row->facts.relation = info->relation;
	row->facts.is_optional = !timed->is_in_tree;
	row->facts.is_partition = info->is_partition;
	row->facts.reads_all = ReadsAll(info->plan);
	row->facts.may_be_cut =
		timed->has_dynamic_caller || (timed->parent && MayCut(timed->parent->node->plan, info->plan));
	row->plan_rows = timed->plan_rows;
	SetRemark(record, row, info->remark);
	return row;
}
