/*
 * sampling.h
 *	  When ticks run, and what becomes of them.
 */
#ifndef TSC_SAMPLING_H
#define TSC_SAMPLING_H

#include "clock/ticker.h"
#include "executor/state.h"

extern void CollectTicks(void);
extern void UpdateTicker(void);
extern void GiveUpWaits(void);

extern TickPurpose PurposeOfSampling(const TimedQuery *query);
extern void StartSampling(TimedQuery *query);
extern void StopSampling(TimedQuery *query, const TimedNode *innermost);
extern void StopAllSampling(void);

extern void ForbidTicks(const char *kind, const char *name);
extern const char *GetForeignCode(void);

#endif
