/*
 * hooks.h
 *	  What the hooks do for a statement that is timed or profiled. Each takes the next hook in the chain.
 */
#ifndef TSC_HOOKS_H
#define TSC_HOOKS_H

#include "optimizer/planner.h"
#include "tcop/utility.h"

#include "hooks/commit.h"

#define PROCESS_UTILITY_PARAMS \
	PlannedStmt *pstmt, const char *queryString, bool readOnlyTree, ProcessUtilityContext context, \
		ParamListInfo params, QueryEnvironment *queryEnv, DestReceiver *dest, QueryCompletion *qc
#define PROCESS_UTILITY_ARGS pstmt, queryString, readOnlyTree, context, params, queryEnv, dest, qc

/* Needs a variable next_NAME. */
#define INSTALL_HOOK(name, function) \
	do \
	{ \
		next_##name = name##_hook ? name##_hook : standard_##name; \
		name##_hook = function; \
	} while (0)

/* The timed queries that this process has finished. */
typedef struct QueryStats
{
	int64 count;
	TimingMode last_mode;
	int64 last_samples;
	const char *why_exact; /* NULL unless samples were withheld from the last */
} QueryStats;

extern QueryStats query_stats;

/* How many queries have state of ours. While none has, the executor's later hooks have nothing to do. */
extern int followed_queries __attribute__((visibility("hidden")));

/* Might a statement be profiled, be part of a commit that is, or outdate the last profile? */
static inline bool
MayMatterToProfile(void)
{
	return unlikely(profile_scope == PROFILE_ALL || open_record || (sequel | commit_phase) != 0);
}

/* For the start of a client's statement. One that only steers the session outdates no profile. */
static inline void
BeginClientStatement(bool outdates)
{
	if (commit_phase != COMMIT_NOT_DUE)
		SettleStatement();
	if (outdates && sequel != SEQUEL_PASSED_OVER)
		sequel--;
}

extern bool IsTimedByUs(const QueryDesc *desc);
extern PlannedStmt *PlanStatement(PLANNER_PARAMS, planner_hook_type next);
extern void StartQuery(QueryDesc *desc, int eflags, ExecutorStart_hook_type next);
extern void NoteInstrumentedQuery(QueryDesc *desc, int eflags);
extern void RunQuery(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next);
extern void FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next);
extern void EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next);
extern void RunUtility(PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next);

/* A query or a prepared statement has no field for our use, but the callbacks of its memory can carry one. */
static inline void *
FindResetCallback(MemoryContext context, MemoryContextCallbackFunction function)
{
	for (const MemoryContextCallback *callback = context->reset_cbs; callback; callback = callback->next)
		if (callback->func == function)
			return callback->arg;
	return NULL;
}

#endif
