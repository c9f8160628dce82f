/*
 * totals.h
 *	  Handing a query's times back to core.
 */
#ifndef TSC_TOTALS_H
#define TSC_TOTALS_H

#include "executor/state.h"

extern void PublishTotals(TimedQuery *query);

#endif
