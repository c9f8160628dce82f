/*
 * commit.h
 *	  What a client waits for after its statement's last hook: the rest of its message, and the commit.
 */
#ifndef TSC_COMMIT_H
#define TSC_COMMIT_H

#include "access/xact.h"
#include "nodes/parsenodes.h"
#include "nodes/plannodes.h"

#include "profile/open.h"

typedef enum CommitPhase
{
	COMMIT_NOT_DUE,
	COMMIT_AFTER_PORTAL, /* the statement has ended, but its portal or its message has not */
	COMMIT_IS_NEXT,
	COMMIT_AFTER_SYNC, /* unless the client sends another statement first */
	COMMIT_RUNNING,	   /* its frame is open */
	COMMIT_DONE,	   /* but for releasing locks and removing files */
} CommitPhase;

extern CommitPhase commit_phase __attribute__((visibility("hidden")));

/* The start of the last message that held a BEGIN or the like; 0 once that block has been ended. */
extern TimestampTz block_message __attribute__((visibility("hidden")));

/* If a record is that of a client's statement, this keeps it for the commit. For just before it ends. */
extern bool HoldForCommit(Record *record);

/* For the end of a client's statement, with a record held for it or not. */
extern void FollowStatementEnd(const PlannedStmt *stmt);

/* Adds no more to the held record, and queues it for the log. */
extern void SettleStatement(void);

extern void BeginCommit(void);
extern void NotePreCommit(void);
extern void NoteCommitted(void);

/* For the abort of a subtransaction too. */
extern void NoteAborted(bool is_top_level);

static inline void
NoteTransactionStatement(const TransactionStmt *stmt)
{
	bool ends =
		stmt->kind == TRANS_STMT_COMMIT || stmt->kind == TRANS_STMT_ROLLBACK || stmt->kind == TRANS_STMT_PREPARE;

	block_message = ends && !stmt->chain ? 0 : GetCurrentStatementStartTimestamp();
}

/* For any sign of work outside a statement. Between messages, only a Sync does any. */
static inline void
BeginCommitIfDue(void)
{
	if (unlikely(commit_phase == COMMIT_IS_NEXT || (commit_phase == COMMIT_AFTER_SYNC && debug_query_string == NULL)))
		BeginCommit();
}

#endif
