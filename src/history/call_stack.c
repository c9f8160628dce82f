/*
 * call_stack.c
 *	  Gives this backend its trail.
 */
#include "postgres.h"

#include "access/xact.h"

#include "history/backend.h"
#include "profile/record.h"
#include "shmem.h"

static SharedArray history_slots = {"pg_tsc_instr history slots", 0, sizeof(HistorySlot)};
static HistorySlot private_slot;

HistorySite *my_history_site = &private_slot.at;

void
RequestHistorySlots(void)
{
	RequestSharedArray(&history_slots);
}

/* Does nothing the second time, or in a process that has no trail. Cannot fail. */
void
TakeHistorySlot(void)
{
	HistorySlot *shared =
		my_history_slot == &private_slot && history_slots.header ? GetMySharedElement(&history_slots) : NULL;

	if (shared == NULL)
		return;
	STORE(shared->is_followed, true);
	STORE(shared->is_in_hook, false);
	STORE(shared->call, NO_CALL);
	STORE(shared->at.owner, NO_OWNER);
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
 * Finds a call by its caller and its key, or adds it to the rings.
 */

/* The index of the calls that this process has added, in their order in the trail. */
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

/* Returns the first place from this one on that might be free. Open calls keep their outlines. */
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

static uint64
AddDescriptor(const Descriptor *descriptor)
{
	uint64 size = SizeInRing(descriptor);
	uint64 end = Max(my_history_slot->descriptors_end, DESCRIPTOR_RING_BYTES);
	uint64 start = end;

	for (uint64 next; (next = SkipObstacle(start, size)) != start; start = next)
		if (next + size - end > DESCRIPTOR_RING_BYTES)
			return NO_DESCRIPTOR;

	/* What was skipped belongs to this round now. */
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
	STORE(call->serial, NO_CALL);
	WriteBarrier();
	STORE(call->caller, caller.serial);
	STORE(call->call_site, caller.site);
	STORE(call->count, 0);
	STORE(call->count_class, count_class);
	STORE(call->descriptor, descriptor);
	STORE(call->outside_nodes, SITE_RUN);
	STORE_RELEASE(call->serial, serial);
	STORE_RELEASE(my_history_slot->last_serial, serial);
	ChangeKey(&entries[call - my_history_slot->calls], key);
	return call;
}

/* All that is beyond the limits under one item shares a call, which has no outline. */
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

/* A reader that comes in between finds either call with no item. */
static inline void
Show(const Call *call, int32 site, uintptr_t owner)
{
	HistorySlot *slot = my_history_slot;

	STORE(slot->at.owner, NO_OWNER);
	STORE_RELEASE(slot->at.site, SITE_OWN);
	STORE_RELEASE(slot->call, call->serial);
	STORE_RELEASE(slot->at.site, site);
	STORE_RELEASE(slot->at.owner, owner);
}

static inline void
Push(Call *call, int32 site, uintptr_t owner)
{
	call_stack.open[call_stack.depth++] = (OpenCall){call, owner, site, GetCurrentTransactionNestLevel()};
	Show(call, site, owner);
	STORE(my_history_slot->is_in_hook, true);
}

Call *
EnterCall(const Callee *callee, uint64 key, int32 site, uintptr_t owner)
{
	Caller caller = {NO_CALL, SITE_OWN};
	Call *call;

	if (call_stack.depth > 0)
	{
		OpenCall *outer = &call_stack.open[call_stack.depth - 1];

		if (unlikely(outer->call->descriptor == NO_DESCRIPTOR))
			return NULL;
		KeepTimedNode();
		outer->site = my_history_slot->at.site;
		caller = (Caller){outer->call->serial, outer->site == SITE_RUN ? outer->call->outside_nodes : outer->site};
		key = KeyUnder(caller, key);
	}
	key = MixKey(key, OidIsValid(callee->role) ? callee->role : GetUserId());
	call = FindCall(key);
	if (unlikely(call == NULL || !IsDescriptorIntact(my_history_slot, call->descriptor)))
		call = DescribeCall(callee, key, caller);
	Push(call, site, owner);
	if (caller.serial == NO_CALL)
		STORE_RELEASE(my_history_slot->message, GetCurrentStatementStartTimestamp());
	return call;
}

void
ReenterTopCall(Site phase)
{
	Push(call_stack.open[0].call, phase, NO_OWNER);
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

		Show(open->call, open->site, open->owner);
		return;
	}
	Show(call_stack.open[0].call, call_stack.after_top, NO_OWNER);
	STORE(my_history_slot->is_in_hook, false);
}

void
SetPhaseBetweenHooks(Site phase)
{
	call_stack.after_top = phase;
	STORE(my_history_slot->at.site, phase);
}
