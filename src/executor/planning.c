/*
 * planning.c
 *	  Gives planning a row of its own under its statement.
 */
#include "postgres.h"

#include "access/parallel.h"

#include "executor/frames.h"
#include "executor/planning.h"
#include "executor/plans.h"
#include "executor/statement.h"

/* Only the finished plan tells which of an inner statement's entries the planning was for. */
static void
MoveToShape(Frame *frame, int32 caller, const StatementText *text, StatementKey *key, const PlannedStmt *stmt)
{
	Frame moved = *frame;

	if (frame->statement == TOP_ENTRY || frame->statement == frame->outer->statement)
		return;
	key->shape = SurveyPlan(stmt).shape;
	moved.entry = caller;
	if (!PlaceStatement(&moved, text, key, false) || moved.statement == frame->statement)
		return;
	moved.entry = EnsureEntry(frame->record, moved.statement, ENTRY_PLANNING, "Planning");
	frame->record->entries[frame->entry].loops--;
	frame->record->entries[moved.entry].loops++;
	frame->entry = moved.entry;
}

/* PL/pgSQL plans each of its expressions and then evaluates it without the executor. They are no statements. */
static bool
IsInnerExpression(const Frame *frame, const Query *query)
{
	return frame->record && frame->outer->carried_text == NULL && query->rtable == NIL && !query->hasSubLinks;
}

PlannedStmt *
PlanStatement(Query *query, const char *source, int options, ParamListInfo params, planner_hook_type next)
{
	StatementText text;
	StatementKey key = {0};
	PlannedStmt *volatile stmt;
	Frame frame;
	int32 caller;

	PrepareFrame(&frame);
	if (!ProfilingIsOn() || IsInnerExpression(&frame, query) ||
		(frame.record == NULL && (IsParallelWorker() || !IsClientText(source))))
		return next(query, source, options, params);
	caller = frame.entry;
	text = CutPlannedStatement(&frame, source, query->stmt_location, query->stmt_len);
	PlaceStatement(&frame, &text, &key, true);
	frame.entry = EnsureEntry(frame.record, frame.statement, ENTRY_PLANNING, "Planning");
	frame.record->entries[frame.entry].loops++;

	IN_FRAME(&frame, stmt = next(query, source, options, params); MoveToShape(&frame, caller, &text, &key, stmt));
	return stmt;
}
