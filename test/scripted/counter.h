/*
 * counter.h
 *	  Takes the place of src/clock/counter.h in builds whose counter follows a script.
 */
#ifndef TSC_COUNTER_H
#define TSC_COUNTER_H

#include <stdint.h>

extern int64_t ReadScriptedCounter(void);

#define ReadCounter ReadScriptedCounter
#define ReadCounterOrdered ReadScriptedCounter
#define ReadCounterFenced ReadScriptedCounter

#endif
