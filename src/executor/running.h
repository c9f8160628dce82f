/*
 * running.h
 *	  What this process is in the middle of. Only this file and running.c change it.
 */
#ifndef TSC_RUNNING_H
#define TSC_RUNNING_H

#include "port/atomics.h"

#include "executor/state.h"

/* The wrappers' hot paths read copies of the innermost run's fields from here. */
typedef struct Running
{
	/* Two guards, either of which sends a wrapper to its slow path. A tick trips both. */
	volatile uintptr_t hot_key; /* lets the hot wrapper in; 0 if tripped, or if the run is exact */
	volatile int64 look_at;		/* an exact call from this time on has a look around */

	PlanState *volatile node; /* the innermost wrapped call of the innermost frame */
	TimedNode **by_id;
	uint32 id_limit;
	int64 hot_calls;
	Position *position; /* in shared memory if we can be watched, and never NULL */
	Frame *volatile frame;
	volatile bool tick_waiting;
} Running;

extern Running running __attribute__((visibility("hidden")));

extern void PushFrame(Frame *frame);
extern void PopFrame(void);
extern void SetGuards(void);
extern void SetSharedPosition(Position *position);
extern bool IsWatchable(void);
extern TimedNode *FindOpenCall(TimedQuery *query, const PlanState *node);
extern int32 FindRunningEntry(void);

/* Ties a wrapper to one node or one query, which are far larger than there are wrappers. */
static inline uintptr_t
WrapperKey(const void *owner, int wrapper_id)
{
	return (uintptr_t) owner + wrapper_id;
}

static inline Record *
GetOpenRecord(void)
{
	return running.frame ? running.frame->record : NULL;
}

/* Returns our state for a node, or NULL if it is not part of the running query. */
static inline TimedNode *
FindRunningNode(const PlanState *node)
{
	return LookUpNode(running.by_id, running.id_limit, node);
}

/* The barriers order the store for the signal handler, and cost no instruction. */
static inline void
SetRunningNode(PlanState *node)
{
	pg_compiler_barrier();
	running.node = node;
	pg_compiler_barrier();
}

static inline void
SetRunningEntry(int32 entry)
{
	running.position->entry = entry;
}

/* For the signal handler. */
static inline void
TripGuards(void)
{
	running.tick_waiting = true;
	running.hot_key = 0;
	running.look_at = PG_INT64_MIN;
}

static inline void
ClearWaitingTick(void)
{
	running.tick_waiting = false;
	pg_compiler_barrier();
}

#endif
