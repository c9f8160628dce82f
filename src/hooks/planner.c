/*
 * planner.c
 *	  Gives planning a row of its own under its statement.
 */
#include "postgres.h"

#include "access/parallel.h"

#include "hooks/guard.h"
#include "hooks/hooks.h"
#include "profile/plans.h"

/* Only the finished plan tells which of an inner statement's rows the planning was for. */
static void
MoveToShape(const Place *place, Row *planning, int64 ns, const PlannedStmt *stmt)
{
	Row *statement = place->statement;
	Row *moved;

	if (statement == place->caller || statement == place->record->overflow || planning == place->record->overflow)
		return;
	statement =
		PlaceInnerStatement(place->record, place->caller, statement->label, statement->facts.role, HashPlanShape(stmt));
	if (statement == place->statement)
		return;
	moved = EnsureRow(place->record, statement, ROW_PLANNING, &planning_label);
	planning->tally.loops--;
	moved->tally.loops++;
	MoveSelfTime(&planning->tally, &moved->tally, ns);
}

static PlannedStmt *
PlanInPlace(const Place *place, PLANNER_PARAMS, planner_hook_type next)
{
	Row *planning = EnsureRow(place->record, place->statement, ROW_PLANNING, &planning_label);
	Frame *frame = EnterRow(place, planning, NULL, timing_mode);
	int64 before_ns = planning->tally.self_ns;
	PlannedStmt *stmt;

	planning->tally.loops++;
	stmt = next(PLANNER_ARGS);
	LeaveFrame(frame);
	if (place->caller)
		MoveToShape(place, planning, planning->tally.self_ns - before_ns, stmt);
	return stmt;
}

static pg_noinline PlannedStmt *
PlanTopStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Label *text = LabelStatement(CutStatement(source, query->stmt_location, query->stmt_len));
	Place place = PlaceTopStatement(text, GetUserId(), source, query->stmt_location);
	PlannedStmt *volatile stmt;

	GUARDED(stmt = PlanInPlace(&place, PLANNER_ARGS, next));
	return stmt;
}

PlannedStmt *
PlanStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Place place = {open_record, FindCallerRow(), carrier.statement};
	bool is_carried = carrier.text && IsCarried(source);
	Label *text;

	if (open_record == NULL && ProfilingIsOn() && !IsParallelWorker() && IsClientText(source))
		return PlanTopStatement(PLANNER_ARGS, next);

	/* PL/pgSQL plans each of its expressions and then evaluates it without the executor. They are no statements. */
	if (place.caller == NULL || (!is_carried && query->rtable == NIL && !query->hasSubLinks))
		return next(PLANNER_ARGS);

	if (!is_carried || carrier.statement->facts.role != GetUserId())
	{
		text = is_carried ? carrier.text : LabelStatement(CutStatement(source, query->stmt_location, query->stmt_len));
		place.statement = PlaceInnerStatement(place.record, place.caller, text, GetUserId(), 0);
	}
	return PlanInPlace(&place, PLANNER_ARGS, next);
}
