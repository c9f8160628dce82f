/*
 * view.c
 *	  Turns a profile's record into a view, from which it can be shown in any format.
 *
 * A record is a tree of rows that have only self times, in nanoseconds. A view has a line for each row that is to be
 * shown, in tree order, with self times and totals in microseconds that add up exactly. On the way, rows that the
 * reader may not see are merged, and the time of parallel workers is turned into shares of the elapsed time. record.h
 * has an example.
 *
 * A row always comes after its parent. So a forward pass over the rows can pass values down the tree, and a backward
 * pass can sum them up.
 */
#include "postgres.h"

#include <math.h>

#include "profile/record.h"
#include "timing/timing.h"

/* Working state for one row while the view is built. The array of drafts is indexed by row number. */
typedef struct Draft
{
	int32 shown_as; /* the row that shows this row's time; see DecideVisibility */
	int32 first_child;
	int32 next_sibling;
	int32 line; /* the index of its line; 0 for the top row, and for a row without a line */
	bool is_hidden;
	bool is_active;
	int64 own_ns;	  /* self time in the profiled process itself */
	int64 workers_ns; /* self time in its parallel workers */
	double variance;

	/* The two times above, rounded. SumTotals then adds those of the subtree. */
	int64 own_us;
	int64 workers_us;
} Draft;

/*
 * Returns the factor that makes the self times add up to the elapsed time. The two can differ, because the clock that
 * measured the self times may have drifted from the system clock, or misbehaved.
 */
static double
FindCorrection(const Record *record)
{
	double counted_ns = 0;

	for (int32 i = 0; i < record->count; i++)
		counted_ns += (double) Max(record->rows[i]->stats.self_ns, 0);
	return counted_ns > 0 ? (double) record->summary.elapsed_ns / counted_ns : 0;
}

/* Makes the drafts. Decides which rows are hidden, and adds each row's corrected time to the row that shows it. */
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

/*
 * Marks the row "call", its callers and all their ancestors as active, which means that a call of theirs is in
 * progress, or was when the statement failed. Callers that were read from a running backend may form a cycle, so the
 * number of steps is limited.
 */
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

/*
 * Must a row be shown after this sibling, although the sibling was added later? The rows of a PL/pgSQL function's lines
 * are added as they first run, but are shown in the order of the source.
 */
static bool
ComesAfter(const Row *row, const Row *other)
{
	return row->facts.kind == ROW_LINE &&
		(other->facts.kind != ROW_LINE || row->facts.key >> LINE_NUMBER_SHIFT > other->facts.key >> LINE_NUMBER_SHIFT);
}

/*
 * Builds each draft's list of children. Leaves out rows whose time is shown in another row, and optional rows that
 * never ran.
 */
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

/* Returns the row after "index" in tree order, or NO_ROW after the last. */
static int32
NextRow(const Record *record, const Draft *drafts, int32 index)
{
	if (drafts[index].first_child != NO_ROW)
		return drafts[index].first_child;
	while (index != TOP_ROW && drafts[index].next_sibling == NO_ROW)
		index = record->rows[index]->facts.parent;
	return drafts[index].next_sibling;
}

/*
 * Adds "ns" to *sum_ns, and returns "ns" in microseconds. The running sum is rounded rather than each term, so that
 * rounding errors do not accumulate.
 */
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

/*
 * Gives each wait the same fraction of the line's self time as it has of the row's sampled time. If the samples have
 * missed some running time, that fraction is too large, so no wait is then made longer than it was sampled.
 */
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

/* Does the row have a lock wait that parsing.c found from core's timestamps? That is known without a sampler. */
static bool
HasUnsampledWait(const Row *row)
{
	return row->waits && row->waits->event == SOME_LOCK_WAIT;
}

/*
 * Sets the counts that have a meaning for the row's kind. A function without loops is one in the language SQL, whose
 * calls are not counted.
 */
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

/* Moves the name at the start of a partition's remark to line->table. A quoted name may contain the separator. */
static void
TakeTableFromRemark(ViewLine *line)
{
	const char *end = line->remark;

	for (bool is_quoted = false; *end != '\0' && (is_quoted || *end != NOTE_SEPARATOR[0]); end++)
		is_quoted ^= *end == '"';
	line->table = pnstrdup(line->remark, end - line->remark);
	line->remark = end + strspn(end, NOTE_SEPARATOR);
}

/* Fills in the fields that are withheld from a hidden line. */
static void
FillDetails(ViewLine *line, const Summary *summary, const Row *row)
{
	line->label = row->label->text;
	line->kind = row->facts.kind;
	line->node_class = row->facts.node_class;
	line->remark = row->remark ? row->remark->text : "";
	if (row->remark && row->facts.is_partition)
		TakeTableFromRemark(line);
	line->diagnostics = row->stats.diagnostics;
	line->relation = row->facts.relation;
	line->processes = row->stats.processes;

	line->is_pinned = row->facts.is_pinned;
	line->jit_hides_functions = row->facts.jit_hides_functions;
	line->spill_hides_functions = row->facts.spill_hides_functions;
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

/* Appends the line for the row "index". total_us, share_us and the errors are set later. */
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
		.loops = NO_COUNT,
		.rows = NO_COUNT,
		.planned_rows = NO_COUNT,
		.is_active = draft->is_active,
	};
	if (index != TOP_ROW)
		line->is_parallel =
			view->lines[line->parent].is_parallel || row->stats.processes > 0 || row->stats.workers_ns > 0;
	line->was_cut = row->facts.may_be_cut || (row->facts.kind == ROW_NODE && view->lines[line->parent].cuts_children);
	line->cuts_children = line->was_cut && !row->facts.reads_all;

	if (draft->is_hidden)
	{
		/*
		 * A hidden line has no children, so its self time must equal its total. Like a total, it includes workers' time
		 * only within the parallel part of a plan.
		 */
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

/*
 * Sets each line's total_us. Workers run at the same time as the nodes above the parallel part of the plan, so the
 * totals of those nodes leave out the workers' time.
 */
static void
SumTotals(View *view, const Record *record, Draft *drafts)
{
	for (int32 i = record->count - 1; i >= TOP_ROW; i--)
	{
		const Draft *draft = &drafts[i];
		ViewLine *line = &view->lines[draft->line];

		if (i != TOP_ROW && draft->line == 0)
			continue; /* the row has no line */
		line->total_us = draft->own_us + (line->is_parallel ? draft->workers_us : 0);
		if (i != TOP_ROW)
		{
			drafts[record->rows[i]->facts.parent].own_us += draft->own_us;
			drafts[record->rows[i]->facts.parent].workers_us += draft->workers_us;
		}
	}
}

/*
 * Returns a Gather's self time without its IPC waits. It spends those waiting for its workers, whose time is counted in
 * the nodes below it.
 */
static double
WeighGather(const ViewLine *gather)
{
	int64 us = gather->self_us;

	for (int i = 0; i < gather->wait_count; i++)
		us -= (gather->waits[i].event & WAIT_CLASS_MASK) == PG_WAIT_IPC ? gather->waits[i].us : 0;
	return (double) Max(us, 0);
}

/*
 * Divides a Gather's elapsed time among the Gather and the parallel lines below it, in proportion to their self times.
 * A child that is not parallel, such as an InitPlan, keeps its own time, which is not divided.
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

/* Sets each line's share_us. */
static void
ShareOutTime(View *view)
{
	for (int32 i = 0; i < view->count; i++)
		view->lines[i].share_us = (double) view->lines[i].self_us;
	for (int32 i = 1; i < view->count; i++)
		if (view->lines[i].is_parallel && !view->lines[view->lines[i].parent].is_parallel)
			ShareOutGather(view, view->lines[i].parent);
}

/*
 * Margins of error
 *
 * A self time that was estimated from samples has an error from chance, plus a bias that grows with the number of
 * calls; timing/errors.c explains both.
 */

/* The inputs from which StateErrors computes a line's error. */
typedef struct ErrorTerms
{
	double calls;			 /* calls of this line, and by this line, whose time was estimated */
	double variance;		 /* of its self time */
	double subtree_variance; /* the sum of that over the line and its descendants */
	double running_ns;		 /* its self time without its waits, which the bias does not affect */
	double subtree_running_ns;
	int32 loop; /* the nearest line above that is not IsPartOfLoop; its subtree is the loop for BiasBoundNs */
} ErrorTerms;

/* Is this a plan node or a PL/pgSQL line? Those can be called every few nanoseconds. */
static bool
IsPartOfLoop(RowKind kind)
{
	return kind == ROW_NODE || kind == ROW_LINE;
}

/*
 * Returns how often a row was called. A record from the server-wide history has no counts of nodes, lines and indexes.
 * For those the result is infinite, so that BiasBoundNs uses its other bounds.
 */
static double
CountRowsCalls(const Record *record, const Row *row)
{
	if (record->summary.is_from_samples && (IsPartOfLoop(row->facts.kind) || row->facts.kind == ROW_INDEX))
		return INFINITY;
	return (double) row->stats.loops + (row->facts.kind == ROW_NODE ? (double) row->stats.rows : 0);
}

/* Returns the terms of each line. The calls of hidden rows are left out, or the errors would reveal their number. */
static ErrorTerms *
GatherErrorTerms(const View *view, const Record *record, const Draft *drafts)
{
	ErrorTerms *terms = palloc0(view->count * sizeof(ErrorTerms));

	for (int32 i = 0; i < record->count; i++)
	{
		const Row *row = record->rows[i];
		int32 caller = row->facts.caller != NO_ROW ? row->facts.caller : row->facts.parent;

		if (i != TOP_ROW && drafts[i].line == 0)
			continue; /* the row has no line */
		terms[drafts[i].line].variance = drafts[i].variance;
		if (drafts[i].variance == 0 || drafts[i].is_hidden || caller == NO_ROW)
			continue;
		terms[drafts[i].line].calls += CountRowsCalls(record, row);
		terms[drafts[drafts[caller].shown_as].line].calls += CountRowsCalls(record, row);
	}
	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];

		terms[i].loop =
			i > 0 && IsPartOfLoop(view->lines[line->parent].kind) ? terms[line->parent].loop : Max(line->parent, 0);
		terms[i].running_ns = (double) RunningUs(line) * ONE_MICROSECOND;
	}
	for (int32 i = view->count - 1; i >= 0; i--)
	{
		terms[i].subtree_variance += terms[i].variance;
		terms[i].subtree_running_ns += terms[i].running_ns;
		if (i == 0)
			continue;
		terms[view->lines[i].parent].subtree_variance += terms[i].subtree_variance;
		terms[view->lines[i].parent].subtree_running_ns += terms[i].subtree_running_ns;
	}
	return terms;
}

/*
 * Sets each line's error_us and total_error_us. Unless the record is from the history's samples, its elapsed time is
 * exact, and a line's total is that time minus the time of all lines outside its subtree. So if none of those is an
 * estimate, the total has no error, however uncertain the self times within it are.
 */
static void
StateErrors(View *view, const Record *record, const Draft *drafts)
{
	ErrorTerms *terms = GatherErrorTerms(view, record, drafts);

	for (int32 i = 0; i < view->count; i++)
	{
		const ErrorTerms *own = &terms[i];
		double bias_ns =
			own->variance > 0 ? BiasBoundNs(own->calls, own->running_ns, terms[own->loop].subtree_running_ns) : 0;
		bool is_rest_exact = !record->summary.is_from_samples && own->subtree_variance == terms[0].subtree_variance;

		view->lines[i].error_us = (int64) ceil((ChanceErrorNs(own->variance) + bias_ns) / ONE_MICROSECOND);
		if (!is_rest_exact)
			view->lines[i].total_error_us =
				(int64) ceil((ChanceErrorNs(own->subtree_variance) + bias_ns) / ONE_MICROSECOND);
	}
	pfree(terms);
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
	StateErrors(view, record, drafts);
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
		[ROW_INDEX] = "index",
	};

	return names[kind];
}
