/*
 * periods.c
 *	  Cuts a window of the history into periods of equal length, and finds the steps in each. See window.h.
 *
 * The history keeps its totals by "step", an interval that is longer the older it is. A period is the interval that the
 * reader asks for, so it can have many steps or a part of one. Both are measured in "buckets" of ten seconds.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/window.h"

static int
CompareStarts(const void *a, const void *b, void *steps)
{
	int32 first = ((const Step *) steps)[*(const uint32 *) a].start;
	int32 second = ((const Step *) steps)[*(const uint32 *) b].start;

	return (first > second) - (first < second);
}

/* Returns the indexes of the window's steps, sorted by start time. */
static uint32 *
SortSteps(const Store *store)
{
	uint32 *order = palloc(store->header->used.steps * sizeof(uint32));

	for (uint32 i = 0; i < store->header->used.steps; i++)
		order[i] = i;
	qsort_arg(order, store->header->used.steps, sizeof(uint32), CompareStarts, store->steps);
	return order;
}

void
VisitPeriods(
	const Window *window, int64 buckets, TimestampTz since, TimestampTz until, PeriodVisitor visit, void *context)
{
	const Store *store = &window->store;
	const uint32 *order = SortSteps(store);
	StepShare *shares = palloc(store->header->used.steps * sizeof(StepShare));
	int64 start = window->first;
	int64 end = window->last;
	uint32 ended = 0; /* the steps before this place in "order" lie wholly in earlier periods */

	if (start >= end)
		return;
	if (buckets > 0)
	{
		start = FloorToMultiple(Max(TimeOfBucket(window->first), since), buckets * BUCKET_US) / BUCKET_US;
		end = -FloorToMultiple(-Min(TimeOfBucket(window->last), until), buckets * BUCKET_US) / BUCKET_US;
	}
	for (PeriodSteps period = {.end = start, .steps = shares}; period.end < end;)
	{
		period = (PeriodSteps){period.end, buckets > 0 ? period.end + buckets : end, shares};
		CHECK_FOR_INTERRUPTS();
		for (uint32 i = ended; i < store->header->used.steps && store->steps[order[i]].start < period.end; i++)
		{
			const Step *step = &store->steps[order[i]];
			int64 overlap = Min(EndBucket(step), period.end) - Max(step->start, period.start);

			if (overlap > 0)
				shares[period.count++] = (StepShare){
					order[i], (double) overlap / step->buckets, step->start >= period.start || period.start == start};
			else
				ended += i == ended;
		}
		visit(&period, context);
	}
}

int32
FindLongestStep(const Window *window)
{
	int32 longest = 0;

	for (uint32 i = 0; i < window->store.header->used.steps; i++)
		longest = Max(longest, window->store.steps[i].buckets);
	return longest;
}
