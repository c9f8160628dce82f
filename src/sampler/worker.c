/*
 * worker.c
 *	  The background worker, which samples all backends of a server that preloads the library.
 *
 * The sampler's loop (loop.c) runs on a second thread, which cannot call into PostgreSQL. The main thread does the work
 * that needs PostgreSQL: it looks up who blocks the backends that wait for locks (blockers.c), and runs the WorkerTask,
 * which keeps the history of the server's load. This file also owns the shared array of mailboxes, through which
 * backends ask for samples and receive them.
 */
#include "postgres.h"

#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "sampler/sampler.h"

#define WORKER_NAME "pg_tsc_instr sampler"
#define RESTART_SECONDS 1

/*
 * For this long after the worker was registered or has stopped, backends expect it to start. They do without samples
 * meanwhile, rather than each starting a thread.
 */
#define WORKER_GRACE_NS (3 * ONE_SECOND)

PGDLLEXPORT void pg_tsc_worker_main(Datum argument);

static SharedArray mailboxes = {"pg_tsc_instr mailboxes", sizeof(WorkerState), sizeof(Mailbox)};
static int64 registered_ns; /* on COARSE_CLOCK; 0 if the worker was not registered */
static Sampler sampler;
static WorkerTask task;

void
RegisterSamplerWorker(WorkerTask other_work)
{
	BackgroundWorker worker = {
		.bgw_name = WORKER_NAME,
		.bgw_type = WORKER_NAME,
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_library_name = "pg_tsc_instr",
		.bgw_function_name = "pg_tsc_worker_main",
	};

	task = other_work;
	RequestSharedArray(&mailboxes);
	if (IsUnderPostmaster || IsBinaryUpgrade || !IsPostmasterEnvironment)
		return;
	RegisterBackgroundWorker(&worker);
	registered_ns = ReadPosixClock(COARSE_CLOCK);
}

WorkerState *
GetWorkerState(void)
{
	return (WorkerState *) mailboxes.header;
}

Mailbox *
GetMySharedMailbox(void)
{
	return GetMySharedElement(&mailboxes);
}

Mailbox *
GetSharedMailbox(int number)
{
	return GetSharedElement(&mailboxes, number);
}

bool
WorkerMayReturnSoon(void)
{
	int64 stopped_ns = LOAD(GetWorkerState()->stopped_ns);

	return registered_ns > 0 && ReadPosixClock(COARSE_CLOCK) - Max(stopped_ns, registered_ns) < WORKER_GRACE_NS;
}

/* An exit callback. The thread uses shared memory, so it must stop before the worker detaches from that. */
static void
StopWorker(int code, Datum argument)
{
	STORE(GetWorkerState()->stopped_ns, ReadPosixClock(COARSE_CLOCK));
	StopSampler(&sampler);
}

/* Starts the sampler with one target for each PGPROC that can run a statement. Exits the worker on failure. */
static void
StartThread(void)
{
	sampler.alarm = &GetWorkerState()->alarm;
	sampler.may_ask_for_slice = MayAskForShortSlice();
	sampler.target_count = SharedElementCount();
	sampler.targets = MemoryContextAlloc(TopMemoryContext, sampler.target_count * sizeof(Target));
	for (int i = 0; i < sampler.target_count; i++)
		sampler.targets[i] =
			(Target){GetSharedPosition(i), GetSharedMailbox(i), &ProcGlobal->allProcs[i].wait_event_info};

	STORE(GetWorkerState()->pid, MyProcPid);
	errno = StartSampler(&sampler);
	if (errno != 0)
	{
		/* Exit with code 0, so that the postmaster does not restart the worker. Restarts would fill the log. */
		ereport(LOG, errmsg(WORKER_NAME " could not start its thread: %m"),
			errhint("Raise the limit on the server's processes, and restart it."));
		proc_exit(0);
	}
	before_shmem_exit(StopWorker, 0);
}

/*
 * The worker's entry point. The worker connects, though to no database, so that it shows in pg_stat_activity and can be
 * terminated.
 */
void
pg_tsc_worker_main(Datum argument)
{
	pqsignal(SIGTERM, die);
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	StartThread();

	MemoryContextSwitchTo(AllocSetContextCreate(TopMemoryContext, WORKER_NAME, ALLOCSET_DEFAULT_SIZES));
	for (;;)
	{
		/* The task comes first, because its samples are biased unless it takes them as soon as we wake. */
		long task_ms = task ? task() : LONG_MAX;
		long blockers_ms = UpdateBlockers();

		WaitLatch(
			MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, Min(blockers_ms, task_ms), PG_WAIT_EXTENSION);
		ResetLatch(MyLatch);
		MemoryContextReset(CurrentMemoryContext);
		CHECK_FOR_INTERRUPTS();
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
	}
}
