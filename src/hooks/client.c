/*
 * client.c
 *	  Follows the client's statement through its phases, and reports each change to two subsystems: the profile of one
 *	  statement, and the history of the server's time.
 *
 * This is the only file that knows how core's main loop handles the protocol's
 * messages. The phases are drawn in statement/statement.h. Core has hooks for parsing,
 * planning and running. The rest we learn from three memory contexts, by their reset callbacks:
 *
 *	  the portal's			  the simple protocol drops a statement's portal once its rows are sent
 *	  TopTransactionContext	  a COMMIT or a ROLLBACK has done all its work
 *	  MessageContext		  the message has been handled, with or without an error
 *
 * MessageContext is reset after every message. So no hook needs a PG_TRY to keep the global variable "client"
 * (statement/statement.h) correct when an error is raised.
 *
 * A statement is "identified" once "client" has its text and location. Any statement that the client did not send
 * itself, such as a query in a function, is an "inner" statement.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "commands/prepare.h"
#include "postmaster/bgworker.h"
#include "replication/walsender.h"
#include "storage/ipc.h"
#include "tcop/pquery.h"
#include "utils/backend_status.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "hooks/hooks.h"

/* What only this file needs to know of the present message. It is zeroed when the message ends. */
typedef struct Message
{
	const ExecuteStmt *execute; /* the client's EXECUTE, while that is in progress */
	const char *failed_source;	/* debug_query_string as it was at an error, before the abort cleared it */
	bool has_waited;			/* the statement that failed had waited for a lock */
	int next_location;			/* where the text of the next statement begins; 0 if none is known to follow */
	bool is_guessed;			/* the statement was identified before the parser had finished with it */
} Message;

bool is_following;

static Message message;

/* The current user at the end of the last statement. The next statement begins as this role. */
static Oid next_role;

/* The arrival time of the last message that held BEGIN, SAVEPOINT or the like; 0 after its block has ended. */
static TimestampTz block_message;

static emit_log_hook_type next_emit_log;

static void OnPortalEnd(void *unused);
static void OnTransactionEnd(void *unused);
static void OnMessageEnd(void *unused);

/* "arg" is not NULL while a callback is registered. */
static MemoryContextCallback portal_end = {OnPortalEnd};
static MemoryContextCallback transaction_end = {OnTransactionEnd};
static MemoryContextCallback message_end = {OnMessageEnd};

static inline void
AwaitReset(MemoryContext context, MemoryContextCallback *callback)
{
	if (callback->arg == NULL)
		MemoryContextRegisterResetCallback(callback->arg = context, callback);
}

/* Some background workers make a MessageContext of their own, but handle no messages. */
static inline bool
HasClient(void)
{
	return MessageContext && MyBgworkerEntry == NULL;
}

/*
 * Are we in a transaction block that the client began? IsTransactionBlock alone does not tell, because it is also true
 * in the implicit transaction of a message with several statements.
 */
static inline bool
IsInExplicitBlock(void)
{
	return block_message != 0 && IsTransactionBlock() && block_message >= GetCurrentTransactionStartTimestamp();
}

/* Ends a statement that another one follows in the same message. It allocates only if "may_allocate" says so. */
static pg_noinline void
EndStatementInMessage(bool may_allocate)
{
	StatementPhase phase = client.phase;

	client.phase = PHASE_PARSING;
	client.is_known = client.is_in_hook = false;
	message.is_guessed = false;
	next_role = GetOuterUserId();
	EndExecutionPart(phase, false);
	HistoryEndStatement(SLOT_BETWEEN_STATEMENTS, SITE_OWN, next_role);
	ProfileStatementEnded(phase, may_allocate);
	if (may_allocate)
	{
		ReleaseClientsRecord();
		LogEndedRecords();
	}
	client.parsing_since = GetCurrentTimestamp();
}

/* Call this at the first sign of a statement in a message, and then call IdentifyStatement. */
static inline void
BeginStatement(const char *source, int location, Oid role)
{
	client.message = client.bind_message = GetCurrentStatementStartTimestamp();
	if (client.phase == PHASE_IDLE)
	{
		/*
		 * The profile or the history may have been turned on by an earlier statement of this message. We then do not
		 * know when this statement's parsing began.
		 */
		client.parsing_since = IsFirstStatement(source, location) ? client.message : 0;
		AwaitReset(MessageContext, &message_end);
		is_following = true;
	}
	client.serial++;
	client.role = role;
	client.is_known = true;
	client.is_fast_path = false;
	client.utility = T_Invalid;
}

static inline void
IdentifyStatement(const char *source, int location, int length, int64 query_id)
{
	client.source = source;
	client.location = location;
	client.length = length;
	client.after = source == debug_query_string ? message.next_location : 0;
	client.query_id = query_id;
	message.is_guessed = false;
}

/* Makes the prepared statement of the client's EXECUTE the client's statement. Allocates nothing. */
static pg_noinline void
IdentifyPreparedStatement(void)
{
	const PreparedStatement *prepared = FetchPreparedStatement(message.execute->name, false);
	const CachedPlanSource *cached = prepared ? prepared->plansource : NULL;

	if (cached && cached->raw_parse_tree)
		IdentifyStatement(cached->query_string, cached->raw_parse_tree->stmt_location, cached->raw_parse_tree->stmt_len,
			cached->query_list ? (int64) linitial_node(Query, cached->query_list)->queryId : 0);
}

/*
 * Returns the role of a statement that is first seen from within a function. A statement's text is shown to those who
 * have its role's privileges. So we must not take the current user, who may be the owner of a SECURITY DEFINER
 * function. Even the outer user may have been changed, by the function's SET clause.
 */
static Oid
FindSendersRole(void)
{
	return GetOuterUserId() == next_role ? next_role : GetSessionUserId();
}

/* Identifies a statement that has not got through parse analysis, as the next in the message's text. */
static void
GuessStatement(const char *source)
{
	StatementText text = FindFirstStatement(source + message.next_location);

	BeginStatement(source, message.next_location, FindSendersRole());
	IdentifyStatement(source, (int) (text.start - source), text.length, 0);
	message.is_guessed = true;

	/* No portal is active during parsing. If one is, is_following was turned on in the middle of the run. */
	client.phase = ActivePortal ? PHASE_RUNNING : PHASE_PARSING;
}

void
ClientParsed(const char *source, const Query *query)
{
	if (source != debug_query_string || source == NULL || ActivePortal || !HasClient())
		return;

	/* The statement before ran no plan, as when a rule says DO INSTEAD NOTHING, so we missed its end. */
	if (unlikely(client.is_known) && !(message.is_guessed && client.phase == PHASE_PARSING))
		EndStatementInMessage(true);
	if (query->utilityStmt && IsA(query->utilityStmt, ExecuteStmt))
		return;

	if (!client.is_known)
		BeginStatement(source, query->stmt_location, GetUserId());
	IdentifyStatement(source, query->stmt_location, query->stmt_len, (int64) query->queryId);
	client.utility = query->utilityStmt ? nodeTag(query->utilityStmt) : T_Invalid;
	client.phase = PHASE_PARSING;
	if (history_is_following)
		HistoryBeginStatement(query->utilityStmt);
}

/*
 * Can the hook that is being entered be for the client's statement? It cannot if such a hook is already in progress,
 * or if the statement's run is over. It is then for an inner statement, even if that has the same text.
 */
static inline bool
MayEnterHook(void)
{
	return !client.is_in_hook && client.phase < PHASE_SENDING;
}

static inline bool
EnterHook(StatementPhase phase)
{
	client.phase = phase;
	return client.is_in_hook = true;
}

static inline bool
EnterInnerHook(void)
{
	if (unlikely(!client.is_in_hook))
		ClientWorksBetweenHooks();
	return false;
}

bool
ClientEntersPlanner(const char *source, const Query *query)
{
	if (!MayEnterHook())
		return EnterInnerHook();
	if (message.execute)
		IdentifyPreparedStatement();
	if (source == NULL || source != (message.execute ? client.source : debug_query_string) || !HasClient())
		return EnterInnerHook();

	/* A Bind message plans without parsing. */
	if (!client.is_known)
	{
		BeginStatement(source, query->stmt_location, GetUserId());
		message.is_guessed = true;
	}
	if (message.is_guessed)
		IdentifyStatement(source, query->stmt_location, query->stmt_len, (int64) query->queryId);
	return EnterHook(PHASE_PLANNING);
}

/*
 * Returns the first plan in ActivePortal that has a location in the source text, or else "stmt". Of the plans that
 * rules make of one statement, only the original has a location.
 */
static pg_noinline const PlannedStmt *
FindLocatedPlan(const PlannedStmt *stmt)
{
	const ListCell *lc;

	foreach (lc, ActivePortal->stmts)
		if (lfirst_node(PlannedStmt, lc)->stmt_location >= 0)
			return lfirst(lc);
	return stmt;
}

/*
 * Does this hidden portal run the prepared statement of the client's EXECUTE? It may not, because a function in that
 * EXECUTE's parameters can run another EXECUTE, whose portal is hidden too.
 */
static pg_noinline bool
RunsClientsPreparedStatement(const PortalData *portal)
{
	return IsSameSource(portal->sourceText, client.source) &&
		FindLocatedPlan(linitial(portal->stmts))->stmt_location == client.location;
}

/*
 * Is a hook with this source text for the portal that runs the client's statement? An EXECUTE runs its plan in a second
 * portal, which is hidden (portal->visible is false).
 */
static inline bool
IsClientsPortal(const char *source)
{
	const PortalData *portal = ActivePortal;

	if (!MayEnterHook() || portal == NULL || source != portal->sourceText)
		return false;
	if (message.execute)
		return !portal->visible &&
			(client.source == NULL || source == client.source || RunsClientsPreparedStatement(portal));
	return IsSameSource(source, debug_query_string) && HasClient();
}

/*
 * Identifies the client's statement from a plan of its portal, unless that is done already. In a Bind or an Execute
 * message, no earlier hook may have seen the statement.
 */
static inline void
EnterPortal(const PlannedStmt *stmt, const char *source)
{
	const List *stmts = ActivePortal->stmts;

	client.has_more_plans = unlikely(list_length(stmts) > 1) && llast(stmts) != stmt && list_member_ptr(stmts, stmt);
	if (client.is_known && client.source && !message.is_guessed)
		return;
	if (unlikely(stmt->stmt_location < 0))
		stmt = FindLocatedPlan(stmt);
	if (!client.is_known)
	{
		BeginStatement(source, stmt->stmt_location, GetUserId());
		client.bind_message = ActivePortal->creation_time;
	}
	IdentifyStatement(source, stmt->stmt_location, stmt->stmt_len, (int64) stmt->queryId);
}

bool
ClientEntersExecutor(StatementPhase phase, const QueryDesc *desc)
{
	if (!IsClientsPortal(desc->sourceText))
		return EnterInnerHook();
	EnterPortal(desc->plannedstmt, desc->sourceText);
	client.query = desc;
	return EnterHook(phase);
}

static inline bool
EndsTransaction(const TransactionStmt *stmt)
{
	return stmt->kind == TRANS_STMT_COMMIT || stmt->kind == TRANS_STMT_ROLLBACK || stmt->kind == TRANS_STMT_PREPARE;
}

UtilityFacts
CopyUtilityFacts(const PlannedStmt *pstmt)
{
	const TransactionStmt *stmt = (const TransactionStmt *) pstmt->utilityStmt;
	bool ends = unlikely(IsA(stmt, TransactionStmt)) && EndsTransaction(stmt);

	return (UtilityFacts){
		pstmt->stmt_location, pstmt->stmt_len, !pstmt->canSetTag, ends, ends ? stmt->kind : TRANS_STMT_BEGIN};
}

bool
ClientEntersUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context)
{
	const Node *utility = pstmt->utilityStmt;

	if (unlikely(IsA(utility, TransactionStmt)))
	{
		const TransactionStmt *stmt = (const TransactionStmt *) utility;

		block_message = EndsTransaction(stmt) && !stmt->chain ? 0 : GetCurrentStatementStartTimestamp();
	}
	if (context != PROCESS_UTILITY_TOPLEVEL || !IsClientsPortal(source))
		return EnterInnerHook();
	EnterPortal(pstmt, source);
	client.utility = nodeTag(utility);
	client.query = NULL;
	if (!IsA(utility, ExecuteStmt))
		return EnterHook(PHASE_RUNNING);

	/* Leave is_in_hook unset, so that the prepared statement's planning and run count as the client's own statement. */
	message.execute = (const ExecuteStmt *) utility;
	client.source = NULL;
	client.phase = PHASE_PARSING;
	return true;
}

/* Tells the profile that the commit is doing something, which it may want to time. */
static void
NoteCommitWork(void)
{
	if (MayMatterToProfile() && !client.has_committed && OpenCommitFrame())
		InstallLateHooks();
}

static inline void
BeginCommitting(void)
{
	StatementPhase before = client.phase;

	client.phase = PHASE_COMMITTING;
	client.has_committed = false;
	AwaitReset(MessageContext, &message_end);
	HistoryBeginCommit();
	if (!MayMatterToProfile())
		return;
	ProfileCommitBegan(before);

	/* Without a transaction id a commit is nearly always instant, so the profile does not time it yet. */
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		NoteCommitWork();
}

/*
 * Moves to the phase "sending". The arguments are the statement's offset and length in the message. client.location
 * would not do, because for an EXECUTE it is an offset in the prepared statement's text.
 */
static inline void
BeginSending(int location, int length)
{
	const PortalData *portal = ActivePortal;

	client.phase = PHASE_SENDING;
	client.awaits_sync = false;
	client.stores_rows = portal->strategy != PORTAL_ONE_SELECT && portal->strategy != PORTAL_MULTI_QUERY &&
		client.utility != T_ExplainStmt;
	message.next_location =
		portal->sourceText == debug_query_string && !IsLastStatement(debug_query_string, location, length)
		? location + length
		: 0;
	HistoryBeginSending();
}

/*
 * Has OnPortalEnd called when the portal is dropped, if it is one of the simple protocol's, which are not "visible". A
 * portal of the extended protocol outlives its Execute message, so its end tells nothing of the statement's.
 */
static inline void
AwaitPortalEnd(void)
{
	if (!ActivePortal->visible)
		AwaitReset(ActivePortal->portalContext, &portal_end);
}

void
ClientLeavesHook(bool ends_run)
{
	client.is_in_hook = false;
	if (!ends_run || client.has_more_plans || message.execute)
	{
		HistoryLeaveClientsHook();
		return;
	}
	BeginSending(client.location, client.length);
	if (MayMatterToProfile())
		ProfileRunEnded(false);
	AwaitPortalEnd();
}

/* COMMIT and ROLLBACK only mark the transaction in their hook. The work is done after it has returned. */
static pg_noinline void
AwaitTransactionEnd(TransactionStmtKind kind)
{
	if (message.next_location > 0)
		AwaitReset(TopTransactionContext, &transaction_end);
	if (kind != TRANS_STMT_ROLLBACK && IsTransactionState())
		BeginCommitting();
}

void
ClientLeavesUtility(UtilityFacts facts)
{
	if (unlikely(facts.is_rule_action))
	{
		ClientLeavesHook(true);
		return;
	}

	/* An EXECUTE has dropped its hidden portal by now, and with it the copy of the text that we knew. */
	if (message.execute)
		client.source = NULL;
	client.is_in_hook = false;
	message.execute = NULL;
	BeginSending(facts.location, facts.length);
	if (MayMatterToProfile())
		ProfileRunEnded(facts.ending == TRANS_STMT_PREPARE);
	if (unlikely(facts.ends_transaction))
		AwaitTransactionEnd(facts.ending);
	else
		AwaitPortalEnd();
}

/*
 * The reset callback of the portal's memory. Goes on to the message's next statement, or to the commit. The portal of a
 * statement that failed may be dropped much later, in some other phase, and is then ignored.
 */
static void
OnPortalEnd(void *unused)
{
	portal_end.arg = NULL;
	if (client.phase != PHASE_SENDING || client.has_failed)
		return;
	if (message.next_location > 0)
		EndStatementInMessage(true);
	else if (!IsInExplicitBlock())
		BeginCommitting();
}

/*
 * The reset callback of TopTransactionContext. Ends a COMMIT or ROLLBACK that another statement follows in its message.
 * It must not allocate: the transaction has committed but is not cleaned up, so an error would be a PANIC.
 */
static void
OnTransactionEnd(void *unused)
{
	transaction_end.arg = NULL;
	if (client.phase >= PHASE_SENDING && !client.has_failed)
		EndStatementInMessage(false);
}

/* The reset callback of MessageContext. "client" is reset first, because logging a profile can raise an error. */
static void
OnMessageEnd(void *unused)
{
	StatementPhase phase = client.phase;
	bool was_known = client.is_known;
	bool has_failed = client.has_failed;
	bool awaits_sync = phase == PHASE_SENDING && IsTransactionState() && !IsInExplicitBlock();

	message_end.arg = NULL;
	message = (Message){0};
	client.phase = PHASE_IDLE;
	client.is_known = client.is_in_hook = client.has_failed = false;
	client.awaits_sync |= awaits_sync;
	client.sqlstate = 0;
	next_role = GetOuterUserId();
	EndExecutionPart(phase, awaits_sync);
	HistoryEndStatement(SLOT_IDLE, awaits_sync ? SITE_COMMIT : SITE_OWN, next_role);

	if (MayMatterToProfile() || unlikely(client.utility == T_ExplainStmt))
	{
		if (phase == PHASE_PARSING && was_known && !has_failed)
			RememberParsingMessage();
		ProfileStatementEnded(phase, true);
		if (!client.awaits_sync)
			ReleaseClientsRecord();
		LogEndedRecords();
	}
	is_following = history_is_following || MayMatterToProfile();
}

static bool
IsInFastPathCall(void)
{
	return MyBEEntry && MyBEEntry->st_state == STATE_FASTPATH;
}

/* Is core handling a Sync message? Only a Sync and a fast-path call do work without setting debug_query_string. */
static inline bool
IsInSync(void)
{
	return client.phase == PHASE_IDLE && client.awaits_sync && debug_query_string == NULL && !IsInFastPathCall();
}

void
ClientMayCommit(void)
{
	if (unlikely(IsInSync()))
		BeginCommitting();
	if (unlikely(client.phase == PHASE_COMMITTING))
		NoteCommitWork();
}

/*
 * A function can run before any hook has told us of the statement, as a domain's check does while a literal or a
 * parameter is read. The statement may therefore have to be identified here.
 */
pg_noinline void
ClientWorksBetweenHooks(void)
{
	ClientMayCommit();
	if (message.execute && client.source == NULL)
		IdentifyPreparedStatement();

	/* A WAL sender is not followed here: its text may be a replication command, which can idle for days. */
	else if (client.is_known || client.phase == PHASE_COMMITTING || !HasClient() || am_walsender)
		return;
	else if (debug_query_string)
		GuessStatement(debug_query_string);
	else if (IsInFastPathCall())
	{
		BeginStatement(NULL, 0, FindSendersRole());
		IdentifyStatement(NULL, 0, 0, 0);
		client.is_fast_path = true;
		client.phase = PHASE_RUNNING;
	}
	if (client.is_known && history_is_following)
		HistoryBeginStatement(NULL);
}

/*
 * Has a message failed before core marked the session as active, as a Bind of an unknown statement does? No abort tells
 * us of that, and outside a transaction there is none.
 */
static bool
HasFailedWhileIdle(const ErrorData *error)
{
	return error->elevel == ERROR && error->sqlerrcode != ERRCODE_OUT_OF_MEMORY && client.phase == PHASE_IDLE &&
		debug_query_string == NULL && !am_walsender && client.message != GetCurrentStatementStartTimestamp() &&
		MyBEEntry && (MyBEEntry->st_state == STATE_IDLE || MyBEEntry->st_state == STATE_IDLEINTRANSACTION);
}

/*
 * Core calls this for an error that has reached its main loop, or that ends the process,
 * unless log_min_messages hides it. The abort callback that follows is told nothing of the
 * error, and finds debug_query_string cleared. So what it needs is noted here.
 */
static void
NoteError(const ErrorData *error)
{
	client.sqlstate = error->sqlerrcode;
	AwaitReset(MessageContext, &message_end);
	ProfileErrorReported();
	if (history_is_following && HasFailedWhileIdle(error))
		HistoryFailUnidentified(NULL, FindSendersRole(), GetCurrentStatementStartTimestamp());
	if (error->sqlerrcode == ERRCODE_OUT_OF_MEMORY || !IsTransactionState())
		return;

	/*
	 * Core sets the statement's timestamp for every message but Sync. So if the timestamp still equals client.message,
	 * the error may come from the commit that a Sync makes.
	 */
	if (error->elevel == ERROR && client.message == GetCurrentStatementStartTimestamp())
		ClientMayCommit();
	if (client.is_in_hook || client.phase > PHASE_PARSING || debug_query_string == NULL)
		return;
	InstallTransactionCallbacks();
	message.failed_source = debug_query_string;
	message.has_waited = LastLockWait() >= GetCurrentStatementStartTimestamp();
	if (message.execute)
		IdentifyPreparedStatement();
}

static void
tsc_emit_log(ErrorData *error)
{
	if ((error->elevel == ERROR || error->elevel == FATAL) && is_following && HasClient())
		NoteError(error);
	if (next_emit_log)
		next_emit_log(error);
}

/* Is core in a Query, Parse, Bind or Execute message whose statement has not got past parsing? */
static bool
IsInStatementsMessage(void)
{
	return HasClient() && !am_walsender && MyBEEntry && MyBEEntry->st_state == STATE_RUNNING &&
		(client.phase == PHASE_PARSING ||
			(client.phase == PHASE_IDLE && client.message != GetCurrentStatementStartTimestamp()));
}

/*
 * Reports the failure of the client's statement to the history and the profile.
 *
 * A statement that reached no hook but waited for a lock has passed the grammar, so we can find its constants and show
 * its text without them. Any other statement that reached no hook took next to no time and may not even be SQL. The
 * profile ignores it, and the history counts its error.
 */
static void
FailStatement(void)
{
	const char *source = message.failed_source;
	bool has_waited = source && message.has_waited;

	message.failed_source = NULL;
	message.execute = NULL;
	client.has_failed = true;
	client.awaits_sync = false;
	if (has_waited && !client.is_known)
		GuessStatement(source);
	if (history_is_following && source && client.is_known && client.source &&
		(has_waited || !call_stack.has_client_statement))
		HistoryBeginStatement(NULL);
	else if (history_is_following && !call_stack.has_client_statement && client.sqlstate != ERRCODE_OUT_OF_MEMORY &&
		(source || IsInStatementsMessage()))
		HistoryFailUnidentified(source ? source + message.next_location : NULL, FindSendersRole(),
			client.phase == PHASE_PARSING && client.parsing_since != 0 ? client.parsing_since
																	   : GetCurrentStatementStartTimestamp());
	HistoryFailStatement();
	ProfileStatementFailed(has_waited);
}

/*
 * If log_min_messages hides errors, core does not call NoteError, and the abort is our first sign that a message has
 * failed. Registers message_end in that case, which makes OnAbort go on to FailStatement.
 */
static void
NoteUnloggedError(void)
{
	if (IsInSync() && client.message == GetCurrentStatementStartTimestamp())
		BeginExecutionsCommit();
	else if (!IsInStatementsMessage())
		return;
	AwaitReset(MessageContext, &message_end);
}

/*
 * An abort need not be a failure of the client's statement: it may be its ROLLBACK, a procedure's, or that of a block
 * with an EXCEPTION clause. But core clears both debug_query_string and error_context_stack before the abort only when
 * an error has reached its main loop, or the process exits.
 */
static void
OnAbort(bool is_subtransaction)
{
	bool is_failure = debug_query_string == NULL && error_context_stack == NULL;

	HistoryAbort(is_subtransaction);
	if (is_failure && message_end.arg == NULL && history_is_following && !proc_exit_inprogress)
		NoteUnloggedError();
	if (is_failure && message_end.arg && !client.has_failed)
		FailStatement();

	/* A client may disconnect without the Sync that its last statement awaits. */
	else if (proc_exit_inprogress && client.awaits_sync)
		AbortExecutions();
	if (!is_subtransaction)
		client.awaits_sync = false;
	ProfileAborted(is_subtransaction);
	LogEndedRecords();
}

/* The first transaction of a backend is the one in which it authenticates and loads its settings. */
static pg_noinline void
EndConnecting(void)
{
	client.phase = PHASE_IDLE;
	if (MyBackendType != B_BACKEND || !IsUnderPostmaster)
		return;
	next_role = GetOuterUserId();
	if (history_is_following)
		HistoryCountConnection(next_role);
}

/* A commit while a portal is active is a procedure's or a VACUUM's, and part of the statement's run. */
static inline void
OnPreCommit(void)
{
	if (unlikely(client.phase == PHASE_CONNECTING))
		EndConnecting();
	else if (ActivePortal || client.is_in_hook)
		return;
	else if (client.phase != PHASE_COMMITTING && (client.is_known || IsInSync()))
		BeginCommitting();
	else if (client.phase == PHASE_COMMITTING && MayMatterToProfile() &&
		TransactionIdIsValid(GetTopTransactionIdIfAny()))
		NoteCommitWork();
}

static void
OnTransactionEvent(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		OnPreCommit();
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_PREPARE)
	{
		client.has_committed = true;
		client.awaits_sync = false;
		ProfileCommitted();
	}
	else if (event == XACT_EVENT_ABORT || event == XACT_EVENT_PARALLEL_ABORT)
		OnAbort(false);
}

static void
OnSubtransactionEvent(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		OnAbort(true);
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
InitClient(bool has_history)
{
	/* If the library is loaded within a transaction block, it has missed the BEGIN. Act as if it came just now. */
	block_message = GetCurrentStatementStartTimestamp();
	next_emit_log = emit_log_hook;
	emit_log_hook = tsc_emit_log;
	if (!has_history)
		return;
	client.phase = PHASE_CONNECTING;
	InstallTransactionCallbacks();
}
