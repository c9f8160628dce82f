/*
 * status.c
 *	  Reads a status under core's change counter, but does not wait for a writer that has lost its CPU.
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/pg_authid.h"
#include "utils/memutils.h"

#include "history/status.h"
#include "shmem.h"
#include "trail/outline.h"

#define MAX_TRIES 20

/* A backend's last text. Autovacuum changes its text within one "message". */
typedef struct KnownText
{
	uint64 hash;
	char *scrubbed;
} KnownText;

/* Our own entry shows where the array is. */
static const PgBackendStatus *
FindEntry(const PGPROC *process)
{
	int index = StatusIndex(process);

	return index >= 0 && index < MaxBackends ? MyBEEntry - StatusIndex(MyProc) + index : NULL;
}

Status
CopyStatus(const PGPROC *process, char *text)
{
	const volatile PgBackendStatus *entry = FindEntry(process);

	for (int tries = 0; entry && tries < MAX_TRIES; tries++)
	{
		Status status;
		int before;
		int after;

		pgstat_begin_read_activity(entry, before);
		status = (Status){entry->st_procpid, entry->st_state, entry->st_backendType, entry->st_databaseid,
			entry->st_userid, (int64) entry->st_query_id, entry->st_activity_start_timestamp,
			entry->st_xact_start_timestamp, entry->st_state_start_timestamp};
		if (text)
			strlcpy(text, entry->st_activity_raw, pgstat_track_activity_query_size);
		pgstat_end_read_activity(entry, after);
		if (!pgstat_read_activity_complete(before, after))
			continue;
		status.role = OidIsValid(status.role) ? status.role : BOOTSTRAP_SUPERUSERID;
		return status.pid == LOAD(process->pid) ? status : (Status){0};
	}
	return (Status){0};
}

Status
ReadStatus(const PGPROC *process)
{
	return CopyStatus(process, NULL);
}

const char *
ReadStatusText(const PGPROC *process, const Status *status)
{
	static KnownText *texts;
	static char *raw;
	KnownText *known;
	Status again;
	char *scrubbed;

	if (status->state == STATE_DISABLED)
		return untracked_label.text;
	if (texts == NULL)
	{
		raw = MemoryContextAlloc(TopMemoryContext, pgstat_track_activity_query_size);
		texts = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(KnownText));
	}
	again = CopyStatus(process, raw);
	if (again.pid != status->pid || again.role != status->role)
		return NULL;

	/* Autovacuum's has no constants, and is no SQL. */
	known = &texts[NumberOfProcess(process)];
	if (known->scrubbed && known->hash == HashText(raw))
		return known->scrubbed;
	scrubbed = MemoryContextStrdup(
		TopMemoryContext, status->type == B_AUTOVAC_WORKER ? raw : KeepableText(CutStatement(raw, 0, 0)));
	if (known->scrubbed)
		pfree(known->scrubbed);
	*known = (KnownText){HashText(raw), scrubbed};
	return scrubbed;
}
