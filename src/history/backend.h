/*
 * backend.h
 *	  The backend's side of the history: publishing its call stack for the history's worker to sample.
 *
 * The worker has no catalog, and may follow no pointer into a backend. A backend in turn
 * must spend next to nothing on a statement that it has run before. So the first time
 * that a statement or a function is called from some place, the backend adds a Call to its
 * slot of shared memory, with a Descriptor that holds all the names and no constants.
 * From then on it stores only the Call's serial number and a "site" within that call: a
 * plan node, a line or a phase. For SELECT f(), whose line 3 runs a query:
 *
 *	  Call 7	SELECT f(), with its plan
 *	  Call 8	f, called from site 0 of Call 7: the Result node
 *	  Call 9	SELECT count(*) FROM t, with its plan, called from line 3 of Call 8
 *	  slot		is at site 1 of Call 9: the Seq Scan
 *
 * Calls and descriptors are two ring buffers, whose oldest entries are overwritten unless
 * they are on the stack. The worker copies an entry and then checks that it was not. The
 * next process to get the slot carries on with both, so the counts of one that has exited can still be read.
 */
#ifndef TSC_HISTORY_BACKEND_H
#define TSC_HISTORY_BACKEND_H

#include "plpgsql.h"

#include "sampler/position.h"
#include "statement/normalize.h"
#include "statement/plan.h"

#define MAX_CALLS 1024
#define MAX_IDENTIFIED 1024
#define DESCRIPTOR_RING_BYTES ((uint64) 128 * 1024)

#define NO_CALL 0
#define NO_DESCRIPTOR 0

/* A site is a plan_node_id in a statement, a line in a function (see HistoryEnterLine), or one of these. */
typedef enum Site
{
	SITE_RUN = NO_NODE, /* in a run but outside the plan's nodes; Call.outside_nodes says what that means */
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
	ChangeCounter changes; /* for when the entry is reused */
	uint32 serial;		   /* counts all calls of the slot; the entry's index is this modulo MAX_CALLS */
	uint32 caller;		   /* a serial, or NO_CALL at the top */
	int32 call_site;
	uint64 descriptor; /* an offset that keeps growing as the ring wraps; NO_DESCRIPTOR beyond the limits */
	uint32 count;	   /* executions */
	int16 outside_nodes;
	uint16 count_class;

	/* The worker writes these. They are of this call only if seen_serial equals serial. */
	uint32 seen_serial;
	uint32 seen_count; /* what it has added to the store */
	uint64 node_key;   /* of the call's stack node, or 0 */
} Call;

/* If a count is overwritten unread, nobody knows whose it was. So all counts of its class become unknown. */
#define COUNT_CLASSES 4
#define ClassOfCount(is_inner, has_query_id) (2 * (is_inner) + (has_query_id))

/*
 * Says which statement a backend was parsing, for samples that were taken before it knew;
 * see held.c. The times are the low bits of timestamps. For a connection, both are the pid.
 */
typedef struct Identified
{
	uint32 call;
	uint32 message;
	uint32 bind_message;
} Identified;

/* The cells of the filter of lost counts; see Store.losses in store.h. */
#define LOSS_CELL_BITS 15
#define LOSS_CELLS (1 << LOSS_CELL_BITS)
#define LOSS_PROBES 3

static inline uint32
LossCellOf(uint64 key, int probe)
{
	return (MixKey(key, 0) >> (64 - (probe + 1) * LOSS_CELL_BITS)) % LOSS_CELLS;
}

typedef enum SlotState
{
	SLOT_IDLE,				 /* "call" is the last statement. A new message may have arrived without our knowing */
	SLOT_BETWEEN_STATEMENTS, /* "call" has ended, and the next statement of its message is not identified yet */
	SLOT_IN_STATEMENT,		 /* "call" is the innermost call in progress */
} SlotState;

typedef struct HistorySlot
{
	HistorySite at; /* must be first, because my_history_site points here */
	pid_t pid;
	bool is_followed; /* the session's pg_tsc_instr.history */
	uint8 state;	  /* a SlotState */
	uint32 call;	  /* a serial */
	Oid role;		  /* the session's current user between statements */
	uint32 identified_count;
	TimestampTz message; /* of the client's last statement, or 0 */

	uint32 last_serial pg_attribute_aligned(64);
	uint32 losses[COUNT_CLASSES]; /* how many calls were overwritten before the worker had their counts */
	uint64 descriptors_end;

	Identified identified[MAX_IDENTIFIED] pg_attribute_aligned(64); /* a ring, by identified_count */
	Call calls[MAX_CALLS];
	char descriptors[DESCRIPTOR_RING_BYTES];
} HistorySlot;

/* Never NULL. It is a private slot until TakeHistorySlot has found a shared one. */
#define my_history_slot ((HistorySlot *) my_history_site)

/* Has the ring not yet come round to the descriptor at this offset? */
static inline bool
IsDescriptorIntact(const HistorySlot *slot, uint64 descriptor)
{
	return LOAD(slot->descriptors_end) <= descriptor + DESCRIPTOR_RING_BYTES;
}

/*
 * descriptor.c: what the worker is told of a statement and its plan, or of a function
 */

#define MAX_DESCRIPTOR_BYTES (DESCRIPTOR_RING_BYTES / 4)

/* How many bytes of a statement's text are read, and how many of the normalized text are kept. */
#define MAX_READ_TEXT (16 * 1024)
#define MAX_KEPT_TEXT 2048

typedef enum CalleeKind
{
	CALLEE_STATEMENT,
	CALLEE_FUNCTION,
	CALLEE_LEADERS_PLAN, /* in a parallel worker: whatever its leader is running */
	CALLEE_REQUEST,		 /* what a client asks for that is no SQL: a connection, or a fast-path call */
} CalleeKind;

/* It holds no constant and no pointer. The offsets count from its start. */
typedef struct Descriptor
{
	uint32 size;
	CalleeKind kind;
	uint64 key;		/* tells it from its siblings: its query id or oid, or else a hash of its text */
	int64 query_id; /* 0 if it has none */
	int64 plan_id;	/* 0 if it has no plan */
	int64 tables;	/* its plan's Shape.tables */
	Oid database;
	Oid role;
	int32 leader;	  /* the number of the lock group's leader, or -1 */
	uint32 tag;		  /* of a parallel plan, the same in its leader and its workers; else 0 */
	uint16 text;	  /* offset of its label */
	uint16 node_rows; /* offset of an array that has, for each plan_node_id, the index into "rows" */
	uint16 node_count;
	ShapeRow rows[FLEXIBLE_ARRAY_MEMBER];
} Descriptor;

/* What is called, as far as a hook knows that without doing any work. */
typedef struct Callee
{
	CalleeKind kind;
	Oid role;
	int64 id;			/* a query id or 0, or a function's oid */
	const char *source; /* a statement's source text, a function's signature, or a request's label */
	int location;
	int length;
	const QueryDesc *query;	 /* if not NULL, this locates the text in place of the two fields above */
	const PlannedStmt *plan; /* NULL if the history is not to show one */
	bool is_prepare;		 /* a PREPARE, whose text is also that of the statement which it prepares */
} Callee;

/* Returns a hash that differs wherever two callees' descriptors would. It is quick for a callee that has an id. */
extern uint64 HashCallee(const Callee *callee);

/* The descriptor lasts until the next call. */
extern const Descriptor *MakeDescriptor(const Callee *callee);

/* Returns a text as the history keeps it: normalized, and cut to MAX_KEPT_TEXT. */
extern char *NormalizeForHistory(StatementText text);
extern uint64 HashText(const char *text);

static inline const char *
DescriptorText(const Descriptor *descriptor, uint16 offset)
{
	return (const char *) descriptor + offset;
}

/*
 * call_stack.c: entering and leaving calls
 */

/* The last call of a full stack stands for all that is deeper. */
#define MAX_OPEN_CALLS 48

typedef struct OpenCall
{
	Call *call;
	uintptr_t activation;
	int32 site;		  /* to return to, while it has a callee */
	int nest_level;	  /* of the subtransaction in which it was entered */
	int depth_before; /* for a function: the depth to return to, as its caller may have been entered along with it */
	bool spans_transactions; /* a utility statement or a procedure, which a ROLLBACK within it does not end */
} OpenCall;

/* An error leaves calls on the stack. The abort removes them, or else the next of their callers to return. */
typedef struct CallStack
{
	int depth;
	bool has_client_statement;	   /* open[0] is that, and stays also between its hooks */
	const QueryDesc *client_query; /* the query that open[0] was entered for, or NULL; only to compare with */
	uint32 last_run;			   /* the serial of the client's last statement that ran, to which a Sync belongs */
	OpenCall open[MAX_OPEN_CALLS];
} CallStack;

extern CallStack call_stack __attribute__((visibility("hidden")));

/* For _PG_init, while preloading. */
extern void RequestHistorySlots(void);
extern bool HasHistorySlots(void);
extern HistorySlot *GetHistorySlot(int number);

/* Moves to the shared slot of this process, if it has one and has not done so. Cannot fail. */
extern void TakeHistorySlot(void);

/* "key" is HashCallee's. Returns NULL, and enters nothing, within a call that is beyond the limits. */
extern Call *EnterCall(const Callee *callee, uint64 key, int32 site, uintptr_t activation);

/* Enters an earlier top-level call again, on an empty stack. Returns false if it has been overwritten. */
extern bool ReenterCall(uint32 serial, Site site);

/* Leaves the calls beyond this depth. Cannot fail. */
extern void LeaveCalls(int depth);

/*
 * follow.c: what the hooks tell the history. "is_client" says that the hook is for the client's statement.
 */

/* The setting pg_tsc_instr.history; and whether that is on, in a server that has a history. */
extern bool history_is_on;
extern bool history_is_following __attribute__((visibility("hidden")));

extern void SetHistoryFollowing(bool is_on);

/* Call these only if history_is_following. For an inner statement, LeaveCalls undoes them. */
extern void HistoryEnterPlanning(const Query *query, const char *source, bool is_client);
extern void HistoryEnterStartUp(const QueryDesc *desc, bool is_client);
extern void HistoryEnterRun(const QueryDesc *desc, bool at_finish, bool is_client, bool is_timed);
extern void HistoryEnterUtility(const PlannedStmt *pstmt, const char *source, bool is_client);

/* Likewise only if history_is_following: "client" has been identified outside those hooks. "utility" may be NULL. */
extern void HistoryBeginStatement(const Node *utility);
extern void HistoryCountConnection(Oid role);

/* The later events of the client's statement. They may be called at any time, and cannot fail. */
extern void HistoryLeaveClientsHook(void);
extern void HistoryBeginSending(void);
extern void HistoryBeginCommit(void);
extern void HistoryAbort(bool is_subtransaction);

/* "site" is where samples go that still belong to the statement, and "role" is that of the next statement. */
extern void HistoryEndStatement(SlotState state, Site site, Oid role);

extern void HistoryEnterFunction(const PLpgSQL_execstate *estate, const PLpgSQL_function *function);
extern void HistoryLeaveFunction(const PLpgSQL_execstate *estate);

/*
 * sites.c: publishing which plan node or line runs
 */

/* Wraps the nodes of a plan that we do not time, at its first run. Returns whether the top node has our wrapper. */
extern bool FollowNodes(const QueryDesc *desc);

/* A line's site is its number, one flag and its cmd_type in one word, so that no descriptor need list the lines. */
#define LINE_TYPES 64
#define LINE_SITE_SHIFT 7

/* Some types of statement have two names, such as EXIT and CONTINUE. This is the offset of the flag that chooses, or 0.
 */
extern const uint8 line_flag_offsets[LINE_TYPES] __attribute__((visibility("hidden")));

/* For each depth of the stack, and each stmtid of the function there: the site to return to when the line ends. */
extern int32 *outer_sites[MAX_OPEN_CALLS + 1] __attribute__((visibility("hidden")));

/* Sizes outer_sites for a function that has just been entered. Call it before the function becomes the slot's
 * activation. */
extern void MakeRoomForLines(const PLpgSQL_function *function);

/* Return a label such as "line 3: PERFORM". */
extern char *LabelLine(PLpgSQL_stmt *stmt);
extern char *LabelLineSite(int32 site);

static inline void
HistoryEnterLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	HistorySite *at = my_history_site;
	uint32 flag;

	if (at->activation != (uintptr_t) estate)
		return;
	flag = ((const uint8 *) stmt)[line_flag_offsets[stmt->cmd_type]] & 1;
	outer_sites[call_stack.depth][stmt->stmtid] = at->site;
	STORE(at->site, (int32) (((uint32) stmt->lineno * 2 + flag) * LINE_TYPES + stmt->cmd_type));
}

static inline void
HistoryLeaveLine(const PLpgSQL_execstate *estate, const PLpgSQL_stmt *stmt)
{
	if (my_history_site->activation == (uintptr_t) estate)
		STORE(my_history_site->site, outer_sites[call_stack.depth][stmt->stmtid]);
}

#endif
