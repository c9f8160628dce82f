/*
 * compact.h
 *	  Making room in the history's store, by lowering the resolution of what is old or took little time.
 *
 * The store (see store.h) has a tree of stack nodes, and for each step of time the entries that say how long each node
 * took. CompactStore shrinks it in four stages:
 *
 *	  compact.c           gives old steps a longer interval, so that neighbors merge. The oldest steps are dropped
 *	  compact_events.c    merges those steps' events (slow calls and lock waits), and drops some if too many remain
 *	  compact_nodes.c     if there are too many nodes, removes the unused ones and those that took the least time
 *	  compact_entries.c   if too many entries remain, folds each node in those steps in which it took little time
 *
 * To fold a node is to give its time to an ancestor, or to OTHER_NODE if no ancestor remains. The "weight" that decides
 * what is folded is time divided by the length of its step. A short, recent step therefore counts for as much as a
 * long, old one, and a statement that is costly now pushes out one that used to be. Nodes that only hold a name, such
 * as an application's, and the entries of SECTION_SENDERS have their own share of the room. So no number of
 * applications or tags can push a statement out.
 *
 * Packed entries cannot be changed in place. So each stage that changes entries runs a Pass, which writes all steps
 * anew in private memory. CompactStore copies the result back at the end.
 */
#ifndef TSC_HISTORY_COMPACT_H
#define TSC_HISTORY_COMPACT_H

#include <math.h>

#include "history/entries.h"

/* A compaction leaves at most this fraction of the nodes, text and events in use, so that the next is not due soon. */
#define FILL 0.7

/*
 * To find a cutoff without sorting, weights are counted in a histogram. Its classes are on a logarithmic scale; see
 * ClassOfWeight.
 */
#define CLASSES_PER_DOUBLING 16
#define WEIGHT_CLASSES (44 * CLASSES_PER_DOUBLING)

/*
 * Returns a weight's class in the histogram. The highest class is left for the fixed nodes, which must never be
 * removed.
 */
static inline int
ClassOfWeight(double weight)
{
	return (int) Min(CLASSES_PER_DOUBLING * log2(1 + weight), WEIGHT_CLASSES - 2);
}

/* Returns a zeroed array with an element of this size for each stack node. */
static inline void *
AllocatePerNode(const Store *store, Size size)
{
	return palloc_extended(store->header->used.nodes * size, MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
}

/* The store that is being compacted. */
typedef struct Compaction
{
	Store store; /* after the first rewrite, its header, steps, entries and packed entries are private copies */
	bool is_private;
	StoreCounts room; /* the capacities within which the result must fit */
	uint32 last_day;  /* the index of the first step that is no more than a day old */
} Compaction;

/* What a pass does to the entries. A stage puts this at the start of a struct of its own. */
typedef struct Pass
{
	/* Is called for each step in turn, and returns the sections that "change" must see. The others are only copied. */
	SectionSet (*begin_step)(struct Pass *pass, uint32 step);

	/* Changes, removes or adds any entries of one section of that step. */
	void (*change)(struct Pass *pass, uint32 step, Section section, EntryList *entries);
} Pass;

/* Rewrites the entries of all steps through "pass". Steps keep their indexes. */
extern void RunPass(Compaction *compaction, Pass *pass);

/* The stages. Each returns whether it had to fold or drop anything. */
extern bool CompactEvents(Compaction *compaction);
extern bool FoldNodes(Compaction *compaction);
extern bool FoldEntries(Compaction *compaction);

#endif
