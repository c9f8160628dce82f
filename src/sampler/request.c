/*
 * request.c
 *	  Asks the worker if there is one, and else a thread.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "sampler/loop.h"
#include "sampler/request.h"
#include "sampler/thread.h"
#include "sampler/worker.h"

#define WORKER_IS_ABSENT "the sampler's background worker is not running"

/* One late look may be a pause of the whole machine, during which nothing moved. */
#define MIN_LATE_LOOKS 3

static Mailbox private_mailbox;
static Mailbox *mailbox = &private_mailbox;
static Alarm thread_alarm = {.period_ns = NO_PERIOD};
static Alarm *alarm_in_use = &thread_alarm;
static const char *problem;

/* What the mailbox held at the start of the open request, or at the last collection. */
static struct
{
	uint32 looks;
	uint32 late_looks;
	uint32 misses;
	int64 late_ns;
	int64 sampled_ns; /* since the start */
} seen;

static bool
IsOpen(const Alarm *alarm)
{
	return (LOAD(alarm->rings) & ALARM_OPEN) != 0;
}

static bool
WorkerIsRunning(void)
{
	return mailbox != &private_mailbox && IsOpen(&GetWorkerState()->alarm);
}

/* The thread reads the PGPROC, so it must stop before that goes. */
static void
LeaveMailbox(int code, Datum argument)
{
	StopAskingForSamples();
	StopOwnSampler();
	mailbox = &private_mailbox;
	alarm_in_use = &thread_alarm;
}

void
PrepareRequests(void)
{
	Mailbox *shared = GetMySharedMailbox();

	if (proc_exit_inprogress)
		return;
	on_shmem_exit(LeaveMailbox, 0);
	mailbox = shared ? shared : &private_mailbox;
	STORE(mailbox->pid, MyProcPid);
	STORE(mailbox->cpu_clock, CpuClockOfProcess());
}

/* A process's clock would count the thread's time too. */
static void
UseAlarm(Alarm *alarm)
{
	if (alarm == alarm_in_use && mailbox->has_thread == (alarm == &thread_alarm))
		return;
	alarm_in_use = alarm;
	STORE(mailbox->has_thread, alarm == &thread_alarm);
	STORE(mailbox->cpu_clock, mailbox->has_thread ? CpuClockOfThread() : CpuClockOfProcess());
}

static pg_noinline const char *
WakeSampler(void)
{
	if (WorkerIsRunning())
	{
		StopOwnSampler();
		UseAlarm(&GetWorkerState()->alarm);
		return RingAlarm(alarm_in_use) ? NULL : WORKER_IS_ABSENT;
	}
	if (proc_exit_inprogress)
		return "the process is exiting";
	if (mailbox != &private_mailbox && WorkerMayReturnSoon())
		return WORKER_IS_ABSENT;
	UseAlarm(&thread_alarm);
	return RingAlarm(&thread_alarm) ? NULL : StartOwnSampler(mailbox, &thread_alarm);
}

static void
TakeSamples(Collection *collection)
{
	collection->count = 0;
	for (Sample *sample = mailbox->samples; sample < mailbox->samples + MAX_SAMPLES; sample++)
	{
		Sample *taken = &collection->samples[collection->count];

		if (__atomic_load_n(&sample->ns, __ATOMIC_ACQUIRE) == 0)
			continue;
		*taken = (Sample){0, sample->row, sample->node, sample->wait_event};
		taken->ns = __atomic_exchange_n(&sample->ns, 0, __ATOMIC_RELEASE);
		seen.sampled_ns += taken->ns;
		collection->count++;
	}
}

/* A look can be on its way while a request ends. */
static pg_noinline void
DiscardSamples(void)
{
	Collection stale;

	seen.looks = __atomic_load_n(&mailbox->looks, __ATOMIC_ACQUIRE);
	TakeSamples(&stale);
}

const char *
AskForSamples(Purpose purpose, int64 interval_ns)
{
	if (mailbox->request % 2 == 0)
	{
		if (unlikely(LOAD(mailbox->looks) != seen.looks))
			DiscardSamples();
		seen.late_looks = LOAD(mailbox->late_looks);
		seen.misses = LOAD(mailbox->misses);
		seen.late_ns = LOAD(mailbox->late_ns);
		seen.sampled_ns = 0;
		STORE(mailbox->purpose, purpose);
		STORE(mailbox->interval_ns, interval_ns);
		__atomic_store_n(&mailbox->request, mailbox->request + 1, __ATOMIC_RELEASE);
	}
	else if (purpose > mailbox->purpose)
		STORE(mailbox->purpose, purpose);
	else
		return problem;

	/* See AnnouncePeriod. */
	FullBarrier();
	if (unlikely(SamplePeriod(purpose, mailbox->interval_ns, 0) < LOAD(alarm_in_use->period_ns) ||
			(alarm_in_use == &thread_alarm && WorkerIsRunning())))
		return problem = WakeSampler();
	return problem = NULL;
}

void
StopAskingForSamples(void)
{
	STORE(mailbox->request, mailbox->request + mailbox->request % 2);
}

bool
SamplesAreWaiting(void)
{
	return LOAD(mailbox->looks) != seen.looks || !IsOpen(alarm_in_use);
}

void
CollectSamples(Collection *collection)
{
	uint32 looks = __atomic_load_n(&mailbox->looks, __ATOMIC_ACQUIRE);

	collection->looks = looks - seen.looks;
	collection->uncovered_ns = Max(ReadSystemClock() - LOAD(mailbox->covered_ns), 0);
	collection->has_missed = LOAD(mailbox->misses) != seen.misses;
	collection->has_ended = !IsOpen(alarm_in_use);
	collection->problem = NULL;
	seen.looks = looks;
	TakeSamples(collection);

	if (collection->has_ended)
		collection->problem = WORKER_IS_ABSENT;
	else if (collection->has_missed ||
		(LOAD(mailbox->late_looks) - seen.late_looks >= MIN_LATE_LOOKS &&
			LOAD(mailbox->late_ns) - seen.late_ns > seen.sampled_ns / 2))
		collection->problem = "the samples came too late to be trusted";
}

const Mailbox *
GetMyMailbox(void)
{
	return mailbox;
}

CpuReading
GetSamplersCpuReading(const Mailbox *from)
{
	if (__atomic_load_n(&from->cpu_request, __ATOMIC_ACQUIRE) != LOAD(from->request))
		return (CpuReading){0, 0};
	return (CpuReading){LOAD(from->cpu_ns), LOAD(from->cpu_read_ns)};
}

CpuReading
TakeCpuReading(const Mailbox *from)
{
	return (CpuReading){ReadCpuClock(LOAD(from->cpu_clock)), ReadSystemClock()};
}

/* Goes by the last attempt to start a thread, and makes none. */
const char *
WhyNoSampler(void)
{
	const WorkerState *worker = GetWorkerState();

	if (worker && IsOpen(&worker->alarm))
		return NULL;
	if (worker && WorkerMayReturnSoon())
		return WORKER_IS_ABSENT;
	return problem && strcmp(problem, WORKER_IS_ABSENT) != 0 ? problem : NULL;
}

const char *
DescribeSampler(void)
{
	const WorkerState *worker = GetWorkerState();
	const char *reason = WhyNoSampler();

	if (reason)
		return psprintf("none: %s", reason);
	if (worker == NULL)
		return "a thread in each backend that needs samples";
	if (IsOpen(&worker->alarm))
		return psprintf("the background worker with pid %d", (int) LOAD(worker->pid));
	return "a thread in each backend that needs samples, because\n" WORKER_IS_ABSENT ": see max_worker_processes";
}
