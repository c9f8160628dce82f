/*
 * resolve.c
 *	  Finds or adds the stack node for a place in a backend's call stack. Runs in the history worker.
 *
 * A backend's slot (backend.h) says where the backend is as a Call and a site. A Call is a statement or function, and a
 * site is a plan node, line or phase within it. Each Call names its caller and the site that called it, and has a
 * Descriptor with its labels. The store (store.h) has a tree with one stack node for each call path. To resolve a site,
 * we resolve the site that called its Call, recursively, and then descend:
 *
 *	  for a statement:   caller's node > statement > plan > plan node > ... > plan node
 *	  for a function:    caller's node > function > line
 *
 * The backend may overwrite a Call or a Descriptor at any time, so both are copied and checked before they are used. A
 * Call's own node is cached in Call.node_key, which usually ends the recursion at once.
 *
 * The Ensure functions return a node, adding it if it is new. The Draft functions only fill in a StackNode for them.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/worker.h"

#define LAST_RANK PG_UINT32_MAX

/* A private copy of a Call and its Descriptor. */
typedef struct CopiedCall
{
	int number; /* the backend's PGPROC number */
	uint32 serial;
	uint32 caller;
	int32 call_site;
	int32 outside_nodes;
	const Descriptor *descriptor; /* NULL if the call was too deep, or its descriptor had no room */
} CopiedCall;

/* The stack node for each phase, indexed by the negated Site. */
static const struct
{
	const Label *label;
	RowKind kind;
	uint32 rank;
	bool is_of_plan; /* goes under the statement's plan, rather than directly under the statement */
} phases[] = {
	[-SITE_PARSING] = {&parsing_label, ROW_OTHER, 0, false},
	[-SITE_PLANNING] = {&planning_label, ROW_PLANNING, 1, false},
	[-SITE_START_UP] = {&start_up_label, ROW_OTHER, 0, true},
	[-SITE_SENDING] = {&sending_label, ROW_OTHER, LAST_RANK - 2, true},
	[-SITE_STORING] = {&storing_label, ROW_OTHER, LAST_RANK - 2, true},
	[-SITE_TRIGGERS] = {&triggers_label, ROW_TRIGGER, LAST_RANK - 1, true},
	[-SITE_COMMIT] = {&commit_label, ROW_OTHER, LAST_RANK, false},
};

/*
 * The rank of statements, functions, plans and blockers. They are shown after parsing, planning, start-up and plan
 * nodes, and before the later phases.
 */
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

/* The table of aliases holds node numbers, so it is rebuilt after each rewrite of the store. */
static struct
{
	alias_hash *table;
	uint32 store_changes; /* HistoryState.changes.count when the table was built */
} aliases;

static uint32 ResolveWithin(const CopiedCall *found, uint32 own, int32 site);

/*
 * Returns the node that "wanted" describes, or NO_STACK_NODE. On entry, wanted->key need only tell the node from its
 * siblings. It is replaced by the hash of the whole path, under which the caller can add the node.
 *
 * A user can craft a statement whose hash collides with another, and must not reach another role's nodes that way. So a
 * node with a different parent or role is no match, and the key is hashed again.
 */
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

/* Finds or adds a node; wanted.key is as for FindChild. OTHER_NODE never gets children, and takes their time itself. */
static uint32
EnsureNode(StackNode wanted, const char *label, const char *remark)
{
	uint32 found = wanted.parent == OTHER_NODE ? OTHER_NODE : FindChild(&wanted);

	return found != NO_STACK_NODE ? found : AddStackNode(GetSharedStore(), wanted, label, remark);
}

/*
 * Describes a node that is part of its parent, such as a plan node or a line. It has no role, so whoever may see the
 * parent may see it.
 */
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

/* Returns the child of "parent" that takes the time of whatever exceeds the limits on depth or on a plan's size. */
static uint32
EnsureBeyondNode(uint32 parent)
{
	return EnsureNode(DraftChild(parent, ROW_OTHER, beyond_label.key, LAST_RANK), beyond_label.text, "");
}

/* Describes a node that has a database and a role of its own, such as a statement or a function. */
static StackNode
DraftCallee(uint32 parent, RowKind kind, uint64 key, Oid database, Oid role)
{
	return (StackNode){
		.key = key, .parent = parent, .database = database, .role = role, .rank = CALLEE_RANK, .kind = kind};
}

/* "key" is a query id or the hash of a text. Each database and role has separate aliases. */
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

	/*
	 * With track_activities off, all statements have the same placeholder text. Other sessions must not find those
	 * nodes, so they get no aliases.
	 */
	if (node->parent != NO_STACK_NODE || node->query_id == 0 || strcmp(text, untracked_label.text) == 0)
		return;
	alias_insert(aliases.table, KeyOfAlias(HashText(text), node), &found)->node = number;
	alias_insert(aliases.table, KeyOfAlias((uint64) node->query_id, node), &found)->node = number;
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
 * Finds or adds the node of a top-level statement.
 *
 * A statement's query id is not always known: not while it is parsed, and not for a prepared utility statement whose id
 * pg_stat_statements has cleared. The statement must have a single node all the same. So a statement without an id uses
 * the node of one that has an id and the same text. Conversely, a statement with an id takes over a node that has the
 * same text and no id yet.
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
	if (wanted.query_id != 0 && strcmp(text, untracked_label.text) != 0 &&
		(node = FindChild(&by_text)) != NO_STACK_NODE && store->nodes[node].query_id == 0)
		STORE(store->nodes[node].query_id, wanted.query_id);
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

/*
 * Returns a palloc'd copy of the descriptor at this offset, or NULL if it has been overwritten. That is known only
 * after copying, so the size that we read may be garbage and must be clamped.
 */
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

/*
 * Copies a backend's call and its descriptor to *found. Returns false if either has been overwritten.
 *
 * When the ring of descriptors comes round to that of a call on the stack, the backend leaves the descriptor in place
 * and advances the call's offset by one lap. The old offset then looks overwritten, so we try a second time.
 */
static bool
CopyCall(int number, uint32 serial, CopiedCall *found)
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

/*
 * Copies the innermost call on a leader's stack that has a parallel plan with this Descriptor.tag. A tag of 0 matches
 * any parallel plan. Returns false if there is no such call.
 */
static bool
FindParallelCall(int leader, uint32 tag, CopiedCall *found)
{
	uint32 serial = LOAD_ACQUIRE(GetHistorySlot(leader)->call);

	for (int depth = 0; depth < MAX_OPEN_CALLS && CopyCall(leader, serial, found); depth++, serial = found->caller)
		if (found->descriptor && found->descriptor->kind == CALLEE_STATEMENT && found->descriptor->tag != 0 &&
			(tag == 0 || tag == found->descriptor->tag))
			return true;
	return false;
}

/*
 * Adds the node for a descriptor's statement or function, and below it the node for its plan, if it has one. Returns
 * the lower of the two.
 */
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

	callee.query_id = descriptor->query_id;
	node = EnsureCallee(callee, DescriptorText(descriptor, descriptor->text));
	if (descriptor->plan_id == 0 || node == parent)
		return node;
	plan = DraftChild(node, ROW_PLAN, (uint64) descriptor->plan_id, CALLEE_RANK);
	plan.id = descriptor->plan_id;
	plan.tables = descriptor->tables;
	snprintf(label, sizeof(label), "Plan " INT64_FORMAT, descriptor->plan_id);
	return EnsureNode(plan, label, "");
}

/*
 * Returns the node that is cached in Call.node_key, or NO_STACK_NODE if there is none or a compaction has removed it.
 */
static uint32
RecallNode(int number, uint32 serial)
{
	const Call *call = &GetHistorySlot(number)->calls[serial % MAX_CALLS];

	return call->seen_serial == serial && call->node_key != 0 ? FindStackNode(GetSharedStore(), call->node_key)
															  : NO_STACK_NODE;
}

/*
 * Returns a call's own node, as ResolveCall does, and caches it in the Call. If the store has no room for the node,
 * this returns NO_STACK_NODE and caches nothing, so a later sample tries again.
 */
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

	/* seen_serial also covers seen_count, which may still be that of the Call's previous occupant. */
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

	return node == NO_STACK_NODE && CopyCall(number, call, &found) ? ResolveCopiedCall(&found) : node;
}

/*
 * Returns the node for a row of the plan's shape (see ShapeRow), adding it and the rows above it under the node "plan".
 */
static uint32
EnsurePlanRowNode(const Descriptor *descriptor, uint32 plan, uint8 row)
{
	const char *label;
	StackNode wanted;
	uint32 parent;

	if (row == PLAN_ROW || row == OVERFLOW_ROW)
		return row == PLAN_ROW ? plan : EnsureBeyondNode(plan);
	parent = EnsurePlanRowNode(descriptor, plan, descriptor->rows[row].parent);
	label = DescriptorText(descriptor, descriptor->rows[row].label);
	wanted = DraftChild(parent, ROW_NODE, descriptor->rows[row].key, 1 + row);
	wanted.node_class = descriptor->rows[row].node_class;
	return EnsureNode(wanted, label, label + strlen(label) + 1);
}

/*
 * Returns the node for a line of a function. A statement that PL/pgSQL's compiler added, such as a final RETURN, has
 * line number 0, and its time goes to the function.
 */
static uint32
EnsureLineNode(uint32 function, int32 site)
{
	StackNode line = DraftChild(function, ROW_LINE, (uint64) site, (uint32) site);
	uint32 node = site >> LINE_SITE_SHIFT > 0 ? FindChild(&line) : function;

	return node != NO_STACK_NODE ? node : AddStackNode(GetSharedStore(), line, LabelLineSite(site), "");
}

/* Returns the node for a site of a call that has a descriptor. "own" is the call's own node, from ResolveCopiedCall. */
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
										  : OVERFLOW_ROW);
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
	if (LOAD(slot->state) != SLOT_IN_STATEMENT || !CopyCall(leader, LOAD(slot->call), &found))
		return NO_STACK_NODE;

	/*
	 * A leader that builds an index may be inside a function that the index calls. Its workers belong under the
	 * statement.
	 */
	for (int depth = 0; depth < MAX_OPEN_CALLS && found.descriptor && found.descriptor->kind == CALLEE_FUNCTION;
		 depth++)
		if (!CopyCall(leader, found.caller, &found))
			return NO_STACK_NODE;
	return found.descriptor && found.descriptor->kind != CALLEE_LEADERS_PLAN ? ResolveCopiedCall(&found)
																			 : NO_STACK_NODE;
}

/*
 * A parallel worker's plan has the same plan_node_ids as its leader's, so its sites are resolved in the leader's call.
 * But a worker sends its rows to the leader and not to the client, so its time outside the nodes stays with the plan.
 */
uint32
ResolveSite(int number, uint32 call, int32 site)
{
	CopiedCall found;
	uint32 own;

	if (!CopyCall(number, call, &found))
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
