/*
 * store.c
 *	  Lays out the arrays of the history's store, and adds nodes, waits, steps and entries to them. See store.h.
 *
 * Readers copy the shared store without a lock while the worker adds to it. So each new element is written completely
 * before a release store raises its array's count in StoreHeader.used.
 */
#include "postgres.h"

#include "history/store.h"

/* The bytes of text that are reserved per stack node. Most labels are short, but those of statements are long. */
#define TEXT_PER_NODE 112

/* The index of entries can be much smaller than their array, because it covers only the last step. */
#define ENTRIES_PER_INDEX_SLOT 4

/*
 * After this many probes, AddEntry stops searching and appends a new entry. A duplicate is harmless, except that it
 * takes room.
 */
#define MAX_PROBES 16

Size
SizeOfBlock(StoreCounts counts)
{
	return sizeof(StoreHeader) + (Size) counts.entries * sizeof(Entry) + (Size) counts.steps * sizeof(Step) +
		(Size) counts.nodes * sizeof(StackNode) + (Size) counts.waits * sizeof(WaitLabel) + counts.text;
}

Store
LayOutBlock(char *block, StoreCounts counts)
{
	Store store = {.header = (StoreHeader *) block};

	store.entries = (Entry *) (store.header + 1);
	store.steps = (Step *) (store.entries + counts.entries);
	store.nodes = (StackNode *) (store.steps + counts.steps);
	store.waits = (WaitLabel *) (store.nodes + counts.nodes);
	store.text = (char *) (store.waits + counts.waits);
	return store;
}

static uint32
SizeOfEntryIndex(StoreCounts room)
{
	return room.entries / ENTRIES_PER_INDEX_SLOT + 1;
}

Size
SizeWithIndexes(StoreCounts room)
{
	return MAXALIGN(SizeOfBlock(room)) + ((Size) 2 * room.nodes + SizeOfEntryIndex(room) + LOSS_CELLS) * sizeof(uint32);
}

/*
 * The steps and the waits have fixed capacities. Of the remaining bytes, entries get two thirds, and nodes with their
 * text one third.
 */
StoreCounts
FindRoom(Size bytes)
{
	StoreCounts room = {.steps = MAX_STEPS, .waits = MAX_WAITS};
	Size third = (bytes - SizeWithIndexes(room) - MAXIMUM_ALIGNOF) / 3;

	room.entries = 2 * third / (sizeof(Entry) + sizeof(uint32) / ENTRIES_PER_INDEX_SLOT);
	room.nodes = third / (sizeof(StackNode) + 2 * sizeof(uint32) + TEXT_PER_NODE);
	room.text = room.nodes * TEXT_PER_NODE;
	return room;
}

Store
LayOutWithIndexes(char *block, StoreCounts room)
{
	Store store = LayOutBlock(block, room);

	store.room = room;
	store.node_index = (uint32 *) (block + MAXALIGN(SizeOfBlock(room)));
	store.entry_index = store.node_index + (Size) 2 * room.nodes;
	store.entry_index_size = SizeOfEntryIndex(room);
	store.losses = (int32 *) (store.entry_index + store.entry_index_size);
	return store;
}

/* Maps a hash to the range from 0 to size - 1, without a division. */
static inline uint32
HashToSlot(uint64 hash, uint32 size)
{
	return (uint32) (((hash >> 32) * size) >> 32);
}

/*
 * Returns the slot of node_index that has the node with this key, or else the free slot where that node belongs. A free
 * slot holds OTHER_NODE, which is 0 and is never indexed itself.
 */
static uint32 *
ProbeNodes(const Store *store, uint64 key)
{
	uint32 size = 2 * store->room.nodes;
	uint32 at = HashToSlot(MixKey(key, 0), size);

	for (uint32 tries = 0; tries < size; tries++, at = at + 1 < size ? at + 1 : 0)
	{
		uint32 node = LOAD_ACQUIRE(store->node_index[at]);

		if (node == OTHER_NODE || store->nodes[node].key == key)
			break;
	}
	return &store->node_index[at];
}

uint32
FindStackNode(const Store *store, uint64 key)
{
	uint32 node = LOAD_ACQUIRE(*ProbeNodes(store, key));

	return node != OTHER_NODE && store->nodes[node].key == key ? node : NO_STACK_NODE;
}

void
IndexNodes(Store *store)
{
	memset(store->node_index, 0, (Size) 2 * store->room.nodes * sizeof(uint32));
	for (uint32 node = FIXED_NODES; node < store->header->used.nodes; node++)
		*ProbeNodes(store, store->nodes[node].key) = node;
}

uint64
HashNodeIdentity(const Store *store, uint32 number)
{
	const StackNode *node = &store->nodes[number];

	if (node->id == 0)
		return MixKey(HashText(LabelOfNode(store, number)), (uint64) node->rank << 16 | node->kind);
	return MixKey(MixKey((uint64) node->id, node->kind), node->kind == ROW_FUNCTION ? node->database : 0);
}

/* A backend that loses a count knows only the statementid, so a statement goes by that wherever it is called. */
static int32 *
FindLossCell(const Store *store, const StackNode *node, int probe)
{
	uint64 key = node->id != 0 ? (uint64) node->id : node->key;

	if (node->kind == ROW_PLAN && node->parent != NO_STACK_NODE)
		key = MixKey(key, (uint64) store->nodes[node->parent].id);
	return &store->losses[LossBitOf(key, probe) / LOSS_BITS_PER_CELL];
}

void
NoteLostCalls(Store *store, const StackNode *node, int32 until)
{
	for (int probe = 0; probe < LOSS_PROBES; probe++)
		*FindLossCell(store, node, probe) = Max(*FindLossCell(store, node, probe), until);
}

int32
FindLostCalls(const Store *store, const StackNode *node)
{
	int32 until = PG_INT32_MAX;

	for (int probe = 0; probe < LOSS_PROBES; probe++)
		until = Min(until, *FindLossCell(store, node, probe));
	return until;
}

void
MarkUncounted(StackNode *node, int32 from, int32 until)
{
	bool is_first = node->uncounted_from >= node->uncounted_until;

	if (from >= until)
		return;
	STORE(node->uncounted_from, is_first ? from : Min(node->uncounted_from, from));
	STORE(node->uncounted_until, is_first ? until : Max(node->uncounted_until, until));
}

uint32
AddStackNode(Store *store, StackNode node, const char *label, const char *remark)
{
	StoreCounts *used = &store->header->used;
	uint32 label_size = strlen(label) + 1;
	uint32 remark_size = strlen(remark) + 1;
	uint32 number = used->nodes;

	Assert(node.parent == NO_STACK_NODE || node.parent < number);
	if (number == store->room.nodes || used->text + label_size + remark_size > store->room.text)
		return node.parent == NO_STACK_NODE ? OTHER_NODE : node.parent;
	node.label = used->text;
	node.uncounted_from = PG_INT32_MIN;
	node.uncounted_until = FindLostCalls(store, &node);
	node.added_at = used->steps > 0 ? store->steps[used->steps - 1].start : PG_INT32_MIN;
	memcpy(store->text + node.label, label, label_size);
	memcpy(store->text + node.label + label_size, remark, remark_size);
	store->nodes[number] = node;
	STORE_RELEASE(used->text, used->text + label_size + remark_size);
	STORE_RELEASE(used->nodes, number + 1);
	if (number >= FIXED_NODES)
		STORE_RELEASE(*ProbeNodes(store, node.key), number);
	return number;
}

/* The store identifies waits by name, because the numbers of wait events can change with a restart. */
uint32
EnsureWait(Store *store, const char *label)
{
	uint32 count = store->header->used.waits;
	WaitLabel wanted = {0};

	strlcpy(wanted.text, label, sizeof(wanted.text));
	for (uint32 wait = 0; wait < count; wait++)
		if (strcmp(store->waits[wait].text, wanted.text) == 0)
			return wait;
	if (count == store->room.waits)
		return OTHER_WAIT;
	store->waits[count] = wanted;
	STORE_RELEASE(store->header->used.waits, count + 1);
	return count;
}

void
ClearStore(Store *store, TimestampTz now)
{
	*store->header = (StoreHeader){.reset_at = now};
	for (int cell = 0; cell < LOSS_CELLS; cell++)
		store->losses[cell] = PG_INT32_MIN;
	IndexNodes(store);
	AddStackNode(store, (StackNode){.parent = NO_STACK_NODE, .kind = ROW_OTHER}, "other", "");
	AddStackNode(store, (StackNode){.parent = NO_STACK_NODE, .kind = ROW_OTHER}, HIDDEN_LABEL, "");
	EnsureWait(store, "running");
	EnsureWait(store, "Other");
}

void
AppendStep(Store *store, Step step)
{
	StoreCounts *used = &store->header->used;

	Assert(used->steps < store->room.steps);
	step.first_entry = used->entries;
	store->steps[used->steps] = step;
	STORE_RELEASE(used->steps, used->steps + 1);
}

/*
 * Adds to the last step's entry for the same node and wait, or else appends one. entry_index is never cleared: a slot
 * counts as free if it does not point into the last step.
 */
void
AddEntry(Store *store, Entry entry)
{
	StoreCounts *used = &store->header->used;
	uint32 first = store->steps[used->steps - 1].first_entry;
	uint32 at = HashToSlot(MixKey(entry.node, (uint64) entry.wait << 32), store->entry_index_size);

	Assert(used->steps > 0);
	for (int tries = 0; tries < MAX_PROBES; tries++, at = at + 1 < store->entry_index_size ? at + 1 : 0)
	{
		uint32 known = store->entry_index[at];

		if (known < first || known >= used->entries)
			break;
		if (store->entries[known].node == entry.node && store->entries[known].wait == entry.wait)
		{
			STORE(store->entries[known].value, store->entries[known].value + entry.value);
			return;
		}
	}
	Assert(used->entries < store->room.entries);
	store->entry_index[at] = used->entries;
	store->entries[used->entries] = entry;
	STORE_RELEASE(used->entries, used->entries + 1);
}
