/*
 * hooks.h
 *	  What a client waits for after its statement's last hook: the rest of its message, and the commit.
 */
#ifndef TSC_HOOKS_H
#define TSC_HOOKS_H

#include "access/xact.h"
#include "nodes/parsenodes.h"
#include "nodes/plannodes.h"
#include "optimizer/planner.h"
#include "tcop/utility.h"

#include "history/backend.h"
#include "profile/profile.h"

typedef enum CommitPhase
{
	COMMIT_NOT_DUE,
	COMMIT_AFTER_PORTAL, /* the statement has ended, but its portal or its message has not */
	COMMIT_IS_NEXT,
	COMMIT_AFTER_SYNC, /* unless the client sends another statement first */
	COMMIT_RUNNING,	   /* its frame is open */
	COMMIT_DONE,	   /* but for releasing locks and removing files */
} CommitPhase;

extern CommitPhase commit_phase __attribute__((visibility("hidden")));

/* The start of the last message that held a BEGIN or the like; 0 once that block has been ended. */
extern TimestampTz block_message __attribute__((visibility("hidden")));

/* If a record is that of a client's statement, this keeps it for the commit. For just before it ends. */
extern bool HoldForCommit(Record *record);

/* For the end of a client's statement, with a record held for it or not. */
extern void FollowStatementEnd(const PlannedStmt *stmt);

/* Adds no more to the held record, and queues it for the log. */
extern void SettleStatement(void);

extern void BeginCommit(void);
extern void NotePreCommit(void);
extern void NoteCommitted(void);

/* For the abort of a subtransaction too. */
extern void NoteAborted(bool is_top_level);

static inline void
NoteTransactionStatement(const TransactionStmt *stmt)
{
	bool ends =
		stmt->kind == TRANS_STMT_COMMIT || stmt->kind == TRANS_STMT_ROLLBACK || stmt->kind == TRANS_STMT_PREPARE;

	block_message = ends && !stmt->chain ? 0 : GetCurrentStatementStartTimestamp();
}

/* For any sign of work outside a statement. Between messages, only a Sync does any. */
static inline void
BeginCommitIfDue(void)
{
	if (unlikely(commit_phase == COMMIT_IS_NEXT || (commit_phase == COMMIT_AFTER_SYNC && debug_query_string == NULL)))
		BeginCommit();
}

/*
 * Errors that no guard sees: before a statement's first hook, and in its commit.
 */

/* For _PG_init. */
extern void InstallErrorHook(void);

/* These two are for the abort that follows. The first returns an SQLSTATE, or 0 if that is unknown. */
extern int GetReportedError(void);
extern void ProfileFailedParse(void);

/*
 * The hooks that keep the trail, for the history. They stand outside the others, and only if there is a history.
 */

/* The setting, and whether these hooks are installed. */
extern bool history_is_on __attribute__((visibility("hidden")));
extern bool history_has_hooks __attribute__((visibility("hidden")));

extern void InstallHistoryHooks(void);
extern void AssignHistory(bool is_on, void *extra);

extern void HistoryEnterFunction(const PLpgSQL_execstate *estate, const PLpgSQL_function *function);
extern void HistoryLeaveFunction(const PLpgSQL_execstate *estate);

/*
 * Closing frames and logging profiles, however a statement ends.
 */

/* Sets up what a session needs only once it times or profiles something. */
extern void InstallLateHooks(void);
extern void InstallTransactionCallbacks(void);
extern void LogEndedRecords(void);

/*
 * Executes a statement that enters and leaves a frame: the outermost, or one that
 * opens a record. Frames within those need no guard, which is too large to recurse with.
 */
#define CLOSING_FRAMES_ON_ERROR(statement) CLOSING_FRAMES_ON_ERROR_WITH(statement, (void) 0)
#define CLOSING_FRAMES_ON_ERROR_WITH(statement, cleanup) \
	do \
	{ \
		ErrorContextCallback on_message = {error_context_stack, NoteWhereStopped, NULL}; \
		volatile int catch_depth = NextFrameDepth(); \
\
		InstallLateHooks(); \
		PG_TRY(); \
		{ \
			if (open_record == NULL) \
				error_context_stack = &on_message; \
			statement; \
		} \
		PG_CATCH(); \
		{ \
			NoteFailure(catch_depth, geterrcode()); \
			AbandonFrames(catch_depth); \
			cleanup; \
			PG_RE_THROW(); \
		} \
		PG_END_TRY(); \
		cleanup; \
	} while (0)

/*
 * What the hooks do for a statement that is timed or profiled. Each takes the next hook in the chain.
 */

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
	return unlikely(profile_scope == PROFILE_ALL || open_record || (later_statements | commit_phase) != 0);
}

/* For the start of a client's statement. One that only steers the session outdates no profile. */
static inline void
BeginClientStatement(bool outdates)
{
	if (commit_phase != COMMIT_NOT_DUE)
		SettleStatement();
	if (outdates && later_statements != LATER_UNPROFILED)
		later_statements--;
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

/*
 * Rows for functions in procedural languages other than PL/pgSQL.
 */

/* Hooks function calls, for the rest of the session. */
extern void FollowOtherLanguages(void);

/*
 * Rows for PL/pgSQL's functions and their lines.
 */

/* For _PG_init. */
extern void TakePluginSlot(void);

/* Has PL/pgSQL call us, until a function begins outside any profile. */
extern void FollowLines(void);

/* For the status. May run an empty block, to find out. */
extern const char *DescribeLines(void);

#endif
