/*
 * flamegraph.c
 *	  The aggregate pg_tsc_flamegraph, which draws folded stacks as an SVG flame graph.
 *
 * A folded stack is a line such as "a;b;c 1500": the labels from the root to a leaf, and a count that we take as
 * microseconds. The transition function merges the stacks into a tree of frames, and the final function has
 * output/flame.c draw the tree. functions.h explains the suffix of the C names.
 */
#include "postgres.h"

#include "compat.h"

#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "output/report.h"

#define MAX_FRAMES 2000000
#define MAX_COUNT 1e18

SQL_FUNCTION(pg_tsc_flamegraph_add_needs_1_2_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_flamegraph_draw_needs_1_2_reconnect_or_restart);

/* The aggregate's state. */
typedef struct Flames
{
	HTAB *index;  /* owns the FlameFrames, keyed by label and parent */
	List *frames; /* the same frames, each after its parent */
} Flames;

static uint32
HashFrame(const void *key, Size size)
{
	const FlameFrame *frame = key;

	return hash_combine(string_hash(frame->label, MaxAllocSize), murmurhash32((uint32) (uintptr_t) frame->parent));
}

static int
CompareFrames(const void *a, const void *b, Size size)
{
	const FlameFrame *first = a;
	const FlameFrame *second = b;

	return first->parent != second->parent || strcmp(first->label, second->label) != 0;
}

static Flames *
CreateFlames(MemoryContext context)
{
	HASHCTL control = {.keysize = offsetof(FlameFrame, total_us),
		.entrysize = sizeof(FlameFrame),
		.hash = HashFrame,
		.match = CompareFrames,
		.hcxt = context};
	Flames *flames = MemoryContextAllocZero(context, sizeof(Flames));

	flames->index =
		hash_create("pg_tsc_flamegraph", 256, &control, HASH_ELEM | HASH_FUNCTION | HASH_COMPARE | HASH_CONTEXT);
	return flames;
}

/* Adds time to the total of the child of "parent" that has this label, and returns that child. Creates it if needed. */
static FlameFrame *
AddToFrame(Flames *flames, FlameFrame *parent, const char *label, double us)
{
	bool is_known;
	FlameFrame *frame = hash_search(flames->index, &(FlameFrame){label, parent}, HASH_ENTER, &is_known);

	if (!is_known)
	{
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(flames));

		*frame = (FlameFrame){pstrdup(label), parent};
		flames->frames = lappend(flames->frames, frame);
		MemoryContextSwitchTo(caller);
	}
	if (list_length(flames->frames) > MAX_FRAMES)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			errmsg("a flame graph has at most %d frames", MAX_FRAMES),
			errhint("Choose a shorter window, or one statement."));
	frame->total_us += us;
	return frame;
}

/* Returns the count at the end of a folded stack, and truncates "line" to the labels before the count. */
static double
CutOffCount(char *line)
{
	char *space = strrchr(line, ' ');
	char *end = NULL;
	double count = space && isdigit((unsigned char) space[1]) ? strtod(space + 1, &end) : 0;

	if (end == NULL || *end != '\0' || count > MAX_COUNT)
		ereport(ERROR, errcode(ERRCODE_INVALID_TEXT_REPRESENTATION), errmsg("this is not a folded stack"),
			errdetail("The line is \"%s\".", pnstrdup(line, pg_mbcliplen(line, (int) strlen(line), 200))),
			errhint("Give frames with semicolons between, a space and a count, as pg_tsc_stacks() does."));
	*space = '\0';
	return count;
}

/* Adds one folded stack to the tree, under a root called "all". Overwrites "line". */
static void
AddStack(Flames *flames, char *line)
{
	double us = CutOffCount(line);
	FlameFrame *frame = AddToFrame(flames, NULL, "all", us);
	char *rest;

	for (const char *label = strtok_r(line, ";", &rest); label; label = strtok_r(NULL, ";", &rest))
		frame = AddToFrame(flames, frame, label, us);
	frame->self_us += us;
}

/* The transition function. One value may hold many lines, so that a whole file of stacks can be passed. */
Datum
pg_tsc_flamegraph_add_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	char *lines = PG_ARGISNULL(1) ? pstrdup("") : text_to_cstring(PG_GETARG_TEXT_PP(1));
	MemoryContext context;
	Flames *flames;
	char *rest;

	if (!AggCheckCallContext(fcinfo, &context))
		elog(ERROR, "only the aggregate pg_tsc_flamegraph can call this function");
	flames = PG_ARGISNULL(0) ? CreateFlames(context) : (Flames *) PG_GETARG_POINTER(0);
	for (char *line = strtok_r(lines, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
	{
		CHECK_FOR_INTERRUPTS();
		AddStack(flames, line);
	}
	PG_RETURN_POINTER(flames);
}

/* The final function. */
Datum
pg_tsc_flamegraph_draw_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	StringInfoData svg;

	initStringInfo(&svg);
	DrawFlames(&svg, PG_ARGISNULL(0) ? NIL : ((const Flames *) PG_GETARG_POINTER(0))->frames);
	PG_RETURN_TEXT_P(cstring_to_text_with_len(svg.data, svg.len));
}
