/*
 * query.h
 *	  The executor's hooks, for a query that is instrumented or runs inside one that is.
 *
 * Each takes the next hook in the chain.
 */
#ifndef TSC_QUERY_H
#define TSC_QUERY_H

#include "executor/state.h"

/* The timed queries that this process has finished. */
typedef struct QueryStats
{
	int64 count;
	TimingMode last_mode;
	int64 last_samples;
	char why_exact[4 * NAMEDATALEN]; /* empty unless ticks were withheld from the last */
} QueryStats;

extern QueryStats query_stats;

extern void StartQuery(QueryDesc *desc, int eflags, ExecutorStart_hook_type next);
extern void NoteInstrumentedQuery(QueryDesc *desc, int eflags);
extern void RunQuery(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next);
extern void FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next);
extern void EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next);

#endif
