/*
 * timeline.c
 *	  Cuts a window of the history into periods of equal length, and sums each period's time by wait and by top-level
 *	  statement. See window.h, and store.h for steps, entries and buckets.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/window.h"

/*
 * A top-level statement's time in one period. Storing the period saves clearing all statements' times for the next one.
 */
typedef struct TopTime
{
	int32 period; /* counts from 1; "us" is stale if this is not the current period */
	double us;
} TopTime;

/* The working state of CutTimeline. */
typedef struct TimelineBuilder
{
	const Window *window;
	uint32 *steps;	 /* indexes of the window's steps, sorted by start time */
	TopTime *roots;	 /* by stack node */
	double *waits;	 /* by index in Store.waits: the time in the current period */
	WaitType *types; /* by index in Store.waits */
} TimelineBuilder;

static int
CompareStarts(const void *a, const void *b, void *steps)
{
	int32 first = ((const Step *) steps)[*(const uint32 *) a].start;
	int32 second = ((const Step *) steps)[*(const uint32 *) b].start;

	return (first > second) - (first < second);
}

/*
 * Adds the fraction "share" of a step's times to a period. "number" is the period's, as in TopTime. Waits that are
 * hidden from the user count as OTHER_WAIT.
 */
static void
AddStepToPeriod(const TimelineBuilder *builder, Period *period, int32 number, uint32 step, double share)
{
	const Store *store = &builder->window->store;

	period->covered += share * (double) store->steps[step].covered_us;
	for (const Entry *entry = store->entries + store->steps[step].first_entry;
		 entry < store->entries + EndOfStep(store, step); entry++)
	{
		const Total *total = &builder->window->totals[entry->node];
		uint32 node = total->top;
		uint32 wait = entry->wait != RUNNING && HidesWaits(builder->window, total->shown_as) ? OTHER_WAIT : entry->wait;
		TopTime *top = &builder->roots[node];
		const TopTime *costliest = &builder->roots[period->top_statement];
		double us = share * (double) entry->value;

		if (entry->wait == CALL_COUNT)
			continue;
		period->busy += us;
		period->by_type[builder->types[wait]] += us;
		builder->waits[wait] += us;
		if (builder->waits[wait] > period->top_wait_time)
		{
			period->top_wait = wait;
			period->top_wait_time = builder->waits[wait];
		}
		*top = (TopTime){number, (top->period == number ? top->us : 0) + us};
		if (costliest->period != number || top->us > costliest->us)
			period->top_statement = node;
	}
}

/*
 * Appends the period that begins at the bucket "start". "first" is the position in builder->steps before which all
 * steps have ended. Returns that position for the next period.
 */
static uint32
FillPeriod(const TimelineBuilder *builder, Timeline *timeline, int64 start, int64 buckets, uint32 first)
{
	const Store *store = &builder->window->store;
	Period *period = &timeline->periods[timeline->count++];

	*period = (Period){start * BUCKET_US};
	memset(builder->waits, 0, store->header->used.waits * sizeof(double));
	for (uint32 i = first; i < store->header->used.steps && store->steps[builder->steps[i]].start < start + buckets;
		 i++)
	{
		const Step *step = &store->steps[builder->steps[i]];
		int64 overlap = Min(step->start + step->buckets, start + buckets) - Max(step->start, start);

		first += i == first && overlap <= 0;
		if (overlap <= 0)
			continue;
		AddStepToPeriod(builder, period, timeline->count, builder->steps[i], (double) overlap / step->buckets);
		timeline->longest_step = Max(timeline->longest_step, step->buckets);
	}
	return first;
}

int64
ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most)
{
	/* In buckets, from ten seconds to a day. Longer periods are whole days. */
	static const int round_lengths[] = {1, 3, 6, 12, 30, 60, 180, 360, 720, 2160, 4320, 8640};
	int64 buckets = (Min(TimeOfBucket(window->last), until) - Max(TimeOfBucket(window->first), since)) / BUCKET_US;
	int64 least = (buckets + most - 1) / most;
	int64 day = round_lengths[lengthof(round_lengths) - 1];

	for (uint32 i = 0; i < window->store.header->used.steps; i++)
		least = Max(least, window->store.steps[i].buckets);
	for (int i = 0; i < (int) lengthof(round_lengths); i++)
		if (round_lengths[i] >= least)
			return round_lengths[i];
	return -FloorToMultiple(-least, day);
}

Timeline
CutTimeline(const Window *window, int64 buckets, TimestampTz since, TimestampTz until)
{
	StoreCounts used = window->store.header->used;
	TimelineBuilder builder = {window, palloc(used.steps * sizeof(uint32)), palloc0(used.nodes * sizeof(TopTime)),
		palloc(used.waits * sizeof(double)), palloc(used.waits * sizeof(WaitType))};
	Timeline timeline = {NULL};
	int64 start;
	int64 end;
	uint32 first = 0;

	if (used.steps == 0)
		return timeline;
	for (uint32 i = 0; i < used.waits; i++)
		builder.types[i] = FindWaitType(window->store.waits[i].text);
	for (uint32 i = 0; i < used.steps; i++)
		builder.steps[i] = i;
	qsort_arg(builder.steps, used.steps, sizeof(uint32), CompareStarts, window->store.steps);

	start = FloorToMultiple(Max(TimeOfBucket(window->first), since), buckets * BUCKET_US) / BUCKET_US;
	end = -FloorToMultiple(-Min(TimeOfBucket(window->last), until), buckets * BUCKET_US) / BUCKET_US;
	timeline.periods = palloc(Max(end - start, 0) / buckets * sizeof(Period));
	for (; start < end; start += buckets)
	{
		CHECK_FOR_INTERRUPTS();
		first = FillPeriod(&builder, &timeline, start, buckets, first);
	}
	return timeline;
}
