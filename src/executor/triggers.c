/*
 * triggers.c
 *	  Triggers have no hook, but each has an Instrumentation in its result relation.
 *
 * A cascade's triggers fire in the outermost statement, so they stand side by side.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "executor/instrument.h"

#include "executor/count.h"
#include "executor/triggers.h"

/* Each inner statement searches them for the one that is running. Further ones are part of whatever fires them. */
#define MAX_TRIGGERS 256

static bool
Writes(const PlanState *node, const ResultRelInfo *relation)
{
	const ModifyTableState *modify = (const ModifyTableState *) node;

	return IsA(node, ModifyTableState) &&
		(relation == modify->rootResultRelInfo || relation->ri_RootResultRelInfo == modify->rootResultRelInfo ||
			(relation >= modify->resultRelInfo && relation < modify->resultRelInfo + modify->mt_nrels));
}

/* Returns the node that fires a relation's BEFORE and INSTEAD OF triggers. */
static TimedNode *
FindWriter(TimedQuery *query, const ResultRelInfo *relation)
{
	PlanState *node = query->desc->planstate;
	TimedNode *timed;
	ListCell *lc;

	foreach (lc, query->desc->estate->es_auxmodifytables)
		if (Writes(lfirst(lc), relation))
			node = lfirst(lc);
	timed = LookUpNode(query->by_id, query->id_limit, node);
	return timed ? timed : &query->root;
}

static void
AddTriggers(const Frame *frame, ResultRelInfo *relation)
{
	TimedQuery *query = frame->query;
	int count = relation->ri_TrigDesc && relation->ri_TrigInstrument ? relation->ri_TrigDesc->numtriggers : 0;

	for (int i = 0; i < count && query->trigger_count < MAX_TRIGGERS; i++)
	{
		TimedNode *timed = MemoryContextAllocZero(query->desc->estate->es_query_cxt, sizeof(TimedNode));
		bool after = TRIGGER_FOR_AFTER(relation->ri_TrigDesc->triggers[i].tgtype);

		timed->relation = relation;
		timed->instr = &relation->ri_TrigInstrument[i];
		timed->parent = after ? &query->root : FindWriter(query, relation);
		query->node_count++;
		query->trigger_count++;
		ReserveTallies(query);
		OpenTally(frame, timed);
		AddUnwrappedChild(timed->parent, timed);
	}
}

/* Takes in the triggers of relations that have been opened since the last call. The lists only grow. */
void
FindTriggers(const Frame *frame)
{
	TimedQuery *query = frame->query;
	const EState *estate = query->desc->estate;
	const List *lists[] = {estate->es_opened_result_relations, estate->es_tuple_routing_result_relations,
		estate->es_trig_target_relations};

	if (lists[0] == NIL)
		return;
	for (int i = 0; i < (int) lengthof(lists); i++)
		while (query->relations_seen[i] < list_length(lists[i]))
			AddTriggers(frame, list_nth(lists[i], query->relations_seen[i]++));
}
