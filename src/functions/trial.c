/*
 * trial.c
 *	  Runs a user's statement repeatedly, for pg_tsc_compare to time.
 *
 * The statement is planned once and run as EXPLAIN ANALYZE would run it: through every module's hooks, with the
 * caller's rights, and discarding its rows. The trial as a whole, and each run within it, is a subtransaction that is
 * always rolled back.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "commands/dbcommands.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "clock/clock.h"
#include "functions/functions.h"
#include "profile/profile.h"

#define NESTED_SETTING "auto_explain.log_nested_statements"

/* ExecuteTrial's arguments and result. */
typedef struct TrialRun
{
	TimingMode mode;
	int instrument_options;
	int64 elapsed_ns;
} TrialRun;

/* The callback that was given to WithTrial. */
typedef struct TrialBody
{
	void (*function)(Trial *trial, void *arg);
	void *arg;
} TrialBody;

/*
 * Calls a function in a subtransaction, and rolls that back, which also restores settings and XactReadOnly. An error
 * is thrown again after the rollback.
 */
static void
CallAndRollBack(Trial *trial, void (*function)(Trial *trial, void *arg), void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		function(trial, arg);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;

	/* If the caller's transaction is not read-only, our XactReadOnly refused the write, so say how to allow it. */
	if (error && error->sqlerrcode == ERRCODE_READ_ONLY_SQL_TRANSACTION && !XactReadOnly && !error->hint)
		error->hint = pstrdup(trial->writes_hint);
	if (error)
		ReThrowError(error);
}

/*
 * An error context callback. Makes an error's position point into the statement under trial, and not into the
 * statement that called pg_tsc_compare.
 */
static void
LocateError(void *text)
{
	int position = geterrposition();

	if (position > 0)
	{
		errposition(0);
		internalerrposition(position);
		internalerrquery(text);
	}
}

static void
Refuse(const char *what, const char *hint)
{
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("cannot compare %s", what), errhint("%s", hint));
}

static RawStmt *
ParseOneStatement(const char *text)
{
	const char *hint = "Pass one SELECT, VALUES, INSERT, UPDATE, DELETE or MERGE statement.";
	List *statements = pg_parse_query(text);
	Node *statement;

	if (list_length(statements) != 1)
		Refuse(statements ? "several statements at once" : "an empty query", hint);
	statement = linitial_node(RawStmt, statements)->stmt;
	if (IsA(statement, ExplainStmt))
		Refuse("an EXPLAIN", "Pass the statement itself, without EXPLAIN.");
	if (!IsA(statement, SelectStmt) && !IsA(statement, InsertStmt) && !IsA(statement, UpdateStmt) &&
		!IsA(statement, DeleteStmt) && !IsMergeStmt(statement))
		Refuse("a utility command", hint);
	return linitial(statements);
}

/* Sets trial->plan, or raises an error if the statement is not one that can be compared. */
static void
PlanTrial(Trial *trial)
{
	List *queries = pg_analyze_and_rewrite_fixedparams(ParseOneStatement(trial->text), trial->text, NULL, 0, NULL);
	PlannedStmt *plan;

	if (list_length(queries) != 1)
		Refuse("a statement that rules turn into several, or none", "Pass one of the statements that the rules run.");
	if (linitial_node(Query, queries)->commandType == CMD_UTILITY)
		Refuse("a statement that has no plan of its own", "Pass a plain query, without INTO.");

	plan = trial->plan = PlanQuery(linitial(queries), trial->text, CURSOR_OPT_PARALLEL_OK);

	/* XactReadOnly is not enough, because a read-only transaction may still write to temporary tables. */
	if (!trial->allow_writes && !CommandIsReadOnly(plan))
		ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
			errmsg("cannot compare a statement that writes or locks rows"), errhint("%s", trial->writes_hint));
}

/* The part of WithTrial that runs in the subtransaction. "arg" is a TrialBody. */
static void
PlanAndCall(Trial *trial, void *arg)
{
	const TrialBody *body = arg;
	ErrorContextCallback locator = {error_context_stack, LocateError, (void *) trial->text};

	/* Turn profiling off, because it would add instrumentation to the runs that are meant to have none. */
	set_config_option(PROFILE_SETTING, "off", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
	XactReadOnly |= !trial->allow_writes;
	error_context_stack = &locator;
	PlanTrial(trial);
	error_context_stack = locator.previous;
	body->function(trial, body->arg);
}

/* Returns the hint for a refused write. Call this before the trial sets XactReadOnly. */
static const char *
WritesHint(void)
{
	if (RecoveryInProgress())
		return "Compare it on the primary, with allow_writes => true.";
	if (XactReadOnly)
		return "Compare it in a read-write transaction, with allow_writes => true.";
	return "Pass allow_writes => true. Each run is then rolled back, but leaves dead rows and WAL.";
}

void
WithTrial(Trial *trial, void (*body)(Trial *trial, void *arg), void *arg)
{
	trial->writes_hint = WritesHint();
	CallAndRollBack(trial, PlanAndCall, &(TrialBody){body, arg});
}

typedef struct CallCount
{
	Bitmapset *seen; /* plan_node_ids, because the walker can reach a subplan more than once */
	double calls;
} CallCount;

/* Returns among how many processes the node's calls were spread. */
static int
CountProcesses(const PlanState *node)
{
	const WorkerNodeInstrumentation *workers = node->worker_instrument;
	int count = parallel_leader_participation;

	for (int i = 0; workers && i < workers->num_workers; i++)
		count += InstrLoops(&workers->instrument[i]) > 0;
	return Max(count, 1);
}

/*
 * A plan tree walker that adds up the calls of nodes per process, in the CallCount "arg". A node is called once for
 * each row and once more for each loop. Hash and Bitmap Index Scan return all their rows in one call per loop.
 */
static bool
CountNodeCalls(PlanState *node, void *arg)
{
	CallCount *count = arg;
	NodeInstrumentation *instr = node->instrument;
	double rows = 0;

	if (instr == NULL || bms_is_member(Max(node->plan->plan_node_id, 0), count->seen))
		return false;
	count->seen = bms_add_member(count->seen, Max(node->plan->plan_node_id, 0));
	if (!IsA(node, HashState) && !IsA(node, BitmapIndexScanState))
		rows = InstrRows(instr);
	count->calls += (rows + InstrLoops(instr)) / CountProcesses(node);
	return planstate_tree_walker(node, CountNodeCalls, count);
}

/* Returns the hint for when another module, usually auto_explain, instruments the runs. */
static const char *
InstrumentedHint(void)
{
	const char *nested = GetConfigOption(NESTED_SETTING, true, false);

	if (nested == NULL || strcmp(nested, "on") != 0)
		return "Ask a superuser for a connection in which that module is turned off.";
	if (MaySetSuperuserSetting(NESTED_SETTING))
		return "Run SET " NESTED_SETTING " = off, and try again.";
	return psprintf("Ask a superuser to run this, and then connect again:\n"
					"ALTER ROLE %s IN DATABASE %s SET " NESTED_SETTING " = off;",
		quote_identifier(GetUserNameFromId(GetAuthenticatedUserId(), false)),
		quote_identifier(get_database_name(MyDatabaseId)));
}

/* The part of RunTrial that runs in the subtransaction. "arg" is a TrialRun. Counting the calls is not timed. */
static void
ExecuteTrial(Trial *trial, void *arg)
{
	TrialRun *run = arg;
	QueryDesc *desc;
	int64 start;

	set_config_option(MODE_SETTING, ModeName(run->mode), PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
	PushCopiedSnapshot(GetActiveSnapshot());
	UpdateActiveSnapshotCommandId();
	desc = CreateQueryDesc(trial->plan, trial->text, GetActiveSnapshot(), InvalidSnapshot, None_Receiver, NULL, NULL,
		run->instrument_options);

	start = ReadSystemClock();
	ExecutorStart(desc, 0);
	if (desc->estate->es_instrument != run->instrument_options)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("another module instruments the runs, so there is no plain run to compare with"),
			errhint("%s", InstrumentedHint()));
	ExecutorRunToEnd(desc);
	ExecutorFinish(desc);
	run->elapsed_ns = ReadSystemClock() - start;

	if (run->instrument_options)
	{
		CallCount count = {0};

		CountNodeCalls(desc->planstate, &count);
		trial->node_calls = count.calls;
		bms_free(count.seen);
	}

	start = ReadSystemClock();
	ExecutorEnd(desc);
	run->elapsed_ns += ReadSystemClock() - start;
	FreeQueryDesc(desc);
	PopActiveSnapshot();
}

RunTime
RunTrial(Trial *trial, TimingMode mode, int instrument_options)
{
	TrialRun run = {mode, instrument_options, 0};
	int64 queued_before = ReadQueuedNs();

	CHECK_FOR_INTERRUPTS();
	CallAndRollBack(trial, ExecuteTrial, &run);
	return (RunTime){(double) run.elapsed_ns, (double) (ReadQueuedNs() - queued_before)};
}
