/*
 * worker.c
 *	  The history worker's main loop: samples all backends in rounds, answers readers' requests, and saves the store.
 *
 * RunHistoryWorker is called again and again by the main thread of the sampler's background worker. A round takes one
 * sample of every backend and adds it to the store's last step, which has the totals of the present ten seconds; see
 * worker.h and store.h. The time between rounds is random, so that they cannot fall into step with a periodic workload.
 *
 * The time of day decides only which step a sample goes to. All durations come from the monotonic clock.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "utils/timestamp.h"

#include "clock/clock.h"
#include "history/file.h"
#include "history/worker.h"

/*
 * If rounds are costly, they are spaced out so that they take about 1/30 of a core at most, or 1/800 while the server
 * is idle. That is apart from fixed_work_ns. PlanNextRound limits how far apart they get.
 */
#define BUSY_CORE_PARTS 30
#define IDLE_CORE_PARTS 800

/*
 * A sample stands for at most this long. If a round comes later, the rest of the gap is not counted in Step.covered_us
 * or in any entry.
 */
#define LONGEST_SAMPLE_NS (2 * ONE_SECOND)

/* A reader's request is never put off for longer than this. */
#define MAX_ANSWER_DELAY_NS (ONE_SECOND / 4)

#define KNOWN_EVENTS 256

int history_interval_ms = 10;

/* The worker's schedule. The first three are times from ReadSystemClock. */
static int64 sampled_ns;   /* the start of the last round; 0 until StartHistoryWorker has run */
static int64 due_ns;	   /* when the next round is due */
static int64 alarm_ns;	   /* when the worker expects to wake: due_ns, rounded to a timeout in milliseconds */
static int64 mean_work_ns; /* a moving average of how long a round takes */

/*
 * How long this round has spent on work that fewer rounds would not lessen, and that is therefore left out of
 * mean_work_ns: ending a step, and TakeUrgentCounts, which grows with the backends' new statements.
 */
static int64 fixed_work_ns;

/*
 * A direct-mapped cache from wait_event_info to the index in Store.waits, which saves EnsureWait's search by name. An
 * unused element has the event 0, which is never looked up.
 */
static struct
{
	uint32 event;
	uint32 wait;
} known_events[KNOWN_EVENTS];

uint32
FindWait(uint32 event)
{
	uint32 at = MixKey(event, 0) % KNOWN_EVENTS;

	if (event != 0 && known_events[at].event != event)
	{
		known_events[at].wait = EnsureWait(GetSharedStore(), WaitName(event));
		known_events[at].event = event;
	}
	return event == 0 ? RUNNING : known_events[at].wait;
}

/* Brings the store up to date with what the backends have counted and identified. */
static void
CatchUpWithBackends(void)
{
	for (int number = 0; number < SharedElementCount(); number++)
	{
		MakeRoom();
		SettleHeldSamples(number);
		TakeAllCounts(number);
	}
	TakeLosses();
}

/*
 * Begins a new step, unless the last one is for the current bucket of ten seconds. With takes_counts, the backends'
 * counts of calls are first added to the step that ends.
 */
static void
BeginStepIfDue(bool takes_counts)
{
	int32 bucket = (int32) (FloorToMultiple(GetCurrentTimestamp(), BUCKET_US) / BUCKET_US);
	const Step *last = GetLastStep(GetSharedStore());

	if (last && last->start == bucket && last->buckets == 1)
		return;
	if (last && takes_counts)
		CatchUpWithBackends();
	CloseLastStep();
	AppendStep(GetSharedStore(), (Step){.start = bucket, .buckets = 1});
}

void
AddSampleToStore(uint32 node, uint32 event, int64 us, Sender sender, int held_by)
{
	Store *store = GetSharedStore();
	uint32 root = FindRootNode(store, node);
	uint32 wait = FindWait(event);

	AddEntry(store, (Entry){node, SECTION_TIMES, wait, us, .held_by = held_by + 1});
	AddEntry(store, (Entry){root, SECTION_SENDERS, wait, us, sender, held_by + 1});
	AddToCounter(&EnsureDatabaseCounters(store->nodes[root].database)->us[FindWaitType(store->waits[wait].text)], us);

	/* A held sample of a text without a query id may turn out to be another statement's. held.c counts it then. */
	if (held_by == NOT_HELD || store->nodes[root].query_id != 0)
		AddToStatementCounters(&store->nodes[root], us);
}

/*
 * Samples one PGPROC, and adds the sample and any urgent counts to the store. Returns whether its backend was at work.
 * "now" is when the round began.
 */
static bool
VisitBackend(int number, bool is_on, int64 elapsed_ns, TimestampTz now)
{
	Store *store = GetSharedStore();
	pid_t pid = LOAD(ProcGlobal->allProcs[number].pid);
	BackendSample sample = {SAMPLE_IDLE, NO_STACK_NODE, .leader = number};
	Weight weight;

	TakeSlowExecutions(number);
	MakeRoom();
	if (pid != 0 && pid != MyProcPid)
	{
		BackendReading reading = TakeReading(number, now);

		sample = SampleBackend(number, &reading, is_on);
	}
	weight = WeighBackend(number, pid, &sample, elapsed_ns);
	if (weight.owed_us > 0)
		AddSampleToStore(weight.owed_to, 0, weight.owed_us, weight.owed_sender, NOT_HELD);
	if (sample.kind == SAMPLE_RESOLVED)
		AddSampleToStore(sample.node, sample.event, weight.us, sample.sender, NOT_HELD);
	if (sample.kind != SAMPLE_IDLE)
		STORE(store->header->samples, store->header->samples + 1);
	UpdateHeldSamples(number, &sample, weight.us);
	if (sample.holder.process)
		AddLockHold(&sample, weight.us, now);
	AddLiveSample(number, &sample, weight.us, now);
	if (HasUrgentCounts(number))
	{
		int64 began = ReadSystemClock();

		TakeUrgentCounts(number);
		fixed_work_ns += ReadSystemClock() - began;
	}
	if (pid == 0)
		TakeAllCounts(number);
	return sample.kind != SAMPLE_IDLE;
}

/* Records a round's delay for pg_tsc_history_info, if it is a whole sampling period or more. */
static void
NoteLateness(int64 late_us)
{
	HistoryState *state = GetHistoryState();

	if (late_us < state->period_us)
		return;
	STORE(state->late_us, state->late_us + late_us);
	STORE(state->most_late_us, Max(state->most_late_us, late_us));
}

/*
 * Sets the sampling period, and schedules the next round at a random time between half a period and one and a half
 * periods from now. "began" is when the last round began.
 *
 * A round that lost its CPU or compacted the store takes far longer than usual, and must not slow the later ones much.
 * So a round enters mean_work_ns with at most about twice the present mean.
 */
static void
PlanNextRound(int64 began, bool was_busy)
{
	int64 now = ReadSystemClock();
	int64 period_ns;

	mean_work_ns += (Min(now - began - fixed_work_ns, 2 * mean_work_ns + ONE_MICROSECOND) - mean_work_ns) / 8;
	fixed_work_ns = 0;
	period_ns =
		Max(history_interval_ms * ONE_MILLISECOND, mean_work_ns * (was_busy ? BUSY_CORE_PARTS : IDLE_CORE_PARTS));
	period_ns = Min(period_ns, LONGEST_SAMPLE_NS / 2);
	if (!was_busy)
		period_ns = Min(period_ns, 10 * history_interval_ms * ONE_MILLISECOND);
	STORE(GetHistoryState()->period_us, period_ns / ONE_MICROSECOND);
	due_ns = now + period_ns / 2 + RandomBelow((int) (period_ns / ONE_MICROSECOND) + 1) * ONE_MICROSECOND;
}

/*
 * Samples all backends once, and schedules the next round.
 *
 * The server counts as idle only after ten seconds without a backend at work. By then mean_work_ns is the cost of an
 * idle round, so IDLE_CORE_PARTS is never applied to the higher cost of a busy one.
 */
static void
RunRound(bool is_on, int64 now)
{
	static int64 busy_ns; /* when a round last found a backend at work */
	int64 elapsed_ns = Min(now - sampled_ns, LONGEST_SAMPLE_NS);
	TimestampTz time = GetCurrentTimestamp();
	int64 sampling_ended;
	Step *step;

	ReadBusyBackends();
	NoteLateness((now - due_ns) / ONE_MICROSECOND);
	BeginEpochIfDue(now);
	RefillNameAllowance(now);
	BeginWeighing(GetHistoryState()->period_us * ONE_MICROSECOND, now - alarm_ns);
	for (int number = 0; number < SharedElementCount(); number++)
		if (VisitBackend(number, is_on, elapsed_ns, time))
			busy_ns = now;
	if (is_on && SampleAuxiliaryProcesses(elapsed_ns / ONE_MICROSECOND))
		busy_ns = now;
	sampled_ns = now;

	step = GetLastStep(GetSharedStore());
	STORE(step->covered_us, step->covered_us + elapsed_ns / ONE_MICROSECOND);
	STORE(step->period_us, Max(step->period_us, (uint32) GetHistoryState()->period_us));
	sampling_ended = ReadSystemClock();
	BeginStepIfDue(true);
	fixed_work_ns += ReadSystemClock() - sampling_ended;
	PublishWallClock(&GetHistoryCommon()->clock);
	PlanNextRound(now, now - busy_ns < 10 * ONE_SECOND);
}

/*
 * Catches up with the backends for a reader and returns true, unless that was done too recently. Any user can read in a
 * loop, and must not keep the worker busy by that. A request that is put off is answered after one of the next rounds.
 */
static bool
CatchUpForReader(void)
{
	static int64 allowed_ns;
	int64 began = ReadSystemClock();

	if (began < allowed_ns)
		return false;
	CatchUpWithBackends();
	allowed_ns = began + Min((ReadSystemClock() - began) * BUSY_CORE_PARTS, MAX_ANSWER_DELAY_NS);
	return true;
}

/*
 * Answers readers that have called AskWorker, and resets the history if one asked for that. The backends' counts are
 * taken before a reset, so that it discards them too.
 */
static void
AnswerRequests(void)
{
	HistoryState *state = GetHistoryState();
	uint32 requests = LOAD_ACQUIRE(state->requests);
	TimestampTz reset_at;

	if (requests == state->answered || !CatchUpForReader())
		return;
	if ((reset_at = LOAD(state->reset_wanted)) != 0)
	{
		BeginRewrite();
		ClearStore(GetSharedStore(), reset_at);
		memset(&state->counters, 0, sizeof(Counters));
		EndRewrite();
		BeginStepIfDue(false);
		ForgetHeldSamples();
		memset(known_events, 0, sizeof(known_events));
		state->late_us = state->most_late_us = 0;
		sampled_ns = ReadSystemClock();
		SaveAfterReset();
		COMPARE_EXCHANGE(state->reset_wanted, reset_at, 0);
	}
	STORE_RELEASE(state->answered, requests);
}

/*
 * Saves the store when the worker exits. After an error in the middle of a rewrite the store is inconsistent, so the
 * existing file is kept instead. The file is also kept after an error in StartHistoryWorker, because saving may not
 * have been set up.
 */
static void
StopHistoryWorker(int code, Datum argument)
{
	STORE(GetHistoryState()->latch, NULL);
	AwaitSave();
	if (sampled_ns == 0 || IsMidChange(GetHistoryState()->changes.count))
		return;
	CatchUpWithBackends();
	PublishEvents(GetSharedStore());
	SaveNow();
}

/*
 * Loads the store from the file, unless an earlier worker has left an intact store in shared memory, which is newer
 * than the file.
 */
static void
StartHistoryWorker(void)
{
	HistoryState *state = GetHistoryState();
	Size file_size = 0;

	if (WhyCallIsUnsafe(AskForExactTimeouts) == NULL)
		AskForExactTimeouts();
	LogHistoryPlace();
	STORE(state->latch, MyLatch);
	before_shmem_exit(StopHistoryWorker, 0);
	if (state->changes.count == 0 || IsMidChange(state->changes.count))
	{
		BeginRewrite();
		ClearStore(GetSharedStore(), GetCurrentTimestamp());
		file_size = LoadHistory(GetSharedStore());
		EndRewrite();
	}
	StartSaving(file_size);
	ForgetHeldSamples();
	BeginEpochIfDue(ReadSystemClock());
	BeginStepIfDue(false);
	sampled_ns = ReadSystemClock();
	PlanNextRound(sampled_ns, true);
}

/*
 * A round is run only when it is due, and not when a reader wakes the worker early. A sample at a moment that a backend
 * chose would be biased.
 */
long
RunHistoryWorker(bool is_on)
{
	int64 now;
	long ms;

	if (sampled_ns == 0)
		StartHistoryWorker();
	now = ReadSystemClock();
	if (now >= due_ns - ONE_MILLISECOND / 2)
		RunRound(is_on, now);
	AnswerRequests();
	SaveIfDue();
	now = ReadSystemClock();
	ms = (long) Max((due_ns - now + ONE_MILLISECOND / 2) / ONE_MILLISECOND, 1);
	alarm_ns = now + ms * ONE_MILLISECOND;
	return ms;
}
