/*
 * foreign.c
 *	  Forbids ticks when a statement is about to reach foreign code.
 *
 * A signal makes poll, select and nanosleep return early whatever SA_RESTART
 * says. PostgreSQL copes; Perl's sleep and many client libraries do not, so a tick
 * could change a result. Functions can be reached through triggers, defaults,
 * domains and casts, so we watch their lookups and not the plan.
 */
#include "postgres.h"

#include "compat.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/parallel.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/partition.h"
#include "catalog/pg_class.h"
#include "catalog/pg_foreign_table.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "optimizer/plancat.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "executor/foreign.h"
#include "executor/sampling.h"

/* The libraries that come with PostgreSQL, but for languages and their transforms, and ours. */
static const char *const known_libraries[] = {"plpgsql", "dict_snowball", "pg_tsc_instr", "llvmjit", "_int",
	"adminpack", "amcheck", "auth_delay", "auto_explain", "autoinc", "basebackup_to_shell", "basic_archive", "bloom",
	"btree_gin", "btree_gist", "citext", "cube", "dblink", "dict_int", "dict_xsyn", "earthdistance", "file_fdw",
	"fuzzystrmatch", "hstore", "insert_username", "isn", "lo", "ltree", "moddatetime", "old_snapshot", "pageinspect",
	"passwordcheck", "pg_buffercache", "pg_freespacemap", "pg_logicalinspect", "pg_overexplain", "pg_prewarm",
	"pg_stat_statements", "pg_surgery", "pg_trgm", "pg_visibility", "pg_walinspect", "pgcrypto", "pgrowlocks",
	"pgstattuple", "pgxml", "postgres_fdw", "refint", "seg", "sepgsql", "sslinfo", "tablefunc", "tcn", "test_decoding",
	"tsm_system_rows", "tsm_system_time", "unaccent", "uuid-ossp"};

static needs_fmgr_hook_type next_needs_fmgr;
static fmgr_hook_type next_fmgr;
static get_relation_info_hook_type next_get_relation_info;

/* The last partitioned table that was found to route no rows to foreign code. */
static Oid harmless_target;

/* A path may have a directory and a suffix. */
static bool
IsKnownLibrary(const char *path)
{
	const char *separator = last_dir_separator(path);
	const char *file = separator ? separator + 1 : path;
	size_t length = strcspn(file, ".");

	for (int i = 0; i < (int) lengthof(known_libraries); i++)
		if (strncmp(known_libraries[i], file, length) == 0 && known_libraries[i][length] == '\0')
			return true;
	return false;
}

static bool FunctionIsKnown(Oid function, bool trust_immutable);

/* A language is known by the library of its handler. */
static bool
LanguageIsKnown(Oid language)
{
	HeapTuple tuple = SearchSysCache1(LANGOID, ObjectIdGetDatum(language));
	Oid handler;

	if (!HeapTupleIsValid(tuple))
		return false;
	handler = ((Form_pg_language) GETSTRUCT(tuple))->lanplcallfoid;
	ReleaseSysCache(tuple);
	return FunctionIsKnown(handler, false);
}

/* An immutable C function has no business waiting for anything. A function that does not exist will not run. */
static bool
FunctionIsKnown(Oid function, bool trust_immutable)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Form_pg_proc proc = HeapTupleIsValid(tuple) ? (Form_pg_proc) GETSTRUCT(tuple) : NULL;
	bool known = true;

	if (proc == NULL)
		return true;
	if (proc->prolang == ClanguageId && !(trust_immutable && proc->provolatile == PROVOLATILE_IMMUTABLE))
	{
		bool isnull;
		Datum library = SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_probin, &isnull);
		char path[MAXPGPATH] = "";

		if (!isnull)
			text_to_cstring_buffer(DatumGetTextPP(library), path, sizeof(path));
		known = IsKnownLibrary(path);
	}
	else if (proc->prolang != ClanguageId && proc->prolang != INTERNALlanguageId && proc->prolang != SQLlanguageId)
		known = LanguageIsKnown(proc->prolang);
	ReleaseSysCache(tuple);
	return known;
}

static void
CheckFunction(Oid function)
{
	if (!IsTransactionState())
		ForbidTicks("a function", NULL);
	else if (!FunctionIsKnown(function, true))
		ForbidTicks("function", GetForeignCode() ? NULL : get_func_name(function));
}

/* Only watches. It is asked at each lookup of a function that is not built in. */
static bool
NeedsFmgrHook(Oid function)
{
	CheckFunction(function);
	return next_needs_fmgr && next_needs_fmgr(function);
}

/* Sees the functions that NeedsFmgrHook is not asked about: SECURITY DEFINER ones, and those with a SET clause. */
static void
FmgrHook(FmgrHookEventType event, FmgrInfo *flinfo, Datum *private)
{
	if (event == FHET_START)
		CheckFunction(flinfo->fn_oid);
	if (next_fmgr)
		next_fmgr(event, flinfo, private);
}

/* A wrapper's handler is looked up once a session, so we go by the table. Returns whether it is harmless. */
static bool
CheckForeignTable(Oid relation)
{
	ForeignServer *server = GetForeignServer(GetForeignServerIdByRelId(relation));

	if (FunctionIsKnown(GetForeignDataWrapper(server->fdwid)->fdwhandler, false))
		return true;
	ForbidTicks("foreign table", get_rel_name(relation));
	return false;
}

/* The planner comes here before it asks a wrapper for estimates. */
static void
GetRelationInfo(PlannerInfo *root, Oid relation, bool inhparent, RelOptInfo *rel)
{
	if (unlikely(rel->fdwroutine != NULL))
		CheckForeignTable(relation);
	if (next_get_relation_info)
		next_get_relation_info(root, relation, inhparent, rel);
}

static void
ForgetHarmlessTarget(Datum arg, Oid relation)
{
	harmless_target = InvalidOid;
}

/* No plan names the partitions that rows are routed to. There are usually far fewer foreign tables than partitions. */
static void
CheckRoutingTarget(Oid target)
{
	static Oid checking;
	Relation catalog;
	SysScanDesc scan;
	HeapTuple tuple;

	if (target == harmless_target)
		return;
	if (!OidIsValid(checking))
		CacheRegisterRelcacheCallback(ForgetHarmlessTarget, (Datum) 0);
	checking = target;

	catalog = table_open(ForeignTableRelationId, AccessShareLock);
	scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Oid table = ((Form_pg_foreign_table) GETSTRUCT(tuple))->ftrelid;

		if (get_rel_relispartition(table) && list_member_oid(get_partition_ancestors(table), target) &&
			!CheckForeignTable(table))
			break;
	}
	harmless_target = HeapTupleIsValid(tuple) ? InvalidOid : target;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

void
CheckPlanForForeignCode(PlanSurvey survey)
{
	const PlannedStmt *stmt = survey.stmt;
	bool routes = stmt->commandType != CMD_SELECT || stmt->hasModifyingCTE;
	ListCell *lc;

	if (survey.has_custom_scan)
		ForbidTicks("a custom scan", NULL);
	foreach (lc, stmt->rtable)
	{
		const RangeTblEntry *entry = lfirst(lc);

		if (entry->rtekind != RTE_RELATION)
			continue;
		if (entry->relkind == RELKIND_FOREIGN_TABLE && get_rel_relkind(entry->relid) == RELKIND_FOREIGN_TABLE)
			CheckForeignTable(entry->relid);
		else if (routes && entry->relkind == RELKIND_PARTITIONED_TABLE && entry->rellockmode == RowExclusiveLock)
			CheckRoutingTarget(entry->relid);
	}
}

static void
CheckedMark(void *arg)
{
}

/* Spares a started query further checks, which a cursor could not afford at each fetch. */
void
MarkQueryChecked(const QueryDesc *desc)
{
	MemoryContextCallback *mark = MemoryContextAlloc(desc->estate->es_query_cxt, sizeof(MemoryContextCallback));

	mark->func = CheckedMark;
	mark->arg = mark;
	MemoryContextRegisterResetCallback(desc->estate->es_query_cxt, mark);
}

/* A query does not outlive its transaction, and so neither the sighting. */
void
CheckQueryForForeignCode(const QueryDesc *desc)
{
	if (FindQueryCallback(desc, CheckedMark))
		return;
	CheckPlanForForeignCode(SurveyPlan(desc->plannedstmt));
	MarkQueryChecked(desc);
}

/* Functions may have been looked up before we were loaded; but then their libraries are loaded too. */
static void
CheckLoadedLibraries(void)
{
	Size size = EstimateLibraryStateSpace();
	char *paths = palloc(size);

	SerializeLibraryState(size, paths);
	for (const char *path = paths; *path != '\0'; path += strlen(path) + 1)
		if (!IsKnownLibrary(path))
			ForbidTicks("a library that was loaded before this one, in this transaction or earlier", NULL);
	pfree(paths);
}

void
WatchForForeignCode(void)
{
	next_needs_fmgr = needs_fmgr_hook;
	needs_fmgr_hook = NeedsFmgrHook;
	next_fmgr = fmgr_hook;
	fmgr_hook = FmgrHook;
	next_get_relation_info = get_relation_info_hook;
	get_relation_info_hook = GetRelationInfo;

	if (IsTransactionState() && !IsParallelWorker())
		CheckLoadedLibraries();
}
