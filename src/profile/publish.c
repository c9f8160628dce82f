/*
 * publish.c
 *	  Asks for the slots.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "mb/pg_wchar.h"
#include "port/pg_bitutils.h"
#include "storage/ipc.h"
#include "utils/backend_status.h"

#include "profile/slot.h"
#include "timing/timing.h"

#define KILOBYTE 1024

static int watch_memory_kb = 60;
static SharedArray slots = {"pg_tsc_instr slots"};

void
RequestProfileSlots(void)
{
	DefineCustomIntVariable(WATCH_MEMORY_SETTING, "Sets the shared memory in which each backend shows its statement.",
		"Of a profile that does not fit, a watcher sees the costliest rows.", &watch_memory_kb, watch_memory_kb, 8,
		16 * KILOBYTE, PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL, NULL);
	slots.element_size = SlotSize();
	RequestSharedArray(&slots);
}

uint32
SlotSize(void)
{
	return watch_memory_kb * KILOBYTE;
}

ProfileSlot *
GetProfileSlot(int number)
{
	return GetSharedElement(&slots, number);
}

ProfileSlot *
GetMyProfileSlot(void)
{
	return GetMySharedElement(&slots);
}

/*
 * Copies this backend's record to its slot. See slot.h for the protocol.
 */

/* A record that comes back to the slot is copied again if it has run this much longer. */
#define MAX_REOPENED_LAG ONE_MILLISECOND

#define MAX_SHOWN_TEXT 1024

/* Rows are ranked by their subtree's time, four ranks to each doubling. Calls in progress rank highest. */
#define ACTIVE_RANK 255

/* One such part of a slot is kept for guests, and a refresh leaves another for new rows. */
#define SLOT_PARTS 8

int32 complete_count;

static ProfileSlot *my_slot;
static uint32 sorted_free_end; /* without the guests */
static uint64 shown_serial;	   /* of the record that the slot holds */
static int64 shown_elapsed_ns; /* that record's time when it was last copied whole */

/* Nothing may fail between these two, or the slot would stay unreadable. */
static inline void
BeginSlotChange(void)
{
	START_CRIT_SECTION();
	BeginChange(&my_slot->changes);
}

static inline void
EndSlotChange(void)
{
	EndChange(&my_slot->changes);
	END_CRIT_SECTION();
}

/* Runs before the PGPROC, and with it the slot, can go to another process. */
static void
LeaveSlot(int code, Datum argument)
{
	CloseSlot();
	my_slot = NULL;
}

/* Returns the run that this process works for, if it is a worker and its leader has announced one. */
static ParallelRun
FindLeadersRun(void)
{
	int number;
	const ProfileSlot *leader;

	if (!HasProfileSlots() || !IsParallelWorker() || MyProc->lockGroupLeader == NULL)
		return (ParallelRun){0};

	/* The leader wrote this before it launched us. */
	number = NumberOfProcess(MyProc->lockGroupLeader);
	leader = GetProfileSlot(number);
	if (!leader->is_open || leader->parallel_run.statement == NO_ROW)
		return (ParallelRun){0};
	return (ParallelRun){number, leader->parallel_run.run};
}

static void
EmptySlot(void)
{
	my_slot->row_count = my_slot->item_count = my_slot->sorted_count = 0;
	my_slot->left_out_ns = 0;
	my_slot->free_end = sorted_free_end = SlotSize();
}

/* Says that all the items so far are regular ones. */
static void
KeepItems(int32 row_count)
{
	complete_count = my_slot->item_count == row_count ? row_count : -1;
	my_slot->row_count = row_count;
	my_slot->sorted_count = my_slot->item_count;
	sorted_free_end = my_slot->free_end;
}

static void
DropTemporaryItems(void)
{
	my_slot->item_count = my_slot->sorted_count;
	my_slot->free_end = sorted_free_end;
}

static pg_noinline bool
TakeSlot(void)
{
	ParallelRun run = FindLeadersRun();

	if (GetMyProfileSlot() == NULL)
		return false;
	on_shmem_exit(LeaveSlot, 0);
	my_slot = GetMyProfileSlot();

	BeginSlotChange();
	my_slot->pid = MyProcPid;
	my_slot->session_role = MyProc->roleId;
	my_slot->database = MyDatabaseId;
	my_slot->encoding = GetDatabaseEncoding();
	my_slot->works_for = run;
	EmptySlot();
	EndSlotChange();
	if (run.number != 0)
		FETCH_ADD(GetProfileSlot(run.leader)->parallel_run.workers, 1);
	return true;
}

static inline uint32
FreeBytes(const ProfileSlot *slot)
{
	return slot->free_end - offsetof(ProfileSlot, items) - slot->item_count * sizeof(SlotItem);
}

/* A row's shown_at may be left from earlier contents, so the item has to agree. */
static inline SlotItem *
FindItem(const Row *row)
{
	int32 at = row->shown_at;

	return at < my_slot->item_count && my_slot->items[at].number == row->stats.row ? &my_slot->items[at] : NULL;
}

static inline bool
HasPlaceFor(const Record *record, const Row *row)
{
	return row->facts.parent == NO_ROW || FindItem(record->rows[row->facts.parent]);
}

static inline const Label *
GetShownLabel(const Row *row)
{
	return likely(pgstat_track_activities) || row->facts.kind != ROW_STATEMENT ? row->label : &untracked_label;
}

static inline void
ShowSummary(const Record *record)
{
	my_slot->summary = record->summary;
	if (unlikely(!pgstat_track_activities))
		my_slot->summary.query_id = 0;
}

/* Returns the most that a row's item takes. */
static inline uint32
MeasureItem(const Row *row)
{
	uint32 bytes = sizeof(SlotItem) + Min(GetShownLabel(row)->length, MAX_SHOWN_TEXT) + 1;

	if (HasDiagnostics(&row->stats.diagnostics))
		bytes += sizeof(Diagnostics);
	if (row->remark)
		bytes += Min(row->remark->length, MAX_SHOWN_TEXT) + 1;
	for (const Wait *wait = row->waits; wait; wait = wait->next)
		bytes += sizeof(SlotWait);
	return bytes;
}

/* Copies to just before "end", and returns where the copy begins. */
static inline char *
PushBytes(char *end, const void *bytes, uint32 length)
{
	return memcpy(end - length, bytes, length);
}

static inline char *
PushLabel(char *end, const Label *label)
{
	if (likely(label->length <= MAX_SHOWN_TEXT))
		return PushBytes(end, label->text, label->length + 1);
	end = PushBytes(end, ELLIPSIS, sizeof(ELLIPSIS));
	return PushBytes(end, label->text, pg_mbcliplen(label->text, label->length, MAX_SHOWN_TEXT - ELLIPSIS_LENGTH));
}

static pg_attribute_always_inline SlotItem *
AddItem(ProfileSlot *slot, Row *row)
{
	SlotItem *item = &slot->items[row->shown_at = slot->item_count++];
	char *end = PushLabel((char *) slot + slot->free_end, GetShownLabel(row));

	item->facts = row->facts;
	item->self_ns = row->stats.self_ns;
	item->workers_ns = row->stats.workers_ns;
	item->loops = row->stats.loops;
	item->rows = row->stats.rows;
	item->seen_ns = row->seen_ns;
	item->variance = unlikely(row->stats.is_estimated) ? VarianceSoFar(&row->stats) : row->stats.variance;
	item->planned_rows = PlannedRows(row);
	item->processes = row->stats.processes;
	item->number = row->stats.row;
	item->label = end - (char *) slot;
	item->remark = unlikely(row->remark) ? (end = PushLabel(end, row->remark)) - (char *) slot : 0;
	item->diagnostics = HasDiagnostics(&row->stats.diagnostics)
		? (end = PushBytes(end, &row->stats.diagnostics, sizeof(Diagnostics))) - (char *) slot
		: 0;
	item->wait_count = 0;
	for (const Wait *wait = row->waits; unlikely(wait); wait = wait->next, item->wait_count++)
		end = PushBytes(end, &(SlotWait){wait->event, wait->ns}, sizeof(SlotWait));
	item->waits = slot->free_end = end - (char *) slot;
	return item;
}

static void
AddNewItems(Record *record)
{
	ProfileSlot *slot = my_slot;
	uint32 reserve = SlotSize() / SLOT_PARTS;
	int32 count = record->count;

	DropTemporaryItems();
	for (int32 number = slot->row_count; number < count; number++)
	{
		Row *row = record->rows[number];

		if (MeasureItem(row) + reserve > FreeBytes(slot))
			break;
		if (likely(slot->item_count == number) || HasPlaceFor(record, row))
			AddItem(slot, row);
	}
	KeepItems(count);
	slot->summary.has_several_roles = record->summary.has_several_roles;
}

static inline bool
HoldsAllRows(void)
{
	return my_slot->sorted_count == my_slot->row_count;
}

bool
OpenSlot(Record *record, CpuReading cpu)
{
	int64 elapsed_ns = record->summary.elapsed_ns;
	bool is_stale = record->serial != shown_serial || elapsed_ns - shown_elapsed_ns > MAX_REOPENED_LAG;

	if (unlikely(my_slot == NULL) && !(HasProfileSlots() && TakeSlot()))
		return true;

	BeginSlotChange();
	if (record->serial != shown_serial || (is_stale && HoldsAllRows()))
	{
		EmptySlot();
		shown_serial = record->serial;
		shown_elapsed_ns = elapsed_ns;
	}
	AddNewItems(record);
	ShowSummary(record);
	my_slot->shown_ns = ReadSystemClock();
	my_slot->cpu = cpu;
	my_slot->parallel_run.statement = NO_ROW;
	my_slot->is_open = true;
	EndSlotChange();
	return HoldsAllRows() || !is_stale;
}

void
CloseSlot(void)
{
	if (my_slot)
		my_slot->is_open = false;

	/* A reader that still finds it open must not see the wait or the position that follows the statement. */
	WriteBarrier();
}

bool
SlotIsOpen(void)
{
	return my_slot && my_slot->is_open;
}

/* A guest's earlier time is among what was left out. Returns whether it fitted. */
static bool
AddTemporaryItem(Record *record, Row *row)
{
	SlotItem *item;

	if (FindItem(row))
		return true;
	if (row->facts.parent == NO_ROW || !AddTemporaryItem(record, record->rows[row->facts.parent]) ||
		MeasureItem(row) > FreeBytes(my_slot))
		return false;
	item = AddItem(my_slot, row);
	item->self_ns = item->workers_ns = item->seen_ns = item->wait_count = 0;
	item->variance = 0;
	return true;
}

pg_noinline void
ShowRowSlowly(Record *record, Row *row)
{
	if (my_slot == NULL)
		complete_count = record->count;
	else if (my_slot->row_count != record->count || !FindItem(row))
	{
		Assert(record->serial == shown_serial);
		BeginSlotChange();
		AddNewItems(record);
		if (!HoldsAllRows())
			AddTemporaryItem(record, row);
		EndSlotChange();
	}
}

void
ShowCaller(const Row *row)
{
	SlotItem *item = my_slot ? FindItem(row) : NULL;

	if (item)
		STORE(item->facts.caller, row->facts.caller);
}

static uint8
RankOfTime(uint64 ns)
{
	int doublings = pg_leftmost_one_pos64(ns | 4) - 2;

	return 4 * doublings + (ns >> doublings);
}

/* No row ranks above its parent, so those from any rank upwards form a tree. */
static uint8 *
RankRows(const Record *record, int32 active)
{
	uint64 *totals = MemoryContextAllocZero(record->context, record->count * sizeof(uint64));
	uint8 *ranks = MemoryContextAlloc(record->context, record->count);

	for (int32 i = record->count - 1; i >= TOP_ROW; i--)
	{
		const Row *row = record->rows[i];

		totals[i] += Max(row->stats.self_ns + row->stats.workers_ns, 0);
		ranks[i] = Min(RankOfTime(totals[i]), ACTIVE_RANK - 1);
		if (i != TOP_ROW)
			totals[row->facts.parent] += totals[i];
	}
	for (int32 steps = 0; active != NO_ROW && steps < record->count; steps++)
	{
		for (int32 i = active; i != NO_ROW && ranks[i] != ACTIVE_RANK; i = record->rows[i]->facts.parent)
			ranks[i] = ACTIVE_RANK;
		active = record->rows[active]->facts.caller;
	}
	pfree(totals);
	return ranks;
}

/* Returns the rank at which the room runs out, and leaves in *room what the higher ranks do not need. */
static int
FindLowestRank(const Record *record, const uint8 *ranks, uint32 *room)
{
	uint64 needs[ACTIVE_RANK + 1] = {0};
	int rank = ACTIVE_RANK;

	for (int32 i = 0; i < record->count; i++)
		needs[ranks[i]] += MeasureItem(record->rows[i]);
	while (rank > 0 && needs[rank] <= *room)
		*room -= needs[rank--];
	return rank;
}

/* The elapsed time becomes the sum of the rows, so that no drift between two clocks passes for the running row's. */
void
RefreshSlot(Record *record, int32 active)
{
	uint8 *ranks = RankRows(record, active);
	uint32 room = (SlotSize() - sizeof(ProfileSlot)) / SLOT_PARTS * (SLOT_PARTS - 2);
	int lowest = FindLowestRank(record, ranks, &room);

	Assert(record->serial == shown_serial);
	BeginSlotChange();
	EmptySlot();
	ShowSummary(record);
	my_slot->summary.elapsed_ns = 0;
	my_slot->shown_ns = ReadSystemClock();
	for (int32 i = 0; i < record->count; i++)
	{
		Row *row = record->rows[i];
		uint32 bytes = ranks[i] == lowest ? MeasureItem(row) : 0;

		my_slot->summary.elapsed_ns += Max(row->stats.self_ns, 0);
		if (ranks[i] >= lowest && bytes <= room && HasPlaceFor(record, row))
		{
			AddItem(my_slot, row);
			room -= bytes;
		}
		else
			my_slot->left_out_ns += Max(row->stats.self_ns, 0);
	}
	KeepItems(record->count);
	EndSlotChange();

	shown_elapsed_ns = my_slot->summary.elapsed_ns;
	pfree(ranks);
}

void
RestoreParallelRun(PublishedRun earlier)
{
	if (my_slot == NULL)
		return;
	BeginSlotChange();
	my_slot->parallel_run = earlier;
	EndSlotChange();
}

PublishedRun
PublishParallelRun(int32 statement)
{
	PublishedRun earlier = my_slot ? my_slot->parallel_run : (PublishedRun){NO_ROW};

	if (my_slot)
	{
		my_slot->last_run = my_slot->last_run % PG_UINT32_MAX + 1;
		RestoreParallelRun((PublishedRun){statement, my_slot->last_run, 0});
	}
	return earlier;
}

bool
LeaderIsPublished(void)
{
	return FindLeadersRun().number != 0;
}
