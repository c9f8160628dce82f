/*
 * report_who.c
 *	  The HTML report's tables of what changed, who sent the load, who held locks, and the slowest executions.
 *
 * They show the results of history/groups.h, as pg_tsc_changes, pg_tsc_top_by, pg_tsc_blockers and pg_tsc_slowest do.
 * The numbers called node and statement are those of stack nodes (call paths) in the report's window, which is the
 * history between two times. A Dimension is something to group time by: the application, the role, the database, or a
 * tag that statements were sent with. A Share is the time of one name in a dimension, such as one application.
 */
#include "postgres.h"

#include <math.h>

#include "output/report.h"

#define MAX_TABLE_ROWS 10
#define MAX_NAMES 5 /* of one dimension */

/* An application, tag or role is named as a statement's sender only if it had this fraction of its time. */
#define MIN_MAIN_SHARE 0.5

static char *
FormatMean(double us)
{
	return isnan(us) ? pstrdup("") : FormatDuration(us);
}

static char *
FormatCalls(double calls)
{
	return FormatCount(isnan(calls) ? NO_COUNT : llrint(calls));
}

void
WriteWhatChanged(const ReportPage *page)
{
	const Window *earlier = page->earlier;

	if (earlier == NULL || earlier->covered_us == 0)
		return;
	appendStringInfo(page->out, "<h2>What changed</h2>\n<p class=\"faint\">%s %s, scaled to the same length.</p>\n",
		page->changes ? "Against" : "No statement has clearly got worse against",
		FormatRange(StartOfWindow(earlier), TimeOfBucket(earlier->last)));
	if (page->changes == NIL)
		return;
	appendStringInfoString(page->out,
		"<div class=\"scroll\"><table id=\"changes\"><tr><th>statement<th class=\"n\">added<th>why<th "
		"class=\"n\">calls "
		"before<th class=\"n\">now<th class=\"n\">per call before<th class=\"n\">now\n");
	for (int i = 0; i < Min(list_length(page->changes), MAX_TABLE_ROWS); i++)
	{
		const Change *change = list_nth(page->changes, i);

		appendStringInfo(page->out, "<tr><td>%s<td class=\"n\">%s<td>%s", QuoteNode(page, change->statement),
			FormatDuration(Max(change->added_us, 0)),
			Escape(DescribeChange(page->window, change, page->top_rows, NAME_COLUMNS / 2), 2 * NAME_COLUMNS));
		appendStringInfo(page->out, "<td class=\"n\">%s<td class=\"n\">%s<td class=\"n\">%s<td class=\"n\">%s\n",
			FormatCalls(change->calls_before), FormatCalls(change->calls), FormatMean(change->mean_before_us),
			FormatMean(change->mean_us));
	}
	appendStringInfoString(page->out, "</table></div>\n");
}

static bool
HasName(const Share *share)
{
	return share->name && share->name[0] != '\0';
}

/* Writes a table of a dimension's largest shares, unless none has a name. For BY_TAG, "title" is the tag's key. */
static void
WriteShares(const ReportPage *page, Dimension dimension, const char *title)
{
	const Groups *shares = GroupByName(page->window, page->load, dimension, title, NO_STACK_NODE);
	bool has_name = false;

	for (uint32 i = 0; i < shares->count; i++)
		has_name |= HasName(GetGroup(shares, i)) && ((const Share *) GetGroup(shares, i))->statement != HIDDEN_NODE;
	if (!has_name)
		return;
	appendStringInfo(
		page->out, "<table><tr><th>%s<th class=\"n\" style=\"width:56px\">of all time\n", Escape(title, NAME_COLUMNS));
	for (uint32 i = 0; i < Min(shares->count, MAX_NAMES); i++)
	{
		const Share *share = GetGroup(shares, i);

		appendStringInfo(page->out, "<tr><td>%s%s\n", HasName(share) ? QuoteText(share->name) : "<small>none</small>",
			DrawShare("td", TYPE_RUNNING, PercentOfWindow(page, (int64) share->us)));
	}
	appendStringInfoString(page->out, "</table>");
}

void
WriteWho(const ReportPage *page)
{
	appendStringInfoString(page->out, "<h2>Who</h2>\n<div class=\"columns\" id=\"who\">");
	WriteShares(page, BY_APPLICATION, "application");
	for (int i = 0; i < history_tag_keys.count; i++)
		WriteShares(page, BY_TAG, history_tag_keys.keys[i]);
	WriteShares(page, BY_ROLE, "role");
	WriteShares(page, BY_DATABASE, "database");
	appendStringInfoString(page->out, "</div>\n");
}

/* Appends a word and a name to a list that is separated by commas, if there is a name. */
static void
AppendNamed(StringInfo out, const char *word, const char *name)
{
	if (name && name[0] != '\0')
		appendStringInfo(out, "%s%s %s", out->len > 0 ? ", " : "", Escape(word, NAME_COLUMNS), QuoteText(name));
}

static void
AppendMainShare(StringInfo out, const ReportPage *page, uint32 statement, Dimension dimension, const char *title)
{
	const Groups *shares = GroupByName(page->window, page->load, dimension, title, statement);
	const Share *main = GetGroup(shares, 0);

	if (shares->count > 0 && main->us >= MIN_MAIN_SHARE * (double) page->window->totals[statement].total_us)
		AppendNamed(out, title, main->name);
}

char *
DescribeSenders(const ReportPage *page, uint32 statement)
{
	StringInfoData text;

	initStringInfo(&text);
	AppendMainShare(&text, page, statement, BY_APPLICATION, "application");
	for (int i = 0; i < history_tag_keys.count; i++)
		AppendMainShare(&text, page, statement, BY_TAG, history_tag_keys.keys[i]);

	/* A server process has a role too, but nobody sent its work. */
	if (text.len > 0 || page->window->store.nodes[statement].kind == ROW_STATEMENT)
		AppendMainShare(&text, page, statement, BY_ROLE, "role");
	return text.data;
}

char *
DescribeHoldersSession(const LockHolder *holder)
{
	StringInfoData text;

	initStringInfo(&text);
	if (holder->hold.pid != 0)
		appendStringInfo(&text, "pid %d", holder->hold.pid);
	AppendNamed(&text, "role", holder->role);
	AppendNamed(&text, "application", holder->application);
	if (NameHolderState(holder))
		appendStringInfo(&text, "%s%s", text.len > 0 ? ", " : "", NameHolderState(holder));
	return text.data;
}

/*
 * Writes who queued up behind a lock's holder, whose stack node is "node". In the tree, a holder is a child of the node
 * that waited for it. So any holders directly above "node" were waiting themselves, and are listed nearest first. The
 * last in the queue is the top-level statement at the root.
 */
static void
WriteQueue(const ReportPage *page, uint32 node)
{
	while (IsBlocker(page->window, node = page->window->store.nodes[node].parent))
		appendStringInfo(page->out, "%s, and behind it ", QuoteNode(page, node));
	appendStringInfoString(page->out, QuoteNode(page, page->window->totals[node].top));
}

void
WriteBlockers(const ReportPage *page)
{
	if (page->holders->count == 0)
		return;
	appendStringInfoString(page->out,
		"<h2>Blockers</h2>\n<div class=\"scroll\"><table id=\"blockers\"><tr><th>the lock's holder, by its last "
		"statement<th>lock<th class=\"n\">of all time<th class=\"n\">waited<th class=\"n\">most waiting<th>who "
		"waited<th>when\n");
	for (uint32 i = 0; i < Min(page->holders->count, MAX_TABLE_ROWS); i++)
	{
		const LockHolder *holder = GetGroup(page->holders, i);
		const LockHold *hold = &holder->hold;

		appendStringInfo(
			page->out, "<tr><td>%s<br><small>%s", QuoteText(holder->query), DescribeHoldersSession(holder));
		if (hold->xact_start != 0)
			appendStringInfo(
				page->out, ", in a transaction since %s", FormatTime(hold->xact_start, DAY_PATTERN " " TIME_PATTERN));
		appendStringInfo(page->out, "</small><td>%s<br><small>%s</small>%s<td class=\"n\">%s<td class=\"n\">%s<td>",
			QuoteText(holder->relation), NameLockMode(holder) ? NameLockMode(holder) : "",
			DrawShare("td", TYPE_LOCK, PercentOfWindow(page, hold->us)), FormatDuration((double) hold->us),
			FormatCount(hold->max_waiters > 0 ? (int64) hold->max_waiters : NO_COUNT));
		if (IsBlocker(page->window, hold->blocker))
			WriteQueue(page, FindLongestQueue(page->window, holder));
		appendStringInfo(page->out, "<td>%s\n", FormatRange(hold->first_seen, hold->last_seen));
	}
	appendStringInfoString(page->out, "</table></div>\n");
}

/* Each statement gets one row, so that one which is always slow does not fill the table. */
void
WriteSlowCalls(const ReportPage *page)
{
	const Window *window = page->window;
	List *shown = NIL;

	if (page->slow_calls->count == 0)
		return;
	appendStringInfoString(page->out,
		"<h2>The slowest executions</h2>\n<div class=\"scroll\"><table id=\"slowest\"><tr><th>statement<th "
		"class=\"n\">took<th class=\"n\">its mean<th>chiefly<th>started<th>outcome\n");
	for (uint32 i = 0; i < page->slow_calls->count && list_length(shown) < MAX_TABLE_ROWS; i++)
	{
		const SlowCall *call = GetGroup(page->slow_calls, i);
		StringInfoData who;

		if (list_member_int(shown, (int) call->statement))
			continue;
		shown = lappend_int(shown, (int) call->statement);
		initStringInfo(&who);
		appendStringInfo(&who, "pid %d", call->pid);
		AppendNamed(&who, "role", NameApplication(window, call->application, BY_ROLE));
		AppendNamed(&who, "application", NameApplication(window, call->application, BY_APPLICATION));
		appendStringInfo(page->out,
			"<tr><td>%s<br><small>%s</small><td class=\"n\">%s<td class=\"n\">%s<td>%s<td>%s<td>%s\n",
			QuoteNode(page, call->statement), who.data, FormatDuration((double) call->us),
			FormatMean(FindMeanUs(window, call->statement)),
			QuoteText(DescribeSlowCall(window, call, NAME_COLUMNS / 2)),
			FormatTime(call->started, DAY_PATTERN " " TIME_PATTERN), Escape(DescribeCallsOutcome(call), NAME_COLUMNS));
	}
	appendStringInfoString(page->out, "</table></div>\n");
}
