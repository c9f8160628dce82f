/*
 * libraries.c
 *	  Works out a preload setting as a login would: from the role, the database
 *	  and the configuration files.
 */
#include "postgres.h"

#include "compat.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_db_role_setting.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "functions/libraries.h"

/* Splits a list as the server does. Returns NIL for a malformed one, which loads nothing. */
List *
SplitLibraries(const char *libraries)
{
	List *names = NIL;

	if (libraries == NULL || !SplitDirectoriesString(pstrdup(libraries), ',', &names))
		return NIL;
	return names;
}

/* The server shows its preload settings to no one else. */
bool
MaySeeLibraries(void)
{
	return has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_SETTINGS);
}

/* Returns the list that ALTER ROLE or ALTER DATABASE stored for exactly this pair, or NULL. */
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

/* Returns the cluster-wide list, or NULL. This session's may be one that overrides it. */
static const char *
ClusterLibraries(const char *setting)
{
	ConfigVariable *head = NULL;
	ConfigVariable *tail = NULL;
	const char *libraries = NULL;

	if (GetSettingSource(setting) <= PGC_S_ARGV)
		return GetConfigOption(setting, false, false);

	/* The parser's messages name files and quote them, and a client can ask for any level. */
	if (!MaySeeLibraries())
		return NULL;
	ParseConfigFile(ConfigFileName, false, NULL, 0, 0, DEBUG5, &head, &tail);
	ParseConfigFile(PG_AUTOCONF_FILENAME, false, NULL, 0, 0, DEBUG5, &head, &tail);
	for (const ConfigVariable *entry = head; entry; entry = entry->next)
		if (entry->name && pg_strcasecmp(entry->name, setting) == 0)
			libraries = entry->value;
	return libraries;
}

/* InvalidOid stands for any role that has no settings of its own. */
LibraryList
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
List *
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
