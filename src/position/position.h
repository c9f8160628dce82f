/*
 * position.h
 *	  Where a backend is, said by plain stores, for the sampler and watchers to read.
 *
 * A position is made of indexes, so that a reader follows no pointer. It is in
 * shared memory if the library was preloaded. Only the backend writes it, but
 * for the two guards, which the sampler trips.
 */
#ifndef TSC_POSITION_H
#define TSC_POSITION_H

#include "compat.h"

/* For a word that another thread or process uses at the same time. Neither orders anything. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELAXED)
#define ACQUIRE(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define RELEASE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)
#define FullBarrier() __atomic_thread_fence(__ATOMIC_SEQ_CST)

#define NO_NODE (-1)
#define NO_ROW (-1)
#define MAX_LOANS 16

/*
 * Hash and the bitmap nodes pass no wrapper, and show only in their Instrumentation
 * whether they run. So that is moved here while they may.
 */
typedef struct Loan
{
	int32 row; /* of its frame */
	int32 node;
	int32 parent;
	bool is_leaf;
	double ns_per_tick; /* of core's clock in this backend */
	int64 counted_ns;	/* of its time, what the profile has already */
	NodeInstrumentation instr;
} Loan;

typedef struct Position
{
	/* Either guard sends a wrapper to its slow path. */
	uintptr_t hot_key; /* lets a hot wrapper or line in; 0 if tripped, or if none is hot */
	int64 look_at;	   /* an exact call from this time on is slow; the least of all times if tripped */

	int32 row;	   /* the innermost frame's, in the profile; NO_ROW without one */
	int32 node;	   /* the plan_node_id of that frame's innermost call, or NO_NODE */
	uintptr_t run; /* that frame's QueryDesc, only to compare with; 0 unless it is a run */

	int32 loan_count;
	Loan loans[MAX_LOANS]; /* parents first */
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
	STORE(position->look_at, PG_INT64_MIN);
}

/* Returns the innermost node under the position's row, also if that is one with a loan. Any contents are safe to read.
 */
static inline int32
ReadNode(const Position *position, int32 row)
{
	int32 node = LOAD(position->node);
	uint32 end = Min((uint32) LOAD(position->loan_count), MAX_LOANS);

	for (const Loan *loan = position->loans; loan < position->loans + end; loan++)
		if (LOAD(loan->row) == row && LOAD(loan->parent) == node && InstrCallIsOpen(&loan->instr))
			node = LOAD(loan->node);
	return node;
}

#endif
