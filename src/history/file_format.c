/*
 * file_format.c
 *	  Turns the history's store into the records of its file, and back. See file.h, and docs/history-file.md.
 *
 * A record is a length, a RecordKind, any number of items of that kind, and a checksum. Items consist of strings and of
 * integers of variable length, so they depend on neither a struct's layout nor the machine's byte order.
 *
 * To store another field, add it to its struct's table below, and any check to file_restore.c. To store another kind of
 * item, add a RecordKind, write its items in EncodeChanges, and read one in DecodeItem. Either makes a new format, if
 * the present one has been released.
 *
 * The worker does not tell us what it changes in place. EncodeChanges finds that by comparing the store with a
 * SavedState.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "port/pg_crc32c.h"
#include "utils/memutils.h"

#include "history/file.h"

/* These numbers are in the file. */
typedef enum RecordKind
{
	RECORD_TOTALS = 1,			/* a StoreHeader */
	RECORD_WAITS = 2,			/* names */
	RECORD_NODES = 3,			/* StackNodes, each with its NodeTexts */
	RECORD_STEP = 4,			/* a step's number, the Step, its packed entries, a count, and the unpacked ones */
	RECORD_LOSSES = 5,			/* LossRuns */
	RECORD_CHANGED_NODES = 6,	/* StackNodes, each after its number */
	RECORD_CHANGED_ENTRIES = 7, /* Entries, each after its number */
	RECORD_SLOW_CALLS = 8,
	RECORD_HOLDS = 9,
} RecordKind;

/* A record's length and its checksum each take a word. */
#define WORD_BYTES 4

/* An integer member of a struct. A table of these ends with an element whose size is 0. */
typedef struct Field
{
	uint16 offset;
	uint16 size;
} Field;

#define FIELD(type, member) \
	{ \
		offsetof(type, member), sizeof(((type *) NULL)->member) \
	}

static const Field header_fields[] = {
	FIELD(StoreHeader, reset_at),
	FIELD(StoreHeader, samples),
	FIELD(StoreHeader, folds),
	{0},
};

static const Field node_fields[] = {
	FIELD(StackNode, kind),
	FIELD(StackNode, parent),
	FIELD(StackNode, key),
	FIELD(StackNode, id),
	FIELD(StackNode, query_id), /* or "tables" */
	FIELD(StackNode, database),
	FIELD(StackNode, role),
	FIELD(StackNode, rank),
	FIELD(StackNode, node_class),
	FIELD(StackNode, added_at),
	FIELD(StackNode, uncounted_from),
	FIELD(StackNode, uncounted_until),
	FIELD(StackNode, hourly_until),
	FIELD(StackNode, folded_until),
	FIELD(StackNode, has_folded),
	{0},
};

static const Field step_fields[] = {
	FIELD(Step, start),
	FIELD(Step, buckets),
	FIELD(Step, period_us),
	FIELD(Step, covered_us),
	{0},
};

static const Field entry_fields[] = {
	FIELD(Entry, node),
	FIELD(Entry, section),
	FIELD(Entry, measure),
	FIELD(Entry, value),
	FIELD(Entry, sender.application),
	FIELD(Entry, sender.tags),
	{0},
};

static const Field slow_call_fields[] = {
	FIELD(SlowCall, bucket),
	FIELD(SlowCall, statement),
	FIELD(SlowCall, application),
	FIELD(SlowCall, pid),
	FIELD(SlowCall, started),
	FIELD(SlowCall, us),
	FIELD(SlowCall, outcome),
	FIELD(SlowCall, sqlstate),
	FIELD(SlowCall, top_row),
	FIELD(SlowCall, top_wait),
	FIELD(SlowCall, top_percent),
	{0},
};

static const Field hold_fields[] = {
	FIELD(LockHold, bucket),
	FIELD(LockHold, blocker),
	FIELD(LockHold, application),
	FIELD(LockHold, relation),
	FIELD(LockHold, kind),
	FIELD(LockHold, us),
	FIELD(LockHold, first_seen),
	FIELD(LockHold, last_seen),
	FIELD(LockHold, max_waiters),
	FIELD(LockHold, pid),
	FIELD(LockHold, held_us),
	FIELD(LockHold, xact_start),
	FIELD(LockHold, mode),
	FIELD(LockHold, state),
	{0},
};

static const Field loss_fields[] = {
	FIELD(LossRun, first),
	FIELD(LossRun, count),
	FIELD(LossRun, until),
	{0},
};

struct SavedState
{
	uint32 waits; /* how many the file has */
	uint32 nodes;
	uint32 slow_calls;
	uint32 holds;
	uint32 closed_steps; /* the file may have one more, which was still open and must be written again */
	uint64 *node_hashes; /* by node: HashNode when it was last written */
	List *held_entries;	 /* the numbers of the closed steps' entries that were held when they were last written */
	int32 losses[LOSS_CELLS];
};

uint32
ComputeChecksum(const void *data, Size size)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, data, size);
	FIN_CRC32C(crc);
	return crc;
}

/*
 * Writing
 */

static void
PutWord(Bytes *out, uint32 word)
{
	EnlargeBytes(out, WORD_BYTES);
	for (int i = 0; i < WORD_BYTES; i++)
		out->data[out->size++] = (uint8) (word >> 8 * i);
}

static void
PutString(Bytes *out, const char *string)
{
	AppendToBytes(out, string, strlen(string) + 1);
}

/*
 * Writes a signed integer of variable length. The sign is in the lowest bit, so that small negative values are short.
 */
static inline void
PutInteger(Bytes *out, int64 value)
{
	const uint8 *end =
		PackNumber(EnlargeBytes(out, MAX_NUMBER_BYTES), value < 0 ? ~((uint64) value << 1) : (uint64) value << 1);

	out->size = end - out->data;
}

/* Every member is read as if it were signed, so that special values such as NO_STACK_NODE take one byte. */
static inline int64
ReadMember(const void *item, const Field *field)
{
	const void *member = (const char *) item + field->offset;

	switch (field->size)
	{
		case sizeof(int8):
			return *(const int8 *) member;
		case sizeof(int16):
			return *(const int16 *) member;
		case sizeof(int32):
			return *(const int32 *) member;
		default:
			return *(const int64 *) member;
	}
}

static inline void
PutFields(Bytes *out, const Field *fields, const void *item)
{
	for (const Field *field = fields; field->size != 0; field++)
		PutInteger(out, ReadMember(item, field));
}

/* Returns the record's offset, for CloseRecord. */
static Size
OpenRecord(Bytes *out, RecordKind kind)
{
	Size start = out->size;

	PutWord(out, 0);
	*EnlargeBytes(out, 1) = kind;
	out->size++;
	return start;
}

/* Fills in the record's length and appends its checksum, or takes the record back if it has no item. */
static void
CloseRecord(Bytes *out, Size start)
{
	Size end = out->size;

	out->size = start;
	if (end == start + WORD_BYTES + 1)
		return;
	PutWord(out, (uint32) (end - start - WORD_BYTES));
	out->size = end;
	PutWord(out, ComputeChecksum(out->data + start, end - start));
}

static uint64
HashNode(const StackNode *node)
{
	return hash_bytes_extended((const unsigned char *) node, sizeof(StackNode), 0);
}

static void
PutNewWaits(Bytes *out, SavedState *saved, const Store *store)
{
	Size record = OpenRecord(out, RECORD_WAITS);

	for (; saved->waits < store->header->used.waits; saved->waits++)
		PutString(out, store->waits[saved->waits].text);
	CloseRecord(out, record);
}

/* Writes those of the nodes before the number "end" that the file lacks. */
static void
PutNewNodes(Bytes *out, SavedState *saved, const Store *store, uint32 end)
{
	Size record = OpenRecord(out, RECORD_NODES);

	for (; saved->nodes < end; saved->nodes++)
	{
		PutFields(out, node_fields, &store->nodes[saved->nodes]);
		AppendToBytes(out, LabelOfNode(store, saved->nodes), SizeOfTexts(TextsOfNode(store, saved->nodes)));
		saved->node_hashes[saved->nodes] = HashNode(&store->nodes[saved->nodes]);
	}
	CloseRecord(out, record);
}

static void
PutChangedNodes(Bytes *out, SavedState *saved, const Store *store)
{
	Size record = OpenRecord(out, RECORD_CHANGED_NODES);

	for (uint32 node = 0; node < saved->nodes; node++)
	{
		uint64 hash = HashNode(&store->nodes[node]);

		if (hash == saved->node_hashes[node])
			continue;
		PutInteger(out, node);
		PutFields(out, node_fields, &store->nodes[node]);
		saved->node_hashes[node] = hash;
	}
	CloseRecord(out, record);
}

static void
PutChangedLosses(Bytes *out, SavedState *saved, const Store *store)
{
	Size record = OpenRecord(out, RECORD_LOSSES);

	for (uint32 cell = 0; cell < LOSS_CELLS;)
	{
		LossRun run = {cell, 0, store->losses[cell]};

		for (; cell < LOSS_CELLS && store->losses[cell] == run.until && saved->losses[cell] != run.until; run.count++)
			saved->losses[cell++] = run.until;
		if (run.count > 0)
			PutFields(out, loss_fields, &run);
		else
			cell++;
	}
	CloseRecord(out, record);
}

/*
 * Writes an entry that is not packed. A "held" entry may still move to another node (see Entry.held_by), and the file
 * has no such mark. So if its step is closed and will not be written again, "saved" remembers the entry for
 * PutReleasedEntries.
 */
static inline void
PutEntry(Bytes *out, SavedState *saved, const Store *store, uint32 number, bool is_closed)
{
	if (unlikely(store->entries[number].held_by != 0) && is_closed)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		saved->held_entries = lappend_int(saved->held_entries, (int) number);
		MemoryContextSwitchTo(caller);
	}
	PutFields(out, entry_fields, &store->entries[number]);
}

/* Returns one more than the highest number of a node that a step refers to. */
static uint32
CountNodesOfStep(const Store *store, uint32 step)
{
	uint32 highest = 0;

	for (Section section = 0; section < SECTIONS; section++)
		foreach_entry (cursor, store, step, section)
			highest = Max(Max(highest, cursor.entry.node + 1),
				Max(cursor.entry.sender.application + 1, cursor.entry.sender.tags + 1));

	/* foreach_entry skips entries whose value is 0, but PutStep writes them. If there is one, ask for all nodes. */
	for (uint32 i = store->steps[step].first_entry; i < EndOfStep(store, step); i++)
		if (store->entries[i].value == 0)
			return store->header->used.nodes;
	return highest;
}

/* Writes a step after the nodes that it needs, so that damage further on in the file does not affect it. */
static void
PutStep(Bytes *out, SavedState *saved, const Store *store, uint32 step)
{
	uint32 first = store->steps[step].first_entry;
	uint32 start = StartOfSection(store, step, 0);
	Size record;

	if (saved->nodes < store->header->used.nodes)
		PutNewNodes(out, saved, store, CountNodesOfStep(store, step));

	record = OpenRecord(out, RECORD_STEP);
	PutInteger(out, step);
	PutFields(out, step_fields, &store->steps[step]);
	for (Section section = 0; section < SECTIONS; section++)
		PutInteger(out, store->steps[step].packed_ends[section] - start);
	AppendToBytes(out, store->packed + start, store->steps[step].packed_ends[SECTIONS - 1] - start);
	PutInteger(out, EndOfStep(store, step) - first);
	for (uint32 entry = first; entry < EndOfStep(store, step); entry++)
		PutEntry(out, saved, store, entry, step + 1 < store->header->used.steps);
	CloseRecord(out, record);
}

static void
PutNewEvents(Bytes *out, SavedState *saved, const Store *store)
{
	Size record = OpenRecord(out, RECORD_SLOW_CALLS);

	for (; saved->slow_calls < store->header->used.slow_calls; saved->slow_calls++)
		PutFields(out, slow_call_fields, &store->slow_calls[saved->slow_calls]);
	CloseRecord(out, record);
	record = OpenRecord(out, RECORD_HOLDS);
	for (; saved->holds < store->header->used.holds; saved->holds++)
		PutFields(out, hold_fields, &store->holds[saved->holds]);
	CloseRecord(out, record);
}

/* Writes the entries again that are no longer held, because they may have moved to another node. */
static void
PutReleasedEntries(Bytes *out, SavedState *saved, const Store *store)
{
	Size record = OpenRecord(out, RECORD_CHANGED_ENTRIES);
	int kept = 0;

	for (int i = 0; i < list_length(saved->held_entries); i++)
	{
		uint32 number = list_nth_int(saved->held_entries, i);

		if (store->entries[number].held_by != 0)
			lfirst_int(list_nth_cell(saved->held_entries, kept++)) = (int) number;
		else
		{
			PutInteger(out, number);
			PutFields(out, entry_fields, &store->entries[number]);
		}
	}
	if (kept == 0)
		list_free(saved->held_entries);
	saved->held_entries = kept == 0 ? NIL : list_truncate(saved->held_entries, kept);
	CloseRecord(out, record);
}

SavedState *
DescribeLoadedFile(const Store *store)
{
	SavedState *saved = MemoryContextAllocZero(TopMemoryContext, sizeof(SavedState));
	StoreCounts used = store->header->used;

	saved->waits = used.waits;
	saved->nodes = used.nodes;
	saved->slow_calls = used.slow_calls;
	saved->holds = used.holds;
	saved->closed_steps = Max(used.steps, 1) - 1;
	saved->node_hashes = MemoryContextAlloc(TopMemoryContext, store->room.nodes * sizeof(uint64));
	for (uint32 node = 0; node < used.nodes; node++)
		saved->node_hashes[node] = HashNode(&store->nodes[node]);
	memcpy(saved->losses, store->losses, sizeof(saved->losses));
	return saved;
}

/*
 * Loading begins with the fixed nodes and waits that ClearStore makes, so the file need not have those. But the fixed
 * nodes can have changed since. Clearing their hashes makes PutChangedNodes write them.
 */
void
EncodeFileHeader(Bytes *out, SavedState *saved)
{
	PutString(out, FILE_MAGIC);
	PutWord(out, FILE_FORMAT);

	saved->waits = FIXED_WAITS;
	saved->nodes = FIXED_NODES;
	saved->slow_calls = saved->holds = saved->closed_steps = 0;
	memset(saved->node_hashes, 0, FIXED_NODES * sizeof(uint64));
	list_free(saved->held_entries);
	saved->held_entries = NIL;
	for (int cell = 0; cell < LOSS_CELLS; cell++)
		saved->losses[cell] = PG_INT32_MIN;
}

/*
 * The losses and the changed nodes say which counts are incomplete. They are written before the steps, so that a file
 * that is cut short never has an incomplete count without that warning.
 */
void
EncodeChanges(Bytes *out, SavedState *saved, const Store *store)
{
	StoreCounts used = store->header->used;
	Size record = OpenRecord(out, RECORD_TOTALS);

	Assert(saved->closed_steps < used.steps && saved->nodes <= used.nodes);
	PutFields(out, header_fields, store->header);
	CloseRecord(out, record);
	PutChangedLosses(out, saved, store);
	PutChangedNodes(out, saved, store);
	PutNewWaits(out, saved, store);
	for (uint32 step = saved->closed_steps; step < used.steps; step++)
		PutStep(out, saved, store, step);
	saved->closed_steps = used.steps - 1;
	PutNewNodes(out, saved, store, used.nodes);
	PutReleasedEntries(out, saved, store);
	PutNewEvents(out, saved, store);
}

bool
HasUnsavedWork(const SavedState *saved, const Store *store, uint32 idle_steps)
{
	StoreCounts used = store->header->used;
	const ListCell *lc;

	foreach (lc, saved->held_entries)
		if (store->entries[lfirst_int(lc)].held_by == 0)
			return true;
	return used.entries > store->steps[saved->closed_steps].first_entry ||
		used.packed > StartOfSection(store, saved->closed_steps, 0) || used.steps - saved->closed_steps > idle_steps;
}

/*
 * Reading. Each Get function returns false if the record ends too soon, or a value does not fit its member.
 */

/* The part of a record that has not been read yet. */
typedef struct Input
{
	const uint8 *at;
	const uint8 *end;
} Input;

static uint32
ReadWord(const uint8 *at)
{
	return at[0] | (uint32) at[1] << 8 | (uint32) at[2] << 16 | (uint32) at[3] << 24;
}

static bool
GetString(Input *in, const char **string)
{
	const uint8 *terminator = memchr(in->at, '\0', in->end - in->at);

	*string = (const char *) in->at;
	in->at = terminator ? terminator + 1 : in->end;
	return terminator != NULL;
}

static inline bool
GetInteger(Input *in, int64 *value)
{
	uint64 bits = 0;

	for (int shift = 0; shift < 64 && in->at < in->end; shift += 7)
	{
		bits |= (uint64) (*in->at & 0x7F) << shift;
		if (*in->at++ < 0x80)
		{
			*value = (int64) (bits % 2 != 0 ? ~(bits >> 1) : bits >> 1);
			return true;
		}
	}
	return false;
}

/* Reads a count, or the number of a node, a step or an entry. */
static bool
GetNumber(Input *in, uint32 *number)
{
	int64 value;

	if (!GetInteger(in, &value) || value < 0 || value > PG_UINT32_MAX)
		return false;
	*number = (uint32) value;
	return true;
}

static bool
GetFields(Input *in, const Field *fields, void *item)
{
	for (const Field *field = fields; field->size != 0; field++)
	{
		void *member = (char *) item + field->offset;
		int64 value;

		if (!GetInteger(in, &value))
			return false;
		if (field->size == sizeof(int8))
			*(int8 *) member = (int8) value;
		else if (field->size == sizeof(int16))
			*(int16 *) member = (int16) value;
		else if (field->size == sizeof(int32))
			*(int32 *) member = (int32) value;
		else
			*(int64 *) member = value;
		if (ReadMember(item, field) != value)
			return false;
	}
	return true;
}

static bool
DecodeStep(Input *in, Restore *restore)
{
	Step step = {0};
	uint32 number;
	uint32 count;
	const uint8 *packed;
	Entry *entries;
	bool is_good = true;

	if (!GetNumber(in, &number) || !GetFields(in, step_fields, &step))
		return false;
	for (Section section = 0; section < SECTIONS; section++)
		if (!GetNumber(in, &step.packed_ends[section]) || step.packed_ends[section] > in->end - in->at)
			return false;
	packed = in->at;
	in->at += step.packed_ends[SECTIONS - 1];
	if (!GetNumber(in, &count) || count > in->end - in->at)
		return false;
	entries = palloc_extended(count * sizeof(Entry), MCXT_ALLOC_HUGE | MCXT_ALLOC_NO_OOM | MCXT_ALLOC_ZERO);
	if (entries == NULL)
		return false;
	for (uint32 i = 0; i < count && is_good; i++)
		is_good = GetFields(in, entry_fields, &entries[i]);
	is_good = is_good && RestoreStep(restore, number, step, packed, entries, count);
	pfree(entries);
	return is_good;
}

/* Reads and restores a record's next item. */
static bool
DecodeItem(Input *in, RecordKind kind, Restore *restore)
{
	StoreHeader header = {0};
	StackNode node = {0};
	Entry entry = {0};
	LossRun run = {0};
	SlowCall call = {0};
	LockHold hold = {0};
	NodeTexts texts;
	uint32 number;

	switch (kind)
	{
		case RECORD_TOTALS:
			return GetFields(in, header_fields, &header) && RestoreHeader(restore, header);
		case RECORD_WAITS:
			return GetString(in, &texts.label) && RestoreWait(restore, texts.label);
		case RECORD_NODES:
			return GetFields(in, node_fields, &node) && GetString(in, &texts.label) && GetString(in, &texts.remark) &&
				GetString(in, &texts.table) && GetString(in, &texts.index) && RestoreNode(restore, node, texts);
		case RECORD_STEP:
			return DecodeStep(in, restore);
		case RECORD_LOSSES:
			return GetFields(in, loss_fields, &run) && RestoreLosses(restore, run);
		case RECORD_CHANGED_NODES:
			return GetNumber(in, &number) && GetFields(in, node_fields, &node) &&
				RestoreChangedNode(restore, number, node);
		case RECORD_CHANGED_ENTRIES:
			return GetNumber(in, &number) && GetFields(in, entry_fields, &entry) &&
				RestoreChangedEntry(restore, number, entry);
		case RECORD_SLOW_CALLS:
			return GetFields(in, slow_call_fields, &call) && RestoreSlowCall(restore, call);
		case RECORD_HOLDS:
			return GetFields(in, hold_fields, &hold) && RestoreHold(restore, hold);
	}
	return false;
}

/* Format 1 has its number in the machine's byte order. */
uint32
DecodeFileHeader(Bytes file)
{
	const uint32 one = 1;

	if (file.size < FILE_HEADER_BYTES || memcmp(file.data, FILE_MAGIC, sizeof(FILE_MAGIC)) != 0)
		return 0;
	return memcmp(file.data + sizeof(FILE_MAGIC), &one, sizeof(one)) == 0 ? 1
																		  : ReadWord(file.data + sizeof(FILE_MAGIC));
}

const char *
DecodeRecords(Bytes file, Restore *restore)
{
	for (Size start = FILE_HEADER_BYTES; start < file.size;)
	{
		const uint8 *record = file.data + start;
		Size left = file.size - start;
		Input in;

		if (left <= 2 * WORD_BYTES || ReadWord(record) > left - 2 * WORD_BYTES)
			return psprintf("It ends within the record at byte %zu.", start);
		in = (Input){record + WORD_BYTES + 1, record + WORD_BYTES + ReadWord(record)};
		if (ReadWord(in.end) != ComputeChecksum(record, in.end - record))
			return psprintf("The record at byte %zu has the wrong checksum.", start);
		do
		{
			if (in.at > in.end || !DecodeItem(&in, record[WORD_BYTES], restore))
				return psprintf("The record at byte %zu does not fit the rest.", start);
		} while (in.at < in.end);
		start = in.end + WORD_BYTES - file.data;
	}
	return NULL;
}
