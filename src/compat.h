/*
 * compat.h
 *	  Every difference between PostgreSQL versions 14 to 19 that affects this library, and the accessors for the
 *	  fields of core's Instrumentation.
 *
 * A bare number in a comment here is a major version of PostgreSQL. Include this file straight after postgres.h.
 */
#ifndef TSC_COMPAT_H
#define TSC_COMPAT_H

#include "executor/executor.h"
#include "executor/instrument.h"
#include "funcapi.h"
#include "jit/jit.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"

#include "shmem.h"

/* 18 dropped ExecutorRun's execute_once argument. */
#if PG_VERSION_NUM >= 180000
#define EXECUTOR_RUN_PARAMS QueryDesc *queryDesc, ScanDirection direction, uint64 count
#define EXECUTOR_RUN_ARGS queryDesc, direction, count
#define ExecutorRunToEnd(queryDesc) ExecutorRun(queryDesc, ForwardScanDirection, 0)
#else
#define EXECUTOR_RUN_PARAMS QueryDesc *queryDesc, ScanDirection direction, uint64 count, bool execute_once
#define EXECUTOR_RUN_ARGS queryDesc, direction, count, execute_once
#define ExecutorRunToEnd(queryDesc) ExecutorRun(queryDesc, ForwardScanDirection, 0, true)
#endif

/*
 * 19 passes an ExplainState to the planner, makes the JumbleState of post_parse_analyze_hook const, and needs
 * TupleDescFinalize to be called on a tuple descriptor that was built by hand.
 */
#if PG_VERSION_NUM >= 190000
#define PLANNER_PARAMS Query *query, const char *source, int options, ParamListInfo params, ExplainState *explain
#define PLANNER_ARGS query, source, options, params, explain
#define PlanQuery(query, source, options) pg_plan_query(query, source, options, NULL, NULL)
typedef const struct JumbleState HookJumbleState;
#else
#define PLANNER_PARAMS Query *query, const char *source, int options, ParamListInfo params
#define PLANNER_ARGS query, source, options, params
#define PlanQuery(query, source, options) pg_plan_query(query, source, options, NULL)
#define TupleDescFinalize(descriptor) ((void) 0)
typedef struct JumbleState HookJumbleState;
#endif

/*
 * Allocates the "extra" that a setting's check hook passes to its assign hook, or returns NULL. From 16 it must come
 * from guc_malloc.
 */
#if PG_VERSION_NUM >= 160000
#define AllocateSettingExtra(size) guc_malloc(LOG, size)
#else
#define AllocateSettingExtra(size) malloc(size)
#endif

/* 19 reports CLUSTER as a kind of REPACK, which has one more phase. GIN names the phases of its build from 18. */
#if PG_VERSION_NUM >= 190000
#define CLUSTER_COMMAND PROGRESS_COMMAND_REPACK
#define CLUSTER_PHASE PROGRESS_REPACK_PHASE
#define NEWER_CLUSTER_PHASES "catch-up",
#else
#define CLUSTER_COMMAND PROGRESS_COMMAND_CLUSTER
#define CLUSTER_PHASE PROGRESS_CLUSTER_PHASE
#define NEWER_CLUSTER_PHASES
#endif
#define GIN_NAMES_PHASES (PG_VERSION_NUM >= 180000)

/*
 * 16 moved the permissions that a statement needs from its range table to a list of their own.
 * FIRST_REQUIRED_PERMISSIONS is the requiredPerms of the first entry. Use it only in the body of an
 * ExecutorCheckPerms_hook whose range table is not empty.
 */
#if PG_VERSION_NUM >= 160000
#define CHECK_PERMISSIONS_PARAMS List *range_table, List *permissions, bool raises_error
#define CHECK_PERMISSIONS_ARGS range_table, permissions, raises_error
#define FIRST_REQUIRED_PERMISSIONS (permissions ? linitial_node(RTEPermissionInfo, permissions)->requiredPerms : 0)
#else
#define CHECK_PERMISSIONS_PARAMS List *range_table, bool raises_error
#define CHECK_PERMISSIONS_ARGS range_table, raises_error
#define FIRST_REQUIRED_PERMISSIONS (linitial_node(RangeTblEntry, range_table)->requiredPerms)
#endif

/*
 * We compile with -fvisibility=hidden on every version, but core's headers mark an extension's entry points as exported
 * only from 16. On older versions we mark them ourselves. SQL_FUNCTION declares a function that SQL can call.
 */
#if PG_VERSION_NUM < 160000
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))
extern PGDLLEXPORT void _PG_init(void);
#define SQL_FUNCTION(name) PGDLLEXPORT PG_FUNCTION_INFO_V1(name)
#else
#define SQL_FUNCTION(name) PG_FUNCTION_INFO_V1(name)
#endif

/* 15 added pg_prng and MERGE, and renamed two functions. RandomBelow returns a random integer in [0, limit). */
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

/* Initializers for an array of names indexed by JoinType, for the join types that were added after 14. */
#if PG_VERSION_NUM >= 180000
#define NEWER_JOIN_NAMES [JOIN_RIGHT_ANTI] = "Right Anti ", [JOIN_RIGHT_SEMI] = "Right Semi ",
#elif PG_VERSION_NUM >= 160000
#define NEWER_JOIN_NAMES [JOIN_RIGHT_ANTI] = "Right Anti ",
#else
#define NEWER_JOIN_NAMES
#endif

/* From 19, a subplan's plan_name lacks the "CTE", "InitPlan" or "SubPlan" that EXPLAIN prints before it. */
#if PG_VERSION_NUM >= 190000
#define SubplanPrefix(subplan) \
	((subplan)->subLinkType == CTE_SUBLINK ? "CTE " : (subplan)->isInitPlan ? "InitPlan " : "SubPlan ")
#else
#define SubplanPrefix(subplan) ""
#endif

/* 17 added JSON_TABLE and EXPLAIN (SERIALIZE). */
#if PG_VERSION_NUM >= 170000
#define TableFunctionName(function) ((function)->functype == TFT_JSON_TABLE ? "json_table" : "xmltable")
#define IsSerializing(dest) ((dest) == DestExplainSerialize)
#else
#define TableFunctionName(function) "xmltable"
#define IsSerializing(dest) false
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

/*
 * From 19, nodes and triggers have instrumentation structs of their own, each of which embeds a plain Instrumentation.
 * Times in them are ticks of the clock that timing_clock_source chooses, which may be the cycle counter. Before 19
 * there is only Instrumentation, and a "tick" in these macros is a nanosecond.
 *
 * InstrBase returns a node's plain Instrumentation, and the macros and functions named InstrBase... take such a
 * pointer. QueryInstr is the Instrumentation of a whole query, which may be NULL. A node's total includes its current
 * loop, but not a call that is in progress.
 */
#if PG_VERSION_NUM >= 190000
#define InstrBase(node_instr) (&(node_instr)->instr)
#define TriggerInstr(relation, index) (&(relation)->ri_TrigInstrument[index].instr)
#define TriggerCalls(relation, index) ((relation)->ri_TrigInstrument[index].firings)
#define QueryInstr(desc) ((desc)->query_instr)
#define CoreUsesCounter() (pg_current_timing_clock_source() != TIMING_CLOCK_SOURCE_SYSTEM)
#define CoreNsPerTick() ((double) pg_ticks_to_ns(1 << 20) / (1 << 20))
#define InstrBaseTotalNs(instr) InstrTimeNs((instr)->total)
#define InstrTotalTicks(node_instr) ((node_instr)->instr.total.ticks + (node_instr)->counter.ticks)
#define InstrTotalNs(node_instr) pg_ticks_to_ns(InstrTotalTicks(node_instr))
#else
typedef Instrumentation NodeInstrumentation;
typedef WorkerInstrumentation WorkerNodeInstrumentation;
#define InstrBase(node_instr) (node_instr)
#define TriggerInstr(relation, index) (&(relation)->ri_TrigInstrument[index])
#define TriggerCalls(relation, index) ((int64) InstrRows(TriggerInstr(relation, index)))
#define QueryInstr(desc) ((desc)->totaltime)
#define CoreUsesCounter() false
#define CoreNsPerTick() 1.0
#define InstrBaseTotalNs(instr) ((int64) ((instr)->total * 1e9) + InstrTimeNs((instr)->counter))
#define InstrTotalTicks(node_instr) InstrBaseTotalNs(node_instr)
#define InstrTotalNs(node_instr) InstrBaseTotalNs(node_instr)
#endif

/* Reads the clock that core's instrumentation uses, in nanoseconds. */
static inline int64
ReadCoreClock(void)
{
	instr_time now;

	INSTR_TIME_SET_CURRENT(now);
	return InstrTimeNs(now);
}

/* Does the node count buffer usage and WAL usage exactly as the INSTRUMENT_* flags in "options" ask? */
static inline bool
InstrHasUsageOptions(const NodeInstrumentation *instr, int options)
{
	return InstrBase(instr)->need_bufusage == ((options & INSTRUMENT_BUFFERS) != 0) &&
		InstrBase(instr)->need_walusage == ((options & INSTRUMENT_WAL) != 0);
}

/*
 * Is core timing a call right now, that is, between InstrStartNode and InstrStopNode? The sampler's thread calls this
 * too, without a lock, so the loads are atomic.
 */
static inline bool
InstrBaseIsTiming(const Instrumentation *instr)
{
#if PG_VERSION_NUM >= 160000
	return LOAD(instr->starttime.ticks) != 0;
#else
	return (LOAD(instr->starttime.tv_sec) | LOAD(instr->starttime.tv_nsec)) != 0;
#endif
}

/* For a node: is core timing a call of it now, and how long has that call lasted so far? */
#define InstrCallIsTiming(instr) InstrBaseIsTiming(InstrBase(instr))
#define InstrOpenCallNs(instr) \
	(InstrCallIsTiming(instr) ? ReadCoreClock() - InstrTimeNs(InstrBase(instr)->starttime) : 0)

/* Makes core's InstrStartNode and InstrStopNode time the node. */
#define InstrEnableCoreTimer(instr) (InstrBase(instr)->need_timer = true)

#define InstrMarkAsync(instr, is_async) ((instr)->async_mode = (is_async))

/* Has the node's first call in the current loop returned? Until it has, the node's time is start-up time. */
#define InstrLoopHasBegun(instr) ((instr)->running)
#define InstrBeginLoop(instr) ((instr)->running = true)

/* Core also adds to tuplecount, for example for an asynchronous scan, so this must add and never assign. */
#define InstrCountRow(instr) ((instr)->tuplecount += 1)

/* A node's totals, including the current loop: rows returned, loops, and rows removed by filters. */
#define InstrRows(instr) ((instr)->ntuples + (instr)->tuplecount)
#define InstrLoops(instr) ((instr)->nloops + (instr)->running)
#define InstrRemoved(instr) ((instr)->nfiltered1 + (instr)->nfiltered2)

/* Add to a node what pgBufferUsage or pgWalUsage has gained since it was copied to *start. */
#define InstrAddBuffers(instr, start) BufferUsageAccumDiff(&InstrBase(instr)->bufusage, &pgBufferUsage, start)
#define InstrAddWal(instr, start) WalUsageAccumDiff(&InstrBase(instr)->walusage, &pgWalUsage, start)

/*
 * Adds time that we measured to a node's total and start-up times. Core's InstrEndLoop only adds to these two fields as
 * well, so neither overwrites the other. The field "counter" is left to core, which may be using it for calls that it
 * times itself.
 */
static inline void
InstrAddTime(NodeInstrumentation *instr, double total_ns, double startup_ns)
{
#if PG_VERSION_NUM >= 190000
	INSTR_TIME_ADD_NANOSEC(instr->instr.total, (int64) total_ns);
	INSTR_TIME_ADD_NANOSEC(instr->startup, (int64) startup_ns);
#else
	instr->total += total_ns * 1e-9;
	instr->startup += startup_ns * 1e-9;
#endif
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

/* Does this BackendState mean that the backend is still starting, and has not yet told its client it is ready? */
#if PG_VERSION_NUM >= 180000
#define IsStartingUp(state) ((state) == STATE_STARTING || (state) == STATE_UNDEFINED)
#else
#define IsStartingUp(state) ((state) == STATE_UNDEFINED)
#endif

/* Core has InitMaterializedSRF from 15.1. This substitute supports no flags. */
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

/*
 * From 15, shared memory is requested in shmem_request_hook. 14 takes the requests in _PG_init, so there
 * InstallShmemRequestHook calls the hook at once. MaxBackends is not yet set at that point, so CountBackends repeats
 * core's formula.
 */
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

/* Steps through the postmaster's list of background workers, which is doubly linked from 18. */
#if PG_VERSION_NUM >= 180000
typedef dlist_iter WorkerIterator;
#define foreach_worker(iter) dlist_foreach(iter, &BackgroundWorkerList)
#define CurrentWorker(iter) (&dlist_container(RegisteredBgWorker, rw_lnode, (iter).cur)->rw_worker)
#else
typedef slist_iter WorkerIterator;
#define foreach_worker(iter) slist_foreach(iter, &BackgroundWorkerList)
#define CurrentWorker(iter) (&slist_container(RegisteredBgWorker, rw_lnode, (iter).cur)->rw_worker)
#endif

/*
 * From 17, extensions register their wait events by name, and core raises an error when it is asked to name one that is
 * not registered. RegisteredWaitNames returns the names in a class, and RegisteredWait the event of such a name.
 */
#if PG_VERSION_NUM >= 170000
#define IsRegisteredClass(class) ((class) == PG_WAIT_EXTENSION || (class) == PG_WAIT_INJECTIONPOINT)
#define RegisteredWaitNames(class, count) GetWaitEventCustomNames(class, count)
#define RegisteredWait(class, name) \
	((class) == PG_WAIT_EXTENSION ? WaitEventExtensionNew(name) : WaitEventInjectionPointNew(name))
#else
#define IsRegisteredClass(class) false
#define RegisteredWaitNames(class, count) (*(count) = 0, (char **) NULL)
#define RegisteredWait(class, name) 0
#endif

/* From 19, core raises an error when it is asked to name a tranche of LWLocks that is not registered. */
#define UNKNOWN_TRANCHE_IS_ERROR (PG_VERSION_NUM >= 190000)

/* Points to the TID of the pg_proc row that a PLpgSQL_function was compiled from. */
#if PG_VERSION_NUM >= 180000
#define CompiledFrom(function) (&(function)->cfunc.fn_tid)
#else
#define CompiledFrom(function) (&(function)->fn_tid)
#endif

/*
 * Before 16, a utility statement's query id is only a hash of its text, constants included, and HAS_UTILITY_IDS is
 * false. From 16 the id is computed from the parse tree. IdIgnoresConstants is true for the kinds of statement whose id
 * then leaves the constants out.
 */
#if PG_VERSION_NUM >= 160000
#include "nodes/queryjumble.h"
#else
#include "utils/queryjumble.h"
#endif
#define HAS_UTILITY_IDS (PG_VERSION_NUM >= 160000)
#define IdIgnoresConstants(statement) \
	(IsA(statement, ExplainStmt) || IsA(statement, CreateTableAsStmt) || IsA(statement, DeclareCursorStmt) || \
		(PG_VERSION_NUM >= 170000 && IsA(statement, CallStmt)) || \
		(PG_VERSION_NUM >= 180000 && IsA(statement, VariableSetStmt)))

/*
 * Before 16, the lock table's lists are SHM_QUEUEs, which have the layout of a dlist but not its type. A wait queue
 * begins with such a list on every version. QueuedProcess returns the PGPROC of a node in a wait queue.
 */
#define AsDlist(list) ((dlist_head *) &(list))
#define ContainerOf(type, member, node) ((type *) ((char *) (node) -offsetof(type, member)))
#if PG_VERSION_NUM >= 190000
#define QueuedProcess(node) ContainerOf(PGPROC, waitLink, node)
#else
#define QueuedProcess(node) ContainerOf(PGPROC, links, node)
#endif

/* Returns the index of a PGPROC's entry in core's array of PgBackendStatus, which pg_stat_activity shows. */
#if PG_VERSION_NUM >= 170000
#define StatusIndex(process) ((int) ((process) -ProcGlobal->allProcs))
#else
#define StatusIndex(process) ((process)->backendId - 1)
#endif

/* How many entries for auxiliary processes follow those of the backends in that array. */
#if PG_VERSION_NUM >= 170000
#define AUXILIARY_STATUSES NUM_AUXILIARY_PROCS
#else
#define AUXILIARY_STATUSES NUM_AUXPROCTYPES
#endif

#endif
