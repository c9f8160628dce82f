/*
 * messages.h
 *	  What the reader of a plan has to be told about its times.
 */
#ifndef TSC_MESSAGES_H
#define TSC_MESSAGES_H

#include "executor/state.h"

extern void ReportEarlierFault(const TimedQuery *query);
extern void ReportSpoiledQuery(const TimedQuery *query);
extern void ReportEstimates(const TimedQuery *query);
extern void NoteEstimates(void *query);

static inline int64
CountSamples(const TimedQuery *query)
{
	return query->samples + query->workers_samples;
}

#endif
