/*
 * wrappers.c
 *	  The functions that stand in for core's ExecProcNodeInstr, and so run for every row of every node.
 *
 * There are three kinds. CallExact reads the clock before and after the node's call, and keeps the self times current.
 * CallTallied reads the clock too, but leaves the self times to tallies.c. CallHot reads no clock, and only stores the
 * node's id in my_position, the "position" that the sampler reads. All count rows, buffers and WAL as core would.
 * Macros make a copy of each for every combination of clock, BUFFERS, WAL and vector width, so that no wrapper tests an
 * option.
 *
 * Each wrapper begins by comparing a key (see WrapperKey), and leaves the call to Dispatch if the key does not match.
 * That happens when the node needs another wrapper, when the sampler has cleared hot_key to announce a sample, and
 * when some other module has copied the wrapper to a node of another query. state.h explains the model.
 *
 * Every instruction here is paid for each row, so after changing CallExact, CallTallied or CallHot, read the
 * disassembly.
 */
#include "postgres.h"

#include "timing/timing.h"

/* The bits of a "usage" argument, and the number of their combinations. */
#define USE_BUFFERS 1
#define USE_WAL 2
#define USAGES 4

/* Numbers the wrappers, for WrapperKey. A hot wrapper reads no clock, and has MODE_SAMPLED in place of one. */
#define WRAPPER_ID(clock, usage) (USAGES * (clock) + (usage))
#define TALLYING_WRAPPER_ID(clock, usage) (WRAPPER_ID(MODE_OFF + 1, 0) + WRAPPER_ID(clock, usage))

StaticAssertDecl(sizeof(BufferUsage) % 8 == 0 && sizeof(WalUsage) % 8 == 0, "usage must consist of 64-bit words");

typedef void (*CopyFunction)(void *to, const void *from, size_t size);
typedef bool (*DiffersFunction)(const void *a, const void *b, size_t size);

/* Core's usage counters as they were when a call began. */
typedef struct Usage
{
	BufferUsage buffers;
	WalUsage wal;
} pg_attribute_aligned(64) Usage; /* so that no vector straddles a cache line */

/*
 * Adds the buffer usage since "start" to the node. Like the other rarely called functions here, it takes the slot and
 * returns it, so that the wrapper need not keep the slot in a saved register.
 */
static pg_noinline TupleTableSlot *
ChargeBuffers(NodeInstrumentation *instr, const Usage *start, TupleTableSlot *slot)
{
	InstrAddBuffers(instr, &start->buffers);
	return slot;
}

static pg_noinline TupleTableSlot *
ChargeWal(NodeInstrumentation *instr, const Usage *start, TupleTableSlot *slot)
{
	InstrAddWal(instr, &start->wal);
	return slot;
}

/*
 * Saves the usage counters in "start", and calls the node itself. In this function and those below, the clock,
 * "usage", "copy" and "differs" are compile-time constants.
 */
static pg_attribute_always_inline TupleTableSlot *
CallNode(PlanState *node, Usage *start, int usage, CopyFunction copy)
{
	if (usage & USE_BUFFERS)
		copy(&start->buffers, &pgBufferUsage, sizeof(BufferUsage));
	if (usage & USE_WAL)
		copy(&start->wal, &pgWalUsage, sizeof(WalUsage));

	/* ExecProcNodeReal must not be cached: a Parallel Hash Join changes it after start-up. */
	return node->ExecProcNodeReal(node);
}

/* After a call: counts the row, and any buffers and WAL that were used since CallNode. Returns "slot". */
static pg_attribute_always_inline TupleTableSlot *
CountCall(NodeInstrumentation *instr, const Usage *start, TupleTableSlot *slot, int usage, DiffersFunction differs)
{
	if (likely(!TupIsNull(slot)))
		InstrCountRow(instr);

	/* Most calls touch no buffer. No single counter tells us that, so compare the whole struct. */
	if ((usage & USE_BUFFERS) && unlikely(differs(&start->buffers, &pgBufferUsage, sizeof(BufferUsage))))
		slot = ChargeBuffers(instr, start, slot);
	if ((usage & USE_WAL) && unlikely(differs(&start->wal, &pgWalUsage, sizeof(WalUsage))))
		slot = ChargeWal(instr, start, slot);
	return slot;
}

/*
 * Finishes an exact call that took "ns", in two less common cases. The first call of a loop is start-up time. And if
 * the caller's own call is not exact, it and any such callers above it need "ns" added to their totals.
 */
static pg_noinline TupleTableSlot *
CloseFirstOrNestedCall(const PlanState *node, CallStats *stats, int64 ns, TupleTableSlot *slot)
{
	if (HasNewSpills())
		ChargeSpills(FindRunningNode(node));

	/* Mark the loop as begun only after the call: an index scan may rescan itself in mid-call, which ends a loop. */
	if (!InstrLoopHasBegun(stats->instr))
		stats->startup_ns += ns;
	InstrBeginLoop((NodeInstrumentation *) stats->instr);
	AddToCallers(stats->caller, running.owner, ns);
	return slot;
}

/*
 * Makes an exact call: charges the time so far to the previous owner, and makes this node the owner (the CallStats
 * that gets the passing time) until it returns.
 *
 * RunSlowPath, which collects samples, comes before each change of the position, so that a sample goes to the node that
 * the sampler saw. On some CPUs, reading the cycle counter waits for all earlier loads. So each of the two clock reads
 * comes before our own bookkeeping, which the CPU can then overlap with the work that follows.
 */
static pg_attribute_always_inline TupleTableSlot *
CallExact(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	int64 reading = ReadTicks(clock);
	int32 id = node->plan->plan_node_id;
	const TimedNode *timed = GetRunningNode(id);
	CallStats *owner = running.owner;
	int32 caller = LOAD(my_position->node);
	CallStats *stats;
	NodeInstrumentation *instr;
	Usage start;
	TupleTableSlot *slot;
	int64 began;
	int64 now;

	if (unlikely(!timed || timed->key != WrapperKey(node, WRAPPER_ID(clock, usage)) ||
			timed->stats->calls >= running.hot_calls))
		return Dispatch(node);
	stats = timed->stats;
	stats->calls++;
	began = SlowPathIsDue(reading) ? RunSlowPath() : TimeOfReading(clock, reading);
	ChargeOwner(began);
	running.owner = stats;
	STORE(my_position->node, id);

	slot = CallNode(node, &start, usage, copy);

	reading = ReadTicks(clock);
	instr = node->instrument;
	slot = CountCall(instr, &start, slot, usage, differs);
	now = SlowPathIsDue(reading) ? RunSlowPath() : TimeOfReading(clock, reading);
	stats->self_ns += TicksBetween(running.since, now);
	stats->total_ns += TicksBetween(began, now);
	running.since = now;
	running.owner = owner;
	STORE(my_position->node, caller);
	if (unlikely(!InstrLoopHasBegun(instr) || stats->caller != owner))
		return CloseFirstOrNestedCall(node, stats, TicksBetween(began, now), slot);
	return slot;
}

/* Ends a tallied call at the reading "now". */
static pg_attribute_always_inline void
AddToTally(Tally *tally, int64 now)
{
	tally->ticks += TicksBetween(tally->began, now);
	tally->began = 0;
	STORE(my_position->node, tally->caller);
}

/* Ends a tallied call that is the first of its loop, or at whose end RunSlowPath is due. */
static pg_noinline TupleTableSlot *
CloseTalliedCall(const PlanState *node, Tally *tally, int64 now, TupleTableSlot *slot)
{
	if (SlowPathIsDue(now))
		RunSlowPath();
	if (HasNewSpills())
		ChargeSpills(FindRunningNode(node));
	if (!InstrLoopHasBegun(node->instrument))
		tally->startup_ticks += TicksBetween(tally->began, now);
	InstrBeginLoop(node->instrument);
	AddToTally(tally, now);
	return slot;
}

/*
 * Makes a tallied call: stores in the position which node is running, and adds the call's ticks to the node's tally.
 * As in CallExact, the clock reads come first.
 */
static pg_attribute_always_inline TupleTableSlot *
CallTallied(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	int64 began = ReadTicks(clock);
	uint32 id = (uint32) node->plan->plan_node_id;
	Tally *tally;
	NodeInstrumentation *instr;
	Usage start;
	TupleTableSlot *slot;
	int64 now;

	if (unlikely(id >= running.tally_limit))
		return Dispatch(node);
	tally = &running.tallies[id];
	if (unlikely(tally->key != WrapperKey(node, TALLYING_WRAPPER_ID(clock, usage))) ||
		unlikely(tally->caller != LOAD(my_position->node)))
		return Dispatch(node);
	if (SlowPathIsDue(began))
		RunSlowPath();
	tally->began = began;
	STORE(my_position->node, (int32) id);

	slot = CallNode(node, &start, usage, copy);

	now = ReadTicks(clock);
	instr = node->instrument;
	slot = CountCall(instr, &start, slot, usage, differs);
	if (unlikely(!InstrLoopHasBegun(instr) || SlowPathIsDue(now)))
		return CloseTalliedCall(node, tally, now, slot);
	AddToTally(tally, now);
	return slot;
}

/* Ends a hot call during which a sample arrived or sampling stopped. */
static pg_noinline TupleTableSlot *
CollectAndCloseHotCall(NodeInstrumentation *instr, int32 caller, TupleTableSlot *slot)
{
	RunSlowPath();
	if (!sampling.is_on && sampling.is_wanted)
		CloseHotCall();
	STORE(my_position->node, caller);
	InstrBeginLoop(instr);
	return slot;
}

/* Makes a hot call: only stores in the position which node is running. Reads no clock, and needs no TimedNode. */
static pg_attribute_always_inline TupleTableSlot *
CallHot(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	Position *position = my_position;
	int32 caller = LOAD(position->node);
	NodeInstrumentation *instr;
	Usage start;
	TupleTableSlot *slot;

	if (unlikely(LOAD(position->hot_key) != WrapperKey(node->state, WRAPPER_ID(clock, usage))))
		return Dispatch(node);

	STORE(position->node, node->plan->plan_node_id);
	slot = CallNode(node, &start, usage, copy);
	instr = node->instrument;
	slot = CountCall(instr, &start, slot, usage, differs);

	position = my_position;
	if (unlikely(LOAD(position->hot_key) == 0))
		return CollectAndCloseHotCall(instr, caller, slot);
	STORE(position->node, caller);
	InstrBeginLoop(instr);
	return slot;
}

/*
 * The next two wrappers are for a node that needs CallSpecial only to show the sampler the Instrumentation of a Hash or
 * bitmap child (to "publish" it), which it does in the first call of each loop. The other calls skip CallSpecial, whose
 * cost shows in a hash join that does little per row.
 */
static pg_attribute_always_inline bool
BeginsLoop(const PlanState *node)
{
	return unlikely(node->instrument == NULL || !InstrLoopHasBegun(node->instrument));
}

static pg_attribute_always_inline TupleTableSlot *
CallHotPublishing(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	return BeginsLoop(node) ? CallSpecial(node) : CallHot(node, clock, usage, copy, differs);
}

static pg_attribute_always_inline TupleTableSlot *
CallTalliedPublishing(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	return BeginsLoop(node) ? CallSpecial(node) : CallTallied(node, clock, usage, copy, differs);
}

#define DEFINE_WRAPPER(name, call, clock, usage, width, target) \
	static target NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *name(PlanState *node) \
	{ \
		return call(node, clock, usage, Copy##width, Differs##width); \
	}

#define DEFINE_WRAPPERS(name, call, clock) \
	DEFINE_WRAPPER(name, call, clock, 0, Narrow, ) \
	DEFINE_WRAPPER(name##Buffers, call, clock, USE_BUFFERS, Narrow, ) \
	DEFINE_WRAPPER(name##Wal, call, clock, USE_WAL, Narrow, ) \
	DEFINE_WRAPPER(name##Both, call, clock, USE_BUFFERS | USE_WAL, Narrow, ) \
	DEFINE_WRAPPER(name##BuffersWide, call, clock, USE_BUFFERS, Wide, WIDE_TARGET) \
	DEFINE_WRAPPER(name##BothWide, call, clock, USE_BUFFERS | USE_WAL, Wide, WIDE_TARGET)

/* An initializer for an array that is indexed by vector width (narrow, wide) and then by usage. */
#define LIST_WRAPPERS(name) \
	{ \
		{name, name##Buffers, name##Wal, name##Both}, {name, name##BuffersWide, name##Wal, name##BothWide}, \
	}

DEFINE_WRAPPERS(CallTsc, CallExact, MODE_TSC)
DEFINE_WRAPPERS(CallOrdered, CallExact, MODE_TSC_ORDERED)
DEFINE_WRAPPERS(CallSystem, CallExact, MODE_SYSTEM)
DEFINE_WRAPPERS(CallSampled, CallHot, MODE_SAMPLED)
DEFINE_WRAPPERS(CallSampledPublishing, CallHotPublishing, MODE_SAMPLED)
DEFINE_WRAPPERS(TallyTsc, CallTallied, MODE_TSC)
DEFINE_WRAPPERS(TallyOrdered, CallTallied, MODE_TSC_ORDERED)
DEFINE_WRAPPERS(TallySystem, CallTallied, MODE_SYSTEM)
DEFINE_WRAPPERS(TallyTscPublishing, CallTalliedPublishing, MODE_TSC)

/* Only MODE_TSC has a CallTalliedPublishing wrapper. The other clocks cost so much that CallSpecial adds little. */
static pg_noinline void
ChooseTallyingWrappers(TimedQuery *query, int width, int usage)
{
	static const ExecProcNodeMtd wrappers[MODE_OFF + 1][2][USAGES] = {
		[MODE_TSC] = LIST_WRAPPERS(TallyTsc),
		[MODE_TSC_ORDERED] = LIST_WRAPPERS(TallyOrdered),
		[MODE_SYSTEM] = LIST_WRAPPERS(TallySystem),
	};
	static const ExecProcNodeMtd publishing_wrappers[2][USAGES] = LIST_WRAPPERS(TallyTscPublishing);

	query->tallying_wrapper = wrappers[query->clock][width][usage];
	query->tallying_publishing_wrapper = query->clock == MODE_TSC ? publishing_wrappers[width][usage] : CallSpecial;
	query->tallying_wrapper_id = TALLYING_WRAPPER_ID(query->clock, usage);
	query->scale = IsCounter(query->clock) ? running.scale : SCALE_NS;
}

void
ChooseWrappers(TimedQuery *query)
{
	static const ExecProcNodeMtd wrappers[MODE_OFF + 1][2][USAGES] = {
		[MODE_TSC] = LIST_WRAPPERS(CallTsc),
		[MODE_TSC_ORDERED] = LIST_WRAPPERS(CallOrdered),
		[MODE_SYSTEM] = LIST_WRAPPERS(CallSystem),
		[MODE_SAMPLED] = LIST_WRAPPERS(CallSampled),
	};
	static const ExecProcNodeMtd publishing_wrappers[2][USAGES] = LIST_WRAPPERS(CallSampledPublishing);
	int usage =
		((query->options & INSTRUMENT_BUFFERS) ? USE_BUFFERS : 0) | ((query->options & INSTRUMENT_WAL) ? USE_WAL : 0);
	int width = usage && HasWideVectors() ? 1 : 0;

	/* A query that only counts rows has no CallStats. MODE_OFF gives its nodes a key that no exact wrapper accepts. */
	query->clock = query->is_timed ? running.clock : MODE_OFF;
	query->exact_wrapper = wrappers[query->clock][width][usage];
	query->exact_wrapper_id = WRAPPER_ID(query->clock, usage);
	query->hot_wrapper = wrappers[MODE_SAMPLED][width][usage];
	query->hot_publishing_wrapper = publishing_wrappers[width][usage];
	query->hot_wrapper_id = WRAPPER_ID(MODE_SAMPLED, usage);
	if (unlikely(query->tallies))
		ChooseTallyingWrappers(query, width, usage);
}
