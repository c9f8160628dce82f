/*
 * running.h
 *	  The queries that we time, and what this process is in the middle of.
 *
 * A query's state lasts as long as its memory. A node that we do not wrap is timed by
 * core: slower, but right.
 */
#ifndef TSC_RUNNING_H
#define TSC_RUNNING_H

#include "executor/execdesc.h"

#include "clock/watch.h"
#include "timing/mode.h"
#include "timing/tally.h"

typedef struct TimedNode
{
	uintptr_t key; /* lets the exact wrapper in; 0 until the run has come to it */
	Tally *tally;  /* NULL in a query that only counts rows */
	PlanState *node;
	ExecProcNodeMtd wrapper;   /* what CallSpecial calls */
	ExecProcNodeMtd installed; /* what we last put into node->ExecProcNode */
	int32 id;
	int32 planned_parts; /* a Gather's workers, or an Append's children */

	bool is_wrapped;
	bool is_special;   /* one of the next four holds */
	bool is_on_demand; /* a subplan, so the plan tree does not tell its caller */
	bool feeds_hash;   /* its parent is a Hash */
	bool lends;		   /* its first call in a loop runs children that time themselves */
	bool is_spiller;   /* see spills.c */
	bool is_never_hot; /* it has other children that core times */
	bool is_open;	   /* a Hash, from its child's first call to its last */
	bool is_in_tree;   /* EXPLAIN would show it */
	bool is_listed;
	bool was_called;

	struct TimedNode *parent; /* as EXPLAIN shows it; NULL at the top */
	struct TimedNode *next;	  /* in the query's list, parents first */
	struct TimedNode *next_called;
	struct TimedNode *first_unwrapped; /* of its children */
	struct TimedNode *next_unwrapped;

	/* What its Instrumentation held when we last read it. */
	double seen_rows;
	double seen_loops;
	double seen_removed;
	int64 seen_ns;

	/* For an unwrapped node, in this run: what core has measured, and how much of its total we took from that. */
	int64 core_ns;
	int64 taken_ns;

	/* For a Hash that is open. */
	int32 outer_node;
	int64 opened_at;
	Tally *outer_owner;

	Tally *private_tally;
	double plan_rows;
	double variance; /* over this query's runs */
} TimedNode;

/* Plans this small need no further allocation for their nodes. */
#define INLINE_NODES 2

typedef struct TimedQuery
{
	QueryDesc *desc;
	TimingMode mode;
	int options;	   /* the instrumentation that core or another module asked for */
	bool is_timed;	   /* if not, we only count rows and buffers */
	bool is_explained; /* by an EXPLAIN that prints times, rather than for a log */
	bool is_reader;	   /* it asked about earlier queries, so it does not count as one */
	bool is_spoiled;   /* the counter misbehaved in a run */
	bool is_estimated;
	bool is_parallel; /* in the leader, until workers have reported */
	bool is_running;
	bool has_run;
	bool needs_anchor; /* its times must be final when a run ends */
	bool has_spilled;

	TimedNode **by_id; /* indexed by plan_node_id; may have gaps. NULL until the first run */
	uint32 id_limit;
	int32 node_count;
	TimedNode *first;
	TimedNode *first_unwrapped; /* of the nodes without a parent */
	TimedNode *called;			/* in the current run, callees first */
	const char *why_exact;
	Tally *statement; /* gets the rows that the current run processes, if anything does */
	uint64 seen_processed;

	/* All runs together, and with the workers. */
	int64 ns;
	int64 samples;
	double variance; /* the largest of any node */

	/* From here on, nothing starts out zeroed. */
	ExecProcNodeMtd exact_wrapper;
	ExecProcNodeMtd hot_wrapper;
	ExecProcNodeMtd hot_lending_wrapper;
	int exact_wrapper_id;
	int hot_wrapper_id;
	TimingMode clock;
	TimedNode *inline_by_id[INLINE_NODES];
	TimedNode inline_nodes[INLINE_NODES];
	NodeInstrumentation inline_instruments[INLINE_NODES];
} TimedQuery;

/* A hook, a trigger or a function in progress. Frames are not on the C stack, where they would limit recursion. */
typedef struct Frame
{
	struct Frame *outer;
	struct Frame *inner; /* kept for the next use */
	int depth;
	int nest_level; /* of the transaction */

	Tally *root;	   /* takes the time outside its nodes */
	TimedQuery *query; /* if it is a run */
	Tally *caller;
	Tally *outer_owner;
	int32 outer_row;
	int32 outer_node;
	TimingMode mode; /* MODE_OFF if no frame reads a clock */
	bool is_hot;
	bool is_anchored; /* see AnchorFrame */
	int64 began;

	/* Only a function's frame has these, and NULL for the first otherwise. Its root is the line that runs. */
	const void *activation; /* the language's state of the call; only to compare with */
	struct LineSlot *lines;
	Tally *function;
	Tally *owner_of_hot_lines;
	int64 line_began;

	/* Only an anchored frame has these. */
	int64 outer_since;
	int64 outer_next_look;
	int64 outer_hot_calls;
	TickScale outer_scale;
	TimingMode outer_clock;
	const Tally *estimated_before;
	int64 samples_before;
	int64 duration_before; /* core's, of the query */
	int64 core_began;	   /* 0 unless core has a counter of its own */
	TickSpan span;
} Frame;

/* The wrappers' hot paths read the innermost frame's fields from here. */
typedef struct Running
{
	Tally *owner; /* never NULL */
	int64 since;  /* up to when it has been charged */
	TickScale scale;
	TimedNode **by_id;
	uint32 id_limit;
	TimingMode clock;
	int64 hot_calls; /* a tally may turn hot after this many */
	Frame *frame;
} Running;

extern Running running __attribute__((visibility("hidden")));

static pg_attribute_always_inline int64
ReadNow(TimingMode clock)
{
	return clock == MODE_TSC || clock == MODE_TSC_ORDERED ? ReadingToNs(ReadTicks(clock), running.scale)
														  : ReadSystemClock();
}

/* Subtracts modulo 2^64, because a broken counter may return anything. */
static inline void
ChargeOwner(int64 now)
{
	running.owner->self_ns += TicksBetween(running.since, now);
	running.since = running.owner->charged_at = now;
}

/* Ties a wrapper to one node or one query, which are far larger than there are wrappers. */
static inline uintptr_t
WrapperKey(const void *owner, int wrapper_id)
{
	return (uintptr_t) owner + wrapper_id;
}

static inline TimedNode *
GetRunningNode(int32 id)
{
	return (uint32) id < running.id_limit ? running.by_id[id] : NULL;
}

/* Returns our state for a node, or NULL if it is not part of the running query. */
static inline TimedNode *
FindRunningNode(const PlanState *node)
{
	TimedNode *timed = GetRunningNode(node->plan->plan_node_id);

	return likely(timed && timed->node == node) ? timed : NULL;
}

/* Returns the innermost frame's innermost node, also if only core knows that it runs; or NULL. */
static inline TimedNode *
GetInnermostNode(void)
{
	TimedNode *timed = GetRunningNode(LOAD(my_position->node));
	TimedNode *child = timed ? timed->first_unwrapped : running.by_id ? running.frame->query->first_unwrapped : NULL;

	while (unlikely(child))
	{
		if (InstrCallIsOpen(child->node->instrument))
		{
			timed = child;
			child = child->first_unwrapped;
		}
		else
			child = child->next_unwrapped;
	}
	return timed;
}

static inline Tally *
GetInnermostTally(void)
{
	const TimedNode *timed = GetInnermostNode();

	return timed && timed->tally ? timed->tally : running.frame ? running.frame->root : running.owner;
}

#endif
