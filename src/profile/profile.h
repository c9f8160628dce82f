/*
 * profile.h
 *	  The records that this session holds: who refers to them, the last one, and those due in the log.
 */
#ifndef TSC_PROFILE_H
#define TSC_PROFILE_H

#include "nodes/plannodes.h"

#include "profile/record.h"
#include "statement/plan.h"
#include "statement/statement.h"
#include "timing/state.h"
#include "timing/timing.h"

#define PROFILE_SETTING "pg_tsc_instr.profile"

typedef enum ProfileScope
{
	PROFILE_OFF,
	PROFILE_EXPLAIN,
	PROFILE_ALL,
} ProfileScope;

/* What the client has sent since the last profile. Statements that read it, or only steer the session, do not count. */
typedef enum LaterStatements
{
	LATER_UNPROFILED, /* or there is no profile */
	LATER_ONE_BEGUN,  /* one statement, which may yet turn out to be a reader or the next profile */
	LATER_NONE,
} LaterStatements;

extern int profile_scope __attribute__((visibility("hidden")));
extern LaterStatements later_statements __attribute__((visibility("hidden")));
extern int log_min_duration_ms;

extern Record *NewRecord(void);
extern void HoldRecord(Record **holder, Record *record);
extern Record *GetLastRecord(void);
extern void SetLastRecord(Record *record);
extern void EndRecord(Record *record);

extern void QueueIfSlow(Record *record, int min_duration_ms);
extern const Record *TakeRecordToLog(void);

/* A client's statement is kept from the log while its commit may follow. */
extern Record *held_record __attribute__((visibility("hidden")));

static inline bool
ProfilingIsOn(void)
{
	return profile_scope != PROFILE_OFF && timing_mode != MODE_OFF;
}

/*
 * Which record and which row a statement's time goes to.
 */

/* Where a statement stands. */
typedef struct RowPlace
{
	Record *record;
	Row *caller; /* NULL if the record is not open, so that the statement is its top */
	Row *statement;
} RowPlace;

extern bool IsEnclosedPlan(const char *source);

/* "counts_parsing" says that it is the client's statement, whose time before this hook is to be added. */
extern RowPlace PlaceTopStatement(Label *text, Oid role, bool counts_parsing);

extern Row *PlaceInnerStatement(Record *record, const Row *parent, Label *text, Oid role, uint64 shape);

/* Only what stands in a function's source keeps its constants. */
extern Label *LabelInnerStatement(const Row *parent, StatementText text);
extern Row *EnsureStartUp(Record *record, const Row *statement, uint64 shape);

extern void StopExpecting(const Record *record);
extern bool IsExpected(const Record *record);

/*
 * The record whose clock is running. It runs only while a frame of the record is open.
 */

extern Record *open_record __attribute__((visibility("hidden")));

/* Returns the row of the innermost call; NULL if no record is open, or nothing is profiled within that call. */
extern Row *FindCallerRow(void);

/* Enters a row's frame. If that opens the record, it must be done within CLOSING_FRAMES_ON_ERROR. */
extern Frame *EnterRow(const RowPlace *place, Row *row, TimedQuery *query, TimingMode mode);

/* Says that a query will do no more. Its record ends, unless a utility statement or a rule has more. */
extern void EndStatement(Record *record, bool has_finished);

extern void RepublishRecord(void);
extern void MarkStatementAsReader(void);

/* For CLOSING_FRAMES_ON_ERROR: an error context callback, and what its catch does. */
extern void NoteWhereStopped(void *unused);
extern void NoteFailure(int depth, int sqlstate);

/*
 * A client's statement before our first hook: parsing, and the locks that it takes.
 */

/* For the end of a Parse or Bind message that reached no later hook. Its time goes to the statement's next record. */
extern void RememberParsingMessage(void);

/* Adds the time that the client's statement has taken outside any frame before "now". Returns its microseconds. */
extern int64 AddTimeBeforeHook(Record *record, TimestampTz now);

/* For a lock wait that has begun in this message, and that no record has counted. */
extern bool HasUncountedLockWait(void);
extern int64 AddUncountedLockWait(Record *record, Label *label);

/* Returns when it began. */
extern TimestampTz LastLockWait(void);
extern void ForgetLockWait(void);

/*
 * What we know of a plan. It lives in the plan's own memory, so a cached plan is described once.
 */

typedef struct NodeInfo
{
	const Plan *plan;
	uint64 key;	  /* tells it from the others of its plan, and is the same in a parallel worker */
	Label *label; /* NULL until it has had a row */
	Label *remark;
	Oid relation;
	bool is_partition;

	/* Its last row, under this statement of the record with this serial number. */
	uint64 placed_in;
	const Row *statement;
	Row *row;
} NodeInfo;

typedef struct PlanInfo
{
	PlanSurvey survey;
	NodeInfo **nodes; /* by plan_node_id; may have gaps */
	Label *text;	  /* NULL until it has been a statement of its own */

	/* Its last rows, for this caller and role in the record with this serial number. */
	uint64 placed_in;
	const Row *caller;
	Oid role;
	Row *statement;
	Row *start_up;

	MemoryContextCallback on_free;
} PlanInfo;

extern PlanInfo *GetPlanInfo(const PlannedStmt *stmt);
extern NodeInfo *GetNodeInfo(PlanInfo *info, const Plan *plan);

static inline NodeInfo *
FindNodeInfo(const PlanInfo *info, const Plan *plan)
{
	NodeInfo *node = (uint32) plan->plan_node_id < info->survey.id_limit ? info->nodes[plan->plan_node_id] : NULL;

	return node && node->plan == plan ? node : NULL;
}

/*
 * Rows for plan nodes and triggers. Past the record's limits, both return the overflow row.
 */

extern Row *AddNodeRow(Record *record, const Row *parent, NodeInfo *info, PlanInfo *plan, const TimedNode *timed);

/*
 * A query's place in the profile, from its start-up through each of its runs.
 */

/* Every query that we time is one of these. One without a text is not profiled. */
typedef struct ProfiledQuery
{
	Label *text;
	Oid role;
	PlanInfo *plan;		/* may go before the query does, if that fails */
	Record *own_record; /* if a client's portal runs it */

	/* The last two hold in the record with this serial number. */
	uint64 placed_in;
	Row *caller;
	Row *statement;
	bool has_stats; /* of that statement, or private ones if there is none */

	CallStats *private_root;
	int64 jit_seen_ns;
	struct HookedTriggers *triggers;

	MemoryContextCallback on_free;
	TimedQuery timed; /* last, because its end is not zeroed */
} ProfiledQuery;

/* What is known of a query before it has any memory. */
typedef struct StartUp
{
	RowPlace place;
	PlanInfo *plan;
	Row *row;
} StartUp;

/* Both return false, or NULL, for what is not profiled. */
extern bool PlaceStartUp(const QueryDesc *desc, bool is_top, StartUp *start_up);
extern Row *PlaceRun(ProfiledQuery *query, bool at_finish, RowPlace *place);

/* For the beginning and the end of a start-up, within its frame. */
extern void LoadJit(const QueryDesc *desc, const RowPlace *place);
extern void KeepPlace(ProfiledQuery *query, const StartUp *start_up);

extern CallStats *UsePrivateQueryStats(ProfiledQuery *query);
extern void SetJitApart(ProfiledQuery *query, CallStats *from);

/* Only then can a generic plan differ from a custom one. */
static inline bool
HasValuesToPlanBy(const PlannedStmt *stmt, ParamListInfo params)
{
	return params && params->numParams > 0 && stmt->relationOids != NIL;
}

static inline ProfiledQuery *
AsProfiled(const TimedQuery *timed)
{
	return (ProfiledQuery *) ((char *) timed - offsetof(ProfiledQuery, timed));
}

/*
 * The row of a function in SQL, which has no hook and so no frame or time of its own.
 */

/* Returns the row under which a statement that begins now stands: that of its SQL function, or else its caller. */
extern Row *FindInnerParent(Record *record, Row *caller);

/*
 * Giving a profiled query's triggers their rows.
 */

/* For the start of a profiled run of a plan that writes. */
extern void HookTriggers(ProfiledQuery *query);

/* Catches up with the relations that the running query has opened since. */
extern void NoticeTriggers(ProfiledQuery *query);

/* Returns the row of a trigger that is running without our knowing, or else "innermost". */
extern Row *FindTriggerCaller(ProfiledQuery *query, Row *innermost);

extern bool HasTriggers(const ProfiledQuery *query);

static inline bool
MayFireTriggers(const ProfiledQuery *query)
{
	return query->triggers != NULL;
}

/*
 * client.c: the events of the client's statement, from hooks/client.c
 */

/* Could a statement be profiled, be part of a commit that is, or make the last profile an earlier statement's? */
static inline bool
MayMatterToProfile(void)
{
	return unlikely(profile_scope == PROFILE_ALL || open_record || held_record || later_statements != LATER_UNPROFILED);
}

/* The client's statement starts its plan or its utility command. "outdates" is false for SET, SHOW and the like. */
extern void ProfileExecutionBegan(bool outdates);

/* Makes a record the held one, which also takes the time of sending and committing. Call it before the record ends. */
extern void HoldClientsRecord(Record *record);

/* Adds no more to the held record, and queues it for the log. */
extern void ReleaseClientsRecord(void);

/* The phase has become "sending". "utility" is the client's utility statement, or NULL. */
extern void ProfileRunEnded(const PlannedStmt *utility);

/* The phase has become "committing". */
extern void ProfileCommitBegan(StatementPhase before);

/* The commit is doing work. Returns whether that has now opened a frame for it. */
extern bool OpenCommitFrame(void);

/* The transaction has committed. Cannot fail. */
extern void ProfileCommitted(void);

/* The statement, or its message, has ended in this phase. Without "may_allocate" this cannot fail. */
extern void ProfileStatementEnded(StatementPhase phase, bool may_allocate);

/* An error is being logged; see client.sqlstate. Cannot fail. */
extern void ProfileErrorReported(void);

/* From the abort after an error. "waited_in_parsing" says that the statement waited for a lock before any frame. */
extern void ProfileStatementFailed(bool waited_in_parsing);

/* From any abort, after ProfileStatementFailed if that applies. */
extern void ProfileAborted(bool is_subtransaction);

#endif
