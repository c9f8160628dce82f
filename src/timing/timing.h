/*
 * timing.h
 *	  The functions that time a query and its plan nodes.
 *
 * Core's InstrStartNode and InstrStopNode have no hook. To time nodes more cheaply than they do, we replace each node's
 * ExecProcNode pointer with a wrapper of our own, collect the times in one CallStats struct per node, and add them to
 * core's Instrumentation when a run ends. EXPLAIN and auto_explain then print them as usual. If the statement is being
 * profiled, a CallStats is usually part of a "row", one line of that profile.
 *
 * state.h explains the model, with worked examples. In short:
 *
 *	exact call      a call that reads the clock when it begins and when it returns
 *	hot call        a call that reads no clock, and only stores what is running in the position
 *	tallied call    in a mode that never samples, a node's call that only adds its length to the node's "tally"
 *	hot wrapper     the function in a node's ExecProcNode that makes hot calls; the exact wrapper makes exact ones
 *	position        my_position: where this backend is, for the sampler and other backends to read
 *	owner           the CallStats of the innermost exact call; it gets all time until samples move some to hot calls
 *	settled         said of time that no sample can move any more
 *	guards          two fields of the position, which the sampler overwrites ("trips") to make us collect a sample
 *	run             one call of ExecutorRun or ExecutorFinish
 *	frame           one level of nesting, such as a run or a function; its "root" gets the time outside plan nodes
 *	anchored frame  a frame that is always exact, and whose times are final when it ends
 *	unwrapped node  a node that core times, such as a Hash; its Instrumentation may be published in the position
 *
 * This is what happens for EXPLAIN ANALYZE SELECT count(*) FROM t, an Aggregate over a Seq Scan. The executor hooks
 * make the calls that are not indented.
 *
 *	InitTimedQuery       after ExecutorStart: fixes the query's mode
 *	AttachNodes          before the first run: points both nodes' ExecProcNode at Dispatch
 *	EnterFrame           enters an anchored frame, whose root becomes the owner
 *	  Dispatch           at each node's first call: installs the exact wrapper
 *	  DecideHotCall      after 1000 calls of the scan: asks the sampler for samples, once that is worthwhile
 *	  RunSlowPath        the first sample has tripped the guards: calls may be hot from now on
 *	  Dispatch           installs the hot wrapper on the scan; the Aggregate, in its one exact call, is the owner
 *	  RunSlowPath        for each further sample: ApplySamples gives the time to the node that was running
 *	LeaveFrame
 *	  SettleEstimates    shares out the time since the last sample
 *	  CloseNodes         adds both nodes' times to their Instrumentation
 *	  ResetWrappers      points ExecProcNode at Dispatch again, for the next run
 *	ReportEstimates      after ExecutorFinish: tells the client that some times are estimates
 */
#ifndef TSC_TIMING_H
#define TSC_TIMING_H

#include "storage/dsm.h"

#include "sampler/sampler.h"
#include "timing/state.h"

/*
 * attach.c: setting up our state for a query and its nodes.
 */

/*
 * Records the mode and the instrumentation options that a query will keep. Call it after ExecutorStart; everything else
 * waits for the first run.
 */
extern void InitTimedQuery(TimedQuery *query, QueryDesc *desc, TimingMode mode, bool is_profiled);

/*
 * Makes a TimedNode for each node of the plan, and wraps the nodes that can be wrapped. Call it once, just before the
 * first run: by then a parallel worker has set up its parallel nodes, and other modules have installed their
 * wrappers.
 */
extern void AttachNodes(TimedQuery *query);

/*
 * Returns a zeroed CallStats for a node or a frame's root that has no row in a profile. The CallStats is allocated in
 * the query's memory on first use, and remembered in *kept. If charged_to is not NULL, it is the CallStats of a
 * profile's row, to which the self time is later moved.
 */
extern CallStats *UsePrivateStats(TimedQuery *query, CallStats **kept, CallStats *charged_to);

/*
 * estimates.c: when calls turn hot, and how samples give hot calls their time.
 *
 * Nothing here allocates memory or raises an error.
 */

/* The state of sampling. It lasts from the start to the end of the outermost anchored frame. */
typedef struct Sampling
{
	bool is_requested;	  /* the sampler has been asked for samples, perhaps only to find wait events */
	bool is_wanted;		  /* samples are also wanted for estimating times */
	bool is_on;			  /* a sample has arrived since is_wanted was set, so calls may be hot */
	const char *problem;  /* why estimates have been given up, or NULL */
	CallStats *estimated; /* list of the CallStats that have is_estimated set, newest first */
	int64 samples;		  /* the number of samples that arrived while is_on */
} Sampling;

extern Sampling sampling __attribute__((visibility("hidden")));

/* Reset "sampling" when the outermost anchored frame begins, and withdraw any request when that frame ends. */
extern void BeginSampling(void);
extern void EndSampling(void);

/* Asks the sampler for samples. Returns false if none will come; sampling.problem then says why. */
extern bool RequestSamples(Purpose purpose);

/*
 * Moves the owner's unsettled time to the innermost call, which is the call that the samples found. The first batch
 * moves no time, and only sets sampling.is_on. ChargeOwner must just have been called.
 */
extern void ApplySamples(const SampleBatch *batch);

/* Returns the number of exact calls after which a CallStats may turn hot; PG_INT64_MAX if the mode never samples. */
extern int64 CallsBeforeHot(TimingMode mode, TimingMode clock);

/*
 * The slow part of DecideHotCall. Turns the CallStats hot if sampling is on, and otherwise considers asking for
 * samples. If it returns false, stats->calls is below running.hot_calls, so that the exact wrapper accepts the call.
 */
extern bool TryToTurnHot(CallStats *stats);

/*
 * Ends a hot call during which sampling stopped. No hot call can have begun since sampling stopped, so all of the
 * owner's unsettled time goes to the call that is ending.
 */
extern void CloseHotCall(void);

/*
 * Makes final the estimates of every CallStats that joined sampling.estimated after "until" did, or of all if "until"
 * is NULL. Their next calls are exact again.
 */
extern void SettleEstimates(const CallStats *until);

/* Returns the variance of the self time in ns squared, including that of an estimate which is not settled yet. */
extern double VarianceSoFar(const CallStats *stats);

/* Returns true if the call that is about to begin is to be hot. */
static inline bool
DecideHotCall(CallStats *stats)
{
	return stats->calls >= running.hot_calls && ((stats->is_hot && running.owner->is_estimated) || TryToTurnHot(stats));
}

/*
 * tallies.c: the cheaper calls that plan nodes make in the modes that never sample.
 *
 * Nothing here allocates memory or raises an error.
 */

/* Makes a node tallied for the run that is reaching it, if the node allows that. The query must have tallies. */
extern void BeginTally(const TimedQuery *query, TimedNode *timed);

/* Makes a tallied node's calls exact for the rest of the run, when one did not come from its parent's wrapper. */
extern void ReturnToExactCalls(const TimedQuery *query, TimedNode *timed);

/* Makes the tallying wrapper refuse a node's further calls. The tally must have been applied. */
extern void DropTally(TimedNode *timed);

/* Moves a tallied node's time from its caller's self time to its own. Its children take theirs separately. */
extern void ApplyTally(const TimedQuery *query, const TimedNode *timed);

/* The work of ApplyTallies, for a query that has tallies. */
extern void ApplyEachTally(const TimedQuery *query);

/* Brings the self times of a running query's nodes up to the moment at which the owner was last charged. */
static inline void
ApplyTallies(const TimedQuery *query)
{
	if (unlikely(query->tallies))
		ApplyEachTally(query);
}

/*
 * core_clock.c: agreeing with core's clock, from PostgreSQL 19
 */

extern ClockPair ReadBothClocks(void);

/*
 * Returns core's nanoseconds for each of the system clock's since "began", about span_ns ago; or 1 if that is unknown.
 */
extern double FindCoreClockRate(ClockPair began, int64 span_ns);

/*
 * errors.c: how far an estimated time can be off, with 95% confidence: its random ("chance") error plus its bias.
 */

/* Returns the half-width of the 95% interval that a variance, in ns squared, amounts to. */
extern double ChanceErrorNs(double variance);

/*
 * Returns how much of a node's or line's self time, own_ns, the sampler may have seen in the wrong place. "calls" is
 * the number of its own calls plus those that it made, or infinity if nobody counted them. around_ns is the whole time
 * of the plan or function that it is part of. Leave waits out of both times where they are known.
 */
extern double BiasBoundNs(double calls, double own_ns, double around_ns);

/* Returns the largest error of any node's self time, over all the runs of a query whose times core has been given. */
extern double FindLargestErrorNs(const TimedQuery *query);

/*
 * frames.c: entering and leaving planning, executor start-up, a run, a utility statement, a trigger or a function.
 *
 * An error skips LeaveFrame and leaves frames open. They are closed by whichever comes first: the PG_CATCH around the
 * outermost frame, the abort of a subtransaction, or the deletion of their query's memory context.
 */

/* Callbacks through which a profile follows the timing. Only the callback "refresh" may raise an error. */
typedef struct Observer
{
	/* The backend has collected this batch of samples from the sampler. */
	void (*collect)(const SampleBatch *batch);

	/*
	 * Does the profile's periodic work, such as copying it to shared memory. Returns the nanoseconds until that is due
	 * again.
	 */
	int64 (*refresh)(void);

	/* A node is called for the first time in a run, or from a different caller than before. */
	void (*call)(const CallStats *stats);

	/* The cycle counter has misbehaved, so the times are wrong. */
	void (*unreliable)(void);

	/* The observed frame is ending, and took "ns". */
	void (*end)(int64 ns);
} Observer;

extern const Observer *observer __attribute__((visibility("hidden"))); /* NULL if there is none */

/*
 * Enters a frame, as a call of "root" from "caller". "query" is NULL unless the frame is a run. The frame is anchored
 * if the query has needs_anchor set or if the mode differs from the enclosing frame's, but never for a query that is
 * not timed. If an error is raised, no frame has been entered.
 */
extern Frame *EnterFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode);

/*
 * Like EnterFrame, but always enters an anchored frame. Such a frame is exact, chooses its clock, checks the cycle
 * counter at both ends, and at its end settles the estimates that began inside it.
 */
extern Frame *AnchorFrame(CallStats *root, CallStats *caller, TimedQuery *query, TimingMode mode);

/* Sets the observer until the innermost frame ends. That frame must be anchored, and must just have been entered. */
extern void ObserveFrame(const Observer *new_observer, int64 first_refresh_ns);

/* Leaves a frame, after closing any that an error left open inside it. Does nothing if the frame is closed already. */
extern void LeaveFrame(Frame *frame);

/*
 * Gives the waiting samples to Frame.quick_call, a hot call of a C function that has no frame of its own. Call it when
 * that function returns and hot_key is 0, before clearing quick_call.
 */
extern void CollectForQuickCall(void);

/*
 * Ends the running line of a PL/pgSQL function and begins "line", which may also be frame->function for the time
 * outside any line. The frame must be the innermost one.
 */
extern void SwitchLine(Frame *frame, CallStats *line);

/* Closes the frames at this depth and deeper, after an error. Cannot fail. */
extern void AbandonFrames(int depth);

/* Closes the query's frames and all frames inside them. Call it before the query's memory is freed. Cannot fail. */
extern void AbandonFramesOfQuery(const TimedQuery *query);

/*
 * Charges the owner, collects waiting samples, calls observer->refresh if that is due, and resets the guards. Returns
 * the time that it read. Call it before changing the position, because samples go to the call that the position
 * names.
 */
extern int64 RunSlowPath(void);

static inline bool
GuardsAreTripped(void)
{
	return LOAD(my_position->slow_path_at) == PG_INT64_MIN;
}

/* Must a call or a return take the slow path? "reading" is from ReadTicks(running.clock). */
static inline bool
SlowPathIsDue(int64 reading)
{
	return unlikely(reading >= LOAD(my_position->slow_path_at));
}

/* Does the work of SwitchLine when the caller knows that both the running line and the new line are hot. */
static inline void
SwitchToHotLine(Frame *frame, CallStats *line)
{
	frame->root = line;
	STORE(my_position->row, line->row);
}

/*
 * Switches to a line if that needs no clock; otherwise returns false, and the caller must use SwitchLine. On success
 * hot_key is set to frame->activation. As long as hot_key keeps that value, the caller may use SwitchToHotLine
 * directly for further hot lines of the same function call.
 */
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
 * wrappers.c: the exact, tallying and hot wrappers, which run for every row.
 */

/* Picks the query's wrappers, to suit running.clock and the query's instrumentation options. */
extern void ChooseWrappers(TimedQuery *query);

/*
 * dispatch.c: which function is in a node's ExecProcNode pointer, and the nodes that need more than a wrapper.
 */

/* Finds the addresses of core's ExecProcNodeFirst and ExecProcNodeInstr. Call it once, when the library is loaded. */
extern void LearnCoreWrappers(void);

/* Is the node's ExecProcNode one of those two functions of core? */
extern bool HasCoreWrapper(const PlanState *node);

/* Calls any node as core's wrappers would, with core's own timing if the node has an Instrumentation. */
extern TupleTableSlot *CallAsCore(PlanState *node);

/* Is the node synchronous, instrumented with its query's BUFFERS and WAL options, and wrapped by no other module? */
extern bool MayWrap(const TimedQuery *query, const PlanState *node);

/* Takes over a node's ExecProcNode pointer. MayWrap must have allowed that. */
extern void WrapNode(const TimedQuery *query, TimedNode *timed);

/* From the node's next call on, checks for writes to temporary files around each of its calls. Cannot fail. */
extern void MakeSpiller(TimedNode *timed);

/* An ExecProcNode function that decides which wrapper the node needs, installs that wrapper and calls it. */
extern TupleTableSlot *Dispatch(PlanState *node);

/*
 * The ExecProcNode function of a node that needs extra work around its calls: a subplan, the child of a Hash, a node
 * that publishes its children's Instrumentation, or a node whose writes to temporary files are being counted.
 */
extern TupleTableSlot *CallSpecial(PlanState *node);

/* Begins a run: marks the query as running, and calls NoteCalled for its parentless unwrapped nodes. Cannot fail. */
extern void BeginNodes(TimedQuery *query, CallStats *root);

/* Ends a run: makes the nodes that the run called go through Dispatch again in the next run. Cannot fail. */
extern void ResetWrappers(TimedQuery *query);

/*
 * Is this an index scan or a Result without a child? Most short statements have such a plan, and walking the plan
 * tree would be a large part of our cost for them.
 */
static inline bool
IsLoneNode(const PlanState *node)
{
	return (IsA(node, IndexScanState) || IsA(node, IndexOnlyScanState) || IsA(node, ResultState)) && !node->lefttree;
}

/* Is the node run through MultiExecProcNode? Such a node passes no wrapper, and calls InstrStartNode itself. */
static inline bool
TimesItself(const PlanState *node)
{
	return IsA(node, HashState) || IsA(node, BitmapIndexScanState) || IsA(node, BitmapAndState) ||
		IsA(node, BitmapOrState);
}

/*
 * Is this a Parallel Hash Join? Core resets such a node's ExecProcNode when the Gather above it starts, which would
 * remove our wrapper. So we wrap the node only after that.
 */
static inline bool
AwaitsWrapper(const PlanState *node)
{
	return IsA(node, HashJoinState) && node->plan->parallel_aware;
}

/*
 * instrumentation.c: what is copied between a node's CallStats and core's Instrumentation.
 *
 * Nothing here allocates memory or raises an error. Only PublishInstr reads the Plan tree, because the other functions
 * may run while an error is being handled or the process is exiting, when the Plan may be gone. A function that is
 * given no frame or query works on the innermost frame.
 */

/* Returns the time in the node's Instrumentation, without the workers' times that core has added to it. */
extern int64 OwnCoreTimeNs(const PlanState *node);

/* How long a run took. */
typedef struct RunLength
{
	int64 ns;
	double correction; /* multiply times of the run by this to make them agree with core's clock */
} RunLength;

/*
 * Prepares a node for its first call in a run, and adds it to query->called. The node's unwrapped children are
 * prepared too, because no wrapper will see their first call. "root" becomes the caller of a node that has no parent.
 */
extern void NoteCalled(TimedQuery *query, TimedNode *timed, CallStats *root);

/* Calls NoteCalled for those nodes in a list of unwrapped nodes that the run has not reached yet. */
extern void NoteUnwrappedCalled(TimedQuery *query, TimedNode *first, CallStats *root);

/*
 * Points node->instrument at published->instr, where other processes can read it. That begins as a copy of the node's
 * Instrumentation, or zeroed if the node has none. "run" is the address of the plan's QueryDesc. UnpublishInstr undoes
 * this; "home" is the earlier value of node->instrument, which may be NULL.
 */
extern void PublishInstr(PublishedInstr *published, uintptr_t run, const PlanState *parent, PlanState *node);
extern void UnpublishInstr(const PublishedInstr *published, PlanState *node, NodeInstrumentation *home);

/*
 * Moves the Instrumentation of the unwrapped nodes directly below this node, and of the unwrapped nodes below those,
 * into the position. Nodes for which the position has no room are skipped.
 */
extern void PublishChildrenInstr(const TimedNode *timed);

/* Moves published Instrumentation back to where it came from, until only the first "keep" entries are left. */
extern void UnpublishInstrs(int32 keep);

/*
 * Gives an unwrapped node the time that core has measured for it. Call it for a node's children before the node
 * itself. Does nothing while core is timing a call of the node, because its children may be in mid-call too.
 */
extern void TakeCoreTime(TimedNode *timed);

/* Brings the CallStats of any frame's nodes up to date, so that a profile can be read in the middle of a run. */
extern void UpdateFrameStats(const Frame *frame);

/* In the leader, after a run: adds the parallel workers' times and counts to the nodes' CallStats. */
extern void TakeWorkerStats(TimedQuery *query);

/*
 * Accounts for the node calls that an error interrupted, and unpublishes the frame's nodes. Call it before
 * CloseNodes.
 */
extern void AbandonNodes(const Frame *frame);

/*
 * Ends a run: copies the nodes' counts to their CallStats. For an anchored frame it also adds our times to the nodes'
 * Instrumentation, so the estimates must have been settled. For any other frame, "length" is NULL.
 */
extern void CloseNodes(const Frame *frame, const RunLength *length);

/*
 * spills.c: which node wrote to temporary files.
 *
 * Nothing here allocates memory or raises an error.
 */

/* The value of pgBufferUsage.temp_blks_written up to which blocks have been accounted for. */
extern int64 charged_spills __attribute__((visibility("hidden")));

/*
 * Adds the blocks written since the last call to the diagnostics of the node that most likely wrote them. "innermost"
 * is the node that is executing in the innermost frame, or NULL.
 */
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
 * parallel.c: what a leader and its parallel workers tell each other about a query.
 */

/* What PassModeToWorkers has set up. After an error, the transaction's abort releases both parts. */
typedef struct WorkerSetup
{
	int guc_level;		  /* the GUC nesting level at which the hidden settings were set */
	dsm_segment *segment; /* NULL if the workers have nowhere to report */
} WorkerSetup;

/* Defines the hidden settings that workers inherit from their leader. For _PG_init. */
extern void DefineLeaderSettings(void);

/* In the leader, before a run: passes the query's mode to the workers, and creates a segment for their reports. */
extern WorkerSetup PassModeToWorkers(const TimedQuery *query);

/* In the leader, after a run, when the workers have finished: adds their results to the query, and undoes the setup. */
extern void CollectWorkerReports(TimedQuery *query, WorkerSetup setup);

/* In a worker, before any query runs: replaces the worker's own choice of mode and clock by the leader's. */
extern void FollowLeader(TimedQuery *query);

/* In a worker, after a run of the leader's plan: reports its estimates' variances and its temporary file writes. */
extern void ReportToLeader(const TimedQuery *query);

/*
 * messages.c: telling whoever reads a plan that its times are estimates, or wrong.
 */

/* Warns of a fault of the cycle counter that was found before it could affect a query. Warns only once per session. */
extern void ReportEarlierFault(const TimedQuery *query);

/*
 * Warns that the query's times are wrong, because the cycle counter misbehaved during a run. This warning is not
 * limited to once per session, because each query that was under way at the time of the fault has wrong times.
 */
extern void ReportUnreliableQuery(const TimedQuery *query);

/* The facts for the message about a query's estimates. They are copied, because ExecutorEnd frees the query. */
typedef struct EstimateNote
{
	int64 samples;
	double points; /* the largest error of any node's share of the time, in percentage points */
} EstimateNote;

extern EstimateNote MakeEstimateNote(const TimedQuery *query);

/* Sends a NOTICE that the query's times are estimates, for EXPLAIN ANALYZE. */
extern void ReportEstimates(const TimedQuery *query);

/*
 * An error context callback that takes an EstimateNote. It adds the note to the plan that another module logs, such
 * as auto_explain, and leaves errors and warnings alone.
 */
extern void AddEstimateNote(void *note);

#endif
