/*
 * counter.h
 *	  Takes the place of src/clock/counter.h in test builds, so that a test decides what the cycle counter reads.
 *
 * The test supplies ReadScriptedCounter. For tests in a server, it is in facts.c in this directory.
 */
#ifndef TSC_COUNTER_H
#define TSC_COUNTER_H

#include <stdint.h>

extern int64_t ReadScriptedCounter(void);

#define ReadCounter ReadScriptedCounter
#define ReadCounterOrdered ReadScriptedCounter
#define ReadCounterFenced ReadScriptedCounter

#endif
