/*
 * profile.h
 *	  How a backend profiles its own statements.
 *
 * A profile accounts for all the time of one statement, in a tree that is called its "record". Each "row" of the tree
 * is a phase, a plan node, a trigger, a function, a PL/pgSQL line or an inner statement; see record.h. But core does
 * not present a statement as one event. It calls separate hooks for planning, start-up and each run, possibly in
 * different protocol messages, and calls the same hooks for the statements inside functions. So each hook must find out
 * which record and which row its time belongs to.
 *
 * A hook does that in three steps. It "places" the statement, that is, finds or adds its row. It enters a "frame" for
 * the row with EnterRow, which makes the timing code charge the passing time to that row (see timing/state.h). After
 * calling core, it leaves the frame. If no record is open, EnterRow also opens the record, until that frame is left. At
 * most one record is open, and all that runs meanwhile is placed in it, under the row of the innermost call.
 *
 * With pg_tsc_instr.profile set to "all", the record of "SELECT count(*) FROM t" goes through these steps:
 *
 *	  hook            calls                    the record
 *	  planner         PlaceTopStatement        is created, gets the time of parsing, and is "expected" to continue
 *	                  EnterRow, LeaveFrame     is open during planning
 *	  ExecutorStart   PlaceStartUp             is recognized by the statement's text, and gets a row for start-up
 *	                  EnterRow, LeaveFrame     is open during start-up, in which SaveQueryPlace gives it to the query
 *	  ExecutorRun     PlaceRun                 gets a row for each plan node
 *	                  EnterRow, LeaveFrame     is open during the run, and then becomes the session's last profile
 *	                  HoldClientsRecord        is "held" back from the log, so that it can get the time of the commit
 *	                  EndQueryRecord           has ended
 *	  end of message  ReleaseClientsRecord     is queued for the log, if the statement was slow
 *
 * While a record is open, it is also copied to shared memory for other backends to read; see slot.h.
 */
#ifndef TSC_PROFILE_H
#define TSC_PROFILE_H

#include "nodes/plannodes.h"

#include "profile/record.h"
#include "timing/timing.h"

/*
 * session.c: the settings, the lifetime of records, the session's last profile, and the records that wait for the log.
 *
 * Only NewRecord allocates memory or can fail, so the other functions are safe during error cleanup.
 */

#define PROFILE_SETTING "pg_tsc_instr.profile"

/* The values of PROFILE_SETTING: which statements get a profile. */
typedef enum ProfileScope
{
	PROFILE_OFF,
	PROFILE_EXPLAIN, /* only those under an EXPLAIN ANALYZE that prints times */
	PROFILE_ALL,
} ProfileScope;

/*
 * What the client has sent since the statement of the last profile. This tells whether that profile is still of the
 * latest statement. Statements that read profiles do not count, nor do SET, SHOW and the like. The order matters,
 * because the value is decremented when a statement begins.
 */
typedef enum LaterStatements
{
	LATER_UNPROFILED, /* a later statement left no profile, or the session has no profile at all */
	LATER_ONE_BEGUN,  /* one statement has begun, which may yet read the profile or replace it */
	LATER_NONE,
} LaterStatements;

extern int profile_scope __attribute__((visibility("hidden")));
extern LaterStatements later_statements __attribute__((visibility("hidden")));
extern int log_min_duration_ms;

/* The record of the client's statement, while it is kept from the log because a commit may follow; otherwise NULL. */
extern Record *held_record __attribute__((visibility("hidden")));

/* Returns an empty record without references. Pass it to SetRecordRef before anything can fail, or it leaks. */
extern Record *NewRecord(void);

/*
 * Stores a counted reference to "record", or NULL, in *holder, and releases the reference that was there. A record is
 * freed or reused when its last reference is released.
 */
extern void SetRecordRef(Record **holder, Record *record);

/* The session's last profile, which the SQL functions show if they are given no pid. It may be NULL. */
extern Record *GetLastRecord(void);
extern void SetLastRecord(Record *record);

/*
 * Marks a record as ended, and calls QueueIfSlow unless it is held_record. Does nothing if the record has ended
 * already, or if its statement neither ran a plan nor finished nor failed, like one that was only planned.
 */
extern void EndRecord(Record *record);

/* Queues a record for the log if it took at least min_duration_ms. A negative value means never. */
extern void QueueIfSlow(Record *record, int min_duration_ms);

/*
 * Returns a record to log, which stays valid until the next call, or NULL if there is none. The record has already left
 * the queue, so if logging it raises an error, the abort does not try again.
 */
extern const Record *TakeRecordToLog(void);

static inline bool
ProfilingIsOn(void)
{
	return profile_scope != PROFILE_OFF && timing_mode != MODE_OFF;
}

/*
 * statement_rows.c: which record and which row a statement's time goes to.
 *
 * A "top statement" is the top row of a record. An "inner statement" is run by a function, a trigger or another
 * statement, and gets a row in the open record.
 */

/* Where a statement is in a profile. */
typedef struct RowPlace
{
	Record *record;
	Row *caller;	/* the row of the innermost call; NULL if the record is not open yet */
	Row *statement; /* the statement's own row; the top row if "caller" is NULL */
} RowPlace;

/*
 * Is a plan with this source text, whose frame is about to be entered, the enclosing utility statement's own plan? The
 * query of an EXPLAIN or a CREATE TABLE AS is such a plan, but a query in a function that they call is not.
 */
extern bool IsEnclosedPlan(const char *source);

/*
 * Places a top statement. The newest record is "expected": a later hook may continue it. If the expected record has
 * this text and role and was begun in this transaction, it is returned. Otherwise a new record becomes the expected
 * one. Pass "counts_parsing" for the client's statement, to add the time that it took before this hook.
 */
extern RowPlace PlaceTopStatement(Label *text, Oid role, bool counts_parsing);

/* After StopExpecting, PlaceTopStatement no longer continues the record. */
extern void StopExpecting(const Record *record);
extern bool IsExpected(const Record *record);

/*
 * Finds or adds the row of an inner statement. Executions share a row if they have the same parent, text, role and plan
 * shape. "plan_hash" is from HashPlan, or 0 if there is no plan yet.
 */
extern Row *PlaceInnerStatement(Record *record, const Row *parent, Label *text, Oid role, uint64 plan_hash);

/*
 * Returns the label for an inner statement. A statement that is written in a function's source keeps its constants. Any
 * other is normalized, because it may have been built from values that are secret.
 */
extern Label *LabelInnerStatement(const Row *parent, StatementText text);

/* Finds or adds the row for the executor start-up of a statement's plan with this shape. */
extern Row *EnsureStartUp(Record *record, const Row *statement, uint64 plan_hash);

/*
 * Returns the parent for an inner statement that begins now. If a function in the language SQL runs the statement, that
 * is a row for the function, under "caller". Otherwise it is "caller" itself. Such a function has no hook, so its row
 * has no frame and no self time.
 */
extern Row *FindInnerParent(Record *record, Row *caller);

/*
 * recording.c: opening and closing a record, and keeping it current while it is open.
 */

/* The record that is being timed now, or NULL. It is open for as long as the frame that opened it. */
extern Record *open_record __attribute__((visibility("hidden")));

/*
 * Returns the row of the innermost call. Returns NULL if nothing that begins now is to get a row: no record is open,
 * profiling has been turned off, or the innermost call has no row of its own.
 */
extern Row *FindCallerRow(void);

/*
 * Enters a frame for "row", which LeaveFrame ends. "query" is NULL unless the frame runs a plan. If place->caller is
 * NULL, this opens place->record, and must then be called within CLOSING_FRAMES_ON_ERROR.
 */
extern Frame *EnterRow(const RowPlace *place, Row *row, TimedQuery *query, TimingMode mode);

/* Like EnterRow, for a call of a trigger, a function or an index from place->caller. Counts the call as a loop. */
static inline Frame *
EnterCountedCall(const RowPlace *place, Row *row)
{
	Frame *frame = EnterRow(place, row, NULL, running.frame->mode);

	row->stats.loops++;
	return frame;
}

/*
 * Ends a query's own record, when the query will run no more. "has_finished" is false if the query is merely being
 * freed. Does nothing if the record is open or expected, as it is when a utility statement or a rule has more to do.
 */
extern void EndQueryRecord(Record *record, bool has_finished);

/* Brings the open record's counts up to date, and copies the record to this backend's slot in shared memory. */
extern void RepublishRecord(void);

/*
 * For SQL functions that report on earlier statements. Keeps the calling statement from replacing the last profile, and
 * its queries from counting as the last timed query.
 */
extern void MarkStatementAsReader(void);

/* The error context callback of CLOSING_FRAMES_ON_ERROR. Remembers the row in which an error was raised. */
extern void NoteWhereStopped(void *unused);

/*
 * Call this before closing the frames at "depth" and deeper after an error. If the frame that opened the record is
 * among them, marks the record as failed.
 */
extern void NoteFailure(int depth, int sqlstate);

/*
 * parsing.c: the time of the client's statement before our first hook, which goes to parsing and to the locks it takes.
 */

/*
 * Call this at the end of a Parse or Bind message that reached no later hook than parse analysis. If the message was
 * slow, its time is added to the statement's record once there is one.
 */
extern void RememberParsingMessage(void);

/* Adds the time that the client's statement took outside any frame before "now". Returns that time in microseconds. */
extern int64 AddTimeBeforeHook(Record *record, TimestampTz now);

/* Has a lock wait begun during the client's current message that no record includes yet? */
extern bool HasUncountedLockWait(void);

/* Adds any such wait, as lasting until now, to the top row's child with this label. Returns its microseconds. */
extern int64 AddUncountedLockWait(Record *record, Label *label);

/* Returns when this backend's last wait for a heavyweight lock began. */
extern TimestampTz LastLockWait(void);

/* Marks the last lock wait as counted, so that HasUncountedLockWait ignores it. */
extern void ForgetLockWait(void);

/*
 * node_rows.c: what we know of a plan and its nodes, and the rows for the nodes.
 *
 * A PlanInfo and its NodeInfos are in the plan's own memory context, so a cached plan is described only once.
 */

typedef struct NodeInfo
{
	const Plan *plan;
	uint64 key;	  /* the key of the node's rows; unique within the plan, and the same in a parallel worker */
	Label *label; /* NULL until AddNodeRow first sets this and the next three fields */
	Label *remark;
	Oid relation;
	bool is_partition;
	bool lacks_costly_functions; /* HookCostlyFunctions has searched the node in vain, and need not do so again */

	/* A cache: "row" is the node's row under "statement", in the record whose serial number is placed_in. */
	uint64 placed_in;
	const Row *statement;
	Row *row;
} NodeInfo;

typedef struct PlanInfo
{
	PlanSurvey survey;
	NodeInfo **nodes; /* indexed by plan_node_id; may have gaps */
	Label *text;	  /* the statement's label; NULL until needed, since an enclosed plan has its utility statement's */

	/* A cache: the plan's rows for "caller" and "role", in the record whose serial number is placed_in. */
	uint64 placed_in;
	const Row *caller;
	Oid role;
	Row *statement;
	Row *start_up;

	MemoryContextCallback on_free;
} PlanInfo;

StaticAssertDecl(offsetof(PlanInfo, survey) == 0, "FindPartitionedTable needs the survey at the start of a chunk");

/* Both create the struct on first use. GetNodeInfo returns NULL for a node that is not the planner's own. */
extern PlanInfo *GetPlanInfo(const PlannedStmt *stmt);
extern NodeInfo *GetNodeInfo(PlanInfo *info, const Plan *plan);

/* Like GetNodeInfo, but returns NULL rather than create the NodeInfo. */
static inline NodeInfo *
FindNodeInfo(const PlanInfo *info, const Plan *plan)
{
	NodeInfo *node = (uint32) plan->plan_node_id < info->survey.id_limit ? info->nodes[plan->plan_node_id] : NULL;

	return node && node->plan == plan ? node : NULL;
}

/*
 * Adds the row for a plan node. Like AddRow, if the record has too many rows or too much text, returns its "overflow
 * row", which takes the time of all that got no row of its own.
 */
extern Row *AddNodeRow(Record *record, const Row *parent, NodeInfo *info, PlanInfo *plan, const TimedNode *timed);

/*
 * query.c: the rows of a query, from its executor start-up through each of its runs.
 */

/* Our state for one QueryDesc. Every query that we time has this struct, even if it is not profiled. */
typedef struct ProfiledQuery
{
	Label *text; /* NULL if the query is not profiled */
	Oid role;
	PlanInfo *plan;		/* after an error, this may be freed before the query is */
	Record *own_record; /* a counted reference to the record whose top statement this query is, or NULL */

	/* Where the query last started or ran. The two rows are in the record whose serial number is placed_in. */
	uint64 placed_in;
	Row *caller;
	Row *statement;
	bool has_stats; /* the nodes have their CallStats: rows under "statement", or private ones if placed_in is 0 */

	CallStats *private_root;		 /* takes the place of the statement's row in a run that is not profiled */
	int64 jit_seen_ns;				 /* the JIT time that MoveJitTime has already moved */
	struct HookedTriggers *triggers; /* NULL unless HookTriggers found that triggers may fire */

	MemoryContextCallback on_free;
	TimedQuery timed; /* must be last, because InitTimedQuery does not zero all of it */
} ProfiledQuery;

/* A query's place in the profile during ExecutorStart, before there is a ProfiledQuery to hold it. */
typedef struct StartUp
{
	RowPlace place;
	PlanInfo *plan;
	Row *row; /* gets the time of the start-up */
} StartUp;

/* Places a query that is about to start, and counts the execution. Returns false if the query is not to be profiled. */
extern bool PlaceStartUp(const QueryDesc *desc, bool is_top, StartUp *start_up);

/*
 * Call this in the start-up's frame, before core's ExecutorStart. If the plan is the first in this process to compile
 * expressions, loads the JIT provider and charges the time to the JIT row.
 */
extern void LoadJit(const QueryDesc *desc, const RowPlace *place);

/* Call this in the start-up's frame, after core's ExecutorStart. Stores the query's place in the ProfiledQuery. */
extern void SaveQueryPlace(ProfiledQuery *query, const StartUp *start_up);

/*
 * Places one call of ExecutorRun, or of ExecutorFinish if "at_finish", and gives each node its row. Returns the row to
 * pass to EnterRow, or NULL if this run is not to be profiled. AttachNodes must have been called.
 */
extern Row *PlaceRun(ProfiledQuery *query, bool at_finish, RowPlace *place);

/*
 * Prepares a run that is timed but not profiled, by giving each node a CallStats (the times and counts of one thing;
 * see timing/state.h) that belongs to no row. Returns the CallStats for the run's frame. If a record is open, all the
 * time of the run is charged to the caller's row.
 */
extern CallStats *UsePrivateQueryStats(ProfiledQuery *query);

/* Moves the query's JIT time since the last call from "from" to the statement's JIT row. A record must be open. */
extern void MoveJitTime(ProfiledQuery *query, CallStats *from);

/* Does the statement have parameters and use a table? Only then can its generic plan differ from a custom plan. */
static inline bool
MayHaveCustomPlan(const PlannedStmt *stmt, ParamListInfo params)
{
	return params && params->numParams > 0 && stmt->relationOids != NIL;
}

/* Returns the ProfiledQuery that contains a TimedQuery. */
static inline ProfiledQuery *
AsProfiled(const TimedQuery *timed)
{
	return (ProfiledQuery *) ((char *) timed - offsetof(ProfiledQuery, timed));
}

/*
 * triggers.c: rows for the triggers that a profiled query fires. To "hook" a trigger is to make core call a function of
 * ours in place of the trigger's function.
 */

/* Hooks the triggers of the query's open result relations. Call it at the start of each run of a plan that writes. */
extern void HookTriggers(ProfiledQuery *query);

/* Hooks the triggers of the relations that the query has opened since, and accounts for those that have fired. */
extern void NoticeTriggers(ProfiledQuery *query);

/*
 * If a trigger is running that could not be hooked in time, returns that trigger's row. Otherwise returns "innermost".
 * MayFireTriggers must be true.
 */
extern Row *FindTriggerCaller(ProfiledQuery *query, Row *innermost);

/* Does any relation that NoticeTriggers has seen have a trigger? */
extern bool HasTriggers(const ProfiledQuery *query);

/* Does the query write to a table with triggers, or to a partitioned table, whose partitions may have some? */
static inline bool
MayFireTriggers(const ProfiledQuery *query)
{
	return query->triggers != NULL;
}

/*
 * costly_functions.c: rows for the "costly" functions that a profiled query's nodes call. Those are the C functions of
 * libraries, and the built-in ones with a high procost. To "hook" one is to route its calls through a function of ours.
 */

/*
 * Hooks the costly functions of the query's nodes, and adds their rows. Call it each time that the nodes have been
 * given their rows.
 */
extern void HookCostlyFunctions(const ProfiledQuery *query, Record *record);

/* Returns the oids of the functions that HookCostlyFunctions hooks in a node, each of them once. */
extern List *ListHookedFunctions(const PlanState *node);

/* Returns a function's row under a node's, or NULL if it has none. "node" may be NULL, but not the overflow row. */
extern Row *FindCostlyFunctionRow(Record *record, const Row *node, Oid function);

/*
 * function_reports.c: the calls that parallel workers make of costly functions.
 */

/* A hidden setting with the handle of the segment in which workers report those calls to their leader, or 0. */
extern int function_segment __attribute__((visibility("hidden")));

/* For _PG_init. */
extern void DefineFunctionSegmentSetting(GucIntAssignHook assign);

/*
 * In the leader of a profiled plan, after PassModeToWorkers, whose GUC nesting level this uses. Returns the segment for
 * the workers' reports, or NULL if there will be none. After an error, the transaction's abort releases it.
 */
extern dsm_segment *AskForFunctionReports(const ProfiledQuery *query);

/* In a worker, after the frame of its run has been left. */
extern void ReportFunctionsToLeader(const ProfiledQuery *query);

/* In the leader, after CollectWorkerReports: adds the reports to the query's rows, and releases the segment. */
extern void CollectFunctionReports(const ProfiledQuery *query, Record *record, dsm_segment *segment);

/*
 * client.c: the time that the client waits after its statement's run, while rows are sent and the transaction commits.
 * The hooks call these functions as the statement goes through its phases; see statement/statement.h.
 */

/*
 * Must the hooks report statements to the profile? They must if a statement could be profiled, could be part of a
 * profiled commit, or could make the last profile out of date.
 */
static inline bool
MayMatterToProfile(void)
{
	return unlikely(profile_scope == PROFILE_ALL || open_record || held_record ||
		later_statements != LATER_UNPROFILED || function_segment != 0);
}

/*
 * The client's statement is about to start its plan or its utility command. "outdates" says whether it counts in
 * later_statements, and is false for SET, SHOW and the like.
 */
extern void ProfileExecutionBegan(bool outdates);

/*
 * Makes a record the held_record, which also gets the time of sending and committing. Call it before the record ends.
 */
extern void HoldClientsRecord(Record *record);

/* Stops adding time to held_record, and queues it for the log if it has ended and was slow. */
extern void ReleaseClientsRecord(void);

/* The phase has become "sending". "prepares" says that the statement is PREPARE TRANSACTION. */
extern void ProfileRunEnded(bool prepares);

/* The phase has changed from "before" to "committing". */
extern void ProfileCommitBegan(StatementPhase before);

/* Call this when a commit turns out to have work to do. Returns true if this call entered a frame for the commit. */
extern bool OpenCommitFrame(void);

/* The transaction has committed. Cannot fail. */
extern void ProfileCommitted(void);

/* The statement, or its message, has ended in this phase. Without "may_allocate" this cannot fail. */
extern void ProfileStatementEnded(StatementPhase phase, bool may_allocate);

/* An error is being logged, and client.sqlstate has its code. May mark the last profile as out of date. Cannot fail. */
extern void ProfileErrorReported(void);

/*
 * Call this from the abort after an error. "waited_in_parsing" says that the statement waited for a lock before it
 * entered any frame.
 */
extern void ProfileStatementFailed(bool waited_in_parsing);

/* Call this from every abort. If ProfileStatementFailed is to be called too, that comes first. */
extern void ProfileAborted(bool is_subtransaction);

#endif
