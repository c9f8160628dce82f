/*
 * function_reports.c
 *	  Brings the calls and times of costly functions from parallel workers back to their leader's profile.
 *
 * A profile is a "record", a tree of "rows"; see record.h. A "costly" function is one in C that gets a row of its own,
 * under the plan node that calls it; see costly_functions.c. Core brings back from the workers only the times of plan
 * nodes, each of which includes the functions that the node called. That alone would leave a function's row with only
 * the leader's calls, and the workers' calls would look like the node's own work.
 *
 * So before it runs a parallel plan, the leader lists each node's costly functions in a segment of dynamic shared
 * memory, and puts the segment's handle into a hidden setting, which the workers inherit. A worker that finds the
 * setting keeps a record of its part of the plan, and adds its figures to the list when its run ends. The leader then
 * moves that much of the workers' time from each node's row to the function's. A plan without costly functions gets no
 * segment.
 */
#include "postgres.h"

#include "storage/spin.h"
#include "utils/builtins.h"

#include "profile/profile.h"

#define SEGMENT_SETTING "pg_tsc_instr.function_segment"

/* What the workers have measured of the calls that one node made of one function. */
typedef struct FunctionReport
{
	int32 node;		 /* a plan_node_id */
	uint64 node_key; /* the key of the node's row, by which a worker makes sure that it runs the same plan */
	Oid function;
	int64 calls;
	int64 ns; /* including that of any statements which the function ran */
	double variance;
} FunctionReport;

/* The contents of the segment. */
typedef struct FunctionReports
{
	slock_t lock; /* for adding to a report */
	int count;
	FunctionReport reports[FLEXIBLE_ARRAY_MEMBER];
} FunctionReports;

int function_segment;

void
DefineFunctionSegmentSetting(GucIntAssignHook assign)
{
	DefineCustomIntVariable(SEGMENT_SETTING, "Tells parallel workers where to report functions. For internal use.",
		NULL, &function_segment, 0, PG_INT32_MIN, PG_INT32_MAX, PGC_SUSET,
		GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE, NULL, assign, NULL);
}

/* Returns the row of a profiled query's node, or NULL if there is no such node or it has no row. */
static Row *
FindNodeRow(const TimedQuery *query, int32 id)
{
	const TimedNode *timed = (uint32) id < query->id_limit ? query->by_id[id] : NULL;

	return timed && !timed->stats->charged_to ? (Row *) timed->stats : NULL;
}

/* Returns a list with an empty FunctionReport for each costly function of each node that workers may run. */
static List *
DraftReports(const ProfiledQuery *query)
{
	List *drafts = NIL;

	for (const TimedNode *timed = query->timed.first; timed; timed = timed->next)
	{
		const NodeInfo *info = FindNodeInfo(query->plan, timed->node->plan);
		List *functions;
		const ListCell *lc;

		if (info == NULL || info->lacks_costly_functions || timed->stats->charged_to || !info->plan->parallel_safe)
			continue;
		functions = ListHookedFunctions(timed->node);
		foreach (lc, functions)
		{
			FunctionReport *draft = palloc(sizeof(FunctionReport));

			*draft = (FunctionReport){timed->id, info->key, lfirst_oid(lc)};
			drafts = lappend(drafts, draft);
		}
		list_free(functions);
	}
	return drafts;
}

/* If the server has no segment left, this returns NULL. Core then gets none either, and launches no workers. */
dsm_segment *
AskForFunctionReports(const ProfiledQuery *query)
{
	List *drafts = DraftReports(query);
	Size size = offsetof(FunctionReports, reports) + list_length(drafts) * sizeof(FunctionReport);
	dsm_segment *segment = drafts != NIL ? dsm_create(size, DSM_CREATE_NULL_IF_MAXSEGMENTS) : NULL;

	if (segment)
	{
		FunctionReports *shared = dsm_segment_address(segment);
		char handle[12];

		SpinLockInit(&shared->lock);
		shared->count = list_length(drafts);
		for (int i = 0; i < shared->count; i++)
			shared->reports[i] = *(FunctionReport *) list_nth(drafts, i);
		pg_ltoa((int32) dsm_segment_handle(segment), handle);
		set_config_option(SEGMENT_SETTING, handle, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	}
	list_free_deep(drafts);
	return segment;
}

/* Returns the time of each row together with all rows below it, indexed by row number. */
static int64 *
SumSubtrees(const Record *record)
{
	int64 *totals = palloc0(record->count * sizeof(int64));

	for (int32 i = record->count - 1; i >= TOP_ROW; i--)
	{
		totals[i] += Max(record->rows[i]->stats.self_ns, 0);
		if (i != TOP_ROW)
			totals[record->rows[i]->facts.parent] += totals[i];
	}
	return totals;
}

void
ReportFunctionsToLeader(const ProfiledQuery *query)
{
	Record *record = query->own_record;
	dsm_segment *segment = record && function_segment != 0 ? dsm_attach((dsm_handle) function_segment) : NULL;
	FunctionReports *shared;
	int64 *totals;
	double correction;

	/* The segment is gone if the leader has failed. */
	if (segment == NULL)
		return;
	shared = dsm_segment_address(segment);
	totals = SumSubtrees(record);

	/* Scale the functions' times to agree with the system clock, as the nodes' times do. */
	correction = (double) record->summary.elapsed_ns / (double) Max(totals[TOP_ROW], 1);
	for (FunctionReport *report = shared->reports; report < shared->reports + shared->count; report++)
	{
		const Row *node = FindNodeRow(&query->timed, report->node);
		const Row *row =
			node && node->facts.key == report->node_key ? FindCostlyFunctionRow(record, node, report->function) : NULL;

		if (row == NULL)
			continue;
		SpinLockAcquire(&shared->lock);
		report->calls += row->stats.loops;
		report->ns += (int64) ((double) totals[RowNumber(row)] * correction);
		report->variance += row->stats.variance;
		SpinLockRelease(&shared->lock);
	}
	pfree(totals);
	dsm_detach(segment);
}

void
CollectFunctionReports(const ProfiledQuery *query, Record *record, dsm_segment *segment)
{
	const FunctionReports *shared = dsm_segment_address(segment);

	for (const FunctionReport *report = shared->reports; report < shared->reports + shared->count; report++)
	{
		Row *node = report->calls > 0 ? FindNodeRow(&query->timed, report->node) : NULL;
		Row *row = FindCostlyFunctionRow(record, node, report->function);
		int64 ns;

		if (node == NULL || row == NULL)
			continue;
		ns = Max(Min(report->ns, node->stats.workers_ns), 0);
		node->stats.workers_ns -= ns;
		row->stats.workers_ns += ns;
		row->stats.loops += report->calls;
		row->stats.variance += report->variance;

		/* An estimate was subtracted from the node's time, so the remainder has at least that estimate's variance. */
		node->stats.variance = Max(node->stats.variance, report->variance);
	}
	dsm_detach(segment);
}
