/*
 * history_causes.c
 *	  pg_tsc_blockers and pg_tsc_changes: who held the locks that others waited for, and what differs from before.
 *
 * history/lock_holders.c and history/changes.c do the work. functions.h explains the suffix of the C names.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "utils/timestamp.h"

#include "functions/functions.h"

SQL_FUNCTION(pg_tsc_blockers_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_changes_needs_1_3_reconnect_or_restart);

Datum
pg_tsc_blockers_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Groups *holders = GroupLockHolders(ReadWindowOfArguments(fcinfo, 0, BY_ROLE_AND_DATABASE));
	Rows rows = BeginRows(fcinfo);

	for (uint32 i = 0; i < holders->count; i++)
	{
		const LockHolder *holder = GetGroup(holders, i);
		const LockHold *hold = &holder->hold;

		BeginRow(&rows);
		AddValue(&rows, TimestampTzGetDatum(hold->first_seen));
		AddValue(&rows, TimestampTzGetDatum(hold->last_seen));
		AddSeconds(&rows, (double) hold->us);
		AddValueIf(&rows, hold->max_waiters > 0, Int32GetDatum(hold->max_waiters));
		AddText(&rows, holder->relation);
		AddText(&rows, NameLockMode(holder));
		AddValueIf(&rows, hold->pid != 0, Int32GetDatum(hold->pid));
		AddText(&rows, holder->role);
		AddText(&rows, holder->application);
		AddText(&rows, NameHolderState(holder));
		AddValueIf(&rows, hold->xact_start != 0, TimestampTzGetDatum(hold->xact_start));
		AddText(&rows, holder->query);
		EndRow(&rows);
	}
	return (Datum) 0;
}

static void
AddCalls(Rows *rows, double calls)
{
	AddValueIf(rows, !isnan(calls), Int64GetDatum(isnan(calls) ? 0 : llrint(calls)));
}

static void
AddChange(Rows *rows, const Window *window, const Change *change, const uint32 *top_rows)
{
	BeginRow(rows);
	AddStatementIds(rows, window, change->statement);
	AddValue(rows, Float8GetDatum(rint(change->added_us / 1000) / 1000));
	AddCalls(rows, change->calls_before);
	AddCalls(rows, change->calls);
	AddNumeric(rows, change->mean_before_us / 1000, 3);
	AddNumeric(rows, change->mean_us / 1000, 3);
	AddText(rows, DescribeChange(window, change, top_rows, 2 * LABEL_COLUMNS));
	AddText(rows, ImportNodeLabel(window, change->statement));
	EndRow(rows);
}

Datum
pg_tsc_changes_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	TimestampTz before_since;
	TimestampTz before_until;
	const Window *later;
	const Window *earlier;
	const uint32 *top_rows;
	const List *changes;
	const ListCell *lc;

	if (PG_ARGISNULL(0))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("\"since\" must not be NULL"),
			errhint("Give the time from which things were different, such as now() - interval '10 min'."));
	if (!PG_ARGISNULL(2) && !PG_ARGISNULL(3) && PG_GETARG_TIMESTAMPTZ(2) > PG_GETARG_TIMESTAMPTZ(3))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("\"before_since\" is later than \"before_until\""), errhint("Give the earlier time first."));
	GetWindowArguments(fcinfo, 2, &before_since, &before_until);
	later = ReadWindowOfArguments(fcinfo, 0, WITH_LATENCIES);
	if (later->first >= later->last)
		return (Datum) 0;
	if (before_until == DT_NOEND && before_since >= TimeOfBucket(later->first))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("\"before_since\" is not earlier than \"since\""),
			errhint("Give an earlier time, or \"before_until\" too."));
	earlier = ReadEarlierWindow(later, before_since, before_until);
	if (earlier->covered_us == 0)
		ereport(NOTICE, errmsg("the history has nothing in the earlier window to compare with"),
			errhint("pg_tsc_history_info() says how far back it goes."));
	changes = FindChanges(earlier, later);
	top_rows = FindTopRows(later);
	foreach (lc, changes)
		AddChange(&rows, later, lfirst(lc), top_rows);
	return (Datum) 0;
}
