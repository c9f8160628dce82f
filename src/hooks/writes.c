/*
 * writes.c
 *	  Finds the indexes that a statement writes to, so that indexes.c can time the insertions into them.
 *
 * A ModifyTable node opens a table's indexes when it has the first row for that table, and inserts into them at once.
 * We must not open them earlier. That would take locks which the statement may never need, and would move catalog reads
 * out of the figures of EXPLAIN and pg_stat_statements. So we look for newly opened indexes between rows, when the node
 * calls its child for the next one, and "hook" them: HookIndex makes core call us for each insertion. The time of the
 * first insertion therefore stays with the ModifyTable node. Later statements find the index hooked already, for as
 * long as its relcache entry lasts.
 *
 * COPY FROM calls no hook between rows. But it always opens all indexes of its table, so there we do open them early.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/relation.h"
#include "storage/lmgr.h"
#include "utils/rel.h"

#include "hooks/hooks.h"

/* A ModifyTable node whose child calls NoticeIndexesAndFetch. */
typedef struct Writer
{
	const ModifyTableState *node;
	const PlanState *child; /* kept here, because another module may give the node a new child later */
	ExecProcNodeMtd fetch;	/* the child's own ExecProcNodeReal */
	int next_target;		/* the index into node->resultRelInfo at which to look next */
} Writer;

/* All Writers of a query. This is in the query's memory context, and found by FindResetCallback. */
typedef struct Writers
{
	MemoryContextCallback marker;
	int seen_partitions; /* how many of es_tuple_routing_result_relations are done; core only appends to that */
	int count;
	Writer writers[FLEXIBLE_ARRAY_MEMBER];
} Writers;

static ExecutorCheckPerms_hook_type next_check_permissions;

/* The callback of Writers.marker. Only its address matters. */
static void
MarkWriters(void *unused)
{
}

static inline void
HookOpenIndexes(const ResultRelInfo *table)
{
	for (int i = 0; i < table->ri_NumIndices; i++)
		if (table->ri_IndexRelationDescs[i])
			HookIndex(table->ri_IndexRelationDescs[i]);
}

/*
 * Hooks the indexes that the last row may have opened. An UPDATE can have thousands of partitions as its targets, so we
 * look at the one that the row came from. The row may have moved to any other, so each call also looks at one further
 * target, round-robin.
 */
static inline void
NoticeIndexes(Writers *all, Writer *writer)
{
	const ModifyTableState *node = writer->node;
	const List *partitions = node->ps.state->es_tuple_routing_result_relations;

	HookOpenIndexes(node->rootResultRelInfo);
	if (node->rootResultRelInfo != node->resultRelInfo || node->mt_nrels > 1)
	{
		HookOpenIndexes(&node->resultRelInfo[node->mt_lastResultIndex]);
		HookOpenIndexes(&node->resultRelInfo[writer->next_target]);
		writer->next_target = (writer->next_target + 1) % node->mt_nrels;
	}
	while (all->seen_partitions < list_length(partitions))
		HookOpenIndexes(list_nth(partitions, all->seen_partitions++));
}

/*
 * Replaces the ExecProcNodeReal of a Writer's child. We leave ExecProcNode alone, because any instrumentation there
 * calls ExecProcNodeReal in the end.
 */
static TupleTableSlot *
NoticeIndexesAndFetch(PlanState *child)
{
	Writers *all = FindResetCallback(child->state->es_query_cxt, MarkWriters);
	Writer *writer = all->writers;

	while (writer->child != child)
		writer++;
	NoticeIndexes(all, writer);
	return writer->fetch(child);
}

/* Adds a Writer for the node, if it is a ModifyTable that may insert into indexes. */
static inline void
AddWriter(Writers *all, const PlanState *node)
{
	const ModifyTableState *modify = (const ModifyTableState *) node;
	PlanState *child = outerPlanState(node);

	if (!IsA(node, ModifyTableState) || modify->operation == CMD_DELETE || modify->mt_nrels == 0 || child == NULL ||
		child->state != node->state)
		return;
	all->writers[all->count++] = (Writer){modify, child, child->ExecProcNodeReal, 0};
	child->ExecProcNodeReal = NoticeIndexesAndFetch;
}

void
HookIndexesOfPlan(const QueryDesc *desc)
{
	MemoryContext context = desc->estate->es_query_cxt;
	const List *others = desc->estate->es_auxmodifytables;
	Writers *all;
	const ListCell *lc;

	if (timing_mode == MODE_OFF || FindResetCallback(context, MarkWriters))
		return;
	all = MemoryContextAlloc(context, offsetof(Writers, writers) + (1 + list_length(others)) * sizeof(Writer));
	all->marker = (MemoryContextCallback){MarkWriters, all};
	all->seen_partitions = all->count = 0;
	MemoryContextRegisterResetCallback(context, &all->marker);

	/*
	 * es_auxmodifytables has the writable CTEs. It also has the top node if the plan does not set the command tag, as
	 * in a rule's action, and that node must not be added twice.
	 */
	if (!list_member_ptr(others, desc->planstate))
		AddWriter(all, desc->planstate);
	foreach (lc, others)
		AddWriter(all, lfirst(lc));
}

/* Hooks the indexes of a table that is locked already. An index that we would have to wait for is left out. */
static void
HookIndexesOfTable(Oid id)
{
	Relation table = relation_open(id, NoLock);
	List *indexes = table->rd_rel->relkind == RELKIND_RELATION ? RelationGetIndexList(table) : NIL;
	const ListCell *lc;

	foreach (lc, indexes)
	{
		if (ConditionalLockRelationOid(lfirst_oid(lc), RowExclusiveLock))
		{
			Relation index = index_open(lfirst_oid(lc), NoLock);

			HookIndex(index);
			index_close(index, RowExclusiveLock);
		}
	}
	list_free(indexes);
	relation_close(table, NoLock);
}

/*
 * Our ExecutorCheckPerms_hook. COPY calls it once it has locked its table and found that the user may write to it. So
 * does an INSERT in one of the COPY's triggers. We tell the two apart by the range table, in which an INSERT has a
 * second entry for the source of its rows.
 */
static bool
tsc_check_permissions(CHECK_PERMISSIONS_PARAMS)
{
	if (next_check_permissions && !next_check_permissions(CHECK_PERMISSIONS_ARGS))
		return false;
	if (unlikely(enclosing.utility == T_CopyStmt) && (history_is_following || open_record) && timing_mode != MODE_OFF &&
		list_length(range_table) == 1 && (FIRST_REQUIRED_PERMISSIONS & ACL_INSERT) != 0)
		HookIndexesOfTable(linitial_node(RangeTblEntry, range_table)->relid);
	return true;
}

void
HookIndexesOfCopies(void)
{
	static bool is_installed;

	if (is_installed)
		return;
	next_check_permissions = ExecutorCheckPerms_hook;
	ExecutorCheckPerms_hook = tsc_check_permissions;
	is_installed = true;
}
