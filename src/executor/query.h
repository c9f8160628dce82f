/*
 * query.h
 *	  The life of an instrumented query, as the executor hooks see it.
 */
#ifndef TSC_QUERY_H
#define TSC_QUERY_H

#include "executor/state.h"

/* What a leader tells its workers about a query: these flags, and the mode above them. */
#define LEADER_SETTING "pg_tsc_instr.leader_state"
#define LEADER_HAS_SPOKEN 1
#define LEADER_EXPLAINS 2
#define LEADER_AVOIDS_COUNTER 4
#define LEADER_MODE_SHIFT 3
#define LEADER_STATE_MAX (((MODE_OFF + 1) << LEADER_MODE_SHIFT) - 1)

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
