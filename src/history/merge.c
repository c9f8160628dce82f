/*
 * merge.c
 *	  Decides which stack nodes of a window are shown as one, and finds statements by their ids.
 *
 * The store (store.h) keeps a statement apart for each role and database, because those decide who may see it. A reader
 * wants one row for it. So siblings that stand for the same thing are merged, in the reader's private copy: the first
 * of them takes the time of all, and becomes the parent of all their children, which are then merged in turn.
 *
 *	  store                                 window
 *	  COMMIT as alice, 2 s                  COMMIT, 5 s
 *	    Commit                                Commit
 *	  COMMIT as bob, 3 s
 *	    Commit
 *
 * Also merged are a function's nodes from before and after it was renamed, a statement's nodes with and without a known
 * text, and a statement that release 1.2.0 stored by its query id with the same one stored by its statementid (our hash
 * of the normalized text).
 */
#include "postgres.h"

#include "miscadmin.h"

#include "history/window.h"

typedef struct NodeMapEntry
{
	uint64 key;
	uint32 node;
	char status;
} NodeMapEntry;

#define SH_PREFIX nodemap
#define SH_ELEMENT_TYPE NodeMapEntry
#define SH_KEY_TYPE uint64
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) MixKey(key, 0))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

static bool
IsShown(const Window *window, uint32 node)
{
	return window->totals[node].shown_as == node && !IsHiddenNode(window, node);
}

/*
 * For a statement or a ROW_QUERY_ID, sets *query_id and returns the statement that has had that id. Returns NULL for
 * any other node, and if there is no query id.
 */
static const StackNode *
FindOwnerOfQueryId(const Store *store, const StackNode *node, int64 *query_id)
{
	*query_id = node->kind == ROW_QUERY_ID ? node->id : node->kind == ROW_STATEMENT ? node->query_id : 0;
	if (*query_id == 0)
		return NULL;
	return node->kind == ROW_QUERY_ID ? &store->nodes[node->parent] : node;
}

static bool
LacksStatementId(const Window *window, uint32 node)
{
	return window->store.nodes[node].kind == ROW_STATEMENT && window->store.nodes[node].id == 0 &&
		IsShown(window, node);
}

/*
 * Gives the statements that release 1.2.0 stored the statementid of a newer statement with the same query id. One that
 * has no query id gets the statementid of its text. The others keep 0.
 */
static void
IdentifyOldStatements(Window *window)
{
	const Store *store = &window->store;
	uint32 count = store->header->used.nodes;
	nodemap_hash *owners = NULL;
	bool found;

	for (uint32 i = 0; i < count && owners == NULL; i++)
		if (LacksStatementId(window, i))
			owners = nodemap_create(CurrentMemoryContext, 256, NULL);
	for (uint32 i = 0; i < count && owners; i++)
	{
		int64 query_id;
		const StackNode *owner = IsShown(window, i) ? FindOwnerOfQueryId(store, &store->nodes[i], &query_id) : NULL;

		if (owner && owner->id != 0)
			nodemap_insert(owners, (uint64) query_id, &found)->node = owner - store->nodes;
	}
	for (uint32 i = 0; i < count && owners; i++)
	{
		StackNode *node = &store->nodes[i];
		const NodeMapEntry *owner;

		if (!LacksStatementId(window, i))
			continue;
		if (node->query_id == 0)
			node->id = (int64) HashNormalized(CutStatement(LabelOfNode(store, i), 0, 0));
		else if ((owner = nodemap_lookup(owners, (uint64) node->query_id)) != NULL)
			node->id = store->nodes[owner->node].id;
	}
}

/*
 * Numbers all entries of times and counts in the order of their steps, and returns for each node the highest number in
 * its subtree, or 0. Of two nodes, the one with the higher result was seen later.
 */
static uint32 *
FindLastEntries(const Store *store)
{
	uint32 *last = palloc0(store->header->used.nodes * sizeof(uint32));
	uint32 place = 0;

	for (uint32 step = 0; step < store->header->used.steps; step++)
	{
		foreach_entry (cursor, store, step, SECTION_TIMES)
			last[cursor.entry.node] = ++place;
		foreach_entry (cursor, store, step, SECTION_COUNTS)
			last[cursor.entry.node] = ++place;
	}
	for (uint32 node = store->header->used.nodes; node-- > 0;)
		if (store->nodes[node].parent != NO_STACK_NODE)
			last[store->nodes[node].parent] = Max(last[store->nodes[node].parent], last[node]);
	return last;
}

/*
 * Merges the facts of the node "from" into the node "to". The query id and the label are those of the one that was seen
 * last. The query id that gives way is kept in "from", where FindStatementsById finds it.
 */
static void
MergeInto(Window *window, uint32 to, uint32 from, uint32 *last_entries)
{
	StackNode *target = &window->store.nodes[to];
	StackNode *source = &window->store.nodes[from];
	bool is_later = last_entries[from] > last_entries[to];

	window->totals[from].shown_as = to;
	last_entries[to] = Max(last_entries[to], last_entries[from]);
	target->added_at = Min(target->added_at, source->added_at);
	target->has_folded |= source->has_folded;
	target->hourly_until = Max(target->hourly_until, source->hourly_until);
	target->folded_until = Max(target->folded_until, source->folded_until);
	if (IsUncounted(window, source))
		MarkUncounted(target, window->first, window->last);
	if (source->query_id != 0 && (is_later || target->query_id == 0))
	{
		int64 earlier = target->query_id;

		target->query_id = source->query_id;
		source->query_id = earlier;
	}
	if (strcmp(LabelOfNode(&window->store, from), UNKNOWN_TEXT_LABEL) != 0 &&
		(is_later || strcmp(LabelOfNode(&window->store, to), UNKNOWN_TEXT_LABEL) == 0))
	{
		target->label = source->label;
		target->database = source->database;
	}
}

/* Returns the key under which a node is merged with its siblings. Its parent must have been merged already. */
static uint64
KeyForMerging(const Store *store, uint32 number, bool by_role)
{
	const StackNode *node = &store->nodes[number];
	uint64 key = MixKey(HashNodeIdentity(store, number), node->parent);

	if (node->kind == ROW_STATEMENT && node->id == 0)
		key = MixKey(key, (uint64) node->query_id);
	return by_role ? MixKey(key, (uint64) node->database << 32 | node->role) : key;
}

void
MergeNodes(Window *window, bool by_role)
{
	uint32 count = window->store.header->used.nodes;
	uint32 *last_entries = NULL;
	nodemap_hash *firsts = nodemap_create(CurrentMemoryContext, count, NULL);

	IdentifyOldStatements(window);
	for (uint32 i = 0; i < count; i++)
	{
		StackNode *node = &window->store.nodes[i];
		Total *total = &window->totals[i];

		CHECK_FOR_INTERRUPTS();
		if (node->parent != NO_STACK_NODE)
			node->parent = window->totals[node->parent].shown_as;
		if (total->shown_as != i)
			total->shown_as = window->totals[total->shown_as].shown_as;
		else if (i >= FIXED_NODES && node->kind != ROW_NAME)
		{
			bool found;
			NodeMapEntry *first = nodemap_insert(firsts, KeyForMerging(&window->store, i, by_role), &found);

			if (found && last_entries == NULL)
				last_entries = FindLastEntries(&window->store);
			if (found)
				MergeInto(window, first->node, i, last_entries);
			else
				first->node = i;
		}
		total->top = node->parent == NO_STACK_NODE ? total->shown_as : window->totals[node->parent].top;
	}
	nodemap_destroy(firsts);
}

bool *
FindStatementsById(const Window *window, int64 id)
{
	const Store *store = &window->store;
	bool *matches = palloc0(store->header->used.nodes * sizeof(bool));

	for (uint32 i = 0; i < store->header->used.nodes; i++)
	{
		const StackNode *node = &store->nodes[i];
		int64 query_id;
		const StackNode *owner = FindOwnerOfQueryId(store, node, &query_id);
		uint32 shown_as = window->totals[owner ? owner - store->nodes : i].shown_as;
		bool is_statement = node->kind == ROW_STATEMENT || (node->kind == ROW_OTHER && node->parent == NO_STACK_NODE);

		if ((owner && query_id == id) || (is_statement && node->id == id))
			matches[shown_as] = !IsHiddenNode(window, shown_as);
	}
	return matches;
}
