/*
 * shared.h
 *	  The layout of shared memory: one slot for each PGPROC that can run a statement.
 *
 *	  | Slot | items, by rising id; guests -->  free  <-- their waits and text |
 *
 * Only its process writes to a slot, and nobody locks it. The change counter is
 * odd during a change, and a copy is good if it was even and the same before and
 * after. Outside the counter, the writer stores single words that are valid with
 * any contents: the position, an item's caller, and "is_open" when it closes.
 */
#ifndef TSC_SHARED_H
#define TSC_SHARED_H

#include "storage/proc.h"

#include "profile/record.h"

#define WATCH_MEMORY_SETTING "pg_tsc_instr.watch_memory"

/* Words of the slot that are stored one by one, outside the change counter, even from a signal handler. */
typedef struct Position
{
	volatile int32 entry;		/* of the innermost call */
	volatile uint32 wait_event; /* what the last tick saw */
	volatile int64 wait_since;	/* system clock; every tick since has seen the same. Stored first */
} Position;

typedef struct Announcement
{
	int32 statement; /* or NO_ENTRY */
	uint32 run;
	uint32 workers; /* that have taken a slot for it */
} Announcement;

/* An entry whose label, remark and first_wait are offsets into the slot. Its parent and caller are ids. */
typedef struct SlotItem
{
	Entry entry;
	int32 id; /* its index in the record */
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
	Position position;
	volatile uint32 changes;
	volatile bool is_open;

	/* The owner. */
	int pid;
	Oid session_role;
	Oid database;
	int encoding;

	/* The statement. Its elapsed time is as of opened_ns, on the system clock. */
	Summary summary;
	int64 opened_ns;
	int64 cpu_ns; /* the owner's CPU clock at cpu_read_ns, or 0 */
	int64 cpu_read_ns;

	Announcement announced; /* a leader's. Workers add to its count, and write nothing else here */
	uint32 last_run;
	ParallelRun works_for; /* a worker's. It stays when the worker has gone, as do the items */

	int32 entry_count; /* in the record; those beyond item_count are left out */
	int64 left_out_ns;
	int32 item_count;
	int32 sorted_count; /* the items beyond are guests: left-out entries that lead to the newest call */
	uint32 free_end;
	SlotItem items[FLEXIBLE_ARRAY_MEMBER];
} Slot;

/* Called from _PG_init. Does nothing unless preloading. */
extern void RequestSlots(void);
extern bool ServerCanBeWatched(void);

/* The count is 0 without shared memory. */
extern int SlotCount(void);
extern uint32 SlotSize(void);
extern Slot *GetSlot(int number);

/* The slot with a process's number. Auxiliary processes have numbers beyond the count. */
static inline int
SlotNumberOf(const PGPROC *process)
{
	return (int) (process - ProcGlobal->allProcs);
}

#endif
