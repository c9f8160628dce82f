/*
 * holders.c
 *	  Adds the stack nodes that name the holder of a lock, below the node of the statement that waits for it.
 */
#include "postgres.h"

#include "storage/procarray.h"
#include "utils/memutils.h"

#include "history/worker.h"

/* A blocker may itself be blocked. The chain is followed for at most this many blockers. */
#define MAX_BLOCKERS 3

/* The process that blocks a backend's lock wait, as it was when we first learned of it from sampler/blockers.c. */
typedef struct KnownBlocker
{
	TimestampTz wait_start; /* identifies the wait */
	int32 pid;
	const PGPROC *process;	 /* NULL for a prepared transaction, or if the process has exited */
	TimestampTz transaction; /* the blocker's xact_start */
} KnownBlocker;

/*
 * Returns the blocker of a backend's lock wait, or NULL if none is known. A blocker that has ended its transaction
 * since we learned of it may have passed the lock to another process. In that case we return NULL, and ask for a new
 * lookup.
 */
static const KnownBlocker *
FindKnownBlocker(int number)
{
	static KnownBlocker *blockers;
	TimestampTz wait_start = FindWaitStart(&ProcGlobal->allProcs[number]);
	int32 pid = wait_start != 0 ? FindConfirmedBlocker(number, wait_start) : NO_BLOCKER;
	KnownBlocker *known;
	BackendStatus status;

	if (pid == NO_BLOCKER)
		return NULL;
	if (blockers == NULL)
		blockers = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(KnownBlocker));
	known = &blockers[number];
	if (known->wait_start != wait_start || known->pid != pid)
	{
		*known = (KnownBlocker){wait_start, pid, pid == PREPARED_BLOCKER ? NULL : BackendPidGetProc(pid)};
		known->transaction = known->process ? ReadStatus(known->process).transaction : 0;
	}
	status = known->process ? ReadStatus(known->process) : (BackendStatus){0};
	if (pid == PREPARED_BLOCKER || (status.pid == pid && status.transaction == known->transaction))
		return known;
	known->wait_start = 0;
	RecheckBlocker(number);
	return NULL;
}

/*
 * Returns the child of the node "waiter" that names a blocker by its current or last statement. "process" is NULL for a
 * prepared transaction.
 */
static uint32
EnsureBlockerNode(uint32 waiter, const PGPROC *process)
{
	BackendStatus status = process ? ReadStatus(process) : (BackendStatus){0};
	const char *text;
	bool is_idle;

	if (process == NULL)
		return EnsureTextNode(waiter, ROW_BLOCKER, BLOCKED_BY "a prepared transaction", InvalidOid, InvalidOid);
	if (status.pid == 0 || !IsFollowed(NumberOfProcess(process)) || !(text = ReadStatusText(process, &status)))
		return EnsureTextNode(waiter, ROW_BLOCKER, BLOCKED_BY "a session that is not followed", InvalidOid, InvalidOid);
	is_idle = status.state != STATE_DISABLED && !IsAtWork(&status);
	text = psprintf(BLOCKED_BY "%s%s",
		!is_idle					  ? ""
			: status.transaction != 0 ? "idle in transaction: "
									  : "idle: ",
		text);
	return EnsureTextNode(waiter, ROW_BLOCKER, text, status.database, status.role);
}

uint32
EnsureBlockerChain(int number, uint32 node)
{
	const KnownBlocker *blocker;

	for (int i = 0; i < MAX_BLOCKERS && (blocker = FindKnownBlocker(number)) != NULL; i++)
	{
		node = EnsureBlockerNode(node, blocker->process);
		if (blocker->process == NULL || (number = NumberOfProcess(blocker->process)) >= SharedElementCount())
			break;
	}
	return node;
}
