/*
 * file_save.c
 *	  Decides when the history worker saves the store, and writes the file. See file.h.
 *
 * A save is due whenever a step, the store's interval of ten seconds, has closed. The worker encodes what the file
 * lacks, and starts a thread that writes those bytes, so that a slow disk does not delay sampling. Only one save is
 * under way at a time. If steps close meanwhile, the next save has them all.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/file_perm.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "history/file.h"

/* Steps without entries only show that the worker was running, so they cause no save until this many have built up. */
#define IDLE_STEPS 30

/* A file that has grown to this many times the store's memory is written anew, without its outdated records. */
#define MAX_GROWTH 2

/*
 * After a failure the whole file must be written, which could fill a nearly full disk again and again. So each further
 * failure skips one more step before the next attempt, up to this many.
 */
#define MAX_SKIPPED_STEPS 24

/* The save that is under way. The thread sets the results and then is_done, and only reads the rest. */
static struct
{
	Bytes bytes;	  /* in file.context; "data" is NULL unless a save is under way */
	Size offset;	  /* where the bytes go in the present file; 0 to write a new one */
	bool removes_old; /* the present file has what a reset has discarded */
	pthread_t thread;
	bool has_thread; /* false if no thread could be started, so that the worker wrote the file itself */

	int error;		  /* 0 or an errno */
	bool has_removed; /* removes_old was set, and the old file is gone */
	bool is_done;
} save;

/* What the worker knows of the file. */
static struct
{
	MemoryContext context;
	SavedState *saved;
	Size size;		   /* 0 if "saved" may not describe the file, so that the next save must write a new one */
	uint32 rewrites;   /* the HistoryState.rewrites for which the file's numbers of nodes and entries hold */
	int32 open_step;   /* the start of the store's last step, when SaveIfDue last looked */
	bool is_urgent;	   /* a save is due without waiting for a step to close */
	int failures;	   /* how many saves in a row have failed */
	int skipped_steps; /* since the last of those */
} file;

/*
 * The functions from here to RunSave run on the thread. They must not call anything in PostgreSQL that has state, such
 * as palloc, ereport or durable_rename. Those that return an int return 0 or an errno.
 */

/* Writes save.bytes to a file that must be save.offset bytes long, and syncs it. */
static int
WriteBytes(const char *path, int flags)
{
	int descriptor = open(path, O_WRONLY | O_CLOEXEC | flags, pg_file_create_mode);
	int error = 0;

	if (descriptor < 0)
		return errno;
	if (save.offset > 0 && lseek(descriptor, 0, SEEK_END) != (off_t) save.offset)
		error = ESTALE;
	for (Size done = 0; error == 0 && done < save.bytes.size;)
	{
		ssize_t written = write(descriptor, save.bytes.data + done, save.bytes.size - done);

		if (written > 0)
			done += written;
		else if (written == 0 || errno != EINTR)
			error = written == 0 ? ENOSPC : errno;
	}
	if (error == 0 && enableFsync && fsync(descriptor) != 0)
		error = errno;
	return close(descriptor) != 0 && error == 0 ? errno : error;
}

/* Some file systems cannot sync a directory, so a failure is ignored. */
static void
SyncDirectory(void)
{
	int descriptor = enableFsync ? open(history_place.directory, O_RDONLY | O_CLOEXEC) : -1;

	if (descriptor < 0)
		return;
	fsync(descriptor);
	close(descriptor);
}

/*
 * Writes a new file and renames it into place, so that a crash leaves either the old file or the new one. After a
 * reset, the old file is removed first, so that the discarded history is gone even if the disk is too full for the new.
 */
static int
ReplaceFile(void)
{
	int error;

	save.has_removed = save.removes_old && (unlink(history_place.file) == 0 || errno == ENOENT);
	error = WriteBytes(history_place.new_file, O_CREAT | O_TRUNC);
	if (error == 0 && rename(history_place.new_file, history_place.file) != 0)
		error = errno;
	if (error != 0)
		unlink(history_place.new_file);
	SyncDirectory();
	return error;
}

static void *
RunSave(void *unused)
{
	save.error = save.offset == 0 ? ReplaceFile() : WriteBytes(history_place.file, 0);
	STORE_RELEASE(save.is_done, true);
	return NULL;
}

/* Has the history been reset, while the file may still have what was there before? */
static bool
IsResetUnsaved(void)
{
	return GetHistoryState()->reset_state == RESET_SAVING || GetHistoryState()->reset_state == RESET_IN_MEMORY_ONLY;
}

static bool
CanAppend(void)
{
	return file.size > 0 && file.size <= (Size) MAX_GROWTH * history_memory_mb * 1024 * 1024 &&
		file.rewrites == GetHistoryState()->rewrites && !IsResetUnsaved();
}

static void
BeginSave(void)
{
	MemoryContext caller = MemoryContextSwitchTo(file.context);
	Bytes bytes = {0};

	Assert(save.bytes.data == NULL);
	save.offset = CanAppend() ? file.size : 0;
	save.removes_old = IsResetUnsaved();
	save.is_done = false;
	file.size = 0;
	file.rewrites = GetHistoryState()->rewrites;
	file.is_urgent = false;
	if (save.offset == 0)
		EncodeFileHeader(&bytes, file.saved);
	EncodeChanges(&bytes, file.saved, GetSharedStore());
	MemoryContextSwitchTo(caller);

	save.bytes = bytes;
	save.has_thread = StartThreadWithoutSignals(&save.thread, RunSave, NULL) == 0;
	if (!save.has_thread)
		RunSave(NULL);
}

/* Tells the backend that asked for a reset how the save after it went. */
static void
ReportReset(void)
{
	STORE(GetHistoryState()->reset_error, save.error);
	STORE_RELEASE(GetHistoryState()->reset_state,
		save.error == 0		   ? RESET_SAVED
			: save.has_removed ? RESET_FILE_REMOVED
							   : RESET_IN_MEMORY_ONLY);
}

void
AwaitSave(void)
{
	if (save.bytes.data == NULL)
		return;
	if (save.has_thread)
		pthread_join(save.thread, NULL);
	file.size = save.error == 0 ? save.offset + save.bytes.size : 0;
	file.failures = save.error == 0 ? 0 : file.failures + 1;
	file.skipped_steps = 0;
	save.bytes.data = NULL;
	MemoryContextReset(file.context);

	errno = save.error;
	if (errno != 0)
		ereport(LOG, errcode_for_file_access(), errmsg("could not save the history in \"%s\": %m", history_place.file),
			errdetail("It stays in memory, and pg_tsc_instr will try again."));

	/* If another save is urgent, there has been another reset since this one began. */
	if (save.removes_old && !file.is_urgent)
		ReportReset();
}

static int32
FindOpenStep(void)
{
	const Step *last = GetLastStep(GetSharedStore());

	return last ? last->start : PG_INT32_MIN;
}

void
StartSaving(Size file_size)
{
	file.context = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr save", ALLOCSET_SMALL_SIZES);
	file.saved = DescribeLoadedFile(GetSharedStore());
	file.size = file_size;
	file.rewrites = GetHistoryState()->rewrites;
	file.open_step = FindOpenStep();
	file.is_urgent = !CanAppend();
}

void
SaveIfDue(void)
{
	bool has_closed;

	if (save.bytes.data != NULL && !LOAD_ACQUIRE(save.is_done))
		return;
	AwaitSave();
	has_closed = file.open_step != FindOpenStep();
	file.open_step = FindOpenStep();
	if (has_closed && ++file.skipped_steps < Min(file.failures, MAX_SKIPPED_STEPS))
		has_closed = false;
	if (file.is_urgent || (has_closed && (!CanAppend() || HasUnsavedWork(file.saved, GetSharedStore(), IDLE_STEPS))))
		BeginSave();
}

void
SaveAfterReset(void)
{
	STORE(GetHistoryState()->reset_state, RESET_SAVING);
	file.is_urgent = true;
}

void
SaveNow(void)
{
	AwaitSave();
	if (file.saved == NULL || GetSharedStore()->header->used.steps == 0)
		return;
	BeginSave();
	AwaitSave();
}
