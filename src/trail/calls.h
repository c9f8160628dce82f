/*
 * calls.h
 *	  The backend's side of its trail: entering and leaving calls.
 *
 * An error leaves calls open. They are closed by the abort, or by the next of their callers to return.
 */
#ifndef TSC_TRAIL_CALLS_H
#define TSC_TRAIL_CALLS_H

#include "trail/outline.h"

/* The last of so many stands for all that is deeper. */
#define MAX_OPEN_CALLS 48

typedef struct OpenCall
{
	Call *call;
	uintptr_t owner;
	int32 item; /* while it has a callee */
	int nest_level;
	int depth_before; /* of a function. One between hooks has entered its caller too */
	bool spans_transactions;
} OpenCall;

typedef struct CallStack
{
	int depth;
	Phase after_top; /* the item between hooks */
	OpenCall open[MAX_OPEN_CALLS];
} CallStack;

extern CallStack call_stack __attribute__((visibility("hidden")));

/* Takes HashCallee's key. Returns NULL, and enters nothing, beyond the limits. */
extern Call *EnterCall(const Callee *callee, uint64 key, int32 item, uintptr_t owner);

/* For work between hooks that belongs to the last top call. */
extern void ReenterTopCall(Phase phase);

/* These cannot fail. The first takes the depth to return to. */
extern void LeaveCalls(int depth);
extern void SetPhaseBetweenHooks(Phase phase);

#endif
