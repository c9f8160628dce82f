/*
 * request.c
 *	  The backend's side of sampling: it sets up its position and its mailbox, asks for samples, and collects them.
 *
 * The position says which profile row and plan node the backend is in. The mailbox is where the backend asks for
 * samples and the sampler leaves them. Both are in shared memory if the library was preloaded, and are static variables
 * otherwise.
 *
 * A request lasts from AskForSamples to StopAskingForSamples. The background worker serves it if the worker is running,
 * and otherwise the backend starts a sampler thread of its own.
 */
#include "postgres.h"

#include "storage/ipc.h"

#include "sampler/sampler.h"

/*
 * The position.
 */

static SharedArray positions = {"pg_tsc_instr positions", 0, sizeof(Position)};
static Position private_position pg_attribute_aligned(64) = {.row = NO_ROW, .node = NO_NODE};

Position *my_position = &private_position;

void
RequestPositions(void)
{
	RequestSharedArray(&positions);
}

/*
 * An exit callback. Stops using the shared position before our PGPROC, and the position with it, goes to another
 * process.
 */
static void
LeaveSharedPosition(int code, Datum argument)
{
	my_position = &private_position;
}

void
SharePosition(void)
{
	Position *shared = GetMySharedElement(&positions);

	Assert(my_position == &private_position);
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
 * The mailbox and requests.
 */

#define WORKER_IS_ABSENT "the sampler's background worker is not running"

/*
 * Samples are distrusted if at least this many were late, and the late ones stand for over half the sampled time. A
 * single late sample may only mean that the whole machine was paused, and the backend with it.
 */
#define MIN_LATE_SAMPLES 3

static Mailbox private_mailbox;
static Mailbox *mailbox = &private_mailbox;
static Alarm thread_alarm = {.period_ns = NO_PERIOD}; /* wakes this backend's own sampler thread */
static Alarm *alarm_in_use = &thread_alarm;			  /* thread_alarm, or the worker's alarm */
static const char *problem;							  /* what AskForSamples last returned */

/* The mailbox's counters are never reset, so we compare them with these earlier values. */
static struct
{
	uint32 sample_count; /* at the last collection */
	uint32 late_samples; /* this and the next two: at the start of the open request */
	uint32 misses;
	int64 late_ns;
	int64 sampled_ns; /* the total of the samples collected during the open request */
} seen;

/* Is the sampler that sleeps on this alarm running? */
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

/*
 * An exit callback. Our own sampler thread reads the wait event in our PGPROC, so it must stop before the PGPROC is
 * released.
 */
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

	Assert(mailbox == &private_mailbox);
	if (proc_exit_inprogress)
		return;
	on_shmem_exit(LeaveMailbox, 0);
	mailbox = shared ? shared : &private_mailbox;
	STORE(mailbox->pid, MyProcPid);
	STORE(mailbox->has_thread, false);
	STORE(mailbox->cpu_clock, CpuClockOfProcess());
}

/*
 * Switches to the sampler that sleeps on this alarm. With a sampler thread in this process, the process's CPU clock
 * would include that thread's time, so the mailbox then names the main thread's clock instead.
 */
static void
UseAlarm(Alarm *alarm)
{
	if (alarm == alarm_in_use && mailbox->has_thread == (alarm == &thread_alarm))
		return;
	alarm_in_use = alarm;
	STORE(mailbox->has_thread, alarm == &thread_alarm);
	STORE(mailbox->cpu_clock, mailbox->has_thread ? CpuClockOfThread() : CpuClockOfProcess());
}

/*
 * Wakes the worker if it is running, and otherwise wakes or starts our own thread. No thread is started while the
 * worker is expected back soon. Returns NULL, or why no sample will come.
 */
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

/* Moves the mailbox's samples into the batch, leaving their entries vacant. */
static void
DrainMailbox(SampleBatch *batch)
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

/* Throws away samples of an earlier request. The sampler can deliver one just after its request has ended. */
static pg_noinline void
DiscardSamples(void)
{
	SampleBatch stale;

	seen.sample_count = LOAD_ACQUIRE(mailbox->sample_count);
	DrainMailbox(&stale);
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

	/*
	 * Wake the sampler if its period is too long for us, or if the worker can take over from our own thread. The
	 * barrier pairs with the one in AnnouncePeriod, which explains it.
	 */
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
	DrainMailbox(batch);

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
	return "a thread in each backend that needs samples, because\n" WORKER_IS_ABSENT ": see the server's log";
}
