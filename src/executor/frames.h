/*
 * frames.h
 *	  Entering and leaving a hook that is timed, however it ends.
 */
#ifndef TSC_FRAMES_H
#define TSC_FRAMES_H

#include "executor/state.h"

extern void PrepareFrame(Frame *frame);
extern void EnterFrame(Frame *frame);
extern void LeaveFrame(Frame *frame);
extern void FailFrame(Frame *frame);
extern void AbandonFramesIfExiting(void);

/* Executes a statement in a prepared frame. */
#define IN_FRAME(frame, statement) \
	do \
	{ \
		EnterFrame(frame); \
		PG_TRY(); \
		{ \
			statement; \
		} \
		PG_CATCH(); \
		{ \
			FailFrame(frame); \
			PG_RE_THROW(); \
		} \
		PG_END_TRY(); \
		LeaveFrame(frame); \
	} while (0)

#endif
