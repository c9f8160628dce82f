/*
 * commit.c
 *	  Gives a commit its row, in the record of the statement before it.
 *
 * Core has no hook for a commit's start. In the simple protocol it follows the end of
 * the last statement's portal. After a Sync it begins at its first sign, because the
 * client may have idled. Its frame has no guard: the transaction's end closes it.
 *
 * A COMMIT statement gets a record of its own, to be watched and logged as that. Its
 * rows are then copied to the last profile, if that is of the statement before.
 */
#include "postgres.h"

#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "tcop/pquery.h"
#include "utils/memutils.h"

#include "hooks/commit.h"
#include "hooks/errors.h"
#include "hooks/guard.h"
#include "profile/parsing.h"

/* Less time than this outside any frame stays the statement's own, unless its row exists already. */
#define ROW_WORTHY_NS ONE_MILLISECOND

CommitPhase commit_phase;
TimestampTz block_message;

static int64 counted_until; /* on the system clock */
static bool is_last_in_message;
static Label *after_run;   /* what the portal does after the statement's run, or NULL */
static Label *commit_text; /* for a commit that needs a record of its own */

static uint64 joinable_serial; /* of the last record that was held in this transaction */
static Record *joined;		   /* gets the held record's rows */

/* Core calls the implicit transaction of several statements a block too. */
static bool
IsInExplicitBlock(void)
{
	return IsTransactionBlock() && block_message >= GetCurrentTransactionStartTimestamp();
}

/* Counts the time since, under this label if there is one. */
static void
CatchUp(Label *label)
{
	int64 now;
	Row *top;
	Row *row;

	if (held_record == NULL)
		return;
	now = ReadSystemClock();
	top = held_record->rows[TOP_ROW];
	row = label ? FindRow(held_record, top, label->key) : NULL;
	if (label && row == NULL && now - counted_until >= ROW_WORTHY_NS)
		row = EnsureRow(held_record, top, ROW_OTHER, label);
	AddTime(held_record, row ? row : top, now - counted_until);
	counted_until = now;
}

/* Lack of memory must not fail an abort, or a statement that has committed. */
static pg_noinline void
JoinCommit(void)
{
	void *probe = palloc_extended(4 * held_record->count * sizeof(Row) + held_record->text_bytes, MCXT_ALLOC_NO_OOM);

	if (probe)
	{
		pfree(probe);
		AppendRecord(joined, held_record);
		SetLastRecord(joined);
	}
	HoldRecord(&joined, NULL);
}

void
SettleStatement(void)
{
	commit_phase = COMMIT_NOT_DUE;
	if (unlikely(joined))
		JoinCommit();
	ReleaseHeldRecord();
}

static void
EndCommit(void)
{
	open_record->summary.outcome = OUTCOME_FINISHED;
	AbandonFrames(0);
	counted_until = ReadSystemClock();
}

static void OnMessageEnd(void *unused);
static MemoryContextCallback message_end = {OnMessageEnd};

/* The server empties this context when it has handled a message, before it tells the client that it is ready. */
static void
AwaitMessageEnd(void)
{
	if (message_end.arg == NULL)
		MemoryContextRegisterResetCallback(message_end.arg = MessageContext, &message_end);
}

static void
OnMessageEnd(void *unused)
{
	message_end.arg = NULL;
	if (commit_phase == COMMIT_NOT_DUE || commit_phase == COMMIT_AFTER_SYNC)
		return;
	if (commit_phase == COMMIT_RUNNING)
		EndCommit();
	CatchUp(commit_phase == COMMIT_AFTER_PORTAL ? after_run : &commit_label);
	if (commit_phase == COMMIT_AFTER_PORTAL && !IsInExplicitBlock())
		commit_phase = COMMIT_AFTER_SYNC;
	else
	{
		SettleStatement();
		LogEndedRecords();
	}
}

/* Returns false if the commit is not profiled. */
static bool
HoldOwnRecord(void)
{
	Record *last = GetLastRecord();
	bool may_join = sequel == SEQUEL_NONE && last->serial == joinable_serial;

	if (!may_join && profile_scope != PROFILE_ALL)
		return false;
	HoldBackRecord(PlaceTopStatement(commit_text, GetUserId(), NULL, 0).record);
	HoldRecord(&joined, may_join ? last : NULL);
	return true;
}

pg_noinline void
BeginCommit(void)
{
	Place place = {NULL, NULL, NULL};
	Row *row;

	if (running.frame || !ProfilingIsOn() || (held_record == NULL && !HoldOwnRecord()))
		return;
	place.record = held_record;
	row = EnsureRow(held_record, held_record->rows[TOP_ROW], ROW_OTHER, &commit_label);
	if (commit_phase == COMMIT_AFTER_SYNC)
		AddUncountedLockWait(held_record, &commit_label);
	else
		CatchUp(commit_phase == COMMIT_AFTER_PORTAL ? after_run : &commit_label);

	InstallLateHooks();
	AwaitMessageEnd();

	/* Savepoints that are open now end before a trigger's own begins, at the same level. */
	EnterRow(&place, row, NULL, timing_mode)->nest_level = 0;
	commit_phase = COMMIT_RUNNING;
}

/* A transaction that has written nothing seldom has anything to commit, so its frame can wait for a sign. */
static void
ExpectCommit(void)
{
	commit_phase = COMMIT_IS_NEXT;
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		BeginCommit();
}

static void
OnPortalEnd(void *unused)
{
	if (commit_phase != COMMIT_AFTER_PORTAL || !IsTransactionState())
		return;
	CatchUp(after_run);
	if (is_last_in_message && !IsInExplicitBlock())
		ExpectCommit();
	else
	{
		SettleStatement();
		LogEndedRecords();
	}
}

static bool
ServesClient(void)
{
	return ActivePortal && MessageContext && MyBgworkerEntry == NULL;
}

/* A portal that was left suspended ends in another statement's message. */
bool
HoldForCommit(Record *record)
{
	if (!record->is_clients || record->has_ended || record->message != GetCurrentStatementStartTimestamp() ||
		!ServesClient())
		return false;
	SettleStatement();
	HoldBackRecord(record);
	joinable_serial = record->is_reader ? joinable_serial : record->serial;
	return true;
}

static bool
IsTransactionStatement(const PlannedStmt *stmt, TransactionStmtKind kind)
{
	return stmt->utilityStmt && IsA(stmt->utilityStmt, TransactionStmt) &&
		((const TransactionStmt *) stmt->utilityStmt)->kind == kind;
}

void
FollowStatementEnd(const PlannedStmt *stmt)
{
	bool prepares = IsTransactionStatement(stmt, TRANS_STMT_PREPARE);
	MemoryContextCallback *portal_end;

	if (!ServesClient() || !IsTransactionState() || IsTransactionStatement(stmt, TRANS_STMT_ROLLBACK))
		return;
	counted_until = ReadSystemClock();
	commit_text = prepares ? &prepare_text_label : &commit_text_label;
	AwaitMessageEnd();
	if (prepares || IsTransactionStatement(stmt, TRANS_STMT_COMMIT))
	{
		ExpectCommit();
		return;
	}

	commit_phase = COMMIT_AFTER_PORTAL;
	after_run = stmt->hasReturning || stmt->hasModifyingCTE ? &sending_label : NULL;

	/* Only the simple protocol hides its portals. */
	if (ActivePortal->visible)
		return;
	is_last_in_message = ActivePortal->sourceText != debug_query_string ||
		IsLastStatement(debug_query_string, stmt->stmt_location, stmt->stmt_len);
	portal_end = MemoryContextAlloc(ActivePortal->portalContext, sizeof(MemoryContextCallback));
	*portal_end = (MemoryContextCallback){OnPortalEnd};
	MemoryContextRegisterResetCallback(ActivePortal->portalContext, portal_end);
}

/* The flush of the WAL and the wait for a standby are still to come. */
void
NotePreCommit(void)
{
	if (commit_phase == COMMIT_NOT_DUE || commit_phase >= COMMIT_RUNNING)
		return;
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		BeginCommit();
	if (commit_phase == COMMIT_AFTER_SYNC)
	{
		counted_until = ReadSystemClock();
		AwaitMessageEnd();
	}
}

static void
EndTransaction(void)
{
	joinable_serial = 0;
	if (commit_phase != COMMIT_NOT_DUE)
		commit_phase = COMMIT_DONE;
}

/* An error here would be a PANIC, and locks are still held. So the log waits for the end of the message. */
void
NoteCommitted(void)
{
	if (commit_phase == COMMIT_RUNNING)
		EndCommit();
	EndTransaction();
}

/* The statement's run is over, but its portal failed to send the rows that it had stored. */
static void
FailHeldStatement(int sqlstate)
{
	Row *row = held_record->rows[TOP_ROW];

	if (after_run && sqlstate != ERRCODE_OUT_OF_MEMORY)
		row = EnsureRow(held_record, row, ROW_OTHER, after_run);
	AddTime(held_record, row, ReadSystemClock() - counted_until);
	held_record->summary.outcome = proc_exit_inprogress ? OUTCOME_TERMINATED : OUTCOME_FAILED;
	held_record->summary.sqlstate = sqlstate;
	held_record->summary.active = RowNumber(row);
}

void
NoteAborted(bool is_top_level)
{
	if (commit_phase == COMMIT_AFTER_PORTAL && held_record && GetReportedError() != 0)
		FailHeldStatement(GetReportedError());
	if (!is_top_level)
		return;
	if (commit_phase == COMMIT_RUNNING)
	{
		NoteFailure(0, GetReportedError());
		AbandonFrames(0);
	}
	EndTransaction();
}
