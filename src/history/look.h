/*
 * look.h
 *	  One look at one backend. For the worker.
 */
#ifndef TSC_LOOK_H
#define TSC_LOOK_H

#include "history/status.h"
#include "history/sums.h"

typedef struct Look
{
	uint32 name; /* NO_NAME if it is idle, or not followed */
	uint32 event;
	int leader; /* its own number, unless it is a parallel worker */
} Look;

/* Takes the setting of the sessions that have none of their own. */
extern Look LookAtBackend(int number, bool is_followed_by_default);

#endif
