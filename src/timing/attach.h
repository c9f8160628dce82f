/*
 * attach.h
 *	  Taking in a query and its plan.
 */
#ifndef TSC_ATTACH_H
#define TSC_ATTACH_H

#include "timing/running.h"

extern void InitTimedQuery(TimedQuery *query, QueryDesc *desc, TimingMode mode, bool is_profiled);
extern void AttachNodes(TimedQuery *query);
extern Tally *UsePrivateTally(TimedQuery *query, Tally **kept, Tally *stand_in);

#endif
