/*
 * suspects.c
 *	  Gives each name of a kind its time, and ranks them.
 */
#include "postgres.h"

#include "history/suspects.h"
#include "report/wait_types.h"

static int64 *
AllocateTimes(const Window *window)
{
	return palloc0(window->sums.census->used.names * sizeof(int64));
}

/* Takes the times by name, and frees them. */
static Suspects
Rank(const Window *window, int64 *times)
{
	Suspects suspects = {0};

	for (uint32 name = 0; name < window->sums.census->used.names; name++)
	{
		int at = MAX_SUSPECTS - 1;

		if (times[name] <= suspects.us[at])
			continue;
		for (; at > 0 && suspects.us[at - 1] < times[name]; at--)
		{
			suspects.names[at] = suspects.names[at - 1];
			suspects.us[at] = suspects.us[at - 1];
		}
		suspects.names[at] = name;
		suspects.us[at] = times[name];
		suspects.count = Min(suspects.count + 1, MAX_SUSPECTS);
	}
	pfree(times);
	return suspects;
}

bool
IsBlocker(const Window *window, uint32 name)
{
	return window->sums.names[name].kind == ROW_OTHER && window->sums.names[name].parent != NO_NAME &&
		(IsHiddenName(window, name) || strncmp(LabelOfName(&window->sums, name), BLOCKED_BY, strlen(BLOCKED_BY)) == 0);
}

static int
CompareLabels(const void *a, const void *b, void *window)
{
	const Window *of = window;
	uint32 first = *(const uint32 *) a;
	uint32 second = *(const uint32 *) b;
	int order = strcmp(LabelOfName(&of->sums, first), LabelOfName(&of->sums, second));
	int64 difference = of->totals[second].self_us - of->totals[first].self_us;

	return order != 0 ? order : (difference > 0) - (difference < 0);
}

/* The one that was waited for longest stands for its equals. */
Suspects
FindBlockers(const Window *window)
{
	int64 *times = AllocateTimes(window);
	uint32 *blockers = palloc(window->sums.census->used.names * sizeof(uint32));
	uint32 count = 0;
	uint32 first = NO_NAME;

	for (uint32 name = 0; name < window->sums.census->used.names; name++)
		if (window->totals[name].self_us > 0 && IsBlocker(window, name))
			blockers[count++] = name;
	qsort_arg(blockers, count, sizeof(uint32), CompareLabels, (void *) window);
	for (uint32 i = 0; i < count; i++)
	{
		if (i == 0 || strcmp(LabelOfName(&window->sums, first), LabelOfName(&window->sums, blockers[i])) != 0)
			first = blockers[i];
		times[first] += window->totals[blockers[i]].self_us;
	}
	return Rank(window, times);
}

List *
ListPlans(const Forest *forest, uint32 statement)
{
	const Total *totals = forest->window->totals;
	List *plans = NIL;

	for (uint32 child = forest->first_children[statement]; child != NO_NAME; child = forest->next_siblings[child])
	{
		int at = list_length(plans);

		if (forest->window->sums.names[child].kind != ROW_PLAN)
			continue;
		while (at > 0 && totals[list_nth_int(plans, at - 1)].first > totals[child].first)
			at--;
		plans = list_insert_nth_int(plans, at, (int) child);
	}
	return plans;
}

Suspects
FindChangedPlans(const Forest *forest)
{
	const Window *window = forest->window;
	int64 *times = AllocateTimes(window);

	for (uint32 name = 0; name < window->sums.census->used.names; name++)
	{
		List *plans = ListPlans(forest, name);

		times[name] = list_length(plans) > 1 ? window->totals[name].total_us : 0;
		list_free(plans);
	}
	return Rank(window, times);
}

static int64
TimeWithoutLocks(const Window *window, uint32 name)
{
	int64 us = window->totals[name].self_us;

	for (uint32 at = window->totals[name].waits; at != NO_WAITS && !HidesWaits(window, name);
		 at = window->waits[at].next)
		if (FindWaitType(window->sums.waits[window->waits[at].wait].text) == TYPE_LOCK)
			us -= window->waits[at].us;
	return us;
}

Suspects
FindSlowLines(const Window *window)
{
	const NameEntry *names = window->sums.names;
	int64 *times = AllocateTimes(window);

	/* What is no line hands its time up. */
	for (uint32 name = window->sums.census->used.names; name-- > 0;)
	{
		times[name] += TimeWithoutLocks(window, name);
		if (names[name].kind == ROW_LINE && names[name].parent != NO_NAME)
			continue;
		if (names[name].parent != NO_NAME)
			times[names[name].parent] += times[name];
		times[name] = 0;
	}
	return Rank(window, times);
}
