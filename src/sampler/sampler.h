/*
 * sampler.h
 *	  The sampler, which finds out where a backend spends its time without interrupting it.
 *
 * Reading a clock around every call of a busy plan node costs too much, and a node's time does not show what it waited
 * for. A timer signal could sample both, but a signal is slow and can make any system call fail. So the backend only
 * stores its position (the profile row and plan node that it is in; see position.h), and a thread reads that position
 * and the backend's wait event at intervals. The thread runs in a background worker if the library was preloaded, and
 * otherwise in the backend itself.
 *
 * A backend and the sampler communicate through the backend's Mailbox. Neither takes a lock or waits for the other:
 *
 *	  backend                                 sampler
 *	  AskForSamples(purpose, interval_ns);
 *	  ... runs, storing its position ...      reads the position and the wait event
 *	                                          adds a sample to the mailbox
 *	                                          TripGuards(position);
 *	  if (SamplesAreWaiting())
 *	      CollectSamples(&batch);
 *	  StopAskingForSamples();
 *
 * The time from AskForSamples to StopAskingForSamples is called a request. TripGuards sends the backend to its slow
 * path at the next call or return of a node. The backend therefore collects a sample while the calls that the sample
 * found are still in progress, and can charge the sample to its own call stack.
 *
 * The history, which records the whole server's load, samples backends separately, on the worker's main thread; see
 * history/worker.h.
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

/*
 * The number of distinct samples that a mailbox holds. Few are needed, because the backend collects them whenever its
 * position changes. Until then, samples differ only in their wait event, or in a Hash or bitmap node, which runs
 * without changing the position (see PublishedInstr).
 */
#define MAILBOX_SAMPLES 32

/* The sampling period when no backend wants samples. */
#define NO_PERIOD PG_INT64_MAX

/*
 * What samples are wanted for, which decides their rate; see SamplePeriod. If both are wanted, the higher value wins.
 */
typedef enum Purpose
{
	PURPOSE_LOG,	 /* for a profile's waits, and for times that may be logged */
	PURPOSE_EXPLAIN, /* sampled faster at first, because a user is waiting for this one plan */
} Purpose;

/*
 * The sum of the samples that found the same row, node and wait event. In a mailbox, an entry whose "ns" is 0 is
 * vacant, and the sampler may overwrite its other fields. While "ns" is not 0, the other fields do not change. The
 * sampler adds to "ns", and the backend collects the entry by exchanging "ns" for 0.
 */
typedef struct Sample
{
	int64 ns;		   /* the time that the samples stand for */
	int32 row;		   /* as in Position */
	int32 node;		   /* as ReadNode returns it */
	uint32 wait_event; /* 0 if the backend was not waiting */
} Sample;

/*
 * One backend's requests and samples. If the library was preloaded, there is a mailbox in shared memory for each
 * PGPROC. Its counters are never reset, not even when another backend takes the PGPROC over.
 */
typedef struct Mailbox
{
	/* The backend writes these. */
	uint32 request;	   /* incremented when a request begins and ends, so odd while one is open */
	uint32 purpose;	   /* a Purpose */
	int64 interval_ns; /* the base period, for SamplePeriod */
	pid_t pid;
	clockid_t cpu_clock; /* measures the backend's CPU time */
	bool has_thread;	 /* the backend uses a thread of its own, so the worker must skip it */

	/* The sampler writes these. They start a new cache line. */
	uint32 sample_count pg_attribute_aligned(64);
	uint32 late_samples; /* samples that came many periods after the one before */
	int64 late_ns;		 /* the time that the late samples stand for */
	int64 covered_ns;	 /* the samples account for the time up to here, on the system clock */
	uint32 misses;		 /* how often the backend ran for long with no sample finding it running */
	uint32 cpu_request;	 /* the value of "request" when the next two fields were written */
	int64 cpu_ns;		 /* a reading of cpu_clock */
	int64 cpu_read_ns;	 /* when cpu_ns was read, on the system clock */
	Sample samples[MAILBOX_SAMPLES];

	/* The worker's main thread writes these, about the backend's last long lock wait; see blockers.c. */
	int64 blocked_since; /* the TimestampTz at which the wait began */
	int32 blocker;
} Mailbox;

/*
 * How backends wake a sleeping sampler. A backend "rings" the alarm, which costs a system call, only if it wants a
 * shorter period than period_ns. The alarm is "open" while the sampler's loop is running.
 */
typedef struct Alarm
{
	uint32 rings;	 /* the bit ALARM_OPEN, plus ALARM_RING for each ring; the sampler sleeps on this word */
	int64 period_ns; /* the sampler's current period, or NO_PERIOD */
} Alarm;

#define ALARM_OPEN 1
#define ALARM_RING 2

/*
 * fairness.c: correcting the bias of samples on a machine where the sampler has to wait for a CPU. The history uses
 * this too.
 */

/* How long the sampler's own thread waits for a CPU. The caller sets "descriptor" and zeroes the rest. */
typedef struct SchedulingDelay
{
	int descriptor;		   /* from OpenSchedStat(0), or -1 */
	int rounds;			   /* rounds of sampling since schedstat was last read */
	int64_t queued_ns;	   /* the thread's total wait at that reading */
	int64_t mean_delay_ns; /* a moving average of the wait per round */
} SchedulingDelay;

/* The part of one backend's time that has not yet been given to a sample. A zeroed balance is closed. */
typedef struct CpuBalance
{
	pid_t pid;			 /* 0 while the balance is closed */
	int descriptor;		 /* of the backend's schedstat file, or -1 */
	SchedStat schedstat; /* as read at the last sample */
	int64_t running_ns;	 /* held for a sample that finds the backend running */
	int64_t asleep_ns;	 /* held for a sample that finds the backend waiting */
	int64_t missed_ns;	 /* the running time that the last WeighSample dropped */
} CpuBalance;

/* Updates the mean delay. Call it once for each round of sampling. */
extern void UpdateSchedulingDelay(SchedulingDelay *delay);

/* Does the sampler wait for a CPU long enough that its samples should go through WeighSample? */
extern bool IsDelayed(const SchedulingDelay *delay);

/*
 * Returns the time that a sample of process "pid" should stand for. elapsed_ns is the time since its last sample, and
 * is_waiting says whether this sample found a wait event. The first call for a pid opens the balance, which takes a
 * file descriptor until CloseCpuBalance. That call returns elapsed_ns, as does any call that cannot read schedstat.
 */
extern int64_t WeighSample(CpuBalance *balance, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting);

/* Returns the time that is held for later samples. It can be negative, because schedstat lags. */
extern int64_t HeldTime(const CpuBalance *balance);
extern void CloseCpuBalance(CpuBalance *balance);

/*
 * loop.c: the sampler's thread, which samples either one backend or all of them. The process that runs the thread is
 * its host: a backend (thread.c) or the background worker (worker.c).
 */

/* A backend, as the sampler knows it. The host fills in the three pointers, and zeroes the rest. */
typedef struct Target
{
	Position *position;
	Mailbox *mailbox;
	const uint32 *wait_event;

	uint32 request;		   /* the value of Mailbox.request that was last seen */
	int64 request_seen_at; /* when that value was first seen, on the system clock */
	int64 sampled_at;	   /* the last round in which this backend was due, even if it wanted no sample */
	CpuBalance balance;
} Target;

/* The host fills in all but "thread", and keeps the struct unchanged while the thread runs. */
typedef struct Sampler
{
	Alarm *alarm;
	Target *targets;
	int target_count;
	bool is_in_backend;		/* the host is a backend, so the thread ends after a few idle seconds */
	bool may_ask_for_slice; /* the thread may ask Linux for a short time slice; from MayAskForShortSlice */
	pthread_t thread;
} Sampler;

/*
 * Opens the alarm and starts the thread. Returns 0 or an errno. After a successful start, StopSampler must be called
 * exactly once to join the thread, even if the thread has ended by itself.
 */
extern int StartSampler(Sampler *sampler);
extern void StopSampler(Sampler *sampler);

/* Starts a thread, for any purpose, with a small stack and all signals blocked. Returns 0 or an errno. */
extern int StartThreadWithoutSignals(pthread_t *thread, void *(*run)(void *), void *argument);

/* Wakes the sampler, so that it reads the requests again. Returns false if the sampler is not running. */
extern bool RingAlarm(Alarm *alarm);

/*
 * Returns the time between samples for a request that has been open for age_ns. Older requests are sampled less often.
 */
extern int64 SamplePeriod(Purpose purpose, int64 interval_ns, int64 age_ns);

/*
 * request.c: the backend's side of sampling, which asks for samples and collects them. The functions of that file that
 * deal with the position are declared in position.h.
 *
 * Only PrepareRequests and DescribeSampler can allocate from a memory context or raise an error, so the other functions
 * are safe during error cleanup.
 */

/* What the sampler has put in the mailbox since the last collection. */
typedef struct SampleBatch
{
	uint32 sample_count; /* the number of samples taken */
	int64 uncovered_ns;	 /* the most recent time, which no sample accounts for yet */
	bool has_missed;	 /* this request's samples leave out some time in which the backend ran */
	bool has_ended;		 /* the sampler has stopped, so no more samples will come */
	const char *problem; /* why times must not be estimated from the samples, or NULL */
	int count;			 /* the number of entries in samples[] */
	Sample samples[MAILBOX_SAMPLES];
} SampleBatch;

/* A process's CPU time (cpu_ns), and when it was read on the system clock (read_ns). */
typedef struct CpuReading
{
	int64 cpu_ns; /* 0 if there is no reading */
	int64 read_ns;
} CpuReading;

/* Sets up this backend's mailbox. Call it once, after SharePosition. */
extern void PrepareRequests(void);

/*
 * Begins a request. If one is already open, only raises its purpose to "purpose" if that is higher. Returns NULL, or
 * the reason why no sample will come.
 */
extern const char *AskForSamples(Purpose purpose, int64 interval_ns);
extern void StopAskingForSamples(void);

/*
 * Call these two only while a request is open. SamplesAreWaiting is also true if the sampler has stopped, so that the
 * caller goes on to CollectSamples and finds batch->has_ended set.
 */
extern bool SamplesAreWaiting(void);
extern void CollectSamples(SampleBatch *batch);

/*
 * Return the CPU time of a mailbox's backend. GetSamplersCpuReading returns the reading that the sampler took at the
 * second sample of the open request, if it has got that far. TakeCpuReading reads the clock now, by a system call.
 */
extern CpuReading GetSamplersCpuReading(const Mailbox *mailbox);
extern CpuReading TakeCpuReading(const Mailbox *mailbox);

/* Returns this backend's mailbox, whether that is shared or private. */
extern const Mailbox *GetMyMailbox(void);

/*
 * Returns why this backend can get no samples, or NULL if no reason is known. It does not try to start a thread, but
 * goes by the last attempt.
 */
extern const char *WhyNoSampler(void);

/* Returns a description of which sampler is in use, for pg_tsc_status(). */
extern const char *DescribeSampler(void);

/*
 * thread.c: a sampler thread inside this backend, for when there is no background worker.
 */

/* Starts the thread, after stopping any earlier one. Returns NULL, or why it could not start. Raises no error. */
extern const char *StartOwnSampler(Mailbox *mailbox, Alarm *alarm);
extern void StopOwnSampler(void);

/*
 * worker.c: the background worker, which samples all backends of a server that preloads the library.
 */

/* The worker's state in shared memory. */
typedef struct WorkerState
{
	Alarm alarm;
	pid_t pid;
	int64 stopped_ns; /* when a worker last stopped, on COARSE_CLOCK; 0 if none has stopped yet */
} WorkerState;

/*
 * Periodic work for the worker's main thread. It returns the milliseconds until it is due again, but may be called
 * sooner than that.
 */
typedef long (*WorkerTask)(void);

/* Registers the worker, and requests the mailboxes. For _PG_init, while preloading. other_work may be NULL. */
extern void RegisterSamplerWorker(WorkerTask other_work);

/*
 * Both return NULL if the library was not preloaded. GetMySharedMailbox also does in a process that has no element in
 * the shared arrays; see GetMySharedElement.
 */
extern WorkerState *GetWorkerState(void);
extern Mailbox *GetMySharedMailbox(void);

/* Returns the mailbox of the PGPROC with this index. The library must have been preloaded. */
extern Mailbox *GetSharedMailbox(int number);

/*
 * Given that the worker is not running, is it probably starting or about to be restarted? The library must have been
 * preloaded.
 */
extern bool WorkerMayReturnSoon(void);

/*
 * blockers.c: which process blocks a backend that waits for a heavyweight lock. The worker finds out, because the
 * waiting backend is asleep. In these functions, "number" is the index of the waiter's PGPROC.
 */

/* What a process waits for, and who is in its way. */
typedef struct LockWait
{
	/*
	 * A process that holds the lock in a conflicting mode, or else one that is queued for such a mode ahead of the
	 * waiter. A parallel worker is represented by its leader. This can also be a standby's startup process, or the
	 * dummy PGPROC of a prepared transaction.
	 */
	PGPROC *blocker;
	LOCKTAG tag;
	LOCKMODE mode; /* the strongest of the blocker's modes that is in the waiter's way */
} LockWait;

/*
 * FindLockWait returns the wait of any process as it is now. The result is zeroed if the process is not waiting, or if
 * its lock cannot be read at once. IsStillBlocked says whether the last result for that process still holds, so call it
 * after reading anything else about the blocker. Both are only for the worker's main thread.
 */
extern LockWait FindLockWait(PGPROC *waiter);
extern bool IsStillBlocked(PGPROC *waiter);

static inline bool
IsPreparedTransaction(const PGPROC *process)
{
	return NumberOfProcess(process) >= (int) ProcGlobal->allProcCount;
}

/* In a mailbox, a blocker is a pid, or NO_BLOCKER if it is unknown, or PREPARED_BLOCKER for a prepared transaction. */
#define NO_BLOCKER 0
#define PREPARED_BLOCKER (-1)

/*
 * Puts the blockers of long waits into the waiters' mailboxes, and returns the milliseconds within which it must be
 * called again. Only for the worker's main thread.
 */
extern long UpdateBlockers(void);

/* Returns when the process began to wait for a heavyweight lock, or 0 if it is not waiting for one. */
extern TimestampTz FindWaitStart(PGPROC *process);

/*
 * Return the last blocker in a process's last long lock wait, or NO_BLOCKER if that wait began before "since". They
 * raise no error.
 */
extern int32 FindBlocker(int number, TimestampTz since);
extern int32 FindMyBlocker(TimestampTz since);

/*
 * waits.c: the names and types of wait events.
 */

/* The part of a wait event that holds its class, such as PG_WAIT_LOCK. */
#define WAIT_CLASS_MASK 0xFF000000

static inline bool
IsLockWait(uint32 event)
{
	return (event & WAIT_CLASS_MASK) == PG_WAIT_LOCK;
}

/* A made-up event for a lock wait that no sample saw, so that the kind of lock is unknown. */
#define SOME_LOCK_WAIT (PG_WAIT_LOCK | 0xFFFF)

/* Returns a palloc'd "Type:Event", with the names that pg_stat_activity uses. SOME_LOCK_WAIT is just "Lock". */
extern char *WaitName(uint32 event);

/*
 * Returns a made-up event that WaitName turns back into "name", in this process only. The history stores waits by name,
 * and needs events in order to build a profile's rows.
 */
extern uint32 InternWaitName(const char *name);

/* Returns a blocker's pid as text, or "a prepared transaction". */
extern const char *BlockerName(int32 blocker);

/* The few types of wait that charts, flame graphs and counters tell apart. */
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

/* Returns the type of a name from WaitName. Returns TYPE_RUNNING for any text that is not the name of a wait. */
extern WaitType FindWaitType(const char *name);

#endif
