/*
 * slot.c
 *	  Copies this backend's record to its slot. See shared.h for the protocol.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/ipc.h"

#include "clock/system.h"
#include "profile/slot.h"
#include "profile/text.h"

/* Refreshes come sooner while a statement is young, so that one which soon blocks shows what it has done. */
#define REFRESH_INTERVAL (100 * ONE_MILLISECOND)

/* A record that comes back to the slot is copied again if it has run this much longer. */
#define MAX_REOPENED_LAG (10 * ONE_MILLISECOND)

#define MAX_SHOWN_TEXT 1024

/* Entries are ranked by their subtree's time, four ranks to each doubling. Calls in progress rank highest. */
#define ACTIVE_RANK 255

/* One such part of a slot is kept for guests, and a refresh leaves another for new entries. */
#define SLOT_PARTS 8

static Slot *my_slot;
static uint32 sorted_free_end; /* without the guests */
static uint64 shown_serial;	   /* of the record that the slot holds */
static int64 shown_elapsed_ns; /* that record's time when it was last copied whole */
static int64 refresh_due_ns;   /* on the coarse clock */

/* Nothing may fail between these two, or the slot would stay unreadable. */
static inline void
BeginChange(void)
{
	START_CRIT_SECTION();
	my_slot->changes++;
	pg_write_barrier();
}

static inline void
EndChange(void)
{
	pg_write_barrier();
	my_slot->changes++;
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
	const Slot *leader;

	if (!ServerCanBeWatched() || !IsParallelWorker() || MyProc->lockGroupLeader == NULL)
		return (ParallelRun){0};

	/* The leader wrote this before it launched us. */
	number = SlotNumberOf(MyProc->lockGroupLeader);
	leader = GetSlot(number);
	if (!leader->is_open || leader->announced.statement == NO_ENTRY)
		return (ParallelRun){0};
	return (ParallelRun){number, leader->announced.run};
}

static void
EmptySlot(void)
{
	my_slot->entry_count = my_slot->item_count = my_slot->sorted_count = 0;
	my_slot->left_out_ns = 0;
	my_slot->free_end = sorted_free_end = SlotSize();
}

/* Says that all the items so far are regular ones. */
static void
KeepItems(void)
{
	my_slot->sorted_count = my_slot->item_count;
	sorted_free_end = my_slot->free_end;
}

static void
DropGuests(void)
{
	my_slot->item_count = my_slot->sorted_count;
	my_slot->free_end = sorted_free_end;
}

static pg_noinline bool
TakeSlot(void)
{
	ParallelRun run;

	if (!ServerCanBeWatched() || MyProc == NULL || SlotNumberOf(MyProc) >= SlotCount() || proc_exit_inprogress)
		return false;

	run = FindLeadersRun();
	on_shmem_exit(LeaveSlot, 0);
	my_slot = GetSlot(SlotNumberOf(MyProc));

	BeginChange();
	my_slot->pid = MyProcPid;
	my_slot->session_role = MyProc->roleId;
	my_slot->database = MyDatabaseId;
	my_slot->encoding = GetDatabaseEncoding();
	my_slot->works_for = run;
	EmptySlot();
	EndChange();
	if (run.number != 0)
		__atomic_fetch_add(&GetSlot(run.leader)->announced.workers, 1, __ATOMIC_SEQ_CST);
	return true;
}

static uint32
FreeBytes(void)
{
	return my_slot->free_end - offsetof(Slot, items) - my_slot->item_count * sizeof(SlotItem);
}

/* An entry's shown_at may be left from earlier contents, so the item has to agree. */
static SlotItem *
FindItem(const Record *record, int32 id)
{
	int32 at = record->entries[id].shown_at;

	return at < my_slot->item_count && my_slot->items[at].id == id ? &my_slot->items[at] : NULL;
}

/* What an item takes, measured before it is stored. */
typedef struct ItemSize
{
	int label; /* more than MAX_SHOWN_TEXT if it has to be cut */
	int remark;
	int waits;
	uint32 bytes; /* at most */
} ItemSize;

static inline ItemSize
MeasureItem(const Record *record, const Entry *entry)
{
	ItemSize size = {.label = (int) strnlen(record->text + entry->label, MAX_SHOWN_TEXT + 1)};

	if (entry->remark != 0)
		size.remark = (int) strnlen(record->text + entry->remark, MAX_SHOWN_TEXT + 1);
	for (int32 i = entry->first_wait; i != NO_ENTRY; i = record->waits[i].next)
		size.waits++;
	size.bytes = sizeof(SlotItem) + size.label + 1 + size.remark + 1 + size.waits * sizeof(Wait);
	return size;
}

/* Returns the offset of the copy, which is not aligned. */
static inline uint32
PushBytes(const void *bytes, uint32 length)
{
	my_slot->free_end -= length;
	memcpy((char *) my_slot + my_slot->free_end, bytes, length);
	return my_slot->free_end;
}

static inline uint32
PushText(const char *text, int length)
{
	if (length <= MAX_SHOWN_TEXT)
		return PushBytes(text, length + 1);
	PushBytes(ELLIPSIS, sizeof(ELLIPSIS));
	return PushBytes(text, pg_mbcliplen(text, length, MAX_SHOWN_TEXT - ELLIPSIS_LENGTH));
}

static void
AddItem(Record *record, int32 id, const Entry *entry, const ItemSize *size)
{
	SlotItem *item = &my_slot->items[my_slot->item_count];

	item->entry = *entry;
	item->id = id;
	item->wait_count = size->waits;
	item->entry.label = PushText(record->text + entry->label, size->label);
	item->entry.remark = PushText(record->text + entry->remark, size->remark);
	for (int32 i = entry->first_wait; i != NO_ENTRY; i = record->waits[i].next)
		item->entry.first_wait = (int32) PushBytes(&record->waits[i], sizeof(Wait));
	record->entries[id].shown_at = my_slot->item_count++;
}

static void
AddNewItems(Record *record)
{
	if (my_slot->entry_count == record->count)
		return;
	DropGuests();
	for (int32 id = my_slot->entry_count; id < record->count; id++)
	{
		const Entry *entry = &record->entries[id];
		ItemSize size = MeasureItem(record, entry);

		if (size.bytes + SlotSize() / SLOT_PARTS > FreeBytes())
			break;
		if (id == TOP_ENTRY || FindItem(record, entry->parent))
			AddItem(record, id, entry, &size);
	}
	KeepItems();
	my_slot->entry_count = record->count;
}

static bool
HoldsAllEntries(void)
{
	return my_slot->sorted_count == my_slot->entry_count;
}

Position *
OpenSlot(Record *record, int64 now_ns, int64 cpu_ns)
{
	int64 elapsed_ns = record->summary.elapsed_ns;
	bool is_new = record->serial != shown_serial;

	if (unlikely(my_slot == NULL) && !TakeSlot())
		return NULL;

	BeginChange();
	if (is_new || (elapsed_ns - shown_elapsed_ns > MAX_REOPENED_LAG && HoldsAllEntries()))
	{
		EmptySlot();
		shown_serial = record->serial;
		shown_elapsed_ns = elapsed_ns;
	}
	AddNewItems(record);
	my_slot->summary = record->summary;
	my_slot->opened_ns = my_slot->cpu_read_ns = now_ns;
	my_slot->cpu_ns = cpu_ns;
	my_slot->announced.statement = NO_ENTRY;
	my_slot->position.entry = Max(record->summary.active, TOP_ENTRY);
	my_slot->position.wait_event = 0;
	my_slot->is_open = true;
	EndChange();

	/* The first entries of a record that has run need not be its costliest. */
	if (is_new)
		refresh_due_ns = elapsed_ns > 0 && !HoldsAllEntries() ? 0 : ReadPosixClock(COARSE_CLOCK) + 1;
	return &my_slot->position;
}

void
CloseSlot(void)
{
	if (my_slot)
		my_slot->is_open = false;

	/* A reader that still finds it open must not see the wait that follows the statement. */
	pg_write_barrier();
}

static void
CopyFlags(const Summary *summary)
{
	my_slot->summary.has_waits = summary->has_waits;
	my_slot->summary.reached_foreign = summary->reached_foreign;
	my_slot->summary.spoiled = summary->spoiled;
	my_slot->summary.has_several_roles = summary->has_several_roles;
}

static void
ShowNewEntries(Record *record)
{
	const Summary *shown = &my_slot->summary;

	Assert(record->serial == shown_serial);
	if (my_slot->entry_count == record->count && shown->has_waits == record->summary.has_waits &&
		shown->reached_foreign == record->summary.reached_foreign && shown->spoiled == record->summary.spoiled)
		return;

	BeginChange();
	AddNewItems(record);
	CopyFlags(&record->summary);
	EndChange();
}

/* A guest's earlier time is among what was left out. Returns whether it fitted. */
static bool
AddGuest(Record *record, int32 id)
{
	Entry guest = record->entries[id];
	ItemSize size;

	if (FindItem(record, id))
		return true;
	guest.self_ns = guest.workers_ns = 0;
	guest.variance = 0;
	guest.first_wait = NO_ENTRY;
	size = MeasureItem(record, &guest);
	if (id == TOP_ENTRY || !AddGuest(record, guest.parent) || size.bytes > FreeBytes())
		return false;
	AddItem(record, id, &guest, &size);
	return true;
}

void
ShowEntry(Record *record, int32 entry)
{
	ShowNewEntries(record);
	if (likely(FindItem(record, entry)))
		return;
	BeginChange();
	DropGuests();
	AddGuest(record, entry);
	EndChange();
}

void
ShowCaller(const Record *record, int32 entry)
{
	SlotItem *item = FindItem(record, entry);

	if (item)
		*(volatile int32 *) &item->entry.caller = record->entries[entry].caller;
}

bool
RefreshIsDue(void)
{
	return ReadPosixClock(COARSE_CLOCK) >= refresh_due_ns;
}

static uint8
RankOfTime(uint64 ns)
{
	int doublings = pg_leftmost_one_pos64(ns | 4) - 2;

	return 4 * doublings + (ns >> doublings);
}

/* No entry ranks above its parent, so those from any rank upwards form a tree. */
static uint8 *
RankEntries(const Entry *entries, int32 count, int32 active)
{
	uint64 *totals = palloc0(count * sizeof(uint64));
	uint8 *ranks = palloc(count);

	for (int32 i = count - 1; i >= TOP_ENTRY; i--)
	{
		totals[i] += Max(entries[i].self_ns + entries[i].workers_ns, 0);
		ranks[i] = RankOfTime(totals[i]);
		if (i != TOP_ENTRY)
			totals[entries[i].parent] += totals[i];
	}
	for (int32 steps = 0; active >= TOP_ENTRY && active < count && steps < count; steps++)
	{
		for (int32 i = active; i != NO_ENTRY && ranks[i] != ACTIVE_RANK; i = entries[i].parent)
			ranks[i] = ACTIVE_RANK;
		active = entries[active].caller;
	}
	pfree(totals);
	return ranks;
}

/* Returns the rank at which the room runs out, and leaves in *room what the higher ranks do not need. */
static int
FindLowestRank(const Record *record, const Entry *current, const uint8 *ranks, uint32 *room)
{
	uint64 needs[ACTIVE_RANK + 1] = {0};
	int rank = ACTIVE_RANK;

	for (int32 i = 0; i < record->count; i++)
		needs[ranks[i]] += MeasureItem(record, &current[i]).bytes;
	while (rank > 0 && needs[rank] <= *room)
		*room -= needs[rank--];
	return rank;
}

void
RefreshSlot(Record *record, const Entry *current)
{
	uint8 *ranks = RankEntries(current, record->count, my_slot->position.entry);
	uint32 room = (SlotSize() - sizeof(Slot)) / SLOT_PARTS * (SLOT_PARTS - 2);
	int lowest = FindLowestRank(record, current, ranks, &room);
	int64 cpu_ns = my_slot->cpu_ns > 0 ? 0 : ReadCpuClock();

	Assert(record->serial == shown_serial);
	BeginChange();
	EmptySlot();
	for (int32 id = 0; id < record->count; id++)
	{
		const Entry *entry = &current[id];
		bool is_wanted = ranks[id] >= lowest && (id == TOP_ENTRY || FindItem(record, entry->parent));
		ItemSize size = is_wanted ? MeasureItem(record, entry) : (ItemSize){0};

		if (is_wanted && (ranks[id] > lowest || size.bytes <= room))
		{
			AddItem(record, id, entry, &size);
			room -= ranks[id] == lowest ? size.bytes : 0;
		}
		else
			my_slot->left_out_ns += Max(entry->self_ns, 0);
	}
	KeepItems();
	my_slot->entry_count = record->count;
	CopyFlags(&record->summary);
	if (cpu_ns > 0)
	{
		my_slot->cpu_ns = cpu_ns;
		my_slot->cpu_read_ns = ReadSystemClock();
	}
	EndChange();

	pfree(ranks);
	refresh_due_ns = ReadPosixClock(COARSE_CLOCK) +
		Min(REFRESH_INTERVAL, my_slot->summary.elapsed_ns + ReadSystemClock() - my_slot->opened_ns);
}

void
RestoreAnnouncement(Announcement earlier)
{
	BeginChange();
	my_slot->announced = earlier;
	EndChange();
}

Announcement
AnnounceParallelRun(int32 statement)
{
	Announcement earlier = my_slot->announced;

	my_slot->last_run = my_slot->last_run % PG_UINT32_MAX + 1;
	RestoreAnnouncement((Announcement){statement, my_slot->last_run, 0});
	return earlier;
}

bool
LeaderIsWatched(void)
{
	return FindLeadersRun().number != 0;
}
