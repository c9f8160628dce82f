/*
 * other_backend.c
 *	  Builds the profile of the statement that another backend is running.
 *
 * The result is a Record, the tree of rows with their times that every profile consists of. It comes from one of three
 * sources:
 *
 * 1. A profiled statement is published in the backend's profile slot in shared memory, and in its parallel workers'
 * slots.
 * 2. For any other statement, the history worker may have samples.
 * 3. A statement that waits for a lock before any of our hooks has seen it is known only from pg_stat_activity.
 *
 * The other backend is neither interrupted nor made to wait.
 */
#include "postgres.h"

#include "compat.h"

#include "access/transam.h"
#include "mb/pg_wchar.h"
#include "storage/procarray.h"
#include "utils/array.h"
#include "utils/fmgrprotos.h"
#include "utils/timestamp.h"

#include "clock/clock.h"
#include "functions/functions.h"
#include "history/worker.h"
#include "profile/slot.h"
#include "statement/normalize.h"

#define MAX_LISTED_BLOCKERS 10

void
RequireProfileSlots(void)
{
	if (!HasProfileSlots())
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("running statements cannot be watched on this server"),
			errdetail("Watching needs shared memory, which a library gets only when the server starts."),
			errhint("Add pg_tsc_instr to shared_preload_libraries, and restart the server."));
}

/* Is this a wait for a kind of lock that parse analysis takes, before any hook of ours has seen the statement? */
static bool
IsParseLockWait(uint32 event)
{
	return event == (PG_WAIT_LOCK | LOCKTAG_RELATION) || event == (PG_WAIT_LOCK | LOCKTAG_OBJECT);
}

List *
ListBusyBackends(void)
{
	List *pids = NIL;

	for (int number = 0; number < SharedElementCount(); number++)
	{
		const volatile PGPROC *process = &ProcGlobal->allProcs[number];
		const PGPROC *leader = process->lockGroupLeader;
		int pid = process->pid;

		if (pid == 0 || pid == MyProcPid || (leader != NULL && leader != process))
			continue;
		if (GetProfileSlot(number)->is_open ||
			((IsParseLockWait(process->wait_event_info) || MayHaveLiveSamples(number)) && MaySeeRole(process->roleId)))
			pids = lappend_int(pids, pid);
	}
	list_sort(pids, list_int_cmp);
	return pids;
}

bool
IsIdle(int pid)
{
	const PGPROC *process = BackendPidGetProc(pid);
	BackendStatus status = process ? ReadStatus(process) : (BackendStatus){0};

	return status.pid == pid &&
		(status.state == STATE_IDLE || status.state == STATE_IDLEINTRANSACTION ||
			status.state == STATE_IDLEINTRANSACTION_ABORTED);
}

/*
 * Says whether the query text that was just copied from a backend's status is known to be valid SQL, which decides how
 * far the lexer trusts its quotes. "wait_start" was read before the copy. If the backend has been in that same wait
 * ever since, and the lock is on a user's table, then the parser has accepted the whole message. A lock on a catalog
 * proves nothing, because starting a transaction can take one.
 */
static TextOrigin
JudgeQueuedText(PGPROC *process, TimestampTz wait_start, const BackendStatus *status, const char *text)
{
	const volatile LOCK *lock = *(LOCK *volatile *) &process->waitLock;
	bool is_users_table =
		lock && lock->tag.locktag_type == LOCKTAG_RELATION && lock->tag.locktag_field2 >= FirstNormalObjectId;

	pg_read_barrier();
	if (status->type != B_BACKEND || !is_users_table || wait_start == 0 ||
		wait_start != (TimestampTz) pg_atomic_read_u64(&process->waitStart))
		return TEXT_UNPARSED;
	return strlen(text) < pgstat_track_activity_query_size - 1 ? TEXT_PARSED : TEXT_CUT;
}

/*
 * Builds a record from pg_stat_activity for a backend that seems to wait for a lock in parse analysis. For any other
 * backend, the result is FOUND_NO_STATEMENT. The wait could just as well come far into a statement that is not
 * profiled. So only the current wait is charged to the row for parsing, and the time before it stays with the
 * statement's own row.
 */
static BackendProfile
ReadStatementFromStatus(int pid, PGPROC *process)
{
	uint32 wait_event = *(const volatile uint32 *) &process->wait_event_info;
	TimestampTz wait_start = (TimestampTz) pg_atomic_read_u64(&process->waitStart);
	char *raw = IsParseLockWait(wait_event) ? palloc(pgstat_track_activity_query_size) : NULL;
	BackendStatus status = raw ? CopyStatus(process, raw) : (BackendStatus){0};
	Record *record;
	int size = 2 * pgstat_track_activity_query_size;
	char *query;
	Row *top;
	Row *waiting;

	if (status.pid != pid || status.state != STATE_RUNNING)
		return (BackendProfile){FOUND_NO_STATEMENT};
	if (!MaySeeRole(status.role))
		return (BackendProfile){FOUND_NO_RIGHTS};

	query = palloc(size);
	WriteNormalized(
		query, size, (StatementText){raw, (int) strlen(raw)}, JudgeQueuedText(process, wait_start, &status, raw));

	/* Core does not say what encoding the text has, and may have cut it within a character. */
	record = CreateRecord(CurrentMemoryContext);
	top = AddRow(record, NULL, 0, ROW_STATEMENT, MakeTemporaryLabel(ImportText(query, PG_SQL_ASCII)));
	SetRemark(record, top, MakeTemporaryLabel("from pg_stat_activity"));
	waiting = AddRow(record, top, parsing_label.key, ROW_OTHER, MakeTemporaryLabel(parsing_label.text));
	record->summary.active = RowNumber(waiting);
	record->summary.outcome = OUTCOME_RUNNING;
	record->summary.began = status.message;
	record->summary.elapsed_ns = (GetCurrentTimestamp() - record->summary.began) * ONE_MICROSECOND;
	top->stats.self_ns =
		wait_start != 0 ? Max(wait_start - record->summary.began, 0) * ONE_MICROSECOND : record->summary.elapsed_ns;
	waiting->stats.self_ns = record->summary.elapsed_ns - top->stats.self_ns;
	return (BackendProfile){FOUND_STATEMENT, record, wait_event, true};
}

/*
 * Builds a record for a backend whose profile slot shows no statement, normally from the history worker's samples. For
 * a lock wait outside our hooks, ReadStatementFromStatus is better, because it knows exactly when the wait began.
 */
static BackendProfile
ReadUnprofiledStatement(int pid, PGPROC *process)
{
	uint32 wait_event = LOAD(process->wait_event_info);
	bool is_in_statement;
	const Record *record = pid == MyProcPid ? NULL : ReadLiveRecord(process, &is_in_statement);

	if (record == NULL || (!is_in_statement && IsParseLockWait(wait_event)))
		return ReadStatementFromStatus(pid, process);
	if (!MaySeeRole(record->rows[TOP_ROW]->facts.role))
		return (BackendProfile){FOUND_NO_RIGHTS};
	return (BackendProfile){FOUND_STATEMENT, record, wait_event, IsLockWait(wait_event)};
}

/* Builds a record from a copy of the profile slot with this number, and adds the progress of any parallel workers. */
static BackendProfile
ReadPublishedStatement(int number, SlotSnapshot *snapshot)
{
	const ProfileSlot *slot = snapshot->slot;
	Record *record;
	bool is_blocked = IsLockWait(snapshot->wait_event);

	if (slot->pid != MyProcPid && !(MaySeeRole(slot->session_role) && MaySeeRole(slot->items[0].facts.role)))
		return (BackendProfile){FOUND_NO_RIGHTS};

	record = RebuildRecord(snapshot);
	if (snapshot->parallel_statement != NO_ROW)
		is_blocked |= MergeWorkers(record, snapshot->parallel_statement, (ParallelRun){number, slot->parallel_run.run},
			slot->parallel_run.workers);
	return (BackendProfile){FOUND_STATEMENT, record, snapshot->wait_event, is_blocked};
}

/*
 * The process may exit at any point, and its PGPROC be reused by another. So the pid and the reader's rights are not
 * only checked against the PGPROC: the copied slot or status carries a pid and roles of its own, which are checked
 * too.
 */
BackendProfile
ReadBackendProfile(int pid)
{
	PGPROC *process = BackendPidGetProc(pid);
	SlotSnapshot snapshot;
	BackendProfile found = {FOUND_NO_STATEMENT};
	bool is_profiled;
	TimestampTz wait_start;

	if (process == NULL || NumberOfProcess(process) >= SharedElementCount())
		return (BackendProfile){FOUND_NO_BACKEND};
	if (pid != MyProcPid && !MaySeeRole(process->roleId))
		return (BackendProfile){FOUND_NO_RIGHTS};
	if (!TakeSlotSnapshot(NumberOfProcess(process), &snapshot))
		return (BackendProfile){FOUND_UNSTABLE_SLOT};

	/*
	 * The phases of VACUUM, ANALYZE, CREATE INDEX and CLUSTER appear only in the history worker's samples. So while
	 * such a command reports a phase, prefer the samples even if the command is profiled.
	 */
	is_profiled = snapshot.slot->is_open && snapshot.slot->pid == pid && snapshot.slot->item_count > 0;
	if (!is_profiled || (MayHaveLiveSamples(NumberOfProcess(process)) && ReadStatus(process).progress.phase))
		found = ReadUnprofiledStatement(pid, process);
	if (is_profiled && found.result != FOUND_STATEMENT)
		found = ReadPublishedStatement(NumberOfProcess(process), &snapshot);

	wait_start = IsLockWait(found.wait_event) ? FindWaitStart(process) : 0;
	found.blocker = wait_start != 0 ? FindBlocker(NumberOfProcess(process), wait_start) : NO_BLOCKER;
	return found;
}

char *
ListBlockers(int pid)
{
	ArrayType *array = DatumGetArrayTypeP(DirectFunctionCall1(pg_blocking_pids, Int32GetDatum(pid)));
	const int32 *blockers = (const int32 *) ARR_DATA_PTR(array);
	List *pids = NIL;
	StringInfoData text;

	for (int i = 0; i < ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)); i++)
		pids = list_append_unique_int(pids, blockers[i] != 0 ? blockers[i] : PREPARED_BLOCKER);
	if (pids == NIL)
		return NULL;

	initStringInfo(&text);
	for (int i = 0; i < Min(list_length(pids), MAX_LISTED_BLOCKERS); i++)
		appendStringInfo(&text, "%s%s", i > 0 ? ", " : "", BlockerName(list_nth_int(pids, i)));
	if (list_length(pids) > MAX_LISTED_BLOCKERS)
		appendStringInfo(&text, " and %d more", list_length(pids) - MAX_LISTED_BLOCKERS);
	return text.data;
}
