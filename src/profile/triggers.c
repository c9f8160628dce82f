/*
 * triggers.c
 *	  Triggers have no hook, so a shim takes the place of each one's function.
 *
 * A partition that a row is routed to, or a table that a cascade reaches, is opened
 * and fires its triggers with no chance for us in between. Until those have their
 * shims, we go by the Instrumentation that core keeps of them. A cascade's triggers
 * fire in the outermost statement, so they stand side by side.
 */
#include "postgres.h"

#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "pgstat.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "profile/profile.h"

static pg_noinline Row *
AddTriggerRow(Record *record, const Row *parent, uint64 key, const Trigger *trigger, Relation relation)
{
	const char *constraint = OidIsValid(trigger->tgconstraint) ? get_constraint_name(trigger->tgconstraint) : NULL;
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

/* A trigger without a shim, and what we have taken of its Instrumentation. */
typedef struct BareTrigger
{
	ResultRelInfo *relation;
	int index;
	Row *row;
	CallStats *payer;
	int64 seen_ns;
	int64 seen_calls;
} BareTrigger;

typedef struct HookedTriggers
{
	int relations_seen[3];
	bool has_triggers;
	BareTrigger running; /* its FmgrInfo is in use, and cannot be replaced yet; no relation if there is none */
} HookedTriggers;

/* Does what core does for the real function, which is looked up only if it fires. */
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
	{
		Row *row = EnsureTriggerRow(place.record, place.caller, event->tg_trigger, event->tg_relation);

		row->stats.loops++;
		frame = EnterRow(&place, row, NULL, running.frame->mode);
	}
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

static void
InstallShim(const ProfiledQuery *query, ResultRelInfo *relation, int index)
{
	MemoryContext context = query->timed.desc->estate->es_query_cxt;

	relation->ri_TrigFunctions[index] = (FmgrInfo){
		.fn_addr = CallTrigger,
		.fn_oid = relation->ri_TrigDesc->triggers[index].tgfoid,
		.fn_stats = TRACK_FUNC_ALL, /* never: the shim counts for the real function */
		.fn_extra = MemoryContextAllocZero(context, sizeof(FmgrInfo)),
		.fn_mcxt = context,
	};
}

static bool
Writes(const PlanState *node, const ResultRelInfo *relation)
{
	const ModifyTableState *modify = (const ModifyTableState *) node;

	return IsA(node, ModifyTableState) &&
		(relation == modify->rootResultRelInfo || relation->ri_RootResultRelInfo == modify->rootResultRelInfo ||
			(relation >= modify->resultRelInfo && relation < modify->resultRelInfo + modify->mt_nrels));
}

/* An AFTER trigger is fired by the statement, and others by the node that writes. */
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

/* Its total holds the inner statements, whose time is not its own. Returns whether it has its shim now. */
static bool
CatchUp(const ProfiledQuery *query, BareTrigger *bare)
{
	const Instrumentation *instr = TriggerInstr(bare->relation, bare->index);
	CallStats *stats = &bare->row->stats;
	int64 calls = TriggerCalls(bare->relation, bare->index) + InstrBaseIsOpen(instr);
	int64 own_ns = InstrBaseTotalNs(instr) - bare->seen_ns - stats->total_ns;

	ChargeOwner(ReadNow(running.clock));
	bare->seen_ns = InstrBaseTotalNs(instr);
	stats->total_ns = Max(-own_ns, 0);
	MoveSelfTime(bare->payer, stats, own_ns);
	stats->loops += calls - bare->seen_calls;
	bare->seen_calls = calls;
	if (!InstrBaseIsOpen(instr))
		InstallShim(query, bare->relation, bare->index);
	return !InstrBaseIsOpen(instr);
}

static void
NoticeRelation(ProfiledQuery *query, ResultRelInfo *relation)
{
	int count = relation->ri_TrigDesc ? relation->ri_TrigDesc->numtriggers : 0;

	query->triggers->has_triggers |= count > 0;
	for (int i = 0; i < count; i++)
	{
		const Trigger *trigger = &relation->ri_TrigDesc->triggers[i];
		Row *firing;
		BareTrigger bare;

		if (!OidIsValid(relation->ri_TrigFunctions[i].fn_oid))
			InstallShim(query, relation, i);
		else if (relation->ri_TrigInstrument && relation->ri_TrigFunctions[i].fn_addr != CallTrigger)
		{
			firing = FindFiringRow(query, relation, trigger);
			bare = (BareTrigger){
				relation, i, EnsureTriggerRow(open_record, firing, trigger, relation->ri_RelationDesc), &firing->stats};
			if (bare.row == open_record->overflow)
				continue;
			bare.row->stats.total_ns = 0;
			if (!CatchUp(query, &bare))
				query->triggers->running = bare;
		}
	}
}

/* The lists only grow. */
void
NoticeTriggers(ProfiledQuery *query)
{
	const EState *estate = query->timed.desc->estate;
	const List *lists[] = {estate->es_opened_result_relations, estate->es_tuple_routing_result_relations,
		estate->es_trig_target_relations};
	HookedTriggers *hooked = query->triggers;

	if (hooked == NULL || open_record == NULL || query->placed_in != open_record->serial)
		return;
	if (hooked->running.relation && CatchUp(query, &hooked->running))
		hooked->running.relation = NULL;
	for (int i = 0; i < (int) lengthof(lists); i++)
		while (hooked->relations_seen[i] < list_length(lists[i]))
			NoticeRelation(query, list_nth(lists[i], hooked->relations_seen[i]++));
}

/* A custom scan may take es_instrument to mean EXPLAIN ANALYZE. Beside one, a trigger without a shim has no row. */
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
	const BareTrigger *bare = &query->triggers->running;

	NoticeTriggers(query);
	if (bare->relation == NULL || query->placed_in != open_record->serial)
		return innermost;
	bare->row->stats.caller = &innermost->stats;
	return bare->row;
}

bool
HasTriggers(const ProfiledQuery *query)
{
	return query->triggers && query->triggers->has_triggers;
}
