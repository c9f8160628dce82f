/*
 * workers.h
 *	  Adding the progress of parallel workers to a watcher's copy of their leader's record.
 */
#ifndef TSC_WORKERS_H
#define TSC_WORKERS_H

#include "watch/snapshot.h"

/* "statement" is the row that runs the plan, and so many workers have begun. Returns whether a worker is waiting for
 * a lock. */
extern bool MergeWorkers(Record *record, int32 statement, ParallelRun run, uint32 workers);

#endif
