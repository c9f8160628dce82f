/*
 * state.h
 *	  The timing modes, and the clock that each comes to on this machine.
 *
 * A clock goes by the name of the exact mode that reads it.
 */
#ifndef TSC_TIMING_STATE_H
#define TSC_TIMING_STATE_H

#include "executor/execdesc.h"
#include "utils/guc.h"

#include "clock/clock.h"
#include "clock/counter.h"
#include "sampler/position.h"
#include "timing/vector.h"

#define MODE_SETTING "pg_tsc_instr.mode"

typedef enum TimingMode
{
	MODE_AUTO,
	MODE_TSC,
	MODE_TSC_ORDERED,
	MODE_SYSTEM,
	MODE_SAMPLED,
	MODE_OFF,
} TimingMode;

typedef struct ClockChoice
{
	TimingMode clock;		/* MODE_TSC, MODE_TSC_ORDERED or MODE_SYSTEM */
	const char *no_counter; /* why it is not the counter, if that was wanted */
} ClockChoice;

extern const struct config_enum_entry timing_mode_options[];
extern int timing_mode __attribute__((visibility("hidden")));
extern double sample_interval_ms __attribute__((visibility("hidden")));

extern const char *ModeName(TimingMode mode);
extern ClockChoice ChooseClock(TimingMode mode);
extern double MeasureReadCost(TimingMode clock);

/* The other modes never estimate a time, and know no waits. */
static inline bool
ModeSamples(TimingMode mode)
{
	return mode == MODE_AUTO || mode == MODE_SAMPLED;
}

/* Exact timing by such a clock is dear, and wrong. */
static inline bool
IsSlowClock(TimingMode clock)
{
	return MeasureReadCost(clock) >= 100;
}

static inline int64
SampleIntervalNs(void)
{
	return (int64) (sample_interval_ms * ONE_MILLISECOND);
}

static pg_attribute_always_inline int64
ReadTicks(TimingMode clock)
{
	if (clock == MODE_TSC)
		return ReadCounter();
	return clock == MODE_TSC_ORDERED ? ReadCounterOrdered() : ReadSystemClock();
}

/*
 * The time and the counts of one thing that can be called: a node, a trigger, a phase of a statement.
 *
 * A call is exact if the clock is read at both its ends, and hot if at neither.
 * All time goes to the self time of the innermost exact call, the "owner". So self
 * times always add up. Samples then move parts of it on to the hot calls within.
 */

/* What may say why something took its time. Most rows have none of it. */
typedef struct Diagnostics
{
	int64 removed; /* rows, by filters */
	int64 spilled; /* blocks written to temporary files */
	int32 pruned;  /* partitions, at the last start-up */
	int32 blocker; /* in the last lock wait that lasted */
	int16 workers_planned;
	int16 workers_missing; /* in the run that got fewest */
	int32 generic_runs;	   /* executions with parameters, less the plannings that saw their values */
} Diagnostics;

typedef struct CallStats
{
	/* With self_ns next to total_ns, compilers add to both by one vector, which has to wait for a store to either. */
	int64 self_ns;
	int64 calls;					  /* exact ones, toward turning hot */
	int64 total_ns;					  /* with callees, in the current run */
	struct CallStats *caller;		  /* the latest; NULL only outside all frames */
	int64 charged_at;				  /* when it last ceased to be the owner for a callee */
	int64 startup_ns;				  /* of the total, in the first call of each loop */
	const NodeInstrumentation *instr; /* a wrapped node's; valid while a call is in progress */

	/* For estimates.c. */
	int64 settled_ns; /* of self_ns, what no hot call can claim any more */
	int64 sampled_ns; /* of self_ns, what samples have given it and "variance" does not cover yet */
	int64 weight;
	double variance; /* of self_ns and workers_ns together, in ns squared; 0 if they are exact */
	struct CallStats *next_estimated;
	bool is_estimated; /* it is hot, or has owned a hot call */
	bool is_hot;

	/* For a profile. A tally that is not part of one may have a stand-in that is, which takes its time. */
	int32 row; /* its own or its stand-in's, or NO_ROW */
	struct CallStats *charged_to;
	int64 loops;
	int64 rows;
	double planned_rows; /* over all loops */
	int64 workers_ns;	 /* self time in parallel workers */
	int32 processes;	 /* the most that ran it at once; 0 unless workers did */
	Diagnostics diagnostics;
} CallStats;

static inline bool
HasDiagnostics(const Diagnostics *diagnostics)
{
	return (diagnostics->removed | diagnostics->spilled | diagnostics->pruned | diagnostics->blocker |
			   diagnostics->workers_missing) != 0 ||
		diagnostics->generic_runs > 0;
}

static inline void
NoteBlocker(Diagnostics *diagnostics, int32 blocker)
{
	diagnostics->blocker = blocker != 0 ? blocker : diagnostics->blocker;
}

/* For rows that are shown as one. */
static inline void
AddDiagnostics(Diagnostics *sum, const Diagnostics *diagnostics)
{
	sum->removed += diagnostics->removed;
	sum->spilled += diagnostics->spilled;
	NoteBlocker(sum, diagnostics->blocker);
}

/* Callers form no cycle. If a fault made one, a walk along them could not be cancelled, so it is bounded. */
#define MAX_CALLERS 1000000

/* Adds time to the totals of calls in progress that read no clock, from this one up to the owner. */
static inline void
AddToCallers(CallStats *stats, const CallStats *owner, int64 ns)
{
	for (int steps = 0; stats && stats != owner && steps < MAX_CALLERS; stats = stats->caller, steps++)
	{
		stats->total_ns += ns;
		if (stats->instr && !InstrLoopHasBegun(stats->instr))
			stats->startup_ns += ns;
	}
}

/* Moves self time that someone else has measured, as far as there is any. */
static inline void
MoveSelfTime(CallStats *from, CallStats *to, int64 ns)
{
	ns = Max(Min(ns, from->self_ns), 0);
	from->self_ns -= ns;
	from->settled_ns = Min(from->settled_ns, from->self_ns);
	to->self_ns += ns;
	to->settled_ns += ns;
}

/*
 * The queries that we time, and what this process is in the middle of.
 *
 * A query's state lasts as long as its memory. A node that we do not wrap is timed by
 * core: slower, but right.
 */

typedef struct TimedNode
{
	uintptr_t key;	  /* lets the exact wrapper in; 0 until the run has come to it */
	CallStats *stats; /* NULL in a query that only counts rows */
	PlanState *node;
	ExecProcNodeMtd wrapper;   /* what CallSpecial calls */
	ExecProcNodeMtd installed; /* what we last put into node->ExecProcNode */
	int32 id;
	int32 planned_parts; /* a Gather's workers, or an Append's children */

	bool is_wrapped;
	bool is_special;		 /* one of the next four holds */
	bool is_on_demand;		 /* a subplan, so the plan tree does not tell its caller */
	bool feeds_hash;		 /* its parent is a Hash */
	bool publishes_children; /* its first call in a loop runs children that time themselves */
	bool is_spiller;		 /* see spills.c */
	bool is_never_hot;		 /* it has other children that core times */
	bool is_open;			 /* a Hash, from its child's first call to its last */
	bool is_in_tree;		 /* EXPLAIN would show it */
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
	CallStats *outer_owner;

	CallStats *private_stats;
	double plan_rows;
	double variance; /* over this query's runs */
} TimedNode;

/* Plans this small need no further allocation for their nodes. */
#define INLINE_NODES 2

typedef struct TimedQuery
{
	QueryDesc *desc;
	TimingMode mode;
	int options;		/* the instrumentation that core or another module asked for */
	bool is_timed;		/* if not, we only count rows and buffers */
	bool is_explained;	/* by an EXPLAIN that prints times, rather than for a log */
	bool is_reader;		/* it asked about earlier queries, so it does not count as one */
	bool is_unreliable; /* the counter misbehaved in a run */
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
	CallStats *statement; /* gets the rows that the current run processes, if anything does */
	uint64 seen_processed;

	/* All runs together, and with the workers. */
	int64 ns;
	int64 samples;
	double variance; /* the largest of any node */

	/* From here on, nothing starts out zeroed. */
	ExecProcNodeMtd exact_wrapper;
	ExecProcNodeMtd hot_wrapper;
	ExecProcNodeMtd hot_publishing_wrapper;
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

	CallStats *root;   /* takes the time outside its nodes */
	TimedQuery *query; /* if it is a run */
	CallStats *caller;
	CallStats *outer_owner;
	int32 outer_row;
	int32 outer_node;
	TimingMode mode; /* MODE_OFF if no frame reads a clock */
	bool is_hot;
	bool is_anchored; /* see AnchorFrame */
	int64 began;

	/* Only a function's frame has these, and NULL for the first otherwise. Its root is the line that runs. */
	const void *activation; /* the language's state of the call; only to compare with */
	struct LineSlot *lines;
	CallStats *function;
	CallStats *owner_of_hot_lines;
	int64 line_began;

	/* Only an anchored frame has these. */
	int64 outer_since;
	int64 outer_next_refresh;
	int64 outer_hot_calls;
	TickScale outer_scale;
	TimingMode outer_clock;
	const CallStats *estimated_before;
	int64 samples_before;
	int64 duration_before; /* core's, of the query */
	int64 core_began;	   /* 0 unless core has a counter of its own */
	TickSpan span;
} Frame;

/* The wrappers' hot paths read the innermost frame's fields from here. */
typedef struct Running
{
	CallStats *owner; /* never NULL */
	int64 since;	  /* up to when it has been charged */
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

static inline CallStats *
GetInnermostStats(void)
{
	const TimedNode *timed = GetInnermostNode();

	return timed && timed->stats ? timed->stats : running.frame ? running.frame->root : running.owner;
}

#endif
