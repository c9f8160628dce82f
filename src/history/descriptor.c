/*
 * descriptor.c
 *	  Builds Descriptors and puts them in this backend's queue. They tell the history worker the text and plan of a
 *	  statement, or the name of a function.
 *
 * The worker has no catalog access, so the backend looks up all names here. It also replaces the constants in a
 * statement's text here, so that none ever reaches the history's shared memory. A descriptor (see backend.h) is one
 * piece of memory. After its fixed fields comes either a text, or these parts of a plan's shape:
 *
 *	  rows[]: one row for each plan node, or for a group of nodes that are shown as one
 *	  the rows' labels
 *	  for each plan_node_id, one byte with the index of its row
 *
 * The backend never overwrites a descriptor that the worker has not read, and never waits for the worker. If the queue
 * is full, it sends nothing, and tries again at the statement's next execution.
 */
#include "postgres.h"

#include "compat.h"

#include "executor/instrument.h"
#include "utils/backend_status.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "history/backend.h"

StaticAssertDecl(sizeof(Descriptor) + MAX_SHAPE_ROWS * sizeof(ShapeRow) + MAX_SHAPE_LABEL_BYTES + MAX_SHAPE_NODES <=
		MAX_DESCRIPTOR_BYTES,
	"the largest descriptor must fit");

/* How many descriptors the backend remembers having sent. Forgetting one only means that it may be sent twice. */
#define REMEMBERED_KEYS 4096

uint64
HashText(const char *text)
{
	return HashStatement((StatementText){text, (int) strlen(text)});
}

/* Appends to a descriptor, which must have been allocated large enough. Returns the offset of the new bytes. */
static uint16
AppendBytes(Descriptor *descriptor, const void *data, size_t size)
{
	uint16 offset = descriptor->size;

	memcpy((char *) descriptor + offset, data, size);
	descriptor->size += size;
	return offset;
}

static Descriptor *
DescribePlan(const Callee *callee)
{
	const Shape *shape = BuildShape(callee->query->plannedstmt);
	Descriptor *descriptor =
		palloc(sizeof(Descriptor) + shape->row_count * sizeof(ShapeRow) + shape->labels.len + shape->node_count);
	uint16 labels;

	*descriptor = (Descriptor){.size = offsetof(Descriptor, rows), .plan_id = shape->id, .tables = shape->tables};
	AppendBytes(descriptor, shape->rows, shape->row_count * sizeof(ShapeRow));
	labels = AppendBytes(descriptor, shape->labels.data, shape->labels.len);
	for (int i = 0; i < shape->row_count; i++)
		descriptor->rows[i].label += labels;
	descriptor->node_rows = AppendBytes(descriptor, shape->node_rows, shape->node_count);
	descriptor->node_count = shape->node_count;
	return descriptor;
}

/* Describes the text under which the history shows a callee. */
static Descriptor *
DescribeText(const Callee *callee)
{
	Descriptor *descriptor = palloc(sizeof(Descriptor) + MAX_KEPT_TEXT);
	char *label = (char *) descriptor->rows;
	StatementText text = callee->query ? CutQueryText(callee->query) : callee->text;
	const char *name = callee->kind == CALLEE_FUNCTION ? get_func_name((Oid) callee->id) : NULL;

	if (callee->kind != CALLEE_STATEMENT)
		strlcpy(label, name ? name : text.start, NAMEDATALEN);
	else if (!pgstat_track_activities || text.length == 0)
		strlcpy(label, pgstat_track_activities ? no_text_label.text : untracked_label.text, MAX_KEPT_TEXT);
	else
		WriteNormalized(label, MAX_KEPT_TEXT, text, TEXT_PARSED);
	*descriptor = (Descriptor){offsetof(Descriptor, rows) + strlen(label) + 1, offsetof(Descriptor, rows)};
	return descriptor;
}

/*
 * Describes an index that is being written to, with the four strings of NodeTexts (store.h): label, remark, table and
 * index.
 */
static Descriptor *
DescribeIndex(const Callee *callee)
{
	RelationFacts index = LookUpRelation((Oid) callee->variant);
	const char *texts[] = {
		index.name, "", NameRelationInShape(index.table), NameRelationInShape((Oid) callee->variant)};
	Descriptor *descriptor = palloc(sizeof(Descriptor) + lengthof(texts) * sizeof(NodeLabel));

	*descriptor = (Descriptor){offsetof(Descriptor, rows), offsetof(Descriptor, rows)};
	for (size_t i = 0; i < lengthof(texts); i++)
		AppendBytes(descriptor, texts[i], strlen(texts[i]) + 1);
	return descriptor;
}

/* A descriptor may wrap round the end of the queue. */
static void
Enqueue(const Descriptor *descriptor)
{
	HistorySlot *slot = my_history_slot;
	uint64 at = slot->descriptors_end % DESCRIPTOR_QUEUE_BYTES;
	uint64 first_part = Min(descriptor->size, DESCRIPTOR_QUEUE_BYTES - at);

	Assert(descriptor->size <= MAX_DESCRIPTOR_BYTES);
	memcpy(slot->descriptors + at, descriptor, first_part);
	memcpy(slot->descriptors, (const char *) descriptor + first_part, descriptor->size - first_part);
	STORE_RELEASE(slot->descriptors_end, slot->descriptors_end + MAXALIGN(descriptor->size));
}

/*
 * This asks for room for the largest descriptor, so that a backend does not build one in vain while the queue is full.
 */
static bool
HasRoom(void)
{
	const HistorySlot *slot = my_history_slot;
	uint64 read = Max(LOAD_ACQUIRE(slot->descriptors_read), slot->descriptors_start);

	return slot->descriptors_end - read <= DESCRIPTOR_QUEUE_BYTES - MAX_DESCRIPTOR_BYTES;
}

/*
 * Sends the descriptor that "describe" builds, unless that was done since the worker last incremented
 * HistoryCommon.epoch. Returns false if the queue has no room. The scratch context keeps its first block across resets,
 * so a descriptor of the usual size needs no call of malloc.
 */
static bool
SendOnce(DescriptorKey key, Descriptor *(*describe)(const Callee *callee), const Callee *callee)
{
	static uint64 sent[REMEMBERED_KEYS];
	static MemoryContext scratch;
	uint64 mark = MixKey(key.hash, (uint64) LOAD(GetHistoryCommon()->epoch) << 32 | key.role);
	MemoryContext caller;
	BufferUsage usage;
	Descriptor *descriptor;

	if (sent[mark % REMEMBERED_KEYS] == mark)
		return true;
	if (!HasRoom())
		return false;
	if (scratch == NULL)
		scratch = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr descriptor", 0, 32 * 1024, 1024 * 1024);
	caller = MemoryContextSwitchTo(scratch);
	usage = pgBufferUsage;
	descriptor = describe(callee);

	/* Core may have dropped a name from its caches. Reading it again must not count as our caller's buffers. */
	pgBufferUsage = usage;
	descriptor->key = key;
	Enqueue(descriptor);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scratch);
	sent[mark % REMEMBERED_KEYS] = mark;
	return true;
}

bool
SendDescriptors(const CallFacts *facts, const Callee *callee)
{
	if (facts->kind == CALLEE_INDEX)
		return SendOnce(KeyOfText(facts), DescribeIndex, callee);
	if (facts->kind != CALLEE_STATEMENT && facts->kind != CALLEE_FUNCTION && facts->kind != CALLEE_REQUEST)
		return true;
	return SendOnce(KeyOfText(facts), DescribeText, callee) &&
		(!HasPlan(facts) || SendOnce(KeyOfPlan(facts), DescribePlan, callee));
}
