/*
 * sleepy.c
 *	  Functions that take a known time, for use in queries and as support functions of operator classes.
 *
 * A sleep on a busy machine lasts longer than was asked for. So each sleep adds the time that it really took to an
 * account, and a test compares the profile with that account.
 */
#include "postgres.h"

#include "compat.h"

#include "access/amapi.h"
#include "access/genam.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/wait_event.h"

#include "clock/clock.h"

PG_MODULE_MAGIC;

SQL_FUNCTION(sleepy_call);
SQL_FUNCTION(sleepy_ms);
SQL_FUNCTION(sleepy_support);
SQL_FUNCTION(sleepy_routine_owner);
SQL_FUNCTION(sleepy_wrap_index);

static int support_us;
static bool support_fails;
static int64 slept_ns;
static IndexAmRoutine wrapped_routine;
static aminsert_function wrapped_insert;

static void
Sleep(int us)
{
	int64 start = ReadSystemClock();

	if (us == 0)
		return;
	pgstat_report_wait_start(WAIT_EVENT_PG_SLEEP);

	/* A signal cuts a sleep short, and a parallel plan's leader gets many. */
	for (int64 left = us; left > 0; left = us - (ReadSystemClock() - start) / ONE_MICROSECOND)
		pg_usleep(left);
	pgstat_report_wait_end();
	slept_ns += ReadSystemClock() - start;
}

/* Sleeps for as many microseconds as its second argument says, and returns its first. Fails if they are negative. */
Datum
sleepy_call(PG_FUNCTION_ARGS)
{
	if (PG_GETARG_INT32(1) < 0)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION), errmsg("cannot sleep"));
	Sleep(PG_GETARG_INT32(1));
	return PG_GETARG_DATUM(0);
}

/* Returns the account's time, and empties it. */
Datum
sleepy_ms(PG_FUNCTION_ARGS)
{
	double ms = (double) slept_ns / ONE_MILLISECOND;

	slept_ns = 0;
	PG_RETURN_FLOAT8(ms);
}

/* Sleeps for sleepy.support_us, and then does what the function does whose oid is in this one's name, as in "f_351". */
Datum
sleepy_support(PG_FUNCTION_ARGS)
{
	FmgrInfo *own = fcinfo->flinfo;
	Datum result;

	if (support_fails)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION), errmsg("cannot support"));
	if (own->fn_extra == NULL)
	{
		FmgrInfo *real = MemoryContextAlloc(own->fn_mcxt, sizeof(FmgrInfo));

		fmgr_info_cxt(atooid(strrchr(get_func_name(own->fn_oid), '_') + 1), real, own->fn_mcxt);
		real->fn_expr = own->fn_expr;
		own->fn_extra = real;
	}
	Sleep(support_us);
	fcinfo->flinfo = own->fn_extra;
	result = FunctionCallInvoke(fcinfo);
	fcinfo->flinfo = own;
	return result;
}

/* Is an index's aminsert that of its access method ("core"), sleepy_wrap_index's ("sleepy"), or neither ("other")? */
Datum
sleepy_routine_owner(PG_FUNCTION_ARGS)
{
	Relation index = index_open(PG_GETARG_OID(0), AccessShareLock);
	const char *owner = index->rd_indam == &wrapped_routine ? "sleepy" : "other";

	if (index->rd_indam->aminsert == GetIndexAmRoutine(index->rd_amhandler)->aminsert)
		owner = "core";
	index_close(index, AccessShareLock);
	PG_RETURN_TEXT_P(cstring_to_text(owner));
}

static bool
ForwardInsert(Relation index, Datum *values, bool *nulls, ItemPointer tid, Relation table, IndexUniqueCheck check,
	bool is_unchanged, IndexInfo *info)
{
	check_stack_depth();
	return wrapped_insert(index, values, nulls, tid, table, check, is_unchanged, info);
}

/* Puts an aminsert of our own around whichever an index has, as another extension might. */
Datum
sleepy_wrap_index(PG_FUNCTION_ARGS)
{
	Relation index = index_open(PG_GETARG_OID(0), AccessShareLock);

	wrapped_routine = *index->rd_indam;
	wrapped_insert = wrapped_routine.aminsert;
	wrapped_routine.aminsert = ForwardInsert;
	index->rd_indam = &wrapped_routine;
	index_close(index, AccessShareLock);
	PG_RETURN_VOID();
}

void
_PG_init(void)
{
	DefineCustomIntVariable("sleepy.support_us", "Sets how long a support function sleeps.", NULL, &support_us, 0, 0,
		INT_MAX, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("sleepy.support_fails", "Makes support functions fail.", NULL, &support_fails, false,
		PGC_USERSET, 0, NULL, NULL, NULL);
}
