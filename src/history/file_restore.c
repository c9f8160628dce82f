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

/* All entries' values together must not exceed this, so that no arithmetic on their totals can overflow. */
#define MAX_TOTAL (PG_INT64_MAX / 2048)

/*
 * Nor may those of one step exceed this for each of its buckets. That is more than the most backends can take, and less
 * than the highest threshold at which a compaction folds entries, so a compaction can always make room.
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
	return used.entries <= room.entries && used.nodes <= room.nodes && used.text <= room.text;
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
	memcpy(to->text, from->text, used.text);
	memcpy(to->losses, from->losses, LOSS_CELLS * sizeof(int32));
	IndexNodes(to);
}

/* Raises a capacity to twice what is needed, unless it suffices. Returns false if no real store is that large. */
static bool
GrowCapacity(uint32 *room, uint64 needed)
{
	if (needed > *room)
		*room = (uint32) (2 * needed);
	return needed <= PG_INT32_MAX;
}

/* Makes room for so many more entries, nodes and bytes of text. Returns false if there is no memory for that. */
static bool
Reserve(Restore *restore, uint32 entries, uint32 nodes, Size text)
{
	StoreCounts used = restore->store.header->used;
	StoreCounts room = restore->store.room;
	Store larger;
	char *block;

	if (!GrowCapacity(&room.entries, (uint64) used.entries + entries) ||
		!GrowCapacity(&room.nodes, (uint64) used.nodes + nodes) || !GrowCapacity(&room.text, (uint64) used.text + text))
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

/* Can a node of this kind be below "parent", which is NULL for a root? */
static bool
FitsBelow(RowKind kind, const StackNode *parent)
{
	if (parent == NULL)
		return kind == ROW_STATEMENT || kind == ROW_FUNCTION || kind == ROW_OTHER;
	if (kind == ROW_PLAN || kind == ROW_QUERY_ID)
		return parent->kind == ROW_STATEMENT;
	return kind < ROW_KINDS && parent->kind != ROW_QUERY_ID;
}

bool
RestoreNode(Restore *restore, StackNode node, const char *label, const char *remark)
{
	Store *store = &restore->store;
	bool is_root = node.parent == NO_STACK_NODE;
	Size text = strlen(label) + strlen(remark) + 2;
	uint32 number;

	if (!is_root &&
		(node.parent < FIXED_NODES || node.parent >= store->header->used.nodes ||
			restore->depths[node.parent] == MAX_STACK_DEPTH))
		return false;
	if (!FitsBelow(node.kind, is_root ? NULL : &store->nodes[node.parent]) || node.node_class >= NODE_CLASSES ||
		node.has_folded > 1 || text > MAX_LABEL_BYTES || FindStackNode(store, node.key) != NO_STACK_NODE ||
		!Reserve(restore, 0, 1, text))
		return false;

	/* AddStackNode fills in some fields as they should be for a node that is new now, so put ours back. */
	number = AddStackNode(store, node, label, remark);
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

/* Checks all of an entry but the upper limit of its value. */
static bool
IsValidEntry(const Store *store, const Entry *entry)
{
	return entry->node < store->header->used.nodes && entry->node != HIDDEN_NODE &&
		store->nodes[entry->node].kind != ROW_QUERY_ID &&
		(entry->wait < store->header->used.waits || entry->wait == CALL_COUNT) && entry->value >= 0;
}

/* Returns the sum of the entries' values, or -1 if an entry is invalid or the sum exceeds "most". */
static int64
SumEntries(const Store *store, const Entry *entries, uint32 count, int64 most)
{
	int64 sum = 0;

	for (uint32 i = 0; i < count; i++)
	{
		if (!IsValidEntry(store, &entries[i]) || entries[i].value > most - sum)
			return -1;
		sum += entries[i].value;
	}
	return sum;
}

bool
RestoreStep(Restore *restore, uint32 number, Step step, const Entry *entries, uint32 count)
{
	Store *store = &restore->store;
	StoreCounts used = store->header->used;
	uint32 first;
	int64 earlier;
	int64 sum;

	if (number >= MAX_STEPS || (number != used.steps && number + 1 != used.steps) || step.start < -MAX_BUCKET ||
		step.start > MAX_BUCKET || step.buckets == 0 || step.buckets > BUCKETS_PER_HOUR ||
		(uint64) step.covered_us > MAX_TOTAL / MAX_STEPS)
		return false;
	first = number < used.steps ? store->steps[number].first_entry : used.entries;
	earlier = restore->total - SumEntries(store, store->entries + first, used.entries - first, MAX_TOTAL);
	sum = SumEntries(store, entries, count, Min(MAX_TOTAL - earlier, step.buckets * MAX_TOTAL_PER_BUCKET));
	if (sum < 0 || !Reserve(restore, count - Min(count, used.entries - first), 0, 0))
		return false;

	/* The entries are not merged as AddEntry would, because later records refer to them by number. */
	store->header->used.steps = number;
	store->header->used.entries = first;
	AppendStep(store, step);
	memcpy(store->entries + first, entries, count * sizeof(Entry));
	store->header->used.entries += count;
	restore->total = earlier + sum;
	return true;
}

/* A held entry of a closed step can move to another node or be emptied, but never grows. */
bool
RestoreChangedEntry(Restore *restore, uint32 number, Entry entry)
{
	Store *store = &restore->store;

	if (number >= store->header->used.entries || !IsValidEntry(store, &entry) ||
		entry.value > store->entries[number].value)
		return false;
	restore->total -= store->entries[number].value - entry.value;
	store->entries[number] = entry;
	return true;
}
