/*
 * findings.c
 *	  The findings at the top of the HTML report, which say in a few words what stands out.
 *
 * Three usual causes of an incident are checked: a lock that others waited for, a plan that got slower, and a slow
 * PL/pgSQL line. Each Find function returns the worst case of its kind, or a zeroed Finding if there is none. The
 * numbers called node, statement, plan and line are those of stack nodes in the report's window of the history.
 */
#include "postgres.h"

#include "output/report.h"

/* A cause is reported only if it accounts for at least this percentage of the window's time. */
#define MIN_PERCENT 5

/* A plan counts as slower if a call takes more than this many times as long as with an earlier plan. */
#define MIN_SLOWDOWN 2

/* The number of samples that a plan may have missed by chance. See MaxTimePerCall. */
#define MISSED_SAMPLES 3

typedef struct Finding
{
	int64 us;		 /* the time that the finding accounts for */
	WaitType colour; /* only selects a colour */
	const char *heading;
	const char *text; /* HTML */
} Finding;

/* Finds the lock holder for which other statements waited longest. */
static Finding
FindWorstBlocker(const ReportPage *page)
{
	uint32 node = page->blockers.nodes[0];

	if (page->blockers.count == 0)
		return (Finding){0};
	return (Finding){page->blockers.us[0], TYPE_LOCK, "Waiting for a lock",
		psprintf("The lock's holder: %s<br><small>Waiting longest: %s</small>", QuoteNode(page, node),
			QuoteNode(page, page->window->totals[node].top))};
}

/* Returns a plan's mean microseconds per call, or -1 if its number of calls is unknown. */
static double
TimePerCall(const Window *window, uint32 plan)
{
	int64 calls = CountCalls(window, plan);

	return calls == NO_COUNT ? -1 : (double) window->totals[plan].total_us / (double) calls;
}

/*
 * Returns an upper bound for a plan's time per call. A plan that got few samples, or none, may have run for several
 * sampling periods more than was recorded. Without this allowance, any later plan would seem slower than it.
 */
static double
MaxTimePerCall(const Window *window, uint32 plan)
{
	return TimePerCall(window, plan) +
		MISSED_SAMPLES * (double) window->store.steps[0].period_us / (double) CountCalls(window, plan);
}

/* Finds the costliest of a statement's plans that is clearly slower than the quickest plan before it. */
static Finding
CompareWithEarlierPlans(const ReportPage *page, uint32 statement)
{
	const Window *window = page->window;
	const List *plans = ListPlans(page->tree, statement);
	uint32 quickest = NO_STACK_NODE;
	Finding finding = {0};
	const ListCell *lc;

	foreach (lc, plans)
	{
		uint32 plan = lfirst_int(lc);
		double each = TimePerCall(window, plan);

		if (quickest != NO_STACK_NODE && window->totals[plan].total_us > finding.us &&
			each > MIN_SLOWDOWN * MaxTimePerCall(window, quickest))
			finding = (Finding){window->totals[plan].total_us, TYPE_LWLOCK, "A plan got slower",
				psprintf("%s went from %s to <b>%s</b> a call, at about %s.<br><small>Now chiefly %s</small>",
					QuoteNode(page, statement), FormatTimePerCall(page, quickest), FormatTimePerCall(page, plan),
					FormatTime(FirstSeen(window, plan), "Mon DD HH24:MI:SS"), QuoteTopRow(page, plan))};
		if (each >= 0 && (quickest == NO_STACK_NODE || MaxTimePerCall(window, plan) < MaxTimePerCall(window, quickest)))
			quickest = plan;
	}
	return finding;
}

/* Finds the costliest plan, of any statement, that is clearly slower than an earlier one. */
static Finding
FindSlowerPlan(const ReportPage *page)
{
	Finding worst = {0};

	for (int i = 0; i < page->changed.count; i++)
	{
		Finding finding = CompareWithEarlierPlans(page, page->changed.nodes[i]);

		worst = finding.us > worst.us ? finding : worst;
	}
	return worst;
}

/* Finds the PL/pgSQL line that took the most time, not counting lock waits. */
static Finding
FindSlowLine(const ReportPage *page)
{
	Ranking lines = FindSlowLines(page->window);
	uint32 line = lines.nodes[0];

	if (lines.count == 0)
		return (Finding){0};
	return (Finding){lines.us[0], TYPE_RUNNING, "A slow line",
		psprintf("%s of %s<br><small>Chiefly %s</small>", QuoteNode(page, line),
			QuoteNode(page, page->window->store.nodes[line].parent), QuoteTopRow(page, line))};
}

static Finding
FindCostliestStatement(const ReportPage *page)
{
	uint32 top = page->tree->roots[0];
	const char *top_row = QuoteTopRow(page, top);

	return (Finding){page->window->totals[top].total_us, TYPE_IO, "The costliest statement",
		psprintf("%s<br><small>%s%s</small>", QuoteNode(page, top), top_row[0] != '\0' ? "Chiefly " : "", top_row)};
}

/* Sorts findings by descending time. */
static int
CompareFindings(const void *a, const void *b)
{
	int64 difference = ((const Finding *) b)->us - ((const Finding *) a)->us;

	return (difference > 0) - (difference < 0);
}

static void
WriteFinding(const ReportPage *page, Finding finding)
{
	appendStringInfo(page->out, "<div class=\"finding t%d\"><h3>%s: %.0f%% of the time</h3><p>%s</p></div>\n",
		finding.colour, finding.heading, PercentOfWindow(page, finding.us), finding.text);
}

void
WriteFindings(const ReportPage *page)
{
	Finding findings[] = {FindWorstBlocker(page), FindSlowerPlan(page), FindSlowLine(page)};
	Finding costliest = FindCostliestStatement(page);

	qsort(findings, lengthof(findings), sizeof(Finding), CompareFindings);
	appendStringInfoString(page->out, "<div class=\"findings\">\n");

	/* Begin with the costliest statement, unless some cause is reported that accounts for half as much time. */
	if (findings[0].us < costliest.us / 2 || PercentOfWindow(page, findings[0].us) < MIN_PERCENT)
		WriteFinding(page, costliest);
	for (int i = 0; i < (int) lengthof(findings) && PercentOfWindow(page, findings[i].us) >= MIN_PERCENT; i++)
		WriteFinding(page, findings[i]);
	appendStringInfoString(page->out, "</div>\n");
}
