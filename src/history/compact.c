/*
 * compact.c
 *	  Runs the stages of a compaction, and merges old steps into longer ones. See compact.h.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/compact.h"

/*
 * The history keeps its totals by "step", an interval of time. These tiers give a step's length by its age; both are in
 * buckets of ten seconds. A step that is too old for the last tier is dropped. A step's age is the total length of the
 * steps after it, so a jump of the system clock cannot make the history expire.
 */
static const struct
{
	int32 until_age;
	uint16 buckets;
} tiers[] = {
	{2 * BUCKETS_PER_HOUR, 1},
	{24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR / 60},
	{7 * 24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR / 6},
	{31 * 24 * BUCKETS_PER_HOUR, BUCKETS_PER_HOUR},
};

/* The tiers up to this one cover the last day. */
#define LAST_DAY_TIER 1

static bool
HaveSameTimes(const Step *a, const Step *b)
{
	return a->start == b->start && a->buckets == b->buckets;
}

/*
 * Is a step of this age too old for its tier? It is not widened yet if the next tier's longer interval would also cover
 * the following step, because steps must not overlap. That delays it by at most one such interval.
 */
static bool
HasOutgrownTier(const Step *step, int32 age, int tier)
{
	int next = tier + 1 < (int) lengthof(tiers) ? tiers[tier + 1].buckets : 0;

	return age >= tiers[tier].until_age &&
		(age >= tiers[tier].until_age + next ||
			FloorToMultiple(step[0].start, next) != FloorToMultiple(step[1].start, next));
}

/*
 * Widens each step's interval to the length for its age. Neighbors can end up with the same interval, and RewriteSteps
 * merges those. Returns the index of the first step that is young enough to keep, and sets *day_steps to how many steps
 * the last day will have.
 */
static uint32
WidenSteps(Store *store, uint32 *day_steps)
{
	uint32 count = store->header->used.steps;
	int32 age = 0;
	int tier = 0;

	*day_steps = 0;
	for (uint32 i = count; i-- > 0;)
	{
		Step *step = &store->steps[i];

		while (HasOutgrownTier(step, age, tier))
			if (++tier == lengthof(tiers))
				return i + 1;
		step->buckets = Max(step->buckets, tiers[tier].buckets);
		step->start = (int32) FloorToMultiple(step->start, step->buckets);
		if (i + 1 < count && HaveSameTimes(step, step + 1))
			continue;
		age += tiers[tier].buckets;
		*day_steps += tier <= LAST_DAY_TIER;
	}
	return 0;
}

/* The steps that RewriteSteps has written so far. */
typedef struct Rewrite
{
	const Store *from;
	Pass *pass; /* may be NULL */
	Step *steps;
	uint32 step_count;
	Bytes packed;
	EntryList held;
	EntryList scratch;
	uint32 held_to_release; /* how many more held entries must lose their mark and be packed; see CountExcessHeld */
} Rewrite;

static void
RewriteSection(Rewrite *rewrite, uint32 first, uint32 end, Section section, bool is_changed)
{
	const Store *from = rewrite->from;
	EntryList *entries = &rewrite->scratch;

	if (!is_changed && end == first + 1 && from->steps[first].first_entry == EndOfStep(from, first))
	{
		uint32 start = StartOfSection(from, first, section);

		AppendToBytes(&rewrite->packed, from->packed + start, from->steps[first].packed_ends[section] - start);
		return;
	}
	for (uint32 step = first; step < end; step++)
	{
		foreach_entry (cursor, from, step, section)
		{
			AppendEntry(entries, cursor.entry);
			if (unlikely(cursor.entry.held_by != 0) && rewrite->held_to_release > 0)
			{
				entries->items[entries->count - 1].held_by = 0;
				rewrite->held_to_release--;
			}
		}
	}
	if (is_changed)
		rewrite->pass->change(rewrite->pass, first, section, entries);
	PackEntries(entries, &rewrite->packed, &rewrite->held);
}

/* Writes one step for those from "first" to before "end", which have the same interval. */
static void
RewriteStep(Rewrite *rewrite, uint32 first, uint32 end)
{
	SectionSet changed = rewrite->pass ? rewrite->pass->begin_step(rewrite->pass, first) : 0;
	Step *step = &rewrite->steps[rewrite->step_count++];

	*step = rewrite->from->steps[first];
	step->first_entry = rewrite->held.count;
	for (const Step *other = rewrite->from->steps + first + 1; other < rewrite->from->steps + end; other++)
	{
		step->period_us = Max(step->period_us, other->period_us);
		step->covered_us += other->covered_us;
	}
	for (Section section = 0; section < SECTIONS; section++)
	{
		RewriteSection(rewrite, first, end, section, (changed & SECTION_BIT(section)) != 0);
		step->packed_ends[section] = rewrite->packed.size;
	}
}

/*
 * A "held" entry may still move to another node, so it is not packed; see Entry.held_by. Such entries may take half of
 * Store.entries. Returns by how many they exceed that.
 */
static uint32
CountExcessHeld(const Compaction *compaction)
{
	const Store *store = &compaction->store;
	uint32 held = 0;

	for (uint32 i = 0; i < store->header->used.entries; i++)
		held += store->entries[i].held_by != 0 && store->entries[i].value != 0;
	return held - Min(held, compaction->room.entries / 2);
}

/* Replaces the store's steps and entries by packed, private ones, from the step "first" on. "pass" may be NULL. */
static void
RewriteSteps(Compaction *compaction, uint32 first, Pass *pass)
{
	Store *store = &compaction->store;
	StoreHeader *header = memcpy(palloc(sizeof(StoreHeader)), store->header, sizeof(StoreHeader));
	Rewrite rewrite = {store, pass, palloc(MAX_STEPS * sizeof(Step)), .held_to_release = CountExcessHeld(compaction)};

	/*
	 * The packed entries are most of the store, so size their buffer here. EnlargeBytes would allocate twice as much.
	 */
	rewrite.packed.room = (Size) header->used.packed / 8 * 9 + ((Size) header->used.entries + 1) * sizeof(Entry) * 2;
	rewrite.packed.data = palloc_extended(rewrite.packed.room, MCXT_ALLOC_HUGE);
	EnlargeEntryList(&rewrite.scratch);
	EnlargeEntryList(&rewrite.held);
	for (uint32 end = first; first < header->used.steps; first = end)
	{
		while (end < header->used.steps && HaveSameTimes(&store->steps[first], &store->steps[end]))
			end++;
		RewriteStep(&rewrite, first, end);
	}
	pfree(rewrite.scratch.items);
	if (compaction->is_private)
	{
		pfree(store->steps);
		pfree(store->entries);
		pfree(store->packed);
	}
	header->used.steps = rewrite.step_count;
	header->used.entries = rewrite.held.count;
	header->used.packed = rewrite.packed.size;
	store->header = header;
	store->steps = rewrite.steps;
	store->entries = rewrite.held.items;
	store->packed = rewrite.packed.data;
	compaction->is_private = true;
}

void
RunPass(Compaction *compaction, Pass *pass)
{
	RewriteSteps(compaction, 0, pass);
}

void
CompactStore(Store *store, StoreCounts room)
{
	Compaction compaction = {*store, false, room};
	const Store *result = &compaction.store;
	uint32 day_steps;
	bool has_folded;
	StoreCounts used;

	RewriteSteps(&compaction, WidenSteps(store, &day_steps), NULL);
	compaction.last_day = result->header->used.steps - day_steps;
	has_folded = CompactEvents(&compaction);
	has_folded |= FoldNodes(&compaction);
	has_folded |= FoldEntries(&compaction);

	/* Folding makes any real month fit. A made-up file can have such large values that its oldest steps must go. */
	while (result->header->used.packed > Min(room.packed, store->room.packed))
		RewriteSteps(&compaction, Max(result->header->used.steps / 16, 1), NULL);

	used = result->header->used;
	*store->header = *result->header;
	store->header->folds += has_folded;
	memcpy(store->steps, result->steps, used.steps * sizeof(Step));
	memcpy(store->entries, result->entries, used.entries * sizeof(Entry));
	memcpy(store->packed, result->packed, used.packed);
	ClearEntryIndex(store);
}
