/*
 * reconcile.h
 *	  Making sampled times agree with the exact ones around them.
 */
#ifndef TSC_RECONCILE_H
#define TSC_RECONCILE_H

#include "executor/state.h"

extern void ReconcileSamples(TimedQuery *query);

#endif
