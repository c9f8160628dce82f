/*
 * groups.c
 *	  An array of items that are found by their keys, in which the history's readers collect their results. See
 *	  groups.h.
 */
#include "postgres.h"

#include "history/groups.h"

/* A result with more rows would take seconds to return, and no graph or table has a use for it. */
#define MAX_RESULT_ROWS 500000

typedef struct GroupKey
{
	uint64 first;
	uint64 second;
} GroupKey;

typedef struct GroupMapEntry
{
	GroupKey key;
	uint32 index;
	char status;
} GroupMapEntry;

#define SH_PREFIX groupmap
#define SH_ELEMENT_TYPE GroupMapEntry
#define SH_KEY_TYPE GroupKey
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) (MixKey(MixKey((key).first, 0), (key).second) >> 32))
#define SH_EQUAL(table, a, b) ((a).first == (b).first && (a).second == (b).second)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

Groups *
CreateGroups(Size item_size)
{
	Groups *groups = palloc(sizeof(Groups));

	*groups = (Groups){item_size, .map = groupmap_create(CurrentMemoryContext, 256, NULL)};
	EnlargeBytes(&groups->items, item_size);
	return groups;
}

void *
EnsureGroup(Groups *groups, uint64 first, uint64 second)
{
	bool found;
	GroupMapEntry *entry = groupmap_insert(groups->map, (GroupKey){first, second}, &found);

	if (!found)
	{
		memset(EnlargeBytes(&groups->items, groups->item_size), 0, groups->item_size);
		groups->items.size += groups->item_size;
		entry->index = groups->count++;
	}
	return GetGroup(groups, entry->index);
}

void *
FindGroup(const Groups *groups, uint64 first, uint64 second)
{
	const GroupMapEntry *entry = groupmap_lookup(groups->map, (GroupKey){first, second});

	return entry ? GetGroup(groups, entry->index) : NULL;
}

void
SortGroups(Groups *groups, int (*compare)(const void *a, const void *b))
{
	groupmap_destroy(groups->map);
	groups->map = NULL;
	qsort(groups->items.data, groups->count, groups->item_size, compare);
}

void
CheckResultSize(Size rows)
{
	if (rows > MAX_RESULT_ROWS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("this step would give more than %d rows", MAX_RESULT_ROWS),
			errhint("Give a longer step or a shorter window."));
}
