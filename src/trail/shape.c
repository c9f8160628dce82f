/*
 * shape.c
 *	  Walks a plan, and gives each node a key from its name and its place. Nodes with one key are one row.
 *
 * All partitions of a table have that table's name and one place. The planner leaves
 * out an Append with a single child, so an Append of partitions is no part of the
 * shape: its row stands beside its children's.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"

#include "profile/describe.h"
#include "trail/shape.h"

/* The place of all subplans, whose numbers can depend on the partitions that are read. */
#define SUBPLAN_PLACE (-1)

typedef struct Walk
{
	Shape *shape;
	PlanInfo *plan;
	bool *is_subplan_done; /* by plan_id */
} Walk;

/* Where a node hangs. */
typedef struct Hook
{
	Walk *walk;
	uint64 key; /* its parent's */
	uint8 row;	/* likewise */
	int place;	/* among its siblings */
} Hook;

static void WalkNode(Hook hook, const Plan *plan, const char *remark);

static uint8
EnsureShapeRow(Hook hook, uint64 key, const NodeName *name, const char *remark, bool is_part_of_id)
{
	Shape *shape = hook.walk->shape;

	for (int i = 0; i < shape->row_count; i++)
		if (shape->rows[i].key == key)
			return i;
	if (is_part_of_id)
		shape->id = (int64) ((uint64) shape->id + key);
	if (shape->row_count == PLAN_ROW || hook.row == BEYOND_ROW ||
		shape->labels.len + strlen(name->text) + strlen(remark) + 2 > MAX_SHAPE_LABEL_BYTES)
		return BEYOND_ROW;

	shape->rows[shape->row_count] = (OutlineRow){key, shape->labels.len, hook.row};
	appendBinaryStringInfo(&shape->labels, name->text, (int) strlen(name->text) + 1);
	appendBinaryStringInfo(&shape->labels, remark, (int) strlen(remark) + 1);
	return shape->row_count++;
}

static bool
ReadsPartition(const Walk *walk, const Plan *plan)
{
	return OidIsValid(FindPartitionedTable(walk->plan, plan));
}

static bool
AppendsPartitions(const Walk *walk, const Plan *plan)
{
	const List *children = IsA(plan, Append) || IsA(plan, MergeAppend) ? ListedChildren(plan) : NIL;
	const ListCell *lc;

	foreach (lc, children)
		if (!ReadsPartition(walk, lfirst(lc)))
			return false;
	return children != NIL;
}

static void
WalkSubplan(Hook hook, int id, const char *remark)
{
	const Plan *plan = list_nth(hook.walk->plan->stmt->subplans, id - 1);

	if (plan == NULL || hook.walk->is_subplan_done[id])
		return;
	hook.walk->is_subplan_done[id] = true;
	hook.place = SUBPLAN_PLACE;
	WalkNode(hook, plan, remark);
}

static bool
WalkSubplansIn(Node *expression, void *hook)
{
	const SubPlan *subplan = (const SubPlan *) expression;

	if (expression == NULL)
		return false;
	if (IsA(expression, SubPlan))
		WalkSubplan(*(Hook *) hook, subplan->plan_id, psprintf("%s%s", SubplanPrefix(subplan), subplan->plan_name));
	return expression_tree_walker(expression, WalkSubplansIn, hook);
}

/* A subplan in any other expression ends up beside the plan's top node. */
static void
WalkSubplans(Hook hook, const Plan *plan)
{
	WalkSubplansIn((Node *) plan->initPlan, &hook);
	WalkSubplansIn((Node *) plan->targetlist, &hook);
	WalkSubplansIn((Node *) plan->qual, &hook);
	if (IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin))
		WalkSubplansIn((Node *) ((const Join *) plan)->joinqual, &hook);
}

static void
WalkChildren(Hook hook, const Plan *plan)
{
	const Plan *fixed[] = {
		plan->lefttree, plan->righttree, IsA(plan, SubqueryScan) ? ((const SubqueryScan *) plan)->subplan : NULL};
	const List *children = ListedChildren(plan);
	int others = lengthof(fixed);
	const ListCell *lc;

	for (int i = 0; i < (int) lengthof(fixed); i++)
		if (fixed[i])
			WalkNode((Hook){hook.walk, hook.key, hook.row, i}, fixed[i], "");
	foreach (lc, children)
	{
		int place = ReadsPartition(hook.walk, lfirst(lc)) ? hook.place : ++others;

		WalkNode((Hook){hook.walk, hook.key, hook.row, place}, lfirst(lc), "");
	}
}

static void
WalkNode(Hook hook, const Plan *plan, const char *remark)
{
	Shape *shape = hook.walk->shape;
	Oid table = ScannedRangeIndex(plan) > 0 || IsA(plan, BitmapIndexScan) ? FindPartitionedTable(hook.walk->plan, plan)
																		  : InvalidOid;
	bool is_passed_over = AppendsPartitions(hook.walk, plan);
	NodeName *name = NameNodeInShape(plan, hook.walk->plan->stmt, table);
	uint64 key = MixKey(MixKey(hook.key, hook.place), HashStatement((StatementText){name->text, name->shape_length}));
	uint8 row = EnsureShapeRow(hook, key, name, OidIsValid(table) ? "its partitions" : remark, !is_passed_over);

	check_stack_depth();
	pfree(name);
	if ((uint32) plan->plan_node_id < (uint32) shape->node_count)
		shape->node_rows[plan->plan_node_id] = row;
	if (!is_passed_over)
		hook = (Hook){hook.walk, key, row, 0};
	if (hook.walk->plan->stmt->subplans != NIL)
		WalkSubplans(hook, plan);
	WalkChildren(hook, plan);
}

const Shape *
FindShape(const PlannedStmt *stmt)
{
	Shape *shape = palloc(sizeof(Shape));
	Walk walk = {shape, palloc(sizeof(PlanInfo)), palloc0((list_length(stmt->subplans) + 1) * sizeof(bool))};
	Hook top = {&walk, 0, PLAN_ROW, 0};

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
