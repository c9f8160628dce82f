/*
 * history.h
 *	  What the history's functions have in common.
 */
#ifndef TSC_HISTORY_FUNCTIONS_H
#define TSC_HISTORY_FUNCTIONS_H

#include "fmgr.h"

#include "history/window.h"

/* Raises an error if there is no history, warns if its worker is absent, and otherwise brings its counts up to date. */
extern void BeginReadingHistory(void);

/* Takes the number of the argument "since", which "until" follows. */
extern void GetWindowArguments(FunctionCallInfo fcinfo, int first, TimestampTz *since, TimestampTz *until);
extern const Window *ReadWindowOfArguments(FunctionCallInfo fcinfo, int first);

/* For the status. */
extern const char *DescribeHistory(void);

#endif
