/*
 * top.c
 *	  pg_tsc_top: the statements of a window, each with the row that took most of its time.
 */
#include "postgres.h"

#include "compat.h"

#include "mb/pg_wchar.h"

#include "functions/history.h"
#include "functions/rows.h"
#include "history/tree.h"
#include "report/text.h"

#define CHIEF_COLUMNS 40

SQL_FUNCTION(pg_tsc_top_needs_1_2_reconnect_or_restart);

/* What is gathered for a top name from those below it. */
typedef struct Findings
{
	uint32 chief;
	uint32 plans;
} Findings;

static Findings *
GatherFindings(const Window *window)
{
	uint32 count = window->sums.census->used.names;
	Findings *findings = palloc(count * sizeof(Findings));

	for (uint32 name = 0; name < count; name++)
	{
		const Total *total = &window->totals[name];
		Findings *top = &findings[total->top];

		findings[name] = (Findings){name, 0};
		if (total->self_us > window->totals[top->chief].self_us)
			top->chief = name;
		top->plans += window->sums.names[name].kind == ROW_PLAN && window->sums.names[name].parent == total->top &&
			IsInWindow(window, name);
	}
	return findings;
}

/* Returns NULL if the row ran for longer than it had any one wait. */
static const WaitTotal *
FindChiefWait(const Window *window, uint32 name)
{
	const WaitTotal *chief = NULL;
	int64 running_us = window->totals[name].self_us;

	for (uint32 at = window->totals[name].waits; at != NO_WAITS; at = window->waits[at].next)
	{
		running_us -= window->waits[at].us;
		if (chief == NULL || window->waits[at].us > chief->us)
			chief = &window->waits[at];
	}
	return chief && chief->us > running_us ? chief : NULL;
}

static const char *
DescribeChief(const Window *window, uint32 top, uint32 chief)
{
	const NameEntry *name = &window->sums.names[chief];
	const WaitTotal *wait =
		IsHiddenName(window, chief) && name->kind != ROW_OTHER ? NULL : FindChiefWait(window, chief);
	StringInfoData text;

	if (window->totals[top].total_us == 0 || top == HIDDEN_NAME)
		return NULL;
	initStringInfo(&text);
	if (chief == top)
		appendStringInfoString(&text, wait ? "" : "running");
	else
		AppendLabel(
			&text, ImportLabel(window, chief), name->kind, CHIEF_COLUMNS, MAX_MULTIBYTE_CHAR_LEN * CHIEF_COLUMNS);
	if (wait)
		appendStringInfo(&text, "%s%s", chief == top ? "" : ": ", window->sums.waits[wait->wait].text);
	appendStringInfo(&text, " %.0f%%",
		100.0 * (double) (wait ? wait->us : window->totals[chief].self_us) / (double) window->totals[top].total_us);
	return text.data;
}

static void
AddStatement(Rows *rows, const Window *window, uint32 top, Findings findings)
{
	int64 us = window->totals[top].total_us;
	int64 calls = CountCalls(window, top);

	BeginRow(rows);
	AddValueIf(rows, window->sums.names[top].id != 0, Int64GetDatum(window->sums.names[top].id));
	AddNumeric(rows, window->total_us > 0 ? 100.0 * (double) us / (double) window->total_us : 0, 1);
	AddValue(rows, Float8GetDatum((double) ((us + 500) / 1000) / 1000));
	AddCount(rows, calls);
	if (calls == NO_COUNT)
		AddNulls(rows, 1);
	else
		AddNumeric(rows, Milliseconds(us) / (double) calls, 3);
	AddValueIf(rows, top >= FIXED_NAMES, Int64GetDatum(findings.plans));
	AddText(rows, DescribeChief(window, top, findings.chief));
	AddText(rows, ImportLabel(window, top));
	EndRow(rows);
}

Datum
pg_tsc_top_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0);
	const Findings *findings = GatherFindings(window);
	uint32 *tops = palloc(window->sums.census->used.names * sizeof(uint32));
	uint32 count = ListTops(window, tops);
	Rows rows = BeginRows(fcinfo);

	for (uint32 i = 0; i < count; i++)
		AddStatement(&rows, window, tops[i], findings[tops[i]]);
	return (Datum) 0;
}
