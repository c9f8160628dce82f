/*
 * timing.h
 *	  Taking in a query and its plan.
 */
#ifndef TSC_TIMING_H
#define TSC_TIMING_H

#include "storage/dsm.h"

#include "sampler/sampler.h"
#include "timing/state.h"

extern void InitTimedQuery(TimedQuery *query, QueryDesc *desc, TimingMode mode, bool is_profiled);
extern void AttachNodes(TimedQuery *query);
extern CallStats *UsePrivateStats(TimedQuery *query, CallStats **kept, CallStats *charged_to);

/*
 * When calls turn hot, and how samples give them their time.
 *
 * Nothing here allocates or fails.
 */

/* Standard deviations in the half-width of a 95% interval. */
#define Z_95 1.96

/* It lasts for the outermost frame that reads a clock. */
typedef struct Sampling
{
	bool is_requested;
	bool is_wanted; /* for times, and not only for waits */
	bool is_on;		/* a sample has come since it was wanted, so calls may be hot */
	const char *problem;
	CallStats *estimated; /* the newest first */
	int64 samples;
} Sampling;

extern Sampling sampling __attribute__((visibility("hidden")));

extern void BeginSampling(void);
extern void EndSampling(void);
extern bool RequestSamples(Purpose purpose);
extern void ApplySamples(const SampleBatch *batch);

extern int64 CallsBeforeHot(TimingMode mode, TimingMode clock);
extern bool WeighBusyCall(CallStats *stats);
extern void CloseHotCall(void);
extern void SettleEstimates(const CallStats *until);
extern double VarianceSoFar(const CallStats *stats);

/* Says whether the call that is about to begin is hot. */
static inline bool
DecideHotCall(CallStats *stats)
{
	return stats->calls >= running.hot_calls &&
		((stats->is_hot && running.owner->is_estimated) || WeighBusyCall(stats));
}

/*
 * Entering and leaving what is timed: planning, start-up, a run, a utility statement, a trigger, a function.
 *
 * An error leaves frames open. They are closed by the next to notice: the catch
 * around the outermost, a subtransaction's abort, or the end of their query's memory.
 */

/* What a profile wants to be told. Only "look" may fail. */
typedef struct Observer
{
	void (*collect)(const SampleBatch *batch);
	int64 (*refresh)(void);				  /* returns the nanoseconds until it wants to look again */
	void (*call)(const CallStats *stats); /* a node's first in a run, or one from another caller than before */
	void (*unreliable)(void);			  /* the counter has misbehaved */
	void (*end)(int64 ns);
} Observer;

extern const Observer *observer __attribute__((visibility("hidden")));

/*
 * Neither changes anything if it fails. An anchored frame is always exact, chooses
 * its clock, checks the counter at both ends, and settles the estimates within it.
 * EnterFrame anchors one only if the query needs that, or the mode has changed.
 */
extern Frame *EnterFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode);
extern Frame *AnchorFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode);

/* For an anchored frame that has just been entered. The observer stays until that ends. */
extern void ObserveFrame(const Observer *new_observer, int64 first_refresh_ns);

extern void LeaveFrame(Frame *frame);

/* For the innermost frame, if it is a function's. Takes one of its lines, or the function itself. */
extern void SwitchLine(Frame *frame, CallStats *line);

/* These cannot fail. The first takes the depth of the outermost frame to close. */
extern void AbandonFrames(int depth);
extern void AbandonFramesOfQuery(const TimedQuery *query);

/* Collects samples, and lets the observer look if that is due. Returns the time. */
extern int64 RunSlowPath(void);

static inline bool
GuardsAreTripped(void)
{
	return LOAD(my_position->slow_path_at) == PG_INT64_MIN;
}

/* These two do what SwitchLine does, where that needs no clock. The guard lets in the next line of the same call. */
static inline void
SwitchToHotLine(Frame *frame, CallStats *line)
{
	frame->root = line;
	STORE(my_position->row, line->row);
}

static inline bool
TryHotLine(Frame *frame, CallStats *line)
{
	if (unlikely(!line->is_hot || running.owner != frame->owner_of_hot_lines || GuardsAreTripped()))
		return false;
	STORE(my_position->hot_key, (uintptr_t) frame->activation);
	SwitchToHotLine(frame, line);
	return true;
}

static inline int
NextFrameDepth(void)
{
	return running.frame ? running.frame->depth + 1 : 0;
}

/*
 * The wrappers that run for every row.
 */

/* Sets the query's wrappers, for the running clock and its instrumentation options. */
extern void ChooseWrappers(TimedQuery *query);

/*
 * Our replacements for core's ExecProcNode wrappers.
 */

extern void LearnCoreWrappers(void);
extern bool HasCoreWrapper(const PlanState *node);
extern TupleTableSlot *CallAsCore(PlanState *node);
extern bool MayWrap(const TimedQuery *query, const PlanState *node);
extern void WrapNode(const TimedQuery *query, TimedNode *timed);

/* Has what the node writes to temporary files counted, from its next call on. Cannot fail. */
extern void MakeSpiller(TimedNode *timed);

/* Calls a node by the wrapper that suits it now. */
extern TupleTableSlot *Dispatch(PlanState *node);

/* The same for a subplan, the child of a Hash, or a node that lends or spills, with what more that takes. */
extern TupleTableSlot *CallSpecial(PlanState *node);

/* For the start and the end of a run. Neither can fail. */
extern void BeginNodes(TimedQuery *query, CallStats *root);
extern void ResetWrappers(TimedQuery *query);

/* Most short statements are one of these, for which a walk is a large part of our work. */
static inline bool
IsLoneNode(const PlanState *node)
{
	return (IsA(node, IndexScanState) || IsA(node, IndexOnlyScanState) || IsA(node, ResultState)) && !node->lefttree;
}

/* A Parallel Hash Join drops its wrapper when its Gather starts. So it gets ours only after that. */
static inline bool
AwaitsWrapper(const TimedNode *timed)
{
	return IsA(timed->node, HashJoinState) && timed->node->plan->parallel_aware;
}

/*
 * What passes between a node's tally and its Instrumentation.
 *
 * Nothing here allocates, fails or looks into the Plan tree, because an error may
 * be on its way out, or the process exiting. All of it is for the innermost frame.
 */

/* How long a run took. */
typedef struct RunLength
{
	int64 ns;
	double correction; /* from the run's clock to core's */
} RunLength;

extern void NoteCalled(TimedQuery *query, TimedNode *timed, CallStats *root);

extern void PublishChildrenInstr(const TimedNode *timed);
extern void UnpublishInstrs(int32 keep);
extern void TakeCoreTime(TimedNode *timed);

/* For a profile that is read in mid-run. This one is for any frame. */
extern void UpdateFrameStats(const Frame *frame);

extern void TakeWorkersFigures(TimedQuery *query);
extern void BreakOffNodes(const Frame *frame);
extern void CloseNodes(const Frame *frame, const RunLength *length);

/*
 * Who wrote to temporary files. Nothing here allocates or fails.
 */

extern int64 charged_spills __attribute__((visibility("hidden")));

/* "innermost" is a node of the innermost frame, or NULL. */
extern void ChargeSpills(TimedNode *innermost);

static inline bool
HasNewSpills(void)
{
	return unlikely(pgBufferUsage.temp_blks_written != charged_spills);
}

static inline void
NoticeSpills(void)
{
	if (HasNewSpills())
		ChargeSpills(GetInnermostNode());
}

/*
 * What a leader and its parallel workers tell each other about a query.
 */

/* An abort undoes both parts by itself. */
typedef struct WorkerSetup
{
	int guc_level;
	dsm_segment *segment; /* NULL if the workers have nowhere to report */
} WorkerSetup;

extern void DefineLeaderSettings(void);

/* For the leader, around a run. */
extern WorkerSetup PassModeToWorkers(const TimedQuery *query);
extern void CollectWorkerReports(TimedQuery *query, WorkerSetup setup);

/* For a worker: before any query, and after a run of the leader's plan. */
extern void FollowLeader(TimedQuery *query);
extern void ReportToLeader(const TimedQuery *query);

/*
 * What the reader of a plan has to be told about its times.
 */

extern void ReportEarlierFault(const TimedQuery *query);
extern void ReportUnreliableQuery(const TimedQuery *query);

/* What the reader is told of a query's estimates. It outlives the query. */
typedef struct EstimateNote
{
	int64 samples;
	double points;
	TimingMode exact_mode;
} EstimateNote;

extern EstimateNote MakeEstimateNote(const TimedQuery *query);
extern void ReportEstimates(const TimedQuery *query);
extern void AddEstimateNote(void *note);

#endif
