/*
 * compact.c
 *	  Merges old steps, and folds what took the least time into its parent.
 *
 * Every pass adds the cells again, over themselves, and so never needs a second copy.
 * Time is weighed by its step's length, so that the last hour counts for as much as
 * the last month, and a statement that is costly now pushes out one that was.
 */
#include "postgres.h"

#include <math.h>

#include "utils/memutils.h"

#include "history/store.h"

/* A compaction leaves this much of the room in use at most, so that the next is far off. */
#define FILL 0.7

/* Names and cells are sorted by weight into classes. */
#define CLASSES_PER_DOUBLING 16
#define WEIGHT_CLASSES (44 * CLASSES_PER_DOUBLING)

/* A step's age is the length of those after it, so no change of the clock can make the history old. */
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

/* What a name and those below it took in one step. */
typedef struct Subtotal
{
	uint32 step;
	int64 us;
} Subtotal;

/* What a pass does besides merging steps: either, or neither. */
typedef struct Pass
{
	Store *store;
	int64 threshold_us;
	Subtotal *subtotals;
	const uint32 *new_nodes; /* for one that goes, that of the nearest above it that stays */
	const bool *stays;
} Pass;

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

/* Returns the first step that is young enough to keep. */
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

static void
SumSubtrees(const Pass *pass, uint32 step, const Entry *entry, const Entry *end)
{
	for (; entry < end; entry++)
	{
		for (uint32 node = entry->node; node != NO_STACK_NODE; node = pass->store->nodes[node].parent)
		{
			Subtotal *subtotal = &pass->subtotals[node];

			*subtotal = (Subtotal){
				step, (subtotal->step == step ? subtotal->us : 0) + (entry->wait == CALL_COUNT ? 0 : entry->value)};
		}
	}
}

static void
NoteUncounted(StackNode *node, const Step *step)
{
	bool is_first = node->uncounted_from >= node->uncounted_until;

	node->uncounted_from = is_first ? step->start : Min(node->uncounted_from, step->start);
	node->uncounted_until = Max(is_first ? PG_INT32_MIN : node->uncounted_until, step->start + step->buckets);
}

/* Returns false if the cell is a count that goes. */
static bool
FoldEntry(const Pass *pass, const Step *step, Entry *entry)
{
	StackNode *nodes = pass->store->nodes;
	int64 least_us = pass->threshold_us * step->buckets;
	uint32 node = entry->node;

	while (node != NO_STACK_NODE && pass->subtotals[node].us < least_us)
		node = nodes[node].parent;
	if (entry->wait == CALL_COUNT)
	{
		if (node != entry->node)
			NoteUncounted(&nodes[entry->node], step);
		return node == entry->node;
	}
	if (node == NO_STACK_NODE || node == OTHER_NODE)
		entry->wait = WaitOfEntry(entry);
	if (entry->node == OTHER_NODE && entry->wait != RUNNING && entry->value < least_us)
		entry->wait = OTHER_WAIT;
	if (node != entry->node && node != NO_STACK_NODE)
		nodes[node].has_folded = true;
	entry->node = node == NO_STACK_NODE ? OTHER_NODE : node;
	return true;
}

static bool
RenumberEntry(const Pass *pass, const Step *step, Entry *entry)
{
	StoreHeader *header = pass->store->header;
	bool goes = entry->wait == CALL_COUNT && !pass->stays[entry->node];

	if (goes)
		header->forgotten_until = Max(header->forgotten_until, step->start + step->buckets);
	entry->node = pass->new_nodes[entry->node];
	return !goes;
}

static void
MergeStep(Store *store, const Step *step)
{
	Step *last = store->header->used.steps > 0 ? &store->steps[store->header->used.steps - 1] : NULL;

	if (last == NULL || !HaveSameTimes(last, step))
	{
		AppendStep(store, *step);
		return;
	}
	last->lost_counts |= step->lost_counts;
	last->period_us = Max(last->period_us, step->period_us);
	last->covered_us += step->covered_us;
}

static void
RunPass(const Pass *pass, uint32 first_step)
{
	Store *store = pass->store;
	StoreCounts before = store->header->used;

	store->header->used.steps = store->header->used.entries = 0;
	for (uint32 i = first_step; i < before.steps; i++)
	{
		Step step = store->steps[i];
		const Entry *end = store->entries + (i + 1 < before.steps ? store->steps[i + 1].first_entry : before.entries);

		if (pass->subtotals)
			SumSubtrees(pass, i + 1, store->entries + step.first_entry, end);
		MergeStep(store, &step);
		for (const Entry *old = store->entries + step.first_entry; old < end; old++)
		{
			Entry entry = *old;

			if (pass->subtotals ? FoldEntry(pass, &step, &entry)
								: !pass->new_nodes || RenumberEntry(pass, &step, &entry))
				AddEntry(store, entry);
		}
	}
}

static int
ClassOfWeight(double weight)
{
	return (int) Min(CLASSES_PER_DOUBLING * log2(1 + weight), WEIGHT_CLASSES - 2);
}

/* Returns the least time per beat that at most so many cells' names have. */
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

/* Folding makes some cells too, so it may take another round. In the end a step has two cells, which always fit. */
static bool
FoldEntries(Store *store, uint32 most)
{
	int64 threshold_us = 0;

	while (store->header->used.entries > most && threshold_us < PG_INT64_MAX / 4 / PG_UINT16_MAX)
	{
		Pass pass = {store, FindThreshold(store, most - most / 8), AllocatePerNode(store, sizeof(Subtotal))};

		threshold_us = pass.threshold_us = Max(pass.threshold_us, 2 * threshold_us);
		RunPass(&pass, 0);
		pfree(pass.subtotals);
	}
	return threshold_us > 0;
}

static uint32
SizeOfText(const Store *store, uint32 node)
{
	return strlen(LabelOfNode(store, node)) + strlen(RemarkOfNode(store, node)) + 2;
}

/* Class 0 is for names without a cell below them, and 1 for those with only counts. A parent's is never lower. */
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
	pfree(weights);
	return classes;
}

/* Returns the lowest class that fits, with all above it. */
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

/* Returns whether a name went that was in use. */
static bool
FoldNodes(Store *store, StoreCounts room)
{
	const uint16 *classes = ClassifyNodes(store);
	int lowest = FindLowestClass(store, classes, room);
	uint32 *new_nodes = AllocatePerNode(store, sizeof(uint32));
	bool *stays = AllocatePerNode(store, sizeof(bool));
	StoreHeader *header = store->header;
	StoreCounts kept = {0};

	for (uint32 old = 0; old < header->used.nodes; old++)
	{
		StackNode node = store->nodes[old];
		uint32 size = SizeOfText(store, old);

		node.parent = node.parent == NO_STACK_NODE ? NO_STACK_NODE : new_nodes[node.parent];
		stays[old] = classes[old] >= lowest;
		new_nodes[old] = stays[old] ? kept.nodes++ : node.parent == NO_STACK_NODE ? OTHER_NODE : node.parent;
		if (!stays[old])
		{
			store->nodes[new_nodes[old]].has_folded |= classes[old] > 1;
			if (node.uncounted_from < node.uncounted_until)
				header->forgotten_until = Max(header->forgotten_until, node.uncounted_until);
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
