/*
 * timeline.h
 *	  A window cut into equal periods.
 */
#ifndef TSC_TIMELINE_H
#define TSC_TIMELINE_H

#include "history/window.h"
#include "report/wait_types.h"

/* A step that is longer than a period is spread evenly. Times are in microseconds. */
typedef struct Period
{
	TimestampTz start;
	double watched; /* 0 if the worker was absent */
	double busy;
	double by_type[WAIT_TYPES];
	uint32 chief_wait; /* perhaps RUNNING */
	double chief_waits_time;
	uint32 chief_top;
} Period;

typedef struct Timeline
{
	Period *periods;
	int32 count;
	int32 longest_step; /* in beats */
} Timeline;

/* Returns a round length in beats that gives about so many periods at most, and that no step exceeds. */
extern int64 ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most);

/* Takes a period's length in beats. Covers the part of the window that has steps, which the caller has bounded. */
extern Timeline CutTimeline(const Window *window, int64 beats, TimestampTz since, TimestampTz until);

static inline double
CountSessions(const Period *period, double us)
{
	return period->watched > 0 ? us / period->watched : 0;
}

#endif
