/*
 * recording.c
 *	  Opens and closes a record, and keeps it current while it is open.
 *
 * A record is the tree of rows that holds one statement's profile; see record.h. A frame is one level of nesting that
 * is being timed, such as planning or a run of a plan; see timing/state.h. A record is open from when its outermost
 * frame is entered until that frame ends.
 *
 * The timing code adds times and counts to the rows by itself. For everything else it calls record_observer, whose
 * functions add the sampled wait events, move JIT time to a row of its own, publish the record in this backend's slot
 * in shared memory, and close the record.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/progress.h"
#include "storage/ipc.h"
#include "utils/backend_status.h"

#include "profile/profile.h"
#include "profile/slot.h"

/*
 * The interval between "refreshes", which copy the record's times to shared memory; see RefreshRecord. A reader gives
 * all the time since the last refresh to the running row, so the interval should be short. But a refresh copies every
 * row, so the interval grows with their number.
 */
#define SHORTEST_REFRESH_NS ONE_MILLISECOND
#define LONGEST_REFRESH_NS (100 * ONE_MILLISECOND)
#define REFRESH_NS_PER_ROW (20 * ONE_MICROSECOND)

/*
 * Reading the CPU clock takes a system call. So opening a record reuses a reading that is up to CPU_READ_NS old. CPU
 * time is counted only if the record stays open for CPU_SPAN_NS, which is long enough for that error to be small.
 */
#define CPU_READ_NS (2 * ONE_MILLISECOND)
#define CPU_SPAN_NS (20 * ONE_MILLISECOND)

Record *open_record;

static const Frame *opening_frame; /* the frame that opened open_record */
static int32 stopped_row;		   /* the row in which the latest error was raised, or NO_ROW */
static CpuReading own_cpu_reading; /* where CPU time counts from, if no sampler takes that reading */

/* Returns the row of the open record that a CallStats is part of. Returns NULL for none, and for the overflow row. */
static inline Row *
RowOfStats(CallStats *stats)
{
	if (unlikely(stats->charged_to || stats->row == NO_ROW || (Row *) stats == open_record->overflow))
		return NULL;
	return (Row *) stats;
}

/* Does the work of FindCallerRow while the innermost frame runs a plan. */
static pg_noinline Row *
FindCallerInRun(ProfiledQuery *query)
{
	Row *row = RowOfStats(GetInnermostStats());

	return row && unlikely(MayFireTriggers(query)) ? FindTriggerCaller(query, row) : row;
}

inline Row *
FindCallerRow(void)
{
	const Frame *frame = running.frame;

	if (open_record == NULL || !ProfilingIsOn())
		return NULL;
	return frame->query ? FindCallerInRun(AsProfiled(frame->query)) : RowOfStats(frame->root);
}

/*
 * Notes who blocked a lock wait that samples found for "ns". The backend's last lock wait may be a short one directly
 * after the sampled one, so we accept a blocker from up to "ns" before the last wait began.
 */
static void
NoteLockWait(Row *row, int64 ns)
{
	NoteBlocker(&row->stats.diagnostics, FindMyBlocker(LastLockWait() - ns / ONE_MICROSECOND));
}

/*
 * Adds a batch of samples to the rows that they found. A sample that names another row than the innermost frame's was
 * taken just as the frame changed. The backend was running then, so the sample counts for the current row, as no wait.
 */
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

		if (running.frame->quick_call)
			row = running.frame->quick_call->row;
		if (row == NO_ROW)
			continue;
		AddSampledWait(open_record, open_record->rows[row], is_current ? sample->wait_event : 0, sample->ns);
		if (is_current && IsLockWait(sample->wait_event))
			NoteLockWait(open_record->rows[row], sample->ns);
	}
}

/* COPY FROM has no plan that counts its rows, so take the count so far from its progress report. */
static void
UpdateCopyRowCount(void)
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
	UpdateCopyRowCount();
	RefreshSlot(open_record, GetInnermostStats()->row);
}

/*
 * Does the periodic work for the open record, and returns the time until that is due again.
 *
 * JIT compilation takes so long that a refresh is due as soon as it ends. The node that caused the compilation is then
 * still the innermost call, so that is the node to take the JIT time from.
 */
static int64
RefreshRecord(void)
{
	if (running.frame->query)
	{
		MoveJitTime(AsProfiled(running.frame->query), GetInnermostStats());
		NoticeTriggers(AsProfiled(running.frame->query));
	}
	RepublishRecord();
	return SlotIsOpen() ? Max(SHORTEST_REFRESH_NS, Min(open_record->count * REFRESH_NS_PER_ROW, LONGEST_REFRESH_NS))
						: SHORTEST_REFRESH_NS;
}

/*
 * Publishes the row of a node that is about to be called. If its caller is another node than last time, as can happen
 * to a subplan, publishes the new caller too.
 */
static void
NoteCall(const CallStats *stats)
{
	Row *row = (Row *) stats;
	const Row *caller = (const Row *) stats->caller;

	if (stats->charged_to || stats->row == NO_ROW)
		return;
	PublishRow(open_record, row);
	if (caller->stats.row != row->facts.caller && !caller->stats.charged_to && caller->facts.kind == ROW_NODE)
	{
		row->facts.caller = caller->stats.row;
		PublishCaller(row);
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

/* Adds the CPU time that this process has used while the record was open. */
static pg_noinline void
AddCpuTime(Summary *summary)
{
	CpuReading from = HasSampler(summary) ? GetSamplersCpuReading(GetMyMailbox()) : own_cpu_reading;

	AddCpuTimeSince(summary, from, GetMyMailbox());
}

/*
 * Closes the record when opening_frame ends, after "ns". If the statement has finished or failed, the code that leaves
 * the frame has set the outcome. An outcome that is still OUTCOME_RUNNING means that the statement may continue later.
 */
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
	SetRecordRef(&open_record, NULL);
}

static const Observer record_observer = {AddSampledWaits, RefreshRecord, NoteCall, NoteUnreliable, CloseRecord};

/*
 * Opens a record by entering a frame for "row". The frame is anchored, which means that its times are final when it
 * ends.
 */
static pg_noinline Frame *
OpenRecord(Record *record, Row *row, TimedQuery *query, TimingMode mode)
{
	Frame *frame = AnchorFrame(&row->stats, GetInnermostStats(), query, mode);
	Summary *summary = &record->summary;
	bool is_published;

	SetRecordRef(&open_record, record);
	opening_frame = frame;
	stopped_row = NO_ROW;
	summary->outcome = OUTCOME_RUNNING;
	record->message = GetCurrentStatementStartTimestamp();

	summary->wants_waits &= ModeSamples(mode);
	if (summary->wants_waits && !RequestSamples(PURPOSE_LOG))
		summary->lacks_sampler = true;
	if (!HasSampler(summary) && ReadSystemClock() - own_cpu_reading.read_ns > CPU_READ_NS)
		own_cpu_reading = TakeCpuReading(GetMyMailbox());
	is_published = OpenSlot(record, HasSampler(summary) ? (CpuReading){0, 0} : own_cpu_reading);
	ObserveFrame(&record_observer, is_published ? SHORTEST_REFRESH_NS : 0);
	PublishRow(record, row);
	return frame;
}

INLINE_CALLEES Frame *
EnterRow(const RowPlace *place, Row *row, TimedQuery *query, TimingMode mode)
{
	Frame *frame;

	Assert(place->caller != NULL || open_record == NULL);
	if (place->caller == NULL)
		return OpenRecord(place->record, row, query, mode);
	frame = EnterFrame(&row->stats, &place->caller->stats, query, mode);
	PublishRow(place->record, row);
	return frame;
}

void
EndQueryRecord(Record *record, bool has_finished)
{
	if (record == open_record || IsExpected(record))
		return;
	if (has_finished && record->summary.outcome == OUTCOME_SUSPENDED)
		record->summary.outcome = OUTCOME_FINISHED;
	EndRecord(record);
}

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

/*
 * Core calls this for every message, before an error has unwound anything. Notices and warnings are ignored. Core does
 * not call it for PG_RE_THROW, so an error that is thrown again keeps the row in which it was first raised.
 */
void
NoteWhereStopped(void *unused)
{
	int category = ERRCODE_TO_CATEGORY(geterrcode());

	if (open_record && category != ERRCODE_SUCCESSFUL_COMPLETION && category != ERRCODE_WARNING)
		stopped_row = GetInnermostStats()->row;
}

/* Is the row a phase of the top statement, such as its planning or start-up? */
static bool
IsPhaseOfTop(const Row *row)
{
	return row->facts.parent == TOP_ROW && (row->facts.kind == ROW_PLANNING || row->facts.kind == ROW_OTHER);
}

void
NoteFailure(int depth, int sqlstate)
{
	if (open_record == NULL || opening_frame->depth < depth)
		return;
	if (stopped_row == NO_ROW)
		stopped_row = GetInnermostStats()->row;

	/* A statement that fails in planning or start-up becomes the last profile, just like one that fails in its run. */
	for (const Frame *frame = running.frame; frame != opening_frame->outer; frame = frame->outer)
		open_record->ran_plan |= frame->root->row != NO_ROW && IsPhaseOfTop(open_record->rows[frame->root->row]);
	open_record->summary.outcome = OUTCOME_FAILED;
	open_record->summary.sqlstate = sqlstate;
	UpdateCopyRowCount();
}
