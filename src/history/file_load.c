/*
 * file_load.c
 *	  Loads the history's file when the history worker starts, and sets aside one that it cannot read whole. See file.h.
 */
#include "postgres.h"

#include <sys/stat.h>
#include <unistd.h>

#include "storage/fd.h"
#include "utils/memutils.h"

#include "history/file.h"

/* Reads the whole file into palloc'd memory. Returns 0 or an errno. */
static int
ReadWholeFile(Bytes *bytes)
{
	FILE *file = AllocateFile(history_place.file, PG_BINARY_R);
	struct stat status;
	int error = 0;

	if (file == NULL)
		return errno;
	if (fstat(fileno(file), &status) != 0)
		error = errno;
	else if ((bytes->data = palloc_extended(status.st_size, MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM)) == NULL)
		error = ENOMEM;
	else
	{
		bytes->size = fread(bytes->data, 1, status.st_size, file);
		error = ferror(file) ? errno : 0;
	}
	FreeFile(file);
	return error;
}

/*
 * Gives the file a second name that ends with "suffix", under which it outlasts the next save. If some of it was
 * loaded, it keeps its first name too, so that a crash before that save loses nothing.
 */
static void
SetAside(const char *suffix, const char *problem, uint32 loaded_steps)
{
	const char *copy = psprintf("%s.%s", history_place.file, suffix);

	ereport(LOG, errcode(ERRCODE_DATA_CORRUPTED),
		errmsg("setting aside the history in \"%s\" as \"%s\"", history_place.file, copy),
		errdetail_internal("%s", problem),
		loaded_steps == 0 ? errhint("A new history begins.")
						  : errhint_plural("The history goes on from the %u step before that.",
								"The history goes on from the %u steps before that.", loaded_steps, loaded_steps));
	unlink(copy);
	if ((loaded_steps == 0 || link(history_place.file, copy) != 0) && rename(history_place.file, copy) != 0)
		ereport(LOG, errcode_for_file_access(),
			errmsg("could not rename file \"%s\" to \"%s\": %m", history_place.file, copy));
}

/* Restores the file's bytes into the store. The result is as for LoadHistory. */
static Size
DecodeFile(Bytes file, Store *store)
{
	uint32 format = DecodeFileHeader(file);
	const char *problem = "It does not begin as a history does.";
	Restore restore;
	bool was_compacted;

	if (format > FILE_FORMAT)
	{
		SetAside(psprintf("format%u", format),
			psprintf("It has format %u, and this release knows only 1 to %d.", format, FILE_FORMAT), 0);
		return 0;
	}
	restore = BeginRestore(store);
	if (format != 0)
		problem = format == 1 ? DecodeFormat1(file, &restore) : DecodeRecords(file, &restore);
	if (problem)
		SetAside("damaged", problem, restore.store.header->used.steps);
	was_compacted = EndRestore(&restore, store);
	return problem || was_compacted || format != FILE_FORMAT ? 0 : file.size;
}

Size
LoadHistory(Store *store)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr load", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Bytes file = {0};
	int error = ReadWholeFile(&file);
	Size size = 0;

	if (error == 0)
		size = DecodeFile(file, store);
	else if (error != ENOENT)
		SetAside("unread", psprintf("It could not be read: %s.", strerror(error)), 0);

	/* A crash during a save can have left this. */
	unlink(history_place.new_file);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return size;
}
