/*
 * frames.c
 *	  The stack of frames, and the slow path that collects samples.
 *
 * A frame is one level of nesting: planning, executor start-up, a run of a query, a utility statement, a trigger or a
 * function. Entering one saves the "owner" (the CallStats that is being charged with the passing time) and the
 * "position" (where this backend is, as the sampler reads it). Leaving the frame restores both. A frame's "root" is the
 * CallStats that gets its time outside any plan node. An exact frame reads the clock at both ends and a hot frame does
 * not. An anchored frame is an exact frame that also chooses and checks the clock, and whose times are final when it
 * ends.
 *
 * The "guards" are the position's hot_key and slow_path_at. The sampler overwrites ("trips") them when it has left a
 * sample, which sends the next call or return to RunSlowPath. state.h explains all this with examples. The "observer"
 * is the set of callbacks of the profile that is being recorded, if there is one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "timing/timing.h"

/* The owner outside all frames, so that running.owner is never NULL. */
static CallStats dummy_owner = {.row = NO_ROW};

Running running = {.owner = &dummy_owner, .clock = MODE_OFF};
const Observer *observer;

static Frame *outermost;				  /* the first of the allocated frames, whether in use or not */
static const Frame *observed;			  /* the frame whose end removes the observer */
static int64 next_refresh = PG_INT64_MAX; /* when observer->refresh is due, in ns on running.clock */

/*
 * Returns the value of hot_key that admits the query's hot wrappers, which call a node without reading a clock. Returns
 * 0 if no call may be hot.
 */
static pg_attribute_always_inline uintptr_t
FindHotKey(const TimedQuery *query)
{
	return query && (sampling.is_on || !query->is_timed) ? WrapperKey(query->desc->estate, query->hot_wrapper_id) : 0;
}

static pg_noinline void
CollectAndApplySamples(void)
{
	SampleBatch batch;

	CollectSamples(&batch);
	ApplySamples(&batch);
	if (observer)
		observer->collect(&batch);
}

/* Returns the untripped value of slow_path_at: what running.clock will read at next_refresh. */
static inline int64
FindRefreshReading(void)
{
	double ticks;

	if (next_refresh == PG_INT64_MAX || !IsCounter(running.clock))
		return next_refresh;
	ticks = (double) next_refresh * (double) SCALE_NS / (double) (int64) running.scale;
	return FLOAT8_FITS_IN_INT64(ticks) ? (int64) ticks : PG_INT64_MAX;
}

/*
 * Gives the guards their untripped values.
 *
 * The sampler first leaves a sample and then trips the guards. We go in the opposite order: first reset the guards,
 * then check for samples. So if our stores overwrite a trip, we see its sample and trip the guards again ourselves.
 */
static void
ResetGuards(void)
{
	STORE(my_position->hot_key, FindHotKey(running.frame ? running.frame->query : NULL));
	STORE(my_position->slow_path_at, FindRefreshReading());
	if (!sampling.is_requested)
		return;
	FullBarrier();
	if (SamplesAreWaiting())
		TripGuards(my_position);
}

RARELY_CALLED int64
RunSlowPath(void)
{
	int64 now = ReadNow(running.clock);

	ChargeOwner(now);
	NoticeSpills();
	if (sampling.is_requested && SamplesAreWaiting())
		CollectAndApplySamples();
	if (now >= next_refresh)
		next_refresh = now + observer->refresh();
	ResetGuards();
	return now;
}

/*
 * Allocates the frame for the next depth. Before a process's first frame, also sets up its position, and the mailbox in
 * which the sampler leaves its samples.
 */
static RARELY_CALLED Frame *
AddFrame(void)
{
	Frame *frame = MemoryContextAllocZero(TopMemoryContext, sizeof(Frame));

	frame->outer = running.frame;
	frame->depth = NextFrameDepth();
	if (running.frame)
		return running.frame->inner = frame;

	SharePosition();
	PrepareRequests();
	return outermost = frame;
}

static inline Frame *
GetNextFrame(void)
{
	Frame *frame = running.frame ? running.frame->inner : outermost;

	return likely(frame) ? frame : AddFrame();
}

/* Makes "frame" the innermost frame, in both "running" and the position. "frame" is NULL on leaving the outermost. */
static pg_attribute_always_inline void
SwitchTo(Frame *frame, const TimedQuery *query, int32 row, int32 node)
{
	Position *position = my_position;
	TimedNode **by_id = query ? query->by_id : NULL;
	Tally *tallies = query ? query->tallies : NULL;
	uint32 id_limit = query ? query->id_limit : 0;
	uint32 tally_limit = query ? query->tally_limit : 0;
	uintptr_t hot_key = FindHotKey(query);

	running.frame = frame;
	running.by_id = by_id;
	running.tallies = tallies;
	running.id_limit = id_limit;
	running.tally_limit = tally_limit;

	/* Clear "run" while "node" changes, so that the position never pairs one query with a node of another. */
	STORE(position->run, 0);
	STORE_RELEASE(position->node, node);
	STORE_RELEASE(position->run, query ? (uintptr_t) query->desc : 0);
	STORE(position->row, row);
	STORE(position->hot_key, hot_key);
}

/* Fills in the fields that every frame has, and makes it the innermost frame. Leaves running.owner alone. */
static pg_attribute_always_inline void
Push(Frame *frame, CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode)
{
	NoticeSpills();
	SaveNodeAsHistorySite();
	frame->nest_level = GetCurrentTransactionNestLevel();
	frame->activation = NULL;
	frame->quick_call = NULL;
	frame->root = root;
	frame->caller = caller;
	frame->query = query;
	frame->mode = mode;
	frame->outer_owner = running.owner;
	frame->outer_row = LOAD(my_position->row);
	frame->outer_node = LOAD(my_position->node);

	/* A plan inside a utility statement may share that statement's root, which must not become its own caller. */
	if (root != caller)
		root->caller = caller;
	if (query)
		ChooseWrappers(query);
	SwitchTo(frame, query, root->row, NO_NODE);
	if (query)
		BeginNodes(query, root);
}

/*
 * Reads the clock where an exact call begins or ends, and takes the slow path if slow_path_at says so. Returns the
 * time, having charged the owner up to it.
 */
static inline int64
PassExactBoundary(void)
{
	int64 reading = ReadTicks(running.clock);

	if (SlowPathIsDue(reading))
		return RunSlowPath();
	ChargeOwner(TimeOfReading(running.clock, reading));
	return running.since;
}

Frame *
EnterFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode)
{
	TimingMode outer_mode = running.frame ? running.frame->mode : MODE_OFF;
	bool is_timed = query == NULL || query->is_timed;
	Frame *frame;

	if (unlikely(is_timed && (mode != outer_mode || (query && query->needs_anchor))))
		return AnchorFrame(root, caller, query, mode);
	frame = GetNextFrame();
	if (unlikely(GuardsAreTripped()))
		RunSlowPath();

	frame->is_anchored = false;
	frame->is_hot = root == caller || DecideHotCall(root);
	if (!frame->is_hot)
		frame->began = PassExactBoundary();
	Push(frame, root, caller, query, outer_mode);
	if (!frame->is_hot)
	{
		root->calls++;
		running.owner = root;
	}
	return frame;
}

void
SwitchLine(Frame *frame, CallStats *line)
{
	bool was_exact = running.owner != frame->owner_of_hot_lines;

	Assert(frame == running.frame && frame->activation != NULL);

	/*
	 * A PL/pgSQL line counts as an exact or hot call from its function, but needs no frame. First end the running line.
	 */
	STORE(my_position->hot_key, 0);
	if (was_exact)
	{
		int64 ns = TicksBetween(frame->line_began, PassExactBoundary());

		running.owner = frame->owner_of_hot_lines;
		AddToCallers(frame->function, running.owner, ns);
	}
	else
	{
		if (GuardsAreTripped())
			RunSlowPath();
		if (!sampling.is_on && sampling.is_wanted && running.owner != frame->root)
			CloseHotCall();
	}

	if (line != frame->function && !DecideHotCall(line))
	{
		frame->line_began = was_exact ? running.since : PassExactBoundary();
		line->calls++;
		running.owner = line;
	}
	frame->root = line;
	STORE(my_position->row, line->row);
}

/*
 * Chooses an anchored frame's clock, and begins checking the cycle counter. If a fault has been found, now or earlier,
 * this process may have stopped using the counter, so the clock is chosen again.
 */
static inline TimingMode
StartClock(TickSpan *span, const TimedQuery *query, TimingMode mode)
{
	TimingMode clock = ChooseClock(mode).clock;

	if (clock != MODE_SYSTEM)
		BeginTickSpan(span);
	if (likely(GetCounterHealth()->faults == 0))
		return clock;
	if (query && mode != MODE_SYSTEM)
		ReportEarlierFault(query);
	return ChooseClock(mode).clock;
}

pg_noinline Frame *
AnchorFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode)
{
	Frame *frame = GetNextFrame();
	TimingMode clock = StartClock(&frame->span, query, mode);

	if (running.clock != MODE_OFF)
		frame->outer_since = PassExactBoundary();
	else
		BeginSampling();
	frame->is_anchored = true;
	frame->is_hot = false;
	frame->outer_clock = running.clock;
	frame->outer_scale = running.scale;
	frame->outer_hot_calls = running.hot_calls;
	frame->outer_next_refresh = next_refresh;
	frame->estimated_before = sampling.estimated;
	frame->samples_before = sampling.samples;
	frame->duration_before = query && QueryInstr(query->desc) ? InstrBaseTotalNs(QueryInstr(query->desc)) : 0;

	frame->core_began = query && CoreUsesCounter() ? ReadBothClocks() : (ClockPair){0};

	running.clock = clock;
	running.scale = GetCounterScale();
	running.hot_calls = CallsBeforeHot(mode, clock);
	Push(frame, root, caller, query, mode);
	root->settled_ns = root == frame->outer_owner ? root->settled_ns : root->self_ns;
	root->is_hot = false;
	running.owner = root;
	running.since = frame->began = ReadNow(clock);

	/* Convert next_refresh to the new clock, so that the refresh stays due at the same moment. */
	if (observer)
		next_refresh += TicksBetween(frame->outer_since, frame->began);
	ResetGuards();
	return frame;
}

void
ObserveFrame(const Observer *new_observer, int64 first_refresh_ns)
{
	Assert(running.frame != NULL && running.frame->is_anchored);
	observer = new_observer;
	observed = running.frame;
	next_refresh = observed->began + first_refresh_ns;
	if (!GuardsAreTripped())
		STORE(my_position->slow_path_at, FindRefreshReading());
}

/*
 * Keeps with the frame's root the part of "ns", the frame's length, that was spent in executor hooks. That part is
 * added to settled_ns, so that SettleEstimates does not share it out. auto_explain logs a duration that core measures
 * inside all hooks, and the times of hot nodes could otherwise exceed that duration.
 */
static void
KeepTimeInHooks(const Frame *frame, int64 ns)
{
	const Instrumentation *duration = frame->query ? QueryInstr(frame->query->desc) : NULL;
	int64 inside_ns =
		duration && !InstrBaseIsTiming(duration) ? InstrBaseTotalNs(duration) - frame->duration_before : 0;

	if (inside_ns > 0 && inside_ns < ns)
		frame->root->settled_ns = Min(frame->root->settled_ns + ns - inside_ns, frame->root->self_ns);
}

/*
 * Computes an anchored frame's length. Returns false if the cycle counter misbehaved during the frame.
 *
 * Ticks are converted by the ratio of system time to ticks over this very frame, not by the calibration, so that the
 * nodes' times agree with what core measures on the system clock.
 */
static inline bool
StopClock(const Frame *frame, RunLength *length)
{
	SpanLength span;

	*length = (RunLength){TicksBetween(frame->began, running.since), 1};
	if (running.clock == MODE_SYSTEM)
		return true;
	span = EndTickSpan(&frame->span);
	length->correction = (double) span.scale / (double) running.scale;
	length->ns = span.is_reliable ? Max((int64) ((double) length->ns * length->correction), 0) : span.ns;
	return span.is_reliable;
}

/* Rescales a run's length to core's clock, so that in one plan our times agree with core's; see core_clock.c. */
static inline RunLength
ConvertToCoreClock(const Frame *frame, RunLength length)
{
	double factor = CoreUsesCounter() ? FindCoreClockRate(frame->core_began, length.ns) : 1;

	return (RunLength){(int64) ((double) length.ns * factor), length.correction * factor};
}

/*
 * Makes an anchored frame's estimates final, passes its times to core and to the observer, and returns to the outer
 * frame's clock. Returns the frame's length. The time spent in this function is later charged to the outer frame's
 * owner.
 */
static pg_noinline int64
CloseAnchoredFrame(const Frame *frame)
{
	TimedQuery *query = frame->query;
	RunLength length;
	bool is_sound = StopClock(frame, &length);
	RunLength for_core = ConvertToCoreClock(frame, length);

	if (unlikely(sampling.estimated != frame->estimated_before))
	{
		KeepTimeInHooks(frame, length.ns);
		SettleEstimates(frame->estimated_before);
	}
	if (query)
	{
		query->is_unreliable |= !is_sound;
		query->samples += query->is_estimated ? sampling.samples - frame->samples_before : 0;
		query->why_exact = sampling.problem ? sampling.problem : query->why_exact;
		CloseNodes(frame, &for_core);
		is_sound = !query->is_unreliable;
	}
	if (observer && !is_sound)
		observer->unreliable();
	if (observer && frame == observed)
	{
		observer->end(length.ns);
		observer = NULL;
		observed = NULL;
	}

	running.clock = frame->outer_clock;
	running.scale = frame->outer_scale;
	running.hot_calls = frame->outer_hot_calls;
	running.since = frame->outer_since + length.ns;
	next_refresh = frame->outer_next_refresh;
	if (running.clock == MODE_OFF)
		EndSampling();
	return length.ns;
}

/* Removes the innermost frame. Unless that frame is hot, the owner must have been charged up to now. Cannot fail. */
static pg_attribute_always_inline void
Pop(const Frame *frame)
{
	int64 ns = TicksBetween(frame->began, running.since);

	Assert(frame == running.frame);
	NoticeSpills();
	if (frame->is_anchored)
		ns = CloseAnchoredFrame(frame);
	else if (frame->query)
		CloseNodes(frame, NULL);
	if (frame->query)
		ResetWrappers(frame->query);

	running.owner = frame->outer_owner;
	SwitchTo(frame->outer, frame->outer ? frame->outer->query : NULL, frame->outer_row, frame->outer_node);
	if (!frame->is_hot)
		AddToCallers(frame->caller, running.owner, ns);
	if (frame->is_anchored)
		ResetGuards();
}

INLINE_CALLEES void
LeaveFrame(Frame *frame)
{
	/* C code can catch an error without a subtransaction, which leaves inner frames open. */
	if (unlikely(running.frame != frame))
		AbandonFrames(frame->depth + 1);
	if (unlikely(running.frame != frame))
		return;

	if (!frame->is_hot)
		PassExactBoundary();
	else if (unlikely(GuardsAreTripped()))
		RunSlowPath();
	if (unlikely(frame->is_hot && !sampling.is_on) && sampling.is_wanted)
		CloseHotCall();
	Pop(frame);
}

pg_noinline void
CollectForQuickCall(void)
{
	RunSlowPath();
	if (!sampling.is_on && sampling.is_wanted)
		CloseHotCall();
}

RARELY_CALLED void
AbandonFrames(int depth)
{
	while (running.frame && running.frame->depth >= depth)
	{
		const Frame *frame = running.frame;

		ChargeOwner(ReadNow(running.clock));
		if (sampling.is_requested && SamplesAreWaiting())
			CollectAndApplySamples();
		if (frame->query)
			AbandonNodes(frame);

		/*
		 * An exact call adds its time to its hot callers' totals when it returns. If the error interrupted an exact
		 * call inside this hot frame, that call never returns, so add its time here.
		 */
		if (frame->is_hot && running.owner != frame->outer_owner)
			AddToCallers(
				frame->caller, frame->outer_owner, TicksBetween(frame->outer_owner->charged_at, running.since));
		Pop(frame);
	}
}

void
AbandonFramesOfQuery(const TimedQuery *query)
{
	for (const Frame *frame = query->is_running ? running.frame : NULL; frame; frame = frame->outer)
		if (frame->query == query)
			AbandonFrames(frame->depth);
}
