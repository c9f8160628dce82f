/*
 * counts.c
 *	  A backend only adds to a count. The worker notes beside it how much it has taken.
 */
#include "postgres.h"

#include "history/counts.h"
#include "history/names.h"
#include "history/store.h"

/* All calls are read whenever the ring has moved on by this many. */
#define URGENT_CALLS (MAX_CALLS / 4)

static void
NoteLostCounts(int count_class)
{
	Sums *sums = GetSharedSums();
	Step *step = &sums->steps[sums->census->used.steps - 1];

	STORE(step->lost_counts, step->lost_counts | 1 << count_class);
}

static void
TakeCount(int number, Call *call)
{
	Sums *sums = GetSharedSums();
	uint32 serial = __atomic_load_n(&call->serial, __ATOMIC_ACQUIRE);
	uint32 count = LOAD(call->count);
	uint32 fresh = count - (call->seen_serial == serial ? call->seen_count : 0);
	int count_class = LOAD(call->count_class);
	uint32 name;

	/* Whoever has overwritten it has owned up to the loss. */
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	if (fresh == 0 || serial == NO_CALL || LOAD(call->serial) != serial)
		return;
	MakeRoom();
	name = NameCall(number, serial);
	if (name == NO_NAME)
	{
		NoteLostCounts(count_class);
		call->name = 0;
	}
	else
	{
		AddCell(sums, (Cell){name, CALL_COUNT, fresh});
		if (sums->names[name].kind == ROW_PLAN)
			AddCell(sums, (Cell){sums->names[name].parent, CALL_COUNT, fresh});
	}
	STORE(call->seen_count, count);
	STORE(call->seen_serial, serial);
}

static void
TakeCounts(int number, uint32 last, uint32 count)
{
	Trail *trail = GetSharedTrail(number);
	Watched *watched = GetWatched(number);

	for (uint32 serial = last - count + 1; count-- > 0; serial++)
		TakeCount(number, &trail->calls[serial % MAX_CALLS]);
	watched->seen_serial = last;
	for (int count_class = 0; count_class < COUNT_CLASSES; count_class++)
	{
		uint32 losses = LOAD(trail->losses[count_class]);

		if (losses != watched->seen_losses[count_class])
			NoteLostCounts(count_class);
		watched->seen_losses[count_class] = losses;
	}
}

static uint32
ReadLastSerial(int number)
{
	return __atomic_load_n(&GetSharedTrail(number)->last_serial, __ATOMIC_ACQUIRE);
}

/* Leaves alone what has never been used, and so takes no memory. */
void
TakeAllCounts(int number)
{
	uint32 last = ReadLastSerial(number);
	bool is_first_round = last < MAX_CALLS && LOAD(GetSharedTrail(number)->outlines_end) < 2 * OUTLINE_RING_BYTES;

	TakeCounts(number, last, is_first_round ? last : MAX_CALLS);
}

void
TakeUrgentCounts(int number)
{
	uint32 seen = GetWatched(number)->seen_serial;
	uint32 last = ReadLastSerial(number);

	TakeCounts(number, last, last / URGENT_CALLS != seen / URGENT_CALLS ? MAX_CALLS : last - seen);
}

bool
HasNewCalls(int number)
{
	return ReadLastSerial(number) != GetWatched(number)->seen_serial;
}
