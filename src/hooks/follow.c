/*
 * follow.c
 *	  Enters a call around planning, start-up, each run, a utility statement and a function.
 *
 * What stays on the C stack limits how deep functions recurse, so the work before is out of line.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "tcop/pquery.h"
#include "utils/backend_status.h"

#include "history/backend.h"
#include "hooks/hooks.h"
#include "profile/profile.h"

#define RECENT_QUERIES 32

/* Spares a run what its start-up has worked out. */
typedef struct RecentQuery
{
	const QueryDesc *desc;
	const PlannedStmt *plan; /* NULL in mode "off" */
	uint64 key;
} RecentQuery;

bool history_is_on = true;
bool history_has_hooks;

static planner_hook_type next_planner;
static ExecutorStart_hook_type next_ExecutorStart;
static ExecutorRun_hook_type next_ExecutorRun;
static ExecutorFinish_hook_type next_ExecutorFinish;
static ProcessUtility_hook_type next_ProcessUtility;

static RecentQuery recent_queries[RECENT_QUERIES];

/* A client's EXECUTE is in progress. It has no call, and goes by its prepared statement. */
static bool is_executing;

/* The client's message holds another statement after the top one. */
static bool has_sequel;

void
AssignHistory(bool is_on, void *extra)
{
	if (is_on != history_is_on)
		memset(recent_queries, 0, sizeof(recent_queries));
	TakeHistorySlot();
	STORE(my_history_slot->is_followed, is_on);
}

/* A held cursor runs in the commit. */
static inline bool
IsTopStatement(const char *source)
{
	if (likely(MyBackendType == B_BACKEND))
		return is_executing ||
			(IsClientText(source) && !(ActivePortal && (ActivePortal->cursorOptions & CURSOR_OPT_HOLD)));
	return !IsParallelWorker();
}

static inline bool
HasSequel(const char *source, int location, int length)
{
	return length > 0 && source == debug_query_string && !IsLastStatement(source, location, length);
}

static bool
IsAfterTopCall(void)
{
	return call_stack.open[0].call && my_history_slot->message == GetCurrentStatementStartTimestamp();
}

/* Between hooks, a client's backend runs functions and their statements only to parse or to commit. */
static pg_noinline void
EnterUnseenCaller(void)
{
	Callee callee = {CALLEE_STATEMENT, 0, debug_query_string};

	if (IsParallelWorker())
		callee = (Callee){CALLEE_LEADERS_PLAN, 0, ""};
	else if (MyBackendType == B_BACKEND && IsAfterTopCall() && call_stack.after_top != SITE_PARSING)
	{
		call_stack.after_top = SITE_COMMIT;
		ReenterTopCall(SITE_COMMIT);
		return;
	}
	else if (MyBackendType != B_BACKEND && MyBEEntry)
		callee.source = MyBEEntry->st_activity_raw;

	/* The current user may be a function's or a table's owner, who must not read the session's text. */
	callee.role = GetSessionUserId();
	call_stack.after_top = SITE_PARSING;
	EnterCall(&callee, HashCallee(&callee), MyBackendType == B_BACKEND ? SITE_PARSING : SITE_OWN, NO_OWNER);
}

/* Returns false if the callee is not to be entered. In mode "off", only a top statement is. */
static inline bool
PrepareEntry(const Callee *callee)
{
	if (call_stack.depth > 0)
		return timing_mode != MODE_OFF;
	TakeHistorySlot();
	if (callee->kind == CALLEE_LEADERS_PLAN || (callee->kind == CALLEE_STATEMENT && IsTopStatement(callee->source)))
	{
		call_stack.after_top = MyBackendType == B_BACKEND ? SITE_OWN : SITE_PARSING;
		return true;
	}
	EnterUnseenCaller();
	return timing_mode != MODE_OFF;
}

/* What follows a statement is its commit, or else the parsing of the next. */
static inline void
NoteStatementEnd(const Callee *callee)
{
	if (call_stack.depth != 1)
		return;
	if (!is_executing)
		has_sequel = HasSequel(callee->source, callee->location, callee->length);
	if (has_sequel)
		call_stack.after_top = SITE_PARSING;
}

static inline void
CountCall(Call *call)
{
	if (call && call->descriptor != NO_DESCRIPTOR)
		STORE(call->count, call->count + 1);
}

static pg_noinline void
EnterPlanning(const Query *query, const char *source)
{
	Callee callee = {CALLEE_STATEMENT, (int64) query->queryId, source, query->stmt_location, query->stmt_len};

	/* PL/pgSQL plans each of its expressions, which are no statements. */
	if ((call_stack.depth == 0 || query->rtable != NIL || query->hasSubLinks) && PrepareEntry(&callee))
		EnterCall(&callee, HashCallee(&callee), SITE_PLANNING, NO_OWNER);
}

static PlannedStmt *
follow_planner(PLANNER_PARAMS)
{
	int depth = call_stack.depth;
	PlannedStmt *stmt;

	if (!history_is_on)
		return next_planner(PLANNER_ARGS);
	EnterPlanning(query, source);
	stmt = next_planner(PLANNER_ARGS);
	LeaveCalls(depth);
	return stmt;
}

static inline Callee
DescribeQuery(const QueryDesc *desc, const PlannedStmt *plan)
{
	const PlannedStmt *stmt = desc->plannedstmt;

	if (unlikely(IsParallelWorker()) && desc->dest->mydest == DestTupleQueue)
		return (Callee){CALLEE_LEADERS_PLAN, 0, desc->sourceText};
	return (Callee){
		CALLEE_STATEMENT, (int64) stmt->queryId, desc->sourceText, stmt->stmt_location, stmt->stmt_len, plan};
}

static inline RecentQuery *
PlaceOfQuery(const QueryDesc *desc)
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

static pg_noinline void
EnterStartUp(const QueryDesc *desc)
{
	RecentQuery *recent = PlaceOfQuery(desc);
	Callee callee = RememberQuery(recent, desc);
	Call *call = PrepareEntry(&callee) ? EnterCall(&callee, recent->key, SITE_START_UP, NO_OWNER) : NULL;

	if (callee.kind == CALLEE_STATEMENT)
		CountCall(call);
}

static void
follow_ExecutorStart(QueryDesc *queryDesc, int eflags)
{
	int depth = call_stack.depth;

	if (history_is_on && !(eflags & EXEC_FLAG_EXPLAIN_ONLY))
		EnterStartUp(queryDesc);
	next_ExecutorStart(queryDesc, eflags);
	LeaveCalls(depth);
}

static inline Site
FindPhaseOutsideNodes(const QueryDesc *desc)
{
	const Label *label = DeliveryLabel(desc);

	return label == NULL ? SITE_RUN : label == &sending_label ? SITE_SENDING : SITE_STORING;
}

static pg_noinline void
EnterRun(const QueryDesc *desc, bool at_finish)
{
	RecentQuery *recent = PlaceOfQuery(desc);
	bool is_known = recent->desc == desc && (recent->plan == desc->plannedstmt || recent->plan == NULL);
	Callee callee = likely(is_known) ? DescribeQuery(desc, recent->plan) : RememberQuery(recent, desc);
	Call *call = PrepareEntry(&callee) ? EnterCall(&callee, recent->key, SITE_RUN, (uintptr_t) desc) : NULL;

	if (call == NULL)
		return;
	NoteStatementEnd(&callee);
	if (recent->plan && (IsTimedByUs(desc) || FollowNodes(desc)))
		STORE(call->outside_nodes, at_finish ? SITE_TRIGGERS : FindPhaseOutsideNodes(desc));
}

static void
follow_ExecutorRun(EXECUTOR_RUN_PARAMS)
{
	int depth = call_stack.depth;

	if (history_is_on)
		EnterRun(queryDesc, false);
	next_ExecutorRun(EXECUTOR_RUN_ARGS);
	LeaveCalls(depth);
}

/* Only a statement that writes has work left. */
static void
follow_ExecutorFinish(QueryDesc *queryDesc)
{
	int depth = call_stack.depth;

	if (history_is_on && (queryDesc->operation != CMD_SELECT || queryDesc->plannedstmt->hasModifyingCTE))
		EnterRun(queryDesc, true);
	next_ExecutorFinish(queryDesc);
	LeaveCalls(depth);
}

/* Errs toward yes, as for a quote in a comment. */
static bool
MayHaveConstant(StatementText text)
{
	for (int i = 1; i < Min(text.length, MAX_READ_TEXT); i++)
		if (text.start[i] == '\'' || text.start[i] == '$' ||
			(isdigit((unsigned char) text.start[i]) && strchr(" \t\n(,=-", text.start[i - 1])))
			return true;
	return text.length > MAX_READ_TEXT;
}

/* Keeps no hash of a password. pg_stat_statements clears the id before it calls us, if it was loaded later. */
static int64
FindUtilityId(const PlannedStmt *pstmt, const char *source, bool is_top)
{
	if (!HAS_UTILITY_IDS ||
		(!IdIgnoresConstants(pstmt->utilityStmt) &&
			MayHaveConstant(CutStatement(source, pstmt->stmt_location, pstmt->stmt_len))))
		return 0;
	return pstmt->queryId == 0 && is_top ? (int64) pgstat_get_my_query_id() : (int64) pstmt->queryId;
}

static pg_noinline void
EnterUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context)
{
	bool is_top = call_stack.depth == 0 && context == PROCESS_UTILITY_TOPLEVEL;
	Callee callee = {
		CALLEE_STATEMENT, FindUtilityId(pstmt, source, is_top), source, pstmt->stmt_location, pstmt->stmt_len};
	Call *call;

	if (!PrepareEntry(&callee) || (call = EnterCall(&callee, HashCallee(&callee), SITE_OWN, NO_OWNER)) == NULL)
		return;
	call_stack.open[call_stack.depth - 1].spans_transactions = true;
	CountCall(call);
	NoteStatementEnd(&callee);

	/* An error in a failed transaction brings no second abort. */
	if (is_top && IsAbortedTransactionBlockState())
		LeaveCalls(0);
}

static void
follow_ProcessUtility(PROCESS_UTILITY_PARAMS)
{
	int depth = call_stack.depth;

	if (!IsA(pstmt->utilityStmt, ExecuteStmt))
	{
		if (history_is_on && context != PROCESS_UTILITY_SUBCOMMAND)
			EnterUtility(pstmt, queryString, context);
	}
	else if (depth == 0 && context == PROCESS_UTILITY_TOPLEVEL)
	{
		is_executing = true;
		has_sequel = HasSequel(queryString, pstmt->stmt_location, pstmt->stmt_len);
	}
	next_ProcessUtility(PROCESS_UTILITY_ARGS);
	is_executing &= depth > 0;
	LeaveCalls(depth);
}

/* C code can catch an error without an abort. No call that it left open may pass for the next one at that address. */
static inline void
LeaveEarlierCallAt(const PLpgSQL_execstate *estate)
{
	for (int depth = call_stack.depth; depth-- > 0;)
		if (unlikely(call_stack.open[depth].owner == (uintptr_t) estate))
			LeaveCalls(call_stack.open[depth].depth_before);
}

void
HistoryEnterFunction(const PLpgSQL_execstate *estate, const PLpgSQL_function *function)
{
	Callee callee = {CALLEE_FUNCTION, function->fn_oid, function->fn_signature};
	OpenCall *open;
	int depth;

	LeaveEarlierCallAt(estate);
	depth = call_stack.depth;
	if (!history_has_hooks || !history_is_on || timing_mode == MODE_OFF || !PrepareEntry(&callee) ||
		EnterCall(&callee, HashCallee(&callee), SITE_OWN, NO_OWNER) == NULL)
		return;
	MakeRoomForLines(function);
	open = &call_stack.open[call_stack.depth - 1];
	open->depth_before = depth;
	open->spans_transactions = !estate->atomic;
	STORE(my_history_slot->at.owner, open->owner = (uintptr_t) estate);
}

void
HistoryLeaveFunction(const PLpgSQL_execstate *estate)
{
	if (my_history_slot->at.owner == (uintptr_t) estate)
		LeaveCalls(call_stack.open[call_stack.depth - 1].depth_before);
}

/* A procedure's ROLLBACK is an abort too, as is a failed commit that it catches. Those come within its portal. */
static void
OnTransactionEvent(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT)
	{
		int depth = 0;

		while (ActivePortal && depth < call_stack.depth && call_stack.open[depth].spans_transactions)
			depth++;
		is_executing &= depth > 0;
		LeaveCalls(depth);
	}
	else if (call_stack.depth > 0 || MyBackendType != B_BACKEND)
		return;
	else if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		SetPhaseBetweenHooks(SITE_COMMIT);
	else if (has_sequel)
		SetPhaseBetweenHooks(SITE_PARSING);
}

static void
OnSubtransactionEvent(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	int depth = call_stack.depth;

	if (event != SUBXACT_EVENT_ABORT_SUB)
		return;
	while (depth > 0 && call_stack.open[depth - 1].nest_level >= GetCurrentTransactionNestLevel())
		depth--;
	is_executing &= depth > 0;
	LeaveCalls(depth);
}

void
InstallHistoryHooks(void)
{
	INSTALL_HOOK(planner, follow_planner);
	INSTALL_HOOK(ExecutorStart, follow_ExecutorStart);
	INSTALL_HOOK(ExecutorRun, follow_ExecutorRun);
	INSTALL_HOOK(ExecutorFinish, follow_ExecutorFinish);
	INSTALL_HOOK(ProcessUtility, follow_ProcessUtility);
	RegisterXactCallback(OnTransactionEvent, NULL);
	RegisterSubXactCallback(OnSubtransactionEvent, NULL);
	history_has_hooks = true;
}
