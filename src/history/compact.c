/*
 * compact.c
 *	  Makes room in the history's store, by lowering the resolution of what is old or took little time.
 *
 * The store (see store.h) has a tree of stack nodes, and for each step of time the entries that say how long each node
 * took. CompactStore shrinks it in three stages:
 *
 *	  1. WidenSteps gives old steps a longer interval, so that neighbors merge. The oldest steps are dropped.
 *	  2. FoldNodes removes unused nodes. If too many remain, it also removes those that took the least time.
 *	  3. FoldEntries, if too many entries remain, folds each node in those steps in which it took little time.
 *
 * To fold a node is to give its time to an ancestor, or to OTHER_NODE if no ancestor remains. Counts of calls cannot be
 * given to another node. Where a node's time is folded, its counts are instead added up by the hour. If even those take
 * too much room, the oldest are dropped, and the range of time is noted so that readers show no count rather than a
 * wrong one.
 *
 * The "weight" that decides what is folded is time divided by the length of its step. A short, recent step therefore
 * counts for as much as a long, old one, and a statement that is costly now pushes out one that used to be.
 *
 * Each stage rewrites the entries by RunPass, which works in place and needs no second copy of the store.
 */
#include "postgres.h"

#include <math.h>

#include "utils/memutils.h"

#include "history/store.h"

/* A compaction leaves at most this fraction of the room in use, so that the next one is not needed soon. */
#define FILL 0.7

/* The counts of this many of the latest buckets keep their steps, so that a recent window of any length has them. */
#define RECENT_BUCKETS (BUCKETS_PER_HOUR / 6 + 1)

/*
 * To find a cutoff without sorting, weights are counted in a histogram. Its classes are on a logarithmic scale; see
 * ClassOfWeight.
 */
#define CLASSES_PER_DOUBLING 16
#define WEIGHT_CLASSES (44 * CLASSES_PER_DOUBLING)

/*
 * The length that a step is given, by its age; both are in buckets. A step that is too old for the last tier is
 * dropped. A step's age is the total length of the steps after it, so a jump of the system clock cannot make the
 * history expire.
 */
static const struct
{
	int32 until_age;
	uint16 buckets;
} tiers[] = {
	{2 * BUCKETS_PER_HOUR, 1},
	{24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR / 60},
	{7 * 24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR / 6},
	{31 * 24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR},
};

/* The time of a node and all its descendants in one step. */
typedef struct Subtotal
{
	uint32 step;	   /* the step's index plus one; "us" is stale if this is not the current step */
	uint32 last_count; /* one more than the index of the node's last count that this pass has written; or 0 */
	int64 us;
} Subtotal;

/*
 * The arguments of RunPass. Every pass merges steps. A pass may also either fold entries or renumber them, but not
 * both.
 */
typedef struct Pass
{
	Store *store;

	/* For folding, if "subtotals" is not NULL. */
	int64 threshold_us;	 /* a subtree with less time than this per bucket is folded */
	Subtotal *subtotals; /* by node */
	bool keeps_time;	 /* only counts are changed */
	int32 recent_from;	 /* the first of the RECENT_BUCKETS */
	uint32 counts_from;	 /* the counts of folded nodes are dropped in the steps before this one */
	uint32 *kept_counts; /* by step: how many counts of folded nodes the pass has kept */

	/* For renumbering, if "new_nodes" is not NULL. Both arrays are indexed by a node's old number. */
	const uint32 *new_nodes; /* its new number; for a removed node, that of the node which takes its time */
	const bool *stays;		 /* false for a removed node */
} Pass;

/* Returns a zeroed array with an element of this size for each stack node. */
static void *
AllocatePerNode(const Store *store, Size size)
{
	return palloc_extended(store->header->used.nodes * size, MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
}

static bool
HaveSameTimes(const Step *a, const Step *b)
{
	return a->start == b->start && a->buckets == b->buckets;
}

/*
 * Widens each step's interval to the length for its age. Neighbors can end up with the same interval, and the next pass
 * merges those. Returns the index of the first step that is young enough to keep.
 */
static uint32
WidenSteps(Store *store)
{
	uint32 count = store->header->used.steps;
	int32 age = 0;
	int tier = 0;

	for (uint32 i = count; i-- > 0;)
	{
		Step *step = &store->steps[i];

		while (age >= tiers[tier].until_age)
			if (++tier == lengthof(tiers))
				return i + 1;
		step->buckets = Max(step->buckets, tiers[tier].buckets);
		step->start = (int32) FloorToMultiple(step->start, step->buckets);
		if (i + 1 == count || !HaveSameTimes(step, step + 1))
			age += tiers[tier].buckets;
	}
	return 0;
}

/*
 * Adds the times of one step's entries to the subtotals of their nodes and of all those nodes' ancestors. "step" is as
 * in Subtotal.
 */
static void
SumSubtrees(const Pass *pass, uint32 step, const Entry *entry, const Entry *end)
{
	for (; entry < end; entry++)
	{
		for (uint32 node = entry->node; node != NO_STACK_NODE; node = pass->store->nodes[node].parent)
		{
			Subtotal *subtotal = &pass->subtotals[node];

			subtotal->us = (subtotal->step == step ? subtotal->us : 0) + (entry->wait == CALL_COUNT ? 0 : entry->value);
			subtotal->step = step;
		}
	}
}

/*
 * Deals with the count of a node whose time is folded in the step with this index. Returns false if the entry is to be
 * dropped. "hour_from" is the index of the first entry that the pass has written for the step's hour.
 */
static bool
FoldCount(const Pass *pass, uint32 index, const Step *step, uint32 hour_from, const Entry *entry)
{
	StackNode *node = &pass->store->nodes[entry->node];
	uint32 last_count = pass->subtotals[entry->node].last_count;

	if (index < pass->counts_from)
	{
		/* The count may hold those of later steps of its hour. */
		int32 hour_end = (int32) FloorToMultiple(step->start, BUCKETS_PER_HOUR) + BUCKETS_PER_HOUR;

		MarkUncounted(node, step->start, Max(step->start + step->buckets, Min(hour_end, node->hourly_until)));
		return false;
	}
	if (last_count > hour_from && step->start < pass->recent_from)
	{
		pass->store->entries[last_count - 1].value += entry->value;
		node->hourly_until = Max(node->hourly_until, step->start + step->buckets);
		return false;
	}
	pass->kept_counts[index]++;
	return true;
}

/*
 * Moves an entry of time to the nearest node, starting with its own, whose subtree reaches the threshold in this step;
 * or to OTHER_NODE if none does.
 */
static void
FoldTime(const Pass *pass, const Step *step, Entry *entry)
{
	StackNode *nodes = pass->store->nodes;
	int64 least_us = pass->threshold_us * step->buckets;
	uint32 node = entry->node;

	while (node != NO_STACK_NODE && pass->subtotals[node].us < least_us)
		node = nodes[node].parent;

	/* In OTHER_NODE, an entry loses any mark of being held. A short wait that was already there also loses its name. */
	if (node == NO_STACK_NODE || node == OTHER_NODE)
		entry->wait = WaitOfEntry(entry);
	if (entry->node == OTHER_NODE && entry->wait != RUNNING && entry->value < least_us)
		entry->wait = OTHER_WAIT;
	if (node != entry->node && node != NO_STACK_NODE)
		nodes[node].has_folded = true;
	entry->node = node == NO_STACK_NODE ? OTHER_NODE : node;
}

/* Writes an entry of a folding pass, unless FoldCount drops it. The arguments are as for that. */
static void
FoldEntry(const Pass *pass, uint32 index, const Step *step, uint32 hour_from, Entry entry)
{
	Subtotal *subtotal = &pass->subtotals[entry.node];
	uint32 written = pass->store->header->used.entries;
	bool is_count = entry.wait == CALL_COUNT;

	if (is_count && subtotal->us < pass->threshold_us * step->buckets &&
		!FoldCount(pass, index, step, hour_from, &entry))
		return;
	if (!is_count && !pass->keeps_time)
		FoldTime(pass, step, &entry);
	AddEntry(pass->store, entry);
	if (is_count && pass->store->header->used.entries > written)
		subtotal->last_count = written + 1;
}

/*
 * Gives an entry its node's new number. Returns false if the entry is to be dropped, because it is a count of calls of
 * a removed node.
 */
static bool
RenumberEntry(const Pass *pass, Entry *entry)
{
	bool goes = entry->wait == CALL_COUNT && !pass->stays[entry->node];

	entry->node = pass->new_nodes[entry->node];
	return !goes;
}

/* Appends a step to the rewritten store, or merges it into the last step if the two have the same interval. */
static void
MergeStep(Store *store, const Step *step)
{
	Step *last = store->header->used.steps > 0 ? &store->steps[store->header->used.steps - 1] : NULL;

	if (last == NULL || !HaveSameTimes(last, step))
	{
		AppendStep(store, *step);
		return;
	}
	last->period_us = Max(last->period_us, step->period_us);
	last->covered_us += step->covered_us;
}

/*
 * Empties the arrays of steps and entries, and adds their old contents again from "first_step" on. AddEntry combines
 * the entries that now have the same step, node and wait. This is safe in place, because the pass never writes more
 * elements than it has read.
 */
static void
RunPass(const Pass *pass, uint32 first_step)
{
	Store *store = pass->store;
	StoreCounts before = store->header->used;
	int64 hour = PG_INT64_MIN;
	uint32 hour_from = 0;

	store->header->used.steps = store->header->used.entries = 0;
	for (uint32 i = first_step; i < before.steps; i++)
	{
		Step step = store->steps[i];
		const Entry *end = store->entries + (i + 1 < before.steps ? store->steps[i + 1].first_entry : before.entries);

		if (pass->subtotals)
			SumSubtrees(pass, i + 1, store->entries + step.first_entry, end);
		MergeStep(store, &step);
		hour_from = FloorToMultiple(step.start, BUCKETS_PER_HOUR) == hour ? hour_from : store->header->used.entries;
		hour = FloorToMultiple(step.start, BUCKETS_PER_HOUR);
		for (const Entry *old = store->entries + step.first_entry; old < end; old++)
		{
			Entry entry = *old;

			if (pass->subtotals)
				FoldEntry(pass, i, &step, hour_from, entry);
			else if (!pass->new_nodes || RenumberEntry(pass, &entry))
				AddEntry(store, entry);
		}
	}
}

/*
 * Returns a weight's class in the histogram. The highest class is left for the fixed nodes, which must never be
 * removed.
 */
static int
ClassOfWeight(double weight)
{
	return (int) Min(CLASSES_PER_DOUBLING * log2(1 + weight), WEIGHT_CLASSES - 2);
}

/*
 * Returns the lowest value for Pass.threshold_us, to the precision of a class, at which no more than "most" entries
 * would stay with their own nodes.
 */
static int64
FindThreshold(Store *store, uint32 most)
{
	Pass pass = {store, 0, AllocatePerNode(store, sizeof(Subtotal))};
	uint32 counts[WEIGHT_CLASSES] = {0};
	int lowest = WEIGHT_CLASSES - 1;

	for (uint32 i = 0; i < store->header->used.steps; i++)
	{
		const Entry *entry = store->entries + store->steps[i].first_entry;
		const Entry *end = store->entries + EndOfStep(store, i);

		for (SumSubtrees(&pass, i + 1, entry, end); entry < end; entry++)
			counts[ClassOfWeight((double) pass.subtotals[entry->node].us / store->steps[i].buckets)]++;
	}
	pfree(pass.subtotals);
	for (uint32 kept = 0; lowest > 0 && (kept += counts[lowest - 1]) <= most;)
		lowest--;
	return (int64) exp2((double) lowest / CLASSES_PER_DOUBLING);
}

/*
 * Lets the next pass drop the oldest of the counts that this one has kept for folded nodes, so that at most "most" of
 * them remain. Returns how many do.
 */
static uint32
LimitKeptCounts(Pass *pass, uint32 most)
{
	uint32 steps = pass->store->header->used.steps;
	uint32 kept = 0;

	for (pass->counts_from = steps; pass->counts_from > 0 && kept + pass->kept_counts[pass->counts_from - 1] <= most;)
		kept += pass->kept_counts[--pass->counts_from];
	memset(pass->kept_counts, 0, steps * sizeof(uint32));
	return kept;
}

/*
 * Folds entries until at most "most" remain, and returns whether any time had to be folded. The first pass only adds up
 * counts, which may be enough. Folding creates entries for the ancestors, so several more passes may be needed, and
 * each at least doubles the threshold. At worst a step is left with OTHER_NODE's running and waiting, and those always
 * fit.
 */
static bool
FoldEntries(Store *store, uint32 most)
{
	uint32 steps = store->header->used.steps;
	Pass pass = {store, .keeps_time = true, .kept_counts = palloc0(steps * sizeof(uint32))};
	uint32 kept_counts = 0;
	int64 threshold_us = 0;

	while (store->header->used.entries > most && threshold_us < PG_INT64_MAX / 4 / PG_UINT16_MAX)
	{
		pass.threshold_us = Max(FindThreshold(store, most - most / 8 - kept_counts), 2 * threshold_us);
		pass.subtotals = AllocatePerNode(store, sizeof(Subtotal));
		pass.recent_from = store->steps[steps - 1].start - RECENT_BUCKETS;
		RunPass(&pass, 0);
		pfree(pass.subtotals);
		kept_counts = LimitKeptCounts(&pass, most / 2);
		threshold_us = pass.keeps_time ? 0 : pass.threshold_us;
		pass.keeps_time = false;
	}
	return threshold_us > 0;
}

/* Returns the bytes that a node's label and remark take, with their terminators. */
static uint32
SizeOfText(const Store *store, uint32 node)
{
	return strlen(LabelOfNode(store, node)) + strlen(RemarkOfNode(store, node)) + 2;
}

/*
 * A ROW_QUERY_ID has no time of its own. All those of one statement share its weight, so that a statement with
 * thousands of query ids loses them long before its own node.
 */
static void
ClassifyQueryIds(const Store *store, const double *weights, uint16 *classes)
{
	const StackNode *nodes = store->nodes;
	uint32 *counts = AllocatePerNode(store, sizeof(uint32));

	for (uint32 node = 0; node < store->header->used.nodes; node++)
		if (nodes[node].kind == ROW_QUERY_ID)
			counts[nodes[node].parent]++;
	for (uint32 node = 0; node < store->header->used.nodes; node++)
	{
		uint32 parent = nodes[node].parent;

		if (nodes[node].kind == ROW_QUERY_ID)
			classes[node] = Min(classes[parent], Max(ClassOfWeight(weights[parent] / counts[parent]), 1));
	}
	pfree(counts);
}

/*
 * Returns each node's class, by the weight of its subtree over all steps. Class 0 is for a subtree without entries, and
 * class 1 for one with entries but no time, such as only counts of calls. A parent's class is never lower than its
 * child's, so a node that is kept keeps its ancestors.
 */
static uint16 *
ClassifyNodes(const Store *store)
{
	double *weights = AllocatePerNode(store, sizeof(double));
	uint16 *classes = AllocatePerNode(store, sizeof(uint16));

	for (uint32 i = 0; i < store->header->used.steps; i++)
	{
		for (const Entry *entry = store->entries + store->steps[i].first_entry;
			 entry < store->entries + EndOfStep(store, i); entry++)
		{
			weights[entry->node] += entry->wait == CALL_COUNT ? 0 : (double) entry->value / store->steps[i].buckets;
			classes[entry->node] = 1;
		}
	}
	for (uint32 node = store->header->used.nodes; node-- > 0;)
	{
		uint32 parent = store->nodes[node].parent;

		if (weights[node] > 0)
			classes[node] = Max(ClassOfWeight(weights[node]), 2);
		if (node < FIXED_NODES)
			classes[node] = WEIGHT_CLASSES - 1;
		if (parent == NO_STACK_NODE)
			continue;
		weights[parent] += weights[node];
		classes[parent] = Max(classes[parent], Min(classes[node], 1));
	}
	ClassifyQueryIds(store, weights, classes);
	pfree(weights);
	return classes;
}

/*
 * Returns the lowest class to keep, such that its nodes and those of all higher classes fit in FILL of the room. Class
 * 0 is never kept.
 */
static int
FindLowestClass(const Store *store, const uint16 *classes, StoreCounts room)
{
	StoreCounts sizes[WEIGHT_CLASSES] = {0};
	StoreCounts kept = {0};

	for (uint32 node = 0; node < store->header->used.nodes; node++)
	{
		sizes[classes[node]].nodes++;
		sizes[classes[node]].text += SizeOfText(store, node);
	}
	for (int class = WEIGHT_CLASSES - 1; class > 0; class --)
	{
		kept.nodes += sizes[class].nodes;
		kept.text += sizes[class].text;
		if (kept.nodes > FILL * room.nodes || kept.text > FILL * room.text)
			return Min(class + 1, WEIGHT_CLASSES - 1);
	}
	return 1;
}

/* Orders node numbers by their elements of the array "paths". */
static int
ComparePaths(const void *a, const void *b, void *paths)
{
	uint64 first = ((const uint64 *) paths)[*(const uint32 *) a];
	uint64 second = ((const uint64 *) paths)[*(const uint32 *) b];

	return (first > second) - (first < second);
}

/*
 * Readers add up the nodes that differ only in their role or database. If one of those is removed with its counts, the
 * sum would be too low. So this gives its range of lost counts to those that stay.
 */
static void
PassOnLostCounts(Store *store, const uint16 *classes, int lowest)
{
	uint32 count = store->header->used.nodes;
	uint64 *paths = AllocatePerNode(store, sizeof(uint64));
	uint32 *order = AllocatePerNode(store, sizeof(uint32));

	for (uint32 node = 0; node < count; node++)
	{
		uint32 parent = store->nodes[node].parent;

		paths[node] = MixKey(HashNodeIdentity(store, node), parent == NO_STACK_NODE ? 0 : paths[parent] + 1);
		order[node] = node;
	}
	qsort_arg(order, count, sizeof(uint32), ComparePaths, paths);
	for (uint32 first = 0, end = 0; first < count; first = end)
	{
		StackNode lost = {0};

		for (; end < count && paths[order[end]] == paths[order[first]]; end++)
			if (classes[order[end]] < lowest)
				MarkUncounted(&lost, store->nodes[order[end]].uncounted_from, store->nodes[order[end]].uncounted_until);
		for (uint32 i = first; i < end; i++)
			MarkUncounted(&store->nodes[order[i]], lost.uncounted_from, lost.uncounted_until);
	}
	pfree(paths);
	pfree(order);
}

/* Records the loss of the counts of all nodes below the class "lowest", which are about to be removed. */
static void
NoteRemovedCounts(Store *store, const uint16 *classes, int lowest)
{
	for (uint32 i = 0; i < store->header->used.steps; i++)
	{
		const Step *step = &store->steps[i];

		for (const Entry *entry = store->entries + step->first_entry; entry < store->entries + EndOfStep(store, i);
			 entry++)
			if (entry->wait == CALL_COUNT && classes[entry->node] < lowest)
				MarkUncounted(&store->nodes[entry->node], step->start,
					Max(step->start + step->buckets, store->nodes[entry->node].hourly_until));
	}
	for (const StackNode *node = store->nodes; node < store->nodes + store->header->used.nodes; node++)
		if (classes[node - store->nodes] < lowest && node->uncounted_from < node->uncounted_until)
			NoteLostCalls(store, node, node->uncounted_until);
	PassOnLostCounts(store, classes, lowest);
}

/*
 * Removes the nodes of the lowest classes, closes the gaps in the arrays of nodes and text, and renumbers the entries.
 * Returns whether nodes that still had entries had to be removed.
 */
static bool
FoldNodes(Store *store, StoreCounts room)
{
	const uint16 *classes = ClassifyNodes(store);
	int lowest = FindLowestClass(store, classes, room);
	uint32 *new_nodes = AllocatePerNode(store, sizeof(uint32));
	bool *stays = AllocatePerNode(store, sizeof(bool));
	StoreHeader *header = store->header;
	StoreCounts kept = {0};

	NoteRemovedCounts(store, classes, lowest);
	for (uint32 old = 0; old < header->used.nodes; old++)
	{
		StackNode node = store->nodes[old];
		uint32 size = SizeOfText(store, old);

		node.parent = node.parent == NO_STACK_NODE ? NO_STACK_NODE : new_nodes[node.parent];
		stays[old] = classes[old] >= lowest;
		new_nodes[old] = stays[old] ? kept.nodes++ : node.parent == NO_STACK_NODE ? OTHER_NODE : node.parent;
		if (!stays[old])
		{
			store->nodes[new_nodes[old]].has_folded |= classes[old] > 1 && node.kind != ROW_QUERY_ID;
			continue;
		}
		memmove(store->text + kept.text, store->text + node.label, size);
		node.label = kept.text;
		kept.text += size;
		store->nodes[new_nodes[old]] = node;
	}
	header->used.nodes = kept.nodes;
	header->used.text = kept.text;
	RunPass(&(Pass){.store = store, .new_nodes = new_nodes, .stays = stays}, 0);
	IndexNodes(store);
	return lowest > 1;
}

void
CompactStore(Store *store, StoreCounts room)
{
	bool has_folded;

	RunPass(&(Pass){store}, WidenSteps(store));
	has_folded = FoldNodes(store, room);
	has_folded |= FoldEntries(store, (uint32) (FILL * room.entries));
	store->header->folds += has_folded;
}
