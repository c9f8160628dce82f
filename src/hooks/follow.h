/*
 * follow.h
 *	  The hooks that keep the trail, for the history. They stand outside the others, and only if there is a history.
 */
#ifndef TSC_FOLLOW_H
#define TSC_FOLLOW_H

#include "trail/lines.h"

/* The setting, and whether these hooks are installed. */
extern bool history_is_on __attribute__((visibility("hidden")));
extern bool history_has_hooks __attribute__((visibility("hidden")));

extern void InstallHistoryHooks(void);
extern void AssignHistory(bool is_on, void *extra);

extern void BeginFunctionInTrail(const PLpgSQL_execstate *estate, const PLpgSQL_function *function);
extern void EndFunctionInTrail(const PLpgSQL_execstate *estate);

#endif
