/*
 * arguments.h
 *	  Checking the arguments of SQL functions.
 */
#ifndef TSC_ARGUMENTS_H
#define TSC_ARGUMENTS_H

#include "fmgr.h"

#include "diagnose/sources.h"
#include "timing/mode.h"

extern int64 GetDurationArg(FunctionCallInfo fcinfo, int index);
extern int GetCountArg(FunctionCallInfo fcinfo, int index, const char *name, int limit);
extern ClockKind ClockOfMode(TimingMode mode);
extern ClockKind GetClockArg(FunctionCallInfo fcinfo, int index);

#endif
