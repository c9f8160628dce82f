/*
 * executor.c
 *	  Starts, runs, finishes and ends a query.
 *
 * A query may run many times (a cursor), inside another (a function), or never
 * finish (an error). So all state belongs to the query, and a frame points at it
 * only for the length of one run. What stays on the C stack while a query runs
 * limits how deep functions recurse, so the work before and after is out of line.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "utils/memutils.h"

#include "hooks/hooks.h"
#include "profile/profile.h"
#include "profile/slot.h"
#include "timing/timing.h"

QueryStats query_stats;
int followed_queries;

/* In the query's own memory, our state would cost many a short one a further block from malloc. */
#define MAX_SPARE_QUERIES 4
static ProfiledQuery *spare_queries[MAX_SPARE_QUERIES];
static int spare_count;

/* Runs when the query's memory goes, also after an error or in an abort. */
static void
ForgetQuery(void *argument)
{
	ProfiledQuery *query = argument;

	followed_queries--;
	AbandonFramesOfQuery(&query->timed);
	ReleaseLabel(query->text);
	if (query->own_record)
	{
		EndStatement(query->own_record, false);
		HoldRecord(&query->own_record, NULL);
	}
	if (spare_count < MAX_SPARE_QUERIES)
		spare_queries[spare_count++] = query;
	else
		pfree(query);
}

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

/* In mode "off" it is needed only to pass that on to workers. */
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

static inline bool
IsExplained(const QueryDesc *desc)
{
	return enclosing.explains_times && IsEnclosedPlan(desc->sourceText);
}

/* Where core's clock is quick, its four reads for a lookup cost less than our taking over. */
static inline bool
IsBestLeftToCore(const QueryDesc *desc)
{
	const PlannedStmt *stmt = desc->plannedstmt;

	return (IsA(stmt->planTree, IndexScan) || IsA(stmt->planTree, IndexOnlyScan)) && stmt->planTree->plan_rows <= 1 &&
		stmt->subplans == NIL && timing_mode == MODE_AUTO && !IsExplained(desc) &&
		(CoreUsesCounter() || !IsSlowClock(MODE_SYSTEM));
}

/* For a query that is not profiled. Looks at the options after the other hooks, because auto_explain adds to them. */
pg_noinline void
NoteInstrumentedQuery(QueryDesc *desc, int eflags)
{
	if (desc->estate->es_instrument && !(eflags & EXEC_FLAG_EXPLAIN_ONLY) && !IsBestLeftToCore(desc) &&
		(timing_mode != MODE_OFF || desc->plannedstmt->parallelModeNeeded || IsParallelWorker()))
		FollowQuery(desc, false, IsExplained(desc));
}

/* Workers hand their figures back only in a query that asks for them. */
static inline void
StartInPlace(const StartUp *start_up, QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	bool is_explained = IsExplained(desc);
	Frame *frame = EnterRow(&start_up->place, start_up->row, NULL, timing_mode);

	if (unlikely(desc->plannedstmt->parallelModeNeeded))
		desc->instrument_options |= INSTRUMENT_TIMER;
	if (unlikely(desc->plannedstmt->jitFlags))
		LoadJit(desc, &start_up->place);
	next(desc, eflags);
	KeepPlace(FollowQuery(desc, true, is_explained), start_up);
	LeaveFrame(frame);
}

static pg_noinline void
StartTopStatement(const StartUp *start_up, QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	CLOSING_FRAMES_ON_ERROR(StartInPlace(start_up, desc, eflags, next));
}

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
		StartInPlace(&start_up, desc, eflags, next);
	else
		StartTopStatement(&start_up, desc, eflags, next);
}

/* Returns NULL if the run is neither profiled nor instrumented, as a cursor's may cease to be. */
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
			HookTriggers(query);
		return frame;
	}
	if (timed->options == 0)
		return NULL;
	root = timed->is_timed ? UsePrivateQueryStats(query) : GetInnermostStats();
	return EnterFrame(root, GetInnermostStats(), timed, timed->mode);
}

/* Takes the most rows that the run was to return, or 0. */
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

/* The leader gets a worker's figures only when all have ended. Until then, its watchers find them in the worker's slot.
 */
static void
RunLeadersPlan(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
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
}

/* In mode "off" we leave the plan alone, but its workers must do so too, whatever the setting has become. */
static pg_noinline void
RunWithWorkers(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	Frame *frame = query->timed.mode == MODE_OFF ? NULL : BeginRun(query, false);
	WorkerSetup setup = PassModeToWorkers(&query->timed);
	bool is_profiled =
		open_record && query->placed_in == open_record->serial && query->statement != open_record->overflow;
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
}

/* Is the client waiting for this very query: for its own statement's plan, or for the cursor that it fetches from? */
static inline bool
IsClientsQuery(const ProfiledQuery *query)
{
	return client.is_in_hook && running.frame == NULL &&
		(client.query == query->timed.desc || client.utility == T_FetchStmt);
}

/* Ends the record that a query has of its own. That of a client's query goes on to take the sending and the commit. */
static void
EndOwnStatement(const ProfiledQuery *query)
{
	if (IsClientsQuery(query) && !IsExpected(query->own_record))
		HoldClientsRecord(query->own_record);
	EndStatement(query->own_record, true);
	LogEndedRecords();
}

/* Over the extended protocol, ExecutorFinish may not come until the client has done something else. */
static bool
HasNothingLeft(const QueryDesc *desc, ScanDirection direction, uint64 count)
{
	return desc->operation == CMD_SELECT && desc->estate->es_auxmodifytables == NIL &&
		ScanDirectionIsForward(direction) && (count == 0 || desc->estate->es_processed < count);
}

static void
RunAnyPlan(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	if (unlikely(query->timed.is_parallel))
		RunWithWorkers(query, EXECUTOR_RUN_ARGS, next);
	else if (unlikely(queryDesc->dest->mydest == DestTupleQueue))
		RunLeadersPlan(query, EXECUTOR_RUN_ARGS, next);
	else
		RunInFrame(query, EXECUTOR_RUN_ARGS, next);
}

static pg_noinline void
RunWithCatch(ProfiledQuery *query, EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	CLOSING_FRAMES_ON_ERROR(RunAnyPlan(query, EXECUTOR_RUN_ARGS, next));
	if (query->own_record && HasNothingLeft(queryDesc, direction, count))
		EndOwnStatement(query);
	else if (query->own_record && client.utility == T_FetchStmt && IsClientsQuery(query))
		HoldClientsRecord(query->own_record);
}

static inline bool
NeedsCatch(const ProfiledQuery *query)
{
	return running.frame == NULL || (query->text && open_record == NULL) || query->own_record ||
		query->timed.is_parallel;
}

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

static inline void
CountQuery(const TimedQuery *query)
{
	const char *why_exact = ModeSamples(query->mode) ? query->why_exact : NULL;
	bool is_sampled = query->is_estimated || (query->mode == MODE_SAMPLED && why_exact == NULL);

	query_stats =
		(QueryStats){query_stats.count + 1, is_sampled ? MODE_SAMPLED : query->clock, query->samples, why_exact};
}

static pg_noinline void
ReportOnQuery(const ProfiledQuery *query)
{
	const TimedQuery *timed = &query->timed;

	if (timed->is_unreliable)
		ReportUnreliableQuery(timed);
	if (timed->is_explained && timed->is_estimated && !IsParallelWorker())
		ReportEstimates(timed);
	if (query->own_record)
		EndOwnStatement(query);
}

pg_noinline void
FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next)
{
	ProfiledQuery *query = FindQuery(desc);
	const TimedQuery *timed = query && query->timed.mode != MODE_OFF ? &query->timed : NULL;

	/* Only writable CTEs and AFTER triggers have work left. A foreign key's queries leave theirs to the outer one. */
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

static pg_noinline void
EndWithNote(const TimedQuery *query, ExecutorEnd_hook_type next)
{
	EstimateNote note = MakeEstimateNote(query);
	ErrorContextCallback context = {error_context_stack, AddEstimateNote, &note};

	error_context_stack = &context;
	next(query->desc);
	error_context_stack = context.previous;
}

/* A module that was loaded before us logs its plan within this, and so gets our note. */
pg_noinline void
EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next)
{
	const ProfiledQuery *query = FindQuery(desc);

	if (query && query->timed.is_estimated && (query->timed.options & INSTRUMENT_TIMER))
		EndWithNote(&query->timed, next);
	else
		next(desc);
}
