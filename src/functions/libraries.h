/*
 * libraries.h
 *	  Which libraries a new connection to this database would preload.
 */
#ifndef TSC_LIBRARIES_H
#define TSC_LIBRARIES_H

#include "nodes/pg_list.h"

/* A preload setting's value, and whose it is. Either OID is invalid where it holds for all. */
typedef struct LibraryList
{
	const char *value; /* NULL if it is not set, or the caller may not find out */
	Oid database;
	Oid role;
} LibraryList;

extern List *SplitLibraries(const char *libraries);
extern bool MaySeeLibraries(void);
extern LibraryList LibrariesAtLogin(const char *setting, Oid role);
extern List *RolesWithSettings(void);

#endif
