/*
 * view.c
 *	  The arithmetic of a profile: from self times in nanoseconds to lines that add up.
 *
 * A row comes after its parent, so one pass forwards hands something down the
 * tree and one pass backwards sums it up.
 */
#include "postgres.h"

#include <math.h>

#include "profile/record.h"
#include "sampler/sampler.h"
#include "timing/timing.h"

/* What is worked out for each row on the way to its line. */
typedef struct Draft
{
	int32 shown_as; /* itself, or the hidden row that stands for it */
	int32 first_child;
	int32 next_sibling;
	int32 line;
	bool is_hidden;
	bool is_active;
	int64 own_ns;
	int64 workers_ns;
	double variance;

	/* Rounded, and in the end summed over the subtree. */
	int64 own_us;
	int64 workers_us;
} Draft;

/* Self times were counted by a clock that may have drifted from the system's, or misbehaved. */
static double
FindCorrection(const Record *record)
{
	double counted_ns = 0;

	for (int32 i = 0; i < record->count; i++)
		counted_ns += (double) Max(record->rows[i]->stats.self_ns, 0);
	return counted_ns > 0 ? (double) record->summary.elapsed_ns / counted_ns : 0;
}

static Draft *
StartDrafts(const Record *record, bool checks_rights)
{
	Draft *drafts = palloc(record->count * sizeof(Draft));
	double correction = FindCorrection(record);
	Visibility *visibility = BeginVisibility(record->count);

	for (int32 i = 0; i < record->count; i++)
	{
		const Row *row = record->rows[i];
		Oid role = checks_rights ? row->facts.role : InvalidOid;
		Draft *shown;

		drafts[i] = (Draft){.first_child = NO_ROW, .next_sibling = NO_ROW};
		drafts[i].shown_as = DecideVisibility(visibility, row->facts.parent, role, role);
		drafts[i].is_hidden = IsHiddenRow(visibility, i);

		shown = &drafts[drafts[i].shown_as];
		shown->own_ns += llrint((double) Max(row->stats.self_ns, 0) * correction);
		shown->workers_ns += Max(row->stats.workers_ns, 0);
		shown->variance += row->stats.variance;
	}
	pfree(visibility);
	return drafts;
}

/* Callers read from a running statement may form a cycle, hence the count of steps. */
static void
MarkActive(const Record *record, Draft *drafts, int32 call)
{
	for (int32 steps = 0; call != NO_ROW && steps < record->count; steps++)
	{
		for (int32 i = drafts[call].shown_as; i != NO_ROW && !drafts[i].is_active; i = record->rows[i]->facts.parent)
			drafts[i].is_active = true;
		call = record->rows[call]->facts.caller;
	}
}

/* A function's lines were added as they first ran, and are shown as they stand in its source. */
static bool
ComesAfter(const Row *row, const Row *other)
{
	return row->facts.kind == ROW_LINE &&
		(other->facts.kind != ROW_LINE || row->facts.key >> LINE_NUMBER_SHIFT > other->facts.key >> LINE_NUMBER_SHIFT);
}

/* Leaves out what another row stands for, and subplans outside the tree that never ran. */
static void
LinkChildren(const Record *record, Draft *drafts)
{
	for (int32 i = record->count - 1; i > TOP_ROW; i--)
	{
		const Row *row = record->rows[i];
		Draft *draft = &drafts[i];
		int32 *link = &drafts[row->facts.parent].first_child;
		bool is_idle = row->stats.loops == 0 && draft->own_ns + draft->workers_ns == 0 && !draft->is_active &&
			draft->first_child == NO_ROW;

		if (draft->shown_as != i || (row->facts.is_optional && is_idle))
			continue;
		while (*link != NO_ROW && ComesAfter(row, record->rows[*link]))
			link = &drafts[*link].next_sibling;
		draft->next_sibling = *link;
		*link = i;
	}
}

/* Returns the row after this one in tree order. */
static int32
NextRow(const Record *record, const Draft *drafts, int32 index)
{
	if (drafts[index].first_child != NO_ROW)
		return drafts[index].first_child;
	while (index != TOP_ROW && drafts[index].next_sibling == NO_ROW)
		index = record->rows[index]->facts.parent;
	return drafts[index].next_sibling;
}

/* Rounds a running sum rather than its terms, so that rounding errors do not pile up. */
static int64
RoundTerm(int64 *sum_ns, int64 ns)
{
	int64 before = (*sum_ns + ONE_MICROSECOND / 2) / ONE_MICROSECOND;

	*sum_ns += ns;
	return (*sum_ns + ONE_MICROSECOND / 2) / ONE_MICROSECOND - before;
}

void
AddLineWait(ViewLine *line, uint32 event, int64 us)
{
	int at = 0;

	while (at < line->wait_count && line->waits[at].event != event)
		at++;
	if (at < line->wait_count)
		us += line->waits[at].us;
	else if (line->wait_count++ == 0)
		line->waits = palloc(sizeof(LineWait));
	else
		line->waits = repalloc(line->waits, line->wait_count * sizeof(LineWait));

	for (; at > 0 && line->waits[at - 1].us < us; at--)
		line->waits[at] = line->waits[at - 1];
	line->waits[at] = (LineWait){event, us};
}

/* A wait has the share of the self time that it has of the row's looks. */
static void
FillWaits(ViewLine *line, const Summary *summary, const Row *row)
{
	int64 seen_ns = Max(row->seen_ns, summary->has_missed ? line->self_us * ONE_MICROSECOND : 0);

	for (const Wait *wait = row->waits; wait && seen_ns > 0; wait = wait->next)
	{
		int64 us = (int64) ((double) line->self_us * (double) wait->ns / (double) seen_ns);

		if (us > 0)
			AddLineWait(line, wait->event, us);
	}
}

static bool
HasUnsampledWait(const Row *row)
{
	return row->waits && row->waits->event == SOME_LOCK_WAIT;
}

/* Nothing counts the calls of a function in SQL. */
static void
FillCounts(ViewLine *line, const Row *row)
{
	if (row->facts.kind != ROW_JIT && row->facts.kind != ROW_OTHER &&
		(row->facts.kind != ROW_FUNCTION || row->stats.loops > 0))
		line->loops = Max(row->stats.loops, line->is_active ? 1 : 0);
	if (row->facts.kind == ROW_STATEMENT || row->facts.kind == ROW_NODE)
		line->rows = row->stats.rows;
	if (row->facts.kind == ROW_NODE)
		line->planned_rows = PlannedRows(row) < (double) PG_INT64_MAX ? llrint(PlannedRows(row)) : PG_INT64_MAX;
}

/* Fills in all that a hidden line goes without. */
static void
FillDetails(ViewLine *line, const Summary *summary, const Row *row)
{
	line->label = row->label->text;
	line->kind = row->facts.kind;
	line->node_class = row->facts.node_class;
	line->remark = row->remark && !row->facts.is_partition ? row->remark->text : "";
	line->table = row->remark && row->facts.is_partition ? row->remark->text : NULL;
	line->diagnostics = row->stats.diagnostics;
	line->relation = row->facts.relation;
	line->processes = row->stats.processes;

	line->is_pinned = row->facts.is_pinned;
	if (!summary->is_from_samples)
		FillCounts(line, row);
	else if (row->stats.loops > 0)
		line->loops = row->stats.loops;

	line->has_waits = summary->wants_waits && !row->facts.lacks_waits &&
		(HasUnsampledWait(row) ||
			(summary->was_sampled && !summary->lacks_sampler && row->facts.key != parsing_label.key));
	if (line->has_waits)
		FillWaits(line, summary, row);
}

static void
AddViewLine(View *view, const Record *record, Draft *drafts, int32 index)
{
	const Row *row = record->rows[index];
	Draft *draft = &drafts[index];
	ViewLine *line = &view->lines[view->count];

	draft->line = view->count++;
	*line = (ViewLine){
		.parent = index == TOP_ROW ? NO_LINE : drafts[row->facts.parent].line,
		.key = row->facts.key,
		.depth = row->facts.depth,
		.kind = ROW_STATEMENT,
		.label = HIDDEN_LABEL,
		.remark = "",
		.self_us = draft->own_us + draft->workers_us,
		.error_us = draft->variance > 0 ? (int64) ceil(Z_95 * sqrt(draft->variance) / ONE_MICROSECOND) : 0,
		.loops = NO_COUNT,
		.rows = NO_COUNT,
		.planned_rows = NO_COUNT,
		.is_active = draft->is_active,
	};
	if (index != TOP_ROW)
		line->is_parallel =
			view->lines[line->parent].is_parallel || row->stats.processes > 0 || row->stats.workers_ns > 0;
	line->was_cut = row->facts.may_be_cut || (row->facts.kind == ROW_NODE && view->lines[line->parent].cuts);
	line->cuts = line->was_cut && !row->facts.reads_all;

	if (draft->is_hidden)
	{
		/* A hidden line has no parts, so its self time is its total. */
		line->hidden_role = row->facts.role;
		if (!line->is_parallel)
		{
			line->self_us = draft->own_us;
			draft->workers_us = 0;
		}
	}
	else
		FillDetails(line, &record->summary, row);
}

/* Workers run beside the nodes above their part of the plan, so their time stays out of those totals. */
static void
SumTotals(View *view, const Record *record, Draft *drafts)
{
	for (int32 i = record->count - 1; i >= TOP_ROW; i--)
	{
		const Draft *draft = &drafts[i];
		ViewLine *line = &view->lines[draft->line];

		if (i != TOP_ROW && draft->line == 0)
			continue; /* it has no line */
		line->total_us = draft->own_us + (line->is_parallel ? draft->workers_us : 0);
		if (i != TOP_ROW)
		{
			drafts[record->rows[i]->facts.parent].own_us += draft->own_us;
			drafts[record->rows[i]->facts.parent].workers_us += draft->workers_us;
		}
	}
}

/* A Gather's wait for its workers is their time over again. */
static double
WeighGather(const ViewLine *gather)
{
	int64 us = gather->self_us;

	for (int i = 0; i < gather->wait_count; i++)
		us -= (gather->waits[i].event & WAIT_CLASS_MASK) == PG_WAIT_IPC ? gather->waits[i].us : 0;
	return (double) Max(us, 0);
}

/* Shares the elapsed time of a Gather and its parallel part by their self times. An InitPlan beside that keeps its own.
 */
static void
ShareOutGather(View *view, int32 index)
{
	ViewLine *gather = &view->lines[index];
	double elapsed_us = (double) gather->total_us;
	double weights = WeighGather(gather);
	bool is_shared = false;
	int32 end;

	for (end = index + 1; end < view->count && view->lines[end].depth > gather->depth; end++)
	{
		const ViewLine *line = &view->lines[end];

		is_shared = line->parent == index ? line->is_parallel : is_shared;
		weights += is_shared ? (double) line->self_us : 0;
		elapsed_us -= line->parent == index && !is_shared ? (double) line->total_us : 0;
	}
	gather->share_us = weights > 0 ? elapsed_us * WeighGather(gather) / weights : elapsed_us;
	for (ViewLine *line = gather + 1; line < view->lines + end && weights > 0; line++)
	{
		is_shared = line->parent == index ? line->is_parallel : is_shared;
		if (is_shared)
			line->share_us = elapsed_us * (double) line->self_us / weights;
	}
}

static void
ShareOutTime(View *view)
{
	for (int32 i = 0; i < view->count; i++)
		view->lines[i].share_us = (double) view->lines[i].self_us;
	for (int32 i = 1; i < view->count; i++)
		if (view->lines[i].is_parallel && !view->lines[view->lines[i].parent].is_parallel)
			ShareOutGather(view, view->lines[i].parent);
}

View *
BuildView(const Record *record, bool checks_rights)
{
	View *view = palloc(sizeof(View));
	int32 active = record->summary.active;
	int64 own_ns = 0;
	int64 workers_ns = 0;
	Draft *drafts;

	*view = (View){.summary = record->summary, .lines = palloc(record->count * sizeof(ViewLine)), .innermost = NO_LINE};
	if (record->count == 0)
		return view;

	drafts = StartDrafts(record, checks_rights);
	MarkActive(record, drafts, active);
	for (int32 i = 0; i < record->count; i++)
		if (record->rows[i]->active_in_worker)
			MarkActive(record, drafts, i);
	LinkChildren(record, drafts);

	for (int32 i = TOP_ROW; i != NO_ROW; i = NextRow(record, drafts, i))
	{
		drafts[i].own_us = RoundTerm(&own_ns, drafts[i].own_ns);
		drafts[i].workers_us = RoundTerm(&workers_ns, drafts[i].workers_ns);
		AddViewLine(view, record, drafts, i);
	}
	SumTotals(view, record, drafts);
	ShareOutTime(view);
	if (active != NO_ROW)
		view->innermost = drafts[drafts[active].shown_as].line;
	pfree(drafts);
	return view;
}

double *
SumShares(const View *view)
{
	double *sums = palloc0(view->count * sizeof(double));

	for (int32 i = view->count - 1; i >= 0; i--)
	{
		sums[i] += view->lines[i].share_us;
		if (i > 0)
			sums[view->lines[i].parent] += sums[i];
	}
	return sums;
}

const char *
KindName(RowKind kind)
{
	static const char *const names[] = {
		[ROW_STATEMENT] = "statement",
		[ROW_PLANNING] = "planning",
		[ROW_NODE] = "node",
		[ROW_TRIGGER] = "trigger",
		[ROW_JIT] = "jit",
		[ROW_FUNCTION] = "function",
		[ROW_LINE] = "line",
		[ROW_OTHER] = "other",
		[ROW_PLAN] = "plan",
		[ROW_BLOCKER] = "other",
	};

	return names[kind];
}
