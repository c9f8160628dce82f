/*
 * frames.h
 *	  Entering and leaving what is timed: planning, start-up, a run, a utility statement, a trigger, a function.
 *
 * An error leaves frames open. They are closed by the next to notice: the catch
 * around the outermost, a subtransaction's abort, or the end of their query's memory.
 */
#ifndef TSC_FRAMES_H
#define TSC_FRAMES_H

#include "timing/estimates.h"

/* What a profile wants to be told. Only "look" may fail. */
typedef struct Observer
{
	void (*collect)(const Collection *collection);
	int64 (*look)(void);			  /* returns the nanoseconds until it wants to look again */
	void (*call)(const Tally *tally); /* a node's first in a run, or one from another caller than before */
	void (*spoil)(void);			  /* the counter has misbehaved */
	void (*end)(int64 ns);
} Observer;

extern const Observer *observer __attribute__((visibility("hidden")));

/*
 * Neither changes anything if it fails. An anchored frame is always exact, chooses
 * its clock, checks the counter at both ends, and settles the estimates within it.
 * EnterFrame anchors one only if the query needs that, or the mode has changed.
 */
extern Frame *EnterFrame(Tally *root, Tally *caller, TimedQuery *query, TimingMode mode);
extern Frame *AnchorFrame(Tally *root, Tally *caller, TimedQuery *query, TimingMode mode);

/* For an anchored frame that has just been entered. The observer stays until that ends. */
extern void ObserveFrame(const Observer *new_observer, int64 first_look_ns);

extern void LeaveFrame(Frame *frame);

/* For the innermost frame, if it is a function's. Takes one of its lines, or the function itself. */
extern void SwitchLine(Frame *frame, Tally *line);

/* These cannot fail. The first takes the depth of the outermost frame to close. */
extern void AbandonFrames(int depth);
extern void AbandonFramesOfQuery(const TimedQuery *query);

/* Collects samples, and lets the observer look if that is due. Returns the time. */
extern int64 LookAround(void);

static inline bool
GuardsAreTripped(void)
{
	return LOAD(my_position->look_at) == PG_INT64_MIN;
}

/* These two do what SwitchLine does, where that needs no clock. The guard lets in the next line of the same call. */
static inline void
SwitchToHotLine(Frame *frame, Tally *line)
{
	frame->root = line;
	STORE(my_position->row, line->row);
}

static inline bool
TryHotLine(Frame *frame, Tally *line)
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

#endif
