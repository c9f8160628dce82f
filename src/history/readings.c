/*
 * readings.c
 *	  Reads what a backend is doing at one moment, for the history worker: its slot, its wait event and its status.
 *
 * The worker disturbs what it samples. It may wake on the CPU of a client or a connection pooler, which then sends
 * nothing until the round is over. That client's backend soon finishes its statement and goes idle. A round takes about
 * as long as a short statement, so a backend that was read in its turn would be found idle far too often.
 *
 * Therefore a round begins by reading the backends that have lately been at work, which takes only microseconds. The
 * readings are kept until each backend's turn, when sample.c makes a sample of them. The functions are documented in
 * worker.h.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/worker.h"

/* How often ReadSlot tries to get a consistent reading. */
#define MAX_TRIES 3

/* A backend counts as busy for this long after its client has sent a statement. */
#define BUSY_US (60 * USECS_PER_SEC)

typedef struct EarlyReading
{
	int number;
	pid_t pid; /* in the PGPROC, which another process may take before its turn */
	BackendReading reading;
} EarlyReading;

/* What ReadBusyBackends has read in this round, in ascending order of number. */
static EarlyReading *early_readings;
static int early_count;
static int next_early; /* the first whose backend has not had its turn */

/* The numbers of the backends that this round has found busy so far. The next round reads them early. */
static int *busy_numbers;
static int busy_count;

bool
OwnsSlot(int number)
{
	return LOAD_ACQUIRE(GetHistorySlot(number)->pid) == LOAD(ProcGlobal->allProcs[number].pid);
}

/*
 * Returns the backend's site within its innermost call. A plan that we time keeps its current node in the backend's
 * Position rather than in the slot; see HistorySite in sampler/position.h.
 */
static int32
ReadSite(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const Position *position = GetSharedPosition(number);
	uintptr_t run = LOAD_ACQUIRE(position->run);
	int32 plan_node = LOAD_ACQUIRE(position->node);
	uintptr_t activation = LOAD_ACQUIRE(slot->at.activation);
	int32 site = activation == run && LOAD_ACQUIRE(position->run) == run ? plan_node : LOAD_ACQUIRE(slot->at.site);

	return FindInnermostSite(slot, position, activation, site);
}

/*
 * Tries again if the slot or the wait event changes meanwhile. If they keep changing, the sample counts for the last
 * call that we read, at no particular site.
 */
BackendReading
ReadSlot(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const uint32 *event = &ProcGlobal->allProcs[number].wait_event_info;
	BackendReading reading = {SLOT_IDLE, NO_CALL};

	for (int tries = 0; tries < MAX_TRIES; tries++)
	{
		uint32 moves;

		reading.event = LOAD_ACQUIRE(*event);
		reading.identified_count = LOAD_ACQUIRE(slot->identified_count);
		if (!OwnsSlot(number))
			return reading;
		reading.state = LOAD_ACQUIRE(slot->state);
		reading.message = LOAD_ACQUIRE(slot->message);
		moves = LOAD_ACQUIRE(slot->moves);
		reading.tags = LOAD_ACQUIRE(slot->tags);
		reading.call = LOAD_ACQUIRE(slot->call);
		reading.site = ReadSite(number);
		if (LOAD_ACQUIRE(slot->moves) == moves && LOAD_ACQUIRE(*event) == reading.event &&
			LOAD_ACQUIRE(slot->identified_count) == reading.identified_count)
			return reading;
	}
	reading.site = SITE_OWN;
	return reading;
}

static BackendReading
ReadBackend(int number)
{
	BackendReading reading = ReadSlot(number);

	/*
	 * A process that has been granted its lock shows the wait event until it gets a CPU. Nobody blocks it any more, so
	 * it counts as running, like any other process that only lacks a CPU.
	 */
	if (IsLockWait(reading.event) && LOAD(ProcGlobal->allProcs[number].waitLock) == NULL)
		reading.event = 0;
	if (reading.state == SLOT_IN_STATEMENT || !IsIdleWait(reading.event) || reading.event == WAIT_EVENT_CLIENT_WRITE)
		reading.status = ReadStatus(&ProcGlobal->allProcs[number]);
	return reading;
}

void
ReadBusyBackends(void)
{
	if (early_readings == NULL)
	{
		busy_numbers = MemoryContextAlloc(TopMemoryContext, SharedElementCount() * sizeof(int));
		early_readings = MemoryContextAlloc(TopMemoryContext, SharedElementCount() * sizeof(EarlyReading));
	}
	for (int i = 0; i < busy_count; i++)
	{
		EarlyReading *early = &early_readings[i];

		early->number = busy_numbers[i];
		early->pid = LOAD_ACQUIRE(ProcGlobal->allProcs[early->number].pid);
		early->reading = ReadBackend(early->number);
	}
	early_count = busy_count;
	next_early = busy_count = 0;
}

BackendReading
TakeReading(int number, TimestampTz now)
{
	BackendReading reading;

	while (next_early < early_count && early_readings[next_early].number < number)
		next_early++;
	if (next_early < early_count && early_readings[next_early].number == number &&
		early_readings[next_early].pid == LOAD(ProcGlobal->allProcs[number].pid))
		reading = early_readings[next_early].reading;
	else
		reading = ReadBackend(number);
	if (now - reading.message < BUSY_US)
	{
		Assert(busy_count == 0 || busy_numbers[busy_count - 1] < number);
		busy_numbers[busy_count++] = number;
	}
	return reading;
}
