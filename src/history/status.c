/*
 * status.c
 *	  Reads one backend's status: the PgBackendStatus behind its row of pg_stat_activity.
 *
 * Core's own reader copies all backends at once, and spins for as long as an entry is being changed. The history worker
 * must not wait for a backend that has lost its CPU in the middle of a change. So we read single entries under core's
 * change counter, and give up after MAX_TRIES. The functions are documented in worker.h.
 */
#include "postgres.h"

#include "compat.h"

#include "access/transam.h"
#include "catalog/pg_authid.h"
#include "utils/memutils.h"

#include "history/worker.h"

#define MAX_TRIES 20

/*
 * A backend's last normalized text, cached so that it is not normalized again for every sample. The cache goes by a
 * hash of the raw text rather than by query_start, because autovacuum changes its text without changing that.
 */
typedef struct KnownText
{
	uint64 hash;
	uint64 statement_id;
	char *normalized;
} KnownText;

static KnownText *known_texts; /* by PGPROC number */

/*
 * Returns a process's entry in core's array of statuses, or NULL. Core does not export the array, so we locate it from
 * our own entry.
 */
static const PgBackendStatus *
FindEntry(const PGPROC *process)
{
	int index = StatusIndex(process);

	return index >= 0 && index < MaxBackends ? MyBEEntry - StatusIndex(MyProc) + index : NULL;
}

BackendStatus
CopyStatus(const PGPROC *process, char *text)
{
	const volatile PgBackendStatus *entry = FindEntry(process);

	for (int tries = 0; entry && tries < MAX_TRIES; tries++)
	{
		BackendStatus status;
		int before;
		int after;

		pgstat_begin_read_activity(entry, before);
		status = (BackendStatus){entry->st_procpid, entry->st_state, entry->st_backendType, entry->st_databaseid,
			entry->st_userid, (int64) entry->st_query_id, entry->st_activity_start_timestamp,
			entry->st_xact_start_timestamp, entry->st_state_start_timestamp, DescribeProgress(entry)};
		memcpy(status.application, entry->st_appname, NAMEDATALEN - 1);
		if (text)
			strlcpy(text, entry->st_activity_raw, pgstat_track_activity_query_size);
		pgstat_end_read_activity(entry, after);
		if (!pgstat_read_activity_complete(before, after))
			continue;

		/*
		 * A process without a user, such as autovacuum, counts as the superuser's, so that its text is not shown to
		 * everyone.
		 */
		status.role = OidIsValid(status.role) ? status.role : BOOTSTRAP_SUPERUSERID;
		return status.pid == LOAD(process->pid) ? status : (BackendStatus){0};
	}
	return (BackendStatus){0};
}

BackendStatus
ReadStatus(const PGPROC *process)
{
	return CopyStatus(process, NULL);
}

/* Before 17, an auxiliary process's PGPROC does not say which entry is its own, so we search by pid. */
BackendStatus
ReadAuxiliaryStatus(const PGPROC *process)
{
	const PgBackendStatus *entries = MyBEEntry - StatusIndex(MyProc) + MaxBackends;
	pid_t pid = LOAD(process->pid);

	for (int i = 0; pid != 0 && i < AUXILIARY_STATUSES; i++)
		if (LOAD_ACQUIRE(entries[i].st_procpid) == pid)
			return (BackendStatus){.pid = pid, .type = LOAD(entries[i].st_backendType)};
	return (BackendStatus){0};
}

static char *
GetTextBuffer(void)
{
	static char *buffer;

	if (buffer == NULL)
		buffer = MemoryContextAlloc(TopMemoryContext, pgstat_track_activity_query_size);
	return buffer;
}

const char *
ReadRawStatusText(const PGPROC *process, const BackendStatus *status)
{
	BackendStatus again = CopyStatus(process, GetTextBuffer());

	return again.pid == status->pid && again.message == status->message ? GetTextBuffer() : NULL;
}

TextOrigin
FindTextOrigin(const PGPROC *process, const BackendStatus *status)
{
	const LOCK *lock = LOAD(process->waitLock);
	bool awaits_table = LOAD(process->wait_event_info) == (PG_WAIT_LOCK | LOCKTAG_RELATION) && lock &&
		LOAD(lock->tag.locktag_field2) >= FirstNormalObjectId;

	if (status->type != B_BACKEND || status->message == 0 || !GetHistoryState())
		return TEXT_UNPARSED;
	return (awaits_table && status->state == STATE_RUNNING) ||
			LOAD(GetHistorySlot(NumberOfProcess(process))->message) == status->message
		? TEXT_CUT
		: TEXT_UNPARSED;
}

/* Core truncates a status's text only if it fills the buffer. So a shorter text is whole, even if it is TEXT_CUT. */
uint64
NormalizeStatusText(char *buffer, const char *raw, TextOrigin origin)
{
	bool is_whole = (int) strlen(raw) < pgstat_track_activity_query_size - 1;
	uint64 id = WriteNormalized(
		buffer, MAX_KEPT_TEXT, CutStatement(raw, 0, 0), origin == TEXT_CUT && is_whole ? TEXT_PARSED : origin);

	if (buffer[0] == '\0')
		strlcpy(buffer, no_text_label.text, MAX_KEPT_TEXT);
	return id;
}

const char *
ReadStatusText(const PGPROC *process, const BackendStatus *status)
{
	TextOrigin origin = FindTextOrigin(process, status);
	char *raw = GetTextBuffer();
	BackendStatus again = CopyStatus(process, raw);
	char normalized[MAX_KEPT_TEXT];
	KnownText *known;
	uint64 hash;

	if (again.pid != status->pid || again.role != status->role)
		return NULL;
	if (known_texts == NULL)
		known_texts = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(KnownText));
	known = &known_texts[NumberOfProcess(process)];
	origin = again.message == status->message ? origin : TEXT_UNPARSED;
	hash = MixKey(HashText(raw), origin << 1 | (status->state == STATE_DISABLED));
	if (known->normalized && known->hash == hash)
		return known->normalized;

	/* Autovacuum's text is not SQL, and has no constants. */
	if (status->state == STATE_DISABLED || status->type == B_AUTOVAC_WORKER)
	{
		strlcpy(normalized, status->state == STATE_DISABLED ? untracked_label.text : raw, sizeof(normalized));
		known->statement_id = HashText(normalized);
	}
	else
		known->statement_id = NormalizeStatusText(normalized, raw, origin);
	if (known->normalized)
		pfree(known->normalized);
	known->hash = hash;
	known->normalized = MemoryContextStrdup(TopMemoryContext, normalized);
	return known->normalized;
}

uint64
IdOfStatusText(const PGPROC *process)
{
	return known_texts[NumberOfProcess(process)].statement_id;
}
