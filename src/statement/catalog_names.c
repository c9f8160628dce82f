/*
 * catalog_names.c
 *	  Looks up the names of tables, columns, schemas and constraints, without changing what EXPLAIN (BUFFERS) counts.
 *
 * The usual functions, such as get_rel_name, read a catalog row into the syscache. The read counts as buffers of the
 * running statement. If we merely hid those, core would later find the row cached, and that statement would have fewer
 * buffers than it has without us.
 *
 * So whatever a relation's relcache entry has, we take from there, since the planner has loaded it. A schema's or a
 * constraint's row that we had to read, we take out of the syscache again. The functions are documented in plan.h.
 */
#include "postgres.h"

#include "catalog/heap.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_namespace.h"
#include "executor/instrument.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "statement/plan.h"

typedef struct LastSchema
{
	MemoryContextCallback tag;
	Oid oid;
	const char *name;
} LastSchema;

RelationFacts
LookUpRelation(Oid oid)
{
	Relation relation = RelationIdGetRelation(oid);
	RelationFacts facts = {NULL};

	if (relation == NULL)
		return facts;
	facts = (RelationFacts){pstrdup(RelationGetRelationName(relation)), RelationGetNamespace(relation),
		relation->rd_index ? relation->rd_index->indrelid : InvalidOid};
	RelationClose(relation);
	return facts;
}

char *
LookUpColumnName(Oid table, AttrNumber column)
{
	Relation relation;
	char *name = NULL;

	if (column < 0)
		return pstrdup(NameStr(SystemAttributeDefinition(column)->attname));
	if ((relation = RelationIdGetRelation(table)) == NULL)
		return NULL;
	if (column <= RelationGetNumberOfAttributes(relation))
		name = pstrdup(NameStr(TupleDescAttr(RelationGetDescr(relation), column - 1)->attname));
	RelationClose(relation);
	return name;
}

/*
 * Calls "look_up", which searches the syscache "cache" for an oid. If that read any buffer, this undoes what the read
 * has cached: the row, and the metapage of the catalog's index. Core may discard either at any time.
 */
static char *
LookUpWithoutTrace(char *(*look_up)(Oid oid), Oid oid, int cache, Oid index_oid)
{
	BufferUsage before = pgBufferUsage;
	Relation index = RelationIdGetRelation(index_oid);
	bool had_metapage = index->rd_amcache != NULL;
	char *name = look_up(oid);

	if (memcmp(&before, &pgBufferUsage, sizeof(BufferUsage)) != 0)
		SysCacheInvalidate(cache, GetSysCacheHashValue1(cache, ObjectIdGetDatum(oid)));
	if (!had_metapage && index->rd_amcache)
	{
		pfree(index->rd_amcache);
		index->rd_amcache = NULL;
	}
	RelationClose(index);
	pgBufferUsage = before;
	return name;
}

/* This reset callback does nothing. FindResetCallback uses its address to find a memory context's LastSchema. */
static void
TagLastSchema(void *unused)
{
}

/* A plan may ask for one schema thousands of times, so the current memory context keeps the last name. */
const char *
LookUpSchemaName(Oid schema)
{
	LastSchema *last = FindResetCallback(CurrentMemoryContext, TagLastSchema);

	if (last == NULL)
	{
		last = palloc(sizeof(LastSchema));
		*last = (LastSchema){{TagLastSchema, last}, InvalidOid, NULL};
		MemoryContextRegisterResetCallback(CurrentMemoryContext, &last->tag);
	}
	if (last->oid != schema)
	{
		last->name = LookUpWithoutTrace(get_namespace_name, schema, NAMESPACEOID, NamespaceOidIndexId);
		last->oid = schema;
	}
	return last->name;
}

char *
LookUpConstraintName(Oid constraint)
{
	return LookUpWithoutTrace(get_constraint_name, constraint, CONSTROID, ConstraintOidIndexId);
}
