/*
 * entries.c
 *	  Adds entries to the store's last step, and packs them. See entries.h.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/entries.h"

/*
 * After this many probes, AddEntry stops searching and appends a new entry. A duplicate is harmless, except that it
 * takes room until the step is packed.
 */
#define MAX_PROBES 16

#define COMPARE_MEMBER(a, b, member) \
	if ((a)->member != (b)->member) \
	return (a)->member < (b)->member ? -1 : 1

/* Returns 0 if two entries are totals of the same thing. */
static inline int
CompareEntries(const Entry *a, const Entry *b)
{
	COMPARE_MEMBER(a, b, held_by);
	COMPARE_MEMBER(a, b, node);
	COMPARE_MEMBER(a, b, section);
	COMPARE_MEMBER(a, b, sender.application);
	COMPARE_MEMBER(a, b, sender.tags);
	return (int) a->measure - (int) b->measure;
}

#define ST_SORT SortEntries
#define ST_ELEMENT_TYPE Entry
#define ST_COMPARE(a, b) CompareEntries(a, b)
#define ST_SCOPE static
#define ST_DECLARE
#define ST_DEFINE
#include "lib/sort_template.h"

static inline int64
CombineValues(const Entry *a, const Entry *b)
{
	return a->section == SECTION_COUNTS ? CombineCounts(a->measure, a->value, b->value) : a->value + b->value;
}

/* A slot of entry_index is free if it does not point into the last step. */
void
AddEntry(Store *store, Entry entry)
{
	StoreCounts *used = &store->header->used;
	uint32 first = GetLastStep(store)->first_entry;
	uint64 hash = MixKey(MixKey((uint64) entry.node << 32 | (uint32) entry.section << 16 | entry.measure, 0),
		(uint64) (entry.sender.application + entry.held_by) << 32 | entry.sender.tags);
	uint32 at = HashToSlot(hash, store->entry_index_size);

	if (entry.value == 0)
		return;
	for (int tries = 0; tries < MAX_PROBES; tries++, at = at + 1 < store->entry_index_size ? at + 1 : 0)
	{
		uint32 known = store->entry_index[at];

		if (known < first || known >= used->entries)
			break;
		if (CompareEntries(&store->entries[known], &entry) == 0)
		{
			STORE(store->entries[known].value, CombineValues(&store->entries[known], &entry));
			return;
		}
	}
	Assert(used->entries < store->room.entries);
	store->entry_index[at] = used->entries;
	store->entries[used->entries] = entry;
	STORE_RELEASE(used->entries, used->entries + 1);
}

void
EnlargeEntryList(EntryList *list)
{
	Size size;

	list->room = 2 * list->room + 256;
	size = (Size) list->room * sizeof(Entry);
	list->items = list->items ? repalloc_huge(list->items, size) : palloc_extended(size, MCXT_ALLOC_HUGE);
}

void
CombineEntries(EntryList *list)
{
	uint32 kept = 0;

	if (list->count == 0)
		return;
	SortEntries(list->items, list->count);
	for (uint32 i = 1; i < list->count; i++)
	{
		if (CompareEntries(&list->items[kept], &list->items[i]) == 0)
			list->items[kept].value = CombineValues(&list->items[kept], &list->items[i]);
		else
			list->items[++kept] = list->items[i];
	}
	list->count = kept + 1;
}

static inline PackedPlace
FindPlace(const Entry *before, const Entry *entry)
{
	if (entry->sender.application != before->sender.application || entry->sender.tags != before->sender.tags)
		return AT_OTHER_NODE;
	if (entry->node == before->node)
		return entry->measure == before->measure + 1 ? AT_NEXT_MEASURE : AT_OTHER_MEASURE;
	return entry->node == before->node + 1 && entry->measure == 0 ? AT_NEXT_NODE : AT_OTHER_NODE;
}

/* The reverse of UnpackEntry. */
static inline uint8 *
PackEntry(uint8 *at, const Entry *before, const Entry *entry)
{
	PackedPlace place = FindPlace(before, entry);

	at = PackNumber(at, (uint64) entry->value << PLACE_BITS | place);
	if (place == AT_OTHER_NODE)
		at = PackNumber(at, entry->node - before->node);
	if (place == AT_OTHER_NODE || place == AT_OTHER_MEASURE)
		at = PackNumber(at, entry->measure);
	if (place == AT_OTHER_NODE && entry->section == SECTION_SENDERS)
		at = PackNumber(PackNumber(at, entry->sender.application), (uint32) (entry->sender.tags + 1));
	return at;
}

void
PackEntries(EntryList *list, Bytes *packed, EntryList *held)
{
	static const Entry start = {0};
	uint8 *at;

	CombineEntries(list);
	at = EnlargeBytes(packed, (Size) list->count * MAX_ENTRY_NUMBERS * MAX_NUMBER_BYTES);
	for (uint32 i = 0; i < list->count; i++)
	{
		if (list->items[i].held_by != 0)
			AppendEntry(held, list->items[i]);
		else
			at = PackEntry(at, i > 0 ? &list->items[i - 1] : &start, &list->items[i]);
	}
	packed->size = at - packed->data;
	list->count = 0;
}

/* If some of the step's entries are packed already, they are unpacked and packed again together with the others. */
bool
PackLastStep(Store *store)
{
	StoreCounts *used = &store->header->used;
	Step step = *GetLastStep(store);
	uint32 start = StartOfSection(store, used->steps - 1, 0);
	EntryList list = {0};
	EntryList held = {0};
	Bytes packed = {0};

	for (Section section = 0; section < SECTIONS; section++)
	{
		foreach_entry (cursor, store, used->steps - 1, section)
			AppendEntry(&list, cursor.entry);
		PackEntries(&list, &packed, &held);
		step.packed_ends[section] = start + packed.size;
	}
	if (packed.size > store->room.packed - start)
		return false;
	memcpy(store->packed + start, packed.data, packed.size);
	for (uint32 i = 0; i < held.count; i++)
		store->entries[step.first_entry + i] = held.items[i];
	*GetLastStep(store) = step;
	used->packed = start + packed.size;
	used->entries = step.first_entry + held.count;
	ClearEntryIndex(store);
	return true;
}
