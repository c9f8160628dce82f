/*
 * utility.c
 *	  What the ProcessUtility hook does: it profiles utility statements, and keeps "enclosing" up to date.
 *
 * A statement's profile is a "record", which is a tree of "rows". A utility statement either is the top row of a new
 * record, or gets a row in the record that is open, as when a function runs it. While it runs, a "frame" (a level in
 * our stack of things being timed) charges the time to that row. A row's "label" is the text that it is shown with.
 *
 * Some utility statements run plans of their own. In EXPLAIN ANALYZE SELECT f(), the plan of the SELECT is part of the
 * EXPLAIN, whereas the queries within f() are inner statements. Core calls the same planner and executor hooks for
 * both. So while such an "enclosing statement" runs, the global variable "enclosing" describes it, and those hooks
 * recognize its own plans by their source text and depth of nesting.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "commands/prepare.h"
#include "parser/scansup.h"
#include "utils/backend_status.h"

#include "hooks/hooks.h"

/* The statement runs plans of its own. A plan with the statement's source text is not an inner statement. */
#define ENCLOSES_PLAN 1

/* The statement's record may become the session's last profile even if no plan runs, as after an early failure. */
#define COUNTS_AS_RUN 2

/*
 * The statement begins no record, and does not make the last profile out of date. Either it only controls the session
 * or the transaction, or it works on a cursor, which has a record of its own.
 */
#define BEGINS_NO_RECORD 4

/* Returns the flags above that apply to a utility statement. */
static int
TraitsOf(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_DoStmt:
		case T_CallStmt:
			return COUNTS_AS_RUN;
		case T_ExecuteStmt:
		case T_CopyStmt:
			return ENCLOSES_PLAN | COUNTS_AS_RUN;
		case T_ExplainStmt:
		case T_DeclareCursorStmt:
		case T_CreateTableAsStmt:
		case T_RefreshMatViewStmt:
			return ENCLOSES_PLAN;
		case T_TransactionStmt:
			/* Only COMMIT PREPARED and ROLLBACK PREPARED finish a transaction within the hook. */
			return ((const TransactionStmt *) statement)->kind >= TRANS_STMT_COMMIT_PREPARED ? 0 : BEGINS_NO_RECORD;
		case T_FetchStmt:
		case T_ClosePortalStmt:
		case T_VariableSetStmt:
		case T_VariableShowStmt:
		case T_DiscardStmt:
		case T_DeallocateStmt:
			return BEGINS_NO_RECORD;
		default:
			return 0;
	}
}

/* Is this an EXPLAIN ANALYZE that prints times? The last mention of an option counts. */
static bool
ExplainsTimes(const Node *statement)
{
	const List *options = IsA(statement, ExplainStmt) ? ((const ExplainStmt *) statement)->options : NIL;
	bool analyze = false;
	bool timing = true;
	const ListCell *lc;

	foreach (lc, options)
	{
		DefElem *option = lfirst(lc);

		if (strcmp(option->defname, "analyze") == 0)
			analyze = defGetBoolean(option);
		else if (strcmp(option->defname, "timing") == 0)
			timing = defGetBoolean(option);
	}
	return analyze && timing;
}

/* If the statement is an EXECUTE, perhaps in EXPLAIN or CREATE TABLE AS, returns what it executes; otherwise NULL. */
static const CachedPlanSource *
FindPrepared(const Node *statement)
{
	const PreparedStatement *prepared;

	while (statement && !IsA(statement, ExecuteStmt))
	{
		if (IsA(statement, ExplainStmt))
			statement = ((const ExplainStmt *) statement)->query;
		else if (IsA(statement, CreateTableAsStmt))
			statement = ((const CreateTableAsStmt *) statement)->query;
		else
			statement = IsA(statement, Query) ? ((const Query *) statement)->utilityStmt : NULL;
	}
	prepared = statement ? FetchPreparedStatement(((const ExecuteStmt *) statement)->name, false) : NULL;
	return prepared && prepared->plansource->raw_parse_tree ? prepared->plansource : NULL;
}

/* Removes this many bytes from the start of the text, and any white space after them. */
static void
SkipBytes(StatementText *text, int bytes)
{
	Assert(bytes <= text->length);
	while (bytes < text->length && scanner_isspace(text->start[bytes]))
		bytes++;
	text->start += bytes;
	text->length -= bytes;
}

/*
 * If the text begins with this word, in upper or lower case, and goes on after it, removes the word and returns true.
 */
static bool
SkipWord(StatementText *text, const char *word)
{
	int length = (int) strlen(word);

	if (text->length <= length || pg_strncasecmp(text->start, word, length) != 0)
		return false;
	SkipBytes(text, length);
	return true;
}

/*
 * Removes "EXPLAIN ANALYZE [VERBOSE]" or "EXPLAIN (options)" from the start of the text, because a profile is labelled
 * with the statement that was explained. If a comment comes before the options, the text is left as it is.
 */
static void
SkipExplain(StatementText *text)
{
	StatementText rest = *text;
	const char *end;

	if (!SkipWord(&rest, "explain"))
		return;
	if (SkipWord(&rest, "analyze") || SkipWord(&rest, "analyse"))
		SkipWord(&rest, "verbose");
	else if (rest.start[0] == '(' && (end = memchr(rest.start, ')', rest.length)) != NULL)
		SkipBytes(&rest, (int) (end + 1 - rest.start));
	else
		return;
	*text = rest;
}

/* A prepared statement's label. It is kept in that statement's memory context, and found by FindResetCallback. */
typedef struct PreparedText
{
	MemoryContextCallback on_free;
	Label *label;
} PreparedText;

static void
ForgetPreparedText(void *argument)
{
	ReleaseLabel(((PreparedText *) argument)->label);
}

/*
 * Returns the label for an EXECUTE, which is the text of the prepared statement. The text is normalized, because a
 * function may have built it from values that the caller must not see. The label is made once, and then cached.
 */
static Label *
LabelPrepared(const CachedPlanSource *prepared)
{
	const RawStmt *raw = prepared->raw_parse_tree;
	PreparedText *text = FindResetCallback(prepared->context, ForgetPreparedText);

	if (text)
		return text->label;
	text = MemoryContextAlloc(prepared->context, sizeof(PreparedText));
	text->label = RetainLabel(LabelNormalized(CutStatement(prepared->query_string, raw->stmt_location, raw->stmt_len)));
	text->on_free = (MemoryContextCallback){ForgetPreparedText, text};
	MemoryContextRegisterResetCallback(prepared->context, &text->on_free);
	return text->label;
}

/*
 * Returns the label for a utility statement. Its text is normalized, because it may hold a password. But a query that
 * the client explains keeps its constants, as it would if the client had sent it without EXPLAIN.
 */
static Label *
LabelUtility(const PlannedStmt *pstmt, const char *source, bool from_client)
{
	StatementText text = CutStatement(source, pstmt->stmt_location, pstmt->stmt_len);
	const ExplainStmt *explain = IsA(pstmt->utilityStmt, ExplainStmt) ? (const ExplainStmt *) pstmt->utilityStmt : NULL;

	if (explain && explain->options)
		SkipExplain(&text);
	if (from_client && explain && IsA(explain->query, Query) && ((const Query *) explain->query)->utilityStmt == NULL)
		return LabelStatement(text);
	return LabelNormalized(text);
}

/* Returns the query id of the client's utility statement, or 0 if that could give away one of its constants. */
static int64
FindSafeQueryId(const PlannedStmt *pstmt, const char *source)
{
	int64 id = (int64) pgstat_get_my_query_id();

	if (id == 0 || MayHashConstant(pstmt->utilityStmt, CutStatement(source, pstmt->stmt_location, pstmt->stmt_len)))
		return 0;
	return id;
}

/*
 * Finds or adds the row of a utility statement, and begins a record for the statement if none is open. "prepared" is
 * the result of FindPrepared. If the utility statement is not profiled, the result's "statement" is NULL.
 */
static RowPlace
PlaceUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context, bool from_client,
	const CachedPlanSource *prepared)
{
	int traits = TraitsOf(pstmt->utilityStmt);
	bool may_begin =
		enclosing.explains_times || (from_client && profile_scope == PROFILE_ALL && !(traits & BEGINS_NO_RECORD));
	RowPlace place = {open_record, FindCallerRow(), NULL};
	Label *text;

	if (context == PROCESS_UTILITY_SUBCOMMAND || (open_record ? place.caller == NULL : !may_begin || !ProfilingIsOn()))
		return place;
	text = prepared ? LabelPrepared(prepared) : LabelUtility(pstmt, source, from_client);
	if (place.caller == NULL)
	{
		place = PlaceTopStatement(text, GetUserId(), from_client);
		place.record->summary.query_id = from_client && !prepared ? FindSafeQueryId(pstmt, source) : 0;
		place.record->ran_plan |= enclosing.explains_times || (traits & COUNTS_AS_RUN);
		place.record->is_copy_from = IsA(pstmt->utilityStmt, CopyStmt) && ((CopyStmt *) pstmt->utilityStmt)->is_from;
	}
	else
	{
		place.statement =
			PlaceInnerStatement(place.record, FindInnerParent(place.record, place.caller), text, GetUserId(), 0);
		place.statement->stats.loops++;
	}
	return place;
}

/* Calls the next ProcessUtility hook, within a frame that charges the time to the statement's row. */
static void
RunInFrame(const RowPlace *place, bool from_client, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	bool opens_cursor = IsA(pstmt->utilityStmt, DeclareCursorStmt);
	bool copies = IsA(pstmt->utilityStmt, CopyStmt);
	int64 rows_before = place->statement->stats.rows;
	Frame *frame = EnterRow(place, place->statement, NULL, timing_mode);

	enclosing.frame_depth = NextFrameDepth();
	enclosing.row = place->statement;
	next(PROCESS_UTILITY_ARGS);
	if (copies && qc)
		place->statement->stats.rows = rows_before + (int64) qc->nprocessed;

	/* A top-level statement is now finished, but the record of a DECLARE goes on with the fetches from its cursor. */
	if (place->caller == NULL && !opens_cursor)
		place->record->summary.outcome = OUTCOME_FINISHED;
	if (place->caller == NULL && from_client && client.is_known)
		HoldClientsRecord(place->record);
	LeaveFrame(frame);
}

/*
 * Sets "enclosing" for a utility statement that is about to run. If the statement runs no plan of its own,
 * enclosing.source becomes NULL, so that no plan within the statement is taken for that of an outer one. The caller
 * must restore "enclosing" afterwards, also after an error.
 *
 * Returns the prepared statement that the utility statement executes, or NULL. A prepared statement may be deallocated
 * while it runs. So enclosing.source then points to source_copy, which gets the first COMPARED_BYTES of the text.
 */
static const CachedPlanSource *
SetEnclosing(const PlannedStmt *pstmt, const char *source, char *source_copy)
{
	const Node *statement = pstmt->utilityStmt;
	bool encloses = (TraitsOf(statement) & ENCLOSES_PLAN) != 0;
	const CachedPlanSource *prepared = encloses ? FindPrepared(statement) : NULL;

	enclosing = (EnclosingStatement){encloses ? source : NULL, pstmt->stmt_location, pstmt->stmt_len,
		nodeTag(statement), ExplainsTimes(statement), NextFrameDepth(), NULL};
	if (prepared)
	{
		size_t length = strnlen(prepared->query_string, COMPARED_BYTES);

		enclosing.source = memcpy(source_copy, prepared->query_string, length);
		source_copy[length] = '\0';
		enclosing.location = prepared->raw_parse_tree->stmt_location;
		enclosing.length = prepared->raw_parse_tree->stmt_len;
	}
	return prepared;
}

/* Sets "enclosing" and runs a utility statement, within a frame if the statement is profiled. */
static void
EncloseAndRun(char *source_copy, bool from_client, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	const CachedPlanSource *prepared = SetEnclosing(pstmt, queryString, source_copy);
	RowPlace place;

	/* If the cycle counter has to be calibrated, do it now, so that the time is not in EXPLAIN's Execution Time. */
	if (enclosing.explains_times)
		ChooseClock(timing_mode);
	place = PlaceUtility(pstmt, queryString, context, from_client, prepared);
	if (place.statement)
		RunInFrame(&place, from_client, PROCESS_UTILITY_ARGS, next);
	else
		next(PROCESS_UTILITY_ARGS);
}

/* Runs a utility statement that may be profiled. Closes its frames and restores "enclosing", also after an error. */
static pg_noinline void
RunWithCatch(PROCESS_UTILITY_PARAMS, bool is_top, ProcessUtility_hook_type next)
{
	EnclosingStatement outer = enclosing;
	char source_copy[COMPARED_BYTES + 1];
	volatile bool from_client = is_top && running.frame == NULL;

	if (from_client)
		ProfileExecutionBegan(!(TraitsOf(pstmt->utilityStmt) & BEGINS_NO_RECORD));
	CLOSING_FRAMES_ON_ERROR_WITH(
		EncloseAndRun(source_copy, from_client, PROCESS_UTILITY_ARGS, next), enclosing = outer);
	LogEndedRecords();
}

/*
 * Runs a statement that is not profiled. The history, which samples all sessions, still needs "enclosing" to find the
 * text of the statement's plans.
 */
static pg_noinline void
RunAsEnclosing(PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	EnclosingStatement outer = enclosing;
	char source_copy[COMPARED_BYTES + 1];

	PG_TRY();
	{
		SetEnclosing(pstmt, queryString, source_copy);
		next(PROCESS_UTILITY_ARGS);
	}
	PG_FINALLY();
	{
		enclosing = outer;
	}
	PG_END_TRY();
}

/*
 * Calls the next ProcessUtility hook, with no more of our work around it than the statement needs. DISCARD ALL also
 * discards the last profile and the cached labels, since a connection pooler may give the session to another client.
 */
void
RunUtility(PROCESS_UTILITY_PARAMS, bool is_top, ProcessUtility_hook_type next)
{
	const Node *statement = pstmt->utilityStmt;
	bool discards_all = IsA(statement, DiscardStmt) && ((const DiscardStmt *) statement)->target == DISCARD_ALL;

	if (MayMatterToProfile() || IsA(statement, ExplainStmt))
		RunWithCatch(PROCESS_UTILITY_ARGS, is_top, next);
	else if (enclosing.source || (TraitsOf(statement) & ENCLOSES_PLAN))
		RunAsEnclosing(PROCESS_UTILITY_ARGS, next);
	else
		next(PROCESS_UTILITY_ARGS);
	if (discards_all)
	{
		SetLastRecord(NULL);
		ForgetRecentLabels();
	}
}
