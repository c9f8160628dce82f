/*
 * record.c
 *	  Adds rows to a record, within limits on their number, depth and text, and finds them by parent and key.
 *
 * A record is the tree that holds one statement's profile, and a row is a node of that tree; see record.h. Most records
 * are small, so the first FIRST_ROWS rows and their hash table are inside the Record itself. Later rows are allocated
 * in blocks and never move, because the timing code keeps pointers to them.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "profile/record.h"

static inline Row **
BucketOf(const Record *record, int32 parent, uint64 key)
{
	return &record->buckets[MixKey(key, parent) & (record->capacity - 1)];
}

void
ClearRecord(Record *record)
{
	static uint64 last_serial;

	for (int32 i = 0; i < record->count; i++)
	{
		ReleaseLabel(record->rows[i]->label);
		ReleaseLabel(record->rows[i]->remark);
	}
	if (!record->context->isReset)
		MemoryContextReset(record->context);

	ZeroWords(record, offsetof(Record, context));
	record->summary.active = NO_ROW;
	record->serial = ++last_serial;
	record->rows = record->first_pointers;
	record->buckets = memset(record->first_buckets, 0, sizeof(record->first_buckets));
	record->capacity = FIRST_ROWS;
	record->text_bytes = 0;
}

Record *
CreateRecord(MemoryContext parent)
{
	MemoryContext context = AllocSetContextCreate(parent, "pg_tsc_instr profile", 0, 1024, 256 * 1024);
	Record *record = MemoryContextAlloc(parent, sizeof(Record));

	record->context = context;
	record->count = 0;
	ClearRecord(record);
	return record;
}

void
FreeRecord(Record *record)
{
	ClearRecord(record);
	MemoryContextDelete(record->context);
	pfree(record);
}

/* Inserts a row into the record's hash table. */
static inline void
LinkRow(Record *record, Row *row)
{
	Row **bucket = BucketOf(record, row->facts.parent, row->facts.key);

	row->next_in_bucket = *bucket;
	*bucket = row;
}

/*
 * Returns the memory for the next row, once first_rows is full. Rows are allocated in blocks. The entries of
 * record->rows beyond record->count point to the unused rows of the latest block, and after those are NULL.
 */
static RARELY_CALLED Row *
AllocateRow(Record *record)
{
	int32 count = record->count;

	/* Double the capacity. One allocation holds the new "rows" and, after it, the new "buckets". */
	if (count == record->capacity)
	{
		Row **rows = MemoryContextAllocZero(record->context, 4 * count * sizeof(Row *));

		memcpy(rows, record->rows, count * sizeof(Row *));
		if (record->rows != record->first_pointers)
			pfree(record->rows);
		record->rows = rows;
		record->capacity = 2 * count;
		record->buckets = rows + record->capacity;
		for (int32 i = 0; i < count; i++)
			LinkRow(record, rows[i]);
	}
	if (record->rows[count] == NULL)
	{
		int32 block_rows = Min(count, 128);
		Row *block = MemoryContextAlloc(record->context, block_rows * sizeof(Row));

		for (int32 i = 0; i < block_rows; i++)
			record->rows[count + i] = &block[i];
	}
	return record->rows[count];
}

/* Adds a row without checking the record's limits. */
static pg_attribute_always_inline Row *
AppendRow(Record *record, const Row *parent, uint64 key, RowKind kind, Label *label)
{
	Row *row = likely(record->count < FIRST_ROWS) ? &record->first_rows[record->count] : AllocateRow(record);

	ZeroWords(row, sizeof(Row));
	row->stats.row = record->count;
	row->facts.key = key;
	row->facts.parent = row->facts.caller = RowNumber(parent);
	row->facts.node = NO_NODE;
	row->facts.kind = kind;
	row->facts.depth = parent ? parent->facts.depth + 1 : 0;
	row->label = RetainLabel(label);
	record->text_bytes += label->length;
	LinkRow(record, row);
	return record->rows[record->count++] = row;
}

Row *
FindRow(const Record *record, const Row *parent, uint64 key)
{
	int32 number = RowNumber(parent);
	Row *row = *BucketOf(record, number, key);

	if (unlikely(parent == record->overflow))
		return record->overflow;
	while (row && (row->facts.key != key || row->facts.parent != number))
		row = row->next_in_bucket;
	return row;
}

Row *
FindRowOfRole(const Record *record, const Row *parent, uint64 *key, RowKind kind, Oid role)
{
	Row *row;

	while ((row = FindRow(record, parent, *key)) != NULL && row != record->overflow &&
		(row->facts.kind != kind || row->facts.role != role))
		*key = MixKey(*key, 1);
	return row;
}

static RARELY_CALLED Row *
EnsureOverflowRow(Record *record)
{
	if (record->overflow == NULL)
		record->overflow = AppendRow(record, record->rows[TOP_ROW], overflow_label.key, ROW_OTHER, &overflow_label);
	return record->overflow;
}

Row *
AddRow(Record *record, const Row *parent, uint64 key, RowKind kind, Label *label)
{
	if (unlikely(parent &&
			(parent == record->overflow || record->count >= MAX_ROWS - 1 || parent->facts.depth >= MAX_DEPTH - 1 ||
				record->text_bytes + label->length >= MAX_TEXT_BYTES)))
		return EnsureOverflowRow(record);
	return AppendRow(record, parent, key, kind, label);
}

Row *
EnsureRow(Record *record, const Row *parent, RowKind kind, Label *constant_label)
{
	Row *row = FindRow(record, parent, constant_label->key);

	return row ? row : AddRow(record, parent, constant_label->key, kind, constant_label);
}

/* Like AddRow, but makes the label from a string. The label is a copy in the memory of the record. */
static Row *
AddNamedRow(Record *record, const Row *parent, uint64 key, RowKind kind, const char *name)
{
	Label *label = RetainLabel(MakeLabel(record->context, name, (int) strlen(name)));
	Row *row = AddRow(record, parent, key, kind, label);

	ReleaseLabel(label);
	return row;
}

Row *
EnsureRowOfRole(Record *record, const Row *parent, uint64 key, RowKind kind, Oid role, const char *name)
{
	Row *row = FindRowOfRole(record, parent, &key, kind, role);

	if (row || name == NULL)
		return row;
	row = AddNamedRow(record, parent, key, kind, name);
	if (row != record->overflow)
		row->facts.role = role;
	record->summary.has_several_roles |= OidIsValid(role) && role != record->rows[TOP_ROW]->facts.role;
	return row;
}

void
SetRemark(Record *record, Row *row, Label *remark)
{
	if (row == record->overflow || remark == NULL)
		return;
	ReleaseLabel(row->remark);
	row->remark = RetainLabel(remark);
}

void
AddSampledWait(Record *record, Row *row, uint32 event, int64 ns)
{
	Wait **link = &row->waits;

	row->seen_ns += ns;
	if (event == 0)
		return;
	while (*link && (*link)->event != event)
		link = &(*link)->next;
	if (*link == NULL)
		*link = MemoryContextAllocExtended(record->context, sizeof(Wait), MCXT_ALLOC_NO_OOM | MCXT_ALLOC_ZERO);
	if (*link == NULL)
		return;
	(*link)->event = event;
	(*link)->ns += ns;
}

/* Adds a copy of another record's row, without its children, under "parent". */
static Row *
CopyRow(Record *record, const Row *parent, const Row *source)
{
	Row *row = AddNamedRow(record, parent, source->facts.key, source->facts.kind, source->label->text);
	RowFacts facts = source->facts;
	int32 number = RowNumber(row);

	if (row == record->overflow)
	{
		row->stats.self_ns += source->stats.self_ns;
		return row;
	}
	facts.parent = facts.caller = row->facts.parent;
	facts.depth = row->facts.depth;
	row->facts = facts;
	row->stats = source->stats;
	row->stats.row = number;
	row->stats.caller = NULL;
	row->plan_rows = source->plan_rows;
	if (source->remark)
		SetRemark(record, row, MakeLabel(record->context, source->remark->text, source->remark->length));
	for (const Wait *wait = source->waits; wait; wait = wait->next)
		AddSampledWait(record, row, wait->event, wait->ns);
	row->seen_ns = source->seen_ns;
	return row;
}

void
AppendRecord(Record *record, const Record *other)
{
	Row **copies = MemoryContextAlloc(record->context, other->count * sizeof(Row *));
	Summary *summary = &record->summary;
	const Summary *more = &other->summary;

	copies[TOP_ROW] = record->rows[TOP_ROW];
	for (int32 i = TOP_ROW + 1; i < other->count; i++)
		copies[i] = CopyRow(record, copies[other->rows[i]->facts.parent], other->rows[i]);

	summary->elapsed_ns += more->elapsed_ns - other->rows[TOP_ROW]->stats.self_ns;
	summary->cpu_ns += more->cpu_ns;
	summary->cpu_span_ns += more->cpu_span_ns;
	summary->locked_ns += more->locked_ns;
	summary->active = more->active == NO_ROW ? NO_ROW : RowNumber(copies[more->active]);
	summary->outcome = more->outcome;
	summary->sqlstate = more->sqlstate;
	summary->lacks_sampler |= more->lacks_sampler;
	summary->was_sampled |= more->was_sampled;
	summary->has_missed |= more->has_missed;
	summary->has_several_roles |=
		more->has_several_roles || other->rows[TOP_ROW]->facts.role != copies[TOP_ROW]->facts.role;
	summary->is_unreliable |= more->is_unreliable;
	pfree(copies);
}
