/*
 * call_stack.c
 *	  Keeps this backend's stack of calls, and the two rings in its slot. See backend.h.
 */
#include "postgres.h"

#include "access/xact.h"

#include "history/backend.h"
#include "profile/record.h"
#include "shmem.h"

static SharedArray history_slots = {"pg_tsc_instr history slots"};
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

/* A private hash table of the calls that this process has added. entries[i] is that of the slot's calls[i]. */
typedef struct IndexEntry
{
	uint64 key;
	struct IndexEntry *next;
} IndexEntry;

typedef struct Caller
{
	uint32 serial;
	int32 site;
} Caller;

static IndexEntry entries[MAX_CALLS];
static IndexEntry *buckets[MAX_CALLS];

CallStack call_stack;

static inline uint64
KeyUnder(Caller caller, uint64 key)
{
	return MixKey(key, (uint64) caller.serial << 32 | (uint32) caller.site);
}

static inline Call *
FindCall(uint64 key)
{
	for (const IndexEntry *entry = buckets[key % MAX_CALLS]; entry; entry = entry->next)
		if (entry->key == key)
			return &my_history_slot->calls[entry - entries];
	return NULL;
}

static void
ChangeKey(IndexEntry *entry, uint64 key)
{
	IndexEntry **link = &buckets[entry->key % MAX_CALLS];

	while (*link && *link != entry)
		link = &(*link)->next;
	if (*link)
		*link = entry->next;
	*entry = (IndexEntry){key, buckets[key % MAX_CALLS]};
	buckets[key % MAX_CALLS] = entry;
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

/* Returns "start" if a descriptor of this size fits there. Else returns the offset past the ring's end or the open
 * call's descriptor that is in the way. */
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

/* Copies a descriptor into the ring. Returns its offset, or NO_DESCRIPTOR if open calls leave no room. */
static uint64
AddDescriptor(const Descriptor *descriptor)
{
	uint64 size = SizeInRing(descriptor);
	uint64 end = Max(my_history_slot->descriptors_end, DESCRIPTOR_RING_BYTES);
	uint64 start = end;

	for (uint64 next; (next = SkipObstacle(start, size)) != start; start = next)
		if (next + size - end > DESCRIPTOR_RING_BYTES)
			return NO_DESCRIPTOR;

	/* The descriptors that we skipped stay where they are, so their offsets move on by one round of the ring. */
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

static void
NoteLoss(int count_class)
{
	STORE(my_history_slot->losses[count_class], my_history_slot->losses[count_class] + 1);
}

/* Overwrites the oldest call that is not on the stack. */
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
	ChangeKey(&entries[call - my_history_slot->calls], key);
	return call;
}

/* Adds a call that is not in the index. All callees of one site that are beyond the limits share a call. */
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

/* The stores are in such an order that the worker never pairs one call with a site of the other. */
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
