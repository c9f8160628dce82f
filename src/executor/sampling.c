/*
 * sampling.c
 *	  Runs the ticker while a profile or a sampled run wants it, and no foreign code is about.
 *
 * The signal handler notes where the process is and what it waits for, and trips
 * the wrappers' guards. So the next call or return collects the tick, and the
 * calls that were in progress at the tick are in progress still. Each of them
 * that is hot gets the tick's weight, which makes time follow the call stack.
 *
 * Nothing here allocates or fails.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "storage/ipc.h"
#include "utils/wait_event.h"

#include "executor/count.h"
#include "executor/running.h"
#include "executor/sampling.h"
#include "profile/history.h"

/* Between two boundaries, ticks differ only by their wait and by the unwrapped call that they find. */
#define SAMPLE_KINDS 32

StaticAssertDecl(2 * SAMPLE_KINDS <= RESERVED_WAITS, "each sample may be a new wait");

typedef struct Sample
{
	Frame *frame;
	TimedNode *timed; /* NULL unless the frame is a run */
	uint32 wait_event;
	SampleCount ticks;
} Sample;

typedef struct SampleTable
{
	int count;
	Sample *latest;
	Sample samples[SAMPLE_KINDS];
} SampleTable;

/* The handler fills one table while the other is read. */
static SampleTable tables[2];
static volatile sig_atomic_t filling;

static int sampling_runs;

static char foreign_code[2 * NAMEDATALEN];
static TimestampTz foreign_seen_at;

static void
AddTicks(SampleCount *sum, const SampleCount *ticks)
{
	sum->count += ticks->count;
	sum->ns += ticks->ns;
	sum->ns_squared += ticks->ns_squared;
}

static Sample *
FindSample(SampleTable *table, const Sample *wanted)
{
	Sample *sample = table->samples;

	for (; sample < table->samples + table->count; sample++)
		if (sample->frame == wanted->frame && sample->timed == wanted->timed &&
			sample->wait_event == wanted->wait_event)
			return sample;
	if (table->count == SAMPLE_KINDS)
		return table->latest;
	table->count++;
	*sample = *wanted;
	return sample;
}

/* The signal handler's work. It reads the running query's memory, which outlives the frame unless the process exits. */
static void
TakeSample(int64_t now_ns, int64_t weight_ns)
{
	SampleTable *table = &tables[filling];
	Position *position = running.position;
	Sample seen = {.frame = running.frame, .wait_event = *(volatile uint32 *) my_wait_event_info};

	if (seen.frame == NULL || proc_exit_inprogress)
		return;
	if (seen.frame->query)
		seen.timed = FindOpenCall(seen.frame->query, running.node);
	table->latest = FindSample(table, &seen);
	AddTicks(&table->latest->ticks, &(SampleCount){1, (double) weight_ns, (double) weight_ns * (double) weight_ns});

	if (position->wait_event != seen.wait_event || !running.tick_waiting)
	{
		position->wait_since = now_ns - weight_ns;
		pg_write_barrier();
		position->wait_event = seen.wait_event;
	}
	SetRunningEntry(seen.timed ? seen.timed->entry : seen.frame->entry);
	TripGuards();
}

/* Returns the innermost hot call among a call in progress and its callers, or 0. */
static int32
FindHotCall(const TimedQuery *query, int32 index)
{
	while (index > 0 &&
		(query->tallies[index].since != 0 || !query->tallied[index]->wrapped ||
			InstrCallIsOpen(query->tallied[index]->instr)))
		index = query->tallies[index].caller;
	return index;
}

#define FOR_EACH_HOT_CALL(i, query, innermost) \
	for (int32 i = FindHotCall(query, (int32) ((innermost)->tally - (query)->tallies)); i > 0; \
		 i = FindHotCall(query, (query)->tallies[i].caller))

static void
ChargeHotCalls(TimedQuery *query, const TimedNode *innermost, const SampleCount *ticks)
{
	AddTicks(&query->run.samples, ticks);
	FOR_EACH_HOT_CALL(i, query, innermost)
	{
		query->tallies[i].total.sampled += (int64) ticks->ns;
		if (!InstrLoopHasBegun(query->tallied[i]->instr))
			query->tallies[i].startup.sampled += (int64) ticks->ns;
	}
}

static void
ChargeSample(const Sample *sample)
{
	const Frame *frame = sample->frame;
	const TimedNode *timed = sample->timed;

	if (frame->record && sample->wait_event != 0)
		AddWait(frame->record, timed ? timed->entry : frame->entry, sample->wait_event, (int64) sample->ticks.ns);
	if (timed)
		ChargeJit(frame, sample->timed);
	for (; frame && sampling_runs > 0; timed = frame->caller, frame = frame->outer)
		if (frame->query && frame->query->run.sampling)
			ChargeHotCalls(frame->query, timed, &sample->ticks);
}

/* Leaves the guards as they are. */
void
CollectTicks(void)
{
	SampleTable *table = &tables[filling];
	double rest;

	if (likely(!running.tick_waiting))
		return;
	rest = (double) EndQuietSpell();
	ClearWaitingTick();
	filling = !filling;
	pg_compiler_barrier();

	if (table->count > 0)
		table->latest->ticks.ns += rest;
	for (int i = 0; i < table->count; i++)
		ChargeSample(&table->samples[i]);
	table->count = 0;
}

/* A statement's waits are sampled throughout, or count as not sampled at all. */
static bool
WantsWaits(const Frame *frame)
{
	Summary *summary = frame && frame->record ? &frame->record->summary : NULL;

	if (summary == NULL || !summary->has_waits)
		return false;
	summary->reached_foreign = GetForeignCode() != NULL;
	summary->has_waits = !summary->reached_foreign && !GetTickerProblem();
	return summary->has_waits && !frame->quiet;
}

/*
 * Starts or stops the ticker, as the innermost frame wants. Arming and disarming
 * would be too dear for every short statement, so between those a shot stays pending.
 */
void
UpdateTicker(void)
{
	const Frame *frame = running.frame;

	if (WantsWaits(frame) || sampling_runs > 0)
	{
		if (!StartTicker(TakeSample, SampleIntervalNs(), GetOpenRecord() ? GetOpenRecord()->resumed_ns : 0))
			WantsWaits(frame);
	}
	else if (frame == NULL && profile_scope == PROFILE_ALL && ModeUsesTicks(timing_mode))
		RestTicker();
	else if (TickMayCome())
		StopTicker();
}

/* For a change to a setting that wants no ticks for waits. A pending shot goes too: our hooks may let the next
 * statement by. */
void
GiveUpWaits(void)
{
	if (GetOpenRecord())
		GetOpenRecord()->summary.has_waits = false;
	if (sampling_runs == 0)
		StopTicker();
}

TickPurpose
PurposeOfSampling(const TimedQuery *query)
{
	return query->explained && query->mode == MODE_AUTO ? TICK_FOR_EXPLAIN : TICK_FOR_TIMES;
}

/* The most demanding run sets the rate, and the ticker's age goes on. So an inner statement resets nothing. */
static void
NoteSamplingChange(int change)
{
	TickPurpose purpose = TICK_FOR_WAITS;

	sampling_runs += change;
	for (const Frame *frame = running.frame; frame; frame = frame->outer)
		if (frame->query && frame->query->run.sampling)
			purpose = Max(purpose, PurposeOfSampling(frame->query));
	UpdateTicker();
	SetTickPurpose(purpose);
	SetGuards();
}

/* Lets the innermost run's nodes turn hot. PrepareTicker must have agreed. */
void
StartSampling(TimedQuery *query)
{
	int64 now = ReadTicks(query->run.clock);

	CollectTicks();
	for (Tally *tally = query->tallies; tally < query->tallies + query->run.count; tally++)
	{
		if (!tally->adopted)
			continue;
		tally->total.ticks += TicksBetween(tally->since, now);
		tally->since = 0;
		tally->adopted = false;
	}
	if (query->desc->totaltime)
		query->run.earlier_ns = InstrTotalNs(query->desc->totaltime);
	query->run.sampling = true;
	NoteSamplingChange(+1);
}

/* Times the rest of the run exactly, and so the rest of the hot calls in progress. */
void
StopSampling(TimedQuery *query, const TimedNode *innermost)
{
	int64 now = ReadTicks(query->run.clock);

	CollectTicks();
	FOR_EACH_HOT_CALL(i, query, innermost)
	{
		query->tallies[i].since = now;
		query->tallies[i].adopted = true;
	}
	query->run.sampling = false;
	NoteSamplingChange(-1);
}

void
StopAllSampling(void)
{
	const Frame *frame = running.frame;
	const TimedNode *timed = sampling_runs > 0 && frame->query ? FindOpenCall(frame->query, running.node) : NULL;

	for (; sampling_runs > 0; timed = frame->caller, frame = frame->outer)
		if (frame->query && frame->query->run.sampling)
			StopSampling(frame->query, timed);
}

/* Says that code is about to run which may not expect a signal. None arrives after this returns. */
void
ForbidTicks(const char *kind, const char *name)
{
	if (GetForeignCode() == NULL)
		snprintf(foreign_code, sizeof(foreign_code), name ? "%s \"%s\"" : "%s", kind, name);
	foreign_seen_at = Max(GetCurrentStatementStartTimestamp(), GetCurrentTransactionStartTimestamp());
	StopAllSampling();
	UpdateTicker();
	StopTicker();
}

/*
 * Names the foreign code that may still run, or returns NULL. PL/pgSQL keeps its
 * lookups for a transaction, and a procedure runs on across a COMMIT. So a sighting
 * holds until a later transaction has begun together with a client's statement.
 */
const char *
GetForeignCode(void)
{
	if (unlikely(foreign_code[0] != '\0') && GetCurrentTransactionStartTimestamp() > foreign_seen_at &&
		GetCurrentTransactionStartTimestamp() <= GetCurrentStatementStartTimestamp())
		foreign_code[0] = '\0';
	return foreign_code[0] != '\0' ? foreign_code : NULL;
}
