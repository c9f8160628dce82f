/*
 * snapshot.c
 *	  Copies another backend's profile slot without disturbing that backend, and rebuilds a record from the copy.
 *
 * A record is the tree of rows that holds a statement's profile. The slot, in shared memory, has an "item" for each row
 * that fitted, with the times as of the backend's last "refresh", when it last copied them there; see slot.h. The time
 * since then is assigned with the help of the backend's "position", which names the running row and plan node, and its
 * "mailbox", which holds the samples that it has not yet collected.
 */
#include "postgres.h"

#include "profile/slot.h"

/* The key of the row that AddLeftOutRow adds. Any value will do, because that row is never looked up. */
#define LEFT_OUT_KEY 0

/*
 * Copies the used parts of a slot. The backend may be changing the slot, so the sizes may be wrong and are clamped. The
 * caller then finds that the slot has changed, and discards the copy.
 */
static void
CopySlot(ProfileSlot *copy, const ProfileSlot *slot)
{
	uint32 size = SlotSize();
	uint32 max_items = (size - offsetof(ProfileSlot, items)) / sizeof(SlotItem);
	uint32 free_end;

	memcpy(copy, slot, offsetof(ProfileSlot, items));
	free_end = Max(Min(copy->free_end, size), offsetof(ProfileSlot, items));
	if (copy->item_count > 0)
	{
		memcpy(copy->items, slot->items, Min((uint32) copy->item_count, max_items) * sizeof(SlotItem));
		memcpy((char *) copy + free_end, (const char *) slot + free_end, size - free_end);
	}
}

/* Copies what is newer than the slot: the backend's position, its uncollected samples and its current wait event. */
static void
ReadProgress(int number, SlotSnapshot *snapshot)
{
	const Position *position = GetSharedPosition(number);
	const Mailbox *mailbox = GetSharedMailbox(number);
	Position *copy = &snapshot->position;

	copy->row = LOAD(position->row);
	copy->node = LOAD(position->node);
	copy->run = LOAD(position->run);
	copy->published_count = Min(Max(LOAD_ACQUIRE(position->published_count), 0), MAX_PUBLISHED_INSTRS);
	memcpy(copy->published_instrs, position->published_instrs, copy->published_count * sizeof(PublishedInstr));

	for (int i = 0; i < MAILBOX_SAMPLES; i++)
	{
		const Sample *sample = &mailbox->samples[i];
		int64 ns = LOAD_ACQUIRE(sample->ns);

		snapshot->samples[i] = (Sample){ns, LOAD(sample->row), LOAD(sample->node), LOAD(sample->wait_event)};
	}
	snapshot->cpu = snapshot->slot->cpu.cpu_ns > 0 ? snapshot->slot->cpu : GetSamplersCpuReading(mailbox);
	snapshot->wait_event = LOAD(ProcGlobal->allProcs[number].wait_event_info);
	snapshot->taken_ns = ReadSystemClock();
}

/* Makes one attempt at a snapshot. Returns false if the slot changed meanwhile. */
static bool
TrySnapshot(int number, SlotSnapshot *snapshot)
{
	const ProfileSlot *slot = GetProfileSlot(number);
	uint32 seen = BeginRead(&slot->changes);

	CopySlot(snapshot->slot, slot);
	ReadProgress(number, snapshot);

	/*
	 * CloseSlot bypasses the change counter, so read is_open again. If the slot is still open, all that ReadProgress
	 * found belongs to this statement.
	 */
	ReadBarrier();
	snapshot->slot->is_open = slot->is_open;
	if (!snapshot->slot->is_open)
		snapshot->wait_event = 0;
	return ReadWasStable(&slot->changes, seen);
}

bool
TakeSlotSnapshot(int number, SlotSnapshot *snapshot)
{
	int attempts = 0;

	*snapshot = (SlotSnapshot){.slot = palloc(SlotSize()), .number = number, .parallel_statement = NO_ROW};
	while (!TrySnapshot(number, snapshot))
		if (!WaitBeforeRetry(&attempts))
			return false;
	return true;
}

static int
CompareRowNumbers(const void *number, const void *item)
{
	int32 first = *(const int32 *) number;
	int32 second = ((const SlotItem *) item)->number;

	return (first > second) - (first < second);
}

/*
 * Returns the index of the item for a row number of the backend's record, or "otherwise" if the row has no item. The
 * rebuilt record has its rows in the order of the items, so the index is also the row's number there.
 */
static int32
FindItemIndex(const ProfileSlot *slot, int32 number, int32 otherwise)
{
	int32 sorted = Min(slot->sorted_count, slot->item_count);
	const SlotItem *item = bsearch(&number, slot->items, sorted, sizeof(SlotItem), CompareRowNumbers);

	for (int32 i = sorted; i < slot->item_count && item == NULL; i++)
		item = slot->items[i].number == number ? &slot->items[i] : NULL;
	return item ? (int32) (item - slot->items) : otherwise;
}

/*
 * Does every row of the backend's record have a regular item, that is, one that has the row's times? The other kind is
 * added only to name a running row that did not fit.
 */
static bool
HoldsAllRows(const ProfileSlot *slot)
{
	return Min(slot->sorted_count, slot->item_count) == slot->row_count;
}

/* Makes a label from a string in the slot, converted to this session's encoding. */
static Label *
ImportLabel(const ProfileSlot *slot, uint32 offset)
{
	return MakeTemporaryLabel(ImportText((const char *) slot + offset, slot->encoding));
}

/* Adds an item to the record as its next row. A relation's OID is dropped if it is from another database. */
static void
RebuildRow(Record *record, const ProfileSlot *slot, const SlotItem *item)
{
	int32 parent = FindItemIndex(slot, item->facts.parent, NO_ROW);
	Row *row = AddRow(record, parent == NO_ROW ? NULL : record->rows[parent], item->facts.key, item->facts.kind,
		ImportLabel(slot, item->label));

	row->stats.self_ns += Max(item->self_ns, 0);
	if (row == record->overflow)
		return;

	row->facts = item->facts;
	row->facts.parent = parent;
	row->facts.caller = FindItemIndex(slot, item->facts.caller, parent);
	row->facts.relation = slot->database == MyDatabaseId ? item->facts.relation : InvalidOid;
	row->stats.workers_ns = item->workers_ns;
	row->stats.loops = item->loops;
	row->stats.rows = item->rows;
	row->stats.variance = item->variance;
	row->stats.planned_rows = item->planned_rows;
	row->stats.processes = item->processes;
	SetRemark(record, row, item->remark ? ImportLabel(slot, item->remark) : NULL);
	if (item->diagnostics)
		memcpy(&row->stats.diagnostics, (const char *) slot + item->diagnostics, sizeof(Diagnostics));
	for (int32 i = 0; i < item->wait_count; i++)
	{
		SlotWait wait;

		memcpy(&wait, (const char *) slot + item->waits + i * sizeof(SlotWait), sizeof(SlotWait));
		AddSampledWait(record, row, wait.event, wait.ns);
	}
	row->seen_ns = item->seen_ns;
}

/*
 * Adds one row for the time of all rows that did not fit in the slot. If several roles were involved, only a reader who
 * may see all roles is told the number of those rows, because it could reveal something about hidden statements.
 */
static Row *
AddLeftOutRow(Record *record, const ProfileSlot *slot)
{
	int32 count = slot->row_count - slot->item_count;
	bool may_count = !slot->summary.has_several_roles || MaySeeAllRoles();
	const char *label = may_count && count > 1 ? psprintf("%d rows left out", count) : "Some rows left out";
	Row *row = AddRow(record, record->rows[TOP_ROW], LEFT_OUT_KEY, ROW_OTHER, MakeTemporaryLabel(label));

	row->stats.self_ns += slot->left_out_ns;
	SetRemark(record, row, MakeTemporaryLabel("raise " WATCH_MEMORY_SETTING));
	return row;
}

/* Returns the nearest statement at or above a row. */
static int32
StatementOf(const Record *record, int32 number)
{
	while (number != TOP_ROW && record->rows[number]->facts.kind != ROW_STATEMENT)
		number = record->rows[number]->facts.parent;
	return number;
}

/*
 * Returns the rebuilt row for the "row" and "node" of a position or a sample, or NULL if that row may have been left
 * out of the slot. If a statement has several plans, as rules can cause, node ids repeat. The plan that was added last
 * is the one that is running, so the search goes backwards.
 */
static Row *
FindRowAt(const Record *record, const ProfileSlot *slot, int32 frame_row, int32 node)
{
	int32 root = FindItemIndex(slot, frame_row, NO_ROW);

	if (root == NO_ROW || node == NO_NODE)
		return root == NO_ROW ? NULL : record->rows[root];
	for (int32 i = record->count - 1; i > TOP_ROW; i--)
		if (record->rows[i]->facts.node == node && StatementOf(record, i) == StatementOf(record, root))
			return record->rows[i];
	return HoldsAllRows(slot) ? record->rows[root] : NULL;
}

/*
 * Core times Bitmap Index Scans, and the backend publishes their Instrumentation in its position while they may run.
 * Adds to their rows what core has measured since the slot was written, up to unclaimed_ns, the elapsed time that no
 * row has yet. Returns what is left of unclaimed_ns.
 */
static int64
AddPublishedTimes(Record *record, const SlotSnapshot *snapshot, int64 unclaimed_ns)
{
	const Position *position = &snapshot->position;

	for (int32 i = 0; i < position->published_count; i++)
	{
		const PublishedInstr *published = &position->published_instrs[i];
		Row *row = published->is_leaf ? FindRowAt(record, snapshot->slot, published->row, published->node) : NULL;
		int64 ns =
			Min((int64) ((double) InstrTotalTicks(&published->instr) * published->ns_per_tick) - published->counted_ns,
				unclaimed_ns);

		if (row == NULL || row->facts.node != published->node || ns <= 0)
			continue;
		row->stats.self_ns += ns;
		row->stats.loops = Max(row->stats.loops, (int64) InstrLoops(&published->instr));
		row->stats.rows = Max(row->stats.rows, (int64) InstrRows(&published->instr));
		unclaimed_ns -= ns;
	}
	return unclaimed_ns;
}

/*
 * Adds the time and the samples since the slot was written. A refresh is due 1 to 100 ms after the one before, later
 * for a record with more rows. The backend then does it as soon as it calls, or returns from, any plan node, function,
 * line or statement. So if much more time has passed, nearly all of it was spent in the row that is running now, the
 * "active" row, and that row gets it. "fallback" gets the time if the running row is not found.
 */
static void
BringUpToDate(Record *record, const SlotSnapshot *snapshot, Row *fallback)
{
	const ProfileSlot *slot = snapshot->slot;
	const Position *position = &snapshot->position;
	Summary *summary = &record->summary;
	Row *active = FindRowAt(record, slot, position->row, ReadNode(position));
	int64 unclaimed_ns;

	active = active ? active : fallback;
	summary->outcome = OUTCOME_RUNNING;
	summary->active = RowNumber(active);
	summary->elapsed_ns += Max(snapshot->taken_ns - slot->published_ns, 0);
	AddCpuTimeSince(summary, snapshot->cpu, GetSharedMailbox(snapshot->number));

	unclaimed_ns = summary->elapsed_ns;
	for (int32 i = 0; i < record->count; i++)
		unclaimed_ns -= record->rows[i]->stats.self_ns;
	active->stats.self_ns += AddPublishedTimes(record, snapshot, Max(unclaimed_ns, 0));

	for (const Sample *sample = snapshot->samples; sample < snapshot->samples + MAILBOX_SAMPLES; sample++)
	{
		Row *row = sample->ns > 0 ? FindRowAt(record, slot, sample->row, sample->node) : NULL;

		if (row)
			AddSampledWait(record, row, sample->wait_event, sample->ns);
		summary->was_sampled |= row != NULL;
	}
}

Record *
RebuildRecord(SlotSnapshot *snapshot)
{
	ProfileSlot *slot = snapshot->slot;
	Record *record = CreateRecord(CurrentMemoryContext);
	Row *fallback;

	Assert(slot->item_count > 0);
	for (int32 i = 0; i < slot->item_count; i++)
	{
		RebuildRow(record, slot, &slot->items[i]);

		/*
		 * Only a huge slot can hold more rows or text than a record accepts. The record then adds an "overflow row" for
		 * the excess. That would make the later rows' numbers differ from their items' indexes, so ignore the
		 * remaining items.
		 */
		if (record->overflow)
			slot->item_count = i;
	}
	for (int32 i = 0; i < record->count; i++)
		if (record->rows[i]->facts.caller >= slot->item_count)
			record->rows[i]->facts.caller = record->rows[i]->facts.parent;
	fallback = HoldsAllRows(slot) ? record->rows[TOP_ROW] : AddLeftOutRow(record, slot);

	record->summary = slot->summary;
	record->summary.active = NO_ROW;
	if (slot->is_open)
		BringUpToDate(record, snapshot, fallback);
	snapshot->parallel_statement = FindItemIndex(slot, slot->parallel_run.statement, NO_ROW);
	return record;
}
