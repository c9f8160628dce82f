/*
 * compact_nodes.c
 *	  Removes the stack nodes that are unused or took the least time, and renumbers the others. See compact.h.
 *
 * A removed node's time goes to its parent. Its counts cannot go to another node. They are dropped, and the range of
 * time is noted, so that readers show no count rather than a wrong one.
 *
 * A node's "weight" is the time of its subtree, with each step's part divided by that step's length. Its "class" is the
 * bin of that weight in a histogram (see ClassOfWeight), and the nodes of the lowest classes are removed.
 */
#include "postgres.h"

#include "history/compact.h"

/* This much of FILL is for ROW_NAME nodes, such as the names of applications. The rest is for all other nodes. */
#define NAMES_FILL 0.08

/* The class of a node that nothing refers to, and of one that has no time, such as a statement with only counts. */
#define UNUSED_CLASS 0
#define TIMELESS_CLASS 1

typedef struct Renumbering
{
	Pass pass;

	/* Both arrays are indexed by a node's old number. */
	uint32 *new_nodes; /* its new number; for a removed node, that of the node which takes its time */
	bool *stays;
} Renumbering;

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
			classes[node] = Min(classes[parent], Max(ClassOfWeight(weights[parent] / counts[parent]), TIMELESS_CLASS));
	}
	pfree(counts);
}

/* Adds a step's times to the weights of their nodes and names, and marks the nodes that have counts as used. */
static void
WeighStep(const Store *store, uint32 step, double *weights, uint16 *classes)
{
	double per_bucket = 1.0 / store->steps[step].buckets;

	foreach_entry (cursor, store, step, SECTION_TIMES)
		weights[cursor.entry.node] += (double) cursor.entry.value * per_bucket;
	foreach_entry (cursor, store, step, SECTION_COUNTS)
		classes[cursor.entry.node] = TIMELESS_CLASS;
	foreach_entry (cursor, store, step, SECTION_SENDERS)
	{
		classes[cursor.entry.node] = TIMELESS_CLASS;
		weights[cursor.entry.sender.application] += (double) cursor.entry.value * per_bucket;
		if (cursor.entry.sender.tags != NO_TAGS)
			weights[cursor.entry.sender.tags] += (double) cursor.entry.value * per_bucket;
	}
}

/* An event of the last hour weighs as a sample in the shortest step does, and an older one as in the longest step. */
static double
WeighEvent(const Store *store, int32 bucket, int64 us)
{
	return bucket >= GetLastStep(store)->start - BUCKETS_PER_HOUR ? (double) us : (double) us / BUCKETS_PER_HOUR;
}

/* Adds the times of slow calls and lock waits to the weights of the nodes that they refer to. */
static void
WeighEvents(const Store *store, double *weights)
{
	for (const SlowCall *call = store->slow_calls; call < store->slow_calls + store->header->used.slow_calls; call++)
	{
		double weight = WeighEvent(store, call->bucket, call->us);

		weights[call->top_row != NO_STACK_NODE ? call->top_row : call->statement] += weight;
		weights[call->application] += weight;
	}
	for (const LockHold *hold = store->holds; hold < store->holds + store->header->used.holds; hold++)
	{
		double weight = WeighEvent(store, hold->bucket, hold->us);

		weights[hold->blocker] += weight;
		weights[hold->application] += weight;
		weights[hold->relation] += weight;
	}
}

/*
 * Returns each node's class, by the weight of its subtree over all steps. A parent's class is never lower than its
 * child's, so a node that is kept keeps its ancestors.
 */
static uint16 *
ClassifyNodes(const Store *store)
{
	double *weights = AllocatePerNode(store, sizeof(double));
	uint16 *classes = AllocatePerNode(store, sizeof(uint16));

	for (uint32 step = 0; step < store->header->used.steps; step++)
		WeighStep(store, step, weights, classes);
	WeighEvents(store, weights);
	for (uint32 node = store->header->used.nodes; node-- > 0;)
	{
		uint32 parent = store->nodes[node].parent;

		if (weights[node] > 0)
			classes[node] = Max(ClassOfWeight(weights[node]), TIMELESS_CLASS + 1);
		if (node < FIXED_NODES)
			classes[node] = WEIGHT_CLASSES - 1;
		if (parent == NO_STACK_NODE)
			continue;
		weights[parent] += weights[node];
		classes[parent] = Max(classes[parent], Min(classes[node], TIMELESS_CLASS));
	}
	ClassifyQueryIds(store, weights, classes);
	pfree(weights);
	return classes;
}

/*
 * Sets stays[] for the ROW_NAME nodes if of_names, and otherwise for all other nodes. Keeps the highest classes that
 * fit in their share of the room. Returns whether that leaves out a node that is in use.
 */
static bool
ChooseNodes(const Compaction *compaction, const uint16 *classes, bool of_names, bool *stays)
{
	const Store *store = &compaction->store;
	double fill = of_names ? NAMES_FILL : FILL - NAMES_FILL;
	StoreCounts sizes[WEIGHT_CLASSES] = {0};
	StoreCounts kept = {0};
	int lowest = WEIGHT_CLASSES - 1;

	for (uint32 node = 0; node < store->header->used.nodes; node++)
	{
		if ((store->nodes[node].kind == ROW_NAME) != of_names)
			continue;
		sizes[classes[node]].nodes++;
		sizes[classes[node]].text += SizeOfTexts(TextsOfNode(store, node));
	}
	for (; lowest > TIMELESS_CLASS; lowest--)
	{
		kept.nodes += sizes[lowest - 1].nodes;
		kept.text += sizes[lowest - 1].text;
		if (kept.nodes > fill * compaction->room.nodes || kept.text > fill * compaction->room.text)
			break;
	}
	for (uint32 node = 0; node < store->header->used.nodes; node++)
		if ((store->nodes[node].kind == ROW_NAME) == of_names)
			stays[node] = classes[node] >= lowest;
	return lowest > TIMELESS_CLASS;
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
PassOnLostCounts(Store *store, const bool *stays)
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
			if (!stays[order[end]])
				MarkUncounted(&lost, store->nodes[order[end]].uncounted_from, store->nodes[order[end]].uncounted_until);
		for (uint32 i = first; i < end; i++)
			MarkUncounted(&store->nodes[order[i]], lost.uncounted_from, lost.uncounted_until);
	}
	pfree(paths);
	pfree(order);
}

/*
 * Readers add a statement that release 1.2.0 stored, which has no id, to whichever later one has its query id or text.
 * That one may not even exist yet. So if such a statement is removed with its counts, all later ones lack that range.
 */
static void
PassOnLostOldCounts(Store *store, const bool *stays)
{
	StackNode *end = store->nodes + store->header->used.nodes;
	StackNode lost = {0};

	for (const StackNode *node = store->nodes; node < end; node++)
		if (node->kind == ROW_STATEMENT && node->id == 0 && !stays[node - store->nodes])
			MarkUncounted(&lost, node->uncounted_from, node->uncounted_until);
	if (lost.uncounted_from >= lost.uncounted_until)
		return;
	for (StackNode *node = store->nodes; node < end; node++)
		if (node->kind == ROW_STATEMENT && node->id != 0)
			MarkUncounted(node, lost.uncounted_from, lost.uncounted_until);
	for (int cell = 0; cell < LOSS_CELLS; cell++)
		store->losses[cell] = Max(store->losses[cell], lost.uncounted_until);
}

/* Records the loss of the counts of all nodes that are about to be removed. */
static void
NoteRemovedCounts(Store *store, const bool *stays)
{
	for (uint32 i = 0; i < store->header->used.steps; i++)
	{
		const Step *step = &store->steps[i];

		foreach_entry (cursor, store, i, SECTION_COUNTS)
			if (!stays[cursor.entry.node])
				MarkUncounted(&store->nodes[cursor.entry.node], step->start,
					Max(EndBucket(step), store->nodes[cursor.entry.node].hourly_until));
	}
	for (const StackNode *node = store->nodes; node < store->nodes + store->header->used.nodes; node++)
	{
		if (stays[node - store->nodes] || node->uncounted_from >= node->uncounted_until)
			continue;
		NoteLostCalls(store, node, node->uncounted_until);
		if (node->parent == NO_STACK_NODE)
			MarkUncounted(&store->nodes[OTHER_NODE], node->uncounted_from, node->uncounted_until);
	}
	PassOnLostCounts(store, stays);
	PassOnLostOldCounts(store, stays);
}

/* Closes the gaps in the arrays of nodes and text, and fills renumbering->new_nodes. */
static void
RemoveNodes(Store *store, const uint16 *classes, const Renumbering *renumbering)
{
	uint32 *new_nodes = renumbering->new_nodes;
	StoreCounts *used = &store->header->used;
	StoreCounts kept = {0};

	for (uint32 old = 0; old < used->nodes; old++)
	{
		StackNode node = store->nodes[old];
		uint32 size = SizeOfTexts(TextsOfNode(store, old));

		node.parent = node.parent == NO_STACK_NODE ? NO_STACK_NODE : new_nodes[node.parent];
		if (!renumbering->stays[old])
		{
			new_nodes[old] = node.parent == NO_STACK_NODE ? OTHER_NODE : node.parent;
			store->nodes[new_nodes[old]].has_folded |= classes[old] > TIMELESS_CLASS && node.kind != ROW_QUERY_ID;
			continue;
		}
		memmove(store->text + kept.text, store->text + node.label, size);
		node.label = kept.text;
		kept.text += size;
		store->nodes[new_nodes[old] = kept.nodes++] = node;
	}
	used->nodes = kept.nodes;
	used->text = kept.text;
	IndexNodes(store);
}

static SectionSet
ChangeAllSections(Pass *pass, uint32 step)
{
	return ALL_SECTIONS;
}

static void
RenumberEntries(Pass *pass, uint32 step, Section section, EntryList *entries)
{
	const Renumbering *renumbering = (const Renumbering *) pass;
	const uint32 *new_nodes = renumbering->new_nodes;
	uint32 kept = 0;

	for (uint32 i = 0; i < entries->count; i++)
	{
		Entry entry = entries->items[i];

		if ((section == SECTION_COUNTS || section == SECTION_LATENCIES) && !renumbering->stays[entry.node])
			continue;
		entry.node = new_nodes[entry.node];
		entry.sender.application = new_nodes[entry.sender.application];
		entry.sender.tags = entry.sender.tags == NO_TAGS ? NO_TAGS : new_nodes[entry.sender.tags];
		entries->items[kept++] = entry;
	}
	entries->count = kept;
}

/* Renumbers the nodes in slow calls and holds. A slow call is dropped if its statement was removed. */
static void
RenumberEvents(Store *store, const Renumbering *renumbering)
{
	const uint32 *new_nodes = renumbering->new_nodes;
	StoreCounts *used = &store->header->used;
	uint32 kept = 0;

	for (uint32 i = 0; i < used->slow_calls; i++)
	{
		SlowCall call = store->slow_calls[i];

		if (!renumbering->stays[call.statement])
			continue;
		call.statement = new_nodes[call.statement];
		call.application = new_nodes[call.application];
		call.top_row =
			call.top_row != NO_STACK_NODE && renumbering->stays[call.top_row] ? new_nodes[call.top_row] : NO_STACK_NODE;
		store->slow_calls[kept++] = call;
	}
	used->slow_calls = kept;
	for (LockHold *hold = store->holds; hold < store->holds + used->holds; hold++)
	{
		hold->blocker = renumbering->stays[hold->blocker] ? new_nodes[hold->blocker] : OTHER_NODE;
		hold->application = new_nodes[hold->application];
		hold->relation = new_nodes[hold->relation];
	}
}

/* Renumbering rewrites every entry, so unused nodes stay for as long as there is room. */
bool
FoldNodes(Compaction *compaction)
{
	Store *store = &compaction->store;
	StoreCounts used = store->header->used;
	Renumbering renumbering = {{ChangeAllSections, RenumberEntries}};
	const uint16 *classes;
	bool has_folded;

	if (used.nodes <= FILL * compaction->room.nodes && used.text <= FILL * compaction->room.text)
		return false;
	classes = ClassifyNodes(store);
	renumbering.new_nodes = AllocatePerNode(store, sizeof(uint32));
	renumbering.stays = AllocatePerNode(store, sizeof(bool));
	has_folded = ChooseNodes(compaction, classes, false, renumbering.stays);
	has_folded |= ChooseNodes(compaction, classes, true, renumbering.stays);
	NoteRemovedCounts(store, renumbering.stays);
	RemoveNodes(store, classes, &renumbering);
	RenumberEvents(store, &renumbering);
	RunPass(compaction, &renumbering.pass);
	return has_folded;
}
