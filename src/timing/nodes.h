/*
 * nodes.h
 *	  What passes between a node's tally and its Instrumentation.
 *
 * Nothing here allocates, fails or looks into the Plan tree, because an error may
 * be on its way out, or the process exiting. All of it is for the innermost frame.
 */
#ifndef TSC_NODES_H
#define TSC_NODES_H

#include "timing/running.h"

/* How long a run took. */
typedef struct RunLength
{
	int64 ns;
	double correction; /* from the run's clock to core's */
} RunLength;

extern void NoteCalled(TimedQuery *query, TimedNode *timed, Tally *root);

extern void LendChildren(const TimedNode *timed);
extern void TakeBackLoans(int32 keep);
extern void TakeCoreTime(TimedNode *timed);

/* For a profile that is read in mid-run. This one is for any frame. */
extern void UpdateTallies(const Frame *frame);

extern void TakeWorkersFigures(TimedQuery *query);
extern void BreakOffNodes(const Frame *frame);
extern void CloseNodes(const Frame *frame, const RunLength *length);

#endif
