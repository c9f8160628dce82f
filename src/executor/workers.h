/*
 * workers.h
 *	  What a leader tells its parallel workers about a query.
 */
#ifndef TSC_WORKERS_H
#define TSC_WORKERS_H

#include "executor/state.h"

extern void DefineLeaderSetting(void);
extern int InformWorkers(TimingMode mode, bool explained, bool avoids_counter);
extern void FollowLeader(TimingMode *mode, bool *explained);

#endif
