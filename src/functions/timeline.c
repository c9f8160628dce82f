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

#define MAX_PERIODS 100000
#define SCREEN_ROWS 40 /* without a step, one is chosen that gives at most about this many rows */
#define LONGEST_STEP_DAYS 366

/* The widths of the two text columns, chosen so that the output fits 120 columns. */
#define CHIEFLY_COLUMNS 45
#define BAR_COLUMNS 16

SQL_FUNCTION(pg_tsc_timeline_needs_1_2_reconnect_or_restart);

/* Returns the argument "step" in buckets, or 0 if it is NULL. */
static int64
GetStepArgument(FunctionCallInfo fcinfo)
{
	const Interval *step = PG_ARGISNULL(2) ? NULL : PG_GETARG_INTERVAL_P(2);
	double days = step ? (double) step->month * DAYS_PER_MONTH + step->day : 0;
	double us = step ? days * USECS_PER_DAY + (double) step->time : 0;

	if (step && (us < BUCKET_US || us > LONGEST_STEP_DAYS * (double) USECS_PER_DAY || fmod(us, BUCKET_US) != 0))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("the history has no such step"),
			errhint("Give a multiple of 10 seconds up to a year, or NULL for a step that fits a screen."));
	return (int64) us / BUCKET_US;
}

/* Raises an error if periods of this many buckets would give too many rows. */
static void
CheckRowCount(TimestampTz since, TimestampTz until, int64 buckets)
{
	double rows = ((double) until - (double) since) / (double) (buckets * BUCKET_US);

	if (rows > MAX_PERIODS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("this step would give %.0f rows", rows),
			errdetail("The limit is %d.", MAX_PERIODS),
			errhint("Give a longer step or a shorter window, or NULL for a step that fits a screen."));
}

/* Returns the column "chiefly": the period's main wait (or running) with its share, and the statement that had most of
 * it. */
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
	AppendLabel(&text, ImportNodeLabel(window, period->top_statement), ROW_STATEMENT,
		Max(CHIEFLY_COLUMNS - text.len, 8), MAX_MULTIBYTE_CHAR_LEN * CHIEFLY_COLUMNS);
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
	int64 buckets = GetStepArgument(fcinfo);
	Rows rows = BeginRows(fcinfo);
	TimestampTz since;
	TimestampTz until;
	const Window *window;
	Timeline timeline;

	GetWindowArguments(fcinfo, 0, &since, &until);
	if (buckets > 0 && !TIMESTAMP_NOT_FINITE(since))
		CheckRowCount(since, TIMESTAMP_NOT_FINITE(until) ? GetCurrentTimestamp() : until, buckets);
	BeginReadingHistory();
	window = ReadWindow(since, until);
	if (window->first >= window->last)
		return (Datum) 0;
	buckets = buckets > 0 ? buckets : ChoosePeriod(window, since, until, SCREEN_ROWS);
	CheckRowCount(Max(TimeOfBucket(window->first), since), Min(TimeOfBucket(window->last), until), buckets);

	timeline = CutTimeline(window, buckets, since, until);
	if (timeline.longest_step > buckets)
		ereport(NOTICE,
			errmsg("parts of this window have only steps of up to %d seconds, whose means are repeated",
				(int) (timeline.longest_step * BUCKET_US / USECS_PER_SEC)));
	AddPeriods(&rows, window, &timeline);
	return (Datum) 0;
}
