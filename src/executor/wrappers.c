/*
 * wrappers.c
 *	  Our replacements for ExecProcNodeInstr.
 *
 * There is one for each combination of options, all made from CallNode, so that
 * none tests an option. After changing anything here, read the disassembly.
 *
 * Other modules may put a wrapper on any node of any query. So each first checks
 * that it suits the running query, and otherwise does what core would.
 */
#include "postgres.h"

#include "clock/counter.h"
#include "clock/sampler.h"
#include "executor/vector.h"
#include "executor/sampling.h"
#include "executor/wrappers.h"

typedef enum Timing
{
	TIMING_NONE,
	TIMING_TSC,
	TIMING_ORDERED,
	TIMING_SYSTEM,
	TIMING_SAMPLED,
	TIMINGS
} Timing;

#define USE_BUFFERS 1
#define USE_WAL 2
#define USAGES 4

/* Never zero, which stands for no query. */
#define WRAPPER_ID(timing, usage) (1 + USAGES * (timing) + (usage))

StaticAssertDecl(sizeof(BufferUsage) % 8 == 0 && sizeof(WalUsage) % 8 == 0, "usage must consist of 64-bit words");

typedef void (*CopyFunction)(void *to, const void *from, size_t size);
typedef bool (*DiffersFunction)(const void *a, const void *b, size_t size);

/* Does what core's wrapper does, for any node. */
pg_noinline TupleTableSlot *
CallAsCore(PlanState *node)
{
	TupleTableSlot *slot;

	if (node->instrument == NULL)
		return node->ExecProcNodeReal(node);
	InstrStartNode(node->instrument);
	slot = node->ExecProcNodeReal(node);
	InstrStopNode(node->instrument, TupIsNull(slot) ? 0 : 1);
	return slot;
}

/* Rare work passes the slot through, so that the wrapper need not save a register for it. */
static pg_noinline TupleTableSlot *
ChargeBuffers(Instrumentation *instr, const BufferUsage *start, TupleTableSlot *slot)
{
	BufferUsageAccumDiff(&instr->bufusage, &pgBufferUsage, start);
	return slot;
}

static pg_noinline TupleTableSlot *
ChargeWal(Instrumentation *instr, const WalUsage *start, TupleTableSlot *slot)
{
	WalUsageAccumDiff(&instr->walusage, &pgWalUsage, start);
	return slot;
}

static pg_attribute_always_inline int64
ReadTime(Timing timing)
{
	switch (timing)
	{
		case TIMING_TSC:
			return ReadCounter();
		case TIMING_ORDERED:
			return ReadCounterOrdered();
		case TIMING_SYSTEM:
			return ReadSystemClock();
		case TIMING_SAMPLED:
			return PeekSampler();
		default:
			return 0;
	}
}

/* Calls a node and accounts for the call. All arguments but the first are constants. */
static pg_attribute_always_inline TupleTableSlot *
CallNode(PlanState *node, Timing timing, int usage, CopyFunction copy, DiffersFunction differs)
{
	bool exact = timing != TIMING_NONE && timing != TIMING_SAMPLED;
	int wanted_id = timing == TIMING_SAMPLED ? running.hot_id : running.exact_id;
	TimedNode *timed = exact ? FindRunningNode(node) : NULL;
	PlanState *caller = running.node;
	Instrumentation *instr = node->instrument;
	BufferUsage buffers;
	WalUsage wal;
	int64 start;
	TupleTableSlot *slot;

	if (unlikely(wanted_id != WRAPPER_ID(timing, usage) || (exact ? !timed : node->state != running.estate)))
		return CallAsCore(node);

	start = ReadTime(timing);
	if (timing == TIMING_SAMPLED)
	{
		if (unlikely(start == SAMPLER_STALE))
			return CallStale(node);
		running.node = node;
	}
	if (usage & USE_BUFFERS)
		copy(&buffers, &pgBufferUsage, sizeof(buffers));
	if (usage & USE_WAL)
		copy(&wal, &pgWalUsage, sizeof(wal));

	/* Not to be cached: a Parallel Hash Join changes it after start-up. */
	slot = node->ExecProcNodeReal(node);

	if (exact)
		AddCallTime(&timed->exact, instr, TicksBetween(start, ReadTime(timing)));
	if (likely(!TupIsNull(slot)))
		instr->tuplecount += 1;

	/* Read this late, so that the wrapper's own cost is shared between the node and its caller. */
	if (timing == TIMING_SAMPLED)
	{
		if (unlikely(PeekSampler() != start))
			slot = ChargeSamples(caller, start, slot);
		running.node = caller;
	}

	/* Most calls touch no buffer, and no one counter says so for all the others. */
	if ((usage & USE_BUFFERS) && unlikely(differs(&buffers, &pgBufferUsage, sizeof(buffers))))
		slot = ChargeBuffers(instr, &buffers, slot);
	if ((usage & USE_WAL) && unlikely(differs(&wal, &pgWalUsage, sizeof(wal))))
		slot = ChargeWal(instr, &wal, slot);

	/* Only now: an index scan may rescan itself, and so end a loop, during the call. */
	if (unlikely(!instr->running))
		instr->running = true;
	return slot;
}

#define DEFINE_WRAPPER(name, timing, usage, width, target) \
	static target NO_STACK_PROTECTOR pg_attribute_aligned(64) TupleTableSlot *name(PlanState *node) \
	{ \
		return CallNode(node, timing, usage, Copy##width, Differs##width); \
	}

#define DEFINE_WRAPPERS(name, timing) \
	DEFINE_WRAPPER(name, timing, 0, Narrow, ) \
	DEFINE_WRAPPER(name##Buffers, timing, USE_BUFFERS, Narrow, ) \
	DEFINE_WRAPPER(name##Wal, timing, USE_WAL, Narrow, ) \
	DEFINE_WRAPPER(name##Both, timing, USE_BUFFERS | USE_WAL, Narrow, ) \
	DEFINE_WRAPPER(name##BuffersWide, timing, USE_BUFFERS, Wide, WIDE_TARGET) \
	DEFINE_WRAPPER(name##BothWide, timing, USE_BUFFERS | USE_WAL, Wide, WIDE_TARGET)

#define LIST_WRAPPERS(name) \
	{ \
		{name, name##Buffers, name##Wal, name##Both}, {name, name##BuffersWide, name##Wal, name##BothWide}, \
	}

DEFINE_WRAPPERS(CallUntimed, TIMING_NONE)
DEFINE_WRAPPERS(CallTsc, TIMING_TSC)
DEFINE_WRAPPERS(CallOrdered, TIMING_ORDERED)
DEFINE_WRAPPERS(CallSystem, TIMING_SYSTEM)
DEFINE_WRAPPERS(CallHot, TIMING_SAMPLED)

static Wrapper
GetWrapper(Timing timing, int options)
{
	static const ExecProcNodeMtd wrappers[TIMINGS][2][USAGES] = {
		[TIMING_NONE] = LIST_WRAPPERS(CallUntimed),
		[TIMING_TSC] = LIST_WRAPPERS(CallTsc),
		[TIMING_ORDERED] = LIST_WRAPPERS(CallOrdered),
		[TIMING_SYSTEM] = LIST_WRAPPERS(CallSystem),
		[TIMING_SAMPLED] = LIST_WRAPPERS(CallHot),
	};
	int usage = ((options & INSTRUMENT_BUFFERS) ? USE_BUFFERS : 0) | ((options & INSTRUMENT_WAL) ? USE_WAL : 0);

	return (Wrapper){wrappers[timing][HasWideVectors() ? 1 : 0][usage], WRAPPER_ID(timing, usage)};
}

/* Picks the wrappers for the query's clock and instrumentation options. */
void
ChooseWrappers(TimedQuery *query)
{
	int options = query->desc->estate->es_instrument;
	Timing timing = TIMING_SYSTEM;

	if (!(options & INSTRUMENT_TIMER))
		timing = TIMING_NONE;
	else if (query->choice.clock != KIND_system)
		timing = query->choice.clock == KIND_tsc ? TIMING_TSC : TIMING_ORDERED;

	query->exact_wrapper = GetWrapper(timing, options);
	if (query->choice.mode == MODE_SAMPLED)
		query->hot_wrapper = GetWrapper(TIMING_SAMPLED, options);
}
