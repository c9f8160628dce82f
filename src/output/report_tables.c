/*
 * report_tables.c
 *	  The HTML report's tables: plans that changed, and the costliest statements.
 *
 * The report describes a Window, which is the history between two times. The numbers called node, statement, plan and
 * top are those of stack nodes in the window's tree of call paths. A top statement is a root of that tree.
 */
#include "postgres.h"

#include "output/report.h"

#define MAX_CHANGES 4 /* of one statement's plan; the costliest are shown */
#define MAX_STATEMENTS 20
#define OPEN_STATEMENTS 3 /* how many statements have their trees expanded at first */
#define MAX_TREE_LINES 40
#define TEXT_COLUMNS 2048 /* for the first label of a tree, which is the statement's text */
#define CELL_COLUMNS 200  /* for other labels, and for notes */
#define MAX_INDENT 16

/* No more statements are added once their section has this size. Escaping can make a text several times longer. */
#define MAX_STATEMENTS_BYTES 600000

/* Writes the row for the old or the new plan of a change. "what" is markup that says which of the two it is. */
static void
WritePlan(const ReportPage *page, uint32 plan, const char *what)
{
	const Window *window = page->window;

	appendStringInfo(page->out, "\n<tr><td>%s%s<td class=\"n\">%s<td class=\"n\">%s<td>%s", what,
		DrawShare("td", TYPE_LWLOCK, PercentOfWindow(page, window->totals[plan].total_us)),
		FormatCount(CountCalls(window, plan)), FormatTimePerCall(page, plan), QuoteTopRow(page, plan));
}

/* Removes the change with the costliest new plan from a list that is not empty, and returns it. */
static PlanChange *
TakeCostliestChange(const Window *window, List **changes)
{
	PlanChange *costliest = linitial(*changes);
	const ListCell *lc;

	foreach (lc, *changes)
		if (window->totals[((PlanChange *) lfirst(lc))->new_plan].total_us >
			window->totals[costliest->new_plan].total_us)
			costliest = lfirst(lc);
	*changes = list_delete_ptr(*changes, costliest);
	return costliest;
}

/* Writes a heading row for a statement, and a pair of rows for each of its costliest changes of plan. */
static void
WriteChanges(const ReportPage *page, uint32 statement)
{
	const Window *window = page->window;
	List *changes = NIL;
	const ListCell *lc;

	foreach (lc, page->plan_changes)
		if (((PlanChange *) lfirst(lc))->statement == statement)
			changes = lappend(changes, lfirst(lc));
	appendStringInfo(page->out, "<tr><td colspan=\"5\"><b>%s</b>", QuoteNode(page, statement));
	if (window->totals[statement].top != statement)
		appendStringInfo(page->out, " <small>within %s</small>", QuoteNode(page, window->totals[statement].top));
	if (list_length(changes) > MAX_CHANGES)
		appendStringInfo(page->out, " <small>had %d changes, of which these cost most</small>", list_length(changes));
	for (int i = 0; i < MAX_CHANGES && changes != NIL; i++)
	{
		const PlanChange *change = TakeCostliestChange(window, &changes);

		WritePlan(page, change->old_plan,
			psprintf(
				"old, first seen %s", FormatTime(FirstSeen(window, change->old_plan), DAY_PATTERN " " TIME_PATTERN)));
		WritePlan(page, change->new_plan,
			psprintf("<b>new, from %s</b>", FormatTime(change->at, DAY_PATTERN " " TIME_PATTERN)));
	}
}

void
WriteChangedPlans(const ReportPage *page)
{
	Ranking changed = RankChangedStatements(page->window, page->plan_changes);

	if (changed.count == 0)
		return;
	appendStringInfoString(page->out,
		"<h2>Plans that changed</h2>\n<div class=\"scroll\"><table id=\"plans\"><tr><th>plan<th "
		"class=\"n\">of all time<th class=\"n\">calls<th class=\"n\">per call<th>chiefly\n");
	for (int i = 0; i < changed.count; i++)
		WriteChanges(page, changed.nodes[i]);
	appendStringInfoString(page->out, "</table></div>\n");
}

/* Returns the type of the wait that took over half of a line's self time, or TYPE_RUNNING if none did. */
static WaitType
FindMainWaitType(const ViewLine *line)
{
	return line->wait_count > 0 && line->waits[0].us > line->self_us / 2 ? FindWaitType(WaitName(line->waits[0].event))
																		 : TYPE_RUNNING;
}

/* Writes a view as a table, with one indented row for each line. */
static void
WriteTree(const ReportPage *page, const View *view)
{
	appendStringInfoString(page->out,
		"<div class=\"scroll\"><table><tr><th style=\"width:42%\">where<th class=\"n\">its own share<th "
		"class=\"n\">its own<th "
		"class=\"n\">with those below<th class=\"n\">calls<th>note\n");
	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];
		double percent = PercentOfAll(view, line);

		appendStringInfo(page->out, "<tr%s><td style=\"padding-left:%dpx\"><code>%s</code>%s",
			percent >= 20 ? " class=\"hot\"" : "", 8 + 12 * Min(line->depth, MAX_INDENT),
			Escape(line->label, i == 0 ? TEXT_COLUMNS : CELL_COLUMNS),
			DrawShare("td", FindMainWaitType(line), percent));
		appendStringInfo(page->out, "<td class=\"n\">%s<td class=\"n\">%s<td class=\"n\">%s<td class=\"faint\">%s\n",
			FormatDuration((double) line->self_us), FormatDuration((double) line->total_us), FormatCount(line->loops),
			Escape(WriteNote(view, i, &(NoteContext){session_timezone}), CELL_COLUMNS));
	}
	appendStringInfoString(page->out, "</table></div>");
}

/* Writes a top statement as a summary line that expands to its tree. */
static void
WriteStatement(const ReportPage *page, uint32 top, bool is_open)
{
	const Window *window = page->window;
	const View *view = ShortenView(NamePlans(ViewTree(page->tree, top)), MAX_TREE_LINES);
	const ViewLine *costliest = view->lines;

	for (const ViewLine *line = view->lines; line < view->lines + view->count; line++)
		costliest = line->self_us > costliest->self_us ? line : costliest;
	appendStringInfo(page->out, "<details%s><summary>%s%s <small>%s", is_open ? " open" : "",
		DrawShare("b", FindMainWaitType(costliest), PercentOfWindow(page, window->totals[top].total_us)),
		QuoteNode(page, top), FormatDuration((double) window->totals[top].total_us));
	if (CountCalls(window, top) != NO_COUNT)
		appendStringInfo(page->out, ", %s a call", FormatTimePerCall(page, top));
	if (window->store.nodes[top].kind == ROW_STATEMENT && window->store.nodes[top].id != 0)
		appendStringInfo(page->out, ", statementid " INT64_FORMAT, window->store.nodes[top].id);
	if (window->store.nodes[top].query_id != 0)
		appendStringInfo(page->out, ", queryid " INT64_FORMAT, window->store.nodes[top].query_id);
	appendStringInfoString(page->out, "</small></summary>\n");
	WriteTree(page, view);
	appendStringInfoString(page->out, "</details>\n");
}

void
WriteStatements(const ReportPage *page)
{
	const WindowTree *tree = page->tree;
	int limit = page->out->len + MAX_STATEMENTS_BYTES;
	int64 rest_us = page->window->total_us;

	appendStringInfoString(page->out, "<h2>Statements</h2>\n");
	for (uint32 i = 0; i < MAX_STATEMENTS && rest_us > 0 && page->out->len < limit; i++)
	{
		WriteStatement(page, tree->roots[i], i < OPEN_STATEMENTS);
		rest_us -= page->window->totals[tree->roots[i]].total_us;
	}
	if (rest_us > 0)
		appendStringInfo(
			page->out, "<p class=\"faint\">Cheaper statements took %.1f%%.</p>\n", PercentOfWindow(page, rest_us));
}
