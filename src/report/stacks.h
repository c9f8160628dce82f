/*
 * stacks.h
 *	  A profile as folded stacks, for flame graphs.
 */
#ifndef TSC_STACKS_H
#define TSC_STACKS_H

#include "report/view.h"

/* Receives "a;b;c microseconds". What it allocates is freed after each call. */
typedef void (*StackReceiver)(const char *stack, void *argument);

extern void FoldStacks(const View *view, StackReceiver receive, void *argument);

#endif
