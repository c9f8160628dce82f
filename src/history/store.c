/*
 * store.c
 *	  Lays out the arrays of the history's store, and adds nodes, waits, steps and events to them. See store.h.
 *
 * Readers copy the shared store without a lock while the worker adds to it. So each new element is written completely
 * before a release store raises its array's count in StoreHeader.used.
 */
#include "postgres.h"

#include "history/store.h"

/* The bytes of text that are reserved per stack node. Most labels are short, but those of statements are long. */
#define TEXT_PER_NODE 112

/*
 * How the memory is divided. Nodes and their text get a third of the first SMALL_STORE_BYTES, and at least
 * NODES_PERCENT of all. The packed entries get what the others leave.
 */
#define SMALL_STORE_BYTES ((Size) 32 * 1024 * 1024)
#define NODES_PERCENT 20
#define ENTRIES_PERCENT 3
#define SLOW_CALLS_PERCENT 4
#define HOLDS_PERCENT 2

const char *const holder_prefixes[HOLDER_STATES] = {[HOLDER_UNKNOWN] = "",
	[HOLDER_ACTIVE] = "",
	[HOLDER_IDLE_IN_TRANSACTION] = "idle in transaction: ",
	[HOLDER_IDLE] = "idle: "};

Size
SizeOfBlock(StoreCounts counts)
{
	return sizeof(StoreHeader) + (Size) counts.entries * sizeof(Entry) + (Size) counts.steps * sizeof(Step) +
		(Size) counts.nodes * sizeof(StackNode) + (Size) counts.waits * sizeof(WaitLabel) +
		(Size) counts.slow_calls * sizeof(SlowCall) + (Size) counts.holds * sizeof(LockHold) + counts.text +
		counts.packed;
}

Store
LayOutBlock(char *block, StoreCounts counts)
{
	Store store = {.header = (StoreHeader *) block};

	store.entries = (Entry *) (store.header + 1);
	store.steps = (Step *) (store.entries + counts.entries);
	store.nodes = (StackNode *) (store.steps + counts.steps);
	store.waits = (WaitLabel *) (store.nodes + counts.nodes);
	store.slow_calls = (SlowCall *) (store.waits + counts.waits);
	store.holds = (LockHold *) (store.slow_calls + counts.slow_calls);
	store.text = (char *) (store.holds + counts.holds);
	store.packed = (uint8 *) (store.text + counts.text);
	return store;
}

static uint32
SizeOfEntryIndex(StoreCounts room)
{
	return room.entries + room.entries / 2;
}

Size
SizeWithIndexes(StoreCounts room)
{
	return MAXALIGN(SizeOfBlock(room)) + ((Size) 2 * room.nodes + SizeOfEntryIndex(room) + LOSS_CELLS) * sizeof(uint32);
}

/* The steps and the waits have fixed capacities. The other arrays divide the rest of the memory. */
StoreCounts
FindRoom(Size bytes)
{
	StoreCounts room = {.steps = MAX_STEPS, .waits = MAX_WAITS};
	Size rest = bytes - SizeWithIndexes(room);
	Size percent = rest / 100;

	room.nodes = Max(Min(rest, SMALL_STORE_BYTES) / 3, NODES_PERCENT * percent) /
		(sizeof(StackNode) + 2 * sizeof(uint32) + TEXT_PER_NODE);
	room.text = room.nodes * TEXT_PER_NODE;
	room.entries = ENTRIES_PERCENT * percent / sizeof(Entry);
	room.slow_calls = SLOW_CALLS_PERCENT * percent / sizeof(SlowCall);
	room.holds = HOLDS_PERCENT * percent / sizeof(LockHold);
	room.packed = bytes - SizeWithIndexes(room) - MAXIMUM_ALIGNOF;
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

void
ClearEntryIndex(Store *store)
{
	memset(store->entry_index, 0xFF, store->entry_index_size * sizeof(uint32));
}

uint64
HashNodeIdentity(const Store *store, uint32 number)
{
	const StackNode *node = &store->nodes[number];

	if (node->id == 0)
		return MixKey(HashText(LabelOfNode(store, number)), (uint64) node->rank << 16 | node->kind);
	return MixKey(MixKey((uint64) node->id, node->kind), node->kind == ROW_FUNCTION ? node->database : 0);
}

/*
 * Returns one of a node's LOSS_PROBES cells in Store.losses. A backend that loses a count reports only the statementid,
 * so a statement's cells depend on that id alone, and not on where it was called from.
 */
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

static const char *
SkipString(const char *string)
{
	return string + strlen(string) + 1;
}

NodeTexts
SplitTexts(const char *label)
{
	NodeTexts texts = {label};

	texts.remark = SkipString(texts.label);
	texts.table = SkipString(texts.remark);
	texts.index = SkipString(texts.table);
	return texts;
}

static uint32
SizeOfString(const char *string)
{
	return string ? strlen(string) + 1 : 1;
}

uint32
SizeOfTexts(NodeTexts texts)
{
	return SizeOfString(texts.label) + SizeOfString(texts.remark) + SizeOfString(texts.table) +
		SizeOfString(texts.index);
}

/* Returns where the next string goes. */
static char *
CopyString(char *to, const char *string)
{
	return (char *) memcpy(to, string ? string : "", SizeOfString(string)) + SizeOfString(string);
}

uint32
AddStackNode(Store *store, StackNode node, NodeTexts texts)
{
	StoreCounts *used = &store->header->used;
	uint32 size = SizeOfTexts(texts);
	uint32 number = used->nodes;

	Assert(node.parent == NO_STACK_NODE || node.parent < number);
	if (number == store->room.nodes || used->text + size > store->room.text)
		return node.parent == NO_STACK_NODE ? OTHER_NODE : node.parent;
	node.label = used->text;
	node.uncounted_from = PG_INT32_MIN;
	node.uncounted_until = node.kind == ROW_NAME ? PG_INT32_MIN : FindLostCalls(store, &node);
	node.added_at = used->steps > 0 ? GetLastStep(store)->start : PG_INT32_MIN;
	CopyString(CopyString(CopyString(CopyString(store->text + node.label, texts.label), texts.remark), texts.table),
		texts.index);
	store->nodes[number] = node;
	STORE_RELEASE(used->text, used->text + size);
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
	ClearEntryIndex(store);
	AddStackNode(store, (StackNode){.parent = NO_STACK_NODE, .kind = ROW_OTHER}, (NodeTexts){OTHER_NAME});
	AddStackNode(store, (StackNode){.parent = NO_STACK_NODE, .kind = ROW_OTHER}, (NodeTexts){HIDDEN_LABEL});
	EnsureWait(store, "running");
	EnsureWait(store, "Other");
}

void
AppendStep(Store *store, Step step)
{
	StoreCounts *used = &store->header->used;

	Assert(used->steps < store->room.steps);
	step.first_entry = used->entries;
	for (Section section = 0; section < SECTIONS; section++)
		step.packed_ends[section] = used->packed;
	store->steps[used->steps] = step;
	STORE_RELEASE(used->steps, used->steps + 1);
}

void
PublishEvents(Store *store)
{
	StoreHeader *header = store->header;

	BeginChange(&header->pending_changes);
	header->used.slow_calls += header->pending_slow_calls;
	header->used.holds += header->pending_holds;
	header->pending_slow_calls = header->pending_holds = 0;
	EndChange(&header->pending_changes);
}

void
MergeHold(LockHold *to, const LockHold *from)
{
	LockHold sum = from->held_us > to->held_us ? *from : *to;

	sum.us = to->us + from->us;
	sum.first_seen = Min(to->first_seen, from->first_seen);
	sum.last_seen = Max(to->last_seen, from->last_seen);
	sum.max_waiters = Max(to->max_waiters, from->max_waiters);
	*to = sum;
}
