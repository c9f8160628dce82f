/*
 * pause.h
 *	  A wait that notices signals, as those of many client libraries do.
 */
#ifndef TSC_PAUSE_H
#define TSC_PAUSE_H

#include <time.h>

/* Sleeps, and returns how often a signal cut that short. */
static inline int
CountInterruptions(int ms)
{
	struct timespec left = {ms / 1000, ms % 1000 * 1000000L};
	int count = 0;

	while (nanosleep(&left, &left) != 0)
		count++;
	return count;
}

/* Sleeps, and tells the client how that went. */
static inline void
Pause(const char *place)
{
	int count = CountInterruptions(15);

	elog(NOTICE, "pause in %s: %s", place, count > 0 ? "interrupted" : "undisturbed");
}

#endif
