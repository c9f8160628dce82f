/*
 * profile.c
 *	  The SQL functions that show the profile of one statement, and pg_tsc_activity.
 *
 * pg_tsc_profile is for people, pg_tsc_profile_nodes for programs, pg_tsc_profile_json for plan viewers, and
 * pg_tsc_stacks for flame graphs. Each takes a pid: NULL means this session's last profile, and any other value the
 * statement that the backend with that pid is running now. The profile is a Record, a tree of rows with their times,
 * and is shown through a View, which has those rows as an array of lines with totals.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/builtins.h"

#include "functions/functions.h"
#include "profile/profile.h"
#include "sampler/sampler.h"

/* functions.h explains the suffix of these names. */
SQL_FUNCTION(pg_tsc_profile_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_profile_nodes_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_stacks_needs_1_1_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_profile_json_needs_1_2_reconnect_or_restart);

/* Returns the hint for a session that has no profile, according to its settings. */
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

/* Sends a notice that says why ReadBackendProfile found no profile. */
static void
ReportNoProfile(ReadResult result, int pid)
{
	if (result == FOUND_NO_BACKEND)
		ereport(NOTICE, errmsg("no backend has pid %d", pid), errhint("pg_tsc_activity() lists those to watch."));
	else if (result == FOUND_NO_RIGHTS)
		ereport(NOTICE, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("permission denied to watch backend %d", pid),
			errdetail("Watching needs the privileges of pg_read_all_stats, or those of both that session's role "
					  "and its current one."));
	else if (result == FOUND_UNSTABLE_SLOT)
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

/*
 * Returns the profile that the pid argument asks for, and fills in *found. If there is no profile, sends a notice that
 * says why, and returns an empty view.
 */
static const View *
FindProfile(FunctionCallInfo fcinfo, BackendProfile *found)
{
	static const View nothing = {.innermost = NO_LINE};

	MarkStatementAsReader();
	if (PG_ARGISNULL(0))
	{
		*found = (BackendProfile){.record = GetLastRecord()};
		if (found->record == NULL)
			ereport(NOTICE, errmsg("this session has no profile"), errhint("%s", HowToGetProfile()));
		else if (later_statements == LATER_UNPROFILED)
			ereport(NOTICE, errmsg("this profile is of an earlier statement"),
				errdetail("A later one was not profiled, ran no plan, or failed before it was planned."));
	}
	else
	{
		RequireProfileSlots();
		*found = ReadBackendProfile(PG_GETARG_INT32(0));
		if (found->record == NULL)
			ReportNoProfile(found->result, PG_GETARG_INT32(0));
	}
	return found->record ? BuildView(found->record, true) : &nothing;
}

/* Gathers what the notes say about the present: the current wait, and who blocks the backend. */
static NoteContext
FindNoteContext(FunctionCallInfo fcinfo, const BackendProfile *found)
{
	const char *blockers = found->is_blocked ? ListBlockers(PG_GETARG_INT32(0)) : NULL;

	return (NoteContext){session_timezone, found->wait_event, blockers};
}

Datum
pg_tsc_profile_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	BackendProfile found;
	const View *view = ShortenView(FindProfile(fcinfo, &found), PG_INT32_MAX);
	NoteContext note_context = FindNoteContext(fcinfo, &found);
	const TableRow *table = LayOutTable(view, &note_context, true);
	Rows rows = BeginRows(fcinfo);

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

		BeginRow(&rows);
		AddText(&rows, table[i].node);
		AddNumeric(&rows, PercentOfAll(view, line), 1);
		AddFigure(&rows, SelfFigure(line));
		AddFigure(&rows, TotalFigure(line));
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
	BackendProfile found;
	const View *view = FindProfile(fcinfo, &found);
	Rows rows = BeginRows(fcinfo);

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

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
	BackendProfile found;
	const View *view = FindProfile(fcinfo, &found);
	NoteContext note_context = FindNoteContext(fcinfo, &found);

	if (view->count == 0)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(ExportText(FormatJsonProfile(view, &note_context, MAX_LABEL_BYTES))));
}

Datum
pg_tsc_stacks_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	BackendProfile found;
	const View *view = FindProfile(fcinfo, &found);
	Rows rows = BeginTextRows(fcinfo);

	FoldStacks(view, AddTextRow, &rows);
	return (Datum) 0;
}

/*
 * pg_tsc_activity: where each running statement is, and where most of its time has gone.
 */

/* Labels are cut to this length, because a label may be the whole text of a statement. */
#define MAX_NODE_TEXT 200

SQL_FUNCTION(pg_tsc_activity_needs_1_1_reconnect_or_restart);

static void
AddNode(Rows *rows, const ViewLine *line)
{
	StringInfoData label;

	initStringInfo(&label);
	AppendLabel(&label, line->label, line->kind, MAX_NODE_TEXT, MAX_NODE_TEXT);
	AddText(rows, label.data);
}

/* Adds the columns of pg_tsc_activity that follow the pid. */
static void
AddStatement(Rows *rows, const BackendProfile *found)
{
	const View *view = BuildView(found->record, true);
	const ViewLine *top = &view->lines[0];
	const ViewLine *costliest = top;

	for (int32 i = 1; i < view->count; i++)
		if (view->lines[i].share_us > costliest->share_us)
			costliest = &view->lines[i];

	AddNumeric(rows, Milliseconds(top->total_us), 1);
	AddNode(rows, &view->lines[view->innermost]);
	if (found->blocker != NO_BLOCKER)
		AddText(rows,
			psprintf("%s" NOTE_SEPARATOR "blocked by %s", WaitName(found->wait_event), BlockerName(found->blocker)));
	else
		AddText(rows, found->wait_event ? WaitName(found->wait_event) : NULL);
	AddNode(rows, costliest);
	AddNumeric(rows, PercentOfAll(view, costliest), 1);
	AddText(rows, top->label);
}

/* Adds a backend's row, unless the backend or its statement has ended since it was listed. Returns whether it did. */
static bool
AddBackend(Rows *rows, int pid)
{
	BackendProfile found;

	BeginRow(rows);
	found = ReadBackendProfile(pid);
	if (found.result == FOUND_NO_BACKEND || found.result == FOUND_NO_STATEMENT)
	{
		ClearRow(rows);
		return false;
	}

	AddValue(rows, Int32GetDatum(pid));
	if (found.result == FOUND_STATEMENT)
		AddStatement(rows, &found);
	else
	{
		AddNulls(rows, 5);
		AddText(rows, found.result == FOUND_NO_RIGHTS ? HIDDEN_LABEL : NULL);
	}
	EndRow(rows);
	return true;
}

Datum
pg_tsc_activity_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	bool found_any = false;
	Rows rows;
	List *pids;

	MarkStatementAsReader();
	RequireProfileSlots();
	rows = BeginRows(fcinfo);
	pids = ListBusyBackends();
	for (int i = 0; i < list_length(pids); i++)
		found_any |= AddBackend(&rows, list_nth_int(pids, i));

	if (!found_any)
		ereport(NOTICE, errmsg("no other backend is running a profiled statement"),
			errhint("To watch more than EXPLAIN ANALYZE, a session needs " PROFILE_SETTING " = 'all'."));
	return (Datum) 0;
}
