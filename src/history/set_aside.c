/*
 * set_aside.c
 *	  Keeps the time of a Parse or a Bind while other statements come between it and its Execute.
 *
 * A driver may prepare many statements before it runs any, or bind several portals and then execute them. A latency
 * must still include its Parse and Bind, which may have waited for a lock. So executions.c sets that time aside here
 * when another statement begins, and takes it back when its own statement goes on.
 *
 * We are not told when a client closes a statement that it has never run, and must not allocate. So the table has a
 * fixed size. It is a set-associative cache, in which a new time replaces the oldest one of a full set.
 */
#include "postgres.h"

#include "history/executions.h"

#define SETS 256
#define WAYS 8

static TimeSetAside times[SETS][WAYS];

int set_aside_count;

void
SetTimeAside(TimeSetAside time)
{
	TimeSetAside earlier = TakeTimeSetAside(time.key);
	TimeSetAside *set = times[time.key % SETS];
	TimeSetAside *oldest = set;

	Assert(time.ended != 0);
	for (int way = 1; way < WAYS; way++)
		oldest = set[way].ended < oldest->ended ? &set[way] : oldest;
	set_aside_count += oldest->ended == 0;
	*oldest = earlier.us > time.us ? earlier : time;
}

TimeSetAside
TakeTimeSetAside(uint64 key)
{
	TimeSetAside *set = times[key % SETS];

	for (int way = 0; way < WAYS; way++)
	{
		TimeSetAside time = set[way];

		if (time.key != key || time.ended == 0)
			continue;
		set[way].ended = 0;
		set_aside_count--;
		return time;
	}
	return (TimeSetAside){0};
}
