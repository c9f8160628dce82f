/*
 * file_format1.c
 *	  Reads a history's file in format 1, which release 1.2.0 wrote. See file.h.
 *
 * That format is a dump of the structs below, in the machine's byte order: the file's header, a checksum of the rest,
 * an OldHeader, and then the arrays of entries, steps, nodes, waits and text. The structs must never change.
 *
 * It has only times, and counts of the executions that started. What the store has beside those is derived from them,
 * as far as it can be. The entries of SECTION_SENDERS get the database and role of the top-level statement, and each
 * time of a "Blocked by" node becomes a LockHold.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/file.h"

#define BLOCK_OFFSET (FILE_HEADER_BYTES + sizeof(uint32))
#define OLD_WAIT_BYTES (2 * NAMEDATALEN)
#define OLD_CALL_COUNT PG_UINT32_MAX /* in place of an entry's wait */
#define OLD_BLOCKED_BY "Blocked by "

/* The classes of statements, for each of which a step has a bit in lost_counts; see FindCountClass. */
#define OLD_COUNT_CLASSES 4

typedef struct OldHeader
{
	TimestampTz reset_at;
	int64 samples;
	int64 folds;
	uint32 entries; /* this and the next four are the arrays' lengths */
	uint32 steps;
	uint32 nodes;
	uint32 waits;
	uint32 text;
	int32 forgotten_until; /* any statement without a node may have lost calls before this bucket */
} OldHeader;

typedef struct OldEntry
{
	uint32 node;
	uint32 wait;
	int64 value;
} OldEntry;

typedef struct OldStep
{
	int32 start;
	uint16 buckets;
	uint16 lost_counts;
	uint32 first_entry;
	uint32 period_us;
	int64 covered_us;
} OldStep;

typedef struct OldNode
{
	uint64 key;
	int64 id; /* a statement's query id, or a plan's id */
	uint32 parent;
	uint32 label;
	Oid database;
	Oid role;
	uint32 rank;
	int32 uncounted_from;
	int32 uncounted_until;
	uint16 kind; /* a RowKind, up to ROW_PLAN */
	uint16 has_folded;
} OldNode;

/* Pointers into the file's bytes. */
typedef struct OldStore
{
	const OldHeader *header;
	const OldEntry *entries;
	const OldStep *steps;
	const OldNode *nodes;
	const char *waits;
	const char *text;
} OldStore;

/* Returns false if the file's length is not what its header says. */
static bool
LayOutOldStore(Bytes file, OldStore *old)
{
	const OldHeader *header;

	if (file.size < BLOCK_OFFSET + sizeof(OldHeader))
		return false;
	header = old->header = (const OldHeader *) (file.data + BLOCK_OFFSET);
	if (file.size !=
		BLOCK_OFFSET + sizeof(OldHeader) + (uint64) header->entries * sizeof(OldEntry) +
			(uint64) header->steps * sizeof(OldStep) + (uint64) header->nodes * sizeof(OldNode) +
			(uint64) header->waits * OLD_WAIT_BYTES + header->text)
		return false;
	old->entries = (const OldEntry *) (header + 1);
	old->steps = (const OldStep *) (old->entries + header->entries);
	old->nodes = (const OldNode *) (old->steps + header->steps);
	old->waits = (const char *) (old->nodes + header->nodes);
	old->text = old->waits + (Size) header->waits * OLD_WAIT_BYTES;
	return true;
}

/*
 * Returns how many bytes of a statement's text are safe to keep.
 *
 * Release 1.2.0 also replaced the constants of statements that had failed to parse. After a stray quote, it took the
 * text between the strings for constants and kept the strings: ('D'Arcy', 'secret') became ($1Arcy$2secret$3. The sign
 * of that is a $n that runs into a word. Such a text is cut at its first $n, before which there was no quote.
 */
static Size
MeasureSafeText(const char *text)
{
	const char *first = NULL;

	for (const char *at = text; (at = strchr(at, '$')) != NULL;)
	{
		Size digits = strspn(at + 1, "0123456789");

		first = first == NULL && digits > 0 ? at : first;
		at += 1 + digits;
		if (digits > 0 && (IS_HIGHBIT_SET(*at) || *at == '_' || pg_ascii_tolower(*at) != pg_ascii_toupper(*at)))
			return first - text;
	}
	return strlen(text);
}

/* Format 1 had no ROW_BLOCKER and no node_class, so both are derived from the label. */
static StackNode
ConvertNode(const OldNode *old, const char *label)
{
	StackNode node = {.key = old->key,
		.parent = old->parent,
		.database = old->database,
		.role = old->role,
		.rank = old->rank,
		.added_at = PG_INT32_MIN,
		.uncounted_from = old->uncounted_from,
		.uncounted_until = old->uncounted_until,
		.kind = old->kind,
		.has_folded = old->has_folded != 0};

	if (old->kind == ROW_PLAN)
		node.id = old->id;
	else if (old->kind == ROW_STATEMENT)
		node.query_id = old->id;
	else if (old->kind == ROW_OTHER && old->parent != NO_STACK_NODE && StartsWith(label, OLD_BLOCKED_BY))
		node.kind = ROW_BLOCKER;
	else if (old->kind == ROW_NODE && StartsWith(label, "Gather"))
		node.node_class = NODE_GATHER;
	else if (old->kind == ROW_NODE && StartsWith(label, "Bitmap Index Scan"))
		node.node_class = NODE_BITMAP_INDEX_SCAN;
	return node;
}

/* Returns the string at this offset of the text, or NULL if it does not end within the text. */
static const char *
FindString(const OldStore *old, Size offset)
{
	return offset < old->header->text && memchr(old->text + offset, '\0', old->header->text - offset)
		? old->text + offset
		: NULL;
}

/* The earlier nodes must have been restored. */
static bool
RestoreOldNode(const OldStore *old, uint32 number, Restore *restore)
{
	const OldNode *source = &old->nodes[number];
	const char *label = FindString(old, source->label);
	const char *remark = label ? FindString(old, source->label + strlen(label) + 1) : NULL;
	StackNode node;
	Size length;

	if (remark == NULL || source->kind > ROW_PLAN)
		return false;
	node = ConvertNode(source, label);
	if (number < FIXED_NODES)
	{
		MarkUncounted(&restore->store.nodes[number], node.uncounted_from, node.uncounted_until);
		return true;
	}

	/*
	 * The key of a node whose text was cut may be a hash of the secret, and so may its descendants' keys. Replace them.
	 */
	length = node.kind == ROW_STATEMENT || node.kind == ROW_BLOCKER ? MeasureSafeText(label) : strlen(label);
	if (label[length] != '\0' ||
		(node.parent < number && restore->store.nodes[node.parent].key != old->nodes[node.parent].key))
		node.key = MixKey(number, 0);
	return RestoreNode(
		restore, node, (NodeTexts){label[length] != '\0' ? psprintf("%s...", pnstrdup(label, length)) : label, remark});
}

/* What one of the file's nodes inherits from its ancestors. */
typedef struct Ancestry
{
	uint32 root;
	uint32 session; /* the NAME_SESSION of the root's database and role */
	uint64 roles;	/* a hash of the roles from the root to the node */
} Ancestry;

/* The working state of restoring the steps. */
typedef struct Conversion
{
	const OldStore *old;
	Restore *restore;
	Ancestry *ancestries; /* by node */
	EntryList sections[SECTIONS];
	Bytes packed;
} Conversion;

/* Returns a NAME_SESSION without a backend_type, or OTHER_NODE if there is no memory for it. */
static uint32
EnsureSession(Restore *restore, Oid database, Oid role)
{
	StackNode session = {.key = MixKey((uint64) database << 32 | role, ROW_NAME),
		.parent = NO_STACK_NODE,
		.database = database,
		.role = role,
		.added_at = PG_INT32_MIN,
		.kind = ROW_NAME,
		.node_class = NAME_SESSION};
	uint32 node;

	(void) RestoreNode(restore, session, (NodeTexts){NULL}); /* refuses one that is there already */
	node = FindStackNode(&restore->store, session.key);
	return IsNameOfClass(&restore->store, node, NAME_SESSION) ? node : OTHER_NODE;
}

static Ancestry *
TraceAncestries(Restore *restore)
{
	uint32 count = restore->store.header->used.nodes;
	Ancestry *ancestries = palloc_extended(count * sizeof(Ancestry), MCXT_ALLOC_HUGE);

	for (uint32 i = 0; i < count; i++)
	{
		StackNode node = restore->store.nodes[i];

		if (node.parent != NO_STACK_NODE)
			ancestries[i] = ancestries[node.parent];
		else
			ancestries[i] =
				(Ancestry){i, i < FIXED_NODES ? OTHER_NODE : EnsureSession(restore, node.database, node.role)};
		if (OidIsValid(node.role))
			ancestries[i].roles = MixKey(ancestries[i].roles, node.role);
	}
	return ancestries;
}

static bool
RestoreOldHold(const Conversion *conversion, const OldStep *step, const OldEntry *entry)
{
	const char *label = LabelOfNode(&conversion->restore->store, entry->node);
	LockHold hold = {.bucket = step->start,
		.blocker = entry->node,
		.kind = MixKey(HashText(label), conversion->ancestries[entry->node].roles),
		.us = entry->value,
		.first_seen = TimeOfBucket(step->start),
		.last_seen = TimeOfBucket(step->start + step->buckets)};

	for (HolderState state = HOLDER_IDLE_IN_TRANSACTION; state < HOLDER_STATES; state++)
		if (StartsWith(label + strlen(OLD_BLOCKED_BY), holder_prefixes[state]))
			hold.state = state;
	return RestoreHold(conversion->restore, hold);
}

/* Adds what an entry becomes to conversion->sections. */
static bool
ConvertEntry(Conversion *conversion, const OldEntry *entry)
{
	EntryList *sections = conversion->sections;
	const Ancestry *ancestry;

	if (entry->node >= Max(conversion->old->header->nodes, FIXED_NODES) || entry->value < 0 ||
		entry->value > PG_INT64_MAX >> PLACE_BITS || (entry->wait >= MAX_WAITS && entry->wait != OLD_CALL_COUNT))
		return false;
	ancestry = &conversion->ancestries[entry->node];
	if (entry->value == 0)
		return true;
	if (entry->wait != OLD_CALL_COUNT)
	{
		AppendEntry(&sections[SECTION_TIMES], (Entry){entry->node, SECTION_TIMES, entry->wait, entry->value});
		AppendEntry(&sections[SECTION_SENDERS],
			(Entry){ancestry->root, SECTION_SENDERS, entry->wait, entry->value, {ancestry->session, NO_TAGS}});
		return true;
	}
	AppendEntry(&sections[SECTION_COUNTS], (Entry){entry->node, SECTION_COUNTS, COUNT_STARTED, entry->value});
	if (ancestry->root == entry->node)
		AppendEntry(&sections[SECTION_COUNTS], (Entry){entry->node, SECTION_COUNTS, COUNT_UNMEASURED, entry->value});
	return true;
}

/* The earlier steps must have been restored. */
static bool
RestoreOldStep(Conversion *conversion, uint32 number)
{
	const OldStore *old = conversion->old;
	const OldStep *source = &old->steps[number];
	uint32 first = source->first_entry;
	uint32 end = number + 1 < old->header->steps ? source[1].first_entry : old->header->entries;
	Step step = {.start = source->start,
		.buckets = source->buckets,
		.period_us = source->period_us,
		.covered_us = source->covered_us};

	if ((number == 0 && first != 0) || end < first || end > old->header->entries)
		return false;
	for (uint32 i = first; i < end; i++)
		if (!ConvertEntry(conversion, &old->entries[i]))
			return false;
	conversion->packed.size = 0;
	for (Section section = 0; section < SECTIONS; section++)
	{
		PackEntries(&conversion->sections[section], &conversion->packed, NULL);
		step.packed_ends[section] = conversion->packed.size;
	}
	if (!RestoreStep(conversion->restore, number, step, conversion->packed.data, NULL, 0))
		return false;
	for (const OldEntry *entry = old->entries + first; entry < old->entries + end; entry++)
		if (conversion->restore->store.nodes[entry->node].kind == ROW_BLOCKER && entry->wait != OLD_CALL_COUNT &&
			entry->value > 0 && !RestoreOldHold(conversion, source, entry))
			return false;
	return true;
}

/* Restores the file's parts in order, and stops at the first that is invalid. */
static bool
RestoreOldStore(const OldStore *old, Restore *restore)
{
	const OldHeader *header = old->header;
	Conversion conversion = {old, restore};

	if (!RestoreHeader(
			restore, (StoreHeader){.reset_at = header->reset_at, .samples = header->samples, .folds = header->folds}) ||
		!RestoreLosses(restore, (LossRun){0, LOSS_CELLS, header->forgotten_until}))
		return false;
	for (uint32 wait = FIXED_WAITS; wait < header->waits; wait++)
		if (!RestoreWait(restore, pnstrdup(old->waits + (Size) wait * OLD_WAIT_BYTES, OLD_WAIT_BYTES)))
			return false;
	for (uint32 node = 0; node < header->nodes; node++)
		if (!RestoreOldNode(old, node, restore))
			return false;
	conversion.ancestries = TraceAncestries(restore);
	for (uint32 step = 0; step < header->steps; step++)
		if (!RestoreOldStep(&conversion, step))
			return false;
	return true;
}

/* Sets each node's added_at to the start of the earliest step that has an entry in the node's subtree. */
static void
DateNodes(Store *store)
{
	for (uint32 step = 0; step < store->header->used.steps; step++)
	{
		int32 start = store->steps[step].start;

		for (Section section = SECTION_TIMES; section <= SECTION_COUNTS; section++)
			foreach_entry (cursor, store, step, section)
				for (uint32 node = cursor.entry.node; node != NO_STACK_NODE &&
					 (store->nodes[node].added_at == PG_INT32_MIN || store->nodes[node].added_at > start);
					 node = store->nodes[node].parent)
					store->nodes[node].added_at = start;
	}
}

/*
 * Returns the number of a node's bit in OldStep.lost_counts. That depends on whether the statement was an inner one,
 * and whether it had a query id. A plan has its statement's class.
 */
static int
FindCountClass(const Store *store, const StackNode *node)
{
	if (node->kind == ROW_PLAN)
		node = &store->nodes[node->parent];
	return 2 * (node->parent != NO_STACK_NODE) + (node->query_id != 0);
}

/* Turns the steps' lost_counts into the uncounted ranges of the nodes of those classes. */
static void
MarkLostCounts(const OldStore *old, Store *store)
{
	StackNode classes[OLD_COUNT_CLASSES] = {0}; /* only their uncounted ranges are used */

	for (const OldStep *step = old->steps; step < old->steps + store->header->used.steps; step++)
		for (int i = 0; i < OLD_COUNT_CLASSES; i++)
			if (step->lost_counts & 1 << i)
				MarkUncounted(&classes[i], step->start, step->start + step->buckets);
	for (StackNode *node = store->nodes; node < store->nodes + store->header->used.nodes; node++)
	{
		const StackNode *lost = &classes[FindCountClass(store, node)];

		if (node->kind != ROW_NAME)
			MarkUncounted(node, lost->uncounted_from, lost->uncounted_until);
	}
}

const char *
DecodeFormat1(Bytes file, Restore *restore)
{
	OldStore old;
	bool is_whole;

	if (!LayOutOldStore(file, &old))
		return "It has the wrong length.";
	if (*(const uint32 *) (file.data + FILE_HEADER_BYTES) != ComputeChecksum(old.header, file.size - BLOCK_OFFSET))
		return "It has the wrong checksum.";
	is_whole = RestoreOldStore(&old, restore);
	DateNodes(&restore->store);
	MarkLostCounts(&old, &restore->store);
	return is_whole ? NULL : "One of its parts does not fit the rest.";
}
