/*
 * filter_columns.c
 *	  Names the columns that a scan filters on, as in "filter on code, active".
 *
 * A scan that reads many rows and throws most of them away usually lacks an index, and the reader's next question is on
 * which columns. EXPLAIN answers with the whole condition. We give only the names, because a constant may be a secret.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "parser/parsetree.h"

#include "statement/plan.h"

/* A longer list ends in an ellipsis. */
#define MAX_NAMED_COLUMNS 5

typedef struct FilterColumns
{
	const Scan *scan;
	int count;
	AttrNumber numbers[MAX_NAMED_COLUMNS + 1]; /* in the order in which the filter first uses them */
} FilterColumns;

/* An expression walker that collects the scanned table's columns. It stops once there are too many to name. */
static bool
CollectColumns(Node *expression, void *context)
{
	FilterColumns *columns = context;
	const Var *column = (const Var *) expression;

	if (expression == NULL)
		return false;
	if (!IsA(expression, Var))
		return expression_tree_walker(expression, CollectColumns, context);

	/* The filter of an Index Only Scan refers to the columns of the index. */
	if (column->varno == INDEX_VAR && IsA(columns->scan, IndexOnlyScan))
		return CollectColumns(
			(Node *) get_tle_by_resno(((const IndexOnlyScan *) columns->scan)->indextlist, column->varattno), context);
	if ((Index) column->varno != columns->scan->scanrelid || column->varattno == InvalidAttrNumber)
		return false;
	for (int i = 0; i < columns->count; i++)
		if (columns->numbers[i] == column->varattno)
			return false;
	columns->numbers[columns->count++] = column->varattno;
	return columns->count > MAX_NAMED_COLUMNS;
}

void
AppendFilterColumns(NodeLabel *label, const Plan *plan, const PlannedStmt *stmt)
{
	Index scanned = plan->qual != NIL && !IsA(plan, ModifyTable) ? ScannedRangeIndex(plan) : 0;
	const RangeTblEntry *entry = scanned > 0 ? rt_fetch(scanned, stmt->rtable) : NULL;
	FilterColumns columns = {(const Scan *) plan};

	if (entry == NULL || entry->rtekind != RTE_RELATION)
		return;
	CollectColumns((Node *) plan->qual, &columns);
	if (columns.count > 0 && label->length > 0)
		AppendToLabel(label, NOTE_SEPARATOR);
	for (int i = 0; i < Min(columns.count, MAX_NAMED_COLUMNS); i++)
		AppendIdentifier(label, i == 0 ? "filter on " : ", ", LookUpColumnName(entry->relid, columns.numbers[i]));
	if (columns.count > MAX_NAMED_COLUMNS)
		AppendToLabel(label, ", " ELLIPSIS);
}
