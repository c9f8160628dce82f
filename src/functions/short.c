/*
 * short.c
 *	  pg_tsc_short, which fits a statement's text into a column for people to read.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/builtins.h"

#include "output/output.h"

#define MIN_WIDTH 10
#define MAX_WIDTH 10000

SQL_FUNCTION(pg_tsc_short_needs_1_3_reconnect_or_restart);

Datum
pg_tsc_short_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const char *query = text_to_cstring(PG_GETARG_TEXT_PP(0));
	int32 width = PG_GETARG_INT32(1);

	if (width < MIN_WIDTH || width > MAX_WIDTH)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("a width of %d is out of range", width),
			errhint("Give a number of columns from %d to %d.", MIN_WIDTH, MAX_WIDTH));
	PG_RETURN_TEXT_P(cstring_to_text(AbbreviateLabel(query, ROW_STATEMENT, width)));
}
