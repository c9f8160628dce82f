/*
 * query.c
 *	  Starts, runs, finishes and ends a query.
 *
 * A query may run many times (a cursor), inside another (a function), or never
 * finish (an error). So all state belongs to the query, and a frame points at it
 * only for the length of one run.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "tcop/pquery.h"

#include "executor/foreign.h"
#include "executor/messages.h"
#include "executor/query.h"
#include "executor/run.h"
#include "executor/running.h"
#include "executor/sampling.h"
#include "executor/statement.h"
#include "executor/workers.h"

QueryStats query_stats;

/* Runs when the query's memory goes, also after an error or in an abort. */
static void
ForgetQuery(void *arg)
{
	TimedQuery *query = arg;

	AbandonFramesIfExiting();
	if (query->own_record)
	{
		EndStatement(query->own_record, false);
		HoldRecord(&query->own_record, NULL);
	}
}

/* There is none in mode "off", or if the query started before the library was loaded. */
static inline TimedQuery *
FindTimedQuery(const QueryDesc *desc)
{
	return FindQueryCallback(desc, ForgetQuery);
}

/* Fixes an instrumented query's mode. Everything else waits for its first run. */
static TimedQuery *
CreateTimedQuery(QueryDesc *desc, const Frame *outer)
{
	MemoryContext context = desc->estate->es_query_cxt;
	TimingMode mode = timing_mode;
	bool explained = Carries(outer, desc->sourceText) && outer->explains;
	TimedQuery *query;

	if (unlikely(IsParallelWorker()))
		FollowLeader(&mode, &explained);
	if (mode == MODE_OFF && !desc->plannedstmt->parallelModeNeeded)
		return NULL;

	query = memset(MemoryContextAlloc(context, sizeof(TimedQuery)), 0, offsetof(TimedQuery, run));
	query->desc = desc;
	query->mode = mode;
	query->timed = (desc->estate->es_instrument & INSTRUMENT_TIMER) != 0;
	query->explained = explained;
	query->is_parallel = desc->plannedstmt->parallelModeNeeded || IsParallelWorker();
	query->on_free.func = ForgetQuery;
	query->on_free.arg = query;
	MemoryContextRegisterResetCallback(context, &query->on_free);
	return query;
}

/* For a query that is not profiled. Looks at the options after the other hooks, because auto_explain adds to them. */
void
NoteInstrumentedQuery(QueryDesc *desc, int eflags)
{
	if (desc->estate->es_instrument && !(eflags & EXEC_FLAG_EXPLAIN_ONLY))
		CreateTimedQuery(desc, running.frame);
}

/* Rules can turn a client's statement into several plans, which share its record. */
static bool
PortalHasMorePlans(const PlannedStmt *stmt)
{
	const List *stmts = ActivePortal ? ActivePortal->stmts : NIL;

	return list_length(stmts) > 1 && llast(stmts) != stmt && list_member_ptr(stmts, stmt);
}

/* Of those plans, only the original knows where its text is. */
static const PlannedStmt *
FindLocatedPlan(const PlannedStmt *stmt)
{
	const ListCell *lc;

	if (stmt->stmt_location < 0 && ActivePortal && list_member_ptr(ActivePortal->stmts, stmt))
		foreach (lc, ActivePortal->stmts)
			if (((const PlannedStmt *) lfirst(lc))->stmt_location >= 0)
				return lfirst(lc);
	return stmt;
}

/* Code generation is JIT's share of the start-up. */
static void
SetJitApart(Frame *frame, const QueryDesc *desc)
{
	int64 ns = JitTimeNs(desc->estate);

	if (ns > 0)
	{
		int32 index = EnsureEntry(frame->record, frame->statement, ENTRY_JIT, "JIT");

		frame->record->entries[index].self_ns += ns;
		frame->inner_ns += ns;
	}
}

/* The tail of a profiled start-up, while the frame keeps the record alive. */
static void
KeepPlace(Frame *frame, QueryDesc *desc, const StatementText *text, const StatementKey *key, int32 caller)
{
	TimedQuery *query = CreateTimedQuery(desc, frame->outer);

	MarkQueryChecked(desc);
	SetJitApart(frame, desc);
	if (query == NULL || !query->timed || query->mode == MODE_OFF)
		return;
	query->has_key = true;
	query->key = *key;
	query->text_location = text->length > 0 ? (int) (text->start - text->source) : -1;
	query->text_length = text->length;
	query->jit_seen_ns = frame->inner_ns > 0 ? JitTimeNs(desc->estate) : 0;
	query->placed_in = frame->record->serial;
	query->placed_under = caller;
	query->statement = frame->statement;
	if (frame->statement != TOP_ENTRY)
		return;
	HoldRecord(&query->own_record, frame->record);
	if (!PortalHasMorePlans(desc->plannedstmt))
		StopExpecting(frame->record);
}

/* A worker keeps a record only for its leader's watchers. */
static bool
MayBeginProfile(const QueryDesc *desc)
{
	if (IsParallelWorker())
		return running.frame == NULL && desc->dest->mydest == DestTupleQueue && LeaderIsWatched();
	return profile_scope == PROFILE_ALL && IsClientText(desc->sourceText);
}

/* Returns false, having done nothing, if the query is not to be profiled. */
static pg_noinline bool
StartProfiledQuery(QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	const PlannedStmt *stmt = desc->plannedstmt;
	const PlannedStmt *located = FindLocatedPlan(stmt);
	StatementKey key = {0};
	StatementText text;
	PlanSurvey survey;
	Frame frame;
	int32 caller;

	PrepareFrame(&frame);
	if (frame.record == NULL && !MayBeginProfile(desc))
		return false;
	caller = frame.entry;
	text = CutPlannedStatement(&frame, desc->sourceText, located->stmt_location, located->stmt_len);
	survey = SurveyPlan(stmt);
	key.shape = survey.shape;
	PlaceStatement(&frame, &text, &key, true);
	if (frame.statement != TOP_ENTRY && frame.statement != frame.outer->statement)
		frame.record->entries[frame.statement].loops++;
	frame.entry = EnsureStartUp(&frame, &key);
	frame.record->entries[frame.entry].loops++;

	CheckPlanForForeignCode(survey);
	desc->instrument_options |= INSTRUMENT_TIMER;
	IN_FRAME(&frame, next(desc, eflags); KeepPlace(&frame, desc, &text, &key, caller));
	return true;
}

void
StartQuery(QueryDesc *desc, int eflags, ExecutorStart_hook_type next)
{
	bool may_be_profiled = GetOpenRecord() || profile_scope == PROFILE_ALL || IsParallelWorker();
	bool checked = TickMayCome();

	if (may_be_profiled && ProfilingIsOn() && !(eflags & EXEC_FLAG_EXPLAIN_ONLY) &&
		StartProfiledQuery(desc, eflags, next))
		return;
	if (checked)
		CheckPlanForForeignCode(SurveyPlan(desc->plannedstmt));
	next(desc, eflags);
	if (checked)
		MarkQueryChecked(desc);
	NoteInstrumentedQuery(desc, eflags);
}

static void
EndOwnStatement(const TimedQuery *query)
{
	if (query->own_record == NULL)
		return;
	EndStatement(query->own_record, true);
	LogEndedRecords();
}

/* We leave the plan alone, but its workers must do so too, whatever the setting has become. */
static pg_noinline void
RunInModeOff(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	int guc_level = InformWorkers(MODE_OFF, false, false);

	next(EXECUTOR_RUN_ARGS);
	AtEOXact_GUC(true, guc_level);
}

/* Over the extended protocol, ExecutorFinish may not come until the client has done something else. */
static bool
HasNothingLeft(const QueryDesc *desc, ScanDirection direction, uint64 count)
{
	return desc->operation == CMD_SELECT && desc->estate->es_auxmodifytables == NIL &&
		ScanDirectionIsForward(direction) && (count == 0 || desc->estate->es_processed < count);
}

void
RunQuery(EXECUTOR_RUN_PARAMS, ExecutorRun_hook_type next)
{
	TimedQuery *volatile query = FindTimedQuery(queryDesc);

	if (running.frame || TickMayCome())
		CheckQueryForForeignCode(queryDesc);
	if (query == NULL)
		next(EXECUTOR_RUN_ARGS);
	else if (query->mode == MODE_OFF)
		RunInModeOff(EXECUTOR_RUN_ARGS, next);
	else
	{
		AS_RUN(query, false, next(EXECUTOR_RUN_ARGS));
		if (query->own_record && HasNothingLeft(queryDesc, direction, count))
			EndOwnStatement(query);
	}
}

static void
CountQuery(const TimedQuery *query)
{
	const char *foreign = ModeUsesTicks(query->mode) ? GetForeignCode() : NULL;
	const char *problem = ModeUsesTicks(query->mode) ? GetTickerProblem() : NULL;

	query_stats.why_exact[0] = '\0';
	if (unlikely(foreign))
		snprintf(query_stats.why_exact, sizeof(query_stats.why_exact),
			"a signal could disturb foreign code, and its transaction reached\n%s", foreign);
	else if (unlikely(problem))
		strlcpy(query_stats.why_exact, problem, sizeof(query_stats.why_exact));
	else if (unlikely(query->unfollowed) && ModeUsesTicks(query->mode))
		strlcpy(query_stats.why_exact, "another module runs some of its nodes", sizeof(query_stats.why_exact));

	query_stats.count++;
	query_stats.last_samples = CountSamples(query);
	query_stats.last_mode = query->run.clock;
	if (query->estimated || (query->mode == MODE_SAMPLED && query_stats.why_exact[0] == '\0'))
		query_stats.last_mode = MODE_SAMPLED;
}

static pg_noinline void
FinishAsRun(TimedQuery *query, ExecutorFinish_hook_type next)
{
	AS_RUN(query, true, next(query->desc));
}

void
FinishQuery(QueryDesc *desc, ExecutorFinish_hook_type next)
{
	TimedQuery *query = FindTimedQuery(desc);
	bool is_ours = query && query->mode != MODE_OFF;

	if (running.frame || TickMayCome())
		CheckQueryForForeignCode(desc);

	/* Only writable CTEs and AFTER triggers have work left. A foreign key's queries leave theirs to the outer one. */
	if (is_ours &&
		(desc->estate->es_auxmodifytables != NIL ||
			(query->trigger_count > 0 && !(desc->estate->es_top_eflags & EXEC_FLAG_SKIP_TRIGGERS))))
		FinishAsRun(query, next);
	else
		next(desc);
	if (!is_ours || !query->attached || !query->timed)
		return;

	if (!query->is_reader)
		CountQuery(query);
	if (unlikely(query->spoiled))
		ReportSpoiledQuery(query);
	if (query->estimated && query->explained && !IsParallelWorker())
		ReportEstimates(query);
	EndOwnStatement(query);
}

/* A module that was loaded before us logs its plan within this, and so gets our note. */
void
EndQuery(QueryDesc *desc, ExecutorEnd_hook_type next)
{
	const TimedQuery *query = FindTimedQuery(desc);
	TimedQuery copy;
	ErrorContextCallback note = {error_context_stack, NoteEstimates, &copy};

	if (likely(query == NULL || !query->estimated))
	{
		next(desc);
		return;
	}
	copy = *query;
	error_context_stack = &note;
	next(desc);
	error_context_stack = note.previous;
}
