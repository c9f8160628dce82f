/*
 * running.c
 *	  The stack of frames, and the innermost call.
 *
 * A tick can come between any two instructions here. It then sees a frame with a
 * node that is not its own, or with none, and takes that for the frame itself.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"

#include "executor/running.h"

static Position private_position;

Running running = {.position = &private_position};

/* Sets the guards for the innermost run, unless a tick is waiting to be collected. */
void
SetGuards(void)
{
	const TimedQuery *query = running.frame ? running.frame->query : NULL;
	bool hot = query && (query->run.sampling || !query->timed);

	running.hot_key = hot ? WrapperKey(query->desc->estate, query->run.hot_wrapper.id) : 0;
	running.hot_calls = hot ? query->run.hot_calls : PG_INT64_MAX;
	running.look_at = query ? query->run.look_at : PG_INT64_MAX;
	pg_compiler_barrier();
	if (unlikely(running.tick_waiting))
		TripGuards();
}

static inline void
SwitchTo(Frame *frame, PlanState *node)
{
	const TimedQuery *query = frame ? frame->query : NULL;

	pg_compiler_barrier();
	running.frame = frame;
	SetRunningNode(node);
	running.by_id = query ? query->by_id : NULL;
	running.id_limit = query ? query->id_limit : 0;
	SetGuards();
}

void
PushFrame(Frame *frame)
{
	Assert(frame->outer == running.frame);
	frame->outer_node = running.node;
	if (frame->outer && frame->outer->query)
		frame->caller = FindOpenCall(frame->outer->query, running.node);
	SwitchTo(frame, NULL);
}

void
PopFrame(void)
{
	SwitchTo(running.frame->outer, running.frame->outer_node);
}

/* Takes NULL if nobody can watch. */
void
SetSharedPosition(Position *position)
{
	running.position = position ? position : &private_position;
}

static TimedNode *
FindOpenChild(TimedNode *parent)
{
	TimedNode *child = parent->last_open;

	if (child && InstrCallIsOpen(child->instr))
		return child;
	for (child = parent->first_unwrapped; child; child = child->next_unwrapped)
		if (InstrCallIsOpen(child->instr))
			return parent->last_open = child;
	return NULL;
}

/* An exiting process may have freed the plan, where the node's id is. */
static TimedNode *
SearchForNode(const TimedQuery *query, const PlanState *node)
{
	TimedNode *timed = query->root.next;

	while (timed && timed->node != node)
		timed = timed->next;
	return timed;
}

/*
 * Returns the innermost call, given the innermost wrapped one: a Hash that is
 * being built, or a trigger, shows only in core's figures. Safe in a signal handler.
 */
TimedNode *
FindOpenCall(TimedQuery *query, const PlanState *node)
{
	TimedNode *timed = NULL;
	TimedNode *child;

	if (node)
		timed = proc_exit_inprogress ? SearchForNode(query, node) : LookUpNode(query->by_id, query->id_limit, node);
	if (timed == NULL || timed->tally == NULL)
		timed = &query->root;
	while (timed->first_unwrapped && (child = FindOpenChild(timed)) != NULL && child->tally)
		timed = child;
	return timed;
}

/* Returns the entry of the innermost call. There must be a frame. */
int32
FindRunningEntry(void)
{
	const Frame *frame = running.frame;

	return frame->query ? FindOpenCall(frame->query, running.node)->entry : frame->entry;
}

/* Is the open record in shared memory? */
bool
IsWatchable(void)
{
	return running.position != &private_position;
}
