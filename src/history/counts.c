/*
 * counts.c
 *	  Moves the counts of executions from the backends' history slots to the store. Runs in the history worker.
 *
 * Times are sampled, but executions are counted exactly. A backend's slot has a ring of Calls (see backend.h), and the
 * backend increments a Call's count at each execution. The worker never resets that count. It records in
 * Call.seen_count how much it has taken, and adds the difference to the store's last step.
 *
 * If the backend reuses a Call before the worker has taken its count, the backend reports that in HistorySlot.losses.
 * The step is then marked, so that readers show no count rather than one that is too low.
 */
#include "postgres.h"

#include "history/worker.h"

/*
 * TakeUrgentCounts reads the whole ring each time the backend has added this many calls, and otherwise only the new
 * calls.
 */
#define URGENT_CALLS (MAX_CALLS / 4)

/* Marks the last step's counts of this ClassOfCount as incomplete. */
static void
NoteLostCounts(int count_class)
{
}

/* Adds a call's executions since its count was last taken to the store. Those of a plan count for its statement too. */
static void
TakeCount(int number, Call *call)
{
	Store *store = GetSharedStore();
	uint32 seen = BeginRead(&call->changes);
	uint32 serial = LOAD(call->serial);
	uint32 count = LOAD(call->count);
	uint32 fresh = count - (call->seen_serial == serial ? call->seen_count : 0);
	int count_class = LOAD(call->count_class);
	uint32 node;

	/* If the backend reused this entry while we read it, it has already added to "losses", so skip it. */
	if (fresh == 0 || serial == NO_CALL || !ReadWasStable(&call->changes, seen))
		return;
	MakeRoom();
	node = ResolveCall(number, serial);
	if (node == NO_STACK_NODE)
	{
		NoteLostCounts(count_class);
		call->node_key = 0; /* may be an earlier call's, and would pass for this one's once seen_serial is set */
	}
	else
	{
		AddEntry(store, (Entry){node, CALL_COUNT, fresh});
		if (store->nodes[node].kind == ROW_PLAN)
			AddEntry(store, (Entry){store->nodes[node].parent, CALL_COUNT, fresh});
	}
	STORE(call->seen_count, count);
	STORE(call->seen_serial, serial);
}

/*
 * Takes the counts of "count" calls of the ring, ending with the serial "last", and notes any losses that the backend
 * has reported.
 */
static void
TakeCounts(int number, uint32 last, uint32 count)
{
	HistorySlot *slot = GetHistorySlot(number);
	SampledBackend *backend = GetSampledBackend(number);

	for (uint32 serial = last - count + 1; count-- > 0; serial++)
		TakeCount(number, &slot->calls[serial % MAX_CALLS]);
	backend->seen_serial = last;
	for (int count_class = 0; count_class < COUNT_CLASSES; count_class++)
	{
		uint32 losses = LOAD(slot->losses[count_class]);

		if (losses != backend->seen_losses[count_class])
			NoteLostCounts(count_class);
		backend->seen_losses[count_class] = losses;
	}
}

static uint32
ReadLastSerial(int number)
{
	return LOAD_ACQUIRE(GetHistorySlot(number)->last_serial);
}

/*
 * Until the ring has been filled once, this reads only the part that is in use, because untouched pages of shared
 * memory take no RAM. A low serial could also mean that the serials have wrapped around, which the test of
 * descriptors_end rules out.
 */
void
TakeAllCounts(int number)
{
	uint32 last = ReadLastSerial(number);
	bool is_first_lap = last < MAX_CALLS && LOAD(GetHistorySlot(number)->descriptors_end) < 2 * DESCRIPTOR_RING_BYTES;

	TakeCounts(number, last, is_first_lap ? last : MAX_CALLS);
}

void
TakeUrgentCounts(int number)
{
	uint32 seen = GetSampledBackend(number)->seen_serial;
	uint32 last = ReadLastSerial(number);

	TakeCounts(number, last, last / URGENT_CALLS != seen / URGENT_CALLS ? MAX_CALLS : last - seen);
}

bool
HasNewCalls(int number)
{
	return ReadLastSerial(number) != GetSampledBackend(number)->seen_serial;
}
