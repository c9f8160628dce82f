/*
 * tree.c
 *	  Builds the record of one statement of a window.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgtime.h"

#include "clock/system.h"
#include "history/tree.h"
#include "report/notes.h"
#include "report/text.h"

void
BeginSampledRecord(Record *record)
{
	record->summary.wants_waits = record->summary.was_sampled = record->summary.is_from_samples = true;
}

Row *
AddNameRow(
	Record *record, const Row *parent, uint32 number, const NameEntry *name, const char *label, const char *remark)
{
	Row *row = AddRow(record, parent, KeyOfName(number), name->kind, MakePassingLabel(label));

	if (remark[0] != '\0')
		SetRemark(record, row, MakePassingLabel(remark));
	return row;
}

void
AddSampledTime(Record *record, Row *row, uint32 event, int64 us, int64 period_us)
{
	AddTime(record, row, us * ONE_MICROSECOND);
	AddLook(record, row, event, us * ONE_MICROSECOND);
	row->tally.variance += (double) us * (double) period_us * ONE_MICROSECOND * ONE_MICROSECOND;
}

static int
CompareTotals(const void *a, const void *b, void *totals)
{
	uint32 first = *(const uint32 *) a;
	uint32 second = *(const uint32 *) b;
	int64 difference = ((const Total *) totals)[second].total_us - ((const Total *) totals)[first].total_us;

	return difference != 0 ? (difference > 0 ? 1 : -1) : first < second ? -1 : 1;
}

uint32
ListTops(const Window *window, uint32 *tops)
{
	uint32 count = 0;

	for (uint32 name = 0; name < window->sums.census->used.names; name++)
		if (window->sums.names[name].parent == NO_NAME && IsInWindow(window, name))
			tops[count++] = name;
	qsort_arg(tops, count, sizeof(uint32), CompareTotals, window->totals);
	return count;
}

static int
CompareRanks(const void *a, const void *b, void *names)
{
	uint32 first = *(const uint32 *) a;
	uint32 second = *(const uint32 *) b;
	int64 difference = (int64) ((const NameEntry *) names)[first].rank - ((const NameEntry *) names)[second].rank;

	return difference != 0 ? (difference > 0 ? 1 : -1) : first < second ? -1 : 1;
}

Forest *
PlantForest(const Window *window)
{
	const NameEntry *names = window->sums.names;
	uint32 count = window->sums.census->used.names;
	Size size = (Size) count * sizeof(uint32);
	uint32 *children = palloc(size);
	uint32 child_count = 0;
	Forest *forest = palloc(sizeof(Forest));

	*forest = (Forest){window, memset(palloc(size), 0xFF, size), palloc(size), palloc(size)};
	forest->top_count = ListTops(window, forest->tops);
	for (uint32 name = 0; name < count; name++)
		if (names[name].parent != NO_NAME && IsInWindow(window, name))
			children[child_count++] = name;
	qsort_arg(children, child_count, sizeof(uint32), CompareRanks, (void *) names);
	while (child_count-- > 0)
	{
		uint32 child = children[child_count];

		forest->next_siblings[child] = forest->first_children[names[child].parent];
		forest->first_children[names[child].parent] = child;
	}
	pfree(children);
	return forest;
}

static bool
HasRival(const Forest *forest, uint32 plan)
{
	const NameEntry *names = forest->window->sums.names;
	uint32 other = names[plan].parent == NO_NAME ? NO_NAME : forest->first_children[names[plan].parent];

	while (other != NO_NAME && (other == plan || names[other].kind != ROW_PLAN))
		other = forest->next_siblings[other];
	return other != NO_NAME;
}

static const char *
WriteRemark(const Window *window, uint32 name)
{
	int64 calls = CountCalls(window, name);
	const char *remark = ImportRemark(window, name);

	if (window->sums.names[name].kind == ROW_PLAN)
	{
		remark = psprintf("first seen %s" NOTE_SEPARATOR "last seen %s",
			FormatMoment(FirstSeen(window, name), session_timezone),
			FormatMoment(LastSeen(window, name), session_timezone));
		if (calls != NO_COUNT)
			remark = psprintf("%s" NOTE_SEPARATOR "%.3f ms per call", remark,
				Milliseconds(window->totals[name].total_us) / (double) calls);
	}
	if (window->sums.names[name].has_folded && name != OTHER_NAME)
		remark = psprintf("%s%smay hold folded rows", remark, remark[0] != '\0' ? NOTE_SEPARATOR : "");
	return remark;
}

static void
AddTotal(Record *record, Row *row, const Window *window, uint32 name)
{
	const Total *total = &window->totals[name];
	int64 running_us = total->self_us;

	for (uint32 at = total->waits; at != NO_WAITS; at = window->waits[at].next)
	{
		const WaitTotal *wait = &window->waits[at];

		AddSampledTime(record, row, InternWaitName(window->sums.waits[wait->wait].text), wait->us, 0);
		running_us -= wait->us;
	}
	AddSampledTime(record, row, 0, running_us, 0);
	row->tally.variance += (double) total->variance * ONE_MICROSECOND * ONE_MICROSECOND;
}

/* A record is at most MAX_DEPTH deep, which bounds the recursion. */
static void
AddSubtree(Record *record, const Row *parent, const Forest *forest, uint32 name)
{
	const Window *window = forest->window;
	const NameEntry *facts = &window->sums.names[name];
	Row *row = AddNameRow(record, parent, name, facts, ImportLabel(window, name), WriteRemark(window, name));

	CHECK_FOR_INTERRUPTS();
	if (row == record->overflow)
	{
		AddTime(record, row, window->totals[name].total_us * ONE_MICROSECOND);
		row->facts.lacks_waits = true;
		return;
	}
	row->tally.loops = Max(CountCalls(window, name), 0);
	row->facts.is_pinned = facts->kind == ROW_PLAN && HasRival(forest, name);
	row->facts.lacks_waits = HidesWaits(window, name);
	AddTotal(record, row, window, name);
	for (uint32 child = forest->first_children[name]; child != NO_NAME; child = forest->next_siblings[child])
		AddSubtree(record, row, forest, child);
}

View *
ViewTree(const Forest *forest, uint32 name)
{
	Record *record = CreateRecord(CurrentMemoryContext);

	BeginSampledRecord(record);
	record->summary.outcome = OUTCOME_SUMMED;
	AddSubtree(record, NULL, forest, name);
	return BuildView(record, NULL);
}
