/*
 * executions.c
 *	  Times the client's statements, counts what they use, and adds them to this backend's history slot. An "execution"
 *	  of a statement has one "part" for each protocol message that works on it; see executions.h.
 */
#include "postgres.h"

#include "executor/instrument.h"
#include "lib/ilist.h"
#include "storage/ipc.h"
#include "tcop/pquery.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "history/backend.h"
#include "profile/profile.h"

/*
 * The latencies are counted in a hash table of cells. After this many probes a latency is dropped. Readers of the
 * history then find fewer latencies than executions, and show no percentiles.
 */
#define MAX_PROBES 32

/*
 * A Bind that neither plans nor starts a query reaches no hook. We later learn from core when it began, but not when it
 * ended. All the time up to its Execute counts if that is too short for the client to have paused in it, or if the Bind
 * had a reason to be slow: it waited for a lock, or its parameters are large.
 */
#define MAX_UNSEEN_BIND_US 200
#define LARGE_BIND_BYTES ((Size) 16 * 1024)

/* A message that our clock finds no longer than this may have ended in the microsecond in which it began. */
#define INSTANT_MESSAGE_US 2

/* Reading the time of day this often takes over a microsecond. The limit is for a clock that stands still. */
#define MOST_CLOCK_READS 200

typedef struct Execution
{
	uint32 call; /* the Call.serial that it counts for; NO_CALL if there is no execution */
	uint8 outcome;
	int32 sqlstate;
	uint64 statement_id;
	TimestampTz started;
	TimestampTz parsed_from; /* "started" is moved up over the pause after a Parse, and this is not */
	TimestampTz parsed_by;	 /* the end of the first part in which it ran, or of one that was set aside; 0 until then */
	uintptr_t portal;		 /* the address of its PortalExecution, or 0 */
	int64 us;
	int64 rows;
	int64 blocks_hit;
	int64 blocks_read;
	int64 wal_bytes;
	int64 temp_blocks;
} Execution;

/* The sum of the messages that have run a portal so far. It lives in the portal's memory. */
typedef struct PortalExecution
{
	MemoryContextCallback on_drop;
	dlist_node link; /* in open_portals */
	Execution sum;
} PortalExecution;

static dlist_head open_portals = DLIST_STATIC_INIT(open_portals);

/* The execution of the client's present statement, or of its last one if that may go on in a later message. */
static struct
{
	Execution sum;
	TimestampTz since;	   /* when the part that is in progress began; 0 between messages */
	int64 clock_offset_us; /* WallClock.offset_us at that time, to notice if the clock is set later */
	TimestampTz message;   /* core's timestamp of the message that had the last part */
	TimestampTz paused_at; /* when that ended */
	bool is_only_parsed;   /* the last part was a Parse */
	bool is_using;		   /* BeginUsage has subtracted core's counters from "sum", and EndUsage is still to add them */
	bool has_run;		   /* the statement has been executed, not only parsed or bound */
	bool has_parse;		   /* "sum" includes a Parse, so one that was set aside is not this execution's */
	PortalExecution *portal; /* that this execution is part of, or NULL */
} current;

/*
 * In a pipeline, the last statement that runs before the Sync gets the commit. This is an execution that awaits the
 * Sync while a later statement has only been parsed or bound. Its "call" is NO_CALL if there is none.
 */
static Execution awaiting_sync;

static inline void
AddToLatencyCell(EndedExecutions *ended, uint32 serial, int64 us)
{
	uint64 empty = ((uint64) serial << CELL_BIN_BITS | BinOfLatency(us)) << CELL_COUNT_BITS;
	uint32 at = (uint32) (empty * UINT64CONST(0x9E3779B97F4A7C15) >> 40);

	for (int probe = 0; probe < MAX_PROBES; probe++)
	{
		uint64 *cell = &ended->cells[(at + probe) % LATENCY_CELLS];
		uint64 old = LOAD(*cell);

		/* If the worker takes the cell meanwhile, the exchange fails and sets "old" to 0. */
		if (likely(old - empty < (1 << CELL_COUNT_BITS) - 1) && COMPARE_EXCHANGE(*cell, old, old + 1))
			return;
		if (old == 0)
		{
			STORE(*cell, empty + 1);
			STORE_RELEASE(ended->cells_begun, ended->cells_begun + 1);
			return;
		}
	}
}

/*
 * Queues a slow execution for the history worker. If the worker has fallen behind and the queue is full, does nothing.
 */
static pg_noinline void
AddSlowExecution(EndedExecutions *ended, const Execution *execution)
{
	SlowExecution *slow = &ended->slow[ended->slow_end % MAX_SLOW_EXECUTIONS];

	if (ended->slow_end - LOAD_ACQUIRE(ended->slow_read) >= MAX_SLOW_EXECUTIONS)
		return;
	*slow =
		(SlowExecution){execution->call, MyProcPid, execution->started, GetCurrentTimestamp(), execution->parsed_from,
			execution->parsed_by, execution->portal, execution->us, execution->sqlstate, execution->outcome};
	strlcpy(slow->application, application_name ? application_name : "", sizeof(slow->application));
	STORE_RELEASE(ended->slow_end, ended->slow_end + 1);
}

static inline void
AddToCount(int64 *counts, CountKind kind, int64 amount)
{
	if (amount != 0)
		FETCH_ADD(counts[kind - COUNT_ENDED], amount);
}

/* Adds an execution that has ended to the slot. */
static void
PublishExecution(const Execution *execution)
{
	HistorySlot *slot = my_history_slot;
	int64 *counts = slot->ended.counts[execution->call % MAX_CALLS];

	/*
	 * The slot's Calls are a ring. While a cursor was open, thousands of other statements may have overwritten its
	 * Call.
	 */
	if (unlikely(slot->calls[execution->call % MAX_CALLS].serial != execution->call))
	{
		ReportLoss(execution->statement_id);
		return;
	}
	AddToCount(counts, COUNT_ENDED, 1);
	AddToCount(counts, COUNT_US, execution->us);
	if (execution->us > LOAD(counts[COUNT_MAX_US - COUNT_ENDED]))
		STORE(counts[COUNT_MAX_US - COUNT_ENDED], execution->us);
	if (likely(execution->outcome == OUTCOME_FINISHED))
	{
		AddToCount(counts, COUNT_ROWS, execution->rows);
		AddToCount(counts, COUNT_BLOCKS_HIT, execution->blocks_hit);
		AddToCount(counts, COUNT_BLOCKS_READ, execution->blocks_read);
		AddToCount(counts, COUNT_WAL_BYTES, execution->wal_bytes);
		AddToCount(counts, COUNT_TEMP_BLOCKS, execution->temp_blocks);
	}
	else
		AddToCount(counts, COUNT_ERRORS, 1);
	AddToLatencyCell(&slot->ended, execution->call, execution->us);
	if (unlikely(execution->us >= SLOW_CALL_US))
		AddSlowExecution(&slot->ended, execution);
	STORE_RELEASE(slot->executions, slot->executions + 1);
}

/* Returns the sum of two parts of an execution. The earlier one may be empty. */
static pg_noinline Execution
JoinParts(const Execution *earlier, const Execution *later)
{
	Execution sum = *later;

	if (earlier->call == NO_CALL)
		return sum;
	if (earlier->outcome != OUTCOME_FINISHED)
	{
		sum.outcome = earlier->outcome;
		sum.sqlstate = earlier->sqlstate;
	}
	sum.started = earlier->started;
	sum.parsed_from = earlier->parsed_from;
	sum.parsed_by = earlier->parsed_by;
	sum.us += earlier->us;
	sum.rows += earlier->rows;
	sum.blocks_hit += earlier->blocks_hit;
	sum.blocks_read += earlier->blocks_read;
	sum.wal_bytes += earlier->wal_bytes;
	sum.temp_blocks += earlier->temp_blocks;
	return sum;
}

static void
SetPortal(PortalExecution *portal)
{
	current.portal = portal;
	STORE(my_history_slot->portal, (uintptr_t) portal);
}

static inline void
ForgetExecution(void)
{
	current.sum.call = NO_CALL;
	if (unlikely(current.portal))
		SetPortal(NULL);
	current.since = 0;
	current.has_run = current.is_using = current.has_parse = false;
}

/* Returns the key under which a Bind's time is set aside. That of a Parse is the statement's id itself. */
static inline uint64
KeyOfBind(uint64 statement_id, TimestampTz bind_message)
{
	return MixKey(statement_id, (uint64) bind_message);
}

/* Forgets an execution that has not run yet, but keeps the time of its Parse and Bind for when it goes on. */
static inline void
SetExecutionAside(void)
{
	uint64 id = current.sum.statement_id;

	if (unlikely(current.sum.call != NO_CALL) && current.since == 0)
		SetTimeAside((TimeSetAside){
			current.is_only_parsed ? id : KeyOfBind(id, current.message), current.sum.us, current.paused_at});
	ForgetExecution();
}

/*
 * Adds the time that was set aside under this key to an execution, and returns whether there was any. If that time was
 * long, its samples will explain the slow call.
 */
static pg_noinline bool
TakeBackTime(Execution *execution, uint64 key)
{
	TimeSetAside time = TakeTimeSetAside(key);

	if (time.us >= SLOW_CALL_US && time.us > execution->us)
	{
		execution->parsed_from = time.ended - time.us;
		execution->parsed_by = time.ended;
	}
	execution->us += time.us;
	execution->started -= time.us;
	return time.ended != 0;
}

static inline void
EndExecution(void)
{
	if (unlikely(current.portal))
		current.portal->sum = JoinParts(&current.portal->sum, &current.sum);
	else
		PublishExecution(&current.sum);
	ForgetExecution();
}

static inline void
EndAwaitingSync(void)
{
	if (awaiting_sync.call == NO_CALL)
		return;
	PublishExecution(&awaiting_sync);
	awaiting_sync.call = NO_CALL;
}

/*
 * The reset callback of a portal's memory, which ends the portal's execution. But a Sync's commit drops portals while
 * we are still timing that commit. If "current" is part of this portal's execution, it takes over the portal's sums,
 * and ends later.
 */
static void
OnPortalDrop(void *portal)
{
	const Execution *sum = &((const PortalExecution *) portal)->sum;

	dlist_delete(&((PortalExecution *) portal)->link);
	if (current.portal == portal)
	{
		current.sum = JoinParts(sum, &current.sum);
		SetPortal(NULL);
	}
	else if (sum->call != NO_CALL)
		PublishExecution(sum);
}

/*
 * Ends the executions of WITH HOLD cursors that are still open when the process exits, because core never drops those.
 */
static void
EndOpenPortals(int code, Datum argument)
{
	dlist_iter iter;

	dlist_foreach(iter, &open_portals)
	{
		Execution *sum = &dlist_container(PortalExecution, link, iter.cur)->sum;

		if (sum->call != NO_CALL)
			PublishExecution(sum);
		sum->call = NO_CALL;
	}
}

static PortalExecution *
AddPortalExecution(Portal portal)
{
	static bool ends_at_exit;
	PortalExecution *kept = MemoryContextAlloc(portal->portalContext, sizeof(PortalExecution));

	if (!ends_at_exit)
		on_shmem_exit(EndOpenPortals, 0);
	ends_at_exit = true;
	*kept = (PortalExecution){{OnPortalDrop, kept}};
	dlist_push_head(&open_portals, &kept->link);
	MemoryContextRegisterResetCallback(portal->portalContext, &kept->on_drop);
	return kept;
}

bool
KeepExecutionInPortal(Portal portal)
{
	PortalExecution *kept;

	if (current.since == 0)
		return false;
	kept = FindResetCallback(portal->portalContext, OnPortalDrop);

	/* A portal that was read to its end by one message has been counted already, so a further fetch must not count. */
	if (kept == NULL && portal->atEnd && !portal->atStart)
	{
		ForgetExecution();
		return false;
	}
	SetPortal(kept ? kept : AddPortalExecution(portal));
	current.sum.portal = (uintptr_t) current.portal;
	return kept == NULL;
}

/*
 * Returns when the present part of the execution began. ActivePortal is NULL if we only learn of the statement from its
 * error.
 */
static inline TimestampTz
FindStartOfPart(void)
{
	if (unlikely(client.parsing_since == 0))
		return GetCurrentTimestamp();

	/*
	 * If the portal's Bind is later than the last message that we timed, it reached no hook, and its time has not been
	 * counted yet; see MAX_UNSEEN_BIND_US. Otherwise the part begins with the statement's parsing.
	 */
	if (client.bind_message == client.message || client.bind_message <= current.message || ActivePortal == NULL)
		return client.parsing_since;
	return client.message - client.bind_message <= MAX_UNSEEN_BIND_US || LastLockWait() >= client.bind_message ||
			MemoryContextMemAllocated(ActivePortal->portalContext, false) > LARGE_BIND_BYTES
		? client.bind_message
		: client.message;
}

void
BeginExecutionPart(uint64 statement_id)
{
	bool may_go_on = current.sum.call != NO_CALL && !current.has_run && current.sum.statement_id == statement_id;
	bool has_seen_bind = may_go_on && client.bind_message == current.message && client.bind_message != client.message;
	TimestampTz since = FindStartOfPart();

	/* The Parse may have come hours before the Bind. Keep its duration, but move its start up to now. */
	if (may_go_on && !has_seen_bind && current.is_only_parsed && client.phase != PHASE_PARSING)
	{
		current.sum.started = since - current.sum.us;
		current.has_parse = true;
	}
	else if (!has_seen_bind)
	{
		if (current.has_run && current.portal)
			EndExecution();
		else if (current.has_run)
		{
			awaiting_sync = current.sum;
			ForgetExecution();
		}
		else
			SetExecutionAside();
		current.sum = (Execution){
			.outcome = OUTCOME_FINISHED, .statement_id = statement_id, .started = since, .parsed_from = since};
	}
	if (unlikely(set_aside_count > 0) && client.phase != PHASE_PARSING && client.utility != T_ExecuteStmt)
	{
		if (client.bind_message != client.message && !has_seen_bind)
			current.has_parse |= TakeBackTime(&current.sum, KeyOfBind(statement_id, client.bind_message));
		if (!current.has_parse)
			current.has_parse = TakeBackTime(&current.sum, statement_id);
	}
	current.since = since;
	current.clock_offset_us = LOAD(GetHistoryCommon()->clock.offset_us);
	current.message = client.message;
}

void
SetExecutionsCall(uint32 serial)
{
	if (likely(current.since != 0))
		current.sum.call = serial;
}

static inline void
AddUsage(int sign)
{
	current.sum.blocks_hit += sign * (int64) pgBufferUsage.shared_blks_hit;
	current.sum.blocks_read += sign * (int64) pgBufferUsage.shared_blks_read;
	current.sum.wal_bytes += sign * (int64) pgWalUsage.wal_bytes;
	current.sum.temp_blocks += sign * (int64) pgBufferUsage.temp_blks_written;
}

void
BeginUsage(void)
{
	EndAwaitingSync();
	if ((current.is_using = current.since != 0))
		AddUsage(-1);
}

/* Core has added the usage of parallel workers to ours by the end of a run. */
void
EndUsage(uint64 rows)
{
	if (!current.is_using)
		return;
	AddUsage(1);
	current.sum.rows += (int64) rows;
	current.is_using = false;
	current.has_run = true;
}

/*
 * Core gives a Sync no timestamp, so its commit is timed from now. But the check of a deferred unique constraint can
 * wait for a lock before any hook tells us of the commit. It is then timed from the start of that wait.
 */
void
BeginExecutionsCommit(void)
{
	if (unlikely(awaiting_sync.call != NO_CALL) && current.since == 0)
	{
		SetExecutionAside();
		current.sum = awaiting_sync;
		current.has_run = true;
		awaiting_sync.call = NO_CALL;
	}
	EndAwaitingSync();
	if (!current.has_run || current.since != 0)
		return;
	current.since = LastLockWait() > current.paused_at ? LastLockWait() : ReadWallClock(&GetHistoryCommon()->clock);
	current.clock_offset_us = LOAD(GetHistoryCommon()->clock.offset_us);
}

static inline void
StopClock(void)
{
	int64 us = MeasureSince(&GetHistoryCommon()->clock, current.since, current.clock_offset_us);

	current.sum.us += us;
	current.paused_at = current.since + us;
	if (current.has_run && current.sum.parsed_by == 0)
		current.sum.parsed_by = current.paused_at;
	current.since = 0;
}

/*
 * The backend and the worker both tell messages apart by core's timestamps, which count microseconds. A fast CPU can
 * execute a prepared BEGIN in less. If the next message is waiting, it would get the same timestamp, and its error or
 * its wait for a lock would be charged to the BEGIN. So we wait for the rest of the microsecond.
 */
static pg_noinline void
AwaitNextTimestamp(void)
{
	for (int reads = 0; reads < MOST_CLOCK_READS && GetCurrentTimestamp() == current.message; reads++)
		continue;
}

void
EndExecutionPart(StatementPhase phase, bool awaits_sync)
{
	if (current.since == 0)
		return;
	StopClock();
	current.is_only_parsed = phase == PHASE_PARSING;
	if (current.has_run && !awaits_sync)
		EndExecution();
	if (unlikely(current.paused_at - current.message <= INSTANT_MESSAGE_US))
		AwaitNextTimestamp();
}

static void
SetFailed(Execution *execution)
{
	execution->outcome = proc_exit_inprogress ? OUTCOME_TERMINATED : OUTCOME_FAILED;
	execution->sqlstate = client.sqlstate;
}

/*
 * If the present execution has run and only awaits its Sync, the error is a later message's, and this one has finished.
 */
void
AbortExecutions(void)
{
	EndAwaitingSync();
	if (current.since != 0 && current.sum.call != NO_CALL)
	{
		current.has_run = true;
		StopClock();
		SetFailed(&current.sum);
	}
	if (current.has_run)
		EndExecution();
	else
		SetExecutionAside();
}

void
AddWholeExecution(uint32 serial, uint64 statement_id, TimestampTz started, bool has_failed)
{
	Execution execution = {serial, OUTCOME_FINISHED, .started = started, .us = MeasureBySystemClocks(started, 0)};

	execution.parsed_from = started;
	execution.parsed_by = started + execution.us;
	if (has_failed)
	{
		/* A Bind that fails before any hook is the execution that its Parse belongs to. */
		if (current.since == 0 && !current.has_run)
			SetExecutionAside();
		TakeBackTime(&execution, statement_id);
		SetFailed(&execution);
	}
	PublishExecution(&execution);
}
