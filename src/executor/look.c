/*
 * look.c
 *	  Collects ticks, keeps watchers informed, and decides whether the run should sample.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"

#include "executor/foreign.h"
#include "executor/live.h"
#include "executor/look.h"
#include "executor/pace.h"
#include "executor/running.h"
#include "executor/sampling.h"

/* A node is hot after this many calls in one run. */
#define HOT_CALLS 1000

/* A slow clock makes exact timing dear and wrong, so that limit and the wait of mode "sampled" shrink by this. */
#define SLOW_CLOCK_HASTE 10
#define SLOW_CLOCK_NS 100

/* Until reads have cost this much, the cost of a tick is not worth measuring. */
#define NEGLIGIBLE_NS (100 * ONE_MICROSECOND)

/* Looks come ever more rarely, within these limits; and rarely enough that walking a large plan costs little. */
#define LOOKS_PER_INTERVAL 10
#define LOOKS_PER_AGE 4
#define LONGEST_LOOK_NS (20 * ONE_MILLISECOND)
#define LOOK_NS_PER_NODE ONE_MICROSECOND

static inline TickScale
ScaleOf(const Run *run)
{
	return run->clock == MODE_SYSTEM ? SCALE_NS : GetCounterScale();
}

static inline void
PlanLook(Run *run, int64 now, int64 wait_ns)
{
	run->looked_at = now;
	run->look_at = now + (int64) (((uint64) Min(wait_ns, LONGEST_LOOK_NS) << 32) / ScaleOf(run));
}

void
PlanFirstLook(const Frame *frame)
{
	TimedQuery *query = frame->query;

	query->run.look_at = PG_INT64_MAX;
	query->run.hot_calls = query->timed ? HOT_CALLS : 0;
	if (query->timed && (ModeUsesTicks(query->mode) || frame->record))
		PlanLook(&query->run, query->run.began, SampleIntervalNs() / LOOKS_PER_INTERVAL);
}

/* Hot wrappers count no calls, but there is one for each row and one more for each loop. */
static double
CountHotCalls(const TimedQuery *query)
{
	double sum = 0;

	for (int32 i = 1; i < query->run.count; i++)
	{
		const TimedNode *timed = query->tallied[i];

		if (query->tallies[i].calls >= query->run.hot_calls)
			sum += InstrRows(timed->instr) + InstrLoops(timed->instr) - timed->seen.rows - timed->seen.loops;
	}
	return sum;
}

/* Could a node turn hot behind our back, by another module's doing, or in a worker without a way to say so? */
static bool
HasStrayNode(const TimedQuery *query)
{
	for (const TimedNode *timed = query->root.next; timed; timed = timed->next)
		if ((timed->node->ExecProcNode == query->run.hot_wrapper.function && timed->key == 0) ||
			(IsParallelWorker() && !InstrSpareCount(timed->node, timed->instr)))
			return true;
	return false;
}

static bool
MaySample(const TimedQuery *query)
{
	return !query->unfollowed && !GetForeignCode() && !GetTickerProblem();
}

static bool
WantsSampling(TimedQuery *query, int64 age_ns, int64 window_ns)
{
	Run *run = &query->run;
	Pace pace = {.read_ns = MeasureReadCost(run->clock)};
	int haste = pace.read_ns >= SLOW_CLOCK_NS ? SLOW_CLOCK_HASTE : 1;

	run->hot_calls = HOT_CALLS / haste;
	pace.calls = CountHotCalls(query);
	pace.calls_per_ms = (pace.calls - run->calls_at_look) * ONE_MILLISECOND / (double) Max(window_ns, 1);
	run->calls_at_look = pace.calls;

	if (query->mode == MODE_SAMPLED)
		return run->sampling || (pace.calls > 0 && age_ns * haste >= SampleIntervalNs() && !PrepareTicker());
	if (!run->sampling && (2 * pace.read_ns * pace.calls < NEGLIGIBLE_NS || PrepareTicker()))
		return false;
	pace.tick_ns = (double) MeasureTickCost();
	pace.period_ns = (double) GetTickPeriod(PurposeOfSampling(query), SampleIntervalNs(), age_ns);
	return ShouldSample(&pace, run->sampling);
}

static void
ReviewPace(TimedQuery *query, int64 now)
{
	Run *run = &query->run;
	int64 age_ns = TicksToNs(TicksBetween(run->began, now), ScaleOf(run));
	int64 window_ns = TicksToNs(TicksBetween(run->looked_at, now), ScaleOf(run));
	bool wanted = ModeUsesTicks(query->mode) && MaySample(query) && WantsSampling(query, age_ns, window_ns);

	if (wanted && !run->sampling)
	{
		CheckQueryForForeignCode(query->desc);
		query->unfollowed |= HasStrayNode(query);
		if (MaySample(query))
			StartSampling(query);
	}
	else if (!wanted && run->sampling)
		StopSampling(query, FindOpenCall(query, running.node));

	PlanLook(run, ReadTicks(run->clock),
		Max(Max(age_ns / LOOKS_PER_AGE, SampleIntervalNs() / LOOKS_PER_INTERVAL), run->count * LOOK_NS_PER_NODE));
}

/* Called between two calls of the innermost run, when a guard has failed. May raise an error. */
void
LookAround(void)
{
	const Frame *frame = running.frame;
	TimedQuery *query = frame->query;
	int64 now;

	CollectTicks();
	now = ReadTicks(query->run.clock);
	if (now >= query->run.look_at)
		ReviewPace(query, now);
	if (frame->record)
	{
		ReserveWaits(frame->record);
		SetRunningEntry(FindRunningEntry());
		if (IsWatchable())
			ShowEntry(frame->record, FindRunningEntry());
		RefreshIfDue();
	}
	SetGuards();
}
