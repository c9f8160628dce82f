/*
 * estimates.c
 *	  Divides an owner's self time among the hot calls within it.
 *
 * Each sample hands what the owner was charged from its last sample until this one
 * to the call that the sample found. That is unbiased, as the sampler keeps its own
 * time. And nothing is handed out that was not measured, so no estimate outlasts an
 * exact caller, or falls short of exact callees.
 */
#include "postgres.h"

#include "timing/timing.h"

/* A call may turn hot after this many. If sampling is not on by then, it asks again after some more. */
#define HOT_CALLS 1000
#define CALLS_BETWEEN_TRIES 64

/* With a slow clock, that limit and the wait of mode "sampled" shrink by this. */
#define SLOW_CLOCK_HASTE 10

/* Exact times are worth something. Mode "auto" keeps them until reads have cost this much, and this share of late. */
#define NEGLIGIBLE_NS (200 * ONE_MICROSECOND)
#define NEGLIGIBLE_SHARE 0.02

Sampling sampling;

static bool is_slow_clock[MODE_OFF] = {[MODE_TSC] = true, [MODE_SYSTEM] = true}; /* until it is measured */

/* The busy calls since a time of the system clock; 0 before the first. */
static int64 window_began;
static int64 window_calls;

/* Of all that has been handed out: the sum, and the sum of each piece's square. */
static double handed_ns;
static double handed_squares;

void
BeginSampling(void)
{
	sampling = (Sampling){0};
	window_began = 0;
}

void
EndSampling(void)
{
	if (sampling.is_requested)
		StopAskingForSamples();
	sampling.is_requested = sampling.is_on = false;
}

/* This is final, so that no node is left with a hot wrapper from an earlier spell. */
static void
GiveUpEstimates(const char *problem)
{
	SettleEstimates(NULL);
	sampling.is_on = false;
	sampling.problem = problem;
}

bool
RequestSamples(Purpose purpose)
{
	const char *problem;

	if (unlikely(sampling.problem))
		return sampling.is_requested;
	sampling.is_requested = true;
	problem = AskForSamples(purpose, SampleIntervalNs());
	if (likely(problem == NULL))
		return true;
	GiveUpEstimates(problem);
	EndSampling();
	return false;
}

int64
CallsBeforeHot(TimingMode mode, TimingMode clock)
{
	if (!ModeSamples(mode))
		return PG_INT64_MAX;
	return is_slow_clock[clock] ? HOT_CALLS / SLOW_CLOCK_HASTE : HOT_CALLS;
}

/* Asked once for every so many calls of any busy tally. */
static bool
SamplingPays(void)
{
	int64 now = ReadSystemClock();
	double cost_ns;

	if (window_began == 0)
	{
		window_began = now;
		window_calls = 0;
	}
	if (running.frame->mode == MODE_SAMPLED)
		return (now - window_began) * (is_slow_clock[running.clock] ? SLOW_CLOCK_HASTE : 1) >= SampleIntervalNs();

	window_calls += CALLS_BETWEEN_TRIES;
	cost_ns = 2 * MeasureReadCost(running.clock) * (double) window_calls;
	if (cost_ns < NEGLIGIBLE_SHARE * (double) (now - window_began))
		window_began = 0;
	return window_began != 0 && cost_ns >= NEGLIGIBLE_NS;
}

static Purpose
FindPurpose(void)
{
	for (const Frame *frame = running.frame; frame; frame = frame->outer)
		if (frame->query && frame->query->is_explained && frame->mode == MODE_AUTO)
			return PURPOSE_EXPLAIN;
	return PURPOSE_LOG;
}

static void
NoteEstimated(CallStats *stats)
{
	if (stats->is_estimated)
		return;
	stats->is_estimated = true;
	stats->settled_ns = stats->self_ns;
	stats->next_estimated = sampling.estimated;
	sampling.estimated = stats;
}

/* The slow part of DecideHotCall. If the call stays exact, the tally has room for it. */
bool
WeighBusyCall(CallStats *stats)
{
	is_slow_clock[running.clock] = IsSlowClock(running.clock);
	running.hot_calls = CallsBeforeHot(running.frame->mode, running.clock);
	if (stats->calls < running.hot_calls)
		return false;

	if (sampling.is_on)
	{
		if (!running.owner->is_estimated)
			ChargeOwner(ReadNow(running.clock));
		NoteEstimated(running.owner);
		NoteEstimated(stats);
		return stats->is_hot = true;
	}
	if (!sampling.is_wanted && sampling.problem == NULL && SamplingPays())
		sampling.is_wanted = RequestSamples(FindPurpose());
	stats->calls = running.hot_calls - CALLS_BETWEEN_TRIES;
	return false;
}

static void
Hand(CallStats *owner, CallStats *to, int64 ns)
{
	owner->self_ns -= ns;
	to->self_ns += ns;
	to->settled_ns += ns;
	to->sampled_ns += ns;
}

static void
CountPiece(int64 ns, uint32 sample_count)
{
	handed_ns += (double) ns;
	handed_squares += (double) ns * (double) ns / sample_count;
}

/* A node that core times gets its time from core's figures, out of the nearest caller that we time. */
static CallStats *
GetInnermostWrappedStats(void)
{
	const TimedNode *timed = GetRunningNode(LOAD(my_position->node));

	return timed && timed->stats ? timed->stats : running.frame->root;
}

/* The owner must have been charged up to now. */
static int64
HandToInnermostCall(int64 kept_ns)
{
	CallStats *owner = running.owner;
	CallStats *innermost = GetInnermostWrappedStats();
	int64 ns = Max(owner->self_ns - owner->settled_ns - kept_ns, 0);

	Hand(owner, innermost, ns);
	AddToCallers(innermost, owner, ns);
	return ns;
}

/* The owner must have been charged up to now. */
void
ApplySamples(const SampleBatch *batch)
{
	if (batch->sample_count > 0 && sampling.is_on)
	{
		sampling.samples += batch->sample_count;
		if (running.owner->is_estimated)
			CountPiece(HandToInnermostCall(batch->uncovered_ns), batch->sample_count);
	}
	else if (batch->sample_count > 0 && sampling.is_wanted && sampling.problem == NULL)
	{
		sampling.is_on = true;
		handed_ns = handed_squares = 0;
	}

	if (batch->problem)
		GiveUpEstimates(batch->problem);
	if (batch->has_ended)
		EndSampling();
}

/* Ends a hot call that has outlived the sampling. No other has begun since, so all the time in question is its own. */
void
CloseHotCall(void)
{
	CallStats *innermost = GetInnermostWrappedStats();

	ChargeOwner(ReadNow(running.clock));
	innermost->sampled_ns -= HandToInnermostCall(0);
}

/* That of a binomial share. Even a call that no sample found may have had one piece's worth. */
double
VarianceSoFar(const CallStats *stats)
{
	double piece = handed_ns > 0 ? handed_squares / handed_ns : 0;
	double own = (double) stats->sampled_ns;

	if (!stats->is_estimated || piece == 0)
		return stats->variance;
	return stats->variance + piece * (own * Max(1 - own / handed_ns, 0) + piece);
}

/* Returns NULL for a tally that is not hot, or whose owner is not being settled. */
static CallStats *
FindOwner(const CallStats *stats)
{
	CallStats *owner = stats->is_hot ? stats->caller : NULL;

	for (int steps = 0; owner && (owner->is_hot || !owner->is_estimated); steps++)
		owner = steps < MAX_CALLERS ? owner->caller : NULL;
	return owner && owner->weight > 0 ? owner : NULL;
}

/* No sample tells of the time since the last, so that is shared in proportion to the self times so far. */
static void
ShareRest(CallStats *stats, CallStats *owner)
{
	int64 weight = Max(stats->self_ns, 0);
	int64 ns = (int64) ((double) Max(owner->self_ns - owner->settled_ns, 0) * (double) weight / (double) owner->weight);

	owner->weight -= weight;
	Hand(owner, stats, ns);
	for (; stats != owner; stats = stats->caller)
	{
		if (stats->total_ns > 0)
			stats->startup_ns += (int64) ((double) ns * (double) stats->startup_ns / (double) stats->total_ns);
		stats->total_ns += ns;
	}
}

#define FOR_EACH_ESTIMATED(stats, until) \
	for (CallStats *stats = sampling.estimated; stats && stats != (until); stats = stats->next_estimated)

/* Makes the estimates final that began after "until" was the newest, and lets their tallies start cold again. */
void
SettleEstimates(const CallStats *until)
{
	CallStats *rest = NULL;
	CallStats *owner;

	FOR_EACH_ESTIMATED (stats, until)
		stats->weight = 1 + Max(stats->settled_ns, 0);
	FOR_EACH_ESTIMATED (stats, until)
	{
		if (!stats->is_hot)
			CountPiece(Max(stats->self_ns - stats->settled_ns, 0), 1);
		else if ((owner = FindOwner(stats)) != NULL)
			owner->weight += Max(stats->self_ns, 0);
	}
	FOR_EACH_ESTIMATED (stats, until)
		if ((owner = FindOwner(stats)) != NULL)
			ShareRest(stats, owner);

	FOR_EACH_ESTIMATED (stats, until)
	{
		stats->sampled_ns += Max(stats->self_ns - stats->settled_ns, 0);
		stats->variance = Max(VarianceSoFar(stats), 1);
		stats->settled_ns = stats->self_ns;
		stats->sampled_ns = stats->weight = stats->calls = 0;
		stats->is_estimated = stats->is_hot = false;
		rest = stats->next_estimated;
	}
	if (sampling.estimated != until)
		sampling.estimated = rest;
}
