/*
 * resolve.c
 *	  Finds or adds the stack node for a place in a backend's call stack. Runs in the history worker.
 *
 * A backend's slot (backend.h) says where the backend is as a Call and a site. A Call is a statement or function, and a
 * site is a plan node, line or phase within it. Each Call names its caller and the site that called it, and has ids by
 * which we find the Descriptors with its labels. The store (store.h) has a tree with one stack node for each call path.
 * To resolve a site, we resolve the site that called its Call, recursively, and then descend:
 *
 *	  for a statement:   caller's node > statement > plan > plan node > ... > plan node
 *	  for a function:    caller's node > function > line
 *
 * The backend may replace a Call at any time, so it is copied before it is used. A Call's own node is cached in
 * Call.node_key, which usually ends the recursion at once. A descriptor is missing if the backend's queue was full. The
 * time and the counts then go to a placeholder, which for a statement has the right statementid all the same.
 *
 * The Ensure functions return a node's number, adding the node if it is new. The Draft functions only fill in a
 * StackNode for them.
 */
#include "postgres.h"

#include "history/worker.h"

#define LAST_RANK PG_UINT32_MAX

#define UNKNOWN_PLAN_LABEL "(a plan that is not known)"

/* A call in a parallel worker is resolved through one of its leader's, so a path can have the calls of two stacks. */
#define MAX_RESOLVED_DEPTH (2 * MAX_OPEN_CALLS)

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

static CallNodes ResolveAtDepth(const CopiedCall *call, int depth);

/*
 * A user can craft a statement whose hash collides with another, and must not reach another role's nodes that way. So a
 * node with a different parent, role or kind is no match, and the key is hashed again.
 */
uint32
FindChildNode(StackNode *wanted)
{
	const Store *store = GetSharedStore();
	uint64 above = wanted->parent == NO_STACK_NODE ? 0 : store->nodes[wanted->parent].key;
	uint32 found;

	wanted->key =
		MixKey(MixKey(MixKey(above, wanted->kind), wanted->key), (uint64) wanted->database << 32 | wanted->role);
	while ((found = FindStackNode(store, wanted->key)) != NO_STACK_NODE &&
		(store->nodes[found].parent != wanted->parent || store->nodes[found].role != wanted->role ||
			store->nodes[found].kind != wanted->kind))
		wanted->key = MixKey(wanted->key, 1);
	return found;
}

/*
 * Finds or adds a node; wanted.key is as for FindChildNode. OTHER_NODE never gets children, and takes their time
 * itself.
 */
static uint32
EnsureNode(StackNode wanted, NodeTexts texts)
{
	uint32 found = wanted.parent == OTHER_NODE ? OTHER_NODE : FindChildNode(&wanted);

	return found != NO_STACK_NODE ? found : AddStackNode(GetSharedStore(), wanted, texts);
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
		(NodeTexts){phases[-phase].label->text});
}

uint32
EnsureStageNode(uint32 statement, const char *label, uint32 rank)
{
	return EnsureNode(
		DraftChild(statement, ROW_OTHER, HashText(label), phases[-SITE_PLANNING].rank + 1 + rank), (NodeTexts){label});
}

/* Returns the child of "parent" that takes the time of whatever exceeds the limits on depth or on a plan's size. */
static uint32
EnsureBeyondNode(uint32 parent)
{
	return EnsureNode(DraftChild(parent, ROW_OTHER, beyond_label.key, LAST_RANK), (NodeTexts){beyond_label.text});
}

/* Describes a node that has a database and a role of its own, such as a statement or a function. */
static StackNode
DraftCallee(uint32 parent, RowKind kind, uint64 key, Oid database, Oid role)
{
	return (StackNode){
		.key = key, .parent = parent, .database = database, .role = role, .rank = CALLEE_RANK, .kind = kind};
}

uint32
EnsureTextNode(uint32 parent, RowKind kind, const char *text, Oid database, Oid role)
{
	StackNode wanted = DraftCallee(parent, kind, HashText(text), database, role);

	wanted.id = kind == ROW_STATEMENT ? (int64) wanted.key : 0;
	return EnsureNode(wanted, (NodeTexts){text});
}

/* Describes the node of a statement, a function or a request. "id" is as in CallFacts. */
static StackNode
DraftIdentified(uint32 parent, RowKind kind, uint64 id, Oid database, Oid role)
{
	StackNode wanted = DraftCallee(parent, kind, id, database, role);

	wanted.id = (int64) id;
	return wanted;
}

uint32
EnsureTopStatement(uint64 statement_id, const char *text, Oid database, Oid role)
{
	return EnsureNode(DraftIdentified(NO_STACK_NODE, ROW_STATEMENT, statement_id, database, role), (NodeTexts){text});
}

uint32
EnsureRequestNode(const Label *label, Oid database, Oid role)
{
	return EnsureNode(DraftIdentified(NO_STACK_NODE, ROW_OTHER, label->key, database, role), (NodeTexts){label->text});
}

static void
RememberQueryId(uint32 statement, int64 query_id)
{
	StackNode wanted = DraftChild(statement, ROW_QUERY_ID, (uint64) query_id, LAST_RANK);

	wanted.id = query_id;
	EnsureNode(wanted, (NodeTexts){NULL});
}

/*
 * StackNode.query_id has the latest query id, and each other one is kept as a child of the kind ROW_QUERY_ID. Most
 * statements only ever have one. The plan inside a DECLARE or an EXPLAIN (is_enclosed) has another id than the utility
 * statement, and does not displace that.
 */
void
NoteQueryId(uint32 statement, const CallFacts *facts)
{
	StackNode *node = &GetSharedStore()->nodes[statement];

	if (node->kind != ROW_STATEMENT || facts->query_id == 0 || facts->query_id == node->query_id)
		return;
	if (node->query_id != 0)
		RememberQueryId(statement, facts->is_enclosed ? facts->query_id : node->query_id);
	if (node->query_id == 0 || !facts->is_enclosed)
		STORE(node->query_id, facts->query_id);
}

/*
 * Returns the node of a call's statement, function or request, or NO_STACK_NODE if the store has no room for it. Clears
 * *is_final if the descriptor is missing, so that the node is a placeholder which must not be cached. A function gets a
 * new node when it is renamed, and readers join the two by its oid.
 */
static uint32
EnsureCalleeNode(uint32 parent, const CopiedCall *call, bool *is_final)
{
	const CallFacts *facts = &call->facts;
	RowKind kind = facts->kind == CALLEE_FUNCTION ? ROW_FUNCTION
		: facts->kind == CALLEE_REQUEST			  ? ROW_OTHER
												  : ROW_STATEMENT;
	StackNode wanted = DraftIdentified(parent, kind, facts->id, facts->database, facts->role);
	StackNode probe = wanted;
	uint32 node = kind == ROW_FUNCTION ? NO_STACK_NODE : FindChildNode(&probe);
	const Descriptor *descriptor = node == NO_STACK_NODE ? FindDescriptor(call->number, KeyOfText(facts)) : NULL;
	const char *text = descriptor ? DescriptorText(descriptor, descriptor->text) : UNKNOWN_TEXT_LABEL;

	if (node != NO_STACK_NODE)
		return node;
	*is_final &= descriptor != NULL;
	if (descriptor == NULL || kind == ROW_FUNCTION)
		wanted.key = MixKey(wanted.key, HashText(text));
	node = EnsureNode(wanted, (NodeTexts){text});
	return node == parent || node == OTHER_NODE ? NO_STACK_NODE : node;
}

/* Returns the node of an index. Without a descriptor, clears *is_final and returns "parent", which keeps the time. */
static uint32
EnsureIndexNode(uint32 parent, const CopiedCall *call, bool *is_final)
{
	const Descriptor *descriptor = FindDescriptor(call->number, KeyOfText(&call->facts));
	uint32 node = parent;

	if (descriptor)
		node = EnsureNode(DraftChild(parent, ROW_INDEX, call->facts.id, CALLEE_RANK),
			SplitTexts(DescriptorText(descriptor, descriptor->text)));
	*is_final &= node != parent;
	return node;
}

/* Returns the node of a call's plan, or NO_STACK_NODE if the store has no room for it. *is_final is as above. */
static uint32
EnsurePlanNode(uint32 statement, const CopiedCall *call, bool *is_final)
{
	const Descriptor *descriptor = FindDescriptor(call->number, KeyOfPlan(&call->facts));
	StackNode plan = DraftChild(statement, ROW_OTHER, HashText(UNKNOWN_PLAN_LABEL), CALLEE_RANK);
	char label[32] = UNKNOWN_PLAN_LABEL;
	uint32 node;

	*is_final &= descriptor != NULL;
	if (descriptor)
	{
		plan.kind = ROW_PLAN;
		plan.key = plan.id = descriptor->plan_id;
		plan.tables = descriptor->tables;
		snprintf(label, sizeof(label), "Plan " INT64_FORMAT, descriptor->plan_id);
	}
	node = EnsureNode(plan, (NodeTexts){label});
	return node == statement ? NO_STACK_NODE : node;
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
	return EnsureNode(wanted, SplitTexts(label));
}

/*
 * Returns the node for a line of a function. A statement that PL/pgSQL's compiler added, such as a final RETURN, has
 * line number 0, and its time goes to the function.
 */
static uint32
EnsureLineNode(uint32 function, int32 site)
{
	StackNode line = DraftChild(function, ROW_LINE, (uint64) site, (uint32) site);
	uint32 node = site >> LINE_SITE_SHIFT > 0 ? FindChildNode(&line) : function;

	return node != NO_STACK_NODE ? node : AddStackNode(GetSharedStore(), line, (NodeTexts){LabelLineSite(site)});
}

/* Returns the node for a site of a call, given the call's own nodes. */
static uint32
ResolveWithin(const CopiedCall *call, CallNodes nodes, int32 site)
{
	bool has_plan = nodes.own != NO_STACK_NODE && GetSharedStore()->nodes[nodes.own].kind == ROW_PLAN;
	const Descriptor *plan;

	if (nodes.own == NO_STACK_NODE || call->facts.kind == CALLEE_TOO_DEEP)
		return nodes.own;
	if (call->facts.kind == CALLEE_FUNCTION)
		return site >= 0 ? EnsureLineNode(nodes.own, site) : nodes.own;
	if (site == SITE_RUN)
		site = call->outside_nodes;
	if (site == SITE_OWN || -site >= (int) lengthof(phases))
		return nodes.callee;
	if (site < SITE_OWN)
		return EnsurePhaseNode(phases[-site].is_of_plan ? nodes.own : nodes.callee, site);
	if (site == SITE_RUN || !has_plan || (plan = FindDescriptor(call->number, KeyOfPlan(&call->facts))) == NULL)
		return nodes.own;
	return EnsurePlanRowNode(
		plan, nodes.own, site < plan->node_count ? (uint8) DescriptorText(plan, plan->node_rows)[site] : OVERFLOW_ROW);
}

/*
 * A parallel worker's plan has the same plan_node_ids as its leader's, so its sites are resolved in the leader's call.
 * But a worker sends its rows to the leader and not to the client, so its time outside the nodes stays with the plan.
 */
static uint32
ResolveSiteAtDepth(int number, uint32 serial, int32 site, int depth)
{
	CopiedCall call;

	if (depth > MAX_RESOLVED_DEPTH || !CopyCall(number, serial, &call))
		return NO_STACK_NODE;
	if (call.facts.kind == CALLEE_LEADERS_PLAN || call.facts.kind == CALLEE_LEADERS_WORK)
	{
		bool runs_plan = call.facts.kind == CALLEE_LEADERS_PLAN;

		if (!CopyCall((int) call.facts.variant, (uint32) call.facts.id, &call))
			return NO_STACK_NODE;
		call.outside_nodes = SITE_RUN;
		site = runs_plan ? site : SiteOfWorkers(&call);
	}
	return ResolveWithin(&call, ResolveAtDepth(&call, depth), site);
}

uint32
ResolveSite(int number, uint32 call, int32 site)
{
	return ResolveSiteAtDepth(number, call, site, 0);
}

uint32
ResolveLeadersWork(int leader)
{
	CopiedCall call;

	return FindLeadersCall(leader, 0, &call) ? ResolveSite(leader, call.serial, SiteOfWorkers(&call)) : NO_STACK_NODE;
}

void
AdoptCall(Call *call, uint32 serial)
{
	if (call->seen_serial == serial)
		return;
	STORE(call->seen_count, 0);
	call->node_key = 0;
	STORE_RELEASE(call->seen_serial, serial);
}

/*
 * Returns the node that is cached in Call.node_key, or NO_STACK_NODE if there is none or a compaction has removed it.
 */
static uint32
RecallNode(const CopiedCall *copy)
{
	const Call *call = &GetHistorySlot(copy->number)->calls[copy->serial % MAX_CALLS];

	return call->seen_serial == copy->serial && call->node_key != 0 ? FindStackNode(GetSharedStore(), call->node_key)
																	: NO_STACK_NODE;
}

bool
IsDescribed(const CopiedCall *call)
{
	return RecallNode(call) != NO_STACK_NODE ||
		(FindDescriptor(call->number, KeyOfText(&call->facts)) &&
			(!HasPlan(&call->facts) || FindDescriptor(call->number, KeyOfPlan(&call->facts))));
}

/* Does the work of ResolveCall. A placeholder is not cached, so that a later sample tries again. */
static CallNodes
ResolveAtDepth(const CopiedCall *copy, int depth)
{
	const Store *store = GetSharedStore();
	const CallFacts *facts = &copy->facts;
	Call *call = &GetHistorySlot(copy->number)->calls[copy->serial % MAX_CALLS];
	CallNodes nodes = {NO_STACK_NODE, RecallNode(copy)};
	uint32 parent = NO_STACK_NODE;
	bool is_final = true;

	if (nodes.own != NO_STACK_NODE)
		return (CallNodes){HasPlan(facts) ? store->nodes[nodes.own].parent : nodes.own, nodes.own};
	if (facts->caller != NO_CALL)
		parent = ResolveSiteAtDepth(
			copy->number, facts->caller, facts->is_enclosed ? SITE_OWN : facts->call_site, depth + 1);
	if (facts->caller != NO_CALL && parent == NO_STACK_NODE)
		return nodes;

	if (facts->kind == CALLEE_TOO_DEEP)
		nodes.callee = EnsureBeyondNode(parent);
	else if (facts->kind == CALLEE_INDEX)
		nodes.callee = EnsureIndexNode(parent, copy, &is_final);
	else
		nodes.callee = facts->is_enclosed ? parent : EnsureCalleeNode(parent, copy, &is_final);
	if (nodes.callee == NO_STACK_NODE)
		return nodes;
	NoteQueryId(nodes.callee, facts);
	nodes.own = HasPlan(facts) ? EnsurePlanNode(nodes.callee, copy, &is_final) : nodes.callee;
	if (nodes.own != NO_STACK_NODE && is_final)
	{
		AdoptCall(call, copy->serial);
		call->node_key = store->nodes[nodes.own].key;
	}
	return nodes;
}

CallNodes
ResolveCall(const CopiedCall *call)
{
	return ResolveAtDepth(call, 0);
}
