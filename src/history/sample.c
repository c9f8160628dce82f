/*
 * sample.c
 *	  Turns a reading of one backend into a sample for the history: whether it is at work, and in which stack node.
 *
 * Within a statement, the backend's history slot says where it is, as a Call and a site (a plan node, line or phase);
 * see backend.h. Outside a statement, the backend may be idle, or busy with a message that has not reached any of our
 * hooks yet. Its status in pg_stat_activity tells those cases apart.
 *
 * A sample that finds a lock wait goes to a further node, below the waiter's, which names the lock's holder.
 *
 * Throughout, "number" is the index of the backend's PGPROC. A stack node is one call path in the history's store
 * (store.h), and a backend is "followed" if it has pg_tsc_instr.history on.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/worker.h"

/* The server's pg_tsc_instr.history, as last passed to SampleBackend. */
static bool is_default_followed;

bool
IsFollowed(int number)
{
	return OwnsSlot(number) ? LOAD(GetHistorySlot(number)->is_followed) : is_default_followed;
}

/* Gives a sample its node. With NO_STACK_NODE, the sample counts as idle. */
static void
SetSampleNode(BackendSample *sample, uint32 node)
{
	sample->node = node;
	sample->kind = node == NO_STACK_NODE ? SAMPLE_IDLE : SAMPLE_RESOLVED;
}

/*
 * Gives a sample the node for the call and site that were read from a slot. If the call has been overwritten, that is
 * OTHER_NODE, so that the time still counts. The last bytes of a result are sent after the commit, so a wait to write
 * to the client during or after the commit counts as sending.
 */
static void
ResolveReading(int number, const BackendReading *reading, BackendSample *sample)
{
	bool is_sending = reading->event == WAIT_EVENT_CLIENT_WRITE &&
		(reading->state != SLOT_IN_STATEMENT || reading->site == SITE_COMMIT);
	uint32 node = ResolveSite(number, reading->call, is_sending ? SITE_SENDING : reading->site);

	SetSampleNode(sample, node != NO_STACK_NODE ? node : OTHER_NODE);
	sample->tags = reading->tags;
	sample->call = reading->call;
}

uint32
ResolveBackend(int number)
{
	BackendReading reading = ReadSlot(number);

	return reading.state == SLOT_IN_STATEMENT ? ResolveSite(number, reading.call, reading.site) : NO_STACK_NODE;
}

/* Returns the serial of a backend's newest top-level call with the query id and role of its status, or NO_CALL. */
static uint32
FindCallByStatus(int number, const BackendStatus *status)
{
	const HistorySlot *slot = GetHistorySlot(number);
	uint32 last = LOAD_ACQUIRE(slot->last_serial);

	for (uint32 age = 0; age < LOAD(slot->used_calls) && status->query_id != 0; age++)
	{
		const Call *call = &slot->calls[(last - age) % MAX_CALLS];

		if (call->facts.query_id == status->query_id && call->facts.caller == NO_CALL &&
			call->facts.database == status->database && call->facts.role == status->role)
			return LOAD(call->serial);
	}
	return NO_CALL;
}

/*
 * Returns the statement of a backend whose slot does not say what it is doing. The status has only the beginning of a
 * long text, so a call of the backend's that has the same query id is preferred.
 */
static uint32
ResolveByStatus(const PGPROC *process, const BackendStatus *status)
{
	int number = NumberOfProcess(process);
	uint32 node = ResolveSite(number, FindCallByStatus(number, status), SITE_OWN);
	const char *text = node == NO_STACK_NODE ? ReadStatusText(process, status) : NULL;

	if (node != NO_STACK_NODE)
		return node;
	return text ? EnsureTopStatement(IdOfStatusText(process), text, status->database, status->role) : OTHER_NODE;
}

/*
 * Returns the node for fast-path function calls. Such a call reaches no hook, and its status still has the text and the
 * start time of the previous statement.
 */
static uint32
ResolveFastPathCall(int number, const BackendStatus *status)
{
	Oid role = OwnsSlot(number) ? LOAD(GetHistorySlot(number)->role) : InvalidOid;

	return EnsureRequestNode(&fast_path_label, status->database, OidIsValid(role) ? role : status->role);
}

/*
 * Is this a client backend that is not yet ready for queries? Client backends have the first MaxConnections PGPROCs. In
 * older PostgreSQL versions, a process that has exited leaves its pid in the PGPROC, so we test whether the latch has
 * an owner.
 */
static bool
IsConnecting(int number, const BackendStatus *status)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];

	return number < MaxConnections && LOAD(process->procLatch.owner_pid) != 0 &&
		(status->pid == 0 || IsStartingUp(status->state));
}

/*
 * Samples a backend for which IsConnecting is true. Once the backend has published a Call for its connection, the
 * sample goes to that. Before then, held.c keeps the sample.
 */
static void
SampleConnecting(int number, const BackendReading *reading, BackendSample *sample)
{
	if (reading->call == NO_CALL)
	{
		sample->kind = SAMPLE_CONNECTING;
		sample->status = (BackendStatus){LOAD(ProcGlobal->allProcs[number].pid)};
	}
	else if (sample->status.pid != 0) /* a backend with a Call but no status is disconnecting */
		ResolveReading(number, reading, sample);
}

/*
 * Is the backend waiting to send the end of its last statement's result? Core reports a backend as idle before it
 * flushes that, so such a wait still belongs to the statement. But once the backend has waited for the next message,
 * what it writes is a notification. Call this for each sample outside a statement, so that it sees those waits.
 */
static bool
MayStillBeAnswering(int number, const BackendReading *reading)
{
	static TimestampTz *answered; /* by backend: the last message after which we saw it wait for another */

	if (answered == NULL)
		answered = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(TimestampTz));
	if (reading->event == WAIT_EVENT_CLIENT_READ)
		answered[number] = reading->message;
	return reading->event == WAIT_EVENT_CLIENT_WRITE && answered[number] != reading->message;
}

/*
 * Samples a backend whose slot shows no statement in progress, going by its status. If the backend is at work on the
 * message that its slot last saw, and no further statement of that message is expected, the time belongs to the last
 * statement. Otherwise a client backend is normally parsing a statement that it has not identified yet.
 */
static void
SampleOutsideStatement(int number, const BackendReading *reading, BackendSample *sample)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	const BackendStatus *status = &sample->status;
	bool is_writing = reading->event == WAIT_EVENT_CLIENT_WRITE && number < MaxConnections;
	bool is_answering = MayStillBeAnswering(number, reading);
	bool is_same_message;

	if (IsIdleWait(reading->event) && !is_writing)
		return;
	sample->status = reading->status;
	is_same_message = reading->message != 0 && reading->message == status->message;

	if (IsConnecting(number, status))
		SampleConnecting(number, reading, sample);
	else if (status->pid == 0 || !(IsAtWork(status) || (is_answering && is_same_message)))
		return;
	else if (status->state == STATE_FASTPATH)
		SetSampleNode(sample, ResolveFastPathCall(number, status));
	else if (is_same_message && (reading->state == SLOT_IDLE || is_writing))
		ResolveReading(number, reading, sample);
	else if (status->type != B_BACKEND || status->state == STATE_DISABLED)
		SetSampleNode(sample, ResolveByStatus(process, status));
	else if (is_writing) /* an Execute that goes on sending rows which its portal has stored */
		SetSampleNode(sample, EnsurePhaseNode(ResolveByStatus(process, status), SITE_SENDING));
	else
		sample->kind = SAMPLE_PARSING;
}

/* Takes a sample. SampleBackend then adds its sender (the application and tags) and the blockers of a lock wait. */
static BackendSample
LocateBackend(int number, const BackendReading *reading)
{
	const PGPROC *process = &ProcGlobal->allProcs[number];
	const PGPROC *leader = LOAD(process->lockGroupLeader);
	BackendSample sample = {SAMPLE_IDLE, NO_STACK_NODE, reading->event, leader ? NumberOfProcess(leader) : number,
		reading->identified_count};

	if (sample.leader >= SharedElementCount() || !IsFollowed(sample.leader) ||
		(reading->state != SLOT_IN_STATEMENT && SampleServerProcess(number, &sample)))
		return sample;
	if (reading->state != SLOT_IN_STATEMENT && sample.leader == number)
	{
		SampleOutsideStatement(number, reading, &sample);
		return sample;
	}

	/* A process that died in a statement leaves its slot unchanged. Only its status shows that it is gone. */
	if ((sample.status = reading->status).pid == 0)
		return sample;
	if (reading->state == SLOT_IN_STATEMENT)
		ResolveReading(number, reading, &sample);
	else
		SetSampleNode(&sample, ResolveLeadersWork(sample.leader));
	if (sample.leader != number)
		sample.tags = LOAD_ACQUIRE(GetHistorySlot(sample.leader)->tags);
	return sample;
}

/*
 * If the backend has identified a statement since we read its slot, we take the sample for that statement's parsing.
 * held.c could not keep it, because the message's text may already be gone from the status.
 */
static void
ResolveIfIdentified(int number, BackendSample *sample)
{
	Identified identified;

	if (LOAD_ACQUIRE(GetHistorySlot(number)->identified_count) == sample->identified_count)
		return;

	/* The entry may instead be for the backend's connecting, which has only just ended. The sample is then dropped. */
	if (!CopyIdentified(number, sample->identified_count, &identified) ||
		identified.message == (uint32) sample->status.pid)
		identified.call = NO_CALL;
	SetSampleNode(sample, ResolveSite(number, identified.call, SITE_PARSING));
	sample->tags = identified.tags;
}

/*
 * Returns the phase of the maintenance command that a sample was taken in. No such command has a plan, so a statement
 * with one was run by the command, as an index's function may do, and has no phases of its own.
 */
static Progress
FindProgress(int number, const BackendSample *sample)
{
	Progress progress =
		sample->leader == number ? sample->status.progress : ReadStatus(&ProcGlobal->allProcs[sample->leader]).progress;
	CopiedCall call;

	if (progress.phase && sample->call != NO_CALL && (!CopyCall(number, sample->call, &call) || HasPlan(&call.facts)))
		return (Progress){NULL};
	return progress;
}

BackendSample
SampleBackend(int number, const BackendReading *reading, bool is_followed_by_default)
{
	BackendSample sample;

	is_default_followed = is_followed_by_default;
	sample = LocateBackend(number, reading);
	if (sample.kind == SAMPLE_PARSING)
		ResolveIfIdentified(number, &sample);
	if (sample.node == NO_STACK_NODE)
		return sample;
	if (sample.status.pid == 0)
		sample.status = ReadStatus(&ProcGlobal->allProcs[number]);
	sample.node = EnsureProgressNode(sample.node, FindProgress(number, &sample));
	if (sample.kind != SAMPLE_RESOLVED)
		return sample;
	sample.sender = EnsureSender(sample.node, number, &sample.status, sample.leader, sample.tags);

	/* If the backend has gone on to another statement since the reading, any blocker that it has now is that one's. */
	if (IsLockWait(sample.event) && LOAD(GetHistorySlot(number)->identified_count) == sample.identified_count)
		FollowBlockerChain(number, &sample);
	return sample;
}
