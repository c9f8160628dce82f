/*
 * planning.h
 *	  The planner's hook, for a statement that may be profiled.
 */
#ifndef TSC_PLANNING_H
#define TSC_PLANNING_H

#include "optimizer/planner.h"

extern PlannedStmt *PlanStatement(
	Query *query, const char *source, int options, ParamListInfo params, planner_hook_type next);

#endif
