/*
 * pg_tsc_instr.c
 *	  Cheap per-node timing, and a profile of where a statement's time went: settings and hooks.
 */
#include "postgres.h"

#include "compat.h"

#include "parser/analyze.h"
#include "tcop/pquery.h"

#include "functions/functions.h"
#include "history/store.h"
#include "history/worker.h"
#include "hooks/hooks.h"
#include "output/output.h"
#include "profile/profile.h"
#include "profile/slot.h"
#include "sampler/sampler.h"
#include "timing/timing.h"

PG_MODULE_MAGIC;

static const struct config_enum_entry profile_options[] = {
	{"explain", PROFILE_EXPLAIN, false},
	{"all", PROFILE_ALL, false},
	{"off", PROFILE_OFF, false},
	{NULL, 0, false},
};

static const struct config_enum_entry log_format_options[] = {
	{"text", LOG_AS_TEXT, false},
	{"json", LOG_AS_JSON, false},
	{NULL, 0, false},
};

static post_parse_analyze_hook_type next_post_parse_analyze;
static planner_hook_type next_planner;
static ExecutorStart_hook_type next_ExecutorStart;
static ExecutorRun_hook_type next_ExecutorRun;
static ExecutorFinish_hook_type next_ExecutorFinish;
static ExecutorEnd_hook_type next_ExecutorEnd;
static ProcessUtility_hook_type next_ProcessUtility;

/*
 * Refuses a SET statement that this CPU can never honour. Stored settings,
 * function SET clauses and parallel workers get a fallback instead, so that a
 * database still works after it has moved to another machine.
 */
static bool
CheckMode(int *newval, void **extra, GucSource source)
{
	const char *obstacle;

	if (source != PGC_S_SESSION || ActivePortal == NULL || ActivePortal->commandTag != CMDTAG_SET ||
		(*newval != MODE_TSC && *newval != MODE_TSC_ORDERED))
		return true;

	obstacle = WhyCpuCannotCount(GetCpuFacts(), *newval == MODE_TSC_ORDERED);
	if (obstacle)
	{
		GUC_check_errdetail("This mode is not available, because %s.", obstacle);
		GUC_check_errhint("Use \"auto\" or \"sampled\", which work on any CPU.");
	}
	return obstacle == NULL;
}

/* A wait of a statement that was not profiled must not pass for the next one's. */
static void
AssignProfileScope(int scope, void *extra)
{
	if (scope != profile_scope)
		ForgetLockWait();
}

static void
DefineSettings(void)
{
	DefineCustomEnumVariable(MODE_SETTING, "Selects how plan nodes are timed.", NULL, &timing_mode, MODE_AUTO,
		timing_mode_options, PGC_USERSET, GUC_EXPLAIN, CheckMode, NULL, NULL);

	DefineCustomRealVariable("pg_tsc_instr.sample_interval", "Sets the mean time between samples.",
		"The time grows with each second that a query runs, up to tenfold.", &sample_interval_ms, 1, 0.1, 100,
		PGC_SUSET, GUC_UNIT_MS | GUC_EXPLAIN, NULL, NULL, NULL);

	DefineCustomEnumVariable(PROFILE_SETTING, "Selects the statements that are profiled.", NULL, &profile_scope,
		PROFILE_EXPLAIN, profile_options, PGC_USERSET, 0, NULL, AssignProfileScope, NULL);

	DefineCustomIntVariable("pg_tsc_instr.log_min_duration",
		"Sets the time from which a profiled statement's profile is logged, whether it ended or failed.",
		"-1 logs none, and 0 all.", &log_min_duration_ms, -1, -1, INT_MAX, PGC_SUSET, GUC_UNIT_MS, NULL, NULL, NULL);

	DefineCustomEnumVariable("pg_tsc_instr.log_format", "Selects the form of a logged profile.", NULL, &log_format,
		LOG_AS_TEXT, log_format_options, PGC_SUSET, 0, NULL, NULL, NULL);

	DefineCustomBoolVariable("pg_tsc_instr.history", "Follows a session's statements, for the history.", NULL,
		&history_is_on, true, PGC_SUSET, 0, NULL, AssignHistory, NULL);

	DefineCustomIntVariable("pg_tsc_instr.history_interval", "Sets the mean time between the history's looks.",
		"It is lengthened where the looks would take more than 5% of a core.", &history_interval_ms, 10, 1, 1000,
		PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);

	DefineLeaderSettings();
}

static inline bool
MayBeProfiled(const Query *query)
{
	return profile_scope == PROFILE_ALL || open_record || (query->utilityStmt && IsA(query->utilityStmt, ExplainStmt));
}

static pg_noinline void
FollowParsing(ParseState *state, Query *query, HookJumbleState *jumble)
{
	bool is_for_client = MayBeProfiled(query) && running.frame == NULL && debug_query_string &&
		state->p_sourcetext == debug_query_string;

	NoteParsed(state->p_sourcetext, query, is_for_client);
	if (is_for_client)
		NoteSlowParse(debug_query_string);
	if (next_post_parse_analyze)
		next_post_parse_analyze(state, query, jumble);
}

/* Each hook is a test or two for a statement that is none of our business. The rest must stay out of line. */
static void
tsc_post_parse_analyze(ParseState *state, Query *query, HookJumbleState *jumble)
{
	if (unlikely(MayBeProfiled(query) || query->stmt_location > 0))
		FollowParsing(state, query, jumble);
	else if (next_post_parse_analyze)
		next_post_parse_analyze(state, query, jumble);
}

static PlannedStmt *
tsc_planner(PLANNER_PARAMS)
{
	if (MayMatterToProfile())
		return PlanStatement(PLANNER_ARGS, next_planner);
	return next_planner(PLANNER_ARGS);
}

static void
tsc_ExecutorStart(QueryDesc *queryDesc, int eflags)
{
	if (MayMatterToProfile() || unlikely(queryDesc->instrument_options))
		StartQuery(queryDesc, eflags, next_ExecutorStart);
	else
	{
		next_ExecutorStart(queryDesc, eflags);
		if (unlikely(queryDesc->estate->es_instrument))
			NoteInstrumentedQuery(queryDesc, eflags);
	}
}

static void
tsc_ExecutorRun(EXECUTOR_RUN_PARAMS)
{
	if (unlikely(followed_queries > 0))
		RunQuery(EXECUTOR_RUN_ARGS, next_ExecutorRun);
	else
		next_ExecutorRun(EXECUTOR_RUN_ARGS);
}

static void
tsc_ExecutorFinish(QueryDesc *queryDesc)
{
	if (unlikely(followed_queries > 0))
		FinishQuery(queryDesc, next_ExecutorFinish);
	else
		next_ExecutorFinish(queryDesc);
}

static void
tsc_ExecutorEnd(QueryDesc *queryDesc)
{
	if (unlikely(queryDesc->estate->es_instrument))
		EndQuery(queryDesc, next_ExecutorEnd);
	else
		next_ExecutorEnd(queryDesc);
}

static void
tsc_ProcessUtility(PROCESS_UTILITY_PARAMS)
{
	if (IsA(pstmt->utilityStmt, TransactionStmt))
		NoteTransactionStatement((const TransactionStmt *) pstmt->utilityStmt);
	if (MayMatterToProfile() ||
		unlikely(enclosing.source || IsA(pstmt->utilityStmt, ExplainStmt) || IsA(pstmt->utilityStmt, DiscardStmt)))
		RunUtility(PROCESS_UTILITY_ARGS, next_ProcessUtility);
	else
		next_ProcessUtility(PROCESS_UTILITY_ARGS);
}

static long
TendHistory(void)
{
	return RunHistoryWorker(history_is_on);
}

/* Touches no clock: every connection and worker comes here, and most time nothing. */
void
_PG_init(void)
{
	bool has_history = false;

	NoteHowLoaded();
	LearnCoreWrappers();
	DefineSettings();
	if (process_shared_preload_libraries_in_progress)
	{
		RequestPositions();
		RequestProfileSlots();
		has_history = RequestHistoryState();
		RegisterSamplerWorker(has_history ? TendHistory : NULL);
	}
	MarkGUCPrefixReserved("pg_tsc_instr");

	/* We may have missed a BEGIN. */
	block_message = GetCurrentStatementStartTimestamp();
	InstallErrorHook();
	next_post_parse_analyze = post_parse_analyze_hook;
	post_parse_analyze_hook = tsc_post_parse_analyze;
	INSTALL_HOOK(planner, tsc_planner);
	INSTALL_HOOK(ExecutorStart, tsc_ExecutorStart);
	INSTALL_HOOK(ExecutorRun, tsc_ExecutorRun);
	INSTALL_HOOK(ExecutorFinish, tsc_ExecutorFinish);
	INSTALL_HOOK(ExecutorEnd, tsc_ExecutorEnd);
	INSTALL_HOOK(ProcessUtility, tsc_ProcessUtility);
	if (has_history)
	{
		RequestHistorySlots();
		EnableQueryId();
		InstallHistoryHooks();
	}
	TakePluginSlot();
}
