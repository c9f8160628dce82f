/*
 * utility.c
 *	  Profiles the utility statements that can run plans, and keeps ticks out of those that may sleep.
 *
 * Core's pg_usleep does not retry, so ticks would shrink DROP DATABASE's patience
 * and vacuum's delays.
 */
#include "postgres.h"

#include "compat.h"

#include "commands/defrem.h"
#include "commands/prepare.h"
#include "parser/scansup.h"

#include "executor/frames.h"
#include "executor/sampling.h"
#include "executor/statement.h"
#include "executor/utility.h"

#define MAY_TICK 1	  /* it only plans, executes, or runs a procedural language */
#define CARRIES 2	  /* a plan with its text is its own, and no inner statement */
#define ALWAYS_RUNS 4 /* it is a profile even if it fails before any plan */
#define BYSTANDER 8	  /* it begins no profile: it runs no plan, or its cursor has a record already */

static int
TraitsOf(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_DoStmt:
		case T_CallStmt:
			return MAY_TICK | ALWAYS_RUNS;
		case T_ExecuteStmt:
			return MAY_TICK | CARRIES | ALWAYS_RUNS;
		case T_ExplainStmt:
		case T_DeclareCursorStmt:
			return MAY_TICK | CARRIES;
		case T_CopyStmt:
		case T_CreateTableAsStmt:
		case T_RefreshMatViewStmt:
			return CARRIES;
		case T_FetchStmt:
		case T_ClosePortalStmt:
			return MAY_TICK | BYSTANDER;
		case T_TransactionStmt:
		case T_VariableSetStmt:
		case T_VariableShowStmt:
		case T_DiscardStmt:
		case T_PrepareStmt:
		case T_DeallocateStmt:
			return BYSTANDER;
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

/* EXECUTE goes by the prepared text, which holds no parameter's value. */
static void
PlaceUtility(Frame *frame, const PlannedStmt *pstmt, const char *source, ProcessUtilityContext context)
{
	int traits = TraitsOf(pstmt->utilityStmt);
	const CachedPlanSource *prepared = (traits & CARRIES) ? FindPrepared(pstmt->utilityStmt) : NULL;
	bool from_client = context == PROCESS_UTILITY_TOPLEVEL && frame->record == NULL && IsClientText(source);
	bool may_begin = frame->explains || (from_client && profile_scope == PROFILE_ALL && !(traits & BYSTANDER));
	StatementKey key = {0};
	StatementText text;
	bool first_in_message;

	/* A copy, because the statement may be deallocated while it runs. */
	if (traits & CARRIES)
	{
		frame->carried_text = prepared ? pstrdup(prepared->query_string) : source;
		frame->carried_location = prepared ? prepared->raw_parse_tree->stmt_location : pstmt->stmt_location;
		frame->carried_length = prepared ? prepared->raw_parse_tree->stmt_len : pstmt->stmt_len;
	}
	if (context == PROCESS_UTILITY_SUBCOMMAND || !ProfilingIsOn() || (frame->record == NULL && !may_begin))
		return;

	text = CutStatement(source, pstmt->stmt_location, pstmt->stmt_len);
	first_in_message = from_client && IsFirstStatement(&text);
	if (prepared)
		text = CutStatement(frame->carried_text, frame->carried_location, frame->carried_length);
	else if (IsA(pstmt->utilityStmt, ExplainStmt) && ((const ExplainStmt *) pstmt->utilityStmt)->options)
		SkipExplain(&text);
	text.first_in_message = first_in_message;

	PlaceStatement(frame, &text, &key, true);
	if (frame->statement != TOP_ENTRY)
		frame->record->entries[frame->statement].loops++;
	frame->record->ran_plan |= frame->explains || (traits & ALWAYS_RUNS);
}

void
RunUtility(PROCESS_UTILITY_PARAMS, ProcessUtility_hook_type next)
{
	const Node *statement = pstmt->utilityStmt;
	volatile bool discards_all =
		IsA(statement, DiscardStmt) && ((const DiscardStmt *) statement)->target == DISCARD_ALL;
	Frame frame;

	PrepareFrame(&frame);
	frame.is_utility = true;
	frame.opens_cursor = IsA(statement, DeclareCursorStmt);
	frame.explains = ExplainsTimes(statement);
	frame.suspends_ticks = !(TraitsOf(statement) & MAY_TICK);

	/* Calibrate now if need be, where it is not part of the Execution Time. */
	if (frame.explains)
		ChooseClock(timing_mode);
	PlaceUtility(&frame, pstmt, queryString, context);

	if (frame.outer || frame.record || frame.explains)
		IN_FRAME(&frame, next(PROCESS_UTILITY_ARGS));
	else
	{
		if (frame.suspends_ticks)
			StopTicker();
		next(PROCESS_UTILITY_ARGS);
	}

	LogEndedRecords();
	if (discards_all)
		SetLastRecord(NULL);
}
