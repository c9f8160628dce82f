/*
 * history_calls.c
 *	  pg_tsc_calls, pg_tsc_latency and pg_tsc_slowest: the history's exact figures of top-level statements.
 *
 * Backends count these figures for each execution, whereas the history's other times are sampled. Each function reads a
 * Window, the history between two times, and history/calls.c does the grouping. functions.h explains the suffix of the
 * C names.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/timestamp.h"

#include "functions/functions.h"

SQL_FUNCTION(pg_tsc_calls_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_latency_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_slowest_needs_1_3_reconnect_or_restart);

/* The columns of pg_tsc_calls from "errors" to "wal_bytes". */
#define MEASURED_COLUMNS 10

/* The most rows of pg_tsc_latency. Each sums BINS_PER_DOUBLING bins, and so doubles the upper bound. */
#define DOUBLINGS (LATENCY_BINS / BINS_PER_DOUBLING)

static void
AddMeasuredColumns(Rows *rows, const Calls *calls)
{
	const int64 *counts = calls->counts;

	AddBigint(rows, counts[COUNT_ERRORS]);
	AddBigint(rows, counts[COUNT_ROWS]);
	AddNumeric(rows, Milliseconds(counts[COUNT_US]) / (double) counts[COUNT_ENDED], 3);
	AddNumeric(rows, calls->p50_us / 1000, 3);
	AddNumeric(rows, calls->p99_us / 1000, 3);
	AddMilliseconds(rows, Max(counts[COUNT_MAX_US], counts[COUNT_US] / Max(counts[COUNT_ENDED], 1)));
	AddBigint(rows, counts[COUNT_BLOCKS_HIT]);
	AddBigint(rows, counts[COUNT_BLOCKS_READ]);
	AddBigint(rows, counts[COUNT_TEMP_BLOCKS] * BLCKSZ);
	AddBigint(rows, counts[COUNT_WAL_BYTES]);
}

Datum
pg_tsc_calls_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Periods periods = ReadPeriodsOfArguments(fcinfo, WITH_LATENCIES | BY_ROLE_AND_DATABASE);
	const Window *window = periods.window;
	uint32 count;
	const Calls *all = GroupCalls(window, periods.buckets, &count);
	Rows rows = BeginRows(fcinfo);

	MentionLongSteps(&periods, "whose calls all stand at their start");
	for (const Calls *calls = all; calls < all + count; calls++)
	{
		const StackNode *node = &window->store.nodes[calls->statement];

		BeginRow(&rows);
		AddPeriodsStart(&rows, &periods, calls->period);
		AddText(&rows, NameDatabase(node->database));
		AddText(&rows, NameRole(node->role));
		AddStatementIds(&rows, window, calls->statement);
		AddCount(&rows, calls->is_counted ? calls->counts[COUNT_ENDED] + calls->counts[COUNT_UNMEASURED] : NO_COUNT);
		if (calls->is_counted && calls->counts[COUNT_UNMEASURED] == 0)
			AddMeasuredColumns(&rows, calls);
		else
			AddNulls(&rows, MEASURED_COLUMNS);
		AddText(&rows, ImportNodeLabel(window, calls->statement));
		EndRow(&rows);
	}
	return (Datum) 0;
}

/* Adds a row for each doubling, from the first that has a count to the last. Returns whether there was any. */
static bool
AddHistogram(Rows *rows, const int64 *bins)
{
	int64 counts[DOUBLINGS] = {0};
	int64 all = 0;
	int64 seen = 0;

	for (int bin = 0; bin < LATENCY_BINS; bin++)
	{
		counts[bin / BINS_PER_DOUBLING] += bins[bin];
		all += bins[bin];
	}
	for (int i = 0; i < DOUBLINGS && seen < all; i++)
	{
		if ((seen += counts[i]) == 0)
			continue;
		AddMilliseconds(rows, StartOfBin((i + 1) * BINS_PER_DOUBLING));
		AddBigint(rows, counts[i]);
		AddNumeric(rows, 100 * (double) counts[i] / (double) all, 4);
		AddNumeric(rows, 100 * (double) seen / (double) all, 4);
		AddBar(rows, (double) counts[i] / (double) all);
		EndRow(rows);
	}
	return all > 0;
}

Datum
pg_tsc_latency_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	const Window *window;
	int64 bins[LATENCY_BINS];

	if (PG_ARGISNULL(0))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("\"id\" must not be NULL"),
			errhint("Give a statementid or a queryid from pg_tsc_calls()."));
	window = ReadWindowOfArguments(fcinfo, 1, WITH_LATENCIES);
	if (!SumLatencies(window, FindStatementsById(window, PG_GETARG_INT64(0)), bins))
		ereport(NOTICE, errmsg("the history lacks the latencies of some of this statement's calls in this window"),
			errhint("Try a more recent window, or one of whole hours."));
	else if (!AddHistogram(&rows, bins))
		ereport(NOTICE, errmsg("the history has no top-level call of this statement in this window"),
			errhint("pg_tsc_calls() lists those that you may see."));
	return (Datum) 0;
}

Datum
pg_tsc_slowest_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0, BY_ROLE_AND_DATABASE);
	const Groups *calls =
		GroupSlowCalls(window, PG_ARGISNULL(2) ? NULL : FindStatementsById(window, PG_GETARG_INT64(2)));
	Rows rows = BeginRows(fcinfo);

	for (uint32 i = 0; i < calls->count; i++)
	{
		const SlowCall *call = GetGroup(calls, i);

		BeginRow(&rows);
		AddValue(&rows, TimestampTzGetDatum(call->started));
		AddMilliseconds(&rows, call->us);
		AddValue(&rows, Int32GetDatum(call->pid));
		AddText(&rows, NameRole(window->store.nodes[call->statement].role));
		AddText(&rows, NameApplication(window, call->application, BY_APPLICATION));
		AddStatementIds(&rows, window, call->statement);
		AddText(&rows, DescribeCallsOutcome(call));
		AddText(&rows, DescribeSlowCall(window, call, LABEL_COLUMNS));
		AddText(&rows, ImportNodeLabel(window, call->statement));
		EndRow(&rows);
	}
	return (Datum) 0;
}
