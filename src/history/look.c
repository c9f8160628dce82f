/*
 * look.c
 *	  Decides whether a backend counts, and under what name: from its trail, and between hooks from its status.
 */
#include "postgres.h"

#include "storage/procarray.h"
#include "utils/memutils.h"

#include "history/look.h"
#include "history/names.h"
#include "history/store.h"
#include "sampler/blockers.h"
#include "shmem.h"

#define MAX_TRIES 3

/* A queue is named through to the session at its head, if that is no further than this. */
#define MAX_BLOCKERS 3

/* A backend's trail and its wait, at one moment. */
typedef struct Glimpse
{
	uint32 call;
	int32 item;
	uint32 event;
	bool is_in_hook;
	TimestampTz message;
} Glimpse;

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
OwnsTrail(int number)
{
	return ACQUIRE(GetSharedTrail(number)->pid) == LOAD(ProcGlobal->allProcs[number].pid);
}

static bool
IsFollowed(int number)
{
	return OwnsTrail(number) ? LOAD(GetSharedTrail(number)->is_followed) : is_default_followed;
}

static int32
ReadItem(int number)
{
	const Trail *trail = GetSharedTrail(number);
	const Position *position = GetSharedPosition(number);
	uintptr_t run = ACQUIRE(position->run);
	int32 node = ACQUIRE(position->node);

	return ACQUIRE(trail->owner) == run && ACQUIRE(position->run) == run ? node : ACQUIRE(trail->item);
}

/* A backend that keeps changing its call is counted under the last, with no item. */
static Glimpse
TakeGlimpse(int number)
{
	const Trail *trail = GetSharedTrail(number);
	const uint32 *event = &ProcGlobal->allProcs[number].wait_event_info;
	Glimpse glimpse = {.event = ACQUIRE(*event)};

	if (!OwnsTrail(number))
		return glimpse;
	for (int tries = 0; tries < MAX_TRIES; tries++)
	{
		glimpse = (Glimpse){.event = ACQUIRE(*event)};
		glimpse.message = ACQUIRE(trail->message);
		glimpse.call = ACQUIRE(trail->call);
		glimpse.is_in_hook = ACQUIRE(trail->is_in_hook);
		glimpse.item = ReadItem(number);
		if (ACQUIRE(trail->call) == glimpse.call && ACQUIRE(*event) == glimpse.event)
			return glimpse;
	}
	glimpse.item = PHASE_OWN;
	return glimpse;
}

static bool
IsIdleWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_CLIENT || (event & WAIT_CLASS_MASK) == PG_WAIT_ACTIVITY;
}

/* A utility statement's id may hash its constants. So an id counts only if a hook has vouched for it before. */
static uint32
NameByStatus(const PGPROC *process, const Status *status)
{
	uint32 name = status->query_id != 0 ? FindTopStatement(status->query_id, status->database, status->role) : NO_NAME;
	const char *text = name == NO_NAME ? ReadStatusText(process, status) : NULL;

	if (name == NO_NAME)
		name = text ? NameText(NO_NAME, ROW_STATEMENT, text, status->database, status->role) : OTHER_NAME;
	return status->type == B_BACKEND && status->state == STATE_RUNNING ? NamePhase(name, PHASE_PARSING) : name;
}

static uint32
NameBetweenHooks(int number, const Glimpse *glimpse)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	Status status = ReadStatus(process);
	uint32 name = NO_NAME;

	if (status.pid == 0 || !IsAtWork(&status))
		return NO_NAME;
	if (glimpse->call != NO_CALL && glimpse->message == status.message && glimpse->item != PHASE_PARSING)
		name = NameItem(number, glimpse->call, glimpse->item);
	return name != NO_NAME ? name : NameByStatus(process, &status);
}

/* A holder that has ended its transaction may have passed the lock to another. Returns NULL if that is in doubt. */
static const KnownBlocker *
FindKnownBlocker(int number)
{
	static KnownBlocker *blockers;
	TimestampTz wait_start = FindWaitStart(&ProcGlobal->allProcs[number]);
	int32 pid = wait_start != 0 ? FindPresentBlocker(number, wait_start) : NO_BLOCKER;
	KnownBlocker *known;
	Status status;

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
	status = known->process ? ReadStatus(known->process) : (Status){0};
	if (pid == PREPARED_BLOCKER || (status.pid == pid && status.transaction == known->transaction))
		return known;
	known->wait_start = 0;
	DoubtBlocker(number);
	return NULL;
}

static uint32
NameBlocker(uint32 waiter, const PGPROC *process)
{
	Status status = process ? ReadStatus(process) : (Status){0};
	const char *text;
	bool is_idle;

	if (process == NULL)
		return NameText(waiter, ROW_OTHER, BLOCKED_BY "a prepared transaction", InvalidOid, InvalidOid);
	if (status.pid == 0 || !IsFollowed(NumberOfProcess(process)) || !(text = ReadStatusText(process, &status)))
		return NameText(waiter, ROW_OTHER, BLOCKED_BY "a session that is not followed", InvalidOid, InvalidOid);
	is_idle = status.state != STATE_DISABLED && !IsAtWork(&status);
	text = psprintf(BLOCKED_BY "%s%s",
		!is_idle					  ? ""
			: status.transaction != 0 ? "idle in transaction: "
									  : "idle: ",
		text);
	return NameText(waiter, ROW_OTHER, text, status.database, status.role);
}

static uint32
NameBlockersOf(int number, uint32 name)
{
	const KnownBlocker *blocker;

	for (int i = 0; i < MAX_BLOCKERS && (blocker = FindKnownBlocker(number)) != NULL; i++)
	{
		name = NameBlocker(name, blocker->process);
		if (blocker->process == NULL || (number = NumberOfProcess(blocker->process)) >= SharedElementCount())
			break;
	}
	return name;
}

/*
 * The time of a call that cannot be named any more still counts. A process that died in a hook leaves its trail as it
 * was, and in older servers its pid in the PGPROC. Only its status is gone.
 */
static uint32
NameGlimpse(int number, const Glimpse *glimpse, int leader)
{
	uint32 name;

	if (!glimpse->is_in_hook && leader == number)
		return NameBetweenHooks(number, glimpse);
	if (ReadStatus(&ProcGlobal->allProcs[number]).pid == 0)
		return NO_NAME;
	if (!glimpse->is_in_hook)
		return NameLeadersWork(leader);
	name = NameItem(number, glimpse->call, glimpse->item);
	return name != NO_NAME ? name : OTHER_NAME;
}

Look
LookAtBackend(int number, bool is_followed_by_default)
{
	const PGPROC *leader = LOAD(ProcGlobal->allProcs[number].lockGroupLeader);
	Glimpse glimpse = TakeGlimpse(number);
	Look look = {NO_NAME, glimpse.event, leader ? NumberOfProcess(leader) : number};

	is_default_followed = is_followed_by_default;
	if ((!glimpse.is_in_hook && IsIdleWait(glimpse.event)) || look.leader >= SharedElementCount() ||
		!IsFollowed(look.leader))
		return look;
	look.name = NameGlimpse(number, &glimpse, look.leader);
	if (look.name != NO_NAME && IsLockWait(look.event))
		look.name = NameBlockersOf(number, look.name);
	return look;
}
