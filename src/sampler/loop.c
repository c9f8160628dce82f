/*
 * loop.c
 *	  Looks at backends, on a jittered clock of its own, as often as each has asked.
 *
 * The thread calls nothing of PostgreSQL's, allocates nothing, and takes no signal.
 */
#include "postgres.h"

#include <signal.h>

#include "sampler/sampler.h"

#define STACK_BYTES (256 * 1024)

/* The period grows by an interval with each second of a statement's age, up to this many. */
#define MAX_STRETCH 10

/* For EXPLAIN: this many looks however young the statement, within a limit on the rate. */
#define EXPLAIN_SAMPLES 400
#define EXPLAIN_SAMPLES_PER_INTERVAL 8
#define EXPLAIN_STRETCH_DIVISOR 3

/* The loop keeps its pace for this long after a request, so that the next short statement need not wake it. */
#define LINGER_NS ONE_SECOND
#define IDLE_NS (2 * ONE_SECOND)

/* A look is late after this many periods, and a margin for the scheduler. */
#define LATE_PERIODS 10
#define LATE_MARGIN_NS (10 * ONE_MILLISECOND)

/* With many backends, rounds come more rarely, so as to take at most one such part of a core. */
#define CORE_PARTS 25

typedef struct Round
{
	int64 now;
	int64 period_ns; /* of the rounds before it */
	int sample_count;
	bool is_delayed;
	bool was_rung; /* so its time is a statement's choice, and not fit for a look */
} Round;

int64
SamplePeriod(Purpose purpose, int64 interval_ns, int64 age_ns)
{
	int64 period = interval_ns * Min(1 + age_ns / ONE_SECOND, MAX_STRETCH);

	if (purpose == PURPOSE_LOG)
		return period;
	return Max(interval_ns / EXPLAIN_SAMPLES_PER_INTERVAL,
		Min(age_ns / EXPLAIN_SAMPLES, Max(interval_ns, period / EXPLAIN_STRETCH_DIVISOR)));
}

/* With no room, the look is counted but not described. */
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

/* A wait belongs to a position only if it is the same before and after that was read. */
static Sample
ReadBackend(const Target *target)
{
	Sample seen = {.wait_event = LOAD_ACQUIRE(*target->wait_event)};

	seen.row = LOAD(target->position->row);
	seen.node = ReadNode(target->position, seen.row);
	ReadBarrier();
	if (seen.wait_event != LOAD(*target->wait_event))
		seen.wait_event = 0;
	return seen;
}

/* Saves the backend a system call at the start of every statement. */
static void
NoteCpuTime(const Target *target, int64 now)
{
	Mailbox *mailbox = target->mailbox;

	STORE(mailbox->cpu_ns, ReadCpuClock(LOAD(mailbox->cpu_clock)));
	STORE(mailbox->cpu_read_ns, now);
	STORE_RELEASE(mailbox->cpu_request, target->request);
}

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

/* Returns the period that a backend wants now, or NO_PERIOD. */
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

/* Looks at the backends that are due, and returns the shortest period that any wants. */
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

/* A backend asks, and then reads the period. We slow down, and then read the requests. So one sees the other. */
static int64
AnnouncePeriod(const Sampler *sampler, const Round *round, int64 period)
{
	STORE(sampler->alarm->period_ns, period);
	if (period <= round->period_ns)
		return period;
	FullBarrier();
	for (int i = 0; i < sampler->target_count; i++)
	{
		int64 wanted = FindPeriod(sampler, &sampler->targets[i], round->now + 1);

		period = Min(period, wanted);
	}
	return period;
}

/* Knuth's MMIX generator, whose high bits are the good ones. */
static int64
RandomUpTo(int64 limit, uint64 *state)
{
	*state = *state * UINT64CONST(6364136223846793005) + UINT64CONST(1442695040888963407);
	return (int64) ((*state >> 24) % (uint64) (limit + 1));
}

/* Returns whether the alarm rang. */
static bool
SleepUntil(Alarm *alarm, uint32 rings, int64 due)
{
	int64 left;

	while (LOAD(alarm->rings) == rings && (left = due - ReadSystemClock()) > 0)
		SleepOnWord(&alarm->rings, rings, left);
	return LOAD(alarm->rings) != rings;
}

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
			/* Whoever asks from now on rings, and so finds out if we have gone. */
			was_rung = SleepUntil(alarm, rings, round.now + IDLE_NS);
			if (!was_rung && sampler->is_in_backend)
				COMPARE_EXCHANGE(alarm->rings, rings, 0);
			continue;
		}

		/* Time off the CPU must not pass for work, so one round cannot count for much. */
		mean_work_ns += (Min(ReadSystemClock() - round.now, 2 * mean_work_ns + ONE_MICROSECOND) - mean_work_ns) / 8;
		NoteRound(delay);
		pause = Max(round.period_ns, round.sample_count > 1 ? CORE_PARTS * mean_work_ns : 0);
		pause = was_rung ? RandomUpTo(pause, &random_state) : pause * 3 / 4 + RandomUpTo(pause / 2, &random_state);
		due = (due <= round.now && round.now - due < pause / 2 ? due : round.now) + pause;
		was_rung = SleepUntil(alarm, rings, due);
	}
}

static void *
RunSampler(void *argument)
{
	const Sampler *sampler = argument;
	SchedulingDelay delay = {.descriptor = OpenSchedStat(0)};

	if (sampler->has_short_slice)
		AskForShortSlice();
	RunRounds(sampler, &delay);

	/* A backend with hot nodes has to find out. */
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
StartQuietThread(pthread_t *thread, void *(*run)(void *), void *argument)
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
	error = StartQuietThread(&sampler->thread, RunSampler, sampler);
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
