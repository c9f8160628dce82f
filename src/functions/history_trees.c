/*
 * history_trees.c
 *	  pg_tsc_history, pg_tsc_history_nodes and pg_tsc_history_stacks: where the time of statements went.
 *
 * The three functions show the same data as a table for people, as rows for programs, and as folded stacks for flame
 * graphs. Each reads a Window, which is the history between two times. A window is a tree of stack nodes, one for each
 * call path that was seen. WriteTrees makes a View of each wanted statement's subtree, and passes it to a TreeWriter
 * that adds the rows. functions.h explains the suffix of the C names.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "functions/functions.h"

SQL_FUNCTION(pg_tsc_history_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_nodes_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_history_stacks_needs_1_2_reconnect_or_restart);

/* The result of one call, which may consist of several trees. */
typedef struct Output
{
	Rows rows;
	const WindowTree *tree;
	int64 total_us; /* of all the trees that are returned */
	int trees;
	int32 lines; /* how many rows WriteNodes has returned, so that ids are unique across trees */
} Output;

typedef void (*TreeWriter)(Output *output, View *view);

/*
 * Is this stack node a nested statement that "matches" selects, without such an ancestor? A statement that runs within
 * itself is already part of the outer one's tree, and must not be shown twice.
 */
static bool
IsOutermostMatch(const Window *window, uint32 node, const bool *matches)
{
	const StackNode *nodes = window->store.nodes;

	if (nodes[node].parent == NO_STACK_NODE || !matches[node] || !IsInWindow(window, node))
		return false;
	while ((node = nodes[node].parent) != NO_STACK_NODE)
		if (matches[node])
			return false;
	return true;
}

/*
 * Returns the stack nodes whose trees are to be shown. With wants_all, those are all top-level statements. Otherwise
 * they are the top-level statements with this statementid or query id, followed by the nested ones. An id of 0 selects
 * the top-level statements that have no query id.
 */
static List *
ListStatements(const WindowTree *tree, bool wants_all, int64 id)
{
	const Window *window = tree->window;
	const bool *matches = wants_all || id == 0 ? NULL : FindStatementsById(window, id);
	List *nodes = NIL;

	for (uint32 i = 0; i < tree->root_count; i++)
		if (wants_all || (matches ? matches[tree->roots[i]] : window->store.nodes[tree->roots[i]].query_id == 0))
			nodes = lappend_int(nodes, (int) tree->roots[i]);
	for (uint32 node = 0; matches && node < window->store.header->used.nodes; node++)
		if (IsOutermostMatch(window, node, matches))
			nodes = lappend_int(nodes, (int) node);
	return nodes;
}

/* Calls "write" for each statement that ListStatements selects. Returns whether there was any. */
static bool
WriteTrees(const Window *window, Rows rows, bool wants_all, int64 id, TreeWriter write)
{
	Output output = {rows, BuildWindowTree(window)};
	const List *nodes = ListStatements(output.tree, wants_all, id);
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr tree", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const ListCell *lc;

	output.trees = list_length(nodes);
	foreach (lc, nodes)
		output.total_us += window->totals[lfirst_int(lc)].total_us;
	foreach (lc, nodes)
	{
		write(&output, ViewTree(output.tree, lfirst_int(lc)));
		MemoryContextReset(scratch);
		output.rows.scratch = NULL; /* the reset deleted this child context */
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return nodes != NIL;
}

/* The TreeWriter of pg_tsc_history. Percentages are of the time of all returned trees together. */
static void
WriteTable(Output *output, View *whole)
{
	const View *view = ShortenView(NamePlans(whole), PG_INT32_MAX);
	const TableRow *table = LayOutTable(view, &(NoteContext){session_timezone}, output->trees == 1);
	Rows *rows = &output->rows;

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

		BeginRow(rows);
		AddText(rows, table[i].node);
		AddNumeric(rows, output->total_us > 0 ? 100 * line->share_us / (double) output->total_us : 0, 1);
		AddFigure(rows, SelfFigure(line));
		AddFigure(rows, TotalFigure(line));
		AddCount(rows, line->loops);
		AddText(rows, table[i].note[0] != '\0' ? table[i].note : NULL);
		EndRow(rows);
	}
}

Datum
pg_tsc_history_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 1, 0);

	if (!WriteTrees(window, BeginRows(fcinfo), false, PG_ARGISNULL(0) ? 0 : PG_GETARG_INT64(0), WriteTable))
		ereport(NOTICE, errmsg("the history has nothing of this statement in this window"),
			errhint("pg_tsc_top() lists those that you may see."));
	return (Datum) 0;
}

/*
 * Adds two columns: the query id of the nearest statement at or above a stack node, and the id of that statement's
 * plan if the node is at or below one.
 */
static void
AddIds(Rows *rows, const StackNode *nodes, uint32 node)
{
	int64 plan_id = 0;

	for (; nodes[node].kind != ROW_STATEMENT && nodes[node].parent != NO_STACK_NODE; node = nodes[node].parent)
		plan_id = nodes[node].kind == ROW_PLAN ? nodes[node].id : plan_id;
	AddValueIf(rows, nodes[node].query_id != 0, Int64GetDatum(nodes[node].query_id));
	AddValueIf(rows, plan_id != 0, Int64GetDatum(plan_id));
}

/*
 * Returns the role that a stack node ran as, which is that of the nearest statement or function at or above it. A
 * blocker's node has a role too, but that is the lock holder's, and its time belongs to the role that waited.
 */
static Oid
FindRole(const StackNode *nodes, uint32 node)
{
	while (nodes[node].kind != ROW_STATEMENT && nodes[node].kind != ROW_FUNCTION && nodes[node].parent != NO_STACK_NODE)
		node = nodes[node].parent;
	return nodes[node].role;
}

/*
 * The TreeWriter of pg_tsc_history_nodes. A tree that is too large or too deep has an overflow line for the time that
 * got no line of its own. That line has no stack node, so its query id, role and dates are the top line's.
 */
static void
WriteNodes(Output *output, View *view)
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
	const Window *window = ReadWindowOfArguments(fcinfo, 0, BY_ROLE_AND_DATABASE);

	WriteTrees(window, BeginRows(fcinfo), true, 0, WriteNodes);
	return (Datum) 0;
}

/* The TreeWriter of pg_tsc_history_stacks. */
static void
WriteStacks(Output *output, View *view)
{
	FoldStacks(NamePlans(view), AddTextRow, &output->rows);
}

Datum
pg_tsc_history_stacks_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const Window *window = ReadWindowOfArguments(fcinfo, 0, 0);

	WriteTrees(window, BeginTextRows(fcinfo), PG_ARGISNULL(2), PG_ARGISNULL(2) ? 0 : PG_GETARG_INT64(2), WriteStacks);
	return (Datum) 0;
}
