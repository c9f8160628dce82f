/*
 * estimates.c
 *	  Decides when calls turn hot, and divides an owner's self time among the hot calls inside it.
 *
 * Each node, function or line that can be called has a CallStats. Its calls start out "exact": they read the clock at
 * both ends. A "hot" call reads no clock, so its time is at first charged to the "owner", the innermost call that did
 * read the clock. Each sample moves one "piece", the time that the owner was charged since its previous sample, to the
 * call that the sample found running. The moved time is then "settled": it will not move again. state.h has a worked
 * example.
 *
 * The sampler's schedule does not depend on what the backend does, so it favours no call; errors.c bounds the bias
 * that remains. And only measured time is moved, so an estimated total never exceeds that of an exact caller, or falls
 * short of that of exact callees.
 */
#include "postgres.h"

#include "timing/timing.h"

/*
 * A CallStats may turn hot after HOT_CALLS exact calls, and is called "busy" from then on. If sampling is not on yet,
 * it tries again after every CALLS_BETWEEN_TRIES further calls.
 */
#define HOT_CALLS 1000
#define CALLS_BETWEEN_TRIES 64

/* With a slow clock, HOT_CALLS and the delay before mode "sampled" asks for samples are divided by this. */
#define SLOW_CLOCK_DIVISOR 10

/*
 * Exact times are better than estimates. So mode "auto" asks for samples only when the clock reads of busy calls have
 * cost NEGLIGIBLE_NS, and have taken at least NEGLIGIBLE_SHARE of the time over which they were counted.
 */
#define NEGLIGIBLE_NS (200 * ONE_MICROSECOND)
#define NEGLIGIBLE_SHARE 0.02

Sampling sampling;

/*
 * The result of IsSlowClock for each clock. MODE_TSC and MODE_SYSTEM start out as slow, so that TryToTurnHot, which
 * measures the clock, is first called after only HOT_CALLS / SLOW_CLOCK_DIVISOR calls.
 */
static bool is_slow_clock[MODE_OFF] = {[MODE_TSC] = true, [MODE_SYSTEM] = true};

/* The window over which SamplingIsWorthwhile counts busy calls: its start on the system clock, or 0 if none is open. */
static int64 window_began;
static int64 window_calls;

/* For the variance: the sum of all pieces since sampling turned on, and the sum of their squares. */
static double pieces_ns;
static double pieces_squared;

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

/*
 * Settles all estimates and returns to exact timing. Sampling stays off until the outermost anchored frame (a level of
 * nesting whose times are final when it ends) has ended, which is usually the statement's run. Until then a node may
 * still have the wrapper for hot calls, which reads no clock. If sampling turned on again, that node would make hot
 * calls although its CallStats is no longer marked as hot.
 */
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
	return is_slow_clock[clock] ? HOT_CALLS / SLOW_CLOCK_DIVISOR : HOT_CALLS;
}

/*
 * Is it time to ask for samples? Called once per CALLS_BETWEEN_TRIES calls of any busy CallStats. Mode "sampled" only
 * waits for one sample interval to pass. Mode "auto" goes by the cost of reading the clock; see NEGLIGIBLE_NS.
 */
static bool
SamplingIsWorthwhile(void)
{
	int64 now = ReadSystemClock();
	double cost_ns;

	if (window_began == 0)
	{
		window_began = now;
		window_calls = 0;
	}
	if (running.frame->mode == MODE_SAMPLED)
		return (now - window_began) * (is_slow_clock[running.clock] ? SLOW_CLOCK_DIVISOR : 1) >= SampleIntervalNs();

	window_calls += CALLS_BETWEEN_TRIES;
	cost_ns = 2 * MeasureReadCost(running.clock) * (double) window_calls;
	if (cost_ns < NEGLIGIBLE_SHARE * (double) (now - window_began))
		window_began = 0;
	return window_began != 0 && cost_ns >= NEGLIGIBLE_NS;
}

/*
 * Returns PURPOSE_EXPLAIN, which gets more frequent samples, if an EXPLAIN in mode "auto" is waiting for these times.
 */
static Purpose
FindPurpose(void)
{
	for (const Frame *frame = running.frame; frame; frame = frame->outer)
		if (frame->query && frame->query->is_explained && frame->mode == MODE_AUTO)
			return PURPOSE_EXPLAIN;
	return PURPOSE_LOG;
}

/* Adds a CallStats to sampling.estimated. The self time that it has so far was measured exactly, and so is settled. */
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

pg_noinline bool
TryToTurnHot(CallStats *stats)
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
	if (!sampling.is_wanted && sampling.problem == NULL && SamplingIsWorthwhile())
		sampling.is_wanted = RequestSamples(FindPurpose());
	stats->calls = running.hot_calls - CALLS_BETWEEN_TRIES;
	return false;
}

/* Moves self time from an owner to a call inside it, and settles that time. "to" may be the owner itself. */
static void
MoveEstimatedTime(CallStats *owner, CallStats *to, int64 ns)
{
	owner->self_ns -= ns;
	to->self_ns += ns;
	to->settled_ns += ns;
	to->sampled_ns += ns;
}

/* Records, for the variance, that "ns" was given out on the evidence of sample_count samples. */
static void
CountPiece(int64 ns, uint32 sample_count)
{
	pieces_ns += (double) ns;
	pieces_squared += (double) ns * (double) ns / sample_count;
}

/*
 * Returns the CallStats of the innermost call that my_position shows. Unlike GetInnermostStats, it does not descend to
 * nodes that have no wrapper of ours, such as a Hash. PostgreSQL times those itself, and TakeCoreTime moves that time
 * out of the nearest caller that has a wrapper.
 */
static CallStats *
GetInnermostWrappedStats(void)
{
	const TimedNode *timed = GetRunningNode(LOAD(my_position->node));

	if (running.frame->quick_call)
		return running.frame->quick_call;
	return timed && timed->stats ? timed->stats : running.frame->root;
}

/*
 * Moves the owner's unsettled time, except for kept_ns, to the innermost call. Returns the time moved. The owner must
 * have been charged up to now.
 */
static int64
MoveToInnermostCall(int64 kept_ns)
{
	CallStats *owner = running.owner;
	CallStats *innermost = GetInnermostWrappedStats();
	int64 ns = Max(owner->self_ns - owner->settled_ns - kept_ns, 0);

	MoveEstimatedTime(owner, innermost, ns);
	AddToCallers(innermost, owner, ns);
	return ns;
}

void
ApplySamples(const SampleBatch *batch)
{
	if (batch->sample_count > 0 && sampling.is_on)
	{
		sampling.samples += batch->sample_count;
		if (running.owner->is_estimated)
			CountPiece(MoveToInnermostCall(batch->uncovered_ns), batch->sample_count);
	}
	else if (batch->sample_count > 0 && sampling.is_wanted && sampling.problem == NULL)
	{
		sampling.is_on = true;
		pieces_ns = pieces_squared = 0;
	}

	if (batch->problem)
		GiveUpEstimates(batch->problem);
	if (batch->has_ended)
		EndSampling();
}

RARELY_CALLED void
CloseHotCall(void)
{
	CallStats *innermost = GetInnermostWrappedStats();

	ChargeOwner(ReadNow(running.clock));

	/* No sample decided where this time goes, so keep it out of sampled_ns, from which the variance is computed. */
	innermost->sampled_ns -= MoveToInnermostCall(0);
}

double
VarianceSoFar(const CallStats *stats)
{
	double piece = pieces_ns > 0 ? pieces_squared / pieces_ns : 0;
	double own = (double) stats->sampled_ns;

	if (!stats->is_estimated || piece == 0)
		return stats->variance;

	/*
	 * This is the variance of a binomial share, where "piece" is the typical time per sample. One piece squared is
	 * added, because even a call that no sample found may have run for about that long.
	 */
	return stats->variance + piece * (own * Max(1 - own / pieces_ns, 0) + piece);
}

/*
 * Returns the owner of a hot CallStats: its nearest caller that has is_estimated set but not is_hot. Returns NULL if
 * "stats" is not hot, or if SettleEstimates is not settling that owner now, which shows in a weight of 0.
 */
static CallStats *
FindOwner(const CallStats *stats)
{
	CallStats *owner = stats->is_hot ? stats->caller : NULL;

	for (int steps = 0; owner && (owner->is_hot || !owner->is_estimated); steps++)
		owner = steps < MAX_CALLERS ? owner->caller : NULL;
	return owner && owner->weight > 0 ? owner : NULL;
}

/*
 * Gives a hot CallStats its share of the owner's time since the last sample. No sample says where that time went, so
 * it is shared in proportion to the self times so far. owner->weight is the sum of the weights that have yet to get a
 * share.
 */
static void
ShareUnsampledTime(CallStats *stats, CallStats *owner)
{
	int64 weight = Max(stats->self_ns, 0);
	int64 ns = (int64) ((double) Max(owner->self_ns - owner->settled_ns, 0) * (double) weight / (double) owner->weight);

	owner->weight -= weight;
	MoveEstimatedTime(owner, stats, ns);
	for (; stats != owner; stats = stats->caller)
	{
		if (stats->total_ns > 0)
			stats->startup_ns += (int64) ((double) ns * (double) stats->startup_ns / (double) stats->total_ns);
		stats->total_ns += ns;
	}
}

#define FOR_EACH_ESTIMATED(stats, until) \
	for (CallStats *stats = sampling.estimated; stats && stats != (until); stats = stats->next_estimated)

void
SettleEstimates(const CallStats *until)
{
	CallStats *rest = NULL;
	CallStats *owner;

	/* An owner's weight is its own settled time plus the self times of its hot calls. The 1 keeps it above 0. */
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
			ShareUnsampledTime(stats, owner);

	/* Each owner keeps what is left. The variance is at least 1, because 0 would mean that the time is exact. */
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
