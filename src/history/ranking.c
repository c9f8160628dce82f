/*
 * ranking.c
 *	  Ranks the changed plans and PL/pgSQL lines of a window of the history. See window.h.
 *
 * Each ranking fills an array with a time for every stack node, which is 0 for nodes of other kinds, and passes it to
 * Rank.
 */
#include "postgres.h"

#include "history/window.h"

static int64 *
AllocateTimes(const Window *window)
{
	return palloc0(window->store.header->used.nodes * sizeof(int64));
}

/* Returns the MAX_RANKED nodes with the highest positive times. "times" is indexed by node, and is freed. */
static Ranking
Rank(const Window *window, int64 *times)
{
	Ranking ranking = {0};

	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
	{
		int at = MAX_RANKED - 1;

		if (times[node] <= ranking.us[at])
			continue;
		for (; at > 0 && ranking.us[at - 1] < times[node]; at--)
		{
			ranking.nodes[at] = ranking.nodes[at - 1];
			ranking.us[at] = ranking.us[at - 1];
		}
		ranking.nodes[at] = node;
		ranking.us[at] = times[node];
		ranking.count = Min(ranking.count + 1, MAX_RANKED);
	}
	pfree(times);
	return ranking;
}

Ranking
RankChangedStatements(const Window *window, const List *changes)
{
	int64 *times = AllocateTimes(window);
	const ListCell *lc;

	foreach (lc, changes)
	{
		const PlanChange *change = lfirst(lc);

		/* A statement whose plans were too quick for any sample must still be ranked. */
		times[change->statement] +=
			1 + Max(window->totals[change->old_plan].total_us, window->totals[change->new_plan].total_us);
	}
	return Rank(window, times);
}

/*
 * Returns a node's self time less its waits for heavyweight locks. If its waits are hidden from the user, nothing is
 * subtracted.
 */
static int64
TimeWithoutLocks(const Window *window, uint32 node)
{
	int64 us = window->totals[node].self_us;

	for (uint32 at = window->totals[node].waits; at != NO_WAITS && !HidesWaits(window, node);
		 at = window->waits[at].next)
		if (FindWaitType(window->store.waits[window->waits[at].wait].text) == TYPE_LOCK)
			us -= window->waits[at].us;
	return us;
}

int64 *
SumWithoutLocks(const Window *window)
{
	int64 *times = AllocateTimes(window);

	/* A child has a higher number than its parent, so one pass backwards visits the children first. */
	for (uint32 node = window->store.header->used.nodes; node-- > 0;)
	{
		times[node] += TimeWithoutLocks(window, node);
		if (window->store.nodes[node].parent != NO_STACK_NODE)
			times[window->store.nodes[node].parent] += times[node];
	}
	return times;
}

Ranking
FindSlowLines(const Window *window)
{
	const StackNode *nodes = window->store.nodes;
	int64 *times = AllocateTimes(window);

	/*
	 * Add the time of statements and plan nodes to the PL/pgSQL line that ran them. Children are visited before their
	 * parents.
	 */
	for (uint32 node = window->store.header->used.nodes; node-- > 0;)
	{
		times[node] += TimeWithoutLocks(window, node);
		if (nodes[node].kind == ROW_LINE && nodes[node].parent != NO_STACK_NODE)
			continue;
		if (nodes[node].parent != NO_STACK_NODE)
			times[nodes[node].parent] += times[node];
		times[node] = 0;
	}
	return Rank(window, times);
}
