/*
 * preload.c
 *	  Works out the statements that load this library into new connections.
 *
 * Without the library, SET pg_tsc_instr.mode accepts anything and does nothing,
 * so users need telling.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xlog.h"
#include "commands/dbcommands.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "functions/libraries.h"
#include "functions/preload.h"

#define LIBRARY "pg_tsc_instr"
#define SESSION_SETTING "session_preload_libraries"
#define LOCAL_SETTING "local_preload_libraries"

SQL_FUNCTION(pg_tsc_warn_unless_preloaded);

static const char *loaded_by;
static bool loaded_everywhere;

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

/* Returns what to alter: the role if the list is its own, or else this database. */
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

/* One literal each: 'a, b' would name a single library, and make logins fail. */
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
 * Returns a statement for the database, and one for each role whose own list
 * shadows the database's. Whoever reads them may be asking for another role.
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

/* Returns SQL, with comments, that makes new connections load the library. NULL if they will. */
char *
PreloadAdvice(void)
{
	char *statements;

	if (loaded_everywhere)
		return NULL;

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
	return psprintf("-- To load " LIBRARY " in new connections, run as a superuser%s:%s",
		RecoveryInProgress() ? " on the primary" : "", statements);
}

/* For the install script. A WARNING, because scripts suppress NOTICE. */
Datum
pg_tsc_warn_unless_preloaded(PG_FUNCTION_ARGS)
{
	char *advice = PreloadAdvice();

	if (advice)
		ereport(WARNING,
			WillLoad(GetAuthenticatedUserId()) ? errmsg(LIBRARY " is not loaded for every role")
											   : errmsg(LIBRARY " is loaded in this connection only"),
			errdetail("Other connections keep PostgreSQL's own timing, and ignore pg_tsc_instr.mode."),
			errhint("%s", advice));
	PG_RETURN_VOID();
}
