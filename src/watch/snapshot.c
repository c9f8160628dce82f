/*
 * snapshot.c
 *	  Copies a slot without disturbing its owner, and makes a record of the copy.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "utils/acl.h"

#include "sampler/worker.h"
#include "watch/snapshot.h"
#include "report/text.h"

/* A change takes microseconds, unless its writer has lost the CPU. So try at once, then after naps. */
#define QUICK_ATTEMPTS 50
#define MAX_ATTEMPTS 500
#define NAP_US 1000

/* Nobody looks that row up. */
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

/* Copies what the process and its sampler have stored outside the slot since they last wrote that. */
static void
ReadProgress(int number, SlotSnapshot *snapshot)
{
	const Position *position = GetSharedPosition(number);
	const Mailbox *mailbox = GetSharedMailbox(number);
	Position *copy = &snapshot->position;

	copy->row = LOAD(position->row);
	copy->node = LOAD(position->node);
	copy->loan_count = Min(Max(__atomic_load_n(&position->loan_count, __ATOMIC_ACQUIRE), 0), MAX_LOANS);
	memcpy(copy->loans, position->loans, copy->loan_count * sizeof(Loan));

	for (int i = 0; i < MAX_SAMPLES; i++)
	{
		const Sample *sample = &mailbox->samples[i];
		int64 ns = __atomic_load_n(&sample->ns, __ATOMIC_ACQUIRE);

		snapshot->samples[i] = (Sample){ns, LOAD(sample->row), LOAD(sample->node), LOAD(sample->wait_event)};
	}
	snapshot->cpu = snapshot->slot->cpu.cpu_ns > 0 ? snapshot->slot->cpu : GetSamplersCpuReading(mailbox);
	snapshot->wait_event = LOAD(ProcGlobal->allProcs[number].wait_event_info);
	snapshot->taken_ns = ReadSystemClock();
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
	ReadProgress(number, snapshot);

	/* If it is still open, then all of that was this statement's. */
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
	*snapshot = (SlotSnapshot){.slot = palloc(SlotSize()), .number = number, .parallel_statement = NO_ROW};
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
	int32 second = ((const SlotItem *) item)->number;

	return (first > second) - (first < second);
}

/* The rebuilt record has its rows in the items' order. */
static int32
IndexOfId(const Slot *slot, int32 id, int32 otherwise)
{
	int32 sorted = Min(slot->sorted_count, slot->item_count);
	const SlotItem *item = bsearch(&id, slot->items, sorted, sizeof(SlotItem), CompareIds);

	for (int32 i = sorted; i < slot->item_count && item == NULL; i++)
		item = slot->items[i].number == id ? &slot->items[i] : NULL;
	return item ? (int32) (item - slot->items) : otherwise;
}

static bool
HoldsAllItems(const Slot *slot)
{
	return Min(slot->sorted_count, slot->item_count) == slot->row_count;
}

static Label *
ImportLabel(const Slot *slot, uint32 offset)
{
	return MakePassingLabel(ImportText((const char *) slot + offset, slot->encoding));
}

static void
RebuildRow(Record *record, const Slot *slot, const SlotItem *item)
{
	int32 parent = IndexOfId(slot, item->facts.parent, NO_ROW);
	Row *row = AddRow(record, parent == NO_ROW ? NULL : record->rows[parent], item->facts.key, item->facts.kind,
		ImportLabel(slot, item->label));

	row->tally.self_ns += Max(item->self_ns, 0);
	if (row == record->overflow)
		return;

	row->facts = item->facts;
	row->facts.parent = parent;
	row->facts.caller = IndexOfId(slot, item->facts.caller, parent);
	row->facts.relation = slot->database == MyDatabaseId ? item->facts.relation : InvalidOid;
	row->tally.workers_ns = item->workers_ns;
	row->tally.loops = item->loops;
	row->tally.rows = item->rows;
	row->tally.variance = item->variance;
	row->tally.planned_rows = item->planned_rows;
	row->tally.processes = item->processes;
	SetRemark(record, row, item->remark ? ImportLabel(slot, item->remark) : NULL);
	if (item->causes)
		memcpy(&row->tally.causes, (const char *) slot + item->causes, sizeof(Causes));
	for (int32 i = 0; i < item->wait_count; i++)
	{
		SlotWait wait;

		memcpy(&wait, (const char *) slot + item->waits + i * sizeof(SlotWait), sizeof(SlotWait));
		AddLook(record, row, wait.event, wait.ns);
	}
	row->seen_ns = item->seen_ns;
}

/* Their number would tell of statements that the reader may not see. */
static Row *
AddLeftOutRow(Record *record, const Slot *slot)
{
	int32 count = slot->row_count - slot->item_count;
	bool may_count = !slot->summary.has_several_roles || has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS);
	const char *label = may_count && count > 1 ? psprintf("%d rows left out", count) : "Some rows left out";
	Row *row = AddRow(record, record->rows[TOP_ROW], LEFT_OUT_KEY, ROW_OTHER, MakePassingLabel(label));

	row->tally.self_ns += slot->left_out_ns;
	SetRemark(record, row, MakePassingLabel("raise " WATCH_MEMORY_SETTING));
	return row;
}

static int32
StatementOf(const Record *record, int32 number)
{
	while (number != TOP_ROW && record->rows[number]->facts.kind != ROW_STATEMENT)
		number = record->rows[number]->facts.parent;
	return number;
}

/* Returns the row of a position, or NULL. Of several plans of one statement, the last is the one that runs. */
static Row *
FindRowAt(const Record *record, const Slot *slot, int32 frame_row, int32 node)
{
	int32 root = IndexOfId(slot, frame_row, NO_ROW);

	if (root == NO_ROW || node == NO_NODE)
		return root == NO_ROW ? NULL : record->rows[root];
	for (int32 i = record->count - 1; i > TOP_ROW; i--)
		if (record->rows[i]->facts.node == node && StatementOf(record, i) == StatementOf(record, root))
			return record->rows[i];
	return HoldsAllItems(slot) ? record->rows[root] : NULL;
}

/* Gives the bitmap index scans on loan what core has measured since the slot was written. Returns what is left. */
static int64
AddLoans(Record *record, const SlotSnapshot *snapshot, int64 unclaimed_ns)
{
	const Position *position = &snapshot->position;

	for (int32 i = 0; i < position->loan_count; i++)
	{
		const Loan *loan = &position->loans[i];
		Row *row = loan->is_leaf ? FindRowAt(record, snapshot->slot, loan->row, loan->node) : NULL;
		int64 ns =
			Min((int64) ((double) InstrTotalTicks(&loan->instr) * loan->ns_per_tick) - loan->counted_ns, unclaimed_ns);

		if (row == NULL || row->facts.node != loan->node || ns <= 0)
			continue;
		row->tally.self_ns += ns;
		row->tally.loops = Max(row->tally.loops, (int64) InstrLoops(&loan->instr));
		row->tally.rows = Max(row->tally.rows, (int64) InstrRows(&loan->instr));
		unclaimed_ns -= ns;
	}
	return unclaimed_ns;
}

/* The slot is written at the first boundary after a millisecond or so. So nearly all the time since is the active
 * row's. */
static void
BringUpToDate(Record *record, const SlotSnapshot *snapshot, Row *elsewhere)
{
	const Slot *slot = snapshot->slot;
	const Position *position = &snapshot->position;
	Summary *summary = &record->summary;
	Row *active = FindRowAt(record, slot, position->row, ReadNode(position, position->row));
	int64 unclaimed_ns;

	active = active ? active : elsewhere;
	summary->outcome = OUTCOME_RUNNING;
	summary->active = RowNumber(active);
	summary->elapsed_ns += Max(snapshot->taken_ns - slot->shown_ns, 0);
	AddCpuTimeSince(summary, snapshot->cpu, GetSharedMailbox(snapshot->number));

	unclaimed_ns = summary->elapsed_ns;
	for (int32 i = 0; i < record->count; i++)
		unclaimed_ns -= record->rows[i]->tally.self_ns;
	active->tally.self_ns += AddLoans(record, snapshot, Max(unclaimed_ns, 0));

	for (const Sample *sample = snapshot->samples; sample < snapshot->samples + MAX_SAMPLES; sample++)
	{
		Row *row = sample->ns > 0 ? FindRowAt(record, slot, sample->row, sample->node) : NULL;

		if (row)
			AddLook(record, row, sample->wait_event, sample->ns);
		summary->was_sampled |= row != NULL;
	}
}

Record *
RebuildRecord(SlotSnapshot *snapshot)
{
	Slot *slot = snapshot->slot;
	Record *record = CreateRecord(CurrentMemoryContext);
	Row *elsewhere;

	Assert(slot->item_count > 0);
	for (int32 i = 0; i < slot->item_count; i++)
	{
		RebuildRow(record, slot, &slot->items[i]);

		/* Only a huge slot can reach a record's limits. From there on, numbers would not be the items'. */
		if (record->overflow)
			slot->item_count = i;
	}
	for (int32 i = 0; i < record->count; i++)
		if (record->rows[i]->facts.caller >= slot->item_count)
			record->rows[i]->facts.caller = record->rows[i]->facts.parent;
	elsewhere = HoldsAllItems(slot) ? record->rows[TOP_ROW] : AddLeftOutRow(record, slot);

	record->summary = slot->summary;
	record->summary.active = NO_ROW;
	if (slot->is_open)
		BringUpToDate(record, snapshot, elsewhere);
	snapshot->parallel_statement = IndexOfId(slot, slot->announced.statement, NO_ROW);
	return record;
}
