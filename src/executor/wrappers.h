/*
 * wrappers.h
 *	  The functions that run once per row per node.
 */
#ifndef TSC_WRAPPERS_H
#define TSC_WRAPPERS_H

#include "executor/state.h"

extern void ChooseWrappers(TimedQuery *query);
extern pg_attribute_cold TupleTableSlot *CallAsCore(PlanState *node);

#endif
