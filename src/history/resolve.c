/*
 * resolve.c
 *	  Copies calls and outlines from a trail, and finds or adds their names.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/backend.h"
#include "history/store.h"
#include "history/worker.h"

#define LAST_RANK PG_UINT32_MAX

/* A call, and its outline. */
typedef struct CopiedCall
{
	int number;
	uint32 serial;
	uint32 caller;
	int32 call_site;
	int32 outside_nodes;
	const Descriptor *descriptor; /* NULL beyond the limits */
} CopiedCall;

static const struct
{
	const Label *label;
	RowKind kind;
	uint32 rank;
	bool is_of_plan;
} phases[] = {
	[-SITE_PARSING] = {&parsing_label, ROW_OTHER, 0, false},
	[-SITE_PLANNING] = {&planning_label, ROW_PLANNING, 1, false},
	[-SITE_START_UP] = {&start_up_label, ROW_OTHER, 0, true},
	[-SITE_SENDING] = {&sending_label, ROW_OTHER, LAST_RANK - 2, true},
	[-SITE_STORING] = {&storing_label, ROW_OTHER, LAST_RANK - 2, true},
	[-SITE_TRIGGERS] = {&triggers_label, ROW_TRIGGER, LAST_RANK - 1, true},
	[-SITE_COMMIT] = {&commit_label, ROW_OTHER, LAST_RANK, false},
};

/* Callees come after a statement's first phases. */
#define CALLEE_RANK (1 << 30)

/* A second way to find a top-level statement's node; see EnsureTopStatement. */
typedef struct AliasEntry
{
	uint64 key;
	uint32 node;
	char status;
} AliasEntry;

#define SH_PREFIX alias
#define SH_ELEMENT_TYPE AliasEntry
#define SH_KEY_TYPE uint64
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) (key))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* The table holds node numbers, so it is built anew after each rewrite of the store. */
static struct
{
	alias_hash *table;
	uint32 store_changes;
} aliases;

static uint32 ResolveWithin(const CopiedCall *found, uint32 own, int32 site);

/* Anyone can forge a hash, and must not get at another role's names by it. */
static uint32
FindChild(StackNode *wanted)
{
	const Store *store = GetSharedStore();
	uint64 above = wanted->parent == NO_STACK_NODE ? 0 : store->nodes[wanted->parent].key;
	uint32 found;

	wanted->key =
		MixKey(MixKey(MixKey(above, wanted->kind), wanted->key), (uint64) wanted->database << 32 | wanted->role);
	while ((found = FindStackNode(store, wanted->key)) != NO_STACK_NODE &&
		(store->nodes[found].parent != wanted->parent || store->nodes[found].role != wanted->role))
		wanted->key = MixKey(wanted->key, 1);
	return found;
}

/* Takes the key that tells it from its siblings. Nothing stands under the name for what had no room. */
static uint32
EnsureNode(StackNode wanted, const char *label, const char *remark)
{
	uint32 found = wanted.parent == OTHER_NODE ? OTHER_NODE : FindChild(&wanted);

	return found != NO_STACK_NODE ? found : AddStackNode(GetSharedStore(), wanted, label, remark);
}

static StackNode
DraftChild(uint32 parent, RowKind kind, uint64 key, uint32 rank)
{
	return (StackNode){
		.key = key, .parent = parent, .database = GetSharedStore()->nodes[parent].database, .rank = rank, .kind = kind};
}

uint32
EnsurePhaseNode(uint32 statement, Site phase)
{
	return EnsureNode(DraftChild(statement, phases[-phase].kind, phases[-phase].label->key, phases[-phase].rank),
		phases[-phase].label->text, "");
}

static uint32
EnsureBeyondNode(uint32 parent)
{
	return EnsureNode(DraftChild(parent, ROW_OTHER, beyond_label.key, LAST_RANK), beyond_label.text, "");
}

static StackNode
DraftCallee(uint32 parent, RowKind kind, uint64 key, Oid database, Oid role)
{
	return (StackNode){
		.key = key, .parent = parent, .database = database, .role = role, .rank = CALLEE_RANK, .kind = kind};
}

static uint64
KeyOfAlias(uint64 key, const StackNode *statement)
{
	return MixKey(key, (uint64) statement->database << 32 | statement->role);
}

/* Lets a top-level statement that has a query id be found both by that and by its text. */
static void
AddAliases(uint32 number)
{
	const Store *store = GetSharedStore();
	const StackNode *node = &store->nodes[number];
	const char *text = LabelOfNode(store, number);
	bool found;

	/* All statements of sessions without track_activities have one text, and must not be found by other sessions. */
	if (node->parent != NO_STACK_NODE || node->id == 0 || strcmp(text, untracked_label.text) == 0)
		return;
	alias_insert(aliases.table, KeyOfAlias(HashText(text), node), &found)->node = number;
	alias_insert(aliases.table, KeyOfAlias((uint64) node->id, node), &found)->node = number;
}

/* Returns the top-level statement that "wanted" describes, by its query id or its text's hash; or NO_STACK_NODE. */
static uint32
FindAlias(const StackNode *wanted, uint64 key)
{
	const Store *store = GetSharedStore();
	const AliasEntry *alias;

	if (aliases.table == NULL || aliases.store_changes != GetHistoryState()->changes.count)
	{
		if (aliases.table)
			alias_destroy(aliases.table);
		aliases.table = alias_create(TopMemoryContext, 256, NULL);
		aliases.store_changes = GetHistoryState()->changes.count;
		for (uint32 number = FIXED_NODES; number < store->header->used.nodes; number++)
			AddAliases(number);
	}
	alias = alias_lookup(aliases.table, KeyOfAlias(key, wanted));
	return alias && store->nodes[alias->node].role == wanted->role ? alias->node : NO_STACK_NODE;
}

/*
 * A statement's query id is not always at hand: not while it is parsed, and not for a prepared
 * utility statement whose id pg_stat_statements has cleared. It must be one row all the same.
 * So a statement without an id joins one that has the same text, and the other way round.
 */
static uint32
EnsureTopStatement(StackNode wanted, const char *text)
{
	Store *store = GetSharedStore();
	StackNode by_text = wanted;
	uint32 node = FindAlias(&wanted, wanted.key);

	if (node != NO_STACK_NODE)
		return node;
	by_text.key = HashText(text);
	if (wanted.id != 0 && strcmp(text, untracked_label.text) != 0 && (node = FindChild(&by_text)) != NO_STACK_NODE &&
		store->nodes[node].id == 0)
		STORE(store->nodes[node].id, wanted.id);
	else
		node = EnsureNode(wanted, text, "");
	AddAliases(node);
	return node;
}

uint32
FindTopStatement(int64 query_id, Oid database, Oid role)
{
	return FindAlias(&(StackNode){.database = database, .role = role}, (uint64) query_id);
}

static uint32
EnsureCallee(StackNode wanted, const char *label)
{
	if (wanted.parent == NO_STACK_NODE && wanted.kind == ROW_STATEMENT)
		return EnsureTopStatement(wanted, label);
	return EnsureNode(wanted, label, "");
}

uint32
EnsureTextNode(uint32 parent, RowKind kind, const char *text, Oid database, Oid role)
{
	return EnsureCallee(DraftCallee(parent, kind, HashText(text), database, role), text);
}

/* Returns NULL if it has been overwritten. Until that is known, its size may be anything. */
static const Descriptor *
CopyDescriptor(const HistorySlot *slot, uint64 offset)
{
	const char *start = slot->descriptors + offset % DESCRIPTOR_RING_BYTES;
	uint64 size = LOAD(((const Descriptor *) start)->size);
	Descriptor *copy;

	size = Min(size, Min(MAX_DESCRIPTOR_BYTES, DESCRIPTOR_RING_BYTES - offset % DESCRIPTOR_RING_BYTES));
	copy = memcpy(palloc(size), start, size);
	ReadBarrier();
	return IsDescriptorIntact(slot, offset) ? copy : NULL;
}

/* An open call's outline can pass into the ring's next round while it is read, and is then good at a second try. */
static bool
FindCall(int number, uint32 serial, CopiedCall *found)
{
	const HistorySlot *slot = GetHistorySlot(number);
	const Call *call = &slot->calls[serial % MAX_CALLS];

	for (int tries = 0; tries < 2 && serial != NO_CALL; tries++)
	{
		uint32 seen = BeginRead(&call->changes);
		uint64 offset = LOAD(call->descriptor);

		if (LOAD(call->serial) != serial)
			return false;
		*found = (CopiedCall){number, serial, LOAD(call->caller), LOAD(call->call_site), LOAD(call->outside_nodes)};
		found->descriptor = offset == NO_DESCRIPTOR ? NULL : CopyDescriptor(slot, offset);
		if (found->descriptor || offset == NO_DESCRIPTOR)
			return ReadWasStable(&call->changes, seen);
	}
	return false;
}

/* Returns the innermost call with a parallel plan: with this tag, unless that is 0. */
static bool
FindParallelCall(int leader, uint32 tag, CopiedCall *found)
{
	uint32 serial = LOAD_ACQUIRE(GetHistorySlot(leader)->call);

	for (int depth = 0; depth < MAX_OPEN_CALLS && FindCall(leader, serial, found); depth++, serial = found->caller)
		if (found->descriptor && found->descriptor->kind == CALLEE_STATEMENT && found->descriptor->tag != 0 &&
			(tag == 0 || tag == found->descriptor->tag))
			return true;
	return false;
}

static uint32
EnsureCalleeNode(uint32 parent, const Descriptor *descriptor)
{
	RowKind kind = descriptor->kind == CALLEE_FUNCTION ? ROW_FUNCTION
		: descriptor->kind == CALLEE_REQUEST		   ? ROW_OTHER
													   : ROW_STATEMENT;
	StackNode callee = DraftCallee(parent, kind, descriptor->key, descriptor->database, descriptor->role);
	StackNode plan;
	uint32 node;
	char label[32];

	callee.id = descriptor->query_id;
	node = EnsureCallee(callee, DescriptorText(descriptor, descriptor->text));
	if (descriptor->plan_id == 0 || node == parent)
		return node;
	plan = DraftChild(node, ROW_PLAN, (uint64) descriptor->plan_id, CALLEE_RANK);
	plan.id = descriptor->plan_id;
	snprintf(label, sizeof(label), "Plan " INT64_FORMAT, descriptor->plan_id);
	return EnsureNode(plan, label, "");
}

static uint32
RecallNode(int number, uint32 serial)
{
	const Call *call = &GetHistorySlot(number)->calls[serial % MAX_CALLS];

	return call->seen_serial == serial && call->node_key != 0 ? FindStackNode(GetSharedStore(), call->node_key)
															  : NO_STACK_NODE;
}

/* A call's name is remembered only if it had room. */
static uint32
ResolveCopiedCall(const CopiedCall *found)
{
	const Store *store = GetSharedStore();
	Call *call = &GetHistorySlot(found->number)->calls[found->serial % MAX_CALLS];
	uint32 node = RecallNode(found->number, found->serial);
	uint32 parent = NO_STACK_NODE;

	if (node != NO_STACK_NODE)
		return node;
	if (found->caller != NO_CALL &&
		(parent = ResolveSite(found->number, found->caller, found->call_site)) == NO_STACK_NODE)
		return NO_STACK_NODE;
	if (found->descriptor == NULL)
		return parent == NO_STACK_NODE ? OTHER_NODE : EnsureBeyondNode(parent);
	node = EnsureCalleeNode(parent, found->descriptor);
	if (node == parent || node == OTHER_NODE ||
		(found->descriptor->plan_id != 0 && store->nodes[node].kind != ROW_PLAN))
		return NO_STACK_NODE;

	if (call->seen_serial != found->serial)
		STORE(call->seen_count, 0);
	STORE(call->seen_serial, found->serial);
	call->node_key = store->nodes[node].key;
	return node;
}

uint32
ResolveCall(int number, uint32 call)
{
	uint32 node = RecallNode(number, call);
	CopiedCall found;

	return node == NO_STACK_NODE && FindCall(number, call, &found) ? ResolveCopiedCall(&found) : node;
}

static uint32
EnsurePlanRowNode(const Descriptor *descriptor, uint32 plan, uint8 row)
{
	const char *label;
	StackNode wanted;
	uint32 parent;

	if (row == PLAN_ROW || row == BEYOND_ROW)
		return row == PLAN_ROW ? plan : EnsureBeyondNode(plan);
	parent = EnsurePlanRowNode(descriptor, plan, descriptor->rows[row].parent);
	label = DescriptorText(descriptor, descriptor->rows[row].label);
	wanted = DraftChild(parent, ROW_NODE, descriptor->rows[row].key, 1 + row);
	wanted.node_class = descriptor->rows[row].node_class;
	return EnsureNode(wanted, label, label + strlen(label) + 1);
}

/* What the compiler has added to a function has no number. */
static uint32
EnsureLineNode(uint32 function, int32 site)
{
	StackNode line = DraftChild(function, ROW_LINE, (uint64) site, (uint32) site);
	uint32 node = site >> LINE_SITE_SHIFT > 0 ? FindChild(&line) : function;

	return node != NO_STACK_NODE ? node : AddStackNode(GetSharedStore(), line, LabelLineSite(site), "");
}

/* Takes the name of the call itself. */
static uint32
ResolveWithin(const CopiedCall *found, uint32 own, int32 site)
{
	const Descriptor *descriptor = found->descriptor;
	uint32 statement = descriptor->plan_id != 0 ? GetSharedStore()->nodes[own].parent : own;

	if (descriptor->kind == CALLEE_FUNCTION)
		return site >= 0 ? EnsureLineNode(own, site) : own;
	if (site == SITE_RUN)
		site = found->outside_nodes;
	if (site == SITE_RUN || (site >= 0 && descriptor->plan_id == 0))
		return own;
	if (site >= 0)
		return EnsurePlanRowNode(descriptor, own,
			site < descriptor->node_count ? (uint8) DescriptorText(descriptor, descriptor->node_rows)[site]
										  : BEYOND_ROW);
	if (site == SITE_OWN || -site >= (int) lengthof(phases))
		return statement;
	return EnsurePhaseNode(phases[-site].is_of_plan ? own : statement, site);
}

uint32
ResolveLeadersWork(int leader)
{
	const HistorySlot *slot = GetHistorySlot(leader);
	CopiedCall found;

	if (FindParallelCall(leader, 0, &found))
		return ResolveSite(leader, found.serial, SITE_START_UP);
	if (LOAD(slot->state) != SLOT_IN_STATEMENT || !FindCall(leader, LOAD(slot->call), &found))
		return NO_STACK_NODE;

	/* A leader that builds an index may be in a function of that. */
	for (int depth = 0; depth < MAX_OPEN_CALLS && found.descriptor && found.descriptor->kind == CALLEE_FUNCTION;
		 depth++)
		if (!FindCall(leader, found.caller, &found))
			return NO_STACK_NODE;
	return found.descriptor && found.descriptor->kind != CALLEE_LEADERS_PLAN ? ResolveCopiedCall(&found)
																			 : NO_STACK_NODE;
}

/* A parallel worker's plan has its leader's node ids. Its rows go to the leader, and not to the client. */
uint32
ResolveSite(int number, uint32 call, int32 site)
{
	CopiedCall found;
	uint32 own;

	if (!FindCall(number, call, &found))
		return NO_STACK_NODE;
	if (found.descriptor && found.descriptor->kind == CALLEE_LEADERS_PLAN)
	{
		int leader = found.descriptor->leader;

		if (leader < 0 || found.descriptor->tag == 0)
			return leader < 0 ? NO_STACK_NODE : ResolveLeadersWork(leader);
		if (!FindParallelCall(leader, found.descriptor->tag, &found))
			return NO_STACK_NODE;
		found.outside_nodes = SITE_RUN;
	}
	own = ResolveCopiedCall(&found);
	return own == NO_STACK_NODE || found.descriptor == NULL ? own : ResolveWithin(&found, own, site);
}
