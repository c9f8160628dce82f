/*
 * activity.c
 *	  pg_tsc_activity: where each running statement is, and where most of its time has gone.
 */
#include "postgres.h"

#include "compat.h"

#include "profile/open.h"
#include "functions/rows.h"
#include "profile/session.h"
#include "report/notes.h"
#include "report/text.h"
#include "sampler/blockers.h"
#include "watch/watcher.h"

/* A node's label may be a whole statement. */
#define MAX_NODE_TEXT 200

/* The upgrade script to 1.1.0 says why the names are so long. */
SQL_FUNCTION(pg_tsc_activity_needs_1_1_reconnect_or_restart);

static void
AddNode(Rows *rows, const Line *line)
{
	StringInfoData label;

	initStringInfo(&label);
	AppendLabel(&label, line->label, line->kind, MAX_NODE_TEXT, MAX_NODE_TEXT);
	AddText(rows, label.data);
}

static void
AddStatement(Rows *rows, const Sighting *sighting)
{
	const View *view = BuildView(sighting->record, MaySeeRole);
	const Line *top = &view->lines[0];
	const Line *costliest = top;

	for (int32 i = 1; i < view->count; i++)
		if (view->lines[i].share_us > costliest->share_us)
			costliest = &view->lines[i];

	AddNumeric(rows, Milliseconds(top->total_us), 1);
	AddNode(rows, &view->lines[view->innermost]);
	if (sighting->blocker != NO_BLOCKER)
		AddText(rows,
			psprintf(
				"%s" NOTE_SEPARATOR "blocked by %s", WaitName(sighting->wait_event), BlockerName(sighting->blocker)));
	else
		AddText(rows, sighting->wait_event ? WaitName(sighting->wait_event) : NULL);
	AddNode(rows, costliest);
	AddNumeric(rows, PercentOfAll(view, costliest), 1);
	AddText(rows, top->label);
}

/* Returns whether the backend still had something to show. */
static bool
AddBackend(Rows *rows, int pid)
{
	Sighting sighting;

	BeginRow(rows);
	sighting = WatchBackend(pid);
	if (sighting.finding == FOUND_NO_BACKEND || sighting.finding == FOUND_NO_STATEMENT)
	{
		ClearRow(rows);
		return false;
	}

	AddValue(rows, Int32GetDatum(pid));
	if (sighting.finding == FOUND_STATEMENT)
		AddStatement(rows, &sighting);
	else
	{
		AddNulls(rows, 5);
		AddText(rows, sighting.finding == FOUND_NO_RIGHTS ? HIDDEN_LABEL : NULL);
	}
	EndRow(rows);
	return true;
}

Datum
pg_tsc_activity_needs_1_1_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	bool found = false;
	Rows rows;
	List *pids;

	NoteReader();
	RequireWatchableServer();
	rows = BeginRows(fcinfo);
	pids = ListBusyBackends();
	for (int i = 0; i < list_length(pids); i++)
		found |= AddBackend(&rows, list_nth_int(pids, i));

	if (!found)
		ereport(NOTICE, errmsg("no other backend is running a profiled statement"),
			errhint("To watch more than EXPLAIN ANALYZE, a session needs " PROFILE_SETTING " = 'all'."));
	return (Datum) 0;
}
