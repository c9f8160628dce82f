/*
 * file.c
 *	  Saves the history's store to a file, and loads it when the history worker starts.
 *
 * The file is a FileHeader followed by the store's block (see LayOutBlock in store.h), in the machine's byte order. It
 * is written under another name, synced and renamed, so a crash leaves the previous file intact.
 *
 * Loading checks every count, index and offset even if the checksum is right, because the rest of the history follows
 * them without checking.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "port/pg_crc32c.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "history/store.h"

/*
 * pg_basebackup and pg_rewind skip files whose names begin with "pgsql_tmp", so a standby does not inherit its
 * primary's history. Core deletes such files only from its own directories for temporary files, so this one survives a
 * restart.
 */
#define DIRECTORY "pg_stat"
#define HISTORY_FILE DIRECTORY "/pgsql_tmp.pg_tsc_instr.history"
#define NEW_FILE HISTORY_FILE ".new"
#define DAMAGED_FILE HISTORY_FILE ".damaged"

#define MAGIC "TSCHIST"
#define FORMAT_VERSION 2

/* A file is rejected if its entries add up to more than this, so that no arithmetic on their totals can overflow. */
#define MAX_TOTAL (PG_INT64_MAX / 4096)

typedef struct FileHeader
{
	char magic[8];
	uint32 version;
	pg_crc32c crc; /* of the block */
} FileHeader;

/* The save that is under way. The thread sets "error" and then is_done, and only reads the block. */
static struct
{
	MemoryContext context;
	StoreHeader *block; /* the copy that is being written, in "context"; NULL unless a save is under way */
	pthread_t thread;
	bool has_thread; /* false if no thread could be started, so that the worker wrote the file itself */
	bool is_done;
	int error; /* 0 or an errno */
} save;

static pg_crc32c
ComputeCrc(const void *block, Size size)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, block, size);
	FIN_CRC32C(crc);
	return crc;
}

/* Writes and syncs NEW_FILE. Returns 0 or an errno. */
static int
WriteNewFile(const StoreHeader *block)
{
	Size size = SizeOfBlock(block->used);
	FileHeader file_header = {MAGIC, FORMAT_VERSION, ComputeCrc(block, size)};
	FILE *file = fopen(NEW_FILE, "wb");
	int error = 0;

	if (file == NULL)
		return errno;
	if (fwrite(&file_header, sizeof(file_header), 1, file) != 1 || fwrite(block, size, 1, file) != 1 ||
		fflush(file) != 0 || (enableFsync && fsync(fileno(file)) != 0))
		error = errno;
	return fclose(file) != 0 && error == 0 ? errno : error;
}

/*
 * Writes the file and renames it into place. This runs on a thread of its own, so it must not call anything in
 * PostgreSQL that has state, such as palloc, ereport or durable_rename.
 */
static void *
RunSave(void *unused)
{
	int directory;

	save.error = WriteNewFile(save.block);
	if (save.error == 0 && rename(NEW_FILE, HISTORY_FILE) != 0)
		save.error = errno;
	if (save.error != 0)
		unlink(NEW_FILE);
	else if (enableFsync && (directory = open(DIRECTORY, O_RDONLY)) >= 0)
	{
		fsync(directory);
		close(directory);
	}
	STORE_RELEASE(save.is_done, true);
	return NULL;
}

void
BeginSaving(void)
{
	MemoryContext caller;

	if (save.context == NULL)
		save.context = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr save", ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(save.context);
	save.block = CopyStore(DT_NOBEGIN, DT_NOEND).header;
	MemoryContextSwitchTo(caller);

	save.is_done = false;
	save.has_thread = StartThreadWithoutSignals(&save.thread, RunSave, NULL) == 0;
	if (!save.has_thread)
		RunSave(NULL);
}

bool
EndSaving(bool waits)
{
	if (save.block == NULL)
		return true;
	if (!waits && !LOAD_ACQUIRE(save.is_done))
		return false;
	if (save.has_thread)
		pthread_join(save.thread, NULL);
	save.block = NULL;
	MemoryContextReset(save.context);
	errno = save.error;
	if (errno != 0)
		ereport(LOG, errcode_for_file_access(), errmsg("could not save the history in \"%s\": %m", HISTORY_FILE),
			errdetail("It stays in memory, and pg_tsc_instr will try again."));
	return true;
}

/* Is the bucket near enough to the epoch that arithmetic on it cannot overflow? */
static bool
IsValidBucket(int64 bucket)
{
	return bucket >= -(1 << 30) && bucket <= 1 << 30;
}

/*
 * Checks the stack nodes, their text and the names of the waits. A parent must come before its children. The nodes'
 * labels and remarks must fill the text in the order of the nodes, without a gap.
 */
static bool
AreNodesValid(const Store *store)
{
	StoreCounts used = store->header->used;
	const char *text = store->text;

	for (uint32 i = 0; i < used.nodes; i++)
	{
		const StackNode *node = &store->nodes[i];

		if ((node->parent != NO_STACK_NODE && (node->parent >= i || i < FIXED_NODES)) || node->kind >= ROW_KINDS ||
			(node->kind == ROW_BLOCKER && node->parent == NO_STACK_NODE) || node->label != text - store->text)
			return false;
		for (int part = 0; part < 2; part++)
		{
			text = memchr(text, '\0', store->text + used.text - text);
			if (text++ == NULL)
				return false;
		}
	}
	for (uint32 i = 0; i < used.waits; i++)
		if (store->waits[i].text[sizeof(WaitLabel) - 1] != '\0')
			return false;
	return text == store->text + used.text;
}

/* Checks the steps and their entries. */
static bool
AreStepsValid(const Store *store)
{
	StoreCounts used = store->header->used;
	int64 total = 0;

	for (uint32 i = 0; i < used.steps; i++)
	{
		const Step *step = &store->steps[i];

		if (!IsValidBucket(step->start) || step->buckets == 0 || step->buckets > BUCKETS_PER_HOUR ||
			step->first_entry > EndOfStep(store, i) || step->covered_us < 0 || step->covered_us > MAX_TOTAL / MAX_STEPS)
			return false;
	}
	for (const Entry *entry = store->entries; entry < store->entries + used.entries; entry++)
	{
		if (entry->node >= used.nodes || (entry->wait >= used.waits && entry->wait != CALL_COUNT) || entry->value < 0 ||
			entry->value > MAX_TOTAL - total)
			return false;
		total += entry->value;
	}
	return used.steps > 0 ? store->steps[0].first_entry == 0 : used.entries == 0;
}

static bool
StartsWith(const char *label, const char *start)
{
	return strncmp(label, start, strlen(start)) == 0;
}

/*
 * Converts the nodes of a file in format 1. That format had no ROW_BLOCKER and no node_class, so both are derived from
 * the labels. Its has_folded was 16 bits wide, and included the byte that is now node_class.
 */
static void
UpgradeFormat1(Store *store)
{
	for (uint32 i = 0; i < store->header->used.nodes; i++)
	{
		StackNode *node = &store->nodes[i];
		const char *label = LabelOfNode(store, i);

		node->has_folded |= node->node_class;
		node->node_class = NODE_PLAIN;
		if (node->kind == ROW_OTHER && node->parent != NO_STACK_NODE && StartsWith(label, BLOCKED_BY))
			node->kind = ROW_BLOCKER;
		else if (node->kind == ROW_NODE && StartsWith(label, "Gather"))
			node->node_class = NODE_GATHER;
		else if (node->kind == ROW_NODE && StartsWith(label, "Bitmap Index Scan"))
			node->node_class = NODE_BITMAP_INDEX_SCAN;
	}
}

/*
 * Copies a store that was read from the file into "store". It is compacted first if it does not fit, as when
 * pg_tsc_instr.history_memory has been lowered.
 */
static void
InstallSavedStore(Store *store, Store *saved)
{
	const StoreCounts *used = &saved->header->used;

	if (used->entries > store->room.entries || used->nodes > store->room.nodes || used->text > store->room.text)
		CompactStore(saved, store->room);
	*store->header = *saved->header;
	memcpy(store->entries, saved->entries, used->entries * sizeof(Entry));
	memcpy(store->steps, saved->steps, used->steps * sizeof(Step));
	memcpy(store->nodes, saved->nodes, used->nodes * sizeof(StackNode));
	memcpy(store->waits, saved->waits, used->waits * sizeof(WaitLabel));
	memcpy(store->text, saved->text, used->text);
	IndexNodes(store);
}

/*
 * Reads and checks the file, and fills "store" from it. Returns NULL on success. Otherwise returns a sentence that says
 * what is wrong, and leaves "store" unchanged.
 */
static const char *
ReadStore(FILE *file, Store *store)
{
	FileHeader file_header;
	StoreHeader header;
	struct stat status;
	Size size;
	Store saved;

	if (fstat(fileno(file), &status) != 0 || fread(&file_header, sizeof(file_header), 1, file) != 1 ||
		fread(&header, sizeof(header), 1, file) != 1 ||
		memcmp(file_header.magic, MAGIC, sizeof(file_header.magic)) != 0)
		return "It does not begin as a history does.";
	if (file_header.version < 1 || file_header.version > FORMAT_VERSION)
		return psprintf("It has format %u, and this release knows only 1 to %d.", file_header.version, FORMAT_VERSION);
	size = SizeOfBlock(header.used);
	if (status.st_size != sizeof(file_header) + size)
		return "It has the wrong length.";

	saved = LayOutWithIndexes(
		palloc_extended(SizeWithIndexes(header.used), MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO), header.used);
	*saved.header = header;
	if (fread(saved.entries, 1, size - sizeof(header), file) != size - sizeof(header) ||
		!EQ_CRC32C(ComputeCrc(saved.header, size), file_header.crc))
		return "It has the wrong checksum.";
	if (header.used.nodes < FIXED_NODES || header.used.waits < FIXED_WAITS || header.used.waits > MAX_WAITS ||
		header.used.steps > MAX_STEPS || !IS_VALID_TIMESTAMP(header.reset_at) || !AreNodesValid(&saved) ||
		!AreStepsValid(&saved))
		return "Its parts do not fit together.";
	if (file_header.version == 1)
		UpgradeFormat1(&saved);
	InstallSavedStore(store, &saved);
	return NULL;
}

void
LoadHistory(Store *store)
{
	FILE *file = AllocateFile(HISTORY_FILE, PG_BINARY_R);
	const char *problem;

	if (file == NULL && errno == ENOENT)
		return;
	problem = file ? ReadStore(file, store) : psprintf("It could not be opened: %m.");
	if (file)
		FreeFile(file);
	if (problem == NULL)
		return;
	ereport(LOG, errcode(ERRCODE_DATA_CORRUPTED), errmsg("setting aside the history in \"%s\"", HISTORY_FILE),
		errdetail_internal("%s", problem), errhint("A new history begins. \"%s\" may be removed.", DAMAGED_FILE));
	if (rename(HISTORY_FILE, DAMAGED_FILE) != 0)
		ereport(LOG, errcode_for_file_access(), errmsg("could not rename file \"%s\": %m", HISTORY_FILE));
}
