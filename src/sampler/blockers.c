/*
 * blockers.c
 *	  Asks the lock manager once about each wait that lasts, and leaves the answer in the waiter's mailbox.
 */
#include "postgres.h"

#include "nodes/bitmapset.h"
#include "utils/array.h"
#include "utils/fmgrprotos.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "sampler/sampler.h"
#include "shmem.h"

#define LASTING_WAIT_MS 50

/* Asking locks the whole lock table for a moment. So the waiters of a pile-up take turns, this far apart. */
#define TURN_MS 10

/* The waiters to ask about again, by number. */
static Bitmapset *doubted;

TimestampTz
FindWaitStart(PGPROC *process)
{
	return IsLockWait(LOAD(process->wait_event_info)) ? (TimestampTz) pg_atomic_read_u64(&process->waitStart) : 0;
}

/* Returns false if the wait is ending. The answer before then stands, for the waiter's profile. */
static bool
AskForBlocker(PGPROC *process, Mailbox *mailbox, TimestampTz wait_start)
{
	ArrayType *pids = DatumGetArrayTypeP(DirectFunctionCall1(pg_blocking_pids, Int32GetDatum(LOAD(process->pid))));
	int32 blocker = NO_BLOCKER;

	if (ARR_NDIM(pids) > 0 && ARR_DIMS(pids)[0] > 0 && FindWaitStart(process) == wait_start)
		blocker = *(int32 *) ARR_DATA_PTR(pids) != 0 ? *(int32 *) ARR_DATA_PTR(pids) : PREPARED_BLOCKER;
	if (blocker != NO_BLOCKER || mailbox->blocked_since != wait_start)
		STORE(mailbox->blocker, blocker);
	STORE_RELEASE(mailbox->blocked_since, wait_start);
	return blocker != NO_BLOCKER;
}

static long
AskForNextBlocker(void)
{
	static int number;
	TimestampTz now = GetCurrentTimestamp();

	for (int i = 0; i < SharedElementCount(); i++)
	{
		PGPROC *process = &ProcGlobal->allProcs[number = (number + 1) % SharedElementCount()];
		TimestampTz wait_start = FindWaitStart(process);

		if (wait_start != 0 &&
			(wait_start != GetSharedMailbox(number)->blocked_since || bms_is_member(number, doubted)) &&
			TimestampDifferenceExceeds(wait_start, now, LASTING_WAIT_MS))
		{
			if (AskForBlocker(process, GetSharedMailbox(number), wait_start))
				doubted = bms_del_member(doubted, number);
			return TURN_MS;
		}
	}
	return LASTING_WAIT_MS;
}

long
UpdateBlockers(void)
{
	static int64 due_ms;
	int64 now_ms = ReadSystemClock() / ONE_MILLISECOND;

	if (now_ms >= due_ms)
		due_ms = now_ms + AskForNextBlocker();
	return (long) (due_ms - now_ms);
}

void
DoubtBlocker(int number)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	doubted = bms_add_member(doubted, number);
	MemoryContextSwitchTo(caller);
}

int32
FindPresentBlocker(int number, TimestampTz wait_start)
{
	return bms_is_member(number, doubted) ? NO_BLOCKER : FindBlocker(number, wait_start);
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
