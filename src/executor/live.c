/*
 * live.c
 *	  Works out what the record would hold if every open frame ended now, and changes nothing.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "executor/live.h"
#include "executor/running.h"
#include "executor/totals.h"

static void
AddOpenFrames(Entry *entries)
{
	const Frame *inner = NULL;
	int64 inner_ns = 0;
	int64 now = ReadSystemClock();

	for (const Frame *frame = running.frame; frame && frame->record; inner = frame, frame = frame->outer)
	{
		int64 elapsed = now - frame->began_ns;

		if (IsProfiledRun(frame))
		{
			Tally *caller = inner ? inner->caller->tally : frame->query->root.tally;

			caller->aside_ns += inner_ns;
			elapsed = AddRunSoFar(frame, entries);
			caller->aside_ns -= inner_ns;
		}
		else
			entries[frame->entry].self_ns += Max(elapsed - frame->inner_ns - inner_ns, 0);
		inner_ns = elapsed;
	}
}

/* Needs an open slot, and allocates. */
void
RefreshNow(void)
{
	Record *record = GetOpenRecord();
	Entry *entries = MemoryContextAlloc(TopMemoryContext, record->count * sizeof(Entry));

	memcpy(entries, record->entries, record->count * sizeof(Entry));
	AddOpenFrames(entries);
	RefreshSlot(record, entries);
	pfree(entries);
}

void
RefreshIfDue(void)
{
	if (IsWatchable() && RefreshIsDue())
		RefreshNow();
}
