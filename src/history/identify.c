/*
 * identify.c
 *	  Finds the statementid of a text and the hash of a plan, without doing the work again for those that repeat.
 *
 * A statementid is a hash of the normalized text, and normalizing reads every token. Core's query id is no key for a
 * cache of statementids, because different statements can share one. So there are two other caches. A plan in core's
 * plan cache carries its ids with it. And a text is first looked up by a quick hash of its bytes, which finds the
 * statements that a client prepares, or sends again and again with parameters.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "history/backend.h"

/* The cache of texts is set-associative. It is private memory, of which only the pages in use take RAM. */
#define TEXT_SETS 1024
#define TEXTS_PER_SET 4

typedef struct KnownText
{
	uint64 bytes_hash;
	uint64 statement_id; /* 0 while the element is unused */
} KnownText;

/* The ids of a plan in core's plan cache. This lives in that plan's memory context, and so cannot outlast the plan. */
typedef struct KnownPlan
{
	MemoryContextCallback tag;
	const PlannedStmt *stmt;
	QueryIds ids;
} KnownPlan;

/* Takes about a third of the instructions of core's hash_bytes_extended. The result is never stored. */
static inline uint64
HashBytes(StatementText text)
{
	uint64 hash = MixKey(text.length, 0);
	uint64 word = 0;

	if (text.length < (int) sizeof(word))
		return HashStatement(text);
	for (int at = 0; at + (int) sizeof(word) < text.length; at += sizeof(word))
	{
		memcpy(&word, text.start + at, sizeof(word));
		hash = MixKey(hash, word);
	}
	memcpy(&word, text.start + text.length - sizeof(word), sizeof(word));
	return MixKey(MixKey(hash, word), 0);
}

static KnownText known_texts[TEXT_SETS][TEXTS_PER_SET];

/* Returns the statementid of the text with this HashBytes, or 0. */
static inline uint64
FindKnownText(uint64 hash)
{
	const KnownText *set = known_texts[hash % TEXT_SETS];

	for (int i = 0; i < TEXTS_PER_SET; i++)
		if (set[i].bytes_hash == hash)
			return set[i].statement_id;
	return 0;
}

bool
IsKnownText(StatementText text)
{
	return FindKnownText(HashBytes(text)) != 0;
}

uint64
IdentifyText(StatementText text)
{
	uint64 hash = HashBytes(text);
	KnownText *set = known_texts[hash % TEXT_SETS];
	uint64 id = FindKnownText(hash);

	if (id != 0)
		return id;
	id = HashNormalized(text);
	memmove(set + 1, set, (TEXTS_PER_SET - 1) * sizeof(KnownText));
	set[0] = (KnownText){hash, id};
	return id;
}

/* A reset callback that does nothing. IdentifyQuery finds a KnownPlan among a context's callbacks by this address. */
static void
TagKnownPlan(void *unused)
{
}

/*
 * Is this the memory context of a plan in core's plan cache? Only those get a KnownPlan. Other contexts hold plans that
 * run once, and may have thousands of the profile's reset callbacks, which IdentifyQuery would have to search.
 */
static inline bool
IsOfCachedPlan(MemoryContext context)
{
	static const char *known_name; /* core's own string, which is quicker to compare with */

	if (context->name != known_name && (context == MessageContext || strcmp(context->name, "CachedPlan") != 0))
		return false;
	known_name = context->name;
	return true;
}

static pg_noinline QueryIds
IdentifyNewQuery(const QueryDesc *desc, uint64 statement_id)
{
	return (QueryIds){
		statement_id != 0 ? statement_id : IdentifyText(CutQueryText(desc)), HashPlan(desc->plannedstmt) | 1};
}

static pg_noinline QueryIds
AddKnownPlan(const QueryDesc *desc, uint64 statement_id, MemoryContext context)
{
	QueryIds ids = IdentifyNewQuery(desc, statement_id);
	KnownPlan *known = MemoryContextAlloc(context, sizeof(KnownPlan));

	ids.lacks_comments = desc->sourceText && strstr(desc->sourceText, "/*") == NULL;
	*known = (KnownPlan){{TagKnownPlan, known}, desc->plannedstmt, ids};
	MemoryContextRegisterResetCallback(context, &known->tag);
	return ids;
}

QueryIds
IdentifyQuery(const QueryDesc *desc, uint64 statement_id)
{
	MemoryContext context = GetMemoryChunkContext(desc->plannedstmt);

	if (!IsOfCachedPlan(context))
		return IdentifyNewQuery(desc, statement_id);
	for (const MemoryContextCallback *callback = context->reset_cbs; callback; callback = callback->next)
		if (callback->func == TagKnownPlan && ((const KnownPlan *) callback->arg)->stmt == desc->plannedstmt)
			return ((const KnownPlan *) callback->arg)->ids;
	return AddKnownPlan(desc, statement_id, context);
}
