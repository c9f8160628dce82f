/*
 * utility.c
 *	  Profiles utility statements, and tells the plans that one runs for itself from the statements within it.
 */
#include "postgres.h"

#include "commands/defrem.h"
#include "commands/prepare.h"
#include "parser/scansup.h"
#include "utils/backend_status.h"

#include "hooks/hooks.h"
#include "profile/profile.h"

#define ENCLOSES_PLAN 1	 /* a plan with its text is its own, and no inner statement */
#define ALWAYS_RUNS 2	 /* it is a profile even if it fails before any plan */
#define STEERS_SESSION 4 /* it begins no profile: it only steers the session, or its cursor has a record already */

static int
TraitsOf(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_DoStmt:
		case T_CallStmt:
			return ALWAYS_RUNS;
		case T_ExecuteStmt:
		case T_CopyStmt:
			return ENCLOSES_PLAN | ALWAYS_RUNS;
		case T_ExplainStmt:
		case T_DeclareCursorStmt:
		case T_CreateTableAsStmt:
		case T_RefreshMatViewStmt:
			return ENCLOSES_PLAN;
		case T_TransactionStmt:
			return ((const TransactionStmt *) statement)->kind >= TRANS_STMT_COMMIT_PREPARED ? 0 : STEERS_SESSION;
		case T_FetchStmt:
		case T_ClosePortalStmt:
		case T_VariableSetStmt:
		case T_VariableShowStmt:
		case T_DiscardStmt:
		case T_DeallocateStmt:
			return STEERS_SESSION;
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

/* Returns the prepared statement that this one executes, perhaps within EXPLAIN or CREATE TABLE AS; or NULL. */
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

static void
Skip(StatementText *text, int bytes)
{
	while (bytes < text->length && scanner_isspace(text->start[bytes]))
		bytes++;
	text->start += bytes;
	text->length -= bytes;
}

static bool
SkipWord(StatementText *text, const char *word)
{
	int length = (int) strlen(word);

	if (text->length <= length || pg_strncasecmp(text->start, word, length) != 0)
		return false;
	Skip(text, length);
	return true;
}

/* A profile is of the statement that was explained. With a comment in the way, the text stays whole. */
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
		Skip(&rest, (int) (end + 1 - rest.start));
	else
		return;
	*text = rest;
}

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

/* EXECUTE goes by the prepared text, which a function may have put together. Its label is kept in the statement's
 * memory. */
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

/* What a client explains is labelled as if it had been sent by itself. */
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

/* Returns a place without a statement if it is not profiled. */
static RowPlace
PlaceUtility(const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context, bool from_client,
	const CachedPlanSource *prepared)
{
	int traits = TraitsOf(pstmt->utilityStmt);
	bool may_begin =
		enclosing.explains_times || (from_client && profile_scope == PROFILE_ALL && !(traits & STEERS_SESSION));
	RowPlace place = {open_record, FindCallerRow(), NULL};
	Label *text;

	if (context == PROCESS_UTILITY_SUBCOMMAND || (open_record ? place.caller == NULL : !may_begin || !ProfilingIsOn()))
		return place;
	text = prepared ? LabelPrepared(prepared) : LabelUtility(pstmt, source, from_client);
	if (place.caller == NULL)
	{
		place = PlaceTopStatement(text, GetUserId(), from_client);
		place.record->summary.query_id = from_client ? (int64) pgstat_get_my_query_id() : 0;
		place.record->ran_plan |= enclosing.explains_times || (traits & ALWAYS_RUNS);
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

static void
RunInPlace(const RowPlace *place, bool from_client, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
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
	if (place->caller == NULL && !opens_cursor)
		place->record->summary.outcome = OUTCOME_FINISHED;
	if (place->caller == NULL && from_client && client.is_known)
		HoldClientsRecord(place->record);
	LeaveFrame(frame);
}

/*
 * Makes a utility statement the enclosing one, or ends the reach of an outer one if it runs no plan of its own.
 * Returns the prepared statement that it executes, or NULL. That may be deallocated while it
 * runs, so the beginning of its text is copied to "source_copy".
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

static void
RunAndProfile(char *source_copy, bool from_client, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	const CachedPlanSource *prepared = SetEnclosing(pstmt, queryString, source_copy);
	RowPlace place;

	/* If the counter has to be calibrated, do it now, where it is not part of EXPLAIN's Execution Time. */
	if (enclosing.explains_times)
		ChooseClock(timing_mode);
	place = PlaceUtility(pstmt, queryString, context, from_client, prepared);
	if (place.statement)
		RunInPlace(&place, from_client, PROCESS_UTILITY_ARGS, next);
	else
		next(PROCESS_UTILITY_ARGS);
}

static pg_noinline void
RunForProfile(PROCESS_UTILITY_PARAMS, bool is_top, ProcessUtility_hook_type next)
{
	EnclosingStatement outer = enclosing;
	char source_copy[COMPARED_BYTES + 1];
	volatile bool from_client = is_top && running.frame == NULL;

	if (from_client)
		ProfileExecutionBegan(!(TraitsOf(pstmt->utilityStmt) & STEERS_SESSION));
	CLOSING_FRAMES_ON_ERROR_WITH(
		RunAndProfile(source_copy, from_client, PROCESS_UTILITY_ARGS, next), enclosing = outer);
	LogEndedRecords();
}

/* The history needs the enclosing statement too, for the text of its plans. */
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

void
RunUtility(PROCESS_UTILITY_PARAMS, bool is_top, ProcessUtility_hook_type next)
{
	const Node *statement = pstmt->utilityStmt;
	bool discards_all = IsA(statement, DiscardStmt) && ((const DiscardStmt *) statement)->target == DISCARD_ALL;

	if (MayMatterToProfile() || IsA(statement, ExplainStmt))
		RunForProfile(PROCESS_UTILITY_ARGS, is_top, next);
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
