/*
 * meddler.c
 *	  A module that does to plans what other extensions do, and reports on them.
 *
 * meddler.action is one of:
 *	 wrap		replace every node's ExecProcNode with our own, at start-up
 *	 chain		put ours around whatever is there, before each run
 *	 spread		copy the top node's ExecProcNode to all nodes, before each run
 *	 lend		give all nodes the ExecProcNode that the last query's top node ended with
 *	 bypass		remove whatever wrapper the top node's outer child has, before each run
 *	 share		let the members of the top Append share one Instrumentation
 *	 renumber	give all nodes the same id
 *	 set_mode	set pg_tsc_instr.mode to off between start-up and the run
 *	 dawdle		wait before each run
 *	 peek		after each run, send a NOTICE with each node's time so far
 *	 print		end each node's loop first, as printing the plan would
 *
 * With meddler.report on, each process sends a NOTICE for each node.
 */
#include "postgres.h"

#include "compat.h"

#include <dlfcn.h>
#include <sys/resource.h>

#include "access/parallel.h"
#include "nodes/nodeFuncs.h"
#include "utils/backend_status.h"
#include "utils/fmgrprotos.h"
#include "utils/wait_event.h"

#include "clock/clock.h"
#include "pause.h"

PG_MODULE_MAGIC;

SQL_FUNCTION(meddler_calls);
SQL_FUNCTION(meddler_doze);
SQL_FUNCTION(meddler_forbid_threads);
SQL_FUNCTION(meddler_found_function_hooks);
SQL_FUNCTION(meddler_freeze_status);
SQL_FUNCTION(meddler_interruptions);
SQL_FUNCTION(meddler_instrument_flags);
SQL_FUNCTION(meddler_slow_hash);
SQL_FUNCTION(meddler_spin);
SQL_FUNCTION(meddler_spun_ms);

static char *action;
static bool report;
static int64 calls;
static int instrument_flags;
static int64 spun_ns[2];
static ExecProcNodeMtd chained[64];
static ExecProcNodeMtd borrowed;
static ExecutorStart_hook_type next_start;
static ExecutorRun_hook_type next_run;
static ExecutorEnd_hook_type next_end;

static bool
Doing(const char *name, const QueryDesc *desc)
{
	return desc->instrument_options && strcmp(action, name) == 0;
}

static TupleTableSlot *
OwnWrapper(PlanState *node)
{
	TupleTableSlot *slot;

	calls++;
	InstrStartNode(node->instrument);
	slot = node->ExecProcNodeReal(node);
	InstrStopNode(node->instrument, TupIsNull(slot) ? 0 : 1);
	return slot;
}

static TupleTableSlot *
ChainingWrapper(PlanState *node)
{
	calls++;
	return chained[node->plan->plan_node_id](node);
}

static bool
SetWrapper(PlanState *node, void *wrapper)
{
	if (wrapper == ChainingWrapper && node->ExecProcNode != ChainingWrapper)
		chained[node->plan->plan_node_id] = node->ExecProcNode;
	node->ExecProcNode = wrapper;
	return planstate_tree_walker(node, SetWrapper, wrapper);
}

static bool
Renumber(PlanState *node, void *unused)
{
	node->plan->plan_node_id = 0;
	return planstate_tree_walker(node, Renumber, NULL);
}

/* Names the library that the node's wrapper is in, and its rows. */
static bool
Report(PlanState *node, void *unused)
{
	Dl_info library = {0};

	dladdr((void *) node->ExecProcNode, &library);
	elog(NOTICE, "%s %s %s %.0f", IsParallelWorker() ? "worker" : "leader", IsA(node, HashJoinState) ? "join" : "other",
		strstr(library.dli_fname, "/pg_tsc_instr.so") ? "ours" : "theirs",
		node->instrument->ntuples + node->instrument->tuplecount);
	return planstate_tree_walker(node, Report, NULL);
}

static bool
ReportTime(PlanState *node, void *unused)
{
	if (strcmp(action, "print") == 0)
		InstrEndLoop(node->instrument);
	elog(NOTICE, "time %f", (double) InstrTotalNs(node->instrument) / ONE_MILLISECOND);
	return planstate_tree_walker(node, ReportTime, NULL);
}

static void
MeddleAtStart(QueryDesc *desc, int eflags)
{
	next_start(desc, eflags);
	if (Doing("wrap", desc))
		SetWrapper(desc->planstate, OwnWrapper);
	if (Doing("renumber", desc))
		Renumber(desc->planstate, NULL);
	if (Doing("share", desc) && IsA(desc->planstate, AppendState))
	{
		AppendState *append = castNode(AppendState, desc->planstate);

		for (int i = 1; i < append->as_nplans; i++)
			append->appendplans[i]->instrument = append->appendplans[0]->instrument;
	}
	if (Doing("set_mode", desc) && !IsParallelWorker())
		SetConfigOption("pg_tsc_instr.mode", "off", PGC_USERSET, PGC_S_SESSION);
}

static void
MeddleAtRun(EXECUTOR_RUN_PARAMS)
{
	if (Doing("chain", queryDesc))
		SetWrapper(queryDesc->planstate, ChainingWrapper);
	if (Doing("spread", queryDesc))
		SetWrapper(queryDesc->planstate, queryDesc->planstate->ExecProcNode);
	if (strcmp(action, "lend") == 0 && borrowed)
		SetWrapper(queryDesc->planstate, borrowed);
	if (Doing("bypass", queryDesc) && outerPlanState(queryDesc->planstate))
		outerPlanState(queryDesc->planstate)->ExecProcNode = outerPlanState(queryDesc->planstate)->ExecProcNodeReal;
	if (Doing("dawdle", queryDesc))
		SleepIsInterrupted(3);
	next_run(EXECUTOR_RUN_ARGS);
	if (Doing("peek", queryDesc) || Doing("print", queryDesc))
		ReportTime(queryDesc->planstate, NULL);
}

static void
MeddleAtEnd(QueryDesc *desc)
{
	instrument_flags |= desc->estate->es_instrument;
	if (Doing("", desc))
		borrowed = desc->planstate->ExecProcNode;
	if (report && desc->instrument_options)
		Report(desc->planstate, NULL);
	next_end(desc);
}

void
_PG_init(void)
{
	DefineCustomStringVariable("meddler.action", "What to do.", NULL, &action, "", PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("meddler.report", "Report.", NULL, &report, false, PGC_USERSET, 0, NULL, NULL, NULL);
	next_start = ExecutorStart_hook ? ExecutorStart_hook : standard_ExecutorStart;
	next_run = ExecutorRun_hook ? ExecutorRun_hook : standard_ExecutorRun;
	next_end = ExecutorEnd_hook ? ExecutorEnd_hook : standard_ExecutorEnd;
	ExecutorStart_hook = MeddleAtStart;
	ExecutorRun_hook = MeddleAtRun;
	ExecutorEnd_hook = MeddleAtEnd;
}

Datum
meddler_calls(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(calls);
}

/* Returns the es_instrument of all queries that have ended since the last call. */
Datum
meddler_instrument_flags(PG_FUNCTION_ARGS)
{
	int flags = instrument_flags;

	instrument_flags = 0;
	PG_RETURN_INT32(flags);
}

/* Does any library hook function calls? */
Datum
meddler_found_function_hooks(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(needs_fmgr_hook || fmgr_hook);
}

/* Sleeps for the seconds in test.nap. Being in C, it has no row of its own. */
Datum
meddler_slow_hash(PG_FUNCTION_ARGS)
{
	DirectFunctionCall1(pg_sleep, Float8GetDatum(strtod(GetConfigOption("test.nap", false, false), NULL)));
	return PG_GETARG_DATUM(0);
}

/* Sleeps for some milliseconds, and returns 1 if a signal cut that short. */
Datum
meddler_interruptions(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT32(SleepIsInterrupted(PG_GETARG_INT32(0)));
}

/* Like meddler_spin, but sleeps, with a wait event. */
Datum
meddler_doze(PG_FUNCTION_ARGS)
{
	int64 start = ReadSystemClock();

	pgstat_report_wait_start(PG_WAIT_EXTENSION);
	pg_usleep(PG_GETARG_INT32(0));
	pgstat_report_wait_end();
	spun_ns[PG_GETARG_INT32(1) != 0] += ReadSystemClock() - start;
	PG_RETURN_BOOL(true);
}

/* Is busy for some microseconds, adds the time that really took to account 0 or 1, and returns true. */
Datum
meddler_spin(PG_FUNCTION_ARGS)
{
	int64 start = ReadSystemClock();
	int64 ns = 0;

	while (ns < PG_GETARG_INT32(0) * ONE_MICROSECOND)
		ns = ReadSystemClock() - start;
	spun_ns[PG_GETARG_INT32(1) != 0] += ns;
	PG_RETURN_BOOL(true);
}

/* Returns an account's time, and empties it. */
Datum
meddler_spun_ms(PG_FUNCTION_ARGS)
{
	int64 *account = &spun_ns[PG_GETARG_INT32(0) != 0];
	double ms = (double) *account / ONE_MILLISECOND;

	*account = 0;
	PG_RETURN_FLOAT8(ms);
}

Datum
meddler_forbid_threads(PG_FUNCTION_ARGS)
{
	setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0});
	PG_RETURN_VOID();
}

/* Waits for an advisory lock halfway through a change of its row of pg_stat_activity. */
Datum
meddler_freeze_status(PG_FUNCTION_ARGS)
{
	MyBEEntry->st_changecount++;
	DirectFunctionCall1(pg_advisory_xact_lock_int8, PG_GETARG_DATUM(0));
	MyBEEntry->st_changecount++;
	PG_RETURN_VOID();
}
