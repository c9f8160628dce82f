/*
 * pg_tsc_instr.c
 *	  Cheaper per-node timing for EXPLAIN ANALYZE and auto_explain: settings and hooks.
 */
#include "postgres.h"

#include "compat.h"

#include "tcop/pquery.h"
#include "tcop/utility.h"

#include "clock/watch.h"
#include "executor/attach.h"
#include "executor/query.h"
#include "functions/preload.h"

PG_MODULE_MAGIC;

static ExecutorStart_hook_type next_ExecutorStart;
static ExecutorRun_hook_type next_ExecutorRun;
static ExecutorFinish_hook_type next_ExecutorFinish;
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

static void
DefineSettings(void)
{
	DefineCustomEnumVariable(MODE_SETTING, "Selects how plan nodes are timed.", NULL, &timing_mode, MODE_AUTO,
		timing_mode_options, PGC_USERSET, GUC_EXPLAIN, CheckMode, NULL, NULL);

	DefineCustomRealVariable("pg_tsc_instr.sample_interval", "Sets the mean time between samples in sampled mode.",
		"The time grows with each second that a query runs, up to tenfold.", &sample_interval_ms, 1, 0.1, 100,
		PGC_SUSET, GUC_UNIT_MS | GUC_EXPLAIN, NULL, NULL, NULL);

	DefineCustomIntVariable(LEADER_SETTING, "Carries a query's mode to its parallel workers. For internal use.", NULL,
		&leader_state, 0, 0, LEADER_STATE_MAX, PGC_SUSET, GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE,
		NULL, NULL, NULL);

	MarkGUCPrefixReserved("pg_tsc_instr");
}

/* Looks at the options only after chaining, because auto_explain may add to them. */
static void
tsc_ExecutorStart(QueryDesc *queryDesc, int eflags)
{
	next_ExecutorStart(queryDesc, eflags);
	if (unlikely(queryDesc->estate->es_instrument) && !(eflags & EXEC_FLAG_EXPLAIN_ONLY))
		StartTimedQuery(queryDesc);
}

/* Kept out of line, so that other queries do not pay for its stack frame. */
static pg_noinline void
RunInstrumented(EXECUTOR_RUN_PARAMS)
{
	TimedQuery *query = FindTimedQuery(queryDesc);

	if (query)
		WHILE_RUNNING(query, next_ExecutorRun(EXECUTOR_RUN_ARGS));
	else
		next_ExecutorRun(EXECUTOR_RUN_ARGS);
}

static void
tsc_ExecutorRun(EXECUTOR_RUN_PARAMS)
{
	if (unlikely(queryDesc->estate->es_instrument))
		RunInstrumented(EXECUTOR_RUN_ARGS);
	else
		next_ExecutorRun(EXECUTOR_RUN_ARGS);
}

/*
 * Hands the times to core. EXPLAIN, auto_explain and parallel workers all read
 * them after this and before ExecutorEnd, so that needs no hook.
 */
static pg_noinline void
FinishInstrumented(QueryDesc *queryDesc)
{
	TimedQuery *query = FindTimedQuery(queryDesc);

	/* Only writable CTEs still have nodes to run. */
	if (query && queryDesc->estate->es_auxmodifytables != NIL)
		WHILE_RUNNING(query, next_ExecutorFinish(queryDesc));
	else
		next_ExecutorFinish(queryDesc);
	if (query)
		FinishTimedQuery(query);
}

static void
tsc_ExecutorFinish(QueryDesc *queryDesc)
{
	if (unlikely(queryDesc->estate->es_instrument))
		FinishInstrumented(queryDesc);
	else
		next_ExecutorFinish(queryDesc);
}

#define PROCESS_UTILITY_PARAMS \
	PlannedStmt *pstmt, const char *queryString, bool readOnlyTree, ProcessUtilityContext context, \
		ParamListInfo params, QueryEnvironment *queryEnv, DestReceiver *dest, QueryCompletion *qc
#define PROCESS_UTILITY_ARGS pstmt, queryString, readOnlyTree, context, params, queryEnv, dest, qc

/* Notes that someone is waiting to read a plan, and should hear if its times are bad. */
static pg_noinline void
ProcessExplain(PROCESS_UTILITY_PARAMS)
{
	bool was_explaining = running.explaining;

	/* Calibrate now if need be, where it is not part of the Execution Time. */
	ResolveMode(timing_mode);

	running.explaining = true;
	PG_TRY();
	{
		next_ProcessUtility(PROCESS_UTILITY_ARGS);
	}
	PG_FINALLY();
	{
		running.explaining = was_explaining;
	}
	PG_END_TRY();
}

static void
tsc_ProcessUtility(PROCESS_UTILITY_PARAMS)
{
	if (IsA(pstmt->utilityStmt, ExplainStmt))
		ProcessExplain(PROCESS_UTILITY_ARGS);
	else
		next_ProcessUtility(PROCESS_UTILITY_ARGS);
}

#define INSTALL_HOOK(name) \
	do \
	{ \
		next_##name = name##_hook ? name##_hook : standard_##name; \
		name##_hook = tsc_##name; \
	} while (0)

/* Touches no clock: every connection and worker comes here, and most time nothing. */
void
_PG_init(void)
{
	NoteHowLoaded();
	LearnCoreWrappers();
	DefineSettings();

	INSTALL_HOOK(ExecutorStart);
	INSTALL_HOOK(ExecutorRun);
	INSTALL_HOOK(ExecutorFinish);
	INSTALL_HOOK(ProcessUtility);
}
