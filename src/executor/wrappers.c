/*
 * wrappers.c
 *	  The life of a node's ExecProcNode pointer.
 *
 *	                     first call of a run             1000 calls, and the run samples
 *	  core's -> Dispatch -------------------> CallExact -------------------------------> CallHot
 *	               ^                            |   ^                                     |  |
 *	               |                            |   +-------- the run stops sampling -----+  |
 *	               +------ the run ends --------+--------------------------------------------+
 *
 * Every arrow is taken by Dispatch, to which a wrapper turns when its guard fails.
 * The guards also fail on a node of another query, where other modules may have
 * put a wrapper. A subplan's top node stays with Dispatch, which notes its
 * caller. Without timing, every node is hot from the start and no tick counts.
 *
 * There is a wrapper for each combination of options, so that none tests an
 * option. After changing CallExact or CallHot, read the disassembly.
 */
#include "postgres.h"

#include "compat.h"

#include "executor/count.h"
#include "executor/look.h"
#include "executor/running.h"
#include "executor/vector.h"
#include "executor/wrappers.h"

#define USE_BUFFERS 1
#define USE_WAL 2
#define USAGES 4

/* A hot wrapper's clock is the ticks. */
#define WRAPPER_ID(clock, usage) (USAGES * (clock) + (usage))

StaticAssertDecl(sizeof(BufferUsage) % 8 == 0 && sizeof(WalUsage) % 8 == 0, "usage must consist of 64-bit words");

typedef void (*CopyFunction)(void *to, const void *from, size_t size);
typedef bool (*DiffersFunction)(const void *a, const void *b, size_t size);

typedef struct Usage
{
	BufferUsage buffers;
	WalUsage wal;
} pg_attribute_aligned(64) Usage; /* so that no vector straddles a cache line */

/* ExecProcNodeFirst and ExecProcNodeInstr, which core keeps static. */
static ExecProcNodeMtd core_first_call;
static ExecProcNodeMtd core_wrapper;

static TupleTableSlot *Dispatch(PlanState *node);

static TupleTableSlot *
ReturnNothing(PlanState *node)
{
	return NULL;
}

/* Watches core set up and call a dummy node, to tell its wrappers from other modules'. */
void
LearnCoreWrappers(void)
{
	Instrumentation instr = {0};
	PlanState node = {.instrument = &instr};

	ExecSetExecProcNode(&node, ReturnNothing);
	core_first_call = node.ExecProcNode;
	ExecProcNode(&node);
	core_wrapper = node.ExecProcNode;
}

static bool
HasCoreWrapper(const PlanState *node)
{
	return node->ExecProcNode == core_first_call || node->ExecProcNode == core_wrapper;
}

/* Wraps a node if it is instrumented in the ordinary way, and by no one else. */
bool
TakeOverNode(TimedNode *timed, int options)
{
	PlanState *node = timed->node;

	/* These are run through MultiExecProcNode, and time themselves. */
	if (IsA(node, HashState) || IsA(node, BitmapIndexScanState) || IsA(node, BitmapAndState) ||
		IsA(node, BitmapOrState))
		return false;
	if (node->instrument == NULL || node->async_capable || !InstrHasOptions(node->instrument, options) ||
		!(HasCoreWrapper(node) || node->ExecProcNode == Dispatch))
		return false;
	node->ExecProcNode = timed->installed = Dispatch;
	return true;
}

/* Some modules call our wrapper from one of their own, which must then stay. */
static inline void
Install(TimedNode *timed, ExecProcNodeMtd wrapper)
{
	if (timed->node->ExecProcNode == timed->installed)
		timed->node->ExecProcNode = timed->installed = wrapper;
}

/* Does what core's wrappers do, for any node. */
static pg_noinline TupleTableSlot *
CallAsCore(PlanState *node)
{
	TupleTableSlot *slot;

	check_stack_depth();
	if (node->instrument == NULL)
		return node->ExecProcNodeReal(node);
	InstrStartNode(node->instrument);
	slot = node->ExecProcNodeReal(node);
	InstrStopNode(node->instrument, TupIsNull(slot) ? 0 : 1);
	return slot;
}

/*
 * In the leader, a Parallel Hash Join drops our wrapper after Gather has been
 * called. The first call of a node below it is our next chance to put it back.
 */
static void
RewrapParallelJoin(const TimedNode *child)
{
	TimedNode *join = child->parent;

	if (join->node && IsA(join->node, HashState))
		join = join->parent;
	if (join->node && join->wrapped && HasCoreWrapper(join->node))
		join->node->ExecProcNode = join->installed = Dispatch;
}

/* JIT has no hook, so the node that set it off is found by looking at each boundary. */
static pg_noinline TupleTableSlot *
CallWatchingJit(const Frame *frame, TimedNode *timed, ExecProcNodeMtd wrapper)
{
	TupleTableSlot *slot;

	ChargeJit(frame, FindOpenCall(frame->query, running.node));
	slot = wrapper(timed->node);
	ChargeJit(frame, timed);
	return slot;
}

/* Calls a node by the wrapper that suits it now. Outside its query's run, as in ExecutorRewind, a node is not found. */
static pg_noinline TupleTableSlot *
Dispatch(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);
	const Frame *frame = running.frame;
	Run *run;
	ExecProcNodeMtd wrapper;

	if (unlikely(timed == NULL || !timed->wrapped))
		return CallAsCore(node);
	run = &frame->query->run;
	if (unlikely(running.tick_waiting))
		LookAround();
	if (timed->key == 0)
	{
		check_stack_depth();
		OpenTally(frame, timed);
		if (run->profiled && IsWatchable())
			ShowEntry(frame->record, timed->entry);
		if (unlikely(frame->query->is_parallel))
			RewrapParallelJoin(timed);
		timed->key = WrapperKey(node, run->exact_wrapper.id);
	}
	if (timed->on_demand)
		NoteCaller(frame, timed);

	if (timed->tally->calls >= running.hot_calls)
	{
		wrapper = run->hot_wrapper.function;
		timed->tally->estimated = run->estimated = run->sampling;
	}
	else if (unlikely(run->jit_entry != NO_ENTRY))
		return CallWatchingJit(frame, timed, run->exact_wrapper.function);
	else
		wrapper = run->exact_wrapper.function;

	if (!timed->on_demand)
		Install(timed, wrapper);
	return wrapper(node);
}

/* Rare work passes the slot through, so that the wrapper need not save a register for it. */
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

/* Calls the node itself. Here and below, all arguments from "usage" on are constants. */
static pg_attribute_always_inline TupleTableSlot *
CallNode(PlanState *node, Usage *start, int usage, CopyFunction copy)
{
	if (usage & USE_BUFFERS)
		copy(&start->buffers, &pgBufferUsage, sizeof(BufferUsage));
	if (usage & USE_WAL)
		copy(&start->wal, &pgWalUsage, sizeof(WalUsage));

	/* Not to be cached: a Parallel Hash Join changes it after start-up. */
	return node->ExecProcNodeReal(node);
}

static pg_attribute_always_inline TupleTableSlot *
CountCall(PlanState *node, const Usage *start, TupleTableSlot *slot, int usage, DiffersFunction differs)
{
	if (likely(!TupIsNull(slot)))
		InstrCountRow(node->instrument);

	/* Most calls touch no buffer, and no one counter says so for all the others. */
	if ((usage & USE_BUFFERS) && unlikely(differs(&start->buffers, &pgBufferUsage, sizeof(BufferUsage))))
		slot = ChargeBuffers(node, start, slot);
	if ((usage & USE_WAL) && unlikely(differs(&start->wal, &pgWalUsage, sizeof(WalUsage))))
		slot = ChargeWal(node, start, slot);
	return slot;
}

/* A loop begins only now: an index scan may rescan itself, and so end one, during the call. */
static inline void
CloseExactCall(const PlanState *node, Tally *tally, int64 now)
{
	int64 ticks = TicksBetween(tally->since, now);

	tally->total.ticks += ticks;
	tally->since = 0;
	if (unlikely(!InstrLoopHasBegun(node->instrument)))
	{
		tally->startup.ticks += ticks;
		InstrBeginLoop(node->instrument);
	}
}

static pg_noinline TupleTableSlot *
LookAndCloseExactCall(const TimedNode *timed, int64 now, TupleTableSlot *slot)
{
	LookAround();
	CloseExactCall(timed->node, timed->tally, now);
	return slot;
}

/*
 * A tick that finds a node running must be collected while the call is open. So
 * the call opens before the node is said to run, and on the way out the guard is
 * tested after it has ceased to, and before the call closes.
 *
 * On some CPUs a read of the counter waits for the loads before it. So both come
 * ahead of our own work, which can then overlap with the node's.
 */
static pg_attribute_always_inline TupleTableSlot *
CallExact(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	int64 now = ReadTicks(clock);
	uint32 id = (uint32) node->plan->plan_node_id;
	TimedNode *timed = likely(id < running.id_limit) ? running.by_id[id] : NULL;
	PlanState *caller = running.node;
	Usage start;
	int32 caller_entry;
	TupleTableSlot *slot;

	if (unlikely(!timed || timed->key != WrapperKey(node, WRAPPER_ID(clock, usage)) ||
			timed->tally->calls >= running.hot_calls))
		return Dispatch(node);
	timed->tally->calls++;
	if (unlikely(now >= running.look_at))
	{
		LookAround();
		now = ReadTicks(clock);
	}
	timed->tally->since = now;
	caller_entry = running.position->entry;
	SetRunningEntry(timed->entry);
	SetRunningNode(node);

	slot = CallNode(node, &start, usage, copy);

	now = ReadTicks(clock);
	slot = CountCall(node, &start, slot, usage, differs);
	SetRunningNode(caller);
	SetRunningEntry(caller_entry);
	if (unlikely(now >= running.look_at))
		return LookAndCloseExactCall(timed, now, slot);
	CloseExactCall(node, timed->tally, now);
	return slot;
}

/* Ends a hot call during which a tick came, or the ticks stopped. */
static pg_noinline TupleTableSlot *
LookAndCloseHotCall(const PlanState *node, TupleTableSlot *slot)
{
	const TimedNode *timed = FindRunningNode(node);

	LookAround();
	if (timed && timed->tally && timed->tally->adopted)
	{
		timed->tally->adopted = false;
		CloseExactCall(node, timed->tally, ReadTicks(running.frame->query->run.clock));
	}
	InstrBeginLoop(node->instrument);
	return slot;
}

/* Reads no clock and looks nothing up: it only tells the ticks which node is running. */
static pg_attribute_always_inline TupleTableSlot *
CallHot(PlanState *node, TimingMode clock, int usage, CopyFunction copy, DiffersFunction differs)
{
	PlanState *caller = running.node;
	Usage start;
	TupleTableSlot *slot;

	if (unlikely(running.hot_key != WrapperKey(node->state, WRAPPER_ID(clock, usage))))
		return Dispatch(node);

	SetRunningNode(node);
	slot = CountCall(node, &start, CallNode(node, &start, usage, copy), usage, differs);
	SetRunningNode(caller);

	if (unlikely(running.hot_key == 0))
		return LookAndCloseHotCall(node, slot);
	InstrBeginLoop(node->instrument);
	return slot;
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

#define LIST_WRAPPERS(name) \
	{ \
		{name, name##Buffers, name##Wal, name##Both}, {name, name##BuffersWide, name##Wal, name##BothWide}, \
	}

DEFINE_WRAPPERS(CallTsc, CallExact, MODE_TSC)
DEFINE_WRAPPERS(CallOrdered, CallExact, MODE_TSC_ORDERED)
DEFINE_WRAPPERS(CallSystem, CallExact, MODE_SYSTEM)
DEFINE_WRAPPERS(CallSampled, CallHot, MODE_SAMPLED)

/* Picks the wrappers for the run's clock and the query's instrumentation options. */
void
ChooseWrappers(TimedQuery *query)
{
	static const ExecProcNodeMtd wrappers[MODE_OFF][2][USAGES] = {
		[MODE_TSC] = LIST_WRAPPERS(CallTsc),
		[MODE_TSC_ORDERED] = LIST_WRAPPERS(CallOrdered),
		[MODE_SYSTEM] = LIST_WRAPPERS(CallSystem),
		[MODE_SAMPLED] = LIST_WRAPPERS(CallSampled),
	};
	Run *run = &query->run;
	int options = query->desc->estate->es_instrument;
	int usage = ((options & INSTRUMENT_BUFFERS) ? USE_BUFFERS : 0) | ((options & INSTRUMENT_WAL) ? USE_WAL : 0);
	int width = HasWideVectors() ? 1 : 0;

	run->exact_wrapper = (Wrapper){wrappers[run->clock][width][usage], WRAPPER_ID(run->clock, usage)};
	run->hot_wrapper = (Wrapper){wrappers[MODE_SAMPLED][width][usage], WRAPPER_ID(MODE_SAMPLED, usage)};
}

/* Takes back the run's tallies, so that the next run learns anew which nodes it calls. */
void
ResetWrappers(TimedQuery *query)
{
	for (int32 i = 0; i < query->run.count; i++)
	{
		TimedNode *timed = query->tallied[i];

		timed->key = 0;
		timed->tally = NULL;
		if (timed->wrapped)
			Install(timed, Dispatch);
	}
}
