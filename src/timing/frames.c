/*
 * frames.c
 *	  The stack of frames, and the slow path to which a tripped guard leads.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "timing/timing.h"

/* More than this is no slew, but a fault or a change of core's clock. */
#define MAX_SLEW 0.11

static CallStats nobody = {.row = NO_ROW};

Running running = {.owner = &nobody, .clock = MODE_OFF};
const Observer *observer;

static Frame *outermost;
static const Frame *observed;
static int64 next_refresh = PG_INT64_MAX;

static pg_attribute_always_inline uintptr_t
FindHotKey(const TimedQuery *query)
{
	return query && (sampling.is_on || !query->is_timed) ? WrapperKey(query->desc->estate, query->hot_wrapper_id) : 0;
}

static pg_noinline void
TakeInSamples(void)
{
	SampleBatch batch;

	CollectSamples(&batch);
	ApplySamples(&batch);
	if (observer)
		observer->collect(&batch);
}

/* The sampler leaves a sample, and then trips the guards. We reset them, and then look for samples. */
static void
ResetGuards(void)
{
	STORE(my_position->hot_key, FindHotKey(running.frame ? running.frame->query : NULL));
	STORE(my_position->slow_path_at, next_refresh);
	if (!sampling.is_requested)
		return;
	FullBarrier();
	if (SamplesAreWaiting())
		TripGuards(my_position);
}

pg_noinline int64
RunSlowPath(void)
{
	int64 now = ReadNow(running.clock);

	ChargeOwner(now);
	NoticeSpills();
	if (sampling.is_requested && SamplesAreWaiting())
		TakeInSamples();
	if (now >= next_refresh)
		next_refresh = now + observer->refresh();
	ResetGuards();
	return now;
}

static pg_noinline Frame *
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

static pg_attribute_always_inline void
SwitchTo(Frame *frame, const TimedQuery *query, int32 row, int32 node)
{
	Position *position = my_position;
	TimedNode **by_id = query ? query->by_id : NULL;
	uint32 id_limit = query ? query->id_limit : 0;
	uintptr_t hot_key = FindHotKey(query);

	running.frame = frame;
	running.by_id = by_id;
	running.id_limit = id_limit;
	STORE(position->run, 0);
	STORE_RELEASE(position->node, node);
	STORE_RELEASE(position->run, query ? (uintptr_t) query->desc : 0);
	STORE(position->row, row);
	STORE(position->hot_key, hot_key);
}

/* A plan inside a utility statement may have the same root as that. */
static pg_attribute_always_inline void
Push(Frame *frame, CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode)
{
	NoticeSpills();
	KeepTimedNode();
	frame->nest_level = GetCurrentTransactionNestLevel();
	frame->activation = NULL;
	frame->root = root;
	frame->caller = caller;
	frame->query = query;
	frame->mode = mode;
	frame->outer_owner = running.owner;
	frame->outer_row = LOAD(my_position->row);
	frame->outer_node = LOAD(my_position->node);
	if (root != caller)
		root->caller = caller;
	if (query)
		ChooseWrappers(query);
	SwitchTo(frame, query, root->row, NO_NODE);
	if (query)
		BeginNodes(query, root);
}

/* Returns the time, having charged the owner up to it. */
static inline int64
PassExactBoundary(void)
{
	int64 now = ReadNow(running.clock);

	if (unlikely(now >= LOAD(my_position->slow_path_at)))
		return RunSlowPath();
	ChargeOwner(now);
	return now;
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

/* A line is a call from its function. So it is exact or hot like any other, but needs no frame of its own. */
void
SwitchLine(Frame *frame, CallStats *line)
{
	bool was_exact = running.owner != frame->owner_of_hot_lines;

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

/* The counter may have been given up since the last frame. */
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

	frame->core_began = query && CoreUsesCounter() ? ReadCoreClock() : 0;

	running.clock = clock;
	running.scale = GetCounterScale();
	running.hot_calls = CallsBeforeHot(mode, clock);
	Push(frame, root, caller, query, mode);
	root->settled_ns = root == frame->outer_owner ? root->settled_ns : root->self_ns;
	root->is_hot = false;
	running.owner = root;
	running.since = frame->began = ReadNow(clock);

	/* A look that is due stays so on the new clock. */
	if (observer)
		next_refresh += TicksBetween(frame->outer_since, frame->began);
	ResetGuards();
	return frame;
}

void
ObserveFrame(const Observer *new_observer, int64 first_refresh_ns)
{
	observer = new_observer;
	observed = running.frame;
	next_refresh = observed->began + first_refresh_ns;
	if (!GuardsAreTripped())
		STORE(my_position->slow_path_at, next_refresh);
}

/* auto_explain logs a duration that core measures inside all hooks. No estimate may take what that leaves out. */
static void
KeepTimeInHooks(const Frame *frame, int64 ns)
{
	const Instrumentation *duration = frame->query ? QueryInstr(frame->query->desc) : NULL;
	int64 inside_ns = duration && !InstrBaseIsOpen(duration) ? InstrBaseTotalNs(duration) - frame->duration_before : 0;

	if (inside_ns > 0 && inside_ns < ns)
		frame->root->settled_ns = Min(frame->root->settled_ns + ns - inside_ns, frame->root->self_ns);
}

/* Converts by the frame's own ratio of time to ticks, so that its nodes agree with core's clock. */
static inline bool
StopClock(const Frame *frame, RunLength *length)
{
	SpanLength span;

	*length = (RunLength){TicksBetween(frame->began, running.since), 1};
	if (running.clock == MODE_SYSTEM)
		return true;
	span = EndTickSpan(&frame->span);
	length->correction = (double) span.scale / (double) running.scale;
	length->ns = span.sound ? Max((int64) ((double) length->ns * length->correction), 0) : span.ns;
	return span.sound;
}

/* Core's own reading of the counter is not slewed as the system clock is. In its plan, our times must agree with its.
 */
static inline RunLength
ConvertToCoresClock(const Frame *frame, RunLength length)
{
	double factor = 1;

	if (CoreUsesCounter() && frame->core_began != 0 && length.ns >= ONE_MILLISECOND)
		factor = (double) (ReadCoreClock() - frame->core_began) / (double) length.ns;
	if (factor < 1 - MAX_SLEW || factor > 1 + MAX_SLEW)
		return length;
	return (RunLength){(int64) ((double) length.ns * factor), length.correction * factor};
}

/* Returns the frame's time. What we do here goes to the outer frame, whose clock has run on. */
static pg_noinline int64
CloseAnchoredFrame(const Frame *frame)
{
	TimedQuery *query = frame->query;
	RunLength length;
	bool is_sound = StopClock(frame, &length);
	RunLength for_core = ConvertToCoresClock(frame, length);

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

/* The owner must have been charged up to now, unless the frame is hot. Cannot fail. */
static pg_attribute_always_inline void
Pop(const Frame *frame)
{
	int64 ns = TicksBetween(frame->began, running.since);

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

void
LeaveFrame(Frame *frame)
{
	/* C code can catch an error without a subtransaction. */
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

void
AbandonFrames(int depth)
{
	while (running.frame && running.frame->depth >= depth)
	{
		const Frame *frame = running.frame;

		ChargeOwner(ReadNow(running.clock));
		if (sampling.is_requested && SamplesAreWaiting())
			TakeInSamples();
		if (frame->query)
			BreakOffNodes(frame);

		/* An exact call tells its hot callers of its time only when it returns. */
		if (frame->is_hot && running.owner != frame->outer_owner)
			AddToCallers(
				frame->caller, frame->outer_owner, TicksBetween(frame->outer_owner->charged_at, running.since));
		Pop(frame);
	}
}

/* Must be called before the query's memory goes. */
void
AbandonFramesOfQuery(const TimedQuery *query)
{
	for (const Frame *frame = query->is_running ? running.frame : NULL; frame; frame = frame->outer)
		if (frame->query == query)
			AbandonFrames(frame->depth);
}
