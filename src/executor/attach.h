/*
 * attach.h
 *	  Putting our wrappers on a plan.
 */
#ifndef TSC_ATTACH_H
#define TSC_ATTACH_H

#include "executor/state.h"

extern void AttachWrappers(TimedQuery *query);

#endif
