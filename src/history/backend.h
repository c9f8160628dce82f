/*
 * backend.h
 *	  The backend's side of the history: publishing its call stack for the history's worker to sample.
 *
 * The worker has no catalog, and may follow no pointer into a backend. A backend in turn must spend next to nothing on
 * a statement that it has run before. So the first time that a statement or a function is called from some place, the
 * backend adds a Call to its slot of shared memory. From then on it only adds to the Call's count, and stores the
 * Call's serial number and a "site" within that call: a plan node, a line or a phase. For SELECT f(), whose line 3 runs
 * a query:
 *
 *	  Call 7	SELECT f(), with its plan
 *	  Call 8	f, called from site 0 of Call 7: the Result node
 *	  Call 9	SELECT count(*) FROM t, with its plan, called from line 3 of Call 8
 *	  slot		is at site 1 of Call 9: the Seq Scan
 *
 * A Call has only ids, so it is small and quick to make however long its statement is. The text and the plan that those
 * ids stand for travel apart, as Descriptors in a queue. The backend sends each once per epoch (see HistoryCommon), and
 * the worker keeps it.
 *
 * The Calls are a ring, in which a new Call replaces one that has not been used lately and whose count the worker has
 * taken. The next process to get the slot leaves them there, so the counts of one that has exited can still be read.
 * The worker adds counts and samples to the "store" (store.h), a tree with one "stack node" for each call path. A
 * process's "number" is the index of its PGPROC.
 */
#ifndef TSC_HISTORY_BACKEND_H
#define TSC_HISTORY_BACKEND_H

#include "plpgsql.h"
#include "utils/guc.h"

#include "history/executions.h"
#include "history/wall_clock.h"
#include "sampler/position.h"
#include "statement/normalize.h"
#include "statement/plan.h"
#include "statement/tags.h"

#define MAX_IDENTIFIED 1024
#define DESCRIPTOR_QUEUE_BYTES ((uint64) 128 * 1024)

#define TAG_RING_BYTES ((uint64) 16 * 1024)

#define NO_CALL 0

/* Stands for "no text" where a position in HistorySlot.tag_ring is expected. */
#define NO_TEXT 0

/* A site is a plan_node_id in a statement, a line in a function (see HistoryEnterLine), or one of these. */
typedef enum Site
{
	SITE_RUN = NO_NODE, /* in ExecutorRun or ExecutorFinish, but in no plan node; see Call.outside_nodes */
	SITE_OWN = -2,		/* the statement or the function itself */
	SITE_PARSING = -3,
	SITE_PLANNING = -4,
	SITE_START_UP = -5,
	SITE_SENDING = -6,
	SITE_STORING = -7,
	SITE_TRIGGERS = -8,
	SITE_COMMIT = -9,
} Site;

typedef enum CalleeKind
{
	CALLEE_STATEMENT,
	CALLEE_FUNCTION,
	CALLEE_REQUEST,		 /* what a client asks for that is no SQL: a connection, or a fast-path call */
	CALLEE_LEADERS_PLAN, /* in a parallel worker: its part of the leader's plan, which has the same sites */
	CALLEE_LEADERS_WORK, /* in a parallel worker: anything else that it does for a call of the leader's */
	CALLEE_INDEX,		 /* an insertion into an index. It is not counted */
	CALLEE_TOO_DEEP,	 /* stands for all that is called beyond MAX_OPEN_CALLS */
} CalleeKind;

/* Call.tag of a utility statement, which may start parallel workers without a plan. The tags of plans are odd. */
#define UTILITY_TAG 2

/* What a Call stands for. It does not change while the Call has the same serial. */
typedef struct CallFacts
{
	/*
	 * For a statement: its statementid, and the HashPlan of its plan, or 0 without one. For a function: its oid, and
	 * its version. For a request: its label's key, and 0. For an index: a hash of its schema and name, and its oid. For
	 * the two kinds of a parallel worker: the serial of the leader's call, or NO_CALL if that was not found, and the
	 * leader's number.
	 */
	uint64 id;
	uint64 variant;
	int64 query_id; /* core's, or 0 */
	Oid database;
	Oid role;
	uint32 caller; /* a serial, or NO_CALL at the top */

	int32 call_site;
	uint8 kind;			 /* a CalleeKind */
	bool is_enclosed;	 /* it is the caller's own statement again, as the plan inside a DECLARE or an EXPLAIN is */
	bool is_rule_action; /* a plan that a rule has added; it does not count as an execution of the statement */
	bool is_unmeasured;	 /* a top-level statement of a background worker, which has no message to be timed from */
} CallFacts;

typedef struct Call
{
	ChangeCounter changes; /* for when the entry is reused */
	uint32 serial;		   /* grows with each new call of the slot; the entry's index is this modulo MAX_CALLS */
	CallFacts facts;
	uint32 count;		 /* executions */
	uint32 tag;			 /* of a parallel plan, the same in its leader and its workers; UTILITY_TAG; or 0 */
	int16 outside_nodes; /* the Site that gets the time of SITE_RUN, such as SITE_SENDING */
	bool was_used;		 /* since the search for a free entry last passed this one */

	/* The worker writes these. They are of this call only if seen_serial equals serial. */
	uint32 seen_serial;
	uint32 seen_count; /* what it has added to the store */
	uint64 node_key;   /* of the call's stack node, or 0 */
} Call;

static inline bool
HasPlan(const CallFacts *facts)
{
	return facts->kind == CALLEE_STATEMENT && facts->variant != 0;
}

/*
 * Says which Call a backend was parsing, for samples that were taken before it knew; see held.c. "message" and
 * "bind_message" are the low 32 bits of the timestamps of those names in ClientStatement. For a connection, both are
 * the pid.
 */
typedef struct Identified
{
	uint32 call;
	uint32 message;
	uint32 bind_message;
	uint64 tags; /* a position in the ring of tags; for a connection, that of its application_name */
} Identified;

/* Lost counts are reported in a Bloom filter of statementids, in which each sets LOSS_PROBES of LOSS_BITS bits. */
#define LOSS_BITS_LOG2 20
#define LOSS_BITS (1 << LOSS_BITS_LOG2)
#define LOSS_PROBES 3

static inline uint32
LossBitOf(uint64 key, int probe)
{
	return (MixKey(key, 0) >> (64 - (probe + 1) * LOSS_BITS_LOG2)) % LOSS_BITS;
}

typedef enum SlotState
{
	SLOT_IDLE,				 /* "call" is the last statement. A new message may have arrived but reached no hook yet */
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
	uint32 moves;	  /* counts the changes of "call", so that the worker can tell if it changed and changed back */
	Oid role;		  /* the session's current user between statements */
	uint32 identified_count;
	uint32 identified_base; /* identified_count when the ring last began again at its first entry */
	uint32 executions;		/* grows as they start and as they end, which tells the worker that a count has changed */
	TimestampTz message;	/* when the message of the client's last statement arrived, or 0 */
	uint64 tags;			/* the position of that statement's tags in tag_ring, or NO_TEXT */
	uint64 tags_end;		/* how far tag_ring has been written; keeps growing as the ring wraps */
	uintptr_t portal;		/* identifies the cursor or portal of the last statement, if it is read in pieces; or 0 */

	uint32 last_serial pg_attribute_aligned(64);
	uint32 used_calls;		  /* no entry from this index on is in use */
	uint64 descriptors_start; /* where the queue last began again at its first byte */
	uint64 descriptors_end;	  /* these offsets keep growing as the queue wraps */

	/* The worker writes these. */
	uint64 descriptors_read pg_attribute_aligned(64);
	uint32 seen_serial;		/* last_serial, when it last took the counts of new calls */
	uint32 seen_executions; /* "executions", when it last took all counts */

	Identified identified[MAX_IDENTIFIED] pg_attribute_aligned(64);
	Call calls[MAX_CALLS];
	char descriptors[DESCRIPTOR_QUEUE_BYTES];
	char tag_ring[TAG_RING_BYTES];
	EndedExecutions ended;

	/* For the Hash and bitmap nodes that may be running in plans that we do not time; see sites.c. */
	int32 lent_count;
	PublishedInstr lent_instrs[MAX_PUBLISHED_INSTRS];
} HistorySlot;

/* What all backends share. */
typedef struct HistoryCommon
{
	/*
	 * The worker increments this to begin an "epoch", at whose end it forgets the descriptors that were not used.
	 * Backends therefore send each descriptor again at its first use in an epoch; see descriptor_cache.c.
	 */
	uint32 epoch;

	WallClock clock pg_attribute_aligned(64);

	/* The losses that the worker has not taken yet. Any process may set these; see ReportLoss. */
	bool has_losses pg_attribute_aligned(64);
	uint64 losses[LOSS_BITS / 64];
} HistoryCommon;

static inline Identified *
GetIdentified(HistorySlot *slot, uint32 count)
{
	return &slot->identified[(count - LOAD(slot->identified_base)) % MAX_IDENTIFIED];
}

/* Never NULL. It is a private slot until TakeHistorySlot has found a shared one. */
#define my_history_slot ((HistorySlot *) my_history_site)

/*
 * identify.c: the ids of statements and plans
 */

/*
 * Returns the statementid of a text that has parsed. A text that this backend has seen lately is not normalized again.
 */
extern uint64 IdentifyText(StatementText text);

/* Is this text in IdentifyText's cache? If so, the parser has accepted it before. */
extern bool IsKnownText(StatementText text);

typedef struct QueryIds
{
	uint64 statement;
	uint64 plan;		 /* from HashPlan, but never 0 */
	bool lacks_comments; /* its source is known to have no block comment, and so no tags */
} QueryIds;

/* A plan in core's plan cache gets its ids once. Pass the statementid if it is known already, and otherwise 0. */
extern QueryIds IdentifyQuery(const QueryDesc *desc, uint64 statement_id);

/*
 * descriptor.c: telling the worker the text and plan of a statement, or the name of a function
 */

#define MAX_DESCRIPTOR_BYTES (DESCRIPTOR_QUEUE_BYTES / 4)

/* How many bytes of a statement's normalized text are kept. */
#define MAX_KEPT_TEXT 2048

/* The role and the database are compared as they are, so that a crafted hash cannot reach another role's text. */
typedef struct DescriptorKey
{
	uint64 hash;
	Oid database;
	Oid role;
} DescriptorKey;

/*
 * Either a text or a plan's shape, which is its tree of labelled rows (statement/plan.h). It holds no constant and no
 * pointer. The offsets count from its start.
 */
typedef struct Descriptor
{
	uint32 size;
	uint16 text; /* offset of the text */

	/* The rest, but for the key, is only for a plan. */
	uint16 node_rows; /* offset of an array that has, for each plan_node_id, the index into "rows" */
	uint16 node_count;
	DescriptorKey key;
	int64 plan_id;
	int64 tables;
	ShapeRow rows[FLEXIBLE_ARRAY_MEMBER];
} Descriptor;

static inline DescriptorKey
KeyOfText(const CallFacts *facts)
{
	uint64 version = facts->kind == CALLEE_FUNCTION ? facts->variant : 0;

	return (DescriptorKey){MixKey(MixKey(facts->id, facts->kind), version), facts->database, facts->role};
}

static inline DescriptorKey
KeyOfPlan(const CallFacts *facts)
{
	return (DescriptorKey){MixKey(KeyOfText(facts).hash, facts->variant), facts->database, facts->role};
}

static inline const char *
DescriptorText(const Descriptor *descriptor, uint16 offset)
{
	return (const char *) descriptor + offset;
}

/* What a hook is about to call. The first five fields are as in CallFacts, and the rest is for making descriptors. */
typedef struct Callee
{
	CalleeKind kind;
	Oid role;
	uint64 id;
	uint64 variant;
	int64 query_id;
	const QueryDesc *query; /* has the text and the plan of a statement that has one; else NULL */
	StatementText text;		/* without a query: a statement's text, a function's signature, or another label */
	bool is_rule_action;
	bool lacks_comments;	  /* as in QueryIds */
	const PortalData *cursor; /* of a FETCH or MOVE; "text" is a part of its source */
} Callee;

/* Sends the descriptors that the worker lacks for a call. Returns false if the queue has no room for them now. */
extern bool SendDescriptors(const CallFacts *facts, const Callee *callee);

extern uint64 HashText(const char *text);

/*
 * tag_ring.c: telling the worker a statement's tags, the key='value' pairs in its comments (statement/tags.h)
 */

#define HISTORY_TAGS_SETTING "pg_tsc_instr.history_tags"

/* The setting, the keys that it lists, and its hooks. */
extern char *history_tags;
extern TagKeys history_tag_keys __attribute__((visibility("hidden")));
extern bool CheckHistoryTags(char **value, void **extra, GucSource source);
extern void AssignHistoryTags(const char *value, void *extra);

extern bool IsTagKey(const TagKeys *keys, const char *name);

/* Writes a statement's tags to the ring, and returns their position or NO_TEXT. The arguments are as for WriteTags. */
extern uint64 PublishTags(const char *source, int after, int location, int length);

/* The same, without first searching the whole source for a comment. */
extern uint64 FindAndPublishTags(const char *source, int after, int location, int length);

/* Does the same for any text that is shorter than MAX_TAGS_BYTES. */
extern uint64 PublishInRing(const char *text, int length);

/* For the worker. Copies a text from a backend's ring, and returns false if it has been overwritten. */
extern bool CopyFromRing(int number, uint64 position, char *buffer, int size);

/*
 * call_stack.c: entering and leaving calls
 */

/* The last call of a full stack stands for all that is deeper. */
#define MAX_OPEN_CALLS 48

typedef struct OpenCall
{
	Call *call;
	uintptr_t activation; /* as in HistorySite: its QueryDesc or PLpgSQL_execstate */
	int32 site;			  /* the site to return to when its callee ends */
	int nest_level;		  /* of the subtransaction in which it was entered */
	int depth_before; /* for a function: the depth to return to, as its caller may have been entered along with it */
	bool spans_transactions; /* a utility statement or a procedure, which a ROLLBACK within it does not end */
} OpenCall;

/* An error leaves calls on the stack. The abort removes them, or else the next of their callers to return. */
typedef struct CallStack
{
	int depth;
	bool has_client_statement;	   /* open[0] is the client's statement, which stays open between its hooks */
	const QueryDesc *client_query; /* the query that open[0] was entered for, or NULL; only to compare with */
	uint32 last_run;			   /* the serial of the client's last statement that ran, to which a Sync belongs */
	OpenCall open[MAX_OPEN_CALLS];
} CallStack;

extern CallStack call_stack __attribute__((visibility("hidden")));

/* For _PG_init, while preloading. */
extern void RequestHistorySlots(void);
extern bool HasHistorySlots(void);
extern HistorySlot *GetHistorySlot(int number);
extern HistoryCommon *GetHistoryCommon(void);

/* Moves to the shared slot of this process, if it has one and has not done so. Cannot fail. */
extern void TakeHistorySlot(void);

/*
 * Pushes the callee's Call, and publishes it with this site and activation (see HistorySite). Returns NULL, and enters
 * nothing, if the stack is full.
 */
extern Call *EnterCall(const Callee *callee, int32 site, uintptr_t activation);

/* Enters an earlier top-level call again, on an empty stack. Returns false if it has been overwritten. */
extern bool ReenterCall(uint32 serial, Site site);

/* Leaves the calls beyond this depth. Cannot fail. */
extern void LeaveCalls(int depth);

/* Tells the worker that some executions of the statement or request with this id will never reach the store. */
extern void ReportLoss(uint64 id);

/* A private copy of another process's Call. */
typedef struct CopiedCall
{
	int number; /* of the process's PGPROC */
	uint32 serial;
	CallFacts facts;
	uint32 count;
	uint32 tag;
	int32 outside_nodes;
} CopiedCall;

/* Returns false if the call has been replaced. */
extern bool CopyCall(int number, uint32 serial, CopiedCall *copy);

/*
 * Copies the Identified that the backend added when its identified_count was "count". Returns false if that has been
 * overwritten.
 */
extern bool CopyIdentified(int number, uint32 count, Identified *copy);

/*
 * Copies the innermost call on a leader's stack that has this Call.tag. If "tag" is 0, any nonzero Call.tag matches.
 * That is the call that a parallel worker works for. Returns false if there is none.
 */
extern bool FindLeadersCall(int leader, uint32 tag, CopiedCall *copy);

/* Returns the site, within a leader's call, that gets the time which its parallel workers spend outside the plan. */
static inline Site
SiteOfWorkers(const CopiedCall *leaders)
{
	return HasPlan(&leaders->facts) ? SITE_START_UP : SITE_OWN;
}

/*
 * follow.c: what the hooks tell the history. "is_client" says that the hook is for the client's statement.
 */

/* history_is_on is the setting pg_tsc_instr.history. history_is_following also requires that the server has slots. */
extern bool history_is_on;
extern bool history_is_following __attribute__((visibility("hidden")));

extern void SetHistoryFollowing(bool is_on);

/* Call these only if history_is_following. For an inner statement, LeaveCalls undoes them. */
extern void HistoryEnterPlanning(const Query *query, const char *source, bool is_client);
extern void HistoryEnterStartUp(const QueryDesc *desc, bool is_client);
extern void HistoryEnterRun(const QueryDesc *desc, bool at_finish, bool is_client, bool is_timed);
extern void HistoryEnterUtility(const PlannedStmt *pstmt, const char *source, bool is_client);

/* Takes back the is_timed of HistoryEnterRun: in this run, the query's nodes will not publish which of them runs. */
extern void HistoryKeepTimeWithPlan(const QueryDesc *desc);

/*
 * Call these too only if history_is_following. HistoryBeginStatement is for when the statement in "client"
 * (statement/statement.h) has been identified outside the hooks above. "utility" is its parse tree, or NULL.
 */
extern void HistoryBeginStatement(const Node *utility);
extern void HistoryCountConnection(Oid role);

/* For the client's EXECUTE, whose own comments may have tags. */
extern void HistoryEnterExecute(const PlannedStmt *pstmt, const char *source);

/*
 * For a statement that failed before it was identified. "source" is the rest of its message, or NULL if that is gone.
 */
extern void HistoryFailUnidentified(const char *source, Oid role, TimestampTz started);

/* The later events of the client's statement. They may be called at any time, and cannot fail. */
extern void HistoryLeaveClientsHook(void);
extern void HistoryBeginSending(void);
extern void HistoryBeginCommit(void);
extern void HistoryFailStatement(void);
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

/* Has FollowNodes wrapped this plan? It then stores its nodes as the site whenever it runs, in any mode. */
extern bool HasSiteWrappers(const QueryDesc *desc);

/*
 * A Hash or a bitmap node never stores itself as the site. Returns such a node if it is running below "site" in the
 * plan "activation", and otherwise "site". The node's Instrumentation is in the position if we time the plan, and
 * otherwise in the slot.
 */
static inline int32
FindInnermostSite(const HistorySlot *slot, const Position *position, uintptr_t activation, int32 site)
{
	site = DescendPublished(position->published_instrs, LOAD_ACQUIRE(position->published_count), activation, site);
	return DescendPublished(slot->lent_instrs, LOAD_ACQUIRE(slot->lent_count), activation, site);
}

/*
 * A line's site packs its line number, the flag of line_flag_offsets and its cmd_type into one word, so that no
 * descriptor need list the lines.
 */
#define LINE_TYPES 64
#define LINE_SITE_SHIFT 7

/*
 * Some types of statement have two names, such as EXIT and CONTINUE. For each cmd_type, this has the offset in the
 * statement's struct of the bool that chooses the name, or 0 if there is none.
 */
extern const uint8 line_flag_offsets[LINE_TYPES] __attribute__((visibility("hidden")));

/* For each depth of the stack, and each stmtid of the function there: the site to return to when the line ends. */
extern int32 *outer_sites[MAX_OPEN_CALLS + 1] __attribute__((visibility("hidden")));

/*
 * Sizes outer_sites for a function that has just been entered. Call it before the function becomes the slot's
 * activation.
 */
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

	/*
	 * A type without a flag uses the lowest bit of cmd_type instead. That must not change, because saved histories have
	 * it so. The branch spares such types a slow chain of dependent loads.
	 */
	flag = stmt->cmd_type & 1;
	if (unlikely(line_flag_offsets[stmt->cmd_type] != 0))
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
