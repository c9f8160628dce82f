/*
 * wait_findings.c
 *	  The HTML report's findings about waits: which of them a DBA would call out, and what each means.
 *
 * A finding is one of the boxes at the top of the report, which covers a "window": the history between two times. Wait
 * events with the same cause, such as all those of writing WAL, are summed. Some causes are rare on a healthy server,
 * and are reported as soon as they take MIN_FINDING_PERCENT of the time. Others are routine, such as reading data, and
 * are reported only when they are a bottleneck. A sleep that was asked for is no finding, and neither are the waits of
 * a parallel query's processes for each other.
 */
#include "postgres.h"

#include "output/report.h"

/* On a server that is nearly idle, a moment's wait is a large share of the time. Less than this is never reported. */
#define MIN_WAIT_US (USECS_PER_SEC / 2)

/* A routine wait must take this percentage of the time, and keep this many sessions waiting on average. */
#define MIN_ROUTINE_PERCENT 25
#define MIN_ROUTINE_SESSIONS 0.1

#define MAX_PREFIXES 4

typedef struct WaitCause
{
	/* How the names of its wait events begin. Case is ignored, because PostgreSQL 17 changed that of many. */
	const char *prefixes[MAX_PREFIXES];
	const char *heading;
	const char *meaning; /* HTML, as is the advice */
	const char *advice;
	bool is_routine;
} WaitCause;

/* The prefix of the cause for heavyweight locks in general. */
static const char any_lock[] = "Lock";

/* A wait belongs to the first cause that it matches. If that cause has no heading, the wait is never reported. */
static const WaitCause causes[] = {
	{{"IPC:SyncRep"}, "Waiting for a synchronous standby", "Commits waited for a standby to confirm them.",
		"See in <code>pg_stat_replication</code> whether it is slow, far away or down."},
	{{"IO:WALRead", "IO:WALCopyRead", "IO:WALSummaryRead"}, "Waiting to read WAL",
		"Replication or recovery read WAL from disk, as it does while it catches up.",
		"Look at the standby's or the slot's lag, and at the disk.", true},
	{{"IO:WAL", "LWLock:WALWrite", "LWLock:WALInsert", "LWLock:WALBufMapping"}, "Waiting for WAL",
		"WAL was written more slowly than sessions needed.", "Look at its disk, and at how often they commit.", true},
	{{"IO:BufFile"}, "Waiting for temporary files", "Sorts or hashes did not fit in <code>work_mem</code>.",
		"Sort or hash fewer rows, or raise it for this statement."},
	{{"IO:DataFileRead", "IO:DataFilePrefetch", "IO:Aio", "IPC:BufferIO"}, "Waiting to read data",
		"The pages were not in <code>shared_buffers</code>.", "Look for large scans, and at the disk.", true},
	{{"IO:DataFile"}, "Waiting to write data", "Tables or indexes were written or extended.",
		"Look for bulk loads and checkpoints, and at the disk.", true},
	{{"Lock:extend"}, "Waiting to extend a table", "Many sessions added pages to the same table or index at once.",
		"Load it from fewer sessions, or partition it."},
	{{any_lock}, "Waiting for locks", "Sessions queued for locks, and no single known holder stands out.",
		"Keep transactions short. <code>log_lock_waits</code> logs the holders."},
	{{"LWLock:Subtrans"}, "Contention on subtransactions", "Sessions queued to look up the parents of subtransactions.",
		"Look for a long transaction, and for those with more than 64 savepoints or <code>EXCEPTION</code> blocks."},
	{{"LWLock:MultiXact", "IPC:MultixactCreation"}, "Contention on multixacts",
		"Many transactions locked the same rows at once, as foreign keys and <code>FOR SHARE</code> do.",
		"Look for a row that many new rows refer to, and keep those transactions short."},
	{{"LWLock:LockManager", "LWLock:LockFastPath"}, "Contention on the lock table",
		"Statements took many locks each, as they do on a table with many partitions or indexes.",
		"Drop unused indexes, and filter by the partition key."},
	{{"BufferPin", "Buffer:BufferCleanup"}, "Waiting for a pinned page",
		"VACUUM or replay needed a page to itself, which a long query or an open cursor was reading.",
		"Close cursors sooner, and look for long queries on that table."},
	{{"LWLock:BufferContent", "Buffer:"}, "Contention on a page",
		"Many sessions used the same page at once, such as that of a hot row or the end of an index.",
		"Spread the work over more rows, or use fewer sessions."},
	{{"LWLock:BufferMapping"}, "Contention on shared buffers",
		"Pages were replaced at a high rate, because those in use did not fit in <code>shared_buffers</code>.",
		"Look for large scans, or raise that setting."},
	{{"LWLock:ProcArray", "IPC:ProcArrayGroupUpdate"}, "Contention on snapshots",
		"Very many sessions began and ended transactions at once.", "Make the connection pool smaller."},
	{{"LWLock:Parallel"}, NULL},
	{{"LWLock"}, "Contention on an internal lock", "Sessions queued for a structure in shared memory.",
		"Look the wait up in PostgreSQL's table of wait events."},
	{{"IPC:RecoveryConflict"}, "Replay waited for queries", "Queries on this standby needed what replay had to remove.",
		"Shorten them, or lower <code>max_standby_streaming_delay</code>."},
	{{"IPC:SafeSnapshot"}, "Waiting for a safe snapshot",
		"A <code>DEFERRABLE</code> transaction waited for serializable transactions that write to end.",
		"Shorten those, or run it at a quieter time."},
	{{"IPC:CheckpointStart", "IPC:CheckpointDone"}, "Waiting for a checkpoint",
		"A command needed a checkpoint, as a base backup and <code>DROP DATABASE</code> do.",
		"Run it at a quieter time, or ask a backup for a fast checkpoint."},
	{{"IPC:ArchiveCommand", "IPC:BackupWaitWalArchive"}, "Waiting for the WAL archive",
		"Archiving was slow or failing.", "See <code>pg_stat_archiver</code> and the server's log.", true},
	{{"Client:ClientWrite"}, "Waiting for clients to read",
		"Results were ready sooner than the client or the network took them.",
		"Fetch fewer rows or columns, and look at the client's load."},
	{{"Client:ClientRead"}, "Waiting for clients to send",
		"A statement needed more from its client, as <code>COPY FROM STDIN</code> does.",
		"Look at how fast the client makes its data, and at the network.", true},
	{{"Extension", "IPC:AppendReady"}, "Waiting in an extension",
		"This is often a foreign server's answer, as with <code>postgres_fdw</code> or <code>dblink</code>.",
		"Look at the other server, and at what is asked of it.", true},
	{{"IO"}, "Waiting for other files", "Sessions waited for the disk.",
		"Look the wait up in PostgreSQL's table of wait events.", true},
};

#define NO_CAUSE (-1)

static int
FindCause(const char *wait)
{
	for (int cause = 0; cause < (int) lengthof(causes); cause++)
		for (int i = 0; i < MAX_PREFIXES && causes[cause].prefixes[i]; i++)
			if (pg_strncasecmp(wait, causes[cause].prefixes[i], strlen(causes[cause].prefixes[i])) == 0)
				return causes[cause].heading ? cause : NO_CAUSE;
	return NO_CAUSE;
}

/* Returns the least time for which a cause is reported. */
static double
FindThreshold(const Window *window, const WaitCause *cause)
{
	double us = (double) window->total_us * (cause->is_routine ? MIN_ROUTINE_PERCENT : MIN_FINDING_PERCENT) / 100;
	double covered_us = 0;

	for (uint32 step = 0; cause->is_routine && step < window->store.header->used.steps; step++)
		covered_us += (double) window->store.steps[step].covered_us;
	return Max(Max(us, MIN_ROUTINE_SESSIONS * covered_us), MIN_WAIT_US);
}

/*
 * Returns a sentence that gives the time from the first to the last step with waits of this cause. A step is an
 * interval of ten seconds or more by which the history keeps time. The window must have such waits that the reader may
 * see.
 */
static const char *
DescribeWhenWaited(const Window *window, const int *wait_causes, int cause)
{
	int32 first = window->last;
	int32 last = window->first;
	TimestampTz since;

	for (uint32 step = 0; step < window->store.header->used.steps; step++)
	{
		foreach_entry (cursor, &window->store, step, SECTION_TIMES)
		{
			if (wait_causes[cursor.entry.measure] != cause ||
				HidesWaits(window, window->totals[cursor.entry.node].shown_as))
				continue;
			first = Min(first, window->store.steps[step].start);
			last = Max(last, window->store.steps[step].start + window->store.steps[step].buckets);
		}
	}
	since = Max(TimeOfBucket(first), StartOfWindow(window));
	return psprintf("Seen from about %s.", FormatRange(since, Min(TimeOfBucket(last), Max(window->now, since))));
}

/*
 * Returns the finding for one cause, or a zeroed one if it took too little time. wait_causes gives the index in
 * "causes", or NO_CAUSE, for each element of window->store.waits. Waits that are hidden from the reader do not count.
 */
static Finding
FindWaitsOfCause(const ReportPage *page, const int *wait_causes, int cause)
{
	const Window *window = page->window;
	StoreCounts used = window->store.header->used;
	int64 *by_wait = palloc0(used.waits * sizeof(int64));
	int64 *by_statement = palloc0(used.nodes * sizeof(int64));
	uint32 top_wait = RUNNING;
	uint32 top_statement = OTHER_NODE;
	const char *name;
	int64 us = 0;

	for (uint32 node = 0; node < used.nodes; node++)
	{
		const Total *total = &window->totals[node];

		for (uint32 at = total->waits; at != NO_WAITS && !HidesWaits(window, node); at = window->waits[at].next)
		{
			const WaitTotal *wait = &window->waits[at];

			if (wait_causes[wait->wait] != cause)
				continue;
			us += wait->us;
			by_wait[wait->wait] += wait->us;
			by_statement[total->top] += wait->us;
			top_wait = by_wait[wait->wait] > by_wait[top_wait] ? wait->wait : top_wait;
			top_statement = by_statement[total->top] > by_statement[top_statement] ? total->top : top_statement;
		}
	}
	pfree(by_wait);
	pfree(by_statement);
	if ((double) us < FindThreshold(window, &causes[cause]))
		return (Finding){0};
	name = ImportFromDatabase(window->store.waits[top_wait].text, InvalidOid);
	return (Finding){us, FindWaitType(name), causes[cause].heading,
		psprintf("%s The main wait was <code>%s</code>.", causes[cause].meaning, Escape(name, sizeof(WaitLabel))),
		DescribeWhenWaited(window, wait_causes, cause), top_statement, causes[cause].advice};
}

List *
AddWaitFindings(List *findings, const ReportPage *page, int64 blocker_us)
{
	const Store *store = &page->window->store;
	int *wait_causes = palloc(store->header->used.waits * sizeof(int));

	for (uint32 wait = 0; wait < store->header->used.waits; wait++)
		wait_causes[wait] = FindCause(store->waits[wait].text);
	for (int cause = 0; cause < (int) lengthof(causes); cause++)
	{
		Finding finding = FindWaitsOfCause(page, wait_causes, cause);

		if (causes[cause].prefixes[0] != any_lock || blocker_us < finding.us / 2)
			findings = AddFinding(findings, page, finding);
	}
	return findings;
}
