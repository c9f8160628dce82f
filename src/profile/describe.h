/*
 * describe.h
 *	  Rows for plan nodes and triggers. Past the record's limits, both return the overflow row.
 */
#ifndef TSC_DESCRIBE_H
#define TSC_DESCRIBE_H

#include "profile/plans.h"
#include "timing/running.h"

/* Room for three quoted names and the longest node type. */
typedef struct NodeName
{
	char text[8 * NAMEDATALEN];
	int length;
	int shape_length; /* without aliases, and the names of temporary tables */
} NodeName;

/* For the history, where a partition goes by its table's name, and its index by its columns. */
extern NodeName *NameNodeInShape(const Plan *plan, const PlannedStmt *stmt, Oid partitioned_table);

extern Row *AddNodeRow(Record *record, const Row *parent, NodeInfo *info, PlanInfo *plan, const TimedNode *timed);
extern Row *EnsureTriggerRow(Record *record, const Row *parent, const Trigger *trigger, Relation relation);

#endif
