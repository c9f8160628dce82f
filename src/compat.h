/*
 * compat.h
 *	  Every difference between PostgreSQL 14 and 18 that this library meets, and
 *	  all that it knows of Instrumentation's fields.
 *
 * Include it straight after postgres.h.
 */
#ifndef TSC_COMPAT_H
#define TSC_COMPAT_H

#include "executor/executor.h"
#include "funcapi.h"
#include "jit/jit.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"

/* 18 dropped execute_once. */
#if PG_VERSION_NUM >= 180000
#define EXECUTOR_RUN_PARAMS QueryDesc *queryDesc, ScanDirection direction, uint64 count
#define EXECUTOR_RUN_ARGS queryDesc, direction, count
#define ExecutorRunToEnd(queryDesc) ExecutorRun(queryDesc, ForwardScanDirection, 0)
#else
#define EXECUTOR_RUN_PARAMS QueryDesc *queryDesc, ScanDirection direction, uint64 count, bool execute_once
#define EXECUTOR_RUN_ARGS queryDesc, direction, count, execute_once
#define ExecutorRunToEnd(queryDesc) ExecutorRun(queryDesc, ForwardScanDirection, 0, true)
#endif

#define PLANNER_PARAMS Query *query, const char *source, int options, ParamListInfo params
#define PLANNER_ARGS query, source, options, params

/* We hide our symbols on every version. Core expects that only from 16. */
#if PG_VERSION_NUM < 160000
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))
extern PGDLLEXPORT void _PG_init(void);
#define SQL_FUNCTION(name) PGDLLEXPORT PG_FUNCTION_INFO_V1(name)
#else
#define SQL_FUNCTION(name) PG_FUNCTION_INFO_V1(name)
#endif

#if PG_VERSION_NUM >= 150000
#include "common/pg_prng.h"
#define RandomBelow(limit) ((int) pg_prng_uint64_range(&pg_global_prng_state, 0, (limit) -1))
#define IsMergeStmt(node) IsA(node, MergeStmt)
#else
#define RandomBelow(limit) ((int) (random() % (limit)))
#define IsMergeStmt(node) false
#define MarkGUCPrefixReserved EmitWarningsOnPlaceholders
#define pg_analyze_and_rewrite_fixedparams pg_analyze_and_rewrite
#endif

#if PG_VERSION_NUM >= 180000
#define NEWER_JOIN_NAMES [JOIN_RIGHT_ANTI] = "Right Anti ", [JOIN_RIGHT_SEMI] = "Right Semi ",
#elif PG_VERSION_NUM >= 160000
#define NEWER_JOIN_NAMES [JOIN_RIGHT_ANTI] = "Right Anti ",
#else
#define NEWER_JOIN_NAMES
#endif

#if PG_VERSION_NUM >= 170000
#define TableFunctionName(function) ((function)->functype == TFT_JSON_TABLE ? "json_table" : "xmltable")
#else
#define TableFunctionName(function) "xmltable"
#endif

static inline int64
InstrTimeNs(instr_time time)
{
#if PG_VERSION_NUM >= 160000
	return INSTR_TIME_GET_NANOSEC(time);
#else
	return (int64) time.tv_sec * 1000000000 + time.tv_nsec;
#endif
}

/* Returns the time that JIT has taken for a query, in this process. */
static inline int64
JitTimeNs(const EState *estate)
{
	const JitInstrumentation *jit = estate->es_jit ? &estate->es_jit->instr : NULL;

	if (jit == NULL)
		return 0;
	return InstrTimeNs(jit->generation_counter) + InstrTimeNs(jit->inlining_counter) +
		InstrTimeNs(jit->optimization_counter) + InstrTimeNs(jit->emission_counter);
}

static inline bool
InstrHasUsageOptions(const Instrumentation *instr, int options)
{
	return instr->need_bufusage == ((options & INSTRUMENT_BUFFERS) != 0) &&
		instr->need_walusage == ((options & INSTRUMENT_WAL) != 0);
}

/* Is core timing a call of it right now? The sampler asks too, without a lock. */
static inline bool
InstrCallIsOpen(const Instrumentation *instr)
{
#if PG_VERSION_NUM >= 160000
	return __atomic_load_n(&instr->starttime.ticks, __ATOMIC_RELAXED) != 0;
#else
	return (__atomic_load_n(&instr->starttime.tv_sec, __ATOMIC_RELAXED) |
			   __atomic_load_n(&instr->starttime.tv_nsec, __ATOMIC_RELAXED)) != 0;
#endif
}

#define InstrHaveCoreTime(instr) ((instr)->need_timer = true)
#define InstrMarkAsync(instr, is_async) ((instr)->async_mode = (is_async))

/* Has a call of the current loop returned? If not, time is start-up time. */
#define InstrLoopHasBegun(instr) ((instr)->running)
#define InstrBeginLoop(instr) ((instr)->running = true)

/* Others count rows too, so this must add and never assign. */
#define InstrCountRow(instr) ((instr)->tuplecount += 1)
#define InstrRows(instr) ((instr)->ntuples + (instr)->tuplecount)
#define InstrLoops(instr) ((instr)->nloops + (instr)->running)
#define InstrAddBuffers(instr, start) BufferUsageAccumDiff(&(instr)->bufusage, &pgBufferUsage, start)
#define InstrAddWal(instr, start) WalUsageAccumDiff(&(instr)->walusage, &pgWalUsage, start)

/* Core counts a trigger's calls as rows. */
#define TriggerInstr(relation, index) (&(relation)->ri_TrigInstrument[index])
#define TriggerCalls(relation, index) ((int64) InstrRows(TriggerInstr(relation, index)))

/* Returns the time of the calls that have returned: core's, the workers', and those that we have added. */
static inline int64
InstrTotalNs(const Instrumentation *instr)
{
	return (int64) (instr->total * 1e9) + InstrTimeNs(instr->counter);
}

static inline int64
InstrOpenCallNs(const Instrumentation *instr)
{
	instr_time now;

	if (!InstrCallIsOpen(instr))
		return 0;
	INSTR_TIME_SET_CURRENT(now);
	return InstrTimeNs(now) - InstrTimeNs(instr->starttime);
}

/* These two are seconds on every version. Core adds there too, and is free to use "counter" meanwhile. */
static inline void
InstrAddTime(Instrumentation *instr, double total_ns, double startup_ns)
{
	instr->total += total_ns * 1e-9;
	instr->startup += startup_ns * 1e-9;
}

/* From 15, the right to change a superuser's setting can be granted. */
#if PG_VERSION_NUM >= 150000
#include "utils/acl.h"
#define MaySetSuperuserSetting(name) (pg_parameter_aclcheck(name, GetUserId(), ACL_SET) == ACLCHECK_OK)
#else
#define MaySetSuperuserSetting(name) superuser()
#endif

/* Returns where an existing setting got its current value. */
static inline GucSource
GetSettingSource(const char *name)
{
#if PG_VERSION_NUM >= 160000
	return find_option(name, false, false, ERROR)->source;
#else
	struct config_generic **setting = get_guc_variables();

	while (strcmp((*setting)->name, name) != 0)
		setting++;
	return (*setting)->source;
#endif
}

#if PG_VERSION_NUM < 150001
static inline void
InitMaterializedSRF(FunctionCallInfo fcinfo, bits32 flags)
{
	ReturnSetInfo *set = (ReturnSetInfo *) fcinfo->resultinfo;
	MemoryContext caller;

	Assert(flags == 0);
	if (set == NULL || !IsA(set, ReturnSetInfo) || !(set->allowedModes & SFRM_Materialize))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a set of rows cannot be returned here"));

	caller = MemoryContextSwitchTo(set->econtext->ecxt_per_query_memory);
	if (get_call_result_type(fcinfo, NULL, &set->setDesc) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "function is not declared to return rows");
	set->setResult = tuplestore_begin_heap((set->allowedModes & SFRM_Materialize_Random) != 0, false, work_mem);
	set->returnMode = SFRM_Materialize;
	MemoryContextSwitchTo(caller);
}
#endif

/* 14 takes requests for shared memory in _PG_init, before it has worked out MaxBackends. */
typedef void (*ShmemRequestHook)(void);
#if PG_VERSION_NUM >= 150000
#define CountBackends() MaxBackends

static inline void
InstallShmemRequestHook(ShmemRequestHook hook, ShmemRequestHook *next)
{
	if (shmem_request_hook == hook)
		return;
	*next = shmem_request_hook;
	shmem_request_hook = hook;
}
#else
#include "postmaster/autovacuum.h"
#include "replication/walsender.h"
#define CountBackends() (MaxConnections + autovacuum_max_workers + 1 + max_worker_processes + max_wal_senders)
#define InstallShmemRequestHook(hook, next) (hook)()
#endif

#if PG_VERSION_NUM < 160000
#define pgstat_get_local_beentry_by_index pgstat_fetch_stat_local_beentry
#endif

#endif
