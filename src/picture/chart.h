/*
 * chart.h
 *	  Active sessions over time, stacked by the type of wait.
 */
#ifndef TSC_CHART_H
#define TSC_CHART_H

#include "history/timeline.h"
#include "picture/markup.h"

/* Writes HTML for the report's style sheet. The window must have a step. */
extern void DrawChart(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* Returns the time in the session's zone, by a pattern of to_char. */
extern char *FormatTime(TimestampTz time, const char *pattern);

#endif
