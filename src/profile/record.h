/*
 * record.h
 *	  A statement's record: a tree of rows, each with its tally.
 *
 * It holds self times and counts, and no pointer into a plan or a catalog that a
 * reader follows. So it outlives a failure. Totals, shares and notes are for
 * readers to compute.
 */
#ifndef TSC_RECORD_H
#define TSC_RECORD_H

#include "datatype/timestamp.h"
#include "utils/wait_event.h"

#include "profile/label.h"
#include "timing/tally.h"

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
	ROW_PLAN, /* only in the history */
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
	uint8 kind;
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

/* A wait that no sample saw, so that its kind of lock is unknown. */
#define SOME_LOCK_WAIT (PG_WAIT_LOCK | 0xFFFF)

/* Of the looks that found a row, those that found it in this wait. */
typedef struct Wait
{
	struct Wait *next;
	uint32 event; /* a wait_event_info */
	int64 ns;
} Wait;

typedef struct Row
{
	Tally tally; /* first, so that a tally without a stand-in leads to its row */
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
	bool is_spoiled; /* the cycle counter misbehaved, so its times are unreliable */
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
	bool is_clients;	 /* a client's statement, until that returns */
	bool is_copy_from;
	bool ran_plan;	/* of its own, or is a DO, a CALL or a COPY; so it may become the last profile */
	bool is_reader; /* it called a function that reads profiles */
	bool has_ended; /* so it has had its chance of the log */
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
extern void AddLook(Record *record, Row *row, uint32 event, int64 ns);

/* For time outside any frame. */
static inline void
AddTime(Record *record, Row *row, int64 ns)
{
	row->tally.self_ns += ns;
	record->summary.elapsed_ns += ns;
}

static inline int32
RowNumber(const Row *row)
{
	return row ? row->tally.row : NO_ROW;
}

/* Before a loop has ended, the plan's figure is that of one. */
static inline double
PlannedRows(const Row *row)
{
	return row->tally.planned_rows > 0 ? row->tally.planned_rows : row->plan_rows;
}

static inline uint64
MixKey(uint64 key, uint64 value)
{
	key = (key ^ value) * UINT64CONST(0x9E3779B97F4A7C15);
	return key ^ (key >> 29);
}

#endif
