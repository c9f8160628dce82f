/*
 * history.c
 *	  The SQL functions about the history as a whole.
 *
 * The history is the sampled activity of all backends, which a background worker keeps in shared memory. This file has
 * pg_tsc_history_info, the two functions of counters, pg_tsc_history_reset, pg_tsc_top and pg_tsc_report. The last two
 * read a Window, a private copy of the history between two times. A window is a tree of stack nodes, one for each call
 * path that was seen. functions.h explains the suffix of the C names.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "utils/builtins.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "functions/functions.h"
#include "history/file.h"
#include "hooks/hooks.h"
#include "output/report.h"
#include "shmem.h"

#define RESET_POLL_MS 2

SQL_FUNCTION(pg_tsc_history_info_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_counters_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_statement_counters_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_database_counters_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_reset_needs_1_2_reconnect_or_restart);

const char *
DescribeHistory(void)
{
	if (GetHistoryState() == NULL)
		return SharedElementCount() == 0 ? "no: it is not in shared_preload_libraries"
										 : "no: " HISTORY_MEMORY_SETTING " is 0";
	if (LOAD(GetHistoryState()->latch) == NULL)
		return "no: " WORKER_IS_ABSENT;
	return history_is_on ? "yes" : "not of this session: pg_tsc_instr.history is off";
}

/*
 * Copies the header of the history's store, and returns the time at which the history begins, or DT_NOEND if it is
 * empty. The store keeps time in steps, which start at round times and last up to an hour. The oldest step can
 * therefore start before the last reset, and in that case the time of the reset is returned.
 */
static TimestampTz
ReadStoreHeader(StoreHeader *header)
{
	const Store *store = GetSharedStore();
	TimestampTz oldest;
	uint32 seen;

	do
	{
		seen = BeginStoreRead();
		*header = *store->header;
		ReadBarrier();
		oldest = DT_NOEND;
		for (uint32 i = 0; i < header->used.steps; i++)
			oldest = Min(oldest, TimeOfBucket(store->steps[i].start));
	} while (!ReadWasStable(&GetHistoryState()->changes, seen));
	return oldest < header->reset_at && oldest + TimeOfBucket(BUCKETS_PER_HOUR) > header->reset_at ? header->reset_at
																								   : oldest;
}

/* Returns one row: how far back the history goes, how much memory it uses, and how punctually it is sampled. */
Datum
pg_tsc_history_info_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	StoreHeader header;
	TimestampTz oldest;

	BeginReadingHistory();
	oldest = ReadStoreHeader(&header);
	AddValue(&rows, TimestampTzGetDatum(header.reset_at));
	AddValueIf(&rows, oldest != DT_NOEND, TimestampTzGetDatum(oldest));
	AddBigint(&rows, header.samples);
	AddBigint(&rows, header.folds);
	AddBigint(&rows, (int64) history_memory_mb * 1024 * 1024);
	AddBigint(&rows, (int64) SizeOfBlock(header.used));
	AddNumeric(&rows, Milliseconds(LOAD(GetHistoryState()->period_us)), 1);
	AddNumeric(&rows, Milliseconds(LOAD(GetHistoryState()->late_us)), 1);
	AddNumeric(&rows, Milliseconds(LOAD(GetHistoryState()->most_late_us)), 1);
	EndRow(&rows);
	return (Datum) 0;
}

/* Adds a row of pg_tsc_history_counters, for a type of wait or, if "type" is NULL, for the counter's query id. */
static void
AddCounter(Rows *rows, const char *type, StatementCounter counter)
{
	AddText(rows, type);
	AddValueIf(rows, type == NULL, Int64GetDatum(counter.id));
	AddValue(rows, Float8GetDatum((double) counter.us / USECS_PER_SEC));
	AddValue(rows, Float8GetDatum(0)); /* inherited_seconds: every counter starts from 0 */
	EndRow(rows);
}

/* Returns copies of the counters that are in use. A set that keeps changing while we copy it is left out. */
static const StatementCounter *
CopyCounters(const CounterSet *sets, int *count)
{
	StatementCounter *counters = palloc(sizeof(StatementCounter) * COUNTER_SETS * COUNTERS_PER_SET);

	*count = 0;
	for (const CounterSet *shared = sets; shared < sets + COUNTER_SETS; shared++)
	{
		CounterSet copy;
		bool is_stable = CopyStable(&shared->changes, &copy, shared, sizeof(copy));

		for (int i = 0; i < COUNTERS_PER_SET && is_stable; i++)
			if (copy.counters[i].id != 0)
				counters[(*count)++] = copy.counters[i];
	}
	return counters;
}

/* Returns totals that only rise, for dashboards: one for each type of wait, and for each query id with a counter. */
Datum
pg_tsc_history_counters_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	const StatementCounter *counters;
	int count;

	BeginReadingHistory();
	for (WaitType type = 0; type < WAIT_TYPES; type++)
	{
		StatementCounter sum = {0};

		for (int i = 0; i < COUNTED_DATABASES; i++)
			sum.us += LOAD(GetHistoryState()->counters.by_database[i].us[type]);
		AddCounter(&rows, wait_type_names[type], sum);
	}
	counters = CopyCounters(GetHistoryState()->counters.by_query_id, &count);
	for (int i = 0; i < count; i++)
		AddCounter(&rows, NULL, counters[i]);
	return (Datum) 0;
}

/* Returns a total that only rises for each statementid with a counter. */
Datum
pg_tsc_statement_counters_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	const StatementCounter *counters;
	int count;

	BeginReadingHistory();
	counters = CopyCounters(GetHistoryState()->counters.by_statement_id, &count);
	for (int i = 0; i < count; i++)
	{
		AddBigint(&rows, counters[i].id);
		AddSeconds(&rows, (double) counters[i].us);
		EndRow(&rows);
	}
	return (Datum) 0;
}

/* Returns a jsonb object with the seconds of each type of wait. */
static Datum
WriteSecondsByType(const DatabaseCounters *counters)
{
	StringInfoData json;

	initStringInfo(&json);
	for (WaitType type = 0; type < WAIT_TYPES; type++)
		appendStringInfo(&json, "%c\"%s\": %.6f", type == 0 ? '{' : ',', wait_type_names[type],
			(double) LOAD(counters->us[type]) / USECS_PER_SEC);
	appendStringInfoChar(&json, '}');
	return DirectFunctionCall1(jsonb_in, CStringGetDatum(json.data));
}

/*
 * Returns totals that only rise, for each database that has had any work. Element 0 always gets a row: it has the work
 * outside any database, and that of the databases for which no element was free.
 */
Datum
pg_tsc_database_counters_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);

	BeginReadingHistory();
	for (int i = 0; i < COUNTED_DATABASES; i++)
	{
		const DatabaseCounters *counters = &GetHistoryState()->counters.by_database[i];
		Oid database = LOAD(counters->database);

		if (i > 0 && !OidIsValid(database))
			continue;
		AddText(&rows, NameDatabase(database));
		AddBigint(&rows, LOAD(counters->calls));
		AddBigint(&rows, LOAD(counters->errors));
		AddBigint(&rows, LOAD(counters->connections));
		AddValue(&rows, WriteSecondsByType(counters));
		EndRow(&rows);
	}
	return (Datum) 0;
}

/*
 * Waits until the worker has tried to save the history after a reset, or has stopped. The worker notices that a save
 * has ended only when it wakes, so we keep waking it.
 */
static ResetState
AwaitSavedReset(void)
{
	ResetState state;
	Latch *worker;

	while ((state = LOAD_ACQUIRE(GetHistoryState()->reset_state)) == RESET_SAVING &&
		(worker = LOAD(GetHistoryState()->latch)) != NULL)
	{
		SetLatch(worker);
		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, RESET_POLL_MS, PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	return state;
}

/*
 * Asks the history worker to empty the history, and waits until a restart could no longer bring it back. The request
 * stays in reset_wanted until the worker has emptied the store.
 */
Datum
pg_tsc_history_reset_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	TimestampTz now = GetCurrentTimestamp();
	ResetState state;

	RequireHistory();
	STORE(GetHistoryState()->reset_wanted, now);
	AskWorkerOrWarn();
	state = LOAD_ACQUIRE(GetHistoryState()->reset_wanted) == now ? RESET_SAVING : AwaitSavedReset();
	errno = LOAD(GetHistoryState()->reset_error);
	if (state == RESET_SAVING)
		ereport(WARNING, errmsg("the history will be reset when the background worker is back"),
			errhint("If the server restarts before then, reset the history again."));
	else if (state == RESET_FILE_REMOVED)
		ereport(WARNING, errcode_for_file_access(),
			errmsg("the history was reset, but could not be saved in \"%s\": %m", history_place.file),
			errdetail("The old file was removed, and pg_tsc_instr will try again to write a new one."));
	else if (state == RESET_IN_MEMORY_ONLY)
		ereport(ERROR, errcode_for_file_access(),
			errmsg("could not reset the history in \"%s\": %m", history_place.file),
			errdetail("The history in memory was reset, but a restart would bring the old one back."),
			errhint("Let the server write to that directory, and reset the history again."));
	PG_RETURN_TIMESTAMPTZ(now);
}

/*
 * pg_tsc_top: the top-level statements of a window, costliest first. The column "chiefly" shows a statement's top row,
 * which is the stack node with the most self time in the statement's subtree.
 */

SQL_FUNCTION(pg_tsc_top_needs_1_2_reconnect_or_restart);

/* Returns an array that gives, for each stack node, how many of its direct children are plans seen in the window. */
static uint32 *
CountPlans(const Window *window)
{
	const StackNode *nodes = window->store.nodes;
	uint32 *plans = palloc0(window->store.header->used.nodes * sizeof(uint32));

	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		if (nodes[node].kind == ROW_PLAN && nodes[node].parent != NO_STACK_NODE && IsInWindow(window, node))
			plans[nodes[node].parent]++;
	return plans;
}

/* Adds the row of pg_tsc_top for the statement whose stack node is "top". */
static void
AddStatement(Rows *rows, const Window *window, uint32 top, uint32 top_row, uint32 plans)
{
	int64 us = window->totals[top].total_us;

	BeginRow(rows);
	AddValueIf(rows, window->store.nodes[top].query_id != 0, Int64GetDatum(window->store.nodes[top].query_id));
	AddNumeric(rows, window->total_us > 0 ? 100.0 * (double) us / (double) window->total_us : 0, 1);
	AddValue(rows, Float8GetDatum(rint(Milliseconds(us)) / 1000));
	AddCount(rows, CountCalls(window, top));
	AddNumeric(rows, FindMeanUs(window, top) / 1000, 3);
	AddValueIf(rows, top >= FIXED_NODES, Int64GetDatum(plans));
	AddText(rows, DescribeTopRow(window, top, top_row, LABEL_COLUMNS));
	AddText(rows, ImportNodeLabel(window, top));
	EndRow(rows);
}

Datum
pg_tsc_top_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0, 0);
	const uint32 *top_rows = FindTopRows(window);
	const uint32 *plans = CountPlans(window);
	uint32 *roots = palloc(window->store.header->used.nodes * sizeof(uint32));
	uint32 count = ListRootNodes(window, roots);
	Rows rows = BeginRows(fcinfo);

	for (uint32 i = 0; i < count; i++)
		AddStatement(&rows, window, roots[i], top_rows[roots[i]], plans[roots[i]]);
	return (Datum) 0;
}

/*
 * pg_tsc_report: a window as one page of HTML.
 */

SQL_FUNCTION(pg_tsc_report_needs_1_2_reconnect_or_restart);

Datum
pg_tsc_report_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	TimestampTz since;
	TimestampTz until;
	StringInfoData html;

	GetWindowArguments(fcinfo, 0, &since, &until);
	BeginReadingHistory();
	initStringInfo(&html);
	WriteReport(&html, ReadWindow(since, until, REPORT_OPTIONS), since, until);
	PG_RETURN_TEXT_P(cstring_to_text_with_len(html.data, html.len));
}
