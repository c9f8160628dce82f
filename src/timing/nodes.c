/*
 * nodes.c
 *	  Takes counts and core's times from Instrumentation, and hands our times to it.
 *
 * Only the nodes that a run has come to are touched, so a cursor that fetches one
 * row does not pay for its whole plan.
 */
#include "postgres.h"

#include "timing/nodes.h"

/* Whose each loan is, and where its Instrumentation goes back to. */
static struct
{
	TimedNode *timed;
	NodeInstrumentation *home;
	const Frame *frame;
} borrowers[MAX_LOANS];

static int64
WorkersTimeNs(const PlanState *node)
{
	const WorkerNodeInstrumentation *workers = node->worker_instrument;
	int64 ns = 0;

	for (int i = 0; workers && i < workers->num_workers; i++)
		ns += InstrTotalNs(&workers->instrument[i]);
	return ns;
}

static inline int64
OwnCoreTimeNs(const PlanState *node)
{
	return InstrTotalNs(node->instrument) - WorkersTimeNs(node);
}

/* Readies a node for its first call in a run. No wrapper tells of the unwrapped children's, so they come along. */
void
NoteCalled(TimedQuery *query, TimedNode *timed, Tally *root)
{
	Tally *tally = timed->tally;

	timed->key = WrapperKey(timed->node, query->exact_wrapper_id);
	timed->next_called = query->called;
	query->called = timed;
	timed->was_called = true;
	if (tally == NULL)
		return;

	timed->seen_rows = InstrRows(timed->node->instrument);
	timed->seen_loops = InstrLoops(timed->node->instrument);
	timed->seen_removed = InstrRemoved(timed->node->instrument);
	tally->caller = timed->parent ? timed->parent->tally : root;
	tally->instr = timed->is_wrapped ? timed->node->instrument : NULL;
	tally->total_ns = tally->startup_ns = 0;
	if (running.frame->is_anchored)
	{
		tally->calls = 0;
		tally->is_hot = false;
		tally->settled_ns = tally->self_ns;
		timed->variance -= tally->variance;
		timed->seen_ns = OwnCoreTimeNs(timed->node);
	}
	if (unlikely(timed->is_never_hot))
		tally->calls = PG_INT64_MIN;

	if (unlikely(!timed->is_wrapped))
	{
		timed->seen_ns = OwnCoreTimeNs(timed->node);
		timed->core_ns = timed->taken_ns = 0;
	}
	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
		if (child->key == 0)
			NoteCalled(query, child, root);
}

/* The sampler may still be reading the loan that was here before. */
static void
FillLoan(Loan *loan, const TimedNode *parent, const TimedNode *child)
{
	const uint64 *words = (const uint64 *) child->node->instrument;

	STORE(loan->row, my_position->row);
	STORE(loan->node, child->id);
	STORE(loan->parent, parent->id);
	loan->is_leaf = IsA(child->node, BitmapIndexScanState);
	loan->ns_per_tick = CoreNsPerTick();
	loan->counted_ns = child->seen_ns;
	for (size_t i = 0; i < sizeof(loan->instr) / sizeof(uint64); i++)
		STORE(((uint64 *) &loan->instr)[i], words[i]);
}

/* Moves the Instrumentation of the unwrapped nodes below this one into the position, as far as there is room. */
void
LendChildren(const TimedNode *timed)
{
	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
	{
		int32 index = my_position->loan_count;
		Loan *loan = &my_position->loans[index];

		if (index == MAX_LOANS)
			return;
		borrowers[index].timed = child;
		borrowers[index].home = child->node->instrument;
		borrowers[index].frame = running.frame;
		FillLoan(loan, timed, child);
		child->node->instrument = &loan->instr;
		__atomic_store_n(&my_position->loan_count, index + 1, __ATOMIC_RELEASE);
		LendChildren(child);
	}
}

void
TakeBackLoans(int32 keep)
{
	for (int32 index = my_position->loan_count - 1; index >= keep; index--)
	{
		STORE(my_position->loan_count, index);
		*borrowers[index].home = my_position->loans[index].instr;
		borrowers[index].timed->node->instrument = borrowers[index].home;
	}
}

/* Gives an unwrapped node the time that core has measured beyond its callees', out of the nearest caller that we time.
 */
static void
TakeCoreTimeUpTo(TimedNode *timed, int64 core_ns)
{
	Tally *payer = timed->tally;
	int64 own_ns;

	timed->core_ns += core_ns - timed->seen_ns;
	timed->seen_ns = core_ns;
	own_ns = timed->core_ns - timed->tally->total_ns;
	if (own_ns <= 0)
		return;
	for (TimedNode *above = timed; above && !above->is_wrapped && above->key; above = above->parent)
	{
		above->taken_ns += own_ns;
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a parent's tally is its child's caller */
		payer->total_ns += own_ns;
		payer = payer->caller;
	}
	MoveSelfTime(payer, timed->tally, own_ns);
}

/* Callees must have had their turn. An open call has to wait, because theirs may be open too. */
void
TakeCoreTime(TimedNode *timed)
{
	if (!InstrCallIsOpen(timed->node->instrument))
		TakeCoreTimeUpTo(timed, OwnCoreTimeNs(timed->node));
}

static void
NoteWorkers(Causes *causes, int planned, int launched)
{
	causes->workers_planned = (int16) planned;
	causes->workers_missing = (int16) Max(causes->workers_missing, planned - launched);
}

/* Notes how many of its planned workers or partitions a node goes without. */
static pg_noinline void
TakeMissingParts(const TimedNode *timed)
{
	const PlanState *node = timed->node;
	Causes *causes = &timed->tally->causes;

	if (IsA(node, AppendState))
		causes->pruned = timed->planned_parts - ((const AppendState *) node)->as_nplans;
	else if (IsA(node, MergeAppendState))
		causes->pruned = timed->planned_parts - ((const MergeAppendState *) node)->ms_nplans;
	else if (IsA(node, GatherState) && ((const GatherState *) node)->initialized)
		NoteWorkers(causes, timed->planned_parts, ((const GatherState *) node)->nworkers_launched);
	else if (IsA(node, GatherMergeState) && ((const GatherMergeState *) node)->initialized)
		NoteWorkers(causes, timed->planned_parts, ((const GatherMergeState *) node)->nworkers_launched);
}

static inline void
TakeCounts(TimedNode *timed)
{
	const NodeInstrumentation *instr = timed->node->instrument;
	Tally *tally = timed->tally;
	double loops = InstrLoops(instr) - timed->seen_loops;

	tally->rows += (int64) (InstrRows(instr) - timed->seen_rows);
	tally->loops += (int64) loops;
	tally->planned_rows += loops * timed->plan_rows;
	timed->seen_rows = InstrRows(instr);
	timed->seen_loops += loops;
	if (InstrRemoved(instr) != timed->seen_removed)
	{
		tally->causes.removed += (int64) (InstrRemoved(instr) - timed->seen_removed);
		timed->seen_removed = InstrRemoved(instr);
	}
	if (unlikely(timed->planned_parts > 0))
		TakeMissingParts(timed);
}

static inline void
TakeRowsProcessed(TimedQuery *query)
{
	uint64 rows = query->desc->estate->es_processed;

	if (query->statement)
		query->statement->rows += (int64) (rows - query->seen_processed);
	query->seen_processed = rows;
}

/* What hot calls may still claim stays. */
static inline void
PassToStandIn(Tally *tally)
{
	int64 unsettled_ns;

	if (likely(tally->stand_in == NULL))
		return;
	unsettled_ns = tally->is_estimated ? Max(tally->self_ns - tally->settled_ns, 0) : 0;
	MoveSelfTime(tally, tally->stand_in, tally->self_ns - unsettled_ns);
	tally->settled_ns = 0;
}

static inline void
UpdateTally(TimedNode *timed)
{
	TakeCounts(timed);
	if (unlikely(!timed->is_wrapped))
		TakeCoreTime(timed);
	PassToStandIn(timed->tally);
}

void
UpdateTallies(const Frame *frame)
{
	if (frame->query == NULL || !frame->query->is_timed)
		return;
	for (TimedNode *timed = frame->query->called; timed; timed = timed->next_called)
		UpdateTally(timed);
	PassToStandIn(frame->root);
	TakeRowsProcessed(frame->query);
	for (int32 i = 0; i < my_position->loan_count; i++)
		STORE(my_position->loans[i].counted_ns, borrowers[i].timed->seen_ns);
}

/* Comes before CloseNodes in a run that has failed. Core counts a loop only once a call of it has returned. */
void
BreakOffNodes(const Frame *frame)
{
	TimedNode *innermost = GetInnermostNode();
	int32 keep = my_position->loan_count;

	for (Tally *tally = innermost ? innermost->tally : NULL; tally && tally != frame->root; tally = tally->caller)
		tally->loops += tally->instr && !InstrLoopHasBegun(tally->instr);
	if (innermost && innermost->tally && innermost->key && !innermost->is_wrapped && !innermost->is_open)
		TakeCoreTimeUpTo(innermost, OwnCoreTimeNs(innermost->node) + InstrOpenCallNs(innermost->node->instrument));

	while (keep > 0 && borrowers[keep - 1].frame == frame)
		keep--;
	TakeBackLoans(keep);
}

/* Core adds the workers' figures to a node's own at the end of the one run in which they took part. */
void
TakeWorkersFigures(TimedQuery *query)
{
	for (TimedNode *timed = query->first; timed; timed = timed->next)
	{
		const WorkerNodeInstrumentation *workers = timed->node->worker_instrument;
		int64 ns = WorkersTimeNs(timed->node);
		int32 processes = timed->was_called;

		if (ns == 0)
			continue;
		for (int i = 0; i < workers->num_workers; i++)
			processes += InstrLoops(&workers->instrument[i]) > 0;
		timed->tally->processes = Max(timed->tally->processes, processes);
		timed->tally->workers_ns += ns;
		if (timed->parent && timed->parent->node->worker_instrument)
			timed->parent->tally->workers_ns -= ns;
		else
			query->ns += ns;
		TakeCounts(timed);
		query->is_parallel = false;
	}
}

/* A faulty counter may have counted anything, but a time is never negative or longer than its run. */
static inline void
HandToCore(TimedQuery *query, const TimedNode *timed, const RunLength *length)
{
	const Tally *tally = timed->tally;
	double total = (double) tally->total_ns * length->correction;
	double startup = (double) tally->startup_ns * length->correction;
	double excess = Max(total - (double) length->ns, Max(-startup, startup - total));

	/* No checkpoint can see a counter that stepped away and back again. */
	if (unlikely(excess > FAULT_SLACK_NS) && timed->is_wrapped && !query->is_spoiled && running.clock != MODE_SYSTEM)
	{
		AbandonCounter("jumped back and forth");
		query->is_spoiled = true;
	}

	/*
	 * Core has timed an unwrapped node itself, which needs more only where estimates of its callees exceed that.
	 * Of other nodes it times the shutdown, in which a Gather waits for its workers. No estimate may repeat that.
	 */
	if (unlikely(!timed->is_wrapped))
		total -= (double) timed->taken_ns * length->correction + (double) timed->core_ns;
	else
		total = Min(total, (double) (length->ns - (OwnCoreTimeNs(timed->node) - timed->seen_ns)));
	total = Max(Min(total, (double) length->ns), 0);
	if (query->options & INSTRUMENT_TIMER)
		InstrAddTime(timed->node->instrument, total, timed->is_wrapped ? Max(Min(startup, total), 0) : 0);
}

/* Ends a run. Only an anchored one has a length, and its estimates must have been settled. */
void
CloseNodes(const Frame *frame, const RunLength *length)
{
	TimedQuery *query = frame->query;

	for (TimedNode *timed = query->is_timed ? query->called : NULL; timed; timed = timed->next_called)
	{
		if (timed->tally->row != NO_ROW || !timed->is_wrapped)
			UpdateTally(timed);
		if (length == NULL)
			continue;
		HandToCore(query, timed, length);
		timed->variance += timed->tally->variance;
		query->variance = Max(query->variance, timed->variance);
	}
	if (length)
	{
		query->ns += length->ns;
		PassToStandIn(frame->root);
	}
	TakeRowsProcessed(query);
}
