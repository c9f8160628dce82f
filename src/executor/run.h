/*
 * run.h
 *	  One call of ExecutorRun or ExecutorFinish, with our wrappers in force.
 */
#ifndef TSC_RUN_H
#define TSC_RUN_H

#include "executor/frames.h"

extern int PrepareRun(Frame *frame, TimedQuery *query, bool at_finish);
extern void CompleteTallies(const Frame *frame);

/* Executes a statement that runs the query's nodes. */
#define AS_RUN(query, at_finish, statement) \
	do \
	{ \
		Frame frame; \
		volatile int guc_level = PrepareRun(&frame, query, at_finish); \
\
		IN_FRAME(&frame, statement; CompleteTallies(&frame)); \
		if (unlikely(guc_level > 0)) \
			AtEOXact_GUC(true, guc_level); \
	} while (0)

#endif
