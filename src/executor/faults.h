/*
 * faults.h
 *	  Telling the user that the counter misbehaved.
 */
#ifndef TSC_FAULTS_H
#define TSC_FAULTS_H

#include "executor/state.h"

extern void ReportEarlierFault(const TimedQuery *query);
extern void ReportSpoiledQuery(const TimedQuery *query);

#endif
