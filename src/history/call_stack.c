/*
 * call_stack.c
 *	  Keeps this backend's stack of calls for the history, and publishes it in the backend's slot of shared memory.
 *
 * A Call is a statement or function as called from one site (a plan node, line or phase) of another Call. Its
 * Descriptor has its text and plan. The slot has a ring buffer of each, which the history worker reads without a lock;
 * see backend.h. The first execution of a call adds to both rings. Later executions find the Call in a private hash
 * table, and only publish its serial number. Calls that are on the stack are "open", and neither they nor their
 * descriptors are ever overwritten.
 */
#include "postgres.h"

#include "access/xact.h"

#include "history/backend.h"

static SharedArray history_slots = {"pg_tsc_instr history slots"};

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

void
TakeHistorySlot(void)
{
	HistorySlot *shared =
		unlikely(my_history_slot == &private_slot) && history_slots.header ? GetMySharedElement(&history_slots) : NULL;

	if (shared == NULL)
		return;
	STORE(shared->is_followed, true);
	STORE(shared->state, SLOT_IDLE);
	STORE(shared->call, NO_CALL);
	STORE(shared->role, InvalidOid);
	STORE(shared->at.activation, NO_ACTIVATION);
	STORE(shared->message, 0);
	STORE_RELEASE(shared->pid, MyProcPid);
	my_history_site = &shared->at;
}

HistorySlot *
GetHistorySlot(int number)
{
	return GetSharedElement(&history_slots, number);
}

/*
 * An element of the private, chained hash table of the calls that this process has added. index_entries[i] belongs to
 * the slot's calls[i].
 */
typedef struct IndexEntry
{
	uint64 key;
	struct IndexEntry *next;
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

/* Mixes the caller into a callee's key, so that the same callee has a separate Call for each place that calls it. */
static inline uint64
KeyUnder(Caller caller, uint64 key)
{
	return MixKey(key, (uint64) caller.serial << 32 | (uint32) caller.site);
}

static inline Call *
FindCall(uint64 key)
{
	for (const IndexEntry *entry = index_buckets[key % MAX_CALLS]; entry; entry = entry->next)
		if (entry->key == key)
			return &my_history_slot->calls[entry - index_entries];
	return NULL;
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
	*entry = (IndexEntry){key, index_buckets[key % MAX_CALLS]};
	index_buckets[key % MAX_CALLS] = entry;
}

static uint64
SizeInRing(const Descriptor *descriptor)
{
	return MAXALIGN(descriptor->size);
}

static Descriptor *
DescriptorAt(uint64 offset)
{
	return (Descriptor *) (my_history_slot->descriptors + offset % DESCRIPTOR_RING_BYTES);
}

/*
 * Returns "start" if a descriptor of this size can be written at that offset. Otherwise returns the offset just past
 * what is in the way: the end of the ring, or the descriptor of an open call.
 */
static uint64
SkipObstacle(uint64 start, uint64 size)
{
	if (start % DESCRIPTOR_RING_BYTES + size > DESCRIPTOR_RING_BYTES)
		return TYPEALIGN64(DESCRIPTOR_RING_BYTES, start);
	for (const OpenCall *open = call_stack.open; open < call_stack.open + call_stack.depth; open++)
	{
		uint64 again = open->call->descriptor + DESCRIPTOR_RING_BYTES;

		if (again < start + size && start < again + SizeInRing(DescriptorAt(again)))
			return again + SizeInRing(DescriptorAt(again));
	}
	return start;
}

/*
 * Copies a descriptor into the ring, and returns its offset. Returns NO_DESCRIPTOR if the descriptors of open calls
 * leave no room. Offsets begin at DESCRIPTOR_RING_BYTES, so that none equals NO_DESCRIPTOR.
 */
static uint64
AddDescriptor(const Descriptor *descriptor)
{
	uint64 size = SizeInRing(descriptor);
	uint64 end = Max(my_history_slot->descriptors_end, DESCRIPTOR_RING_BYTES);
	uint64 start = end;

	for (uint64 next; (next = SkipObstacle(start, size)) != start; start = next)
		if (next + size - end > DESCRIPTOR_RING_BYTES)
			return NO_DESCRIPTOR;

	/* The descriptors that we skipped stay in place. Advance their offsets by one lap, so that they count as intact. */
	for (const OpenCall *open = call_stack.open; open < call_stack.open + call_stack.depth; open++)
		if (open->call->descriptor + DESCRIPTOR_RING_BYTES < start)
			STORE(open->call->descriptor, open->call->descriptor + DESCRIPTOR_RING_BYTES);
	STORE_RELEASE(my_history_slot->descriptors_end, start + size);
	WriteBarrier();
	memcpy(DescriptorAt(start), descriptor, descriptor->size);
	return start;
}

static bool
IsOpen(const Call *call)
{
	for (int i = 0; i < call_stack.depth; i++)
		if (call_stack.open[i].call == call)
			return true;
	return false;
}

/* Tells the worker that some executions of this ClassOfCount will never reach the store. */
static void
NoteLoss(int count_class)
{
	STORE(my_history_slot->losses[count_class], my_history_slot->losses[count_class] + 1);
}

/* Adds a call to the ring and to the hash table, in place of the oldest call that is not open. */
static Call *
AddCall(uint64 key, Caller caller, uint64 descriptor, int count_class)
{
	uint32 serial = my_history_slot->last_serial;
	Call *call;

	do
		call = &my_history_slot->calls[++serial % MAX_CALLS];
	while (serial == NO_CALL || IsOpen(call));

	if (call->count != (LOAD(call->seen_serial) == call->serial ? LOAD(call->seen_count) : 0))
		NoteLoss(call->count_class);
	BeginChange(&call->changes);
	STORE(call->caller, caller.serial);
	STORE(call->call_site, caller.site);
	STORE(call->count, 0);
	STORE(call->count_class, count_class);
	STORE(call->descriptor, descriptor);
	STORE(call->outside_nodes, SITE_RUN);
	STORE(call->serial, serial);
	EndChange(&call->changes);
	STORE_RELEASE(my_history_slot->last_serial, serial);
	ChangeKey(&index_entries[call - my_history_slot->calls], key);
	return call;
}

/*
 * The slow path of EnterCall, for a callee that has no Call yet or whose descriptor has been overwritten. If the stack
 * is too deep or the ring has no room, the callee gets no descriptor. All such callees of one site share one Call.
 */
static pg_noinline Call *
DescribeCall(const Callee *callee, uint64 key, Caller caller)
{
	bool is_too_deep = call_stack.depth == MAX_OPEN_CALLS - 1;
	uint64 descriptor = is_too_deep ? NO_DESCRIPTOR : AddDescriptor(MakeDescriptor(callee));
	int count_class = ClassOfCount(caller.serial != NO_CALL, callee->id != 0);
	Call *call;

	if (descriptor != NO_DESCRIPTOR)
		return AddCall(key, caller, descriptor, count_class);
	if (!is_too_deep)
		NoteLoss(count_class);
	key = KeyUnder(caller, 0);
	call = FindCall(key);
	return call ? call : AddCall(key, caller, NO_DESCRIPTOR, count_class);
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
	STORE_RELEASE(slot->at.site, site);
	STORE_RELEASE(slot->at.activation, activation);
}

static inline void
Push(Call *call, int32 site, uintptr_t activation)
{
	Assert(call_stack.depth < MAX_OPEN_CALLS);
	call_stack.open[call_stack.depth++] = (OpenCall){call, activation, site, GetCurrentTransactionNestLevel()};
	Publish(call, site, activation);
	STORE_RELEASE(my_history_slot->state, SLOT_IN_STATEMENT);
}

Call *
EnterCall(const Callee *callee, uint64 key, int32 site, uintptr_t activation)
{
	Caller caller = {NO_CALL, SITE_OWN};
	Call *call;

	if (call_stack.depth > 0)
	{
		OpenCall *outer = &call_stack.open[call_stack.depth - 1];

		if (unlikely(outer->call->descriptor == NO_DESCRIPTOR))
			return NULL;
		SaveNodeAsHistorySite();
		outer->site = my_history_slot->at.site;
		caller = (Caller){outer->call->serial, outer->site == SITE_RUN ? outer->call->outside_nodes : outer->site};
		key = KeyUnder(caller, key);
	}
	key = MixKey(key, callee->role);
	call = FindCall(key);
	if (unlikely(call == NULL || !IsDescriptorIntact(my_history_slot, call->descriptor)))
		call = DescribeCall(callee, key, caller);
	Push(call, site, activation);
	return call;
}

bool
ReenterCall(uint32 serial, Site site)
{
	Call *call = &my_history_slot->calls[serial % MAX_CALLS];

	Assert(call_stack.depth == 0);
	if (serial == NO_CALL || call->serial != serial || !IsDescriptorIntact(my_history_slot, call->descriptor))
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
