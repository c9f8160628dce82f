/*
 * slot.h
 *	  The layout of the shared memory in which a backend shows its record.
 *
 *	  | Slot | items, by rising number; guests -->  free  <-- their waits and text |
 *
 * Only its process writes to a slot, and nobody locks it. The change counter is
 * odd during a change, and a copy is good if it was even and the same before and
 * after. Outside the counter, the writer stores single words that are valid with
 * any contents: an item's caller, and "is_open" when it closes.
 */
#ifndef TSC_PROFILE_SLOT_H
#define TSC_PROFILE_SLOT_H

#include "profile/record.h"
#include "sampler/sampler.h"
#include "shmem.h"

#define WATCH_MEMORY_SETTING "pg_tsc_instr.watch_memory"

typedef struct PublishedRun
{
	int32 statement; /* or NO_ROW */
	uint32 run;
	uint32 workers; /* that have taken a slot for it */
} PublishedRun;

typedef struct SlotWait
{
	uint32 event;
	int64 ns;
} SlotWait;

/* A row. Its parent and its caller are numbers in the record. */
typedef struct SlotItem
{
	RowFacts facts;
	int64 self_ns;
	int64 workers_ns;
	int64 loops;
	int64 rows;
	int64 seen_ns;
	double variance;
	double planned_rows;
	int32 processes;
	int32 number;
	uint32 label;		/* an offset into the slot, as are the next three */
	uint32 remark;		/* 0 if there is none */
	uint32 diagnostics; /* likewise; not aligned */
	uint32 waits;		/* not aligned */
	int32 wait_count;
} SlotItem;

/* One execution of a parallel plan. */
typedef struct ParallelRun
{
	int32 leader;  /* a slot's number */
	uint32 number; /* counts on through all owners of that slot; 0 is no run */
} ParallelRun;

typedef struct ProfileSlot
{
	ChangeCounter changes;
	volatile bool is_open;

	/* The owner. */
	int pid;
	Oid session_role;
	Oid database;
	int encoding;

	/* The statement. Its elapsed time is as of shown_ns, on the system clock. */
	Summary summary;
	int64 shown_ns;
	CpuReading cpu; /* when it was opened; none if the sampler takes one */

	PublishedRun parallel_run; /* a leader's. Workers add to its count, and write nothing else here */
	uint32 last_run;
	ParallelRun works_for; /* a worker's. It stays when the worker has gone, as do the items */

	int32 row_count; /* in the record; those beyond item_count are left out */
	int64 left_out_ns;
	int32 item_count;
	int32 sorted_count; /* the items beyond are guests: left-out rows that lead to the newest call */
	uint32 free_end;
	SlotItem items[FLEXIBLE_ARRAY_MEMBER];
} ProfileSlot;

/* For _PG_init, while preloading. */
extern void RequestProfileSlots(void);

extern uint32 SlotSize(void);
extern ProfileSlot *GetProfileSlot(int number);
extern ProfileSlot *GetMyProfileSlot(void);

static inline bool
HasProfileSlots(void)
{
	return SharedElementCount() > 0;
}

/* Adds a process's share of CPU time, from a reading until now. */
static inline void
AddCpuTimeSince(Summary *summary, CpuReading from, const Mailbox *mailbox)
{
	CpuReading to = from.cpu_ns > 0 ? TakeCpuReading(mailbox) : from;

	if (to.cpu_ns < from.cpu_ns)
		return;
	summary->cpu_ns += Min(to.cpu_ns - from.cpu_ns, to.read_ns - from.read_ns);
	summary->cpu_span_ns += to.read_ns - from.read_ns;
}

/*
 * Shows the open record in this backend's slot. Without shared memory, none of it does anything.
 *
 * Only RefreshSlot allocates or can fail. A row must be fully described, with its
 * role, before any of these is called.
 */

/*
 * OpenSlot makes the record visible as running. That takes constant time if the
 * slot still holds it and it has hardly run since, and otherwise time in proportion
 * to the slot. Returns false if rows are missing whose time a refresh should rank.
 */
extern bool OpenSlot(Record *record, CpuReading cpu);
extern void CloseSlot(void);
extern bool SlotIsOpen(void);

/* While the open record has this many rows, nothing is missing from the slot. */
extern int32 complete_count __attribute__((visibility("hidden")));
extern void ShowRowSlowly(Record *record, Row *row);
extern void ShowCaller(const Row *row);

/* Adds the new rows as far as they fit, and in any case this one, which is about to run. */
static inline void
ShowRow(Record *record, Row *row)
{
	if (unlikely(record->count != complete_count))
		ShowRowSlowly(record, row);
}

/* Replaces the slot's contents. Keeps the active row's callers and the costliest others, and leaves room for new ones.
 */
extern void RefreshSlot(Record *record, int32 active);

/* A leader says which statement runs a parallel plan, until it restores what it said before. */
extern PublishedRun PublishParallelRun(int32 statement);
extern void RestoreParallelRun(PublishedRun earlier);

/* A worker asks whether to keep a record. */
extern bool LeaderIsPublished(void);

/*
 * Reading another process's slot.
 */

/* A slot, and what its process was doing, at one moment. */
typedef struct SlotSnapshot
{
	ProfileSlot *slot; /* a private copy */
	int number;
	Position position;
	Sample samples[MAILBOX_SAMPLES]; /* that it has not collected yet */
	CpuReading cpu;
	int64 taken_ns;	   /* system clock */
	uint32 wait_event; /* 0 unless it is open and waiting */

	/* Set by RebuildRecord: the row for the slot's announced statement, or NO_ROW. */
	int32 parallel_statement;
} SlotSnapshot;

/* Returns false if the slot kept changing. */
extern bool TakeSlotSnapshot(int number, SlotSnapshot *snapshot);

/* Brings an open slot's times up to the moment of the snapshot. The slot must have an item. */
extern Record *RebuildRecord(SlotSnapshot *snapshot);

/*
 * Adding the progress of parallel workers to a watcher's copy of their leader's record.
 */

/* "statement" is the row that runs the plan, and so many workers have begun. Returns whether a worker is waiting for
 * a lock. */
extern bool MergeWorkers(Record *record, int32 statement, ParallelRun run, uint32 workers);

#endif
