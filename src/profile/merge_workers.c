/*
 * merge_workers.c
 *	  Adds the progress of parallel workers to a reader's copy of their leader's profile.
 *
 * A leader learns its workers' times only when they have all finished. Until then, each worker publishes a record (a
 * tree of rows) of its own in its slot in shared memory; see slot.h. A backend that reads the leader's profile finds
 * those slots, and adds each of their rows to the matching row of the leader. Plan nodes are matched by their keys,
 * which are the same in every process.
 *
 * A worker's slot keeps its contents when the worker exits, so a finished worker is included until another process uses
 * the slot.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "profile/slot.h"

typedef struct Merge
{
	Record *record;	 /* the copy of the leader's record */
	int32 statement; /* the row of the statement that runs the parallel plan */
	int32 *nodes;	 /* the row numbers of that plan's nodes, sorted by key */
	int32 node_count;
	int32 *processes; /* for each row, how many processes have run it */
} Merge;

static bool
HasRun(const Row *row)
{
	return row->stats.loops > 0 || row->stats.self_ns > 0;
}

static int
CompareKeys(const void *a, const void *b, void *argument)
{
	Row *const *rows = argument;
	uint64 first = rows[*(const int32 *) a]->facts.key;
	uint64 second = rows[*(const int32 *) b]->facts.key;

	return (first > second) - (first < second);
}

/* Returns an array that is true for the nodes of a statement's own plan, but not for those of statements inside it. */
static bool *
MarkPlan(const Record *record, int32 statement)
{
	bool *in_plan = palloc0(record->count * sizeof(bool));

	for (int32 i = statement + 1; i < record->count; i++)
	{
		const RowFacts *facts = &record->rows[i]->facts;

		in_plan[i] = facts->kind == ROW_NODE && (facts->parent == statement || in_plan[facts->parent]);
	}
	return in_plan;
}

static Merge
BeginMerge(Record *record, int32 statement)
{
	Merge merge = {record, statement, palloc(record->count * sizeof(int32)), 0, palloc0(MAX_ROWS * sizeof(int32))};
	const bool *in_plan = MarkPlan(record, statement);

	for (int32 i = 0; i < record->count; i++)
	{
		if (in_plan[i])
			merge.nodes[merge.node_count++] = i;
		merge.processes[i] = HasRun(record->rows[i]);
	}
	qsort_arg(merge.nodes, merge.node_count, sizeof(int32), CompareKeys, record->rows);
	return merge;
}

/* Returns the leader's row for the plan node with this key, or NO_ROW. */
static int32
FindNode(const Merge *merge, uint64 key)
{
	int32 low = 0;
	int32 high = merge->node_count;

	while (low < high)
	{
		int32 middle = (low + high) / 2;
		uint64 found = merge->record->rows[merge->nodes[middle]]->facts.key;

		if (found == key)
			return merge->nodes[middle];
		if (found < key)
			low = middle + 1;
		else
			high = middle;
	}
	return NO_ROW;
}

/*
 * Finds or adds the leader's row for a worker's row. The row is missing if the leader has not run the same thing
 * itself, or has left the row out of its slot.
 */
static int32
EnsureCounterpart(Record *record, int32 parent, const Row *source)
{
	uint64 key = source->facts.key;
	Row *row = FindRowOfRole(record, record->rows[parent], &key, source->facts.kind, source->facts.role);

	if (row)
		return RowNumber(row);
	row = AddRow(record, record->rows[parent], key, source->facts.kind, source->label);
	if (row != record->overflow)
	{
		row->facts.role = source->facts.role;
		row->facts.node_class = source->facts.node_class;
		row->facts.relation = source->facts.relation;
		SetRemark(record, row, source->remark);
	}
	return RowNumber(row);
}

/* Adds the times, counts and waits of a worker's row to the leader's row "number". */
static void
AddMeasures(Merge *merge, int32 number, const Row *source)
{
	Row *row = merge->record->rows[number];
	CallStats *stats = &row->stats;
	int64 seen_ns = row->seen_ns + source->seen_ns;

	/* If the row has no loop yet, its planned_rows is the estimate for a loop that has not run, and is dropped. */
	stats->planned_rows = source->stats.planned_rows + (stats->loops > 0 ? stats->planned_rows : 0);
	stats->loops += Max(source->stats.loops, 1);
	stats->rows += source->stats.rows;
	stats->workers_ns += source->stats.self_ns;
	stats->variance += source->stats.variance;
	AddDiagnostics(&stats->diagnostics, &source->stats.diagnostics);
	merge->processes[number]++;
	stats->processes = Max(stats->processes, merge->processes[number]);

	for (const Wait *wait = source->waits; wait; wait = wait->next)
		AddSampledWait(merge->record, row, wait->event, wait->ns);
	row->seen_ns = seen_ns;
}

/*
 * Adds a worker's plan nodes, and all rows below them, to the leader's record. The worker's other rows, such as its
 * start-up, are not part of the leader's plan and are skipped.
 */
static void
MergeWorker(Merge *merge, Record *worker)
{
	const bool *in_plan = MarkPlan(worker, TOP_ROW);
	int32 *counterparts = palloc(worker->count * sizeof(int32));

	/* A call in progress counts as a loop, even if the worker has not counted it yet. */
	for (int32 i = worker->summary.active; i != NO_ROW; i = worker->rows[i]->facts.parent)
		worker->rows[i]->stats.loops = Max(worker->rows[i]->stats.loops, 1);

	counterparts[TOP_ROW] = merge->statement;
	for (int32 i = TOP_ROW + 1; i < worker->count; i++)
	{
		const Row *source = worker->rows[i];
		int32 parent = counterparts[source->facts.parent];

		counterparts[i] = in_plan[i] ? FindNode(merge, source->facts.key) : NO_ROW;
		if (parent == NO_ROW || (source->facts.parent == TOP_ROW && !in_plan[i]))
			continue;
		if (counterparts[i] == NO_ROW)
			counterparts[i] = EnsureCounterpart(merge->record, parent, source);
		if (HasRun(source))
			AddMeasures(merge, counterparts[i], source);
		merge->record->rows[counterparts[i]]->active_in_worker |= i == worker->summary.active;
	}
}

static bool
WorksFor(const volatile ProfileSlot *slot, ParallelRun run)
{
	return slot->works_for.leader == run.leader && slot->works_for.number == run.number;
}

bool
MergeWorkers(Record *record, int32 statement, ParallelRun run, uint32 workers)
{
	Merge merge = BeginMerge(record, statement);
	uint32 complete = 0;
	bool is_blocked = false;

	for (int number = 0; number < SharedElementCount(); number++)
	{
		SlotSnapshot snapshot;

		/* This unprotected check only avoids copying every slot. It is repeated on the consistent copy. */
		if (!WorksFor(GetProfileSlot(number), run))
			continue;
		CHECK_FOR_INTERRUPTS();
		if (TakeSlotSnapshot(number, &snapshot) && WorksFor(snapshot.slot, run))
		{
			if (snapshot.slot->item_count > 0 &&
				snapshot.slot->items[0].facts.role == record->rows[statement]->facts.role)
				MergeWorker(&merge, RebuildRecord(&snapshot));
			complete += snapshot.slot->left_out_ns == 0;
			is_blocked |= IsLockWait(snapshot.wait_event);
		}
		pfree(snapshot.slot);
	}
	if (complete < workers)
		SetRemark(record, record->rows[statement],
			MakeTemporaryLabel("some of its workers' time and rows are missing until it ends"));
	return is_blocked;
}
