/*
 * messages.h
 *	  What the reader of a plan has to be told about its times.
 */
#ifndef TSC_MESSAGES_H
#define TSC_MESSAGES_H

#include "timing/running.h"

extern void ReportEarlierFault(const TimedQuery *query);
extern void ReportSpoiledQuery(const TimedQuery *query);

/* What the reader is told of a query's estimates. It outlives the query. */
typedef struct EstimateNote
{
	int64 samples;
	double points;
	TimingMode exact_mode;
} EstimateNote;

extern EstimateNote MakeEstimateNote(const TimedQuery *query);
extern void ReportEstimates(const TimedQuery *query);
extern void AddEstimateNote(void *note);

#endif
