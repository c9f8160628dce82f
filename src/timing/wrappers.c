/*
 * wrappers.c
 *	  The functions that stand in for core's ExecProcNodeInstr, and so run for every row of every node.
 *
 * There are two kinds. CallExact reads the clock before and after the node's call. CallHot reads no clock, and only
 * stores the node's id in my_position, the "position" that the sampler reads. Both count rows, buffers and WAL as core
 * would. Macros make a copy of each for every combination of clock, BUFFERS, WAL and vector width, so that no wrapper
 * tests an option.
 *
 * Each wrapper begins by comparing a key (see WrapperKey), and leaves the call to Dispatch if the key does not match.
 * That happens when the node needs another wrapper, when the sampler has cleared hot_key to announce a sample, and
 * when some other module has copied the wrapper to a node of another query. state.h explains the model.
 *
 * After changing CallExact or CallHot, read the disassembly.
 */
#include "postgres.h"

#include "timing/timing.h"

/* The bits of a "usage" argument, and the number of their combinations. */
#define USE_BUFFERS 1
#define USE_WAL 2
#define USAGES 4

/* Numbers the wrappers, for WrapperKey. A hot wrapper reads no clock, and has MODE_SAMPLED in place of one. */
#define WRAPPER_ID(clock, usage) (USAGES * (clock) + (usage))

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
ChargeBuffers(const PlanState *node, const Usage *start, TupleTableSlot *slot)
{
	InstrAddBuffers(node->instrument, &start->buffers);
	return slot;
}

static pg_noinline TupleTableSlot *
ChargeWal(const PlanState *node, const Usage *start, TupleTableSlot *slot)
{
	InstrAddWal(node->instrument, &start->wal);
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
CountCall(PlanState *node, const Usage *start, TupleTableSlot *slot, int usage, DiffersFunction differs)
{
	if (likely(!TupIsNull(slot)))
		InstrCountRow(node->instrument);

	/* Most calls touch no buffer. No single counter tells us that, so compare the whole struct. */
	if ((usage & USE_BUFFERS) && unlikely(differs(&start->buffers, &pgBufferUsage, sizeof(BufferUsage))))
		slot = ChargeBuffers(node, start, slot);
	if ((usage & USE_WAL) && unlikely(differs(&start->wal, &pgWalUsage, sizeof(WalUsage))))
		slot = ChargeWal(node, start, slot);
	return slot;
}

/*
 * Finishes an exact call that took "ns", in two less common cases. The first call of a loop is start-up time. And if
 * the caller is hot, or has no wrapper of ours, the callers that read no clock need "ns" added to their totals.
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
 * RunSlowPath comes before each change of the position, so that a sample goes to the node that the sampler saw. On
 * some CPUs, reading the cycle counter waits for all earlier loads. So each of the two clock reads comes before our
 * own bookkeeping, which the CPU can then overlap with the work that follows.
 */
static pg_attribute_always_inline TupleTableSlot *
CallExact(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	int64 began = ReadNow(clock);
	int32 id = node->plan->plan_node_id;
	const TimedNode *timed = GetRunningNode(id);
	CallStats *owner = running.owner;
	int32 caller = LOAD(my_position->node);
	CallStats *stats;
	Usage start;
	TupleTableSlot *slot;
	int64 now;

	if (unlikely(!timed || timed->key != WrapperKey(node, WRAPPER_ID(clock, usage)) ||
			timed->stats->calls >= running.hot_calls))
		return Dispatch(node);
	stats = timed->stats;
	stats->calls++;
	if (unlikely(began >= LOAD(my_position->slow_path_at)))
		began = RunSlowPath();
	ChargeOwner(began);
	running.owner = stats;
	STORE(my_position->node, id);

	slot = CallNode(node, &start, usage, copy);

	now = ReadNow(clock);
	slot = CountCall(node, &start, slot, usage, differs);
	if (unlikely(now >= LOAD(my_position->slow_path_at)))
		now = RunSlowPath();
	stats->self_ns += TicksBetween(running.since, now);
	stats->total_ns += TicksBetween(began, now);
	running.since = now;
	running.owner = owner;
	STORE(my_position->node, caller);
	if (unlikely(!InstrLoopHasBegun(node->instrument) || stats->caller != owner))
		return CloseFirstOrNestedCall(node, stats, TicksBetween(began, now), slot);
	return slot;
}

/* Ends a hot call during which a sample arrived or sampling stopped. */
static pg_noinline TupleTableSlot *
CollectAndCloseHotCall(const PlanState *node, int32 caller, TupleTableSlot *slot)
{
	RunSlowPath();
	if (!sampling.is_on && sampling.is_wanted)
		CloseHotCall();
	STORE(my_position->node, caller);
	InstrBeginLoop(node->instrument);
	return slot;
}

/* Makes a hot call: only stores in the position which node is running. Reads no clock, and needs no TimedNode. */
static pg_attribute_always_inline TupleTableSlot *
CallHot(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	Position *position = my_position;
	int32 caller = LOAD(position->node);
	Usage start;
	TupleTableSlot *slot;

	if (unlikely(LOAD(position->hot_key) != WrapperKey(node->state, WRAPPER_ID(clock, usage))))
		return Dispatch(node);

	STORE(position->node, node->plan->plan_node_id);
	slot = CountCall(node, &start, CallNode(node, &start, usage, copy), usage, differs);

	position = my_position;
	if (unlikely(LOAD(position->hot_key) == 0))
		return CollectAndCloseHotCall(node, caller, slot);
	STORE(position->node, caller);
	InstrBeginLoop(node->instrument);
	return slot;
}

/*
 * The hot wrapper for a node that is special only because it publishes its children's Instrumentation, which it does
 * in the first call of each loop. The other calls skip CallSpecial, whose cost shows in a hash join that does little
 * per row.
 */
static pg_attribute_always_inline TupleTableSlot *
CallHotPublishing(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	if (unlikely(node->instrument == NULL || !InstrLoopHasBegun(node->instrument)))
		return CallSpecial(node);
	return CallHot(node, clock, usage, copy, differs);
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
}
