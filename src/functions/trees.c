/*
 * trees.c
 *	  pg_tsc_history and its kin: the trees of a window, for people, programs and flame graphs.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "functions/history.h"
#include "functions/rows.h"
#include "history/tree.h"
#include "report/shorten.h"
#include "report/stacks.h"
#include "report/table.h"

SQL_FUNCTION(pg_tsc_history_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_nodes_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_stacks_needs_1_2_reconnect_or_restart);

/* What is being returned. */
typedef struct Output
{
	Rows rows;
	const Forest *forest;
	int64 total_us; /* of all its trees */
	int32 lines;	/* so far */
} Output;

typedef void (*TreeWriter)(Output *output, const View *view);

/* A statement within itself is shown once. */
static bool
IsOutermostWithId(const Window *window, uint32 name, int64 id)
{
	const NameEntry *names = window->sums.names;

	if (names[name].parent == NO_NAME || id == 0 || names[name].kind != ROW_STATEMENT || names[name].id != id ||
		!IsInWindow(window, name))
		return false;
	while ((name = names[name].parent) != NO_NAME)
		if (names[name].kind == ROW_STATEMENT && names[name].id == id)
			return false;
	return true;
}

/* Takes 0 for the top statements that have no id. Inner statements come after the top ones. */
static List *
ListStatements(const Forest *forest, bool is_any, int64 id)
{
	const Window *window = forest->window;
	List *names = NIL;

	for (uint32 i = 0; i < forest->top_count; i++)
		if (is_any || window->sums.names[forest->tops[i]].id == id)
			names = lappend_int(names, (int) forest->tops[i]);
	for (uint32 name = 0; !is_any && name < window->sums.census->used.names; name++)
		if (IsOutermostWithId(window, name, id))
			names = lappend_int(names, (int) name);
	return names;
}

/* Returns whether there was any. */
static bool
WriteTrees(const Window *window, Rows rows, bool is_any, int64 id, TreeWriter write)
{
	Output output = {rows, PlantForest(window)};
	const List *names = ListStatements(output.forest, is_any, id);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr tree", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const ListCell *lc;

	foreach (lc, names)
		output.total_us += window->totals[lfirst_int(lc)].total_us;
	foreach (lc, names)
	{
		write(&output, ViewTree(output.forest, lfirst_int(lc)));
		MemoryContextReset(scratch);
		output.rows.scratch = NULL;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return names != NIL;
}

static void
WriteTable(Output *output, const View *whole)
{
	const View *view = ShortenView(whole, PG_INT32_MAX);
	const TableRow *table = LayOutTable(view, &(Circumstances){session_timezone});
	Rows *rows = &output->rows;

	for (int32 i = 0; i < view->count; i++)
	{
		const Line *line = &view->lines[i];

		BeginRow(rows);
		AddText(rows, table[i].node);
		AddNumeric(rows, output->total_us > 0 ? 100 * line->share_us / (double) output->total_us : 0, 1);
		AddMilliseconds(rows, line->self_us);
		AddMilliseconds(rows, line->total_us);
		AddCount(rows, line->loops);
		AddText(rows, table[i].note[0] != '\0' ? table[i].note : NULL);
		EndRow(rows);
	}
}

Datum
pg_tsc_history_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 1);

	if (!WriteTrees(window, BeginRows(fcinfo), false, PG_ARGISNULL(0) ? 0 : PG_GETARG_INT64(0), WriteTable))
		ereport(NOTICE, errmsg("the history has nothing of this statement in this window"),
			errhint("pg_tsc_top() lists those that you may see."));
	return (Datum) 0;
}

/* Adds the ids of the statement that a name is part of, and of that statement's plan. */
static void
AddIds(Rows *rows, const NameEntry *names, uint32 name)
{
	int64 plan_id = 0;

	for (; names[name].kind != ROW_STATEMENT && names[name].parent != NO_NAME; name = names[name].parent)
		plan_id = names[name].kind == ROW_PLAN ? names[name].id : plan_id;
	AddValueIf(rows, names[name].id != 0, Int64GetDatum(names[name].id));
	AddValueIf(rows, plan_id != 0, Int64GetDatum(plan_id));
}

/* A blocker's role is not that of its row. */
static Oid
FindRole(const NameEntry *names, uint32 name)
{
	while (names[name].kind != ROW_STATEMENT && names[name].kind != ROW_FUNCTION && names[name].parent != NO_NAME)
		name = names[name].parent;
	return names[name].role;
}

static void
WriteNodes(Output *output, const View *view)
{
	const Window *window = output->forest->window;
	const NameEntry *names = window->sums.names;
	uint32 top = NameOfLine(&view->lines[0]);
	Rows *rows = &output->rows;

	for (int32 i = 0; i < view->count; i++)
	{
		const Line *line = &view->lines[i];
		uint32 name = NameOfLine(line) != NO_NAME ? NameOfLine(line) : top;

		BeginRow(rows);
		AddValue(rows, Int32GetDatum(output->lines + i + 1));
		AddValueIf(rows, line->parent != NO_LINE, Int32GetDatum(output->lines + line->parent + 1));
		AddValueIf(rows, OidIsValid(names[top].database), ObjectIdGetDatum(names[top].database));
		AddValueIf(rows, OidIsValid(FindRole(names, name)), ObjectIdGetDatum(FindRole(names, name)));
		AddIds(rows, names, name);
		AddText(rows, KindName(line->kind));
		AddText(rows, line->label);
		AddMilliseconds(rows, line->self_us);
		AddMilliseconds(rows, line->total_us);
		AddMilliseconds(rows, line->error_us);
		AddCount(rows, line->loops);
		AddWaits(rows, line);
		AddValue(rows, TimestampTzGetDatum(FirstSeen(window, name)));
		AddValue(rows, TimestampTzGetDatum(LastSeen(window, name)));
		EndRow(rows);
	}
	output->lines += view->count;
}

Datum
pg_tsc_history_nodes_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0);

	WriteTrees(window, BeginRows(fcinfo), true, 0, WriteNodes);
	return (Datum) 0;
}

static void
WriteStacks(Output *output, const View *view)
{
	FoldStacks(view, AddTextRow, &output->rows);
}

Datum
pg_tsc_history_stacks_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0);

	WriteTrees(window, BeginTextRows(fcinfo), PG_ARGISNULL(2), PG_ARGISNULL(2) ? 0 : PG_GETARG_INT64(2), WriteStacks);
	return (Datum) 0;
}
