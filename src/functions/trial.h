/*
 * trial.h
 *	  Planning a user's statement, and running it without keeping anything.
 */
#ifndef TSC_TRIAL_H
#define TSC_TRIAL_H

#include "nodes/plannodes.h"

#include "diagnose/rounds.h"
#include "timing/mode.h"

typedef struct Trial
{
	const char *text;
	bool allow_writes;
	const char *writes_hint; /* what this caller can do about a write that is refused */
	PlannedStmt *plan;
	double node_calls; /* per process, in the last instrumented run */
} Trial;

extern void WithTrial(Trial *trial, void (*body)(Trial *trial, void *arg), void *arg);
extern RunTime RunTrial(Trial *trial, TimingMode mode, int instrument_options);

#endif
