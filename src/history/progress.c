/*
 * progress.c
 *	  Turns the progress that VACUUM, ANALYZE, CREATE INDEX and CLUSTER report into rows of the history.
 *
 * These commands have no plan, but each keeps the number of its phase in its backend's status, for the views
 * pg_stat_progress_*. A sample of such a command goes to a row below it, which has the view's word for the phase:
 *
 *	  CREATE INDEX ON orders (day)
 *	    building index: scanning table
 *	    building index: sorting live tuples
 */
#include "postgres.h"

#include "compat.h"

#include "catalog/pg_am.h"
#include "commands/progress.h"

#include "history/worker.h"

/* The index of each array is the phase's number. */
static const char *const vacuum_phases[] = {"initializing", "scanning heap", "vacuuming indexes", "vacuuming heap",
	"cleaning up indexes", "truncating heap", "performing final cleanup"};

static const char *const analyze_phases[] = {"initializing", "acquiring sample rows", "acquiring inherited sample rows",
	"computing statistics", "computing extended statistics", "finalizing analyze"};

static const char *const cluster_phases[] = {"initializing", "seq scanning heap", "index scanning heap",
	"sorting tuples", "writing new heap", NEWER_CLUSTER_PHASES "swapping relation files", "rebuilding index",
	"performing final cleanup"};

static const char *const index_phases[] = {"initializing", "waiting for writers before build", "building index",
	"waiting for writers before validation", "index validation: scanning index", "index validation: sorting tuples",
	"index validation: scanning table", "waiting for old snapshots", "waiting for readers before marking dead",
	"waiting for readers before dropping"};

/*
 * The subphases of "building index". Each access method names its own. We know only those of btree and GIN, because the
 * history worker has no catalog in which to look up others.
 */
static const char *const btree_parts[] = {
	NULL, "initializing", "scanning table", "sorting live tuples", "sorting dead tuples", "loading tuples in tree"};

static const char *const gin_parts[] = {NULL, "initializing", "scanning table", "sorting tuples (workers)",
	"merging tuples (workers)", "sorting tuples", "merging tuples"};

#define FIND_NAME(names, number) ((uint64) (number) < lengthof(names) ? (names)[number] : NULL)

StaticAssertDecl(PROGRESS_VACUUM_PHASE == PROGRESS_ANALYZE_PHASE, "DescribeProgress reads both from one parameter");

/* A phase's rank leaves room for this many parts. */
#define MAX_PARTS 16

static Progress
DescribeIndexBuild(const volatile int64 *parameters)
{
	int64 phase = parameters[PROGRESS_CREATEIDX_PHASE];
	int64 part = parameters[PROGRESS_CREATEIDX_SUBPHASE];
	int64 method =
		phase == PROGRESS_CREATEIDX_PHASE_BUILD ? parameters[PROGRESS_CREATEIDX_ACCESS_METHOD_OID] : InvalidOid;
	Progress progress = {FIND_NAME(index_phases, phase), NULL, (uint32) phase * MAX_PARTS};

	if (method == BTREE_AM_OID || (method == GIN_AM_OID && GIN_NAMES_PHASES))
		progress.part = method == BTREE_AM_OID ? FIND_NAME(btree_parts, part) : FIND_NAME(gin_parts, part);
	progress.rank += progress.part ? part : 0;
	return progress;
}

/* The ranks of ANALYZE's phases begin at MAX_PARTS, so that a VACUUM (ANALYZE) shows the phases of its vacuum first. */
Progress
DescribeProgress(const volatile PgBackendStatus *entry)
{
	int64 phase =
		entry->st_progress_param[entry->st_progress_command == CLUSTER_COMMAND ? CLUSTER_PHASE : PROGRESS_VACUUM_PHASE];

	switch (entry->st_progress_command)
	{
		case PROGRESS_COMMAND_VACUUM:
			return (Progress){FIND_NAME(vacuum_phases, phase), NULL, (uint32) phase};
		case CLUSTER_COMMAND:
			return (Progress){FIND_NAME(cluster_phases, phase), NULL, (uint32) phase};
		case PROGRESS_COMMAND_ANALYZE:
			return (Progress){FIND_NAME(analyze_phases, phase), NULL, (uint32) phase + MAX_PARTS};
		case PROGRESS_COMMAND_CREATE_INDEX:
			return DescribeIndexBuild(entry->st_progress_param);
		default:
			return (Progress){NULL};
	}
}

/* Only a sample in the statement's own node goes to a phase. One in a function that an index calls stays there. */
uint32
EnsureProgressNode(uint32 node, Progress progress)
{
	if (progress.phase == NULL || GetSharedStore()->nodes[node].kind != ROW_STATEMENT)
		return node;
	return EnsureStageNode(
		node, progress.part ? psprintf("%s: %s", progress.phase, progress.part) : progress.phase, progress.rank);
}
