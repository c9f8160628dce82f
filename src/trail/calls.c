/*
 * calls.c
 *	  Finds a call by its caller and its key, or adds it to the rings.
 */
#include "postgres.h"

#include "access/xact.h"

#include "profile/record.h"
#include "trail/calls.h"

/* The index of the calls that this process has added, in their order in the trail. */
typedef struct IndexEntry
{
	uint64 key;
	struct IndexEntry *next;
} IndexEntry;

typedef struct Caller
{
	uint32 serial;
	int32 item;
} Caller;

static IndexEntry entries[MAX_CALLS];
static IndexEntry *buckets[MAX_CALLS];

CallStack call_stack;

static inline uint64
KeyUnder(Caller caller, uint64 key)
{
	return MixKey(key, (uint64) caller.serial << 32 | (uint32) caller.item);
}

static inline Call *
FindCall(uint64 key)
{
	for (const IndexEntry *entry = buckets[key % MAX_CALLS]; entry; entry = entry->next)
		if (entry->key == key)
			return &my_trail->calls[entry - entries];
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
SizeInRing(const Outline *outline)
{
	return MAXALIGN(outline->size);
}

static Outline *
OutlineAt(uint64 offset)
{
	return (Outline *) (my_trail->outlines + offset % OUTLINE_RING_BYTES);
}

/* Returns the first place from this one on that might be free. Open calls keep their outlines. */
static uint64
SkipObstacle(uint64 start, uint64 size)
{
	if (start % OUTLINE_RING_BYTES + size > OUTLINE_RING_BYTES)
		return TYPEALIGN64(OUTLINE_RING_BYTES, start);
	for (const OpenCall *open = call_stack.open; open < call_stack.open + call_stack.depth; open++)
	{
		uint64 again = open->call->outline + OUTLINE_RING_BYTES;

		if (again < start + size && start < again + SizeInRing(OutlineAt(again)))
			return again + SizeInRing(OutlineAt(again));
	}
	return start;
}

static uint64
AddOutline(const Outline *outline)
{
	uint64 size = SizeInRing(outline);
	uint64 end = Max(my_trail->outlines_end, OUTLINE_RING_BYTES);
	uint64 start = end;

	for (uint64 next; (next = SkipObstacle(start, size)) != start; start = next)
		if (next + size - end > OUTLINE_RING_BYTES)
			return NO_OUTLINE;

	/* What was skipped belongs to this round now. */
	for (const OpenCall *open = call_stack.open; open < call_stack.open + call_stack.depth; open++)
		if (open->call->outline + OUTLINE_RING_BYTES < start)
			STORE(open->call->outline, open->call->outline + OUTLINE_RING_BYTES);
	RELEASE(my_trail->outlines_end, start + size);
	__atomic_thread_fence(__ATOMIC_RELEASE);
	memcpy(OutlineAt(start), outline, outline->size);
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
	STORE(my_trail->losses[count_class], my_trail->losses[count_class] + 1);
}

static Call *
AddCall(uint64 key, Caller caller, uint64 outline, int count_class)
{
	uint32 serial = my_trail->last_serial;
	Call *call;

	do
		call = &my_trail->calls[++serial % MAX_CALLS];
	while (serial == NO_CALL || IsOpen(call));

	if (call->count != (LOAD(call->seen_serial) == call->serial ? LOAD(call->seen_count) : 0))
		NoteLoss(call->count_class);
	STORE(call->serial, NO_CALL);
	__atomic_thread_fence(__ATOMIC_RELEASE);
	STORE(call->caller, caller.serial);
	STORE(call->callers_item, caller.item);
	STORE(call->count, 0);
	STORE(call->count_class, count_class);
	STORE(call->outline, outline);
	STORE(call->outside_nodes, PHASE_RUN);
	RELEASE(call->serial, serial);
	RELEASE(my_trail->last_serial, serial);
	ChangeKey(&entries[call - my_trail->calls], key);
	return call;
}

/* All that is beyond the limits under one item shares a call, which has no outline. */
static pg_noinline Call *
DescribeCall(const Callee *callee, uint64 key, Caller caller)
{
	bool is_too_deep = call_stack.depth == MAX_OPEN_CALLS - 1;
	uint64 outline = is_too_deep ? NO_OUTLINE : AddOutline(MakeOutline(callee));
	int count_class = ClassOfCount(caller.serial != NO_CALL, callee->id != 0);
	Call *call;

	if (outline != NO_OUTLINE)
		return AddCall(key, caller, outline, count_class);
	if (!is_too_deep)
		NoteLoss(count_class);
	key = KeyUnder(caller, 0);
	call = FindCall(key);
	return call ? call : AddCall(key, caller, NO_OUTLINE, count_class);
}

/* A reader that comes in between finds either call with no item. */
static inline void
Show(const Call *call, int32 item, uintptr_t owner)
{
	Trail *trail = my_trail;

	STORE(trail->owner, NO_OWNER);
	RELEASE(trail->item, PHASE_OWN);
	RELEASE(trail->call, call->serial);
	RELEASE(trail->item, item);
	RELEASE(trail->owner, owner);
}

static inline void
Push(Call *call, int32 item, uintptr_t owner)
{
	call_stack.open[call_stack.depth++] = (OpenCall){call, owner, item, GetCurrentTransactionNestLevel()};
	Show(call, item, owner);
	STORE(my_trail->is_in_hook, true);
}

Call *
EnterCall(const Callee *callee, uint64 key, int32 item, uintptr_t owner)
{
	Caller caller = {NO_CALL, PHASE_OWN};
	Call *call;

	if (call_stack.depth > 0)
	{
		OpenCall *outer = &call_stack.open[call_stack.depth - 1];

		if (unlikely(outer->call->outline == NO_OUTLINE))
			return NULL;
		KeepTimedNode();
		outer->item = my_trail->item;
		caller = (Caller){outer->call->serial, outer->item == PHASE_RUN ? outer->call->outside_nodes : outer->item};
		key = KeyUnder(caller, key);
	}
	key = MixKey(key, OidIsValid(callee->role) ? callee->role : GetUserId());
	call = FindCall(key);
	if (unlikely(call == NULL || !IsOutlineIntact(my_trail, call->outline)))
		call = DescribeCall(callee, key, caller);
	Push(call, item, owner);
	if (caller.serial == NO_CALL)
		RELEASE(my_trail->message, GetCurrentStatementStartTimestamp());
	return call;
}

void
ReenterTopCall(Phase phase)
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

		Show(open->call, open->item, open->owner);
		return;
	}
	Show(call_stack.open[0].call, call_stack.after_top, NO_OWNER);
	STORE(my_trail->is_in_hook, false);
}

void
SetPhaseBetweenHooks(Phase phase)
{
	call_stack.after_top = phase;
	STORE(my_trail->item, phase);
}
