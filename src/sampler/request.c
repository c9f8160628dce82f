/*
 * request.c
 *	  Gives this backend its position: in shared memory if there is any, and else its own.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "sampler/position.h"
#include "sampler/sampler.h"
#include "shmem.h"

static SharedArray positions = {"pg_tsc_instr positions", 0, sizeof(Position)};
static Position private_position pg_attribute_aligned(64) = {.row = NO_ROW, .node = NO_NODE};

Position *my_position = &private_position;

void
RequestPositions(void)
{
	RequestSharedArray(&positions);
}

/* Runs before the PGPROC, and with it the position, can go to another process. */
static void
LeaveSharedPosition(int code, Datum argument)
{
	my_position = &private_position;
}

/* Call it once, outside any frame. */
void
SharePosition(void)
{
	Position *shared = GetMySharedElement(&positions);

	if (shared == NULL)
		return;
	on_shmem_exit(LeaveSharedPosition, 0);
	memcpy(shared, &private_position, offsetof(Position, published_instrs));
	my_position = shared;
}

Position *
GetSharedPosition(int number)
{
	return GetSharedElement(&positions, number);
}

/*
 * Asks the worker if there is one, and else a thread.
 */

#define WORKER_IS_ABSENT "the sampler's background worker is not running"

/* One late look may be a pause of the whole machine, during which nothing moved. */
#define MIN_LATE_SAMPLES 3

static Mailbox private_mailbox;
static Mailbox *mailbox = &private_mailbox;
static Alarm thread_alarm = {.period_ns = NO_PERIOD};
static Alarm *alarm_in_use = &thread_alarm;
static const char *problem;

/* What the mailbox held at the start of the open request, or at the last collection. */
static struct
{
	uint32 sample_count;
	uint32 late_samples;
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
TakeSamples(SampleBatch *batch)
{
	batch->count = 0;
	for (Sample *sample = mailbox->samples; sample < mailbox->samples + MAILBOX_SAMPLES; sample++)
	{
		Sample *taken = &batch->samples[batch->count];

		if (LOAD_ACQUIRE(sample->ns) == 0)
			continue;
		*taken = (Sample){0, sample->row, sample->node, sample->wait_event};
		taken->ns = EXCHANGE(sample->ns, 0);
		seen.sampled_ns += taken->ns;
		batch->count++;
	}
}

/* A look can be on its way while a request ends. */
static pg_noinline void
DiscardSamples(void)
{
	SampleBatch stale;

	seen.sample_count = LOAD_ACQUIRE(mailbox->sample_count);
	TakeSamples(&stale);
}

const char *
AskForSamples(Purpose purpose, int64 interval_ns)
{
	if (mailbox->request % 2 == 0)
	{
		if (unlikely(LOAD(mailbox->sample_count) != seen.sample_count))
			DiscardSamples();
		seen.late_samples = LOAD(mailbox->late_samples);
		seen.misses = LOAD(mailbox->misses);
		seen.late_ns = LOAD(mailbox->late_ns);
		seen.sampled_ns = 0;
		STORE(mailbox->purpose, purpose);
		STORE(mailbox->interval_ns, interval_ns);
		STORE_RELEASE(mailbox->request, mailbox->request + 1);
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
	return LOAD(mailbox->sample_count) != seen.sample_count || !IsOpen(alarm_in_use);
}

void
CollectSamples(SampleBatch *batch)
{
	uint32 sample_count = LOAD_ACQUIRE(mailbox->sample_count);

	batch->sample_count = sample_count - seen.sample_count;
	batch->uncovered_ns = Max(ReadSystemClock() - LOAD(mailbox->covered_ns), 0);
	batch->has_missed = LOAD(mailbox->misses) != seen.misses;
	batch->has_ended = !IsOpen(alarm_in_use);
	batch->problem = NULL;
	seen.sample_count = sample_count;
	TakeSamples(batch);

	if (batch->has_ended)
		batch->problem = WORKER_IS_ABSENT;
	else if (batch->has_missed ||
		(LOAD(mailbox->late_samples) - seen.late_samples >= MIN_LATE_SAMPLES &&
			LOAD(mailbox->late_ns) - seen.late_ns > seen.sampled_ns / 2))
		batch->problem = "the samples came too late to be trusted";
}

const Mailbox *
GetMyMailbox(void)
{
	return mailbox;
}

CpuReading
GetSamplersCpuReading(const Mailbox *from)
{
	if (LOAD_ACQUIRE(from->cpu_request) != LOAD(from->request))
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
