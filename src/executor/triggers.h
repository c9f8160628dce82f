/*
 * triggers.h
 *	  Treating a profiled query's triggers as nodes that core times.
 */
#ifndef TSC_TRIGGERS_H
#define TSC_TRIGGERS_H

#include "executor/state.h"

extern void FindTriggers(const Frame *frame);

#endif
