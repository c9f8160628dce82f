/*
 * record.c
 *	  Grows a record, within its limits, and finds entries by parent and key.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "profile/record.h"

#define FIRST_CAPACITY 16
#define FIRST_TEXT_BYTES 1024
#define MAX_WAITS (4 * MAX_ENTRIES)
#define OVERFLOW_LABEL "Beyond the profile's limits"

static int32 *
BucketOf(const Record *record, int32 parent, uint64 key)
{
	return &record->buckets[MixKey(key, parent) & (record->capacity - 1)];
}

/* Empties a record, and keeps its memory. */
void
ClearRecord(Record *record)
{
	static uint64 last_serial;

	record->summary = (Summary){.active = NO_ENTRY};
	record->count = record->wait_count = 0;
	record->overflow = NO_ENTRY;
	record->text[0] = '\0';
	record->text_used = 1;
	record->serial = ++last_serial;
	record->ran_plan = record->is_reader = record->has_ended = false;
	memset(record->buckets, NO_ENTRY, record->capacity * sizeof(int32));
}

Record *
CreateRecord(MemoryContext context)
{
	Record *record = MemoryContextAllocZero(context, sizeof(Record));

	record->capacity = FIRST_CAPACITY;
	record->entries = MemoryContextAlloc(context, FIRST_CAPACITY * sizeof(Entry));
	record->buckets = MemoryContextAlloc(context, FIRST_CAPACITY * sizeof(int32));
	record->wait_capacity = 2 * RESERVED_WAITS;
	record->waits = MemoryContextAlloc(context, record->wait_capacity * sizeof(Wait));
	record->text_capacity = FIRST_TEXT_BYTES;
	record->text = MemoryContextAlloc(context, FIRST_TEXT_BYTES);
	ClearRecord(record);
	return record;
}

void
FreeRecord(Record *record)
{
	pfree(record->entries);
	pfree(record->buckets);
	pfree(record->waits);
	pfree(record->text);
	pfree(record);
}

static void
LinkEntry(Record *record, int32 index)
{
	Entry *entry = &record->entries[index];
	int32 *bucket = BucketOf(record, entry->parent, entry->key);

	entry->next_in_bucket = *bucket;
	*bucket = index;
}

static void
GrowEntries(Record *record)
{
	int32 capacity = 2 * record->capacity;

	record->entries = repalloc(record->entries, capacity * sizeof(Entry));
	record->buckets = repalloc(record->buckets, capacity * sizeof(int32));
	record->capacity = capacity;
	memset(record->buckets, NO_ENTRY, capacity * sizeof(int32));
	for (int32 i = 0; i < record->count; i++)
		LinkEntry(record, i);
}

/* Returns the copy's offset. */
static uint32
StoreText(Record *record, const char *text, int length)
{
	uint32 offset = record->text_used;

	if (length > MAX_LABEL_BYTES)
	{
		length = pg_mbcliplen(text, length, MAX_LABEL_BYTES);

		/* The characters are the client's, and only an ASCII byte is sure to begin one. */
		while (GetDatabaseEncoding() == PG_SQL_ASCII && length > 0 && IS_HIGHBIT_SET(text[length - 1]))
			length--;
	}
	if (offset + length >= record->text_capacity)
	{
		uint32 capacity = Max(2 * record->text_capacity, offset + length + FIRST_TEXT_BYTES);

		record->text = repalloc(record->text, capacity);
		record->text_capacity = capacity;
	}
	memcpy(record->text + offset, text, length);
	record->text[offset + length] = '\0';
	record->text_used += length + 1;
	return offset;
}

static int32
AppendEntry(Record *record, int32 parent, uint64 key, EntryKind kind, const char *label, int length)
{
	uint32 offset = StoreText(record, label, length);

	if (record->count == record->capacity)
		GrowEntries(record);
	record->entries[record->count] = (Entry){
		.key = key,
		.parent = parent,
		.caller = parent,
		.kind = kind,
		.depth = parent == NO_ENTRY ? 0 : record->entries[parent].depth + 1,
		.label = offset,
		.first_wait = NO_ENTRY,
	};
	LinkEntry(record, record->count);
	return record->count++;
}

/* Returns NO_ENTRY if there is no such entry yet. */
int32
FindEntry(const Record *record, int32 parent, uint64 key)
{
	int32 index = *BucketOf(record, parent, key);

	if (parent == record->overflow && parent != NO_ENTRY)
		return parent;
	while (index != NO_ENTRY && (record->entries[index].key != key || record->entries[index].parent != parent))
		index = record->entries[index].next_in_bucket;
	return index;
}

/*
 * Anyone can forge a hash, and must not get another role's plan under a statement
 * of their own by it. Leaves in *key what to add the entry with, if there is none.
 */
int32
FindEntryOfRole(const Record *record, int32 parent, uint64 *key, EntryKind kind, Oid role)
{
	int32 index;

	while ((index = FindEntry(record, parent, *key)) != NO_ENTRY && index != record->overflow &&
		(record->entries[index].kind != kind || record->entries[index].role != role))
		*key = MixKey(*key, 1);
	return index;
}

int32
AddEntry(Record *record, int32 parent, uint64 key, EntryKind kind, const char *label, int length)
{
	if (parent == NO_ENTRY ||
		(parent != record->overflow && record->count < MAX_ENTRIES - 1 &&
			record->entries[parent].depth < MAX_DEPTH - 1 &&
			record->text_used + Min(length, MAX_LABEL_BYTES) < MAX_TEXT_BYTES))
		return AppendEntry(record, parent, key, kind, label, length);

	if (record->overflow == NO_ENTRY)
		record->overflow = AppendEntry(record, TOP_ENTRY, 0, ENTRY_OTHER, OVERFLOW_LABEL, strlen(OVERFLOW_LABEL));
	return record->overflow;
}

/* Finds or adds an entry with a fixed label. Labels that may be siblings must differ in their first two bytes. */
int32
EnsureEntry(Record *record, int32 parent, EntryKind kind, const char *label)
{
	uint64 key = (uint8) label[0] << 8 | (uint8) label[1];
	int32 index = FindEntry(record, parent, key);

	return index != NO_ENTRY ? index : AddEntry(record, parent, key, kind, label, (int) strlen(label));
}

void
SetRemark(Record *record, int32 entry, const char *remark)
{
	if (entry != record->overflow && remark[0] != '\0')
		record->entries[entry].remark = StoreText(record, remark, (int) strlen(remark));
}

void
ReserveWaits(Record *record)
{
	if (record->wait_capacity - record->wait_count < RESERVED_WAITS && record->wait_capacity < MAX_WAITS)
	{
		record->waits = repalloc(record->waits, 2 * record->wait_capacity * sizeof(Wait));
		record->wait_capacity *= 2;
	}
}

/* Without room, the time stays self time that names no wait. */
void
AddWait(Record *record, int32 entry, uint32 event, int64 ns)
{
	int32 *link = &record->entries[entry].first_wait;

	while (*link != NO_ENTRY && record->waits[*link].event != event)
		link = &record->waits[*link].next;
	if (*link != NO_ENTRY)
		record->waits[*link].ns += ns;
	else if (record->wait_count < record->wait_capacity)
	{
		record->waits[record->wait_count] = (Wait){event, NO_ENTRY, ns};
		*link = record->wait_count++;
	}
}
