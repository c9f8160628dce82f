/*
 * timeline.c
 *	  pg_tsc_timeline: how many sessions were active, period by period.
 *
 * Each row is one period, whose length is the argument "step". Lengths are counted in buckets of 10 seconds, the
 * finest resolution of the history. The history itself keeps older times in longer intervals, which are also called
 * steps; a period shorter than such an interval shows that interval's mean. functions.h explains the suffix of the C
 * name.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "mb/pg_wchar.h"
#include "utils/timestamp.h"

#include "functions/functions.h"

#define SCREEN_ROWS 40 /* if "step" is NULL, we choose one that gives at most about this many rows */

/* The widths of the two text columns, chosen so that the output fits 120 columns. */
#define CHIEFLY_COLUMNS 42
#define BAR_COLUMNS 16

SQL_FUNCTION(pg_tsc_timeline_needs_1_2_reconnect_or_restart);

/*
 * Returns the column "chiefly": the period's main wait (or running) with its share, and the statement that had most of
 * it.
 */
static const char *
DescribePeriod(const Window *window, const Period *period)
{
	StringInfoData text;

	if (period->busy == 0)
		return NULL;
	initStringInfo(&text);
	appendStringInfo(&text, "%s %.0f%%" NOTE_SEPARATOR,
		ImportFromDatabase(window->store.waits[period->top_wait].text, InvalidOid),
		100 * period->top_wait_time / period->busy);
	appendStringInfoString(&text,
		AbbreviateLabel(ImportNodeLabel(window, period->top_statement), ROW_STATEMENT, CHIEFLY_COLUMNS - text.len));
	return text.data;
}

/*
 * Returns a bar of '#' for running sessions and '-' for waiting ones. A full bar stands for max_sessions. The rounded
 * length is split in proportion, so that a bar of one character shows the larger part.
 */
static const char *
DrawBar(const Period *period, double max_sessions)
{
	int length = (int) rint(BAR_COLUMNS * MeanSessions(period, period->busy) / max_sessions);
	char *bar = memset(palloc0(length + 1), '-', length);

	return length > 0 ? memset(bar, '#', (int) rint(length * period->by_type[TYPE_RUNNING] / period->busy)) : bar;
}

/*
 * Adds a row for each period. Its figures are NULL if the history worker took no samples in the period. A full bar
 * stands for the busiest period, or for one session if no period reached that.
 */
static void
AddPeriods(Rows *rows, const Window *window, const Timeline *timeline)
{
	double max_sessions = 1;

	for (int32 i = 0; i < timeline->count; i++)
		max_sessions = Max(max_sessions, MeanSessions(&timeline->periods[i], timeline->periods[i].busy));
	for (const Period *period = timeline->periods; period < timeline->periods + timeline->count; period++)
	{
		BeginRow(rows);
		AddValue(rows, TimestampTzGetDatum(period->start));
		if (period->covered > 0)
		{
			AddNumeric(rows, MeanSessions(period, period->busy), 2);
			AddNumeric(rows, MeanSessions(period, period->by_type[TYPE_RUNNING]), 2);
			AddNumeric(rows, MeanSessions(period, Max(period->busy - period->by_type[TYPE_RUNNING], 0)), 2);
			AddText(rows, DescribePeriod(window, period));
			AddText(rows, DrawBar(period, max_sessions));
		}
		else
			AddNulls(rows, 5);
		EndRow(rows);
	}
}

Datum
pg_tsc_timeline_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Periods periods = ReadPeriodsOfArguments(fcinfo, 0);
	Rows rows = BeginRows(fcinfo);
	Timeline timeline;

	if (periods.window->first >= periods.window->last)
		return (Datum) 0;
	if (periods.buckets == 0)
		periods.buckets = ChoosePeriod(periods.window, periods.since, periods.until, SCREEN_ROWS);
	timeline = CutTimeline(periods.window, periods.buckets, periods.since, periods.until);
	MentionLongSteps(&periods, "whose means are repeated");
	AddPeriods(&rows, periods.window, &timeline);
	return (Datum) 0;
}
