/*
 * timeline.c
 *	  Sums each period's cells by wait and by top statement.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/window.h"

/* A statement's time in the period with this number. */
typedef struct TopTime
{
	int32 period;
	double us;
} TopTime;

typedef struct Cutter
{
	const Window *window;
	uint32 *steps;	/* by their starts */
	TopTime *roots; /* by name */
	double *waits;
	WaitType *types; /* by wait */
} Cutter;

static int
CompareStarts(const void *a, const void *b, void *steps)
{
	int32 first = ((const Step *) steps)[*(const uint32 *) a].start;
	int32 second = ((const Step *) steps)[*(const uint32 *) b].start;

	return (first > second) - (first < second);
}

static void
AddStepToPeriod(const Cutter *cutter, Period *period, int32 number, uint32 step, double share)
{
	const Store *store = &cutter->window->store;

	period->covered += share * (double) store->steps[step].covered_us;
	for (const Entry *entry = store->entries + store->steps[step].first_entry;
		 entry < store->entries + EndOfStep(store, step); entry++)
	{
		const Total *total = &cutter->window->totals[entry->node];
		uint32 node = total->top;
		uint32 wait = entry->wait != RUNNING && HidesWaits(cutter->window, total->shown_as) ? OTHER_WAIT : entry->wait;
		TopTime *top = &cutter->roots[node];
		const TopTime *costliest = &cutter->roots[period->top_statement];
		double us = share * (double) entry->value;

		if (entry->wait == CALL_COUNT)
			continue;
		period->busy += us;
		period->by_type[cutter->types[wait]] += us;
		cutter->waits[wait] += us;
		if (cutter->waits[wait] > period->top_wait_time)
		{
			period->top_wait = wait;
			period->top_wait_time = cutter->waits[wait];
		}
		*top = (TopTime){number, (top->period == number ? top->us : 0) + us};
		if (costliest->period != number || top->us > costliest->us)
			period->top_statement = node;
	}
}

/* Returns the first of the sorted steps that a later period may overlap. */
static uint32
FillPeriod(const Cutter *cutter, Timeline *timeline, int64 start, int64 buckets, uint32 first)
{
	const Store *store = &cutter->window->store;
	Period *period = &timeline->periods[timeline->count++];

	*period = (Period){start * BUCKET_US};
	memset(cutter->waits, 0, store->header->used.waits * sizeof(double));
	for (uint32 i = first; i < store->header->used.steps && store->steps[cutter->steps[i]].start < start + buckets; i++)
	{
		const Step *step = &store->steps[cutter->steps[i]];
		int64 overlap = Min(step->start + step->buckets, start + buckets) - Max(step->start, start);

		first += i == first && overlap <= 0;
		if (overlap <= 0)
			continue;
		AddStepToPeriod(cutter, period, timeline->count, cutter->steps[i], (double) overlap / step->buckets);
		timeline->longest_step = Max(timeline->longest_step, step->buckets);
	}
	return first;
}

int64
ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most)
{
	static const int steps[] = {1, 3, 6, 12, 30, 60, 180, 360, 720, 2160, 4320, 8640};
	int64 buckets = (Min(TimeOfBucket(window->last), until) - Max(TimeOfBucket(window->first), since)) / BUCKET_US;
	int64 least = (buckets + most - 1) / most;
	int64 day = steps[lengthof(steps) - 1];

	for (uint32 i = 0; i < window->store.header->used.steps; i++)
		least = Max(least, window->store.steps[i].buckets);
	for (int i = 0; i < (int) lengthof(steps); i++)
		if (steps[i] >= least)
			return steps[i];
	return -FloorToMultiple(-least, day);
}

Timeline
CutTimeline(const Window *window, int64 buckets, TimestampTz since, TimestampTz until)
{
	StoreCounts used = window->store.header->used;
	Cutter cutter = {window, palloc(used.steps * sizeof(uint32)), palloc0(used.nodes * sizeof(TopTime)),
		palloc(used.waits * sizeof(double)), palloc(used.waits * sizeof(WaitType))};
	Timeline timeline = {NULL};
	int64 start;
	int64 end;
	uint32 first = 0;

	if (used.steps == 0)
		return timeline;
	for (uint32 i = 0; i < used.waits; i++)
		cutter.types[i] = FindWaitType(window->store.waits[i].text);
	for (uint32 i = 0; i < used.steps; i++)
		cutter.steps[i] = i;
	qsort_arg(cutter.steps, used.steps, sizeof(uint32), CompareStarts, window->store.steps);

	start = FloorToMultiple(Max(TimeOfBucket(window->first), since), buckets * BUCKET_US) / BUCKET_US;
	end = -FloorToMultiple(-Min(TimeOfBucket(window->last), until), buckets * BUCKET_US) / BUCKET_US;
	timeline.periods = palloc(Max(end - start, 0) / buckets * sizeof(Period));
	for (; start < end; start += buckets)
	{
		CHECK_FOR_INTERRUPTS();
		first = FillPeriod(&cutter, &timeline, start, buckets, first);
	}
	return timeline;
}
