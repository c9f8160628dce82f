/*
 * frames.c
 *	  Charges a frame's time to its entry or its nodes, and takes it out of its caller.
 *
 * Between pushing a frame and popping it, nothing of ours can fail but within
 * the PG_TRY of IN_FRAME. A FATAL error skips that, and so has a way of its own.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "storage/ipc.h"

#include "executor/count.h"
#include "executor/frames.h"
#include "executor/live.h"
#include "executor/running.h"
#include "executor/sampling.h"
#include "executor/statement.h"
#include "executor/totals.h"
#include "executor/triggers.h"
#include "executor/wrappers.h"

static bool
IsOutermostOfRecord(const Frame *frame)
{
	return frame->record && (frame->outer == NULL || frame->outer->record == NULL);
}

/* Starts a frame out as part of the running call. */
void
PrepareFrame(Frame *frame)
{
	Frame *outer = running.frame;

	*frame = (Frame){.outer = outer, .statement = NO_ENTRY};
	if (outer == NULL || outer->record == NULL)
		return;
	if (IsProfiledRun(outer))
		FindTriggers(outer);
	frame->record = outer->record;
	frame->entry = FindRunningEntry();
}

static void
OnTransactionEvent(XactEvent event, void *arg)
{
	if (event != XACT_EVENT_ABORT && event != XACT_EVENT_PARALLEL_ABORT)
		return;
	AbandonFramesIfExiting();
	LogEndedRecords();
}

static void
OnSubtransactionEvent(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	AbandonFramesIfExiting();
	LogEndedRecords();
}

static void
RegisterCallbacks(void)
{
	static bool registered;

	if (likely(registered))
		return;
	RegisterXactCallback(OnTransactionEvent, NULL);
	RegisterSubXactCallback(OnSubtransactionEvent, NULL);
	registered = true;
}

/* In a utility statement that suspends ticks, only its own plan gets them for waits. */
static bool
IsQuiet(const Frame *frame)
{
	const Frame *outer = frame->outer;

	return frame->suspends_ticks ||
		(outer && outer->quiet && (frame->statement == NO_ENTRY || frame->statement != outer->statement));
}

/* Within a profile, most frames want of the ticker what the outer one did. */
static inline void
UpdateTickerAround(const Frame *frame)
{
	if (frame->record ? IsOutermostOfRecord(frame) || frame->quiet != frame->outer->quiet : TickMayCome())
		UpdateTicker();
}

/* Whatever can fail comes first, because nothing is undone until this returns. */
void
EnterFrame(Frame *frame)
{
	Record *record = frame->record;

	RegisterCallbacks();
	frame->quiet = IsQuiet(frame);
	if (record)
	{
		ReserveWaits(record);
		if (!IsOutermostOfRecord(frame))
			RefreshIfDue();
		if (!IsProfiledRun(frame) || IsOutermostOfRecord(frame))
			frame->began_ns = ReadSystemClock();
		record->summary.active = NO_ENTRY;
		record->entries[frame->entry].unsampled |= frame->quiet;
	}
	if (frame->suspends_ticks)
		StopAllSampling();
	if (IsOutermostOfRecord(frame))
		ResumeStatement(record, frame->began_ns);

	PushFrame(frame);
	if (unlikely(running.tick_waiting))
	{
		CollectTicks();
		SetGuards();
	}
	UpdateTickerAround(frame);
	if (record && IsWatchable())
	{
		ShowEntry(record, frame->entry);
		SetRunningEntry(frame->entry);
		frame->has_announced = IsProfiledRun(frame) && frame->query->desc->plannedstmt->parallelModeNeeded;
		if (frame->has_announced)
			frame->earlier = AnnounceParallelRun(frame->statement == record->overflow ? NO_ENTRY : frame->statement);
	}
}

/* Takes a frame off the stack, and returns its nanoseconds if it is in a profile. */
static int64
CloseFrame(const Frame *frame, TimedNode *innermost)
{
	TimedQuery *query = frame->query;
	int64 ns = 0;

	if (query && query->run.sampling)
		StopSampling(query, innermost);
	PopFrame();
	if (unlikely(running.tick_waiting))
	{
		CollectTicks();
		SetGuards();
	}

	if (query)
	{
		if (query->run.jit_entry != NO_ENTRY)
			ChargeJit(frame, innermost);
		ns = query->timed ? CloseRun(frame) : 0;
		ResetWrappers(query);
	}
	if (frame->record && !IsProfiledRun(frame))
	{
		ns = ReadSystemClock() - frame->began_ns;
		frame->record->entries[frame->entry].self_ns += Max(ns - frame->inner_ns, 0);
	}
	return ns;
}

/* Cannot fail. The outcome is the statement's, should this be its outermost frame. */
static void
EndFrame(const Frame *frame, TimedNode *innermost, Outcome outcome)
{
	Frame *outer = frame->outer;
	int64 ns = CloseFrame(frame, innermost);

	if (frame->has_announced)
		RestoreAnnouncement(frame->earlier);
	if (IsOutermostOfRecord(frame))
		PauseStatement(frame, outcome);
	else if (frame->record)
	{
		if (IsProfiledRun(outer))
			frame->caller->tally->aside_ns += ns;
		else
			outer->inner_ns += ns;
		SetRunningEntry(outer->query ? frame->caller->entry : outer->entry);
	}
	UpdateTickerAround(frame);
}

/* Follows a hook that has returned. */
void
LeaveFrame(Frame *frame)
{
	if (frame->record)
		frame->record->summary.active = NO_ENTRY;
	EndFrame(frame, frame->query ? &frame->query->root : NULL,
		frame->is_utility && !frame->opens_cursor ? OUTCOME_FINISHED : OUTCOME_SUSPENDED);
	if (frame->record && !IsOutermostOfRecord(frame))
		RefreshIfDue();
}

/*
 * The innermost frame to fail says where the statement stopped. Its error was
 * caught if another frame begins or returns, or if another error follows.
 */
static void
BreakOffFrame(const Frame *frame, Outcome outcome, int sqlstate)
{
	TimedNode *innermost = frame->query ? FindOpenCall(frame->query, running.node) : NULL;
	Record *record = frame->record;

	if (record)
	{
		if (record->summary.active == NO_ENTRY || record->summary.sqlstate != sqlstate)
			record->summary.active = innermost ? innermost->entry : frame->entry;
		record->summary.sqlstate = sqlstate;
		record->ran_plan |= !frame->is_utility;
	}
	EndFrame(frame, innermost, outcome);
}

/* Follows a hook that has raised an error, which is on its way out. */
void
FailFrame(Frame *frame)
{
	BreakOffFrame(frame, OUTCOME_FAILED, geterrcode());
}

/*
 * A FATAL error unwinds nothing, so the frames are still on the stack. This must
 * be called before the memory of any of their queries goes.
 */
void
AbandonFramesIfExiting(void)
{
	while (unlikely(proc_exit_inprogress) && running.frame)
		BreakOffFrame(running.frame, OUTCOME_TERMINATED, 0);
}
