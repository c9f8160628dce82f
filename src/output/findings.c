/*
 * findings.c
 *	  Says in a few words what stands out, the costliest first.
 */
#include "postgres.h"

#include "output/report.h"

/* What has less of the window's time is no finding, nor is a plan that is less slow against an earlier one. */
#define LEAST_PERCENT 5
#define LEAST_SLOWDOWN 2

#define MISSED_PERIODS 3

typedef struct Finding
{
	int64 us;
	WaitType colour;
	const char *heading;
	const char *text;
} Finding;

static Finding
FindLockStorm(const ReportPage *page)
{
	uint32 node = page->blockers.nodes[0];

	if (page->blockers.count == 0)
		return (Finding){0};
	return (Finding){page->blockers.us[0], TYPE_LOCK, "Waiting for a lock",
		psprintf("The lock's holder: %s<br><small>Waiting longest: %s</small>", QuoteNode(page, node),
			QuoteNode(page, page->window->totals[node].top))};
}

/* Returns a negative number if it is unknown. */
static double
TimePerCall(const Window *window, uint32 plan)
{
	int64 calls = CountCalls(window, plan);

	return calls == NO_COUNT ? -1 : (double) window->totals[plan].total_us / (double) calls;
}

/* A plan that few samples fell into, or none, may have taken some periods more than they say. */
static double
MostTimePerCall(const Window *window, uint32 plan)
{
	return TimePerCall(window, plan) +
		MISSED_PERIODS * (double) window->store.steps[0].period_us / (double) CountCalls(window, plan);
}

/* Compares a statement's costliest plan with the quickest before it. */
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
			each > LEAST_SLOWDOWN * MostTimePerCall(window, quickest))
			finding = (Finding){window->totals[plan].total_us, TYPE_LWLOCK, "A plan got slower",
				psprintf("%s went from %s to <b>%s</b> a call, at about %s.<br><small>Now chiefly %s</small>",
					QuoteNode(page, statement), FormatTimePerCall(page, quickest), FormatTimePerCall(page, plan),
					FormatTime(FirstSeen(window, plan), "Mon DD HH24:MI:SS"), QuoteTopRow(page, plan))};
		if (each >= 0 &&
			(quickest == NO_STACK_NODE || MostTimePerCall(window, plan) < MostTimePerCall(window, quickest)))
			quickest = plan;
	}
	return finding;
}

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
	uint32 top = page->tree->tops[0];
	const char *top_row = QuoteTopRow(page, top);

	return (Finding){page->window->totals[top].total_us, TYPE_IO, "The costliest statement",
		psprintf("%s<br><small>%s%s</small>", QuoteNode(page, top), top_row[0] != '\0' ? "Chiefly " : "", top_row)};
}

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

/* The costliest statement comes first if no cause explains half of it. */
void
WriteFindings(const ReportPage *page)
{
	Finding diagnostics[] = {FindLockStorm(page), FindSlowerPlan(page), FindSlowLine(page)};
	Finding costliest = FindCostliestStatement(page);

	qsort(diagnostics, lengthof(diagnostics), sizeof(Finding), CompareFindings);
	appendStringInfoString(page->out, "<div class=\"findings\">\n");
	if (diagnostics[0].us < costliest.us / 2 || PercentOfWindow(page, diagnostics[0].us) < LEAST_PERCENT)
		WriteFinding(page, costliest);
	for (int i = 0; i < (int) lengthof(diagnostics) && PercentOfWindow(page, diagnostics[i].us) >= LEAST_PERCENT; i++)
		WriteFinding(page, diagnostics[i]);
	appendStringInfoString(page->out, "</div>\n");
}
