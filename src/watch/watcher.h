/*
 * watcher.h
 *	  Finding out what another backend is running, and whether the reader may know.
 */
#ifndef TSC_WATCHER_H
#define TSC_WATCHER_H

#include "nodes/pg_list.h"

#include "report/view.h"

typedef enum Finding
{
	FOUND_STATEMENT,
	FOUND_NO_BACKEND,
	FOUND_NO_STATEMENT,
	FOUND_NO_RIGHTS,
	FOUND_NO_PAUSE, /* its slot kept changing */
} Finding;

typedef struct Sighting
{
	Finding finding;
	const Record *record; /* only if a statement was found */
	uint32 wait_event;
	bool is_blocked; /* it or one of its workers waits for a lock */
	int32 blocker;	 /* in its own wait, once that has lasted */
} Sighting;

/* Comes before the others. Raises an error without shared memory. */
extern void RequireWatchableServer(void);

/* The pids that may have something to show, in order, without this one and parallel workers. */
extern List *ListBusyBackends(void);

extern Sighting WatchBackend(int pid);
extern bool IsIdle(int pid);

/* Returns a list for reading, or NULL. */
extern char *ListBlockers(int pid);

#endif
