/*
 * wrappers.h
 *	  Our replacements for core's ExecProcNode wrappers.
 */
#ifndef TSC_WRAPPERS_H
#define TSC_WRAPPERS_H

#include "executor/state.h"

extern void LearnCoreWrappers(void);
extern bool TakeOverNode(TimedNode *timed, int options);
extern void ChooseWrappers(TimedQuery *query);
extern void ResetWrappers(TimedQuery *query);

#endif
