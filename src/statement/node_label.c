/*
 * node_label.c
 *	  Labels plan nodes as EXPLAIN does, but without the suffixes such as "_1" that make aliases unique.
 *
 * We cannot call EXPLAIN's own code, because we need labels for plans that have not finished. That code ends each
 * node's current loop with InstrEndLoop, and calls into foreign data wrappers and custom scans.
 *
 * A label has up to three parts, from AddNodeType, AddIndex and AddTarget: "Index Scan", " using orders_pkey" and
 * " on orders o". The functions named "InShape" are for a Shape, the form of a plan that ignores aliases and which
 * partitions are read. The exported functions are documented in plan.h.
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/namespace.h"
#include "catalog/pg_namespace.h"
#include "nodes/extensible.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "statement/plan.h"

#define NAME(type, name) \
	{ \
		T_##type, name \
	}

/* The types of node that have a fixed name. AddJoinType completes the names of joins, as in "Hash Left Join". */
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

void
AppendToLabel(NodeLabel *label, const char *text)
{
	size_t length = text ? strlen(text) : 0;

	if (length > 0 && label->length + length < sizeof(label->text))
	{
		memcpy(label->text + label->length, text, length);
		label->length += (int) length;
	}
}

void
AppendIdentifier(NodeLabel *label, const char *before, const char *name)
{
	AppendToLabel(label, before);
	AppendToLabel(label, quote_identifier(name ? name : "?"));
}

/* Returns the word by which EXPLAIN names the operation of a ModifyTable or a ForeignScan. */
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
AddAggregate(NodeLabel *label, const Agg *agg)
{
	static const char *const strategies[] = {
		[AGG_PLAIN] = "", [AGG_SORTED] = "Group", [AGG_HASHED] = "Hash", [AGG_MIXED] = "Mixed"};

	AppendToLabel(label,
		DO_AGGSPLIT_SKIPFINAL(agg->aggsplit)	 ? "Partial "
			: DO_AGGSPLIT_COMBINE(agg->aggsplit) ? "Finalize "
												 : "");
	AppendToLabel(label, strategies[agg->aggstrategy]);
	AppendToLabel(label, "Aggregate");
}

static void
AddSetOperation(NodeLabel *label, const SetOp *operation)
{
	static const char *const commands[] = {[SETOPCMD_INTERSECT] = "Intersect",
		[SETOPCMD_INTERSECT_ALL] = "Intersect All",
		[SETOPCMD_EXCEPT] = "Except",
		[SETOPCMD_EXCEPT_ALL] = "Except All"};

	AppendToLabel(label, operation->strategy == SETOP_HASHED ? "HashSetOp " : "SetOp ");
	AppendToLabel(label, commands[operation->cmd]);
}

/* Appends " Join", " Left Join" or the like. As in EXPLAIN, an inner Nested Loop gets nothing. */
static void
AddJoinType(NodeLabel *label, const Join *join)
{
	static const char *const types[JOIN_UNIQUE_INNER + 1] = {[JOIN_LEFT] = "Left ",
		[JOIN_FULL] = "Full ",
		[JOIN_RIGHT] = "Right ",
		[JOIN_SEMI] = "Semi ",
		[JOIN_ANTI] = "Anti ",
		NEWER_JOIN_NAMES};

	if (IsA(join, NestLoop) && join->jointype == JOIN_INNER)
		return;
	AppendToLabel(label, " ");
	AppendToLabel(label, types[join->jointype]);
	AppendToLabel(label, "Join");
}

/* Appends the name of the type of a node, such as "Seq Scan" or "Partial HashAggregate". */
static void
AddNodeType(NodeLabel *label, const Plan *plan)
{
	for (int i = 0; i < (int) lengthof(node_names); i++)
		if (node_names[i].tag == nodeTag(plan))
			AppendToLabel(label, node_names[i].name);

	if (IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
		AddJoinType(label, (const Join *) plan);
	else if (IsA(plan, Agg))
		AddAggregate(label, (const Agg *) plan);
	else if (IsA(plan, SetOp))
		AddSetOperation(label, (const SetOp *) plan);
	else if (IsA(plan, ModifyTable))
		AppendToLabel(label, CommandName(((const ModifyTable *) plan)->operation));
	else if (IsA(plan, ForeignScan))
	{
		AppendToLabel(label, "Foreign ");
		AppendToLabel(label, CommandName(((const ForeignScan *) plan)->operation));
	}
	else if (IsA(plan, CustomScan))
	{
		AppendToLabel(label, "Custom Scan (");
		AppendToLabel(label, ((const CustomScan *) plan)->methods->CustomName);
		AppendToLabel(label, ")");
	}
}

/*
 * Appends "before" and an index's columns, as in " using (customer_id, day)". This gives the matching indexes of all
 * partitions the same label. Their parent index's name would do so too, but finding the parent takes a scan of the
 * catalog, whereas the planner has already loaded this index into the relation cache.
 */
static void
AddIndexColumns(NodeLabel *label, const char *before, Oid oid)
{
	Relation index = RelationIdGetRelation(oid);

	AppendToLabel(label, before);
	for (int i = 0; index && i < RelationGetNumberOfAttributes(index); i++)
		AppendIdentifier(label, i == 0 ? "(" : ", ", NameStr(TupleDescAttr(RelationGetDescr(index), i)->attname));
	AppendToLabel(label, index ? ")" : "?");
	if (index)
		RelationClose(index);
}

/* Appends the direction of an index scan, if that is backward, and the index's name or columns. */
static void
AddIndex(NodeLabel *label, const Plan *plan, bool is_of_partition)
{
	const char *before = IsA(plan, BitmapIndexScan) ? " on " : " using ";

	if ((IsA(plan, IndexScan) && ScanDirectionIsBackward(((const IndexScan *) plan)->indexorderdir)) ||
		(IsA(plan, IndexOnlyScan) && ScanDirectionIsBackward(((const IndexOnlyScan *) plan)->indexorderdir)))
		AppendToLabel(label, " Backward");
	if (is_of_partition)
		AddIndexColumns(label, before, ScannedIndex(plan));
	else
		AppendIdentifier(label, before, LookUpRelation(ScannedIndex(plan)).name);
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
		return LookUpRelation(target->relid).name;
	if (IsA(plan, TableFuncScan))
		return TableFunctionName(((const TableFuncScan *) plan)->tablefunc);
	return call && IsA(call, FuncExpr) ? get_func_name(((const FuncExpr *) call)->funcid) : target->ctename;
}

/*
 * Appends " on ", the name of what a node reads or writes, and any alias. The alias is left out of shape_length.
 * "schema" may be NULL.
 */
static void
AddTarget(NodeLabel *label, const Plan *plan, const RangeTblEntry *target, Oid partitioned_table, const char *schema)
{
	const char *object =
		OidIsValid(partitioned_table) ? LookUpRelation(partitioned_table).name : ObjectName(plan, target);
	const char *alias = target->rtekind == RTE_RELATION && !target->alias ? object : target->eref->aliasname;

	if (schema)
		AppendIdentifier(label, " on ", schema);
	AppendIdentifier(label, schema ? "." : " on ", object ? object : alias);
	if (object)
		label->shape_length = label->length;
	if (object && strcmp(object, alias) != 0)
		AppendIdentifier(label, " ", alias);
}

/* Returns the range table entry of what a node reads or writes, or NULL. */
static const RangeTblEntry *
FindTarget(const Plan *plan, const PlannedStmt *stmt)
{
	return ScannedRangeIndex(plan) > 0 ? rt_fetch(ScannedRangeIndex(plan), stmt->rtable) : NULL;
}

/* Writes a whole label, and returns the length of the leading part that names the type of the node. */
static int
WriteLabel(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table, const char *schema)
{
	int type_length;

	label->length = 0;
	AppendToLabel(label, plan->parallel_aware ? "Parallel " : NULL);
	AppendToLabel(label, plan->async_capable ? "Async " : NULL);
	AddNodeType(label, plan);
	type_length = label->length;
	if (OidIsValid(ScannedIndex(plan)))
		AddIndex(label, plan, OidIsValid(partitioned_table));
	label->shape_length = label->length;
	if (FindTarget(plan, stmt))
		AddTarget(label, plan, FindTarget(plan, stmt), partitioned_table, schema);
	label->text[label->length] = '\0';
	return type_length;
}

void
WriteNodeLabel(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt)
{
	WriteLabel(label, plan, stmt, InvalidOid, NULL);
}

Oid
FindRelation(const Plan *plan, const PlannedStmt *stmt)
{
	const RangeTblEntry *target = FindTarget(plan, stmt);

	return target && target->rtekind == RTE_RELATION ? target->relid : ScannedIndex(plan);
}

/* Returns the name of a schema, or NULL if labels leave it out. */
const char *
NameSchemaInShape(Oid schema)
{
	const char *name;

	if (!OidIsValid(schema) || schema == PG_CATALOG_NAMESPACE || isTempNamespace(schema))
		return NULL;

	/* The schema "public" is recognized by name, because it has another oid once it has been dropped and made again. */
	name = LookUpSchemaName(schema);
	return name && strcmp(name, "public") != 0 ? name : NULL;
}

NodeLabel *
LabelNodeInShape(const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table)
{
	NodeLabel *name = palloc(sizeof(NodeLabel));
	Oid relation = OidIsValid(partitioned_table) ? partitioned_table : FindRelation(plan, stmt);
	Oid schema = OidIsValid(relation) ? LookUpRelation(relation).schema : InvalidOid;
	int type_length = WriteLabel(name, plan, stmt, partitioned_table, NameSchemaInShape(schema));

	if (isTempNamespace(schema))
		name->shape_length = type_length;
	return name;
}

const char *
NameRelationInShape(Oid relation)
{
	RelationFacts facts = LookUpRelation(relation);

	return facts.name ? quote_qualified_identifier(NameSchemaInShape(facts.schema), facts.name) : NULL;
}

const char *
NameIndexInShape(Oid index, Oid partitioned_table)
{
	NodeLabel name = {.length = 0};

	if (!OidIsValid(partitioned_table))
		return NameRelationInShape(index);
	AppendToLabel(&name, NameRelationInShape(partitioned_table));
	AddIndexColumns(&name, " ", index);
	return pnstrdup(name.text, name.length);
}
