/*
 * planner.c
 *	  Gives planning a row of its own under its statement.
 */
#include "postgres.h"

#include "hooks/hooks.h"
#include "profile/profile.h"

/* Only the finished plan tells which of an inner statement's rows the planning was for. */
static Row *
MoveToShape(const RowPlace *place, Row *planning, int64 ns, const PlannedStmt *stmt)
{
	Row *statement = place->statement;
	Row *moved;

	if (statement == place->caller || statement == place->record->overflow || planning == place->record->overflow)
		return statement;
	statement = PlaceInnerStatement(place->record, place->record->rows[statement->facts.parent], statement->label,
		statement->facts.role, HashPlanShape(stmt));
	if (statement == place->statement)
		return statement;
	moved = EnsureRow(place->record, statement, ROW_PLANNING, &planning_label);
	planning->stats.loops--;
	moved->stats.loops++;
	MoveSelfTime(&planning->stats, &moved->stats, ns);
	return statement;
}

static PlannedStmt *
PlanInPlace(const RowPlace *place, PLANNER_PARAMS, planner_hook_type next)
{
	Row *planning = EnsureRow(place->record, place->statement, ROW_PLANNING, &planning_label);
	Frame *frame = EnterRow(place, planning, NULL, timing_mode);
	int64 before_ns = planning->stats.self_ns;
	Row *statement = place->statement;
	PlannedStmt *stmt;

	planning->stats.loops++;
	stmt = next(PLANNER_ARGS);
	LeaveFrame(frame);
	if (place->caller)
		statement = MoveToShape(place, planning, planning->stats.self_ns - before_ns, stmt);
	statement->stats.diagnostics.generic_runs -= HasValuesToPlanBy(stmt, params);
	return stmt;
}

static pg_noinline PlannedStmt *
PlanTopStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Label *text = LabelStatement(CutStatement(source, query->stmt_location, query->stmt_len));
	RowPlace place = PlaceTopStatement(text, GetUserId(), true);
	PlannedStmt *volatile stmt;

	place.record->summary.query_id = (int64) query->queryId;
	CLOSING_FRAMES_ON_ERROR(stmt = PlanInPlace(&place, PLANNER_ARGS, next));
	return stmt;
}

pg_noinline PlannedStmt *
PlanStatement(PLANNER_PARAMS, bool is_top, planner_hook_type next)
{
	RowPlace place;
	bool is_enclosed;

	place = (RowPlace){open_record, FindCallerRow(), enclosing.row};
	is_enclosed = enclosing.row && IsEnclosedPlan(source);
	if (open_record == NULL && profile_scope == PROFILE_ALL && ProfilingIsOn() && is_top)
		return PlanTopStatement(PLANNER_ARGS, next);

	/* PL/pgSQL plans each of its expressions and then evaluates it without the executor. They are no statements. */
	if (place.caller == NULL || (!is_enclosed && query->rtable == NIL && !query->hasSubLinks))
		return next(PLANNER_ARGS);

	if (!is_enclosed)
	{
		const Row *parent = FindInnerParent(place.record, place.caller);
		Label *text = LabelInnerStatement(parent, CutStatement(source, query->stmt_location, query->stmt_len));

		place.statement = PlaceInnerStatement(place.record, parent, text, GetUserId(), 0);
	}
	else if (enclosing.row->facts.role != GetUserId())
		place.statement = PlaceInnerStatement(place.record, place.caller, enclosing.row->label, GetUserId(), 0);
	return PlanInPlace(&place, PLANNER_ARGS, next);
}
