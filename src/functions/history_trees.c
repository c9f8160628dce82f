/*
 * history_trees.c
 *	  pg_tsc_history and its kin: the trees of a window, for people, programs and flame graphs.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "functions/functions.h"
#include "history/window.h"
#include "output/output.h"

SQL_FUNCTION(pg_tsc_history_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_nodes_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_stacks_needs_1_2_reconnect_or_restart);

/* What is being returned. */
typedef struct Output
{
	Rows rows;
	const WindowTree *tree;
	int64 total_us; /* of all its trees */
	int32 lines;	/* so far */
} Output;

typedef void (*TreeWriter)(Output *output, const View *view);

/* A statement within itself is shown once. */
static bool
IsOutermostWithId(const Window *window, uint32 node, int64 id)
{
	const StackNode *nodes = window->store.nodes;

	if (nodes[node].parent == NO_STACK_NODE || id == 0 || nodes[node].kind != ROW_STATEMENT || nodes[node].id != id ||
		!IsInWindow(window, node))
		return false;
	while ((node = nodes[node].parent) != NO_STACK_NODE)
		if (nodes[node].kind == ROW_STATEMENT && nodes[node].id == id)
			return false;
	return true;
}

/* Takes 0 for the top statements that have no id. Inner statements come after the top ones. */
static List *
ListStatements(const WindowTree *tree, bool is_any, int64 id)
{
	const Window *window = tree->window;
	List *nodes = NIL;

	for (uint32 i = 0; i < tree->top_count; i++)
		if (is_any || window->store.nodes[tree->tops[i]].id == id)
			nodes = lappend_int(nodes, (int) tree->tops[i]);
	for (uint32 node = 0; !is_any && node < window->store.header->used.nodes; node++)
		if (IsOutermostWithId(window, node, id))
			nodes = lappend_int(nodes, (int) node);
	return nodes;
}

/* Returns whether there was any. */
static bool
WriteTrees(const Window *window, Rows rows, bool is_any, int64 id, TreeWriter write)
{
	Output output = {rows, BuildWindowTree(window)};
	const List *nodes = ListStatements(output.tree, is_any, id);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr tree", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const ListCell *lc;

	foreach (lc, nodes)
		output.total_us += window->totals[lfirst_int(lc)].total_us;
	foreach (lc, nodes)
	{
		write(&output, ViewTree(output.tree, lfirst_int(lc)));
		MemoryContextReset(scratch);
		output.rows.scratch = NULL;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return nodes != NIL;
}

static void
WriteTable(Output *output, const View *whole)
{
	const View *view = ShortenView(whole, PG_INT32_MAX);
	const TableRow *table = LayOutTable(view, &(NoteContext){session_timezone});
	Rows *rows = &output->rows;

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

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
AddIds(Rows *rows, const StackNode *nodes, uint32 node)
{
	int64 plan_id = 0;

	for (; nodes[node].kind != ROW_STATEMENT && nodes[node].parent != NO_STACK_NODE; node = nodes[node].parent)
		plan_id = nodes[node].kind == ROW_PLAN ? nodes[node].id : plan_id;
	AddValueIf(rows, nodes[node].id != 0, Int64GetDatum(nodes[node].id));
	AddValueIf(rows, plan_id != 0, Int64GetDatum(plan_id));
}

/* A blocker's role is not that of its row. */
static Oid
FindRole(const StackNode *nodes, uint32 node)
{
	while (nodes[node].kind != ROW_STATEMENT && nodes[node].kind != ROW_FUNCTION && nodes[node].parent != NO_STACK_NODE)
		node = nodes[node].parent;
	return nodes[node].role;
}

static void
WriteNodes(Output *output, const View *view)
{
	const Window *window = output->tree->window;
	const StackNode *nodes = window->store.nodes;
	uint32 top = NodeOfLine(&view->lines[0]);
	Rows *rows = &output->rows;

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];
		uint32 node = NodeOfLine(line) != NO_STACK_NODE ? NodeOfLine(line) : top;

		BeginRow(rows);
		AddValue(rows, Int32GetDatum(output->lines + i + 1));
		AddValueIf(rows, line->parent != NO_LINE, Int32GetDatum(output->lines + line->parent + 1));
		AddValueIf(rows, OidIsValid(nodes[top].database), ObjectIdGetDatum(nodes[top].database));
		AddValueIf(rows, OidIsValid(FindRole(nodes, node)), ObjectIdGetDatum(FindRole(nodes, node)));
		AddIds(rows, nodes, node);
		AddText(rows, KindName(line->kind));
		AddText(rows, line->label);
		AddMilliseconds(rows, line->self_us);
		AddMilliseconds(rows, line->total_us);
		AddMilliseconds(rows, line->error_us);
		AddCount(rows, line->loops);
		AddWaits(rows, line);
		AddValue(rows, TimestampTzGetDatum(FirstSeen(window, node)));
		AddValue(rows, TimestampTzGetDatum(LastSeen(window, node)));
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
