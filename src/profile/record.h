/*
 * record.h
 *	  A profile as data: the Record that collects one statement's times, and the View from which they are shown.
 *
 * EXPLAIN ANALYZE times the nodes of one plan, and only if the plan runs to its end. A profile must also cover parsing,
 * planning, triggers, functions and the statements inside them, and must be readable while the statement runs or after
 * it has failed. So the times are kept in a tree of their own, the "record". Each node of that tree is a "row", and
 * stands for one thing that took time. All calls of the same thing under the same parent add to one row.
 *
 * A record holds only self times and counts, which are cheap to keep current. It has no pointer into a plan or a
 * catalog that a reader would follow, so it stays valid after the transaction has aborted. Whoever shows a record first
 * turns it into a "view": an array of "lines" in tree order, with totals computed and the reader's rights applied.
 *
 * For "SELECT f(x) FROM t", where f is written in PL/pgSQL, a record and its view look like this. Times are in ms.
 *
 *	  record                                                    view
 *	  row  parent  kind           self  label                   total
 *	   0     -     ROW_STATEMENT     1  SELECT f(x) FROM t         90  SELECT f(x) FROM t
 *	   1     0     ROW_PLANNING      2  Planning                    2    Planning
 *	   2     0     ROW_OTHER         1  Start-up                    1    Start-up
 *	   3     0     ROW_NODE         20  Seq Scan on t              81    Seq Scan on t
 *	   4     0     ROW_OTHER         5  Sending rows               61      f
 *	   5     3     ROW_FUNCTION     11  f                          50        (a line of f)
 *	   6     5     ROW_LINE         50  (a line of f)               5    Sending rows
 *
 * Rows are numbered in the order in which they were added, so a parent always has a lower number than its children.
 *
 * profile.h describes how a backend fills the record of its own statement. A record may also be rebuilt from another
 * backend's shared memory (slot.h), or be made from the samples of the history, which is the server-wide record of
 * load. Every output format takes a View, and so works for all three.
 */
#ifndef TSC_PROFILE_RECORD_H
#define TSC_PROFILE_RECORD_H

#include "datatype/timestamp.h"

#include "sampler/sampler.h"
#include "statement/plan.h"
#include "timing/state.h"

/*
 * record.c: adding rows to a record, and finding them again.
 */

/* A row that would exceed any of these limits is not added. Its time goes to the record's single "overflow row". */
#define MAX_ROWS 50000
#define MAX_DEPTH 256
#define MAX_TEXT_BYTES (16 * 1024 * 1024)

/* The number of the root row, which stands for the profiled statement itself. */
#define TOP_ROW 0

/* A Record has room for this many rows, so that a short statement needs no further allocation. A power of two. */
#define FIRST_ROWS 8

/* These values are stored in the history's file, so they must not change. */
typedef enum RowKind
{
	ROW_STATEMENT,
	ROW_PLANNING,
	ROW_NODE,
	ROW_TRIGGER,
	ROW_JIT,
	ROW_FUNCTION,
	ROW_LINE,	  /* a line of a PL/pgSQL function */
	ROW_OTHER,	  /* a phase such as parsing, start-up, sending or commit; also the overflow row */
	ROW_PLAN,	  /* only in the history: one of a statement's plans */
	ROW_BLOCKER,  /* only in the history: the holder of a lock that the parent row waited for */
	ROW_QUERY_ID, /* only in the history's store, and never shown: a query id that the parent statement has had */
	ROW_NAME,	  /* only in the history's store, and never shown as a row: an application's name or the like */
	ROW_INDEX,	  /* the insertions into one index */
	ROW_KINDS
} RowKind;

/* What a row stands for, and where it is in the tree. There are no pointers, so it can be copied to another process. */
typedef struct RowFacts
{
	uint64 key;		/* distinguishes the row from its siblings */
	int32 parent;	/* a lower row number than the row's own; NO_ROW for the top row */
	int32 caller;	/* the same as "parent", except for a subplan, where it is the node that last called the subplan */
	int32 node;		/* a plan_node_id, or NO_NODE */
	Oid role;		/* the role that a statement or a function ran as; InvalidOid in other rows */
	Oid relation;	/* the table of a plan node or a trigger, an index, or InvalidOid */
	uint8 kind : 4; /* a RowKind */
	uint8 node_class : 4;			/* a NodeClass */
	bool is_optional : 1;			/* shown only if it ran: a C function, or a node that EXPLAIN would omit */
	bool may_be_cut : 1;			/* its caller may stop fetching before the last tuple, as a Limit does */
	bool reads_all : 1;				/* it reads all of its input however few tuples it is asked for, as a Sort does */
	bool is_partition : 1;			/* it scans a partition, and its remark begins with the partitioned table */
	bool is_pinned : 1;				/* a shortened view keeps it, however little time it took */
	bool lacks_waits : 1;			/* no wait events are to be shown for it */
	bool jit_hides_functions : 1;	/* the node calls C functions from JIT code, so those calls get no rows */
	bool spill_hides_functions : 1; /* after the node spills, calls in its aggregates' arguments get no rows */
	uint16 depth;					/* 0 for the top row */
} RowFacts;

/* The key of a ROW_LINE has the line number in its upper half. */
#define LINE_NUMBER_SHIFT 32

/* The time for which samples found a row in one wait event. */
typedef struct Wait
{
	struct Wait *next;
	uint32 event; /* a wait_event_info */
	int64 ns;
} Wait;

typedef struct Row
{
	/*
	 * The times and counts, which the timing code updates directly. This must be the first field: while a record is
	 * open, a CallStats that has a row number and no charged_to is cast to its Row.
	 */
	CallStats stats;

	RowFacts facts;
	Label *label;
	Label *remark;	  /* shown beside the label, such as "CTE c" or "SubPlan 1"; may be NULL */
	double plan_rows; /* the planner's estimate for one loop */
	int64 seen_ns;	  /* the time that all samples of this row stand for, whether they found a wait or not */
	Wait *waits;
	struct Row *next_in_bucket; /* link in Record.buckets */
	union
	{
		struct LineSlots *lines; /* for a PL/pgSQL function: its lines, by statement id */
		uint64 static_key;		 /* for a ROW_LINE: HashStatement of the SQL that is written on that line, or 0 */
	};
	int32 item_index;	   /* where publish.c last put the row in the backend's slot; may be stale */
	bool is_sql_function;  /* a function in the language SQL; see FindInnerParent */
	bool active_in_worker; /* set by MergeWorkers: the row is some parallel worker's innermost call */
} Row;

/* EndRecord relies on the two unfinished outcomes coming first. */
typedef enum Outcome
{
	OUTCOME_RUNNING,
	OUTCOME_SUSPENDED, /* not executing now, but it may continue, as a cursor does that has rows left */
	OUTCOME_FINISHED,
	OUTCOME_FAILED,		/* see sqlstate; a cancel and a timeout are ERRCODE_QUERY_CANCELED */
	OUTCOME_TERMINATED, /* the process exited */
	OUTCOME_SUMMED,		/* the record is the history's sum of any number of executions */
} Outcome;

/* What is known of the statement as a whole. It is copied to shared memory, so it must hold no pointers. */
typedef struct Summary
{
	TimestampTz began;
	int64 elapsed_ns;  /* excludes idle time, as between two fetches; BuildView scales the self times to this sum */
	int64 cpu_ns;	   /* the CPU time that this process used during cpu_span_ns */
	int64 cpu_span_ns; /* the part of elapsed_ns during which CPU time was measured */
	int64 locked_ns;   /* lock waits outside cpu_span_ns, which no sample saw */
	int64 query_id;	   /* core's query identifier, or 0 */
	int32 active;	   /* the row of the innermost call, now or when the statement failed; otherwise NO_ROW */
	Outcome outcome;
	int sqlstate;
	bool wants_waits;	  /* the timing mode is one that samples wait events */
	bool lacks_sampler;	  /* no sampler ran for part of the time, so sampled waits are not shown */
	bool was_sampled;	  /* at least one sample was taken */
	bool is_from_samples; /* made from the history's samples: no tuple counts, and "loops" holds the number of calls */
	bool has_missed;	  /* the samples missed some running time, so they give the waits' lengths but not shares */
	bool has_several_roles; /* some row ran as another role than the top row */
	bool is_unreliable;		/* the cycle counter misbehaved, so the times may be wrong */
} Summary;

typedef struct Record
{
	Summary summary;
	Row **rows; /* by row number; this array may be reallocated, but a Row never moves */
	int32 count;
	Row *overflow; /* gets the time of all that exceeds the limits; NULL until something does */

	/* Used only while a backend records its own statement; see profile.h. */
	uint64 serial;	/* identifies the record; never 0, and never repeats in a process, even if the struct is reused */
	int references; /* see SetRecordRef */
	TimestampTz message; /* the arrival time of the client's message during which the record was last open */
	bool is_copy_from;	 /* the statement is a COPY FROM */
	bool ran_plan;		 /* it ran a plan of its own, or is a DO, CALL or COPY, so it may become the last profile */
	bool reads_profiles; /* it called a function that reads profiles, so it must not become the last profile */
	bool has_ended;		 /* set by EndRecord, so that the record is logged at most once */
	struct Record *next_to_log; /* link in the list of records that wait to be logged */

	/* Storage, managed by record.c. ClearRecord zeroes all fields before "context". */
	MemoryContext context; /* holds all that the record allocates, but not the Record itself */
	int32 capacity;		   /* the length of both "rows" and "buckets"; a power of two */
	Row **buckets;		   /* a hash table of the rows, by parent and key */
	int64 text_bytes;	   /* the size of the labels and of the functions' LineSlots, for MAX_TEXT_BYTES */
	Row *first_buckets[FIRST_ROWS];
	Row *first_pointers[FIRST_ROWS];
	Row first_rows[FIRST_ROWS];
} Record;

/* Returns an empty record. The first row to be added must have no parent, and becomes the top row. */
extern Record *CreateRecord(MemoryContext parent);

/* Empties a record for reuse, and gives it a new serial number. Cannot fail. */
extern void ClearRecord(Record *record);
extern void FreeRecord(Record *record);

/*
 * Returns the child of "parent" that has this key, or NULL if there is none. If "parent" is the overflow row, returns
 * the overflow row.
 */
extern Row *FindRow(const Record *record, const Row *parent, uint64 key);

/*
 * Like FindRow, but the row must also have this kind and role. Keys are hashes, which a user can make collide. Without
 * this check, a user could get another role's plan shown under a statement of their own. After a collision *key is
 * changed, so if the result is NULL, add the row with the new value of *key.
 */
extern Row *FindRowOfRole(const Record *record, const Row *parent, uint64 *key, RowKind kind, Oid role);

/*
 * Adds a row, which takes a reference to the label. If the record has reached a limit, returns the overflow row
 * instead, as do all functions that add rows. The caller must not change that row's facts.
 */
extern Row *AddRow(Record *record, const Row *parent, uint64 key, RowKind kind, Label *label);

/* Finds or adds the row for a constant label such as planning_label. The row's key is the label's. */
extern Row *EnsureRow(Record *record, const Row *parent, RowKind kind, Label *constant_label);

/* Finds a row as FindRowOfRole does, or adds it with a copy of "name" as its label. Adds none if "name" is NULL. */
extern Row *EnsureRowOfRole(Record *record, const Row *parent, uint64 key, RowKind kind, Oid role, const char *name);

/* Replaces a row's remark. Does nothing for the overflow row, or if "remark" is NULL. */
extern void SetRemark(Record *record, Row *row, Label *remark);

/*
 * Copies all rows of "other" except its top row to below the top row of "record", and adds their time to the summary.
 * "record" also takes the outcome of "other". This is how a COMMIT is added to the profile of the statement before it.
 */
extern void AppendRecord(Record *record, const Record *other);

/*
 * Notes that samples which stand for "ns" found the row in this wait event, or in no wait if "event" is 0. The row's
 * self time does not change. Cannot fail: without memory, the time counts as not waiting.
 */
extern void AddSampledWait(Record *record, Row *row, uint32 event, int64 ns);

/* Adds to both a row's self time and the record's elapsed time. For time that the timing code has not measured. */
static inline void
AddTime(Record *record, Row *row, int64 ns)
{
	row->stats.self_ns += ns;
	record->summary.elapsed_ns += ns;
}

static inline int32
RowNumber(const Row *row)
{
	return row ? row->stats.row : NO_ROW;
}

/* Returns the planner's estimate of a node's tuples over all its loops, or for one loop if none has been counted. */
static inline double
PlannedRows(const Row *row)
{
	return row->stats.planned_rows > 0 ? row->stats.planned_rows : row->plan_rows;
}

/*
 * rights.c: which rows a reader may see, in a profile and in the history alike.
 */

/* May the current user see what ran as this role? That takes the privileges of the role, or of pg_read_all_stats. */
extern bool MaySeeRole(Oid role);
extern bool MaySeeAllRoles(void);

/* Prepares to apply MaySeeRole to a tree of "count" rows. The result can be freed with pfree. */
typedef struct Visibility Visibility;
extern Visibility *BeginVisibility(uint32 count);

/*
 * Decides whether the next row is hidden. Call this for rows 0, 1, 2 and so on, where each comes after its parent.
 * "role" is InvalidOid for a row that may be seen by whoever may see its parent.
 *
 * Returns the row in which this row's time is to be shown. That is the row itself if it is visible. All rows of a
 * hidden subtree are shown in its root. Hidden siblings with the same "group" are shown in the first of them, so that
 * not even their number is revealed.
 */
extern int32 DecideVisibility(Visibility *visibility, int32 parent, Oid role, uint32 group);

/* DecideVisibility must have been called for the row. */
extern bool IsHiddenRow(const Visibility *visibility, int32 row);

/*
 * view.c: a record as lines in tree order, with totals that add up. Every output format starts from a View. A "line"
 * here is a line of output, and may show any kind of row.
 */

#define NO_LINE (-1)

/* The value of loops, rows or planned_rows in a line for which that count is unknown or has no meaning. */
#define NO_COUNT (-1)

#define HIDDEN_LABEL "<insufficient privilege>"

typedef struct LineWait
{
	uint32 event;
	int64 us;
} LineWait;

typedef struct ViewLine
{
	int32 parent; /* the index of an earlier line; NO_LINE for the top line */
	uint64 key;	  /* the key of the line's row */
	int depth;
	RowKind kind;
	NodeClass node_class;
	const char *label;
	const char *remark; /* empty if there is none */
	Oid relation;
	Oid hidden_role; /* if valid, the line replaces all that ran under its parent as this role */

	/*
	 * In the parallel part of a plan, self_us and total_us are summed over all processes, and can exceed the elapsed
	 * time. share_us is then the line's part of the elapsed time. Everywhere else it equals self_us.
	 */
	int64 self_us;
	int64 total_us;
	double share_us;

	int64 error_us;		  /* half the 95% confidence interval of self_us; 0 if that time is exact */
	int64 total_error_us; /* the same for total_us, but rough: it only decides how many digits are shown */
	int64 loops;
	int64 rows;
	int64 planned_rows;
	int32 processes; /* how many processes ran the node; 0 unless parallel workers did */
	Diagnostics diagnostics;
	const char *table;	/* the partitioned table, if the node scans a partition; otherwise NULL */
	bool was_cut;		/* it may have been stopped before its last tuple, so "rows" may rightly be below the plan */
	bool cuts_children; /* was_cut also applies to the nodes below it */
	bool is_parallel;	/* its times include those of workers */
	bool is_active;		/* a call of it is in progress, or was when the statement failed */
	bool is_pinned;		/* as in RowFacts, like the next two */
	bool jit_hides_functions;
	bool spill_hides_functions;

	bool has_waits; /* its waits are known, even if there were none */
	int wait_count;
	LineWait *waits; /* longest first; their sum is at most self_us */
} ViewLine;

/* Returns a line's self time without its waits. */
static inline int64
RunningUs(const ViewLine *line)
{
	int64 us = line->self_us;

	for (int i = 0; i < line->wait_count; i++)
		us -= line->waits[i].us;
	return us;
}

typedef struct View
{
	Summary summary;
	ViewLine *lines; /* each line is directly followed by its descendants */
	int32 count;
	int32 innermost; /* the line of summary.active, the row that is running or that failed; or NO_LINE */
} View;

/*
 * Builds a view in the current memory context. The record is not changed, but must outlast the view, which points to
 * its labels. If "checks_rights" is false, no row is hidden.
 */
extern View *BuildView(const Record *record, bool checks_rights);

/* Returns an array that has, for each line, the sum of share_us over the line and all its descendants. */
extern double *SumShares(const View *view);

/* Adds time to one of a line's waits, and keeps the waits sorted. */
extern void AddLineWait(ViewLine *line, uint32 event, int64 us);

extern const char *KindName(RowKind kind);

static inline int64
ElapsedUs(const View *view)
{
	return view->lines[0].total_us;
}

static inline double
PercentOfAll(const View *view, const ViewLine *line)
{
	return ElapsedUs(view) > 0 ? 100.0 * line->share_us / (double) ElapsedUs(view) : 0;
}

static inline double
Milliseconds(int64 us)
{
	return (double) us / 1000;
}

#endif
