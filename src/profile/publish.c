/*
 * publish.c
 *	  Copies the profile of this backend's running statement to shared memory, where other backends can read it.
 *
 * The profile is a "record", a tree of "rows". Each process has a slot of fixed size, in which the copy of a row is an
 * "item". Every 1 to 100 ms a "refresh" writes all items anew; those are the "regular" items. If the record does not
 * fit, only the most important rows get one, and a row that was left out gets a "temporary" item when it runs. slot.h
 * describes the layout and the protocol.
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
		"Of a profile that does not fit, other sessions see the costliest rows.", &watch_memory_kb, watch_memory_kb, 8,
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
 * Writing this process's slot
 */

/*
 * When a record is opened again, its items are out of date if it has run for longer than this since they were copied.
 */
#define MAX_REOPENED_LAG ONE_MILLISECOND

/* Longer labels and remarks are cut to this many bytes. */
#define MAX_PUBLISHED_TEXT 1024

/* An upper bound on MeasureItem, which saves measuring while the slot is nearly empty. */
#define MAX_ITEM_WITHOUT_WAITS (sizeof(SlotItem) + sizeof(Diagnostics) + 2 * (Size) (MAX_PUBLISHED_TEXT + 1))

/* A refresh keeps the rows with the highest ranks. Calls in progress have this rank; for the others see RankOfTime. */
#define ACTIVE_RANK 255

/*
 * A slot's space is reckoned in this many equal parts. One part is reserved for temporary items, and a refresh leaves a
 * second part free for new rows.
 */
#define SLOT_PARTS 8

int32 complete_count;

static ProfileSlot *my_slot;	   /* NULL until TakeSlot, and after LeaveSlot */
static uint32 sorted_free_end;	   /* what my_slot->free_end would be without the temporary items */
static uint64 published_serial;	   /* of the record that the slot holds */
static int64 published_elapsed_ns; /* that record's elapsed time when all its items were last written */
static int32 last_begun;		   /* the number of the row that PublishMissingRows was last given for that record */

/* An error in the middle of a change would leave the slot unreadable, so a change is a critical section. */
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

/* Closes the slot at process exit, before the PGPROC and its slot can be given to another process. */
static void
LeaveSlot(int code, Datum argument)
{
	CloseSlot();
	my_slot = NULL;
}

/* In a parallel worker, returns the run that the leader has published. Otherwise the result's number is 0. */
static ParallelRun
FindLeadersRun(void)
{
	int number;
	const ProfileSlot *leader;

	if (!HasProfileSlots() || !IsParallelWorker() || MyProc->lockGroupLeader == NULL)
		return (ParallelRun){0};

	/* The leader published the run before it launched this worker, so the change counter is not needed. */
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

/* Makes all current items regular ones, and notes that the record had "row_count" rows when they were chosen. */
static void
MakeItemsRegular(int32 row_count)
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

/* Sets up the slot on this process's first use. Returns false if the process has no slot. */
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

/* Returns a row's item, or NULL. row->item_index may be left from earlier contents of the slot, so it is checked. */
static inline SlotItem *
FindItem(const Row *row)
{
	int32 at = row->item_index;

	return at < my_slot->item_count && my_slot->items[at].number == row->stats.row ? &my_slot->items[at] : NULL;
}

/* A row can get an item only if its parent has one, so that the items form a tree. */
static inline bool
ParentHasItem(const Record *record, const Row *row)
{
	return row->facts.parent == NO_ROW || FindItem(record->rows[row->facts.parent]);
}

/* Returns the label to publish. With track_activities off, other backends must not see a statement's text. */
static inline const Label *
GetPublishedLabel(const Row *row)
{
	return likely(pgstat_track_activities) || row->facts.kind != ROW_STATEMENT ? row->label : &untracked_label;
}

static inline void
PublishSummary(const Record *record)
{
	my_slot->summary = record->summary;
	if (unlikely(!pgstat_track_activities))
		my_slot->summary.query_id = 0;
}

/* Returns an upper bound on the bytes that a row's item takes, including its text, diagnostics and waits. */
static inline uint32
MeasureItem(const Row *row)
{
	uint32 bytes = sizeof(SlotItem) + Min(GetPublishedLabel(row)->length, MAX_PUBLISHED_TEXT) + 1;

	if (HasDiagnostics(&row->stats.diagnostics))
		bytes += sizeof(Diagnostics);
	if (row->remark)
		bytes += Min(row->remark->length, MAX_PUBLISHED_TEXT) + 1;
	for (const Wait *wait = row->waits; wait; wait = wait->next)
		bytes += sizeof(SlotWait);
	return bytes;
}

/* Copies bytes to the end of the slot's free space. Returns their offset in the slot. */
static inline uint32
PushBytes(ProfileSlot *slot, const void *bytes, uint32 length)
{
	uint32 offset = slot->free_end -= length;

	memcpy((char *) slot + offset, bytes, length);
	return offset;
}

/* Like PushBytes for a label's text and its terminator. A long text is cut, and ends in an ellipsis. */
static inline uint32
PushLabel(ProfileSlot *slot, const Label *label)
{
	if (likely(label->length <= MAX_PUBLISHED_TEXT))
		return PushBytes(slot, label->text, label->length + 1);
	PushBytes(slot, ELLIPSIS, sizeof(ELLIPSIS));
	return PushBytes(slot, label->text, pg_mbcliplen(label->text, label->length, MAX_PUBLISHED_TEXT - ELLIPSIS_LENGTH));
}

/* Adds what few rows have to the item that was appended last: a remark, diagnostics and waits. */
static pg_noinline void
AddDetails(ProfileSlot *slot, SlotItem *item, const Row *row)
{
	if (row->remark)
		item->remark = PushLabel(slot, row->remark);
	if (HasDiagnostics(&row->stats.diagnostics))
		item->diagnostics = PushBytes(slot, &row->stats.diagnostics, sizeof(Diagnostics));
	for (const Wait *wait = row->waits; wait; wait = wait->next, item->wait_count++)
		item->waits = PushBytes(slot, &(SlotWait){wait->event, wait->ns}, sizeof(SlotWait));
}

/* Appends an item for a row. The caller must have begun a change, and have checked that the item fits. */
static pg_attribute_always_inline SlotItem *
AddItem(ProfileSlot *slot, Row *row)
{
	SlotItem *item = &slot->items[row->item_index = slot->item_count++];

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
	item->remark = item->diagnostics = item->waits = item->wait_count = 0;
	item->label = PushLabel(slot, GetPublishedLabel(row));
	if (unlikely(row->remark || row->waits || HasDiagnostics(&row->stats.diagnostics)))
		AddDetails(slot, item, row);
	return item;
}

/* Would a regular item for the row leave the space that is reserved for temporary items free? */
static inline bool
HasRoomFor(const ProfileSlot *slot, const Row *row)
{
	uint32 reserve = SlotSize() / SLOT_PARTS;

	return likely(row->waits == NULL && MAX_ITEM_WITHOUT_WAITS + reserve <= FreeBytes(slot)) ||
		MeasureItem(row) + reserve <= FreeBytes(slot);
}

/*
 * Drops the temporary items, and adds regular items for the rows that are new in the record. Stops at the first row
 * that would take space reserved for temporary items.
 */
static pg_attribute_always_inline void
AddNewItems(Record *record)
{
	ProfileSlot *slot = my_slot;
	int32 count = record->count;

	DropTemporaryItems();
	for (int32 number = slot->row_count; number < count && HasRoomFor(slot, record->rows[number]); number++)
		if (likely(slot->item_count == number) || ParentHasItem(record, record->rows[number]))
			AddItem(slot, record->rows[number]);
	MakeItemsRegular(count);
	slot->summary.has_several_roles = record->summary.has_several_roles;
}

/* Did every row have a regular item when items were last added? */
static inline bool
HoldsAllRows(void)
{
	return my_slot->sorted_count == my_slot->row_count;
}

bool
OpenSlot(Record *record, CpuReading cpu)
{
	int64 elapsed_ns = record->summary.elapsed_ns;
	bool is_stale = record->serial != published_serial || elapsed_ns - published_elapsed_ns > MAX_REOPENED_LAG;

	if (unlikely(my_slot == NULL) && !(HasProfileSlots() && TakeSlot()))
		return true;

	BeginSlotChange();

	/*
	 * Start anew for another record, or if the items are stale. But keep the stale items of a record that did not fit:
	 * AddNewItems would fill the slot with its first rows, rather than those that the last refresh chose.
	 */
	if (record->serial != published_serial || (is_stale && HoldsAllRows()))
	{
		EmptySlot();
		published_serial = record->serial;
		published_elapsed_ns = elapsed_ns;
		last_begun = TOP_ROW;
	}
	AddNewItems(record);
	PublishSummary(record);
	my_slot->published_ns = ReadSystemClock();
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

	/* A reader that still finds the slot open must not see a wait event or position from after the statement. */
	WriteBarrier();
}

bool
SlotIsOpen(void)
{
	return my_slot && my_slot->is_open;
}

/*
 * Gives a row and its ancestors temporary items, where they have no item. Returns false if they do not fit. A temporary
 * item starts without time, because left_out_ns already includes the row's time up to the last refresh.
 */
static pg_noinline bool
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

/*
 * Adds the temporary items that a reader needs to name what is running. A position names a plan node by its id and its
 * run's root, such as "Sending rows", so the roots come first. The row that began last is likely to be running still,
 * and to have too little time yet for a regular item.
 */
static pg_noinline void
AddRunningItems(Record *record)
{
	/* The frames outside the open record are those whose roots have no row. */
	for (const Frame *frame = running.frame; frame && frame->root->row != NO_ROW; frame = frame->outer)
		if (frame->query)
			AddTemporaryItem(record, record->rows[frame->root->row]);
	AddTemporaryItem(record, record->rows[last_begun]);
}

pg_noinline void
PublishMissingRows(Record *record, Row *row)
{
	last_begun = row->stats.row;
	if (my_slot == NULL)
		complete_count = record->count;
	else if (my_slot->row_count != record->count || !FindItem(row))
	{
		Assert(record->serial == published_serial);
		BeginSlotChange();
		AddNewItems(record);
		if (!HoldsAllRows())
			AddRunningItems(record);
		EndSlotChange();
	}
}

void
PublishCaller(const Row *row)
{
	SlotItem *item = my_slot ? FindItem(row) : NULL;

	if (item)
		STORE(item->facts.caller, row->facts.caller);
}

/* Returns a rank that grows with the logarithm of the time, by four for each doubling. */
static uint8
RankOfTime(uint64 ns)
{
	int doublings = pg_leftmost_one_pos64(ns | 4) - 2;

	return 4 * doublings + (ns >> doublings);
}

/*
 * Returns each row's rank, which comes from the time of its whole subtree. No row ranks above its parent, so the rows
 * from any rank upwards form a tree.
 */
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

	/*
	 * Give the highest rank to "active", the row that is running now, and to its callers and their ancestors. The limit
	 * guards against a cycle.
	 */
	for (int32 steps = 0; active != NO_ROW && steps < record->count; steps++)
	{
		for (int32 i = active; i != NO_ROW && ranks[i] != ACTIVE_RANK; i = record->rows[i]->facts.parent)
			ranks[i] = ACTIVE_RANK;
		active = record->rows[active]->facts.caller;
	}
	pfree(totals);
	return ranks;
}

/*
 * Returns the highest rank whose rows do not all fit in *room bytes, or 0 if all higher ranks fit. Subtracts from *room
 * what the ranks above the result need.
 */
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

/*
 * The published elapsed time is the sum of the rows' self times. A reader gives any difference between the two to the
 * running row, so a drift between the system clock and the clock that times the rows must not cause one.
 */
void
RefreshSlot(Record *record, int32 active)
{
	uint8 *ranks = RankRows(record, active);
	uint32 room = (SlotSize() - sizeof(ProfileSlot)) / SLOT_PARTS * (SLOT_PARTS - 2);
	int lowest = FindLowestRank(record, ranks, &room);

	Assert(record->serial == published_serial);
	BeginSlotChange();
	EmptySlot();
	PublishSummary(record);
	my_slot->summary.elapsed_ns = 0;
	my_slot->published_ns = ReadSystemClock();
	for (int32 i = 0; i < record->count; i++)
	{
		Row *row = record->rows[i];
		uint32 bytes = ranks[i] == lowest ? MeasureItem(row) : 0;

		my_slot->summary.elapsed_ns += Max(row->stats.self_ns, 0);
		if (ranks[i] >= lowest && bytes <= room && ParentHasItem(record, row))
		{
			AddItem(my_slot, row);
			room -= bytes;
		}
		else
			my_slot->left_out_ns += Max(row->stats.self_ns, 0);
	}
	MakeItemsRegular(record->count);
	if (!HoldsAllRows())
		AddRunningItems(record);
	EndSlotChange();

	published_elapsed_ns = my_slot->summary.elapsed_ns;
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
