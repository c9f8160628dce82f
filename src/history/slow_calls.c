/*
 * slow_calls.c
 *	  Moves the slow executions from the backends' slots to the store, noting where each spent most of its time. Runs in
 *	  the history worker.
 *
 * A backend queues each execution that took SLOW_CALL_US or more; see executions.h. The store keeps the slowest of each
 * statement in each step, an interval of ten seconds. The store's times add all executions together, so where this
 * one's time went is taken from the backend's live samples (live.c). Those are discarded at each new protocol message,
 * so we keep a Digest of each of the last few messages. Many short statements may come between a slow Parse and its
 * Execute, so the digests of long messages have a ring of their own.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/worker.h"

/* A ring is enough for a Parse, a Bind and an Execute, and for a sample of the next statement. */
#define RING_DIGESTS 4
#define DIGESTS (2 * RING_DIGESTS)

/* A message with this much sampled time may be the greater part of a slow call. */
#define LONG_MESSAGE_US (SLOW_CALL_US / 2)

/*
 * The size of the cache that finds a statement's SlowCall of the present step. After a miss, the step merely has two.
 */
#define KNOWN_CALLS 8192

/* Where most of the samples of one statement in one message were. */
typedef struct Digest
{
	TimestampTz began; /* these five are as in SampledBackend */
	TimestampTz sampled;
	uint64 top;
	uintptr_t portal;
	bool was_parsing;
	uint64 node;	/* the key of the node with the most samples */
	uint32 event;	/* the wait event that most of that node's samples found */
	int64 event_us; /* the time of the samples with that node and event */
	int64 all_us;
} Digest;

typedef struct RecentDigests
{
	Digest digests[DIGESTS]; /* the ring of short messages, and then that of long ones */
	uint32 counts[2];		 /* how many each ring has been given */
} RecentDigests;

static RecentDigests *
GetRecentDigests(int number)
{
	static RecentDigests *all;

	if (all == NULL)
		all = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(RecentDigests));
	return &all[number];
}

/* Returns the time of the samples of the same node as "of". With same_event, only of those that have its event too. */
static int64
SumLikeSamples(const SampledBackend *backend, const LiveSample *of, bool same_event)
{
	int64 us = 0;

	for (const LiveSample *sample = backend->samples; sample < backend->samples + backend->count; sample++)
		if (sample->node == of->node && (!same_event || sample->event == of->event))
			us += sample->us;
	return us;
}

static Digest
DigestSamples(const SampledBackend *backend)
{
	Digest digest = {backend->began, backend->sampled, backend->top, backend->portal, backend->was_parsing,
		.all_us = backend->rest_us};
	int64 node_us = 0;

	for (const LiveSample *sample = backend->samples; sample < backend->samples + backend->count; sample++)
	{
		int64 us = SumLikeSamples(backend, sample, false);
		int64 event_us = SumLikeSamples(backend, sample, true);

		digest.all_us += sample->us;
		if (us < node_us || (us == node_us && event_us <= digest.event_us))
			continue;
		node_us = us;
		digest.node = sample->node;
		digest.event = sample->event;
		digest.event_us = event_us;
	}
	return digest;
}

void
RememberLiveSamples(int number)
{
	RecentDigests *recent = GetRecentDigests(number);
	Digest digest;
	int ring;

	if (GetSampledBackend(number)->pid == 0)
		return;
	digest = DigestSamples(GetSampledBackend(number));
	ring = digest.all_us >= LONG_MESSAGE_US ? 1 : 0;
	recent->digests[ring * RING_DIGESTS + recent->counts[ring]++ % RING_DIGESTS] = digest;
}

/* Sets call->top_row, top_wait and top_percent, from the digests of the samples taken during the execution. */
static void
FindTopRow(int number, const SlowExecution *execution, SlowCall *call)
{
	const Store *store = GetSharedStore();
	const SampledBackend *backend = GetSampledBackend(number);
	Digest best = {0};
	int64 all_us = 0;

	for (int i = 0; i < DIGESTS + (backend->pid != 0); i++)
	{
		Digest digest = i < DIGESTS ? GetRecentDigests(number)->digests[i] : DigestSamples(backend);
		bool is_of_statement = digest.top == store->nodes[call->statement].key;
		bool is_in_run = execution->started <= digest.sampled && digest.sampled <= execution->ended;

		/*
		 * A Parse's digest may outlast it, because the backend shows that message until it goes idle. Under another
		 * text, such a digest is of a later statement in the same message.
		 */
		bool is_in_parsing = execution->parsed_from <= digest.sampled && digest.sampled <= execution->ended &&
			(is_of_statement ? digest.began : digest.sampled) <= execution->parsed_by;

		if (!(is_of_statement && is_in_run) && !((is_of_statement || digest.was_parsing) && is_in_parsing))
			continue;

		/*
		 * Between the fetches from a portal, the client can run the same statement in another. But while a statement
		 * is parsed, the slot may still name the portal of the one before it.
		 */
		if (execution->portal != 0 && digest.portal != 0 && digest.portal != execution->portal &&
			digest.sampled > execution->parsed_by)
			continue;
		all_us += digest.all_us;
		best = digest.event_us > best.event_us ? digest : best;
	}
	call->top_row = best.event_us > 0 ? FindStackNode(store, best.node) : NO_STACK_NODE;
	if (call->top_row == NO_STACK_NODE)
		return;
	call->top_wait = (uint16) FindWait(best.event);
	call->top_percent = (uint8) ((100 * best.event_us + all_us / 2) / all_us);
}

static void
AddSlowCall(int number, const SlowExecution *execution, uint32 statement)
{
	static uint32 known_calls[KNOWN_CALLS]; /* by statement: an index among the pending calls */
	Store *store = GetSharedStore();
	StoreHeader *header = store->header;
	SlowCall *pending = store->slow_calls + header->used.slow_calls;
	const StackNode *node = &store->nodes[statement];
	uint32 *known = &known_calls[statement % KNOWN_CALLS];
	bool is_known = *known < header->pending_slow_calls && pending[*known].statement == statement;
	BackendStatus status = {.type = B_WAL_SENDER}; /* the only other kind of process that has a client */
	SlowCall call = {.bucket = GetLastStep(store)->start,
		.statement = statement,
		.pid = execution->pid,
		.started = execution->started,
		.us = execution->us,
		.sqlstate = execution->sqlstate,
		.outcome = execution->outcome};

	if (is_known && pending[*known].us >= call.us)
		return;
	call.application =
		EnsureApplication(node->database, node->role, NameBackendType(number, &status), execution->application);
	FindTopRow(number, execution, &call);
	BeginChange(&header->pending_changes);
	if (!is_known)
		*known = header->pending_slow_calls++;
	pending[*known] = call;
	EndChange(&header->pending_changes);
}

void
TakeSlowExecutions(int number)
{
	EndedExecutions *ended = &GetHistorySlot(number)->ended;

	while (ended->slow_read != LOAD_ACQUIRE(ended->slow_end))
	{
		const SlowExecution *execution = &ended->slow[ended->slow_read % MAX_SLOW_EXECUTIONS];
		uint32 statement;

		MakeRoom();
		statement = ResolveSite(number, execution->call, SITE_OWN);
		if (statement != NO_STACK_NODE)
			AddSlowCall(number, execution, FindRootNode(GetSharedStore(), statement));
		STORE_RELEASE(ended->slow_read, ended->slow_read + 1);
	}
}
