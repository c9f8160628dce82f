/*
 * errors.c
 *	  Notes an error as it goes to the log, since the abort callback is told nothing of it.
 *
 * With log_min_messages above "error", none comes here.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "storage/ipc.h"

#include "hooks/commit.h"
#include "hooks/errors.h"
#include "hooks/guard.h"
#include "profile/parsing.h"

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
			WatchTransactions();
			failed_source = debug_query_string;
		}
	}
	if (last && last->message != GetCurrentStatementStartTimestamp() &&
		error->sqlerrcode != ERRCODE_IN_FAILED_SQL_TRANSACTION)
		sequel = SEQUEL_PASSED_OVER;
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
WatchErrors(void)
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
	record = PlaceTopStatement(LabelScrubbed(CutStatement(source, 0, 0)), GetUserId(), source, 0).record;
	record->summary.outcome = proc_exit_inprogress ? OUTCOME_TERMINATED : OUTCOME_FAILED;
	record->summary.sqlstate = reported_error;
	record->summary.active = RowNumber(FindRow(record, record->rows[TOP_ROW], parsing_label.key));
	record->message = GetCurrentStatementStartTimestamp();
	SetLastRecord(record);
	EndRecord(record);
	StopExpecting(record);
}
