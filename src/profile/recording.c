/*
 * recording.c
 *	  Opens and closes a record, and observes its frames meanwhile: for waits, JIT and watchers.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/progress.h"
#include "storage/ipc.h"
#include "utils/backend_status.h"

#include "profile/profile.h"
#include "profile/slot.h"
#include "sampler/sampler.h"
#include "timing/timing.h"

/* A watcher gives the time since the last look to the running row. Looks are rarer where they have many rows to copy.
 */
#define SHORTEST_REFRESH_NS ONE_MILLISECOND
#define LONGEST_REFRESH_NS (100 * ONE_MILLISECOND)
#define REFRESH_NS_PER_ROW (20 * ONE_MICROSECOND)

/* The CPU clock takes a system call. So it is read at most this often, and counts only for spans that dwarf that. */
#define CPU_READ_NS (2 * ONE_MILLISECOND)
#define CPU_SPAN_NS (20 * ONE_MILLISECOND)

Record *open_record;

static const Frame *opening_frame;
static int32 stopped_row;
static CpuReading own_cpu_reading; /* for a record that no sampler takes one for */

Row *
FindCallerRow(void)
{
	CallStats *stats;

	if (open_record == NULL || !ProfilingIsOn())
		return NULL;
	stats = GetInnermostStats();
	if (unlikely(stats->charged_to || stats->row == NO_ROW || (Row *) stats == open_record->overflow))
		return NULL;
	if (unlikely(running.frame->query && MayFireTriggers(AsProfiled(running.frame->query))))
		return FindTriggerCaller(AsProfiled(running.frame->query), (Row *) stats);
	return (Row *) stats;
}

/* The last lock wait may be a short one straight after that which the samples found. */
static void
NoteLockWait(Row *row, int64 ns)
{
	NoteBlocker(&row->stats.diagnostics, FindMyBlocker(LastLockWait() - ns / ONE_MICROSECOND));
}

/* A look that was overtaken by a change of frame still found the process at work. */
static void
AddSampledWaits(const SampleBatch *batch)
{
	open_record->summary.was_sampled |= batch->sample_count > 0;
	open_record->summary.lacks_sampler |= batch->has_ended;
	open_record->summary.has_missed |= batch->has_missed;
	for (const Sample *sample = batch->samples; sample < batch->samples + batch->count; sample++)
	{
		bool is_current = sample->row == running.frame->root->row;
		const TimedNode *timed = GetRunningNode(is_current ? sample->node : LOAD(my_position->node));
		int32 row = timed && timed->stats ? timed->stats->row : running.frame->root->row;

		if (row == NO_ROW)
			continue;
		AddSampledWait(open_record, open_record->rows[row], is_current ? sample->wait_event : 0, sample->ns);
		if (is_current && IsLockWait(sample->wait_event))
			NoteLockWait(open_record->rows[row], sample->ns);
	}
}

static void
TakeCopiedRows(void)
{
	if (unlikely(open_record->is_copy_from) && MyBEEntry && MyBEEntry->st_progress_command == PROGRESS_COMMAND_COPY)
		open_record->rows[TOP_ROW]->stats.rows = MyBEEntry->st_progress_param[PROGRESS_COPY_TUPLES_PROCESSED];
}

void
RepublishRecord(void)
{
	if (!SlotIsOpen())
		return;
	for (const Frame *frame = running.frame; frame != opening_frame->outer; frame = frame->outer)
		UpdateFrameStats(frame);
	TakeCopiedRows();
	RefreshSlot(open_record, GetInnermostStats()->row);
}

/* JIT takes long enough for a look to be due when it is done, while the node that set it off is still running. */
static int64
RefreshRecord(void)
{
	if (running.frame->query)
	{
		SetJitApart(AsProfiled(running.frame->query), GetInnermostStats());
		NoticeTriggers(AsProfiled(running.frame->query));
	}
	RepublishRecord();
	return SlotIsOpen() ? Max(SHORTEST_REFRESH_NS, Min(open_record->count * REFRESH_NS_PER_ROW, LONGEST_REFRESH_NS))
						: SHORTEST_REFRESH_NS;
}

static void
NoteCall(const CallStats *stats)
{
	Row *row = (Row *) stats;
	const Row *caller = (const Row *) stats->caller;

	if (stats->charged_to || stats->row == NO_ROW)
		return;
	ShowRow(open_record, row);
	if (caller->stats.row != row->facts.caller && !caller->stats.charged_to && caller->facts.kind == ROW_NODE)
	{
		row->facts.caller = caller->stats.row;
		ShowCaller(row);
	}
}

static void
NoteUnreliable(void)
{
	open_record->summary.is_unreliable = true;
}

static bool
HasSampler(const Summary *summary)
{
	return summary->wants_waits && !summary->lacks_sampler;
}

static pg_noinline void
AddCpuTime(Summary *summary)
{
	CpuReading from = HasSampler(summary) ? GetSamplersCpuReading(GetMyMailbox()) : own_cpu_reading;

	AddCpuTimeSince(summary, from, GetMyMailbox());
}

/* Whoever leaves the opening frame has set the outcome, unless the statement may go on. */
static void
CloseRecord(int64 ns)
{
	Record *record = open_record;
	Summary *summary = &record->summary;
	Outcome outcome = unlikely(proc_exit_inprogress) ? OUTCOME_TERMINATED : summary->outcome;
	bool is_over = outcome != OUTCOME_RUNNING;

	CloseSlot();
	ForgetLockWait();
	summary->elapsed_ns += ns;
	if (ns >= CPU_SPAN_NS)
		AddCpuTime(summary);
	summary->outcome = is_over ? outcome : record->has_ended ? OUTCOME_FINISHED : OUTCOME_SUSPENDED;
	summary->active = outcome == OUTCOME_FAILED || outcome == OUTCOME_TERMINATED ? stopped_row : NO_ROW;

	if (record->ran_plan && !record->reads_profiles && (is_over || opening_frame->query))
		SetLastRecord(record);
	if (is_over)
	{
		EndRecord(record);
		StopExpecting(record);
	}
	HoldRecord(&open_record, NULL);
}

static const Observer record_observer = {AddSampledWaits, RefreshRecord, NoteCall, NoteUnreliable, CloseRecord};

static pg_noinline Frame *
OpenRecord(Record *record, Row *row, TimedQuery *query, TimingMode mode)
{
	Frame *frame = AnchorFrame(&row->stats, GetInnermostStats(), query, mode);
	Summary *summary = &record->summary;
	bool is_shown;

	HoldRecord(&open_record, record);
	opening_frame = frame;
	stopped_row = NO_ROW;
	summary->outcome = OUTCOME_RUNNING;
	record->message = GetCurrentStatementStartTimestamp();

	summary->wants_waits &= ModeSamples(mode);
	if (summary->wants_waits && !RequestSamples(PURPOSE_LOG))
		summary->lacks_sampler = true;
	if (!HasSampler(summary) && ReadSystemClock() - own_cpu_reading.read_ns > CPU_READ_NS)
		own_cpu_reading = TakeCpuReading(GetMyMailbox());
	is_shown = OpenSlot(record, HasSampler(summary) ? (CpuReading){0, 0} : own_cpu_reading);
	ObserveFrame(&record_observer, is_shown ? SHORTEST_REFRESH_NS : 0);
	ShowRow(record, row);
	return frame;
}

Frame *
EnterRow(const RowPlace *place, Row *row, TimedQuery *query, TimingMode mode)
{
	Frame *frame;

	if (place->caller == NULL)
		return OpenRecord(place->record, row, query, mode);
	frame = EnterFrame(&row->stats, &place->caller->stats, query, mode);
	ShowRow(place->record, row);
	return frame;
}

void
EndStatement(Record *record, bool has_finished)
{
	if (record == open_record || IsExpected(record))
		return;
	if (has_finished && record->summary.outcome == OUTCOME_SUSPENDED)
		record->summary.outcome = OUTCOME_FINISHED;
	EndRecord(record);
}

/* Keeps the statement that calls this from replacing the last profile, and its queries from counting as the last. */
void
MarkStatementAsReader(void)
{
	if (open_record)
		open_record->reads_profiles = true;
	if (later_statements == LATER_ONE_BEGUN)
		later_statements = LATER_NONE;
	for (const Frame *frame = running.frame; frame; frame = frame->outer)
		if (frame->query)
			frame->query->reads_profiles = true;
}

/* Each message comes here before anything is unwound. An error that is thrown again does not, and so keeps its place.
 */
void
NoteWhereStopped(void *unused)
{
	int category = ERRCODE_TO_CATEGORY(geterrcode());

	if (open_record && category != ERRCODE_SUCCESSFUL_COMPLETION && category != ERRCODE_WARNING)
		stopped_row = GetInnermostStats()->row;
}

static bool
IsPhaseOfTop(const Row *row)
{
	return row->facts.parent == TOP_ROW && (row->facts.kind == ROW_PLANNING || row->facts.kind == ROW_OTHER);
}

/* For an error that is leaving the frames from this depth on. */
void
NoteFailure(int depth, int sqlstate)
{
	if (open_record == NULL || opening_frame->depth < depth)
		return;
	if (stopped_row == NO_ROW)
		stopped_row = GetInnermostStats()->row;

	/* Failing to plan or to start counts as much as failing to run. */
	for (const Frame *frame = running.frame; frame != opening_frame->outer; frame = frame->outer)
		open_record->ran_plan |= frame->root->row != NO_ROW && IsPhaseOfTop(open_record->rows[frame->root->row]);
	open_record->summary.outcome = OUTCOME_FAILED;
	open_record->summary.sqlstate = sqlstate;
	TakeCopiedRows();
}
