/*
 * follow.c
 *	  Turns the hooks and the phases of the client's statement into calls and sites in this backend's history slot. A
 *	  call is a statement or function in progress, and a site is a plan node, line or phase within it; see backend.h.
 *
 * An inner statement, such as one that a function runs, is on the call stack for the length of one hook. The client's
 * statement is the bottom of the stack from when it is identified until it ends, and only its site changes. So a
 * function that runs between hooks, in parsing or in the commit, is shown under the client's statement. The Describe
 * functions fill in a Callee, from which EnterCall finds or makes the Call.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/backend_status.h"

#include "history/backend.h"
#include "timing/state.h"

#define RECENT_QUERIES 32

/* DescribeFailure reads at most this much of a statement, because it runs in an abort, which cannot be cancelled. */
#define MAX_FAILED_BYTES 65536

/* The ids that a query got at ExecutorStart, cached so that ExecutorRun and ExecutorFinish need not work them out. */
typedef struct RecentQuery
{
	const QueryDesc *desc;
	const PlannedStmt *plan;
	uint64 id;			 /* as in CallFacts */
	uint64 variant;		 /* as in CallFacts; 0 in mode "off", which shows no plans */
	bool lacks_comments; /* as in QueryIds */
} RecentQuery;

bool history_is_on = true;
bool history_is_following;

static RecentQuery recent_queries[RECENT_QUERIES];

/* The position of the tags of the client's EXECUTE, while that is in progress; or NO_TEXT. */
static uint64 execute_tags;

/*
 * While the history is off, a new QueryDesc may get the address of one that we remember, and would later be mistaken
 * for it. So the remembered queries are forgotten.
 */
void
SetHistoryFollowing(bool is_on)
{
	if (is_on != history_is_following)
		memset(recent_queries, 0, sizeof(recent_queries));
	history_is_following = is_on && HasHistorySlots();
	call_stack.client_query = NULL;
	call_stack.last_run = NO_CALL;
	TakeHistorySlot();
	STORE(my_history_slot->is_followed, is_on);
}

static inline void
CountCall(Call *call)
{
	if (call == NULL || call->facts.kind == CALLEE_TOO_DEEP)
		return;
	STORE(call->count, call->count + 1);
	STORE_RELEASE(my_history_slot->executions, my_history_slot->executions + 1);
}

/*
 * Tells the history worker that the samples it has taken since the client's last statement belong to this call; see
 * held.c.
 */
static inline void
PublishIdentified(const Call *call, uint32 message, uint32 bind_message, uint64 tags)
{
	HistorySlot *slot = my_history_slot;
	Identified *entry = GetIdentified(slot, slot->identified_count);

	STORE(entry->call, call->serial);
	STORE(entry->message, message);
	STORE(entry->bind_message, bind_message);
	STORE(entry->tags, tags);
	STORE_RELEASE(slot->identified_count, slot->identified_count + 1);
	WriteBarrier();
}

static inline uint64
FindClientsTags(const Callee *callee)
{
	uint64 tags = execute_tags;

	if (likely(tags == NO_TEXT) && !callee->lacks_comments)
		tags = PublishTags(client.source, client.after, client.location, client.length);

	/* Drivers put a comment on the DECLARE, and none on the FETCHes that do the work. */
	if (unlikely(callee->cursor) && tags == NO_TEXT && callee->text.length > 0)
		tags = FindAndPublishTags(callee->cursor->sourceText, FindEndBeforeCursor(callee->cursor),
			(int) (callee->text.start - callee->cursor->sourceText), callee->text.length);
	return tags;
}

/*
 * Makes the client's statement the only call on the stack. This is called again once the plan is known, because a
 * statement with a plan is another Call.
 */
static inline Call *
EnterClientsCall(const Callee *callee, Site site, uintptr_t activation)
{
	bool is_new = !call_stack.has_client_statement;
	Call *call;

	TakeHistorySlot();
	if (is_new)
	{
		STORE(my_history_slot->tags, FindClientsTags(callee));
		BeginExecutionPart(callee->id);
	}
	call_stack.depth = 0;
	call_stack.has_client_statement = false;
	call = EnterCall(callee, site, activation);
	call_stack.has_client_statement = true;
	call_stack.client_query = callee->query;

	/* A fast-path call has sampled time, but no count and no latency. */
	if (likely(callee->kind != CALLEE_REQUEST))
		SetExecutionsCall(call->serial);
	if (is_new)
	{
		STORE(my_history_slot->message, client.message);
		PublishIdentified(call, (uint32) client.message, (uint32) client.bind_message, my_history_slot->tags);
	}
	return call;
}

/* Moves to another site of the client's statement, and leaves any calls that an error has left open. */
static inline void
SetClientsSite(Site site, uintptr_t activation)
{
	HistorySite *at = my_history_site;

	Assert(call_stack.has_client_statement && call_stack.depth > 0);
	if (unlikely(call_stack.depth > 1))
		LeaveCalls(1);
	call_stack.open[0].activation = activation;
	STORE(at->activation, NO_ACTIVATION);
	STORE_RELEASE(at->site, site);
	STORE_RELEASE(at->activation, activation);
}

/*
 * A session with track_activities off shows no text. Its statements get ids of their own, or else they would share a
 * stack node with those of other sessions, and whichever came first would decide the text for all.
 */
static inline uint64
AdjustId(uint64 statement_id)
{
	return likely(pgstat_track_activities) ? statement_id : MixKey(statement_id, 1);
}

static inline Callee
DescribeStatement(Oid role, int64 query_id, StatementText text)
{
	return (Callee){CALLEE_STATEMENT, role, AdjustId(IdentifyText(text)), 0, query_id, NULL, text};
}

static Callee
DescribeRequest(Oid role, const Label *label)
{
	return (Callee){CALLEE_REQUEST, role, label->key, 0, 0, NULL, {label->text, label->length}};
}

/*
 * Describes a utility statement. "utility" is its parse tree, or NULL if the caller does not have that. A FETCH or a
 * MOVE is part of its cursor's statement. A PREPARE gets an id of its own, because the statement that it prepares has
 * the same text and must be counted apart.
 */
static pg_noinline Callee
DescribeUtility(Oid role, int64 query_id, StatementText text, NodeTag type, const Node *utility)
{
	const PortalData *cursor =
		utility && type == T_FetchStmt ? GetPortalByName(((const FetchStmt *) utility)->portalname) : NULL;
	Callee callee = cursor && cursor->sourceText ? DescribeStatement(role, 0, CutPortalText(cursor))
												 : DescribeStatement(role, 0, text);

	callee.cursor = cursor && cursor->sourceText ? cursor : NULL;
	if (type == T_PrepareStmt)
		callee.id = MixKey(callee.id, 2);
	if (type != T_FetchStmt && query_id != 0 && !MayHashConstant(utility, text))
		callee.query_id = query_id;
	return callee;
}

/* "utility" is the statement's parse tree, if it is a utility statement and the caller has that. */
static inline Callee
DescribeClientsStatement(const Node *utility)
{
	StatementText text = CutStatement(client.source, client.location, client.length);

	if (unlikely(client.is_fast_path))
		return DescribeRequest(client.role, &fast_path_label);
	if (client.utility != T_Invalid && client.utility != T_ExecuteStmt)
		return DescribeUtility(client.role, client.query_id, text, client.utility, utility);
	return DescribeStatement(client.role, client.query_id, text);
}

void
HistoryBeginStatement(const Node *utility)
{
	Callee callee = DescribeClientsStatement(utility);

	EnterClientsCall(&callee, client.phase == PHASE_PARSING ? SITE_PARSING : SITE_OWN, NO_ACTIVATION);
}

void
HistoryCountConnection(Oid role)
{
	Callee callee = DescribeRequest(role, &connecting_label);
	const char *application = application_name ? application_name : "";
	Call *call;

	TakeHistorySlot();
	call = EnterCall(&callee, SITE_OWN, NO_ACTIVATION);
	CountCall(call);
	PublishIdentified(call, MyProcPid, MyProcPid, PublishInRing(application, (int) strlen(application)));
	AddWholeExecution(call->serial, callee.id, MyStartTimestamp, false);
	call_stack.last_run = call->serial;
	LeaveCalls(0);
	STORE(my_history_slot->role, role);
}

void
HistoryEnterExecute(const PlannedStmt *pstmt, const char *source)
{
	execute_tags = PublishTags(source, client.after, pstmt->stmt_location, pstmt->stmt_len);
}

/* Describes a text that may not be SQL, so that nothing from its first quote on is kept. Fills "buffer". */
static Callee
DescribeUnparsed(Oid role, StatementText text, char *buffer)
{
	WriteNormalized(buffer, MAX_KEPT_TEXT, text, TEXT_UNPARSED);
	return DescribeStatement(role, 0, (StatementText){buffer, (int) strlen(buffer)});
}

/*
 * Describes a statement that failed before it was identified, and that begins at "source". If IsKnownText says that its
 * text has parsed before, as when a prepared statement fails in its Bind, it gets its usual id. A text with a syntax
 * error may be anything, even a password, so nothing is kept of that. Any other text is cut at its first semicolon,
 * after which another role's statement may follow.
 */
static Callee
DescribeFailure(const char *source, Oid role, char *buffer)
{
	static const char unknown[] = "(a statement that failed before it ran)";
	const char *start = source ? SkipToStatement(source) : NULL;
	int length;

	if (source == NULL || client.sqlstate == ERRCODE_SYNTAX_ERROR)
		return DescribeStatement(role, 0, CutStatement(unknown, 0, 0));
	if (strnlen(source, MAX_FAILED_BYTES) < MAX_FAILED_BYTES && IsKnownText(CutStatement(source, 0, 0)))
		return DescribeStatement(role, 0, CutStatement(source, 0, 0));
	for (length = 0; length < MAX_FAILED_BYTES && start[length] != '\0' && start[length] != ';';)
		length++;

	/* Whether a comment before a statement is part of its text depends on the version of PostgreSQL. */
	if (IsKnownText(CutStatement(start, 0, length)) ||
		(start - source < MAX_FAILED_BYTES && IsKnownText(CutStatement(source, 0, (int) (start - source) + length))))
		return DescribeStatement(role, 0, CutStatement(start, 0, length));
	return DescribeUnparsed(role, CutStatement(start, 0, length), buffer);
}

void
HistoryFailUnidentified(const char *source, Oid role, TimestampTz started)
{
	char buffer[MAX_KEPT_TEXT];
	Callee callee = DescribeFailure(source, role, buffer);
	uint32 message = (uint32) GetCurrentStatementStartTimestamp();
	Call *call;

	TakeHistorySlot();
	LeaveCalls(0);
	STORE(my_history_slot->tags, NO_TEXT);
	call = EnterCall(&callee, SITE_OWN, NO_ACTIVATION);
	CountCall(call);
	PublishIdentified(call, message, message, NO_TEXT);
	AddWholeExecution(call->serial, callee.id, started, true);
	LeaveCalls(0);
}

/* A statement is normally counted when it starts to execute. One that fails before that is counted here. */
void
HistoryFailStatement(void)
{
	if (call_stack.has_client_statement && client.phase < PHASE_STARTING)
		CountCall(call_stack.open[0].call);
	HistoryLeaveClientsHook();
	AbortExecutions();
}

void
HistoryLeaveClientsHook(void)
{
	if (call_stack.has_client_statement)
		SetClientsSite(SITE_OWN, NO_ACTIVATION);
}

void
HistoryBeginSending(void)
{
	if (!call_stack.has_client_statement)
		return;
	SetClientsSite(client.stores_rows ? SITE_SENDING : SITE_OWN, NO_ACTIVATION);
	call_stack.last_run = call_stack.open[0].call->serial;
}

void
HistoryBeginCommit(void)
{
	BeginExecutionsCommit();
	if (call_stack.has_client_statement)
		SetClientsSite(SITE_COMMIT, NO_ACTIVATION);
	else if (history_is_following && call_stack.depth == 0)
		call_stack.has_client_statement = ReenterCall(call_stack.last_run, SITE_COMMIT);
}

void
HistoryEndStatement(SlotState state, Site site, Oid role)
{
	if (call_stack.has_client_statement)
		SetClientsSite(site, NO_ACTIVATION);
	else
		LeaveCalls(0);
	call_stack.depth = 0;
	call_stack.has_client_statement = false;
	execute_tags = NO_TEXT;
	STORE(my_history_slot->role, role);
	STORE_RELEASE(my_history_slot->state, state);
}

/*
 * Leaves the calls that an abort ends, except for the client's statement. A procedure's ROLLBACK is an abort too, as is
 * a failed commit that it catches, but the procedure goes on. We recognize those aborts by ActivePortal being set, and
 * keep the calls that have spans_transactions.
 */
void
HistoryAbort(bool is_subtransaction)
{
	int depth = call_stack.has_client_statement ? 1 : 0;

	while (depth < call_stack.depth &&
		(is_subtransaction ? call_stack.open[depth].nest_level < GetCurrentTransactionNestLevel()
						   : ActivePortal && call_stack.open[depth].spans_transactions))
		depth++;
	LeaveCalls(depth);
}

/*
 * Returns the Call.tag by which a parallel worker finds the leader's plan that it runs. The tag is a hash of the source
 * text, because a parallel worker receives nothing else that tells which of the leader's plans that is.
 */
static pg_noinline uint32
TagPlan(const QueryDesc *desc)
{
	return (uint32) HashText(desc->sourceText ? desc->sourceText : "") | 1;
}

/*
 * Describes what a parallel worker does for its leader: the plan with this tag, or with a tag of 0 any other work. The
 * leader's call is looked up once, and by the parallel worker, because the leader may have moved on by the time that
 * the history worker takes the counts.
 */
static pg_noinline Callee
DescribeLeadersCall(uint32 tag)
{
	static uint32 serials[2];
	uint32 *serial = &serials[tag != 0];
	int leader = MyProc->lockGroupLeader ? NumberOfProcess(MyProc->lockGroupLeader) : NumberOfProcess(MyProc);
	CopiedCall found;

	if (*serial == NO_CALL && FindLeadersCall(leader, tag, &found))
		*serial = found.serial;
	return (Callee){tag != 0 ? CALLEE_LEADERS_PLAN : CALLEE_LEADERS_WORK, InvalidOid, *serial, leader, tag != 0};
}

/*
 * Describes a statement of which we know only its text in pg_stat_activity. The current user may be the owner of a
 * function that it called, who must not get to read that text.
 */
static Callee
DescribeActivity(char *buffer)
{
	Oid role = MyBEEntry && OidIsValid(MyBEEntry->st_userid) ? MyBEEntry->st_userid : BOOTSTRAP_SUPERUSERID;

	return DescribeUnparsed(role, CutStatement(MyBEEntry ? MyBEEntry->st_activity_raw : NULL, 0, 0), buffer);
}

/* Enters a call for whatever has called a function or an inner statement while the stack was empty. */
static pg_noinline void
EnterUnseenCaller(void)
{
	char buffer[MAX_KEPT_TEXT];
	Callee callee;

	if (IsParallelWorker())
		callee = DescribeLeadersCall(0);
	else if (client.is_known)
		callee = DescribeClientsStatement(NULL);
	else if (debug_query_string == NULL && ReenterCall(call_stack.last_run, SITE_OWN))
		return; /* a login trigger, which is part of connecting */
	else
		callee = DescribeActivity(buffer);
	EnterCall(&callee, SITE_OWN, NO_ACTIVATION);
}

/* Returns whether the mode lets an inner callee be entered, which "off" does not. */
static inline bool
PrepareEntry(CalleeKind kind)
{
	if (likely(call_stack.depth > 0))
		return timing_mode != MODE_OFF;
	TakeHistorySlot();

	/* In a process without a client, such as a job scheduler, each statement outside any other is a top-level one. */
	if (kind == CALLEE_LEADERS_PLAN ||
		(kind == CALLEE_STATEMENT && MyBackendType != B_BACKEND && !client.is_known && !IsParallelWorker()))
		return true;
	EnterUnseenCaller();
	return timing_mode != MODE_OFF;
}

/*
 * Returns NULL if the callee is not entered. A cursor whose nodes were wrapped in another mode is entered in mode "off"
 * too, since its nodes would otherwise be taken for those of its caller.
 */
static inline Call *
EnterStatement(const Callee *callee, Site site, uintptr_t activation, bool is_client)
{
	if (is_client)
		return EnterClientsCall(callee, site, activation);
	if (PrepareEntry(callee->kind) || (callee->query && HasSiteWrappers(callee->query)))
		return EnterCall(callee, site, activation);
	return NULL;
}

/* In mode "off" a new inner statement is not entered, so it need not be identified either. */
static inline bool
IsIgnored(bool is_client)
{
	return unlikely(timing_mode == MODE_OFF) && !is_client && call_stack.depth > 0;
}

static pg_noinline void
EnterPlanningCall(const Query *query, const char *source, bool is_client)
{
	Callee callee = DescribeStatement(
		GetUserId(), (int64) query->queryId, CutStatement(source, query->stmt_location, query->stmt_len));

	EnterStatement(&callee, SITE_PLANNING, NO_ACTIVATION, is_client);
}

void
HistoryEnterPlanning(const Query *query, const char *source, bool is_client)
{
	if (is_client && call_stack.has_client_statement)
		SetClientsSite(SITE_PLANNING, NO_ACTIVATION);

	/* PL/pgSQL plans each of its expressions. One without a table or a subquery is not shown as a statement. */
	else if (!IsIgnored(is_client) &&
		(is_client || call_stack.depth == 0 || query->rtable != NIL || query->hasSubLinks))
		EnterPlanningCall(query, source, is_client);
}

static inline RecentQuery *
FindRecentQuery(const QueryDesc *desc)
{
	return &recent_queries[MixKey((uintptr_t) desc, 0) % RECENT_QUERIES];
}

static inline bool
IsLeadersPlan(const QueryDesc *desc)
{
	return unlikely(IsParallelWorker()) && desc->dest->mydest == DestTupleQueue;
}

/*
 * Works out a query's ids, and caches them in "recent". The client's statement keeps the statementid that it got when
 * it was parsed, provided that its query id was known then and is the same as the plan's.
 */
static inline void
RememberQuery(RecentQuery *recent, const QueryDesc *desc, bool is_client)
{
	const CallFacts *parsed = is_client && call_stack.has_client_statement ? &call_stack.open[0].call->facts : NULL;
	bool has_id = parsed && parsed->query_id != 0 && parsed->query_id == (int64) desc->plannedstmt->queryId;
	QueryIds ids =
		IsLeadersPlan(desc) ? (QueryIds){0} : IdentifyQuery(desc, has_id && pgstat_track_activities ? parsed->id : 0);

	*recent = (RecentQuery){
		desc, desc->plannedstmt, AdjustId(ids.statement), timing_mode == MODE_OFF ? 0 : ids.plan, ids.lacks_comments};
}

/*
 * For a plan without canSetTag: has a rule added it, so that it must not count as an execution of the statement? The
 * plan that sets the command tag is the one that counts. If none does, as when DO INSTEAD has another command, the
 * first plan of the client's portal counts.
 */
static pg_noinline bool
IsRuleAction(const PlannedStmt *stmt, bool is_client)
{
	const ListCell *lc;

	if (!is_client || ActivePortal == NULL || ActivePortal->stmts == NIL)
		return true;
	foreach (lc, ActivePortal->stmts)
		if (lfirst_node(PlannedStmt, lc)->canSetTag)
			return true;
	return stmt != linitial(ActivePortal->stmts);
}

static inline Call *
EnterQuery(const RecentQuery *recent, Site site, uintptr_t activation, bool is_client)
{
	const QueryDesc *desc = recent->desc;
	Callee callee = {
		CALLEE_STATEMENT, GetUserId(), recent->id, recent->variant, (int64) desc->plannedstmt->queryId, desc};
	Call *call;

	callee.lacks_comments = recent->lacks_comments;
	callee.is_rule_action = unlikely(!desc->plannedstmt->canSetTag) && IsRuleAction(desc->plannedstmt, is_client);
	if (IsLeadersPlan(desc))
		callee = DescribeLeadersCall(TagPlan(desc));
	call = EnterStatement(&callee, site, activation, is_client);
	if (unlikely(desc->plannedstmt->parallelModeNeeded) && call)
		STORE(call->tag, TagPlan(desc));
	return call;
}

void
HistoryEnterStartUp(const QueryDesc *desc, bool is_client)
{
	RecentQuery *recent = FindRecentQuery(desc);
	Call *call;

	recent->desc = NULL;
	if (IsIgnored(is_client))
		return;
	RememberQuery(recent, desc, is_client);
	call = EnterQuery(recent, SITE_START_UP, NO_ACTIVATION, is_client);
	if (!IsLeadersPlan(desc))
		CountCall(call);
}

static inline Site
FindSiteOutsideNodes(const QueryDesc *desc)
{
	const Label *label = DeliveryLabel(desc);

	return label == NULL ? SITE_RUN : label == &sending_label ? SITE_SENDING : SITE_STORING;
}

void
HistoryEnterRun(const QueryDesc *desc, bool at_finish, bool is_client, bool is_timed)
{
	RecentQuery *recent = FindRecentQuery(desc);
	bool is_recent = recent->desc == desc && recent->plan == desc->plannedstmt;
	Call *call = call_stack.open[0].call;

	if (is_client && is_recent && call_stack.has_client_statement && call_stack.client_query == desc)
		SetClientsSite(SITE_RUN, (uintptr_t) desc);
	else if (IsIgnored(is_client) && !HasSiteWrappers(desc))
		return;
	else
	{
		if (unlikely(!is_recent))
			RememberQuery(recent, desc, false);
		call = EnterQuery(recent, SITE_RUN, (uintptr_t) desc, is_client);
	}

	/*
	 * Only if the nodes have our wrappers, which publish the node that runs, does SITE_RUN mean that none runs.
	 * Otherwise all the time stays with the plan.
	 */
	if (call && timing_mode != MODE_OFF && (is_timed || FollowNodes(desc)))
		STORE(call->outside_nodes, at_finish ? SITE_TRIGGERS : FindSiteOutsideNodes(desc));
	else if (call)
		STORE(call->outside_nodes, SITE_RUN);
}

void
HistoryKeepTimeWithPlan(const QueryDesc *desc)
{
	Call *call = call_stack.depth > 0 ? call_stack.open[call_stack.depth - 1].call : NULL;

	if (call && my_history_site->activation == (uintptr_t) desc)
		STORE(call->outside_nodes, SITE_RUN);
}

/* If pg_stat_statements was loaded after us, it has cleared the id in "pstmt". pg_stat_activity may still have it. */
static pg_noinline Call *
EnterUtilityCall(const PlannedStmt *pstmt, const char *source, bool is_client)
{
	int64 id = pstmt->queryId == 0 && is_client ? (int64) pgstat_get_my_query_id() : (int64) pstmt->queryId;
	Callee callee = DescribeUtility(GetUserId(), id, CutStatement(source, pstmt->stmt_location, pstmt->stmt_len),
		nodeTag(pstmt->utilityStmt), pstmt->utilityStmt);

	return EnterStatement(&callee, SITE_OWN, NO_ACTIVATION, is_client);
}

/*
 * Makes the client's FETCH part of its cursor's execution. Returns whether it is the first that we see of one, and must
 * be counted: the cursor does not exist, or a function opened it. A portal has result formats only if a Bind opened it,
 * which has been counted.
 */
static bool
JoinCursorsExecution(const FetchStmt *fetch)
{
	Portal cursor = GetPortalByName(fetch->portalname);

	return cursor == NULL || (KeepExecutionInPortal(cursor) && cursor->formats == NULL);
}

void
HistoryEnterUtility(const PlannedStmt *pstmt, const char *source, bool is_client)
{
	Call *call = call_stack.open[0].call;

	if (is_client && call_stack.has_client_statement)
		SetClientsSite(SITE_OWN, NO_ACTIVATION);
	else if (IsIgnored(is_client) || (call = EnterUtilityCall(pstmt, source, is_client)) == NULL)
		return;
	call_stack.open[call_stack.depth - 1].spans_transactions = true;
	STORE(call->tag, UTILITY_TAG);

	/* A FETCH is no further execution of its cursor's statement, nor is a NOTIFY that a rule added to the client's. */
	if (IsA(pstmt->utilityStmt, FetchStmt) ? is_client && JoinCursorsExecution((const FetchStmt *) pstmt->utilityStmt)
										   : pstmt->canSetTag || !is_client || !IsRuleAction(pstmt, true))
		CountCall(call);
}

/*
 * C code can catch an error without an abort. A function's call that such an error left on the stack must not be
 * mistaken for a new call whose estate has the same address, so leave it.
 */
static inline void
LeaveEarlierCallAt(const PLpgSQL_execstate *estate)
{
	for (int depth = call_stack.depth; depth-- > 0;)
		if (unlikely(call_stack.open[depth].activation == (uintptr_t) estate))
			LeaveCalls(call_stack.open[depth].depth_before);
}

void
HistoryEnterFunction(const PLpgSQL_execstate *estate, const PLpgSQL_function *function)
{
	const ItemPointerData *row = CompiledFrom(function);
	uint64 version = (uint64) ItemPointerGetBlockNumberNoCheck(row) << 16 | ItemPointerGetOffsetNumberNoCheck(row);
	Callee callee = {CALLEE_FUNCTION, GetUserId(), function->fn_oid, version, 0, NULL, {function->fn_signature}};
	OpenCall *open;
	int depth;

	LeaveEarlierCallAt(estate);
	depth = call_stack.depth;
	if (!history_is_following || timing_mode == MODE_OFF || !PrepareEntry(CALLEE_FUNCTION) ||
		EnterCall(&callee, SITE_OWN, NO_ACTIVATION) == NULL)
		return;
	MakeRoomForLines(function);
	open = &call_stack.open[call_stack.depth - 1];
	open->depth_before = depth;
	open->spans_transactions = !estate->atomic;
	STORE(my_history_site->activation, open->activation = (uintptr_t) estate);
}

void
HistoryLeaveFunction(const PLpgSQL_execstate *estate)
{
	if (my_history_site->activation == (uintptr_t) estate)
		LeaveCalls(call_stack.open[call_stack.depth - 1].depth_before);
}
