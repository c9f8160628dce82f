/*
 * shape.c
 *	  Walks a plan, and gives each node a key from its name and its place. Nodes with one key are one row.
 *
 * All partitions of a table have that table's name and one place. The planner leaves
 * out an Append with a single child, so an Append of partitions is no part of the
 * shape: its row stands beside its children's.
 */
#include "postgres.h"

#include "compat.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"

#include "statement/plan.h"

/* The place of all subplans, whose numbers can depend on the partitions that are read. */
#define SUBPLAN_PLACE (-1)

typedef struct Walk
{
	Shape *shape;
	PlanSurvey *plan;
	bool *is_subplan_done; /* by plan_id */
} Walk;

/* Where a node hangs. */
typedef struct Parent
{
	Walk *walk;
	uint64 key; /* its parent's */
	uint8 row;	/* likewise */
	int place;	/* among its siblings */
	int listed; /* how many listed children have had a place of their own */
} Parent;

static void WalkNode(Parent parent, const Plan *plan, const char *remark);

static uint8
EnsureShapeRow(
	Parent parent, uint64 key, NodeClass node_class, const NodeLabel *name, const char *remark, bool is_part_of_id)
{
	Shape *shape = parent.walk->shape;

	for (int i = 0; i < shape->row_count; i++)
		if (shape->rows[i].key == key)
			return i;
	if (is_part_of_id)
		shape->id = (int64) ((uint64) shape->id + key);
	if (shape->row_count == PLAN_ROW || parent.row == BEYOND_ROW ||
		shape->labels.len + strlen(name->text) + strlen(remark) + 2 > MAX_SHAPE_LABEL_BYTES)
		return BEYOND_ROW;

	shape->rows[shape->row_count] = (ShapeRow){key, shape->labels.len, parent.row, node_class};
	appendBinaryStringInfo(&shape->labels, name->text, (int) strlen(name->text) + 1);
	appendBinaryStringInfo(&shape->labels, remark, (int) strlen(remark) + 1);
	return shape->row_count++;
}

static bool
ReadsPartition(const Walk *walk, const Plan *plan)
{
	return OidIsValid(FindPartitionedTable(walk->plan, plan));
}

typedef struct PartitionCount
{
	const Walk *walk;
	int children;
	int partitions;
} PartitionCount;

static void
CountPartition(const Plan *child, ChildRole role, void *context)
{
	PartitionCount *count = context;

	count->children++;
	count->partitions += ReadsPartition(count->walk, child);
}

static bool
AppendsPartitions(const Walk *walk, const Plan *plan)
{
	PartitionCount count = {walk};

	if (IsA(plan, Append) || IsA(plan, MergeAppend))
		WalkPlanChildren(plan, CountPartition, &count);
	return count.children > 0 && count.partitions == count.children;
}

static void
WalkSubplan(Parent parent, int id, const char *remark)
{
	const Plan *plan = list_nth(parent.walk->plan->stmt->subplans, id - 1);

	if (plan == NULL || parent.walk->is_subplan_done[id])
		return;
	parent.walk->is_subplan_done[id] = true;
	parent.place = SUBPLAN_PLACE;
	WalkNode(parent, plan, remark);
}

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

/* A subplan in any other expression ends up beside the plan's top node. */
static void
WalkSubplans(Parent parent, const Plan *plan)
{
	WalkSubplansIn((Node *) plan->initPlan, &parent);
	WalkSubplansIn((Node *) plan->targetlist, &parent);
	WalkSubplansIn((Node *) plan->qual, &parent);
	if (IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
		WalkSubplansIn((Node *) ((const Join *) plan)->joinqual, &parent);
}

/* All partitions take their Append's place, so that pruning some of them does not change the shape. */
static void
WalkChild(const Plan *child, ChildRole role, void *context)
{
	Parent *parent = context;
	int place = role;

	if (role == CHILD_LISTED)
		place = ReadsPartition(parent->walk, child) ? parent->place : CHILD_LISTED + ++parent->listed;
	WalkNode((Parent){parent->walk, parent->key, parent->row, place}, child, "");
}

static void
WalkNode(Parent parent, const Plan *plan, const char *remark)
{
	Shape *shape = parent.walk->shape;
	Oid table = ScannedRangeIndex(plan) > 0 || IsA(plan, BitmapIndexScan)
		? FindPartitionedTable(parent.walk->plan, plan)
		: InvalidOid;
	bool is_passed_over = AppendsPartitions(parent.walk, plan);
	NodeLabel *name = LabelNodeInShape(plan, parent.walk->plan->stmt, table);
	uint64 key =
		MixKey(MixKey(parent.key, parent.place), HashStatement((StatementText){name->text, name->shape_length}));
	uint8 row = EnsureShapeRow(
		parent, key, ClassOfNode(plan), name, OidIsValid(table) ? "its partitions" : remark, !is_passed_over);

	check_stack_depth();
	pfree(name);
	if ((uint32) plan->plan_node_id < (uint32) shape->node_count)
		shape->node_rows[plan->plan_node_id] = row;
	if (!is_passed_over)
		parent = (Parent){parent.walk, key, row, 0};
	if (parent.walk->plan->stmt->subplans != NIL)
		WalkSubplans(parent, plan);
	WalkPlanChildren(plan, WalkChild, &parent);
}

const Shape *
FindShape(const PlannedStmt *stmt)
{
	Shape *shape = palloc(sizeof(Shape));
	Walk walk = {shape, palloc(sizeof(PlanSurvey)), palloc0((list_length(stmt->subplans) + 1) * sizeof(bool))};
	Parent top = {&walk, 0, PLAN_ROW, 0};

	*walk.plan = SurveyPlan(stmt);
	shape->id = shape->row_count = 0;
	shape->node_count = (int) Min(walk.plan->id_limit, MAX_SHAPE_NODES);
	shape->node_rows = memset(palloc(shape->node_count), PLAN_ROW, shape->node_count);
	initStringInfo(&shape->labels);

	WalkNode(top, stmt->planTree, "");
	for (int id = 1; id <= list_length(stmt->subplans); id++)
		WalkSubplan(top, id, "a subplan");
	shape->id = shape->id != 0 ? shape->id : 1;
	return shape;
}
