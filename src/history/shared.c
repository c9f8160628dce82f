/*
 * shared.c
 *	  The history's shared memory: requesting it, keeping room in its store, and copying from it. See shared.h.
 *
 * Only the history worker writes the store, and readers copy it without a lock. A copy that overlaps a compaction is
 * discarded and made again. The copying code may therefore read inconsistent data, and must stay within the arrays all
 * the same. Of the words from store.h, a "step" is an interval of time, its "entries" are its totals, and "events" are
 * slow calls and lock holds.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "clock/clock.h"
#include "history/shared.h"

#define MEGABYTE ((Size) 1024 * 1024)

/*
 * A reader waits up to ANSWER_NS for the worker to answer a request, or for an absent worker to start and load the
 * store. It waits up to REWRITE_NS for a running worker to finish loading or compacting.
 */
#define ANSWER_NS (2 * ONE_SECOND)
#define REWRITE_NS (60 * ONE_SECOND)

/*
 * MakeRoom packs or compacts the store once no more than this is free in any of these arrays. The margin is for what is
 * added before its next call.
 */
#define SPARE_NODES 256
#define SPARE_TEXT 32768
#define SPARE_ENTRIES 64
#define SPARE_EVENTS 4

int history_memory_mb = 64;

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
BeginRewrite(void)
{
	BeginChange(&GetHistoryState()->changes);
}

void
EndRewrite(void)
{
	GetHistoryState()->rewrites++;
	EndChange(&GetHistoryState()->changes);
}

/* Is there room in all arrays but those of the entries? */
static inline bool
HasSpareRoom(const Store *store)
{
	const StoreCounts *used = &store->header->used;

	return used->nodes + SPARE_NODES < store->room.nodes && used->text + SPARE_TEXT < store->room.text &&
		used->steps < store->room.steps &&
		used->slow_calls + store->header->pending_slow_calls + SPARE_EVENTS < store->room.slow_calls &&
		used->holds + store->header->pending_holds + SPARE_EVENTS < store->room.holds;
}

/*
 * Packs the last step's entries (entries.h), and compacts the store if that does not leave enough room. Packing skips
 * the entries that held.c may still move, so those can pile up in earlier steps and also force a compaction.
 */
static pg_noinline void
PackOrCompact(Store *store)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr packing", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	BeginChange(&GetHistoryState()->changes);
	if (HasSpareRoom(store) && PackLastStep(store) && store->header->used.entries < store->room.entries / 4 * 3)
		EndChange(&GetHistoryState()->changes);
	else
	{
		PublishEvents(store);
		CompactStore(store, store->room);
		EndRewrite();
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

void
MakeRoom(void)
{
	Store *store = GetSharedStore();

	if (unlikely(!HasSpareRoom(store) || store->header->used.entries + SPARE_ENTRIES >= store->room.entries))
		PackOrCompact(store);
}

void
CloseLastStep(void)
{
	Store *store = GetSharedStore();

	PublishEvents(store);
	if (store->header->used.steps > 0 &&
		(store->header->used.entries > GetLastStep(store)->first_entry || !HasSpareRoom(store)))
		PackOrCompact(store);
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
 * Reads how much of each array is in use, but for those of the events. The worker adds text before its node, and a
 * step, node or wait before any entry or event that refers to it. We read the counts in the opposite order, so the
 * counts include everything that a counted element refers to.
 */
static StoreCounts
ReadCounts(const StoreHeader *header)
{
	StoreCounts used = {0};

	used.entries = LOAD_ACQUIRE(header->used.entries);
	used.packed = LOAD_ACQUIRE(header->used.packed);
	used.steps = LOAD_ACQUIRE(header->used.steps);
	used.nodes = LOAD_ACQUIRE(header->used.nodes);
	used.waits = LOAD_ACQUIRE(header->used.waits);
	used.text = LOAD_ACQUIRE(header->used.text);
	return used;
}

/* A part of one of the shared store's arrays. */
typedef struct Range
{
	uint32 first;
	uint32 count;
} Range;

/*
 * A step that is to be copied, with its offsets adjusted for the copy, and where its entries are in the shared store.
 */
typedef struct ChosenStep
{
	Step step;
	Range unpacked;
	Range sections[SECTIONS];
} ChosenStep;

/* Returns the range from *first to "end", and moves *first there. It stays within "limit" even during a compaction. */
static Range
TakeRange(uint32 *first, uint32 end, uint32 limit)
{
	Range range = {*first, Max(Min(end, limit), *first) - *first};

	*first += range.count;
	return range;
}

/* Fills "chosen" with the steps that overlap these times. Returns the sizes of the copy's arrays. */
static StoreCounts
ChooseSteps(TimestampTz since, TimestampTz until, SectionSet sections, ChosenStep *chosen)
{
	const Store *shared = GetSharedStore();
	StoreCounts used = ReadCounts(shared->header);
	StoreCounts counts = used;
	uint32 entry = 0;
	uint32 byte = 0;

	counts.steps = counts.entries = counts.packed = 0;
	for (uint32 i = 0; i < used.steps; i++)
	{
		ChosenStep *next = &chosen[counts.steps];
		Step *step = &next->step;

		*step = shared->steps[i];
		next->unpacked =
			TakeRange(&entry, i + 1 < used.steps ? LOAD(shared->steps[i + 1].first_entry) : used.entries, used.entries);
		for (Section section = 0; section < SECTIONS; section++)
			next->sections[section] = TakeRange(&byte, step->packed_ends[section], used.packed);
		if (TimeOfBucket(step->start) >= until || TimeOfBucket(step->start) + TimeOfBucket(step->buckets) <= since)
			continue;
		step->first_entry = counts.entries;
		for (Section section = 0; section < SECTIONS; section++)
		{
			if (!(sections & SECTION_BIT(section)))
				next->sections[section].count = 0;
			step->packed_ends[section] = counts.packed += next->sections[section].count;
		}
		counts.entries += next->unpacked.count;
		counts.steps++;
	}
	return counts;
}

/* A copy of the pending slow calls or lock holds: those of the last step, which the worker may still change. */
typedef struct PendingEvents
{
	uint32 first; /* the index of the first in its array */
	uint32 count;
	Bytes bytes;
} PendingEvents;

static void
CopyPending(PendingEvents *pending, const void *array, Size size, uint32 room, const uint32 *used, const uint32 *count)
{
	const ChangeCounter *changes = &GetSharedStore()->header->pending_changes;
	int attempts = 0;
	uint32 seen;

	do
	{
		seen = BeginRead(changes);
		pending->first = Min(LOAD(*used), room);
		pending->count = Min(LOAD(*count), room - pending->first);
		pending->bytes.size = 0;
		AppendToBytes(&pending->bytes, (const char *) array + pending->first * size, pending->count * size);
		if (ReadWasStable(changes, seen))
			return;
	} while (WaitBeforeRetry(&attempts));
	pending->count = pending->bytes.size = 0;
}

/* Copies the events before the pending ones, and then those. */
static void
JoinEvents(void *to, const void *array, Size size, const PendingEvents *pending)
{
	memcpy(to, array, pending->first * size);
	memcpy((char *) to + pending->first * size, pending->bytes.data, pending->bytes.size);
	pfree(pending->bytes.data);
}

/* Makes a copy, which is valid only if the store was not rewritten meanwhile. "chosen" is scratch space. */
static Store
TryToCopy(TimestampTz since, TimestampTz until, SectionSet sections, ChosenStep *chosen)
{
	const Store *shared = GetSharedStore();
	const StoreHeader *header = shared->header;
	PendingEvents calls = {0};
	PendingEvents holds = {0};
	StoreCounts counts;
	Store copy;

	CopyPending(&calls, shared->slow_calls, sizeof(SlowCall), shared->room.slow_calls, &header->used.slow_calls,
		&header->pending_slow_calls);
	CopyPending(
		&holds, shared->holds, sizeof(LockHold), shared->room.holds, &header->used.holds, &header->pending_holds);
	counts = ChooseSteps(since, until, sections, chosen);
	counts.slow_calls = calls.first + calls.count;
	counts.holds = holds.first + holds.count;
	copy = LayOutBlock(palloc_extended(SizeOfBlock(counts), MCXT_ALLOC_HUGE), counts);
	*copy.header = *shared->header;
	copy.header->used = counts;
	for (uint32 i = 0; i < counts.steps; i++)
	{
		copy.steps[i] = chosen[i].step;
		memcpy(copy.entries + copy.steps[i].first_entry, shared->entries + chosen[i].unpacked.first,
			chosen[i].unpacked.count * sizeof(Entry));
		for (Section section = 0; section < SECTIONS; section++)
			memcpy(copy.packed + StartOfSection(&copy, i, section), shared->packed + chosen[i].sections[section].first,
				chosen[i].sections[section].count);
	}
	memcpy(copy.nodes, shared->nodes, counts.nodes * sizeof(StackNode));
	memcpy(copy.waits, shared->waits, counts.waits * sizeof(WaitLabel));
	JoinEvents(copy.slow_calls, shared->slow_calls, sizeof(SlowCall), &calls);
	JoinEvents(copy.holds, shared->holds, sizeof(LockHold), &holds);
	memcpy(copy.text, shared->text, counts.text);
	return copy;
}

/*
 * While a copy is made, the worker may move an entry (see held.c) to nodes that are too new to be in the copy.
 * CopyStore must then try again.
 */
static bool
HasAllNodes(const Store *copy)
{
	StoreCounts used = copy->header->used;

	for (const Entry *entry = copy->entries; entry < copy->entries + used.entries; entry++)
		if (entry->node >= used.nodes || entry->sender.application >= used.nodes ||
			(entry->sender.tags >= used.nodes && entry->sender.tags != NO_TAGS))
			return false;
	return true;
}

Store
CopyStore(TimestampTz since, TimestampTz until, SectionSet sections)
{
	ChosenStep *chosen = palloc(MAX_STEPS * sizeof(ChosenStep));

	for (;;)
	{
		uint32 seen = BeginStoreRead();
		Store copy = TryToCopy(since, until, sections, chosen);

		if (ReadWasStable(&GetHistoryState()->changes, seen) && HasAllNodes(&copy))
		{
			pfree(chosen);
			return copy;
		}
		pfree(copy.header);
		CHECK_FOR_INTERRUPTS();
	}
}
