/*
 * wait_findings.c
 *	  The HTML report's findings about waits: which of them a DBA would call out, and what each means.
 *
 * Wait events with the same cause are summed, as are all those of writing WAL. Some causes are rare on a healthy
 * server, and are reported as soon as they take MIN_FINDING_PERCENT of the time. Others are routine, such as reading
 * data, and are reported only when they are a bottleneck. A sleep that was asked for is no finding, and neither are the
 * waits of a parallel query's processes for each other.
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
	const char *meaning; /* HTML */
	bool is_routine;
} WaitCause;

/* The prefix of the cause for heavyweight locks in general. */
static const char any_lock[] = "Lock";

/* A wait belongs to the first cause that it matches. */
static const WaitCause causes[] = {
	{{"IPC:SyncRep"}, "Waiting for a synchronous standby",
		"Commits waited for a standby to confirm them. It was slow, far away or down; see "
		"<code>pg_stat_replication</code>."},
	{{"IO:WAL", "LWLock:WALWrite", "LWLock:WALInsert", "LWLock:WALBufMapping"}, "Waiting for WAL",
		"WAL was written more slowly than sessions needed. Look at its disk, and at how often they commit.", true},
	{{"IO:BufFile"}, "Waiting for temporary files", "Sorts or hashes did not fit in <code>work_mem</code>."},
	{{"IO:DataFileRead", "IO:DataFilePrefetch", "IO:Aio", "IPC:BufferIO"}, "Waiting to read data",
		"The pages were not in <code>shared_buffers</code>. Look for large scans, and at the disk.", true},
	{{"IO:DataFile"}, "Waiting to write data",
		"Tables or indexes were written or extended. Look for bulk loads and checkpoints, and at the disk.", true},
	{{"Lock:extend"}, "Waiting to extend a table", "Many sessions added pages to the same table or index at once."},
	{{any_lock}, "Waiting for locks", "Sessions queued for locks, and no single known holder stands out."},
	{{"LWLock:Subtrans"}, "Contention on subtransactions",
		"Look for a long transaction, and for those with more than 64 savepoints or <code>EXCEPTION</code> blocks."},
	{{"LWLock:MultiXact", "IPC:MultixactCreation"}, "Contention on multixacts",
		"Many transactions locked the same rows at once, as foreign keys and <code>FOR SHARE</code> do."},
	{{"LWLock:LockManager", "LWLock:LockFastPath"}, "Contention on the lock table",
		"Statements took many locks each, as they do on a table with many partitions or indexes."},
	{{"BufferPin", "Buffer:BufferCleanup"}, "Waiting for a pinned page",
		"VACUUM or replay needed a page to itself, which a long query or an open cursor was reading."},
	{{"LWLock:BufferContent", "Buffer:"}, "Contention on a page",
		"Many sessions used the same page at once, such as that of a hot row or the end of an index."},
	{{"LWLock:BufferMapping"}, "Contention on shared buffers",
		"Pages were replaced at a high rate, because those in use did not fit in <code>shared_buffers</code>."},
	{{"LWLock:ProcArray", "IPC:ProcArrayGroupUpdate"}, "Contention on snapshots",
		"Very many sessions began and ended transactions at once. A smaller connection pool may help."},
	{{"LWLock:Parallel"}, NULL},
	{{"LWLock"}, "Contention on an internal lock",
		"Sessions queued for a structure in shared memory. PostgreSQL's table of wait events says which."},
	{{"IPC:RecoveryConflict"}, "Replay waited for queries",
		"Queries on this standby needed what replay had to remove; see <code>max_standby_streaming_delay</code>."},
	{{"IPC:SafeSnapshot"}, "Waiting for a safe snapshot",
		"A <code>DEFERRABLE</code> transaction waited for serializable transactions that write to end."},
	{{"IPC:CheckpointStart", "IPC:CheckpointDone"}, "Waiting for a checkpoint",
		"A command needed a checkpoint, as a base backup and <code>DROP DATABASE</code> do."},
	{{"IPC:ArchiveCommand", "IPC:BackupWaitWalArchive"}, "Waiting for the WAL archive",
		"Archiving was slow or failing; see <code>pg_stat_archiver</code>.", true},
	{{"Client:ClientWrite"}, "Waiting for clients to read",
		"Results were ready sooner than the client or the network took them."},
	{{"Client:ClientRead"}, "Waiting for clients to send",
		"A statement needed more from its client, as <code>COPY FROM STDIN</code> does.", true},
	{{"Extension", "IPC:AppendReady"}, "Waiting in an extension",
		"This is often a foreign server's answer, as with <code>postgres_fdw</code> or <code>dblink</code>.", true},
	{{"IO"}, "Waiting for other files", "PostgreSQL's table of wait events says which.", true},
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
 * Returns the finding for one cause, or a zeroed one if it took too little time. wait_causes has the cause of each of
 * the store's waits. Waits that are hidden from the reader do not count.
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
		psprintf("%s<br><small>Chiefly <code>%s</code>. Waiting longest: %s</small>", causes[cause].meaning,
			Escape(name, sizeof(WaitLabel)), QuoteNode(page, top_statement))};
}

List *
AddWaitFindings(List *findings, const ReportPage *page, bool has_named_blocker)
{
	const Store *store = &page->window->store;
	int *wait_causes = palloc(store->header->used.waits * sizeof(int));

	for (uint32 wait = 0; wait < store->header->used.waits; wait++)
		wait_causes[wait] = FindCause(store->waits[wait].text);
	for (int cause = 0; cause < (int) lengthof(causes); cause++)
		if (causes[cause].prefixes[0] != any_lock || !has_named_blocker)
			findings = AddFinding(findings, page, FindWaitsOfCause(page, wait_causes, cause));
	return findings;
}
