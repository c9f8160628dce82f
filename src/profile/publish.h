/*
 * publish.h
 *	  Shows the open record in this backend's slot. Without shared memory, none of it does anything.
 *
 * Only RefreshSlot allocates or can fail. A row must be fully described, with its
 * role, before any of these is called.
 */
#ifndef TSC_PUBLISH_H
#define TSC_PUBLISH_H

#include "profile/slot.h"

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
extern Announcement AnnounceParallelRun(int32 statement);
extern void RestoreAnnouncement(Announcement earlier);

/* A worker asks whether to keep a record. */
extern bool LeaderIsWatched(void);

#endif
