/*
 * wrappers.h
 *	  Our replacements for core's ExecProcNode wrappers.
 */
#ifndef TSC_WRAPPERS_H
#define TSC_WRAPPERS_H

#include "timing/running.h"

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
extern void BeginNodes(TimedQuery *query, Tally *root);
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

#endif
