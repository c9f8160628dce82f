/*
 * sampling.h
 *	  Sampled mode, apart from its hot path.
 */
#ifndef TSC_SAMPLING_H
#define TSC_SAMPLING_H

#include "executor/state.h"

extern TupleTableSlot *CallCold(PlanState *node);
extern pg_attribute_cold TupleTableSlot *CallStale(PlanState *node);
extern pg_attribute_cold TupleTableSlot *ChargeSamples(PlanState *caller, int64 start, TupleTableSlot *slot);
extern void StopSampling(TimedQuery *query);

#endif
