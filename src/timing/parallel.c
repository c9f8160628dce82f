/*
 * parallel.c
 *	  Passes a query's mode to its parallel workers, and collects from them what core does not.
 *
 * Workers copy the leader's settings when they are launched, but by then pg_tsc_instr.mode may differ from the mode
 * with which the query started. So the leader puts the query's mode into a hidden setting for the length of the "run",
 * which is one call of ExecutorRun or ExecutorFinish.
 *
 * Core brings the workers' times back to the leader. But it has no place for the variance of an estimated time, and
 * it counts writes to temporary files per node only under BUFFERS. Workers report both in a dynamic shared memory
 * segment, whose handle is in a second hidden setting.
 */
#include "postgres.h"

#include "storage/spin.h"

#include "timing/timing.h"

/* The setting's value is the flags below, plus the query's TimingMode shifted left by LEADER_MODE_SHIFT. */
#define STATE_SETTING "pg_tsc_instr.leader_state"
#define LEADER_STATE_IS_SET 1
#define LEADER_EXPLAINS 2
#define LEADER_AVOIDS_COUNTER 4
#define LEADER_MODE_SHIFT 3

#define SEGMENT_SETTING "pg_tsc_instr.leader_segment"
#define HIDDEN (GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE)

typedef struct NodeReport
{
	double variance;
	int64 spilled;
} NodeReport;

/* The contents of the segment. Each worker adds its own values while it holds the lock. */
typedef struct WorkersReport
{
	slock_t lock;
	bool is_estimated;
	int64 samples;
	uint32 id_limit;
	NodeReport nodes[FLEXIBLE_ARRAY_MEMBER]; /* by plan_node_id */
} WorkersReport;

static int leader_state;
static int leader_segment;

void
DefineLeaderSettings(void)
{
	DefineCustomIntVariable(STATE_SETTING, "Carries a query's mode to its parallel workers. For internal use.", NULL,
		&leader_state, 0, 0, ((MODE_OFF + 1) << LEADER_MODE_SHIFT) - 1, PGC_SUSET, HIDDEN, NULL, NULL, NULL);
	DefineCustomIntVariable(SEGMENT_SETTING, "Tells parallel workers where to report. For internal use.", NULL,
		&leader_segment, 0, PG_INT32_MIN, PG_INT32_MAX, PGC_SUSET, HIDDEN, NULL, NULL, NULL);
}

/* Sets a hidden setting until CollectWorkerReports, or an abort, ends the GUC nesting level. */
static void
SetForRun(const char *name, int value)
{
	char text[12];

	snprintf(text, sizeof(text), "%d", value);
	set_config_option(name, text, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

/* Creates a segment with a zeroed WorkersReport. Returns NULL if the server has no segment left. */
static dsm_segment *
CreateReport(uint32 id_limit)
{
	Size size = offsetof(WorkersReport, nodes) + id_limit * sizeof(NodeReport);
	dsm_segment *segment = dsm_create(size, DSM_CREATE_NULL_IF_MAXSEGMENTS);
	WorkersReport *report = segment ? memset(dsm_segment_address(segment), 0, size) : NULL;

	if (report)
	{
		SpinLockInit(&report->lock);
		report->id_limit = id_limit;
	}
	return segment;
}

WorkerSetup
PassModeToWorkers(const TimedQuery *query)
{
	bool is_timed = query->is_timed && query->mode != MODE_OFF;
	bool samples = is_timed && ModeSamples(query->mode);
	WorkerSetup setup = {NewGUCNestLevel(), is_timed ? CreateReport(query->id_limit) : NULL};
	ClockChoice choice = ChooseClock(query->is_timed ? query->mode : MODE_SYSTEM);

	/*
	 * Without a segment, workers could not report that their times are estimates, so they get the mode that times every
	 * call by the same clock.
	 */
	TimingMode mode = samples && setup.segment == NULL ? choice.clock : query->mode;

	SetForRun(STATE_SETTING,
		(int) mode << LEADER_MODE_SHIFT | LEADER_STATE_IS_SET | (query->is_explained ? LEADER_EXPLAINS : 0) |
			(choice.no_counter ? LEADER_AVOIDS_COUNTER : 0));
	if (setup.segment)
		SetForRun(SEGMENT_SETTING, (int) dsm_segment_handle(setup.segment));
	return setup;
}

void
CollectWorkerReports(TimedQuery *query, WorkerSetup setup)
{
	const WorkersReport *report = setup.segment ? dsm_segment_address(setup.segment) : NULL;

	AtEOXact_GUC(true, setup.guc_level);
	if (query->is_timed && query->mode != MODE_OFF)
		TakeWorkerStats(query);
	if (report == NULL)
		return;
	query->is_estimated |= report->is_estimated;
	query->samples += report->samples;
	for (TimedNode *timed = query->first; timed; timed = timed->next)
	{
		timed->stats->diagnostics.spilled += report->nodes[timed->id].spilled;
		timed->stats->variance += report->nodes[timed->id].variance;
		timed->variance += report->nodes[timed->id].variance;
	}
	dsm_detach(setup.segment);
}

void
FollowLeader(TimedQuery *query)
{
	if (!(leader_state & LEADER_STATE_IS_SET))
		return;
	query->mode = leader_state >> LEADER_MODE_SHIFT;
	query->is_explained = (leader_state & LEADER_EXPLAINS) != 0;
	if (leader_state & LEADER_AVOIDS_COUNTER)
		AbandonCounter(NULL);
}

void
ReportToLeader(const TimedQuery *query)
{
	bool has_report = query->is_estimated || query->has_spilled;
	dsm_segment *segment = has_report && leader_segment != 0 ? dsm_attach((dsm_handle) leader_segment) : NULL;
	WorkersReport *report = segment ? dsm_segment_address(segment) : NULL;

	/* Either there is nothing to report, or there is no segment. The segment is gone if the leader has failed. */
	if (report == NULL)
		return;
	SpinLockAcquire(&report->lock);
	report->is_estimated |= query->is_estimated;
	report->samples += query->samples;
	for (const TimedNode *timed = query->first; timed; timed = timed->next)
	{
		if ((uint32) timed->id >= report->id_limit)
			continue;
		report->nodes[timed->id].variance += timed->variance;
		report->nodes[timed->id].spilled += timed->stats->diagnostics.spilled;
	}
	SpinLockRelease(&report->lock);
	dsm_detach(segment);
}
