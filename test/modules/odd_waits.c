/*
 * odd_waits.c
 *	  An extension that reports any number as its wait event, whether or not core can name that.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/builtins.h"
#include "utils/wait_event.h"

PG_MODULE_MAGIC;

SQL_FUNCTION(odd_wait);
SQL_FUNCTION(register_wait);

/* odd_wait(event bigint, seconds float8) sleeps in that wait event. */
Datum
odd_wait(PG_FUNCTION_ARGS)
{
	pgstat_report_wait_start((uint32) PG_GETARG_INT64(0));
	pg_usleep((long) (PG_GETARG_FLOAT8(1) * 1e6));
	pgstat_report_wait_end();
	PG_RETURN_VOID();
}

/* register_wait(name bytea) returns the wait event of that name. Before 17, all extensions share one event. */
Datum
register_wait(PG_FUNCTION_ARGS)
{
#if PG_VERSION_NUM >= 170000
	PG_RETURN_INT64(WaitEventExtensionNew(text_to_cstring(PG_GETARG_BYTEA_PP(0))));
#else
	PG_RETURN_INT64(PG_WAIT_EXTENSION);
#endif
}
