/*
 * worker.c
 *	  Hosts the sampler's thread. The main thread does all that needs PostgreSQL.
 */
#include "postgres.h"

#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "sampler/sampler.h"
#include "shmem.h"

#define WORKER_NAME "pg_tsc_instr sampler"
#define RESTART_SECONDS 1

/* For this long, backends do without samples rather than start threads. */
#define PATIENCE_NS (3 * ONE_SECOND)

PGDLLEXPORT void pg_tsc_worker_main(Datum argument);

static SharedArray mailboxes = {"pg_tsc_instr mailboxes", sizeof(WorkerState), sizeof(Mailbox)};
static int64 registered_ns;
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

/* Is the worker, which is absent, probably starting or about to be restarted? */
bool
WorkerMayReturnSoon(void)
{
	int64 stopped_ns = LOAD(GetWorkerState()->stopped_ns);

	return registered_ns > 0 && ReadPosixClock(COARSE_CLOCK) - Max(stopped_ns, registered_ns) < PATIENCE_NS;
}

/* Runs before shared memory goes. */
static void
StopWorker(int code, Datum argument)
{
	STORE(GetWorkerState()->stopped_ns, ReadPosixClock(COARSE_CLOCK));
	StopSampler(&sampler);
}

static void
StartThread(void)
{
	sampler.alarm = &GetWorkerState()->alarm;
	sampler.has_short_slice = MayAskForShortSlice();
	sampler.target_count = SharedElementCount();
	sampler.targets = MemoryContextAlloc(TopMemoryContext, sampler.target_count * sizeof(Target));
	for (int i = 0; i < sampler.target_count; i++)
		sampler.targets[i] =
			(Target){GetSharedPosition(i), GetSharedMailbox(i), &ProcGlobal->allProcs[i].wait_event_info};

	STORE(GetWorkerState()->pid, MyProcPid);
	errno = StartSampler(&sampler);
	if (errno != 0)
	{
		/* Exit code 0 is not restarted, which would fill the log. */
		ereport(LOG, errmsg(WORKER_NAME " could not start its thread: %m"),
			errhint("Raise the limit on the server's processes, and restart it."));
		proc_exit(0);
	}
	before_shmem_exit(StopWorker, 0);
}

/* It connects, though to no database, so that it shows in pg_stat_activity and can be terminated. */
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
		long blockers_ms = UpdateBlockers();
		long task_ms = task ? task() : blockers_ms;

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
