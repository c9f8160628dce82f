/*
 * report.h
 *	  What the pictures have in common. All that they write is ASCII, so it is right in any client's encoding.
 */
#ifndef TSC_OUTPUT_REPORT_H
#define TSC_OUTPUT_REPORT_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

#include "history/window.h"
#include "sampler/sampler.h"
#include "output/output.h"

/* An element of the class "t" and a WaitType has that type's colour in --type. Dark text can be read on each. */
#define TYPE_STYLE \
	".t0{--type:#5cc178}.t1{--type:#6aaaf5}.t2{--type:#f77468}.t3{--type:#f5a93f}" \
	".t4{--type:#c09af0}.t5{--type:#52c7cc}.t6{--type:#d9cb62}.t7{--type:#e8a0c4}"

/* Returns text as one line of at most so many columns, fit for an element's content or a quoted attribute. */
extern char *Escape(const char *text, int max_columns);

extern char *FormatDuration(double us);

/*
 * A flame graph as SVG, with callers above their callees.
 */

typedef struct FlameFrame
{
	const char *label;
	struct FlameFrame *parent; /* NULL for the root */
	double total_us;
	double self_us;

	/* For drawing. */
	int depth;
	double next_us; /* where its next child begins */
} FlameFrame;

/* A frame with less of the whole is not drawn. */
#define LEAST_FLAME_SHARE 0.0005

/* Takes a list of all frames, each after its parent. Changes only the fields for drawing. */
extern void DrawFlames(StringInfo out, const List *frames);

/*
 * Active sessions over time, stacked by the type of wait.
 */

/* Writes HTML for the report's style sheet. The window must have a step. */
extern void DrawChart(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* Returns the time in the session's zone, by a pattern of to_char. */
extern char *FormatTime(TimestampTz time, const char *pattern);

/*
 * The report: one page of HTML about a window, with no script and nothing to fetch.
 *
 * It reads only the window, which has hidden what the reader may not see.
 */

typedef struct ReportPage
{
	StringInfo out;
	const Window *window;
	const WindowTree *tree;
	const uint32 *top_rows;
	Ranking blockers;
	Ranking changed;
} ReportPage;

extern void WriteReport(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* In findings.c: the few sentences that come first. */
extern void WriteFindings(const ReportPage *page);

/* In tables.c. Each writes a section, if it has anything to show. */
extern void WriteBlockers(const ReportPage *page);
extern void WriteChangedPlans(const ReportPage *page);
extern void WriteStatements(const ReportPage *page);

/* These return markup. */
extern char *QuoteNode(const ReportPage *page, uint32 node);
extern char *QuoteTopRow(const ReportPage *page, uint32 node);
extern char *FormatTimePerCall(const ReportPage *page, uint32 node);

static inline double
PercentOfWindow(const ReportPage *page, int64 us)
{
	return page->window->total_us > 0 ? 100.0 * (double) us / (double) page->window->total_us : 0;
}

#endif
