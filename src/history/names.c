/*
 * names.c
 *	  Finds or adds the stack nodes that name an application, a statement's tags or a locked table. Runs in the worker.
 *
 * Applications put pids, hosts and request ids into their names and tags, so there may be no end to the values. Each
 * takes a node of the history's store (store.h). They must neither fill the store, which would make it compact itself
 * all the time, nor keep out the names that matter. So each NameClass has an allowance of new nodes, which refills
 * slowly. Any name gets its node while half of that is left. The rest is only for steady names, which samples keep
 * finding, and the less is left, the longer they must have been found. Any other value is shown as "other", and each
 * tag of a statement is judged separately:
 *
 *	  sent                                     shown, during a flood
 *	  controller='cart', job='8f3a1c'          controller='cart', job='other'
 */
#include "postgres.h"

#include "history/worker.h"

/* An allowance is the store's room for nodes divided by ALLOWANCE_PARTS. An empty one refills in REFILL_NS. */
#define ALLOWANCE_PARTS 14
#define REFILL_NS (3600 * ONE_SECOND)

/*
 * A value that samples have kept finding for STEADY_NS is "steady", and gets a node until 80% of the allowance is
 * spent. After LASTING_NS it is "lasting", and may use up the rest.
 */
#define STEADY_NS ONE_SECOND
#define LASTING_NS (20 * ONE_SECOND)

#define SIGHTINGS 8192

/* When samples first and last found one value: a name that has no node, or one tag. */
typedef struct Sighting
{
	uint64 hash;
	int64 first_ns;
	int64 last_ns;
} Sighting;

static int64 round_ns;			   /* when the present round began */
static double spent[NAME_CLASSES]; /* of each allowance */

static double
SizeOfAllowance(void)
{
	return (double) GetSharedStore()->room.nodes / ALLOWANCE_PARTS;
}

void
RefillNameAllowance(int64 now_ns)
{
	static TimestampTz reset_at;
	double refill = SizeOfAllowance() * (double) (now_ns - round_ns) / REFILL_NS;

	for (NameClass class = 0; class < NAME_CLASSES; class ++)
		spent[class] = reset_at == GetSharedStore()->header->reset_at ? Max(spent[class] - refill, 0) : 0;
	reset_at = GetSharedStore()->header->reset_at;
	round_ns = now_ns;
}

/* Notes that a sample has found a value, and returns for how long samples have found it. */
static int64
NoteSighting(uint64 hash)
{
	static Sighting sightings[SIGHTINGS];
	Sighting *sighting = &sightings[HashToSlot(hash, SIGHTINGS)];

	/* A value that has been found only once gives way sooner, so that a flood leaves room for a steady one. */
	if (sighting->hash != hash &&
		round_ns - sighting->last_ns > (sighting->last_ns > sighting->first_ns ? 2 * STEADY_NS : STEADY_NS / 4))
		*sighting = (Sighting){hash, round_ns};
	if (sighting->hash != hash)
		return 0;
	sighting->last_ns = round_ns;
	return round_ns - sighting->first_ns;
}

/*
 * Charges one new node to an allowance. Returns false if too little is left for a name that samples have been finding
 * for found_ns.
 */
static bool
SpendAllowance(NameClass class, int64 found_ns)
{
	bool may = spent[class] + 1 <= SizeOfAllowance() * (found_ns >= LASTING_NS ? 1 : found_ns >= STEADY_NS ? 0.8 : 0.5);

	spent[class] += may;
	return may;
}

static StackNode
DraftName(uint32 parent, NameClass class, uint64 hash, Oid database, Oid role)
{
	return (StackNode){.key = MixKey(hash, class),
		.parent = parent,
		.database = database,
		.role = role,
		.kind = ROW_NAME,
		.node_class = class};
}

/*
 * Finds or adds the node of any name but tags. If its allowance or the store has no room, returns its parent or
 * OTHER_NODE.
 */
static uint32
EnsureName(StackNode wanted, const char *label)
{
	uint32 node = FindChildNode(&wanted);

	if (node != NO_STACK_NODE)
		return node;
	if (wanted.node_class == NAME_SESSION || SpendAllowance(wanted.node_class, NoteSighting(wanted.key)))
		return AddStackNode(GetSharedStore(), wanted, (NodeTexts){label});
	return wanted.parent == NO_STACK_NODE ? OTHER_NODE : wanted.parent;
}

uint32
EnsureApplication(Oid database, Oid role, const char *backend_type, const char *application)
{
	uint32 session =
		EnsureName(DraftName(NO_STACK_NODE, NAME_SESSION, HashText(backend_type), database, role), backend_type);

	if (session == OTHER_NODE)
		return OTHER_NODE;
	return EnsureName(DraftName(session, NAME_APPLICATION, HashText(application), database, role), application);
}

uint32
EnsureRelationName(Oid database, const char *name, Oid relation)
{
	StackNode wanted = DraftName(NO_STACK_NODE, NAME_RELATION, name ? HashText(name) : relation, database, InvalidOid);

	wanted.id = relation;
	return EnsureName(wanted, name);
}

/*
 * Copies tags to a buffer of MAX_TAGS_BYTES, with OTHER_NAME in place of each value that has been found for less than
 * "least_ns".
 */
static void
KeepSteadyTags(char *buffer, const char *tags, int64 least_ns)
{
	Tag tag;

	for (int count = 0; count < MAX_TAG_KEYS && ReadTag(&tags, &tag); count++)
	{
		if (NoteSighting(MixKey(HashStatement(tag.key), HashStatement(tag.value))) < least_ns)
			tag.value = (StatementText){OTHER_NAME, (int) strlen(OTHER_NAME)};
		buffer = WriteTag(buffer, tag);
	}
	*buffer = '\0';
}

/* Tries the tags as they are, then with only their steady values, and then with only the lasting ones. */
static uint32
EnsureTags(Oid database, Oid role, const char *tags)
{
	static const int64 levels[] = {0, STEADY_NS, LASTING_NS};
	char kept[MAX_TAGS_BYTES];

	for (int level = 0; level < (int) lengthof(levels); level++)
	{
		StackNode wanted;
		uint32 node;

		KeepSteadyTags(kept, tags, levels[level]);
		wanted = DraftName(NO_STACK_NODE, NAME_TAGS, HashText(kept), database, role);
		if ((node = FindChildNode(&wanted)) != NO_STACK_NODE)
			return node;
		if (SpendAllowance(NAME_TAGS, levels[level]))
			return AddStackNode(GetSharedStore(), wanted, (NodeTexts){kept});
	}
	return OTHER_NODE;
}

/*
 * The nodes for the application and the tags get the role of the top-level statement, so that whoever may see the
 * statement may see them too.
 */
Sender
EnsureSender(uint32 node, int number, const BackendStatus *status, int leader, uint64 tags)
{
	const Store *store = GetSharedStore();
	const StackNode *root = &store->nodes[FindRootNode(store, node)];
	Oid database = OidIsValid(root->role) ? root->database : status->database;
	Oid role = OidIsValid(root->role) ? root->role : status->role;
	Sender sender = {OTHER_NODE, NO_TAGS};
	char text[MAX_TAGS_BYTES];

	if (!OidIsValid(role))
		return sender;
	sender.application = EnsureApplication(database, role, NameBackendType(number, status), status->application);
	if (tags != NO_TEXT)
		sender.tags = CopyFromRing(leader, tags, text, sizeof(text)) ? EnsureTags(database, role, text) : OTHER_NODE;
	return sender;
}
