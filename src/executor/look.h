/*
 * look.h
 *	  The slow path that a wrapper takes now and then.
 */
#ifndef TSC_LOOK_H
#define TSC_LOOK_H

#include "executor/state.h"

extern void PlanFirstLook(const Frame *frame);
extern void LookAround(void);

#endif
