/*
 * compact_entries.c
 *	  Shrinks the store's packed entries when the history's memory is full. See compact.h.
 *
 * The history has a tree of stack nodes, such as statements and plan nodes, and keeps each one's time by "step", an
 * interval of one or more ten-second "buckets". To "fold" a node in a step is to give its time there to its parent. We
 * fold the nodes that took the least time.
 *
 * The entries fall into four parts: those by stack node and those by sender (application and tags), each for the last
 * day and for before. Each part is guaranteed a share of the room, and may use what the others leave. In a part that is
 * too large, nodes with less time than a threshold are folded, and the threshold is raised until the part fits. So old
 * detail goes before the last day's does, and a flood of application names cannot make a statement be folded.
 *
 * Counts of calls and latencies would be wrong in a parent. So a folded node's counts are instead added up by the hour.
 * If even those take too much room, the oldest are dropped, and the range of time is noted so that readers show no
 * count rather than a wrong one.
 */
#include "postgres.h"

#include "history/compact.h"

/* A compaction leaves at most this fraction of Store.packed in use. */
#define PACKED_FILL 0.88

/* Counts in the last ten minutes or so are never added up by the hour, so that a short recent window has them. */
#define RECENT_BUCKETS (BUCKETS_PER_HOUR / 6 + 1)

/* No threshold is raised beyond this, at which everything is folded and nothing can overflow. */
#define MAX_THRESHOLD_US (PG_INT64_MAX / 4 / PG_UINT16_MAX)

#define COUNTED_SECTIONS (SECTION_BIT(SECTION_COUNTS) | SECTION_BIT(SECTION_LATENCIES))
#define STATEMENT_SECTIONS (SECTION_BIT(SECTION_TIMES) | COUNTED_SECTIONS)

/* The four parts, in the order in which they get the room that others leave. */
static const struct
{
	bool is_last_day;
	SectionSet sections;
	double share;
} parts[] = {
	{true, STATEMENT_SECTIONS, 0.67},
	{true, SECTION_BIT(SECTION_SENDERS), 0.18},
	{false, STATEMENT_SECTIONS, 0.12},
	{false, SECTION_BIT(SECTION_SENDERS), 0.03},
};

#define PARTS lengthof(parts)

/* What a pass knows of one node. */
typedef struct NodeState
{
	int64 us;	   /* of the node and all its descendants in one step */
	uint32 summed; /* "us" is stale unless this equals Folding.summed */
	uint32 home;   /* 1 + the index of the step that gets its counts for the hour, or 0; see CollectHour */
} NodeState;

/* The folding of one part. */
typedef struct Folding
{
	Pass pass;
	Store *store;
	SectionSet sections;
	uint32 first_step;
	uint32 end_step;

	int64 threshold_us; /* a subtree with less time than this per bucket is folded */
	bool keeps_time;	/* this pass only adds up counts by the hour, and folds no time */
	NodeState *nodes;
	uint32 summed;	/* counts the calls of SumSubtrees */
	int64 least_us; /* threshold_us for the whole of the step that was last summed */

	int32 recent_from;	 /* the first of the RECENT_BUCKETS */
	uint32 counts_from;	 /* the counts of folded nodes are dropped in the steps before this one */
	uint32 *kept_counts; /* by step: about how many bytes of counts of folded nodes the pass has kept */
	uint32 hour_end;	 /* the step after the hour whose counts are in "moved" */
	EntryList moved;	 /* the counts of folded nodes, each summed over that hour, in the order of their home steps */
	uint32 next_moved;	 /* the first of those whose home is the present step or a later one */
} Folding;

static bool
IsOfSenders(const Folding *folding)
{
	return folding->sections == SECTION_BIT(SECTION_SENDERS);
}

static Size
MeasurePart(const Folding *folding)
{
	Size size = 0;

	for (uint32 step = folding->first_step; step < folding->end_step; step++)
		for (Section section = 0; section < SECTIONS; section++)
			if (folding->sections & SECTION_BIT(section))
				size +=
					folding->store->steps[step].packed_ends[section] - StartOfSection(folding->store, step, section);
	return size;
}

static inline int64
GetSubtotal(const Folding *folding, uint32 node)
{
	return folding->nodes[node].summed == folding->summed ? folding->nodes[node].us : 0;
}

static inline void
AddToSubtrees(const Folding *folding, uint32 node, int64 us)
{
	for (; node != NO_STACK_NODE; node = folding->store->nodes[node].parent)
	{
		folding->nodes[node].us = GetSubtotal(folding, node) + us;
		folding->nodes[node].summed = folding->summed;
	}
}

/*
 * Sets each node's subtotal (NodeState.us) for one step. When the senders are folded, the nodes of applications and
 * tags get subtotals too.
 */
static void
SumSubtrees(Folding *folding, uint32 step)
{
	folding->summed++;
	folding->least_us = folding->threshold_us * folding->store->steps[step].buckets;
	foreach_entry (cursor, folding->store, step, IsOfSenders(folding) ? SECTION_SENDERS : SECTION_TIMES)
	{
		AddToSubtrees(folding, cursor.entry.node, cursor.entry.value);
		if (cursor.entry.section != SECTION_SENDERS)
			continue;
		AddToSubtrees(folding, cursor.entry.sender.application, cursor.entry.value);
		AddToSubtrees(folding, cursor.entry.sender.tags, cursor.entry.value);
	}
}

static inline bool
IsFolded(const Folding *folding, uint32 node)
{
	return GetSubtotal(folding, node) < folding->least_us;
}

/* Returns the nearest node, starting with this one, whose subtree reaches the threshold; or OTHER_NODE if none does. */
static inline uint32
FindUnfolded(const Folding *folding, uint32 node)
{
	while (node != NO_STACK_NODE && IsFolded(folding, node))
		node = folding->store->nodes[node].parent;
	return node == NO_STACK_NODE ? OTHER_NODE : node;
}

/* Returns the least of the subtotals that must reach the threshold for an entry to stay as it is. */
static inline int64
WeighEntry(const Folding *folding, const Entry *entry)
{
	int64 us = GetSubtotal(folding, entry->node);

	if (entry->section != SECTION_SENDERS)
		return us;
	us = Min(us, GetSubtotal(folding, entry->sender.application));
	return entry->sender.tags == NO_TAGS ? us : Min(us, GetSubtotal(folding, entry->sender.tags));
}

/*
 * Returns the lowest threshold at which no more than "most" bytes would stay as they are. It is rounded to a bin of a
 * logarithmic histogram (see ClassOfWeight).
 */
static int64
FindThreshold(Folding *folding, Size most)
{
	Size sizes[WEIGHT_CLASSES] = {0};
	int lowest = WEIGHT_CLASSES - 1;
	int64 last_us = -1;
	int class = 0;

	for (uint32 step = folding->first_step; step < folding->end_step; step++, last_us = -1)
	{
		SumSubtrees(folding, step);
		for (Section section = 0; section < SECTIONS; section++)
		{
			const uint8 *start = folding->store->packed + StartOfSection(folding->store, step, section);

			if (!(folding->sections & SECTION_BIT(section)))
				continue;
			foreach_entry (cursor, folding->store, step, section)
			{
				int64 us = WeighEntry(folding, &cursor.entry);

				if (us != last_us)
					class = ClassOfWeight((double) (last_us = us) / folding->store->steps[step].buckets);
				sizes[class] += cursor.at - start;
				start = cursor.at;
			}
		}
	}
	for (Size kept = 0; lowest > 0 && (kept += sizes[lowest - 1]) <= most;)
		lowest--;
	return (int64) exp2((double) lowest / CLASSES_PER_DOUBLING);
}

/* Points an entry of time at the nearest unfolded ancestors of its node, and of its application and tags. */
static void
FoldTime(const Folding *folding, uint32 step, Entry *entry)
{
	StackNode *nodes = folding->store->nodes;
	uint32 node = FindUnfolded(folding, entry->node);

	/*
	 * held_by marks time that is still to move to its true statement (see held.c), which it cannot do from OTHER_NODE.
	 * A short wait that was in OTHER_NODE already is merged into OTHER_WAIT.
	 */
	if (node == OTHER_NODE)
		entry->held_by = 0;
	if (entry->node == OTHER_NODE && entry->measure != RUNNING && entry->value < folding->least_us)
		entry->measure = OTHER_WAIT;
	if (node != entry->node && entry->section == SECTION_TIMES)
	{
		nodes[node].has_folded = true;
		for (uint32 loser = entry->node; loser != node && loser != NO_STACK_NODE; loser = nodes[loser].parent)
			nodes[loser].folded_until = Max(nodes[loser].folded_until, EndBucket(&folding->store->steps[step]));
	}
	entry->node = node;
	if (entry->section != SECTION_SENDERS)
		return;
	entry->sender.application = FindUnfolded(folding, entry->sender.application);
	if (entry->sender.tags != NO_TAGS || entry->sender.application == OTHER_NODE)
		entry->sender.tags = FindUnfolded(folding, entry->sender.tags);
}

/* Are the counts of this step's folded nodes added up by the hour, rather than dropped or left alone? */
static bool
MovesCounts(const Folding *folding, uint32 step)
{
	return step >= folding->counts_from && folding->store->steps[step].start < folding->recent_from;
}

static int
CompareHomes(const void *a, const void *b, void *nodes)
{
	return (int) ((const NodeState *) nodes)[((const Entry *) a)->node].home -
		(int) ((const NodeState *) nodes)[((const Entry *) b)->node].home;
}

/* Appends the counts of a step's folded nodes to folding->moved. "first" is the first step of its hour. */
static void
CollectFoldedCounts(Folding *folding, uint32 first, uint32 step, Section section)
{
	const Step *steps = folding->store->steps;

	foreach_entry (cursor, folding->store, step, section)
	{
		NodeState *state = &folding->nodes[cursor.entry.node];
		StackNode *node = &folding->store->nodes[cursor.entry.node];

		if (!IsFolded(folding, cursor.entry.node))
			continue;
		if (state->home <= first)
			state->home = step + 1;
		if (state->home != step + 1)
			node->hourly_until =
				Max(node->hourly_until, Max(EndBucket(&steps[step]), EndBucket(&steps[state->home - 1])));
		AppendEntry(&folding->moved, cursor.entry);
	}
}

/*
 * Fills folding->moved for the hour that begins with the step "first". Of that hour's steps, the first one in which a
 * node is folded gets the node's counts, and is called its home.
 */
static void
CollectHour(Folding *folding, uint32 first)
{
	const Step *steps = folding->store->steps;
	int64 hour = FloorToMultiple(steps[first].start, BUCKETS_PER_HOUR);
	uint32 combined = 0;
	uint32 step = first;

	folding->moved.count = folding->next_moved = 0;
	for (; step < folding->end_step && FloorToMultiple(steps[step].start, BUCKETS_PER_HOUR) == hour; step++)
	{
		if (!MovesCounts(folding, step))
			continue;
		SumSubtrees(folding, step);
		CollectFoldedCounts(folding, first, step, SECTION_COUNTS);
		CollectFoldedCounts(folding, first, step, SECTION_LATENCIES);
		if (folding->moved.count / 4 > combined)
		{
			CombineEntries(&folding->moved);
			combined = folding->moved.count;
		}
	}
	folding->hour_end = step;
	CombineEntries(&folding->moved);
	if (folding->moved.count > 0)
		qsort_arg(folding->moved.items, folding->moved.count, sizeof(Entry), CompareHomes, folding->nodes);
}

/* Returns about how many bytes a count takes when it is packed. */
static uint32
EstimateSize(const Entry *entry)
{
	uint8 bytes[MAX_NUMBER_BYTES];

	return PackNumber(bytes, (uint64) entry->value << PLACE_BITS) - bytes + (entry->measure == 0 ? 3 : 0);
}

/*
 * Marks the node's counts as incomplete, because one in this step is dropped. An earlier pass may have made that count
 * the sum over the rest of the step's hour, so the mark can extend to the end of the hour.
 */
static void
NoteDroppedCount(StackNode *node, const Step *step)
{
	int32 hour_end = (int32) FloorToMultiple(step->start, BUCKETS_PER_HOUR) + BUCKETS_PER_HOUR;

	MarkUncounted(node, step->start, Max(EndBucket(step), Min(hour_end, node->hourly_until)));
}

/* Takes the counts of folded nodes out of a step's list, and puts in those whose home the step is. */
static void
FoldCounts(Folding *folding, uint32 step, Section section, EntryList *entries)
{
	const EntryList *moved = &folding->moved;
	uint32 kept = 0;

	for (uint32 i = 0; i < entries->count; i++)
	{
		const Entry *entry = &entries->items[i];

		if (!IsFolded(folding, entry->node))
			entries->items[kept++] = *entry;
		else if (step < folding->counts_from)
			NoteDroppedCount(&folding->store->nodes[entry->node], &folding->store->steps[step]);
		else if (!MovesCounts(folding, step))
		{
			folding->kept_counts[step] += EstimateSize(entry);
			entries->items[kept++] = *entry;
		}
	}
	entries->count = kept;
	for (uint32 i = folding->next_moved; i < moved->count && folding->nodes[moved->items[i].node].home == step + 1; i++)
	{
		if (moved->items[i].section != section)
			continue;
		folding->kept_counts[step] += EstimateSize(&moved->items[i]);
		AppendEntry(entries, moved->items[i]);
	}
}

static SectionSet
BeginFoldingStep(Pass *pass, uint32 step)
{
	Folding *folding = (Folding *) pass;
	const EntryList *moved = &folding->moved;

	if (step < folding->first_step || step >= folding->end_step)
		return 0;
	if (!IsOfSenders(folding) && step >= folding->hour_end)
		CollectHour(folding, step);
	while (folding->next_moved < moved->count && folding->nodes[moved->items[folding->next_moved].node].home <= step)
		folding->next_moved++;
	SumSubtrees(folding, step);
	return folding->keeps_time ? COUNTED_SECTIONS : folding->sections;
}

static void
FoldSection(Pass *pass, uint32 step, Section section, EntryList *entries)
{
	if (SECTION_BIT(section) & COUNTED_SECTIONS)
		FoldCounts((Folding *) pass, step, section, entries);
	else
		for (uint32 i = 0; i < entries->count; i++)
			FoldTime((const Folding *) pass, step, &entries->items[i]);
}

/*
 * Lets the next pass drop the oldest of the counts that this one has kept for folded nodes, so that at most "most"
 * bytes of them remain. Returns the number of bytes that remain.
 */
static Size
LimitKeptCounts(Folding *folding, Size most)
{
	Size kept = 0;

	for (folding->counts_from = folding->end_step;
		 folding->counts_from > folding->first_step && kept + folding->kept_counts[folding->counts_from - 1] <= most;)
		kept += folding->kept_counts[--folding->counts_from];
	memset(folding->kept_counts, 0, folding->end_step * sizeof(uint32));
	return kept;
}

/*
 * Folds a part until it takes at most "most" bytes, and returns whether any time had to be folded. The first pass only
 * adds up counts, which may be enough. Folding creates entries for the ancestors, so several more passes may be needed,
 * and each raises the threshold by more than the last. At worst a step has two entries left: OTHER_NODE's time running,
 * and its time waiting. The hourly counts of folded nodes may take half of the part. In steps older than a day they get
 * a quarter, so that the costliest statements can keep their detail for a month.
 */
static bool
FoldPart(Compaction *compaction, Folding *folding, Size most)
{
	Size kept_counts = 0;
	double least_us = 0;
	double growth = 1.1;
	bool is_last_day = folding->first_step == compaction->last_day;
	bool has_folded = false;

	if (MeasurePart(folding) <= most)
		return false;
	folding->keeps_time = !IsOfSenders(folding);
	folding->kept_counts = palloc0(folding->end_step * sizeof(uint32));
	folding->recent_from = GetLastStep(folding->store)->start - RECENT_BUCKETS;
	while (MeasurePart(folding) > most && folding->threshold_us < MAX_THRESHOLD_US)
	{
		int64 threshold_us;

		folding->nodes = AllocatePerNode(folding->store, sizeof(NodeState));
		folding->hour_end = 0;
		threshold_us = FindThreshold(folding, most - most / 8 - kept_counts);
		folding->threshold_us = (int64) Min(Max((double) threshold_us, least_us), (double) MAX_THRESHOLD_US);
		RunPass(compaction, &folding->pass);
		pfree(folding->nodes);
		kept_counts = LimitKeptCounts(folding, most / (is_last_day ? 2 : 4));
		has_folded |= !folding->keeps_time;
		least_us = has_folded ? (double) folding->threshold_us * (growth *= growth) + 1 : 0;
		folding->keeps_time = false;
	}
	return has_folded;
}

bool
FoldEntries(Compaction *compaction)
{
	Store *store = &compaction->store;
	Size room = (Size) (PACKED_FILL * compaction->room.packed);
	Size spare = room;
	Folding foldings[PARTS];
	Size sure[PARTS];
	bool has_folded = false;

	for (Size i = 0; i < PARTS; i++)
	{
		foldings[i] = (Folding){{BeginFoldingStep, FoldSection}, store, parts[i].sections,
			parts[i].is_last_day ? compaction->last_day : 0,
			parts[i].is_last_day ? store->header->used.steps : compaction->last_day};
		sure[i] = Min(MeasurePart(&foldings[i]), (Size) (parts[i].share * (double) room));
		spare -= sure[i];
	}
	for (Size i = 0; i < PARTS; i++)
	{
		Size most = Min(MeasurePart(&foldings[i]), sure[i] + spare);

		spare -= most - sure[i];
		has_folded |= FoldPart(compaction, &foldings[i], most);
	}
	return has_folded;
}
