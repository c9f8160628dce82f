/*
 * report.h
 *	  The HTML page of pg_tsc_report(), and the SVG flame graph that it shares with pg_tsc_flamegraph().
 *
 * The report describes a Window (history/window.h), which is the history between two times. A window is a tree of
 * stack nodes, one for each call path that was seen, and the functions here take a stack node by its number. The
 * window has already hidden what the reader may not see, and the report reads nothing else, so no rights are checked
 * here.
 *
 * The page must work as a single file that is mailed around, so it has no script and fetches nothing. All output is
 * ASCII, which is right in any client encoding. Labels contain text that users chose, and must go through Escape().
 *
 *	initStringInfo(&html);
 *	WriteReport(&html, ReadWindow(since, until, REPORT_OPTIONS), since, until);
 */
#ifndef TSC_OUTPUT_REPORT_H
#define TSC_OUTPUT_REPORT_H

#include "nodes/pg_list.h"

#include "sampler/sampler.h"
#include "output/output.h"

/* CSS classes "t0" to "t7", one for each WaitType. Each sets --type to a colour on which dark text is readable. */
#define TYPE_STYLE \
	".t0{--type:#5cc178}.t1{--type:#6aaaf5}.t2{--type:#f77468}.t3{--type:#f5a93f}" \
	".t4{--type:#c09af0}.t5{--type:#52c7cc}.t6{--type:#d9cb62}.t7{--type:#e8a0c4}"

/*
 * report.c: the page as a whole, and the pieces of markup that its sections share.
 */

/* What every section of the page is written from. */
typedef struct ReportPage
{
	StringInfo out;
	const Window *window;
	const WindowTree *tree;
	const uint32 *top_rows;	  /* from FindTopRows */
	const Groups *holders;	  /* from GroupLockHolders */
	const Groups *load;		  /* from GroupLoad */
	const Groups *slow_calls; /* from GroupSlowCalls */
	const List *plan_changes; /* from FindPlanChanges */
	const Window *earlier;	  /* the window that this one is compared with, or NULL */
	const List *changes;	  /* from FindChanges */
} ReportPage;

/* The options with which the window must have been read. */
#define REPORT_OPTIONS (WITH_SENDERS | WITH_LATENCIES)

/* Appends the whole page. "since" and "until" are the times with which the window was read. */
extern void WriteReport(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* Returns text as one line of at most max_columns, escaped for an element's content or a quoted attribute. */
extern char *Escape(const char *text, int max_columns);

/* Returns markup for a duration in a suitable unit, such as "1.25 s". */
extern char *FormatDuration(double us);

/* The width to which names and statements are cut. */
#define NAME_COLUMNS 160

/* Returns text as a <code> element, or "" for NULL. */
extern char *QuoteText(const char *text);

/* Returns a stack node's label as a <code> element. A blocker's label loses its prefix "Blocked by". */
extern char *QuoteNode(const ReportPage *page, uint32 node);

/* Returns DescribeTopRow's text for a stack node as a <code> element, or "" if there is none. */
extern char *QuoteTopRow(const ReportPage *page, uint32 node);

/* Returns markup for a stack node's mean time per call, or a few words if that cannot be estimated. */
extern char *FormatTimePerCall(const ReportPage *page, uint32 node);

/* Returns an HTML element of the given name that shows a percentage over a bar, in the colour of "type". */
extern char *DrawShare(const char *element, WaitType type, double percent);

/* Returns markup for a count, or "" for NO_COUNT. */
extern char *FormatCount(int64 count);

/* Returns a range of time, without repeating the date if both ends are on one day. */
extern char *FormatRange(TimestampTz first, TimestampTz last);

/* Patterns for FormatTime. */
#define DAY_PATTERN "Mon DD"
#define TIME_PATTERN "HH24:MI:SS"

static inline double
PercentOfWindow(const ReportPage *page, int64 us)
{
	return page->window->total_us > 0 ? 100.0 * (double) us / (double) page->window->total_us : 0;
}

/*
 * findings.c: the few sentences at the top of the page that say what stands out.
 */

/* A cause is reported only if it accounts for at least this percentage of the window's time. */
#define MIN_FINDING_PERCENT 5

#define SLOWER_PLAN_ADVICE "Look for a lost index, and run <code>ANALYZE</code> in case the statistics are stale."

/* What happened, when, who was affected, and what to try. The texts after the heading are sentences in HTML. */
typedef struct Finding
{
	int64 us;		 /* the time that the finding accounts for */
	WaitType colour; /* only selects a colour */
	const char *heading;
	const char *what;
	const char *when;
	uint32 affected; /* the top-level statement that suffered most */
	const char *advice;
	uint32 statement; /* the one top-level statement that it is about; otherwise OTHER_NODE */
} Finding;

/* Returns a sentence for Finding.when: the part of the window in which a stack node was seen. */
extern char *DescribeWhenSeen(const Window *window, uint32 node);

/* Looks for findings and writes them to the page. The window must contain some time. */
extern void WriteFindings(const ReportPage *page);

/* Appends a copy of the finding to a list, unless it accounts for too little time. */
extern List *AddFinding(List *findings, const ReportPage *page, Finding finding);

/* Like AddFinding, however little time the finding accounts for. Both ignore a zeroed Finding. */
extern List *AddAnyFinding(List *findings, Finding finding);

/*
 * change_findings.c: findings about what differs from the earlier window.
 */

/* Appends a Finding for each of the largest changes that the list does not explain already. */
extern List *AddChangeFindings(List *findings, const ReportPage *page);

/*
 * wait_findings.c: findings about waits, other than those for one lock holder.
 */

/*
 * Appends a Finding for each cause of waits that stands out. blocker_us is the time of the list's finding about a lock
 * holder, or 0. The general finding "Waiting for locks" is left out if that is half of its time.
 */
extern List *AddWaitFindings(List *findings, const ReportPage *page, int64 blocker_us);

/*
 * chart.c: the chart of active sessions over time, stacked by the type of wait.
 */

/* Appends HTML that relies on the report's style sheet. The window must not be empty. */
extern void DrawChart(StringInfo out, const Window *window, TimestampTz since, TimestampTz until);

/* Formats a time in the session's time zone, by a pattern of to_char(). The result is not escaped. */
extern char *FormatTime(TimestampTz time, const char *pattern);

/*
 * report_tables.c: the sections on plans and statements. WriteChangedPlans writes nothing if no plan changed.
 */

extern void WriteChangedPlans(const ReportPage *page);
extern void WriteStatements(const ReportPage *page);

/*
 * report_who.c: the sections on who did what. WriteWho always writes its heading, and WriteWhatChanged says so if a
 * comparison found no change. Otherwise a section without rows is left out.
 */

extern void WriteWhatChanged(const ReportPage *page);
extern void WriteWho(const ReportPage *page);
extern void WriteSlowCalls(const ReportPage *page);
extern void WriteBlockers(const ReportPage *page);

/* Returns markup that says who sent most of a top-level statement, such as "application x, role y"; or "". */
extern char *DescribeSenders(const ReportPage *page, uint32 statement);

/* Returns markup for what is known of a holder's session, such as "pid 7, role x, application y"; or "". */
extern char *DescribeHoldersSession(const LockHolder *holder);

/*
 * flame.c: a flame graph as SVG, with callers above their callees.
 */

/* One box of the graph. The aggregate pg_tsc_flamegraph uses the fields before total_us as a hash key. */
typedef struct FlameFrame
{
	const char *label;
	struct FlameFrame *parent; /* NULL for the root */
	double total_us;
	double self_us;

	/* DrawFlames sets these. */
	int depth;
	double next_us; /* the distance from the graph's left edge at which the frame's next child begins */
} FlameFrame;

/* A frame with a smaller share of the root's time is not drawn. */
#define MIN_FLAME_SHARE 0.0005

/*
 * Appends an <svg> element. "frames" lists every FlameFrame, each after its parent, and may be empty. Only the frames'
 * depth and next_us are changed.
 */
extern void DrawFlames(StringInfo out, const List *frames);

#endif
