/*
 * report.c
 *	  The HTML page of pg_tsc_report(): its style sheet, the order of its sections, and shared markup.
 *
 * WriteReport, at the end of the file, puts the page together from a Window, which is the history between two times.
 * The sections are written by findings.c, chart.c, report_who.c, report_tables.c and flame.c. A "node" is the number of
 * a stack node in the window's tree of call paths.
 */
#include "postgres.h"

#include <math.h>
#include <unistd.h>

#include "mb/pg_wchar.h"
#include "postmaster/postmaster.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "history/worker.h"
#include "output/report.h"

/* Escape writes this in place of U+FFFE and U+FFFF, which XML forbids even as character references. */
#define REPLACEMENT_CHARACTER 0xFFFD

char *
Escape(const char *text, int max_columns)
{
	StringInfoData out;
	const unsigned char *at;

	initStringInfo(&out);
	AppendOneLine(&out, text, max_columns, 2 * max_columns);
	at = (const unsigned char *) ConvertText(out.data, GetDatabaseEncoding(), PG_UTF8);
	for (resetStringInfo(&out); *at != '\0'; at += pg_utf_mblen(at))
	{
		pg_wchar code = utf8_to_unicode(at);

		if (code < 0x80 && !strchr("<>&\"'", (int) code))
			appendStringInfoChar(&out, (char) code);
		else
			appendStringInfo(&out, "&#%u;", code == 0xFFFE || code == 0xFFFF ? REPLACEMENT_CHARACTER : code);
	}
	return out.data;
}

char *
FormatDuration(double us)
{
	static const struct
	{
		double us;
		double below; /* from this many of the unit on, the next unit is used */
		const char *name;
	} units[] = {{1e3, 1000, "ms"}, {1e6, 120, "s"}, {60e6, 120, "min"}, {3600e6, 0, "h"}};
	int unit = 0;
	double value;

	while (unit < (int) lengthof(units) - 1 && us / units[unit].us >= units[unit].below)
		unit++;
	value = us / units[unit].us;
	return psprintf("%.*f&#160;%s",
		value == 0 || value >= 100 ? 0
			: value >= 10		   ? 1
			: value >= 1		   ? 2
								   : 3,
		value, units[unit].name);
}

char *
DrawShare(const char *element, WaitType type, double percent)
{
	return psprintf(
		"<%s class=\"n bar t%d\" style=\"--share:%.0f%%\">%.1f%%</%s>", element, type, percent, percent, element);
}

char *
FormatCount(int64 count)
{
	return count == NO_COUNT ? pstrdup("") : psprintf(INT64_FORMAT, count);
}

char *
FormatRange(TimestampTz first, TimestampTz last)
{
	bool is_one_day = strcmp(FormatTime(first, DAY_PATTERN), FormatTime(last, DAY_PATTERN)) == 0;

	return psprintf("%s to %s", FormatTime(first, DAY_PATTERN " " TIME_PATTERN),
		FormatTime(last, is_one_day ? TIME_PATTERN : DAY_PATTERN " " TIME_PATTERN));
}

/*
 * The page.
 */

/* A time per call is not shown if it rests on fewer samples than this, because it could be off severalfold. */
#define MIN_SAMPLES 4

static const char head[] =
	"<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
	"<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">"
	"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
	"<title>Where the server's time went</title>\n<style>" TYPE_STYLE
	":root{color-scheme:light dark;--paper:#fff;--ink:#14181c;--faint:#59626c;--rule:#d9dde2;--card:#f4f6f8}"
	"@media(prefers-color-scheme:dark){:root{--paper:#15181c;--ink:#e4e7ea;--faint:#9aa4ae;--rule:#39414a;--card:#"
	"20252b}}"
	"body{font:15px/1.45 system-ui,sans-serif;background:var(--paper);color:var(--ink);max-width:1100px;margin:auto;"
	"padding:8px 16px 32px}h1{font-size:22px;margin:12px 0 0}h2{font-size:17px;margin:26px 0 6px}p{margin:4px 0}"
	"code{font:13px ui-monospace,monospace;overflow-wrap:anywhere}small,th,.faint{color:var(--faint)}"
	".findings{display:grid;gap:10px;grid-template-columns:repeat(auto-fit,minmax(min(480px,100%),1fr));margin-top:"
	"14px}"
	".finding{background:var(--card);border-left:6px solid var(--type);border-radius:4px;padding:8px 12px}"
	".finding h3{font-size:16px;margin:0}"
	".finding dl{display:grid;grid-template-columns:auto minmax(0,1fr);gap:3px 10px;margin:4px 0 0}"
	"dt{color:var(--faint);font-weight:700}dd{margin:0}dd code{background:var(--paper);padding:0 2px}"
	"@media(max-width:500px){.finding dl{display:block;font-size:14px}dt{float:left;margin-right:6px}"
	"dd{margin-bottom:5px}}"
	".legend span{white-space:nowrap;margin-right:12px}"
	".legend "
	"span:before{content:'';display:inline-block;width:11px;height:11px;margin-right:5px;background:var(--type)}"
	".chart{margin:14px 0 30px 36px}.chart svg{overflow:visible;display:block;font-size:12px}.chart "
	"line{stroke:var(--rule)}"
	".chart text{fill:var(--faint)}.chart rect{fill:var(--type)}.chart .gap{fill:var(--rule);opacity:.4}"
	".scroll{overflow-x:auto}table{border-collapse:collapse;width:100%;min-width:620px;font-size:13px}"
	"th{font-weight:400;text-align:left}td,th{padding:3px 8px;border-bottom:1px solid var(--rule);vertical-align:top}"
	".n{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}"
	".bar{background:linear-gradient(90deg,color-mix(in srgb,var(--type) 55%,transparent) var(--share),transparent 0);"
	"min-width:56px}.columns{display:grid;gap:4px "
	"24px;grid-template-columns:repeat(auto-fit,minmax(min(300px,100%),1fr));"
	"align-items:start}.columns table{min-width:0}.hot{font-weight:700}.hot code{font-weight:700}"
	"details{border-bottom:1px solid var(--rule);padding:6px 0}summary{cursor:pointer}"
	"summary .bar{display:inline-block;width:64px;padding-right:4px;margin-right:6px}"
	"</style>\n<h1>Where the server's time went</h1>\n";

char *
QuoteText(const char *text)
{
	return text ? psprintf("<code>%s</code>", Escape(text, NAME_COLUMNS)) : pstrdup("");
}

char *
QuoteNode(const ReportPage *page, uint32 node)
{
	const char *label = ImportNodeLabel(page->window, node);

	if (IsBlocker(page->window, node))
		label += strnlen(label, strlen(BLOCKED_BY));
	return QuoteText(label);
}

char *
QuoteTopRow(const ReportPage *page, uint32 node)
{
	return QuoteText(DescribeTopRow(page->window, node, page->top_rows[node], NAME_COLUMNS / 2));
}

char *
FormatTimePerCall(const ReportPage *page, uint32 node)
{
	double mean_us = FindMeanUs(page->window, node);

	if (isnan(mean_us))
		return pstrdup("unknown");
	if (!FindMeasuredCounts(page->window, node) &&
		page->window->totals[node].total_us < (int64) MIN_SAMPLES * history_interval_ms * 1000)
		return pstrdup("too little to see");
	return FormatDuration(mean_us);
}

static FlameFrame *
AddFrame(List **frames, FlameFrame *parent, const char *label, int64 total_us, int64 self_us)
{
	FlameFrame *frame = palloc(sizeof(FlameFrame));

	*frame = (FlameFrame){label, parent, (double) total_us, (double) self_us};
	*frames = lappend(*frames, frame);
	return frame;
}

/*
 * Adds the flame graph's frames for one statement's view, leaving out lines that are too narrow. A line's parent comes
 * before it and is at least as wide, so by_line already has the parent's frame.
 */
static void
AddFramesOfView(List **frames, FlameFrame *root, const View *view)
{
	FlameFrame **by_line = palloc(view->count * sizeof(FlameFrame *));

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

		if ((double) line->total_us < MIN_FLAME_SHARE * root->total_us)
			continue;
		by_line[i] = AddFrame(
			frames, line->parent == NO_LINE ? root : by_line[line->parent], line->label, line->total_us, line->self_us);
		for (const LineWait *wait = line->waits; wait < line->waits + line->wait_count; wait++)
		{
			AddFrame(frames, by_line[i], WaitName(wait->event), wait->us, wait->us);
			by_line[i]->self_us -= (double) wait->us;
		}
	}
}

/*
 * Returns the frames of the window's flame graph. The graph is the one that pg_tsc_flamegraph() would draw from
 * pg_tsc_history_stacks(), but this way a month's stacks are not written out as text only for most to be dropped as
 * too narrow.
 */
static List *
ListFrames(const WindowTree *tree)
{
	List *frames = NIL;
	FlameFrame *root = AddFrame(&frames, NULL, "all", tree->window->total_us, 0);

	for (uint32 i = 0; i < tree->root_count; i++)
		if ((double) tree->window->totals[tree->roots[i]].total_us >= MIN_FLAME_SHARE * root->total_us)
			AddFramesOfView(&frames, root, NamePlans(ViewTree(tree, tree->roots[i])));
	return frames;
}

/*
 * Writes the line that identifies the server. PostgreSQL itself does not reveal the host name, so it is shown only to
 * readers with the privileges of pg_read_all_stats.
 */
static void
WriteServer(StringInfo out)
{
	char host[256] = "";

	if (MaySeeAllRoles() && gethostname(host, sizeof(host) - 1) != 0)
		host[0] = '\0';
	appendStringInfoString(out, "<p>");
	if (cluster_name[0] != '\0')
		appendStringInfo(out, "<b>%s</b>, ", Escape(cluster_name, NAME_COLUMNS));
	appendStringInfo(out, "%s%sport %d. PostgreSQL %s, pg_tsc_instr " EXTENSION_VERSION ".</p>\n",
		Escape(ImportFromDatabase(host, InvalidOid), NAME_COLUMNS), host[0] != '\0' ? ", " : "", PostPortNumber,
		Escape(GetConfigOption("server_version", false, false), NAME_COLUMNS));
}

/*
 * Writes the time range and the total active time. The window's last interval may still be in progress, so the range is
 * cut off at the present.
 */
static void
WriteSummary(StringInfo out, const Window *window)
{
	TimestampTz first = StartOfWindow(window);
	TimestampTz last = Min(TimeOfBucket(window->last), Max(window->now, first));

	appendStringInfo(out,
		"<p class=\"faint\">%s to %s. Sessions were active for %s in all. Shares of time are estimates from samples; "
		"calls "
		"are counted.</p>\n",
		FormatTime(first, "YYYY-MM-DD HH24:MI:SS"), Escape(FormatTime(last, "YYYY-MM-DD HH24:MI:SS TZ"), NAME_COLUMNS),
		FormatDuration((double) window->total_us));
}

void
WriteReport(StringInfo out, const Window *window, TimestampTz since, TimestampTz until)
{
	ReportPage page = {out, window, BuildWindowTree(window), FindTopRows(window), GroupLockHolders(window),
		GroupLoad(window, 0), GroupSlowCalls(window, NULL)};

	appendStringInfoString(out, head);
	WriteServer(out);
	if (window->total_us == 0)
	{
		appendStringInfoString(out,
			"<p>No time was recorded in this window. <code>pg_tsc_history_info()</code> says how far back the history "
			"goes.</p></html>");
		return;
	}
	page.plan_changes = FindPlanChanges(window);
	if (since != DT_NOBEGIN)
	{
		page.earlier = ReadEarlierWindow(window, DT_NOBEGIN, DT_NOEND);
		page.changes = FindChanges(page.earlier, window);
	}
	WriteSummary(out, window);
	WriteFindings(&page);
	appendStringInfoString(out, "<h2>Active sessions</h2>\n");
	DrawChart(out, window, since, until);
	WriteWhatChanged(&page);
	WriteWho(&page);
	WriteBlockers(&page);
	WriteSlowCalls(&page);
	WriteChangedPlans(&page);
	appendStringInfoString(out,
		"<h2>Flame graph</h2>\n<p class=\"faint\">Width is time. Each box is part of the one above it, and colour "
		"marks where the time was spent.</p>\n");
	DrawFlames(out, ListFrames(page.tree));
	WriteStatements(&page);
	appendStringInfoString(out, "</html>");
}
