/*
 * position.h
 *	  Where a backend is, said by plain stores, for the sampler and watchers to read.
 *
 * A position is made of indexes, so that a reader follows no pointer. It is in
 * shared memory if the library was preloaded. Only the backend writes it, but
 * for the two guards, which the sampler trips.
 */
#ifndef TSC_SAMPLER_POSITION_H
#define TSC_SAMPLER_POSITION_H

#include "compat.h"
#include "shmem.h"

#define NO_NODE (-1)
#define NO_ROW (-1)
#define MAX_PUBLISHED_INSTRS 16

/*
 * Hash and the bitmap nodes pass no wrapper, and show only in their Instrumentation
 * whether they run. So that is moved here while they may.
 */
typedef struct PublishedInstr
{
	int32 row; /* of its frame */
	int32 node;
	int32 parent;
	bool is_leaf;
	double ns_per_tick; /* of core's clock in this backend */
	int64 counted_ns;	/* of its time, what the profile has already */
	NodeInstrumentation instr;
} PublishedInstr;

typedef struct Position
{
	/* Either guard sends a wrapper to its slow path. */
	uintptr_t hot_key;	/* lets a hot wrapper or line in; 0 if tripped, or if none is hot */
	int64 slow_path_at; /* an exact call from this time on is slow; the least of all times if tripped */

	int32 row;	   /* the innermost frame's, in the profile; NO_ROW without one */
	int32 node;	   /* the plan_node_id of that frame's innermost call, or NO_NODE */
	uintptr_t run; /* that frame's QueryDesc, only to compare with; 0 unless it is a run */

	int32 published_count;
	PublishedInstr published_instrs[MAX_PUBLISHED_INSTRS]; /* parents first */
} Position;

/* Never NULL, and the same from the start of a statement to its end. */
extern Position *my_position __attribute__((visibility("hidden")));

extern void RequestPositions(void);
extern void SharePosition(void);
extern Position *GetSharedPosition(int number);

static inline void
TripGuards(Position *position)
{
	STORE(position->hot_key, 0);
	STORE(position->slow_path_at, PG_INT64_MIN);
}

/* Returns the innermost node under the position's row, also if that is one with a loan. Any contents are safe to read.
 */
static inline int32
ReadNode(const Position *position, int32 row)
{
	int32 node = LOAD(position->node);
	uint32 end = Min((uint32) LOAD(position->published_count), MAX_PUBLISHED_INSTRS);

	for (const PublishedInstr *published = position->published_instrs; published < position->published_instrs + end;
		 published++)
		if (LOAD(published->row) == row && LOAD(published->parent) == node && InstrCallIsOpen(&published->instr))
			node = LOAD(published->node);
	return node;
}

/* An owner that is neither a run nor a function's call. */
#define NO_OWNER 1

/* Where a backend is within the innermost call of the history's call stack. */
typedef struct HistorySite
{
	uintptr_t owner; /* the QueryDesc that runs, or PL/pgSQL's state; only to compare with */
	int32 site;
} HistorySite;

/* Never NULL. */
extern HistorySite *my_history_site __attribute__((visibility("hidden")));

/* The wrappers of a plan that we time write only the position. This is for just before that is put to another use. */
static inline void
KeepTimedNode(void)
{
	if (my_history_site->owner == my_position->run)
		STORE(my_history_site->site, my_position->node);
}

#endif
