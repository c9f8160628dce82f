/*
 * holders.c
 *	  Records the holder of a lock in the history's store: as nodes below the waiting statement in its tree, and as a
 *	  "hold", the record that pg_tsc_blockers shows.
 *
 * Each sample names the process that is in the waiter's way at that moment; see sampler/blockers.c. That process may
 * be waiting too, and then its own blocker follows:
 *
 *	  SELECT * FROM orders
 *	    Parsing and locks
 *	      Blocked by ALTER TABLE orders ADD note text
 *	        Blocked by idle in transaction: SELECT count(*) FROM orders
 *
 * The last of them, the "holder", is the cause of the whole queue. A LockHold (store.h) says who that is and what it
 * holds. It sums the waits behind holders of one kind within one "step", the store's interval of ten seconds.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "history/worker.h"

/* The chain is followed for at most this many blockers. */
#define MAX_BLOCKERS 3

/*
 * A hash table finds the present step's hold of each kind (see HashKindOfHold). After MAX_PROBES probes, a second hold
 * of that kind is added instead.
 */
#define KNOWN_HOLDS 16384
#define MAX_PROBES 16

/* The waiters behind one process are counted separately for each table, for up to this many tables. */
#define MAX_QUEUES 8

/*
 * For how long one process has been in the way within one transaction, and how many processes wait behind it in the
 * present round of sampling.
 */
typedef struct Obstruction
{
	pid_t pid;
	TimestampTz transaction;
	int64 held_us;
	TimestampTz round;
	uint64 relations[MAX_QUEUES]; /* the key of each queue's LockHold.relation */
	uint32 waiters[MAX_QUEUES];
} Obstruction;

/*
 * Returns the label for a blocker's node, or NULL if its status could not be read. Fills in the holder's status and
 * state. A backend is labelled with its current or last statement. The fixed labels belong to no database role, so
 * anyone who sees the waiter may read them.
 */
static const char *
DescribeBlocker(Holder *holder)
{
	const PGPROC *process = holder->process;
	const char *text;

	if (IsPreparedTransaction(process))
		return BLOCKED_BY "a prepared transaction";

	/* Of the auxiliary processes, only the startup process takes locks. It does so for the primary's transactions. */
	if (NumberOfProcess(process) >= MaxBackends)
		return BLOCKED_BY "replay of a lock taken on the primary";
	if (!IsFollowed(NumberOfProcess(process)))
		return BLOCKED_BY "a session that is not followed";

	holder->status = ReadStatus(process);
	if (holder->status.pid == 0 || (text = ReadStatusText(process, &holder->status)) == NULL)
		return NULL;
	if (holder->status.state != STATE_DISABLED)
		holder->state = IsAtWork(&holder->status) ? HOLDER_ACTIVE
			: holder->status.transaction != 0	  ? HOLDER_IDLE_IN_TRANSACTION
												  : HOLDER_IDLE;
	return psprintf(BLOCKED_BY "%s%s", holder_prefixes[holder->state], text);
}

void
FollowBlockerChain(int number, BackendSample *sample)
{
	PGPROC *chain[MAX_BLOCKERS + 1] = {&ProcGlobal->allProcs[number]};

	for (int length = 1; length <= MAX_BLOCKERS; length++)
	{
		PGPROC *waiter = chain[length - 1];
		Holder holder = {.wait = FindLockWait(waiter), .waiter = NumberOfProcess(waiter)};
		const char *label;

		if ((holder.process = chain[length] = holder.wait.blocker) == NULL)
			return;

		/* In a deadlock, the chain comes round to a process that it has named already. */
		for (int i = 0; i < length; i++)
			if (chain[i] == chain[length])
				return;

		/* If the blocker has let go meanwhile, the label may be that of a later statement, which blocked nobody. */
		label = DescribeBlocker(&holder);
		if (label == NULL || !IsStillBlocked(waiter))
			return;
		sample->node = EnsureTextNode(sample->node, ROW_BLOCKER, label, holder.status.database, holder.status.role);
		sample->holder = holder;
	}
}

/* Returns the LockHold.relation for the lock that the holder's immediate waiter wants. */
static uint32
EnsureLockedRelation(const Holder *holder)
{
	const LOCKTAG *tag = &holder->wait.tag;
	LockTagType type = tag->locktag_type;

	/* The tag of a wait for a row has no table, or only the partition. The waiter's plan node has it. */
	if ((type == LOCKTAG_TRANSACTION || type == LOCKTAG_TUPLE || type == LOCKTAG_SPECULATIVE_TOKEN) &&
		holder->waiter < SharedElementCount() && IsFollowed(holder->waiter))
	{
		uint32 node = ResolveBackend(holder->waiter);
		const char *table = node != NO_STACK_NODE ? TableOfNode(GetSharedStore(), node) : "";

		if (table[0] != '\0')
			return EnsureRelationName(GetSharedStore()->nodes[node].database, table, InvalidOid);
	}
	if (type == LOCKTAG_RELATION || type == LOCKTAG_RELATION_EXTEND || type == LOCKTAG_PAGE || type == LOCKTAG_TUPLE)
		return EnsureRelationName(tag->locktag_field1, NULL, tag->locktag_field2);
	return OTHER_NODE;
}

/*
 * Counts a sample of a wait in the holder's Obstruction, and sets hold->max_waiters and hold->held_us from that. All
 * prepared transactions share one Obstruction.
 */
static void
NoteObstruction(const Holder *holder, LockHold *hold)
{
	static Obstruction *obstructions; /* by PGPROC number */
	uint64 relation = GetSharedStore()->nodes[hold->relation].key;
	Obstruction *known;

	if (obstructions == NULL)
		obstructions = MemoryContextAllocZero(TopMemoryContext, (ProcGlobal->allProcCount + 1) * sizeof(Obstruction));
	known = &obstructions[Min(NumberOfProcess(holder->process), (int) ProcGlobal->allProcCount)];
	if (known->pid != hold->pid || known->transaction != hold->xact_start)
		*known = (Obstruction){hold->pid, hold->xact_start};
	if (known->round != hold->last_seen)
		*known = (Obstruction){known->pid, known->transaction, known->held_us + hold->us, hold->last_seen};
	hold->held_us = known->held_us;
	for (int i = 0; i < MAX_QUEUES && hold->max_waiters == 0; i++)
	{
		if (known->waiters[i] == 0)
			known->relations[i] = relation;
		if (known->relations[i] == relation)
			hold->max_waiters = ++known->waiters[i];
	}
}

/*
 * Returns LockHold.kind, a hash by which equal holds are merged. It must not depend on the nodes' numbers, which change
 * when the store frees memory.
 */
static uint64
HashKindOfHold(const Store *store, const LockHold *hold)
{
	uint64 kind = MixKey(MixKey(HashText(LabelOfNode(store, hold->blocker)), store->nodes[hold->application].key),
		store->nodes[hold->relation].key);
	Oid last_role = InvalidOid;

	for (uint32 node = hold->blocker; node != NO_STACK_NODE; node = store->nodes[node].parent)
		if (OidIsValid(store->nodes[node].role) && store->nodes[node].role != last_role)
			kind = MixKey(kind, last_role = store->nodes[node].role);
	return kind;
}

/*
 * Merges a hold into the pending one of its kind, or else appends it. The pending holds are those of the present step,
 * which follow the used part of Store.holds. An element of known_holds that does not point to one of them is free.
 */
static void
AddPendingHold(Store *store, const LockHold *hold)
{
	static uint32 known_holds[KNOWN_HOLDS]; /* indexes in Store.holds, plus one */
	StoreHeader *header = store->header;
	uint32 end = header->used.holds + header->pending_holds;
	uint32 *known = NULL;

	for (uint32 probe = 0; probe < MAX_PROBES; probe++)
	{
		known = &known_holds[(HashToSlot(hold->kind, KNOWN_HOLDS) + probe) % KNOWN_HOLDS];
		if (*known <= header->used.holds || *known > end || store->holds[*known - 1].kind == hold->kind)
			break;
	}
	BeginChange(&header->pending_changes);
	if (*known > header->used.holds && *known <= end && store->holds[*known - 1].kind == hold->kind)
		MergeHold(&store->holds[*known - 1], hold);
	else
	{
		store->holds[end] = *hold;
		*known = end + 1;
		header->pending_holds++;
	}
	EndChange(&header->pending_changes);
}

void
AddLockHold(const BackendSample *sample, int64 us, TimestampTz now)
{
	Store *store = GetSharedStore();
	const Holder *holder = &sample->holder;
	const BackendStatus *status = &holder->status;
	LockHold hold = {.bucket = GetLastStep(store)->start,
		.blocker = sample->node,
		.relation = EnsureLockedRelation(holder),
		.us = us,
		.first_seen = now,
		.last_seen = now,
		.pid = status->pid,
		.xact_start = status->transaction,
		.mode = Min(holder->wait.mode, AccessExclusiveLock),
		.state = holder->state};

	if (status->pid != 0)
		hold.application = EnsureApplication(status->database, status->role,
			NameBackendType(NumberOfProcess(holder->process), status), status->application);
	NoteObstruction(holder, &hold);
	hold.kind = HashKindOfHold(store, &hold);
	AddPendingHold(store, &hold);
}
