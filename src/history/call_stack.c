/*
 * call_stack.c
 *	  Keeps this backend's stack of calls for the history, and publishes it in the backend's slot of shared memory.
 *
 * A Call is a statement or function as called from one site (a plan node, line or phase) of another Call. The slot has
 * a ring of them, which the history worker reads without a lock; see backend.h. The first execution of a call adds it
 * to the ring. Later executions find it in a private hash table, and only publish its serial number. Calls that are on
 * the stack are "open", and are never replaced.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"

#include "history/backend.h"

static SharedArray history_slots = {"pg_tsc_instr history slots", sizeof(HistoryCommon)};

/* Takes this process's writes while it has no shared slot, so that writers need not test for one. */
static HistorySlot private_slot;

HistorySite *my_history_site = &private_slot.at;

void
RequestHistorySlots(void)
{
	history_slots.element_size = sizeof(HistorySlot);
	RequestSharedArray(&history_slots);
}

bool
HasHistorySlots(void)
{
	return history_slots.element_size > 0;
}

/*
 * Makes a slot's rings and its queue of descriptors begin again at their first entries, if the worker has read all that
 * is in them. Core hands out PGPROCs in rotation, so a client that keeps reconnecting would otherwise come to touch
 * every page of every slot.
 */
static void
RewindSlot(HistorySlot *slot)
{
	if (LOAD_ACQUIRE(slot->seen_executions) != slot->executions ||
		Max(LOAD_ACQUIRE(slot->descriptors_read), slot->descriptors_start) != slot->descriptors_end)
		return;
	STORE(slot->identified_base, slot->identified_count);
	STORE(slot->used_calls, 0);
	STORE(slot->tags_end, TYPEALIGN64(TAG_RING_BYTES, slot->tags_end));
	STORE(slot->last_serial, (uint32) TYPEALIGN(MAX_CALLS, slot->last_serial));
	STORE(slot->descriptors_start, TYPEALIGN64(DESCRIPTOR_QUEUE_BYTES, slot->descriptors_end));
	STORE_RELEASE(slot->descriptors_end, slot->descriptors_start);
}

void
TakeHistorySlot(void)
{
	HistorySlot *shared =
		unlikely(my_history_slot == &private_slot) && history_slots.header ? GetMySharedElement(&history_slots) : NULL;

	if (shared == NULL)
		return;
	RewindSlot(shared);
	STORE(shared->is_followed, true);
	STORE(shared->state, SLOT_IDLE);
	STORE(shared->call, NO_CALL);
	STORE(shared->role, InvalidOid);
	STORE(shared->at.activation, NO_ACTIVATION);
	STORE(shared->message, 0);
	STORE(shared->tags, NO_TEXT);
	STORE(shared->portal, 0);
	STORE(shared->lent_count, 0);
	STORE_RELEASE(shared->pid, MyProcPid);
	my_history_site = &shared->at;
}

HistorySlot *
GetHistorySlot(int number)
{
	return GetSharedElement(&history_slots, number);
}

HistoryCommon *
GetHistoryCommon(void)
{
	return (HistoryCommon *) history_slots.header;
}

/*
 * An element of the private, chained hash table of the calls that this process has added. index_entries[i] belongs to
 * the slot's calls[i].
 */
typedef struct IndexEntry
{
	uint64 key;
	struct IndexEntry *next;
	Call *call;		   /* the slot's calls[i] */
	bool is_described; /* the call's descriptors have been sent */
} IndexEntry;

/* The place from which a call is made: the calling Call, or NO_CALL, and the site within it. */
typedef struct Caller
{
	uint32 serial;
	int32 site;
} Caller;

static IndexEntry index_entries[MAX_CALLS];
static IndexEntry *index_buckets[MAX_CALLS];

CallStack call_stack;

/*
 * The same callee has a separate Call for each place that calls it. It also gets a new one whenever the worker
 * increments HistoryCommon.epoch, which is what makes the backend send its descriptors again.
 */
static inline uint64
HashCall(const Callee *callee, Caller caller)
{
	uint64 key = MixKey(callee->id * UINT64CONST(0x9E3779B97F4A7C15) + callee->is_rule_action,
		(uint64) callee->role << 32 | LOAD(GetHistoryCommon()->epoch));

	return MixKey(MixKey(key, callee->variant + callee->query_id), (uint64) caller.serial << 32 | (uint32) caller.site);
}

static inline IndexEntry *
FindCall(uint64 key)
{
	IndexEntry *entry = index_buckets[key % MAX_CALLS];

	while (entry && entry->key != key)
		entry = entry->next;
	return entry;
}

/* Moves an entry of the hash table to the chain for a new key, when its Call is reused. */
static void
ChangeKey(IndexEntry *entry, uint64 key)
{
	IndexEntry **link = &index_buckets[entry->key % MAX_CALLS];

	while (*link && *link != entry)
		link = &(*link)->next;
	if (*link)
		*link = entry->next;
	*entry = (IndexEntry){key, index_buckets[key % MAX_CALLS], &my_history_slot->calls[entry - index_entries]};
	index_buckets[key % MAX_CALLS] = entry;
}

static bool
IsOpen(const Call *call)
{
	for (int i = 0; i < call_stack.depth; i++)
		if (call_stack.open[i].call == call)
			return true;
	return false;
}

void
ReportLoss(uint64 id)
{
	HistoryCommon *common = GetHistoryCommon();

	for (int probe = 0; probe < LOSS_PROBES; probe++)
		FETCH_OR(common->losses[LossBitOf(id, probe) / 64], UINT64CONST(1) << LossBitOf(id, probe) % 64);
	STORE_RELEASE(common->has_losses, true);
}

static bool
HasUnreadCount(const Call *call)
{
	return call->count != (LOAD_ACQUIRE(call->seen_serial) == call->serial ? LOAD(call->seen_count) : 0) ||
		HasEndedCounts(&my_history_slot->ended, call->serial % MAX_CALLS);
}

/*
 * Returns the serial for a new call, which decides the entry that it replaces. This goes round the ring as a clock
 * sweep does. It spares a call that was used since the last pass, because samples or its callees may still refer to it.
 * It spares a call with an unread count too, unless two whole passes have found nothing else. The worker is then absent
 * or far behind, so we drop that count and report the loss. Until the worker next takes all counts, later searches give
 * up without making those passes.
 */
static uint32
ChooseSerial(void)
{
	static int64 gave_up_at = -1; /* the slot's seen_executions at the last search that failed */
	HistorySlot *slot = my_history_slot;
	uint32 seen_executions = LOAD(slot->seen_executions);
	int tries = seen_executions == gave_up_at ? 0 : 2 * MAX_CALLS;

	for (uint32 serial = slot->last_serial + 1;; serial++)
	{
		Call *call = &slot->calls[serial % MAX_CALLS];
		bool was_used = call->was_used;

		if (serial == NO_CALL || IsOpen(call))
			continue;
		if (serial % MAX_CALLS >= slot->used_calls)
			return serial;
		call->was_used = false;
		if (!was_used && !HasUnreadCount(call))
			return serial;
		if (tries-- > 0 || was_used)
			continue;
		gave_up_at = seen_executions;
		ReportLoss(call->facts.id);
		for (int i = 0; i < SLOT_COUNTS; i++)
			STORE(slot->ended.counts[serial % MAX_CALLS][i], 0);
		return serial;
	}
}

/*
 * Returns CallFacts.is_enclosed: is this callee the same statement as the innermost open call, and called from that
 * call's SITE_OWN or SITE_COMMIT, as the plan inside an EXPLAIN is? It must have the same role, except that REFRESH
 * runs its plan as the view's owner.
 */
static bool
IsEnclosed(const Callee *callee, Caller caller)
{
	const CallFacts *outer = call_stack.depth > 0 ? &call_stack.open[call_stack.depth - 1].call->facts : NULL;

	return outer && callee->kind == CALLEE_STATEMENT && outer->kind == CALLEE_STATEMENT && outer->id == callee->id &&
		(outer->role == callee->role || enclosing.utility == T_RefreshMatViewStmt) &&
		(caller.site == SITE_OWN || caller.site == SITE_COMMIT);
}

/*
 * The slow path of EnterCall, for a callee that has no Call yet, or whose descriptors have not been sent. "entry" is
 * NULL in the first case. The descriptors go first, so that the worker has them by the time it sees the Call.
 */
static pg_noinline IndexEntry *
AddCall(const Callee *callee, Caller caller, uint64 key, IndexEntry *entry)
{
	HistorySlot *slot = my_history_slot;
	CallFacts facts = {callee->id, callee->variant, callee->query_id, MyDatabaseId, callee->role, caller.serial,
		caller.site, callee->kind, IsEnclosed(callee, caller), callee->is_rule_action,
		caller.serial == NO_CALL && MyBgworkerEntry != NULL};
	bool is_described = SendDescriptors(&facts, callee);

	if (entry == NULL)
	{
		uint32 serial = ChooseSerial();
		Call *call = &slot->calls[serial % MAX_CALLS];

		BeginChange(&call->changes);
		call->serial = serial;
		call->facts = facts;
		call->count = call->tag = 0;
		call->outside_nodes = SITE_RUN;
		EndChange(&call->changes);
		STORE(slot->used_calls, Max(slot->used_calls, serial % MAX_CALLS + 1));
		STORE_RELEASE(slot->last_serial, serial);
		ChangeKey(entry = &index_entries[serial % MAX_CALLS], key);
	}
	entry->is_described = is_described;
	return entry;
}

/*
 * Makes this call and site the backend's current ones. The worker may read between any two of the stores. So the site
 * is SITE_OWN, which is valid in any call, while the call changes, and the slot never pairs one call with a site of the
 * other.
 */
static inline void
Publish(const Call *call, int32 site, uintptr_t activation)
{
	HistorySlot *slot = my_history_slot;

	STORE(slot->at.activation, NO_ACTIVATION);
	STORE_RELEASE(slot->at.site, SITE_OWN);
	STORE_RELEASE(slot->call, call->serial);
	STORE_RELEASE(slot->moves, slot->moves + 1);
	STORE_RELEASE(slot->at.site, site);
	STORE_RELEASE(slot->at.activation, activation);
}

static inline void
Push(Call *call, int32 site, uintptr_t activation)
{
	Assert(call_stack.depth < MAX_OPEN_CALLS);
	call_stack.open[call_stack.depth++] = (OpenCall){call, activation, site, GetCurrentTransactionNestLevel()};
	call->was_used = true;
	Publish(call, site, activation);
	STORE_RELEASE(my_history_slot->state, SLOT_IN_STATEMENT);
}

Call *
EnterCall(const Callee *callee, int32 site, uintptr_t activation)
{
	static const Callee too_deep = {CALLEE_TOO_DEEP};
	Caller caller = {NO_CALL, SITE_OWN};
	IndexEntry *entry;
	uint64 key;

	if (call_stack.depth > 0)
	{
		OpenCall *outer = &call_stack.open[call_stack.depth - 1];

		if (unlikely(call_stack.depth == MAX_OPEN_CALLS))
			return NULL;
		if (unlikely(call_stack.depth == MAX_OPEN_CALLS - 1))
			callee = &too_deep;
		SaveNodeAsHistorySite();
		outer->site = my_history_slot->at.site;
		caller = (Caller){outer->call->serial, outer->site == SITE_RUN ? outer->call->outside_nodes : outer->site};
		caller.site = FindInnermostSite(my_history_slot, my_position, outer->activation, caller.site);
	}
	key = HashCall(callee, caller);
	entry = FindCall(key);
	if (unlikely(entry == NULL || !entry->is_described))
		entry = AddCall(callee, caller, key, entry);
	Push(entry->call, site, activation);
	return entry->call;
}

bool
ReenterCall(uint32 serial, Site site)
{
	Call *call = &my_history_slot->calls[serial % MAX_CALLS];

	Assert(call_stack.depth == 0);
	if (serial == NO_CALL || call->serial != serial)
		return false;
	Push(call, site, NO_ACTIVATION);
	return true;
}

void
LeaveCalls(int depth)
{
	if (depth >= call_stack.depth)
		return;
	call_stack.depth = depth;
	if (depth > 0)
	{
		const OpenCall *open = &call_stack.open[depth - 1];

		Publish(open->call, open->site, open->activation);
		return;
	}
	call_stack.has_client_statement = false;
	Publish(call_stack.open[0].call, SITE_OWN, NO_ACTIVATION);
	STORE(my_history_slot->state, SLOT_IDLE);
}

/*
 * Reading another process's calls
 */

bool
CopyCall(int number, uint32 serial, CopiedCall *copy)
{
	const Call *call = &GetHistorySlot(number)->calls[serial % MAX_CALLS];
	uint32 seen = BeginRead(&call->changes);

	*copy = (CopiedCall){
		number, LOAD(call->serial), call->facts, LOAD(call->count), LOAD(call->tag), LOAD(call->outside_nodes)};
	return ReadWasStable(&call->changes, seen) && copy->serial == serial && serial != NO_CALL;
}

bool
CopyIdentified(int number, uint32 count, Identified *copy)
{
	HistorySlot *slot = GetHistorySlot(number);

	*copy = *GetIdentified(slot, count);
	ReadBarrier();
	return LOAD(slot->identified_count) - count < MAX_IDENTIFIED;
}

bool
FindLeadersCall(int leader, uint32 tag, CopiedCall *copy)
{
	uint32 serial = LOAD_ACQUIRE(GetHistorySlot(leader)->call);

	for (int depth = 0; depth < MAX_OPEN_CALLS && CopyCall(leader, serial, copy); depth++, serial = copy->facts.caller)
		if (copy->tag != 0 && (tag == 0 || tag == copy->tag))
			return true;
	return false;
}
