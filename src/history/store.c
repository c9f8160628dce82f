/*
 * store.c
 *	  Asks for the history's shared memory, and copies from it.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/wait_event.h"

#include "clock/system.h"
#include "history/compact.h"
#include "history/store.h"
#include "shmem.h"

#define MEGABYTE ((Size) 1024 * 1024)

/* How long a reader waits for an answer, and for the end of a change. */
#define ANSWER_NS (2 * ONE_SECOND)
#define REWRITE_NS (60 * ONE_SECOND)

/* Room is made while this much is left. */
#define SPARE_NAMES 256
#define SPARE_TEXT 32768
#define SPARE_CELLS 2

int history_memory_mb = 32;

static SharedArray store = {"pg_tsc_instr history", 0, sizeof(Watched)};

bool
RequestStore(void)
{
	DefineCustomIntVariable(HISTORY_MEMORY_SETTING, "Sets the shared memory that the history's sums take.",
		"0 turns the history off.", &history_memory_mb, history_memory_mb, 0, 4096, PGC_POSTMASTER, GUC_UNIT_MB, NULL,
		NULL, NULL);
	if (history_memory_mb == 0)
		return false;
	store.header_size = CACHELINEALIGN(sizeof(Store)) + history_memory_mb * MEGABYTE;
	RequestSharedArray(&store);
	return true;
}

Store *
GetStore(void)
{
	return (Store *) store.header;
}

Sums *
GetSharedSums(void)
{
	static Sums sums;

	if (sums.census == NULL)
		sums = LayOutWithIndexes(store.header + CACHELINEALIGN(sizeof(Store)), FindRoom(history_memory_mb * MEGABYTE));
	return &sums;
}

Watched *
GetWatched(int number)
{
	return GetSharedElement(&store, number);
}

void
BeginRewriting(void)
{
	STORE(GetStore()->generation, GetStore()->generation | 1);
	FullBarrier();
}

void
EndRewriting(void)
{
	__atomic_store_n(&GetStore()->generation, GetStore()->generation + 1, __ATOMIC_RELEASE);
}

void
MakeRoom(void)
{
	Sums *sums = GetSharedSums();
	const Counts *used = &sums->census->used;

	if (likely(used->names + SPARE_NAMES < sums->room.names && used->text + SPARE_TEXT < sums->room.text &&
			used->cells + SPARE_CELLS < sums->room.cells && used->steps < sums->room.steps))
		return;
	BeginRewriting();
	CompactSums(sums, sums->room);
	EndRewriting();
}

static void
Pause(void)
{
	WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

uint32
BeginReading(void)
{
	int64 began = ReadSystemClock();
	uint32 generation;

	while ((generation = ACQUIRE(GetStore()->generation)) == 0 || generation % 2 != 0)
	{
		if (ReadSystemClock() - began > (LOAD(GetStore()->latch) ? REWRITE_NS : ANSWER_NS))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("the history has not been loaded"),
				errdetail("The sampler's background worker does that when it starts."),
				errhint("Try again. If this goes on, see the server's log and max_worker_processes."));
		Pause();
	}
	return generation;
}

bool
ReadingWasGood(uint32 generation)
{
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	return LOAD(GetStore()->generation) == generation;
}

void
AskWorker(void)
{
	uint32 request = __atomic_add_fetch(&GetStore()->requests, 1, __ATOMIC_SEQ_CST);
	Latch *latch = LOAD(GetStore()->latch);
	int64 began = ReadSystemClock();

	if (latch == NULL)
		return;
	SetLatch(latch);
	while ((int32) (request - ACQUIRE(GetStore()->answered)) > 0 && LOAD(GetStore()->latch) &&
		ReadSystemClock() - began < ANSWER_NS)
		Pause();
}

/* Whatever is counted refers only to what was counted before it. */
static Counts
ReadCounts(const Census *census)
{
	Counts used;

	used.cells = ACQUIRE(census->used.cells);
	used.steps = ACQUIRE(census->used.steps);
	used.names = ACQUIRE(census->used.names);
	used.waits = ACQUIRE(census->used.waits);
	used.text = ACQUIRE(census->used.text);
	return used;
}

/* The shared ones of each step that is chosen. */
typedef struct CellRange
{
	uint32 first;
	uint32 count;
} CellRange;

/* Returns the counts of the copy. Whatever a compaction makes it read, it stays within the arrays. */
static Counts
ChooseSteps(TimestampTz since, TimestampTz until, Step *steps, CellRange *ranges)
{
	const Sums *shared = GetSharedSums();
	Counts used = ReadCounts(shared->census);
	Counts chosen = {0, 0, used.names, used.waits, used.text};
	uint32 end = 0;

	for (uint32 i = 0; i < used.steps; i++)
	{
		Step step = shared->steps[i];
		uint32 first = end;
		uint32 next = i + 1 < used.steps ? LOAD(shared->steps[i + 1].first_cell) : used.cells;

		end = Max(Min(next, used.cells), first);
		if (TimeOfBeat(step.start) >= until || TimeOfBeat(step.start) + TimeOfBeat(step.beats) <= since)
			continue;
		step.first_cell = chosen.cells;
		ranges[chosen.steps] = (CellRange){first, end - first};
		steps[chosen.steps++] = step;
		chosen.cells += end - first;
	}
	return chosen;
}

static Sums
TryToCopy(TimestampTz since, TimestampTz until, Step *steps, CellRange *ranges)
{
	const Sums *shared = GetSharedSums();
	Counts counts = ChooseSteps(since, until, steps, ranges);
	Sums copy = LayOutBlock(palloc_extended(SizeOfBlock(counts), MCXT_ALLOC_HUGE), counts);

	*copy.census = *shared->census;
	copy.census->used = counts;
	for (uint32 i = 0; i < counts.steps; i++)
		memcpy(copy.cells + steps[i].first_cell, shared->cells + ranges[i].first, ranges[i].count * sizeof(Cell));
	memcpy(copy.steps, steps, counts.steps * sizeof(Step));
	memcpy(copy.names, shared->names, counts.names * sizeof(NameEntry));
	memcpy(copy.waits, shared->waits, counts.waits * sizeof(WaitLabel));
	memcpy(copy.text, shared->text, counts.text);
	return copy;
}

Sums
CopySums(TimestampTz since, TimestampTz until)
{
	Step *steps = palloc(MAX_STEPS * sizeof(Step));
	CellRange *ranges = palloc(MAX_STEPS * sizeof(CellRange));

	for (;;)
	{
		uint32 generation = BeginReading();
		Sums copy = TryToCopy(since, until, steps, ranges);

		if (ReadingWasGood(generation))
		{
			pfree(steps);
			pfree(ranges);
			return copy;
		}
		pfree(copy.census);
		CHECK_FOR_INTERRUPTS();
	}
}
