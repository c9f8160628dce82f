/*
 * live.h
 *	  The samples of the statement that each backend is running, for those that have no profile.
 */
#ifndef TSC_LIVE_H
#define TSC_LIVE_H

#include "history/look.h"

/* For the worker, after each look. */
extern void AddLiveSample(int number, const Look *look, int64 us);

/* These are for readers. The second returns NULL if the statement has ended, and else says where it is now. */
extern bool MayHaveLiveSamples(int number);
extern Record *ReadLiveRecord(const PGPROC *process, bool *is_in_hook);

#endif
