/*
 * node_rows.c
 *	  Describes plans and their nodes, and adds the rows for plan nodes to a profile.
 *
 * A profile is a "record", a tree of "rows"; see record.h. A node's row has a label, such as "Seq Scan on t", and may
 * have a "remark", which is shown beside the label.
 *
 * Making a node's label takes catalog lookups, which should not be repeated for each execution of a cached plan. So
 * what we learn is kept in a PlanInfo, in the plan's own memory context. A PlannedStmt has no field for our use, so a
 * hash table leads from its address to the PlanInfo.
 */
#include "postgres.h"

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
static PlanInfo *latest; /* the last result of GetPlanInfo, or NULL */

/* Removes a plan from the hash table when its memory is freed, because another plan may then get the same address. */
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

/* Returns the SubPlan whose top node this is, or NULL if it is not the top of an InitPlan or SubPlan of its parent. */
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

/*
 * Sets a node's remark, if it needs one. That begins with the name of the subplan that the node is the top of, or with
 * the name of the partitioned table if it scans a partition under an Append or Merge Append. The columns of a scan's
 * filter follow, as in "orders; filter on paid".
 */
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
		AppendIdentifier(&remark, NULL, LookUpRelation(table).name);
	AppendFilterColumns(&remark, info->plan, plan->survey.stmt);
	if (remark.length == 0)
		return;
	info->is_partition = OidIsValid(table);
	info->remark = RetainLabel(MakeLabel(NULL, remark.text, remark.length));
}

/* Sets a node's label and relation. */
static pg_noinline void
DescribeNode(NodeInfo *info, const PlannedStmt *stmt)
{
	NodeLabel label;

	WriteNodeLabel(&label, info->plan, stmt);
	info->relation = FindRelation(info->plan, stmt);
	info->label = RetainLabel(MakeLabel(NULL, label.text, label.length));
}

/* Does the node read all of its input, even if its parent fetches only one tuple? */
static bool
ReadsAll(const Plan *plan)
{
	if (IsA(plan, Agg))
		return ((const Agg *) plan)->aggstrategy == AGG_PLAIN || ((const Agg *) plan)->aggstrategy == AGG_HASHED;
	return IsA(plan, Sort) || IsA(plan, Hash) || IsA(plan, BitmapHeapScan);
}

/* Can "parent" stop fetching before the last tuple of "child", even if "parent" itself is read to its end? */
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
		/* A parallel worker may have to load a table that core does not. That must not count as a node's buffers. */
		BufferUsage usage = pgBufferUsage;

		DescribeNode(info, plan->survey.stmt);
		DescribeRemark(info, plan, timed);
		pgBufferUsage = usage;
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
