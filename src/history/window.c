/*
 * window.c
 *	  Makes a Window: copies a range of the history's steps, hides what the user may not see, and sums the entries by
 *	  stack node. See window.h, and store.h for steps, entries and stack nodes.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "history/window.h"

/*
 * Initializes each node's Total, and decides which node shows its time. A subtree that the user may not see is shown as
 * one placeholder node: HIDDEN_NODE at the top level, and otherwise the first of the hidden siblings, which is stripped
 * of all that would identify it. Hidden blockers get a placeholder of their own, because the wait for them belongs to a
 * statement that the user may see.
 */
static void
HideNodes(Window *window)
{
	StackNode *nodes = window->store.nodes;
	uint32 count = window->store.header->used.nodes;
	Visibility *visibility = BeginVisibility(count);

	for (uint32 i = 0; i < count; i++)
	{
		uint32 parent = nodes[i].parent;
		bool is_blocker = IsBlocker(window, i);
		uint32 shown_as = DecideVisibility(visibility, (int32) parent, nodes[i].role, is_blocker);
		Total *total = &window->totals[i];

		if (IsHiddenRow(visibility, (int32) i) && nodes[shown_as].parent == NO_STACK_NODE)
			shown_as = HIDDEN_NODE;
		else if (IsHiddenRow(visibility, (int32) i) && shown_as == i)
			nodes[i] = (StackNode){.parent = parent,
				.label = nodes[HIDDEN_NODE].label,
				.rank = nodes[i].rank,
				.kind = is_blocker ? ROW_BLOCKER : ROW_STATEMENT};
		*total = (Total){.shown_as = shown_as, .first = PG_INT32_MAX, .last = PG_INT32_MIN};
	}
	pfree(visibility);
}

/* The elements of Window.waits that are in use, and that there is room for. */
typedef struct WaitRoom
{
	uint32 count;
	uint32 room;
} WaitRoom;

/* Adds time to a node's list of waits. */
static inline void
AddWait(Window *window, Total *total, uint32 wait, int64 us, WaitRoom *waits)
{
	uint32 at = total->waits;

	while (at != NO_WAITS && window->waits[at].wait != wait)
		at = window->waits[at].next;
	if (unlikely(at == NO_WAITS))
	{
		if ((at = ++waits->count) == waits->room)
			window->waits = repalloc_huge(window->waits, (Size) (waits->room *= 2) * sizeof(WaitTotal));
		window->waits[at] = (WaitTotal){wait, total->waits};
		total->waits = at;
	}
	window->waits[at].us += us;
}

/* Returns the Total to which a node's entries are added, and extends its "first" and "last" to include this step. */
static inline Total *
TouchTotal(const Window *window, uint32 node, const Step *step)
{
	Total *total = &window->totals[node];

	if (unlikely(total->shown_as != node))
		total = &window->totals[total->shown_as];
	total->first = Min(total->first, step->start);
	total->last = Max(total->last, EndBucket(step));
	return total;
}

/*
 * Adds one step's entries to the totals of the nodes that show them.
 *
 * Samples are treated as a Poisson process. A time of n samples, each standing for one sampling period, then has a
 * variance of n times the period squared, which is the time multiplied by the period.
 */
static void
SumStep(Window *window, uint32 number, WaitRoom *waits)
{
	const Step step = window->store.steps[number];

	window->covered_us += step.covered_us;
	foreach_entry (cursor, &window->store, number, SECTION_TIMES)
	{
		Total *total = TouchTotal(window, cursor.entry.node, &step);

		total->self_us += cursor.entry.value;
		total->variance += (float) cursor.entry.value * (float) step.period_us;
		if (cursor.entry.measure != RUNNING)
			AddWait(window, total, cursor.entry.measure, cursor.entry.value, waits);
	}
	foreach_entry (cursor, &window->store, number, SECTION_COUNTS)
	{
		Total *total = TouchTotal(window, cursor.entry.node, &step);
		CountKind kind = cursor.entry.measure;

		if (kind == COUNT_STARTED)
		{
			total->calls += cursor.entry.value;
			continue;
		}
		if (unlikely(total->counts == NULL))
			total->counts = palloc0(COUNT_KINDS * sizeof(int64));
		total->counts[kind] = CombineCounts(kind, total->counts[kind], cursor.entry.value);
	}
}

/*
 * Extends total_us, "first" and "last" of each node to its descendants. A child has a higher number than its parent, so
 * one pass backwards is enough.
 */
static void
SumUpwards(Window *window)
{
	for (uint32 i = window->store.header->used.nodes; i-- > 0;)
	{
		Total *total = &window->totals[i];
		uint32 parent = window->store.nodes[i].parent;

		total->total_us += total->self_us;
		total->total_variance += total->variance;
		window->total_us += total->self_us;
		if (parent == NO_STACK_NODE)
			continue;
		window->totals[parent].total_us += total->total_us;
		window->totals[parent].total_variance += total->total_variance;
		window->totals[parent].first = Min(window->totals[parent].first, total->first);
		window->totals[parent].last = Max(window->totals[parent].last, total->last);
	}
}

/*
 * Raises a NOTICE if the window's steps reach well beyond the range that was asked for. Less than one bucket at each
 * end is normal, and is not mentioned.
 */
static void
MentionWidening(const Window *window, TimestampTz since, TimestampTz until)
{
	char *first;

	if (window->first >= window->last ||
		(TimeOfBucket(window->first + 1) > since && TimeOfBucket(window->last - 1) < until))
		return;
	first = pstrdup(timestamptz_to_str(TimeOfBucket(window->first)));
	ereport(NOTICE,
		errmsg("the history has only coarser steps for this window, and shows %s to %s", first,
			timestamptz_to_str(TimeOfBucket(window->last))));
}

/*
 * Returns Window.hour_cut_at. An hour counts as cut only if the requested range leaves out a part of it, since the
 * store may have other steps there. An hour in which the history merely begins or ends is not cut.
 */
static int32
FindHourCut(const Window *window, TimestampTz since, TimestampTz until)
{
	int64 first_hour = FloorToMultiple(window->first, BUCKETS_PER_HOUR);
	int64 end_of_last_hour = -FloorToMultiple(-(int64) window->last, BUCKETS_PER_HOUR);

	if (window->first >= window->last)
		return PG_INT32_MAX;
	if (window->first > first_hour && since > first_hour * BUCKET_US)
		return window->first;
	return window->last < end_of_last_hour && until < end_of_last_hour * BUCKET_US ? window->last : PG_INT32_MAX;
}

Window *
ReadWindow(TimestampTz since, TimestampTz until, uint32 options)
{
	Window *window = palloc(sizeof(Window));
	TimestampTz now = GetCurrentTimestamp();
	SectionSet sections = SECTION_BIT(SECTION_TIMES) | SECTION_BIT(SECTION_COUNTS) | (options & ALL_SECTIONS);
	WaitRoom waits = {0, 1024};
	StoreCounts used;

	/* The store has steps in the future if the system clock was ahead for a while. An open end leaves them out. */
	*window = (Window){CopyStore(since, until == DT_NOEND ? now + 1 : until, sections), .now = now,
		.first = PG_INT32_MAX, .last = PG_INT32_MIN};
	used = window->store.header->used;
	window->totals = palloc_extended((Size) used.nodes * sizeof(Total), MCXT_ALLOC_HUGE);
	window->waits = palloc(waits.room * sizeof(WaitTotal));
	for (const Step *step = window->store.steps; step < window->store.steps + used.steps; step++)
	{
		window->first = Min(window->first, step->start);
		window->last = Max(window->last, EndBucket(step));
	}
	window->hour_cut_at = FindHourCut(window, since, until);
	HideNodes(window);
	MergeNodes(window, (options & BY_ROLE_AND_DATABASE) != 0);
	for (uint32 step = 0; step < used.steps; step++)
	{
		CHECK_FOR_INTERRUPTS();
		SumStep(window, step, &waits);
	}
	SumUpwards(window);
	MentionWidening(window, since, until);
	return window;
}

/* A backend reports a lost count by its statement, so the counts of that statement's plans are in doubt too. */
int64
CountCalls(const Window *window, uint32 number)
{
	const StackNode *node = &window->store.nodes[number];
	bool is_plan = node->kind != ROW_STATEMENT && node->parent != NO_STACK_NODE;

	if (window->totals[number].calls == 0 || IsHiddenNode(window, number) || IsUncounted(window, node) ||
		(is_plan && IsUncounted(window, &window->store.nodes[node->parent])))
		return NO_COUNT;
	return window->totals[number].calls;
}

int64
CountTimedCalls(const Window *window, uint32 node)
{
	return window->first < window->store.nodes[node].folded_until ? NO_COUNT : CountCalls(window, node);
}

const int64 *
FindMeasuredCounts(const Window *window, uint32 node)
{
	const int64 *counts = window->totals[node].counts;

	if (counts == NULL || counts[COUNT_ENDED] == 0 || counts[COUNT_UNMEASURED] != 0 || IsHiddenNode(window, node) ||
		IsUncounted(window, &window->store.nodes[node]))
		return NULL;
	return counts;
}

double
FindMeanUs(const Window *window, uint32 node)
{
	const int64 *counts = FindMeasuredCounts(window, node);
	int64 calls = CountTimedCalls(window, node);

	if (counts)
		return (double) counts[COUNT_US] / (double) counts[COUNT_ENDED];
	return calls == NO_COUNT ? NAN : (double) window->totals[node].total_us / (double) calls;
}

const char *
ImportNodeLabel(const Window *window, uint32 node)
{
	if (IsHiddenNode(window, node) && IsBlocker(window, node))
		return BLOCKED_BY HIDDEN_LABEL;
	return ImportFromDatabase(LabelOfNode(&window->store, node), window->store.nodes[node].database);
}

const char *
ImportNodeRemark(const Window *window, uint32 node)
{
	return ImportFromDatabase(TextsOfNode(&window->store, node).remark, window->store.nodes[node].database);
}

/* Orders node numbers by descending total time, and then by number. */
static int
CompareTotals(const void *a, const void *b, void *totals)
{
	uint32 first = *(const uint32 *) a;
	uint32 second = *(const uint32 *) b;
	int64 difference = ((const Total *) totals)[second].total_us - ((const Total *) totals)[first].total_us;

	return difference != 0 ? (difference > 0 ? 1 : -1) : first < second ? -1 : 1;
}

uint32
ListRootNodes(const Window *window, uint32 *roots)
{
	uint32 count = 0;

	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		if (window->store.nodes[node].parent == NO_STACK_NODE && IsInWindow(window, node))
			roots[count++] = node;
	qsort_arg(roots, count, sizeof(uint32), CompareTotals, window->totals);
	return count;
}

/* Orders node numbers by StackNode.rank, and then by number. */
static int
CompareRanks(const void *a, const void *b, void *nodes)
{
	uint32 first = *(const uint32 *) a;
	uint32 second = *(const uint32 *) b;
	int64 difference = (int64) ((const StackNode *) nodes)[first].rank - ((const StackNode *) nodes)[second].rank;

	return difference != 0 ? (difference > 0 ? 1 : -1) : first < second ? -1 : 1;
}

WindowTree *
BuildWindowTree(const Window *window)
{
	const StackNode *nodes = window->store.nodes;
	uint32 count = window->store.header->used.nodes;
	Size size = (Size) count * sizeof(uint32);
	uint32 *children = palloc(size);
	uint32 child_count = 0;
	WindowTree *tree = palloc(sizeof(WindowTree));

	*tree = (WindowTree){window, memset(palloc(size), 0xFF, size), palloc(size), palloc(size)};
	tree->root_count = ListRootNodes(window, tree->roots);
	for (uint32 node = 0; node < count; node++)
		if (nodes[node].parent != NO_STACK_NODE && IsInWindow(window, node))
			children[child_count++] = node;
	qsort_arg(children, child_count, sizeof(uint32), CompareRanks, (void *) nodes);
	while (child_count-- > 0)
	{
		uint32 child = children[child_count];

		tree->next_siblings[child] = tree->first_children[nodes[child].parent];
		tree->first_children[nodes[child].parent] = child;
	}
	pfree(children);
	return tree;
}
