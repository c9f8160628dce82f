/*
 * shape.c
 *	  Reduces a plan to its shape: the tree of rows that the history shows for the plan, and an id for that tree.
 *
 * Each node gets a key, which is a hash of its parent's key, its place among its siblings, and its label without any
 * alias. Nodes with the same key are shown as one row. The id is the sum of the rows' keys, so it does not depend on
 * the order in which the rows are found.
 *
 * A statement should keep its id whichever partitions it reads. So all partitions of a table are labelled with that
 * table's name, and have the same place. Also, the planner leaves out an Append that has only one child. So an Append
 * of partitions does not count toward the id, and its row is shown as a sibling of its children:
 *
 *	  plan                               shape
 *	  Aggregate                          Aggregate
 *	    Append                             Append
 *	      Seq Scan on orders_2023          Seq Scan on orders (its partitions)
 *	      Seq Scan on orders_2024
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "nodes/pathnodes.h"
#include "parser/parsetree.h"

#include "statement/plan.h"

/* All subplans have this one place, because a subplan's number can depend on how many partitions are read. */
#define SUBPLAN_PLACE (-1)

/* What every temporary table adds to Shape.tables, whatever its name. */
#define TEMPORARY_TABLE_HASH UINT64CONST(0x9E3779B97F4A7C15)

/* A key that the walk has met, and its row, which may be OVERFLOW_ROW. */
typedef struct KnownKey
{
	uint64 key;
	uint8 row;
	char status;
} KnownKey;

#define SH_PREFIX keys
#define SH_ELEMENT_TYPE KnownKey
#define SH_KEY_TYPE uint64
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) ((key) >> 32))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* The state of one call of BuildShape. */
typedef struct Walk
{
	Shape *shape;
	PlanSurvey *survey;
	bool *is_subplan_done; /* by plan_id */
	keys_hash *keys;
} Walk;

/* Where in the shape a node is to be attached. */
typedef struct Parent
{
	Walk *walk;
	uint64 key; /* of the parent row; 0 at the top */
	uint8 row;	/* the parent row; PLAN_ROW at the top */
	int place;	/* of the node among its siblings: a ChildRole, a higher number in a list, or SUBPLAN_PLACE */
	int listed; /* how many children from a list WalkChild has given a place of their own */
} Parent;

static void WalkNode(Parent parent, const Plan *plan, const char *remark);

/* Returns the table that a LockRows locks, if that is only one; otherwise InvalidOid. */
static Oid
FindLockedTable(const PlannedStmt *stmt, const LockRows *plan)
{
	Index locked = 0;
	const ListCell *lc;

	foreach (lc, plan->rowMarks)
	{
		const PlanRowMark *mark = lfirst(lc);

		/* A partition's prti is the index of its parent, so all partitions count as one table. */
		if (!RowMarkRequiresRowShareLock(mark->markType) || mark->prti == locked)
			continue;
		if (locked != 0)
			return InvalidOid;
		locked = mark->prti;
	}
	return locked != 0 ? rt_fetch(locked, stmt->rtable)->relid : InvalidOid;
}

static void
AppendString(StringInfo strings, const char *string)
{
	appendStringInfoString(strings, string ? string : "");
	appendStringInfoChar(strings, '\0');
}

/* Appends the names of the table that a node reads, writes or locks, and of the index that it reads. */
static void
AppendObjectNames(StringInfo strings, const PlannedStmt *stmt, const Plan *plan, Oid partitioned_table)
{
	Oid index = ScannedIndex(plan);
	Oid table = partitioned_table;

	if (IsA(plan, LockRows))
		table = FindLockedTable(stmt, (const LockRows *) plan);
	else if (!OidIsValid(table))
		table = IsA(plan, BitmapIndexScan) ? LookUpRelation(index).table : FindRelation(plan, stmt);
	AppendString(strings, OidIsValid(table) ? NameRelationInShape(table) : NULL);
	AppendString(strings, OidIsValid(index) ? NameIndexInShape(index, partitioned_table) : NULL);
}

/* Appends a node's remark, such as "SubPlan 1" or nothing, and after it the columns that the node filters on. */
static void
AppendRemark(StringInfo strings, const PlannedStmt *stmt, const Plan *plan, const char *remark)
{
	NodeLabel whole = {.length = 0};

	AppendToLabel(&whole, remark);
	AppendFilterColumns(&whole, plan, stmt);
	appendBinaryStringInfo(strings, whole.text, whole.length);
	appendStringInfoChar(strings, '\0');
}

/* What a node's row is made of. */
typedef struct RowDraft
{
	uint64 key;
	const Plan *plan;
	Oid partitioned_table;
	const NodeLabel *name;
	const char *remark;
	bool is_part_of_id;
} RowDraft;

/*
 * Returns the index of the row with the draft's key, and adds the row if it is new. Returns OVERFLOW_ROW if the shape
 * has no room for the row, or had none for its parent. With is_part_of_id, a new key is added to the shape's id even
 * then.
 */
static uint8
EnsureShapeRow(Parent parent, RowDraft draft)
{
	Shape *shape = parent.walk->shape;
	int label = shape->labels.len;
	bool is_known;
	KnownKey *known = keys_insert(parent.walk->keys, draft.key, &is_known);

	if (is_known)
		return known->row;
	known->row = OVERFLOW_ROW;
	if (draft.is_part_of_id)
		shape->id = (int64) ((uint64) shape->id + draft.key);
	if (shape->row_count == MAX_SHAPE_ROWS || parent.row == OVERFLOW_ROW)
		return OVERFLOW_ROW;

	AppendString(&shape->labels, draft.name->text);
	AppendRemark(&shape->labels, parent.walk->survey->stmt, draft.plan, draft.remark);
	AppendObjectNames(&shape->labels, parent.walk->survey->stmt, draft.plan, draft.partitioned_table);
	if (shape->labels.len > MAX_SHAPE_LABEL_BYTES)
	{
		shape->labels.len = label;
		return OVERFLOW_ROW;
	}
	Assert(parent.row == PLAN_ROW || parent.row < shape->row_count);
	shape->rows[shape->row_count] = (ShapeRow){draft.key, label, parent.row, ClassOfNode(draft.plan)};
	known->row = shape->row_count++;
	return known->row;
}

static bool
ReadsPartition(const Walk *walk, const Plan *plan)
{
	return OidIsValid(FindPartitionedTable(walk->survey, plan));
}

typedef struct PartitionCount
{
	const Walk *walk;
	int children;
	int partitions;
} PartitionCount;

/* A PlanVisitor that counts a child in the PartitionCount in "context". */
static void
CountPartition(const Plan *child, ChildRole role, void *context)
{
	PartitionCount *count = context;

	count->children++;
	count->partitions += ReadsPartition(count->walk, child);
}

/* Is this an Append or a Merge Append, all of whose children read partitions? */
static bool
AppendsPartitions(const Walk *walk, const Plan *plan)
{
	PartitionCount count = {walk};

	if (IsA(plan, Append) || IsA(plan, MergeAppend))
		WalkPlanChildren(plan, CountPartition, &count);
	return count.children > 0 && count.partitions == count.children;
}

/* Adds the subplan with this plan_id to the shape, unless it has been added already or the planner has dropped it. */
static void
WalkSubplan(Parent parent, int id, const char *remark)
{
	const Plan *plan = list_nth(parent.walk->survey->stmt->subplans, id - 1);

	if (plan == NULL || parent.walk->is_subplan_done[id])
		return;
	parent.walk->is_subplan_done[id] = true;
	parent.place = SUBPLAN_PLACE;
	WalkNode(parent, plan, remark);
}

/* An expression walker that adds each subplan in an expression to the shape. */
static bool
WalkSubplansIn(Node *expression, void *parent)
{
	const SubPlan *subplan = (const SubPlan *) expression;

	if (expression == NULL)
		return false;
	if (IsA(expression, SubPlan))
		WalkSubplan(*(Parent *) parent, subplan->plan_id, psprintf("%s%s", SubplanPrefix(subplan), subplan->plan_name));
	return expression_tree_walker(expression, WalkSubplansIn, parent);
}

/*
 * Adds a node's subplans to the shape. Only the expressions that most often have subplans are searched. BuildShape adds
 * any other subplan at the end, as a sibling of the plan's top node.
 */
static void
WalkSubplans(Parent parent, const Plan *plan)
{
	WalkSubplansIn((Node *) plan->initPlan, &parent);
	WalkSubplansIn((Node *) plan->targetlist, &parent);
	WalkSubplansIn((Node *) plan->qual, &parent);
	if (IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
		WalkSubplansIn((Node *) ((const Join *) plan)->joinqual, &parent);
}

/*
 * A PlanVisitor that chooses the place of a child, and adds the child to the shape. "context" is a Parent. The
 * children of an Append that read partitions all get the same place, so that pruning some does not change the shape.
 */
static void
WalkChild(const Plan *child, ChildRole role, void *context)
{
	Parent *parent = context;
	int place = role;

	if (role == CHILD_LISTED)
		place = ReadsPartition(parent->walk, child) ? parent->place : CHILD_LISTED + ++parent->listed;
	WalkNode((Parent){parent->walk, parent->key, parent->row, place}, child, "");
}

/* Adds a node, its subplans and its children to the shape. "remark" is shown after the label, and may be empty. */
static void
WalkNode(Parent parent, const Plan *plan, const char *remark)
{
	Shape *shape = parent.walk->shape;
	Oid table = ScannedRangeIndex(plan) > 0 || IsA(plan, BitmapIndexScan)
		? FindPartitionedTable(parent.walk->survey, plan)
		: InvalidOid;
	bool appends_partitions = AppendsPartitions(parent.walk, plan);
	NodeLabel *name = LabelNodeInShape(plan, parent.walk->survey->stmt, table);
	uint64 key =
		MixKey(MixKey(parent.key, parent.place), HashStatement((StatementText){name->text, name->shape_length}));
	uint8 row = EnsureShapeRow(
		parent, (RowDraft){key, plan, table, name, OidIsValid(table) ? "its partitions" : remark, !appends_partitions});

	check_stack_depth();
	pfree(name);
	if ((uint32) plan->plan_node_id < (uint32) shape->node_count)
		shape->node_rows[plan->plan_node_id] = row;

	/* An Append of partitions passes its own parent and place on to its children. */
	if (!appends_partitions)
		parent = (Parent){parent.walk, key, row, 0};
	if (parent.walk->survey->stmt->subplans != NIL)
		WalkSubplans(parent, plan);
	WalkPlanChildren(plan, WalkChild, &parent);
}

/*
 * Returns the oids of the tables in a plan's range table, without the partitions and inheritance children that the
 * planner has added. Each is listed once, because the planner repeats entries for some plans only, such as one that
 * gets min() from an index. Views are left out, and the tables behind them count.
 */
static List *
ListTables(const PlannedStmt *stmt)
{
	Index count = list_length(stmt->rtable);
	bool *is_child = palloc0((count + 1) * sizeof(bool));
	List *tables = NIL;
	const ListCell *lc;

	foreach (lc, stmt->appendRelations)
	{
		const AppendRelInfo *link = lfirst(lc);

		/* The parent of a branch of UNION ALL has no oid. */
		if (OidIsValid(link->parent_reloid) && link->child_relid <= count)
			is_child[link->child_relid] = true;
	}
	for (Index i = 1; i <= count; i++)
	{
		const RangeTblEntry *entry = rt_fetch(i, stmt->rtable);

		if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW && !is_child[i])
			tables = lappend_oid(tables, entry->relid);
	}
	list_sort(tables, list_oid_cmp);
	list_deduplicate_oid(tables);
	return tables;
}

/* "name" is NULL for an object that has been dropped. */
static uint64
HashName(const char *name)
{
	return name ? HashStatement((StatementText){name, (int) strlen(name)}) : 0;
}

/* Returns Shape.tables. It hashes names, because a table that is rebuilt and swapped in has a new oid. */
static int64
HashTables(const PlannedStmt *stmt)
{
	const List *tables = ListTables(stmt);
	uint64 sum = 0;
	const ListCell *lc;

	foreach (lc, tables)
	{
		RelationFacts table = LookUpRelation(lfirst_oid(lc));

		if (isTempNamespace(table.schema))
			sum += TEMPORARY_TABLE_HASH;
		else
			sum += MixKey(MixKey(HashName(LookUpSchemaName(table.schema)), 0), HashName(table.name));
	}
	return sum != 0 ? (int64) sum : 1;
}

const Shape *
BuildShape(const PlannedStmt *stmt)
{
	Shape *shape = palloc(sizeof(Shape));
	Walk walk = {shape, palloc(sizeof(PlanSurvey)), palloc0((list_length(stmt->subplans) + 1) * sizeof(bool)),
		keys_create(CurrentMemoryContext, 16, NULL)};
	Parent top = {&walk, 0, PLAN_ROW, 0};

	*walk.survey = SurveyPlan(stmt);
	shape->id = shape->row_count = 0;
	shape->node_count = (int) Min(walk.survey->id_limit, MAX_SHAPE_NODES);
	shape->node_rows = memset(palloc(shape->node_count), PLAN_ROW, shape->node_count);
	initStringInfo(&shape->labels);

	WalkNode(top, stmt->planTree, "");
	for (int id = 1; id <= list_length(stmt->subplans); id++)
		WalkSubplan(top, id, "a subplan");
	shape->id = shape->id != 0 ? shape->id : 1;
	shape->tables = HashTables(stmt);
	return shape;
}
