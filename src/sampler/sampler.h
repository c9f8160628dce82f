/*
 * sampler.h
 *	  What a backend and the sampler tell each other. Neither takes a lock or waits for the other.
 *
 * The sampler adds each look to a sample, and trips the backend's guards. So the
 * backend collects it at its next call or return, when the calls that the look
 * found in progress are in progress still.
 */
#ifndef TSC_SAMPLER_H
#define TSC_SAMPLER_H

#include <pthread.h>

#include "datatype/timestamp.h"
#include "storage/proc.h"
#include "utils/wait_event.h"

#include "clock/clock.h"
#include "sampler/position.h"
#include "statement/statement.h"

/* Between two collections, looks differ only by their wait and by a node that passes no wrapper. */
#define MAILBOX_SAMPLES 32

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
	uint32 sample_count pg_attribute_aligned(64);
	uint32 late_samples;
	int64 late_ns;
	int64 covered_ns;	/* the looks stand for the time up to this, on the system clock */
	uint32 misses;		/* how often the backend ran for long with no look finding it running */
	uint32 cpu_request; /* during which the next two were read */
	int64 cpu_ns;
	int64 cpu_read_ns;
	Sample samples[MAILBOX_SAMPLES];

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

/*
 * Undoing the scheduler's bias on a machine where the sampler has to wait for a CPU.
 */

/* What is known of the sampler's own waits for a CPU. */
typedef struct SchedulingDelay
{
	int descriptor;
	int rounds; /* since the last reading */
	int64_t queued_ns;
	int64_t mean_delay_ns;
} SchedulingDelay;

/* One backend's time that no look has been given yet. */
typedef struct CpuBalance
{
	pid_t pid; /* 0 while it is closed */
	int descriptor;
	SchedStat accounts;
	int64_t running_ns;
	int64_t asleep_ns;
	int64_t missed_ns; /* the running time that the last look gave up */
} CpuBalance;

extern void NoteRound(SchedulingDelay *delay);
extern bool IsDelayed(const SchedulingDelay *delay);

extern int64_t WeighSample(CpuBalance *balance, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting);
extern int64_t HeldTime(const CpuBalance *balance);
extern void CloseCpuBalance(CpuBalance *balance);

/*
 * The sampler: one loop on a thread, which looks at one backend or at all.
 */

/* A backend, as the sampler knows it. The host fills in the first three, and zeroes the rest. */
typedef struct Target
{
	Position *position;
	Mailbox *mailbox;
	const uint32 *wait_event;

	uint32 request;
	uint32 purpose;
	int64 request_seen_at;
	int64 sampled_at;
	CpuBalance balance;
} Target;

typedef struct Sampler
{
	Alarm *alarm;
	Target *targets;
	int target_count;
	bool is_in_backend;	  /* in a backend, so it ends after a few idle seconds */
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

/*
 * The backend's side of sampling: asking for samples, and collecting them.
 *
 * Nothing here allocates or fails, but for PrepareRequests and DescribeSampler.
 */

/* What the sampler has left since the last collection. */
typedef struct SampleBatch
{
	uint32 sample_count;
	int64 uncovered_ns;	 /* the time that no look stands for yet */
	bool has_missed;	 /* the looks of this request leave out some time in which the process ran */
	bool has_ended;		 /* no more will come */
	const char *problem; /* why they cannot be trusted for times */
	int count;
	Sample samples[MAILBOX_SAMPLES];
} SampleBatch;

/* A process's CPU clock at one time of the system clock. */
typedef struct CpuReading
{
	int64 cpu_ns; /* 0 if there is no reading */
	int64 read_ns;
} CpuReading;

/* Call it once, after SharePosition. */
extern void PrepareRequests(void);

/* Begins a request, or raises the purpose of the open one. Returns NULL, or why no sample will come. */
extern const char *AskForSamples(Purpose purpose, int64 interval_ns);
extern void StopAskingForSamples(void);

/* These need an open request. */
extern bool SamplesAreWaiting(void);
extern void CollectSamples(SampleBatch *batch);

/* The sampler's reading, from the second look of the open request, and one of now. */
extern CpuReading GetSamplersCpuReading(const Mailbox *mailbox);
extern CpuReading TakeCpuReading(const Mailbox *mailbox);
extern const Mailbox *GetMyMailbox(void);

/* For the status. */
extern const char *WhyNoSampler(void);
extern const char *DescribeSampler(void);

/*
 * A sampler's thread in this backend, for when there is no worker.
 */

/* Replaces a thread that has ended. Returns NULL, or why there can be none. Cannot fail. */
extern const char *StartOwnSampler(Mailbox *mailbox, Alarm *alarm);
extern void StopOwnSampler(void);

/*
 * The background worker that samples all backends of a server which preloads the library.
 */

typedef struct WorkerState
{
	Alarm alarm;
	pid_t pid;
	int64 stopped_ns; /* on the coarse clock; 0 if it has never run */
} WorkerState;

/* Work for the main thread. It returns the milliseconds until it is due again, and may be called sooner. */
typedef long (*WorkerTask)(void);

/* For _PG_init, while preloading. */
extern void RegisterSamplerWorker(WorkerTask other_work);

/* These two return NULL without shared memory. */
extern WorkerState *GetWorkerState(void);
extern Mailbox *GetMySharedMailbox(void);

extern Mailbox *GetSharedMailbox(int number);
extern bool WorkerMayReturnSoon(void);

/*
 * Who holds the lock that a backend waits for. The worker finds out, because a waiting backend cannot.
 */

#define WAIT_CLASS_MASK 0xFF000000

/* A blocker is a pid, or one of these. */
#define NO_BLOCKER 0
#define PREPARED_BLOCKER (-1)

/* For the worker's main thread. Returns the milliseconds until it wants to be called again. */
extern long UpdateBlockers(void);

/* These two are for that thread too. After the first it asks again, and until then the second names nobody. */
extern void DoubtBlocker(int number);
extern int32 FindPresentBlocker(int number, TimestampTz wait_start);

/* Returns 0 unless the process waits for a lock. */
extern TimestampTz FindWaitStart(PGPROC *process);

/* Return the blocker in a process's last lock wait that lasted, if that began at this time or later. Cannot fail. */
extern int32 FindBlocker(int number, TimestampTz since);
extern int32 FindMyBlocker(TimestampTz since);

static inline bool
IsLockWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_LOCK;
}

/* A wait that no sample saw, so that its kind of lock is unknown. */
#define SOME_LOCK_WAIT (PG_WAIT_LOCK | 0xFFFF)

/* Returns "Type:Event", as in pg_stat_activity. */
extern char *WaitName(uint32 event);
/* Returns an event that stands for a name in this process. */
extern uint32 InternWaitName(const char *name);
extern const char *BlockerName(int32 blocker);

/*
 * The few types of wait that pictures and dashboards tell apart.
 */

typedef enum WaitType
{
	TYPE_RUNNING,
	TYPE_IO,
	TYPE_LOCK,
	TYPE_LWLOCK,
	TYPE_CLIENT,
	TYPE_IPC,
	TYPE_TIMEOUT,
	TYPE_OTHER,
	WAIT_TYPES
} WaitType;

extern const char *const wait_type_names[WAIT_TYPES];

/* Any text that is not the name of a wait is TYPE_RUNNING. */
extern WaitType FindWaitType(const char *name);

#endif
