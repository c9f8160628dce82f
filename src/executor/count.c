/*
 * count.c
 *	  A node gets its tally when a run first comes to it.
 *
 * So what a run costs us depends on the nodes that it calls, and a cursor that
 * fetches one row does not pay for its whole plan.
 */
#include "postgres.h"

#include "compat.h"

#include "executor/count.h"
#include "executor/describe.h"
#include "executor/running.h"

/* Makes room for every node, so that OpenTally allocates nothing unless it has a node to describe. */
void
ReserveTallies(TimedQuery *query)
{
	MemoryContext context = query->desc->estate->es_query_cxt;
	int32 capacity = Max(query->node_count, 2 * query->capacity);
	int32 count = query->root.tally ? query->run.count : 0;
	Tally *tallies;
	TimedNode **tallied;

	if (query->node_count <= query->capacity)
		return;
	tallies = MemoryContextAllocHuge(context, capacity * sizeof(Tally));
	tallied = MemoryContextAllocHuge(context, capacity * sizeof(TimedNode *));
	query->times = MemoryContextAllocHuge(context, capacity * sizeof(Times));

	query->tallies = memcpy(tallies, query->tallies, count * sizeof(Tally));
	query->tallied = memcpy(tallied, query->tallied, count * sizeof(TimedNode *));
	query->capacity = capacity;
	for (int32 i = 0; i < count; i++)
		tallied[i]->tally = &tallies[i];
}

/* The signal handler may be walking the list. */
void
AddUnwrappedChild(TimedNode *parent, TimedNode *child)
{
	child->next_unwrapped = parent->first_unwrapped;
	pg_compiler_barrier();
	parent->first_unwrapped = child;
}

static inline int32
ParentEntry(const Frame *frame, const TimedNode *timed)
{
	return timed->parent->parent ? timed->parent->entry : frame->statement;
}

/* No wrapper will tell us of a call to the unwrapped children, so they get theirs along with it. */
static inline void
TakeTally(const Frame *frame, TimedNode *timed, int32 caller, int32 entry)
{
	TimedQuery *query = frame->query;
	int32 index = query->run.count++;

	query->tallies[index] = (Tally){.caller = caller};
	query->tallied[index] = timed;
	timed->entry = entry;
	pg_compiler_barrier();
	timed->tally = &query->tallies[index];

	for (TimedNode *child = timed->first_unwrapped; child; child = child->next_unwrapped)
		OpenTally(frame, child);
}

/* Gives a node its tally and its entry, unless it has them. */
void
OpenTally(const Frame *frame, TimedNode *timed)
{
	TimedQuery *query = frame->query;
	int32 entry = frame->entry;

	if (timed->parent->tally == NULL)
	{
		check_stack_depth();
		OpenTally(frame, timed->parent);
	}
	if (timed->tally)
		return;
	if (query->run.is_described && timed->in_tree)
		entry = timed->entry;
	else if (query->run.profiled)
		entry = DescribeNode(frame->record, ParentEntry(frame, timed), query, timed);
	TakeTally(frame, timed, (int32) (timed->parent->tally - query->tallies), entry);
}

/* For the first run, so that nodes which never run are shown too, and all in EXPLAIN's order. */
void
DescribePlan(const Frame *frame)
{
	TimedQuery *query = frame->query;

	for (TimedNode *timed = query->root.next; timed && timed->in_tree; timed = timed->next)
		timed->entry = DescribeNode(frame->record, ParentEntry(frame, timed), query, timed);
	query->described = query->run.is_described = true;
}

void
BeginTallies(const Frame *frame)
{
	TakeTally(frame, &frame->query->root, 0, frame->entry);
}

/* Notes who is calling a subplan. If that was another node before, the time so far stays with that one. */
void
NoteCaller(const Frame *frame, TimedNode *timed)
{
	const TimedNode *caller = FindOpenCall(frame->query, running.node);
	Tally *tallies = frame->query->tallies;
	Tally *tally = timed->tally;
	Spent *pulled = &tallies[tally->caller].pulled;

	if (caller->tally == &tallies[tally->caller])
		return;
	pulled->ticks += tally->total.ticks - tally->handed_on.ticks;
	pulled->sampled += tally->total.sampled - tally->handed_on.sampled;
	tally->handed_on = tally->total;
	tally->caller = (int32) (caller->tally - tallies);

	if (frame->query->run.profiled && timed->entry != frame->record->overflow &&
		caller->entry != frame->record->overflow)
	{
		frame->record->entries[timed->entry].caller = caller->entry;
		if (IsWatchable())
			ShowCaller(frame->record, timed->entry);
	}
}

/* Takes what JIT has done since the last look out of a node, and gives it to JIT's own entry. */
void
ChargeJit(const Frame *frame, TimedNode *timed)
{
	TimedQuery *query = frame->query;
	int64 ns = query->run.jit_entry == NO_ENTRY ? 0 : JitTimeNs(query->desc->estate) - query->jit_seen_ns;

	if (ns <= 0)
		return;
	query->jit_seen_ns += ns;
	timed->tally->aside_ns += ns;
	frame->record->entries[query->run.jit_entry].self_ns += ns;
}
