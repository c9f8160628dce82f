/*
 * plan.h
 *	  Walking a Plan tree, labelling its nodes, and recognizing a plan that has been seen before.
 *
 * The profile of one statement and the history of the server both add up the times of many executions of a plan. They
 * show them as a tree of "rows", one for each node. So they must tell whether two PlannedStmts are the same plan,
 * although constants and costs differ. They also need each node's label, and cannot get it from EXPLAIN while the plan
 * is running.
 *
 * There are two degrees of sameness. The profile compares HashPlan, which covers every node and the table and
 * index that it reads. The history compares Shape.id, which also ignores aliases, the names of temporary tables, and
 * which partitions are read. For example, these two plans differ in HashPlan, but have the same Shape.id:
 *
 *	  Aggregate                          Aggregate
 *	    Append                             Seq Scan on orders_2025
 *	      Seq Scan on orders_2023
 *	      Seq Scan on orders_2024
 */
#ifndef TSC_STATEMENT_PLAN_H
#define TSC_STATEMENT_PLAN_H

#include "compat.h"

#include "lib/stringinfo.h"
#include "nodes/plannodes.h"

#include "statement/statement.h"

/*
 * plan.c: walking a plan, and what its nodes read
 */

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

/* The types of node that the output treats specially. A row stores its class, so that nobody has to parse its label. */
typedef enum NodeClass
{
	NODE_PLAIN,
	NODE_GATHER, /* or Gather Merge */
	NODE_BITMAP_INDEX_SCAN,
	NODE_CLASSES
} NodeClass;

static inline NodeClass
ClassOfNode(const Plan *plan)
{
	if (IsA(plan, Gather) || IsA(plan, GatherMerge))
		return NODE_GATHER;
	return IsA(plan, BitmapIndexScan) ? NODE_BITMAP_INDEX_SCAN : NODE_PLAIN;
}

/*
 * Returns the label for the time that a query spends on its result rows outside any plan node: "Sending rows" or
 * "Storing rows". Returns NULL if the query returns no rows, or if their destination gets no label of its own.
 */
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

/* What one walk over a plan and its subplans finds. */
typedef struct PlanSurvey
{
	const PlannedStmt *stmt;
	uint64 hash; /* see HashPlan */
	bool has_custom_scan;
	uint32 id_limit; /* the highest plausible plan_node_id, plus 1 */

	/* The parent of each partition or other child, both as range table indexes. NULL until it is needed. */
	Index *parents;
} PlanSurvey;

/* Walks the whole plan. Allocates no memory, and caches nothing. */
extern PlanSurvey SurveyPlan(const PlannedStmt *stmt);

/*
 * Returns a hash of the PlanNodeKey of every node, from a fresh SurveyPlan. Pruning at run time does not
 * change the Plan tree, so a generic plan has the same hash whichever partitions it reads.
 */
extern uint64 HashPlan(const PlannedStmt *stmt);

/* Returns a key that tells a node from the others of its plan. A parallel worker computes the same key. */
extern uint64 PlanNodeKey(const PlannedStmt *stmt, const Plan *plan);

/* Returns the range table index of what EXPLAIN names after "on", or 0. For a Bitmap Index Scan it is 0. */
extern Index ScannedRangeIndex(const Plan *plan);

/* Returns the index that an Index Scan, Index Only Scan or Bitmap Index Scan reads; otherwise InvalidOid. */
extern Oid ScannedIndex(const Plan *plan);

/*
 * If the node reads a partition or an inheritance child, returns the parent table that the query names; otherwise
 * InvalidOid. For a node such as a Sort, the answer is that of the first scan on its outer side.
 *
 * "survey" must point to the start of a palloc'd chunk, because survey->parents is allocated in that chunk's context.
 */
extern Oid FindPartitionedTable(PlanSurvey *survey, const Plan *plan);

/*
 * catalog_names.c: names for labels. Each is palloc'd, or NULL if its object has been dropped.
 */

typedef struct RelationFacts
{
	char *name;
	Oid schema;
	Oid table; /* of an index */
} RelationFacts;

/* These two are for the tables and indexes of a plan that is about to run, or is running. The table must be locked. */
extern RelationFacts LookUpRelation(Oid oid);
extern char *LookUpColumnName(Oid table, AttrNumber column);

extern const char *LookUpSchemaName(Oid schema);
extern char *LookUpConstraintName(Oid constraint);

/*
 * node_label.c: labels such as "Index Scan using orders_pkey on orders o"
 */

/*
 * A label that is being built. It has room for the longest node type and the quoted names of an index, a schema and a
 * table.
 */
typedef struct NodeLabel
{
	char text[8 * NAMEDATALEN];
	int length;
	int shape_length; /* of the leading part that counts toward Shape.id, which has no alias in it */
} NodeLabel;

/*
 * Appends a text, which may be NULL, without a terminating zero byte. A text that does not fit is left out whole, so
 * that no multibyte character is split.
 */
extern void AppendToLabel(NodeLabel *label, const char *text);

/* Appends "before" and then the name, quoted if necessary. A NULL name, as of a dropped object, becomes "?". */
extern void AppendIdentifier(NodeLabel *label, const char *before, const char *name);

/*
 * Replaces the contents of "label" by a node's label, with a terminating zero byte. Like EXPLAIN, it names no schema.
 */
extern void WriteNodeLabel(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt);

/*
 * Returns a palloc'd label for use in a Shape. It differs from that of WriteNodeLabel in these ways:
 *
 * - It names a table's schema, unless that is public, pg_catalog or temporary. One text can read different tables under
 *   different search paths, and those plans must have different ids.
 * - If partitioned_table is valid, it names that table instead of the partition, and lists the columns of an index
 *   instead of its name. Partitions that are read in the same way then have the same label.
 * - For a temporary table, shape_length covers only the type of the node, because such a table may have another name
 *   in each execution.
 */
extern NodeLabel *LabelNodeInShape(const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table);

/* Returns the name of a schema, or NULL if LabelNodeInShape leaves it out. */
extern const char *NameSchemaInShape(Oid schema);

/*
 * Return the name of one of a plan's tables or indexes, as for LookUpRelation. The schema is included unless
 * NameSchemaInShape leaves it out. With a valid partitioned_table, NameIndexInShape returns the name of that table and
 * the columns of the index instead, as in "orders (day)".
 */
extern const char *NameRelationInShape(Oid relation);
extern const char *NameIndexInShape(Oid index, Oid partitioned_table);

/* Returns the table that a node reads or writes, or the index of a Bitmap Index Scan; otherwise InvalidOid. */
extern Oid FindRelation(const Plan *plan, const PlannedStmt *stmt);

/*
 * filter_columns.c: the columns that a scan filters on
 */

/* A row is shown with a note, which is a list of short facts such as "SubPlan 1". This stands between two of them. */
#define NOTE_SEPARATOR "; "

/*
 * If the node scans a table and has a filter on its columns, appends a fact such as "filter on code, active" to the
 * note that is being built in "label".
 */
extern void AppendFilterColumns(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt);

/*
 * shape.c: a plan as the history shows it
 */

/*
 * Two values that may take the place of an index into Shape.rows. PLAN_ROW means the plan as a whole, which is the
 * parent of the top node. OVERFLOW_ROW means the one row that is shared by all nodes for which a Shape has no room.
 */
#define MAX_SHAPE_ROWS 254
#define PLAN_ROW MAX_SHAPE_ROWS
#define OVERFLOW_ROW 255

/* One row of a shape. It stands for one node, or for several that are shown as one, such as scans of partitions. */
typedef struct ShapeRow
{
	uint64 key; /* identifies the row, and is the same in all plans of this shape */

	/*
	 * The offset of the row's label in Shape.labels, or in the history's Descriptor once the row is copied there. Three
	 * strings, which may be empty, follow its zero byte: a remark such as "SubPlan 1", and the names of the node's
	 * table and index.
	 */
	uint16 label;
	uint8 parent;	  /* an earlier row, or PLAN_ROW */
	uint8 node_class; /* a NodeClass */
} ShapeRow;

/* Limits on Shape.node_count and Shape.labels. The nodes past either limit count as OVERFLOW_ROW. */
#define MAX_SHAPE_NODES 14000
#define MAX_SHAPE_LABEL_BYTES 14000

typedef struct Shape
{
	int64 id; /* the history's plan id; never 0 */

	/*
	 * A hash of the qualified names of the tables that the statement uses; never 0. It does not depend on how they are
	 * read, or on which of their partitions. Only plans that agree in this are alternatives to each other.
	 */
	int64 tables;
	int row_count;
	ShapeRow rows[MAX_SHAPE_ROWS];
	StringInfoData labels; /* each row's strings */
	uint8 *node_rows;	   /* each node's row, by plan_node_id; PLAN_ROW for an id that no node has */
	int node_count;		   /* the length of node_rows */
} Shape;

/* Computes a plan's shape. Reads catalogs, and leaves the result and its working space in the current context. */
extern const Shape *BuildShape(const PlannedStmt *stmt);

#endif
