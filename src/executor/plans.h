/*
 * plans.h
 *	  What can be told from a plan before it has started.
 */
#ifndef TSC_PLANS_H
#define TSC_PLANS_H

#include "nodes/plannodes.h"

typedef struct PlanSurvey
{
	const PlannedStmt *stmt;
	uint64 shape; /* takes no notice of pruning at run time, so that a generic plan keeps it */
	bool has_custom_scan;
} PlanSurvey;

extern Index ScannedRangeIndex(const Plan *plan);
extern Oid ScannedIndex(const Plan *plan);
extern uint64 PlanNodeKey(const PlannedStmt *stmt, const Plan *plan);
extern PlanSurvey SurveyPlan(const PlannedStmt *stmt);

#endif
