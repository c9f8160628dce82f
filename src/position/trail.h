/*
 * trail.h
 *	  Where a backend is, for the history: a call, and an item within that.
 *
 * A call is a statement or a function under one item of its caller, so the calls
 * form a tree. Each has an outline, with all the names that a reader without a
 * catalog needs. Calls and outlines are two rings, whose oldest entries are
 * overwritten unless they are in progress. A reader copies, and then checks that
 * the ring has not come round. The next owner carries on with both, so that the
 * counts of a backend that has gone can still be read.
 */
#ifndef TSC_TRAIL_H
#define TSC_TRAIL_H

#include "datatype/timestamp.h"

#include "position/position.h"

#define MAX_CALLS 1024
#define OUTLINE_RING_BYTES ((uint64) 128 * 1024)

#define NO_CALL 0
#define NO_OUTLINE 0

/* An owner that is neither a run nor a function's call. */
#define NO_OWNER 1

/* An item is a plan_node_id, a line, or one of these. */
typedef enum Phase
{
	PHASE_RUN = NO_NODE, /* outside the plan's nodes; see Call.outside_nodes */
	PHASE_OWN = -2,		 /* the statement or the function itself */
	PHASE_PARSING = -3,
	PHASE_PLANNING = -4,
	PHASE_START_UP = -5,
	PHASE_SENDING = -6,
	PHASE_STORING = -7,
	PHASE_TRIGGERS = -8,
	PHASE_COMMIT = -9,
} Phase;

typedef struct Call
{
	uint32 serial; /* its place is this modulo MAX_CALLS. NO_CALL while it is written */
	uint32 caller; /* a serial */
	int32 callers_item;
	uint32 count;
	uint64 outline; /* counts the ring's bytes through all its rounds. NO_OUTLINE beyond the limits */
	int16 outside_nodes;
	uint16 count_class;

	/* The worker writes these, and the first says which call they are of. */
	uint32 seen_serial;
	uint32 seen_count;
	uint64 name;
} Call;

/* A lost count puts all of its class in doubt. */
#define COUNT_CLASSES 4
#define ClassOfCount(is_inner, has_query_id) (2 * (is_inner) + (has_query_id))

typedef struct Trail
{
	pid_t pid;
	bool is_followed;
	bool is_in_hook; /* if not, the call is the last at the top */
	uint32 call;	 /* a serial */
	int32 item;
	uintptr_t owner;	 /* the QueryDesc that runs, or PL/pgSQL's state; only to compare with */
	TimestampTz message; /* the client's, in which the top call was last entered */

	uint32 last_serial pg_attribute_aligned(64);
	uint32 losses[COUNT_CLASSES]; /* calls that were overwritten before the worker had their counts */
	uint64 outlines_end;

	Call calls[MAX_CALLS] pg_attribute_aligned(64);
	char outlines[OUTLINE_RING_BYTES];
} Trail;

/* Never NULL. */
extern Trail *my_trail __attribute__((visibility("hidden")));

extern void RequestTrails(void);
extern void ShareTrail(void);
extern Trail *GetSharedTrail(int number);

/* The wrappers of a plan that we time write only the position. This is for just before that is put to another use. */
static inline void
KeepTimedNode(void)
{
	if (my_trail->owner == my_position->run)
		STORE(my_trail->item, my_position->node);
}

static inline bool
IsOutlineIntact(const Trail *trail, uint64 outline)
{
	return LOAD(trail->outlines_end) <= outline + OUTLINE_RING_BYTES;
}

#endif
