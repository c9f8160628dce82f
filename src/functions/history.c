/*
 * history.c
 *	  The functions about the history as a whole, and the checks before any reading.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/timestamp.h"

#include "functions/history.h"
#include "functions/rows.h"
#include "history/store.h"
#include "hooks/follow.h"
#include "profile/open.h"
#include "report/view.h"
#include "shmem.h"

#define WORKER_IS_ABSENT "the sampler's background worker is not running"

SQL_FUNCTION(pg_tsc_history_info_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_counters_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_reset_needs_1_2_reconnect_or_restart);

static void
RequireHistory(void)
{
	NoteReader();
	if (GetStore() == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this server keeps no history"),
			SharedElementCount() == 0 ? errhint("Add pg_tsc_instr to shared_preload_libraries, and restart the server.")
									  : errhint("Set " HISTORY_MEMORY_SETTING " above 0, and restart the server."));
}

static void
AskWorkerOrWarn(void)
{
	(void) BeginReading();
	AskWorker();
	if (LOAD(GetStore()->latch) == NULL)
		ereport(WARNING, errmsg(WORKER_IS_ABSENT ", so nothing is added to the history"),
			errhint("It restarts by itself. If it does not, see the server's log."));
}

void
BeginReadingHistory(void)
{
	RequireHistory();
	AskWorkerOrWarn();
}

void
GetWindowArguments(FunctionCallInfo fcinfo, int first, TimestampTz *since, TimestampTz *until)
{
	*since = PG_ARGISNULL(first) ? DT_NOBEGIN : PG_GETARG_TIMESTAMPTZ(first);
	*until = PG_ARGISNULL(first + 1) ? DT_NOEND : PG_GETARG_TIMESTAMPTZ(first + 1);
	if (*since > *until)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("\"since\" is later than \"until\""),
			errhint("Give the earlier time first, or NULL for an open end."));
}

const Window *
ReadWindowOfArguments(FunctionCallInfo fcinfo, int first)
{
	TimestampTz since;
	TimestampTz until;

	GetWindowArguments(fcinfo, first, &since, &until);
	BeginReadingHistory();
	return ReadWindow(since, until);
}

const char *
DescribeHistory(void)
{
	if (GetStore() == NULL)
		return SharedElementCount() == 0 ? "no: it is not in shared_preload_libraries"
										 : "no: " HISTORY_MEMORY_SETTING " is 0";
	if (LOAD(GetStore()->latch) == NULL)
		return "no: " WORKER_IS_ABSENT;
	return history_is_on ? "yes" : "not of this session: pg_tsc_instr.history is off";
}

/* Returns DT_NOEND if there is no step. */
static TimestampTz
ReadCensus(Census *census)
{
	const Sums *sums = GetSharedSums();
	TimestampTz oldest;
	uint32 generation;

	do
	{
		generation = BeginReading();
		*census = *sums->census;
		__atomic_thread_fence(__ATOMIC_ACQUIRE);
		oldest = DT_NOEND;
		for (uint32 i = 0; i < census->used.steps; i++)
			oldest = Min(oldest, TimeOfBeat(sums->steps[i].start));
	} while (!ReadingWasGood(generation));
	return oldest < census->reset_at && oldest + TimeOfBeat(BEATS_PER_HOUR) > census->reset_at ? census->reset_at
																							   : oldest;
}

Datum
pg_tsc_history_info_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	Census census;
	TimestampTz oldest;

	BeginReadingHistory();
	oldest = ReadCensus(&census);
	AddValue(&rows, TimestampTzGetDatum(census.reset_at));
	AddValueIf(&rows, oldest != DT_NOEND, TimestampTzGetDatum(oldest));
	AddBigint(&rows, census.samples);
	AddBigint(&rows, census.folds);
	AddBigint(&rows, (int64) history_memory_mb * 1024 * 1024);
	AddBigint(&rows, (int64) SizeOfBlock(census.used));
	AddNumeric(&rows, Milliseconds(LOAD(GetStore()->period_us)), 1);
	AddNumeric(&rows, Milliseconds(LOAD(GetStore()->late_us)), 1);
	AddNumeric(&rows, Milliseconds(LOAD(GetStore()->most_late_us)), 1);
	EndRow(&rows);
	return (Datum) 0;
}

static void
AddCounter(Rows *rows, const char *type, Meter meter)
{
	AddText(rows, type);
	AddValueIf(rows, type == NULL, Int64GetDatum(meter.query_id));
	AddValue(rows, Float8GetDatum((double) meter.us / USECS_PER_SEC));
	AddValue(rows, Float8GetDatum((double) meter.inherited_us / USECS_PER_SEC));
	EndRow(rows);
}

Datum
pg_tsc_history_counters_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	Meter copy[METERS_PER_SET];

	BeginReadingHistory();
	for (WaitType type = 0; type < WAIT_TYPES; type++)
		AddCounter(&rows, wait_type_names[type], (Meter){.us = LOAD(GetStore()->meters.by_type[type])});
	for (int set = 0; set < METER_SETS; set++)
	{
		ReadMeters(GetStore()->meters.by_statement[set], copy);
		for (int i = 0; i < METERS_PER_SET; i++)
			if (copy[i].query_id != 0)
				AddCounter(&rows, NULL, copy[i]);
	}
	return (Datum) 0;
}

Datum
pg_tsc_history_reset_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	TimestampTz now = GetCurrentTimestamp();

	RequireHistory();
	STORE(GetStore()->reset_wanted, now);
	AskWorkerOrWarn();
	if (LOAD(GetStore()->reset_wanted) == now)
		ereport(WARNING, errmsg("the history will be reset when the background worker is back"));
	PG_RETURN_TIMESTAMPTZ(now);
}
