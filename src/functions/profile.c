/*
 * profile.c
 *	  pg_tsc_profile, pg_tsc_profile_nodes and pg_tsc_stacks: one profile, for people, programs and flame graphs.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/fmgrprotos.h"
#include "utils/json.h"

#include "timing/mode.h"
#include "profile/open.h"
#include "functions/rows.h"
#include "profile/session.h"
#include "report/stacks.h"
#include "report/table.h"
#include "report/text.h"
#include "watch/watcher.h"

/* The upgrade script to 1.1.0 says why the names are so long. */
SQL_FUNCTION(pg_tsc_profile_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_profile_nodes_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_stacks_needs_1_1_reconnect_or_restart);

static const char *const kind_names[] = {
	[ROW_STATEMENT] = "statement",
	[ROW_PLANNING] = "planning",
	[ROW_NODE] = "node",
	[ROW_TRIGGER] = "trigger",
	[ROW_JIT] = "jit",
	[ROW_OTHER] = "other",
};

static const char *
HowToGetProfile(void)
{
	if (timing_mode == MODE_OFF)
		return "Nothing is profiled while " MODE_SETTING " is off. SET " MODE_SETTING " = auto.";
	if (profile_scope == PROFILE_OFF)
		return "SET " PROFILE_SETTING " = explain to profile EXPLAIN ANALYZE, or = 'all' for every statement.";
	if (profile_scope == PROFILE_EXPLAIN)
		return "Run EXPLAIN ANALYZE first, or SET " PROFILE_SETTING " = 'all' to profile every statement.";
	return "Run a statement first. With " PROFILE_SETTING " = 'all', each one that runs a plan is profiled.";
}

static void
SayWhyNot(Finding finding, int pid)
{
	if (finding == FOUND_NO_BACKEND)
		ereport(NOTICE, errmsg("no backend has pid %d", pid), errhint("pg_tsc_activity() lists those to watch."));
	else if (finding == FOUND_NO_RIGHTS)
		ereport(NOTICE, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("permission denied to watch backend %d", pid),
			errdetail("Watching needs the privileges of pg_read_all_stats, or those of both that session's role "
					  "and its current one."));
	else if (finding == FOUND_NO_PAUSE)
		ereport(
			NOTICE, errmsg("the profile of backend %d kept changing while it was read", pid), errhint("Try again."));
	else
		ereport(NOTICE, errmsg("backend %d is not running a profiled statement", pid),
			errhint("To watch more than EXPLAIN ANALYZE, that session needs " PROFILE_SETTING " = 'all' "
					"before its statement starts."));
}

/* Finds the profile that the argument asks for. If there is none, says why and returns an empty view. */
static const View *
FindProfile(FunctionCallInfo fcinfo, Sighting *sighting)
{
	static const View nothing = {.innermost = NO_LINE};

	NoteReader();
	if (PG_ARGISNULL(0))
	{
		*sighting = (Sighting){.record = GetLastRecord()};
		if (sighting->record == NULL)
			ereport(NOTICE, errmsg("this session has no profile"), errhint("%s", HowToGetProfile()));
	}
	else
	{
		BeginWatching();
		*sighting = WatchBackend(PG_GETARG_INT32(0));
		if (sighting->record == NULL)
			SayWhyNot(sighting->finding, PG_GETARG_INT32(0));
	}
	return sighting->record ? BuildView(sighting->record, MaySeeRole) : &nothing;
}

static void
AddTime(Rows *rows, int64 us)
{
	AddNumeric(rows, Milliseconds(us), 3);
}

static void
AddCount(Rows *rows, int64 count)
{
	AddValueIf(rows, count != NO_COUNT, Int64GetDatum(count));
}

static void
AddWaits(Rows *rows, const Line *line)
{
	StringInfoData json;

	if (!line->has_waits)
	{
		AddNulls(rows, 1);
		return;
	}
	initStringInfo(&json);
	appendStringInfoChar(&json, '{');
	for (int i = 0; i < line->wait_count; i++)
	{
		appendStringInfoString(&json, i > 0 ? ", " : "");
		escape_json(&json, WaitName(line->waits[i].event));
		appendStringInfo(&json, ": %.3f", Milliseconds(line->waits[i].us));
	}
	appendStringInfoChar(&json, '}');
	AddValue(rows, DirectFunctionCall1(jsonb_in, CStringGetDatum(json.data)));
}

Datum
pg_tsc_profile_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = FindProfile(fcinfo, &sighting);
	const char *blockers = sighting.is_blocked ? ListBlockers(PG_GETARG_INT32(0)) : NULL;
	const TableRow *table = LayOutTable(view, &(Circumstances){session_timezone, sighting.wait_event, blockers});
	Rows rows = BeginRows(fcinfo);

	for (int32 i = 0; i < view->count; i++)
	{
		const Line *line = &view->lines[i];

		BeginRow(&rows);
		AddText(&rows, table[i].node);
		AddNumeric(&rows, PercentOfAll(view, line), 1);
		AddTime(&rows, line->self_us);
		AddTime(&rows, line->total_us);
		AddCount(&rows, line->loops);
		AddCount(&rows, line->rows);
		AddText(&rows, table[i].note[0] != '\0' ? table[i].note : NULL);
		EndRow(&rows);
	}
	return (Datum) 0;
}

Datum
pg_tsc_profile_nodes_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = FindProfile(fcinfo, &sighting);
	Rows rows = BeginRows(fcinfo);

	for (int32 i = 0; i < view->count; i++)
	{
		const Line *line = &view->lines[i];

		BeginRow(&rows);
		AddValue(&rows, Int32GetDatum(i + 1));
		AddValueIf(&rows, line->parent != NO_LINE, Int32GetDatum(line->parent + 1));
		AddText(&rows, kind_names[line->kind]);
		AddText(&rows, line->label);
		AddValueIf(&rows, OidIsValid(line->relation), ObjectIdGetDatum(line->relation));
		AddTime(&rows, line->self_us);
		AddTime(&rows, line->total_us);
		AddTime(&rows, line->error_us);
		AddCount(&rows, line->loops);
		AddCount(&rows, line->rows);
		AddCount(&rows, line->planned_rows);
		AddWaits(&rows, line);
		AddValue(&rows, BoolGetDatum(line->is_active));
		EndRow(&rows);
	}
	return (Datum) 0;
}

static void
AddStack(const char *stack, void *rows)
{
	AddText(rows, stack);
	EndRow(rows);
}

Datum
pg_tsc_stacks_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = FindProfile(fcinfo, &sighting);
	Rows rows = BeginTextRows(fcinfo);

	FoldStacks(view, AddStack, &rows);
	return (Datum) 0;
}
