/*
 * snapshot.c
 *	  Copies a slot without disturbing its owner, and makes a record of the copy.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/timestamp.h"

#include "clock/system.h"
#include "profile/snapshot.h"
#include "profile/text.h"
#include "profile/view.h"

/* A change takes microseconds, unless its writer has lost the CPU. So try at once, then after naps. */
#define QUICK_ATTEMPTS 50
#define MAX_ATTEMPTS 500
#define NAP_US 1000

/* Nobody looks that entry up. */
#define LEFT_OUT_KEY 0

/* The sizes may be torn, in which case the caller throws the copy away. */
static void
CopySlot(Slot *copy, const Slot *slot)
{
	uint32 size = SlotSize();
	uint32 max_items = (size - offsetof(Slot, items)) / sizeof(SlotItem);
	uint32 free_end;

	memcpy(copy, slot, offsetof(Slot, items));
	free_end = Max(Min(copy->free_end, size), offsetof(Slot, items));
	if (copy->item_count > 0)
	{
		memcpy(copy->items, slot->items, Min((uint32) copy->item_count, max_items) * sizeof(SlotItem));
		memcpy((char *) copy + free_end, (const char *) slot + free_end, size - free_end);
	}
}

/* A lock's wait has a known start. Any other is known to the extent that ticks have seen it. */
static void
ReadWait(SlotSnapshot *snapshot, const Position *position, PGPROC *process)
{
	uint32 event = *(volatile uint32 *) &process->wait_event_info;
	TimestampTz lock_wait_start = (TimestampTz) pg_atomic_read_u64(&process->waitStart);
	uint32 ticked_event = position->wait_event;

	pg_read_barrier();
	snapshot->wait_event = event;
	if (IsLockWait(event) && lock_wait_start != 0)
		snapshot->waited_ns = (GetCurrentTimestamp() - lock_wait_start) * ONE_MICROSECOND;
	else if (event != 0 && event == ticked_event)
		snapshot->waited_ns = snapshot->taken_ns - position->wait_since;
}

static bool
TrySnapshot(int number, SlotSnapshot *snapshot)
{
	const Slot *slot = GetSlot(number);
	uint32 changes = slot->changes;

	if (changes % 2 != 0)
		return false;
	pg_read_barrier();

	CopySlot(snapshot->slot, slot);
	snapshot->slot->position.entry = slot->position.entry;
	snapshot->taken_ns = ReadSystemClock();
	snapshot->waited_ns = 0;
	ReadWait(snapshot, &slot->position, &ProcGlobal->allProcs[number]);

	/* If it is still open, then the time and the wait were this statement's. */
	pg_read_barrier();
	snapshot->slot->is_open = slot->is_open;
	if (!snapshot->slot->is_open)
		snapshot->wait_event = 0;

	pg_read_barrier();
	return slot->changes == changes;
}

bool
TakeSlotSnapshot(int number, SlotSnapshot *snapshot)
{
	*snapshot = (SlotSnapshot){.slot = palloc(SlotSize()), .parallel_statement = NO_ENTRY};
	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++)
	{
		if (TrySnapshot(number, snapshot))
			return true;
		CHECK_FOR_INTERRUPTS();
		if (attempt >= QUICK_ATTEMPTS)
			pg_usleep(NAP_US);
	}
	return false;
}

static int
CompareIds(const void *id, const void *item)
{
	int32 first = *(const int32 *) id;
	int32 second = ((const SlotItem *) item)->id;

	return (first > second) - (first < second);
}

/* The rebuilt record has its entries in the items' order. */
static int32
IndexOfId(const Slot *slot, int32 id, int32 otherwise)
{
	int32 sorted = Min(slot->sorted_count, slot->item_count);
	const SlotItem *item = bsearch(&id, slot->items, sorted, sizeof(SlotItem), CompareIds);

	for (int32 i = sorted; i < slot->item_count && item == NULL; i++)
		item = slot->items[i].id == id ? &slot->items[i] : NULL;
	return item ? (int32) (item - slot->items) : otherwise;
}

static void
RebuildEntry(Record *record, const Slot *slot, const SlotItem *item)
{
	const char *bytes = (const char *) slot;
	const char *label = ImportText(bytes + item->entry.label, slot->encoding);
	int32 parent = IndexOfId(slot, item->entry.parent, NO_ENTRY);
	int32 index = AddEntry(record, parent, item->entry.key, item->entry.kind, label, (int) strlen(label));
	Entry *entry = &record->entries[index];
	Entry added = *entry;

	if (index == record->overflow)
	{
		entry->self_ns += item->entry.self_ns;
		return;
	}

	/* Take everything but the links within a record. */
	*entry = item->entry;
	entry->parent = parent;
	entry->caller = IndexOfId(slot, item->entry.caller, parent);
	entry->label = added.label;
	entry->remark = added.remark;
	entry->first_wait = added.first_wait;
	entry->next_in_bucket = added.next_in_bucket;

	if (slot->database != MyDatabaseId)
		entry->relation = InvalidOid;
	if (bytes[item->entry.remark] != '\0')
		SetRemark(record, index, ImportText(bytes + item->entry.remark, slot->encoding));
	for (int32 i = 0; i < item->wait_count; i++)
	{
		Wait wait;

		memcpy(&wait, bytes + item->entry.first_wait + i * sizeof(Wait), sizeof(Wait));
		ReserveWaits(record);
		AddWait(record, index, wait.event, wait.ns);
	}
}

/* Their number would tell of statements that the reader may not see. */
static int32
AddLeftOutEntry(Record *record, const Slot *slot)
{
	int32 count = slot->entry_count - slot->item_count;
	bool may_count = !slot->summary.has_several_roles || has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS);
	const char *label = may_count && count > 1 ? psprintf("%d rows left out", count) : "Some rows left out";
	int32 index = AddEntry(record, TOP_ENTRY, LEFT_OUT_KEY, ENTRY_OTHER, label, (int) strlen(label));

	record->entries[index].self_ns += slot->left_out_ns;
	SetRemark(record, index, "raise " WATCH_MEMORY_SETTING);
	return index;
}

/* The time since the last refresh is the active entry's, and so is as much of the current wait as fits in it. */
static void
BringUpToDate(Record *record, const SlotSnapshot *snapshot, int32 active)
{
	const Slot *slot = snapshot->slot;
	Summary *summary = &record->summary;
	int64 cpu_ns = slot->cpu_ns > 0 ? ReadCpuClockOf(slot->pid) : 0;
	int64 since_ns;

	summary->outcome = OUTCOME_RUNNING;
	summary->active = active;
	summary->elapsed_ns += Max(snapshot->taken_ns - slot->opened_ns, 0);
	if (cpu_ns > 0 && cpu_ns >= slot->cpu_ns)
	{
		summary->cpu_ns += cpu_ns - slot->cpu_ns;
		summary->cpu_span_ns += ReadSystemClock() - slot->cpu_read_ns;
	}

	since_ns = UnclaimedTime(record);
	record->entries[active].self_ns = Max(record->entries[active].self_ns, 0) + since_ns;
	ReserveWaits(record);
	if (snapshot->waited_ns > 0)
		AddWait(record, active, snapshot->wait_event, Min(snapshot->waited_ns, since_ns));
}

Record *
RebuildRecord(SlotSnapshot *snapshot)
{
	Slot *slot = snapshot->slot;
	Record *record = CreateRecord(CurrentMemoryContext);
	int32 elsewhere = TOP_ENTRY;

	Assert(slot->item_count > 0);
	for (int32 i = 0; i < slot->item_count; i++)
	{
		RebuildEntry(record, slot, &slot->items[i]);

		/* Only a huge slot can reach a record's limits. From there on, indexes would not be the items'. */
		if (record->overflow != NO_ENTRY)
			slot->item_count = i;
	}
	for (int32 i = 0; i < record->count; i++)
		if (record->entries[i].caller >= slot->item_count)
			record->entries[i].caller = record->entries[i].parent;
	if (Min(slot->sorted_count, slot->item_count) < slot->entry_count)
		elsewhere = AddLeftOutEntry(record, slot);

	record->summary = slot->summary;
	record->summary.active = NO_ENTRY;
	if (slot->is_open)
		BringUpToDate(record, snapshot,
			IndexOfId(slot, slot->position.entry, slot->position.entry == NO_ENTRY ? TOP_ENTRY : elsewhere));
	snapshot->parallel_statement = IndexOfId(slot, slot->announced.statement, NO_ENTRY);
	return record;
}
