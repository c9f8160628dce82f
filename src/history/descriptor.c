/*
 * descriptor.c
 *	  Builds Descriptors, by which a backend tells the history worker the text and plan of a statement, or the name of a
 *	  function.
 *
 * The worker has no catalog access, so the backend looks up all names here. It also replaces the constants in a
 * statement's text here, so that none ever reaches the history's shared memory. A descriptor (see backend.h) is one
 * piece of memory:
 *
 *	  the fixed fields
 *	  rows[], the plan's shape: one row for each plan node, or for a group of nodes that are shown as one
 *	  the rows' labels
 *	  for each plan_node_id, one byte with the index of its row
 *	  the statement's text, or the function's name
 *
 * A callee without a plan has only the first and the last part.
 */
#include "postgres.h"

#include "compat.h"

#include "mb/pg_wchar.h"
#include "utils/backend_status.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "history/backend.h"

StaticAssertDecl(sizeof(Descriptor) + MAX_SHAPE_ROWS * sizeof(ShapeRow) + MAX_SHAPE_LABEL_BYTES + MAX_SHAPE_NODES +
			MAX_KEPT_TEXT + 2 * MAXIMUM_ALIGNOF <=
		MAX_DESCRIPTOR_BYTES,
	"the largest descriptor must fit");

/* Returns the statement's part of its source text, up to MAX_READ_TEXT bytes. */
static StatementText
CutCallee(const Callee *callee)
{
	StatementText text =
		callee->query ? CutQueryText(callee->query) : CutStatement(callee->source, callee->location, callee->length);

	text.length = Min(text.length, MAX_READ_TEXT);
	return text;
}

uint64
HashText(const char *text)
{
	return HashStatement((StatementText){text, (int) strlen(text)});
}

static pg_noinline uint64
HashCalleesText(const Callee *callee)
{
	return callee->kind == CALLEE_STATEMENT ? HashStatement(CutCallee(callee)) : HashText(callee->source);
}

/*
 * Returns Descriptor.tag, by which the history worker matches a parallel worker to one of its leader's plans. The tag
 * is a hash of the source text, because a parallel worker receives nothing else that tells which of those plans it
 * runs.
 */
static pg_noinline uint32
TagCallee(const Callee *callee)
{
	bool is_parallel = callee->kind == CALLEE_LEADERS_PLAN || (callee->plan && callee->plan->parallelModeNeeded);

	return is_parallel && callee->source && callee->source[0] != '\0' ? (uint32) HashText(callee->source) | 1 : 0;
}

uint64
HashCallee(const Callee *callee)
{
	uint64 key = likely(callee->id != 0) ? (uint64) callee->id : HashCalleesText(callee);

	key = MixKey(key, callee->kind << 1 | pgstat_track_activities);
	if (callee->plan == NULL)
		return key;
	return MixKey(
		unlikely(callee->plan->parallelModeNeeded) ? MixKey(key, TagCallee(callee)) : key, HashPlan(callee->plan));
}

char *
NormalizeForHistory(StatementText text)
{
	char *kept =
		text.length > 0 ? NormalizeText(text.start, Min(text.length, MAX_READ_TEXT)) : pstrdup(no_text_label.text);
	int length = (int) strlen(kept);

	if (length >= MAX_KEPT_TEXT)
		strlcpy(kept + pg_mbcliplen(kept, length, MAX_KEPT_TEXT - ELLIPSIS_LENGTH - 1), ELLIPSIS, sizeof(ELLIPSIS));
	return kept;
}

/* Returns the text under which the history shows a callee. */
static const char *
LabelCallee(const Callee *callee)
{
	const char *name;

	if (callee->kind == CALLEE_LEADERS_PLAN)
		return "";
	if (callee->kind == CALLEE_REQUEST)
		return callee->source;
	if (callee->kind == CALLEE_STATEMENT)
		return pgstat_track_activities ? NormalizeForHistory(CutCallee(callee)) : untracked_label.text;
	name = get_func_name((Oid) callee->id);
	return name ? name : pnstrdup(callee->source, NAMEDATALEN);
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

/* Appends a plan's shape. It must come first, because its rows are the descriptor's flexible array. */
static void
AppendShape(Descriptor *descriptor, const Shape *shape)
{
	uint16 labels;

	Assert(descriptor->size == offsetof(Descriptor, rows));
	descriptor->plan_id = shape->id;
	descriptor->tables = shape->tables;
	AppendBytes(descriptor, shape->rows, shape->row_count * sizeof(ShapeRow));
	labels = AppendBytes(descriptor, shape->labels.data, shape->labels.len);
	for (int i = 0; i < shape->row_count; i++)
		descriptor->rows[i].label += labels;
	descriptor->node_rows = AppendBytes(descriptor, shape->node_rows, shape->node_count);
	descriptor->node_count = shape->node_count;
}

static Descriptor *
WriteDescriptor(const Callee *callee)
{
	const Shape *shape = callee->plan ? BuildShape(callee->plan) : NULL;
	const char *text = LabelCallee(callee);
	size_t shape_bytes = shape ? shape->row_count * sizeof(ShapeRow) + shape->labels.len + shape->node_count : 0;
	Descriptor *descriptor = palloc(sizeof(Descriptor) + shape_bytes + strlen(text) + 2);

	*descriptor = (Descriptor){
		.size = offsetof(Descriptor, rows),
		.kind = callee->kind,
		.query_id = callee->kind == CALLEE_STATEMENT ? callee->id : 0,
		.database = MyDatabaseId,
		.role = callee->role,
		.leader = MyProc->lockGroupLeader ? NumberOfProcess(MyProc->lockGroupLeader) : -1,
		.tag = TagCallee(callee),
	};

	/*
	 * A session with track_activities off gets a different key for the same query id. Otherwise it would share a stack
	 * node with other sessions, and whichever came first would decide the text for all. A PREPARE likewise differs from
	 * the statement that it prepares, which has the same text.
	 */
	descriptor->key =
		callee->id != 0 ? (uint64) callee->id + !pgstat_track_activities : HashText(text) + callee->is_prepare;
	if (shape)
		AppendShape(descriptor, shape);
	descriptor->text = AppendBytes(descriptor, text, strlen(text) + 1);
	AppendBytes(descriptor, "", 1);
	return descriptor;
}

/*
 * The scratch context keeps its first block across resets, so a descriptor of the usual size needs no call of malloc.
 */
const Descriptor *
MakeDescriptor(const Callee *callee)
{
	static MemoryContext scratch;
	MemoryContext caller;
	const Descriptor *descriptor;

	if (scratch == NULL)
		scratch = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr descriptor", 0, 32 * 1024, 1024 * 1024);
	MemoryContextReset(scratch);
	caller = MemoryContextSwitchTo(scratch);
	descriptor = WriteDescriptor(callee);
	MemoryContextSwitchTo(caller);
	return descriptor;
}
