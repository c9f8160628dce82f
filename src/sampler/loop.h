/*
 * loop.h
 *	  The sampler: one loop on a thread, which looks at one backend or at all.
 */
#ifndef TSC_LOOP_H
#define TSC_LOOP_H

#include <pthread.h>

#include "sampler/fairness.h"
#include "sampler/mailbox.h"

/* A backend, as the sampler knows it. The host fills in the first three, and zeroes the rest. */
typedef struct Target
{
	Position *position;
	Mailbox *mailbox;
	const uint32 *wait_event;

	uint32 request;
	uint32 purpose;
	int64 request_seen_at;
	int64 looked_at;
	Ledger ledger;
} Target;

typedef struct Sampler
{
	Alarm *alarm;
	Target *targets;
	int target_count;
	bool is_guest;		  /* in a backend, so it ends after a few idle seconds */
	bool has_short_slice; /* may ask for one */
	pthread_t thread;
} Sampler;

/* Opens the alarm. Returns 0 or an errno; after 0, StopSampler must be called once, even if the loop has ended. */
extern int StartSampler(Sampler *sampler);
extern void StopSampler(Sampler *sampler);

/* Starts any thread with a small stack, and all signals blocked. Returns 0 or an errno. */
extern int StartQuietThread(pthread_t *thread, void *(*run)(void *), void *argument);

/* Returns false if no sampler listens. */
extern bool RingAlarm(Alarm *alarm);

extern int64 SamplePeriod(Purpose purpose, int64 interval_ns, int64 age_ns);

#endif
