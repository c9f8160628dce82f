/*
 * preload.c
 *	  Works out the statement that loads this library into new connections.
 *
 * Without the library, SET pg_tsc_instr.mode accepts anything and does nothing,
 * so users need telling.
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
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/varlena.h"

#include "functions/preload.h"

#define LIBRARY "pg_tsc_instr"
#define SESSION_SETTING "session_preload_libraries"

SQL_FUNCTION(pg_tsc_warn_unless_preloaded);

static const char *loaded_by;
static bool loaded_everywhere;

/* Splits a list as the server does. Returns NIL for a malformed one, which loads nothing. */
static List *
SplitLibraries(const char *libraries)
{
	List *names = NIL;

	if (libraries == NULL || !SplitDirectoriesString(pstrdup(libraries), ',', &names))
		return NIL;
	return names;
}

/* An entry may have a directory and a suffix. */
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

/* Called while loading. Preloading is over before a session's first statement. */
void
NoteHowLoaded(void)
{
	loaded_everywhere = process_shared_preload_libraries_in_progress;
	if (loaded_everywhere)
		loaded_by = "shared_preload_libraries";
	else if (debug_query_string == NULL && NamesThisLibrary(session_preload_libraries_string))
		loaded_by = SESSION_SETTING;
	else if (debug_query_string == NULL && NamesThisLibrary(local_preload_libraries_string))
		loaded_by = "local_preload_libraries";
	else
		loaded_by = "this session (LOAD, CREATE EXTENSION or a function call)";
}

const char *
HowLoaded(void)
{
	return loaded_by;
}

/* Returns the list that ALTER ROLE or ALTER DATABASE stored for exactly this pair, or NULL. */
static char *
StoredLibraries(Oid database, Oid role)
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
			char *setting = isnull ? "" : TextDatumGetCString(entry);

			if (pg_strncasecmp(setting, SESSION_SETTING "=", strlen(SESSION_SETTING "=")) == 0)
				libraries = setting + strlen(SESSION_SETTING "=");
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return libraries;
}

/* Returns the cluster-wide list, or NULL. This session's may be one that overrides it. */
static const char *
ClusterLibraries(void)
{
	ConfigVariable *head = NULL;
	ConfigVariable *tail = NULL;
	const char *libraries = NULL;

	if (GetSettingSource(SESSION_SETTING) <= PGC_S_ARGV)
		return session_preload_libraries_string;

	ParseConfigFile(ConfigFileName, false, NULL, 0, 0, DEBUG5, &head, &tail);
	ParseConfigFile(PG_AUTOCONF_FILENAME, false, NULL, 0, 0, DEBUG5, &head, &tail);
	for (const ConfigVariable *entry = head; entry; entry = entry->next)
		if (entry->name && pg_strcasecmp(entry->name, SESSION_SETTING) == 0)
			libraries = entry->value;
	return libraries;
}

/* Returns what a new connection like this one would load, and the object to alter to change that. */
static const char *
NextSessionLibraries(char **object)
{
	Oid role = GetAuthenticatedUserId();
	const char *role_name = quote_identifier(GetUserNameFromId(role, false));
	const char *database_name = quote_identifier(get_database_name(MyDatabaseId));
	const char *libraries;

	/* In the server's order of precedence. */
	*object = psprintf("ROLE %s IN DATABASE %s", role_name, database_name);
	if ((libraries = StoredLibraries(MyDatabaseId, role)) != NULL)
		return libraries;
	*object = psprintf("ROLE %s", role_name);
	if ((libraries = StoredLibraries(InvalidOid, role)) != NULL)
		return libraries;
	*object = psprintf("DATABASE %s", database_name);
	if ((libraries = StoredLibraries(MyDatabaseId, InvalidOid)) != NULL)
		return libraries;
	libraries = StoredLibraries(InvalidOid, InvalidOid);
	return libraries ? libraries : ClusterLibraries();
}

/* Returns SQL, with comments, that makes new connections load the library. NULL if they will. */
char *
PreloadAdvice(void)
{
	char *object;
	const char *libraries;
	List *names;
	StringInfoData advice;
	ListCell *lc;

	if (loaded_everywhere || NamesThisLibrary(local_preload_libraries_string))
		return NULL;
	libraries = NextSessionLibraries(&object);
	if (NamesThisLibrary(libraries))
		return NULL;

	/* The statement would show the list, which is not for everyone to see. */
	if (!has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_SETTINGS))
		return pstrdup("-- New connections will not load " LIBRARY ". Ask a superuser to add it to\n"
					   "-- " SESSION_SETTING "; pg_tsc_status() will give them the statement.");

	/* One literal each: 'a, b' would name a single library, and make logins fail. */
	initStringInfo(&advice);
	appendStringInfo(&advice, "-- To load " LIBRARY " in new connections, run as a superuser%s:\nALTER %s",
		RecoveryInProgress() ? " on the primary" : "", object);
	appendStringInfoString(&advice, strlen(object) > 24 ? "\n    " : " ");
	appendStringInfoString(&advice, "SET " SESSION_SETTING " = ");
	names = SplitLibraries(libraries);
	foreach (lc, names)
		if (*(char *) lfirst(lc) != '\0')
			appendStringInfo(&advice, "%s, ", quote_literal_cstr(lfirst(lc)));
	appendStringInfoString(&advice, "'" LIBRARY "';");
	return advice.data;
}

/* For the install script. A WARNING, because scripts suppress NOTICE. */
Datum
pg_tsc_warn_unless_preloaded(PG_FUNCTION_ARGS)
{
	char *advice = PreloadAdvice();

	if (advice)
		ereport(WARNING, errmsg(LIBRARY " is loaded in this connection only"),
			errdetail("Other connections keep PostgreSQL's own timing, and ignore pg_tsc_instr.mode."),
			errhint("%s", advice));
	PG_RETURN_VOID();
}
