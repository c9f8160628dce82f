/*
 * indexes.c
 *	  Shows the time of insertions into an index separately, in a statement's profile and in the server's history.
 *
 * Core has no hook for an insertion, but makes each through index->rd_indam->aminsert. To "hook" an index, we point
 * rd_indam at a copy of its access method's routine, in which aminsert is our shim, InsertIntoIndex. The original
 * routine is never written to, because from PostgreSQL 19 it is const.
 *
 * In a profile, the shim enters a "frame" (a level in our stack of things being timed) that charges the time to a row
 * for the index. For the history, it pushes the index on call_stack, which a background worker samples.
 *
 * The index stays hooked for as long as this process keeps its relcache entry, so the shim is also called for
 * statements that need neither. Core never frees what rd_indam points to, and a new relcache entry has the original
 * routine again. writes.c finds the indexes to hook.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "access/transam.h"
#include "catalog/catalog.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "hooks/hooks.h"

/* An index access method, such as btree. These are never freed, because relcache entries point into them. */
typedef struct AccessMethod
{
	struct AccessMethod *next;
	Oid handler;
	bool may_be_hooked;
	IndexAmRoutine original;
	IndexAmRoutine hooked;
} AccessMethod;

static AccessMethod *access_methods;

static inline const AccessMethod *
FindAccessMethod(Relation index)
{
	const AccessMethod *method = access_methods;

	while (method && method->handler != index->rd_amhandler)
		method = method->next;
	return method;
}

/* Enters a frame for the index's row under the innermost call. Returns NULL if that call is not being profiled. */
static pg_noinline Frame *
EnterIndexRow(Relation index)
{
	RowPlace place = {open_record, FindCallerRow(), NULL};
	uint64 key = MixKey(T_IndexInfo, RelationGetRelid(index));
	Row *row;

	if (place.caller == NULL)
		return NULL;
	row = EnsureRowOfRole(open_record, place.caller, key, ROW_INDEX, InvalidOid, RelationGetRelationName(index));
	if (row == open_record->overflow)
		return NULL;
	row->facts.relation = RelationGetRelid(index);
	return EnterCountedCall(&place, row);
}

/* A name is padded with zeros, so this can hash it eight bytes at a time, and stop at the word in which it ends. */
static inline uint64
HashIndexName(const NameData *name, uint64 hash)
{
	for (int at = 0; at < NAMEDATALEN && name->data[at] != '\0'; at += sizeof(uint64))
	{
		uint64 word;

		memcpy(&word, name->data + at, sizeof(word));
		hash = MixKey(hash, word);
	}
	return hash;
}

/*
 * Adds the index to the history's call stack. The index is identified by its schema and name rather than by its oid,
 * because REINDEX CONCURRENTLY builds an index with a new oid, and then renames that to the old name.
 */
static inline void
EnterIndexCall(Relation index)
{
	Oid schema = index->rd_islocaltemp ? InvalidOid : RelationGetNamespace(index);
	uint64 id = HashIndexName(&index->rd_rel->relname, MixKey(schema, 0));
	Callee callee = {CALLEE_INDEX, GetUserId(), id, RelationGetRelid(index)};

	EnterCall(&callee, SITE_OWN, NO_ACTIVATION);
}

/*
 * Our aminsert. It needs no PG_TRY: after an error, the code that removes the statement's frame and its entry on
 * call_stack removes those of the index too.
 */
static bool
InsertIntoIndex(Relation index, Datum *values, bool *nulls, ItemPointer tid, Relation table, IndexUniqueCheck check,
	bool is_unchanged, IndexInfo *info)
{
	aminsert_function insert = FindAccessMethod(index)->original.aminsert;
	int depth = call_stack.depth;
	Frame *frame;
	bool result;

	/* The recheck of a deferred unique constraint inserts nothing, so its time stays with its trigger or the commit. */
	if (unlikely(check == UNIQUE_CHECK_EXISTING))
		return insert(index, values, nulls, tid, table, check, is_unchanged, info);
	if (history_is_following && timing_mode != MODE_OFF && depth > 0)
		EnterIndexCall(index);
	frame = open_record ? EnterIndexRow(index) : NULL;
	result = insert(index, values, nulls, tid, table, check, is_unchanged, info);
	if (frame)
		LeaveFrame(frame);
	LeaveCalls(depth);
	return result;
}

/*
 * Some extensions, such as PGroonga, recognize their own indexes by comparing aminsert, and would take a hooked one for
 * another kind. So we hook only core's access methods, and those of extensions that are known not to do that.
 */
static bool
MayBeHooked(Oid handler)
{
	const char *name = handler < FirstNormalObjectId ? NULL : get_func_name(handler);

	return handler < FirstNormalObjectId ||
		(name &&
			(strcmp(name, "hnswhandler") == 0 || strcmp(name, "ivfflathandler") == 0 ||
				strcmp(name, "blhandler") == 0));
}

static const AccessMethod *
AddAccessMethod(Relation index)
{
	const IndexAmRoutine *routine = GetIndexAmRoutine(index->rd_amhandler);
	bool may_be_hooked = MayBeHooked(index->rd_amhandler);
	AccessMethod *method = MemoryContextAlloc(TopMemoryContext, sizeof(AccessMethod));

	method->next = access_methods;
	method->handler = index->rd_amhandler;
	method->may_be_hooked = may_be_hooked;
	memcpy(&method->original, routine, sizeof(IndexAmRoutine));
	method->hooked = method->original;
	method->hooked.aminsert = InsertIntoIndex;
	return access_methods = method;
}

/*
 * An index whose routine is not that of its access method has been changed by another module, and is left alone. If
 * that module's aminsert calls our shim, hooking it again would make the two call each other without end.
 */
void
HookIndex(Relation index)
{
	const AccessMethod *method;

	if (likely(index->rd_indam->aminsert == InsertIntoIndex) || index->rd_indam->aminsert == NULL ||
		IsSystemRelation(index))
		return;
	if ((method = FindAccessMethod(index)) == NULL)
		method = AddAccessMethod(index);
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): core zeroes the padding, and we copy it */
	if (method->may_be_hooked && memcmp(index->rd_indam, &method->original, sizeof(IndexAmRoutine)) == 0)
		index->rd_indam = (IndexAmRoutine *) &method->hooked;
}
