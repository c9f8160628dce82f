/*
 * utility.h
 *	  The hook for utility statements.
 */
#ifndef TSC_UTILITY_H
#define TSC_UTILITY_H

#include "tcop/utility.h"

#define PROCESS_UTILITY_PARAMS \
	PlannedStmt *pstmt, const char *queryString, bool readOnlyTree, ProcessUtilityContext context, \
		ParamListInfo params, QueryEnvironment *queryEnv, DestReceiver *dest, QueryCompletion *qc
#define PROCESS_UTILITY_ARGS pstmt, queryString, readOnlyTree, context, params, queryEnv, dest, qc

extern void RunUtility(PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next);

#endif
