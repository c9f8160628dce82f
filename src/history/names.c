/*
 * names.c
 *	  Copies calls and outlines from a trail, and finds or adds their names.
 */
#include "postgres.h"

#include "history/names.h"
#include "history/store.h"
#include "trail/lines.h"

#define LAST_RANK PG_UINT32_MAX

/* A call, and its outline. */
typedef struct Found
{
	int number;
	uint32 serial;
	uint32 caller;
	int32 callers_item;
	int32 outside_nodes;
	const Outline *outline; /* NULL beyond the limits */
} Found;

static Label triggers_label = {"AFTER triggers", 0, 1, 13};
static Label beyond_label = {"Beyond the history's limits", 0, 1, 14};

static const struct
{
	const Label *label;
	RowKind kind;
	uint32 rank;
	bool is_of_plan;
} phases[] = {
	[-PHASE_PARSING] = {&parsing_label, ROW_OTHER, 0, false},
	[-PHASE_PLANNING] = {&planning_label, ROW_PLANNING, 1, false},
	[-PHASE_START_UP] = {&start_up_label, ROW_OTHER, 0, true},
	[-PHASE_SENDING] = {&sending_label, ROW_OTHER, LAST_RANK - 2, true},
	[-PHASE_STORING] = {&storing_label, ROW_OTHER, LAST_RANK - 2, true},
	[-PHASE_TRIGGERS] = {&triggers_label, ROW_TRIGGER, LAST_RANK - 1, true},
	[-PHASE_COMMIT] = {&commit_label, ROW_OTHER, LAST_RANK, false},
};

/* Callees come after a statement's first phases. */
#define CALLEE_RANK (1 << 30)

static uint32 NameWithin(const Found *found, uint32 own, int32 item);

/* Anyone can forge a hash, and must not get at another role's names by it. */
static uint32
FindChild(NameEntry *wanted)
{
	const Sums *sums = GetSharedSums();
	uint64 above = wanted->parent == NO_NAME ? 0 : sums->names[wanted->parent].key;
	uint32 found;

	wanted->key =
		MixKey(MixKey(MixKey(above, wanted->kind), wanted->key), (uint64) wanted->database << 32 | wanted->role);
	while ((found = FindName(sums, wanted->key)) != NO_NAME &&
		(sums->names[found].parent != wanted->parent || sums->names[found].role != wanted->role))
		wanted->key = MixKey(wanted->key, 1);
	return found;
}

/* Takes the key that tells it from its siblings. Nothing stands under the name for what had no room. */
static uint32
EnsureName(NameEntry wanted, const char *label, const char *remark)
{
	uint32 found = wanted.parent == OTHER_NAME ? OTHER_NAME : FindChild(&wanted);

	return found != NO_NAME ? found : AddName(GetSharedSums(), wanted, label, remark);
}

static NameEntry
DraftChild(uint32 parent, RowKind kind, uint64 key, uint32 rank)
{
	return (NameEntry){
		.key = key, .parent = parent, .database = GetSharedSums()->names[parent].database, .rank = rank, .kind = kind};
}

uint32
NamePhase(uint32 statement, Phase phase)
{
	return EnsureName(DraftChild(statement, phases[-phase].kind, phases[-phase].label->key, phases[-phase].rank),
		phases[-phase].label->text, "");
}

static uint32
NameBeyond(uint32 parent)
{
	return EnsureName(DraftChild(parent, ROW_OTHER, beyond_label.key, LAST_RANK), beyond_label.text, "");
}

static NameEntry
DraftCallee(uint32 parent, RowKind kind, uint64 key, Oid database, Oid role)
{
	return (NameEntry){
		.key = key, .parent = parent, .database = database, .role = role, .rank = CALLEE_RANK, .kind = kind};
}

uint32
NameText(uint32 parent, RowKind kind, const char *text, Oid database, Oid role)
{
	return EnsureName(DraftCallee(parent, kind, HashText(text), database, role), text, "");
}

uint32
FindTopStatement(int64 query_id, Oid database, Oid role)
{
	NameEntry wanted = DraftCallee(NO_NAME, ROW_STATEMENT, (uint64) query_id, database, role);

	return FindChild(&wanted);
}

/* Returns NULL if it has been overwritten. Until that is known, its size may be anything. */
static const Outline *
CopyOutline(const Trail *trail, uint64 offset)
{
	const char *start = trail->outlines + offset % OUTLINE_RING_BYTES;
	uint64 size = LOAD(((const Outline *) start)->size);
	Outline *copy;

	size = Min(size, Min(MAX_OUTLINE_BYTES, OUTLINE_RING_BYTES - offset % OUTLINE_RING_BYTES));
	copy = memcpy(palloc(size), start, size);
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	return IsOutlineIntact(trail, offset) ? copy : NULL;
}

/* An open call's outline can pass into the ring's next round while it is read, and is then good at a second try. */
static bool
FindCall(int number, uint32 serial, Found *found)
{
	const Trail *trail = GetSharedTrail(number);
	const Call *call = &trail->calls[serial % MAX_CALLS];

	for (int tries = 0; tries < 2 && serial != NO_CALL && __atomic_load_n(&call->serial, __ATOMIC_ACQUIRE) == serial;
		 tries++)
	{
		uint64 offset = LOAD(call->outline);

		*found = (Found){number, serial, LOAD(call->caller), LOAD(call->callers_item), LOAD(call->outside_nodes)};
		found->outline = offset == NO_OUTLINE ? NULL : CopyOutline(trail, offset);
		__atomic_thread_fence(__ATOMIC_ACQUIRE);
		if (found->outline || offset == NO_OUTLINE)
			return LOAD(call->serial) == serial;
	}
	return false;
}

/* Returns the innermost call with a parallel plan: with this tag, unless that is 0. */
static bool
FindParallelCall(int leader, uint32 tag, Found *found)
{
	uint32 serial = __atomic_load_n(&GetSharedTrail(leader)->call, __ATOMIC_ACQUIRE);

	for (int depth = 0; depth < MAX_OPEN_CALLS && FindCall(leader, serial, found); depth++, serial = found->caller)
		if (found->outline && found->outline->kind == OUTLINE_STATEMENT && found->outline->tag != 0 &&
			(tag == 0 || tag == found->outline->tag))
			return true;
	return false;
}

static uint32
NameCallee(uint32 parent, const Outline *outline)
{
	RowKind kind = outline->kind == OUTLINE_FUNCTION ? ROW_FUNCTION : ROW_STATEMENT;
	NameEntry callee = DraftCallee(parent, kind, outline->key, outline->database, outline->role);
	NameEntry plan;
	uint32 name;
	char label[32];

	callee.id = outline->query_id;
	name = EnsureName(callee, OutlineText(outline, outline->text), "");
	if (outline->plan_id == 0 || name == parent)
		return name;
	plan = DraftChild(name, ROW_PLAN, (uint64) outline->plan_id, CALLEE_RANK);
	plan.id = outline->plan_id;
	snprintf(label, sizeof(label), "Plan " INT64_FORMAT, outline->plan_id);
	return EnsureName(plan, label, "");
}

static uint32
RecallName(int number, uint32 serial)
{
	const Call *call = &GetSharedTrail(number)->calls[serial % MAX_CALLS];

	return call->seen_serial == serial && call->name != 0 ? FindName(GetSharedSums(), call->name) : NO_NAME;
}

/* A call's name is remembered only if it had room. */
static uint32
NameFound(const Found *found)
{
	const Sums *sums = GetSharedSums();
	Call *call = &GetSharedTrail(found->number)->calls[found->serial % MAX_CALLS];
	uint32 name = RecallName(found->number, found->serial);
	uint32 parent = NO_NAME;

	if (name != NO_NAME)
		return name;
	if (found->caller != NO_CALL && (parent = NameItem(found->number, found->caller, found->callers_item)) == NO_NAME)
		return NO_NAME;
	if (found->outline == NULL)
		return parent == NO_NAME ? OTHER_NAME : NameBeyond(parent);
	name = NameCallee(parent, found->outline);
	if (name == parent || name == OTHER_NAME || (found->outline->plan_id != 0 && sums->names[name].kind != ROW_PLAN))
		return NO_NAME;

	if (call->seen_serial != found->serial)
		STORE(call->seen_count, 0);
	STORE(call->seen_serial, found->serial);
	call->name = sums->names[name].key;
	return name;
}

uint32
NameCall(int number, uint32 call)
{
	uint32 name = RecallName(number, call);
	Found found;

	return name == NO_NAME && FindCall(number, call, &found) ? NameFound(&found) : name;
}

static uint32
NameRow(const Outline *outline, uint32 plan, uint8 row)
{
	const char *label;
	uint32 parent;

	if (row == PLAN_ROW || row == BEYOND_ROW)
		return row == PLAN_ROW ? plan : NameBeyond(plan);
	parent = NameRow(outline, plan, outline->rows[row].parent);
	label = OutlineText(outline, outline->rows[row].label);
	return EnsureName(DraftChild(parent, ROW_NODE, outline->rows[row].key, 1 + row), label, label + strlen(label) + 1);
}

/* What the compiler has added to a function has no number. */
static uint32
NameLineIn(uint32 function, int32 item)
{
	NameEntry line = DraftChild(function, ROW_LINE, (uint64) item, (uint32) item);
	uint32 name = item >> LINE_ITEM_SHIFT > 0 ? FindChild(&line) : function;

	return name != NO_NAME ? name : AddName(GetSharedSums(), line, NameLineItem(item), "");
}

/* Takes the name of the call itself. */
static uint32
NameWithin(const Found *found, uint32 own, int32 item)
{
	const Outline *outline = found->outline;
	uint32 statement = outline->plan_id != 0 ? GetSharedSums()->names[own].parent : own;

	if (outline->kind == OUTLINE_FUNCTION)
		return item >= 0 ? NameLineIn(own, item) : own;
	if (item == PHASE_RUN)
		item = found->outside_nodes;
	if (item == PHASE_RUN || (item >= 0 && outline->plan_id == 0))
		return own;
	if (item >= 0)
		return NameRow(outline, own,
			item < outline->node_count ? (uint8) OutlineText(outline, outline->node_rows)[item] : BEYOND_ROW);
	if (item == PHASE_OWN || -item >= (int) lengthof(phases))
		return statement;
	return NamePhase(phases[-item].is_of_plan ? own : statement, item);
}

uint32
NameLeadersWork(int leader)
{
	const Trail *trail = GetSharedTrail(leader);
	Found found;

	if (FindParallelCall(leader, 0, &found))
		return NameItem(leader, found.serial, PHASE_START_UP);
	if (!LOAD(trail->is_in_hook) || !FindCall(leader, LOAD(trail->call), &found))
		return NO_NAME;

	/* A leader that builds an index may be in a function of that. */
	for (int depth = 0; depth < MAX_OPEN_CALLS && found.outline && found.outline->kind == OUTLINE_FUNCTION; depth++)
		if (!FindCall(leader, found.caller, &found))
			return NO_NAME;
	return found.outline && found.outline->kind != OUTLINE_LEADERS ? NameFound(&found) : NO_NAME;
}

/* A parallel worker's plan has its leader's node ids. Its rows go to the leader, and not to the client. */
uint32
NameItem(int number, uint32 call, int32 item)
{
	Found found;
	uint32 own;

	if (!FindCall(number, call, &found))
		return NO_NAME;
	if (found.outline && found.outline->kind == OUTLINE_LEADERS)
	{
		int leader = found.outline->leader;

		if (leader < 0 || found.outline->tag == 0)
			return leader < 0 ? NO_NAME : NameLeadersWork(leader);
		if (!FindParallelCall(leader, found.outline->tag, &found))
			return NO_NAME;
		found.outside_nodes = PHASE_RUN;
	}
	own = NameFound(&found);
	return own == NO_NAME || found.outline == NULL ? own : NameWithin(&found, own, item);
}
