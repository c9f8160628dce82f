/*
 * state.h
 *	  The model by which plan nodes are timed, and its data structures. Read this file first, and then timing.h.
 *
 * Core times a node by reading the system clock before and after each call, that is, twice per row and node. That can
 * cost more than the node's own work. We read the CPU's cycle counter instead, and for a node that is called very
 * often we read no clock at all and estimate its time from samples. Counts of rows, loops and buffers are always
 * exact.
 *
 * Exact calls, hot calls and the owner
 * ------------------------------------
 *
 * Whatever can be called has a CallStats: a plan node, a trigger, a function, a PL/pgSQL line, a phase of a
 * statement. An "exact call" reads the clock when it begins and when it returns. A "hot call" reads no clock. It only
 * stores what is running in my_position, the backend's "position", which the sampler reads from another thread or
 * process. Calls start out exact. They may turn hot after about a thousand calls, and only once a sample has arrived,
 * so without a sampler all timing stays exact.
 *
 * The "owner" is the CallStats of the innermost exact call in progress. Whenever the clock is read, the time since
 * the previous read is added to the owner's self_ns ("the owner is charged"). The time of hot calls therefore goes to
 * their owner at first. Each sample then moves the owner's time since the previous sample to the call that the
 * sampler found running. Time is only ever moved, so the self times always add up to the time that was measured.
 *
 * Take "SELECT count(*) FROM t", an Aggregate that calls a Seq Scan once per row. Times are in microseconds.
 *
 *	time  event                          owner after  effect
 *	   0  the run begins                 statement
 *	   2  exact call of Aggregate        Aggregate    statement.self += 2
 *	   3  exact call of Seq Scan         Seq Scan     Aggregate.self += 1
 *	   7  Seq Scan returns               Aggregate    SeqScan.self += 4, SeqScan.total += 4
 *	 ...  many more exact calls
 *	2000  Seq Scan turns hot             Aggregate    its calls now only store my_position->node
 *	3000  a sample finds Seq Scan        Aggregate    Aggregate.self += 1000, and the 1000 move on to SeqScan.self
 *	4000  a sample finds Aggregate       Aggregate    Aggregate.self += 1000, and the 1000 stay there
 *	4300  Aggregate returns              statement    Aggregate.self += 300, Aggregate.total += 4298
 *	4301  the run ends                   (none)       the last 300 are shared in proportion to the self times
 *
 * Time that has found its final place is "settled". At 4300, all of Aggregate's self time is settled except the last
 * 300, about which no sample says anything.
 *
 * In the modes that never sample, most plan nodes make a third kind of call. A "tallied call" reads the clock like an
 * exact one, but leaves its time with the owner until someone needs the self times; see tallies.c.
 *
 * Guards
 * ------
 *
 * The sampler never interrupts the backend. It leaves each sample in the backend's mailbox, a struct that both can
 * reach, and then "trips the guards" by overwriting two fields of the position:
 *
 *	hot_key       becomes 0             a hot call tests this field when it begins and when it returns
 *	slow_path_at  becomes PG_INT64_MIN  an exact or tallied call compares both its clock readings with this field
 *
 * So at its very next call or return the backend enters RunSlowPath, which collects the sample and resets the guards.
 * The calls that the sampler found are still in progress at that moment. In the example, the backend learns that the
 * sample at 3000 belongs to Seq Scan simply from where it is itself.
 *
 * When not tripped, hot_key holds the key that admits the running query's "hot wrappers", the functions that make hot
 * calls of its nodes (see WrapperKey). It is 0 if no call may be hot. (A PL/pgSQL function puts its own key there; see
 * TryHotLine.) slow_path_at holds the clock reading at which a profile is next due to be "refreshed", that is, copied
 * to shared memory for other backends to read.
 *
 * Frames and anchored frames
 * --------------------------
 *
 * The position identifies a node by its plan_node_id, which means something only within one plan, and plans nest: a
 * node calls a function, which runs another query. A Frame stands for one level of that nesting: planning, executor
 * start-up, a "run" (one call of ExecutorRun or ExecutorFinish), a utility statement, a trigger or a function. Node
 * calls need no frame of their own. A frame's "root" is the CallStats that gets the frame's time outside any node; in
 * the example that is "statement". Entering a frame is a call of its root, and is exact or hot like any other call.
 *
 * An "anchored frame" is one whose times are final when it ends. It is always exact, chooses the clock for everything
 * inside it, checks the cycle counter against the system clock at both ends, and at its end settles the estimates
 * that began inside it. That costs more, so a frame is anchored only where it must be. These are the frames in a
 * profile of "SELECT f(x) FROM t":
 *
 *	run of the SELECT               anchored, because it is the outermost frame
 *	  function f                    not anchored, so it can turn hot if t has many rows
 *	    run of a query in f         not anchored, unless auto_explain or EXPLAIN wants this query's own times
 *
 * Published Instrumentation
 * -------------------------
 *
 * We time a node by putting a wrapper into its ExecProcNode pointer. Hash, Bitmap Index Scan, BitmapAnd and BitmapOr
 * are run through MultiExecProcNode instead, so they stay "unwrapped": core times them, and they never store
 * themselves in the position. The only sign that such a node is running is a non-zero starttime in its
 * Instrumentation. So while the node may run, we move its Instrumentation into the position ("publish" it), where the
 * sampler and other backends can see starttime. For a Bitmap Heap Scan over a Bitmap Index Scan:
 *
 *	1. Before the heap scan's first call in a loop, the index scan's Instrumentation is published.
 *	2. During that call the position names the heap scan. A reader that finds starttime set knows that the index scan
 *	   is running below it.
 *	3. After the call the Instrumentation is moved back. The time that core measured for the index scan is moved from
 *	   the heap scan's self time to the index scan's.
 *
 * A query that only counts rows publishes these nodes' Instrumentation too, but reads no clock; see PublishedInstr in
 * sampler/position.h.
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

/*
 * A short statement passes once through dozens of small functions, so the calls themselves are much of its cost.
 * INLINE_CALLEES inlines all that a function calls, except for functions that are marked pg_noinline or RARELY_CALLED.
 * RARELY_CALLED also moves the code that leads to such a call out of the way of the usual path.
 */
#define INLINE_CALLEES __attribute__((flatten))
#define RARELY_CALLED pg_noinline pg_attribute_cold

/*
 * mode.c: the timing modes, and the clock that each mode uses on this machine.
 */

/*
 * The values of MODE_SETTING. This type also names clocks: a clock has the name of the mode that always reads it,
 * which is MODE_TSC, MODE_TSC_ORDERED or MODE_SYSTEM.
 */
typedef enum TimingMode
{
	MODE_AUTO,		  /* exact, until reading the clock costs enough to make sampling worthwhile */
	MODE_TSC,		  /* exact, by the cycle counter */
	MODE_TSC_ORDERED, /* exact, by a read of the counter that waits for earlier instructions */
	MODE_SYSTEM,	  /* exact, by the system clock */
	MODE_SAMPLED,	  /* like MODE_AUTO, but calls turn hot however cheap the clock is */
	MODE_OFF,		  /* no node is wrapped */
} TimingMode;

typedef struct ClockChoice
{
	TimingMode clock;		/* MODE_TSC, MODE_TSC_ORDERED or MODE_SYSTEM */
	const char *no_counter; /* why the cycle counter cannot be used although the mode wants it, or NULL */
} ClockChoice;

extern const struct config_enum_entry timing_mode_options[];
extern int timing_mode __attribute__((visibility("hidden")));
extern double sample_interval_ms __attribute__((visibility("hidden")));

extern const char *ModeName(TimingMode mode);

/* Returns the clock for a mode, falling back on the system clock. The first call may calibrate the counter. */
extern ClockChoice ChooseClock(TimingMode mode);

/* Returns the nanoseconds that one read of a clock takes. Only the first call for each clock measures. */
extern double MeasureReadCost(TimingMode clock);

/* Does the mode use the sampler? The other modes never estimate a time, and record no wait events. */
static inline bool
ModeSamples(TimingMode mode)
{
	return mode == MODE_AUTO || mode == MODE_SAMPLED;
}

/* Does one read take 100 ns or more? Exact timing by such a clock slows a query down and distorts its times. */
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

/* Reads a clock in its own unit: ticks for the cycle counter, nanoseconds for the system clock. */
static pg_attribute_always_inline int64
ReadTicks(TimingMode clock)
{
	if (clock == MODE_TSC)
		return ReadCounter();
	return clock == MODE_TSC_ORDERED ? ReadCounterOrdered() : ReadSystemClock();
}

/*
 * CallStats: the times and counts of one thing that can be called.
 */

/* Facts that may explain why a node or statement took its time. In most CallStats they are all zero. */
typedef struct Diagnostics
{
	int64 removed; /* rows removed by filters */
	int64 spilled; /* blocks written to temporary files */
	int32 pruned;  /* partitions pruned at the latest executor start-up */
	int32 blocker; /* who held the lock in the latest long lock wait; see NO_BLOCKER in sampler.h */
	int16 workers_planned;
	int16 workers_missing; /* planned but not launched, in the run that got the fewest workers */
	int32 generic_runs;	   /* executions of a generic plan: those with parameters, minus the custom plans made */
} Diagnostics;

typedef struct CallStats
{
	/*
	 * Time spent in this thing itself, without its callees. Keep self_ns and total_ns apart: if they are adjacent,
	 * compilers update both with one vector instruction, which has to wait for any earlier store to either field.
	 */
	int64 self_ns;
	int64 calls;					  /* exact calls, counted toward turning hot; PG_INT64_MIN keeps calls exact */
	int64 total_ns;					  /* time including callees, in the current run */
	struct CallStats *caller;		  /* the latest caller; during a call, NULL only outside all frames */
	int64 charged_at;				  /* when ChargeOwner last added to self_ns; see MeasureOpenCall */
	int64 startup_ns;				  /* the part of total_ns spent in the first call of each loop */
	const NodeInstrumentation *instr; /* NULL unless it is a wrapped node; valid while a call is in progress */

	/* For estimates.c. */
	int64 settled_ns; /* the part of self_ns that can no longer move to a hot call */
	int64 sampled_ns; /* the part of self_ns that came from samples and is not yet reflected in variance */
	int64 weight;	  /* working space for SettleEstimates; otherwise 0 */
	double variance;  /* of self_ns and workers_ns together, in ns squared; 0 if they are exact */
	struct CallStats *next_estimated; /* link in the list sampling.estimated */
	bool is_estimated;				  /* it is in that list, because it is hot or has been the owner of a hot call */
	bool is_hot;					  /* its calls have turned hot */

	/*
	 * The rest is for a profile, in which each line, or "row", contains a CallStats. A CallStats that is not part of a
	 * row may point charged_to at one that is. Its self time is then moved there, so that the profile still adds up.
	 */
	int32 row; /* the number of its own row, or of charged_to's row, or NO_ROW */
	struct CallStats *charged_to;
	int64 loops;
	int64 rows;
	double planned_rows; /* the planner's estimate, summed over all loops */
	int64 workers_ns;	 /* self time in parallel workers */
	int32 processes;	 /* the most processes that ran the node at once; 0 unless workers ran it */
	Diagnostics diagnostics;
} CallStats;

static inline bool
HasDiagnostics(const Diagnostics *diagnostics)
{
	return (diagnostics->removed | diagnostics->spilled | diagnostics->pruned | diagnostics->blocker |
			   diagnostics->workers_missing) != 0 ||
		diagnostics->generic_runs > 0;
}

/* Remembers the blocker, unless that is 0, which means unknown. */
static inline void
NoteBlocker(Diagnostics *diagnostics, int32 blocker)
{
	diagnostics->blocker = blocker != 0 ? blocker : diagnostics->blocker;
}

/* Merges the diagnostics of rows of a profile that are shown as one row. */
static inline void
AddDiagnostics(Diagnostics *sum, const Diagnostics *diagnostics)
{
	sum->removed += diagnostics->removed;
	sum->spilled += diagnostics->spilled;
	NoteBlocker(sum, diagnostics->blocker);
}

/*
 * The caller pointers form no cycle. But if a bug made one, a loop that follows them could not be cancelled, so such
 * loops stop after this many steps.
 */
#define MAX_CALLERS 1000000

/*
 * Adds time to total_ns of "stats" and of its callers, up to but not including the owner. These calls are in progress
 * but are not exact, so no return of theirs adds to total_ns. They get their totals from samples or tallies, and from
 * their exact callees.
 */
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

/* Moves self time that was measured elsewhere, as by core or by JIT. Moves no more than "from" has. */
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
 * TimedQuery and TimedNode: our state for a query and for each node of its plan.
 *
 * Both last as long as the query's memory context. A node that we do not wrap is timed by core, which is slower but
 * still correct.
 */

/*
 * What a tallied node has measured in the current run, in ticks of the run's clock; see tallies.c. This struct is all
 * that the wrapper for tallied calls needs. It is not in the TimedNode, because following one more pointer delays the
 * next clock read.
 */
typedef struct Tally
{
	uintptr_t key;		 /* the WrapperKey that admits the tallying wrapper; 0 unless the node is tallied now */
	int64 ticks;		 /* the sum of the calls that have returned */
	int64 startup_ticks; /* the part of that from the first call of each loop */
	int64 began;		 /* the reading at which the call in progress began, or 0 if there is none */
	int32 caller;		 /* what my_position->node must be when a call begins */
} Tally;

typedef struct TimedNode
{
	uintptr_t key;	  /* its exact wrapper's WrapperKey, or tally->key if tallied; 0 until the run reaches the node */
	CallStats *stats; /* NULL in a query that only counts rows */
	Tally *tally;	  /* NULL unless the node is tallied now */
	PlanState *node;
	ExecProcNodeMtd wrapper;   /* if is_special, the wrapper that CallSpecial goes on to */
	ExecProcNodeMtd installed; /* what we last put into node->ExecProcNode */
	int32 id;				   /* plan_node_id */
	int32 planned_parts;	   /* the number of workers planned for a Gather, or of children for an Append */

	bool is_wrapped;
	bool is_special;		 /* its calls go through CallSpecial, because one of the next four is set */
	bool has_dynamic_caller; /* a subplan or a custom scan's child: the plan tree does not tell who calls it */
	bool feeds_hash;		 /* its parent is a Hash */
	bool publishes_children; /* its first call in a loop runs unwrapped children, which are published for it */
	bool is_spiller;		 /* temporary file writes are checked around each call; see spills.c */
	bool is_never_hot;		 /* it has a child that core may time in any call, such as an asynchronous scan */
	bool is_open;			 /* for a Hash: its child has been called, and has not yet returned its last row */
	bool is_in_tree;		 /* EXPLAIN would show it */
	bool is_listed;			 /* AttachWalker has put it into the list query->first */
	bool was_called;		 /* some run in this process has reached it */

	struct TimedNode *parent;		   /* as EXPLAIN shows it; NULL at the top */
	struct TimedNode *next;			   /* link in query->first */
	struct TimedNode *next_called;	   /* link in query->called */
	struct TimedNode *first_unwrapped; /* list of its unwrapped children */
	struct TimedNode *next_unwrapped;  /* link in the parent's or the query's first_unwrapped */

	/* What the node's Instrumentation held when we last read it. We add only the increase to "stats". */
	double seen_rows;
	double seen_loops;
	double seen_removed;
	int64 seen_ns;

	/* For an unwrapped node, in the current run. */
	int64 core_ns;	/* the time that core has measured */
	int64 taken_ns; /* the part of stats->total_ns that came from core's measurements */

	/* For a Hash while is_open: when it opened, and the position's node and the owner to restore when it closes. */
	int32 outer_node;
	int64 opened_at;
	CallStats *outer_owner;

	CallStats *private_stats; /* what "stats" points to when the node has no row in a profile */
	double plan_rows;		  /* copied from the Plan, which may be gone after an error */
	double variance;		  /* of the node's estimated self time, over this query's runs */
} TimedNode;

/* A TimedQuery has room for this many nodes, so that the smallest plans need no further allocation. */
#define INLINE_NODES 2

typedef struct TimedQuery
{
	QueryDesc *desc;
	TimingMode mode;
	int options;		 /* es_instrument: the INSTRUMENT_* flags at executor start-up */
	bool is_timed;		 /* if not, we only count rows and buffers */
	bool is_explained;	 /* it runs under an EXPLAIN that prints times, so messages go to the client */
	bool reads_profiles; /* it called a function that reports on the last query, so CountQuery skips it */
	bool is_unreliable;	 /* the cycle counter misbehaved during a run */
	bool is_estimated;	 /* some of its node calls were hot */
	bool is_parallel;	 /* we lead a parallel plan, and the workers' times have not arrived yet */
	bool is_running;
	bool has_run;
	bool needs_anchor; /* its times must be final when a run ends, so each run gets an anchored frame */
	bool has_spilled;
	uint64 run_number; /* of the current run; no other run in this process has the same */

	TimedNode **by_id;	/* indexed by plan_node_id; may have gaps. NULL until the first run */
	Tally *tallies;		/* indexed likewise. NULL unless the query is timed in a mode that never samples */
	uint32 id_limit;	/* the length of by_id */
	uint32 tally_limit; /* the length of tallies: id_limit, or 0 */
	int32 node_count;
	TimedNode *first;			/* list of all nodes, parents before their children */
	TimedNode *first_unwrapped; /* list of the unwrapped nodes that have no parent */
	TimedNode *called;			/* list of the nodes that the current run has reached, callees first */
	const char *why_exact;		/* why some calls could not turn hot, or NULL */
	CallStats *statement;		/* the current run's es_processed is added to statement->rows; may be NULL */
	uint64 seen_processed;		/* how much of es_processed has been added already */

	/* Totals over all anchored runs, including the parallel workers. */
	int64 ns;
	int64 samples;

	/* InitTimedQuery does not zero the fields from here on. ChooseWrappers and AttachNodes set them. */
	ExecProcNodeMtd exact_wrapper;
	ExecProcNodeMtd hot_wrapper;
	ExecProcNodeMtd hot_publishing_wrapper;
	int exact_wrapper_id;
	int hot_wrapper_id;
	TimingMode clock;

	/* Set only if there are tallies. */
	ExecProcNodeMtd tallying_wrapper;
	ExecProcNodeMtd tallying_publishing_wrapper;
	int tallying_wrapper_id;
	TickScale scale; /* converts readings of "clock" to nanoseconds */

	TimedNode *inline_by_id[INLINE_NODES];
	TimedNode inline_nodes[INLINE_NODES];
	NodeInstrumentation inline_instruments[INLINE_NODES];
} TimedQuery;

/* Core's clock and the system clock at one moment; see core_clock.c. */
typedef struct ClockPair
{
	int64 core_ns;
	int64 system_ns;
} ClockPair;

/*
 * One level of nesting in progress; see the top of this file. Frames are on the heap and are reused, because on the C
 * stack they would reduce how deep functions can recurse.
 */
typedef struct Frame
{
	struct Frame *outer;
	struct Frame *inner; /* the next deeper frame, which stays allocated while it is not in use */
	int depth;			 /* 0 for the outermost frame */
	int nest_level;		 /* the transaction nesting level at entry */

	CallStats *root;		/* gets the frame's time outside any plan node */
	TimedQuery *query;		/* NULL unless the frame is a run */
	CallStats *caller;		/* what called the root */
	CallStats *outer_owner; /* the owner at entry; restored on leaving, like the next two */
	int32 outer_row;		/* my_position->row at entry */
	int32 outer_node;		/* my_position->node at entry */
	TimingMode mode;		/* of the nearest anchored frame, this one included; MODE_OFF if there is none */
	bool is_hot;			/* entering and leaving the frame read no clock */
	bool is_anchored;		/* see AnchorFrame */
	int64 began;			/* the time of entry; not set for a hot frame */

	/* The running C function, if its calls are hot and too short to get frames (see costly_functions.c); else NULL. */
	CallStats *quick_call;

	/*
	 * Only for a function's frame; in other frames "activation" is NULL and the rest is stale. The fields about lines
	 * are for PL/pgSQL. While a line of the function runs, "root" is that line's CallStats.
	 */
	const void *activation;		   /* identifies the call, as by its PLpgSQL_execstate; never dereferenced */
	struct LineSlot *lines;		   /* indexed by statement id */
	CallStats *function;		   /* the function's own CallStats, which is the caller of every line */
	CallStats *owner_of_hot_lines; /* the owner while no exact line is running */
	int64 line_began;			   /* when the running line began, if that line is exact */

	/* Only for an anchored frame. The outer_* fields hold the values to restore on leaving. */
	int64 outer_since;
	int64 outer_next_refresh;
	int64 outer_hot_calls;
	TickScale outer_scale;
	TimingMode outer_clock;
	const CallStats *estimated_before; /* sampling.estimated at entry */
	int64 samples_before;			   /* sampling.samples at entry */
	int64 duration_before;			   /* the query's total time at entry, as core measures it */
	ClockPair core_began;			   /* the clocks at entry; zero unless core reads the cycle counter itself */
	TickSpan span;					   /* for checking the cycle counter over the length of the frame */
} Frame;

/*
 * What this process is timing right now. Fields of the innermost frame are copied here, so that the wrappers reach
 * them without following pointers.
 */
typedef struct Running
{
	CallStats *owner;	/* never NULL: outside all frames it is a dummy */
	int64 since;		/* the time up to which the owner has been charged */
	TickScale scale;	/* converts the cycle counter's ticks to nanoseconds */
	TimedNode **by_id;	/* of the innermost frame's query; NULL if that frame is not a run */
	Tally *tallies;		/* likewise */
	uint32 id_limit;	/* the length of by_id */
	uint32 tally_limit; /* the length of tallies */
	TimingMode clock;	/* MODE_OFF outside all anchored frames */
	int64 hot_calls;	/* a CallStats may turn hot after this many exact calls */
	Frame *frame;		/* the innermost frame, or NULL */
} Running;

extern Running running __attribute__((visibility("hidden")));

static pg_attribute_always_inline bool
IsCounter(TimingMode clock)
{
	return clock == MODE_TSC || clock == MODE_TSC_ORDERED;
}

/* Converts a result of ReadTicks to nanoseconds. Only differences within one anchored frame mean anything. */
static pg_attribute_always_inline int64
TimeOfReading(TimingMode clock, int64 reading)
{
	return IsCounter(clock) ? ReadingToNs(reading, running.scale) : reading;
}

static pg_attribute_always_inline int64
ReadNow(TimingMode clock)
{
	return TimeOfReading(clock, ReadTicks(clock));
}

/*
 * Adds the time since running.since to the owner's self time. TicksBetween subtracts modulo 2^64, because a broken
 * counter may return anything.
 */
static inline void
ChargeOwner(int64 now)
{
	running.owner->self_ns += TicksBetween(running.since, now);
	running.since = running.owner->charged_at = now;
}

/*
 * Returns the key by which a wrapper checks, in one comparison, that it is the right wrapper for a PlanState (exact
 * wrappers) or an EState (hot wrappers). Keys of different objects cannot collide, because wrapper_id is smaller than
 * the size of either struct.
 */
static inline uintptr_t
WrapperKey(const void *object, int wrapper_id)
{
	return (uintptr_t) object + wrapper_id;
}

/* Returns the node with this plan_node_id in the innermost frame's query, or NULL. Accepts any id, also NO_NODE. */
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

/*
 * Returns the node that is executing in the innermost frame, or NULL. The position may name only a wrapped ancestor,
 * so this goes on down through the unwrapped children that core is timing at the moment.
 */
static inline TimedNode *
GetInnermostNode(void)
{
	TimedNode *timed = GetRunningNode(LOAD(my_position->node));
	TimedNode *child = timed ? timed->first_unwrapped : running.by_id ? running.frame->query->first_unwrapped : NULL;

	while (unlikely(child))
	{
		if (InstrCallIsTiming(child->node->instrument))
		{
			timed = child;
			child = child->first_unwrapped;
		}
		else
			child = child->next_unwrapped;
	}
	return timed;
}

/* Returns the CallStats of the innermost call in progress, whether exact or hot. Never returns NULL. */
static inline CallStats *
GetInnermostStats(void)
{
	const TimedNode *timed = GetInnermostNode();

	if (unlikely(running.frame && running.frame->quick_call))
		return running.frame->quick_call;
	return timed && timed->stats ? timed->stats : running.frame ? running.frame->root : running.owner;
}

#endif
