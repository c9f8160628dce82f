/*
 * lines.c
 *	  Names lines, for the profile and the history.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "trail/lines.h"

const uint8 line_flag_offsets[LINE_TYPES] = {
	[PLPGSQL_STMT_EXIT] = offsetof(PLpgSQL_stmt_exit, is_exit),
	[PLPGSQL_STMT_GETDIAG] = offsetof(PLpgSQL_stmt_getdiag, is_stacked),
	[PLPGSQL_STMT_FETCH] = offsetof(PLpgSQL_stmt_fetch, is_move),
	[PLPGSQL_STMT_CALL] = offsetof(PLpgSQL_stmt_call, is_call),
};

int32 *outer_items[MAX_OPEN_CALLS + 1];

void
MakeRoomForLines(const PLpgSQL_function *function)
{
	static unsigned int capacities[MAX_OPEN_CALLS + 1];
	int depth = call_stack.depth;
	int32 *items;

	if (likely(function->nstatements < capacities[depth]))
		return;
	items = MemoryContextAlloc(TopMemoryContext, (function->nstatements + 1) * sizeof(int32));
	if (outer_items[depth])
		pfree(outer_items[depth]);
	outer_items[depth] = items;
	capacities[depth] = function->nstatements + 1;
}

char *
NameLine(PLpgSQL_stmt *stmt)
{
	static const char *(*name_type)(PLpgSQL_stmt *);

	if (name_type == NULL)
		name_type = (const char *(*) (PLpgSQL_stmt *) ) load_external_function(
			"$libdir/plpgsql", "plpgsql_stmt_typename", true, NULL);
	return psprintf("line %d: %s", stmt->lineno, name_type(stmt));
}

/* Makes up as much of a statement as its name depends on. */
char *
NameLineItem(int32 item)
{
	uint8 *bytes = palloc0(PG_UINT8_MAX + 1);
	PLpgSQL_stmt *stmt = (PLpgSQL_stmt *) bytes;

	bytes[line_flag_offsets[item % LINE_TYPES]] = item / LINE_TYPES % 2;
	stmt->cmd_type = item % LINE_TYPES;
	stmt->lineno = item >> LINE_ITEM_SHIFT;
	return NameLine(stmt);
}
