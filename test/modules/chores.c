/*
 * chores.c
 *	  Another extension's background worker. It works for a second in a transaction, without any statement, and then
 *	  idles in two careless ways: in no wait event, and with a status that still says that it is running.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "storage/latch.h"

PG_MODULE_MAGIC;

SQL_FUNCTION(run_chores);
PGDLLEXPORT void chores_main(Datum database);

void
chores_main(Datum database)
{
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(database), InvalidOid, 0);
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	pg_usleep(1000000);
	CommitTransactionCommand();

	pg_usleep(700000);
	pgstat_report_activity(STATE_RUNNING, "chores are done");
	ResetLatch(MyLatch);
	WaitLatch(MyLatch, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 700, PG_WAIT_EXTENSION);
}

/* Runs the worker, and waits until it has exited. */
Datum
run_chores(PG_FUNCTION_ARGS)
{
	BackgroundWorkerHandle *handle;
	BackgroundWorker worker = {
		.bgw_name = "chores",
		.bgw_type = "chores",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_library_name = "chores",
		.bgw_function_name = "chores_main",
		.bgw_main_arg = ObjectIdGetDatum(MyDatabaseId),
		.bgw_notify_pid = MyProcPid,
	};

	if (!RegisterDynamicBackgroundWorker(&worker, &handle))
		elog(ERROR, "no slot for a background worker");
	WaitForBackgroundWorkerShutdown(handle);
	PG_RETURN_VOID();
}
