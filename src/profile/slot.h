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
#ifndef TSC_SLOT_H
#define TSC_SLOT_H

#include "profile/record.h"
#include "sampler/request.h"
#include "shmem.h"

#define WATCH_MEMORY_SETTING "pg_tsc_instr.watch_memory"

typedef struct Announcement
{
	int32 statement; /* or NO_ROW */
	uint32 run;
	uint32 workers; /* that have taken a slot for it */
} Announcement;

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
	uint32 label;  /* an offset into the slot, as are the next three */
	uint32 remark; /* 0 if there is none */
	uint32 causes; /* likewise; not aligned */
	uint32 waits;  /* not aligned */
	int32 wait_count;
} SlotItem;

/* One execution of a parallel plan. */
typedef struct ParallelRun
{
	int32 leader;  /* a slot's number */
	uint32 number; /* counts on through all owners of that slot; 0 is no run */
} ParallelRun;

typedef struct Slot
{
	volatile uint32 changes;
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

	Announcement announced; /* a leader's. Workers add to its count, and write nothing else here */
	uint32 last_run;
	ParallelRun works_for; /* a worker's. It stays when the worker has gone, as do the items */

	int32 row_count; /* in the record; those beyond item_count are left out */
	int64 left_out_ns;
	int32 item_count;
	int32 sorted_count; /* the items beyond are guests: left-out rows that lead to the newest call */
	uint32 free_end;
	SlotItem items[FLEXIBLE_ARRAY_MEMBER];
} Slot;

/* For _PG_init, while preloading. */
extern void RequestSlots(void);

extern uint32 SlotSize(void);
extern Slot *GetSlot(int number);
extern Slot *GetMySlot(void);

static inline bool
ServerCanBeWatched(void)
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

#endif
