/*
 * file_place.c
 *	  Chooses the directory of the history's file, and locks it against other servers. See file.h.
 *
 * By default the file is in the data directory, where pg_rewind deletes it. pg_tsc_instr.history_directory can name
 * another place. A clone of the server inherits that setting, and two servers must not write one file. So the first to
 * start locks the directory, and any other uses the default place.
 *
 * The postmaster takes the lock and never releases it. The lock therefore also holds while the history worker restarts,
 * or while the server recovers from a backend's crash. The postmaster's children inherit history_place, but no lock.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/file_perm.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "history/file.h"

#define DIRECTORY_SETTING "pg_tsc_instr.history_directory"
#define DEFAULT_DIRECTORY "pg_stat"

/*
 * pg_basebackup and pg_rewind do not copy files whose names begin with "pgsql_tmp", so a standby does not inherit its
 * primary's history. Core deletes such files only from its own directories for temporary files, so this one survives a
 * restart.
 */
#define FILE_NAME "pgsql_tmp.pg_tsc_instr.history"

HistoryPlace history_place;

static char *history_directory;

/*
 * Creates the directory if it is missing, and locks it. Returns NULL, or a sentence on why that failed. The lock is on
 * a file of its own, because the history's file is replaced from time to time.
 */
static const char *
LockDirectory(const char *directory)
{
	struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
	const char *path = psprintf("%s/" FILE_NAME ".lock", directory);
	const char *obstacle;
	int descriptor;

	if (MakePGDirectory(directory) != 0 && errno != EEXIST)
		return psprintf("It could not be created: %m.");
	descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, pg_file_create_mode);
	if (descriptor < 0)
		return psprintf("Its lock file could not be opened: %m.");
	if (fcntl(descriptor, F_SETLK, &lock) == 0)
		return NULL;
	obstacle = errno == EACCES || errno == EAGAIN ? "Another server keeps its history there."
												  : psprintf("It could not be locked: %m.");
	close(descriptor);
	return obstacle;
}

void
ChooseHistoryPlace(bool has_history)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	DefineCustomStringVariable(DIRECTORY_SETTING, "Sets the directory of the history's file.",
		"An empty string keeps it in the data directory, where pg_rewind deletes it.", &history_directory, "",
		PGC_POSTMASTER, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);

	/* No worker runs in single-user mode or during pg_upgrade, so those must not keep a real server from the lock. */
	history_place.directory = DEFAULT_DIRECTORY;
	if (has_history && history_directory[0] != '\0' && IsPostmasterEnvironment && !IsBinaryUpgrade &&
		(history_place.obstacle = LockDirectory(history_directory)) == NULL)
		history_place.directory = pstrdup(history_directory);
	history_place.file = psprintf("%s/" FILE_NAME, history_place.directory);
	history_place.new_file = psprintf("%s.new", history_place.file);
	MemoryContextSwitchTo(caller);
}

/* This is left to the worker, because the postmaster has not opened the server's log yet when it loads libraries. */
void
LogHistoryPlace(void)
{
	if (history_place.obstacle)
		ereport(LOG,
			errmsg("cannot keep the history in directory \"%s\", so it is kept in \"%s\"", history_directory,
				history_place.directory),
			errdetail_internal("%s", history_place.obstacle),
			errhint("Set " DIRECTORY_SETTING " to a directory that only this server writes, and restart the server."));
}
