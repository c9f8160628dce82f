/*
 * top.c
 *	  pg_tsc_top: the statements of a window, each with the row that took most of its time.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "functions/history.h"
#include "functions/rows.h"
#include "history/chiefs.h"
#include "history/tree.h"

#define CHIEF_COLUMNS 40

SQL_FUNCTION(pg_tsc_top_needs_1_2_reconnect_or_restart);

/* Returns the number of each name's own plans. */
static uint32 *
CountPlans(const Window *window)
{
	const NameEntry *names = window->sums.names;
	uint32 *plans = palloc0(window->sums.census->used.names * sizeof(uint32));

	for (uint32 name = 0; name < window->sums.census->used.names; name++)
		if (names[name].kind == ROW_PLAN && names[name].parent != NO_NAME && IsInWindow(window, name))
			plans[names[name].parent]++;
	return plans;
}

static void
AddStatement(Rows *rows, const Window *window, uint32 top, uint32 chief, uint32 plans)
{
	int64 us = window->totals[top].total_us;
	int64 calls = CountCalls(window, top);

	BeginRow(rows);
	AddValueIf(rows, window->sums.names[top].id != 0, Int64GetDatum(window->sums.names[top].id));
	AddNumeric(rows, window->total_us > 0 ? 100.0 * (double) us / (double) window->total_us : 0, 1);
	AddValue(rows, Float8GetDatum(rint(Milliseconds(us)) / 1000));
	AddCount(rows, calls);
	if (calls == NO_COUNT)
		AddNulls(rows, 1);
	else
		AddNumeric(rows, Milliseconds(us) / (double) calls, 3);
	AddValueIf(rows, top >= FIXED_NAMES, Int64GetDatum(plans));
	AddText(rows, DescribeChief(window, top, chief, CHIEF_COLUMNS));
	AddText(rows, ImportLabel(window, top));
	EndRow(rows);
}

Datum
pg_tsc_top_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0);
	const uint32 *chiefs = FindChiefs(window);
	const uint32 *plans = CountPlans(window);
	uint32 *tops = palloc(window->sums.census->used.names * sizeof(uint32));
	uint32 count = ListTops(window, tops);
	Rows rows = BeginRows(fcinfo);

	for (uint32 i = 0; i < count; i++)
		AddStatement(&rows, window, tops[i], chiefs[tops[i]], plans[tops[i]]);
	return (Datum) 0;
}
