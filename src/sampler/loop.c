/*
 * loop.c
 *	  The sampler's thread, which samples each backend as often as that backend has asked.
 *
 * The thread works in rounds. In each round it visits its targets (one backend, or all of them), and for each that is
 * due it reads the position (the profile row and plan node that the backend is in) and the wait event. It adds the
 * sample to the backend's mailbox, and "trips the guards": it overwrites two words of the position that the backend
 * tests at each call of a node, so that the backend notices. Then it sleeps on its Alarm, which a backend "rings" to
 * wake it early. The pauses are randomized, so that samples do not fall into step with a workload that repeats.
 *
 * PostgreSQL is not thread-safe, so the thread calls none of its functions, allocates nothing, and has all signals
 * blocked. The functions from StartThreadWithoutSignals on are called by other threads.
 */
#include "postgres.h"

#include <signal.h>

#include "sampler/sampler.h"

#define STACK_BYTES (256 * 1024)

/*
 * The period between samples starts at one interval (pg_tsc_instr.sample_interval). It grows by another interval for
 * each second that the backend's request for samples has been open, up to this many.
 */
#define MAX_PERIOD_INTERVALS 10

/*
 * For PURPOSE_EXPLAIN, the period is the request's age divided by EXPLAIN_SAMPLES, so that even a short statement gets
 * many samples. The period is never under interval / EXPLAIN_SAMPLES_PER_INTERVAL. It is never over one interval or the
 * normal period / EXPLAIN_PERIOD_DIVISOR, whichever is longer.
 */
#define EXPLAIN_SAMPLES 400
#define EXPLAIN_SAMPLES_PER_INTERVAL 8
#define EXPLAIN_PERIOD_DIVISOR 3

/* The thread keeps its pace for this long after a request ends, so that the next short statement need not wake it. */
#define LINGER_NS ONE_SECOND

/*
 * When no backend wants samples, the thread sleeps for this long. A backend's own thread then exits, unless it was
 * woken.
 */
#define IDLE_NS (2 * ONE_SECOND)

/* A sample counts as late if the one before is more than this many periods ago, plus a margin for the scheduler. */
#define LATE_PERIODS 10
#define LATE_MARGIN_NS (10 * ONE_MILLISECOND)

/*
 * After a round that sampled several backends, the pause averages at least this many times the work of a round. That
 * limits the thread to about 4% of a core, however many backends there are.
 */
#define PAUSE_TO_WORK_RATIO 25

typedef struct Round
{
	int64 now;		  /* when the round began, on the system clock */
	int64 period_ns;  /* the period that the previous round announced */
	int sample_count; /* samples taken in this round */
	bool is_delayed;  /* see IsDelayed */
	bool was_rung;	  /* a backend woke the thread; samples taken now would favour the start of its statement */
} Round;

int64
SamplePeriod(Purpose purpose, int64 interval_ns, int64 age_ns)
{
	int64 period = interval_ns * Min(1 + age_ns / ONE_SECOND, MAX_PERIOD_INTERVALS);

	if (purpose == PURPOSE_LOG)
		return period;
	return Max(interval_ns / EXPLAIN_SAMPLES_PER_INTERVAL,
		Min(age_ns / EXPLAIN_SAMPLES, Max(interval_ns, period / EXPLAIN_PERIOD_DIVISOR)));
}

/*
 * Adds a sample to the mailbox entry with the same row, node and wait event, or else to a vacant entry. If the mailbox
 * is full, the sample is dropped, though the caller still counts it in sample_count.
 */
static void
AddSample(Mailbox *mailbox, const Sample *seen)
{
	Sample *vacant = NULL;

	for (Sample *sample = mailbox->samples; sample < mailbox->samples + MAILBOX_SAMPLES; sample++)
	{
		if (sample->row == seen->row && sample->node == seen->node && sample->wait_event == seen->wait_event)
		{
			FETCH_ADD(sample->ns, seen->ns);
			return;
		}
		if (vacant == NULL && LOAD_ACQUIRE(sample->ns) == 0)
			vacant = sample;
	}
	if (vacant == NULL)
		return;
	STORE(vacant->row, seen->row);
	STORE(vacant->node, seen->node);
	STORE(vacant->wait_event, seen->wait_event);
	STORE_RELEASE(vacant->ns, seen->ns);
}

/*
 * Reads a backend's position and wait event. The backend keeps running meanwhile, so the wait event is read before and
 * after the position, and is reported only if both reads agree.
 */
static Sample
ReadBackend(const Target *target)
{
	Sample seen = {.wait_event = LOAD_ACQUIRE(*target->wait_event)};

	seen.row = LOAD(target->position->row);
	seen.node = ReadNode(target->position);
	ReadBarrier();
	if (seen.wait_event != LOAD(*target->wait_event))
		seen.wait_event = 0;
	return seen;
}

/*
 * Reads the backend's CPU time into its mailbox, as a starting point for the statement's CPU time. That saves the
 * backend a system call at the start of every statement.
 */
static void
NoteCpuTime(const Target *target, int64 now)
{
	Mailbox *mailbox = target->mailbox;

	STORE(mailbox->cpu_ns, ReadCpuClock(LOAD(mailbox->cpu_clock)));
	STORE(mailbox->cpu_read_ns, now);
	STORE_RELEASE(mailbox->cpu_request, target->request);
}

/*
 * Samples one backend, and trips its guards so that it collects the sample. The first sample of a request stands for
 * one period. A later one stands for the time since the sample before, as corrected by fairness.c.
 */
static void
TakeSample(Target *target, Round *round, int64 period_ns)
{
	Mailbox *mailbox = target->mailbox;
	bool is_first = target->request_seen_at > target->sampled_at;
	Sample seen = ReadBackend(target);

	seen.ns = is_first ? period_ns : round->now - target->sampled_at;
	if (seen.ns > LATE_PERIODS * period_ns + LATE_MARGIN_NS)
	{
		STORE(mailbox->late_ns, mailbox->late_ns + seen.ns);
		STORE(mailbox->late_samples, mailbox->late_samples + 1);
	}

	if (is_first || !round->is_delayed)
		CloseCpuBalance(&target->balance);
	else
		seen.ns = WeighSample(&target->balance, LOAD(mailbox->pid), seen.ns, period_ns, seen.wait_event != 0);

	AddSample(mailbox, &seen);
	STORE(mailbox->covered_ns, round->now - Max(HeldTime(&target->balance), 0));
	STORE(mailbox->misses, mailbox->misses + (target->balance.missed_ns > 0));
	STORE_RELEASE(mailbox->sample_count, mailbox->sample_count + 1);
	WriteBarrier();
	TripGuards(target->position);

	if (!is_first && mailbox->cpu_request != target->request)
		NoteCpuTime(target, round->now);
	round->sample_count++;
}

/*
 * Returns the period that a backend wants now, or NO_PERIOD if it wants none or uses another sampler. Also notes in the
 * target when a request has begun or ended.
 */
static int64
FindPeriod(const Sampler *sampler, Target *target, int64 now)
{
	const Mailbox *mailbox = target->mailbox;
	uint32 request = LOAD_ACQUIRE(mailbox->request);

	if (request != target->request)
	{
		target->request = request;
		target->request_seen_at = now;
	}
	if (request == 0 || LOAD(mailbox->has_thread) != sampler->is_in_backend)
		return NO_PERIOD;
	if (request % 2 == 0)
		return now - target->request_seen_at < LINGER_NS ? LOAD(mailbox->interval_ns) : NO_PERIOD;
	return SamplePeriod(LOAD(mailbox->purpose), LOAD(mailbox->interval_ns), now - target->request_seen_at);
}

/*
 * Samples the backends that are due, and returns the shortest period that any backend wants. A backend is due if its
 * period will be over within half a round.
 */
static int64
VisitTargets(const Sampler *sampler, Round *round)
{
	int64 shortest = NO_PERIOD;

	for (Target *target = sampler->targets; target < sampler->targets + sampler->target_count; target++)
	{
		int64 period = FindPeriod(sampler, target, round->now);

		shortest = Min(shortest, period);
		if (period == NO_PERIOD)
			CloseCpuBalance(&target->balance);
		else if (!round->was_rung && round->now - target->sampled_at >= period - Min(round->period_ns, period) / 2)
		{
			if (target->request % 2 != 0)
				TakeSample(target, round, period);
			target->sampled_at = round->now;
		}
	}
	return shortest;
}

/*
 * Publishes the thread's new period, and returns the period to sleep for.
 *
 * A backend rings the alarm only if the published period is too long for it, so a request could be missed just as the
 * period grows. To prevent that, AskForSamples stores its request and then reads the period, while we store the period
 * and then read the requests again, each with a full barrier in between. At least one side sees the other's store.
 */
static int64
AnnouncePeriod(const Sampler *sampler, const Round *round, int64 period)
{
	STORE(sampler->alarm->period_ns, period);
	if (period <= round->period_ns)
		return period;
	FullBarrier();
	for (int i = 0; i < sampler->target_count; i++)
	{
		/* The + 1 dates a new request after this round, so that TakeSample recognizes the request's first sample. */
		int64 wanted = FindPeriod(sampler, &sampler->targets[i], round->now + 1);

		period = Min(period, wanted);
	}
	return period;
}

/* Returns a random number in [0, limit]. This is Knuth's MMIX generator, whose high bits are the most random. */
static int64
RandomUpTo(int64 limit, uint64 *state)
{
	*state = *state * UINT64CONST(6364136223846793005) + UINT64CONST(1442695040888963407);
	return (int64) ((*state >> 24) % (uint64) (limit + 1));
}

/* Sleeps until "due", or until alarm->rings no longer equals "rings". Returns true in the second case. */
static bool
SleepUntil(Alarm *alarm, uint32 rings, int64 due)
{
	int64 left;

	while (LOAD(alarm->rings) == rings && (left = due - ReadSystemClock()) > 0)
		SleepOnWord(&alarm->rings, rings, left);
	return LOAD(alarm->rings) != rings;
}

/* Runs rounds until the alarm is closed. */
static void
RunRounds(const Sampler *sampler, SchedulingDelay *delay)
{
	Alarm *alarm = sampler->alarm;
	Round round = {.period_ns = NO_PERIOD};
	int64 due = ReadSystemClock();
	uint64 random_state = (uint64) due;
	int64 mean_work_ns = 0;
	bool was_rung = true;
	uint32 rings;

	while ((rings = LOAD_ACQUIRE(alarm->rings)) & ALARM_OPEN)
	{
		int64 pause;

		round = (Round){ReadSystemClock(), round.period_ns, 0, IsDelayed(delay), was_rung};
		round.period_ns = AnnouncePeriod(sampler, &round, VisitTargets(sampler, &round));
		if (round.period_ns == NO_PERIOD)
		{
			/*
			 * The published period is NO_PERIOD, so any new request rings the alarm. A backend's own thread closes the
			 * alarm, and so exits, only if nobody has rung. A later RingAlarm then fails, and the backend starts a new
			 * thread.
			 */
			was_rung = SleepUntil(alarm, rings, round.now + IDLE_NS);
			if (!was_rung && sampler->is_in_backend)
				COMPARE_EXCHANGE(alarm->rings, rings, 0);
			continue;
		}

		/* A round in which the thread was preempted must not inflate the mean, so each round's share is capped. */
		mean_work_ns += (Min(ReadSystemClock() - round.now, 2 * mean_work_ns + ONE_MICROSECOND) - mean_work_ns) / 8;
		UpdateSchedulingDelay(delay);
		pause = Max(round.period_ns, round.sample_count > 1 ? PAUSE_TO_WORK_RATIO * mean_work_ns : 0);

		/* Vary the pause by 25% either way. After a ring, let the first sample fall anywhere within one period. */
		pause = was_rung ? RandomUpTo(pause, &random_state) : pause * 3 / 4 + RandomUpTo(pause / 2, &random_state);

		/*
		 * Count the pause from when this round was due, so that late wake-ups do not lower the mean rate. If the round
		 * was early or very late, count from when it began instead.
		 */
		due = (due <= round.now && round.now - due < pause / 2 ? due : round.now) + pause;
		was_rung = SleepUntil(alarm, rings, due);
	}
}

/* The thread's main function. */
static void *
RunSampler(void *argument)
{
	const Sampler *sampler = argument;
	SchedulingDelay delay = {.descriptor = OpenSchedStat(0)};

	if (sampler->may_ask_for_slice)
		AskForShortSlice();
	RunRounds(sampler, &delay);

	/*
	 * Trip the guards of every backend that still wants samples. It may have stopped reading the clock for busy nodes
	 * and rely on samples for their times, so it must find out that no more will come.
	 */
	STORE(sampler->alarm->period_ns, NO_PERIOD);
	FullBarrier();
	for (Target *target = sampler->targets; target < sampler->targets + sampler->target_count; target++)
	{
		CloseCpuBalance(&target->balance);
		if (LOAD(target->mailbox->request) % 2 != 0)
			TripGuards(target->position);
	}
	if (delay.descriptor >= 0)
		close(delay.descriptor);
	return NULL;
}

int
StartThreadWithoutSignals(pthread_t *thread, void *(*run)(void *), void *argument)
{
	pthread_attr_t attributes;
	sigset_t all;
	sigset_t before;
	int error;

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(thread, &attributes, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	return error;
}

int
StartSampler(Sampler *sampler)
{
	int error;

	STORE(sampler->alarm->period_ns, NO_PERIOD);
	(void) EXCHANGE(sampler->alarm->rings, ALARM_OPEN);
	error = StartThreadWithoutSignals(&sampler->thread, RunSampler, sampler);
	if (error != 0)
		STORE(sampler->alarm->rings, 0);
	return error;
}

void
StopSampler(Sampler *sampler)
{
	(void) EXCHANGE(sampler->alarm->rings, 0);
	WakeSleeperOnWord(&sampler->alarm->rings);
	pthread_join(sampler->thread, NULL);
}

bool
RingAlarm(Alarm *alarm)
{
	if (!(FETCH_ADD(alarm->rings, ALARM_RING) & ALARM_OPEN))
		return false;
	WakeSleeperOnWord(&alarm->rings);
	return true;
}
