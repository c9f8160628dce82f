/*
 * totals.c
 *	  Reads a run's tallies: at its end, after a failure, or while it goes on.
 *
 * Nothing here allocates, fails or looks into the Plan tree, because an error
 * may be on its way out, or the process exiting.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "access/parallel.h"

#include "executor/sampling.h"
#include "executor/totals.h"

/* A worker reports that a node's time is an estimate by its number of samples, plus this. */
#define ESTIMATE_MARK (1.0 / (1 << 20))

static inline Figures
ReadFigures(const Instrumentation *instr)
{
	return (Figures){InstrTotalNs(instr), InstrRows(instr), InstrLoops(instr)};
}

/* Takes the workers' marks away again, so that nobody else sees them. */
static void
ReadWorkers(TimedQuery *query, const TimedNode *timed, Tally *tally)
{
	WorkerInstrumentation *workers = timed->node->worker_instrument;
	double *samples = InstrSpareCount(timed->node, timed->instr);

	tally->workers_ns = 0;
	for (int i = 0; i < workers->num_workers; i++)
	{
		tally->workers_ns += (int64) InstrTotalNs(&workers->instrument[i]);
		if (samples)
			*InstrSpareCount(timed->node, &workers->instrument[i]) = 0;
	}
	if (samples && *samples > 0)
	{
		query->workers_samples = Max(query->workers_samples, (int64) *samples);
		tally->workers_estimated = query->run.estimated = true;
		*samples = 0;
	}
}

/* Copies what core has measured into the tallies. A parallel plan has one ExecutorRun, at whose end workers report. */
static void
ReadCoreTimes(TimedQuery *query)
{
	for (int32 i = 1; i < query->run.count; i++)
	{
		const TimedNode *timed = query->tallied[i];
		Tally *tally = &query->tallies[i];

		if (timed->instr == NULL)
			continue;
		if (timed->node && timed->node->worker_instrument && !query->run.at_finish)
			ReadWorkers(query, timed, tally);
		tally->core_ns = (int64) (InstrTotalNs(timed->instr) - timed->seen.ns) + InstrOpenCallNs(timed->instr);
		tally->core_ns = Max(tally->core_ns - tally->workers_ns, 0);
	}
}

/* auto_explain logs a duration that core measures inside all hooks. Returns what that leaves out of a sampled run. */
static double
TimeInHooks(const TimedQuery *query, const RunLength *length)
{
	const Instrumentation *duration = query->desc->totaltime;
	double ns = duration && !InstrCallIsOpen(duration) ? InstrTotalNs(duration) - query->run.earlier_ns : 0;

	return ns > 0 ? Max((double) length->ns - ns, 0) : 0;
}

static void
Settle(TimedQuery *query, RunLength *length)
{
	const SampleCount *samples = &query->run.samples;

	ReadCoreTimes(query);
	if (query->run.estimated && samples->count > 0)
		length->sample_ns = samples->ns_squared / samples->ns;
	else if (query->run.estimated)
		length->sample_ns = (double) MeanTickPeriod(PurposeOfSampling(query), SampleIntervalNs(), length->ns);
	if (samples->count > 0)
		length->hooks_ns = TimeInHooks(query, length);
	SettleTimes(query->tallies, query->run.count, length, query->times);
}

static int32
CountProcesses(const TimedNode *timed, const Times *times)
{
	const WorkerInstrumentation *workers = timed->node->worker_instrument;
	int32 count = timed->tally->calls > 0 || (!timed->wrapped && times->total > ONE_MICROSECOND);

	for (int i = 0; i < workers->num_workers; i++)
		count += InstrLoops(&workers->instrument[i]) > 0;
	return count;
}

/* Core counts a trigger's calls as rows, and a loop only once a call of it has returned. */
static void
AddCounts(const TimedNode *timed, Entry *entry)
{
	Figures now = ReadFigures(timed->instr);
	bool is_open = timed->tally->since != 0 || InstrCallIsOpen(timed->instr);
	int64 rows = (int64) (now.rows - timed->seen.rows);
	int64 loops = (int64) (now.loops - timed->seen.loops) + (is_open && !InstrLoopHasBegun(timed->instr));

	if (timed->node == NULL)
	{
		entry->loops += rows + is_open;
		return;
	}
	entry->planned_rows += timed->plan_rows * (double) (Max(entry->loops + loops, 1) - Max(entry->loops, 1));
	entry->loops += loops;
	entry->rows += rows;
}

static void
AddToEntries(const Frame *frame, Entry *entries)
{
	const TimedQuery *query = frame->query;

	for (int32 i = 0; i < query->run.count; i++)
	{
		const TimedNode *timed = query->tallied[i];
		const Times *times = &query->times[i];
		Entry *entry = &entries[timed->entry];

		entry->self_ns += (int64) times->self;
		entry->variance += times->variance;
		entry->unsampled |= frame->quiet;
		if (timed->instr == NULL || timed->entry == frame->record->overflow)
			continue;
		AddCounts(timed, entry);
		if (timed->tally->workers_ns > 0)
		{
			entry->workers_ns += (int64) times->workers_self;
			entry->processes = Max(entry->processes, CountProcesses(timed, times));
		}
	}
	if (!query->run.at_finish && frame->statement != frame->record->overflow)
		entries[frame->statement].rows += (int64) query->desc->estate->es_processed;
}

/* Adds a profiled run that goes on to a copy of its record's entries. Returns its nanoseconds so far. */
int64
AddRunSoFar(const Frame *frame, Entry *entries)
{
	TimedQuery *query = frame->query;
	RunLength length = {.now = ReadTicks(query->run.clock)};

	length.scale = query->run.clock == MODE_SYSTEM ? SCALE_NS : GetCounterScale();
	length.ticks = Max(TicksBetween(query->run.began, length.now), 0);
	length.ns = TicksToNs(length.ticks, length.scale);
	Settle(query, &length);
	AddToEntries(frame, entries);
	return length.ns;
}

/* Converts by the run's own ratio of time to ticks, so that its nodes agree with core's clock. */
static inline RunLength
EndRunClock(TimedQuery *query)
{
	int64 now;
	SpanLength span;

	if (query->run.clock == MODE_SYSTEM)
	{
		now = ReadSystemClock();
		return (RunLength){now, now - query->run.began, now - query->run.began, SCALE_NS};
	}
	span = EndTickSpan(&query->run.span);
	query->spoiled |= !span.sound;
	return (RunLength){span.end_ticks, span.ticks, span.ns, span.scale};
}

/* Finds a counter that stepped away and back again, which no checkpoint can see. */
static inline void
CheckTicks(TimedQuery *query, const Tally *tally, const RunLength *length)
{
	int64 total = tally->total.ticks;
	int64 excess = Max(total - length->ticks, Max(-tally->startup.ticks, tally->startup.ticks - total));

	if (unlikely(excess > 0) && !query->spoiled && query->run.clock != MODE_SYSTEM &&
		TicksToNs(excess, length->scale) > FAULT_SLACK_NS)
	{
		AbandonCounter("jumped back and forth");
		query->spoiled = true;
	}
}

static void
AddSettledTime(const TimedQuery *query, const TimedNode *timed, const Times *times)
{
	InstrAddTime(timed->instr, Max(times->total - (double) timed->tally->core_ns, 0), times->startup);
	if (timed->tally->estimated && IsParallelWorker() && InstrSpareCount(timed->node, timed->instr))
		*InstrSpareCount(timed->node, timed->instr) += (double) query->run.samples.count + ESTIMATE_MARK;
}

static inline void
HandToCore(TimedQuery *query, const RunLength *length, bool settled)
{
	for (int32 i = 1; i < query->run.count; i++)
	{
		TimedNode *timed = query->tallied[i];
		const Tally *tally = &query->tallies[i];

		if (timed->instr == NULL)
			continue;
		CheckTicks(query, tally, length);
		if (settled)
			AddSettledTime(query, timed, &query->times[i]);
		else
		{
			int64 total = ExactNs(tally->total.ticks, length);

			InstrAddTime(timed->instr, (double) total, (double) Min(ExactNs(tally->startup.ticks, length), total));
		}
		timed->seen = ReadFigures(timed->instr);
	}
}

/* Ends a timed run, which must have stopped sampling, and returns its nanoseconds. */
int64
CloseRun(const Frame *frame)
{
	TimedQuery *query = frame->query;
	Run *run = &query->run;
	RunLength length = EndRunClock(query);

	/* Exact times that only core will read need no fitting. */
	bool settled = run->profiled || run->estimated || query->is_parallel;

	if (settled)
		Settle(query, &length);
	if (run->profiled)
		AddToEntries(frame, frame->record->entries);
	HandToCore(query, &length, settled);

	query->ns += length.ns;
	if (unlikely(run->estimated))
	{
		query->estimated = true;
		query->samples += run->samples.count;
		query->variance_bound += length.sample_ns * Max(run->samples.ns, length.sample_ns) / 4;
	}
	if (unlikely(query->spoiled) && frame->record)
		frame->record->summary.spoiled = true;
	return length.ns;
}
