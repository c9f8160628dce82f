/*
 * pause.h
 *	  A wait that notices signals, as those of many client libraries do.
 */
#ifndef TSC_PAUSE_H
#define TSC_PAUSE_H

#include <poll.h>

/* Sleeps, and returns whether a signal cut that short. */
static inline bool
SleepIsInterrupted(int ms)
{
	return poll(NULL, 0, ms) != 0;
}

/* Sleeps, and tells the client how that went. */
static inline void
Pause(const char *place)
{
	elog(NOTICE, "pause in %s: %s", place, SleepIsInterrupted(10) ? "interrupted" : "undisturbed");
}

#endif
