/*
 * dispatch.c
 *	  Decides which function is in a node's ExecProcNode pointer, and handles the nodes that need more than a wrapper.
 *
 * A wrapped node's pointer goes through these states. CallExact stands for the wrappers that read the clock around
 * each call, and CallHot for those that only store which node is running, for the sampler to see (wrappers.c has
 * both).
 *
 *	                     first call of a run             1000 calls, and sampling is on
 *	  core's -> Dispatch -------------------> CallExact -------------------------------> CallHot
 *	               ^                            |   ^                                     |  |
 *	               |                            |   +---------- sampling stops -----------+  |
 *	               +------ the run ends --------+--------------------------------------------+
 *
 * A wrapper that finds it is no longer the right one calls Dispatch, which installs the right one. ResetWrappers
 * makes the transition at the end of a run. In a query that only counts rows, nodes get CallHot, the "hot wrapper",
 * at their first call. In a mode that never samples, most nodes get CallTallied at their first call, and move to
 * CallExact only if their parent stops passing through our wrapper (see tallies.c). A node that has no wrapper of ours
 * at all, such as a Hash, is "unwrapped", and core times it.
 *
 * A "special" node needs extra work around its calls. Its pointer holds CallSpecial, or a shortcut for it (see
 * ChooseSpecialWrapper), and the states above apply to TimedNode.wrapper instead. CallSpecial goes through those of the
 * following steps that apply, outermost first:
 *
 *	CallOnDemand    a subplan: finds out who is calling it
 *	CallForHash     the child of a Hash: times the Hash, which has no wrapper of its own
 *	CallSpiller     a node that can write temporary files: counts the blocks written during the call
 *	CallPublishing  the parent of a Hash or bitmap node: lets the sampler see that child's Instrumentation
 *
 * The "position" is where this backend stores which node is running, for the sampler to read. The "owner" is the
 * innermost call that reads the clock, and gets the passing time. A call that reads the clock is "exact", and one that
 * relies on samples is "hot". A "run" is one call of ExecutorRun or ExecutorFinish. state.h explains all of these.
 */
#include "postgres.h"

#include "timing/timing.h"

/* ExecProcNodeFirst and ExecProcNodeInstr, which core keeps static. */
static ExecProcNodeMtd core_first_call;
static ExecProcNodeMtd core_wrapper;

static TupleTableSlot *
ReturnNothing(PlanState *node)
{
	return NULL;
}

void
LearnCoreWrappers(void)
{
	NodeInstrumentation instr = {0};
	PlanState node = {.instrument = &instr};

	/* Have core set up a dummy node and call it once, and note what core puts into ExecProcNode each time. */
	ExecSetExecProcNode(&node, ReturnNothing);
	core_first_call = node.ExecProcNode;
	ExecProcNode(&node);
	core_wrapper = node.ExecProcNode;
}

bool
HasCoreWrapper(const PlanState *node)
{
	return node->ExecProcNode == core_first_call || node->ExecProcNode == core_wrapper;
}

bool
MayWrap(const TimedQuery *query, const PlanState *node)
{
	ExecProcNodeMtd present = node->ExecProcNode;

	return (HasCoreWrapper(node) || present == Dispatch || present == CallSpecial) && !node->async_capable &&
		InstrHasUsageOptions(node->instrument, query->options);
}

/* Does a step of CallSpecial other than CallPublishing apply? Those steps are only for a query that is timed. */
static inline bool
NeedsMoreThanPublishing(const TimedNode *timed)
{
	return timed->has_dynamic_caller || timed->feeds_hash || timed->is_spiller;
}

void
WrapNode(const TimedQuery *query, TimedNode *timed)
{
	timed->is_wrapped = true;
	timed->is_special = timed->publishes_children || (query->is_timed && NeedsMoreThanPublishing(timed));
	timed->wrapper = Dispatch;
	timed->node->ExecProcNode = timed->installed = timed->is_special ? CallSpecial : Dispatch;
}

void
MakeSpiller(TimedNode *timed)
{
	timed->is_spiller = true;
	if (!timed->is_wrapped)
		return;
	timed->is_special = true;
	timed->wrapper = Dispatch;
	if (timed->node->ExecProcNode == timed->installed)
		timed->node->ExecProcNode = timed->installed = CallSpecial;
}

/* Returns what goes into the ExecProcNode pointer of a special node whose calls are to reach "wrapper". */
static inline ExecProcNodeMtd
ChooseSpecialWrapper(const TimedQuery *query, const TimedNode *timed, ExecProcNodeMtd wrapper)
{
	if (query->is_timed && NeedsMoreThanPublishing(timed))
		return CallSpecial;
	if (timed->tally)
		return query->tallying_publishing_wrapper;
	return wrapper == query->hot_wrapper ? query->hot_publishing_wrapper : CallSpecial;
}

/*
 * Makes "wrapper" handle the node's next calls. If another module has replaced ExecProcNode and calls our wrapper
 * from its own, the pointer is left alone.
 */
static inline void
Install(const TimedQuery *query, TimedNode *timed, ExecProcNodeMtd wrapper)
{
	if (unlikely(timed->is_special))
	{
		timed->wrapper = wrapper;
		wrapper = ChooseSpecialWrapper(query, timed, wrapper);
	}
	if (timed->node->ExecProcNode == timed->installed)
		timed->node->ExecProcNode = timed->installed = wrapper;
}

pg_noinline TupleTableSlot *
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
 * Wraps the Parallel Hash Joins in a list of unwrapped nodes and below those nodes, and removes them from their
 * lists. The Gather above them must have started; see AwaitsWrapper.
 */
static RARELY_CALLED void
WrapParallelJoins(const TimedQuery *query, TimedNode **link)
{
	while (*link)
	{
		TimedNode *timed = *link;

		if (!AwaitsWrapper(timed->node) || !MayWrap(query, timed->node))
		{
			WrapParallelJoins(query, &timed->first_unwrapped);
			link = &timed->next_unwrapped;
			continue;
		}
		*link = timed->next_unwrapped;
		WrapNode(query, timed);

		/*
		 * If this run has already reached the join while it was unwrapped, BeginFirstCall will not be called for it,
		 * so do that work here. The time that core has measured is in the Instrumentation already, and must not be
		 * added again.
		 */
		if (timed->key != 0 && timed->stats)
		{
			timed->stats->instr = timed->node->instrument;
			timed->stats->total_ns -= timed->core_ns;
		}
		if (timed->key != 0)
			WrapParallelJoins(query, &timed->first_unwrapped);
	}
}

void
BeginNodes(TimedQuery *query, CallStats *root)
{
	static uint64 runs;

	Assert(query->by_id != NULL);
	query->run_number = ++runs;
	query->is_running = query->has_run = true;
	query->seen_processed = 0;
	if (likely(query->first_unwrapped == NULL))
		return;
	WrapParallelJoins(query, &query->first_unwrapped);
	NoteUnwrappedCalled(query, query->first_unwrapped, root);
}

/* Prepares a node's first call in a run. Checks the stack depth, as core's ExecProcNodeFirst would. */
static inline void
BeginFirstCall(TimedNode *timed)
{
	const Frame *frame = running.frame;

	check_stack_depth();
	if (unlikely(timed->first_unwrapped) && !IsA(timed->node, GatherState))
		WrapParallelJoins(frame->query, &timed->first_unwrapped);
	NoteCalled(frame->query, timed, frame->root);
	if (observer && timed->stats)
		observer->call(timed->stats);
}

pg_noinline INLINE_CALLEES TupleTableSlot *
Dispatch(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);
	TimedQuery *query;
	ExecProcNodeMtd wrapper;

	/* A node that is called outside a run of its query, as by ExecutorRewind, is not found. Core times that call. */
	if (unlikely(timed == NULL || !timed->is_wrapped))
		return CallAsCore(node);
	query = running.frame->query;

	/*
	 * Collect any sample that the sampler has announced. RunSlowPath also restores hot_key, which must not stay 0 while
	 * calls may be hot, or the hot wrapper would call Dispatch again at once.
	 */
	if (unlikely(GuardsAreTripped() || (LOAD(my_position->hot_key) == 0 && (sampling.is_on || !query->is_timed))))
		RunSlowPath();
	if (timed->key == 0)
		BeginFirstCall(timed);
	if (unlikely(timed->tally) && timed->tally->caller != LOAD(my_position->node))
		ReturnToExactCalls(query, timed);

	if (unlikely(timed->tally))
		wrapper = query->tallying_wrapper;
	else if (timed->stats && !DecideHotCall(timed->stats))
		wrapper = query->exact_wrapper;
	else
	{
		wrapper = query->hot_wrapper;
		query->is_estimated |= query->is_timed;
	}
	Install(query, timed, wrapper);
	return wrapper(node);
}

/* Calls TakeCoreTime for the unwrapped nodes below a node, children first. */
static void
TakeCoreTimesBelow(const TimedNode *timed)
{
	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
	{
		TakeCoreTimesBelow(child);
		TakeCoreTime(child);
	}
}

/*
 * Forces one call to be exact, by making stats->calls very low. That ensures that the time of the node's unwrapped
 * children ends up in its own self time, from where TakeCoreTime moves it to them.
 */
static inline TupleTableSlot *
ForceExactCall(const TimedQuery *query, const TimedNode *timed)
{
	int64 calls = timed->stats->calls;
	TupleTableSlot *slot;

	timed->stats->calls = PG_INT64_MIN;
	slot = query->exact_wrapper(timed->node);
	timed->stats->calls = calls + 1;
	return slot;
}

/*
 * Makes a node's first call in a loop, with its unwrapped children's Instrumentation published in the position.
 * "Published" means moved there, so that other processes can see which child is running. A query that only counts rows
 * publishes too, because the worker that records the server's history samples its position.
 */
static pg_noinline TupleTableSlot *
CallPublishing(TimedNode *timed)
{
	TimedQuery *query = running.frame->query;
	int32 earlier_count = my_position->published_count;
	TupleTableSlot *slot;

	PublishChildrenInstr(timed);
	slot = query->is_timed && !timed->tally ? ForceExactCall(query, timed) : timed->wrapper(timed->node);
	UnpublishInstrs(earlier_count);

	if (timed->tally)
		ApplyTally(query, timed);
	if (query->is_timed)
		TakeCoreTimesBelow(timed);
	if (IsA(timed->node, GatherState))
		WrapParallelJoins(query, &timed->first_unwrapped);
	return slot;
}

static inline TupleTableSlot *
CallOrPublish(TimedNode *timed, PlanState *node)
{
	return unlikely(timed->publishes_children && !InstrLoopHasBegun(node->instrument)) ? CallPublishing(timed)
																					   : timed->wrapper(node);
}

/* Calls a node, and counts as its own the blocks that are written to temporary files during the call. */
static pg_noinline TupleTableSlot *
CallSpiller(TimedNode *timed, PlanState *node)
{
	TupleTableSlot *slot;

	NoticeSpills();
	slot = CallOrPublish(timed, node);
	if (HasNewSpills())
		ChargeSpills(timed);
	return slot;
}

/* The steps of CallSpecial that come after CallOnDemand or CallForHash. */
static inline TupleTableSlot *
CallBehindSpecial(TimedNode *timed, PlanState *node)
{
	return unlikely(timed->is_spiller) ? CallSpiller(timed, node) : CallOrPublish(timed, node);
}

/* Begins an exact call of a Hash: makes it the owner, and the position's node. */
static pg_noinline void
OpenHash(TimedNode *hash)
{
	hash->opened_at = RunSlowPath();
	hash->outer_owner = running.owner;
	hash->outer_node = LOAD(my_position->node);
	hash->is_open = true;
	running.owner = hash->stats;
	STORE(my_position->node, hash->id);
}

/* Ends the exact call that OpenHash began, and returns "slot". */
static pg_noinline TupleTableSlot *
CloseHash(TimedNode *hash, TupleTableSlot *slot)
{
	int64 ns = TicksBetween(hash->opened_at, RunSlowPath());

	hash->is_open = false;
	running.owner = hash->outer_owner;
	STORE(my_position->node, hash->outer_node);
	AddToCallers(hash->stats, running.owner, ns);
	return slot;
}

/*
 * Calls the child of a Hash. The Hash has no wrapper, but it always reads its child to the end. So we treat the time
 * from the child's first call to its last as one exact call of the Hash.
 */
static pg_noinline TupleTableSlot *
CallForHash(TimedNode *timed, PlanState *node)
{
	TupleTableSlot *slot;

	if (unlikely(!timed->parent->is_open))
		OpenHash(timed->parent);
	slot = CallBehindSpecial(timed, node);
	return unlikely(TupIsNull(slot)) ? CloseHash(timed->parent, slot) : slot;
}

/*
 * Records a subplan's new caller. The call then goes through Dispatch, because a hot subplan may now have a different
 * owner, and DecideHotCall has to set that owner's is_estimated, or samples would not move its time.
 */
static pg_noinline void
ChangeCaller(TimedNode *timed, CallStats *caller)
{
	timed->stats->caller = caller;
	timed->wrapper = Dispatch;
	if (observer)
		observer->call(timed->stats);
}

/* Calls a subplan or a custom scan's child. Its caller is whatever is running now, not its parent in the plan tree. */
static pg_noinline TupleTableSlot *
CallOnDemand(TimedNode *timed, PlanState *node)
{
	CallStats *caller = GetInnermostStats();

	NoticeSpills();
	if (unlikely(caller != timed->stats->caller))
		ChangeCaller(timed, caller);
	return CallBehindSpecial(timed, node);
}

/*
 * The slow path of CallSpecial: for the first call in a run, and for a node that is not special in the running query.
 */
static pg_noinline TupleTableSlot *
BeginSpecialCall(TimedNode *timed, PlanState *node)
{
	if (timed == NULL || !timed->is_wrapped)
		return CallAsCore(node);
	if (!timed->is_special)
		return Dispatch(node);
	BeginFirstCall(timed);
	return CallSpecial(node);
}

TupleTableSlot *
CallSpecial(PlanState *node)
{
	TimedNode *timed = FindRunningNode(node);

	if (unlikely(timed == NULL || timed->key == 0 || !timed->is_special))
		return BeginSpecialCall(timed, node);
	if (unlikely(timed->stats == NULL))
		return CallOrPublish(timed, node);
	if (timed->has_dynamic_caller)
		return CallOnDemand(timed, node);
	return timed->feeds_hash ? CallForHash(timed, node) : CallBehindSpecial(timed, node);
}

void
ResetWrappers(TimedQuery *query)
{
	for (TimedNode *timed = query->called; timed; timed = timed->next_called)
	{
		timed->key = 0;
		if (unlikely(timed->tally))
			DropTally(timed);

		/*
		 * A subplan's caller may be a CallStats from UsePrivateStats, which is freed with its query. Point to the
		 * profile's row that gets its time instead, so that the pointer cannot dangle.
		 */
		if (unlikely(timed->has_dynamic_caller) && timed->stats && timed->stats->caller->charged_to)
			timed->stats->caller = timed->stats->caller->charged_to;
		if (timed->is_wrapped)
			Install(query, timed, Dispatch);
	}
	query->called = NULL;
	query->is_running = false;
}
