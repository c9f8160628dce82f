/*
 * triggers.c
 *	  Gives each trigger that a profiled query fires a row in the profile.
 *
 * A profile is a "record", a tree with a "row" for each thing that took time; see record.h.
 *
 * Core has no hook for triggers, but calls each one through an FmgrInfo in its ResultRelInfo. We "hook" a trigger by
 * filling in that FmgrInfo first, with a shim, CallTrigger, which times the real function.
 *
 * That comes too late for a partition that a tuple is routed to, or for a table that a foreign key's cascade reaches.
 * Core opens such a relation and fires its triggers without calling us in between. Until we notice the relation and can
 * hook its triggers, we take their times from the Instrumentation that core keeps for them.
 *
 * Core fires the triggers of a cascade in the outermost statement, so their rows are siblings, and are not nested.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "pgstat.h"
#include "utils/rel.h"

#include "profile/profile.h"

static pg_noinline Row *
AddTriggerRow(Record *record, const Row *parent, uint64 key, const Trigger *trigger, Relation relation)
{
	const char *constraint = OidIsValid(trigger->tgconstraint) ? LookUpConstraintName(trigger->tgconstraint) : NULL;
	NodeLabel draft = {.length = 0};
	Row *row;

	AppendToLabel(&draft, constraint ? "Trigger for constraint " : "Trigger ");
	AppendToLabel(&draft, constraint ? constraint : trigger->tgname);
	draft.text[draft.length] = '\0';
	row = EnsureRowOfRole(record, parent, key, ROW_TRIGGER, InvalidOid, draft.text);
	if (row == record->overflow)
		return row;

	draft.length = 0;
	AppendIdentifier(&draft, "on ", RelationGetRelationName(relation));
	row->facts.relation = RelationGetRelid(relation);
	SetRemark(record, row, MakeLabel(record->context, draft.text, draft.length));
	return row;
}

static Row *
EnsureTriggerRow(Record *record, const Row *parent, const Trigger *trigger, Relation relation)
{
	uint64 key = MixKey(T_TriggerData, trigger->tgoid);
	Row *row = FindRow(record, parent, key);

	return row ? row : AddTriggerRow(record, parent, key, trigger, relation);
}

/* A trigger that core has called without our shim. */
typedef struct UnhookedTrigger
{
	ResultRelInfo *relation;
	int index; /* of the trigger within the relation */
	Row *row;
	CallStats *fired_by; /* the firing node or statement, which was charged with the trigger's time at first */
	int64 seen_ns;		 /* the time and calls already taken from core's Instrumentation */
	int64 seen_calls;
} UnhookedTrigger;

typedef struct HookedTriggers
{
	int relations_seen[3]; /* for each of the lists in NoticeTriggers, how many entries are done */
	bool has_triggers;

	/*
	 * A trigger that is in mid-call, so that its FmgrInfo cannot be replaced yet. If there is none, "relation" is NULL.
	 */
	UnhookedTrigger running;
} HookedTriggers;

/*
 * The shim. Calls the trigger's real function and charges the time to the trigger's row. As in core's
 * ExecCallTriggerFunc, the function is looked up when it first fires, and is counted for track_functions.
 */
static Datum
CallTrigger(PG_FUNCTION_ARGS)
{
	FmgrInfo *shim = fcinfo->flinfo;
	FmgrInfo *real = shim->fn_extra;
	const TriggerData *event = (const TriggerData *) fcinfo->context;
	RowPlace place = {open_record, FindCallerRow(), NULL};
	PgStat_FunctionCallUsage usage;
	Frame *frame = NULL;
	Datum result;

	if (place.caller)
		frame = EnterCountedCall(
			&place, EnsureTriggerRow(place.record, place.caller, event->tg_trigger, event->tg_relation));
	if (!OidIsValid(real->fn_oid))
		fmgr_info_cxt(shim->fn_oid, real, shim->fn_mcxt);
	fcinfo->flinfo = real;
	pgstat_init_function_usage(fcinfo, &usage);
	result = FunctionCallInvoke(fcinfo);
	pgstat_end_function_usage(&usage, true);
	if (frame)
		LeaveFrame(frame);
	return result;
}

/* Hooks a trigger. The shim's fn_extra is the FmgrInfo for the real function. */
static void
InstallShim(const ProfiledQuery *query, ResultRelInfo *relation, int index)
{
	MemoryContext context = query->timed.desc->estate->es_query_cxt;

	relation->ri_TrigFunctions[index] = (FmgrInfo){
		.fn_addr = CallTrigger,
		.fn_oid = relation->ri_TrigDesc->triggers[index].tgfoid,
		.fn_stats = TRACK_FUNC_ALL, /* this value means "never track"; CallTrigger tracks the real function */
		.fn_extra = MemoryContextAllocZero(context, sizeof(FmgrInfo)),
		.fn_mcxt = context,
	};
}

/* Is the node a ModifyTable that writes to this relation, directly or by routing tuples to it? */
static bool
Writes(const PlanState *node, const ResultRelInfo *relation)
{
	const ModifyTableState *modify = (const ModifyTableState *) node;

	return IsA(node, ModifyTableState) &&
		(relation == modify->rootResultRelInfo || relation->ri_RootResultRelInfo == modify->rootResultRelInfo ||
			(relation >= modify->resultRelInfo && relation < modify->resultRelInfo + modify->mt_nrels));
}

/* Returns the row that fires a trigger: the statement for an AFTER trigger, and otherwise the node that writes. */
static Row *
FindFiringRow(const ProfiledQuery *query, const ResultRelInfo *relation, const Trigger *trigger)
{
	PlanState *node = query->timed.desc->planstate;
	const TimedNode *timed;
	const ListCell *lc;

	foreach (lc, query->timed.desc->estate->es_auxmodifytables)
		if (Writes(lfirst(lc), relation))
			node = lfirst(lc);
	timed = TRIGGER_FOR_AFTER(trigger->tgtype) ? NULL : FindRunningNode(node);
	return timed && !timed->stats->charged_to ? (Row *) timed->stats : query->statement;
}

/*
 * Moves the time that core has measured for an unhooked trigger to the trigger's row, and adds its calls. Then hooks
 * the trigger, unless it is in mid-call. Returns true if the trigger is now hooked.
 *
 * Core's time includes the statements and functions that the trigger ran. Those have rows of their own, and their time
 * has been added to stats->total_ns, so that is subtracted. Core counts a call only when it ends, so any excess stays
 * in total_ns, to be subtracted next time.
 */
static bool
TakeTriggerTime(const ProfiledQuery *query, UnhookedTrigger *unhooked)
{
	const Instrumentation *instr = TriggerInstr(unhooked->relation, unhooked->index);
	CallStats *stats = &unhooked->row->stats;
	int64 calls = TriggerCalls(unhooked->relation, unhooked->index) + InstrBaseIsTiming(instr);
	int64 own_ns = InstrBaseTotalNs(instr) - unhooked->seen_ns - stats->total_ns;

	ChargeOwner(ReadNow(running.clock));
	unhooked->seen_ns = InstrBaseTotalNs(instr);
	stats->total_ns = Max(-own_ns, 0);
	MoveSelfTime(unhooked->fired_by, stats, own_ns);
	stats->loops += calls - unhooked->seen_calls;
	unhooked->seen_calls = calls;
	if (!InstrBaseIsTiming(instr))
		InstallShim(query, unhooked->relation, unhooked->index);
	return !InstrBaseIsTiming(instr);
}

/* Hooks a relation's triggers. For those that core has called already, first takes the time from core. */
static void
NoticeRelation(ProfiledQuery *query, ResultRelInfo *relation)
{
	int count = relation->ri_TrigDesc ? relation->ri_TrigDesc->numtriggers : 0;

	query->triggers->has_triggers |= count > 0;
	for (int i = 0; i < count; i++)
	{
		const Trigger *trigger = &relation->ri_TrigDesc->triggers[i];
		Row *firing;
		UnhookedTrigger unhooked;

		if (!OidIsValid(relation->ri_TrigFunctions[i].fn_oid))
			InstallShim(query, relation, i);
		else if (relation->ri_TrigInstrument && relation->ri_TrigFunctions[i].fn_addr != CallTrigger)
		{
			firing = FindFiringRow(query, relation, trigger);
			unhooked = (UnhookedTrigger){
				relation, i, EnsureTriggerRow(open_record, firing, trigger, relation->ri_RelationDesc), &firing->stats};
			if (unhooked.row == open_record->overflow)
				continue;
			unhooked.row->stats.total_ns = 0;
			if (!TakeTriggerTime(query, &unhooked))
				query->triggers->running = unhooked;
		}
	}
}

/* Core only appends to its lists of relations, so each call continues where the last one stopped. */
void
NoticeTriggers(ProfiledQuery *query)
{
	const EState *estate = query->timed.desc->estate;
	const List *lists[] = {estate->es_opened_result_relations, estate->es_tuple_routing_result_relations,
		estate->es_trig_target_relations};
	HookedTriggers *hooked = query->triggers;

	if (hooked == NULL || open_record == NULL || query->placed_in != open_record->serial)
		return;
	if (hooked->running.relation && TakeTriggerTime(query, &hooked->running))
		hooked->running.relation = NULL;
	for (int i = 0; i < (int) lengthof(lists); i++)
		while (hooked->relations_seen[i] < list_length(lists[i]))
			NoticeRelation(query, list_nth(lists[i], hooked->relations_seen[i]++));
}

/*
 * Core keeps Instrumentation for a relation's triggers only if es_instrument is set when it opens the relation. But a
 * custom scan may take es_instrument to mean EXPLAIN ANALYZE. So we do not turn it on for a plan with a custom scan,
 * where a trigger that fires before it is hooked therefore gets no row.
 */
void
HookTriggers(ProfiledQuery *query)
{
	EState *estate = query->timed.desc->estate;
	bool is_needed = query->triggers != NULL;
	const ListCell *lc;

	foreach (lc, estate->es_opened_result_relations)
	{
		const ResultRelInfo *relation = lfirst(lc);

		is_needed |= relation->ri_TrigDesc || relation->ri_RelationDesc->rd_rel->relkind == RELKIND_PARTITIONED_TABLE;
	}
	if (!is_needed)
		return;
	if (query->triggers == NULL)
		query->triggers = MemoryContextAllocZero(estate->es_query_cxt, sizeof(HookedTriggers));
	if (estate->es_instrument || !query->plan->survey.has_custom_scan)
		estate->es_instrument |= INSTRUMENT_TIMER;
	query->triggers->running.relation = NULL;
	NoticeTriggers(query);
}

Row *
FindTriggerCaller(ProfiledQuery *query, Row *innermost)
{
	const UnhookedTrigger *unhooked = &query->triggers->running;

	NoticeTriggers(query);
	if (unhooked->relation == NULL || query->placed_in != open_record->serial)
		return innermost;
	unhooked->row->stats.caller = &innermost->stats;
	return unhooked->row;
}

bool
HasTriggers(const ProfiledQuery *query)
{
	return query->triggers && query->triggers->has_triggers;
}
