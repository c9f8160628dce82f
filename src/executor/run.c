/*
 * run.c
 *	  Gets a run ready: its wrappers, its place in the profile, its clock.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"

#include "executor/attach.h"
#include "executor/count.h"
#include "executor/live.h"
#include "executor/look.h"
#include "executor/messages.h"
#include "executor/run.h"
#include "executor/running.h"
#include "executor/statement.h"
#include "executor/triggers.h"
#include "executor/workers.h"
#include "executor/wrappers.h"

/* A cursor may be fetched by another statement or function than opened it, and then stands under that one. */
static bool
PlaceRun(Frame *frame, TimedQuery *query)
{
	int32 caller = frame->entry;
	StatementText text;

	if (!query->has_key || !ProfilingIsOn())
		return false;
	if (frame->record == NULL && query->own_record)
	{
		frame->record = query->own_record;
		frame->entry = frame->statement = TOP_ENTRY;
		return true;
	}
	if (frame->record && frame->record->serial == query->placed_in && caller == query->placed_under)
	{
		frame->entry = frame->statement = query->statement;
		return true;
	}

	text = CutStatement(query->desc->sourceText, query->text_location, query->text_length);
	if (!PlaceStatement(frame, &text, &query->key, profile_scope == PROFILE_ALL))
		return false;
	if (frame->outer == NULL || frame->outer->record == NULL)
	{
		HoldRecord(&query->own_record, frame->record);
		StopExpecting(frame->record);
	}
	EnsureStartUp(frame, &query->key);
	frame->record->entries[frame->statement].loops = Max(frame->record->entries[frame->statement].loops, 1);
	query->placed_in = frame->record->serial;
	query->placed_under = caller;
	query->statement = frame->statement;
	return true;
}

/* What a run spends outside its top node, it spends on the rows that come out of that. */
static const char *
DeliveryLabel(const QueryDesc *desc)
{
	if (desc->operation != CMD_SELECT && !desc->plannedstmt->hasReturning)
		return NULL;
	switch (desc->dest->mydest)
	{
		case DestRemote:
		case DestRemoteExecute:
		case DestCopyOut:
			return "Sending rows";
		case DestTuplestore:
		case DestIntoRel:
		case DestTransientRel:
			return "Storing rows";
		default:
			return NULL;
	}
}

/* Adds the run's rows, in the order in which they are shown. */
static void
DescribeRun(Frame *frame)
{
	TimedQuery *query = frame->query;
	const char *delivery = query->run.at_finish ? NULL : DeliveryLabel(query->desc);

	frame->record->ran_plan = true;
	if (!query->described)
		DescribePlan(frame);
	if (query->desc->estate->es_jit)
		query->run.jit_entry = EnsureEntry(frame->record, frame->statement, ENTRY_JIT, "JIT");
	if (delivery)
		frame->entry = EnsureEntry(frame->record, frame->statement, ENTRY_OTHER, delivery);
}

/* Each run chooses anew, because the counter may have been given up since the last. Returns whether it was wanted in
 * vain. */
static bool
StartClock(TimedQuery *query)
{
	Run *run = &query->run;
	ClockChoice choice = ChooseClock(query->timed ? query->mode : MODE_SYSTEM);

	if (choice.clock != MODE_SYSTEM)
	{
		BeginTickSpan(&run->span);
		if (unlikely(run->span.faults > 0))
		{
			choice = ChooseClock(query->mode);
			ReportEarlierFault(query);
		}
	}
	run->clock = choice.clock;
	if (query->timed)
		run->began = choice.clock == MODE_SYSTEM ? ReadSystemClock() : run->span.start_ticks;
	return choice.no_counter != NULL;
}

/*
 * Wrapping waits for the first run, because by then a worker has set up its
 * parallel nodes, and other modules their wrappers. Returns a level of settings
 * to undo after the run, or 0.
 */
int
PrepareRun(Frame *frame, TimedQuery *query, bool at_finish)
{
	Run *run = &query->run;
	bool avoids_counter;

	PrepareFrame(frame);
	if (!query->attached)
		AttachWrappers(query);
	query->attached = true;

	memset(run, 0, offsetof(Run, began));
	run->at_finish = at_finish;
	run->jit_entry = NO_ENTRY;
	run->profiled = PlaceRun(frame, query);
	frame->query = query;
	if (run->profiled)
		DescribeRun(frame);
	BeginTallies(frame);
	if (run->profiled)
		FindTriggers(frame);

	avoids_counter = StartClock(query);
	ChooseWrappers(query);
	PlanFirstLook(frame);
	if (unlikely(query->desc->plannedstmt->parallelModeNeeded))
		return InformWorkers(query->mode, query->explained, avoids_counter);
	return 0;
}

/* Ends a run that has succeeded, with the work that might fail: what it ran without our seeing a call. */
void
CompleteTallies(const Frame *frame)
{
	TimedQuery *query = frame->query;

	if (query->run.profiled)
		FindTriggers(frame);
	if (likely(!query->is_parallel))
		return;
	for (TimedNode *timed = query->root.next; timed; timed = timed->next)
		if (timed->node->worker_instrument)
			OpenTally(frame, timed);

	/* The leader gets a worker's figures only when all have ended. Until then, its watchers find them here. */
	if (IsParallelWorker() && query->run.profiled && frame->statement == TOP_ENTRY && IsWatchable())
		RefreshNow();
}
