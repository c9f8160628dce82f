/*
 * shared.c
 *	  The history's shared memory: requesting it, keeping room in its store, copying from it, and updating its counters.
 *
 * Only the history worker writes the store, and readers copy it without a lock; see store.h. A copy that overlaps a
 * compaction is discarded and made again. The copying code may therefore read inconsistent data, and must stay within
 * the arrays all the same.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/wait_event.h"

#include "clock/clock.h"
#include "history/store.h"

#define MEGABYTE ((Size) 1024 * 1024)

/*
 * A reader waits up to ANSWER_NS for the worker to answer a request, or for an absent worker to start and load the
 * store. It waits up to REWRITE_NS for a running worker to finish loading or compacting.
 */
#define ANSWER_NS (2 * ONE_SECOND)
#define REWRITE_NS (60 * ONE_SECOND)

/*
 * MakeRoom compacts the store once no more than this is free in any of these arrays. The margin is for what is added
 * before its next call.
 */
#define SPARE_NODES 256
#define SPARE_TEXT 32768
#define SPARE_ENTRIES 32

int history_memory_mb = 32;

static SharedArray shared_history = {"pg_tsc_instr history", 0, sizeof(SampledBackend)};

bool
RequestHistoryState(void)
{
	DefineCustomIntVariable(HISTORY_MEMORY_SETTING, "Sets the shared memory that the history's store takes.",
		"0 turns the history off.", &history_memory_mb, history_memory_mb, 0, 4096, PGC_POSTMASTER, GUC_UNIT_MB, NULL,
		NULL, NULL);
	if (history_memory_mb == 0)
		return false;
	shared_history.header_size = CACHELINEALIGN(sizeof(HistoryState)) + history_memory_mb * MEGABYTE;
	RequestSharedArray(&shared_history);
	return true;
}

HistoryState *
GetHistoryState(void)
{
	return (HistoryState *) shared_history.header;
}

Store *
GetSharedStore(void)
{
	static Store store;

	if (store.header == NULL)
		store = LayOutWithIndexes(
			shared_history.header + CACHELINEALIGN(sizeof(HistoryState)), FindRoom(history_memory_mb * MEGABYTE));
	return &store;
}

SampledBackend *
GetSampledBackend(int number)
{
	return GetSharedElement(&shared_history, number);
}

void
MakeRoom(void)
{
	Store *store = GetSharedStore();
	const StoreCounts *used = &store->header->used;

	if (likely(used->nodes + SPARE_NODES < store->room.nodes && used->text + SPARE_TEXT < store->room.text &&
			used->entries + SPARE_ENTRIES < store->room.entries && used->steps < store->room.steps))
		return;
	BeginChange(&GetHistoryState()->changes);
	CompactStore(store, store->room);
	EndChange(&GetHistoryState()->changes);
}

/* Sleeps for up to a millisecond, and accepts interrupts. */
static void
Pause(void)
{
	WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

uint32
BeginStoreRead(void)
{
	int64 began = ReadSystemClock();
	uint32 seen;

	while ((seen = BeginRead(&GetHistoryState()->changes)) == 0 || IsMidChange(seen))
	{
		if (ReadSystemClock() - began > (LOAD(GetHistoryState()->latch) ? REWRITE_NS : ANSWER_NS))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("the history has not been loaded"),
				errdetail("The sampler's background worker does that when it starts."),
				errhint("Try again. If this goes on, see the server's log and the advice in pg_tsc_status()."));
		Pause();
	}
	return seen;
}

void
AskWorker(void)
{
	uint32 request = FETCH_ADD(GetHistoryState()->requests, 1) + 1;
	Latch *latch = LOAD(GetHistoryState()->latch);
	int64 began = ReadSystemClock();

	if (latch == NULL)
		return;
	SetLatch(latch);
	while ((int32) (request - LOAD_ACQUIRE(GetHistoryState()->answered)) > 0 && LOAD(GetHistoryState()->latch) &&
		ReadSystemClock() - began < ANSWER_NS)
		Pause();
}

/*
 * Reads how much of each array is in use. The worker adds text before its node, and a step, node or wait before any
 * entry that refers to it. We read the counts in the opposite order, so the counts include everything that a counted
 * element refers to.
 */
static StoreCounts
ReadCounts(const StoreHeader *header)
{
	StoreCounts used;

	used.entries = LOAD_ACQUIRE(header->used.entries);
	used.steps = LOAD_ACQUIRE(header->used.steps);
	used.nodes = LOAD_ACQUIRE(header->used.nodes);
	used.waits = LOAD_ACQUIRE(header->used.waits);
	used.text = LOAD_ACQUIRE(header->used.text);
	return used;
}

/* Where the entries of a chosen step are in the shared store. */
typedef struct EntryRange
{
	uint32 first;
	uint32 count;
} EntryRange;

/*
 * Copies the steps that overlap these times to "steps", with first_entry adjusted for the copy, and fills "ranges" for
 * each. Returns the sizes of the copy's arrays. The ranges stay within the shared array even if a compaction is under
 * way.
 */
static StoreCounts
ChooseSteps(TimestampTz since, TimestampTz until, Step *steps, EntryRange *ranges)
{
	const Store *shared = GetSharedStore();
	StoreCounts used = ReadCounts(shared->header);
	StoreCounts chosen = {0, 0, used.nodes, used.waits, used.text};
	uint32 end = 0;

	for (uint32 i = 0; i < used.steps; i++)
	{
		Step step = shared->steps[i];
		uint32 first = end;
		uint32 next = i + 1 < used.steps ? LOAD(shared->steps[i + 1].first_entry) : used.entries;

		end = Max(Min(next, used.entries), first);
		if (TimeOfBucket(step.start) >= until || TimeOfBucket(step.start) + TimeOfBucket(step.buckets) <= since)
			continue;
		step.first_entry = chosen.entries;
		ranges[chosen.steps] = (EntryRange){first, end - first};
		steps[chosen.steps++] = step;
		chosen.entries += end - first;
	}
	return chosen;
}

/*
 * Makes a copy, which is valid only if the store was not rewritten meanwhile. "steps" and "ranges" are scratch space.
 */
static Store
TryToCopy(TimestampTz since, TimestampTz until, Step *steps, EntryRange *ranges)
{
	const Store *shared = GetSharedStore();
	StoreCounts counts = ChooseSteps(since, until, steps, ranges);
	Store copy = LayOutBlock(palloc_extended(SizeOfBlock(counts), MCXT_ALLOC_HUGE), counts);

	*copy.header = *shared->header;
	copy.header->used = counts;
	for (uint32 i = 0; i < counts.steps; i++)
		memcpy(copy.entries + steps[i].first_entry, shared->entries + ranges[i].first, ranges[i].count * sizeof(Entry));
	memcpy(copy.steps, steps, counts.steps * sizeof(Step));
	memcpy(copy.nodes, shared->nodes, counts.nodes * sizeof(StackNode));
	memcpy(copy.waits, shared->waits, counts.waits * sizeof(WaitLabel));
	memcpy(copy.text, shared->text, counts.text);
	return copy;
}

/*
 * Removes the marks of held entries (see IsHeld) from a copy. Returns false if the copy must be made again, because the
 * worker moved such an entry to a node that is too new to be in the copy.
 */
static bool
UnmarkEntries(Store *copy)
{
	StoreCounts used = copy->header->used;
	uint32 highest_node = 0;

	for (Entry *entry = copy->entries; entry < copy->entries + used.entries; entry++)
	{
		entry->wait = WaitOfEntry(entry);
		highest_node = Max(highest_node, entry->node);
	}
	return highest_node < used.nodes;
}

Store
CopyStore(TimestampTz since, TimestampTz until)
{
	Step *steps = palloc(MAX_STEPS * sizeof(Step));
	EntryRange *ranges = palloc(MAX_STEPS * sizeof(EntryRange));

	for (;;)
	{
		uint32 seen = BeginStoreRead();
		Store copy = TryToCopy(since, until, steps, ranges);

		if (ReadWasStable(&GetHistoryState()->changes, seen) && UnmarkEntries(&copy))
		{
			pfree(steps);
			pfree(ranges);
			return copy;
		}
		pfree(copy.header);
		CHECK_FOR_INTERRUPTS();
	}
}

/*
 * The counters for dashboards. The worker adds to them here, and pg_tsc_history_counters reads them without a lock.
 */

static int64
PriorityOfCounter(const StatementCounter *counter)
{
	return counter->inherited_us + counter->us;
}

/* Returns a statement's counter. If it has none, it takes over the one with the lowest priority in the set. */
static StatementCounter *
EnsureCounter(CounterSet *set, int64 query_id)
{
	StatementCounter *lowest = set->counters;

	for (StatementCounter *counter = set->counters; counter < set->counters + COUNTERS_PER_SET; counter++)
	{
		if (counter->query_id == query_id)
			return counter;
		lowest = PriorityOfCounter(counter) < PriorityOfCounter(lowest) ? counter : lowest;
	}
	BeginChange(&set->changes);
	*lowest = (StatementCounter){query_id, 0, PriorityOfCounter(lowest)};
	EndChange(&set->changes);
	return lowest;
}

void
AddToWaitCounter(Counters *counters, WaitType type, int64 us)
{
	STORE(counters->by_type[type], counters->by_type[type] + us);
}

void
AddToStatementCounter(Counters *counters, int64 query_id, int64 us)
{
	StatementCounter *counter;

	if (query_id == 0 || us == 0)
		return;
	counter = EnsureCounter(&counters->by_statement[(uint64) query_id % COUNTER_SETS], query_id);
	STORE(counter->us, counter->us + us);
}
