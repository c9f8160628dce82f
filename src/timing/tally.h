/*
 * tally.h
 *	  The time and the counts of one thing that can be called: a node, a trigger, a phase of a statement.
 *
 * A call is exact if the clock is read at both its ends, and hot if at neither.
 * All time goes to the self time of the innermost exact call, the "owner". So self
 * times always add up. Samples then move parts of it on to the hot calls within.
 */
#ifndef TSC_TALLY_H
#define TSC_TALLY_H

#include "position/position.h"
#include "timing/vector.h"

/* What may say why something took its time. Most rows have none of it. */
typedef struct Causes
{
	int64 removed; /* rows, by filters */
	int64 spilled; /* blocks written to temporary files */
	int32 pruned;  /* partitions, at the last start-up */
	int32 blocker; /* in the last lock wait that lasted */
	int16 workers_planned;
	int16 workers_missing; /* in the run that got fewest */
	int32 generic_runs;	   /* executions with parameters, less the plannings that saw their values */
} Causes;

typedef struct Tally
{
	/* With self_ns next to total_ns, compilers add to both by one vector, which has to wait for a store to either. */
	int64 self_ns;
	int64 calls;					  /* exact ones, toward turning hot */
	int64 total_ns;					  /* with callees, in the current run */
	struct Tally *caller;			  /* the latest; NULL only outside all frames */
	int64 charged_at;				  /* when it last ceased to be the owner for a callee */
	int64 startup_ns;				  /* of the total, in the first call of each loop */
	const NodeInstrumentation *instr; /* a wrapped node's; valid while a call is in progress */

	/* For estimates.c. */
	int64 settled_ns; /* of self_ns, what no hot call can claim any more */
	int64 sampled_ns; /* of self_ns, what samples have given it and "variance" does not cover yet */
	int64 weight;
	double variance; /* of self_ns and workers_ns together, in ns squared; 0 if they are exact */
	struct Tally *next_estimated;
	bool is_estimated; /* it is hot, or has owned a hot call */
	bool is_hot;

	/* For a profile. A tally that is not part of one may have a stand-in that is, which takes its time. */
	int32 row; /* its own or its stand-in's, or NO_ROW */
	struct Tally *stand_in;
	int64 loops;
	int64 rows;
	double planned_rows; /* over all loops */
	int64 workers_ns;	 /* self time in parallel workers */
	int32 processes;	 /* the most that ran it at once; 0 unless workers did */
	Causes causes;
} Tally;

static inline bool
HasCauses(const Causes *causes)
{
	return (causes->removed | causes->spilled | causes->pruned | causes->blocker | causes->workers_missing) != 0 ||
		causes->generic_runs > 0;
}

static inline void
NoteBlocker(Causes *causes, int32 blocker)
{
	causes->blocker = blocker != 0 ? blocker : causes->blocker;
}

/* For rows that are shown as one. */
static inline void
AddCauses(Causes *sum, const Causes *causes)
{
	sum->removed += causes->removed;
	sum->spilled += causes->spilled;
	NoteBlocker(sum, causes->blocker);
}

/* Callers form no cycle. If a fault made one, a walk along them could not be cancelled, so it is bounded. */
#define MAX_CALLERS 1000000

/* Adds time to the totals of calls in progress that read no clock, from this one up to the owner. */
static inline void
AddToCallers(Tally *tally, const Tally *owner, int64 ns)
{
	for (int steps = 0; tally && tally != owner && steps < MAX_CALLERS; tally = tally->caller, steps++)
	{
		tally->total_ns += ns;
		if (tally->instr && !InstrLoopHasBegun(tally->instr))
			tally->startup_ns += ns;
	}
}

/* Moves self time that someone else has measured, as far as there is any. */
static inline void
MoveSelfTime(Tally *from, Tally *to, int64 ns)
{
	ns = Max(Min(ns, from->self_ns), 0);
	from->self_ns -= ns;
	from->settled_ns = Min(from->settled_ns, from->self_ns);
	to->self_ns += ns;
	to->settled_ns += ns;
}

#endif
