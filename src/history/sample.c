/*
 * sample.c
 *	  Decides whether a backend counts, and under what name: from its trail, and between hooks from its status.
 */
#include "postgres.h"

#include "storage/procarray.h"
#include "utils/memutils.h"

#include "history/store.h"
#include "history/worker.h"
#include "sampler/sampler.h"
#include "shmem.h"

#define MAX_TRIES 3

/* A queue is named through to the session at its head, if that is no further than this. */
#define MAX_BLOCKERS 3

/* A backend's trail and its wait, at one moment. */
typedef struct SlotReading
{
	uint32 call;
	int32 site;
	uint32 event;
	bool is_in_hook;
	TimestampTz message;
} SlotReading;

/* The blocker of a backend's wait, as it was when the worker had just been told of it. */
typedef struct KnownBlocker
{
	TimestampTz wait_start;
	int32 pid;
	const PGPROC *process;
	TimestampTz transaction;
} KnownBlocker;

static bool is_default_followed;

static bool
OwnsSlot(int number)
{
	return LOAD_ACQUIRE(GetHistorySlot(number)->pid) == LOAD(ProcGlobal->allProcs[number].pid);
}

static bool
IsFollowed(int number)
{
	return OwnsSlot(number) ? LOAD(GetHistorySlot(number)->is_followed) : is_default_followed;
}

static int32
ReadSite(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const Position *position = GetSharedPosition(number);
	uintptr_t run = LOAD_ACQUIRE(position->run);
	int32 plan_node = LOAD_ACQUIRE(position->node);

	return LOAD_ACQUIRE(slot->at.owner) == run && LOAD_ACQUIRE(position->run) == run ? plan_node
																					 : LOAD_ACQUIRE(slot->at.site);
}

/* A backend that keeps changing its call is counted under the last, with no item. */
static SlotReading
ReadSlot(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const uint32 *event = &ProcGlobal->allProcs[number].wait_event_info;
	SlotReading reading = {.event = LOAD_ACQUIRE(*event)};

	if (!OwnsSlot(number))
		return reading;
	for (int tries = 0; tries < MAX_TRIES; tries++)
	{
		reading = (SlotReading){.event = LOAD_ACQUIRE(*event)};
		reading.message = LOAD_ACQUIRE(slot->message);
		reading.call = LOAD_ACQUIRE(slot->call);
		reading.is_in_hook = LOAD_ACQUIRE(slot->is_in_hook);
		reading.site = ReadSite(number);
		if (LOAD_ACQUIRE(slot->call) == reading.call && LOAD_ACQUIRE(*event) == reading.event)
			return reading;
	}
	reading.site = SITE_OWN;
	return reading;
}

static bool
IsIdleWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_CLIENT || (event & WAIT_CLASS_MASK) == PG_WAIT_ACTIVITY;
}

/* A utility statement's id may hash its constants. So an id counts only if a hook has vouched for it before. */
static uint32
ResolveByStatus(const PGPROC *process, const BackendStatus *status)
{
	uint32 node =
		status->query_id != 0 ? FindTopStatement(status->query_id, status->database, status->role) : NO_STACK_NODE;
	const char *text = node == NO_STACK_NODE ? ReadStatusText(process, status) : NULL;

	if (node == NO_STACK_NODE)
		node = text ? EnsureTextNode(NO_STACK_NODE, ROW_STATEMENT, text, status->database, status->role) : OTHER_NODE;
	return status->type == B_BACKEND && status->state == STATE_RUNNING ? EnsurePhaseNode(node, SITE_PARSING) : node;
}

static uint32
ResolveBetweenHooks(int number, const SlotReading *reading)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	BackendStatus status = ReadStatus(process);
	uint32 node = NO_STACK_NODE;

	if (status.pid == 0 || !IsAtWork(&status))
		return NO_STACK_NODE;
	if (reading->call != NO_CALL && reading->message == status.message && reading->site != SITE_PARSING)
		node = ResolveSite(number, reading->call, reading->site);
	return node != NO_STACK_NODE ? node : ResolveByStatus(process, &status);
}

/* A holder that has ended its transaction may have passed the lock to another. Returns NULL if that is in doubt. */
static const KnownBlocker *
FindKnownBlocker(int number)
{
	static KnownBlocker *blockers;
	TimestampTz wait_start = FindWaitStart(&ProcGlobal->allProcs[number]);
	int32 pid = wait_start != 0 ? FindPresentBlocker(number, wait_start) : NO_BLOCKER;
	KnownBlocker *known;
	BackendStatus status;

	if (pid == NO_BLOCKER)
		return NULL;
	if (blockers == NULL)
		blockers = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(KnownBlocker));
	known = &blockers[number];
	if (known->wait_start != wait_start || known->pid != pid)
	{
		*known = (KnownBlocker){wait_start, pid, pid == PREPARED_BLOCKER ? NULL : BackendPidGetProc(pid)};
		known->transaction = known->process ? ReadStatus(known->process).transaction : 0;
	}
	status = known->process ? ReadStatus(known->process) : (BackendStatus){0};
	if (pid == PREPARED_BLOCKER || (status.pid == pid && status.transaction == known->transaction))
		return known;
	known->wait_start = 0;
	DoubtBlocker(number);
	return NULL;
}

static uint32
EnsureBlockerNode(uint32 waiter, const PGPROC *process)
{
	BackendStatus status = process ? ReadStatus(process) : (BackendStatus){0};
	const char *text;
	bool is_idle;

	if (process == NULL)
		return EnsureTextNode(waiter, ROW_BLOCKER, BLOCKED_BY "a prepared transaction", InvalidOid, InvalidOid);
	if (status.pid == 0 || !IsFollowed(NumberOfProcess(process)) || !(text = ReadStatusText(process, &status)))
		return EnsureTextNode(waiter, ROW_BLOCKER, BLOCKED_BY "a session that is not followed", InvalidOid, InvalidOid);
	is_idle = status.state != STATE_DISABLED && !IsAtWork(&status);
	text = psprintf(BLOCKED_BY "%s%s",
		!is_idle					  ? ""
			: status.transaction != 0 ? "idle in transaction: "
									  : "idle: ",
		text);
	return EnsureTextNode(waiter, ROW_BLOCKER, text, status.database, status.role);
}

static uint32
EnsureBlockerChain(int number, uint32 node)
{
	const KnownBlocker *blocker;

	for (int i = 0; i < MAX_BLOCKERS && (blocker = FindKnownBlocker(number)) != NULL; i++)
	{
		node = EnsureBlockerNode(node, blocker->process);
		if (blocker->process == NULL || (number = NumberOfProcess(blocker->process)) >= SharedElementCount())
			break;
	}
	return node;
}

/*
 * The time of a call that cannot be named any more still counts. A process that died in a hook leaves its trail as it
 * was, and in older servers its pid in the PGPROC. Only its status is gone.
 */
static uint32
ResolveReading(int number, const SlotReading *reading, int leader)
{
	uint32 node;

	if (!reading->is_in_hook && leader == number)
		return ResolveBetweenHooks(number, reading);
	if (ReadStatus(&ProcGlobal->allProcs[number]).pid == 0)
		return NO_STACK_NODE;
	if (!reading->is_in_hook)
		return ResolveLeadersWork(leader);
	node = ResolveSite(number, reading->call, reading->site);
	return node != NO_STACK_NODE ? node : OTHER_NODE;
}

BackendSample
SampleBackend(int number, bool is_followed_by_default)
{
	const PGPROC *leader = LOAD(ProcGlobal->allProcs[number].lockGroupLeader);
	SlotReading reading = ReadSlot(number);
	BackendSample sample = {NO_STACK_NODE, reading.event, leader ? NumberOfProcess(leader) : number};

	is_default_followed = is_followed_by_default;
	if ((!reading.is_in_hook && IsIdleWait(reading.event)) || sample.leader >= SharedElementCount() ||
		!IsFollowed(sample.leader))
		return sample;
	sample.node = ResolveReading(number, &reading, sample.leader);
	if (sample.node != NO_STACK_NODE && IsLockWait(sample.event))
		sample.node = EnsureBlockerChain(number, sample.node);
	return sample;
}
