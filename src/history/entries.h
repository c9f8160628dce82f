/*
 * entries.h
 *	  The entries of the store's steps: adding to them, packing them, and reading them in either form. See store.h.
 *
 * A step is an interval of time, and an entry is one of its totals, such as the time of one stack node in one wait. The
 * last step's entries are an array of structs, to which the history worker adds. That would take too much room for a
 * month, so when a step closes, each of its sections (kinds of entry) is sorted and packed. For most entries, two bits
 * beside the value then say how the node and the measure differ from those of the entry before:
 *
 *	  node  measure  value     packed
 *	  2     0        40        40 AT_OTHER_NODE, 2 nodes on, measure 0
 *	  2     1        38        38 AT_NEXT_MEASURE
 *	  2     4        900       900 AT_OTHER_MEASURE, 4
 *	  3     0        40        40 AT_NEXT_NODE
 *
 * A step can have entries in both forms. foreach_entry hides that:
 *
 *	  foreach_entry (cursor, store, step, SECTION_TIMES)
 *		  us[cursor.entry.node] += cursor.entry.value;
 *
 * The packed form is also that of the history's file, so changing it changes the file's format.
 */
#ifndef TSC_HISTORY_ENTRIES_H
#define TSC_HISTORY_ENTRIES_H

#include "history/store.h"

/*
 * How a packed entry differs from the one before. This is the two lowest bits of its first number, whose other bits are
 * the entry's value.
 */
typedef enum PackedPlace
{
	AT_NEXT_MEASURE,  /* the measure is one higher; the node and the sender are the same */
	AT_OTHER_MEASURE, /* the measure follows; the node and the sender are the same */
	AT_NEXT_NODE,	  /* the node is one higher, the measure is 0, and the sender is the same */
	AT_OTHER_NODE,	  /* the distance to the node and the measure follow; in SECTION_SENDERS also the sender */
} PackedPlace;

#define PLACE_BITS 2

/* A number is packed in groups of seven bits, the lowest first. A byte's high bit says that another follows. */
#define MAX_NUMBER_BYTES 10

/* A packed entry has at most this many numbers. */
#define MAX_ENTRY_NUMBERS 5

static inline uint8 *
PackNumber(uint8 *at, uint64 number)
{
	for (; number >= 0x80; number >>= 7)
		*at++ = (uint8) (number | 0x80);
	*at++ = (uint8) number;
	return at;
}

static pg_attribute_always_inline uint64
UnpackNumber(const uint8 **at)
{
	uint64 number = *(*at)++;

	if (number < 0x80)
		return number;
	number &= 0x7F;
	for (int shift = 7; (*at)[-1] >= 0x80; shift += 7)
		number |= (uint64) (*(*at)++ & 0x7F) << shift % 64;
	return number;
}

/* Goes through one section of one step: first its packed entries, and then the others. */
typedef struct EntryCursor
{
	Entry entry;
	const uint8 *at;
	const uint8 *end;
	const Entry *unpacked;
	const Entry *unpacked_end;
} EntryCursor;

static inline EntryCursor
OpenSection(const Store *store, uint32 step, Section section)
{
	return (EntryCursor){{.section = section}, store->packed + StartOfSection(store, step, section),
		store->packed + store->steps[step].packed_ends[section], store->entries + store->steps[step].first_entry,
		store->entries + EndOfStep(store, step)};
}

static pg_attribute_always_inline void
UnpackEntry(Entry *entry, const uint8 **at)
{
	uint64 first = UnpackNumber(at);

	entry->value = (int64) (first >> PLACE_BITS);
	switch ((PackedPlace) (first % (1 << PLACE_BITS)))
	{
		case AT_NEXT_MEASURE:
			entry->measure++;
			break;
		case AT_OTHER_MEASURE:
			entry->measure = (uint16) UnpackNumber(at);
			break;
		case AT_NEXT_NODE:
			entry->node++;
			entry->measure = 0;
			break;
		case AT_OTHER_NODE:
			entry->node += (uint32) UnpackNumber(at);
			entry->measure = (uint16) UnpackNumber(at);
			if (entry->section != SECTION_SENDERS)
				break;
			entry->sender.application = (uint32) UnpackNumber(at);
			entry->sender.tags = (uint32) UnpackNumber(at) - 1; /* so that NO_TAGS takes one byte */
			break;
	}
}

/* Sets cursor->entry to the next entry, or returns false. The caller must not change cursor->entry. */
static pg_attribute_always_inline bool
NextEntry(EntryCursor *cursor)
{
	if (likely(cursor->at < cursor->end))
	{
		UnpackEntry(&cursor->entry, &cursor->at);
		return true;
	}
	while (cursor->unpacked < cursor->unpacked_end)
	{
		const Entry *entry = cursor->unpacked++;

		if (entry->section == cursor->entry.section && entry->value != 0)
		{
			cursor->entry = *entry;
			return true;
		}
	}
	return false;
}

#define foreach_entry(cursor, store, step, section) \
	for (EntryCursor cursor = OpenSection(store, step, section); NextEntry(&(cursor));)

/* Returns what two counts of one kind come to together. */
static inline int64
CombineCounts(CountKind kind, int64 first, int64 second)
{
	return kind == COUNT_MAX_US ? Max(first, second) : first + second;
}

/* Adds an entry to the last step, which must exist. The caller must have made sure that there is room; see MakeRoom. */
extern void AddEntry(Store *store, Entry entry);

/*
 * Packs the entries of the last step, except the "held" ones, which may still move to another node (see Entry.held_by).
 * Returns false, and changes nothing, if they do not fit in Store.packed.
 */
extern bool PackLastStep(Store *store);

/*
 * Packing entries in private memory
 */

/* Like a StringInfo, but not limited to a gigabyte. It begins zeroed. */
typedef struct Bytes
{
	uint8 *data;
	Size size;
	Size room;
} Bytes;

/* Makes sure that "size" more bytes fit, and returns where they go. */
static inline uint8 *
EnlargeBytes(Bytes *bytes, Size size)
{
	if (unlikely(bytes->size + size >= bytes->room))
	{
		bytes->room = 2 * (bytes->size + size) + 1;
		bytes->data =
			bytes->data ? repalloc_huge(bytes->data, bytes->room) : palloc_extended(bytes->room, MCXT_ALLOC_HUGE);
	}
	return bytes->data + bytes->size;
}

static inline void
AppendToBytes(Bytes *bytes, const void *data, Size size)
{
	memcpy(EnlargeBytes(bytes, size), data, size);
	bytes->size += size;
}

/* An array of entries that grows. It begins zeroed. */
typedef struct EntryList
{
	Entry *items;
	uint32 count;
	uint32 room;
} EntryList;

extern void EnlargeEntryList(EntryList *list);

static inline void
AppendEntry(EntryList *list, Entry entry)
{
	if (unlikely(list->count == list->room))
		EnlargeEntryList(list);
	list->items[list->count++] = entry;
}

/* Sorts a list, and combines its entries for the same thing. The held entries come last. */
extern void CombineEntries(EntryList *list);

/* Appends a list of entries of one section to "packed", or those that are held to "held". Empties the list. */
extern void PackEntries(EntryList *list, Bytes *packed, EntryList *held);

#endif
