/*
 * chart.c
 *	  The HTML report's chart of active sessions over time.
 *
 * The history's time range is cut into equal periods, and each period gets a bar that is stacked by the type of wait.
 * Coordinates are percentages of the chart's width and height, so the chart scales with the page.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_collation.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "output/report.h"

/* At most about this many bars are drawn, and this many labels on the time axis. */
#define MAX_BARS 180
#define TIME_LABELS 4

char *
FormatTime(TimestampTz time, const char *pattern)
{
	return TextDatumGetCString(DirectFunctionCall2Coll(
		timestamptz_to_char, C_COLLATION_OID, TimestampTzGetDatum(time), CStringGetTextDatum(pattern)));
}

/*
 * Returns the distance between grid lines, in sessions. It is 1, 2 or 5 times a power of ten, and the smallest such
 * number of which five cover the highest bar.
 */
static double
ChooseGrid(double max_sessions)
{
	double power = pow(10, floor(log10(max_sessions / 5)));

	return power *
		(max_sessions <= 5 * power			 ? 1
				: max_sessions <= 10 * power ? 2
				: max_sessions <= 25 * power ? 5
											 : 10);
}

/*
 * Draws one period's bar with its tooltip, or a grey gap if the history worker took no samples in the period. "left"
 * and "width" are percentages, and "height" is the number of sessions at the top of the chart.
 */
static void
DrawBar(StringInfo out, const Window *window, const Period *period, double left, double width, double height)
{
	double top = 100;

	appendStringInfo(out, "<g><title>%s", FormatTime(period->start, "YYYY-MM-DD HH24:MI:SS"));
	if (period->covered == 0)
	{
		appendStringInfo(out,
			"&#10;not watched</title><rect class=\"gap\" x=\"%.3f%%\" width=\"%.3f%%\" height=\"100%%\"/></g>\n", left,
			width);
		return;
	}
	for (WaitType type = 0; type < WAIT_TYPES; type++)
		if (period->by_type[type] > 0)
			appendStringInfo(out, "&#10;%s: %.2f", wait_type_names[type], MeanSessions(period, period->by_type[type]));
	if (period->busy > 0)
		appendStringInfo(out, "&#10;chiefly %s: %s",
			Escape(ImportFromDatabase(window->store.waits[period->top_wait].text, InvalidOid), sizeof(WaitLabel)),
			Escape(ImportNodeLabel(window, period->top_statement), 100));
	appendStringInfoString(out, "</title>");
	for (WaitType type = 0; type < WAIT_TYPES; type++)
	{
		double size = 100 * MeanSessions(period, period->by_type[type]) / height;

		top -= size;
		if (size > 0)
			appendStringInfo(out, "<rect class=\"t%d\" x=\"%.3f%%\" y=\"%.2f%%\" width=\"%.3f%%\" height=\"%.2f%%\"/>",
				type, left, top, 0.92 * width, size);
	}
	appendStringInfoString(out, "</g>\n");
}

/* Draws the baseline and "lines" grid lines above it, "grid" sessions apart, and labels the time axis. */
static void
DrawAxes(StringInfo out, const Timeline *timeline, double grid, int lines)
{
	int stride = (timeline->count + TIME_LABELS - 1) / TIME_LABELS;
	TimestampTz span = timeline->periods[timeline->count - 1].start - timeline->periods[0].start;
	const char *pattern = span >= USECS_PER_DAY ? "MM-DD HH24:MI" : span >= USECS_PER_HOUR ? "HH24:MI" : "HH24:MI:SS";

	for (int line = 0; line <= lines; line++)
	{
		double y = 100 - 100.0 * line / lines;

		appendStringInfo(out,
			"<line x2=\"100%%\" y1=\"%.1f%%\" y2=\"%.1f%%\"/><text x=\"-6\" y=\"%.1f%%\" dy=\"4\" "
			"text-anchor=\"end\">%g</text>\n",
			y, y, y, line * grid);
	}
	for (int32 i = 0; i < timeline->count && (i == 0 || i + stride / 2 < timeline->count); i += stride)
		appendStringInfo(out, "<text x=\"%.3f%%\" y=\"100%%\" dy=\"16\">%s</text>\n", 100.0 * i / timeline->count,
			FormatTime(timeline->periods[i].start, pattern));
}

/* Lists each type of wait that occurred, with its colour and its share of the active time. */
static void
WriteLegend(StringInfo out, const Timeline *timeline)
{
	double by_type[WAIT_TYPES] = {0};
	double all = 0;

	for (const Period *period = timeline->periods; period < timeline->periods + timeline->count; period++)
	{
		all += period->busy;
		for (WaitType type = 0; type < WAIT_TYPES; type++)
			by_type[type] += period->by_type[type];
	}
	appendStringInfoString(out, "<p class=\"legend\">");
	for (WaitType type = 0; type < WAIT_TYPES; type++)
		if (by_type[type] > 0)
			appendStringInfo(
				out, "<span class=\"t%d\">%s %.1f%%</span> ", type, wait_type_names[type], 100 * by_type[type] / all);
	appendStringInfoString(out, "</p>\n");
}

void
DrawChart(StringInfo out, const Window *window, TimestampTz since, TimestampTz until)
{
	Timeline timeline = CutTimeline(window, ChoosePeriod(window, since, until, MAX_BARS), since, until);
	double max_sessions = 0.05;
	double grid;
	int lines;

	if (timeline.count == 0)
		return;
	for (int32 i = 0; i < timeline.count; i++)
		max_sessions = Max(max_sessions, MeanSessions(&timeline.periods[i], timeline.periods[i].busy));
	grid = ChooseGrid(max_sessions);
	lines = (int) ceil(max_sessions / grid);

	WriteLegend(out, &timeline);
	appendStringInfoString(out, "<div class=\"chart\"><svg width=\"100%\" height=\"170\">\n");
	DrawAxes(out, &timeline, grid, lines);
	for (int32 i = 0; i < timeline.count; i++)
		DrawBar(out, window, &timeline.periods[i], 100.0 * i / timeline.count, 100.0 / timeline.count, grid * lines);
	appendStringInfoString(out, "</svg></div>\n");
}
