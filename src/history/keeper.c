/*
 * keeper.c
 *	  Looks at all backends on a jittered clock, begins steps, makes room, answers readers and saves.
 *
 * Only the names of steps come from the time of day. All lengths come from the monotonic clock.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "utils/timestamp.h"

#include "clock/system.h"
#include "history/counts.h"
#include "history/file.h"
#include "history/keeper.h"
#include "history/live.h"
#include "history/store.h"
#include "history/weights.h"
#include "report/text.h"
#include "shmem.h"

/* With the time that a save takes, a crash loses less than five minutes. */
#define SAVE_NS (240 * ONE_SECOND)

/* Rounds come more rarely rather than take more than one such part of a core: with something to see, and without. */
#define BUSY_CORE_PARTS 30
#define IDLE_CORE_PARTS 800

/* A look that is later than this stands for no more. The rest of the time was not watched. */
#define LONGEST_LOOK_NS (2 * ONE_SECOND)

#define KNOWN_EVENTS 256

int history_interval_ms = 10;

static int64 looked_ns; /* 0 before the start */
static int64 due_ns;
static int64 alarm_ns; /* near that, because a latch's timeout is in whole milliseconds */
static int64 save_due_ns;
static int64 mean_work_ns;

/* Spares the search by name. Any event's wait is above RUNNING. */
static struct
{
	uint32 event;
	uint32 wait;
} known_events[KNOWN_EVENTS];

static uint32
FindWait(uint32 event)
{
	uint32 at = MixKey(event, 0) % KNOWN_EVENTS;

	if (event != 0 && known_events[at].event != event)
	{
		known_events[at].wait = EnsureWait(GetSharedSums(), WaitName(event));
		known_events[at].event = event;
	}
	return event == 0 ? RUNNING : known_events[at].wait;
}

static Step *
GetLastStep(void)
{
	const Sums *sums = GetSharedSums();

	return sums->census->used.steps > 0 ? &sums->steps[sums->census->used.steps - 1] : NULL;
}

static void
TakeEveryCount(void)
{
	for (int number = 0; number < SharedElementCount(); number++)
		TakeAllCounts(number);
}

static void
BeginStepIfDue(bool takes_counts)
{
	int32 beat = (int32) (FloorToMultiple(GetCurrentTimestamp(), BEAT_US) / BEAT_US);
	const Step *last = GetLastStep();

	if (last && last->start == beat && last->beats == 1)
		return;
	if (last && takes_counts)
		TakeEveryCount();
	MakeRoom();
	AppendStep(GetSharedSums(), (Step){.start = beat, .beats = 1});
}

static void
AddWeight(uint32 name, uint32 wait, int64 us)
{
	Sums *sums = GetSharedSums();

	AddCell(sums, (Cell){name, wait, us});
	AddToMeters(&GetStore()->meters, FindWaitType(sums->waits[wait].text), sums->names[FindTop(sums, name)].id, us);
}

/* Returns whether it was at work. */
static bool
VisitBackend(int number, bool is_on, int64 elapsed_ns)
{
	Sums *sums = GetSharedSums();
	pid_t pid = LOAD(ProcGlobal->allProcs[number].pid);
	Look look = {NO_NAME, .leader = number};
	Weight weight;

	MakeRoom();
	if (pid != 0 && pid != MyProcPid)
		look = LookAtBackend(number, is_on);
	weight = WeighBackend(number, pid, &look, elapsed_ns);
	if (weight.owed_us > 0)
		AddWeight(weight.owed_to, RUNNING, weight.owed_us);
	if (look.name != NO_NAME)
	{
		AddWeight(look.name, FindWait(look.event), weight.us);
		STORE(sums->census->samples, sums->census->samples + 1);
	}
	AddLiveSample(number, &look, weight.us);
	if (HasNewCalls(number))
		TakeUrgentCounts(number);
	return look.name != NO_NAME;
}

static void
NoteLateness(int64 late_us)
{
	Store *store = GetStore();

	if (late_us < store->period_us)
		return;
	STORE(store->late_us, store->late_us + late_us);
	STORE(store->most_late_us, Max(store->most_late_us, late_us));
}

/* A round that lost its CPU or made room must not pass for the usual work, so one cannot count for much. */
static void
PlanNextRound(int64 began, bool was_busy)
{
	int64 now = ReadSystemClock();
	int64 period_ns;

	mean_work_ns += (Min(now - began, 2 * mean_work_ns + ONE_MICROSECOND) - mean_work_ns) / 8;
	period_ns =
		Max(history_interval_ms * ONE_MILLISECOND, mean_work_ns * (was_busy ? BUSY_CORE_PARTS : IDLE_CORE_PARTS));
	period_ns = Min(period_ns, LONGEST_LOOK_NS / 2);
	if (!was_busy)
		period_ns = Min(period_ns, 10 * history_interval_ms * ONE_MILLISECOND);
	STORE(GetStore()->period_us, period_ns / ONE_MICROSECOND);
	due_ns = now + period_ns / 2 + RandomBelow((int) (period_ns / ONE_MICROSECOND) + 1) * ONE_MICROSECOND;
}

/* Mostly idle rounds are slowed by what they cost themselves, and not by what the last busy one did. */
static void
RunRound(bool is_on, int64 now)
{
	static int64 busy_ns;
	int64 elapsed_ns = Min(now - looked_ns, LONGEST_LOOK_NS);
	Step *step;

	NoteLateness((now - due_ns) / ONE_MICROSECOND);
	BeginWeighing(GetStore()->period_us * ONE_MICROSECOND, now - alarm_ns);
	for (int number = 0; number < SharedElementCount(); number++)
		if (VisitBackend(number, is_on, elapsed_ns))
			busy_ns = now;
	looked_ns = now;

	step = GetLastStep();
	STORE(step->watched_us, step->watched_us + elapsed_ns / ONE_MICROSECOND);
	STORE(step->period_us, Max(step->period_us, (uint32) GetStore()->period_us));
	BeginStepIfDue(true);
	PlanNextRound(now, now - busy_ns < 10 * ONE_SECOND);
}

/* The counts so far are taken first, and so go with the rest. */
static void
AnswerRequests(void)
{
	Store *store = GetStore();
	uint32 requests = __atomic_load_n(&store->requests, __ATOMIC_ACQUIRE);
	TimestampTz reset_at;

	if (requests == store->answered)
		return;
	TakeEveryCount();
	if ((reset_at = LOAD(store->reset_wanted)) != 0)
	{
		BeginRewriting();
		ClearSums(GetSharedSums(), reset_at);
		memset(&store->meters, 0, sizeof(Meters));
		EndRewriting();
		BeginStepIfDue(false);
		memset(known_events, 0, sizeof(known_events));
		store->late_us = store->most_late_us = 0;
		looked_ns = ReadSystemClock();
		save_due_ns = 0;
		__atomic_compare_exchange_n(&store->reset_wanted, &reset_at, 0, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
	}
	__atomic_store_n(&store->answered, requests, __ATOMIC_RELEASE);
}

/* After an error in the middle of a compaction, the file is better than the sums. */
static void
StopKeeping(int code, Datum argument)
{
	STORE(GetStore()->latch, NULL);
	EndSaving(true);
	if (GetStore()->generation % 2 != 0)
		return;
	TakeEveryCount();
	BeginSaving();
	EndSaving(true);
}

/* Sums that an earlier worker has left are newer than the file. */
static void
StartKeeping(void)
{
	Store *store = GetStore();

	STORE(store->latch, MyLatch);
	before_shmem_exit(StopKeeping, 0);
	if (store->generation == 0 || store->generation % 2 != 0)
	{
		BeginRewriting();
		ClearSums(GetSharedSums(), GetCurrentTimestamp());
		LoadHistory(GetSharedSums());
		EndRewriting();
	}
	BeginStepIfDue(false);
	looked_ns = ReadSystemClock();
	save_due_ns = looked_ns + SAVE_NS;
	PlanNextRound(looked_ns, true);
}

/* A reader's wake-up takes no look, because its time is not a random one. */
long
KeepHistory(bool is_on)
{
	int64 now;
	long ms;

	if (looked_ns == 0)
		StartKeeping();
	now = ReadSystemClock();
	if (now >= due_ns - ONE_MILLISECOND / 2)
		RunRound(is_on, now);
	AnswerRequests();
	if (EndSaving(false) && now >= save_due_ns)
	{
		BeginSaving();
		save_due_ns = now + SAVE_NS;
	}
	now = ReadSystemClock();
	ms = (long) Max((due_ns - now + ONE_MILLISECOND / 2) / ONE_MILLISECOND, 1);
	alarm_ns = now + ms * ONE_MILLISECOND;
	return ms;
}
