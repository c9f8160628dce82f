/*
 * client.c
 *	  Adds what a client waits for after its statement's run to the statement's record: sending, and the commit.
 *
 * When the run ends, the record is "held": kept from the log, so that it can still grow.
 * Time outside any frame is measured by the system clock, from one event to the next.
 * A commit that does real work gets a frame, so that its waits are sampled and its
 * deferred triggers get rows. No PG_TRY surrounds that frame; the transaction's end closes it.
 *
 * A COMMIT statement has no record from a run. It gets one when its frame opens, so that
 * it can be read from other sessions and logged. Its rows are then also copied to the
 * last profile, if that is of the statement just before.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/ipc.h"

#include "profile/profile.h"

/* Less time than this outside any frame stays with the top row, unless the phase has a row already. */
#define ROW_WORTHY_NS ONE_MILLISECOND

static struct
{
	int64 counted_until;	/* on the system clock; the held record has all its time up to here */
	int min_duration_ms;	/* log_min_duration as it was in the run, since a commit undoes SET LOCAL */
	Label *text;			/* for a record that the commit needs of its own; we hold a reference */
	bool has_commit_frame;	/* the outermost frame is the commit's */
	uint64 joinable_serial; /* of the last record that was held in this transaction */
	Record *joined;			/* the last profile, if it is to get the rows of the held record */
} held;

/* Adds the time since the last event to the held record, in the row of this phase. */
static inline void
CatchUp(StatementPhase phase, bool may_allocate)
{
	Label *label = phase == PHASE_COMMITTING ? &commit_label : client.stores_rows ? &sending_label : NULL;
	int64 now;
	Row *top;
	Row *row;

	if (held_record == NULL)
		return;
	now = ReadSystemClock();
	top = held_record->rows[TOP_ROW];
	row = label ? FindRow(held_record, top, label->key) : NULL;
	if (label && row == NULL && may_allocate && now - held.counted_until >= ROW_WORTHY_NS)
		row = EnsureRow(held_record, top, ROW_OTHER, label);
	AddTime(held_record, row ? row : top, now - held.counted_until);
	held.counted_until = now;
}

/* Copies a commit's own record to the last profile. It first tries for the memory, because an abort must not fail. */
static pg_noinline void
JoinCommit(void)
{
	void *probe = palloc_extended(4 * held_record->count * sizeof(Row) + held_record->text_bytes, MCXT_ALLOC_NO_OOM);

	if (probe)
	{
		pfree(probe);
		AppendRecord(held.joined, held_record);
		SetLastRecord(held.joined);
	}
	SetRecordRef(&held.joined, NULL);
}

void
ReleaseClientsRecord(void)
{
	if (held_record == NULL)
		return;
	if (unlikely(held.joined))
		JoinCommit();
	if (held_record->has_ended)
		QueueIfSlow(held_record, held.min_duration_ms);
	SetRecordRef(&held_record, NULL);
}

static void
SetHeldRecord(Record *record)
{
	SetRecordRef(&held_record, record);
	held.min_duration_ms = log_min_duration_ms;
}

/* A cursor that has been read to its end may be fetched from again, and must not be logged again. */
void
HoldClientsRecord(Record *record)
{
	if (record->has_ended)
		return;
	if (record != held_record)
		ReleaseClientsRecord();
	SetHeldRecord(record);
	held.joinable_serial = record->reads_profiles ? held.joinable_serial : record->serial;
}

void
ProfileExecutionBegan(bool outdates)
{
	ReleaseClientsRecord();
	if (outdates && later_statements != LATER_UNPROFILED)
		later_statements--;
}

/* Returns the text under which a commit is logged if no record is held for it. */
static Label *
LabelCommit(bool prepares)
{
	if (client.utility == T_TransactionStmt)
		return prepares ? &prepare_text_label : &commit_text_label;

	/* In "INSERT ...; RESET x", the client waits for the commit as part of the RESET. */
	if (client.utility != T_Invalid && held_record == NULL && client.source &&
		TransactionIdIsValid(GetTopTransactionIdIfAny()))
		return LabelNormalized(CutStatement(client.source, client.location, client.length));
	return &commit_text_label;
}

void
ProfileRunEnded(bool prepares)
{
	Label *text = RetainLabel(LabelCommit(prepares));

	ReleaseLabel(held.text);
	held.text = text;
	held.counted_until = ReadSystemClock();
}

/* Before a Sync the client may have paused, which is no time of the statement's. */
void
ProfileCommitBegan(StatementPhase before)
{
	if (before == PHASE_SENDING)
		CatchUp(before, true);
	else
		held.counted_until = ReadSystemClock();
}

/* Gives a commit a record of its own, and holds that. Returns false if the commit is not profiled. */
static bool
HoldOwnRecord(void)
{
	Record *last = GetLastRecord();
	Label *text = client.is_fast_path ? &fast_path_label : held.text ? held.text : &commit_text_label;
	bool may_join = later_statements == LATER_NONE && last->serial == held.joinable_serial;

	if (!may_join && profile_scope != PROFILE_ALL)
		return false;
	SetHeldRecord(PlaceTopStatement(text, client.role, false).record);
	SetRecordRef(&held.joined, may_join ? last : NULL);
	return true;
}

bool
OpenCommitFrame(void)
{
	RowPlace place = {NULL, NULL, NULL};
	Row *row;

	if (running.frame || !ProfilingIsOn() || (held_record == NULL && !HoldOwnRecord()))
		return false;
	place.record = held_record;
	row = EnsureRow(held_record, held_record->rows[TOP_ROW], ROW_OTHER, &commit_label);

	/* We learn of a Sync only now. A deferred check may have waited for a lock since it arrived. */
	if (client.awaits_sync)
		AddUncountedLockWait(held_record, &commit_label);
	else
		CatchUp(PHASE_COMMITTING, true);

	/* Level 0 keeps a subtransaction's abort from closing the frame: the savepoints that are open now end first. */
	EnterRow(&place, row, NULL, timing_mode)->nest_level = 0;
	return held.has_commit_frame = true;
}

static void
CloseCommitFrame(bool has_failed)
{
	if (likely(!held.has_commit_frame))
		return;
	held.has_commit_frame = false;
	if (has_failed)
		NoteFailure(0, client.sqlstate);
	else if (open_record)
		open_record->summary.outcome = OUTCOME_FINISHED;
	AbandonFrames(0);
	held.counted_until = ReadSystemClock();
}

/* An error here would be a PANIC, and locks are still held. So the log waits for the end of the message. */
void
ProfileCommitted(void)
{
	CloseCommitFrame(false);
	held.joinable_serial = 0;
}

void
ProfileStatementEnded(StatementPhase phase, bool may_allocate)
{
	CloseCommitFrame(false);
	if (phase >= PHASE_SENDING)
		CatchUp(phase, may_allocate);
}

/* A statement that fails before it has a record makes the last profile an earlier statement's. */
void
ProfileErrorReported(void)
{
	const Record *last = GetLastRecord();

	if (last && last->message != GetCurrentStatementStartTimestamp() &&
		client.sqlstate != ERRCODE_IN_FAILED_SQL_TRANSACTION)
		later_statements = LATER_UNPROFILED;
}

static void
MarkFailed(Record *record, const Row *row)
{
	record->summary.outcome = proc_exit_inprogress ? OUTCOME_TERMINATED : OUTCOME_FAILED;
	record->summary.sqlstate = client.sqlstate;
	record->summary.active = RowNumber(row);
}

/* The run is over, but the portal failed to send the rows that it had stored. */
static void
FailInSending(void)
{
	Row *row = held_record->rows[TOP_ROW];

	if (client.stores_rows && client.sqlstate != ERRCODE_OUT_OF_MEMORY && client.sqlstate != 0)
		row = EnsureRow(held_record, row, ROW_OTHER, &sending_label);
	AddTime(held_record, row, ReadSystemClock() - held.counted_until);
	MarkFailed(held_record, row);
}

/* Makes a record of a statement that got no further than its wait. It may be a utility statement, so it is normalized.
 */
static void
FailInParsing(void)
{
	Label *text = LabelNormalized(CutStatement(client.source, client.location, client.length));
	Record *record = PlaceTopStatement(text, client.role, true).record;

	MarkFailed(record, FindRow(record, record->rows[TOP_ROW], parsing_label.key));
	record->message = client.message;
	SetLastRecord(record);
	EndRecord(record);
	StopExpecting(record);
}

/* A failure within a frame has been noted by CLOSING_FRAMES_ON_ERROR. These are the failures outside any. */
void
ProfileStatementFailed(bool waited_in_parsing)
{
	if (client.phase == PHASE_SENDING && held_record)
		FailInSending();
	CloseCommitFrame(true);
	if (waited_in_parsing && profile_scope == PROFILE_ALL && ProfilingIsOn() && running.frame == NULL &&
		HasUncountedLockWait())
	{
		ReleaseClientsRecord();
		FailInParsing();
	}
}

/* A FATAL error unwinds nothing, so its frames are still open. Those around a procedure's ROLLBACK rightly stay open.
 */
void
ProfileAborted(bool is_subtransaction)
{
	if (is_subtransaction)
	{
		while (running.frame && running.frame->nest_level >= GetCurrentTransactionNestLevel())
			AbandonFrames(running.frame->depth);
	}
	else
	{
		CloseCommitFrame(true);
		held.joinable_serial = 0;
	}
	if (proc_exit_inprogress)
		AbandonFrames(0);
	if (running.frame == NULL)
		ReleaseClientsRecord();
}
