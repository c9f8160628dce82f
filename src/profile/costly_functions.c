/*
 * costly_functions.c
 *	  Shows the time of a costly function in a statement's profile, as a row under the plan node that calls it.
 *
 * A profile is a "record", a tree with a "row" for each thing that took time; see record.h.
 *
 * We learn of the calls of procedural functions, but not of those in C. So "Seq Scan on places 99%" would not
 * tell reading the table from a slow filter. Core evaluates an expression as an array of steps, and a step that calls a
 * function has that function's address. To "hook" the step, we replace the address with a shim, CallCostlyFunction. The
 * steps belong to one execution of the plan, so nothing has to be undone. The function's FmgrInfo is left as it is.
 *
 * Timing a call takes about as long as a cheap built-in function itself. So only a "costly" function is hooked: one
 * that is written in C and loaded from a library, or a built-in one that is declared to be expensive.
 *
 * SearchNode says which of a node's expressions are searched. Even in those, two kinds of call bypass the shim, and the
 * output then has a note on their node. An expression that JIT has compiled has the function's address in its code. And
 * a HashAggregate that spills builds new steps for its aggregates' arguments, at a point where core has no hook.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "executor/execExpr.h"
#include "executor/nodeAgg.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "profile/profile.h"

/*
 * The lowest procost at which a function is costly. A function in a library often just has the default of 1, however
 * slow it is, so 1 counts as costly there. Of the built-in functions, most have 1 and to_tsvector has 100.
 */
#define MIN_LIBRARY_COST 1
#define MIN_BUILT_IN_COST 10

/*
 * A timed call normally gets a Frame, an entry on the stack of things being timed (timing/state.h). But a library may
 * have functions that take a few nanoseconds, such as the comparisons of a data type, and a frame for each call would
 * double the time of a scan. So a function gets a "quick call", without a frame, if its time is being estimated from
 * samples and its calls have taken less than QUICK_NS on average. The steps that qualify are cached in quick_calls.
 */
#define QUICK_NS 500
#define QUICK_CALLS 64

typedef struct QuickCall
{
	FunctionCallInfo step; /* the fcinfo of the expression step, which identifies it within one ExecutorRun */
	uint64 run_number;	   /* the TimedQuery.run_number of that run */
	CallStats *stats;	   /* of the function's row; valid only during that run */
} QuickCall;

static QuickCall quick_calls[QUICK_CALLS];

/* The costly calls that a search of one node's expressions has found. */
typedef struct CostlyCalls
{
	List *steps;	  /* of ExprEvalStep; only those that are interpreted */
	bool is_compiled; /* some were in expressions that JIT has compiled */
	bool may_rebuild; /* some were in the arguments of a HashAggregate's aggregates */
} CostlyCalls;

static bool
IsCostly(Oid function)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	const FormData_pg_proc *form = tuple ? (Form_pg_proc) GETSTRUCT(tuple) : NULL;
	bool is_costly = form &&
		((form->prolang == ClanguageId && form->procost >= MIN_LIBRARY_COST) ||
			(form->prolang == INTERNALlanguageId && form->procost >= MIN_BUILT_IN_COST));

	if (tuple)
		ReleaseSysCache(tuple);
	return is_costly;
}

/* Adds the costly calls of an expression, which may be NULL. Returns whether it has any. */
static bool
SearchExpression(CostlyCalls *calls, ExprState *expression)
{
	bool has_any = false;

	for (int i = 0; expression && i < expression->steps_len; i++)
	{
		ExprEvalStep *step = &expression->steps[i];
		ExprEvalOp operation = ExecEvalStepOp(expression, step);

		/* The steps for a function or an operator are a range of the enum, which has grown between versions. */
		if (operation < EEOP_FUNCEXPR || operation > EEOP_FUNCEXPR_STRICT_FUSAGE ||
			!IsCostly(step->d.func.finfo->fn_oid))
			continue;
		has_any = true;
		if (expression->flags & EEO_FLAG_INTERPRETER_INITIALIZED)
			calls->steps = lappend(calls->steps, step);
		else
			calls->is_compiled = true;
	}
	return has_any;
}

static void
SearchExpressions(CostlyCalls *calls, const List *expressions)
{
	const ListCell *lc;

	foreach (lc, expressions)
		SearchExpression(calls, lfirst(lc));
}

/* Each phase of an Aggregate has one expression, which evaluates the arguments and filters of all its aggregates. */
static void
SearchAggregates(CostlyCalls *calls, const AggState *node)
{
	bool hashes = node->aggstrategy == AGG_HASHED || node->aggstrategy == AGG_MIXED;

	for (int i = 0; i < node->numphases; i++)
		if (SearchExpression(calls, node->phases[i].evaltrans))
			calls->may_rebuild = hashes;
}

static void
SearchWindowFunctions(CostlyCalls *calls, const WindowAggState *node)
{
	const ListCell *lc;

	foreach (lc, node->funcs)
	{
		const WindowFuncExprState *function = lfirst(lc);

		SearchExpressions(calls, function->args);
		SearchExpression(calls, function->aggfilter);
	}
}

/* An output of a ProjectSet is either an expression, or a function that returns a set, whose arguments are searched. */
static void
SearchSetOutputs(CostlyCalls *calls, const ProjectSetState *node)
{
	for (int i = 0; i < node->nelems; i++)
	{
		if (IsA(node->elems[i], SetExprState))
			SearchExpressions(calls, ((const SetExprState *) node->elems[i])->args);
		else
			SearchExpression(calls, (ExprState *) node->elems[i]);
	}
}

/* Searches a node's filters, its outputs and its aggregates' arguments. */
static CostlyCalls
SearchNode(const PlanState *node)
{
	CostlyCalls calls = {NIL};

	SearchExpression(&calls, node->qual);
	switch (nodeTag(node))
	{
		case T_NestLoopState:
		case T_MergeJoinState:
		case T_HashJoinState:
			SearchExpression(&calls, ((const JoinState *) node)->joinqual);
			break;
		case T_IndexScanState:
			SearchExpression(&calls, ((const IndexScanState *) node)->indexqualorig);
			SearchExpressions(&calls, ((const IndexScanState *) node)->indexorderbyorig);
			break;
		case T_BitmapHeapScanState:
			SearchExpression(&calls, ((const BitmapHeapScanState *) node)->bitmapqualorig);
			break;
		case T_ResultState:
			SearchExpression(&calls, ((const ResultState *) node)->resconstantqual);
			break;
		case T_AggState:
			SearchAggregates(&calls, (const AggState *) node);
			break;
		case T_WindowAggState:
			SearchWindowFunctions(&calls, (const WindowAggState *) node);
			break;
		case T_ProjectSetState:
			SearchSetOutputs(&calls, (const ProjectSetState *) node);
			break;
		default:
			break;
	}
	SearchExpression(&calls, node->ps_ProjInfo ? &node->ps_ProjInfo->pi_state : NULL);
	return calls;
}

/*
 * Finds a function's row under a node's row, or adds it unless "name" is NULL. The row has no role of its own, because
 * the function is called by whoever runs the node.
 */
static inline Row *
EnsureRowNamed(Record *record, const Row *node, Oid function, const char *name)
{
	return EnsureRowOfRole(record, node, MixKey(T_FuncExpr, function), ROW_FUNCTION, InvalidOid, name);
}

Row *
FindCostlyFunctionRow(Record *record, const Row *node, Oid function)
{
	return node ? EnsureRowNamed(record, node, function, NULL) : NULL;
}

/*
 * Adds a function's row, which is shown only if the function is called. This is not left to the first call, where
 * reading the name from the catalog could add to the buffers that EXPLAIN and pg_stat_statements count.
 */
static void
AddFunctionRow(Record *record, const Row *node, Oid function)
{
	char *name = FindCostlyFunctionRow(record, node, function) ? NULL : get_func_name(function);
	Row *row;

	if (name == NULL)
		return;
	row = EnsureRowNamed(record, node, function, name);
	if (row != record->overflow)
		row->facts.is_optional = true;
	pfree(name);
}

static inline QuickCall *
FindQuickCall(FunctionCallInfo fcinfo)
{
	return &quick_calls[MixKey((uintptr_t) fcinfo, 0) % QUICK_CALLS];
}

/*
 * Calls the function in a frame for its row, if it has one, and enters the step in quick_calls if it qualifies. After
 * an error, the frame is closed together with those of the query.
 */
static pg_noinline Datum
CallInFrame(FunctionCallInfo fcinfo)
{
	RowPlace place = {open_record, FindCallerRow(), NULL};
	Row *row = FindCostlyFunctionRow(place.record, place.caller, fcinfo->flinfo->fn_oid);
	Frame *frame = row ? EnterCountedCall(&place, row) : NULL;
	Datum result;

	if (frame && frame->is_hot && frame->outer->query && row->stats.total_ns < QUICK_NS * row->stats.loops)
		*FindQuickCall(fcinfo) = (QuickCall){fcinfo, frame->outer->query->run_number, &row->stats};
	result = FunctionCallInvoke(fcinfo);
	if (frame)
		LeaveFrame(frame);
	return result;
}

/*
 * The shim. Makes a quick call if the step is in quick_calls, and otherwise uses CallInFrame. If a sample arrives
 * during a quick call, the step is removed from quick_calls, so that its next call checks the average time again.
 */
static Datum
CallCostlyFunction(PG_FUNCTION_ARGS)
{
	QuickCall *quick = FindQuickCall(fcinfo);
	CallStats *stats = quick->stats;
	Frame *frame = running.frame;
	Datum result;

	/* hot_key is 0 if no frame is open, if sampling is off, or if a sample from before this call must be collected. */
	if (quick->step != fcinfo || LOAD(my_position->hot_key) == 0 || frame->query == NULL ||
		frame->query->run_number != quick->run_number || !stats->is_hot || !running.owner->is_estimated)
		return CallInFrame(fcinfo);
	stats->loops++;
	frame->quick_call = stats;
	result = FunctionCallInvoke(fcinfo);
	if (unlikely(LOAD(my_position->hot_key) == 0))
	{
		quick->step = NULL;
		CollectForQuickCall();
	}
	frame->quick_call = NULL;
	return result;
}

/* Hooks the costly calls of a node that has a row. Returns true if the node has any, even if all are compiled. */
static pg_noinline bool
HookNode(Record *record, const PlanState *node, Row *row)
{
	CostlyCalls calls = SearchNode(node);
	bool has_any = calls.steps != NIL || calls.is_compiled;
	const ListCell *lc;

	foreach (lc, calls.steps)
	{
		ExprEvalStep *step = lfirst(lc);

		AddFunctionRow(record, row, step->d.func.finfo->fn_oid);

		/* Any other address is our shim, from an earlier run, or another module's. */
		if (step->d.func.fn_addr == step->d.func.finfo->fn_addr)
			step->d.func.fn_addr = CallCostlyFunction;
	}
	list_free(calls.steps);
	row->facts.jit_hides_functions |= calls.is_compiled;
	row->facts.spill_hides_functions |= calls.may_rebuild;
	return has_any;
}

void
HookCostlyFunctions(const ProfiledQuery *query, Record *record)
{
	for (const TimedNode *timed = query->timed.first; timed; timed = timed->next)
	{
		NodeInfo *info = FindNodeInfo(query->plan, timed->node->plan);

		if (info && !info->lacks_costly_functions && !timed->stats->charged_to)
			info->lacks_costly_functions = !HookNode(record, timed->node, (Row *) timed->stats);
	}
}

List *
ListHookedFunctions(const PlanState *node)
{
	CostlyCalls calls = SearchNode(node);
	List *functions = NIL;
	const ListCell *lc;

	foreach (lc, calls.steps)
		functions = list_append_unique_oid(functions, ((ExprEvalStep *) lfirst(lc))->d.func.finfo->fn_oid);
	list_free(calls.steps);
	return functions;
}
