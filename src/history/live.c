/*
 * live.c
 *	  Keeps a backend's latest samples under a change counter, and makes a record of them.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "clock/system.h"
#include "history/live.h"
#include "history/store.h"
#include "history/tree.h"
#include "shmem.h"

#define MAX_TRIES 100

static uint64
FindTopKey(uint32 name)
{
	return GetSharedSums()->names[FindTop(GetSharedSums(), name)].key;
}

/* Without room, the least sample makes way. */
static void
AddSample(Watched *watched, LiveSample seen)
{
	LiveSample *least = watched->samples;

	for (LiveSample *sample = watched->samples; sample < watched->samples + watched->count; sample++)
	{
		if (sample->name == seen.name && sample->event == seen.event && sample->is_workers == seen.is_workers)
		{
			sample->us += seen.us;
			return;
		}
		least = sample->us < least->us ? sample : least;
	}
	if (watched->count < MAX_LIVE_SAMPLES)
		least = &watched->samples[watched->count++];
	else if (!least->is_workers)
		watched->rest_us += least->us;
	*least = seen;
}

static void
FollowStatement(Watched *watched, const PGPROC *process, uint64 top)
{
	Status status = ReadStatus(process);
	bool is_same_message = watched->pid == status.pid && watched->message == status.message;

	if (is_same_message && watched->top == top)
		return;
	watched->pid = status.pid;
	watched->message = status.message;
	watched->began = is_same_message || status.message == 0 ? GetCurrentTimestamp() : status.message;
	watched->top = top;
	watched->count = 0;
	watched->rest_us = 0;
}

void
AddLiveSample(int number, const Look *look, int64 us)
{
	bool is_workers = look->leader != number;
	bool is_at_work = look->name != NO_NAME && look->name != OTHER_NAME;
	Watched *watched = GetWatched(is_at_work ? look->leader : number);
	uint64 key = is_at_work ? GetSharedSums()->names[look->name].key : 0;

	if (!is_at_work && watched->pid == 0)
		return;
	STORE(watched->changes, watched->changes | 1);
	__atomic_thread_fence(__ATOMIC_RELEASE);
	if (!is_at_work)
		watched->pid = 0;
	else if (!is_workers)
	{
		FollowStatement(watched, &ProcGlobal->allProcs[number], FindTopKey(look->name));
		watched->innermost = key;
	}
	if (is_at_work && watched->top == FindTopKey(look->name))
		AddSample(watched, (LiveSample){key, look->event, is_workers, us});
	__atomic_store_n(&watched->changes, watched->changes + 1, __ATOMIC_RELEASE);
}

bool
MayHaveLiveSamples(int number)
{
	return GetStore() && LOAD(GetWatched(number)->pid) != 0;
}

static bool
CopyWatched(int number, Watched *copy)
{
	const Watched *watched = GetWatched(number);

	for (int tries = 0; tries < MAX_TRIES; tries++)
	{
		uint32 changes = __atomic_load_n(&watched->changes, __ATOMIC_ACQUIRE);

		*copy = *watched;
		__atomic_thread_fence(__ATOMIC_ACQUIRE);
		if (changes % 2 == 0 && LOAD(watched->changes) == changes)
			return true;
		pg_usleep(100);
	}
	return false;
}

/* Reads the shared names, which a compaction may be rewriting. So it takes nothing in them on trust. */
static Row *
EnsureLiveRow(Record *record, uint32 number)
{
	const Sums *sums = GetSharedSums();
	NameEntry name = sums->names[number];
	const Row *parent = NULL;
	Row *row;
	const char *label;
	const char *remark;
	uint32 left;

	check_stack_depth();
	if (name.parent < number)
		parent = EnsureLiveRow(record, name.parent);
	if (name.kind == ROW_PLAN && parent)
		return (Row *) parent;
	if (record->count > 0 && (row = parent ? FindRow(record, parent, KeyOfName(number)) : record->rows[TOP_ROW]))
		return row;

	left = sums->room.text - Min(name.label, sums->room.text);
	label = pnstrdup(sums->text + sums->room.text - left, left);
	left -= Min(strlen(label) + 1, left);
	remark = pnstrdup(sums->text + sums->room.text - left, left);
	name.kind = Min(name.kind, ROW_PLAN);
	row =
		AddNameRow(record, parent, number, &name, ImportFrom(label, name.database), ImportFrom(remark, name.database));
	if (row != record->overflow)
		row->facts.role = name.role;
	return row;
}

/* What has been folded stays with the statement. */
static Row *
FindLiveRow(Record *record, uint64 key)
{
	uint32 name = FindName(GetSharedSums(), key);

	return name == NO_NAME ? record->rows[TOP_ROW] : EnsureLiveRow(record, name);
}

/* As in a profile, workers count only below a Gather. The Gather's child has to show that it is parallel. */
static void
AddWorkersTime(Record *record, Row *row, const LiveSample *sample)
{
	for (Row *part = row; part->facts.parent != NO_ROW; part = record->rows[part->facts.parent])
	{
		const Row *above = record->rows[part->facts.parent];

		if (above->facts.kind != ROW_NODE || strncmp(above->label->text, "Gather", strlen("Gather")) != 0)
			continue;
		row->tally.workers_ns += sample->us * ONE_MICROSECOND;
		part->tally.workers_ns = Max(part->tally.workers_ns, 1);
		AddLook(record, row, sample->event, sample->us * ONE_MICROSECOND);
		return;
	}
}

static Record *
BuildLiveRecord(const Watched *watched)
{
	uint32 top = FindName(GetSharedSums(), watched->top);
	Record *record = top == NO_NAME ? NULL : CreateRecord(CurrentMemoryContext);

	if (record == NULL)
		return NULL;
	BeginSampledRecord(record);
	EnsureLiveRow(record, top);
	if (watched->rest_us > 0)
		AddTime(record, EnsureRow(record, record->rows[TOP_ROW], ROW_OTHER, &overflow_label),
			watched->rest_us * ONE_MICROSECOND);
	for (const LiveSample *sample = watched->samples; sample < watched->samples + watched->count; sample++)
	{
		Row *row = FindLiveRow(record, sample->name);

		if (sample->is_workers)
			AddWorkersTime(record, row, sample);
		else
			AddSampledTime(record, row, sample->event, sample->us, GetStore()->period_us);
	}
	record->summary.began = watched->began;
	record->summary.outcome = OUTCOME_RUNNING;
	record->summary.active = RowNumber(FindLiveRow(record, watched->innermost));
	return record;
}

Record *
ReadLiveRecord(const PGPROC *process, bool *is_in_hook)
{
	Watched watched;
	Status status;
	uint32 generation;
	Record *record;

	if (!MayHaveLiveSamples(NumberOfProcess(process)) || LOAD(GetStore()->latch) == NULL ||
		!CopyWatched(NumberOfProcess(process), &watched))
		return NULL;
	status = ReadStatus(process);
	if (watched.pid == 0 || status.pid != watched.pid || status.message != watched.message || !IsAtWork(&status))
		return NULL;
	do
	{
		generation = BeginReading();
		record = BuildLiveRecord(&watched);
	} while (!ReadingWasGood(generation));
	*is_in_hook = LOAD(GetSharedTrail(NumberOfProcess(process))->is_in_hook);
	return record;
}
