/*
 * onset.c
 *	  Finds when, within a window, a statement was worse than in the earlier window. See groups.h.
 *
 * changes.c compares the totals of two windows. Here each step (an interval of ten seconds or more) of the later one
 * gets its "excess": the statement's time beyond what the earlier window leads us to expect, or with by_errors the
 * number of all its errors. A step's score is its excess, less half of what the window has on average in as much time.
 * So a step like those of the earlier window scores below zero, and a step of the incident above. The answer is the run
 * of consecutive steps with the highest sum of scores, which spans a short lull and leaves out a stray slow step:
 *
 *	  excess	0	1	0	8	0	9	0	0		mean 2.25
 *							^^^^^^^^^
 */
#include "postgres.h"

#include "history/groups.h"

/* Returns the time of a top-level statement's whole tree in one step. */
static double
SumTimeInStep(const Window *window, uint32 step, uint32 statement)
{
	int64 us = 0;

	foreach_entry (cursor, &window->store, step, SECTION_TIMES)
		if (window->totals[cursor.entry.node].top == statement)
			us += cursor.entry.value;
	return (double) us;
}

static double
SumCountInStep(const Window *window, uint32 step, uint32 statement, CountKind kind)
{
	int64 count = 0;

	foreach_entry (cursor, &window->store, step, SECTION_COUNTS)
		if (cursor.entry.measure == kind && window->totals[cursor.entry.node].shown_as == statement)
			count += cursor.entry.value;
	return (double) count;
}

/* A full history adds up a cheap statement's counts by the hour, and they then do not say in which step they arose. */
static bool
HasCountsByStep(const Window *window, const Change *change)
{
	return window->store.nodes[change->statement].hourly_until <= window->first;
}

/*
 * Returns a step's excess of time. The time that we expect of the whole window is divided among its steps by their
 * sampled length. But a client that sends as fast as it can makes fewer calls when they get slower, in the same total
 * time. So if the calls have become fewer, the expected time is divided by the steps' calls instead.
 */
static double
FindAddedTime(const Window *window, uint32 step, const Change *change)
{
	double expected_us = (double) window->totals[change->statement].total_us - change->added_us;
	double share = change->calls < change->calls_before && change->calls > 0 && HasCountsByStep(window, change)
		? SumCountInStep(window, step, change->statement, COUNT_STARTED) / change->calls
		: (double) window->store.steps[step].covered_us / (double) window->covered_us;

	return SumTimeInStep(window, step, change->statement) - share * expected_us;
}

/* Returns the time that some steps span. They are out of order if the system's clock was set back among them. */
static TimeRange
SpanSteps(const Window *window, uint32 first, uint32 end)
{
	TimeRange range = {DT_NOEND, DT_NOBEGIN};

	for (const Step *step = window->store.steps + first; step < window->store.steps + end; step++)
	{
		range.first = Min(range.first, Max(TimeOfBucket(step->start), StartOfWindow(window)));
		range.last = Max(range.last, TimeOfBucket(EndBucket(step)));
	}
	range.last = Min(range.last, Max(window->now, range.first));
	return range;
}

TimeRange
FindWhenWorse(const Window *window, const Change *change, bool by_errors)
{
	uint32 count = window->store.header->used.steps;
	double *excesses = palloc(count * sizeof(double));
	double total = 0;
	double sum = 0;
	uint32 first = 0;
	double best_sum = 0;
	uint32 best_first = 0;
	uint32 best_end = count;

	if (by_errors && !HasCountsByStep(window, change))
		return SpanSteps(window, 0, count);
	for (uint32 step = 0; step < count; step++)
	{
		excesses[step] = by_errors ? SumCountInStep(window, step, change->statement, COUNT_ERRORS)
								   : FindAddedTime(window, step, change);
		total += excesses[step];
	}
	for (uint32 step = 0; step < count; step++)
	{
		if (sum <= 0)
		{
			first = step;
			sum = 0;
		}
		sum += excesses[step] - total / 2 * (double) window->store.steps[step].covered_us / (double) window->covered_us;
		if (sum <= best_sum)
			continue;
		best_sum = sum;
		best_first = first;
		best_end = step + 1;
	}
	return SpanSteps(window, best_first, best_end);
}
