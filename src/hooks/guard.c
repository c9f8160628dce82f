/*
 * guard.c
 *	  Logs a failed statement's profile from the abort, where no error is on its way out any more.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/ipc.h"

#include "hooks/guard.h"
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
	LogEndedRecords();
}

static void
OnTransactionEvent(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT || event == XACT_EVENT_PARALLEL_ABORT)
		OnAbort();
}

static void
OnSubtransactionEvent(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	while (running.frame && running.frame->nest_level >= GetCurrentTransactionNestLevel())
		AbandonFrames(running.frame->depth);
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
