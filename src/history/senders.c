/*
 * senders.c
 *	  Groups a window's sampled time by who sent it, and names the senders. See groups.h.
 *
 * A "sender" is the application that a statement came from, with its database and role, and the tags that came with the
 * statement. The store keeps those names in ROW_NAME nodes, to which a Sender (store.h) refers.
 */
#include "postgres.h"

#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "history/groups.h"

typedef struct LoadBuilder
{
	const Window *window;
	Groups *load;
	bool has_periods;
	const bool *has_hidden_waits; /* by top-level statement */
} LoadBuilder;

static inline bool
IsHiddenName(const Window *window, uint32 name)
{
	return name != NO_TAGS && window->totals[name].shown_as == HIDDEN_NODE;
}

/*
 * Returns an array that says for each top-level statement whether some of its waits are hidden, as are those of a
 * function that ran as a role which the user may not see. SECTION_SENDERS does not tell those from the statement's
 * other waits, so all of them must be hidden.
 */
static bool *
FindHiddenWaits(const Window *window)
{
	bool *has_hidden_waits = palloc0(window->store.header->used.nodes * sizeof(bool));

	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		if (window->totals[node].waits != NO_WAITS && HidesWaits(window, node))
			has_hidden_waits[window->totals[node].top] = true;
	return has_hidden_waits;
}

/*
 * A PeriodVisitor that sums a period's Loads. Hidden waits become OTHER_WAIT, so the user learns only whether hidden
 * time was running or waiting.
 */
static void
AddPeriodsLoad(const PeriodSteps *period, void *context)
{
	const LoadBuilder *builder = context;
	const Window *window = builder->window;

	for (const StepShare *step = period->steps; step < period->steps + period->count; step++)
	{
		foreach_entry (cursor, &window->store, step->step, SECTION_SENDERS)
		{
			Load key = {
				period->start, window->totals[cursor.entry.node].shown_as, cursor.entry.measure, cursor.entry.sender};
			Load *load;

			if (unlikely(builder->has_hidden_waits[key.statement]) && key.wait != RUNNING)
				key.wait = OTHER_WAIT;
			if (unlikely(key.statement == HIDDEN_NODE || IsHiddenName(window, key.sender.application) ||
					IsHiddenName(window, key.sender.tags)))
				key = (Load){
					key.period, HIDDEN_NODE, key.wait == RUNNING ? RUNNING : OTHER_WAIT, {HIDDEN_NODE, HIDDEN_NODE}};

			/* No store has as many as 2^27 nodes, so different rows have different keys. */
			load = EnsureGroup(builder->load, (uint64) (uint32) key.period << 32 | key.statement,
				(uint64) key.wait << 54 ^ (uint64) key.sender.application << 27 ^ (uint32) (key.sender.tags + 1));
			key.us = load->us + step->share * (double) cursor.entry.value;
			*load = key;
		}
		if (builder->has_periods)
			CheckResultSize(builder->load->count);
	}
}

Groups *
GroupLoad(const Window *window, int64 buckets)
{
	LoadBuilder builder = {window, CreateGroups(sizeof(Load)), buckets > 0, FindHiddenWaits(window)};

	VisitPeriods(window, buckets, DT_NOBEGIN, DT_NOEND, AddPeriodsLoad, &builder);
	return builder.load;
}

static const char *
NameOrOid(const char *name, Oid oid)
{
	return name ? name : psprintf("%u", oid);
}

const char *
NameDatabase(Oid database)
{
	return OidIsValid(database) ? NameOrOid(get_database_name(database), database) : NULL;
}

const char *
NameRole(Oid role)
{
	return OidIsValid(role) ? NameOrOid(GetUserNameFromId(role, true), role) : NULL;
}

const char *
NameApplication(const Window *window, uint32 application, Dimension dimension)
{
	const StackNode *node = &window->store.nodes[application];
	uint32 session = node->parent == NO_STACK_NODE ? application : node->parent;

	if (IsHiddenName(window, application))
		return HIDDEN_LABEL;
	if (application == OTHER_NODE)
		return OTHER_NAME;
	if (dimension == BY_DATABASE || dimension == BY_ROLE)
		return dimension == BY_ROLE ? NameRole(node->role) : NameDatabase(node->database);
	if (LabelOfNode(&window->store, session)[0] == '\0')
		return NULL;
	if (dimension == BY_BACKEND_TYPE)
		return ImportNodeLabel(window, session);
	return application == session ? OTHER_NAME : ImportNodeLabel(window, application);
}

/*
 * Returns what is shown for tags that the history had no room for: each key of history_tag_keys, with the value
 * OTHER_NAME.
 */
static const char *
WriteOtherTags(void)
{
	char *tags = palloc0(MAX_TAGS_BYTES);
	char *at = tags;

	for (int i = 0; i < history_tag_keys.count; i++)
		at = WriteTag(at,
			(Tag){{history_tag_keys.keys[i], (int) strlen(history_tag_keys.keys[i])},
				{OTHER_NAME, sizeof(OTHER_NAME) - 1}});
	return tags;
}

const char *
ImportTags(const Window *window, Sender sender)
{
	if (sender.tags == NO_TAGS)
		return NameApplication(window, sender.application, BY_BACKEND_TYPE) ? "" : NULL;
	if (sender.tags == OTHER_NODE)
		return WriteOtherTags();
	return IsHiddenName(window, sender.tags) ? NULL : ImportNodeLabel(window, sender.tags);
}

/* Returns the value of the tag with this key, or NULL. */
static const char *
FindTagValue(const char *tags, const char *key)
{
	for (Tag tag; ReadTag(&tags, &tag);)
		if (HasKey(tag, key))
			return pnstrdup(tag.value.start, tag.value.length);
	return NULL;
}

bool
HasTagKey(const Window *window, const char *key)
{
	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		if (IsNameOfClass(&window->store, node, NAME_TAGS) && !IsHiddenName(window, node) &&
			FindTagValue(LabelOfNode(&window->store, node), key))
			return true;
	return false;
}

/*
 * The working state of GroupByName. A "source" is the number of the node or the wait that gives a Share its name. For
 * BY_WAIT, the source MAX_WAITS stands for hidden time.
 */
typedef struct ShareBuilder
{
	const Window *window;
	Dimension dimension;
	const char *key;
	uint32 statement;
	Groups *shares;
	Groups *sources; /* for each source: one more than the index of its Share, as a uint32 */
	Groups *parts;	 /* for each Share and statement: the time, as a double */
} ShareBuilder;

/* Returns a node's table or index. A lock wait belongs to the node that waited. */
static const char *
NameObject(const Window *window, uint32 node, Dimension dimension)
{
	const char *name;

	while (IsBlocker(window, node))
		node = window->store.nodes[node].parent;
	if (IsHiddenNode(window, node) || node == OTHER_NODE)
		return LabelOfNode(&window->store, node);
	name = dimension == BY_TABLE ? TableOfNode(&window->store, node) : TextsOfNode(&window->store, node).index;
	return name[0] != '\0' ? ImportFromDatabase(name, window->store.nodes[node].database) : NULL;
}

static const char *
NameSource(const ShareBuilder *builder, uint32 source)
{
	const Window *window = builder->window;

	switch (builder->dimension)
	{
		case BY_WAIT:
			return source == MAX_WAITS ? HIDDEN_LABEL
									   : ImportFromDatabase(window->store.waits[source].text, InvalidOid);
		case BY_TABLE:
		case BY_INDEX:
			return NameObject(window, source, builder->dimension);
		case BY_TAG:
			if (source == NO_TAGS || source < FIXED_NODES)
				return source == NO_TAGS ? NULL : LabelOfNode(&window->store, source);
			return FindTagValue(ImportNodeLabel(window, source), builder->key);
		default:
			return NameApplication(window, source, builder->dimension);
	}
}

static void
AddToShare(const ShareBuilder *builder, uint32 source, uint32 statement, double us)
{
	uint32 *known;
	double *part;
	Share *share;

	if (builder->statement != NO_STACK_NODE && statement != builder->statement)
		return;
	known = EnsureGroup(builder->sources, source, 0);
	if (*known == 0)
	{
		const char *name = NameSource(builder, source);

		share = EnsureGroup(builder->shares, name ? HashText(name) : 0, name != NULL);
		share->name = name;
		*known = share - (Share *) GetGroup(builder->shares, 0) + 1;
	}
	share = GetGroup(builder->shares, *known - 1);
	part = EnsureGroup(builder->parts, *known, statement);
	share->us += us;
	if ((*part += us) > share->statement_us)
	{
		share->statement = statement;
		share->statement_us = *part;
	}
}

static uint32
FindSource(const Load *load, Dimension dimension)
{
	if (dimension == BY_WAIT)
		return load->statement == HIDDEN_NODE ? MAX_WAITS : load->wait;
	return dimension == BY_TAG ? load->sender.tags : load->sender.application;
}

static int
CompareShares(const void *a, const void *b)
{
	return GREATER_FIRST(((const Share *) a)->us, ((const Share *) b)->us);
}

Groups *
GroupByName(const Window *window, const Groups *load, Dimension dimension, const char *key, uint32 statement)
{
	ShareBuilder builder = {window, dimension, key, statement, CreateGroups(sizeof(Share)),
		CreateGroups(sizeof(uint32)), CreateGroups(sizeof(double))};

	if (dimension == BY_TABLE || dimension == BY_INDEX)
	{
		for (uint32 node = 0; node < window->store.header->used.nodes; node++)
			if (window->totals[node].self_us > 0)
				AddToShare(&builder, node, window->totals[node].top, (double) window->totals[node].self_us);
	}
	else
	{
		for (const Load *row = GetGroup(load, 0); row < (const Load *) GetGroup(load, load->count); row++)
			AddToShare(&builder, FindSource(row, dimension), row->statement, row->us);
	}
	SortGroups(builder.shares, CompareShares);
	return builder.shares;
}
