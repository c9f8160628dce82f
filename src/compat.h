/*
 * compat.h
 *	  Every difference between PostgreSQL 14 and 18 that this library meets.
 *
 * Include it straight after postgres.h.
 */
#ifndef TSC_COMPAT_H
#define TSC_COMPAT_H

#include "executor/executor.h"
#include "funcapi.h"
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

#endif
