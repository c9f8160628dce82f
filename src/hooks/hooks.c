/*
 * hooks.c
 *	  The parser's, planner's, executor's and utility hooks.
 *
 * To "follow" a statement is to report its progress to the profile of that statement, and to the history, for which a
 * background worker samples each backend's stack of statements and functions (call_stack). The "client's statement" is
 * the one that the client sent, and any other is an "inner" statement. hooks.h shows the order of the calls.
 *
 * For a statement that we neither follow nor time, each hook makes only a test or two. The rest is in functions that
 * are not inlined, for two reasons: the quick path then saves no registers, and what stays on the C stack during a hook
 * limits how deep functions can recurse.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "parser/analyze.h"
#include "postmaster/bgworker.h"
#include "tcop/pquery.h"

#include "hooks/hooks.h"
#include "output/output.h"

#define INSTALL_HOOK(name, function) \
	do \
	{ \
		next_##name = name##_hook ? name##_hook : standard_##name; \
		name##_hook = function; \
	} while (0)

/* What a hook must remember from before it calls core until afterwards. */
typedef struct HookCall
{
	int depth;		/* call_stack.depth, to return to when an inner statement's hook ends */
	bool is_client; /* the hook is for the client's statement */
} HookCall;

static post_parse_analyze_hook_type next_post_parse_analyze;
static planner_hook_type next_planner;
static ExecutorStart_hook_type next_ExecutorStart;
static ExecutorRun_hook_type next_ExecutorRun;
static ExecutorFinish_hook_type next_ExecutorFinish;
static ExecutorEnd_hook_type next_ExecutorEnd;
static ProcessUtility_hook_type next_ProcessUtility;

/*
 * Call this after the ClientEnters function. That may push the client's statement on call_stack, and EndHookCall must
 * not pop it again.
 */
static inline HookCall
BeginHookCall(bool is_client)
{
	return (HookCall){call_stack.depth, is_client};
}

static inline void
EndHookCall(HookCall call, bool ends_run)
{
	if (call.is_client)
		ClientLeavesHook(ends_run);
	else
		LeaveCalls(call.depth);
}

/*
 * Must an executor hook be reported to client.c and the history? It need not if the history is off and a hook of the
 * client's statement is in progress, since client.c would learn nothing from an inner statement's hook.
 */
static inline bool
MustEnterHook(void)
{
	return is_following && (history_is_following || !client.is_in_hook);
}

/*
 * May the statement be the top of a profile? The client's statement may. A background worker such as a job scheduler
 * has no client, so there it is the statement whose text is in debug_query_string.
 */
static inline bool
IsTopOfProfile(HookCall call, const char *source)
{
	return call.is_client || (MyBgworkerEntry && !IsParallelWorker() && IsSameSource(source, debug_query_string));
}

/*
 * Must this utility statement be followed at top level even while is_following is false? All but EXECUTE must, because
 * the statement may be a BEGIN, which client.c has to see, or the SET that turns following on.
 */
static inline bool
IsAlwaysFollowed(const Node *utility)
{
	return utility && !IsA(utility, ExecuteStmt);
}

static pg_noinline void
FollowParsing(ParseState *state, Query *query, HookJumbleState *jumble)
{
	NoteParsedLocation(state->p_sourcetext, query->stmt_location);
	if (is_following || IsAlwaysFollowed(query->utilityStmt))
		ClientParsed(state->p_sourcetext, query);
	if (next_post_parse_analyze)
		next_post_parse_analyze(state, query, jumble);
}

static void
tsc_post_parse_analyze(ParseState *state, Query *query, HookJumbleState *jumble)
{
	if (is_following || unlikely(IsAlwaysFollowed(query->utilityStmt) || query->stmt_location > 0))
		FollowParsing(state, query, jumble);
	else if (next_post_parse_analyze)
		next_post_parse_analyze(state, query, jumble);
}

static pg_noinline HookCall
EnterPlanner(const Query *query, const char *source)
{
	HookCall call = BeginHookCall(ClientEntersPlanner(source, query));

	if (history_is_following)
		HistoryEnterPlanning(query, source, call.is_client);
	return call;
}

static pg_noinline PlannedStmt *
FollowPlanner(PLANNER_PARAMS)
{
	HookCall call = EnterPlanner(query, source);
	PlannedStmt *stmt = MayMatterToProfile() ? PlanStatement(PLANNER_ARGS, IsTopOfProfile(call, source), next_planner)
											 : next_planner(PLANNER_ARGS);

	EndHookCall(call, false);
	return stmt;
}

static PlannedStmt *
tsc_planner(PLANNER_PARAMS)
{
	return is_following ? FollowPlanner(PLANNER_ARGS) : next_planner(PLANNER_ARGS);
}

/*
 * Starts a query that is not profiled. We look at es_instrument afterwards, because a module further down the chain,
 * such as auto_explain, may ask for instrumentation in its own hook.
 */
static inline void
StartUnprofiled(QueryDesc *desc, int eflags)
{
	next_ExecutorStart(desc, eflags);
	if (unlikely(desc->estate->es_instrument))
		NoteInstrumentedQuery(desc, eflags);
}

static pg_noinline HookCall
EnterStartUp(const QueryDesc *desc, int eflags)
{
	HookCall call = BeginHookCall(ClientEntersExecutor(PHASE_STARTING, desc));

	if (history_is_following && !(eflags & EXEC_FLAG_EXPLAIN_ONLY))
		HistoryEnterStartUp(desc, call.is_client);
	return call;
}

/*
 * Call this when the query of a DECLARE has started, while ActivePortal is the cursor's portal. If the client sent the
 * DECLARE, the history then counts it and the cursor's fetches as one execution.
 */
static pg_noinline void
StartCursor(const QueryDesc *desc, HookCall call)
{
	RememberCursorText(desc);
	if (client.utility == T_DeclareCursorStmt && call.depth == 1 && ActivePortal)
		KeepExecutionInPortal(ActivePortal);
}

static pg_noinline void
FollowStartUp(QueryDesc *desc, int eflags)
{
	HookCall call = EnterStartUp(desc, eflags);

	if (MayMatterToProfile())
		StartQuery(desc, eflags, IsTopOfProfile(call, desc->sourceText), next_ExecutorStart);
	else
		StartUnprofiled(desc, eflags);
	if (unlikely(enclosing.utility == T_DeclareCursorStmt) && IsSameSource(desc->sourceText, enclosing.source))
		StartCursor(desc, call);
	EndHookCall(call, false);
}

static void
tsc_ExecutorStart(QueryDesc *queryDesc, int eflags)
{
	if (is_following && (MustEnterHook() || unlikely(enclosing.utility == T_DeclareCursorStmt)))
		FollowStartUp(queryDesc, eflags);
	else if (is_following && MayMatterToProfile())
		StartQuery(queryDesc, eflags, false, next_ExecutorStart);
	else
		StartUnprofiled(queryDesc, eflags);
}

/* Only a plan that writes has work left for ExecutorFinish: AFTER triggers, and CTEs that were not read to the end. */
static inline bool
Writes(const QueryDesc *desc)
{
	return desc->operation != CMD_SELECT || desc->plannedstmt->hasModifyingCTE;
}

static pg_noinline HookCall
EnterRun(const QueryDesc *desc, bool at_finish)
{
	HookCall call = BeginHookCall(ClientEntersExecutor(PHASE_RUNNING, desc));

	if (history_is_following)
		HistoryEnterRun(desc, at_finish, call.is_client, IsTimedByUs(desc));
	if (history_is_following && !at_finish && Writes(desc))
		HookIndexesOfPlan(desc);
	if (call.is_client)
		BeginUsage();
	return call;
}

static inline void
RunPlan(EXECUTOR_RUN_PARAMS)
{
	if (unlikely(followed_queries > 0))
		RunQuery(EXECUTOR_RUN_ARGS, next_ExecutorRun);
	else
		next_ExecutorRun(EXECUTOR_RUN_ARGS);
}

static pg_noinline void
FollowRun(EXECUTOR_RUN_PARAMS)
{
	HookCall call = EnterRun(queryDesc, false);

	/* If the client fetches the portal's rows in pieces, the history must count them all as one execution. */
	if (call.is_client && unlikely(count != 0 || !ActivePortal->atStart))
		KeepExecutionInPortal(ActivePortal);
	RunPlan(EXECUTOR_RUN_ARGS);
	if (call.is_client)
		EndUsage(queryDesc->estate->es_processed);
	EndHookCall(call, !Writes(queryDesc));
}

static void
tsc_ExecutorRun(EXECUTOR_RUN_PARAMS)
{
	if (MustEnterHook())
		FollowRun(EXECUTOR_RUN_ARGS);
	else
		RunPlan(EXECUTOR_RUN_ARGS);
}

static inline void
FinishPlan(QueryDesc *desc)
{
	if (unlikely(followed_queries > 0))
		FinishQuery(desc, next_ExecutorFinish);
	else
		next_ExecutorFinish(desc);
}

static pg_noinline void
FollowFinish(QueryDesc *desc)
{
	HookCall call = EnterRun(desc, true);

	FinishPlan(desc);
	if (call.is_client)
		EndUsage(0);
	EndHookCall(call, true);
}

static void
tsc_ExecutorFinish(QueryDesc *queryDesc)
{
	if (MustEnterHook() && Writes(queryDesc))
		FollowFinish(queryDesc);
	else
		FinishPlan(queryDesc);
}

static void
tsc_ExecutorEnd(QueryDesc *queryDesc)
{
	if (unlikely(queryDesc->estate->es_instrument))
		EndQuery(queryDesc, next_ExecutorEnd);
	else
		next_ExecutorEnd(queryDesc);
}

/*
 * Reports a utility statement to client.c and the history. An EXECUTE gets no entry on call_stack, because the history
 * shows its prepared statement instead. Nor does a subcommand, whose time counts for the command that issued it.
 */
static pg_noinline HookCall
EnterUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context)
{
	HookCall call = BeginHookCall(ClientEntersUtility(pstmt, source, context));

	is_following = true;
	if (IsA(pstmt->utilityStmt, CopyStmt))
		HookIndexesOfCopies();
	if (!history_is_following || context == PROCESS_UTILITY_SUBCOMMAND)
		return call;
	if (!IsA(pstmt->utilityStmt, ExecuteStmt))
	{
		HistoryEnterUtility(pstmt, source, call.is_client);
		if (call.is_client)
			BeginUsage();
	}
	else if (call.is_client)
		HistoryEnterExecute(pstmt, source);
	return call;
}

/* Returns the rows of a utility statement, for the commands for which pg_stat_statements does. */
static inline uint64
CountUtilityRows(const QueryCompletion *qc)
{
	CommandTag tag = qc ? qc->commandTag : CMDTAG_UNKNOWN;

	return tag == CMDTAG_COPY || tag == CMDTAG_FETCH || tag == CMDTAG_SELECT || tag == CMDTAG_REFRESH_MATERIALIZED_VIEW
		? qc->nprocessed
		: 0;
}

static pg_noinline void
FollowUtility(PROCESS_UTILITY_PARAMS)
{
	HookCall call = EnterUtility(pstmt, queryString, context);
	UtilityFacts facts = CopyUtilityFacts(pstmt);

	if (IsA(pstmt->utilityStmt, ExecuteStmt) && !MayMatterToProfile() && enclosing.source == NULL)
		next_ProcessUtility(PROCESS_UTILITY_ARGS);
	else
		RunUtility(PROCESS_UTILITY_ARGS, context == PROCESS_UTILITY_TOPLEVEL && IsTopOfProfile(call, queryString),
			next_ProcessUtility);
	if (call.is_client)
	{
		EndUsage(CountUtilityRows(qc));
		ClientLeavesUtility(facts);
	}
	else
		LeaveCalls(call.depth);
}

static void
tsc_ProcessUtility(PROCESS_UTILITY_PARAMS)
{
	const Node *utility = pstmt->utilityStmt;

	if (is_following ||
		unlikely(IsAlwaysFollowed(utility) && (context == PROCESS_UTILITY_TOPLEVEL || IsA(utility, ExplainStmt))))
		FollowUtility(PROCESS_UTILITY_ARGS);
	else
		next_ProcessUtility(PROCESS_UTILITY_ARGS);
}

void
LogEndedRecords(void)
{
	const Record *record;

	while (unlikely((record = TakeRecordToLog()) != NULL))
	{
		HOLD_INTERRUPTS();
		LogProfile(record);
		RESUME_INTERRUPTS();
	}
}

void
InstallLateHooks(void)
{
	InstallTransactionCallbacks();
	FollowLines();
	FollowOtherLanguages();
}

void
InstallHooks(void)
{
	next_post_parse_analyze = post_parse_analyze_hook;
	post_parse_analyze_hook = tsc_post_parse_analyze;
	INSTALL_HOOK(planner, tsc_planner);
	INSTALL_HOOK(ExecutorStart, tsc_ExecutorStart);
	INSTALL_HOOK(ExecutorRun, tsc_ExecutorRun);
	INSTALL_HOOK(ExecutorFinish, tsc_ExecutorFinish);
	INSTALL_HOOK(ExecutorEnd, tsc_ExecutorEnd);
	INSTALL_HOOK(ProcessUtility, tsc_ProcessUtility);
	TakePluginSlot();
}
