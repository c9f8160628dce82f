/*
 * mailbox.h
 *	  What a backend and the sampler tell each other. Neither takes a lock or waits for the other.
 *
 * The sampler adds each look to a sample, and trips the backend's guards. So the
 * backend collects it at its next call or return, when the calls that the look
 * found in progress are in progress still.
 */
#ifndef TSC_MAILBOX_H
#define TSC_MAILBOX_H

#include "clock/system.h"
#include "position/position.h"

/* Between two collections, looks differ only by their wait and by a node that passes no wrapper. */
#define MAX_SAMPLES 32

/* The period of a sampler that nobody asks. */
#define NO_PERIOD PG_INT64_MAX

/* Sets the rate. */
typedef enum Purpose
{
	PURPOSE_LOG,	 /* waits, and times that someone may read later */
	PURPOSE_EXPLAIN, /* more at first, because someone waits for this one plan */
} Purpose;

/* The looks that found the same. While "ns" is 0, only the sampler touches it; otherwise nobody changes the rest. */
typedef struct Sample
{
	int64 ns;
	int32 row;
	int32 node;
	uint32 wait_event;
} Sample;

typedef struct Mailbox
{
	/* The backend writes these. */
	uint32 request; /* counts on through all owners, and is odd while samples are wanted */
	uint32 purpose;
	int64 interval_ns;
	pid_t pid;
	clockid_t cpu_clock;
	bool has_thread; /* so the worker leaves it alone */

	/* The sampler writes these. */
	uint32 looks pg_attribute_aligned(64);
	uint32 late_looks;
	int64 late_ns;
	int64 covered_ns;	/* the looks stand for the time up to this, on the system clock */
	uint32 misses;		/* how often the backend ran for long with no look finding it running */
	uint32 cpu_request; /* during which the next two were read */
	int64 cpu_ns;
	int64 cpu_read_ns;
	Sample samples[MAX_SAMPLES];

	/* The worker's main thread writes these, of the last lock wait that lasted. */
	int64 blocked_since; /* a timestamp */
	int32 blocker;
} Mailbox;

/* How backends wake a sampler. They need to only if they want a shorter period than it has. */
typedef struct Alarm
{
	uint32 rings; /* ALARM_OPEN, and a count above it */
	int64 period_ns;
} Alarm;

#define ALARM_OPEN 1
#define ALARM_RING 2

#endif
