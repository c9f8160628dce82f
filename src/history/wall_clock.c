/*
 * wall_clock.c
 *	  Publishes the history worker's reading of the cycle counter and the time of day. See wall_clock.h.
 */
#include "postgres.h"

#include "history/wall_clock.h"
#include "timing/state.h"

/* A reading is used for this long. Even at a rate that is wrong by 10 ppm, it is then right within 2 microseconds. */
#define VALID_NS (200 * ONE_MILLISECOND)

/* A reading that took longer than this is not published, because the worker may have lost its CPU in the middle. */
#define MAX_READING_NS (10 * ONE_MICROSECOND)

/* MeasureBySystemClocks assumes that the clock was set forward only if it has jumped by more than this. */
#define MIN_JUMP_US (100 * 1000)

void
PublishWallClock(WallClock *clock)
{
	bool has_counter = ChooseClock(timing_mode).clock != MODE_SYSTEM && GetCounterTrust().level == COUNTER_TRUSTED;
	int64 before_ns = ReadSystemClock();
	int64 before = has_counter ? ReadCounterFenced() : 0;
	TimestampTz time = GetCurrentTimestamp();
	int64 after = has_counter ? ReadCounterFenced() : 0;
	int64 took_ns = ReadSystemClock() - before_ns;

	if (took_ns > MAX_READING_NS)
		return;
	BeginChange(&clock->changes);
	clock->ticks = before + TicksBetween(before, after) / 2;
	clock->time = time;
	clock->scale = has_counter ? GetCounterScale() / ONE_MICROSECOND : 0;
	clock->valid_ticks =
		has_counter ? (uint64) ((double) VALID_NS * (double) SCALE_NS / (double) GetCounterScale()) : 0;
	STORE(clock->offset_us, time - before_ns / ONE_MICROSECOND);
	EndChange(&clock->changes);
}

/*
 * Measures the time since "since" in two ways: by the time of day, and by the monotonic clock plus "offset_us". They
 * differ if the time of day has been set since "offset_us" was published. The first is right if that happened before
 * "since", and the second if after. We cannot tell which, so we take the lesser result that is not negative.
 */
int64
MeasureBySystemClocks(TimestampTz since, int64 offset_us)
{
	int64 system_us = ReadSystemClock() / ONE_MICROSECOND;
	int64 us = GetCurrentTimestamp() - since;
	int64 without_jump_us = system_us + offset_us - since;

	if (offset_us != 0 && without_jump_us >= 0 && (us < 0 || us > without_jump_us + MIN_JUMP_US))
		return without_jump_us;
	return Max(us, 0);
}
