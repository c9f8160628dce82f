/*
 * record.h
 *	  A statement's record: a tree of rows, each with its tally.
 *
 * It holds self times and counts, and no pointer into a plan or a catalog that a
 * reader follows. So it outlives a failure. Totals, shares and notes are for
 * readers to compute.
 */
#ifndef TSC_PROFILE_RECORD_H
#define TSC_PROFILE_RECORD_H

#include "datatype/timestamp.h"
#include "utils/wait_event.h"

#include "statement/plan.h"
#include "timing/state.h"
#include "sampler/sampler.h"

/* Past any of these limits, time goes to the one overflow row. */
#define MAX_ROWS 50000
#define MAX_DEPTH 256
#define MAX_TEXT_BYTES (16 * 1024 * 1024)

#define TOP_ROW 0
#define FIRST_ROWS 8

/* The history's file has these numbers. */
typedef enum RowKind
{
	ROW_STATEMENT,
	ROW_PLANNING,
	ROW_NODE,
	ROW_TRIGGER,
	ROW_JIT,
	ROW_FUNCTION,
	ROW_LINE,
	ROW_OTHER,
	ROW_PLAN,	 /* only in the history, as is the next */
	ROW_BLOCKER, /* the holder of a lock that the row above waited for */
	ROW_KINDS
} RowKind;

/* What a row is. It means the same in another process. */
typedef struct RowFacts
{
	uint64 key;	  /* tells it from its siblings */
	int32 parent; /* a lower number; NO_ROW for the top */
	int32 caller; /* the parent, but for a subplan the node that pulled it last */
	int32 node;	  /* a plan_node_id, or NO_NODE */
	Oid role;	  /* whom a statement or a function ran as */
	Oid relation;
	uint8 kind : 4;		   /* a RowKind */
	uint8 node_class : 4;  /* a NodeClass */
	bool is_optional : 1;  /* shown only if it ran */
	bool may_be_cut : 1;   /* its caller may stop before its last row */
	bool reads_all : 1;	   /* it reads its children to their ends, however few rows are asked of it */
	bool is_partition : 1; /* its remark is the name of its table */
	bool is_pinned : 1;	   /* shown however little time it took */
	bool lacks_waits : 1;
	uint16 depth;
} RowFacts;

/* A line's key has its number in the upper half. */
#define LINE_NUMBER_SHIFT 32

/* Of the looks that found a row, those that found it in this wait. */
typedef struct Wait
{
	struct Wait *next;
	uint32 event; /* a wait_event_info */
	int64 ns;
} Wait;

typedef struct Row
{
	CallStats stats; /* first, so that a tally without a stand-in leads to its row */
	RowFacts facts;
	Label *label;
	Label *remark;	  /* "CTE c", "SubPlan 1" or NULL */
	double plan_rows; /* of one loop */
	int64 seen_ns;	  /* what all looks that found it stand for */
	Wait *waits;
	struct Row *next_in_bucket;
	union
	{
		struct LineSlots *lines; /* a PL/pgSQL function's */
		uint64 static_key;		 /* a line's: that of the statement which stands in the function's source, or 0 */
	};
	int32 shown_at; /* where publish.c put it */
	bool is_sql_function;
	bool active_in_worker; /* set by a watcher: it is a parallel worker's innermost call */
} Row;

typedef enum Outcome
{
	OUTCOME_RUNNING,
	OUTCOME_SUSPENDED, /* a cursor or a portal with rows to come */
	OUTCOME_FINISHED,
	OUTCOME_FAILED,		/* see sqlstate; a cancel and a timeout are ERRCODE_QUERY_CANCELED */
	OUTCOME_TERMINATED, /* the process exited */
	OUTCOME_SUMMED,		/* any number of executions, from the history */
} Outcome;

/* What is known of the statement as a whole. It is copied to shared memory as it is. */
typedef struct Summary
{
	TimestampTz began;
	int64 elapsed_ns; /* without idle time. Readers scale the self times to it */
	int64 cpu_ns;	  /* in this process, during cpu_span_ns of the elapsed time */
	int64 cpu_span_ns;
	int64 locked_ns; /* outside that span, in lock waits that no sample saw */
	int64 query_id;	 /* core's, or 0 */
	int32 active;	 /* the innermost call, now or at the failure; its callers are in progress too. Or NO_ROW */
	Outcome outcome;
	int sqlstate;
	bool wants_waits;	/* as its mode samples */
	bool lacks_sampler; /* for some of its time, so no waits are shown */
	bool was_sampled;
	bool is_from_samples; /* alone, so it has no rows or loops. The history puts its calls in their place */
	bool has_missed;	  /* some time in which it ran, so the looks are right only about the length of waits */
	bool has_several_roles;
	bool is_unreliable; /* the cycle counter misbehaved, so its times are unreliable */
} Summary;

typedef struct Record
{
	Summary summary;
	Row **rows; /* a row never moves */
	int32 count;
	Row *overflow; /* the row for what is past the limits, or NULL */

	/* For the record's owner. */
	uint64 serial; /* never repeats in a process */
	int references;
	TimestampTz message; /* the client's, in which it was last open */
	bool is_copy_from;
	bool ran_plan;		 /* of its own, or is a DO, a CALL or a COPY; so it may become the last profile */
	bool reads_profiles; /* it called a function that reads profiles */
	bool has_ended;		 /* so it has had its chance of the log */
	struct Record *next_to_log;

	/* For record.c alone. */
	MemoryContext context; /* of all but the record itself */
	int32 capacity;
	Row **buckets;
	int64 text_bytes; /* and those of its functions' line slots */
	Row *first_buckets[FIRST_ROWS];
	Row *first_pointers[FIRST_ROWS];
	Row first_rows[FIRST_ROWS];
} Record;

/* A record starts empty; the first row added, without a parent, is its top. */
extern Record *CreateRecord(MemoryContext parent);
extern void ClearRecord(Record *record);
extern void FreeRecord(Record *record);

/* Past the limits, AddRow returns the overflow row, and FindRow does so for that row's children. */
extern Row *FindRow(const Record *record, const Row *parent, uint64 key);
extern Row *FindRowOfRole(const Record *record, const Row *parent, uint64 *key, RowKind kind, Oid role);
extern Row *AddRow(Record *record, const Row *parent, uint64 key, RowKind kind, Label *label);
extern Row *EnsureRow(Record *record, const Row *parent, RowKind kind, Label *constant_label);
extern Row *EnsureRowOfRole(Record *record, const Row *parent, uint64 key, RowKind kind, Oid role, const char *name);
extern void SetRemark(Record *record, Row *row, Label *remark);

/* Makes what another record holds part of this one's statement. */
extern void AppendRecord(Record *record, const Record *other);

/* Takes 0 for a look that found no wait. Cannot fail. */
extern void AddSampledWait(Record *record, Row *row, uint32 event, int64 ns);

/* For time outside any frame. */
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

/* Before a loop has ended, the plan's figure is that of one. */
static inline double
PlannedRows(const Row *row)
{
	return row->stats.planned_rows > 0 ? row->stats.planned_rows : row->plan_rows;
}

/*
 * A record as lines in tree order, with totals that add up. Every way of showing a profile starts here.
 */

#define NO_LINE (-1)

/* A count that means nothing for its kind of line. */
#define NO_COUNT (-1)

#define HIDDEN_LABEL "<insufficient privilege>"

typedef struct LineWait
{
	uint32 event;
	int64 us;
} LineWait;

typedef struct ViewLine
{
	int32 parent; /* an earlier line; NO_LINE for the top */
	uint64 key;	  /* its row's */
	int depth;
	RowKind kind;
	NodeClass node_class;
	const char *label;
	const char *remark;
	Oid relation;
	Oid hidden_role; /* if valid, the line stands for all that ran here as this role */

	int64 self_us;
	int64 total_us;
	double share_us; /* of the elapsed time; the self time, but in a parallel plan */
	int64 error_us;
	int64 loops;
	int64 rows;
	int64 planned_rows;
	int32 processes;
	Diagnostics diagnostics;
	const char *table; /* of which it reads a partition, or NULL */
	bool was_cut;	   /* its caller may have stopped before its last row */
	bool cuts;		   /* and so may it, with its children */
	bool is_parallel;  /* its times include those of workers */
	bool is_active;
	bool is_pinned;

	bool has_waits;
	int wait_count;
	LineWait *waits; /* longest first; together at most self_us */
} ViewLine;

typedef struct View
{
	Summary summary;
	ViewLine *lines;
	int32 count;
	int32 innermost; /* of the active lines, or NO_LINE */
} View;

/*
 * The reader's rights, in rights.c. MaySeeRole is the one test of them, for profiles and
 * the history alike: may the current user see what ran as this role?
 */
extern bool MaySeeRole(Oid role);
extern bool MaySeeAllRoles(void);

/* Applies that test to a tree of "count" rows. The result is one allocation. */
typedef struct Visibility Visibility;
extern Visibility *BeginVisibility(uint32 count);

/*
 * Call this for rows 0, 1, 2 and so on, where each comes after its parent. "role" is
 * InvalidOid for a row that has the rights of its parent. Returns the row that shows this
 * row's time: itself, or a hidden row that stands for it. Hidden siblings with the same
 * "group" are shown as the first of them, so that not even their number is given away.
 */
extern int32 DecideVisibility(Visibility *visibility, int32 parent, Oid role, uint32 group);
extern bool IsHiddenRow(const Visibility *visibility, int32 row);

/* Changes nothing, and points into the record's labels. Without "checks_rights", nothing is hidden. */
extern View *BuildView(const Record *record, bool checks_rights);

/* Returns each line's share of the elapsed time, with the lines below it. */
extern double *SumShares(const View *view);

/* Keeps the line's waits in order. */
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
