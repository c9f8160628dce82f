/*
 * plan_changes.c
 *	  Finds where one of a statement's plans took over from another, in a window of the history. See window.h.
 *
 * That a statement has several plans does not make a change. They may serve side by side, for a rare and a common
 * value. They may read different tables, as with a schema for each tenant. And a plan may be used once and never again.
 * So we compare only plans over the same tables, and look at their calls in each "step", an interval of ten seconds or
 * more:
 *
 *	  old plan   90  88  93  40   .   1   .          90  88  93  91  87  92  90
 *	  new plan    .   .   .   6  11  12  11           .   2   .   1   3   .   2
 *	             a change, in the fourth step        side by side
 *
 * A change is a run of steps that have only the old plan, then any number of steps that have both, and then a run in
 * which the old plan has all but stopped. The order of calls within a step is not known, so a change can be seen only
 * once the step in which it happened is over.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "history/window.h"

/* Each of the two runs must have at least this many calls. */
#define MIN_CALLS 3

/*
 * Some parameter values may still choose the old plan. It has all but stopped if it is called this many times less
 * often than before, and this many times less often than the new plan.
 */
#define TAKEOVER_RATIO 10

/*
 * A step with this many calls of a plan is part of a burst, as from a nightly job. The pause before a burst does not
 * lower the plan's rate of calls.
 */
#define BURST_CALLS 10

/*
 * The new plan's run must have this share of all that plan's calls. Jobs that take turns make many runs, each with a
 * smaller share, and so are not reported.
 */
#define MIN_RUN_SHARE 0.25

/*
 * Plans that serve side by side make runs too, if calls are few. A pair of runs counts as a change only if its
 * probability of arising by chance is at most this; see MayBeChance.
 */
#define MAX_CHANCE 0.002

/* Only this many of the most called plans over the same tables are tried as the old plan, which bounds the work. */
#define MAX_OLD_PLANS 8

/* A plan's calls in one step. */
typedef struct StepCalls
{
	uint32 plan;
	const Step *step;
	int64 calls;
} StepCalls;

/* A plan's calls over the window. */
typedef struct PlanCalls
{
	uint32 plan;
	const StackNode *node;
	const StackNode *statement;
	int64 calls;
	const StepCalls *steps; /* in order of time */
	const StepCalls *end;
} PlanCalls;

/* One plan's calls over successive steps. */
typedef struct Run
{
	int64 calls;
	int64 us;  /* its length, less pauses before bursts and time in which the worker was not sampling */
	int32 end; /* the bucket after its last step */
} Run;

/* The latest pair of runs that FindTakeover has met. */
typedef struct Runs
{
	Run older;
	Run newer;
	int64 stragglers; /* the old plan's calls during the new plan's run */
	int32 new_began;  /* the start of the new plan's first step after the old plan's run, or NOT_BEGUN */
} Runs;

#define NOT_BEGUN PG_INT32_MAX

/* Orders StepCalls by plan, and then by time. */
static int
CompareStepCalls(const void *a, const void *b)
{
	const StepCalls *first = a;
	const StepCalls *second = b;

	if (first->plan != second->plan)
		return first->plan < second->plan ? -1 : 1;
	return (first->step->start > second->step->start) - (first->step->start < second->step->start);
}

/* Returns an array that says for each node whether it is a plan, of a statement that has several in the window. */
static bool *
FindRivalPlans(const Window *window)
{
	const StackNode *nodes = window->store.nodes;
	uint32 count = window->store.header->used.nodes;
	uint32 *plans = palloc0(count * sizeof(uint32));
	bool *is_rival = palloc(count * sizeof(bool));

	for (uint32 node = 0; node < count; node++)
		if ((is_rival[node] = nodes[node].kind == ROW_PLAN && window->totals[node].calls > 0))
			plans[nodes[node].parent]++;
	for (uint32 node = 0; node < count; node++)
		is_rival[node] = is_rival[node] && plans[nodes[node].parent] > 1;
	return is_rival;
}

/*
 * Returns the calls in each step of the plans that FindRivalPlans selects, ordered by CompareStepCalls. A plan may have
 * several StepCalls for one step.
 */
static const StepCalls *
ListStepCalls(const Window *window, uint32 *count)
{
	const Store *store = &window->store;
	const bool *is_rival = FindRivalPlans(window);
	Bytes list = {0};

	EnlargeBytes(&list, 0);
	for (uint32 step = 0; step < store->header->used.steps; step++)
	{
		foreach_entry (cursor, store, step, SECTION_COUNTS)
		{
			uint32 node = window->totals[cursor.entry.node].shown_as;

			if (cursor.entry.measure == COUNT_STARTED && is_rival[node])
				AppendToBytes(&list, &(StepCalls){node, &store->steps[step], cursor.entry.value}, sizeof(StepCalls));
		}
	}
	CHECK_FOR_INTERRUPTS();
	*count = list.size / sizeof(StepCalls);
	qsort(list.data, *count, sizeof(StepCalls), CompareStepCalls);
	return (const StepCalls *) list.data;
}

/* Returns 0 if two plans are alternatives: they belong to the same statement, and read the same tables. */
static int
CompareAlternatives(const StackNode *first, const StackNode *second)
{
	if (first->parent != second->parent)
		return first->parent < second->parent ? -1 : 1;
	if (first->database != second->database)
		return first->database < second->database ? -1 : 1;
	return (first->tables > second->tables) - (first->tables < second->tables);
}

/* Puts the PlanCalls of alternatives together, the most called first. */
static int
ComparePlans(const ListCell *a, const ListCell *b)
{
	const PlanCalls *first = lfirst(a);
	const PlanCalls *second = lfirst(b);
	int order = CompareAlternatives(first->node, second->node);

	return order != 0 ? order : (first->calls < second->calls) - (first->calls > second->calls);
}

/* Returns a PlanCalls for each plan that FindRivalPlans selects, ordered by ComparePlans. */
static List *
ListPlanCalls(const Window *window)
{
	uint32 count;
	const StepCalls *steps = ListStepCalls(window, &count);
	PlanCalls *plan = NULL;
	List *plans = NIL;

	for (const StepCalls *step = steps; step < steps + count; step++)
	{
		if (plan == NULL || plan->plan != step->plan)
		{
			const StackNode *node = &window->store.nodes[step->plan];

			plan = palloc(sizeof(PlanCalls));
			*plan = (PlanCalls){step->plan, node, &window->store.nodes[node->parent], 0, step};
			plans = lappend(plans, plan);
		}
		plan->calls += step->calls;
		plan->end = step + 1;
	}
	list_sort(plans, ComparePlans);
	return plans;
}

/*
 * Returns the time in which to compare two plans' calls, beginning with "step". That is normally the step itself. But a
 * full history adds up a cheap plan's calls by the hour, in one step of that hour, which would look like a burst. There
 * we take the rest of the hour as one step.
 */
static Step
WidenStep(const Step *step, const PlanCalls *older, const PlanCalls *newer)
{
	int32 hour_end = (int32) FloorToMultiple(step->start, BUCKETS_PER_HOUR) + BUCKETS_PER_HOUR;
	int32 end = Min(hour_end, Max(older->node->hourly_until, newer->node->hourly_until));

	if (end <= EndBucket(step))
		return *step;
	return (Step){step->start, (uint16) (end - step->start), .covered_us = (end - step->start) * BUCKET_US};
}

/* Returns a plan's calls in the steps that begin within "span", and moves *next past those steps. */
static int64
TakeCalls(const PlanCalls *plan, const StepCalls **next, const Step *span)
{
	int64 calls = 0;

	for (; *next < plan->end && (*next)->step->start < EndBucket(span); (*next)++)
		calls += (*next)->calls;
	return calls;
}

static void
ExtendRun(Run *run, const Step *step, int64 calls)
{
	int64 gap = run->calls > 0 && calls < BURST_CALLS ? Max((int64) step->start - run->end, 0) : 0;

	*run = (Run){run->calls + calls, run->us + gap * BUCKET_US + step->covered_us, EndBucket(step)};
}

/*
 * Has the old plan stopped? Its earlier rate must predict at least MIN_CALLS calls during the new plan's run, and it
 * must have had far fewer. So a burst of one plan between two calls of another is no change.
 */
static bool
HasStopped(const Runs *runs)
{
	double due = (double) runs->older.calls * (double) runs->newer.us / (double) Max(runs->older.us, 1);

	return due >= MIN_CALLS && (double) runs->stragglers <= due / TAKEOVER_RATIO;
}

/*
 * Could these runs be chance? If each call chose between the two plans at random, in their overall proportion, such
 * runs could begin at any step. So their chance is at most the number of steps times that of the calls in them.
 */
static bool
MayBeChance(const PlanCalls *older, const PlanCalls *newer, const Runs *runs)
{
	double all = (double) older->calls + (double) newer->calls;
	double steps = (double) (older->end - older->steps) + (double) (newer->end - newer->steps);
	double of_old = pow((double) older->calls / all, (double) runs->older.calls);
	double of_new = pow((double) newer->calls / all, (double) runs->newer.calls);

	return steps * of_old * of_new > MAX_CHANCE;
}

static bool
IsTakeover(const PlanCalls *older, const PlanCalls *newer, const Runs *runs)
{
	return runs->older.calls >= MIN_CALLS && runs->newer.calls >= MIN_CALLS &&
		(double) runs->newer.calls >= MIN_RUN_SHARE * (double) newer->calls && HasStopped(runs) &&
		!MayBeChance(older, newer, runs);
}

/* Updates the runs by a step in which either plan was called. The new plan's calls in it began at "new_began". */
static void
AddStepToRuns(Runs *runs, const Step *step, int64 old_calls, int64 new_calls, int32 new_began)
{
	if (new_calls == 0)
	{
		if (runs->new_began != NOT_BEGUN)
			*runs = (Runs){.new_began = NOT_BEGUN};
		ExtendRun(&runs->older, step, old_calls);
		return;
	}
	runs->new_began = Min(runs->new_began, new_began);
	if (old_calls > new_calls / TAKEOVER_RATIO)
	{
		*runs = (Runs){.older = runs->older, .new_began = runs->new_began};
		return;
	}
	ExtendRun(&runs->newer, step, new_calls);
	runs->stragglers += old_calls;
}

/* Returns whether "newer" took over from "older", and sets *runs to the first time that it did. */
static bool
FindTakeover(const PlanCalls *older, const PlanCalls *newer, Runs *runs)
{
	const StepCalls *next_old = older->steps;
	const StepCalls *next_new = newer->steps;

	*runs = (Runs){.new_began = NOT_BEGUN};
	while (next_new < newer->end)
	{
		int32 new_began = next_new->step->start;
		bool is_old_next = next_old < older->end && next_old->step->start < new_began;
		Step step = WidenStep(is_old_next ? next_old->step : next_new->step, older, newer);
		int64 old_calls = TakeCalls(older, &next_old, &step);
		int64 new_calls = TakeCalls(newer, &next_new, &step);

		/* A plan whose counts were lost would seem to have stopped. Some losses are known only by statement. */
		if (MayLackCalls(older->node, step.start, EndBucket(&step)) ||
			MayLackCalls(newer->node, step.start, EndBucket(&step)) ||
			MayLackCalls(older->statement, step.start, EndBucket(&step)))
			continue;
		AddStepToRuns(runs, &step, old_calls, new_calls, new_began);
		if (IsTakeover(older, newer, runs))
			return true;
	}
	return false;
}

/*
 * Returns the change by which "newer" came into use, or NULL. Its alternatives begin at the position "first" in
 * "plans". If it took over from several, the old plan is the one that was in use last, and of those the most called.
 */
static PlanChange *
FindChangeTo(const List *plans, int first, const PlanCalls *newer)
{
	PlanChange *change = NULL;
	int32 old_ended = 0;

	for (int i = first; i < Min(first + MAX_OLD_PLANS, list_length(plans)); i++)
	{
		const PlanCalls *older = list_nth(plans, i);
		Runs runs;

		if (CompareAlternatives(older->node, newer->node) != 0)
			break;
		if (older == newer || !FindTakeover(older, newer, &runs) || (change && runs.older.end <= old_ended))
			continue;
		change = change ? change : palloc(sizeof(PlanChange));
		*change = (PlanChange){newer->node->parent, older->plan, newer->plan, TimeOfBucket(runs.new_began)};
		old_ended = runs.older.end;
	}
	return change;
}

List *
FindPlanChanges(const Window *window)
{
	const List *plans = ListPlanCalls(window);
	List *changes = NIL;
	int first = 0;

	for (int i = 0; i < list_length(plans); i++)
	{
		const PlanCalls *plan = list_nth(plans, i);
		PlanChange *change;

		CHECK_FOR_INTERRUPTS();
		if (CompareAlternatives(((const PlanCalls *) list_nth(plans, first))->node, plan->node) != 0)
			first = i;
		if (plan->calls >= MIN_CALLS && (change = FindChangeTo(plans, first, plan)) != NULL)
			changes = lappend(changes, change);
	}
	return changes;
}
