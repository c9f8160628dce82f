/*
 * file_restore.c
 *	  Checks the parts of the history that were read from its file, and adds them to the store. See file.h.
 *
 * The parts go straight into the shared store. If they outgrow that, as when pg_tsc_instr.history_memory has been
 * lowered, they move to a larger store in private memory, which is compacted and copied back at the end.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "history/file.h"

/*
 * All times together must not exceed this, so that no arithmetic on their totals can overflow. It is 285 years in
 * microseconds. Each time counts twice, in SECTION_TIMES and in SECTION_SENDERS.
 */
#define MAX_TOTAL (PG_INT64_MAX / 1024)

/*
 * The times of one step must not exceed this for each ten-second bucket of its length. That is more than the largest
 * possible number of backends can spend, and less than the highest threshold in compact_entries.c, so a compaction can
 * always make room.
 */
#define MAX_TOTAL_PER_BUCKET (INT64CONST(1) << 43)

/* A step's start is at most this many buckets from the epoch, so that arithmetic on it cannot overflow. */
#define MAX_BUCKET (1 << 30)

/*
 * No real stack is deeper than a leader's and a parallel worker's calls together, each with the deepest plan. The limit
 * bounds the time of all that walks from a node to its root.
 */
#define MAX_STACK_DEPTH 32768

StaticAssertDecl(2 * MAX_OPEN_CALLS * (MAX_SHAPE_ROWS + 8) < MAX_STACK_DEPTH, "a real stack could be rejected");

static bool
Fits(StoreCounts used, StoreCounts room)
{
	return used.entries <= room.entries && used.nodes <= room.nodes && used.text <= room.text &&
		used.packed <= room.packed && used.slow_calls <= room.slow_calls && used.holds <= room.holds;
}

static void
CopyContents(Store *to, const Store *from)
{
	StoreCounts used = from->header->used;

	Assert(Fits(used, to->room));
	*to->header = *from->header;
	memcpy(to->entries, from->entries, used.entries * sizeof(Entry));
	memcpy(to->steps, from->steps, used.steps * sizeof(Step));
	memcpy(to->nodes, from->nodes, used.nodes * sizeof(StackNode));
	memcpy(to->waits, from->waits, used.waits * sizeof(WaitLabel));
	memcpy(to->slow_calls, from->slow_calls, used.slow_calls * sizeof(SlowCall));
	memcpy(to->holds, from->holds, used.holds * sizeof(LockHold));
	memcpy(to->text, from->text, used.text);
	memcpy(to->packed, from->packed, used.packed);
	memcpy(to->losses, from->losses, LOSS_CELLS * sizeof(int32));
	IndexNodes(to);
}

/* Raises a capacity to twice what is needed, unless it suffices. Returns false if no real store is that large. */
static bool
GrowCapacity(uint32 *room, uint32 used, uint32 more)
{
	uint64 needed = (uint64) used + more;

	if (needed > *room)
		*room = (uint32) Min(2 * needed, PG_UINT32_MAX / 8 * 7);
	return needed <= *room;
}

/*
 * Makes room for "more" elements in each array but the steps and waits. Returns false if there is no memory for that.
 */
static bool
Reserve(Restore *restore, StoreCounts more)
{
	StoreCounts used = restore->store.header->used;
	StoreCounts room = restore->store.room;
	Store larger;
	char *block;

	if (!GrowCapacity(&room.entries, used.entries, more.entries) ||
		!GrowCapacity(&room.nodes, used.nodes, more.nodes) || !GrowCapacity(&room.text, used.text, more.text) ||
		!GrowCapacity(&room.packed, used.packed, more.packed) ||
		!GrowCapacity(&room.slow_calls, used.slow_calls, more.slow_calls) ||
		!GrowCapacity(&room.holds, used.holds, more.holds))
		return false;
	if (Fits(room, restore->store.room))
		return true;
	block = palloc_extended(SizeWithIndexes(room), MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM | MCXT_ALLOC_ZERO);
	if (block == NULL)
		return false;
	larger = LayOutWithIndexes(block, room);
	CopyContents(&larger, &restore->store);
	if (restore->is_private)
		pfree(restore->store.header);
	restore->store = larger;
	restore->is_private = true;
	restore->depths = repalloc_huge(restore->depths, room.nodes * sizeof(uint16));
	return true;
}

Restore
BeginRestore(const Store *store)
{
	Assert(store->header->used.nodes == FIXED_NODES && store->header->used.steps == 0);
	return (Restore){.store = *store, .depths = palloc(store->room.nodes * sizeof(uint16))};
}

bool
EndRestore(Restore *restore, Store *store)
{
	if (!restore->is_private)
		return false;
	CompactStore(&restore->store, store->room);
	CopyContents(store, &restore->store);
	return true;
}

bool
RestoreHeader(Restore *restore, StoreHeader header)
{
	if (!IS_VALID_TIMESTAMP(header.reset_at) || (uint64) header.samples > MAX_TOTAL ||
		(uint64) header.folds > MAX_TOTAL)
		return false;
	header.used = restore->store.header->used;
	*restore->store.header = header;
	return true;
}

bool
RestoreLosses(Restore *restore, LossRun run)
{
	if ((uint64) run.first + run.count > LOSS_CELLS)
		return false;
	for (uint32 cell = run.first; cell < run.first + run.count; cell++)
		restore->store.losses[cell] = run.until;
	return true;
}

/* A wait's name belongs to no database and so has no encoding. Only ASCII is safe for every reader. */
bool
RestoreWait(Restore *restore, const char *label)
{
	StoreCounts *used = &restore->store.header->used;
	WaitLabel wait = {0};

	if (used->waits == MAX_WAITS || strlcpy(wait.text, label, sizeof(wait.text)) >= sizeof(wait.text))
		return false;
	for (char *at = wait.text; *at != '\0'; at++)
		if (IS_HIGHBIT_SET(*at))
			*at = '?';
	restore->store.waits[used->waits++] = wait;
	return true;
}

/* Can this node be below "parent", which is NULL for a root? */
static bool
FitsBelow(const StackNode *node, const StackNode *parent)
{
	RowKind kind = node->kind;

	if (kind == ROW_NAME && node->node_class == NAME_APPLICATION)
		return parent && parent->kind == ROW_NAME && parent->node_class == NAME_SESSION;
	if (kind == ROW_NAME)
		return parent == NULL && node->node_class < NAME_CLASSES;
	if (node->node_class >= NODE_CLASSES)
		return false;
	if (parent == NULL)
		return kind == ROW_STATEMENT || kind == ROW_FUNCTION || kind == ROW_OTHER;
	if (kind == ROW_PLAN || kind == ROW_QUERY_ID)
		return parent->kind == ROW_STATEMENT;
	return kind < ROW_KINDS && parent->kind != ROW_QUERY_ID && parent->kind != ROW_NAME;
}

bool
RestoreNode(Restore *restore, StackNode node, NodeTexts texts)
{
	Store *store = &restore->store;
	bool is_root = node.parent == NO_STACK_NODE;
	uint32 text = SizeOfTexts(texts);
	uint32 number;

	if (!is_root &&
		(node.parent < FIXED_NODES || node.parent >= store->header->used.nodes ||
			restore->depths[node.parent] == MAX_STACK_DEPTH))
		return false;
	if (!FitsBelow(&node, is_root ? NULL : &store->nodes[node.parent]) || node.has_folded > 1 ||
		text > MAX_LABEL_BYTES || FindStackNode(store, node.key) != NO_STACK_NODE ||
		!Reserve(restore, (StoreCounts){.nodes = 1, .text = text}))
		return false;

	/* AddStackNode fills in some fields as they should be for a node that is new now, so put ours back. */
	number = AddStackNode(store, node, texts);
	node.label = store->nodes[number].label;
	store->nodes[number] = node;
	restore->depths[number] = is_root ? 1 : restore->depths[node.parent] + 1;
	return true;
}

bool
RestoreChangedNode(Restore *restore, uint32 number, StackNode node)
{
	StackNode *old = number < restore->store.header->used.nodes ? &restore->store.nodes[number] : NULL;

	if (old == NULL || node.key != old->key || node.parent != old->parent || node.kind != old->kind ||
		node.role != old->role || node.node_class != old->node_class || node.has_folded > 1)
		return false;
	node.label = old->label;
	*old = node;
	return true;
}

/* Is this a node that can have time? */
static bool
IsCallPath(const Store *store, uint32 node)
{
	return node < store->header->used.nodes && node != HIDDEN_NODE && store->nodes[node].kind != ROW_QUERY_ID &&
		store->nodes[node].kind != ROW_NAME;
}

static bool
IsTopLevel(const Store *store, uint32 node)
{
	return IsCallPath(store, node) && store->nodes[node].parent == NO_STACK_NODE;
}

/* Can this be a Sender.application? */
static bool
IsApplication(const Store *store, uint32 node)
{
	return node == OTHER_NODE || IsNameOfClass(store, node, NAME_APPLICATION) ||
		IsNameOfClass(store, node, NAME_SESSION);
}

static bool
IsValidEntry(const Store *store, const Entry *entry)
{
	Sender sender = entry->sender;

	if ((uint64) entry->value > MAX_TOTAL || !IsCallPath(store, entry->node))
		return false;
	if (entry->section == SECTION_SENDERS)
		return entry->measure < store->header->used.waits && IsTopLevel(store, entry->node) &&
			IsApplication(store, sender.application) &&
			(sender.tags == NO_TAGS || sender.tags == OTHER_NODE || IsNameOfClass(store, sender.tags, NAME_TAGS));
	if (sender.application != 0 || sender.tags != 0)
		return false;
	if (entry->section == SECTION_TIMES)
		return entry->measure < store->header->used.waits;
	return entry->section == SECTION_COUNTS ? entry->measure < COUNT_KINDS
											: entry->section == SECTION_LATENCIES && entry->measure < LATENCY_BINS;
}

/* Checks an entry, and takes any time that it has from *left_us. Returns false if it is invalid, or has more time. */
static bool
TakeEntry(const Store *store, const Entry *entry, int64 *left_us)
{
	if (!IsValidEntry(store, entry))
		return false;
	return (entry->section != SECTION_TIMES && entry->section != SECTION_SENDERS) || (*left_us -= entry->value) >= 0;
}

/* Does TakeEntry for a step's packed entries. */
static bool
TakePackedEntries(const Store *store, const Step *step, const uint8 *packed, int64 *left_us)
{
	/* An entry that is cut short reads on into the zeroes after the copy, and is then noticed. */
	uint32 size = step->packed_ends[SECTIONS - 1];
	uint8 *copy =
		palloc_extended((Size) size + MAX_ENTRY_NUMBERS, MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM | MCXT_ALLOC_ZERO);
	const uint8 *at = copy;
	bool is_good = true;

	if (copy == NULL)
		return false;
	memcpy(copy, packed, size);
	for (Section section = 0; section < SECTIONS && is_good; section++)
	{
		Entry entry = {.section = section};

		while (is_good && at < copy + Min(step->packed_ends[section], size))
		{
			UnpackEntry(&entry, &at);
			is_good = TakeEntry(store, &entry, left_us);
		}
		is_good = is_good && (Size) (at - copy) == step->packed_ends[section] && at <= copy + size;
	}
	pfree(copy);
	return is_good;
}

bool
RestoreStep(Restore *restore, uint32 number, Step step, const uint8 *packed, const Entry *entries, uint32 count)
{
	Store *store = &restore->store;
	StoreCounts *used;
	bool replaces = number + 1 == store->header->used.steps;
	int64 earlier_us = restore->total_us - (replaces ? restore->last_step_us : 0);
	int64 most_us = Min(MAX_TOTAL - earlier_us, step.buckets * MAX_TOTAL_PER_BUCKET);
	int64 left_us = most_us;
	uint32 size = step.packed_ends[SECTIONS - 1];

	if (number >= MAX_STEPS || (number != store->header->used.steps && !replaces) || step.start < -MAX_BUCKET ||
		step.start > MAX_BUCKET || step.buckets == 0 || step.buckets > BUCKETS_PER_HOUR ||
		(uint64) step.covered_us > MAX_TOTAL / MAX_STEPS || !TakePackedEntries(store, &step, packed, &left_us))
		return false;
	for (uint32 i = 0; i < count; i++)
		if (!TakeEntry(store, &entries[i], &left_us))
			return false;
	if (!Reserve(restore,
			(StoreCounts){.entries = count -
					Min(count, replaces ? store->header->used.entries - store->steps[number].first_entry : 0),
				.packed =
					size - Min(size, replaces ? store->header->used.packed - StartOfSection(store, number, 0) : 0)}))
		return false;

	used = &store->header->used;
	if (replaces)
	{
		used->entries = store->steps[number].first_entry;
		used->packed = StartOfSection(store, number, 0);
		used->steps = number;
	}
	AppendStep(store, step);
	for (Section section = 0; section < SECTIONS; section++)
		store->steps[number].packed_ends[section] += step.packed_ends[section];
	memcpy(store->packed + used->packed, packed, size);
	used->packed += size;

	/* The entries are not combined as AddEntry would, because later records refer to them by number. */
	for (uint32 i = 0; i < count; i++)
		store->entries[used->entries++] = entries[i];
	restore->last_step_us = most_us - left_us;
	restore->total_us = earlier_us + restore->last_step_us;
	return true;
}

/*
 * In a closed step, the worker changes only the entries whose statement it did not know yet; see held.c. Such an entry
 * can move to another node or be emptied, but never grows.
 */
bool
RestoreChangedEntry(Restore *restore, uint32 number, Entry entry)
{
	Store *store = &restore->store;

	if (number >= store->header->used.entries || !IsValidEntry(store, &entry) ||
		entry.section != store->entries[number].section || entry.value > store->entries[number].value)
		return false;
	store->entries[number] = entry;
	return true;
}

bool
RestoreSlowCall(Restore *restore, SlowCall call)
{
	Store *store = &restore->store;

	if (!IsTopLevel(store, call.statement) || !IsApplication(store, call.application) ||
		(call.top_row != NO_STACK_NODE && !IsCallPath(store, call.top_row)) ||
		call.top_wait >= store->header->used.waits || !IS_VALID_TIMESTAMP(call.started) ||
		(uint64) call.us > MAX_TOTAL || call.outcome < OUTCOME_FINISHED || call.outcome > OUTCOME_TERMINATED ||
		!Reserve(restore, (StoreCounts){.slow_calls = 1}))
		return false;
	store->slow_calls[store->header->used.slow_calls++] = call;
	return true;
}

bool
RestoreHold(Restore *restore, LockHold hold)
{
	Store *store = &restore->store;

	if (!IsCallPath(store, hold.blocker) || !IsApplication(store, hold.application) ||
		(hold.relation != OTHER_NODE && !IsNameOfClass(store, hold.relation, NAME_RELATION)) ||
		(uint64) hold.us > MAX_TOTAL || !IS_VALID_TIMESTAMP(hold.first_seen) || !IS_VALID_TIMESTAMP(hold.last_seen) ||
		!IS_VALID_TIMESTAMP(hold.xact_start) || hold.mode > AccessExclusiveLock || hold.state >= HOLDER_STATES ||
		!Reserve(restore, (StoreCounts){.holds = 1}))
		return false;
	store->holds[store->header->used.holds++] = hold;
	return true;
}
