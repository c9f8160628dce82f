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

static inline bool
IsFromClient(const char *source, ProcessUtilityContext context)
{
	return context == PROCESS_UTILITY_TOPLEVEL && running.frame == NULL && IsClientText(source);
}

/* Returns a place without a statement if it is not profiled. */
static RowPlace
PlaceUtility(
	const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context, const CachedPlanSource *prepared)
{
	int traits = TraitsOf(pstmt->utilityStmt);
	bool from_client = IsFromClient(source, context);
	bool may_begin =
		enclosing.explains_times || (from_client && profile_scope == PROFILE_ALL && !(traits & STEERS_SESSION));
	RowPlace place = {open_record, FindCallerRow(), NULL};
	Label *text;

	if (context == PROCESS_UTILITY_SUBCOMMAND || (open_record ? place.caller == NULL : !may_begin || !ProfilingIsOn()))
		return place;
	text = prepared ? LabelPrepared(prepared) : LabelUtility(pstmt, source, from_client);
	if (place.caller == NULL)
	{
		place = PlaceTopStatement(text, GetUserId(), from_client ? source : NULL, pstmt->stmt_location);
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
RunInPlace(const RowPlace *place, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	bool opens_cursor = IsA(pstmt->utilityStmt, DeclareCursorStmt);
	bool copies = IsA(pstmt->utilityStmt, CopyStmt);
	int64 rows_before = place->statement->stats.rows;
	Frame *frame = EnterRow(place, place->statement, NULL, timing_mode);

	enclosing.depth = NextFrameDepth();
	enclosing.statement = place->statement;
	enclosing.text = place->statement->label;
	next(PROCESS_UTILITY_ARGS);
	if (copies && qc)
		place->statement->stats.rows = rows_before + (int64) qc->nprocessed;
	if (place->caller == NULL && !opens_cursor)
		place->record->summary.outcome = OUTCOME_FINISHED;
	if (place->caller == NULL)
		HoldForCommit(place->record);
	LeaveFrame(frame);
}

/* A prepared statement may be deallocated while it runs, so the beginning of its text is copied. */
static void
RunAsEnclosing(char *source_copy, PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	const Node *statement = pstmt->utilityStmt;
	bool encloses = (TraitsOf(statement) & ENCLOSES_PLAN) != 0;
	const CachedPlanSource *prepared = encloses ? FindPrepared(statement) : NULL;
	RowPlace place;

	enclosing =
		(EnclosingStatement){encloses ? queryString : NULL, NextFrameDepth(), NULL, NULL, ExplainsTimes(statement)};
	if (prepared)
	{
		size_t length = strnlen(prepared->query_string, COMPARED_BYTES);

		enclosing.source = memcpy(source_copy, prepared->query_string, length);
		source_copy[length] = '\0';
	}

	/* Calibrate now if need be, where it is not part of the Execution Time. */
	if (enclosing.explains_times)
		ChooseClock(timing_mode);
	place = PlaceUtility(pstmt, queryString, context, prepared);
	if (place.statement)
		RunInPlace(&place, PROCESS_UTILITY_ARGS, next);
	else
		next(PROCESS_UTILITY_ARGS);
}

pg_noinline void
RunUtility(PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	const Node *statement = pstmt->utilityStmt;
	volatile bool discards_all =
		IsA(statement, DiscardStmt) && ((const DiscardStmt *) statement)->target == DISCARD_ALL;
	EnclosingStatement outer = enclosing;
	char source_copy[COMPARED_BYTES + 1];
	volatile bool from_client;

	BeginCommitIfDue();
	from_client = IsFromClient(queryString, context);
	if (from_client)
		BeginClientStatement(!(TraitsOf(statement) & STEERS_SESSION));
	CLOSING_FRAMES_ON_ERROR_WITH(RunAsEnclosing(source_copy, PROCESS_UTILITY_ARGS, next), enclosing = outer);
	LogEndedRecords();
	if (discards_all)
	{
		SetLastRecord(NULL);
		ForgetRecentLabels();
	}
	if (from_client)
		FollowStatementEnd(pstmt);
}
