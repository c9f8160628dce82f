/*
 * blockers.h
 *	  Who holds the lock that a backend waits for. The worker finds out, because a waiting backend cannot.
 */
#ifndef TSC_BLOCKERS_H
#define TSC_BLOCKERS_H

#include "datatype/timestamp.h"
#include "storage/proc.h"
#include "utils/wait_event.h"

#define WAIT_CLASS_MASK 0xFF000000

/* A blocker is a pid, or one of these. */
#define NO_BLOCKER 0
#define PREPARED_BLOCKER (-1)

/* For the worker's main thread. Returns the milliseconds until it wants to be called again. */
extern long NameBlockers(void);

/* These two are for that thread too. After the first it asks again, and until then the second names nobody. */
extern void DoubtBlocker(int number);
extern int32 FindPresentBlocker(int number, TimestampTz wait_start);

/* Returns 0 unless the process waits for a lock. */
extern TimestampTz FindWaitStart(PGPROC *process);

/* Return the blocker in a process's last lock wait that lasted, if that began at this time or later. Cannot fail. */
extern int32 FindBlocker(int number, TimestampTz since);
extern int32 FindMyBlocker(TimestampTz since);

static inline bool
IsLockWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_LOCK;
}

#endif
