/*
 * hooks.h
 *	  Where PostgreSQL calls this library.
 *
 * Three subsystems need to know what a backend does: the timing of plan nodes, the profile of one statement, and the
 * history, for which a background worker samples all backends. If each hooked core for itself, each would pay for its
 * hooks and draw its own conclusions. So each hook is installed once, in hooks.c. It first asks client.c whether the
 * call is for the statement that the client sent, or for an "inner" one such as a query in a function. It then tells
 * the history, and calls core, through executor.c, planner.c or utility.c if the call is timed or profiled:
 *
 *	  tsc_ExecutorRun					goes straight on to core if no subsystem needs the call
 *		ClientEntersExecutor			the client's statement, or an inner one?
 *		HistoryEnterRun					publishes the call for the history's worker
 *		RunQuery						opens a frame, if the query is timed or profiled
 *		  standard_ExecutorRun
 *		ClientLeavesHook				moves the client's statement on to the phase "sending"
 *
 * To "follow" a statement is to report its progress to the history and the profile. A "frame" is one level of our stack
 * of things being timed, such as a run of a plan. A "record" is the data of one profile, and open_record is the one
 * that is being timed now.
 *
 * plpgsql.c and languages.c do the same job for functions, and indexes.c for indexes. Only the SQL functions and
 * pg_tsc_instr.c depend on this directory.
 */
#ifndef TSC_HOOKS_H
#define TSC_HOOKS_H

#include "optimizer/planner.h"
#include "tcop/utility.h"

#include "history/backend.h"
#include "profile/profile.h"

#define PROCESS_UTILITY_PARAMS \
	PlannedStmt *pstmt, const char *queryString, bool readOnlyTree, ProcessUtilityContext context, \
		ParamListInfo params, QueryEnvironment *queryEnv, DestReceiver *dest, QueryCompletion *qc
#define PROCESS_UTILITY_ARGS pstmt, queryString, readOnlyTree, context, params, queryEnv, dest, qc

/*
 * hooks.c
 */

/* For _PG_init. */
extern void InstallHooks(void);

/* Installs the callbacks that a session needs only once it times or profiles something. Cannot fail. */
extern void InstallLateHooks(void);

/* Writes to the server log the profiles that QueueIfSlow has queued. */
extern void LogEndedRecords(void);

/*
 * Executes a C statement that opens and closes a frame, and closes the frames that an error leaves open. Only the
 * outermost frame, and one that opens a record, need this. A PG_TRY for every frame would take so much stack that
 * functions could not recurse as deeply. The _WITH form then executes "cleanup", with or without an error.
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
 * client.c: the phases of the client's statement. See statement/statement.h.
 */

/*
 * While is_following is false, neither the history nor the profile needs the hooks, and they call core at once. Any
 * code that may make the hooks needed, such as a setting's assign hook, sets it. It is cleared only at the end of a
 * protocol message, so a statement whose beginning was followed is followed to its end.
 */
extern bool is_following __attribute__((visibility("hidden")));

/* For _PG_init. If the server keeps a history, each new backend is followed from the phase "connecting" on. */
extern void InitClient(bool has_history);
extern void InstallTransactionCallbacks(void);

/* For the end of any statement's parse analysis. */
extern void ClientParsed(const char *source, const Query *query);

/*
 * Each returns whether the hook is for the client's statement. If so, the caller must call ClientLeavesHook after core
 * has returned, or ClientLeavesUtility in the case of ClientEntersUtility.
 */
extern bool ClientEntersPlanner(const char *source, const Query *query);
extern bool ClientEntersExecutor(StatementPhase phase, const QueryDesc *desc);
extern bool ClientEntersUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context);

/* "ends_run" says that the executor has no more work to do for this plan in this message. */
extern void ClientLeavesHook(bool ends_run);

/*
 * What ClientLeavesUtility needs of a PlannedStmt. It is copied before the statement runs, because a procedure's
 * ROLLBACK frees the PlannedStmt of its CALL.
 */
typedef struct UtilityFacts
{
	int location;
	int length;
	bool is_rule_action;		/* a NOTIFY that a rule has added */
	bool ends_transaction;		/* COMMIT, ROLLBACK or PREPARE TRANSACTION */
	TransactionStmtKind ending; /* which of those */
} UtilityFacts;

extern UtilityFacts CopyUtilityFacts(const PlannedStmt *pstmt);
extern void ClientLeavesUtility(UtilityFacts facts);

/*
 * Call this when a function or an inner statement begins while no hook of the client's statement is in progress. It may
 * be our first sign of that statement, or of its commit.
 */
extern void ClientWorksBetweenHooks(void);

/* Call this for work that may be our first sign of a commit, such as looking up a deferred trigger's function. */
extern void ClientMayCommit(void);

/*
 * executor.c, planner.c and utility.c: what a hook does for a statement that may be timed or profiled.
 * "is_top" says that the statement is the client's, and "next" is the next hook in the chain.
 */

/* What pg_tsc_status() tells of the timed queries that this process has finished. */
typedef struct QueryStats
{
	int64 count;
	TimingMode last_mode;
	int64 last_samples;
	const char *why_exact; /* why the last query was not sampled although its mode allows that; or NULL */
} QueryStats;

extern QueryStats query_stats;

/* How many open queries have a ProfiledQuery. While it is 0, RunQuery and FinishQuery have nothing to do. */
extern int followed_queries __attribute__((visibility("hidden")));

extern bool IsTimedByUs(const QueryDesc *desc);
extern PlannedStmt *PlanStatement(PLANNER_PARAMS, bool is_top, planner_hook_type next);
extern void StartQuery(QueryDesc *desc, int eflags, bool is_top, ExecutorStart_hook_type next);
extern void RunQuery(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next);
extern void FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next);
extern void EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next);
extern void RunUtility(PROCESS_UTILITY_PARAMS, bool is_top, ProcessUtility_hook_type next);

/* Takes over the timing of a started query that is not profiled, if core or another module has instrumented it. */
extern void NoteInstrumentedQuery(QueryDesc *desc, int eflags);

/*
 * plpgsql.c and languages.c: functions
 */

/* For _PG_init. */
extern void TakePluginSlot(void);

/*
 * Gives our PL/pgSQL plugin the callbacks that a profile needs. The plugin drops them again when a function begins
 * while MayMatterToProfile is false.
 */
extern void FollowLines(void);

/* Says, for pg_tsc_status(), whether PL/pgSQL calls our plugin. It may run an empty block to find out. */
extern const char *DescribeLines(void);

/* Hooks the calls of functions in other procedural languages, for the rest of the session. */
extern void FollowOtherLanguages(void);

/*
 * indexes.c and writes.c: insertions into indexes. To "hook" an index is to make core call us for each of those.
 */

/* Hooks an open index, unless it is hooked already, belongs to a catalog, or has been changed by another module. */
extern void HookIndex(Relation index);

/*
 * Call this before running a plan that writes. Unless pg_tsc_instr.mode is "off", the indexes are then hooked as core
 * opens them.
 */
extern void HookIndexesOfPlan(const QueryDesc *desc);

/* From now on, a COPY FROM that is followed or profiled hooks the indexes of its table. */
extern void HookIndexesOfCopies(void);

#endif
