/*
 * hooks.h
 *	  Where PostgreSQL calls this library.
 *
 * Three things want to know what a backend does: timing, the profile and the history.
 * If each hooked core for itself, each would pay for its hooks and draw its own
 * conclusions. So each hook is installed once, in hooks.c. It first asks client.c whether
 * the call is for the client's statement, then tells the history, and then calls core,
 * through executor.c, planner.c or utility.c if the call is timed or profiled:
 *
 *	  tsc_ExecutorRun					one test, and on to core if nothing is followed
 *		ClientEntersExecutor			the client's statement, or an inner one?
 *		HistoryEnterRun					publishes the call for the history's worker
 *		RunQuery						opens a frame, if the query is timed or profiled
 *		  standard_ExecutorRun
 *		ClientLeavesHook				moves the client's statement on to sending
 *
 * plpgsql.c and languages.c do the same for functions, and indexes.c for indexes.
 * Nothing but the SQL functions depends on this directory.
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

/* Logs the profiles that are due in the log. */
extern void LogEndedRecords(void);

/*
 * Executes a C statement that opens and closes a frame, and closes the frames that an
 * error leaves open. Only the outermost frame, and one that opens a record, need this.
 * A PG_TRY for every frame would take so much stack that functions could recurse less deep.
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
 * While this is false, neither the history nor the profile needs the hooks, and they
 * call core at once. Whatever may change that sets it. It is cleared only at the end of
 * a message, so a statement whose beginning was followed is followed to its end.
 */
extern bool is_following __attribute__((visibility("hidden")));

/* For _PG_init. With a history, it follows each new backend from the phase "connecting" on. */
extern void InitClient(bool has_history);
extern void InstallTransactionCallbacks(void);

/* For the end of any statement's parse analysis. */
extern void ClientParsed(const char *source, const Query *query);

/* Each returns whether the hook is for the client's statement. Only then must the matching call below follow. */
extern bool ClientEntersPlanner(const char *source, const Query *query);
extern bool ClientEntersExecutor(StatementPhase phase, const QueryDesc *desc);
extern bool ClientEntersUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context);

/* "ends_run" says that the executor has no more work to do for this plan in this message. */
extern void ClientLeavesHook(bool ends_run);

/* What is needed of a utility statement after it has run. A procedure's ROLLBACK frees the PlannedStmt of its CALL. */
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

/* For a function or an inner statement that begins while no hook of the client's statement is in progress. */
extern void ClientWorksBetweenHooks(void);

/* The same for work that is a sign only of a commit, such as looking up a function. */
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

/* Gives PL/pgSQL the callbacks that a profile needs. They are taken back when a function begins that none needs. */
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

/* Call this before running a plan that writes. Unless the mode is "off", it hooks the indexes as core opens them. */
extern void HookIndexesOfPlan(const QueryDesc *desc);

/* From now on, a COPY FROM that is followed or profiled hooks the indexes of its table. */
extern void HookIndexesOfCopies(void);

#endif
