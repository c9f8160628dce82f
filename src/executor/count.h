/*
 * count.h
 *	  Giving out a run's tallies, and the entries in them that are not a wrapper's job.
 */
#ifndef TSC_COUNT_H
#define TSC_COUNT_H

#include "executor/state.h"

extern void DescribePlan(const Frame *frame);
extern void BeginTallies(const Frame *frame);
extern void OpenTally(const Frame *frame, TimedNode *timed);
extern void ReserveTallies(TimedQuery *query);
extern void AddUnwrappedChild(TimedNode *parent, TimedNode *child);
extern void NoteCaller(const Frame *frame, TimedNode *timed);
extern void ChargeJit(const Frame *frame, TimedNode *timed);

#endif
