/*
 * query.c
 *	  Starts, runs and finishes an instrumented query.
 *
 * A query may run many times (a cursor), inside another (a function), or never
 * finish (an error). So all state belongs to the query, and "running" points
 * at it only for the length of one run.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "nodes/memnodes.h"

#include "clock/sampler.h"
#include "executor/attach.h"
#include "executor/faults.h"
#include "executor/query.h"
#include "executor/sampling.h"
#include "executor/totals.h"
#include "executor/wrappers.h"

Running running;
QueryStats query_stats;
int leader_state;

/* Runs when the query's memory goes. A FATAL error gets here without LeaveRun. */
static void
ForgetQuery(void *arg)
{
	TimedQuery *query = arg;

	if (query->holds_sampler)
		StopSampling(query);
	if (running.query == query)
		running = (Running){0};
}

/* Fixes the query's mode. Everything else waits for the first run. */
void
StartTimedQuery(QueryDesc *queryDesc)
{
	MemoryContext context = queryDesc->estate->es_query_cxt;
	bool follows_leader = IsParallelWorker() && (leader_state & LEADER_HAS_SPOKEN);
	TimingMode mode = follows_leader ? leader_state >> LEADER_MODE_SHIFT : timing_mode;
	TimedQuery *query;

	if (mode == MODE_OFF && !queryDesc->plannedstmt->parallelModeNeeded)
		return;
	if (follows_leader && (leader_state & LEADER_AVOIDS_COUNTER))
		AbandonCounter(NULL);

	query = MemoryContextAllocZero(context, sizeof(TimedQuery));
	query->desc = queryDesc;
	query->requested = mode;
	query->explained = follows_leader ? (leader_state & LEADER_EXPLAINS) != 0 : running.explaining;
	query->on_free.func = ForgetQuery;
	query->on_free.arg = query;
	MemoryContextRegisterResetCallback(context, &query->on_free);
}

/*
 * Finds our state through the callback that frees it. There is none in mode
 * "off", or if the query started before the library was loaded.
 */
TimedQuery *
FindTimedQuery(const QueryDesc *queryDesc)
{
	for (MemoryContextCallback *cb = queryDesc->estate->es_query_cxt->reset_cbs; cb; cb = cb->next)
		if (cb->func == ForgetQuery)
			return cb->arg;
	return NULL;
}

static bool
IsTimed(const TimedQuery *query)
{
	return query->requested != MODE_OFF && (query->desc->estate->es_instrument & INSTRUMENT_TIMER);
}

/*
 * Chooses the clock and wraps the nodes. This waits until the first run because
 * by then a worker has set up its parallel nodes, and other modules their wrappers.
 */
static void
BeginFirstRun(TimedQuery *query)
{
	query->choice = ResolveMode(IsTimed(query) ? query->requested : MODE_SYSTEM);
	if (query->choice.clock != KIND_system)
	{
		BeginTickSpan(&query->span);
		query->faults_at_start = query->span.faults;
		if (unlikely(query->span.faults > 0))
		{
			query->choice = ResolveMode(query->requested);
			ReportEarlierFault(query);
		}
	}
	if (query->requested != MODE_OFF)
	{
		ChooseWrappers(query);
		AttachWrappers(query);
	}
	query->attached = true;
}

/*
 * Workers copy the leader's settings when they launch, by which time the mode
 * may have changed. Returns the level at which to undo this.
 */
static int
InformWorkers(const TimedQuery *query)
{
	int guc_level = NewGUCNestLevel();
	int state = (int) query->requested << LEADER_MODE_SHIFT | LEADER_HAS_SPOKEN;
	char value[12];

	state |= query->explained ? LEADER_EXPLAINS : 0;
	state |= query->choice.no_counter ? LEADER_AVOIDS_COUNTER : 0;
	snprintf(value, sizeof(value), "%d", state);
	set_config_option(LEADER_SETTING, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	return guc_level;
}

/* Whatever can fail comes first, because nothing is undone until this returns. */
void
BeginRun(TimedQuery *query, RunFrame *frame)
{
	if (!query->attached)
		BeginFirstRun(query);
	else if (query->choice.clock != KIND_system)
		BeginTickSpan(&query->span);
	if (query->choice.clock == KIND_system && query->choice.mode == MODE_SAMPLED)
		query->span.start_ticks = ReadSystemClock();
	query->calls_in_run = 0;
	frame->guc_level = query->desc->plannedstmt->parallelModeNeeded ? InformWorkers(query) : 0;

	frame->outer = running;
	running = (Running){
		.estate = query->desc->estate,
		.exact_id = query->exact_wrapper.id,
		.hot_id = query->hot_wrapper.id,
		.by_id = query->by_id,
		.id_limit = query->id_limit,
		.query = query,
	};
}

/* Follows every run, failed or not. */
void
LeaveRun(TimedQuery *query, const RunFrame *frame)
{
	running = frame->outer;
	if (query->holds_sampler)
		StopSampling(query);
}

/* Follows a run that succeeded. */
void
EndRun(TimedQuery *query, const RunFrame *frame)
{
	if (query->choice.clock != KIND_system)
	{
		SpanLength length = EndTickSpan(&query->span);

		query->run_ticks += length.ticks;
		query->run_ns += length.ns;

		/* A fault between a cursor's fetches may have left ticks of two lengths. */
		query->spoiled |= !length.sound || query->span.faults != query->faults_at_start;
	}
	else if (query->choice.mode == MODE_SAMPLED)
		query->run_ns += ReadSystemClock() - query->span.start_ticks;

	if (frame->guc_level > 0)
		AtEOXact_GUC(true, frame->guc_level);
}

void
FinishTimedQuery(TimedQuery *query)
{
	if (!query->attached || !IsTimed(query))
		return;

	PublishTotals(query);
	query_stats.count++;
	query_stats.last_samples = query->samples;
	query_stats.last_mode = query->choice.mode;
	if (query->choice.mode == MODE_SAMPLED && !query->any_hot && SamplerHasFailed())
		query_stats.last_mode = query->choice.clock == KIND_system ? MODE_SYSTEM : MODE_TSC;
	if (unlikely(query->spoiled))
		ReportSpoiledQuery(query);
}
