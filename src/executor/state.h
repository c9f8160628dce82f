/*
 * state.h
 *	  What we keep for a query, for its nodes, and for each hook that is in progress.
 *
 * A query's state lives in its own memory, beside core's Instrumentation, whose
 * flags and address we never change. A node that we leave alone is therefore
 * timed by core: slower, but right.
 */
#ifndef TSC_STATE_H
#define TSC_STATE_H

#include "executor/execdesc.h"
#include "nodes/memnodes.h"

#include "clock/watch.h"
#include "executor/mode.h"
#include "profile/slot.h"
#include "profile/tally.h"

/* What an Instrumentation holds. */
typedef struct Figures
{
	double ns;
	double rows;
	double loops;
} Figures;

/* A plan node, a trigger, or the root that stands for the run itself. */
typedef struct TimedNode
{
	uintptr_t key;	/* lets the exact wrapper in; 0 until the run's first call */
	Tally *tally;	/* NULL unless the current run has come to it */
	int32 entry;	/* in the record, while it has a tally */
	bool wrapped;	/* if not, core or another module times it */
	bool on_demand; /* a subplan, so the plan tree does not tell its caller */
	bool in_tree;	/* EXPLAIN would show it */

	PlanState *node;
	Instrumentation *instr;
	ExecProcNodeMtd installed; /* what we last put into node->ExecProcNode */
	struct TimedNode *parent;  /* as EXPLAIN shows it */
	struct TimedNode *next;	   /* in the query's list of plan nodes, parents first */

	/* The children that no wrapper reports on, and the one that was last found running. */
	struct TimedNode *first_unwrapped;
	struct TimedNode *next_unwrapped;
	struct TimedNode *last_open;

	Figures seen; /* as of the last run that came to it */
	double plan_rows;
	ResultRelInfo *relation; /* a trigger's */
} TimedNode;

/* A wrapper, and the number by which it knows that it is the right one for a node. */
typedef struct Wrapper
{
	ExecProcNodeMtd function;
	int id;
} Wrapper;

/* The ticks that were taken while sampling. */
typedef struct SampleCount
{
	int64 count;
	double ns;
	double ns_squared;
} SampleCount;

/* One call of ExecutorRun or ExecutorFinish. */
typedef struct Run
{
	bool profiled;
	bool sampling;
	bool estimated;
	bool at_finish;
	bool is_described; /* every node of the tree has its entry already */
	int32 count;	   /* of tallies */
	double calls_at_look;
	double earlier_ns; /* of a run that samples: core's duration of the query before it */
	SampleCount samples;

	/* From here on, nothing starts out zeroed. The first three are in ticks of the clock. */
	int64 began;
	int64 look_at;
	int64 looked_at;
	int64 hot_calls; /* a node is hot after this many */
	TimingMode clock;
	int32 jit_entry;
	Wrapper exact_wrapper;
	Wrapper hot_wrapper;
	TickSpan span;
} Run;

/* Plans this small need no allocations beyond the TimedQuery. */
#define INLINE_NODES 3

/* Tells a statement from others with the same caller. */
typedef struct StatementKey
{
	uint64 text;
	uint64 shape;
	Oid role;
} StatementKey;

typedef struct TimedQuery
{
	QueryDesc *desc;
	TimingMode mode;
	bool timed;		/* if not, we only count rows and buffers */
	bool explained; /* by an EXPLAIN that prints times, rather than for a log */
	bool is_parallel;
	bool attached;
	bool is_reader;	 /* it asked about earlier queries, so it does not count as one */
	bool unfollowed; /* some calls pass us by, so that a tick could not tell whose time it is */
	bool spoiled;	 /* the counter misbehaved in a run */
	bool estimated;
	MemoryContextCallback on_free;

	TimedNode root;
	TimedNode **by_id; /* indexed by plan_node_id; may have gaps */
	uint32 id_limit;
	int32 node_count; /* with the root and the triggers */
	int relations_seen[3];
	int trigger_count;

	/* All runs together. */
	int64 ns;
	int64 samples;
	int64 workers_samples;
	double variance_bound; /* of any node's time in this process, in ns squared */
	int64 jit_seen_ns;

	/* For the profile, if it started while one was being made. */
	bool has_key;
	StatementKey key;
	int text_location;
	int text_length;
	Record *own_record; /* if a client's portal runs it */
	uint64 placed_in;	/* a record's serial, in which the next two hold */
	int32 placed_under;
	int32 statement;
	bool described;

	/* Three arrays in step, for the current run. */
	Tally *tallies;
	TimedNode **tallied;
	Times *times;
	int32 capacity;

	/* From here on, nothing starts out zeroed. */
	Run run;
	TimedNode *inline_by_id[INLINE_NODES];
	TimedNode inline_nodes[INLINE_NODES];
	Tally inline_tallies[INLINE_NODES + 1];
	TimedNode *inline_tallied[INLINE_NODES + 1];
	Times inline_times[INLINE_NODES + 1];
} TimedQuery;

/* A hook in progress: planning, start-up, a run or a utility statement. It lives on that hook's stack. */
typedef struct Frame
{
	struct Frame *outer;
	TimedQuery *query; /* if it is a run */

	/* Where the outer frame was, if that is a run. */
	PlanState *outer_node;
	TimedNode *caller;

	Record *record;	 /* the profile being made, if any */
	int32 statement; /* its own statement's entry; NO_ENTRY if it has none */
	int32 entry;	 /* takes its self time */
	int64 began_ns;
	int64 inner_ns;

	/* For a utility statement. */
	const char *carried_text; /* plans with this source text are its own */
	int carried_location;
	int carried_length;
	bool opens_cursor;
	bool is_utility;
	bool explains;
	bool suspends_ticks;

	bool quiet; /* waits are not sampled */

	/* For a parallel run that can be watched. */
	bool has_announced;
	Announcement earlier;
} Frame;

/* Is a plan with this source text that of the utility statement in the frame, which may be NULL? */
static inline bool
Carries(const Frame *frame, const char *source)
{
	return frame && frame->carried_text && source &&
		(frame->carried_text == source || strcmp(frame->carried_text, source) == 0);
}

/* Does the frame's time go to its nodes, and not to its one entry? */
static inline bool
IsProfiledRun(const Frame *frame)
{
	return frame->query && frame->query->run.profiled;
}

/* A query has no field for our use, but the callbacks of its memory can carry one. Returns NULL if there is none. */
static inline void *
FindQueryCallback(const QueryDesc *desc, MemoryContextCallbackFunction function)
{
	for (MemoryContextCallback *cb = desc->estate->es_query_cxt->reset_cbs; cb; cb = cb->next)
		if (cb->func == function)
			return cb->arg;
	return NULL;
}

static inline TimedNode *
LookUpNode(TimedNode *const *by_id, uint32 id_limit, const PlanState *node)
{
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed = likely(id < id_limit) ? by_id[id] : NULL;

	return likely(timed && timed->node == node) ? timed : NULL;
}

#endif
