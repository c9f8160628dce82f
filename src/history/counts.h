/*
 * counts.h
 *	  Moving the counts of calls from a trail to the sums. For the worker.
 */
#ifndef TSC_COUNTS_H
#define TSC_COUNTS_H

#include "position/trail.h"

extern void TakeAllCounts(int number);

/* For each look. Takes only what the rings might soon overwrite, and new calls, whose outlines they might. */
extern void TakeUrgentCounts(int number);

extern bool HasNewCalls(int number);

#endif
