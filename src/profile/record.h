/*
 * record.h
 *	  A statement's record: one flat array of entries, which name each other by index.
 *
 * It holds self times and counts, and no pointer into a plan or a catalog. So it
 * outlives a failure, and means the same in another process. Totals, shares and
 * notes are for readers to compute.
 */
#ifndef TSC_RECORD_H
#define TSC_RECORD_H

#include "datatype/timestamp.h"

/* Past any of these limits, time goes to the one overflow entry. */
#define MAX_ENTRIES 50000
#define MAX_DEPTH 256
#define MAX_TEXT_BYTES (16 * 1024 * 1024)

/* A longer statement's text is cut. */
#define MAX_LABEL_BYTES (1024 * 1024)

/* The time before our first hook. */
#define PARSING_LABEL "Parsing and locks"

#define TOP_ENTRY 0
#define NO_ENTRY (-1)

typedef enum EntryKind
{
	ENTRY_STATEMENT,
	ENTRY_PLANNING,
	ENTRY_NODE,
	ENTRY_TRIGGER, /* every trigger of a written table has one, whether it fired or not */
	ENTRY_JIT,
	ENTRY_OTHER,
} EntryKind;

typedef struct Entry
{
	/* The description. */
	uint64 key;	  /* tells it from its siblings */
	int32 parent; /* a lower index; NO_ENTRY for the top */
	int32 caller; /* the parent, but for a subplan the node that pulled it last */
	uint8 kind;
	bool unsampled; /* no tick sees its waits, as in a utility statement */
	uint16 depth;
	Oid role; /* whom a statement ran as */
	Oid relation;
	uint32 label;  /* an offset into the record's text */
	uint32 remark; /* likewise: "CTE c", "SubPlan 1" or, at offset 0, "" */

	/* The measures, summed over loops and executions. */
	int32 processes;  /* the most that ran it at once; 0 unless workers did */
	int64 self_ns;	  /* in this process */
	int64 workers_ns; /* self time in parallel workers */
	double variance;  /* of the sum of those two, in ns squared; 0 if they are exact */
	int64 loops;
	int64 rows;
	double planned_rows; /* over all loops, or over one if there was none */
	int32 first_wait;	 /* NO_ENTRY ends the list */

	int32 next_in_bucket;
	int32 shown_at;		   /* where slot.c put it */
	bool active_in_worker; /* set by a watcher: it is a parallel worker's innermost call */
} Entry;

/* Sampled, so an entry's waits may exceed its self time. Readers scale them down. */
typedef struct Wait
{
	uint32 event; /* a wait_event_info */
	int32 next;
	int64 ns;
} Wait;

typedef enum Outcome
{
	OUTCOME_RUNNING,
	OUTCOME_SUSPENDED, /* a cursor or a portal with rows to come */
	OUTCOME_FINISHED,
	OUTCOME_FAILED,		/* see sqlstate; a cancel and a timeout are ERRCODE_QUERY_CANCELED */
	OUTCOME_TERMINATED, /* the process exited */
} Outcome;

/* What is known of the statement as a whole. It is copied to shared memory as it is. */
typedef struct Summary
{
	TimestampTz began;
	int64 elapsed_ns; /* without idle time. What no entry has of it is the top's own, or if running, the active one's */
	int64 cpu_ns;	  /* in this process, during cpu_span_ns of the elapsed time */
	int64 cpu_span_ns;
	int32 active; /* the innermost call, now or at the failure; its callers are in progress too. Or NO_ENTRY */
	Outcome outcome;
	int sqlstate;
	bool has_waits;		  /* ticks sampled them */
	bool reached_foreign; /* which is why they did not */
	bool has_several_roles;
	bool spoiled; /* the cycle counter misbehaved, so nodes' times are unreliable */
} Summary;

typedef struct Record
{
	Summary summary;
	Entry *entries;
	int32 count;
	int32 overflow; /* the entry for what is past the limits, or NO_ENTRY */
	Wait *waits;
	char *text; /* strings, each with its terminator */

	/* For record.c alone. */
	int32 capacity;
	int32 *buckets;
	int32 wait_count;
	int32 wait_capacity;
	uint32 text_used;
	uint32 text_capacity;

	/* For the record's owner. */
	uint64 serial;	  /* never repeats in a process */
	int64 resumed_ns; /* when its clock last started, on the system clock */
	int references;
	bool ran_plan;	/* or is a DO or a CALL */
	bool is_reader; /* it called a function that reads profiles */
	bool has_ended; /* so it has had its chance of the log */
	struct Record *next_to_log;
} Record;

/* A record starts empty; the first entry added, with parent NO_ENTRY, is its top. */
extern Record *CreateRecord(MemoryContext context);
extern void ClearRecord(Record *record);
extern void FreeRecord(Record *record);

/* Past the limits, AddEntry returns the overflow entry, and FindEntry does so for that entry's children. */
extern int32 FindEntry(const Record *record, int32 parent, uint64 key);
extern int32 FindEntryOfRole(const Record *record, int32 parent, uint64 *key, EntryKind kind, Oid role);
extern int32 AddEntry(Record *record, int32 parent, uint64 key, EntryKind kind, const char *label, int length);
extern int32 EnsureEntry(Record *record, int32 parent, EntryKind kind, const char *label);
extern void SetRemark(Record *record, int32 entry, const char *remark);

/* AddWait never allocates. ReserveWaits makes room for at least RESERVED_WAITS new ones. */
#define RESERVED_WAITS 64
extern void ReserveWaits(Record *record);
extern void AddWait(Record *record, int32 entry, uint32 event, int64 ns);

static inline uint64
MixKey(uint64 key, uint64 value)
{
	key = (key ^ value) * UINT64CONST(0x9E3779B97F4A7C15);
	return key ^ (key >> 29);
}

#endif
