/*
 * query.h
 *	  The life of an instrumented query, as the executor hooks see it.
 */
#ifndef TSC_QUERY_H
#define TSC_QUERY_H

#include "executor/state.h"

/* Zero, or one more than twice the leader's mode, plus one under EXPLAIN. */
#define LEADER_SETTING "pg_tsc_instr.leader_state"
#define LEADER_STATE_MAX (2 * MODE_OFF + 2)

extern int leader_state;

/* The timed queries that this process has finished. */
typedef struct QueryStats
{
	int64 count;
	TimingMode last_mode;
	int64 last_samples;
} QueryStats;

extern QueryStats query_stats;

/* What a run has to put back. */
typedef struct RunFrame
{
	Running outer;
	int guc_level;
} RunFrame;

extern void StartTimedQuery(QueryDesc *queryDesc);
extern TimedQuery *FindTimedQuery(const QueryDesc *queryDesc);
extern void FinishTimedQuery(TimedQuery *query);

extern void BeginRun(TimedQuery *query, RunFrame *frame);
extern void LeaveRun(TimedQuery *query, const RunFrame *frame);
extern void EndRun(TimedQuery *query, const RunFrame *frame);

/* Executes a statement with the query's wrappers in force, and cleans up after errors. */
#define WHILE_RUNNING(query, statement) \
	do \
	{ \
		RunFrame frame; \
\
		BeginRun(query, &frame); \
		PG_TRY(); \
		{ \
			statement; \
		} \
		PG_FINALLY(); \
		{ \
			LeaveRun(query, &frame); \
		} \
		PG_END_TRY(); \
		EndRun(query, &frame); \
	} while (0)

#endif
