/*
 * plan.h
 *	  A plan without what changes from one execution to the next: constants, costs, partitions, temporary tables.
 */
#ifndef TSC_STATEMENT_PLAN_H
#define TSC_STATEMENT_PLAN_H

#include "compat.h"

#include "lib/stringinfo.h"
#include "nodes/plannodes.h"

#include "statement/statement.h"

/* How a plan node refers to a child. Plan ids in saved histories depend on these numbers. */
typedef enum ChildRole
{
	CHILD_OUTER,
	CHILD_INNER,
	CHILD_SUBQUERY,
	CHILD_LISTED, /* one of a list, as under an Append */
} ChildRole;

/* Calls "visit" for each direct child of a node, in EXPLAIN's order. Subplans are not children. */
typedef void (*PlanVisitor)(const Plan *child, ChildRole role, void *context);
extern void WalkPlanChildren(const Plan *plan, PlanVisitor visit, void *context);

/* The types of node that readers treat specially. A row keeps its class, so that nobody has to parse its label. */
typedef enum NodeClass
{
	NODE_PLAIN,
	NODE_GATHER, /* or Gather Merge */
	NODE_BITMAP_INDEX_SCAN,
} NodeClass;

static inline NodeClass
ClassOfNode(const Plan *plan)
{
	if (IsA(plan, Gather) || IsA(plan, GatherMerge))
		return NODE_GATHER;
	return IsA(plan, BitmapIndexScan) ? NODE_BITMAP_INDEX_SCAN : NODE_PLAIN;
}

/* Returns the label for the time that a run spends outside its plan, on the rows that the plan returns; or NULL. */
static inline Label *
DeliveryLabel(const QueryDesc *desc)
{
	if (desc->operation != CMD_SELECT && !desc->plannedstmt->hasReturning)
		return NULL;
	switch (desc->dest->mydest)
	{
		case DestRemote:
		case DestRemoteExecute:
		case DestCopyOut:
			return &sending_label;
		case DestTuplestore:
		case DestIntoRel:
		case DestTransientRel:
			return &storing_label;
		default:
			return IsSerializing(desc->dest->mydest) ? &sending_label : NULL;
	}
}

/* What one walk over a plan finds. */
typedef struct PlanSurvey
{
	const PlannedStmt *stmt;
	uint64 shape; /* takes no notice of pruning at run time, so that a generic plan keeps it */
	bool has_custom_scan;
	uint32 id_limit;
	Index *parents; /* of partitions and other children, by range table index; NULL until it is needed */
} PlanSurvey;

/* These two keep nothing. */
extern PlanSurvey SurveyPlan(const PlannedStmt *stmt);
extern uint64 HashPlanShape(const PlannedStmt *stmt);
extern Oid FindPartitionedTable(PlanSurvey *info, const Plan *plan);
extern Index ScannedRangeIndex(const Plan *plan);
extern Oid ScannedIndex(const Plan *plan);
extern uint64 PlanNodeKey(const PlannedStmt *stmt, const Plan *plan);

/* Room for three quoted names and the longest node type. */
typedef struct NodeLabel
{
	char text[8 * NAMEDATALEN];
	int length;
	int shape_length; /* without aliases, and the names of temporary tables */
} NodeLabel;

extern void AppendToLabel(NodeLabel *label, const char *text);
extern void AppendIdentifier(NodeLabel *label, const char *before, const char *name);

/* For the history, where a partition goes by its table's name, and its index by its columns. */
extern NodeLabel *LabelNodeInShape(const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table);
extern int WriteNodeLabel(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table);
extern Oid FindRelation(const Plan *plan, const PlannedStmt *stmt);

/* Neither is a row's number. */
#define PLAN_ROW 254
#define BEYOND_ROW 255

/* All the nodes of a plan that are shown as one. */
typedef struct ShapeRow
{
	uint64 key;	  /* is the same in all plans of this shape */
	uint16 label; /* an offset into the outline. A remark follows it */
	uint8 parent;
	uint8 node_class;
} ShapeRow;

/* The nodes past either limit, or past PLAN_ROW rows, share one row. */
#define MAX_SHAPE_NODES 14000
#define MAX_SHAPE_LABEL_BYTES 12000

typedef struct Shape
{
	int64 id; /* never 0 */
	int row_count;
	ShapeRow rows[PLAN_ROW];
	StringInfoData labels;
	uint8 *node_rows; /* by plan_node_id */
	int node_count;
} Shape;

extern const Shape *FindShape(const PlannedStmt *stmt);

#endif
