/*
 * lock_holders.c
 *	  Groups a window's lock holds by the holder's statement, role, application and table. See groups.h.
 *
 * A "hold" (LockHold in store.h) is the sum of the waits, in one interval of time, behind lock holders that are alike.
 * A wait belongs to the statement that waited, so a hold is left out unless the user may see that statement. If the
 * user may not see the holder, the hold says only how long the wait was, and when.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "history/groups.h"

/*
 * If the holds fall short of the time spent behind blockers by more than this fraction, we take it that a compaction
 * dropped some. A smaller shortfall is normal, because a window copies the holds a moment before the times.
 */
#define MIN_DROPPED_SHARE 0.03

/* The sum of the holds of one LockHold.kind, or of one LockHolder. */
typedef struct HoldSum
{
	LockHolder holder;
	bool has_hidden_waiters; /* if so, max_waiters is withheld, since it could count sessions hidden from the user */
} HoldSum;

static void
AddHold(HoldSum *sum, const LockHold *hold)
{
	if (sum->holder.hold.us == 0)
		sum->holder.hold = *hold;
	else
		MergeHold(&sum->holder.hold, hold);
}

static const char *
SkipPrefix(const char *text, const char *prefix)
{
	return StartsWith(text, prefix) ? text + strlen(prefix) : text;
}

/* Returns the holder's statement, from the label of a blocker's node. */
static const char *
CutQuery(const char *label, HolderState state)
{
	return SkipPrefix(SkipPrefix(label, BLOCKED_BY), holder_prefixes[state]);
}

/*
 * Only a session in the table's own database can look up its name. We have no lock on the table, so we must not load it
 * into the relcache as NameRelationInShape would. That can fail if it is dropped meanwhile.
 */
static const char *
NameRelation(const Window *window, uint32 relation)
{
	const StackNode *node = &window->store.nodes[relation];
	const char *name = NULL;

	if (relation == OTHER_NODE)
		return NULL;
	if (node->id == 0)
		return ImportNodeLabel(window, relation);
	if (node->database == MyDatabaseId || !OidIsValid(node->database))
		name = get_rel_name((Oid) node->id);
	if (name == NULL)
		return psprintf("%u", (Oid) node->id);
	return quote_qualified_identifier(NameSchemaInShape(get_rel_namespace((Oid) node->id)), name);
}

/* Returns a hold with its names, and without what the user may not see of the holder. */
static LockHolder
DescribeHold(const Window *window, const LockHold *hold)
{
	uint32 shown_as = window->totals[hold->blocker].shown_as;
	const StackNode *blocker = &window->store.nodes[hold->blocker];
	LockHolder holder = {*hold};

	if (!IsBlocker(window, hold->blocker) || (IsHiddenNode(window, shown_as) && IsBlocker(window, shown_as)))
		return (LockHolder){{.blocker = IsBlocker(window, hold->blocker) ? shown_as : OTHER_NODE,
								.us = hold->us,
								.first_seen = hold->first_seen,
								.last_seen = hold->last_seen},
			IsBlocker(window, hold->blocker) ? HIDDEN_LABEL : OTHER_NAME};
	holder.hold.blocker = shown_as;
	holder.query = CutQuery(ImportNodeLabel(window, hold->blocker), hold->state);
	holder.role = NameRole(blocker->role);
	holder.application = hold->pid != 0 ? NameApplication(window, hold->application, BY_APPLICATION) : NULL;
	holder.relation = NameRelation(window, hold->relation);
	return holder;
}

static uint64
HashTextOrNull(const char *text)
{
	return text ? HashText(text) : 0;
}

static int
CompareHolders(const void *a, const void *b)
{
	return GREATER_FIRST(((const LockHolder *) a)->hold.us, ((const LockHolder *) b)->hold.us);
}

static HoldSum *
EnsureHolder(Groups *holders, const LockHolder *holder)
{
	uint64 who =
		MixKey(MixKey(HashText(holder->query), HashTextOrNull(holder->role)), HashTextOrNull(holder->application));

	return EnsureGroup(holders, who, HashTextOrNull(holder->relation));
}

/* Returns the time that the window's visible statements spent waiting for any blocker. */
static int64
SumBlockedTime(const Window *window)
{
	int64 us = 0;

	for (uint32 node = 0; node < window->store.header->used.nodes; node++)
		us += IsBlocker(window, node) ? window->totals[node].self_us : 0;
	return us;
}

/* Adds the waits whose holds a compaction has dropped, as one holder named OTHER_NAME. */
static void
AddDroppedHolds(Groups *sums, const Window *window)
{
	int64 blocked_us = SumBlockedTime(window);
	LockHolder other = {{.us = blocked_us,
							.first_seen = StartOfWindow(window),
							.last_seen = Min(TimeOfBucket(window->last), window->now)},
		OTHER_NAME};
	HoldSum *sum;

	for (uint32 i = 0; i < sums->count; i++)
		other.hold.us -= ((const HoldSum *) GetGroup(sums, i))->holder.hold.us;
	if (window->store.header->folds == 0 || (double) other.hold.us <= MIN_DROPPED_SHARE * (double) blocked_us)
		return;
	sum = EnsureHolder(sums, &other);
	AddHold(sum, &other.hold);
	sum->holder.query = other.query;
}

Groups *
GroupLockHolders(const Window *window)
{
	const Store *store = &window->store;
	Groups *kinds = CreateGroups(sizeof(HoldSum));
	Groups *sums = CreateGroups(sizeof(HoldSum));
	Groups *holders = CreateGroups(sizeof(LockHolder));

	/*
	 * Looking up names is slow, so sum the holds by LockHold.kind first. A hold whose blocker's node was removed by a
	 * compaction has OTHER_NODE instead, and is kept apart from the rest of its kind.
	 */
	for (const LockHold *hold = store->holds; hold < store->holds + store->header->used.holds; hold++)
		if (hold->bucket >= window->first && hold->bucket < window->last && hold->us > 0)
			AddHold(EnsureGroup(kinds, hold->kind, hold->blocker == OTHER_NODE), hold);
	for (uint32 i = 0; i < kinds->count; i++)
	{
		const LockHold *hold = &((const HoldSum *) GetGroup(kinds, i))->holder.hold;
		LockHolder holder = DescribeHold(window, hold);
		HoldSum *sum = EnsureHolder(sums, &holder);

		if (hold->blocker == OTHER_NODE ? !MaySeeAllRoles()
										: HidesWaits(window, window->totals[hold->blocker].shown_as))
		{
			sum->has_hidden_waiters = true;
			continue;
		}
		AddHold(sum, &holder.hold);
		holder.hold = sum->holder.hold;
		sum->holder = holder;
	}
	AddDroppedHolds(sums, window);
	for (HoldSum *sum = GetGroup(sums, 0); sum < (HoldSum *) GetGroup(sums, sums->count); sum++)
	{
		if (sum->has_hidden_waiters)
			sum->holder.hold.max_waiters = 0;
		if (sum->holder.hold.us > 0)
			*(LockHolder *) EnsureGroup(holders, holders->count, 0) = sum->holder;
	}
	SortGroups(holders, CompareHolders);
	return holders;
}

const char *
NameLockMode(const LockHolder *holder)
{
	return holder->hold.mode != NoLock ? GetLockmodeName(DEFAULT_LOCKMETHOD, holder->hold.mode) : NULL;
}

const char *
NameHolderState(const LockHolder *holder)
{
	static const char *const names[HOLDER_STATES] = {
		[HOLDER_ACTIVE] = "active", [HOLDER_IDLE_IN_TRANSACTION] = "idle in transaction", [HOLDER_IDLE] = "idle"};

	return names[holder->hold.state];
}

/*
 * A blocker's node has only the holder's statement, so holders on other tables or of other applications can have the
 * same label. If there are such holders, we choose only among the nodes that this one's holds name.
 */
uint32
FindLongestQueue(const Window *window, const LockHolder *holder)
{
	const Store *store = &window->store;
	const char *label = LabelOfNode(store, holder->hold.blocker);
	uint32 longest = holder->hold.blocker;
	bool has_namesake = false;

	for (const LockHold *hold = store->holds; hold < store->holds + store->header->used.holds; hold++)
	{
		uint32 node = window->totals[hold->blocker].shown_as;

		if (hold->bucket < window->first || hold->bucket >= window->last || !IsBlocker(window, node) ||
			strcmp(LabelOfNode(store, hold->blocker), label) != 0)
			continue;
		if (hold->relation != holder->hold.relation || hold->application != holder->hold.application)
			has_namesake = true;
		else if (window->totals[node].self_us > window->totals[longest].self_us)
			longest = node;
	}
	for (uint32 node = 0; node < store->header->used.nodes && !has_namesake; node++)
		if (IsBlocker(window, node) && window->totals[node].self_us > window->totals[longest].self_us &&
			strcmp(LabelOfNode(store, node), label) == 0)
			longest = node;
	return longest;
}
