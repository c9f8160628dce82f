/*
 * executor.c
 *	  What the executor hooks do for a query that may be timed or profiled.
 *
 * A "run" is one call of ExecutorRun or ExecutorFinish. A query may have many runs (a cursor), may run inside another
 * query (in a function), and may never finish (after an error). So all our state for a query is in a ProfiledQuery,
 * which lasts as long as the query's memory context. Each run enters a "frame", which is one level of our stack of
 * things being timed, and the frame points to the query only until that run ends.
 *
 * A "record" is the profile of one top-level statement, and is a tree of "rows" for inner statements, plan nodes and
 * so on. A query that is profiled has its rows either in the record that is open already, or in a record of its own. A
 * query that is only timed, as for auto_explain, has a ProfiledQuery too, but no rows.
 *
 * What stays on the C stack during a run limits how deep functions can recurse. So the work before and after a run is
 * in functions that are not inlined, and most inner queries get no PG_TRY. The exported functions are declared in
 * hooks.h.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "utils/memutils.h"

#include "history/backend.h"
#include "hooks/hooks.h"
#include "profile/slot.h"

QueryStats query_stats;
int followed_queries;

/*
 * ProfiledQuery structs are allocated in TopMemoryContext, and a few are kept for reuse. In the query's own memory
 * context, the struct would often make a short query get a further block from malloc.
 */
#define MAX_SPARE_QUERIES 4
static ProfiledQuery *spare_queries[MAX_SPARE_QUERIES];
static int spare_count;

/* Releases a ProfiledQuery. This is a reset callback of the query's memory context, so it also runs in an abort. */
static void
ForgetQuery(void *argument)
{
	ProfiledQuery *query = argument;

	Assert(followed_queries > 0);
	followed_queries--;
	AbandonFramesOfQuery(&query->timed);
	ReleaseLabel(query->text);
	if (query->own_record)
	{
		EndQueryRecord(query->own_record, false);
		SetRecordRef(&query->own_record, NULL);
	}
	if (spare_count < MAX_SPARE_QUERIES)
		spare_queries[spare_count++] = query;
	else
		pfree(query);
}

/* Returns the ProfiledQuery of a started query, or NULL if it has none. */
static inline ProfiledQuery *
FindQuery(const QueryDesc *desc)
{
	return FindResetCallback(desc->estate->es_query_cxt, ForgetQuery);
}

bool
IsTimedByUs(const QueryDesc *desc)
{
	const ProfiledQuery *query = followed_queries > 0 ? FindQuery(desc) : NULL;

	return query && query->timed.mode != MODE_OFF;
}

/*
 * Gives a started query its ProfiledQuery. If pg_tsc_instr.mode is "off", the struct serves only to pass that mode on
 * to parallel workers.
 */
static ProfiledQuery *
FollowQuery(QueryDesc *desc, bool is_profiled, bool is_explained)
{
	MemoryContext context = desc->estate->es_query_cxt;
	ProfiledQuery *query =
		spare_count > 0 ? spare_queries[--spare_count] : MemoryContextAlloc(TopMemoryContext, sizeof(*query));

	ZeroWords(query, offsetof(ProfiledQuery, on_free));
	InitTimedQuery(&query->timed, desc, timing_mode, is_profiled);
	query->timed.is_explained = is_explained;
	if (unlikely(IsParallelWorker()))
		FollowLeader(&query->timed);
	query->on_free.func = ForgetQuery;
	query->on_free.arg = query;
	MemoryContextRegisterResetCallback(context, &query->on_free);
	followed_queries++;
	return query;
}

/* Is this the plan of an EXPLAIN ANALYZE that prints times, and not that of a statement inside that plan? */
static inline bool
IsExplained(const QueryDesc *desc)
{
	return enclosing.explains_times && IsEnclosedPlan(desc->sourceText);
}

/*
 * Is this a lookup of one row by an index, which core can time more cheaply than we can? Core reads its clock only four
 * times for such a plan. Unless that clock is slow, the four reads cost less than replacing the node's ExecProcNode
 * with our wrapper.
 */
static inline bool
IsBestLeftToCore(const QueryDesc *desc)
{
	const PlannedStmt *stmt = desc->plannedstmt;

	return (IsA(stmt->planTree, IndexScan) || IsA(stmt->planTree, IndexOnlyScan)) && stmt->planTree->plan_rows <= 1 &&
		stmt->subplans == NIL && timing_mode == MODE_AUTO && !IsExplained(desc) &&
		(CoreUsesCounter() || !IsSlowClock(MODE_SYSTEM));
}

/* Call this after the other ExecutorStart hooks, because auto_explain asks for instrumentation in its hook. */
pg_noinline void
NoteInstrumentedQuery(QueryDesc *desc, int eflags)
{
	if (desc->estate->es_instrument && !(eflags & EXEC_FLAG_EXPLAIN_ONLY) && !IsBestLeftToCore(desc) &&
		(timing_mode != MODE_OFF || desc->plannedstmt->parallelModeNeeded || IsParallelWorker()))
		FollowQuery(desc, false, IsExplained(desc));
}

/* Starts a profiled query, within a frame for its "Start-up" row. */
static inline void
StartInFrame(const StartUp *start_up, QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	bool is_explained = IsExplained(desc);
	Frame *frame = EnterRow(&start_up->place, start_up->row, NULL, timing_mode);

	/* Parallel workers send their times to the leader only if the query asks core for instrumentation. */
	if (unlikely(desc->plannedstmt->parallelModeNeeded))
		desc->instrument_options |= INSTRUMENT_TIMER;
	if (unlikely(desc->plannedstmt->jitFlags))
		LoadJit(desc, &start_up->place);
	next(desc, eflags);
	SaveQueryPlace(FollowQuery(desc, true, is_explained), start_up);
	LeaveFrame(frame);
}

/* Calls StartInFrame when no record is open yet. The frame then opens one, which must be closed after an error. */
static pg_noinline void
StartTopStatement(const StartUp *start_up, QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	CLOSING_FRAMES_ON_ERROR(StartInFrame(start_up, desc, eflags, next));
}

/* Calls the next ExecutorStart hook, and decides whether the query is profiled, only timed, or neither. */
pg_noinline void
StartQuery(QueryDesc *desc, int eflags, bool is_top, ExecutorStart_hook_type next)
{
	StartUp start_up;

	if (is_top && running.frame == NULL && enclosing.source == NULL)
		ProfileExecutionBegan(true);
	if ((eflags & EXEC_FLAG_EXPLAIN_ONLY) || !PlaceStartUp(desc, is_top, &start_up))
	{
		next(desc, eflags);
		NoteInstrumentedQuery(desc, eflags);
	}
	else if (open_record)
		StartInFrame(&start_up, desc, eflags, next);
	else
		StartTopStatement(&start_up, desc, eflags, next);
}

/*
 * Enters the frame for a run. at_finish says that the run is ExecutorFinish. Returns NULL if the run is neither
 * profiled nor instrumented, which can happen to a cursor that was profiled when it was opened.
 */
static pg_noinline Frame *
BeginRun(ProfiledQuery *query, bool at_finish)
{
	TimedQuery *timed = &query->timed;
	CallStats *root;
	RowPlace place;
	Row *row;
	Frame *frame;

	if (timed->by_id == NULL)
		AttachNodes(timed);
	if (query->text && (row = PlaceRun(query, at_finish, &place)) != NULL)
	{
		frame = EnterRow(&place, row, timed, timed->mode);
		if (unlikely(timed->desc->estate->es_opened_result_relations != NIL))
		{
			HookTriggers(query);
			HookIndexesOfPlan(timed->desc);
		}
		return frame;
	}
	if (timed->options == 0)
	{
		HistoryKeepTimeWithPlan(timed->desc);
		return NULL;
	}
	root = timed->is_timed ? UsePrivateQueryStats(query) : GetInnermostStats();
	return EnterFrame(root, GetInnermostStats(), timed, timed->mode);
}

/* Leaves the frame that BeginRun returned, if any. "count" is the limit on rows that ExecutorRun got, or 0 for none. */
static pg_noinline void
EndRun(ProfiledQuery *query, Frame *frame, uint64 count)
{
	if (frame == NULL)
		return;
	if (query->timed.statement)
		query->statement->facts.may_be_cut = count > 0 && query->timed.desc->estate->es_processed >= count;
	if (unlikely(MayFireTriggers(query)) && running.frame == frame)
		NoticeTriggers(query);
	LeaveFrame(frame);
}

static inline void
RunInFrame(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	Frame *frame = BeginRun(query, false);

	next(EXECUTOR_RUN_ARGS);
	EndRun(query, frame, count);
}

/*
 * Runs a parallel worker's part of its leader's plan. The leader gets the workers' times only when all workers have
 * ended. Until then, a backend that reads the leader's profile finds them in each worker's slot of shared memory, so
 * the worker publishes its final times there.
 */
static void
RunAsWorker(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	Frame *frame = BeginRun(query, false);

	next(EXECUTOR_RUN_ARGS);
	if (open_record)
	{
		RunSlowPath();
		RepublishRecord();
	}
	EndRun(query, frame, count);
	ReportToLeader(&query->timed);
	ReportFunctionsToLeader(query);
}

/*
 * Runs a parallel plan in its leader. Passes the query's mode to the workers, and publishes which statement they work
 * for, so that readers of our profile can add the workers' times. In mode "off" we do not time the plan, but still
 * pass the mode on: the workers must not time it either, even if the setting has changed since the query started.
 */
static pg_noinline void
RunAsLeader(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	Frame *frame = query->timed.mode == MODE_OFF ? NULL : BeginRun(query, false);
	WorkerSetup setup = PassModeToWorkers(&query->timed);
	bool is_profiled =
		open_record && query->placed_in == open_record->serial && query->statement != open_record->overflow;
	Record *record = open_record;
	dsm_segment *reports = is_profiled ? AskForFunctionReports(query) : NULL;
	PublishedRun earlier = PublishParallelRun(is_profiled ? RowNumber(query->statement) : NO_ROW);

	PG_TRY();
	{
		next(EXECUTOR_RUN_ARGS);
	}
	PG_FINALLY();
	{
		RestoreParallelRun(earlier);
	}
	PG_END_TRY();
	EndRun(query, frame, count);
	CollectWorkerReports(&query->timed, setup);
	if (reports)
		CollectFunctionReports(query, record, reports);
}

/* Is the client waiting for this very query: for its own statement's plan, or for the cursor that it fetches from? */
static inline bool
IsClientsQuery(const ProfiledQuery *query)
{
	return client.is_in_hook && running.frame == NULL &&
		(client.query == query->timed.desc || client.utility == T_FetchStmt);
}

/*
 * Ends query->own_record, because the query has no more work to do. If the client is waiting for the query, the record
 * is held back from the log, so that the time of sending and committing can still be added. If IsExpected is true,
 * rules have made further plans of the statement which will continue the record, so it is neither ended nor held yet.
 */
static void
EndOwnRecord(const ProfiledQuery *query)
{
	if (IsClientsQuery(query) && !IsExpected(query->own_record))
		HoldClientsRecord(query->own_record);
	EndQueryRecord(query->own_record, true);
	LogEndedRecords();
}

/*
 * After ExecutorRun: has a SELECT returned its last row, with no work left for ExecutorFinish? We then end its record
 * at once. Over the extended protocol, ExecutorFinish may not come until the client has sent something else.
 */
static bool
HasNothingLeft(const QueryDesc *desc, ScanDirection direction, uint64 count)
{
	return desc->operation == CMD_SELECT && desc->estate->es_auxmodifytables == NIL &&
		ScanDirectionIsForward(direction) && (count == 0 || desc->estate->es_processed < count);
}

/* Runs a plan as a parallel leader, as a parallel worker, or as neither. */
static void
RunAnyPlan(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	if (unlikely(query->timed.is_parallel))
		RunAsLeader(query, EXECUTOR_RUN_ARGS, next);
	else if (unlikely(queryDesc->dest->mydest == DestTupleQueue))
		RunAsWorker(query, EXECUTOR_RUN_ARGS, next);
	else
		RunInFrame(query, EXECUTOR_RUN_ARGS, next);
}

/*
 * Runs a plan, and closes its frames after an error. Then ends the query's own record if the query is done. After a
 * FETCH that leaves rows in the cursor, holds that record instead, so that it gets the time of sending the rows.
 */
static pg_noinline void
RunWithCatch(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	CLOSING_FRAMES_ON_ERROR(RunAnyPlan(query, EXECUTOR_RUN_ARGS, next));
	if (query->own_record && HasNothingLeft(queryDesc, direction, count))
		EndOwnRecord(query);
	else if (query->own_record && client.utility == T_FetchStmt && IsClientsQuery(query))
		HoldClientsRecord(query->own_record);
}

/*
 * Must this run go through RunWithCatch or FinishWithCatch? A PG_TRY is needed if the run's frame is the outermost or
 * may open a record. Also, only RunWithCatch deals with a query's own record and with parallel plans.
 */
static inline bool
NeedsCatch(const ProfiledQuery *query)
{
	return running.frame == NULL || (query->text && open_record == NULL) || query->own_record ||
		query->timed.is_parallel;
}

/* Calls the next ExecutorRun hook, within a frame if the query is timed or profiled. */
pg_noinline void
RunQuery(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	ProfiledQuery *query = FindQuery(queryDesc);

	if (query == NULL || (query->timed.mode == MODE_OFF && !query->timed.is_parallel))
		next(EXECUTOR_RUN_ARGS);
	else if (NeedsCatch(query))
		RunWithCatch(query, EXECUTOR_RUN_ARGS, next);
	else
		RunInFrame(query, EXECUTOR_RUN_ARGS, next);
}

static inline void
FinishInFrame(ProfiledQuery *query, ExecutorFinish_hook_type next)
{
	Frame *frame = BeginRun(query, true);

	next(query->timed.desc);
	EndRun(query, frame, 0);
}

static pg_noinline void
FinishWithCatch(ProfiledQuery *query, ExecutorFinish_hook_type next)
{
	CLOSING_FRAMES_ON_ERROR(FinishInFrame(query, next));
}

/* Counts a finished query in query_stats, and notes there how it was timed, for pg_tsc_status(). */
static inline void
CountQuery(const TimedQuery *query)
{
	const char *why_exact = ModeSamples(query->mode) ? query->why_exact : NULL;
	bool is_sampled = query->is_estimated || (query->mode == MODE_SAMPLED && why_exact == NULL);

	query_stats =
		(QueryStats){query_stats.count + 1, is_sampled ? MODE_SAMPLED : query->clock, query->samples, why_exact};
}

/* Sends any message that a finished query's times are unreliable or estimated, and ends the query's own record. */
static pg_noinline void
ReportOnQuery(const ProfiledQuery *query)
{
	const TimedQuery *timed = &query->timed;

	if (timed->is_unreliable)
		ReportUnreliableQuery(timed);
	if (timed->is_explained && timed->is_estimated && !IsParallelWorker())
		ReportEstimates(timed);
	if (query->own_record)
		EndOwnRecord(query);
}

/* Calls the next ExecutorFinish hook, within a frame if that has work to do. Then counts and reports the query. */
pg_noinline void
FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next)
{
	ProfiledQuery *query = FindQuery(desc);
	const TimedQuery *timed = query && query->timed.mode != MODE_OFF ? &query->timed : NULL;

	/*
	 * Only writable CTEs and AFTER triggers have work left. A foreign key's queries have EXEC_FLAG_SKIP_TRIGGERS, and
	 * leave their AFTER triggers to the outer query.
	 */
	if (timed == NULL ||
		(desc->estate->es_auxmodifytables == NIL &&
			(!HasTriggers(query) || (desc->estate->es_top_eflags & EXEC_FLAG_SKIP_TRIGGERS))))
		next(desc);
	else if (NeedsCatch(query))
		FinishWithCatch(query, next);
	else
		FinishInFrame(query, next);
	if (timed == NULL || !timed->is_timed || !timed->has_run)
		return;

	if (!timed->reads_profiles)
		CountQuery(timed);
	if (timed->is_unreliable || timed->is_explained || query->own_record)
		ReportOnQuery(query);
}

/* Calls the next ExecutorEnd hook. Any plan that is logged meanwhile gets a note that its times are estimates. */
static pg_noinline void
EndWithNote(const TimedQuery *query, ExecutorEnd_hook_type next)
{
	EstimateNote note = MakeEstimateNote(query);
	ErrorContextCallback context = {error_context_stack, AddEstimateNote, &note};

	error_context_stack = &context;
	next(query->desc);
	error_context_stack = context.previous;
}

/*
 * Calls the next ExecutorEnd hook. A module such as auto_explain logs the plan in its own hook. If that module was
 * loaded before us, its hook runs within this function, so we can add our note about estimates to its message.
 */
pg_noinline void
EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next)
{
	const ProfiledQuery *query = FindQuery(desc);

	if (query && query->timed.is_estimated && (query->timed.options & INSTRUMENT_TIMER))
		EndWithNote(&query->timed, next);
	else
		next(desc);
}
