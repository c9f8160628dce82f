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

#include "access/parallel.h"
#include "access/xact.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "tcop/pquery.h"
#include "utils/memutils.h"

#include "hooks/hooks.h"
#include "output/output.h"
#include "profile/profile.h"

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
	bool may_join = later_statements == LATER_NONE && last->serial == joinable_serial;

	if (!may_join && profile_scope != PROFILE_ALL)
		return false;
	HoldBackRecord(PlaceTopStatement(commit_text, GetUserId(), NULL, 0).record);
	HoldRecord(&joined, may_join ? last : NULL);
	return true;
}

pg_noinline void
BeginCommit(void)
{
	RowPlace place = {NULL, NULL, NULL};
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

/*
 * Notes an error as it goes to the log, since the abort callback is told nothing of it.
 *
 * With log_min_messages above "error", none comes here.
 */

static emit_log_hook_type next_emit_log;
static int reported_error;
static TimestampTz reported_in;	  /* the start of its message */
static const char *failed_source; /* lasts as long as its message */

/* Of the messages that can fail after a statement's end, only a Sync keeps that statement's start. */
static bool
IsInCommit(void)
{
	return commit_phase != COMMIT_AFTER_SYNC ||
		(held_record && held_record->message == GetCurrentStatementStartTimestamp());
}

static void
NoteError(const ErrorData *error)
{
	const Record *last = GetLastRecord();

	reported_error = error->sqlerrcode;
	reported_in = GetCurrentStatementStartTimestamp();
	if (error->sqlerrcode != ERRCODE_OUT_OF_MEMORY && IsTransactionState())
	{
		if (error->elevel == ERROR && IsInCommit())
			BeginCommitIfDue();
		if (profile_scope == PROFILE_ALL && ProfilingIsOn() && open_record == NULL && HasUncountedLockWait() &&
			!IsParallelWorker())
		{
			InstallTransactionCallbacks();
			failed_source = debug_query_string;
		}
	}
	if (last && last->message != GetCurrentStatementStartTimestamp() &&
		error->sqlerrcode != ERRCODE_IN_FAILED_SQL_TRANSACTION)
		later_statements = LATER_UNPROFILED;
}

static void
tsc_emit_log(ErrorData *error)
{
	if (error->elevel == ERROR || error->elevel == FATAL)
		NoteError(error);
	if (next_emit_log)
		next_emit_log(error);
}

void
InstallErrorHook(void)
{
	next_emit_log = emit_log_hook;
	emit_log_hook = tsc_emit_log;
}

int
GetReportedError(void)
{
	return reported_in == GetCurrentStatementStartTimestamp() ? reported_error : 0;
}

/* The text may hold other statements too, of any kind, so it keeps no constant. */
void
ProfileFailedParse(void)
{
	const char *source = failed_source;
	Record *record;

	failed_source = NULL;
	if (source == NULL || !HasUncountedLockWait())
		return;
	record = PlaceTopStatement(LabelNormalized(CutStatement(source, 0, 0)), GetUserId(), source, 0).record;
	record->summary.outcome = proc_exit_inprogress ? OUTCOME_TERMINATED : OUTCOME_FAILED;
	record->summary.sqlstate = reported_error;
	record->summary.active = RowNumber(FindRow(record, record->rows[TOP_ROW], parsing_label.key));
	record->message = GetCurrentStatementStartTimestamp();
	SetLastRecord(record);
	EndRecord(record);
	StopExpecting(record);
}

/*
 * Follows transactions. A failed statement is logged from the abort, where no error is on its way out any more.
 */

void
LogEndedRecords(void)
{
	const Record *record;

	while (unlikely((record = TakeRecordToLog()) != NULL))
	{
		HOLD_INTERRUPTS();
		LogProfile(record);
		RESUME_INTERRUPTS();
	}
}

/* A FATAL error unwinds nothing, so its frames are still open. So are those around a procedure's ROLLBACK, rightly. */
static void
OnAbort(void)
{
	if (proc_exit_inprogress)
		AbandonFrames(0);
	if (running.frame == NULL)
	{
		SettleStatement();
		ProfileFailedParse();
	}
	LogEndedRecords();
}

static void
OnTransactionEvent(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		NotePreCommit();
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_PREPARE)
		NoteCommitted();
	else if (event == XACT_EVENT_ABORT || event == XACT_EVENT_PARALLEL_ABORT)
	{
		NoteAborted(true);
		OnAbort();
	}
}

static void
OnSubtransactionEvent(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	while (running.frame && running.frame->nest_level >= GetCurrentTransactionNestLevel())
		AbandonFrames(running.frame->depth);
	NoteAborted(false);
	OnAbort();
}

void
InstallTransactionCallbacks(void)
{
	static bool is_registered;

	if (likely(is_registered))
		return;
	RegisterXactCallback(OnTransactionEvent, NULL);
	RegisterSubXactCallback(OnSubtransactionEvent, NULL);
	is_registered = true;
}

void
InstallLateHooks(void)
{
	InstallTransactionCallbacks();
	FollowLines();
	FollowOtherLanguages();
}
