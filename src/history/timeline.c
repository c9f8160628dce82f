/*
 * timeline.c
 *	  Sums the time of each period of a window by wait, and finds the statement that had most of the main one.
 *	  See window.h, and store.h for steps, entries and buckets.
 */
#include "postgres.h"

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
	Timeline *timeline;
	TopTime *roots;	 /* by stack node */
	double *waits;	 /* by index in Store.waits: the time in the current period */
	WaitType *types; /* by index in Store.waits */
} TimelineBuilder;

/* Is called for each time in a period, with its index in Store.waits and its top-level statement. */
typedef void (*TimeVisitor)(const TimelineBuilder *builder, Period *period, uint32 wait, uint32 root, double us);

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

/* Visits a period's share of each of a step's times. Waits that are hidden from the user count as OTHER_WAIT. */
static pg_attribute_always_inline void
VisitStep(const TimelineBuilder *builder, Period *period, StepShare step, TimeVisitor visit)
{
	foreach_entry (cursor, &builder->window->store, step.step, SECTION_TIMES)
	{
		const Total *total = &builder->window->totals[cursor.entry.node];
		uint32 wait = cursor.entry.measure;

		visit(builder, period, wait != RUNNING && HidesWaits(builder->window, total->shown_as) ? OTHER_WAIT : wait,
			total->top, step.share * (double) cursor.entry.value);
	}
}

/*
 * Chooses the WaitType with the most time, and then the top wait within it. Otherwise running could win although lock
 * waits took more time, just because those are split into Lock:tuple and Lock:transactionid.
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

/* A PeriodVisitor that appends a period to the timeline. */
static void
FillPeriod(const PeriodSteps *steps, void *context)
{
	const TimelineBuilder *builder = context;
	const Store *store = &builder->window->store;
	Period *period = &builder->timeline->periods[builder->timeline->count++];

	*period = (Period){steps->start * BUCKET_US};
	memset(builder->waits, 0, store->header->used.waits * sizeof(double));
	for (const StepShare *step = steps->steps; step < steps->steps + steps->count; step++)
	{
		period->covered += step->share * (double) store->steps[step->step].covered_us;
		VisitStep(builder, period, *step, AddToWait);
	}
	ChooseTopWait(builder, period);
	for (const StepShare *step = steps->steps; step < steps->steps + steps->count; step++)
		VisitStep(builder, period, *step, AddToStatement);
}

int64
ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most)
{
	/* In buckets, from ten seconds to a day. Longer periods are whole days. */
	static const int round_lengths[] = {1, 3, 6, 12, 30, 60, 180, 360, 720, 2160, 4320, 8640};
	int64 buckets = (Min(TimeOfBucket(window->last), until) - Max(TimeOfBucket(window->first), since)) / BUCKET_US;
	int64 least = Max((buckets + most - 1) / most, FindLongestStep(window));
	int64 day = round_lengths[lengthof(round_lengths) - 1];

	for (int i = 0; i < (int) lengthof(round_lengths); i++)
		if (round_lengths[i] >= least)
			return round_lengths[i];
	return -FloorToMultiple(-least, day);
}

Timeline
CutTimeline(const Window *window, int64 buckets, TimestampTz since, TimestampTz until)
{
	StoreCounts used = window->store.header->used;
	int64 span = Min(TimeOfBucket(window->last), until) - Max(TimeOfBucket(window->first), since);
	Timeline timeline = {NULL};
	TimelineBuilder builder = {window, &timeline, palloc0(used.nodes * sizeof(TopTime)),
		palloc(used.waits * sizeof(double)), palloc(used.waits * sizeof(WaitType))};

	if (used.steps == 0)
		return timeline;
	for (uint32 i = 0; i < used.waits; i++)
		builder.types[i] = FindWaitType(window->store.waits[i].text);

	/* A period at either end may lie partly outside the span. */
	timeline.periods = palloc((Max(span, 0) / (buckets * BUCKET_US) + 2) * sizeof(Period));
	VisitPeriods(window, buckets, since, until, FillPeriod, &builder);
	return timeline;
}
