/*
 * scale.h
 *	  Converting ticks to nanoseconds in integers.
 */
#ifndef TSC_SCALE_H
#define TSC_SCALE_H

#include <stdint.h>

/* Nanoseconds per tick, with 32 bits after the binary point. */
typedef uint64_t TickScale;

/* The scale of a clock that counts nanoseconds. */
#define SCALE_NS (UINT64_C(1) << 32)

/* Returns the scale at which "ticks" last "ns". A tick must be under two seconds. */
static inline TickScale
MakeScale(double ns, double ticks)
{
	return (TickScale) (ns / ticks * (double) SCALE_NS + 0.5);
}

/*
 * Converts to the nearest nanosecond. The product is formed from 32-bit halves,
 * so nothing overflows before the result does, at 292 years; there it saturates.
 */
static inline int64_t
TicksToNs(int64_t ticks, TickScale scale)
{
	uint64_t count = ticks < 0 ? -(uint64_t) ticks : (uint64_t) ticks;
	uint64_t low = (uint32_t) count;
	uint64_t from_low = low * (scale >> 32) + ((low * (uint32_t) scale + SCALE_NS / 2) >> 32);
	int64_t ns;

	if (__builtin_mul_overflow(count >> 32, scale, &ns) || __builtin_add_overflow(ns, from_low, &ns))
		ns = INT64_MAX;
	return ticks < 0 ? -ns : ns;
}

/* Converts a reading in one multiplication. Only differences between the results mean anything. */
static inline int64_t
ReadingToNs(int64_t ticks, TickScale scale)
{
#ifdef __SIZEOF_INT128__
	return (int64_t) (((__int128) ticks * (int64_t) scale) >> 32);
#else
	return TicksToNs(ticks, scale);
#endif
}

#endif
