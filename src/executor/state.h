/*
 * state.h
 *	  What we keep for a query and for its nodes.
 *
 * All of it lives in the query's own memory, beside core's Instrumentation,
 * whose flags and address we never change. A node that we leave alone is
 * therefore timed by core: slower, but right.
 */
#ifndef TSC_STATE_H
#define TSC_STATE_H

#include "executor/execdesc.h"

#include "clock/watch.h"
#include "executor/mode.h"

/* A call's time goes to "total", and to "startup" too if it is the first of a loop. */
typedef struct NodeTime
{
	int64 total;
	int64 startup;
} NodeTime;

typedef struct TimedNode
{
	PlanState *node;
	NodeTime exact;			  /* in ticks of the query's clock */
	struct TimedNode *next;	  /* in the query's list */
	struct TimedNode *caller; /* the one node that calls this, if known */
	bool wrapped;			  /* if not, core or another module times it */
	bool on_demand;			  /* a subplan, so the plan tree does not tell its caller */

	/* For sampled mode. */
	bool has_unwrapped_child;
	bool many_callers;
	bool hot;
	uint32 cold_calls;
	NodeTime sampled; /* in nanoseconds */
	struct Estimate *estimate;
} TimedNode;

/* A wrapper, and the number by which it knows that it is the right one for a query. */
typedef struct Wrapper
{
	ExecProcNodeMtd function;
	int id;
} Wrapper;

/* Plans this small need no allocations beyond the TimedQuery. */
#define INLINE_NODES 4

typedef struct TimedQuery
{
	QueryDesc *desc;
	TimingMode requested;
	bool explained; /* by EXPLAIN, rather than for a log */
	bool attached;
	MemoryContextCallback on_free;

	ModeChoice choice;
	Wrapper exact_wrapper;
	Wrapper hot_wrapper; /* in sampled mode */

	TimedNode *nodes;
	TimedNode **by_id; /* indexed by plan_node_id; may have gaps */
	uint32 id_limit;
	uint32 node_count;

	/* The current call of ExecutorRun or ExecutorFinish. */
	TickSpan span;
	uint32 calls_in_run;
	bool holds_sampler;

	/* All such calls together. */
	int64 run_ticks;
	int64 run_ns;
	int64 samples;
	bool any_hot;
	int faults_at_start;
	bool spoiled; /* the counter misbehaved in them */

	TimedNode *inline_by_id[INLINE_NODES];
	TimedNode inline_nodes[INLINE_NODES];
} TimedQuery;

/*
 * The innermost query that is executing with our wrappers; zeroes if none is.
 * The wrappers' hot paths read copies of its fields from here.
 */
typedef struct Running
{
	const EState *estate;
	int exact_id;
	int hot_id;
	TimedNode **by_id;
	uint32 id_limit;
	bool explaining; /* inside an EXPLAIN whose query has yet to run */
	PlanState *node; /* the innermost wrapped call, in sampled mode */
	TimedQuery *query;
} Running;

extern Running running __attribute__((visibility("hidden")));

static inline TimedNode *
LookUpNode(TimedNode *const *by_id, uint32 id_limit, const PlanState *node)
{
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed = likely(id < id_limit) ? by_id[id] : NULL;

	return likely(timed && timed->node == node) ? timed : NULL;
}

/* Returns our state for a node, or NULL if it is not part of the running query. */
static inline TimedNode *
FindRunningNode(const PlanState *node)
{
	return LookUpNode(running.by_id, running.id_limit, node);
}

static inline void
AddCallTime(NodeTime *time, const Instrumentation *instr, int64 elapsed)
{
	time->total += elapsed;
	if (unlikely(!instr->running))
		time->startup += elapsed;
}

#endif
