/*
 * file.c
 *	  The file is a header, and then a block as sums.h lays it out, in the machine's byte order.
 *
 * It is written under another name, synced and renamed, so a crash leaves the last one whole.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/file_perm.h"
#include "port/pg_crc32c.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "history/compact.h"
#include "history/file.h"
#include "history/store.h"
#include "sampler/loop.h"

/* pg_basebackup and pg_rewind skip names that begin so. Core removes them only from its own directories for such. */
#define DIRECTORY "pg_stat"
#define HISTORY_FILE DIRECTORY "/pgsql_tmp.pg_tsc_instr.history"
#define NEW_FILE HISTORY_FILE ".new"
#define DAMAGED_FILE HISTORY_FILE ".damaged"

#define MAGIC "TSCHIST"
#define FORMAT_VERSION 1

/* No sum of all cells can overflow below this. */
#define MAX_TOTAL (PG_INT64_MAX / 4096)

typedef struct FileHeader
{
	char magic[8];
	uint32 version;
	pg_crc32c crc; /* of the block */
} FileHeader;

StaticAssertDecl(sizeof(FileHeader) == 16 && sizeof(Census) == 48 && sizeof(Cell) == 16 && sizeof(Step) == 24 &&
		sizeof(NameEntry) == 48 && sizeof(WaitLabel) == 128 && ROW_PLAN == 8,
	"a change of the format needs a new version, and a reader for this one");

static struct
{
	MemoryContext context;
	Census *block; /* NULL unless a save is under way */
	pthread_t thread;
	bool has_thread;
	bool is_done;
	int error;
} save;

static pg_crc32c
FindCrc(const void *block, Size size)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, block, size);
	FIN_CRC32C(crc);
	return crc;
}

/* Returns 0 or an errno. */
static int
WriteNewFile(const Census *block)
{
	Size size = SizeOfBlock(block->used);
	FileHeader header = {MAGIC, FORMAT_VERSION, FindCrc(block, size)};
	FILE *file = fopen(NEW_FILE, "wb");
	int error = 0;

	if (file == NULL)
		return errno;
	if (fwrite(&header, sizeof(header), 1, file) != 1 || fwrite(block, size, 1, file) != 1 || fflush(file) != 0 ||
		(enableFsync && fsync(fileno(file)) != 0))
		error = errno;
	return fclose(file) != 0 && error == 0 ? errno : error;
}

/* Calls nothing of PostgreSQL's that has state. */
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
	__atomic_store_n(&save.is_done, true, __ATOMIC_RELEASE);
	return NULL;
}

void
BeginSaving(void)
{
	MemoryContext caller;

	if (save.context == NULL)
		save.context = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr save", ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(save.context);
	save.block = CopySums(DT_NOBEGIN, DT_NOEND).census;
	MemoryContextSwitchTo(caller);

	save.is_done = false;
	save.has_thread = StartQuietThread(&save.thread, RunSave, NULL) == 0;
	if (!save.has_thread)
		RunSave(NULL);
}

bool
EndSaving(bool waits)
{
	if (save.block == NULL)
		return true;
	if (!waits && !__atomic_load_n(&save.is_done, __ATOMIC_ACQUIRE))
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

static bool
IsBeat(int64 beat)
{
	return beat >= -(1 << 30) && beat <= 1 << 30;
}

/* Texts follow each other without a gap. */
static bool
AreNamesSound(const Sums *sums)
{
	Counts used = sums->census->used;
	const char *text = sums->text;

	for (uint32 i = 0; i < used.names; i++)
	{
		const NameEntry *name = &sums->names[i];

		if ((name->parent != NO_NAME && (name->parent >= i || i < FIXED_NAMES)) || name->kind > ROW_PLAN ||
			name->label != text - sums->text)
			return false;
		for (int part = 0; part < 2; part++)
		{
			text = memchr(text, '\0', sums->text + used.text - text);
			if (text++ == NULL)
				return false;
		}
	}
	for (uint32 i = 0; i < used.waits; i++)
		if (sums->waits[i].text[sizeof(WaitLabel) - 1] != '\0')
			return false;
	return text == sums->text + used.text;
}

static bool
AreStepsSound(const Sums *sums)
{
	Counts used = sums->census->used;
	int64 total = 0;

	for (uint32 i = 0; i < used.steps; i++)
	{
		const Step *step = &sums->steps[i];

		if (!IsBeat(step->start) || step->beats == 0 || step->beats > BEATS_PER_HOUR ||
			step->first_cell > EndOfStep(sums, i) || step->watched_us < 0 || step->watched_us > MAX_TOTAL / MAX_STEPS)
			return false;
	}
	for (const Cell *cell = sums->cells; cell < sums->cells + used.cells; cell++)
	{
		if (cell->name >= used.names || (cell->wait >= used.waits && cell->wait != CALL_COUNT) || cell->value < 0 ||
			cell->value > MAX_TOTAL - total)
			return false;
		total += cell->value;
	}
	return used.steps > 0 ? sums->steps[0].first_cell == 0 : used.cells == 0;
}

/* The file may have been written with more memory. */
static void
TakeOver(Sums *sums, Sums *saved)
{
	const Counts *used = &saved->census->used;

	if (used->cells > sums->room.cells || used->names > sums->room.names || used->text > sums->room.text)
		CompactSums(saved, sums->room);
	*sums->census = *saved->census;
	memcpy(sums->cells, saved->cells, used->cells * sizeof(Cell));
	memcpy(sums->steps, saved->steps, used->steps * sizeof(Step));
	memcpy(sums->names, saved->names, used->names * sizeof(NameEntry));
	memcpy(sums->waits, saved->waits, used->waits * sizeof(WaitLabel));
	memcpy(sums->text, saved->text, used->text);
	IndexNames(sums);
}

/* Returns NULL, or what is wrong. Nothing is trusted for having the right checksum. */
static const char *
ReadSums(FILE *file, Sums *sums)
{
	FileHeader header;
	Census census;
	struct stat status;
	Size size;
	Sums saved;

	if (fstat(fileno(file), &status) != 0 || fread(&header, sizeof(header), 1, file) != 1 ||
		fread(&census, sizeof(census), 1, file) != 1 || memcmp(header.magic, MAGIC, sizeof(header.magic)) != 0)
		return "It does not begin as a history does.";
	if (header.version != FORMAT_VERSION)
		return psprintf("It has format %u, and this release knows only %d.", header.version, FORMAT_VERSION);
	size = SizeOfBlock(census.used);
	if (status.st_size != sizeof(header) + size)
		return "It has the wrong length.";

	saved = LayOutWithIndexes(
		palloc_extended(SizeWithIndexes(census.used), MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO), census.used);
	*saved.census = census;
	if (fread(saved.cells, 1, size - sizeof(census), file) != size - sizeof(census) ||
		!EQ_CRC32C(FindCrc(saved.census, size), header.crc))
		return "It has the wrong checksum.";
	if (census.used.names < FIXED_NAMES || census.used.waits < FIXED_WAITS || census.used.waits > MAX_WAITS ||
		census.used.steps > MAX_STEPS || !IS_VALID_TIMESTAMP(census.reset_at) || !AreNamesSound(&saved) ||
		!AreStepsSound(&saved))
		return "Its parts do not fit together.";
	TakeOver(sums, &saved);
	return NULL;
}

void
LoadHistory(Sums *sums)
{
	FILE *file = AllocateFile(HISTORY_FILE, PG_BINARY_R);
	const char *problem;

	if (file == NULL && errno == ENOENT)
		return;
	problem = file ? ReadSums(file, sums) : psprintf("It could not be opened: %m.");
	if (file)
		FreeFile(file);
	if (problem == NULL)
		return;
	ereport(LOG, errcode(ERRCODE_DATA_CORRUPTED), errmsg("setting aside the history in \"%s\"", HISTORY_FILE),
		errdetail_internal("%s", problem), errhint("A new history begins. \"%s\" may be removed.", DAMAGED_FILE));
	if (rename(HISTORY_FILE, DAMAGED_FILE) != 0)
		ereport(LOG, errcode_for_file_access(), errmsg("could not rename file \"%s\": %m", HISTORY_FILE));
}
