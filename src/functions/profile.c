/*
 * profile.c
 *	  pg_tsc_profile and its kin: one profile, for people, programs, plan viewers and flame graphs.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/builtins.h"

#include "timing/mode.h"
#include "profile/open.h"
#include "functions/rows.h"
#include "profile/session.h"
#include "report/json.h"
#include "report/shorten.h"
#include "report/stacks.h"
#include "report/table.h"
#include "report/text.h"
#include "watch/watcher.h"

/* The upgrade script to 1.1.0 says why the names are so long. */
SQL_FUNCTION(pg_tsc_profile_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_profile_nodes_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_stacks_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_profile_json_needs_1_2_reconnect_or_restart);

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
	else if (IsIdle(pid))
		ereport(NOTICE, errmsg("backend %d is idle", pid),
			errhint("Only its own session can read the profile of a statement that has ended."));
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
		else if (sequel == SEQUEL_PASSED_OVER)
			ereport(NOTICE, errmsg("this profile is of an earlier statement"),
				errdetail("A later one was not profiled, ran no plan, or failed before it was planned."));
	}
	else
	{
		RequireWatchableServer();
		*sighting = WatchBackend(PG_GETARG_INT32(0));
		if (sighting->record == NULL)
			SayWhyNot(sighting->finding, PG_GETARG_INT32(0));
	}
	return sighting->record ? BuildView(sighting->record, MaySeeRole) : &nothing;
}

static Circumstances
FindCircumstances(FunctionCallInfo fcinfo, const Sighting *sighting)
{
	const char *blockers = sighting->is_blocked ? ListBlockers(PG_GETARG_INT32(0)) : NULL;

	return (Circumstances){session_timezone, sighting->wait_event, blockers};
}

Datum
pg_tsc_profile_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = ShortenView(FindProfile(fcinfo, &sighting), PG_INT32_MAX);
	Circumstances circumstances = FindCircumstances(fcinfo, &sighting);
	const TableRow *table = LayOutTable(view, &circumstances);
	Rows rows = BeginRows(fcinfo);

	for (int32 i = 0; i < view->count; i++)
	{
		const Line *line = &view->lines[i];

		BeginRow(&rows);
		AddText(&rows, table[i].node);
		AddNumeric(&rows, PercentOfAll(view, line), 1);
		AddMilliseconds(&rows, line->self_us);
		AddMilliseconds(&rows, line->total_us);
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
		AddText(&rows, KindName(line->kind));
		AddText(&rows, line->label);
		AddValueIf(&rows, OidIsValid(line->relation), ObjectIdGetDatum(line->relation));
		AddMilliseconds(&rows, line->self_us);
		AddMilliseconds(&rows, line->total_us);
		AddMilliseconds(&rows, line->error_us);
		AddCount(&rows, line->loops);
		AddCount(&rows, line->rows);
		AddCount(&rows, line->planned_rows);
		AddWaits(&rows, line);
		AddValue(&rows, BoolGetDatum(line->is_active));
		EndRow(&rows);
	}
	return (Datum) 0;
}

Datum
pg_tsc_profile_json_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = FindProfile(fcinfo, &sighting);
	Circumstances circumstances = FindCircumstances(fcinfo, &sighting);

	if (view->count == 0)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(FormatJsonProfile(view, &circumstances, MAX_LABEL_BYTES)));
}

Datum
pg_tsc_stacks_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Sighting sighting;
	const View *view = FindProfile(fcinfo, &sighting);
	Rows rows = BeginTextRows(fcinfo);

	FoldStacks(view, AddTextRow, &rows);
	return (Datum) 0;
}
