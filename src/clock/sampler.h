/*
 * sampler.h
 *	  A clock that costs one load to read, because a timer says when it has moved.
 */
#ifndef TSC_SAMPLER_H
#define TSC_SAMPLER_H

#include <stdbool.h>
#include <stdint.h>

/* What PeekSampler returns once the timer has fired, and while it is stopped. */
#define SAMPLER_STALE INT64_C(-1)

extern int64_t sampler_time __attribute__((visibility("hidden")));

/* Returns the sampled time in nanoseconds, or SAMPLER_STALE. */
static inline int64_t
PeekSampler(void)
{
	return __atomic_load_n(&sampler_time, __ATOMIC_RELAXED);
}

extern const char *PrepareSampler(void);
extern bool SamplerHasFailed(void);
extern bool AcquireSampler(int64_t interval_ns);
extern void ReleaseSampler(void);
extern bool SamplerIsRunning(void);
extern int64_t ReadSampler(void);
extern int64_t CountSamples(void);

#endif
