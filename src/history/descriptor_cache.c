/*
 * descriptor_cache.c
 *	  Keeps the descriptors that backends have sent, in the history worker's private memory.
 *
 * A Descriptor (see backend.h) is the text or the plan that a backend's Call stands for. A backend sends it once, so
 * the worker must keep it for as long as it may be needed, and yet stay within a bounded amount of memory. For that,
 * time is divided into epochs. At the start of an epoch, the worker forgets the descriptors that the last epoch has not
 * used. A backend sends each descriptor again at its first use in an epoch, so one that it relies on is never
 * forgotten.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/worker.h"

/*
 * An epoch ends when it has used this many bytes of descriptors, or after this time. The cache therefore holds about
 * twice as many bytes at most, and the new name of a renamed index is shown within that time.
 */
#define EPOCH_BYTES ((Size) 16 * 1024 * 1024)
#define EPOCH_NS (600 * ONE_SECOND)

typedef struct CacheEntry
{
	DescriptorKey key;
	Descriptor *descriptor;
	bool is_used; /* in this epoch */
	char status;
} CacheEntry;

#define SH_PREFIX cache
#define SH_ELEMENT_TYPE CacheEntry
#define SH_KEY_TYPE DescriptorKey
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) MixKey((key).hash, (uint64) (key).database << 32 | (key).role))
#define SH_EQUAL(table, a, b) ((a).hash == (b).hash && (a).database == (b).database && (a).role == (b).role)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static cache_hash *cache;
static Size used_bytes;		/* in this epoch */
static int64 epoch_ends_ns; /* on the system clock */

static const Descriptor *
MarkUsed(CacheEntry *entry)
{
	used_bytes += entry->is_used ? 0 : entry->descriptor->size + sizeof(CacheEntry);
	entry->is_used = true;
	return entry->descriptor;
}

/*
 * Copies the descriptor at this offset of a slot's queue. The descriptor may wrap round the queue's end, but its "size"
 * field cannot, because offsets are MAXALIGNed.
 */
static Descriptor *
CopyFromQueue(const HistorySlot *slot, uint64 offset)
{
	uint64 at = offset % DESCRIPTOR_QUEUE_BYTES;
	uint32 size = ((const Descriptor *) (slot->descriptors + at))->size;
	uint64 first_part = Min(size, DESCRIPTOR_QUEUE_BYTES - at);
	char *copy = MemoryContextAlloc(cache->ctx, size);

	memcpy(copy, slot->descriptors + at, first_part);
	memcpy(copy + first_part, slot->descriptors, size - first_part);
	return (Descriptor *) copy;
}

/* A descriptor that is sent again replaces the old one, because names may have changed. */
void
ReceiveDescriptors(int number)
{
	HistorySlot *slot = GetHistorySlot(number);
	uint64 end = LOAD_ACQUIRE(slot->descriptors_end);
	uint64 read = Max(slot->descriptors_read, LOAD(slot->descriptors_start));

	while (read < end)
	{
		Descriptor *descriptor = CopyFromQueue(slot, read);
		bool found;
		CacheEntry *entry = cache_insert(cache, descriptor->key, &found);

		if (found)
			pfree(entry->descriptor);
		entry->is_used = found && entry->is_used;
		entry->descriptor = descriptor;
		MarkUsed(entry);
		read += MAXALIGN(descriptor->size);
		STORE_RELEASE(slot->descriptors_read, read);
	}
}

const Descriptor *
FindDescriptor(int number, DescriptorKey key)
{
	CacheEntry *entry = cache_lookup(cache, key);

	if (entry == NULL)
	{
		ReceiveDescriptors(number);
		entry = cache_lookup(cache, key);
	}
	return entry ? MarkUsed(entry) : NULL;
}

/* A backend sends nothing while it stays within one call. So keep the descriptors of the calls on its stack. */
static void
KeepOpenCalls(int number)
{
	uint32 serial = LOAD_ACQUIRE(GetHistorySlot(number)->call);
	CopiedCall call;

	for (int depth = 0; depth < MAX_OPEN_CALLS && CopyCall(number, serial, &call); depth++, serial = call.facts.caller)
	{
		FindDescriptor(number, KeyOfText(&call.facts));
		FindDescriptor(number, KeyOfPlan(&call.facts));
	}
}

void
BeginEpochIfDue(int64 now_ns)
{
	cache_iterator iterator;
	CacheEntry *entry;

	if (cache == NULL)
		cache = cache_create(
			AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr descriptors", ALLOCSET_DEFAULT_SIZES), 256, NULL);
	else if (used_bytes < EPOCH_BYTES && now_ns < epoch_ends_ns)
		return;
	for (int number = 0; number < SharedElementCount(); number++)
		KeepOpenCalls(number);
	cache_start_iterate(cache, &iterator);
	while ((entry = cache_iterate(cache, &iterator)) != NULL)
	{
		if (entry->is_used)
			entry->is_used = false;
		else
		{
			pfree(entry->descriptor);
			cache_delete_item(cache, entry);
		}
	}
	used_bytes = 0;
	epoch_ends_ns = now_ns + EPOCH_NS;
	STORE(GetHistoryCommon()->epoch, GetHistoryCommon()->epoch + 1);
}
