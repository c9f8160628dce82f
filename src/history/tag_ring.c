/*
 * tag_ring.c
 *	  Passes the tags of a backend's statements (statement/tags.h) to the history worker, and has their setting.
 *
 * Tags are key='value' pairs in a statement's comments. They can be different for every statement, and only those of
 * the few that are sampled are wanted. So the backend only writes them to a ring in its history slot (backend.h), and
 * publishes their position. The worker may come for them some statements later, if its sample found the backend still
 * parsing. It then checks that they have not been overwritten.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/varlena.h"

#include "history/backend.h"

char *history_tags;
TagKeys history_tag_keys;

/* Fills "keys" from the setting. Returns false if its value is not a valid list of keys. */
static bool
ParseTagKeys(const char *value, TagKeys *keys)
{
	char *copy = pstrdup(value);
	List *names = NIL;
	bool is_valid = SplitGUCList(copy, ',', &names) && list_length(names) <= MAX_TAG_KEYS;
	const ListCell *lc;

	*keys = (TagKeys){0};
	foreach (lc, names)
	{
		const char *name = lfirst(lc);
		size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");

		is_valid = is_valid && length > 0 && length <= MAX_TAG_KEY_BYTES && name[length] == '\0';
		if (is_valid && !IsTagKey(keys, name))
			strlcpy(keys->keys[keys->count++], name, sizeof(keys->keys[0]));
	}
	list_free(names);
	pfree(copy);
	return is_valid;
}

bool
IsTagKey(const TagKeys *keys, const char *name)
{
	for (int i = 0; i < keys->count; i++)
		if (strcmp(keys->keys[i], name) == 0)
			return true;
	return false;
}

bool
CheckHistoryTags(char **value, void **extra, GucSource source)
{
	TagKeys keys;

	if (!ParseTagKeys(*value, &keys))
	{
		GUC_check_errhint("Give up to %d keys, separated by commas. A key has up to %d letters, digits, underscores, "
						  "dots and dashes.",
			MAX_TAG_KEYS, MAX_TAG_KEY_BYTES);
		return false;
	}
	if ((*extra = AllocateSettingExtra(sizeof(TagKeys))) != NULL)
		*(TagKeys *) *extra = keys;
	return *extra != NULL;
}

void
AssignHistoryTags(const char *value, void *extra)
{
	history_tag_keys = *(const TagKeys *) extra;
}

/*
 * A text is never split at the end of the ring. Positions keep growing as the ring wraps, and begin at 1 because 0 is
 * NO_TEXT. A text that equals the previous one is not written again.
 */
uint64
PublishInRing(const char *text, int length)
{
	static uint64 last; /* the position of the last text */
	HistorySlot *slot = my_history_slot;
	uint64 at = slot->tags_end;

	if (last != NO_TEXT && at == last + length &&
		memcmp(slot->tag_ring + (last - 1) % TAG_RING_BYTES, text, length) == 0)
		return last;
	if (at % TAG_RING_BYTES + length + 1 > TAG_RING_BYTES)
		at = TYPEALIGN64(TAG_RING_BYTES, at);

	/* Advance tags_end before overwriting old bytes, so that CopyFromRing can tell if it has read any of the new. */
	STORE(slot->tags_end, at + length + 1);
	WriteBarrier();
	memcpy(slot->tag_ring + at % TAG_RING_BYTES, text, length + 1);
	WriteBarrier();
	return last = at + 1;
}

pg_noinline uint64
FindAndPublishTags(const char *source, int after, int location, int length)
{
	char tags[MAX_TAGS_BYTES];
	int size = history_tag_keys.count > 0 ? WriteTags(tags, &history_tag_keys, source, after, location, length) : 0;

	return size > 0 ? PublishInRing(tags, size) : NO_TEXT;
}

/*
 * Most messages have no slash, and so no comment with tags. We test that only if "after" is 0, because searching a
 * message of many statements once for each of them would take quadratic time.
 */
uint64
PublishTags(const char *source, int after, int location, int length)
{
	if (source == NULL || location < 0 || (after == 0 && strchr(source, '/') == NULL))
		return NO_TEXT;
	return FindAndPublishTags(source, after <= location ? after : 0, location, length);
}

bool
CopyFromRing(int number, uint64 position, char *buffer, int size)
{
	const HistorySlot *slot = GetHistorySlot(number);
	uint64 at = (position - 1) % TAG_RING_BYTES;
	size_t length = strnlen(slot->tag_ring + at, Min((uint64) size - 1, TAG_RING_BYTES - at));

	memcpy(buffer, slot->tag_ring + at, length);
	buffer[length] = '\0';
	ReadBarrier();
	return LOAD(slot->tags_end) - (position - 1) <= TAG_RING_BYTES;
}
