/*
 * describe.h
 *	  Rows for plan nodes and triggers. Past the record's limits, both return the overflow row.
 */
#ifndef TSC_DESCRIBE_H
#define TSC_DESCRIBE_H

#include "profile/plans.h"
#include "timing/running.h"

extern Row *AddNodeRow(Record *record, const Row *parent, NodeInfo *info, PlanInfo *plan, const TimedNode *timed);
extern Row *EnsureTriggerRow(Record *record, const Row *parent, const Trigger *trigger, Relation relation);

#endif
