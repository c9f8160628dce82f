/*
 * planner.c
 *	  Gives planning a row of its own under its statement.
 */
#include "postgres.h"

#include "access/parallel.h"

#include "hooks/guard.h"
#include "hooks/hooks.h"
#include "profile/query.h"
#include "profile/sql_functions.h"

/* Only the finished plan tells which of an inner statement's rows the planning was for. */
static Row *
MoveToShape(const Place *place, Row *planning, int64 ns, const PlannedStmt *stmt)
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
	planning->tally.loops--;
	moved->tally.loops++;
	MoveSelfTime(&planning->tally, &moved->tally, ns);
	return statement;
}

static PlannedStmt *
PlanInPlace(const Place *place, PLANNER_PARAMS, planner_hook_type next)
{
	Row *planning = EnsureRow(place->record, place->statement, ROW_PLANNING, &planning_label);
	Frame *frame = EnterRow(place, planning, NULL, timing_mode);
	int64 before_ns = planning->tally.self_ns;
	Row *statement = place->statement;
	PlannedStmt *stmt;

	planning->tally.loops++;
	stmt = next(PLANNER_ARGS);
	LeaveFrame(frame);
	if (place->caller)
		statement = MoveToShape(place, planning, planning->tally.self_ns - before_ns, stmt);
	statement->tally.causes.generic_runs -= HasValuesToPlanBy(stmt, params);
	return stmt;
}

static pg_noinline PlannedStmt *
PlanTopStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Label *text = LabelStatement(CutStatement(source, query->stmt_location, query->stmt_len));
	Place place = PlaceTopStatement(text, GetUserId(), source, query->stmt_location);
	PlannedStmt *volatile stmt;

	place.record->summary.query_id = (int64) query->queryId;
	GUARDED(stmt = PlanInPlace(&place, PLANNER_ARGS, next));
	return stmt;
}

pg_noinline PlannedStmt *
PlanStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Place place;
	bool is_carried;

	BeginCommitIfDue();
	place = (Place){open_record, FindCallerRow(), carrier.statement};
	is_carried = carrier.text && IsCarried(source);
	if (open_record == NULL && profile_scope == PROFILE_ALL && ProfilingIsOn() && !IsParallelWorker() &&
		IsClientText(source))
		return PlanTopStatement(PLANNER_ARGS, next);

	/* PL/pgSQL plans each of its expressions and then evaluates it without the executor. They are no statements. */
	if (place.caller == NULL || (!is_carried && query->rtable == NIL && !query->hasSubLinks))
		return next(PLANNER_ARGS);

	if (!is_carried)
	{
		const Row *parent = FindInnerParent(place.record, place.caller);
		Label *text = LabelInnerStatement(parent, CutStatement(source, query->stmt_location, query->stmt_len));

		place.statement = PlaceInnerStatement(place.record, parent, text, GetUserId(), 0);
	}
	else if (carrier.statement->facts.role != GetUserId())
		place.statement = PlaceInnerStatement(place.record, place.caller, carrier.text, GetUserId(), 0);
	return PlanInPlace(&place, PLANNER_ARGS, next);
}
