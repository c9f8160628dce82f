/*
 * client.c
 *	  Adds the time after a statement's run to its profile: the sending of its rows, and the commit.
 *
 * A "record" is the tree of "rows" that holds one statement's profile, and its top row stands for the statement; see
 * record.h. A "frame" is one level of nesting that is being timed; see timing/state.h. The "last profile" is the record
 * that the session's SQL functions show.
 *
 * When the run ends, the record is "held": it is kept from the log in held_record, so that it can still grow. Time
 * outside any frame is measured by the system clock, from one call of this file's functions to the next. A commit that
 * does real work gets a frame, so that its waits are sampled and its deferred triggers get rows. No PG_TRY surrounds
 * that frame; the transaction's end closes it.
 *
 * A COMMIT statement has no record from a run. It gets one when its frame opens, so that it can be read from other
 * sessions and logged. If the last profile is of the statement just before, the commit also "joins" it, which means
 * that the commit's rows are copied to it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/ipc.h"

#include "profile/profile.h"

/* CatchUp adds a row for a phase only if it took this long. A phase without a row gives its time to the top row. */
#define ROW_WORTHY_NS ONE_MILLISECOND

static struct
{
	int64 counted_until;	/* on the system clock; the held record has all its time up to here */
	int min_duration_ms;	/* log_min_duration as it was in the run, since a commit undoes SET LOCAL */
	Label *text;			/* the label for a record that HoldOwnRecord makes; we hold a reference */
	bool has_commit_frame;	/* the outermost frame is the commit's */
	uint64 joinable_serial; /* the serial number of the record that this transaction's commit may join, or 0 */
	Record *joined;			/* the last profile, if it is to get the rows of the held record */
} held;

/* Adds the time since held.counted_until to the held record, in the row of this phase or else in the top row. */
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

/*
 * Copies the rows of a commit's own record to held.joined. This may run during an abort, which must not fail. So it
 * first tests whether the memory is available, and copies nothing if it is not.
 */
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

/* A record that has ended is not held again, or a FETCH from a cursor that is at its end would log it a second time. */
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

	/* In "INSERT ...; RESET x", the client waits for the commit as part of the RESET, so use the text of that. */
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

/*
 * Unless the commit directly follows the sending of rows, the time before it is not counted. The client may have paused
 * then, as it can before a Sync message.
 */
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

	/*
	 * We do not know when a Sync message arrived, so its time counts from now. But a deferred constraint check may
	 * already have waited for a lock, and core's timestamp of that wait lets us add it.
	 */
	if (client.awaits_sync)
		AddUncountedLockWait(held_record, &commit_label);
	else
		CatchUp(PHASE_COMMITTING, true);

	/*
	 * The savepoints that are open now end before the commit does. With nest_level 0, ProfileAborted does not close the
	 * frame if one of them aborts.
	 */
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

/*
 * The record stays held and is logged later, because an error here would be a PANIC, and the transaction has not yet
 * released its locks.
 */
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

/*
 * If the last profile is from an earlier message than the error, it is no longer of the latest statement. A statement
 * that is refused only because the transaction has already failed does not count.
 */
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

/* Marks the held record as failed, for an error after its run, while the portal sends the rows that it has stored. */
static void
FailInSending(void)
{
	Row *row = held_record->rows[TOP_ROW];

	if (client.stores_rows && client.sqlstate != ERRCODE_OUT_OF_MEMORY && client.sqlstate != 0)
		row = EnsureRow(held_record, row, ROW_OTHER, &sending_label);
	AddTime(held_record, row, ReadSystemClock() - held.counted_until);
	MarkFailed(held_record, row);
}

/*
 * Makes a record for a statement that waited for a lock and then failed, all before its first frame. The text is
 * normalized, because it may be that of a utility statement, whose constants can be secret.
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

/* Handles the failures that CLOSING_FRAMES_ON_ERROR does not catch: those in sending, in the commit and in parsing. */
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

/*
 * Closes the frames that an abort ends. A FATAL error runs no PG_CATCH block, so at process exit all frames are closed
 * here. Otherwise a top-level abort closes only the commit's frame, because the frames around a procedure's ROLLBACK
 * must stay open.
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
