/*
 * sample.c
 *	  Takes one sample of one backend: decides whether it is at work, and for which stack node.
 *
 * Within a statement, the backend's slot says where it is. Outside one, the backend may be
 * idle, or busy with a message of which no hook has told it yet. Core's status tells those apart.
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

/* A backend's slot and its wait event, at one moment. */
typedef struct SlotReading
{
	SlotState state;
	uint32 call;
	int32 site;
	uint32 event;
	uint32 identified_count;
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

	return LOAD_ACQUIRE(slot->at.activation) == run && LOAD_ACQUIRE(position->run) == run ? plan_node
																						  : LOAD_ACQUIRE(slot->at.site);
}

/* A backend that keeps changing its call is counted under the last one that we read, at no particular site. */
static SlotReading
ReadSlot(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const uint32 *event = &ProcGlobal->allProcs[number].wait_event_info;
	SlotReading reading = {SLOT_IDLE, NO_CALL};

	for (int tries = 0; tries < MAX_TRIES; tries++)
	{
		reading.event = LOAD_ACQUIRE(*event);
		reading.identified_count = LOAD_ACQUIRE(slot->identified_count);
		if (!OwnsSlot(number))
			return reading;
		reading.state = LOAD_ACQUIRE(slot->state);
		reading.message = LOAD_ACQUIRE(slot->message);
		reading.call = LOAD_ACQUIRE(slot->call);
		reading.site = ReadSite(number);
		if (LOAD_ACQUIRE(slot->call) == reading.call && LOAD_ACQUIRE(*event) == reading.event &&
			LOAD_ACQUIRE(slot->identified_count) == reading.identified_count)
			return reading;
	}
	reading.site = SITE_OWN;
	return reading;
}

/* A holder that has ended its transaction may have passed the lock to another. Returns NULL if that is in doubt. */
static const KnownBlocker *
FindKnownBlocker(int number)
{
	static KnownBlocker *blockers;
	TimestampTz wait_start = FindWaitStart(&ProcGlobal->allProcs[number]);
	int32 pid = wait_start != 0 ? FindConfirmedBlocker(number, wait_start) : NO_BLOCKER;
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
	RecheckBlocker(number);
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

uint32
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

static void
Resolve(BackendSample *sample, uint32 node)
{
	sample->node = node;
	sample->kind = node == NO_STACK_NODE ? SAMPLE_IDLE : SAMPLE_RESOLVED;
}

/* The time of a call that has been overwritten still counts. The last bytes of an answer are sent after the commit. */
static uint32
ResolveReading(int number, const SlotReading *reading)
{
	bool is_sending = reading->event == WAIT_EVENT_CLIENT_WRITE &&
		(reading->state != SLOT_IN_STATEMENT || reading->site == SITE_COMMIT);
	uint32 node = ResolveSite(number, reading->call, is_sending ? SITE_SENDING : reading->site);

	return node != NO_STACK_NODE ? node : OTHER_NODE;
}

/* A utility statement's query id may hash its constants. So we use an id only if a backend has published it before. */
static uint32
ResolveByStatus(const PGPROC *process, const BackendStatus *status)
{
	uint32 node =
		status->query_id != 0 ? FindTopStatement(status->query_id, status->database, status->role) : NO_STACK_NODE;
	const char *text = node == NO_STACK_NODE ? ReadStatusText(process, status) : NULL;

	if (node != NO_STACK_NODE)
		return node;
	return text ? EnsureTextNode(NO_STACK_NODE, ROW_STATEMENT, text, status->database, status->role) : OTHER_NODE;
}

/* A fast-path call reaches no hook, and leaves the text and the start of the last statement in the status. */
static uint32
ResolveFastPathCall(int number, const BackendStatus *status)
{
	Oid role = OwnsSlot(number) ? LOAD(GetHistorySlot(number)->role) : InvalidOid;

	return EnsureTextNode(
		NO_STACK_NODE, ROW_OTHER, fast_path_label.text, status->database, OidIsValid(role) ? role : status->role);
}

/* Client backends have the first PGPROCs. In older servers one that has exited leaves its pid there, but not its latch.
 */
static bool
IsConnecting(int number, const BackendStatus *status)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];

	return number < MaxConnections && LOAD(process->procLatch.owner_pid) != 0 &&
		(status->pid == 0 || IsStartingUp(status->state));
}

static void
SampleConnecting(int number, const SlotReading *reading, BackendSample *sample)
{
	if (reading->call == NO_CALL)
	{
		sample->kind = SAMPLE_CONNECTING;
		sample->status = (BackendStatus){LOAD(ProcGlobal->allProcs[number].pid)};
	}
	else if (sample->status.pid != 0) /* without a status any more, it is disconnecting */
		Resolve(sample, ResolveReading(number, reading));
}

/*
 * Core calls a backend idle before it flushes the end of its answer, so a wait to write
 * still belongs to the statement. But once the backend has waited for the next message,
 * what it writes is a notification. Call this for each sample outside a statement.
 */
static bool
MayStillBeAnswering(int number, const SlotReading *reading)
{
	static TimestampTz *answered; /* by backend: the last message after which we saw it wait for another */

	if (answered == NULL)
		answered = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(TimestampTz));
	if (reading->event == WAIT_EVENT_CLIENT_READ)
		answered[number] = reading->message;
	return reading->event == WAIT_EVENT_CLIENT_WRITE && answered[number] != reading->message;
}

static bool
IsIdleWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_CLIENT || (event & WAIT_CLASS_MASK) == PG_WAIT_ACTIVITY;
}

static void
SampleOutsideStatement(int number, const SlotReading *reading, BackendSample *sample)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	const BackendStatus *status = &sample->status;
	bool is_writing = reading->event == WAIT_EVENT_CLIENT_WRITE && number < MaxConnections;
	bool is_answering = MayStillBeAnswering(number, reading);
	bool is_same_message;

	if (IsIdleWait(reading->event) && !is_writing)
		return;
	sample->status = ReadStatus(process);
	is_same_message = reading->message != 0 && reading->message == status->message;

	if (IsConnecting(number, status))
		SampleConnecting(number, reading, sample);
	else if (status->pid == 0 || !(IsAtWork(status) || (is_answering && is_same_message)))
		return;
	else if (status->state == STATE_FASTPATH)
		Resolve(sample, ResolveFastPathCall(number, status));
	else if (is_same_message && (reading->state == SLOT_IDLE || is_writing))
		Resolve(sample, ResolveReading(number, reading));
	else if (status->type != B_BACKEND || status->state == STATE_DISABLED)
		Resolve(sample, ResolveByStatus(process, status));
	else if (is_writing) /* an Execute that goes on sending rows which its portal has stored */
		Resolve(sample, EnsurePhaseNode(ResolveByStatus(process, status), SITE_SENDING));
	else
		sample->kind = SAMPLE_PARSING;
}

BackendSample
SampleBackend(int number, bool is_followed_by_default)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	const PGPROC *leader = LOAD(process->lockGroupLeader);
	SlotReading reading = ReadSlot(number);
	BackendSample sample = {
		SAMPLE_IDLE, NO_STACK_NODE, reading.event, leader ? NumberOfProcess(leader) : number, reading.identified_count};

	is_default_followed = is_followed_by_default;
	if (sample.leader >= SharedElementCount() || !IsFollowed(sample.leader))
		return sample;
	if (reading.state != SLOT_IN_STATEMENT && sample.leader == number)
		SampleOutsideStatement(number, &reading, &sample);

	/* A process that died in a statement leaves its slot as it was. Only its status is gone. */
	else if (ReadStatus(process).pid != 0)
		Resolve(&sample,
			reading.state == SLOT_IN_STATEMENT ? ResolveReading(number, &reading) : ResolveLeadersWork(sample.leader));

	if (sample.kind == SAMPLE_RESOLVED && IsLockWait(sample.event))
		sample.node = EnsureBlockerChain(number, sample.node);
	return sample;
}
