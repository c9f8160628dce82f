/*
 * totals.h
 *	  Handing a run's times to core, and to the profile.
 */
#ifndef TSC_TOTALS_H
#define TSC_TOTALS_H

#include "executor/state.h"

extern int64 CloseRun(const Frame *frame);
extern int64 AddRunSoFar(const Frame *frame, Entry *entries);

#endif
