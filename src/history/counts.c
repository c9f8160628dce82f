/*
 * counts.c
 *	  Moves the counts of executions from the backends' history slots to the store. Runs in the history worker.
 *
 * Times are sampled, but executions are counted exactly. A backend's slot has a ring of Calls (see backend.h), and the
 * backend increments a Call's count at each execution. The worker never resets that count. It records in
 * Call.seen_count how much it has taken, and adds the difference to the store's last step. The counts of executions
 * that have ended, and their latencies, it takes out of the slot instead; see executions.h.
 *
 * A backend replaces a Call with an unread count only if it has no other, which takes an absent worker and thousands of
 * different statements. It then reports the loss. That statement's nodes are marked, so that readers show no count for
 * it rather than one that is too low. The counts of all other statements stay exact.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "history/worker.h"

static void
AddCount(uint32 node, CountKind kind, int64 value)
{
	AddEntry(GetSharedStore(), (Entry){node, SECTION_COUNTS, kind, value});
}

/*
 * Moves a call's counts of ended executions from the slot to "counts", which is indexed by CountKind. If the backend
 * has replaced the Call meanwhile, they may belong to either call. We then report a loss for both, and return false.
 */
static bool
TakeEndedCounts(const CopiedCall *copy, int64 *counts)
{
	HistorySlot *slot = GetHistorySlot(copy->number);
	int64 *shared = slot->ended.counts[copy->serial % MAX_CALLS];
	CopiedCall again;

	for (int i = 0; i < SLOT_COUNTS; i++)
		counts[COUNT_ENDED + i] = LOAD(shared[i]) != 0 ? EXCHANGE(shared[i], 0) : 0;
	if (CopyCall(copy->number, copy->serial, &again))
		return true;
	ReportLoss(copy->facts.id);
	ReportLoss(LOAD(slot->calls[copy->serial % MAX_CALLS].facts.id));
	return false;
}

static void
AddToDatabaseCounters(const CallFacts *facts, const int64 *counts)
{
	DatabaseCounters *counters = EnsureDatabaseCounters(facts->database);

	AddToCounter(facts->kind == CALLEE_REQUEST ? &counters->connections : &counters->calls,
		counts[COUNT_ENDED] + counts[COUNT_UNMEASURED]);
	AddToCounter(&counters->errors, counts[COUNT_ERRORS]);
}

/*
 * Adds a call's executions since its counts were last taken to the store. Those of a plan count for its statement too.
 * Unless "must" is set, they are left for later if the backend has not yet been able to send the call's descriptors,
 * which have its text and plan.
 */
static void
TakeCount(int number, uint32 index, bool must)
{
	HistorySlot *slot = GetHistorySlot(number);
	Call *call = &slot->calls[index];
	uint32 serial = LOAD(call->serial);
	uint32 taken = call->seen_serial == serial ? call->seen_count : 0;
	bool has_ended = LOAD(call->facts.caller) == NO_CALL && HasEndedCounts(&slot->ended, index);
	int64 counts[COUNT_KINDS] = {0};
	CopiedCall copy;
	CallNodes nodes;

	/* If the backend replaces this call while we read it, it reports any loss itself. */
	if ((LOAD(call->count) == taken && !has_ended) || !CopyCall(number, serial, &copy))
		return;
	MakeRoom();
	if (!must && !IsDescribed(&copy))
		return;
	nodes = ResolveCall(&copy);
	if (has_ended && !TakeEndedCounts(&copy, counts))
		return;
	if (!copy.facts.is_enclosed && !copy.facts.is_rule_action)
		counts[COUNT_STARTED] = copy.count - taken;
	if (copy.facts.is_unmeasured)
		counts[COUNT_UNMEASURED] = counts[COUNT_STARTED];
	if (copy.facts.caller == NO_CALL)
		AddToDatabaseCounters(&copy.facts, counts);
	if (nodes.own == NO_STACK_NODE)
		ReportLoss(copy.facts.id);
	else
	{
		NoteQueryId(nodes.callee, &copy.facts);
		for (CountKind kind = 0; kind < COUNT_KINDS; kind++)
			AddCount(nodes.callee, kind, counts[kind]);
		if (nodes.own != nodes.callee)
			AddCount(nodes.own, COUNT_STARTED, copy.count - taken);
	}
	AdoptCall(call, serial);
	STORE_RELEASE(call->seen_count, copy.count);
}

static void
TakeLatencies(int number)
{
	EndedExecutions *ended = &GetHistorySlot(number)->ended;
	uint32 begun = LOAD_ACQUIRE(ended->cells_begun);

	/* We emptied all cells last time, so none can have a count unless the backend has taken a free cell since. */
	if (begun == ended->seen_cells_begun)
		return;
	for (int i = 0; i < LATENCY_CELLS; i++)
	{
		uint64 cell = LOAD(ended->cells[i]) != 0 ? EXCHANGE(ended->cells[i], 0) : 0;
		uint32 statement;

		if (cell == 0)
			continue;
		MakeRoom();
		statement = ResolveSite(number, (uint32) (cell >> (CELL_BIN_BITS + CELL_COUNT_BITS)), SITE_OWN);
		if (statement != NO_STACK_NODE)
			AddEntry(GetSharedStore(),
				(Entry){statement, SECTION_LATENCIES, (cell >> CELL_COUNT_BITS) % (1 << CELL_BIN_BITS),
					(int64) (cell % (1 << CELL_COUNT_BITS))});
	}
	ended->seen_cells_begun = begun;
}

void
TakeAllCounts(int number)
{
	HistorySlot *slot = GetHistorySlot(number);
	uint32 executions = LOAD_ACQUIRE(slot->executions);
	uint32 used = LOAD(slot->used_calls);

	if (executions == slot->seen_executions)
		return;
	TakeSlowExecutions(number);
	TakeLatencies(number);
	for (uint32 index = 0; index < used; index++)
		TakeCount(number, index, true);
	STORE_RELEASE(slot->seen_executions, executions);
}

static bool
MayRunOutOfCells(const HistorySlot *slot)
{
	return LOAD(slot->ended.cells_begun) - slot->ended.seen_cells_begun >= LATENCY_CELLS / 4;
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

	return LOAD(slot->last_serial) != slot->seen_serial || MayRunOutOfCalls(slot) || MayRunOutOfCells(slot) ||
		LOAD(slot->descriptors_end) > Max(slot->descriptors_read, LOAD(slot->descriptors_start));
}

/*
 * The count of a new Call is taken at once, because finding its stack node needs the Call of its caller, which the
 * backend may later replace.
 */
void
TakeUrgentCounts(int number)
{
	HistorySlot *slot = GetHistorySlot(number);
	uint32 last = LOAD_ACQUIRE(slot->last_serial);
	uint32 used = LOAD(slot->used_calls);

	ReceiveDescriptors(number);
	for (uint32 serial = last - Min(last - slot->seen_serial, MAX_CALLS); serial != last;)
		if (++serial % MAX_CALLS < used)
			TakeCount(number, serial % MAX_CALLS, false);
	slot->seen_serial = last;
	if (MayRunOutOfCalls(slot) || MayRunOutOfCells(slot))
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
 * Empties the Bloom filter in which ReportLoss sets bits. They are added to the coarser Store.losses, for stack nodes
 * that are added later. The nodes that exist are tested against the bits themselves. A backend may be halfway through
 * setting an id's bits, so an id also counts as lost if some of its bits are new and our previous call took the others.
 */
void
TakeLosses(void)
{
	static uint64 latest[LOSS_BITS / 64];
	HistoryCommon *common = GetHistoryCommon();
	Store *store = GetSharedStore();
	const Step *step = GetLastStep(store);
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

			*cell = Max(*cell, EndBucket(step));
		}
	}
	for (StackNode *node = store->nodes + FIXED_NODES; node < store->nodes + store->header->used.nodes; node++)
		if ((node->kind == ROW_STATEMENT || (node->parent == NO_STACK_NODE && node->kind != ROW_NAME)) &&
			CountLossBits(filter, (uint64) node->id) == LOSS_PROBES && CountLossBits(latest, (uint64) node->id) > 0)
			MarkUncounted(node, step->start, EndBucket(step));
	pfree(filter);
}
