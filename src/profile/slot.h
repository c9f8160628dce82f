/*
 * slot.h
 *	  How a backend publishes the profile of its running statement, and how another backend reads it.
 *
 * A running statement's profile is a "record", a tree of "rows" in the backend's private memory (see record.h). Other
 * backends must be able to read it without interrupting that backend or making it wait. So each process has a slot of
 * fixed size in shared memory, to which it copies its record. The copy of a row is called an item:
 *
 *	  | ProfileSlot | regular items | temporary items | --> free <-- | the items' text, diagnostics and waits |
 *
 * Normally every row has a regular item. Temporary ones are only for a record that does not fit; see below.
 *
 * The backend adds an item before a new row first runs. It "refreshes" the slot, by copying all times anew, once in 1
 * to 100 ms, but can do so only when some call begins or returns. A reader makes up for the time since the last refresh
 * from two other things in shared memory: the backend's "position", which names the row and the plan node that are
 * executing, and its "mailbox", where the sampler leaves the wait events that it finds. For example:
 *
 *	  time  backend                              reader
 *	   0 s  OpenSlot, PublishRow
 *	   2 s  RefreshSlot: the scan has taken 2 s
 *	        the scan starts to wait for a lock
 *	   9 s                                       TakeSlotSnapshot copies the slot, the position and the mailbox
 *	                                             RebuildRecord gives the scan 2 + 7 s, of which 7 s are the lock wait
 *	  10 s  CloseSlot
 *
 * If a record does not fit, a refresh keeps the calls in progress and the rows that took the most time, and leaves the
 * others out. These "regular" items are sorted by row number. When a row that was left out is about to run, it is
 * appended as a "temporary" item, with any missing ancestors, so that a reader can still name what is running. Each
 * change of the items drops the temporary ones, and adds again those that are still needed for that.
 *
 * Nobody locks a slot. Its process makes changes under a ChangeCounter (see shmem.h), and a reader copies the slot
 * until it gets a copy during which nothing changed. Three writes bypass the counter, because each is a single word
 * whose old and new values are both valid: the process changes an item's caller, the process clears is_open, and a
 * parallel worker increments parallel_run.workers in its leader's slot. That increment is the only write by another
 * process.
 */
#ifndef TSC_PROFILE_SLOT_H
#define TSC_PROFILE_SLOT_H

#include "profile/record.h"
#include "shmem.h"

/* The setting for the size of each slot. */
#define WATCH_MEMORY_SETTING "pg_tsc_instr.watch_memory"

/* In a leader's slot: the execution of a parallel plan that is in progress. */
typedef struct PublishedRun
{
	int32 statement; /* the row of the statement that runs the plan; NO_ROW if there is none */
	uint32 run;		 /* the same as ParallelRun.number in the workers' slots */
	uint32 workers;	 /* how many workers have begun to publish their part of this run */
} PublishedRun;

/* The copy of a Wait. */
typedef struct SlotWait
{
	uint32 event;
	int64 ns;
} SlotWait;

/* The copy of a Row. facts.parent and facts.caller are row numbers in the backend's record, not indexes of items. */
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
	int32 number; /* the row's own number in the backend's record */

	/* The next four are offsets from the start of the slot. The data there is not aligned, so read it with memcpy. */
	uint32 label;		/* a string in the slot's encoding */
	uint32 remark;		/* another string; 0 if there is none */
	uint32 diagnostics; /* a Diagnostics; 0 if there is none */
	uint32 waits;		/* an array of wait_count SlotWaits */
	int32 wait_count;
} SlotItem;

/* Identifies one execution of a parallel plan among all on the server. */
typedef struct ParallelRun
{
	int32 leader;  /* the number of the leader's slot */
	uint32 number; /* from last_run in that slot; 0 means no run */
} ParallelRun;

typedef struct ProfileSlot
{
	ChangeCounter changes;
	volatile bool is_open; /* the record is being timed now; otherwise the contents are left from earlier */

	/* The process that writes the slot. */
	int pid;
	Oid session_role;
	Oid database;
	int encoding;

	/* The statement. */
	Summary summary;
	int64 published_ns; /* the moment up to which summary.elapsed_ns counts, on the system clock */
	CpuReading cpu;		/* the CPU time when the slot was opened; zero if the sampler takes that reading instead */

	/* Parallel query. */
	PublishedRun parallel_run; /* in a leader */
	uint32 last_run;		   /* in a leader: the latest run's number, which the slot's next process continues from */
	ParallelRun works_for;	   /* in a worker; this and the items remain after the worker has exited */

	int32 row_count;	/* the number of rows in the record, including those that have no item */
	int64 left_out_ns;	/* the self time of the rows that the last refresh left out */
	int32 item_count;	/* the number of regular and temporary items */
	int32 sorted_count; /* the number of regular items */
	uint32 free_end;	/* the offset at which the free space ends */
	SlotItem items[FLEXIBLE_ARRAY_MEMBER];
} ProfileSlot;

/*
 * publish.c: the array of slots, and copying the open record to this process's slot.
 */

/* Defines WATCH_MEMORY_SETTING and requests the shared memory. For _PG_init, while preloading. */
extern void RequestProfileSlots(void);

/* Returns the size of each slot in bytes. */
extern uint32 SlotSize(void);

/* Returns the slot of the PGPROC with this index. HasProfileSlots must be true. */
extern ProfileSlot *GetProfileSlot(int number);

/* Returns NULL if this process has no slot; see GetMySharedElement. */
extern ProfileSlot *GetMyProfileSlot(void);

/* There are slots only if the library was preloaded. */
static inline bool
HasProfileSlots(void)
{
	return SharedElementCount() > 0;
}

/*
 * Adds to a summary the CPU time that a mailbox's process has used since the reading "from", and the length of that
 * span. Adds nothing if either reading is missing.
 */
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
 * In a process without a slot, the remaining functions of publish.c publish nothing, and RefreshSlot must not be
 * called. Only RefreshSlot allocates memory or can fail. Readers may see a row as soon as any of these functions is
 * called, so every row must be fully described by then, including its role.
 */

/*
 * Publishes the record as running. That takes constant time if the slot still holds the record and the record has
 * hardly run since it was copied. Otherwise the time is at worst proportional to the size of the slot. Returns false if
 * the record does not fit and the slot is out of date. RefreshSlot should then be called soon, to choose the rows to
 * keep.
 */
extern bool OpenSlot(Record *record, CpuReading cpu);

/* Marks the slot as not running. Its contents stay. */
extern void CloseSlot(void);
extern bool SlotIsOpen(void);

/*
 * These two are only for PublishRow. complete_count is the record's number of rows when items were last added, or -1 if
 * some of those rows got no regular item.
 */
extern int32 complete_count __attribute__((visibility("hidden")));
extern void PublishMissingRows(Record *record, Row *row);

/*
 * Call this before "row" runs. Publishes the record's new rows as far as they fit. If "row" is not among those that
 * fit, it gets a temporary item, unless even the space reserved for those is too small.
 */
static inline void
PublishRow(Record *record, Row *row)
{
	if (unlikely(record->count != complete_count))
		PublishMissingRows(record, row);
}

/* Copies row->facts.caller to the row's item, if the row has one. */
extern void PublishCaller(const Row *row);

/*
 * Replaces the contents of the open slot with the record's current figures. If not all rows fit, prefers the row
 * "active", which is running now, and its callers, and then the rows with the most time. Leaves room for rows that are
 * added later.
 */
extern void RefreshSlot(Record *record, int32 active);

/*
 * A leader calls PublishParallelRun before it launches workers, with the row of the statement whose plan they will run,
 * or NO_ROW if that is not profiled. Afterwards, even after an error, it passes the result to RestoreParallelRun.
 */
extern PublishedRun PublishParallelRun(int32 statement);
extern void RestoreParallelRun(PublishedRun earlier);

/* In a parallel worker: has the leader published the run? If not, nobody could read a record of this worker's. */
extern bool LeaderIsPublished(void);

/*
 * snapshot.c: reading another process's slot.
 */

/* A copy of a slot, and what the slot's process was doing at that moment. */
typedef struct SlotSnapshot
{
	ProfileSlot *slot;				 /* a palloc'd copy */
	int number;						 /* of the slot and its PGPROC */
	Position position;				 /* only the row, the node and the published Instrumentation are copied */
	Sample samples[MAILBOX_SAMPLES]; /* the samples that the process has not yet collected from its mailbox */
	CpuReading cpu;					 /* the reading from which to count the process's CPU time */
	int64 taken_ns;					 /* when the snapshot was taken, on the system clock */
	uint32 wait_event;				 /* 0 unless the slot is open and the process is waiting */

	/* Set by RebuildRecord: the number in the rebuilt record of the row slot->parallel_run.statement, or NO_ROW. */
	int32 parallel_statement;
} SlotSnapshot;

/* Returns false if the slot kept changing. snapshot->slot is allocated in either case. Checks no rights. */
extern bool TakeSlotSnapshot(int number, SlotSnapshot *snapshot);

/*
 * Makes a record from a snapshot, in the current memory context. If the slot was open, the times are brought up to the
 * moment of the snapshot. The slot must have at least one item.
 */
extern Record *RebuildRecord(SlotSnapshot *snapshot);

/*
 * merge_workers.c: adding the progress of parallel workers to a reader's copy of their leader's record.
 */

/*
 * Adds the rows of the workers of "run" to a rebuilt record. "statement" is the row that runs the plan, and "workers"
 * is PublishedRun.workers from the leader's slot. Returns true if some worker is waiting for a lock.
 */
extern bool MergeWorkers(Record *record, int32 statement, ParallelRun run, uint32 workers);

#endif
