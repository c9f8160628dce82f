/*
 * blockers.c
 *	  Finds out which process blocks a backend that waits for a heavyweight lock.
 *
 * The waiting backend is asleep, so the background worker's main thread does this for it. The worker calls
 * pg_blocking_pids once for each wait that has lasted LONG_WAIT_MS, and again if RecheckBlocker asks for that. It
 * leaves the answer in the waiter's mailbox, the struct in shared memory through which the backend also receives its
 * samples.
 */
#include "postgres.h"

#include "nodes/bitmapset.h"
#include "utils/array.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "sampler/sampler.h"

#define LONG_WAIT_MS 50

/*
 * pg_blocking_pids locks every partition of the lock table for a moment. When many backends are waiting, we therefore
 * look up one at a time, this far apart.
 */
#define LOOKUP_INTERVAL_MS 10

/* The PGPROC indexes of the waiters that were passed to RecheckBlocker, and have had no new answer since. */
static Bitmapset *waiters_to_recheck;

TimestampTz
FindWaitStart(PGPROC *process)
{
	return IsLockWait(LOAD(process->wait_event_info)) ? (TimestampTz) pg_atomic_read_u64(&process->waitStart) : 0;
}

/*
 * Stores a waiter's first blocker in its mailbox. Returns false if there is none, which means that the wait is ending.
 * An earlier answer about the same wait is then kept, because the waiter will want it for its profile.
 */
static bool
LookUpBlocker(PGPROC *process, Mailbox *mailbox, TimestampTz wait_start)
{
	ArrayType *pids = DatumGetArrayTypeP(DirectFunctionCall1(pg_blocking_pids, Int32GetDatum(LOAD(process->pid))));
	int32 blocker = NO_BLOCKER;

	/* pg_blocking_pids reports a prepared transaction as pid 0. */
	if (ARR_NDIM(pids) > 0 && ARR_DIMS(pids)[0] > 0 && FindWaitStart(process) == wait_start)
		blocker = *(int32 *) ARR_DATA_PTR(pids) != 0 ? *(int32 *) ARR_DATA_PTR(pids) : PREPARED_BLOCKER;
	if (blocker != NO_BLOCKER || mailbox->blocked_since != wait_start)
		STORE(mailbox->blocker, blocker);
	STORE_RELEASE(mailbox->blocked_since, wait_start);
	return blocker != NO_BLOCKER;
}

/*
 * Looks up the blocker of the next waiter that needs it, going round the PGPROCs so that each gets its turn. Returns
 * the milliseconds until the next call.
 */
static long
LookUpNextBlocker(void)
{
	static int number;
	TimestampTz now = GetCurrentTimestamp();

	for (int i = 0; i < SharedElementCount(); i++)
	{
		PGPROC *process = &ProcGlobal->allProcs[number = (number + 1) % SharedElementCount()];
		TimestampTz wait_start = FindWaitStart(process);

		if (wait_start != 0 &&
			(wait_start != GetSharedMailbox(number)->blocked_since || bms_is_member(number, waiters_to_recheck)) &&
			TimestampDifferenceExceeds(wait_start, now, LONG_WAIT_MS))
		{
			if (LookUpBlocker(process, GetSharedMailbox(number), wait_start))
				waiters_to_recheck = bms_del_member(waiters_to_recheck, number);
			return LOOKUP_INTERVAL_MS;
		}
	}
	return LONG_WAIT_MS;
}

long
UpdateBlockers(void)
{
	static int64 due_ms;
	int64 now_ms = ReadSystemClock() / ONE_MILLISECOND;

	if (now_ms >= due_ms)
		due_ms = now_ms + LookUpNextBlocker();
	return (long) (due_ms - now_ms);
}

void
RecheckBlocker(int number)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	waiters_to_recheck = bms_add_member(waiters_to_recheck, number);
	MemoryContextSwitchTo(caller);
}

int32
FindConfirmedBlocker(int number, TimestampTz wait_start)
{
	return bms_is_member(number, waiters_to_recheck) ? NO_BLOCKER : FindBlocker(number, wait_start);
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
