/*
 * timeline.c
 *	  Sums each period's cells by wait and by top statement.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/timeline.h"

/* A statement's time in the period with this number. */
typedef struct TopTime
{
	int32 period;
	double us;
} TopTime;

typedef struct Cutter
{
	const Window *window;
	uint32 *steps; /* by their starts */
	TopTime *tops; /* by name */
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
	const Sums *sums = &cutter->window->sums;

	period->watched += share * (double) sums->steps[step].watched_us;
	for (const Cell *cell = sums->cells + sums->steps[step].first_cell; cell < sums->cells + EndOfStep(sums, step);
		 cell++)
	{
		const Total *total = &cutter->window->totals[cell->name];
		uint32 name = total->top;
		uint32 wait = cell->wait != RUNNING && HidesWaits(cutter->window, total->shown_as) ? OTHER_WAIT : cell->wait;
		TopTime *top = &cutter->tops[name];
		const TopTime *chief = &cutter->tops[period->chief_top];
		double us = share * (double) cell->value;

		if (cell->wait == CALL_COUNT)
			continue;
		period->busy += us;
		period->by_type[cutter->types[wait]] += us;
		cutter->waits[wait] += us;
		if (cutter->waits[wait] > period->chief_waits_time)
		{
			period->chief_wait = wait;
			period->chief_waits_time = cutter->waits[wait];
		}
		*top = (TopTime){number, (top->period == number ? top->us : 0) + us};
		if (chief->period != number || top->us > chief->us)
			period->chief_top = name;
	}
}

/* Returns the first of the sorted steps that a later period may overlap. */
static uint32
FillPeriod(const Cutter *cutter, Timeline *timeline, int64 start, int64 beats, uint32 first)
{
	const Sums *sums = &cutter->window->sums;
	Period *period = &timeline->periods[timeline->count++];

	*period = (Period){start * BEAT_US};
	memset(cutter->waits, 0, sums->census->used.waits * sizeof(double));
	for (uint32 i = first; i < sums->census->used.steps && sums->steps[cutter->steps[i]].start < start + beats; i++)
	{
		const Step *step = &sums->steps[cutter->steps[i]];
		int64 overlap = Min(step->start + step->beats, start + beats) - Max(step->start, start);

		first += i == first && overlap <= 0;
		if (overlap <= 0)
			continue;
		AddStepToPeriod(cutter, period, timeline->count, cutter->steps[i], (double) overlap / step->beats);
		timeline->longest_step = Max(timeline->longest_step, step->beats);
	}
	return first;
}

int64
ChoosePeriod(const Window *window, TimestampTz since, TimestampTz until, int most)
{
	static const int steps[] = {1, 3, 6, 12, 30, 60, 180, 360, 720, 2160, 4320, 8640};
	int64 beats = (Min(TimeOfBeat(window->last), until) - Max(TimeOfBeat(window->first), since)) / BEAT_US;
	int64 least = (beats + most - 1) / most;
	int64 day = steps[lengthof(steps) - 1];

	for (uint32 i = 0; i < window->sums.census->used.steps; i++)
		least = Max(least, window->sums.steps[i].beats);
	for (int i = 0; i < (int) lengthof(steps); i++)
		if (steps[i] >= least)
			return steps[i];
	return -FloorToMultiple(-least, day);
}

Timeline
CutTimeline(const Window *window, int64 beats, TimestampTz since, TimestampTz until)
{
	Counts used = window->sums.census->used;
	Cutter cutter = {window, palloc(used.steps * sizeof(uint32)), palloc0(used.names * sizeof(TopTime)),
		palloc(used.waits * sizeof(double)), palloc(used.waits * sizeof(WaitType))};
	Timeline timeline = {NULL};
	int64 start;
	int64 end;
	uint32 first = 0;

	if (used.steps == 0)
		return timeline;
	for (uint32 i = 0; i < used.waits; i++)
		cutter.types[i] = FindWaitType(window->sums.waits[i].text);
	for (uint32 i = 0; i < used.steps; i++)
		cutter.steps[i] = i;
	qsort_arg(cutter.steps, used.steps, sizeof(uint32), CompareStarts, window->sums.steps);

	start = FloorToMultiple(Max(TimeOfBeat(window->first), since), beats * BEAT_US) / BEAT_US;
	end = -FloorToMultiple(-Min(TimeOfBeat(window->last), until), beats * BEAT_US) / BEAT_US;
	timeline.periods = palloc(Max(end - start, 0) / beats * sizeof(Period));
	for (; start < end; start += beats)
	{
		CHECK_FOR_INTERRUPTS();
		first = FillPeriod(&cutter, &timeline, start, beats, first);
	}
	return timeline;
}
