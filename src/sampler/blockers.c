/*
 * blockers.c
 *	  Finds out which process blocks one that waits for a heavyweight lock.
 *
 * The waiter is asleep, so the background worker's main thread does this for it. The history (the server-wide record of
 * sampled load) needs the blocker for every sample of a lock wait. That is too often for pg_blocking_pids, which locks
 * all partitions of the lock table for each waiter. So FindLockWait tries three ways, the cheapest first:
 *
 * 1. It keeps its last answer for each waiter, and checks without a lock that this still holds.
 * 2. A wait for a top-level transaction is blocked by the PGPROC that has this xid, which takes no lock either.
 * 3. It reads the awaited lock under its own partition's lock, and notes the answer for everyone in the queue.
 *
 * The lock table is thus read only when a sample finds a new waiter or a new holder, and so at most as often as samples
 * are taken. Reading a LOCK or a PROCLOCK without its partition's lock is safe as long as we follow no pointer in it,
 * because a shared hash table reuses the memory of its entries only for other entries.
 *
 * Profiles get their blockers through the waiter's mailbox, the struct in shared memory through which a backend also
 * receives its samples.
 */
#include "postgres.h"

#include "compat.h"

#include "port/pg_bitutils.h"
#include "storage/lwlock.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "sampler/sampler.h"

/*
 * A mailbox gets the blocker of a wait that has lasted LONG_WAIT_MS. UpdateBlockers refreshes the mailboxes whenever
 * the worker is awake anyway, but at most once in LONG_WAIT_MS. The worker wakes just for that only after
 * MAX_UPDATE_GAP_MS, because waking is most of what an idle worker costs.
 */
#define LONG_WAIT_MS 25
#define MAX_UPDATE_GAP_MS 75

/*
 * The worker never sleeps on a partition's LWLock, whose holder may have lost its CPU. It gives up after this many
 * tries, and the blocker then stays unknown.
 */
#define MAX_PARTITION_TRIES 100

/* The three ways in which a process can block another. */
typedef enum Obstacle
{
	OBSTACLE_NONE,
	OBSTACLE_TRANSACTION, /* it runs the awaited transaction */
	OBSTACLE_HELD,		  /* it holds the lock in a conflicting mode */
	OBSTACLE_QUEUED,	  /* it waits for a conflicting mode, further ahead in the queue */
} Obstacle;

/* The process that is in a waiter's way, with what it takes to check later that it still is. */
typedef struct Cause
{
	Obstacle obstacle;
	PGPROC *process;
	PGPROC *leader;			  /* of its parallel group, or the process itself */
	const PROCLOCK *proclock; /* for OBSTACLE_HELD */
	TimestampTz queued_since; /* for OBSTACLE_QUEUED */
} Cause;

/* The last answer for one waiter. "lock" and "since" identify the wait. */
typedef struct KnownWait
{
	const LOCK *lock;
	TimestampTz since;
	LOCKTAG tag;
	LOCKMODE mode;
	Cause cause;
} KnownWait;

static KnownWait *
GetKnownWait(const PGPROC *waiter)
{
	static KnownWait *waits;

	if (waits == NULL)
		waits = MemoryContextAllocZero(TopMemoryContext, ProcGlobal->allProcCount * sizeof(KnownWait));
	Assert(!IsPreparedTransaction(waiter));
	return &waits[NumberOfProcess(waiter)];
}

static TimestampTz
ReadWaitStart(PGPROC *process)
{
	return (TimestampTz) pg_atomic_read_u64(&process->waitStart);
}

TimestampTz
FindWaitStart(PGPROC *process)
{
	return IsLockWait(LOAD(process->wait_event_info)) ? ReadWaitStart(process) : 0;
}

static bool
IsStillQueued(PGPROC *process, const LOCK *lock, TimestampTz since)
{
	return LOAD(process->waitLock) == lock && ReadWaitStart(process) == since;
}

static LOCKMASK
FindConflictingModes(const KnownWait *wait)
{
	return GetLockTagsMethodTable(&wait->tag)->conflictTab[wait->mode];
}

bool
IsStillBlocked(PGPROC *waiter)
{
	const KnownWait *wait = GetKnownWait(waiter);
	const Cause *cause = &wait->cause;

	ReadBarrier();
	if (!IsStillQueued(waiter, wait->lock, wait->since))
		return false;
	switch (cause->obstacle)
	{
		case OBSTACLE_NONE:
			break;
		case OBSTACLE_TRANSACTION:
			return LOAD(cause->process->xid) == wait->tag.locktag_field1;
		case OBSTACLE_HELD:
			return LOAD(cause->proclock->tag.myLock) == wait->lock &&
				LOAD(cause->proclock->tag.myProc) == cause->process &&
				LOAD(cause->proclock->groupLeader) == cause->leader &&
				(LOAD(cause->proclock->holdMask) & FindConflictingModes(wait)) != 0;
		case OBSTACLE_QUEUED:
			return IsStillQueued(cause->process, wait->lock, cause->queued_since);
	}
	return false;
}

/*
 * Finds the backend whose top-level transaction has this id. It finds no subtransaction and no prepared transaction,
 * for which the caller must read the lock table. The search begins at the PGPROC that it found last, because many
 * waiters may have the same blocker.
 */
static Cause
FindTransaction(TransactionId xid)
{
	static int number;

	for (int i = 0; i < MaxBackends && TransactionIdIsValid(xid); i++, number = (number + 1) % MaxBackends)
	{
		PGPROC *process = &ProcGlobal->allProcs[number];

		if (LOAD(process->xid) == xid)
			return (Cause){OBSTACLE_TRANSACTION, process, process};
	}
	return (Cause){OBSTACLE_NONE};
}

/*
 * Finds the first process that holds the lock in one of these modes, or else the first that is queued for one ahead of
 * the waiter. Members of one parallel group do not block each other. The caller holds the partition's lock.
 */
static Cause
FindCause(LOCK *lock, const PGPROC *waiter, LOCKMASK conflicts)
{
	const PGPROC *group = waiter->waitProcLock->groupLeader;
	dlist_iter iter;

	dlist_foreach(iter, AsDlist(lock->procLocks))
	{
		const PROCLOCK *proclock = ContainerOf(PROCLOCK, lockLink, iter.cur);

		if ((proclock->holdMask & conflicts) != 0 && proclock->groupLeader != group)
			return (Cause){OBSTACLE_HELD, proclock->tag.myProc, proclock->groupLeader, proclock};
	}
	dlist_foreach(iter, AsDlist(lock->waitProcs))
	{
		PGPROC *ahead = QueuedProcess(iter.cur);

		if (ahead == waiter)
			break;
		if ((LOCKBIT_ON(ahead->waitLockMode) & conflicts) != 0 && ahead->waitProcLock->groupLeader != group)
			return (Cause){OBSTACLE_QUEUED, ahead, ahead->waitProcLock->groupLeader, NULL, ReadWaitStart(ahead)};
	}
	return (Cause){OBSTACLE_NONE};
}

/*
 * Notes the answer for everyone in a lock's queue. The caller holds the partition's lock. What blocks one waiter also
 * blocks those behind it that want the same mode, so a long queue needs only a few searches.
 */
static void
ReadQueue(LOCK *lock)
{
	Cause by_mode[MAX_LOCKMODES] = {0};
	dlist_iter iter;

	dlist_foreach(iter, AsDlist(lock->waitProcs))
	{
		PGPROC *waiter = QueuedProcess(iter.cur);
		KnownWait *wait = GetKnownWait(waiter);
		Cause *cause = &by_mode[waiter->waitLockMode];

		*wait = (KnownWait){lock, ReadWaitStart(waiter), lock->tag, waiter->waitLockMode};
		if (cause->obstacle == OBSTACLE_NONE || cause->leader == waiter->waitProcLock->groupLeader)
			*cause = FindCause(lock, waiter, FindConflictingModes(wait));
		wait->cause = *cause;
	}
}

/*
 * Reads the queue of the lock that a process was seen to wait for. seen->tag was copied without a lock, so the LOCK may
 * have been reused in another partition by now. The partition's lock protects it only if the waiter's myProcLocks list
 * for this partition still leads to it. We search from the end, where the awaited lock normally is.
 */
static void
ReadLockTable(PGPROC *waiter, const KnownWait *seen)
{
	uint32 hash = LockTagHashCode(&seen->tag);
	dlist_iter iter;

	for (int tries = 1; !LWLockConditionalAcquire(LockHashPartitionLock(hash), LW_SHARED); tries++)
		if (tries == MAX_PARTITION_TRIES)
			return;
	dlist_reverse_foreach(iter, AsDlist(waiter->myProcLocks[LockHashPartition(hash)]))
	{
		LOCK *lock = ContainerOf(PROCLOCK, procLink, iter.cur)->tag.myLock;

		if (lock == seen->lock)
		{
			ReadQueue(lock);
			break;
		}
	}
	LWLockRelease(LockHashPartitionLock(hash));
}

/* Replaces the last answer for a process. The caller must check the new one, because the wait may end meanwhile. */
static void
LookUpWait(PGPROC *waiter, KnownWait *wait)
{
	*wait = (KnownWait){.since = ReadWaitStart(waiter)};
	ReadBarrier();
	if ((wait->lock = LOAD_ACQUIRE(waiter->waitLock)) == NULL)
		return;
	wait->tag = wait->lock->tag;
	wait->mode = LOAD(waiter->waitLockMode);
	if (wait->tag.locktag_type == LOCKTAG_TRANSACTION)
		wait->cause = FindTransaction(wait->tag.locktag_field1);
	if (wait->cause.obstacle == OBSTACLE_NONE)
		ReadLockTable(waiter, wait);
}

/* A transaction holds the lock on its own id in this mode. */
#define TRANSACTION_MODE ExclusiveLock

/* Returns LockWait.mode, for a wait that has a cause. The result is good only if IsStillBlocked is true afterwards. */
static LOCKMODE
FindBlockingMode(const KnownWait *wait)
{
	const Cause *cause = &wait->cause;

	if (cause->obstacle == OBSTACLE_HELD)
		return pg_leftmost_one_pos32(
			(LOAD(cause->proclock->holdMask) & FindConflictingModes(wait)) | LOCKBIT_ON(NoLock));
	return cause->obstacle == OBSTACLE_QUEUED ? LOAD(cause->process->waitLockMode) : TRANSACTION_MODE;
}

LockWait
FindLockWait(PGPROC *waiter)
{
	KnownWait *wait;
	LockWait found;

	if (LOAD(waiter->waitLock) == NULL)
		return (LockWait){0};
	wait = GetKnownWait(waiter);
	if (!IsStillBlocked(waiter))
		LookUpWait(waiter, wait);
	found = (LockWait){wait->cause.leader, wait->tag, FindBlockingMode(wait)};
	return IsStillBlocked(waiter) ? found : (LockWait){0};
}

/*
 * Stores a waiter's present blocker in its mailbox. If there is none, the wait is ending. The earlier answer is then
 * kept, because the waiter will want it for its profile.
 */
static void
PostBlocker(PGPROC *waiter, TimestampTz wait_start)
{
	const PGPROC *blocker = FindLockWait(waiter).blocker;
	Mailbox *mailbox = GetSharedMailbox(NumberOfProcess(waiter));

	if (blocker == NULL || FindWaitStart(waiter) != wait_start)
		return;
	STORE(mailbox->blocker, IsPreparedTransaction(blocker) ? PREPARED_BLOCKER : LOAD(blocker->pid));
	STORE_RELEASE(mailbox->blocked_since, wait_start);
}

long
UpdateBlockers(void)
{
	static int64 updated_ms;
	int64 now_ms = ReadSystemClock() / ONE_MILLISECOND;
	TimestampTz now;

	if (now_ms < updated_ms + LONG_WAIT_MS)
		return (long) (updated_ms + MAX_UPDATE_GAP_MS - now_ms);
	updated_ms = now_ms;
	now = GetCurrentTimestamp();
	for (int number = 0; number < SharedElementCount(); number++)
	{
		PGPROC *process = &ProcGlobal->allProcs[number];
		TimestampTz wait_start = FindWaitStart(process);

		if (wait_start != 0 && TimestampDifferenceExceeds(wait_start, now, LONG_WAIT_MS))
			PostBlocker(process, wait_start);
	}
	return MAX_UPDATE_GAP_MS;
}

static int32
ReadBlocker(const Mailbox *mailbox, TimestampTz since)
{
	if (mailbox == NULL || LOAD_ACQUIRE(mailbox->blocked_since) < since)
		return NO_BLOCKER;
	return LOAD(mailbox->blocker);
}

int32
FindBlocker(int number, TimestampTz since)
{
	return ReadBlocker(GetSharedMailbox(number), since);
}

int32
FindMyBlocker(TimestampTz since)
{
	return ReadBlocker(GetMySharedMailbox(), since);
}
