/*
 * slot.h
 *	  This backend's slot of shared memory, where others read its running statement.
 */
#ifndef TSC_SLOT_H
#define TSC_SLOT_H

#include "profile/shared.h"

/*
 * The writer's side. All but OpenSlot need an open slot, allocate nothing, and
 * cannot fail.
 *
 * OpenSlot makes the record visible as running; summary.elapsed_ns is its time
 * as of "now_ns" on the system clock, and "cpu_ns" is this process's CPU clock
 * then, or 0 to have the first refresh read it. Returns NULL if there is no shared
 * memory. It takes constant time if the slot still holds this record and that has
 * hardly run since, and otherwise time in proportion to the slot. CloseSlot makes
 * it invisible. An entry must be fully described, with its role, before it is shown.
 */
extern Position *OpenSlot(Record *record, int64 now_ns, int64 cpu_ns);
extern void CloseSlot(void);

/* Adds the new entries as far as they fit, the summary's flags, and in any case this entry, which is about to run. */
extern void ShowEntry(Record *record, int32 entry);

/* Stores an entry's new caller. */
extern void ShowCaller(const Record *record, int32 entry);

/*
 * Replaces the slot's contents. "current" is a copy of the record's entries, to
 * which the calls in progress have been added. Keeps the active entry's callers
 * and the costliest others, and leaves room for new ones. May allocate, first.
 */
extern bool RefreshIsDue(void);
extern void RefreshSlot(Record *record, const Entry *current);

/* A leader says which statement entry runs a parallel plan, until it restores what it said before. A worker asks
 * whether to keep a record. */
extern Announcement AnnounceParallelRun(int32 statement);
extern void RestoreAnnouncement(Announcement earlier);
extern bool LeaderIsWatched(void);

#endif
