/*
 * counts.c
 *	  Moves the counts of executions from the backends' history slots to the store. Runs in the history worker.
 *
 * Times are sampled, but executions are counted exactly. A backend's slot has a ring of Calls (see backend.h), and the
 * backend increments a Call's count at each execution. The worker never resets that count. It records in
 * Call.seen_count how much it has taken, and adds the difference to the store's last step.
 *
 * A backend replaces a Call with an unread count only if it has no other, which takes an absent worker and thousands of
 * different statements. It then reports the loss. That statement's nodes are marked, so that readers show no count for
 * it rather than one that is too low. The counts of all other statements stay exact.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "history/worker.h"

/*
 * Adds a call's executions since its count was last taken to the store. Those of a plan count for its statement too.
 * Unless "must", a count is left for later while the backend has not been able to send the call's descriptors.
 */
static void
TakeCount(int number, Call *call, bool must)
{
	uint32 serial = LOAD(call->serial);
	uint32 taken = call->seen_serial == serial ? call->seen_count : 0;
	CopiedCall copy;
	CallNodes nodes;

	/* If the backend replaces this call while we read it, it reports any loss itself. */
	if (LOAD(call->count) == taken || !CopyCall(number, serial, &copy))
		return;
	MakeRoom();
	if (!must && !IsDescribed(&copy))
		return;
	nodes = ResolveCall(&copy);
	if (nodes.own == NO_STACK_NODE)
		ReportLoss(copy.facts.id);
	else
	{
		NoteQueryId(nodes.callee, &copy.facts);
		if (!copy.facts.is_enclosed && !copy.facts.is_rule_action)
			AddEntry(GetSharedStore(), (Entry){nodes.callee, CALL_COUNT, copy.count - taken});
		if (nodes.own != nodes.callee)
			AddEntry(GetSharedStore(), (Entry){nodes.own, CALL_COUNT, copy.count - taken});
	}
	AdoptCall(call, serial);
	STORE_RELEASE(call->seen_count, copy.count);
}

void
TakeAllCounts(int number)
{
	HistorySlot *slot = GetHistorySlot(number);
	uint32 executions = LOAD_ACQUIRE(slot->executions);
	uint32 used = LOAD(slot->used_calls);

	if (executions == slot->seen_executions)
		return;
	for (uint32 index = 0; index < used; index++)
		TakeCount(number, &slot->calls[index], true);
	STORE_RELEASE(slot->seen_executions, executions);
}

/* Could so many calls have unread counts that the backend will soon find none to replace? */
static bool
MayRunOutOfCalls(const HistorySlot *slot)
{
	return LOAD(slot->used_calls) > MAX_CALLS / 2 && LOAD(slot->executions) - slot->seen_executions >= MAX_CALLS / 2;
}

bool
HasUrgentCounts(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);

	return LOAD(slot->last_serial) != slot->seen_serial || MayRunOutOfCalls(slot) ||
		LOAD(slot->descriptors_end) > Max(slot->descriptors_read, LOAD(slot->descriptors_start));
}

/* A new call is resolved at once, while its caller is surely still in the ring. */
void
TakeUrgentCounts(int number)
{
	HistorySlot *slot = GetHistorySlot(number);
	uint32 last = LOAD_ACQUIRE(slot->last_serial);
	uint32 used = LOAD(slot->used_calls);

	ReceiveDescriptors(number);
	for (uint32 serial = last - Min(last - slot->seen_serial, MAX_CALLS); serial != last;)
		if (++serial % MAX_CALLS < used)
			TakeCount(number, &slot->calls[serial % MAX_CALLS], false);
	slot->seen_serial = last;
	if (MayRunOutOfCalls(slot))
		TakeAllCounts(number);
}

/* Returns how many of an id's bits are set in a filter of losses. */
static int
CountLossBits(const uint64 *filter, uint64 id)
{
	int count = 0;

	for (int probe = 0; probe < LOSS_PROBES; probe++)
		count += (int) (filter[LossBitOf(id, probe) / 64] >> LossBitOf(id, probe) % 64 & 1);
	return count;
}

/*
 * The losses go to Store.losses, for nodes that are added later. The nodes that exist are tested against the finer
 * filter that was reported. A backend may be halfway through setting its bits, so an id counts if some
 * of its bits are new, and the others came the time before.
 */
void
TakeLosses(void)
{
	static uint64 latest[LOSS_BITS / 64];
	HistoryCommon *common = GetHistoryCommon();
	Store *store = GetSharedStore();
	const Step *step = &store->steps[store->header->used.steps - 1];
	uint64 *filter;

	if (!EXCHANGE(common->has_losses, false))
		return;
	filter = palloc(sizeof(latest));
	for (int word = 0; word < LOSS_BITS / 64; word++)
	{
		uint64 bits = LOAD(common->losses[word]) != 0 ? EXCHANGE(common->losses[word], 0) : 0;

		filter[word] = bits | latest[word];
		latest[word] = bits;
		for (; bits != 0; bits &= bits - 1)
		{
			int32 *cell = &store->losses[(64 * word + pg_rightmost_one_pos64(bits)) / LOSS_BITS_PER_CELL];

			*cell = Max(*cell, step->start + step->buckets);
		}
	}
	for (StackNode *node = store->nodes + FIXED_NODES; node < store->nodes + store->header->used.nodes; node++)
		if ((node->kind == ROW_STATEMENT || node->parent == NO_STACK_NODE) &&
			CountLossBits(filter, (uint64) node->id) == LOSS_PROBES && CountLossBits(latest, (uint64) node->id) > 0)
			MarkUncounted(node, step->start, step->start + step->buckets);
	pfree(filter);
}
