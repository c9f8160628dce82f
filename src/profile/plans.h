/*
 * plans.h
 *	  What we know of a plan. It lives in the plan's own memory, so a cached plan is described once.
 */
#ifndef TSC_PLANS_H
#define TSC_PLANS_H

#include "nodes/plannodes.h"

#include "profile/record.h"

typedef struct NodeInfo
{
	const Plan *plan;
	uint64 key;	  /* tells it from the others of its plan, and is the same in a parallel worker */
	Label *label; /* NULL until it has had a row */
	Label *remark;
	Oid relation;
	bool is_partition;

	/* Its last row, under this statement of the record with this serial number. */
	uint64 placed_in;
	const Row *statement;
	Row *row;
} NodeInfo;

typedef struct PlanInfo
{
	const PlannedStmt *stmt;
	uint64 shape; /* takes no notice of pruning at run time, so that a generic plan keeps it */
	bool has_custom_scan;
	uint32 id_limit;
	NodeInfo **nodes; /* by plan_node_id; may have gaps */
	Label *text;	  /* NULL until it has been a statement of its own */
	int location;
	Index *parents; /* of partitions and other children, by range table index; NULL until it is needed */

	/* Its last rows, for this caller and role in the record with this serial number. */
	uint64 placed_in;
	const Row *caller;
	Oid role;
	Row *statement;
	Row *start_up;

	MemoryContextCallback on_free;
} PlanInfo;

extern PlanInfo *GetPlanInfo(const PlannedStmt *stmt);
extern NodeInfo *GetNodeInfo(PlanInfo *info, const Plan *plan);

/* These two keep nothing. */
extern PlanInfo SurveyPlan(const PlannedStmt *stmt);
extern uint64 HashPlanShape(const PlannedStmt *stmt);

extern Oid FindPartitionedTable(PlanInfo *info, const Plan *plan);
extern const List *ListedChildren(const Plan *plan);
extern Index ScannedRangeIndex(const Plan *plan);
extern Oid ScannedIndex(const Plan *plan);

static inline NodeInfo *
FindNodeInfo(const PlanInfo *info, const Plan *plan)
{
	NodeInfo *node = (uint32) plan->plan_node_id < info->id_limit ? info->nodes[plan->plan_node_id] : NULL;

	return node && node->plan == plan ? node : NULL;
}

#endif
