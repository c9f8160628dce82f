/*
 * view.c
 *	  The arithmetic of a profile: from self times in nanoseconds to lines that add up.
 *
 * An entry comes after its parent, so one pass forwards hands something down the
 * tree and one pass backwards sums it up.
 */
#include "postgres.h"

#include <math.h>

#include "clock/system.h"
#include "profile/view.h"

/* Standard deviations in the half-width of a 95% interval. */
#define Z_95 1.96

/* What is worked out for each entry on the way to its line. */
typedef struct Draft
{
	int32 shown_as;	   /* itself, or the hidden entry that stands for it */
	int32 last_hidden; /* among its children */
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

int64
UnclaimedTime(const Record *record)
{
	int64 ns = record->summary.elapsed_ns;

	for (int32 i = 0; i < record->count; i++)
		ns -= Max(record->entries[i].self_ns, 0);
	return Max(ns, 0);
}

/* Hidden siblings of one role share a line, so that not even their number shows. */
static void
HideEntry(const Record *record, Draft *drafts, int32 index)
{
	const Entry *entry = &record->entries[index];
	int32 sibling = index == TOP_ENTRY ? NO_ENTRY : drafts[entry->parent].last_hidden;

	drafts[index].is_hidden = true;
	if (sibling != NO_ENTRY && record->entries[sibling].role == entry->role)
		drafts[index].shown_as = sibling;
	else if (index != TOP_ENTRY)
		drafts[entry->parent].last_hidden = index;
}

static Draft *
StartDrafts(const Record *record, RoleTest may_see)
{
	Draft *drafts = palloc(record->count * sizeof(Draft));

	for (int32 i = 0; i < record->count; i++)
	{
		const Entry *entry = &record->entries[i];
		Draft *shown;

		drafts[i] = (Draft){.shown_as = i, .last_hidden = NO_ENTRY, .first_child = NO_ENTRY, .next_sibling = NO_ENTRY};
		if (i != TOP_ENTRY && drafts[entry->parent].is_hidden)
		{
			drafts[i].is_hidden = true;
			drafts[i].shown_as = drafts[entry->parent].shown_as;
		}
		else if (may_see && entry->kind == ENTRY_STATEMENT && OidIsValid(entry->role) && !may_see(entry->role))
			HideEntry(record, drafts, i);

		shown = &drafts[drafts[i].shown_as];
		shown->own_ns += Max(entry->self_ns, 0);
		shown->workers_ns += Max(entry->workers_ns, 0);
		shown->variance += entry->variance;
	}
	return drafts;
}

/* Callers read from a running statement may form a cycle, hence the count of steps. */
static void
MarkActive(const Record *record, Draft *drafts, int32 call)
{
	for (int32 steps = 0; call != NO_ENTRY && steps < record->count; steps++)
	{
		for (int32 i = drafts[call].shown_as; i != NO_ENTRY && !drafts[i].is_active; i = record->entries[i].parent)
			drafts[i].is_active = true;
		call = record->entries[call].caller;
	}
}

/* Leaves out what another entry stands for, and triggers that never fired. */
static void
LinkChildren(const Record *record, Draft *drafts)
{
	for (int32 i = record->count - 1; i > TOP_ENTRY; i--)
	{
		const Entry *entry = &record->entries[i];
		Draft *draft = &drafts[i];
		bool is_idle = entry->loops == 0 && draft->own_ns + draft->workers_ns == 0 && !draft->is_active &&
			draft->first_child == NO_ENTRY;

		if (draft->shown_as != i || (entry->kind == ENTRY_TRIGGER && is_idle))
			continue;
		draft->next_sibling = drafts[entry->parent].first_child;
		drafts[entry->parent].first_child = i;
	}
}

/* Returns the entry after this one in tree order. */
static int32
NextEntry(const Record *record, const Draft *drafts, int32 index)
{
	if (drafts[index].first_child != NO_ENTRY)
		return drafts[index].first_child;
	while (index != TOP_ENTRY && drafts[index].next_sibling == NO_ENTRY)
		index = record->entries[index].parent;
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

static int
CompareWaits(const void *a, const void *b)
{
	int64 first = ((const LineWait *) a)->us;
	int64 second = ((const LineWait *) b)->us;

	return (first < second) - (first > second);
}

static void
FillWaits(Line *line, const Record *record, const Entry *entry)
{
	double sampled_ns = 0;
	double us_per_ns;
	int count = 0;

	for (int32 i = entry->first_wait; i != NO_ENTRY; i = record->waits[i].next, count++)
		sampled_ns += (double) Max(record->waits[i].ns, 0);
	if (sampled_ns == 0)
		return;

	us_per_ns = Min(1.0 / ONE_MICROSECOND, (double) line->self_us / sampled_ns);
	line->waits = palloc(count * sizeof(LineWait));
	for (int32 i = entry->first_wait; i != NO_ENTRY; i = record->waits[i].next)
	{
		int64 us = (int64) ((double) record->waits[i].ns * us_per_ns);

		if (us > 0)
			line->waits[line->wait_count++] = (LineWait){record->waits[i].event, us};
	}
	qsort(line->waits, line->wait_count, sizeof(LineWait), CompareWaits);
}

/* Fills in all that a hidden line goes without. */
static void
FillDetails(Line *line, const Record *record, const Entry *entry)
{
	line->label = record->text + entry->label;
	line->remark = record->text + entry->remark;
	line->relation = entry->relation;
	line->processes = entry->processes;

	if (entry->kind != ENTRY_JIT && entry->kind != ENTRY_OTHER)
		line->loops = Max(entry->loops, line->is_active ? 1 : 0);
	if (entry->kind == ENTRY_STATEMENT || entry->kind == ENTRY_NODE)
		line->rows = entry->rows;
	if (entry->kind == ENTRY_NODE)
		line->planned_rows = entry->planned_rows < (double) PG_INT64_MAX ? llrint(entry->planned_rows) : PG_INT64_MAX;

	line->has_waits = record->summary.has_waits && !entry->unsampled;
	if (line->has_waits)
		FillWaits(line, record, entry);
}

static void
AddLine(View *view, const Record *record, Draft *drafts, int32 index)
{
	const Entry *entry = &record->entries[index];
	Draft *draft = &drafts[index];
	Line *line = &view->lines[view->count];

	draft->line = view->count++;
	*line = (Line){
		.parent = index == TOP_ENTRY ? NO_LINE : drafts[entry->parent].line,
		.depth = entry->depth,
		.kind = entry->kind,
		.label = HIDDEN_LABEL,
		.remark = "",
		.self_us = draft->own_us + draft->workers_us,
		.error_us = draft->variance > 0 ? (int64) ceil(Z_95 * sqrt(draft->variance) / ONE_MICROSECOND) : 0,
		.loops = NO_COUNT,
		.rows = NO_COUNT,
		.planned_rows = NO_COUNT,
		.is_active = draft->is_active,
	};
	if (index != TOP_ENTRY)
		line->is_parallel = view->lines[line->parent].is_parallel || entry->processes > 0 || entry->workers_ns > 0;

	if (draft->is_hidden)
	{
		/* A hidden line has no parts, so its self time is its total. */
		line->hidden_role = entry->role;
		if (!line->is_parallel)
		{
			line->self_us = draft->own_us;
			draft->workers_us = 0;
		}
	}
	else
		FillDetails(line, record, entry);
	view->all_us += line->self_us;
}

/* Workers run beside the nodes above their part of the plan, so their time stays out of those totals. */
static void
SumTotals(View *view, const Record *record, Draft *drafts)
{
	for (int32 i = record->count - 1; i >= TOP_ENTRY; i--)
	{
		const Draft *draft = &drafts[i];
		Line *line = &view->lines[draft->line];

		if (i != TOP_ENTRY && draft->line == 0)
			continue; /* it has no line */
		line->total_us = draft->own_us + (line->is_parallel ? draft->workers_us : 0);
		if (i != TOP_ENTRY)
		{
			drafts[record->entries[i].parent].own_us += draft->own_us;
			drafts[record->entries[i].parent].workers_us += draft->workers_us;
		}
	}
}

View *
BuildView(const Record *record, RoleTest may_see)
{
	View *view = palloc(sizeof(View));
	int32 active = record->summary.active;
	bool is_running = record->summary.outcome == OUTCOME_RUNNING && active != NO_ENTRY;
	int64 own_ns = 0;
	int64 workers_ns = 0;
	Draft *drafts;

	*view = (View){.summary = record->summary, .lines = palloc(record->count * sizeof(Line)), .innermost = NO_LINE};
	if (record->count == 0)
		return view;

	drafts = StartDrafts(record, may_see);
	drafts[is_running ? drafts[active].shown_as : TOP_ENTRY].own_ns += UnclaimedTime(record);
	MarkActive(record, drafts, active);
	for (int32 i = 0; i < record->count; i++)
		if (record->entries[i].active_in_worker)
			MarkActive(record, drafts, i);
	LinkChildren(record, drafts);

	for (int32 i = TOP_ENTRY; i != NO_ENTRY; i = NextEntry(record, drafts, i))
	{
		drafts[i].own_us = RoundTerm(&own_ns, drafts[i].own_ns);
		drafts[i].workers_us = RoundTerm(&workers_ns, drafts[i].workers_ns);
		AddLine(view, record, drafts, i);
	}
	SumTotals(view, record, drafts);
	if (active != NO_ENTRY)
		view->innermost = drafts[drafts[active].shown_as].line;
	pfree(drafts);
	return view;
}
