/*
 * processes.c
 *	  Samples the server's own processes for the history: replay, the checkpointer, WAL senders, autovacuum and others.
 *
 * These run no statement, so their history slots say nothing, and auxiliary processes have no slot at all. We go by a
 * process's wait event and its status in pg_stat_activity. It is at work unless it waits for more work, or sleeps in
 * order to throttle itself. Its time goes to a top-level node such as
 *
 *	  Server: checkpointer
 *	  Server: logical replication apply worker
 *	  autovacuum: VACUUM public.orders
 *
 * A client's own VACUUM does not come here. Its client waits for it, so its throttling counts as that statement's time.
 *
 * Throughout, "number" is the index of the process's PGPROC.
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/pg_authid.h"
#include "postmaster/bgworker.h"
#include "utils/memutils.h"

#include "history/worker.h"

/* The bgw_type of each of core's replication workers begins with this. */
#define REPLICATION_WORKER "logical replication "

/* The lists below go by name, because even minor releases of PostgreSQL differ in which events they have. */

/* Sleeps that stand for contention or are part of a commit. All other events of the class Timeout only throttle. */
static const char *const busy_sleeps[] = {
	"Timeout:CommitDelay", "Timeout:RegisterSyncRequest", "Timeout:SpinDelay", NULL};

/*
 * Waits for more work that core does not put into the class Activity. In some of them, a process waits for another
 * whose own time is counted.
 */
static const char *const idle_waits[] = {"IPC:BackupWaitWalArchive", "IPC:CheckpointDone", "IPC:CheckpointStart",
	"IPC:LogicalParallelApplyStateChange", "IPC:LogicalSyncData", "IPC:LogicalSyncStateChange", "IPC:ParallelFinish",
	"IPC:RecoveryPause", "IPC:WalReceiverUpstreamCatchup", "IPC:WalReceiverWaitStart", "Lock:applytransaction", NULL};

/* A background worker's bgw_type. It is cached because core takes a lock to look it up. */
typedef struct KnownWorker
{
	pid_t pid;
	char type[BGW_MAXLEN];
} KnownWorker;

static bool
IsListed(uint32 event, const char *const *names)
{
	const char *name = WaitName(event);

	while (*names && strcmp(*names, name) != 0)
		names++;
	return *names != NULL;
}

/* Is one of core's processes at work if it has this wait event? */
static bool
IsWorkEvent(uint32 event)
{
	switch (event & WAIT_CLASS_MASK)
	{
		case PG_WAIT_ACTIVITY:
			return false;
		case PG_WAIT_CLIENT:
			return event == WAIT_EVENT_CLIENT_WRITE || event == WAIT_EVENT_WAL_SENDER_WRITE_DATA;
		case PG_WAIT_TIMEOUT:
			return IsListed(event, busy_sleeps);
		case PG_WAIT_IPC:
		case PG_WAIT_LOCK:
			return !IsListed(event, idle_waits);
		default:
			return true;
	}
}

/*
 * Is another extension's background worker at work? Its main loop may sleep in any wait event, or in none. So we ask
 * for a sign of work: a transaction, a wait that no main loop has, or no wait at all while its status says that it is
 * active.
 */
static bool
IsExtensionAtWork(const BackendStatus *status, uint32 event)
{
	uint32 class = event & WAIT_CLASS_MASK;

	return status->transaction != 0 || class == PG_WAIT_IO || class == PG_WAIT_LWLOCK || class == PG_WAIT_LOCK ||
		(event == 0 && IsAtWork(status));
}

static const char *
FindWorkerType(int number, pid_t pid)
{
	static KnownWorker *workers;
	KnownWorker *known;

	if (workers == NULL)
		workers =
			MemoryContextAllocZero(TopMemoryContext, (SharedElementCount() - MaxConnections) * sizeof(KnownWorker));
	known = &workers[number - MaxConnections];
	if (known->pid != pid)
	{
		const char *type = GetBackgroundWorkerTypeByPid(pid);

		/* The postmaster may not have published the pid of a new worker yet. */
		if (type == NULL)
			return GetBackendTypeDesc(B_BG_WORKER);
		known->pid = pid;
		strlcpy(known->type, type, sizeof(known->type));
	}
	return known->type;
}

const char *
NameBackendType(int number, const BackendStatus *status)
{
	if (status->type == B_BG_WORKER && number >= MaxConnections)
		return FindWorkerType(number, status->pid);
	return GetBackendTypeDesc(number < MaxConnections ? B_BACKEND : status->type);
}

/* Returns backend_type as pg_stat_activity has it, except where that would not tell a reader what the process does. */
static const char *
DescribeProcess(int number, const BackendStatus *status)
{
	switch (status->type)
	{
		case B_STARTUP:
			return "WAL replay";
		case B_WAL_SENDER:
			if (StartsWith(ReadRawStatusText(&ProcGlobal->allProcs[number], status), "BASE_BACKUP"))
				return "base backup";
			return OidIsValid(status->database) ? "logical walsender" : "walsender";
		default:
			return NameBackendType(number, status);
	}
}

static uint32
EnsureProcessNode(int number, const BackendStatus *status)
{
	return EnsureTextNode(NO_STACK_NODE, ROW_OTHER, psprintf(SERVER_PREFIX "%s", DescribeProcess(number, status)),
		status->database, BOOTSTRAP_SUPERUSERID);
}

/* Returns the node for an autovacuum worker, whose status text names the table that it works on, once it has one. */
static uint32
ResolveAutovacuum(int number, const BackendStatus *status)
{
	const char *text = status->state == STATE_RUNNING ? ReadStatusText(&ProcGlobal->allProcs[number], status) : NULL;

	return text ? EnsureTextNode(NO_STACK_NODE, ROW_STATEMENT, text, status->database, BOOTSTRAP_SUPERUSERID)
				: EnsureProcessNode(number, status);
}

bool
SampleServerProcess(int number, BackendSample *sample)
{
	const PGPROC *leader = &ProcGlobal->allProcs[sample->leader];
	BackendStatus status = sample->leader >= MaxConnections ? ReadStatus(leader) : (BackendStatus){0};
	bool is_at_work;

	if (status.pid == 0 || (sample->leader != number && status.type != B_AUTOVAC_WORKER))
		return false;
	is_at_work = IsWorkEvent(sample->event);
	if (is_at_work && status.type == B_BG_WORKER && !StartsWith(FindWorkerType(number, status.pid), REPLICATION_WORKER))
	{
		const char *text = IsAtWork(&status) ? ReadRawStatusText(leader, &status) : NULL;

		is_at_work = IsExtensionAtWork(&status, sample->event);
		if (is_at_work && text && text[0] != '\0')
			return false;
	}

	/* Autovacuum has a node even while it sleeps, so that pg_tsc_activity goes on showing it. */
	if (status.type == B_AUTOVAC_WORKER)
		sample->node = ResolveAutovacuum(sample->leader, &status);
	else if (is_at_work)
		sample->node = EnsureProcessNode(number, &status);
	sample->kind = is_at_work ? SAMPLE_RESOLVED : SAMPLE_IDLE;
	return true;
}

bool
SampleAuxiliaryProcesses(int64 us)
{
	StoreHeader *header = GetSharedStore()->header;
	bool was_busy = false;

	for (int number = MaxBackends; number < MaxBackends + NUM_AUXILIARY_PROCS; number++)
	{
		const PGPROC *process = &ProcGlobal->allProcs[number];
		uint32 event = LOAD(process->wait_event_info);
		BackendStatus status = IsWorkEvent(event) ? ReadAuxiliaryStatus(process) : (BackendStatus){0};
		uint32 node;

		if (status.pid == 0)
			continue;
		MakeRoom();
		node = EnsureProcessNode(number, &status);
		AddSampleToStore(node, event, us, EnsureSender(node, number, &status, number, NO_TEXT), NOT_HELD);
		STORE(header->samples, header->samples + 1);
		was_busy = true;
	}
	return was_busy;
}
