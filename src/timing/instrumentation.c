/*
 * instrumentation.c
 *	  Copies counts and times between core's Instrumentation and our CallStats.
 *
 * Rows and loops are always counted in the Instrumentation, and we copy them from there. A wrapped node's time is
 * measured by us, and added to the Instrumentation when a run ends. An "unwrapped" node, such as a Hash, has no
 * wrapper of ours around its calls. Core times it, so its time goes the other way. While such a node may run, its
 * Instrumentation is "published": moved into my_position, the "position" that tells the sampler and other backends what
 * this backend is running. state.h has an example.
 *
 * A "run" is one call of ExecutorRun or ExecutorFinish. Only the nodes that a run has reached are touched, so a cursor
 * that fetches one row does not pay for its whole plan.
 */
#include "postgres.h"

#include "timing/timing.h"

/* For each entry of my_position->published_instrs: its node, its original place, and the publishing frame. */
static struct
{
	TimedNode *timed;
	NodeInstrumentation *home;
	const Frame *frame;
} published_nodes[MAX_PUBLISHED_INSTRS];

/* Returns the node's total time in all parallel workers that have reported. */
static int64
WorkersTimeNs(const PlanState *node)
{
	const WorkerNodeInstrumentation *workers = node->worker_instrument;
	int64 ns = 0;

	for (int i = 0; workers && i < workers->num_workers; i++)
		ns += InstrTotalNs(&workers->instrument[i]);
	return ns;
}

pg_noinline int64
OwnCoreTimeNs(const PlanState *node)
{
	return InstrTotalNs(node->instrument) - WorkersTimeNs(node);
}

void
NoteCalled(TimedQuery *query, TimedNode *timed, CallStats *root)
{
	CallStats *stats = timed->stats;

	timed->key = WrapperKey(timed->node, query->exact_wrapper_id);
	timed->next_called = query->called;
	query->called = timed;
	timed->was_called = true;
	if (stats == NULL)
		return;

	timed->seen_rows = InstrRows(timed->node->instrument);
	timed->seen_loops = InstrLoops(timed->node->instrument);
	timed->seen_removed = InstrRemoved(timed->node->instrument);
	stats->caller = timed->parent ? timed->parent->stats : root;
	stats->instr = timed->is_wrapped ? timed->node->instrument : NULL;
	stats->total_ns = stats->startup_ns = 0;
	if (running.frame->is_anchored)
	{
		stats->calls = 0;
		stats->is_hot = false;
		stats->settled_ns = stats->self_ns;
		timed->variance -= stats->variance; /* CloseNodes adds it back, which leaves this run's increase */
		timed->seen_ns = OwnCoreTimeNs(timed->node);
	}
	if (unlikely(timed->is_never_hot))
		stats->calls = PG_INT64_MIN;
	if (unlikely(query->tallies))
		BeginTally(query, timed);

	if (unlikely(!timed->is_wrapped))
	{
		timed->seen_ns = OwnCoreTimeNs(timed->node);
		timed->core_ns = timed->taken_ns = 0;
	}
	if (unlikely(timed->first_unwrapped))
		NoteUnwrappedCalled(query, timed->first_unwrapped, root);
}

pg_noinline void
NoteUnwrappedCalled(TimedQuery *query, TimedNode *first, CallStats *root)
{
	for (TimedNode *timed = first; timed; timed = timed->next_unwrapped)
		if (timed->key == 0)
			NoteCalled(query, timed, root);
}

/* The sampler may still be reading the entry's old contents, so the fields that it reads are written with STORE. */
void
PublishInstr(PublishedInstr *published, uintptr_t run, const PlanState *parent, PlanState *node)
{
	const uint64 *words = (const uint64 *) node->instrument;
	Instrumentation *base = InstrBase(&published->instr);

	STORE(published->run, run);
	STORE(published->node, node->plan->plan_node_id);
	STORE(published->parent, parent->plan->plan_node_id);
	if (words == NULL)
		ZeroWords(&published->instr, sizeof(published->instr));
	else
		for (size_t i = 0; i < sizeof(published->instr) / sizeof(uint64); i++)
			STORE(((uint64 *) &published->instr)[i], words[i]);

	published->wanted_wal = base->need_walusage;
	if (!base->need_timer)
	{
		base->need_walusage = true;
		STORE(base->walusage_start.wal_records, NOT_STARTED);
	}
	node->instrument = &published->instr;
}

void
UnpublishInstr(const PublishedInstr *published, PlanState *node, NodeInstrumentation *home)
{
	node->instrument = home;
	if (home == NULL)
		return;
	*home = published->instr;
	if (!published->wanted_wal)
	{
		InstrBase(home)->need_walusage = false;
		InstrBase(home)->walusage = (WalUsage){0};
	}
}

void
PublishChildrenInstr(const TimedNode *timed)
{
	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
	{
		int32 index = my_position->published_count;
		PublishedInstr *published = &my_position->published_instrs[index];

		if (index == MAX_PUBLISHED_INSTRS)
			return;
		published_nodes[index].timed = child;
		published_nodes[index].home = child->node->instrument;
		published_nodes[index].frame = running.frame;
		published->row = my_position->row;
		published->is_leaf = IsA(child->node, BitmapIndexScanState);
		published->ns_per_tick = CoreNsPerTick();
		published->counted_ns = child->seen_ns;
		PublishInstr(published, my_position->run, timed->node, child->node);
		STORE_RELEASE(my_position->published_count, index + 1);
		PublishChildrenInstr(child);
	}
}

void
UnpublishInstrs(int32 keep)
{
	for (int32 index = my_position->published_count - 1; index >= keep; index--)
	{
		STORE(my_position->published_count, index);
		UnpublishInstr(
			&my_position->published_instrs[index], published_nodes[index].timed->node, published_nodes[index].home);
	}
}

/*
 * Brings an unwrapped node up to date with core_ns, the total that core has measured for it. Whatever core measured
 * beyond stats->total_ns is the node's self time. We have charged that time to the nearest wrapped caller, so move it
 * from there, and add it to the totals of the unwrapped nodes in between.
 */
static void
TakeCoreTimeUpTo(TimedNode *timed, int64 core_ns)
{
	CallStats *caller = timed->stats;
	int64 own_ns;

	timed->core_ns += core_ns - timed->seen_ns;
	timed->seen_ns = core_ns;
	own_ns = timed->core_ns - timed->stats->total_ns;
	if (own_ns <= 0)
		return;
	for (TimedNode *above = timed; above && !above->is_wrapped && above->key; above = above->parent)
	{
		above->taken_ns += own_ns;
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a child's caller is its parent's CallStats */
		caller->total_ns += own_ns;
		caller = caller->caller;
	}
	MoveSelfTime(caller, timed->stats, own_ns);
}

pg_noinline void
TakeCoreTime(TimedNode *timed)
{
	if (!InstrCallIsTiming(timed->node->instrument))
		TakeCoreTimeUpTo(timed, OwnCoreTimeNs(timed->node));
}

static void
NoteWorkers(Diagnostics *diagnostics, int planned, int launched)
{
	diagnostics->workers_planned = (int16) planned;
	diagnostics->workers_missing = (int16) Max(diagnostics->workers_missing, planned - launched);
}

/* Notes how many partitions an Append has pruned, or how many of its planned workers a Gather did not get. */
static pg_noinline void
TakeMissingParts(const TimedNode *timed)
{
	const PlanState *node = timed->node;
	Diagnostics *diagnostics = &timed->stats->diagnostics;

	if (IsA(node, AppendState))
		diagnostics->pruned = timed->planned_parts - ((const AppendState *) node)->as_nplans;
	else if (IsA(node, MergeAppendState))
		diagnostics->pruned = timed->planned_parts - ((const MergeAppendState *) node)->ms_nplans;
	else if (IsA(node, GatherState) && ((const GatherState *) node)->initialized)
		NoteWorkers(diagnostics, timed->planned_parts, ((const GatherState *) node)->nworkers_launched);
	else if (IsA(node, GatherMergeState) && ((const GatherMergeState *) node)->initialized)
		NoteWorkers(diagnostics, timed->planned_parts, ((const GatherMergeState *) node)->nworkers_launched);
}

/*
 * Adds to the node's CallStats the rows, loops and filtered rows that its Instrumentation has gained since we last
 * read it.
 */
static inline void
TakeCounts(TimedNode *timed)
{
	const NodeInstrumentation *instr = timed->node->instrument;
	CallStats *stats = timed->stats;
	double loops = InstrLoops(instr) - timed->seen_loops;

	stats->rows += (int64) (InstrRows(instr) - timed->seen_rows);
	stats->loops += (int64) loops;
	stats->planned_rows += loops * timed->plan_rows;
	timed->seen_rows = InstrRows(instr);
	timed->seen_loops += loops;
	if (InstrRemoved(instr) != timed->seen_removed)
	{
		stats->diagnostics.removed += (int64) (InstrRemoved(instr) - timed->seen_removed);
		timed->seen_removed = InstrRemoved(instr);
	}
	if (unlikely(timed->planned_parts > 0))
		TakeMissingParts(timed);
}

/* Adds the increase of es_processed to the statement's row count. */
static inline void
TakeRowsProcessed(TimedQuery *query)
{
	uint64 rows = query->desc->estate->es_processed;

	if (query->statement)
		query->statement->rows += (int64) (rows - query->seen_processed);
	query->seen_processed = rows;
}

/*
 * Moves self time to stats->charged_to, a profile's row, if that is set. An estimated CallStats keeps its time beyond
 * settled_ns, because samples may still move that to another call.
 */
static inline void
PassToChargedRow(CallStats *stats)
{
	int64 unsettled_ns;

	if (likely(stats->charged_to == NULL))
		return;
	unsettled_ns = stats->is_estimated ? Max(stats->self_ns - stats->settled_ns, 0) : 0;
	MoveSelfTime(stats, stats->charged_to, stats->self_ns - unsettled_ns);
	stats->settled_ns = 0;
}

static inline void
UpdateNodeStats(TimedNode *timed)
{
	TakeCounts(timed);
	if (unlikely(!timed->is_wrapped))
		TakeCoreTime(timed);
	PassToChargedRow(timed->stats);
}

void
UpdateFrameStats(const Frame *frame)
{
	if (frame->query == NULL || !frame->query->is_timed)
		return;
	ApplyTallies(frame->query);
	for (TimedNode *timed = frame->query->called; timed; timed = timed->next_called)
		UpdateNodeStats(timed);
	PassToChargedRow(frame->root);
	TakeRowsProcessed(frame->query);
	for (int32 i = 0; i < my_position->published_count; i++)
		STORE(my_position->published_instrs[i].counted_ns, published_nodes[i].timed->seen_ns);
}

void
AbandonNodes(const Frame *frame)
{
	TimedNode *innermost = GetInnermostNode();
	int32 keep = my_position->published_count;

	ApplyTallies(frame->query);

	/* Core counts a loop only when its first call returns, so count the loops whose first call was interrupted. */
	for (CallStats *stats = innermost ? innermost->stats : NULL; stats && stats != frame->root; stats = stats->caller)
		stats->loops += stats->instr && !InstrLoopHasBegun(stats->instr);
	if (innermost && innermost->stats && innermost->key && !innermost->is_wrapped && !innermost->is_open)
		TakeCoreTimeUpTo(innermost, OwnCoreTimeNs(innermost->node) + InstrOpenCallNs(innermost->node->instrument));

	while (keep > 0 && published_nodes[keep - 1].frame == frame)
		keep--;
	UnpublishInstrs(keep);
}

void
TakeWorkerStats(TimedQuery *query)
{
	for (TimedNode *timed = query->first; timed; timed = timed->next)
	{
		const WorkerNodeInstrumentation *workers = timed->node->worker_instrument;
		int64 ns = WorkersTimeNs(timed->node);
		int32 processes = timed->was_called;

		/* Skip a node without time from workers. Core supplies that at the end of the one run that uses them. */
		if (ns == 0)
			continue;
		for (int i = 0; i < workers->num_workers; i++)
			processes += InstrLoops(&workers->instrument[i]) > 0;
		timed->stats->processes = Max(timed->stats->processes, processes);

		/* "ns" includes the node's children. Subtracting each child's time from its parent leaves self times. */
		timed->stats->workers_ns += ns;
		if (timed->parent && timed->parent->node->worker_instrument)
			timed->parent->stats->workers_ns -= ns;
		else
			query->ns += ns;
		TakeCounts(timed);
		query->is_parallel = false;
	}
}

/*
 * Adds a node's time in this run to its Instrumentation, if the query asked core for times. A faulty counter may have
 * counted anything, so the time is clamped to between zero and the length of the run.
 */
static inline void
AddTimeToInstr(TimedQuery *query, const TimedNode *timed, const RunLength *length)
{
	const CallStats *stats = timed->stats;
	double total = (double) stats->total_ns * length->correction;
	double startup = (double) stats->startup_ns * length->correction;
	double excess = Max(total - (double) length->ns, Max(-startup, startup - total));

	/*
	 * An impossible time reveals a cycle counter that jumped and came back, which the checks at the start and the end
	 * of the run cannot see.
	 */
	if (unlikely(excess > FAULT_SLACK_NS) && timed->is_wrapped && !query->is_unreliable && running.clock != MODE_SYSTEM)
	{
		AbandonCounter("jumped back and forth");
		query->is_unreliable = true;
	}

	/*
	 * Core has already timed an unwrapped node, so add only the amount by which its callees' estimates exceed core's
	 * time. For a wrapped node core still times ExecShutdownNode, in which a Gather waits for its workers. An estimate
	 * could count that wait again, so our time and core's together are limited to the length of the run.
	 */
	if (unlikely(!timed->is_wrapped))
		total -= (double) timed->taken_ns * length->correction + (double) timed->core_ns;
	else
		total = Min(total, (double) (length->ns - (OwnCoreTimeNs(timed->node) - timed->seen_ns)));
	total = Max(Min(total, (double) length->ns), 0);
	if (query->options & INSTRUMENT_TIMER)
		InstrAddTime(timed->node->instrument, total, timed->is_wrapped ? Max(Min(startup, total), 0) : 0);
}

void
CloseNodes(const Frame *frame, const RunLength *length)
{
	TimedQuery *query = frame->query;

	Assert(frame == running.frame && frame->is_anchored == (length != NULL));
	ApplyTallies(query);
	for (TimedNode *timed = query->is_timed ? query->called : NULL; timed; timed = timed->next_called)
	{
		if (timed->stats->row != NO_ROW || !timed->is_wrapped)
			UpdateNodeStats(timed);
		if (length == NULL)
			continue;
		AddTimeToInstr(query, timed, length);
		timed->variance += timed->stats->variance;
	}
	if (length)
	{
		query->ns += length->ns;
		PassToChargedRow(frame->root);
	}
	TakeRowsProcessed(query);
}
