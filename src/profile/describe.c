/*
 * describe.c
 *	  Labels nodes and triggers as EXPLAIN does, without the suffixes that make aliases unique.
 *
 * EXPLAIN's own code cannot be run on an unfinished plan: it ends loops, and
 * calls into other modules.
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/namespace.h"
#include "nodes/extensible.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "profile/describe.h"
#include "profile/plans.h"

#define NAME(type, name) \
	{ \
		T_##type, name \
	}

static const struct
{
	NodeTag tag;
	const char *name;
} node_names[] = {NAME(IndexScan, "Index Scan"), NAME(SeqScan, "Seq Scan"), NAME(Result, "Result"),
	NAME(IndexOnlyScan, "Index Only Scan"), NAME(Limit, "Limit"), NAME(Sort, "Sort"), NAME(Hash, "Hash"),
	NAME(NestLoop, "Nested Loop"), NAME(MergeJoin, "Merge"), NAME(HashJoin, "Hash"), NAME(Append, "Append"),
	NAME(BitmapIndexScan, "Bitmap Index Scan"), NAME(BitmapHeapScan, "Bitmap Heap Scan"), NAME(BitmapAnd, "BitmapAnd"),
	NAME(BitmapOr, "BitmapOr"), NAME(ProjectSet, "ProjectSet"), NAME(MergeAppend, "Merge Append"),
	NAME(RecursiveUnion, "Recursive Union"), NAME(SampleScan, "Sample Scan"), NAME(Gather, "Gather"),
	NAME(GatherMerge, "Gather Merge"), NAME(TidScan, "Tid Scan"), NAME(TidRangeScan, "Tid Range Scan"),
	NAME(SubqueryScan, "Subquery Scan"), NAME(FunctionScan, "Function Scan"),
	NAME(TableFuncScan, "Table Function Scan"), NAME(ValuesScan, "Values Scan"), NAME(CteScan, "CTE Scan"),
	NAME(NamedTuplestoreScan, "Named Tuplestore Scan"), NAME(WorkTableScan, "WorkTable Scan"),
	NAME(Material, "Materialize"), NAME(Memoize, "Memoize"), NAME(IncrementalSort, "Incremental Sort"),
	NAME(Group, "Group"), NAME(WindowAgg, "WindowAgg"), NAME(Unique, "Unique"), NAME(LockRows, "LockRows")};

/* Takes a text whole or not at all, so that no character is split. */
static void
Add(NodeName *label, const char *text)
{
	size_t length = text ? strlen(text) : 0;

	if (length > 0 && label->length + length < sizeof(label->text))
	{
		memcpy(label->text + label->length, text, length);
		label->length += (int) length;
	}
}

static void
AddName(NodeName *label, const char *before, const char *name)
{
	Add(label, before);
	Add(label, quote_identifier(name ? name : "?"));
}

static const char *
CommandName(CmdType command)
{
	if (command == CMD_SELECT)
		return "Scan";
	return command == CMD_INSERT ? "Insert"
		: command == CMD_UPDATE	 ? "Update"
		: command == CMD_DELETE	 ? "Delete"
								 : "Merge";
}

static void
AddAggregate(NodeName *label, const Agg *agg)
{
	static const char *const strategies[] = {
		[AGG_PLAIN] = "", [AGG_SORTED] = "Group", [AGG_HASHED] = "Hash", [AGG_MIXED] = "Mixed"};

	Add(label,
		DO_AGGSPLIT_SKIPFINAL(agg->aggsplit)	 ? "Partial "
			: DO_AGGSPLIT_COMBINE(agg->aggsplit) ? "Finalize "
												 : "");
	Add(label, strategies[agg->aggstrategy]);
	Add(label, "Aggregate");
}

static void
AddSetOperation(NodeName *label, const SetOp *operation)
{
	static const char *const commands[] = {[SETOPCMD_INTERSECT] = "Intersect",
		[SETOPCMD_INTERSECT_ALL] = "Intersect All",
		[SETOPCMD_EXCEPT] = "Except",
		[SETOPCMD_EXCEPT_ALL] = "Except All"};

	Add(label, operation->strategy == SETOP_HASHED ? "HashSetOp " : "SetOp ");
	Add(label, commands[operation->cmd]);
}

static void
AddJoinType(NodeName *label, const Join *join)
{
	static const char *const types[JOIN_UNIQUE_INNER + 1] = {[JOIN_LEFT] = "Left ",
		[JOIN_FULL] = "Full ",
		[JOIN_RIGHT] = "Right ",
		[JOIN_SEMI] = "Semi ",
		[JOIN_ANTI] = "Anti ",
		NEWER_JOIN_NAMES};

	if (IsA(join, NestLoop) && join->jointype == JOIN_INNER)
		return;
	Add(label, " ");
	Add(label, types[join->jointype]);
	Add(label, "Join");
}

static void
AddNodeType(NodeName *label, const Plan *plan)
{
	for (int i = 0; i < (int) lengthof(node_names); i++)
		if (node_names[i].tag == nodeTag(plan))
			Add(label, node_names[i].name);

	if (IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
		AddJoinType(label, (const Join *) plan);
	else if (IsA(plan, Agg))
		AddAggregate(label, (const Agg *) plan);
	else if (IsA(plan, SetOp))
		AddSetOperation(label, (const SetOp *) plan);
	else if (IsA(plan, ModifyTable))
		Add(label, CommandName(((const ModifyTable *) plan)->operation));
	else if (IsA(plan, ForeignScan))
	{
		Add(label, "Foreign ");
		Add(label, CommandName(((const ForeignScan *) plan)->operation));
	}
	else if (IsA(plan, CustomScan))
	{
		Add(label, "Custom Scan (");
		Add(label, ((const CustomScan *) plan)->methods->CustomName);
		Add(label, ")");
	}
}

/* Finding a partition's index's parent would take a scan of the catalog. The planner has had this one open. */
static void
AddIndexColumns(NodeName *label, const char *before, Oid oid)
{
	Relation index = RelationIdGetRelation(oid);

	Add(label, before);
	for (int i = 0; index && i < RelationGetNumberOfAttributes(index); i++)
		AddName(label, i == 0 ? "(" : ", ", NameStr(TupleDescAttr(RelationGetDescr(index), i)->attname));
	Add(label, index ? ")" : "?");
	if (index)
		RelationClose(index);
}

static void
AddIndex(NodeName *label, const Plan *plan, bool is_of_partition)
{
	const char *before = IsA(plan, BitmapIndexScan) ? " on " : " using ";

	if ((IsA(plan, IndexScan) && ScanDirectionIsBackward(((const IndexScan *) plan)->indexorderdir)) ||
		(IsA(plan, IndexOnlyScan) && ScanDirectionIsBackward(((const IndexOnlyScan *) plan)->indexorderdir)))
		Add(label, " Backward");
	if (is_of_partition)
		AddIndexColumns(label, before, ScannedIndex(plan));
	else
		AddName(label, before, get_rel_name(ScannedIndex(plan)));
}

/* Returns the name of what a node reads or writes, or NULL if that has only an alias. */
static const char *
ObjectName(const Plan *plan, const RangeTblEntry *target)
{
	const List *functions = IsA(plan, FunctionScan) ? ((const FunctionScan *) plan)->functions : NIL;
	const Node *call = list_length(functions) == 1 ? ((RangeTblFunction *) linitial(functions))->funcexpr : NULL;

	if (IsA(plan, SubqueryScan))
		return NULL;
	if (target->rtekind == RTE_RELATION)
		return get_rel_name(target->relid);
	if (IsA(plan, TableFuncScan))
		return TableFunctionName(((const TableFuncScan *) plan)->tablefunc);
	return call && IsA(call, FuncExpr) ? get_func_name(((const FuncExpr *) call)->funcid) : target->ctename;
}

static void
AddTarget(NodeName *label, const Plan *plan, const RangeTblEntry *target, Oid partitioned_table)
{
	const char *object = OidIsValid(partitioned_table) ? get_rel_name(partitioned_table) : ObjectName(plan, target);
	const char *alias = target->rtekind == RTE_RELATION && !target->alias ? object : target->eref->aliasname;

	AddName(label, " on ", object ? object : alias);
	if (object)
		label->shape_length = label->length;
	if (object && strcmp(object, alias) != 0)
		AddName(label, " ", alias);
}

static const RangeTblEntry *
FindTarget(const Plan *plan, const PlannedStmt *stmt)
{
	return ScannedRangeIndex(plan) > 0 ? rt_fetch(ScannedRangeIndex(plan), stmt->rtable) : NULL;
}

/* Returns the length of the part that says what type of node it is. */
static int
NameNode(NodeName *label, const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table)
{
	int type_length;

	label->length = 0;
	Add(label, plan->parallel_aware ? "Parallel " : NULL);
	Add(label, plan->async_capable ? "Async " : NULL);
	AddNodeType(label, plan);
	type_length = label->length;
	if (OidIsValid(ScannedIndex(plan)))
		AddIndex(label, plan, OidIsValid(partitioned_table));
	label->shape_length = label->length;
	if (FindTarget(plan, stmt))
		AddTarget(label, plan, FindTarget(plan, stmt), partitioned_table);
	label->text[label->length] = '\0';
	return type_length;
}

static Oid
FindRelation(const Plan *plan, const PlannedStmt *stmt)
{
	const RangeTblEntry *target = FindTarget(plan, stmt);

	return target && target->rtekind == RTE_RELATION ? target->relid : ScannedIndex(plan);
}

NodeName *
NameNodeInShape(const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table)
{
	NodeName *name = palloc(sizeof(NodeName));
	int type_length = NameNode(name, plan, stmt, partitioned_table);
	Oid relation = OidIsValid(partitioned_table) ? partitioned_table : FindRelation(plan, stmt);

	if (OidIsValid(relation) && isTempNamespace(get_rel_namespace(relation)))
		name->shape_length = type_length;
	return name;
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
	const SubPlan *subplan = timed->is_on_demand ? FindSubplan(timed) : NULL;
	bool is_appended = parent && (IsA(parent, AppendState) || IsA(parent, MergeAppendState));
	Oid table = is_appended && subplan == NULL ? FindPartitionedTable(plan, info->plan) : InvalidOid;
	NodeName remark;

	remark.length = 0;
	if (subplan)
	{
		Add(&remark, SubplanPrefix(subplan));
		Add(&remark, subplan->plan_name);
	}
	else if (OidIsValid(table))
		AddName(&remark, NULL, get_rel_name(table));
	else
		return;
	info->is_partition = OidIsValid(table);
	info->remark = RetainLabel(MakeLabel(NULL, remark.text, remark.length));
}

static pg_noinline void
DescribeNode(NodeInfo *info, const PlannedStmt *stmt)
{
	NodeName label;

	NameNode(&label, info->plan, stmt, InvalidOid);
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
		DescribeNode(info, plan->stmt);
		DescribeRemark(info, plan, timed);
	}
	row = AddRow(record, parent, info->key, ROW_NODE, info->label);
	if (row == record->overflow)
		return row;
	row->facts.node = timed->id;
	row->facts.relation = info->relation;
	row->facts.is_optional = !timed->is_in_tree;
	row->facts.is_partition = info->is_partition;
	row->facts.reads_all = ReadsAll(info->plan);
	row->facts.may_be_cut = timed->is_on_demand || (timed->parent && MayCut(timed->parent->node->plan, info->plan));
	row->plan_rows = timed->plan_rows;
	SetRemark(record, row, info->remark);
	return row;
}

static pg_noinline Row *
AddTriggerRow(Record *record, const Row *parent, uint64 key, const Trigger *trigger, Relation relation)
{
	const char *constraint = OidIsValid(trigger->tgconstraint) ? get_constraint_name(trigger->tgconstraint) : NULL;
	NodeName draft = {.length = 0};
	Row *row;

	Add(&draft, constraint ? "Trigger for constraint " : "Trigger ");
	Add(&draft, constraint ? constraint : trigger->tgname);
	draft.text[draft.length] = '\0';
	row = EnsureRowOfRole(record, parent, key, ROW_TRIGGER, InvalidOid, draft.text);
	if (row == record->overflow)
		return row;

	draft.length = 0;
	AddName(&draft, "on ", RelationGetRelationName(relation));
	row->facts.relation = RelationGetRelid(relation);
	SetRemark(record, row, MakeLabel(record->context, draft.text, draft.length));
	return row;
}

Row *
EnsureTriggerRow(Record *record, const Row *parent, const Trigger *trigger, Relation relation)
{
	uint64 key = MixKey(T_TriggerData, trigger->tgoid);
	Row *row = FindRow(record, parent, key);

	return row ? row : AddTriggerRow(record, parent, key, trigger, relation);
}
