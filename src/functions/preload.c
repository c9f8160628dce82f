/*
 * preload.c
 *	  Finds out whether new connections will load this library, and advises how to make them.
 *
 * CREATE EXTENSION loads the library into one session only. In a session without the library, SET pg_tsc_instr.mode
 * accepts any value and does nothing, so users would not notice that it is missing. The install script and
 * pg_tsc_status() therefore show the ALTER statements that would preload it.
 */
#include "postgres.h"

#include "compat.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_db_role_setting.h"
#include "commands/dbcommands.h"
#include "nodes/pg_list.h"
#include "postmaster/bgworker_internals.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "functions/functions.h"

/* A preload setting's value, and the database and role that it is set for. InvalidOid means all of them. */
typedef struct LibraryList
{
	const char *value; /* NULL if it is not set, or the caller may not find out */
	Oid database;
	Oid role;
} LibraryList;

/*
 * Working out the value that a preload setting would have at login: from the role, the database and the configuration
 * files.
 */

/* Splits a list as the server does. Returns NIL for a malformed one, which loads nothing. */
static List *
SplitLibraries(const char *libraries)
{
	List *names = NIL;

	if (libraries == NULL || !SplitDirectoriesString(pstrdup(libraries), ',', &names))
		return NIL;
	return names;
}

/* May the current user see the preload settings? The server shows them only to members of pg_read_all_settings. */
static bool
MaySeeLibraries(void)
{
	return has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_SETTINGS);
}

/* Returns the value that ALTER ROLE or ALTER DATABASE stored for exactly this database and role, or NULL. */
static char *
StoredLibraries(const char *setting, Oid database, Oid role)
{
	Relation catalog = table_open(DbRoleSettingRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	Datum config = 0;
	bool isnull = true;
	char *libraries = NULL;

	ScanKeyInit(&keys[0], Anum_pg_db_role_setting_setdatabase, BTEqualStrategyNumber, F_OIDEQ, database);
	ScanKeyInit(&keys[1], Anum_pg_db_role_setting_setrole, BTEqualStrategyNumber, F_OIDEQ, role);
	scan = systable_beginscan(catalog, DbRoleSettingDatidRolidIndexId, true, NULL, lengthof(keys), keys);
	tuple = systable_getnext(scan);
	if (HeapTupleIsValid(tuple))
		config = heap_getattr(tuple, Anum_pg_db_role_setting_setconfig, RelationGetDescr(catalog), &isnull);
	if (!isnull)
	{
		ArrayIterator entries = array_create_iterator(DatumGetArrayTypeP(config), 0, NULL);
		Datum entry;

		while (array_iterate(entries, &entry, &isnull))
		{
			char *item = isnull ? "" : TextDatumGetCString(entry);

			if (pg_strncasecmp(item, setting, strlen(setting)) == 0 && item[strlen(setting)] == '=')
				libraries = item + strlen(setting) + 1;
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return libraries;
}

/*
 * Returns the cluster-wide value of a setting, or NULL if it is not set or the user may not find out. If this
 * session's value overrides the cluster's, the configuration files have to be parsed again.
 */
static const char *
ClusterLibraries(const char *setting)
{
	ConfigVariable *head = NULL;
	ConfigVariable *tail = NULL;
	const char *libraries = NULL;

	if (GetSettingSource(setting) <= PGC_S_ARGV)
		return GetConfigOption(setting, false, false);

	/*
	 * The parser's messages name the files and quote from them. Even at DEBUG5 they reach a client that lowers
	 * client_min_messages, so we parse only for a user who may see the settings.
	 */
	if (!MaySeeLibraries())
		return NULL;
	ParseConfigFile(ConfigFileName, false, NULL, 0, 0, DEBUG5, &head, &tail);
	ParseConfigFile(PG_AUTOCONF_FILENAME, false, NULL, 0, 0, DEBUG5, &head, &tail);
	for (const ConfigVariable *entry = head; entry; entry = entry->next)
		if (entry->name && pg_strcasecmp(entry->name, setting) == 0)
			libraries = entry->value;
	return libraries;
}

/*
 * Returns the value that a setting would have if "role" logged in to this database now. InvalidOid stands for any role
 * that has no settings of its own.
 */
static LibraryList
LibrariesAtLogin(const char *setting, Oid role)
{
	/* In the server's order of precedence. */
	LibraryList levels[] = {{NULL, MyDatabaseId, role}, {NULL, InvalidOid, role}, {NULL, MyDatabaseId, InvalidOid},
		{NULL, InvalidOid, InvalidOid}};

	for (size_t i = 0; i < lengthof(levels); i++)
	{
		levels[i].value = StoredLibraries(setting, levels[i].database, levels[i].role);
		if (levels[i].value)
			return levels[i];
	}
	return (LibraryList){ClusterLibraries(setting), InvalidOid, InvalidOid};
}

static bool
CanLogIn(Oid role)
{
	HeapTuple tuple = SearchSysCache1(AUTHOID, ObjectIdGetDatum(role));
	bool can = HeapTupleIsValid(tuple) && ((Form_pg_authid) GETSTRUCT(tuple))->rolcanlogin;

	if (HeapTupleIsValid(tuple))
		ReleaseSysCache(tuple);
	return can;
}

/* Returns, in order of OID, the roles that log in to this database with settings of their own. */
static List *
RolesWithSettings(void)
{
	Relation catalog = table_open(DbRoleSettingRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, NULL, 0, NULL);
	HeapTuple tuple;
	List *roles = NIL;

	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_db_role_setting row = (Form_pg_db_role_setting) GETSTRUCT(tuple);

		if ((row->setdatabase == MyDatabaseId || !OidIsValid(row->setdatabase)) && CanLogIn(row->setrole))
			roles = lappend_oid(roles, row->setrole);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	list_sort(roles, list_oid_cmp);
	list_deduplicate_oid(roles);
	return roles;
}

/*
 * How this library was loaded, and the statements that would load it into new connections.
 */

#define LIBRARY "pg_tsc_instr"
#define SESSION_SETTING "session_preload_libraries"
#define LOCAL_SETTING "local_preload_libraries"

SQL_FUNCTION(pg_tsc_warn_unless_preloaded);

/* Set once, by NoteHowLoaded. loaded_everywhere means by shared_preload_libraries. */
static const char *loaded_by;
static bool loaded_everywhere;
static bool lacks_worker_slot;

/* Does a list of libraries include this one? An entry may have a directory and a file name suffix. */
static bool
NamesThisLibrary(const char *libraries)
{
	List *names = SplitLibraries(libraries);
	ListCell *lc;

	foreach (lc, names)
	{
		const char *separator = last_dir_separator(lfirst(lc));
		const char *file = separator ? separator + 1 : lfirst(lc);

		if (strcspn(file, ".") == strlen(LIBRARY) && strncmp(file, LIBRARY, strlen(LIBRARY)) == 0)
			return true;
	}
	return false;
}

/* RegisterBackgroundWorker only logs that all slots are taken, so we look for our worker in the postmaster's list. */
static bool
WasWorkerRefused(void)
{
	WorkerIterator iter;

	if (!IsPostmasterEnvironment || IsUnderPostmaster || IsBinaryUpgrade)
		return false;
	foreach_worker (iter)
		if (strcmp(CurrentWorker(iter)->bgw_library_name, LIBRARY) == 0)
			return false;
	return true;
}

/*
 * Preloading is over before a session's first statement. So if debug_query_string is set, a statement is loading us.
 * The caller must already have registered the background worker, for WasWorkerRefused. That check runs in the
 * postmaster, and backends inherit lacks_worker_slot.
 */
void
NoteHowLoaded(void)
{
	loaded_everywhere = process_shared_preload_libraries_in_progress;
	lacks_worker_slot = loaded_everywhere && WasWorkerRefused();
	if (loaded_everywhere)
		loaded_by = "shared_preload_libraries";
	else if (debug_query_string == NULL && NamesThisLibrary(session_preload_libraries_string))
		loaded_by = SESSION_SETTING;
	else if (debug_query_string == NULL && NamesThisLibrary(local_preload_libraries_string))
		loaded_by = LOCAL_SETTING;
	else
		loaded_by = "this session (LOAD, CREATE EXTENSION or a function call)";
}

const char *
HowLoaded(void)
{
	return loaded_by;
}

/* Will the role's next connection to this database load the library? */
static bool
WillLoad(Oid role)
{
	return NamesThisLibrary(LibrariesAtLogin(SESSION_SETTING, role).value) ||
		NamesThisLibrary(LibrariesAtLogin(LOCAL_SETTING, role).value);
}

/* Returns the words after ALTER: the role if the list was set for a role, and otherwise this database. */
static char *
ObjectToAlter(const LibraryList *list)
{
	const char *database = quote_identifier(get_database_name(MyDatabaseId));
	const char *role;

	if (!OidIsValid(list->role))
		return psprintf("DATABASE %s", database);
	role = quote_identifier(GetUserNameFromId(list->role, false));
	return OidIsValid(list->database) ? psprintf("ROLE %s IN DATABASE %s", role, database) : psprintf("ROLE %s", role);
}

/*
 * Appends an ALTER statement that sets session_preload_libraries to the given list plus this library. Each library
 * needs a literal of its own: 'a, b' would name a single library, and make logins fail.
 */
static void
AppendStatement(StringInfo statements, const LibraryList *list)
{
	char *object = ObjectToAlter(list);
	List *names = SplitLibraries(list->value);
	ListCell *lc;

	appendStringInfo(
		statements, "\nALTER %s%sSET " SESSION_SETTING " = ", object, strlen(object) > 24 ? "\n    " : " ");
	foreach (lc, names)
		if (*(char *) lfirst(lc) != '\0')
			appendStringInfo(statements, "%s, ", quote_literal_cstr(lfirst(lc)));
	appendStringInfoString(statements, "'" LIBRARY "';");
}

/*
 * Returns the ALTER statements that are needed, or NULL if none is: one for the database, and one for each role whose
 * own list overrides the database's. All roles are covered, because the administrator who reads the advice is often
 * not the role that runs the queries.
 */
static char *
MissingStatements(void)
{
	List *roles = lcons_oid(InvalidOid, RolesWithSettings());
	bool database_done = false;
	StringInfoData statements;
	ListCell *lc;

	initStringInfo(&statements);
	foreach (lc, roles)
	{
		LibraryList list;

		CHECK_FOR_INTERRUPTS();
		if (WillLoad(lfirst_oid(lc)))
			continue;
		list = LibrariesAtLogin(SESSION_SETTING, lfirst_oid(lc));
		if (OidIsValid(list.role) || !database_done)
			AppendStatement(&statements, &list);
		database_done |= !OidIsValid(list.role);
	}
	return statements.len > 0 ? statements.data : NULL;
}

/*
 * Returns advice to raise max_worker_processes. A standby stops replaying when its primary has a higher value. Users
 * run our advice unchanged, so this one has only SQL comments, and no statement that would change the setting.
 */
static char *
WorkerSlotAdvice(void)
{
	return psprintf("-- The background worker got no slot. Set max_worker_processes to %d and restart:\n"
					"-- first on every standby where it is lower than that, and only then on this server.\n"
					"-- A standby whose value is lower than its primary's stops replaying.",
		max_worker_processes + 1);
}

char *
PreloadAdvice(void)
{
	char *statements;

	if (loaded_everywhere)
		return lacks_worker_slot ? WorkerSlotAdvice() : NULL;

	/* The statements would show the lists, which are not for everyone to see. */
	if (!MaySeeLibraries())
	{
		if (WillLoad(GetAuthenticatedUserId()))
			return NULL;
		return pstrdup("-- Your new connections might not load " LIBRARY ". Ask a superuser to follow\n"
					   "-- the advice that pg_tsc_status() gives them in this database.");
	}

	statements = MissingStatements();
	if (statements == NULL)
		return NULL;

	/*
	 * ExportText replaces characters that the client's encoding lacks with "?". If that changed a library's name,
	 * running the statements would make logins fail, so they are not shown.
	 */
	if (strcmp(ExportText(statements), statements) != 0)
		return pstrdup("-- To load " LIBRARY " in new connections, add it to " SESSION_SETTING ".\n"
					   "-- The statements for that have names that this connection's encoding cannot show.");
	return psprintf("-- To load " LIBRARY " in new connections, run as a superuser%s:%s\n"
					"-- Standbys get this setting too. Without the library, their logins will fail.",
		RecoveryInProgress() ? " on the primary" : "", statements);
}

/* Called by the install script. The advice is a WARNING, because CREATE EXTENSION suppresses a NOTICE. */
Datum
pg_tsc_warn_unless_preloaded(PG_FUNCTION_ARGS)
{
	char *advice = loaded_everywhere ? NULL : PreloadAdvice();

	if (advice)
		ereport(WARNING,
			WillLoad(GetAuthenticatedUserId()) ? errmsg(LIBRARY " is not loaded for every role")
											   : errmsg(LIBRARY " is loaded in this connection only"),
			errdetail("Other connections keep PostgreSQL's own timing, and ignore pg_tsc_instr.mode."),
			errhint("%s", advice));
	PG_RETURN_VOID();
}
