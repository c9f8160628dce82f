/*
 * held.c
 *	  Holds the samples of a statement that its backend has not identified yet, and moves them once it has.
 *
 * A statement is parsed, and waits for its tables' locks, before any hook of ours runs. All that the worker can see
 * then is the first kilobyte of the message, in pg_stat_activity. When the backend learns which statement it is, it
 * adds an entry to the ring "identified" in its slot. The worker notes with the held samples which entry will be the
 * next, and "settles" them when that entry appears.
 *
 * Most parsing is over before the next round. So samples first stay pending in the worker's memory, and then go
 * straight to the right node. If the wait lasts, they are "shown": added to the history's store under a provisional
 * stack node with the message's text, in entries that are marked as held by this backend. The store keeps entries by
 * step, an interval of ten seconds. Moving the samples changes only the entries' nodes, so each sample stays in the
 * step in which it was taken. If the backend never identifies a statement of that message, they stay under that text.
 *
 * The samples of a backend that is still connecting are held in the same way.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "utils/memutils.h"

#include "history/worker.h"

/* Pending samples are shown once there are more than this many, or once they stand for this much time. */
#define MAX_PENDING 8
#define MAX_PENDING_US (50 * 1000)

typedef struct PendingSample
{
	uint32 event;
	int64 us;
} PendingSample;

/* The samples of one backend, in one message, since it last identified a statement. */
typedef struct HeldSamples
{
	BackendStatus status; /* at the first sample; its pid is 0 if nothing is held */
	char *text;			  /* the message as it is, with its constants; NULL for a connection */
	TextOrigin origin;
	uint32 identified_count;
	uint64 tags; /* as in BackendSample; known only once the statement is identified */

	int pending_count;
	int64 pending_us;
	PendingSample pending[MAX_PENDING];

	bool is_shown;
	uint64 provisional_key; /* of the node under which they are shown */
	uint32 first_entry;		/* no earlier entry is ours, as long as HistoryState.changes is at store_changes */
	uint32 store_changes;
	int64 uncounted_us; /* shown time that no statement's counter has, because the provisional node had no query id */
} HeldSamples;

/* Indexed by the backend's PGPROC number. */
static HeldSamples *all_held;

static void
ClearHeld(HeldSamples *held)
{
	if (held->text)
		pfree(held->text);
	*held = (HeldSamples){0};
}

void
ForgetHeldSamples(void)
{
	Store *store = GetSharedStore();

	if (all_held == NULL)
		all_held = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(HeldSamples));
	for (int number = 0; number < SharedElementCount(); number++)
		ClearHeld(&all_held[number]);
	for (Entry *entry = store->entries; entry < store->entries + store->header->used.entries; entry++)
		STORE(entry->held_by, 0);
}

/*
 * Finds or adds the node for the message's text. Its role, which decides who may read the text, is the session user,
 * as in pg_stat_activity. It cannot be the current user, because the message may have a SET ROLE halfway.
 */
static uint32
EnsureProvisionalNode(const HeldSamples *held)
{
	const BackendStatus *status = &held->status;
	uint32 node = held->is_shown ? FindStackNode(GetSharedStore(), held->provisional_key) : NO_STACK_NODE;
	char text[MAX_KEPT_TEXT];

	if (node != NO_STACK_NODE)
		return node;
	if (held->text == NULL)
		return EnsureRequestNode(&connecting_label, InvalidOid, BOOTSTRAP_SUPERUSERID);
	node =
		EnsureTopStatement(NormalizeStatusText(text, held->text, held->origin), text, status->database, status->role);
	return EnsurePhaseNode(node, SITE_PARSING);
}

static const StackNode *
FindStatement(uint32 node)
{
	return &GetSharedStore()->nodes[FindRootNode(GetSharedStore(), node)];
}

static Sender
EnsureHeldSender(int number, const HeldSamples *held, uint32 node)
{
	return EnsureSender(node, number, &held->status, number, held->tags);
}

static void
AddPendingSamples(int number, HeldSamples *held, uint32 node, int held_by)
{
	for (int i = 0; i < held->pending_count; i++)
		AddSampleToStore(
			node, held->pending[i].event, held->pending[i].us, EnsureHeldSender(number, held, node), held_by);
	held->pending_count = 0;
	held->pending_us = 0;
}

/* Adds the pending samples to the store under the provisional node, and returns that. */
static uint32
ShowPendingSamples(int number, HeldSamples *held)
{
	const Store *store = GetSharedStore();
	uint32 node = EnsureProvisionalNode(held);

	if (!held->is_shown)
	{
		held->first_entry = store->header->used.entries;
		held->store_changes = GetHistoryState()->changes.count;
	}
	held->is_shown = true;
	held->provisional_key = store->nodes[node].key;
	held->uncounted_us += FindStatement(node)->query_id == 0 ? held->pending_us : 0;
	AddPendingSamples(number, held, node, number);
	return node;
}

/* Returns the node below "target" that corresponds to a provisional one: the same chain of blockers, if any. */
static uint32
Regraft(uint32 provisional, uint32 target)
{
	const Store *store = GetSharedStore();
	StackNode node = store->nodes[provisional];

	if (node.kind != ROW_BLOCKER)
		return target;
	return EnsureTextNode(
		Regraft(node.parent, target), ROW_BLOCKER, LabelOfNode(store, provisional), node.database, node.role);
}

/*
 * Clears Entry.held_by in the entries that have a backend's shown samples. Also moves them to "target", unless that is
 * NO_STACK_NODE. With "drops", sets their time to zero.
 */
static void
ReleaseEntries(int number, const HeldSamples *held, uint32 target, bool drops)
{
	Store *store = GetSharedStore();
	uint32 first = held->store_changes == GetHistoryState()->changes.count ? held->first_entry : 0;

	if (!held->is_shown)
		return;
	for (Entry *entry = store->entries + first; entry < store->entries + store->header->used.entries; entry++)
	{
		if (entry->held_by != (uint32) number + 1)
			continue;
		if (target != NO_STACK_NODE && entry->section == SECTION_SENDERS)
		{
			Sender sender = EnsureHeldSender(number, held, target);

			STORE_RELEASE(entry->sender.application, sender.application);
			STORE_RELEASE(entry->sender.tags, sender.tags);
			STORE_RELEASE(entry->node, FindRootNode(store, target));
		}
		else if (target != NO_STACK_NODE)
			STORE_RELEASE(entry->node, Regraft(entry->node, target));
		if (drops)
			STORE(entry->value, 0);
		STORE(entry->held_by, 0);
	}
}

/*
 * Stops holding a backend's samples, and gives their time to "target". If that is NO_STACK_NODE, the samples stay under
 * the message's text for good.
 */
static void
ReleaseSamples(int number, HeldSamples *held, uint32 target)
{
	if (target != NO_STACK_NODE)
		AddPendingSamples(number, held, target, NOT_HELD);
	else if (held->pending_count > 0)
		ShowPendingSamples(number, held);
	if (held->uncounted_us > 0)
		AddToStatementCounters(
			FindStatement(target != NO_STACK_NODE ? target : EnsureProvisionalNode(held)), held->uncounted_us);
	ReleaseEntries(number, held, target, false);
	ClearHeld(held);
}

/*
 * Returns the node for the held samples, from the Identified entry that the backend has added since. Also copies the
 * statement's tags, or a connection's application_name, from that entry to "held". Returns NO_STACK_NODE if the entry
 * has been overwritten, or is of another message.
 */
static uint32
FindIdentified(int number, HeldSamples *held)
{
	uint32 ours = held->text ? (uint32) held->status.message : (uint32) held->status.pid;
	Identified entry;

	if (!CopyIdentified(number, held->identified_count, &entry) ||
		(entry.message != ours && entry.bind_message != ours))
		return NO_STACK_NODE;
	if (held->text)
		held->tags = entry.tags;
	else if (!CopyFromRing(number, entry.tags, held->status.application, NAMEDATALEN))
		held->status.application[0] = '\0';
	return ResolveSite(number, entry.call, held->text ? SITE_PARSING : SITE_OWN);
}

void
SettleHeldSamples(int number)
{
	const HistorySlot *slot = GetHistorySlot(number);
	HeldSamples *held = &all_held[number];

	if (held->status.pid == 0)
		return;

	/* A session can say that it has pg_tsc_instr.history off only once it has connected. Drop its samples then. */
	if (held->text == NULL && LOAD_ACQUIRE(slot->pid) == held->status.pid && !LOAD(slot->is_followed))
	{
		ReleaseEntries(number, held, NO_STACK_NODE, true);
		ClearHeld(held);
	}
	else if (LOAD_ACQUIRE(slot->identified_count) != held->identified_count)
		ReleaseSamples(number, held, FindIdentified(number, held));
}

/* Is a sample of the same statement as those that are held? Its Bind and its Execute are two messages with one text. */
static bool
Continues(const HeldSamples *held, const BackendSample *sample, const char *text)
{
	if (held->status.pid != sample->status.pid || held->identified_count != sample->identified_count)
		return false;
	if (held->text == NULL || sample->kind == SAMPLE_CONNECTING)
		return held->text == NULL && sample->kind == SAMPLE_CONNECTING;
	return held->status.message == sample->status.message || strcmp(held->text, text) == 0;
}

static void
HoldSample(int number, BackendSample *sample, int64 us)
{
	HeldSamples *held = &all_held[number];
	bool is_parsing = sample->kind == SAMPLE_PARSING;
	TextOrigin origin = FindTextOrigin(&ProcGlobal->allProcs[number], &sample->status);
	const char *text = is_parsing ? ReadRawStatusText(&ProcGlobal->allProcs[number], &sample->status) : NULL;

	/*
	 * The message has ended since the sample, and its text is gone. The next round will nearly always find the
	 * statement identified. If it does not, the empty text is shown as "(a statement without text)".
	 */
	if (is_parsing && text == NULL)
	{
		text = "";
		origin = TEXT_UNPARSED;
	}
	if (!Continues(held, sample, text))
	{
		ReleaseSamples(number, held, NO_STACK_NODE);
		held->status = sample->status;
		held->text = text ? MemoryContextStrdup(TopMemoryContext, text) : NULL;
		held->identified_count = sample->identified_count;
		held->origin = TEXT_UNPARSED;
	}

	/* Once the text is known to have parsed, more of it can be shown, under another provisional node. */
	if (origin != TEXT_UNPARSED && held->origin == TEXT_UNPARSED)
	{
		held->origin = origin;
		held->provisional_key = 0;
	}

	/* A lock wait is shown at once, because a pending sample has no place for its blocker. */
	if (!held->is_shown && !IsLockWait(sample->event) && held->pending_count < MAX_PENDING &&
		held->pending_us + us < MAX_PENDING_US)
	{
		held->pending[held->pending_count++] = (PendingSample){sample->event, us};
		held->pending_us += us;
		return;
	}
	sample->node = ShowPendingSamples(number, held);
	if (IsLockWait(sample->event))
		FollowBlockerChain(number, sample);
	held->uncounted_us += FindStatement(sample->node)->query_id == 0 ? us : 0;
	AddSampleToStore(sample->node, sample->event, us, EnsureHeldSender(number, held, sample->node), number);
}

void
UpdateHeldSamples(int number, BackendSample *sample, int64 us)
{
	HeldSamples *held = &all_held[number];

	SettleHeldSamples(number);
	if (sample->kind == SAMPLE_PARSING || sample->kind == SAMPLE_CONNECTING)
		HoldSample(number, sample, us);

	/*
	 * The backend is no longer parsing, and has identified nothing. For example, it was in a Bind that reached no hook,
	 * and now waits for the Execute, which will identify it. So show the samples, but keep them held.
	 */
	else if (held->pending_count > 0)
		ShowPendingSamples(number, held);
}
