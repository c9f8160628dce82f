/*
 * workers.c
 *	  Finds the slots of a parallel run's workers, and adds their entries to the leader's.
 *
 * A worker that has finished counts until another process takes its slot.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "profile/workers.h"

typedef struct Merge
{
	Record *record;
	int32 statement;
	int32 *nodes; /* the entries of that statement's plan, by key */
	int32 node_count;
	int32 *processes; /* for each entry, how many have run it */
} Merge;

static bool
HasRun(const Entry *entry)
{
	return entry->loops > 0 || entry->self_ns > 0;
}

static int
CompareKeys(const void *a, const void *b, void *argument)
{
	const Entry *entries = argument;
	uint64 first = entries[*(const int32 *) a].key;
	uint64 second = entries[*(const int32 *) b].key;

	return (first > second) - (first < second);
}

/* Marks the nodes of a statement's own plan, and not those of statements within it. */
static bool *
MarkPlan(const Record *record, int32 statement)
{
	bool *in_plan = palloc0(record->count * sizeof(bool));

	for (int32 i = statement + 1; i < record->count; i++)
	{
		const Entry *entry = &record->entries[i];

		in_plan[i] = entry->kind == ENTRY_NODE && (entry->parent == statement || in_plan[entry->parent]);
	}
	return in_plan;
}

static Merge
BeginMerge(Record *record, int32 statement)
{
	Merge merge = {record, statement, palloc(record->count * sizeof(int32)), 0, palloc0(MAX_ENTRIES * sizeof(int32))};
	const bool *in_plan = MarkPlan(record, statement);

	for (int32 i = 0; i < record->count; i++)
	{
		if (in_plan[i])
			merge.nodes[merge.node_count++] = i;
		merge.processes[i] = HasRun(&record->entries[i]);
	}
	qsort_arg(merge.nodes, merge.node_count, sizeof(int32), CompareKeys, record->entries);
	return merge;
}

static int32
FindNode(const Merge *merge, uint64 key)
{
	int32 low = 0;
	int32 high = merge->node_count;

	while (low < high)
	{
		int32 middle = (low + high) / 2;
		uint64 found = merge->record->entries[merge->nodes[middle]].key;

		if (found == key)
			return merge->nodes[middle];
		if (found < key)
			low = middle + 1;
		else
			high = middle;
	}
	return NO_ENTRY;
}

/* For what the leader has not run, or has left out of its slot. */
static int32
EnsureCounterpart(Record *record, int32 parent, const Record *worker, const Entry *source)
{
	const char *label = worker->text + source->label;
	uint64 key = source->key;
	int32 index = FindEntryOfRole(record, parent, &key, source->kind, source->role);

	if (index != NO_ENTRY)
		return index;
	index = AddEntry(record, parent, key, source->kind, label, (int) strlen(label));
	if (index != record->overflow)
	{
		record->entries[index].role = source->role;
		record->entries[index].relation = source->relation;
		record->entries[index].unsampled = source->unsampled;
		SetRemark(record, index, worker->text + source->remark);
	}
	return index;
}

static void
AddMeasures(Merge *merge, int32 index, const Record *worker, const Entry *source)
{
	Entry *entry = &merge->record->entries[index];

	/* Without a loop, planned rows are those of one loop to come. */
	entry->planned_rows = source->planned_rows + (entry->loops > 0 ? entry->planned_rows : 0);
	entry->loops += Max(source->loops, 1);
	entry->rows += source->rows;
	entry->workers_ns += source->self_ns;
	entry->variance += source->variance;
	merge->processes[index]++;
	entry->processes = Max(entry->processes, merge->processes[index]);

	for (int32 i = source->first_wait; i != NO_ENTRY; i = worker->waits[i].next)
	{
		ReserveWaits(merge->record);
		AddWait(merge->record, index, worker->waits[i].event, worker->waits[i].ns);
	}
}

/* Takes the worker's plan and all under it. Its own start-up and sending are no part of the leader's plan. */
static void
MergeWorker(Merge *merge, Record *worker)
{
	const bool *in_plan = MarkPlan(worker, TOP_ENTRY);
	int32 *counterparts = palloc(worker->count * sizeof(int32));

	for (int32 i = worker->summary.active; i != NO_ENTRY; i = worker->entries[i].parent)
		worker->entries[i].loops = Max(worker->entries[i].loops, 1);

	counterparts[TOP_ENTRY] = merge->statement;
	for (int32 i = TOP_ENTRY + 1; i < worker->count; i++)
	{
		const Entry *source = &worker->entries[i];
		int32 parent = counterparts[source->parent];

		counterparts[i] = in_plan[i] ? FindNode(merge, source->key) : NO_ENTRY;
		if (parent == NO_ENTRY || (source->parent == TOP_ENTRY && !in_plan[i]))
			continue;
		if (counterparts[i] == NO_ENTRY)
			counterparts[i] = EnsureCounterpart(merge->record, parent, worker, source);
		if (HasRun(source))
			AddMeasures(merge, counterparts[i], worker, source);
		merge->record->entries[counterparts[i]].active_in_worker |= i == worker->summary.active;
	}
}

static bool
WorksFor(const volatile Slot *slot, ParallelRun run)
{
	return slot->works_for.leader == run.leader && slot->works_for.number == run.number;
}

bool
MergeWorkers(Record *record, int32 statement, ParallelRun run, uint32 workers)
{
	Merge merge = BeginMerge(record, statement);
	uint32 complete = 0;
	bool is_blocked = false;

	for (int number = 0; number < SlotCount(); number++)
	{
		SlotSnapshot snapshot;

		/* The first look is only to save copying every slot. */
		if (!WorksFor(GetSlot(number), run))
			continue;
		CHECK_FOR_INTERRUPTS();
		if (TakeSlotSnapshot(number, &snapshot) && WorksFor(snapshot.slot, run))
		{
			if (snapshot.slot->item_count > 0 && snapshot.slot->items[0].entry.role == record->entries[statement].role)
				MergeWorker(&merge, RebuildRecord(&snapshot));
			complete += snapshot.slot->left_out_ns == 0;
			is_blocked |= IsLockWait(snapshot.wait_event);
		}
		pfree(snapshot.slot);
	}
	if (complete < workers)
		SetRemark(record, statement, "some of its workers' time and rows are missing until it ends");
	return is_blocked;
}
