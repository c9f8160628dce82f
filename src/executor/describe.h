/*
 * describe.h
 *	  Giving a plan node or a trigger its entry in a record.
 */
#ifndef TSC_DESCRIBE_H
#define TSC_DESCRIBE_H

#include "executor/state.h"

extern int32 DescribeNode(Record *record, int32 parent, const TimedQuery *query, TimedNode *timed);

#endif
