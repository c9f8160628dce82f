/*
 * timeline.c
 *	  Cuts a window of the history into periods of equal length, and sums each period's time by wait.
 *	  See window.h, and store.h for steps, entries and buckets.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/window.h"

/*
 * A top-level statement's time in one period's top wait. Storing the period saves clearing all statements' times for
 * the next one.
 */
typedef struct TopTime
{
	const Period *period; /* "us" is stale if this is not the current period */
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

/* Is called for each time in a period, with its index in Store.waits and its top-level statement. */
typedef void (*TimeVisitor)(const TimelineBuilder *builder, Period *period, uint32 wait, uint32 root, double us);

static int
CompareStarts(const void *a, const void *b, void *steps)
{
	int32 first = ((const Step *) steps)[*(const uint32 *) a].start;
	int32 second = ((const Step *) steps)[*(const uint32 *) b].start;

	return (first > second) - (first < second);
}

/* A TimeVisitor that sums a period's time by wait. */
static void
AddToWait(const TimelineBuilder *builder, Period *period, uint32 wait, uint32 root, double us)
{
	period->busy += us;
	period->by_type[builder->types[wait]] += us;
	builder->waits[wait] += us;
}

/* A TimeVisitor that finds the statement with the most time in the period's top wait. */
static void
AddToStatement(const TimelineBuilder *builder, Period *period, uint32 wait, uint32 root, double us)
{
	TopTime *top = &builder->roots[root];
	const TopTime *costliest = &builder->roots[period->top_statement];

	if (wait != period->top_wait)
		return;
	*top = (TopTime){period, (top->period == period ? top->us : 0) + us};
	if (costliest->period != period || top->us > costliest->us)
		period->top_statement = root;
}

/* Visits the fraction "share" of each of a step's times. Waits that are hidden from the user count as OTHER_WAIT. */
static pg_attribute_always_inline void
VisitStep(const TimelineBuilder *builder, Period *period, uint32 step, double share, TimeVisitor visit)
{
	const Store *store = &builder->window->store;
	const Entry *end = store->entries + EndOfStep(store, step);

	for (const Entry *entry = store->entries + store->steps[step].first_entry; entry < end; entry++)
	{
		const Total *total = &builder->window->totals[entry->node];
		uint32 wait = entry->wait != RUNNING && HidesWaits(builder->window, total->shown_as) ? OTHER_WAIT : entry->wait;

		if (entry->wait != CALL_COUNT)
			visit(builder, period, wait, total->top, share * (double) entry->value);
	}
}

/*
 * Chooses the type first, so that waits which outweigh running together, such as Lock:tuple and Lock:transactionid, are
 * not passed over because each alone does not.
 */
static void
ChooseTopWait(const TimelineBuilder *builder, Period *period)
{
	WaitType top_type = TYPE_RUNNING;

	for (WaitType type = 0; type < WAIT_TYPES; type++)
		top_type = period->by_type[type] > period->by_type[top_type] ? type : top_type;
	for (uint32 wait = 0; wait < builder->window->store.header->used.waits; wait++)
	{
		if (builder->types[wait] != top_type || builder->waits[wait] <= period->top_wait_time)
			continue;
		period->top_wait = wait;
		period->top_wait_time = builder->waits[wait];
	}
}

/* Returns the fraction of a step that lies in the period of this many buckets from "start". */
static double
ShareInPeriod(const Step *step, int64 start, int64 buckets)
{
	int64 overlap = Min(step->start + step->buckets, start + buckets) - Max(step->start, start);

	return overlap > 0 ? (double) overlap / step->buckets : 0;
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
	uint32 end = first;
	double share;

	*period = (Period){start * BUCKET_US};
	memset(builder->waits, 0, store->header->used.waits * sizeof(double));
	for (; end < store->header->used.steps && store->steps[builder->steps[end]].start < start + buckets; end++)
	{
		const Step *step = &store->steps[builder->steps[end]];

		if ((share = ShareInPeriod(step, start, buckets)) == 0)
		{
			first += end == first;
			continue;
		}
		period->covered += share * (double) step->covered_us;
		timeline->longest_step = Max(timeline->longest_step, step->buckets);
		VisitStep(builder, period, builder->steps[end], share, AddToWait);
	}
	ChooseTopWait(builder, period);
	for (uint32 i = first; i < end; i++)
		if ((share = ShareInPeriod(&store->steps[builder->steps[i]], start, buckets)) > 0)
			VisitStep(builder, period, builder->steps[i], share, AddToStatement);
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
