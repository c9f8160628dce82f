/*
 * weights.h
 *	  How much time a look at a backend stands for.
 */
#ifndef TSC_WEIGHTS_H
#define TSC_WEIGHTS_H

#include "history/look.h"

typedef struct Weight
{
	int64 us;
	int64 owed_us; /* running time that no look has come for, and the last name that was seen running */
	uint32 owed_to;
} Weight;

/* For the start of a round. */
extern void BeginWeighing(int64 period_ns, int64 late_ns);

/* For every backend in every round, also one that is idle or gone. */
extern Weight WeighBackend(int number, pid_t pid, const Look *look, int64 elapsed_ns);

#endif
