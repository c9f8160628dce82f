/*
 * position.h
 *	  A backend's position: the row of its profile and the plan node that it is executing now.
 *
 * The backend updates its position by plain stores as it calls and leaves nodes. The sampler, the history worker and
 * backends that read this backend's profile all read the position without a lock. It holds indexes rather than pointers
 * to follow, so a stale or torn value cannot crash a reader. It is in shared memory if the library was preloaded.
 *
 * Only the backend writes its position, except for the two guards, which the sampler "trips" to get the backend's
 * attention. The functions declared here are in request.c.
 *
 * Some terms from timing/timing.h: a wrapper is our replacement for a node's ExecProcNode. An exact call of a node
 * reads the clock, and a hot call only stores the position and relies on samples. A frame is an entry of the backend's
 * stack of things being timed, such as one run of a plan or one call of a function. A row is one line of a profile.
 */
#ifndef TSC_SAMPLER_POSITION_H
#define TSC_SAMPLER_POSITION_H

#include "compat.h"
#include "shmem.h"

#define NO_NODE (-1)
#define NO_ROW (-1)
#define MAX_PUBLISHED_INSTRS 16

/*
 * Hash and the bitmap nodes are run by MultiExecProcNode, which bypasses our wrappers, so they never store their id in
 * the position. Only their Instrumentation shows whether they are running. While such a node may run, the backend
 * therefore moves its Instrumentation into shared memory ("publishes" it), where other processes can read it.
 *
 * If core times the node, it is running while its starttime is set. Otherwise no clock may be read, so we ask core to
 * count the node's WAL usage instead. InstrStartNode then overwrites the NOT_STARTED that we leave in walusage_start,
 * and InstrStopNode sets "running", so the node is running between those two events. That works only for the first
 * call of a loop, but these nodes are called only once in each loop.
 */
#define NOT_STARTED (-1)

typedef struct PublishedInstr
{
	uintptr_t run;		/* the QueryDesc of the node's plan; never dereferenced */
	int32 row;			/* Position.row of the frame that runs the node's plan */
	int32 node;			/* the node's plan_node_id */
	int32 parent;		/* its parent's plan_node_id */
	bool is_leaf;		/* a Bitmap Index Scan, whose time includes no other node's */
	bool wanted_wal;	/* the node counted its WAL usage before it was published */
	double ns_per_tick; /* converts the times in "instr"; see CoreNsPerTick */
	int64 counted_ns;	/* the part of the time in "instr" that the profile already includes */
	NodeInstrumentation instr;
} PublishedInstr;

typedef struct Position
{
	/*
	 * The two guards. A wrapper tests one of them at each call and return, and takes its slow path if the test fails.
	 *
	 * A hot wrapper or hot PL/pgSQL line takes its fast path only if hot_key identifies its own query or function call.
	 * hot_key is 0 if it was tripped, or if no call may be hot. A call that reads a clock takes the slow path once the
	 * reading, in ticks, has reached slow_path_at, which is PG_INT64_MIN if it was tripped.
	 */
	uintptr_t hot_key;
	int64 slow_path_at;

	int32 row;	   /* the index of the innermost frame's row in the profile, or NO_ROW */
	int32 node;	   /* the plan_node_id of that frame's innermost call, or NO_NODE */
	uintptr_t run; /* that frame's QueryDesc if it runs a plan, else 0; never dereferenced */

	int32 published_count;
	PublishedInstr published_instrs[MAX_PUBLISHED_INSTRS]; /* a parent comes before its children */
} Position;

/* This backend's position. The pointer is never NULL, and does not change while a frame is open. */
extern Position *my_position __attribute__((visibility("hidden")));

/* Requests shared memory for the positions. For _PG_init, while preloading. */
extern void RequestPositions(void);

/* Moves this backend's position to shared memory, if there is any. Call it once, outside any frame. */
extern void SharePosition(void);

/* Returns the position of the PGPROC with this index. The library must have been preloaded. */
extern Position *GetSharedPosition(int number);

/* Makes the backend take its slow path at the next call or return of a node. */
static inline void
TripGuards(Position *position)
{
	STORE(position->hot_key, 0);
	STORE(position->slow_path_at, PG_INT64_MIN);
}

static inline bool
IsPublishedNodeRunning(const PublishedInstr *published)
{
	const NodeInstrumentation *instr = &published->instr;

	if (LOAD(InstrBase(instr)->need_timer))
		return InstrCallIsTiming(instr);
	return LOAD(InstrBase(instr)->walusage_start.wal_records) != NOT_STARTED && !LOAD(InstrLoopHasBegun(instr));
}

/*
 * Starting at a node of the plan "run", descends into each published child that is running right now. Returns the
 * plan_node_id at which that ends. It is safe whatever the array holds, so the backend may be changing it meanwhile.
 */
static inline int32
DescendPublished(const PublishedInstr *instrs, int32 count, uintptr_t run, int32 node)
{
	for (const PublishedInstr *published = instrs; published < instrs + Min((uint32) count, MAX_PUBLISHED_INSTRS);
		 published++)
		if (LOAD(published->run) == run && LOAD(published->parent) == node && IsPublishedNodeRunning(published))
			node = LOAD(published->node);
	return node;
}

/* Returns the plan_node_id of the innermost node that is running, or NO_NODE. */
static inline int32
ReadNode(const Position *position)
{
	return DescendPublished(
		position->published_instrs, LOAD(position->published_count), LOAD(position->run), LOAD(position->node));
}

/*
 * HistorySite.activation when neither a plan nor a PL/pgSQL function is running. It is not 0, so it never equals
 * Position.run.
 */
#define NO_ACTIVATION 1

/*
 * Where a backend is within the innermost call of the history's call stack (see history/backend.h). If "activation"
 * equals Position.run, the plan is one that we time. Its wrappers update only the position, so the true site is then
 * Position.node.
 */
typedef struct HistorySite
{
	uintptr_t activation; /* the running QueryDesc or PLpgSQL_execstate, or NO_ACTIVATION; never dereferenced */
	int32 site;			  /* a plan node, a PL/pgSQL statement, or a phase such as SITE_PLANNING */
} HistorySite;

/* Points into this backend's HistorySlot, which the history worker samples. Never NULL. */
extern HistorySite *my_history_site __attribute__((visibility("hidden")));

/*
 * If the history's site is currently kept in Position.node (see HistorySite), copies it to my_history_site. Call this
 * before a new frame takes over the position, or before reading my_history_site->site.
 */
static inline void
SaveNodeAsHistorySite(void)
{
	if (my_history_site->activation == my_position->run)
		STORE(my_history_site->site, my_position->node);
}

#endif
