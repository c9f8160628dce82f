/*
 * parallel.h
 *	  What a leader and its parallel workers tell each other about a query.
 */
#ifndef TSC_PARALLEL_H
#define TSC_PARALLEL_H

#include "storage/dsm.h"

#include "timing/running.h"

/* An abort undoes both parts by itself. */
typedef struct Briefing
{
	int guc_level;
	dsm_segment *segment; /* NULL if the workers have nowhere to report */
} Briefing;

extern void DefineLeaderSettings(void);

/* For the leader, around a run. */
extern Briefing BriefWorkers(const TimedQuery *query);
extern void DebriefWorkers(TimedQuery *query, Briefing briefing);

/* For a worker: before any query, and after a run of the leader's plan. */
extern void FollowLeader(TimedQuery *query);
extern void ReportToLeader(const TimedQuery *query);

#endif
