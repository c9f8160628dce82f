/*
 * follow.c
 *	  Turns the hooks and the client's phases into calls and sites in this backend's slot.
 *
 * An inner statement is a call for the length of one hook. The client's statement is the
 * bottom of the stack from when it is identified until it ends, and only its site changes.
 * So a function that runs between hooks, in parsing or in the commit, stands under it.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "tcop/pquery.h"
#include "utils/backend_status.h"

#include "history/backend.h"
#include "timing/state.h"

#define RECENT_QUERIES 32

/* Saves a query's runs from hashing its plan again. */
typedef struct RecentQuery
{
	const QueryDesc *desc;
	const PlannedStmt *plan; /* NULL in mode "off" */
	uint64 key;
} RecentQuery;

bool history_is_on = true;
bool history_is_following;

static RecentQuery recent_queries[RECENT_QUERIES];

/* A query may start while we do not follow, at the address of one that we remember. */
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
	if (call && call->descriptor != NO_DESCRIPTOR)
		STORE(call->count, call->count + 1);
}

/* Tells the worker whose the samples are that it has taken since the client's last statement. */
static inline void
PublishIdentified(const Call *call, uint32 message, uint32 bind_message)
{
	HistorySlot *slot = my_history_slot;
	Identified *entry = &slot->identified[slot->identified_count % MAX_IDENTIFIED];

	STORE(entry->call, call->serial);
	STORE(entry->message, message);
	STORE(entry->bind_message, bind_message);
	STORE_RELEASE(slot->identified_count, slot->identified_count + 1);
	WriteBarrier();
}

/* Makes the client's statement the only call on the stack. It is entered again once its plan is known. */
static inline Call *
EnterClientsCall(const Callee *callee, uint64 key, Site site, uintptr_t activation)
{
	bool is_new = !call_stack.has_client_statement;
	Call *call;

	TakeHistorySlot();
	call_stack.depth = 0;
	call_stack.has_client_statement = false;
	call = EnterCall(callee, key, site, activation);
	call_stack.has_client_statement = true;
	call_stack.client_query = callee->query;
	if (is_new)
	{
		STORE(my_history_slot->message, client.message);
		PublishIdentified(call, (uint32) client.message, (uint32) client.bind_message);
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

/* Says yes if in doubt, as for a quote within a comment. */
static bool
MayHaveConstant(StatementText text)
{
	for (int i = 1; i < Min(text.length, MAX_READ_TEXT); i++)
		if (text.start[i] == '\'' || text.start[i] == '$' ||
			(isdigit((unsigned char) text.start[i]) && strchr(" \t\n(,=-", text.start[i - 1])))
			return true;
	return text.length > MAX_READ_TEXT;
}

/* Core's id of most utility statements hashes their constants. We must not keep the hash of a password. */
static void
DropUnsafeId(Callee *callee, const Node *utility)
{
	if (callee->id != 0 &&
		(!HAS_UTILITY_IDS || utility == NULL ||
			(!IdIgnoresConstants(utility) &&
				MayHaveConstant(CutStatement(callee->source, callee->location, callee->length)))))
		callee->id = 0;
}

/* "utility" is the statement's parse tree, if it is a utility statement and the caller has that. */
static Callee
DescribeClientsStatement(const Node *utility)
{
	Callee callee = {CALLEE_STATEMENT, client.role, client.query_id, client.source, client.location, client.length};

	if (unlikely(client.is_fast_path))
		return (Callee){CALLEE_REQUEST, client.role, 0, fast_path_label.text};
	callee.is_prepare = client.utility == T_PrepareStmt;
	if (client.utility != T_Invalid && client.utility != T_ExecuteStmt)
		DropUnsafeId(&callee, utility);
	return callee;
}

void
HistoryBeginStatement(const Node *utility)
{
	Callee callee = DescribeClientsStatement(utility);

	EnterClientsCall(
		&callee, HashCallee(&callee), client.phase == PHASE_PARSING ? SITE_PARSING : SITE_OWN, NO_ACTIVATION);
}

void
HistoryCountConnection(Oid role)
{
	Callee callee = {CALLEE_REQUEST, role, 0, connecting_label.text};
	Call *call;

	TakeHistorySlot();
	call = EnterCall(&callee, HashCallee(&callee), SITE_OWN, NO_ACTIVATION);
	CountCall(call);
	PublishIdentified(call, MyProcPid, MyProcPid);
	call_stack.last_run = call->serial;
	LeaveCalls(0);
	STORE(my_history_slot->role, role);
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
	STORE(my_history_slot->role, role);
	STORE_RELEASE(my_history_slot->state, state);
}

/* A procedure's ROLLBACK is an abort too, as is a failed commit that it catches. Those come while its portal is active.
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
 * Enters a call for whatever has called a function or an inner statement while the stack was
 * empty. The current user may be the function's owner, who must not get to read the caller's text.
 */
static pg_noinline void
EnterUnseenCaller(void)
{
	Oid session_role = MyBEEntry && OidIsValid(MyBEEntry->st_userid) ? MyBEEntry->st_userid : BOOTSTRAP_SUPERUSERID;
	Callee callee = {CALLEE_STATEMENT, session_role, 0, MyBEEntry ? MyBEEntry->st_activity_raw : NULL};

	if (IsParallelWorker())
		callee = (Callee){CALLEE_LEADERS_PLAN, session_role, 0, ""};
	else if (client.is_known)
		callee = DescribeClientsStatement(NULL);
	else if (debug_query_string == NULL && ReenterCall(call_stack.last_run, SITE_OWN))
		return; /* a login trigger, which is part of connecting */
	EnterCall(&callee, HashCallee(&callee), SITE_OWN, NO_ACTIVATION);
}

/* Returns whether an inner callee is to be entered. In mode "off", the history has only top-level statements. */
static inline bool
PrepareEntry(const Callee *callee)
{
	if (likely(call_stack.depth > 0))
		return timing_mode != MODE_OFF;
	TakeHistorySlot();

	/* In a process without a client, such as a job scheduler, each statement outside any other is a top-level one. */
	if (callee->kind == CALLEE_LEADERS_PLAN ||
		(callee->kind == CALLEE_STATEMENT && MyBackendType != B_BACKEND && !client.is_known && !IsParallelWorker()))
		return true;
	EnterUnseenCaller();
	return timing_mode != MODE_OFF;
}

/* Returns NULL if the callee is not entered. */
static inline Call *
EnterStatement(const Callee *callee, uint64 key, Site site, uintptr_t activation, bool is_client)
{
	if (is_client)
		return EnterClientsCall(callee, key, site, activation);
	return PrepareEntry(callee) ? EnterCall(callee, key, site, activation) : NULL;
}

void
HistoryEnterPlanning(const Query *query, const char *source, bool is_client)
{
	Callee callee = {
		CALLEE_STATEMENT, GetUserId(), (int64) query->queryId, source, query->stmt_location, query->stmt_len};

	if (is_client && call_stack.has_client_statement)
		SetClientsSite(SITE_PLANNING, NO_ACTIVATION);

	/* PL/pgSQL plans each of its expressions. One without a table or a subquery is not shown as a statement. */
	else if (is_client || call_stack.depth == 0 || query->rtable != NIL || query->hasSubLinks)
		EnterStatement(&callee, HashCallee(&callee), SITE_PLANNING, NO_ACTIVATION, is_client);
}

static inline Callee
DescribeQuery(const QueryDesc *desc, const PlannedStmt *plan)
{
	if (unlikely(IsParallelWorker()) && desc->dest->mydest == DestTupleQueue)
		return (Callee){CALLEE_LEADERS_PLAN, GetUserId(), 0, desc->sourceText};
	return (Callee){
		CALLEE_STATEMENT, GetUserId(), (int64) desc->plannedstmt->queryId, desc->sourceText, 0, 0, desc, plan};
}

static inline RecentQuery *
FindRecentQuery(const QueryDesc *desc)
{
	return &recent_queries[MixKey((uintptr_t) desc, 0) % RECENT_QUERIES];
}

static inline Callee
RememberQuery(RecentQuery *recent, const QueryDesc *desc)
{
	const PlannedStmt *plan = timing_mode == MODE_OFF ? NULL : desc->plannedstmt;
	Callee callee = DescribeQuery(desc, plan);

	*recent = (RecentQuery){desc, plan, HashCallee(&callee)};
	return callee;
}

void
HistoryEnterStartUp(const QueryDesc *desc, bool is_client)
{
	RecentQuery *recent = FindRecentQuery(desc);
	Callee callee = RememberQuery(recent, desc);
	Call *call = EnterStatement(&callee, recent->key, SITE_START_UP, NO_ACTIVATION, is_client);

	if (callee.kind == CALLEE_STATEMENT)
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
	bool is_recent = recent->desc == desc && (recent->plan == desc->plannedstmt || recent->plan == NULL);
	Call *call = call_stack.open[0].call;

	if (is_client && is_recent && call_stack.has_client_statement && call_stack.client_query == desc)
		SetClientsSite(SITE_RUN, (uintptr_t) desc);
	else
	{
		Callee callee = likely(is_recent) ? DescribeQuery(desc, recent->plan) : RememberQuery(recent, desc);

		call = EnterStatement(&callee, recent->key, SITE_RUN, (uintptr_t) desc, is_client);
	}

	/* Without wrappers we cannot tell the nodes' time from the rest, and all of it stays with the plan. */
	if (call && recent->plan && (is_timed || FollowNodes(desc)))
		STORE(call->outside_nodes, at_finish ? SITE_TRIGGERS : FindSiteOutsideNodes(desc));
}

/* If pg_stat_statements was loaded after us, it has cleared the id in "pstmt". pg_stat_activity may still have it. */
static pg_noinline Call *
EnterUtilityCall(const PlannedStmt *pstmt, const char *source, bool is_client)
{
	int64 id = pstmt->queryId == 0 && is_client ? (int64) pgstat_get_my_query_id() : (int64) pstmt->queryId;
	Callee callee = {CALLEE_STATEMENT, GetUserId(), id, source, pstmt->stmt_location, pstmt->stmt_len};

	callee.is_prepare = IsA(pstmt->utilityStmt, PrepareStmt);
	DropUnsafeId(&callee, pstmt->utilityStmt);
	return EnterStatement(&callee, HashCallee(&callee), SITE_OWN, NO_ACTIVATION, is_client);
}

void
HistoryEnterUtility(const PlannedStmt *pstmt, const char *source, bool is_client)
{
	Call *call = call_stack.open[0].call;

	if (is_client && call_stack.has_client_statement)
		SetClientsSite(SITE_OWN, NO_ACTIVATION);
	else if ((call = EnterUtilityCall(pstmt, source, is_client)) == NULL)
		return;
	call_stack.open[call_stack.depth - 1].spans_transactions = true;

	/* A NOTIFY that a rule has added to the client's statement is no further execution of that. */
	if (!is_client || pstmt->canSetTag)
		CountCall(call);
}

/* C code can catch an error without an abort. A call that this left open must not pass for a new one at its address. */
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
	Callee callee = {CALLEE_FUNCTION, GetUserId(), function->fn_oid, function->fn_signature};
	OpenCall *open;
	int depth;

	LeaveEarlierCallAt(estate);
	depth = call_stack.depth;
	if (!history_is_following || timing_mode == MODE_OFF || !PrepareEntry(&callee) ||
		EnterCall(&callee, HashCallee(&callee), SITE_OWN, NO_ACTIVATION) == NULL)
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
