/*
 * calls.h
 *	  The wrappers that run for every row.
 */
#ifndef TSC_CALLS_H
#define TSC_CALLS_H

#include "timing/running.h"

/* Sets the query's wrappers, for the running clock and its instrumentation options. */
extern void ChooseWrappers(TimedQuery *query);

#endif
