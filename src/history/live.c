/*
 * live.c
 *	  Shows where a running statement has spent its time so far, from the history's samples, even if it is not being
 *	  profiled.
 *
 * The history's store adds all executions of a statement together. So the history worker also keeps the samples of each
 * backend's current statement apart, in that backend's SampledBackend (shared.h). Another backend copies them under a
 * change counter and turns them into a Record, the tree of rows that also holds a profile.
 *
 * AddLiveSample, the worker's side, is declared in worker.h. The rest is declared in window.h.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "clock/clock.h"
#include "history/window.h"
#include "history/worker.h"

void
BeginSampledRecord(Record *record)
{
	record->summary.wants_waits = record->summary.was_sampled = record->summary.is_from_samples = true;
}

Row *
AddStackNodeRow(
	Record *record, const Row *parent, uint32 number, const StackNode *node, const char *label, const char *remark)
{
	Row *row = AddRow(record, parent, RowKeyOfNode(number), node->kind, MakeTemporaryLabel(label));

	if (row != record->overflow)
		row->facts.node_class = node->node_class;
	if (remark[0] != '\0')
		SetRemark(record, row, MakeTemporaryLabel(remark));
	return row;
}

void
AddSampledTime(Record *record, Row *row, uint32 event, int64 us, int64 period_us)
{
	AddTime(record, row, us * ONE_MICROSECOND);
	AddSampledWait(record, row, event, us * ONE_MICROSECOND);
	row->stats.variance += (double) us * (double) period_us * ONE_MICROSECOND * ONE_MICROSECOND;
}

/* Returns the key of the top-level statement above a stack node, which is one call path in the store (store.h). */
static uint64
FindTopKey(uint32 node)
{
	return GetSharedStore()->nodes[FindRootNode(GetSharedStore(), node)].key;
}

/*
 * Adds a sample to the element for the same node and wait event, or else to a new one. If the array is full, the
 * element with the least time is evicted. Its time goes to rest_us, unless it is that of parallel workers, which is no
 * part of the elapsed time.
 */
static void
AddSample(SampledBackend *backend, LiveSample seen)
{
	LiveSample *least = backend->samples;

	for (LiveSample *sample = backend->samples; sample < backend->samples + backend->count; sample++)
	{
		if (sample->node == seen.node && sample->event == seen.event && sample->is_workers == seen.is_workers)
		{
			sample->us += seen.us;
			return;
		}
		least = sample->us < least->us ? sample : least;
	}
	if (backend->count < MAX_LIVE_SAMPLES)
		least = &backend->samples[backend->count++];
	else if (!least->is_workers)
		backend->rest_us += least->us;
	*least = seen;
}

/*
 * Discards the samples so far if the backend has moved on to another message, top-level statement or portal. A later
 * statement of the same message has no start time in pg_stat_activity, so it is taken to begin now.
 */
static void
FollowStatement(int number, const BackendStatus *status, uint64 top)
{
	SampledBackend *backend = GetSampledBackend(number);
	bool is_same_message = backend->pid == status->pid && backend->message == status->message;
	uintptr_t portal = LOAD(GetHistorySlot(number)->portal);

	/* The slot names no portal while a FETCH is parsed, or while its last rows are sent. */
	if (is_same_message && backend->top == top && (portal == 0 || backend->portal == 0 || portal == backend->portal))
	{
		backend->portal = portal != 0 ? portal : backend->portal;
		return;
	}
	RememberLiveSamples(number);
	backend->pid = status->pid;
	backend->message = status->message;
	backend->began = is_same_message || status->message == 0 ? GetCurrentTimestamp() : status->message;
	backend->top = top;
	backend->portal = portal;
	backend->count = 0;
	backend->rest_us = 0;
}

/* A parallel worker's sample is added to its leader's samples, if it belongs to the same top-level statement. */
void
AddLiveSample(int number, const BackendSample *sample, int64 us, TimestampTz now)
{
	bool is_workers = sample->leader != number;
	bool is_at_work = sample->node != NO_STACK_NODE && sample->node != OTHER_NODE;
	SampledBackend *backend = GetSampledBackend(is_at_work ? sample->leader : number);
	uint64 key = is_at_work ? GetSharedStore()->nodes[sample->node].key : 0;

	if (!is_at_work && backend->pid == 0)
		return;
	BeginChange(&backend->changes);
	if (!is_at_work)
	{
		RememberLiveSamples(number);
		backend->pid = 0;
	}
	else if (!is_workers)
	{
		FollowStatement(number, &sample->status, FindTopKey(sample->node));
		backend->sampled = now;
		backend->was_parsing = sample->kind != SAMPLE_RESOLVED;
		backend->innermost = key;
	}
	if (is_at_work && backend->top == FindTopKey(sample->node))
		AddSample(backend, (LiveSample){key, sample->event, is_workers, us});
	EndChange(&backend->changes);
}

bool
MayHaveLiveSamples(int number)
{
	return GetHistoryState() && LOAD(GetSampledBackend(number)->pid) != 0;
}

/*
 * Returns the row for a stack node, adding it and its ancestors as needed. A plan's stack node gets no row, because a
 * profile has none for it.
 *
 * This reads the shared store, which the worker may be compacting, and so renumbering, meanwhile. The caller then
 * discards the record, but until then nothing that is read can be trusted. So the parent, the label's offset and the
 * kind are all kept within bounds.
 */
static Row *
EnsureLiveRow(Record *record, uint32 number)
{
	const Store *store = GetSharedStore();
	StackNode node = store->nodes[number];
	const Row *parent = NULL;
	Row *row;
	const char *label;
	const char *remark;
	uint32 left;

	check_stack_depth();
	if (node.parent < number)
		parent = EnsureLiveRow(record, node.parent);
	if (node.kind == ROW_PLAN && parent)
		return (Row *) parent;
	if (record->count > 0 && (row = parent ? FindRow(record, parent, RowKeyOfNode(number)) : record->rows[TOP_ROW]))
		return row;

	left = store->room.text - Min(node.label, store->room.text);
	label = pnstrdup(store->text + store->room.text - left, left);
	left -= Min(strlen(label) + 1, left);
	remark = pnstrdup(store->text + store->room.text - left, left);
	node.kind = Min(node.kind, ROW_KINDS - 1);
	row = AddStackNodeRow(record, parent, number, &node, ImportFromDatabase(label, node.database),
		ImportFromDatabase(remark, node.database));
	if (row != record->overflow)
		row->facts.role = node.role;
	return row;
}

/*
 * Returns the row for the stack node with this key, or the statement's top row if a compaction has removed that node.
 */
static Row *
FindLiveRow(Record *record, uint64 key)
{
	uint32 node = FindStackNode(GetSharedStore(), key);

	return node == NO_STACK_NODE ? record->rows[TOP_ROW] : EnsureLiveRow(record, node);
}

/*
 * Adds a sample of parallel workers to a row. As in a profile, their time counts only below a Gather, and is otherwise
 * ignored. The Gather's child is given at least 1 ns of workers' time, because that is how BuildView recognizes the
 * parallel part of a plan.
 */
static void
AddWorkersTime(Record *record, Row *row, const LiveSample *sample)
{
	for (Row *part = row; part->facts.parent != NO_ROW; part = record->rows[part->facts.parent])
	{
		const Row *above = record->rows[part->facts.parent];

		if (above->facts.node_class != NODE_GATHER)
			continue;
		row->stats.workers_ns += sample->us * ONE_MICROSECOND;
		part->stats.workers_ns = Max(part->stats.workers_ns, 1);
		AddSampledWait(record, row, sample->event, sample->us * ONE_MICROSECOND);
		return;
	}
}

/*
 * Builds a record from a private copy of a backend's samples. Returns NULL if the statement's node is no longer in the
 * store.
 */
static Record *
BuildLiveRecord(const SampledBackend *backend)
{
	uint32 top = FindStackNode(GetSharedStore(), backend->top);
	Record *record = top == NO_STACK_NODE ? NULL : CreateRecord(CurrentMemoryContext);

	if (record == NULL)
		return NULL;
	BeginSampledRecord(record);
	EnsureLiveRow(record, top);
	if (backend->rest_us > 0)
		AddTime(record, EnsureRow(record, record->rows[TOP_ROW], ROW_OTHER, &overflow_label),
			backend->rest_us * ONE_MICROSECOND);
	for (const LiveSample *sample = backend->samples; sample < backend->samples + backend->count; sample++)
	{
		Row *row = FindLiveRow(record, sample->node);

		if (sample->is_workers)
			AddWorkersTime(record, row, sample);
		else
			AddSampledTime(record, row, sample->event, sample->us, GetHistoryState()->period_us);
	}
	record->summary.began = backend->began;
	record->summary.outcome = OUTCOME_RUNNING;
	record->summary.active = RowNumber(FindLiveRow(record, backend->innermost));
	return record;
}

Record *
ReadLiveRecord(const PGPROC *process, bool *is_in_statement)
{
	const SampledBackend *shared;
	SampledBackend backend;
	BackendStatus status;
	uint32 seen;
	Record *record;

	if (!MayHaveLiveSamples(NumberOfProcess(process)) || LOAD(GetHistoryState()->latch) == NULL)
		return NULL;
	shared = GetSampledBackend(NumberOfProcess(process));
	if (!CopyStable(&shared->changes, &backend, shared, sizeof(backend)))
		return NULL;
	status = ReadStatus(process);
	if (backend.pid == 0 || status.pid != backend.pid || status.message != backend.message || !IsAtWork(&status))
		return NULL;
	do
	{
		seen = BeginStoreRead();
		record = BuildLiveRecord(&backend);
	} while (!ReadWasStable(&GetHistoryState()->changes, seen));
	*is_in_statement = LOAD(GetHistorySlot(NumberOfProcess(process))->state) == SLOT_IN_STATEMENT;
	return record;
}
