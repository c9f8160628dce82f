/*
 * file.h
 *	  The history's file, which lets the store (store.h) outlast a restart or a crash.
 *
 * The minutes before a crash are those that a DBA needs most, so every step (the totals of ten seconds) must reach the
 * disk as soon as it closes. Writing the whole store that often would cost too much. The file is therefore a sequence
 * of records, each with a checksum, and a save appends only what is new or has changed:
 *
 *	  first save     totals, waits 2-5, nodes 2-9, step 0, nodes 10-11, step 1, step 2 (still open)
 *	  second save    totals, node 4 (has another query id), nodes 12-14, step 2, step 3 (still open)
 *
 * Loading replays the records, and stops at the first that is cut short or makes no sense. Records refer to nodes and
 * entries by their numbers in the store. A compaction or a reset changes those, so the next save then writes a new file
 * and renames it into place. docs/history-file.md has the format byte by byte.
 *
 *	  file_place.c     chooses the directory, and locks it against other servers
 *	  file_save.c      decides when to save, and writes on a thread of its own
 *	  file_load.c      reads the file at start-up, and sets a bad one aside
 *	  file_format.c    turns the store into records, and records into calls of file_restore.c
 *	  file_format1.c   makes the same calls for a file of release 1.2.0
 *	  file_restore.c   checks each part that was read, and adds it to the store
 *
 * A failure to read or write the file is logged, and raises no error.
 */
#ifndef TSC_HISTORY_FILE_H
#define TSC_HISTORY_FILE_H

#include "history/shared.h"

/* A file of any format begins with FILE_MAGIC and its terminator, and then the format's number in four bytes. */
#define FILE_MAGIC "TSCHIST"
#define FILE_HEADER_BYTES (sizeof(FILE_MAGIC) + 4)
#define FILE_FORMAT 2

/*
 * file_place.c
 */

typedef struct HistoryPlace
{
	const char *directory;
	const char *file;
	const char *new_file; /* a whole file is written under this name, and then renamed */
	const char *obstacle; /* a sentence on why pg_tsc_instr.history_directory is not used although it is set, or NULL */
} HistoryPlace;

extern HistoryPlace history_place;

/* For _PG_init, while preloading. Defines pg_tsc_instr.history_directory, and fills history_place. */
extern void ChooseHistoryPlace(bool has_history);

/* Logs history_place.obstacle, if there is one. */
extern void LogHistoryPlace(void);

/*
 * file_load.c
 */

/*
 * Loads the file, if there is one, into a store that has just been cleared. Returns the file's size if saves can append
 * to it. Returns 0 if it must be written anew, because it is missing, damaged, of another format or too large.
 */
extern Size LoadHistory(Store *store);

/*
 * file_save.c: all of these are for the history worker, and work on the shared store
 */

/*
 * Call this once the store is loaded, before anything is added to it. "file_size" is LoadHistory's result, or 0 if the
 * store is an earlier worker's.
 */
extern void StartSaving(Size file_size);

/* Begins a save if one is due, and cleans up after one that has ended. Never waits for the disk. */
extern void SaveIfDue(void);

/* Makes a save due, which removes the old file first. HistoryState.reset_state follows its progress. */
extern void SaveAfterReset(void);

/* Waits until the save that is under way, if any, has ended. */
extern void AwaitSave(void);

/* Saves all that the file lacks, and waits for that. */
extern void SaveNow(void);

/*
 * file_restore.c
 *
 * The rest of the history follows the store's numbers and offsets without checking them, so a file's contents are
 * checked here even if their checksum is right. Each Restore function returns false if what it is given is invalid or
 * there is no memory for it. It has then changed nothing, so the store is consistent wherever loading stops.
 */

typedef struct Restore
{
	Store store;
	bool is_private;	/* the file has outgrown the shared store, and "store" is a larger one in palloc'd memory */
	uint16 *depths;		/* by node; has room for store.room.nodes */
	int64 total_us;		/* the sum of all times, in either of the two sections that have times */
	int64 last_step_us; /* the last step's part of that */
} Restore;

/* Some neighboring cells of Store.losses that have the same value. */
typedef struct LossRun
{
	uint32 first;
	uint32 count;
	int32 until;
} LossRun;

/* "store" must have just been cleared. */
extern Restore BeginRestore(const Store *store);

/* RestoreHeader leaves StoreHeader.used as it is. */
extern bool RestoreHeader(Restore *restore, StoreHeader header);
extern bool RestoreLosses(Restore *restore, LossRun run);

/* These add the next wait or node. StackNode.label is ignored. */
extern bool RestoreWait(Restore *restore, const char *label);
extern bool RestoreNode(Restore *restore, StackNode node, NodeTexts texts);

/*
 * Adds the next step, or replaces the last. Step.first_entry is ignored, and Step.packed_ends count from the start of
 * "packed". The entries are those that are not packed.
 */
extern bool RestoreStep(
	Restore *restore, uint32 number, Step step, const uint8 *packed, const Entry *entries, uint32 count);

/* These append a slow call or a hold to its array. */
extern bool RestoreSlowCall(Restore *restore, SlowCall call);
extern bool RestoreHold(Restore *restore, LockHold hold);

/* These replace a node or an entry that the worker changed after it had been saved. */
extern bool RestoreChangedNode(Restore *restore, uint32 number, StackNode node);
extern bool RestoreChangedEntry(Restore *restore, uint32 number, Entry entry);

/* Leaves the result in the store that BeginRestore was given. Returns whether it had to be compacted to fit there. */
extern bool EndRestore(Restore *restore, Store *store);

/*
 * file_format.c and file_format1.c
 */

/* What the file has of the store, from which EncodeChanges works out what it lacks. */
typedef struct SavedState SavedState;

/* Returns the state of a file that has all of "store". It lasts as long as the process. */
extern SavedState *DescribeLoadedFile(const Store *store);

/* Appends the header of a new file to "out", and sets "saved" to the state of that file. */
extern void EncodeFileHeader(Bytes *out, SavedState *saved);

/* Appends records for all that the file lacks to "out", and updates "saved". The store must have a step. */
extern void EncodeChanges(Bytes *out, SavedState *saved, const Store *store);

/* Does the file lack any time or count, or more than "idle_steps" steps? */
extern bool HasUnsavedWork(const SavedState *saved, const Store *store, uint32 idle_steps);

/* Returns the number of a file's format, or 0 if the bytes do not begin as a history does. */
extern uint32 DecodeFileHeader(Bytes file);

/* These restore as much of a file as they can. They return NULL if that is all, or else a sentence on what is wrong. */
extern const char *DecodeRecords(Bytes file, Restore *restore);
extern const char *DecodeFormat1(Bytes file, Restore *restore);

extern uint32 ComputeChecksum(const void *data, Size size);

#endif
