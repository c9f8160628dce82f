/*
 * query.c
 *	  Finds the rows of a profile for a query's executor start-up, its runs and its plan nodes.
 *
 * A profile is a "record", a tree of "rows"; see record.h. To "place" a query is to find or add its rows in a record.
 * A "run" is one call of ExecutorRun or ExecutorFinish. Each row has a CallStats, which holds its times and counts.
 *
 * A function may run the same plan millions of times. So a plan remembers the rows that it had last, and when it runs
 * again under the same caller, it finds them with a few comparisons. All those executions add to the same CallStats, so
 * even a short query's nodes can reach the number of calls after which they are sampled rather than timed exactly.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "nodes/makefuncs.h"
#include "tcop/pquery.h"

#include "profile/profile.h"
#include "profile/slot.h"

/*
 * Returns the label for a plan's statement, and caches it. "parent" is NULL for a top statement. In a parallel worker
 * that label is normalized, because the worker's top statement may be an inner statement in the leader.
 */
static Label *
GetPlanText(PlanInfo *plan, const QueryDesc *desc, const Row *parent)
{
	if (plan->text == NULL)
	{
		StatementText text = CutQueryText(desc);

		if (parent)
			plan->text = RetainLabel(LabelInnerStatement(parent, text));
		else
			plan->text = RetainLabel(IsParallelWorker() ? LabelNormalized(text) : LabelStatement(text));
	}
	return plan->text;
}

/*
 * Is a query that starts while no record is open to get a record? A parallel worker keeps a record only of its part of
 * the leader's plan, and only for backends that read the leader's profile, or to report its calls of costly functions.
 */
static bool
MayBeginProfile(const QueryDesc *desc, bool is_top)
{
	if (IsParallelWorker())
		return running.frame == NULL && desc->dest->mydest == DestTupleQueue &&
			(LeaderIsPublished() || function_segment != 0);
	return profile_scope == PROFILE_ALL && is_top;
}

/*
 * Finds or adds the rows for a plan's statement and start-up, and caches them in the PlanInfo. The plan of an enclosing
 * utility statement, such as EXPLAIN, uses that statement's row, unless it runs as another role.
 */
static pg_noinline void
PlacePlan(PlanInfo *plan, const QueryDesc *desc, RowPlace *place, Oid role)
{
	bool is_enclosed = place->caller && enclosing.row && IsEnclosedPlan(desc->sourceText);
	Row *parent = place->caller && !is_enclosed ? FindInnerParent(place->record, place->caller) : place->caller;
	Label *text = is_enclosed ? enclosing.row->label : GetPlanText(plan, desc, parent);

	if (place->caller == NULL)
		*place = PlaceTopStatement(text, role, !IsParallelWorker());
	else if (is_enclosed && enclosing.row->facts.role == role)
		place->statement = enclosing.row;
	else
		place->statement = PlaceInnerStatement(place->record, parent, text, role, plan->survey.hash);
	if (RowNumber(place->statement) == TOP_ROW)
		place->record->summary.query_id = (int64) desc->plannedstmt->queryId;

	/* Keep the cache invalid until EnsureStartUp has returned, in case that fails. */
	plan->placed_in = 0;
	plan->start_up = EnsureStartUp(place->record, place->statement, plan->survey.hash);
	plan->placed_in = place->record->serial;
	plan->caller = place->caller;
	plan->statement = place->statement;
	plan->role = role;
}

/*
 * Should this execution be added to generic_runs? The planner hook subtracts one for each custom plan that it makes,
 * which leaves the executions of generic plans. But a portal's custom plan may have been made in a Bind message whose
 * record is gone, so that nothing was subtracted in this record. We recognize such a plan by the portal having the only
 * reference to it.
 */
static inline bool
MayBeGeneric(const QueryDesc *desc, const RowPlace *place)
{
	return MayHaveCustomPlan(desc->plannedstmt, desc->params) &&
		(place->caller || !ActivePortal || !ActivePortal->cplan || ActivePortal->cplan->refcount > 1);
}

bool
PlaceStartUp(const QueryDesc *desc, bool is_top, StartUp *start_up)
{
	RowPlace *place = &start_up->place;
	Oid role = GetUserId();
	PlanInfo *plan;

	place->record = open_record;
	place->caller = FindCallerRow();
	if (open_record ? place->caller == NULL : !ProfilingIsOn() || !MayBeginProfile(desc, is_top))
		return false;

	plan = start_up->plan = GetPlanInfo(desc->plannedstmt);
	if (open_record && plan->placed_in == open_record->serial && plan->caller == place->caller && plan->role == role)
		place->statement = plan->statement;
	else
		PlacePlan(plan, desc, place, role);
	start_up->row = plan->start_up;

	/* Count the execution, unless PlaceTopStatement or the enclosing utility statement has counted it already. */
	if (place->caller && place->statement != place->caller)
		place->statement->stats.loops++;
	place->statement->stats.diagnostics.generic_runs += MayBeGeneric(desc, place);
	return true;
}

void
MoveJitTime(ProfiledQuery *query, CallStats *from)
{
	int64 ns;

	if (likely(query->timed.desc->estate->es_jit == NULL) || query->placed_in != open_record->serial)
		return;
	ns = JitTimeNs(query->timed.desc->estate) - query->jit_seen_ns;
	if (ns <= 0)
		return;
	ApplyTallies(&query->timed);
	MoveSelfTime(from, &EnsureRow(open_record, query->statement, ROW_JIT, &jit_label)->stats, ns);
	query->jit_seen_ns += ns;
}

/*
 * Core loads the JIT provider when a process compiles its first expression, and includes that time in none of its JIT
 * figures. So we compile a dummy expression first, in a frame for the JIT row.
 */
void
LoadJit(const QueryDesc *desc, const RowPlace *place)
{
	static bool is_loaded;
	RowPlace within = {place->record, (Row *) running.frame->root, place->statement};
	PlanState parent = {0};
	MemoryContext caller;
	Frame *frame;

	if (is_loaded || !jit_enabled || !(desc->plannedstmt->jitFlags & PGJIT_EXPR))
		return;
	is_loaded = true;
	frame = EnterRow(&within, EnsureRow(place->record, place->statement, ROW_JIT, &jit_label), NULL, timing_mode);
	parent.state = CreateExecutorState();
	parent.state->es_jit_flags = PGJIT_PERFORM | PGJIT_EXPR;
	caller = MemoryContextSwitchTo(parent.state->es_query_cxt);
	ExecInitExpr((Expr *) makeBoolConst(true, false), &parent);
	MemoryContextSwitchTo(caller);
	FreeExecutorState(parent.state);
	LeaveFrame(frame);
}

void
SaveQueryPlace(ProfiledQuery *query, const StartUp *start_up)
{
	const RowPlace *place = &start_up->place;
	bool has_own_row = place->statement != place->record->overflow;

	query->text = RetainLabel(has_own_row ? place->statement->label : &no_text_label);
	query->role = has_own_row ? place->statement->facts.role : GetUserId();
	query->plan = start_up->plan;
	query->placed_in = place->record->serial;
	query->caller = place->caller;
	query->statement = place->statement;

	/*
	 * Move the time of code generation from the start-up row to the JIT row. RunSlowPath first brings the start-up's
	 * self time up to date.
	 */
	if (unlikely(query->timed.desc->estate->es_jit))
	{
		RunSlowPath();
		MoveJitTime(query, &start_up->row->stats);
	}
	if (RowNumber(place->statement) != TOP_ROW)
		return;
	SetRecordRef(&query->own_record, place->record);

	/* If rules have made more plans of this statement, let PlaceTopStatement continue this record for them. */
	if (!(client.query == query->timed.desc && client.has_more_plans))
		StopExpecting(place->record);
}

/*
 * Places a query again for a run. A cursor may be fetched from by another statement or function than the one that
 * opened it, and then goes under that caller. If no record is open, the query continues its own record, or gets a new
 * one. Returns false if the run is not to be profiled.
 */
static pg_noinline bool
PlaceAgain(ProfiledQuery *query, RowPlace *place)
{
	if (place->caller)
		place->statement =
			PlaceInnerStatement(place->record, place->caller, query->text, query->role, query->plan->survey.hash);
	else if (query->own_record)
		*place = (RowPlace){query->own_record, NULL, query->own_record->rows[TOP_ROW]};
	else if (profile_scope == PROFILE_ALL)
	{
		*place = PlaceTopStatement(query->text, query->role, false);
		SetRecordRef(&query->own_record, place->record);
		StopExpecting(place->record);
	}
	else
		return false;

	query->caller = place->caller;
	if (query->placed_in == place->record->serial && query->statement == place->statement)
		return true;
	EnsureStartUp(place->record, place->statement, query->plan->survey.hash);
	place->statement->stats.loops = Max(place->statement->stats.loops, 1);
	query->placed_in = place->record->serial;
	query->statement = place->statement;
	query->has_stats = false;
	return true;
}

/*
 * Finds or adds a node's row, caches it in the NodeInfo, and returns its CallStats. A node that cannot have a row gets
 * a private CallStats, whose time is charged to the nearest row above it, or to the overflow row that stands for all
 * the rows that a full record has refused.
 */
static pg_noinline CallStats *
FindNodeStats(ProfiledQuery *query, Record *record, TimedNode *timed)
{
	const CallStats *above = timed->parent ? timed->parent->stats : &query->statement->stats;
	NodeInfo *info = GetNodeInfo(query->plan, timed->node->plan);
	Row *row;

	if (above->charged_to || info == NULL)
		return UsePrivateStats(
			&query->timed, &timed->private_stats, above->charged_to ? above->charged_to : (CallStats *) above);
	row = FindRow(record, (const Row *) above, info->key);
	if (row == NULL)
		row = AddNodeRow(record, (const Row *) above, info, query->plan, timed);
	if (row == record->overflow)
		return UsePrivateStats(&query->timed, &timed->private_stats, &row->stats);

	info->placed_in = record->serial;
	info->statement = query->statement;
	info->row = row;
	return &row->stats;
}

/* Gives all nodes their rows before the run, so that nodes which never run are shown too, and in EXPLAIN's order. */
static inline void
AssignNodeStats(ProfiledQuery *query, Record *record)
{
	for (TimedNode *timed = query->timed.first; timed; timed = timed->next)
	{
		const NodeInfo *info = FindNodeInfo(query->plan, timed->node->plan);

		if (info && info->placed_in == record->serial && info->statement == query->statement)
			timed->stats = &info->row->stats;
		else
			timed->stats = FindNodeStats(query, record, timed);
	}
	query->has_stats = true;
}

Row *
PlaceRun(ProfiledQuery *query, bool at_finish, RowPlace *place)
{
	Label *delivery;
	Row *root;

	Assert(query->timed.by_id != NULL);
	*place = (RowPlace){open_record, FindCallerRow(), query->statement};
	if (open_record ? place->caller == NULL : !ProfilingIsOn())
		return NULL;
	if (!(open_record && open_record->serial == query->placed_in && place->caller == query->caller) &&
		!PlaceAgain(query, place))
		return NULL;

	place->record->ran_plan |= place->caller == NULL || query->own_record == place->record ||
		RowNumber(enclosing.source ? enclosing.row : NULL) == TOP_ROW;
	if (!query->has_stats)
	{
		AssignNodeStats(query, place->record);
		HookCostlyFunctions(query, place->record);
	}
	query->timed.statement = at_finish ? NULL : &place->statement->stats;
	delivery = at_finish ? NULL : DeliveryLabel(query->timed.desc);
	root = delivery ? EnsureRow(place->record, place->statement, ROW_OTHER, delivery) : place->statement;

	/*
	 * The overflow row must not be the root of the run. It would be the caller of the top node, and anything below that
	 * node may be charged to the overflow row too, so the callers would form a cycle.
	 */
	return root == place->record->overflow ? place->statement : root;
}

CallStats *
UsePrivateQueryStats(ProfiledQuery *query)
{
	CallStats *caller = GetInnermostStats();
	CallStats *charged_to = caller->row == NO_ROW ? NULL : caller->charged_to ? caller->charged_to : caller;

	query->timed.statement = NULL;
	if (query->placed_in == 0 && query->has_stats && charged_to == NULL && query->private_root->charged_to == NULL)
		return query->private_root;

	query->has_stats = false;
	query->placed_in = 0;
	UsePrivateStats(&query->timed, &query->private_root, charged_to);
	for (TimedNode *timed = query->timed.first; timed; timed = timed->next)
		timed->stats = UsePrivateStats(&query->timed, &timed->private_stats, charged_to);
	query->has_stats = true;
	return query->private_root;
}
