/*
 * planner.c
 *	  What the planner hook does for a statement that may be profiled.
 *
 * A statement's profile is a "record", which is a tree of "rows". The time of planning goes to a row "Planning" under
 * the row of the statement that is planned. That statement may be the top of a new record, an inner statement such as
 * one in a function, or an enclosing utility statement such as EXPLAIN. A RowPlace says which row it has.
 */
#include "postgres.h"

#include "hooks/hooks.h"

/*
 * An inner statement has one row for each different plan, but only the finished plan tells which row the planning was
 * for. So the planning is first timed under place->statement. If "stmt" turns out to belong to another row, this
 * function moves the one call of the planner and its "ns" there. Returns the statement's row for this plan.
 */
static Row *
MoveToRowOfPlan(const RowPlace *place, Row *planning, int64 ns, const PlannedStmt *stmt)
{
	Row *statement = place->statement;
	Row *moved;

	if (statement == place->caller || statement == place->record->overflow || planning == place->record->overflow)
		return statement;
	statement = PlaceInnerStatement(place->record, place->record->rows[statement->facts.parent], statement->label,
		statement->facts.role, HashPlan(stmt));
	if (statement == place->statement)
		return statement;
	moved = EnsureRow(place->record, statement, ROW_PLANNING, &planning_label);
	planning->stats.loops--;
	moved->stats.loops++;
	MoveSelfTime(&planning->stats, &moved->stats, ns);
	return statement;
}

/*
 * Calls the next planner hook, and times it in the "Planning" row under place->statement. The frame is a level in our
 * stack of things being timed, and charges the passing time to that row.
 */
static PlannedStmt *
PlanInFrame(const RowPlace *place, PLANNER_PARAMS, planner_hook_type next)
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
		statement = MoveToRowOfPlan(place, planning, planning->stats.self_ns - before_ns, stmt);

	/*
	 * The execution will be counted in generic_runs if it has parameters. A plan that is made with the parameters'
	 * values is a custom plan, so subtract 1 here to cancel that.
	 */
	statement->stats.diagnostics.generic_runs -= MayHaveCustomPlan(stmt, params);
	return stmt;
}

/* Begins the record of a top-level statement, and plans the statement. Its execution goes on with the same record. */
static pg_noinline PlannedStmt *
PlanTopStatement(PLANNER_PARAMS, planner_hook_type next)
{
	Label *text = LabelStatement(CutStatement(source, query->stmt_location, query->stmt_len));
	RowPlace place = PlaceTopStatement(text, GetUserId(), true);
	PlannedStmt *volatile stmt;

	place.record->summary.query_id = (int64) query->queryId;
	CLOSING_FRAMES_ON_ERROR(stmt = PlanInFrame(&place, PLANNER_ARGS, next));
	return stmt;
}

/* Calls the next planner hook. If the statement is profiled, first finds or adds its row. */
pg_noinline PlannedStmt *
PlanStatement(PLANNER_PARAMS, bool is_top, planner_hook_type next)
{
	RowPlace place;
	bool is_enclosed;

	place = (RowPlace){open_record, FindCallerRow(), enclosing.row};
	is_enclosed = enclosing.row && IsEnclosedPlan(source);
	if (open_record == NULL && profile_scope == PROFILE_ALL && ProfilingIsOn() && is_top)
		return PlanTopStatement(PLANNER_ARGS, next);

	/*
	 * Without a calling row, nothing is being profiled. An inner query without tables or subqueries gets no row
	 * either, because PL/pgSQL plans each of its expressions as such a query, and then evaluates it without the
	 * executor.
	 */
	if (place.caller == NULL || (!is_enclosed && query->rtable == NIL && !query->hasSubLinks))
		return next(PLANNER_ARGS);

	/*
	 * The plan of an enclosing statement uses that statement's row, unless it runs as another role, as in REFRESH
	 * MATERIALIZED VIEW. A row has only one role, which decides who may see it.
	 */
	if (!is_enclosed)
	{
		const Row *parent = FindInnerParent(place.record, place.caller);
		Label *text = LabelInnerStatement(parent, CutStatement(source, query->stmt_location, query->stmt_len));

		place.statement = PlaceInnerStatement(place.record, parent, text, GetUserId(), 0);
	}
	else if (enclosing.row->facts.role != GetUserId())
		place.statement = PlaceInnerStatement(place.record, place.caller, enclosing.row->label, GetUserId(), 0);
	return PlanInFrame(&place, PLANNER_ARGS, next);
}
