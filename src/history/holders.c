/*
 * holders.c
 *	  Adds the stack nodes that name the holder of a lock, below the node of the statement that waits for it.
 *
 * Each sample names the process that is in the waiter's way at that moment; see sampler/blockers.c. That process may
 * be waiting too, and then its own blocker follows:
 *
 *	  SELECT * FROM orders
 *	    Parsing and locks
 *	      Blocked by ALTER TABLE orders ADD note text
 *	        Blocked by idle in transaction: SELECT count(*) FROM orders
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/worker.h"

/* The chain is followed for at most this many blockers. */
#define MAX_BLOCKERS 3

/* The label of a blocker's node, and whose it is. A label without a role may be read by anyone who sees the waiter. */
typedef struct BlockerLabel
{
	const char *text; /* NULL if the blocker's status could not be read */
	Oid database;
	Oid role;
} BlockerLabel;

/* Names a backend by its current or last statement. */
static BlockerLabel
DescribeBackend(const PGPROC *process)
{
	BackendStatus status = ReadStatus(process);
	const char *text = status.pid != 0 ? ReadStatusText(process, &status) : NULL;
	const char *state = "";

	if (text == NULL)
		return (BlockerLabel){NULL};
	if (status.state != STATE_DISABLED && !IsAtWork(&status))
		state = status.transaction != 0 ? "idle in transaction: " : "idle: ";
	return (BlockerLabel){psprintf(BLOCKED_BY "%s%s", state, text), status.database, status.role};
}

static BlockerLabel
DescribeBlocker(const PGPROC *process)
{
	if (IsPreparedTransaction(process))
		return (BlockerLabel){BLOCKED_BY "a prepared transaction"};

	/* Of the auxiliary processes, only the startup process takes locks. It does so for the primary's transactions. */
	if (NumberOfProcess(process) >= MaxBackends)
		return (BlockerLabel){BLOCKED_BY "replay of a lock taken on the primary"};
	if (!IsFollowed(NumberOfProcess(process)))
		return (BlockerLabel){BLOCKED_BY "a session that is not followed"};
	return DescribeBackend(process);
}

uint32
EnsureBlockerChain(int number, uint32 node)
{
	PGPROC *chain[MAX_BLOCKERS + 1] = {&ProcGlobal->allProcs[number]};

	for (int length = 1; length <= MAX_BLOCKERS; length++)
	{
		PGPROC *waiter = chain[length - 1];
		BlockerLabel label;

		if ((chain[length] = FindLockWait(waiter).blocker) == NULL)
			return node;

		/* In a deadlock, the chain comes round to a process that it has named already. */
		for (int i = 0; i < length; i++)
			if (chain[i] == chain[length])
				return node;

		/* If the blocker has let go meanwhile, the label may be that of a later statement, which blocked nobody. */
		label = DescribeBlocker(chain[length]);
		if (label.text == NULL || !IsStillBlocked(waiter))
			return node;
		node = EnsureTextNode(node, ROW_BLOCKER, label.text, label.database, label.role);
	}
	return node;
}
