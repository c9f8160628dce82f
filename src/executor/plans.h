/*
 * plans.h
 *	  What can be told from a plan before it has started.
 */
#ifndef TSC_PLANS_H
#define TSC_PLANS_H

#include "nodes/plannodes.h"

extern Index ScannedRangeIndex(const Plan *plan);
extern Oid ScannedIndex(const Plan *plan);
extern uint64 PlanNodeKey(const PlannedStmt *stmt, const Plan *plan);
extern uint64 PlanShape(const PlannedStmt *stmt);
extern bool HasCustomScan(const PlannedStmt *stmt);

#endif
