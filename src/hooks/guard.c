/*
 * guard.c
 *	  Follows transactions. A failed statement is logged from the abort, where no error is on its way out any more.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/ipc.h"

#include "hooks/commit.h"
#include "hooks/errors.h"
#include "hooks/guard.h"
#include "hooks/languages.h"
#include "hooks/lines.h"
#include "report/log.h"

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
WatchTransactions(void)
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
	WatchTransactions();
	FollowLines();
	FollowOtherLanguages();
}
