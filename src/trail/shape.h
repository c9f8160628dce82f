/*
 * shape.h
 *	  A plan without what changes from one execution to the next: constants, costs, partitions, temporary tables.
 */
#ifndef TSC_SHAPE_H
#define TSC_SHAPE_H

#include "lib/stringinfo.h"

#include "trail/outline.h"

/* The nodes past either limit, or past PLAN_ROW rows, share one row. */
#define MAX_SHAPE_NODES 14000
#define MAX_SHAPE_LABEL_BYTES 12000

typedef struct Shape
{
	int64 id; /* never 0 */
	int row_count;
	OutlineRow rows[PLAN_ROW];
	StringInfoData labels;
	uint8 *node_rows; /* by plan_node_id */
	int node_count;
} Shape;

extern const Shape *FindShape(const PlannedStmt *stmt);

#endif
