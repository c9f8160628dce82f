/*
 * wall_clock.h
 *	  Measuring the time since one of core's timestamps, without asking the system for the time of day.
 *
 * Every statement is timed from core's timestamp of its message. Reading the cycle counter is cheaper than asking for
 * the time of day, on some machines by far, but calibrating it would cost a new connection more than it saves. So the
 * history worker, which calibrates and checks the counter anyway, publishes in each round of sampling what the counter
 * and the time of day read at one moment. For a short while, a backend can work out the time of day from that.
 */
#ifndef TSC_HISTORY_WALL_CLOCK_H
#define TSC_HISTORY_WALL_CLOCK_H

#include "utils/timestamp.h"

#include "clock/clock.h"
#include "clock/counter.h"
#include "shmem.h"

typedef struct WallClock
{
	ChangeCounter changes;
	int64 ticks; /* what the counter read at "time" */
	TimestampTz time;
	uint64 valid_ticks; /* how long this may be used; 0 if the counter is not to be read */
	uint64 scale;		/* microseconds per tick, with 32 bits after the binary point */
	int64 offset_us;	/* the time of day less SYSTEM_CLOCK, which changes only when the clock is set */
} WallClock;

/* MeasureSince measures a longer time than this by the system's clocks, whose cost is then negligible. */
#define LONGEST_COUNTED_US (10 * 1000)

/* For the worker, in each round. */
extern void PublishWallClock(WallClock *clock);

/* The slow path of MeasureSince. */
extern int64 MeasureBySystemClocks(TimestampTz since, int64 offset_us);

/* Returns the time of day. It may be wrong for a moment after the clock has been set. */
static inline TimestampTz
ReadWallClock(const WallClock *clock)
{
	uint32 seen = BeginRead(&clock->changes);
	uint64 valid_ticks = LOAD(clock->valid_ticks);
	uint64 ticks = likely(valid_ticks != 0) ? (uint64) TicksBetween(LOAD(clock->ticks), ReadCounter()) : 0;
	TimestampTz now = LOAD(clock->time) + (int64) ((ticks * LOAD(clock->scale) + SCALE_NS / 2) >> 32);

	return likely(ticks < valid_ticks && ReadWasStable(&clock->changes, seen)) ? now : GetCurrentTimestamp();
}

/* Returns the microseconds since a time of day. "offset_us" is the WallClock.offset_us of that time. */
static inline int64
MeasureSince(const WallClock *clock, TimestampTz since, int64 offset_us)
{
	int64 us = ReadWallClock(clock) - since;

	return likely(us >= 0 && us < LONGEST_COUNTED_US) ? us : MeasureBySystemClocks(since, offset_us);
}

#endif
