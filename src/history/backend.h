/*
 * backend.h
 *	  Where a backend is, for the history: a call, and an item within that.
 *
 * A call is a statement or a function under one item of its caller, so the calls
 * form a tree. Each has an outline, with all the names that a reader without a
 * catalog needs. Calls and outlines are two rings, whose oldest entries are
 * overwritten unless they are in progress. A reader copies, and then checks that
 * the ring has not come round. The next owner carries on with both, so that the
 * counts of a backend that has gone can still be read.
 */
#ifndef TSC_HISTORY_BACKEND_H
#define TSC_HISTORY_BACKEND_H

#include "datatype/timestamp.h"
#include "executor/execdesc.h"
#include "nodes/plannodes.h"
#include "plpgsql.h"

#include "sampler/position.h"
#include "statement/statement.h"
#include "statement/plan.h"

#define MAX_CALLS 1024
#define DESCRIPTOR_RING_BYTES ((uint64) 128 * 1024)

#define NO_CALL 0
#define NO_DESCRIPTOR 0

/* An item is a plan_node_id, a line, or one of these. */
typedef enum Site
{
	SITE_RUN = NO_NODE, /* outside the plan's nodes; see Call.outside_nodes */
	SITE_OWN = -2,		/* the statement or the function itself */
	SITE_PARSING = -3,
	SITE_PLANNING = -4,
	SITE_START_UP = -5,
	SITE_SENDING = -6,
	SITE_STORING = -7,
	SITE_TRIGGERS = -8,
	SITE_COMMIT = -9,
} Site;

typedef struct Call
{
	uint32 serial; /* its place is this modulo MAX_CALLS. NO_CALL while it is written */
	uint32 caller; /* a serial */
	int32 call_site;
	uint32 count;
	uint64 descriptor; /* counts the ring's bytes through all its rounds. NO_DESCRIPTOR beyond the limits */
	int16 outside_nodes;
	uint16 count_class;

	/* The worker writes these, and the first says which call they are of. */
	uint32 seen_serial;
	uint32 seen_count;
	uint64 node_key;
} Call;

/* A lost count puts all of its class in doubt. */
#define COUNT_CLASSES 4
#define ClassOfCount(is_inner, has_query_id) (2 * (is_inner) + (has_query_id))

typedef struct HistorySlot
{
	HistorySite at; /* first, so that my_history_site is the slot's address */
	pid_t pid;
	bool is_followed;
	bool is_in_hook;	 /* if not, the call is the last at the top */
	uint32 call;		 /* a serial */
	TimestampTz message; /* the client's, in which the top call was last entered */

	uint32 last_serial pg_attribute_aligned(64);
	uint32 losses[COUNT_CLASSES]; /* calls that were overwritten before the worker had their counts */
	uint64 descriptors_end;

	Call calls[MAX_CALLS] pg_attribute_aligned(64);
	char descriptors[DESCRIPTOR_RING_BYTES];
} HistorySlot;

#define my_history_slot ((HistorySlot *) my_history_site)

extern void RequestHistorySlots(void);
extern void TakeHistorySlot(void);
extern HistorySlot *GetHistorySlot(int number);

static inline bool
IsDescriptorIntact(const HistorySlot *slot, uint64 descriptor)
{
	return LOAD(slot->descriptors_end) <= descriptor + DESCRIPTOR_RING_BYTES;
}

/*
 * What the worker is told of a statement, its plan or a function. It holds no constant and no pointer.
 */

#define MAX_DESCRIPTOR_BYTES (DESCRIPTOR_RING_BYTES / 4)

/* So much of a statement is read, and so much of that is kept. */
#define MAX_READ_TEXT (16 * 1024)
#define MAX_KEPT_TEXT 2048

typedef enum CalleeKind
{
	CALLEE_STATEMENT,
	CALLEE_FUNCTION,
	CALLEE_LEADERS_PLAN, /* in a parallel worker: what its leader runs */
} CalleeKind;

typedef struct Descriptor
{
	uint32 size;
	CalleeKind kind;
	uint64 key;
	int64 query_id; /* 0 if it is known by its text */
	int64 plan_id;	/* 0 if it has no plan */
	Oid database;
	Oid role;
	int32 leader;	  /* a process's number */
	uint32 tag;		  /* of a parallel plan, the same in its leader and its workers; else 0 */
	uint16 text;	  /* an offset, as is the next. An empty remark follows it */
	uint16 node_rows; /* a byte for each plan_node_id */
	uint16 node_count;
	ShapeRow rows[FLEXIBLE_ARRAY_MEMBER];
} Descriptor;

/* What is called, as far as a hook knows without any work. */
typedef struct Callee
{
	CalleeKind kind;
	int64 id;			/* a query id or 0, or a function's oid */
	const char *source; /* a statement's text as core has it, or a function's signature */
	int location;
	int length;
	const PlannedStmt *plan; /* or NULL */
	Oid role;				 /* InvalidOid for the current user */
} Callee;

/* Is cheap, and differs wherever the outlines would, but for the role. */
extern uint64 HashCallee(const Callee *callee);

/* The outline lasts until the next call. */
extern const Descriptor *MakeDescriptor(const Callee *callee);

/* Returns what the history keeps of a text. */
extern char *NormalizeForHistory(StatementText text);
extern uint64 HashText(const char *text);

static inline const char *
DescriptorText(const Descriptor *descriptor, uint16 offset)
{
	return (const char *) descriptor + offset;
}

/*
 * The backend's side of its trail: entering and leaving calls.
 *
 * An error leaves calls open. They are closed by the abort, or by the next of their callers to return.
 */

/* The last of so many stands for all that is deeper. */
#define MAX_OPEN_CALLS 48

typedef struct OpenCall
{
	Call *call;
	uintptr_t owner;
	int32 site; /* while it has a callee */
	int nest_level;
	int depth_before; /* of a function. One between hooks has entered its caller too */
	bool spans_transactions;
} OpenCall;

typedef struct CallStack
{
	int depth;
	Site after_top; /* the item between hooks */
	OpenCall open[MAX_OPEN_CALLS];
} CallStack;

extern CallStack call_stack __attribute__((visibility("hidden")));

/* Takes HashCallee's key. Returns NULL, and enters nothing, beyond the limits. */
extern Call *EnterCall(const Callee *callee, uint64 key, int32 site, uintptr_t owner);

/* For work between hooks that belongs to the last top call. */
extern void ReenterTopCall(Site phase);

/* These cannot fail. The first takes the depth to return to. */
extern void LeaveCalls(int depth);
extern void SetPhaseBetweenHooks(Site phase);

/*
 * A line of PL/pgSQL as an item: its number and its type in one word, so that no outline need list it.
 */

#define LINE_TYPES 64
#define LINE_SITE_SHIFT 7

/* Some types have two names, and a flag at this offset to choose by. The rest have 0. */
extern const uint8 line_flag_offsets[LINE_TYPES] __attribute__((visibility("hidden")));

/* For each depth of call, the item that each line returns to, by stmtid. */
extern int32 *outer_sites[MAX_OPEN_CALLS + 1] __attribute__((visibility("hidden")));

/* For a function that has just been entered, before it becomes the trail's owner. */
extern void MakeRoomForLines(const PLpgSQL_function *function);

extern char *LabelLine(PLpgSQL_stmt *stmt);
extern char *LabelLineSite(int32 site);

static inline void
HistoryEnterLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	HistorySlot *slot = my_history_slot;
	uint32 flag;

	if (slot->at.owner != (uintptr_t) estate)
		return;
	flag = ((const uint8 *) stmt)[line_flag_offsets[stmt->cmd_type]] & 1;
	outer_sites[call_stack.depth][stmt->stmtid] = slot->at.site;
	STORE(slot->at.site, (int32) (((uint32) stmt->lineno * 2 + flag) * LINE_TYPES + stmt->cmd_type));
}

static inline void
HistoryLeaveLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	if (my_history_slot->at.owner == (uintptr_t) estate)
		STORE(my_history_slot->at.site, outer_sites[call_stack.depth][stmt->stmtid]);
}

/*
 * Wrappers that only note which node runs, for the plans that we do not time.
 */

/* Wraps them at a query's first run. Returns whether the top node has a wrapper. */
extern bool FollowNodes(const QueryDesc *desc);

#endif
