/*
 * counts.c
 *	  Moves the counts of executions from the backends' slots to the store.
 *
 * A backend only ever adds to a Call's count. The worker notes beside it how much it has taken.
 */
#include "postgres.h"

#include "history/worker.h"

/* All calls are read whenever the ring has moved on by this many. */
#define URGENT_CALLS (MAX_CALLS / 4)

static void
NoteLostCounts(int count_class)
{
	Store *store = GetSharedStore();
	Step *step = &store->steps[store->header->used.steps - 1];

	STORE(step->lost_counts, step->lost_counts | 1 << count_class);
}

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
		call->node_key = 0;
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

/* Leaves alone what has never been used, and so takes no memory. */
void
TakeAllCounts(int number)
{
	uint32 last = ReadLastSerial(number);
	bool is_first_round = last < MAX_CALLS && LOAD(GetHistorySlot(number)->descriptors_end) < 2 * DESCRIPTOR_RING_BYTES;

	TakeCounts(number, last, is_first_round ? last : MAX_CALLS);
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
