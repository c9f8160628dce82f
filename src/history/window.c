/*
 * window.c
 *	  Copies the steps of a window, hides other roles' names, and sums the cells.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_database.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "history/store.h"
#include "history/window.h"
#include "report/text.h"
#include "report/view.h"

/* Names come in runs of one role. */
typedef struct LastRole
{
	Oid role;
	bool is_visible;
} LastRole;

static bool
IsVisible(Oid role, LastRole *last)
{
	if (OidIsValid(role) && role != last->role)
		*last = (LastRole){role, MaySeeRole(role)};
	return !OidIsValid(role) || last->is_visible;
}

/* Hidden siblings share a name, so that not even their number shows. Blockers share another, which keeps its waits. */
static void
HideNames(Window *window)
{
	NameEntry *names = window->sums.names;
	uint32 count = window->sums.census->used.names;
	uint32 *hidden_children = palloc_extended((Size) 2 * count * sizeof(uint32), MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	LastRole last = {InvalidOid};

	for (uint32 i = 0; i < count; i++)
	{
		uint32 parent = names[i].parent;
		Total *total = &window->totals[i];

		*total = (Total){.shown_as = i, .first = PG_INT32_MAX, .last = PG_INT32_MIN};
		if (parent != NO_NAME && IsHiddenName(window, window->totals[parent].shown_as))
			total->shown_as = window->totals[parent].shown_as;
		else if (!IsVisible(names[i].role, &last))
		{
			uint32 *shared = parent == NO_NAME ? NULL : &hidden_children[2 * parent + (names[i].kind == ROW_OTHER)];

			total->shown_as = shared == NULL ? HIDDEN_NAME : *shared != 0 ? *shared : i;
			if (shared && *shared == 0)
			{
				*shared = i;
				names[i] = (NameEntry){.parent = parent,
					.label = names[HIDDEN_NAME].label,
					.rank = names[i].rank,
					.kind = names[i].kind == ROW_OTHER ? ROW_OTHER : ROW_STATEMENT};
			}
		}
		total->top = parent == NO_NAME ? total->shown_as : window->totals[parent].top;
	}
	pfree(hidden_children);
}

static void
AddWait(Window *window, Total *total, const Cell *cell, uint32 *count)
{
	uint32 at = total->waits;

	while (at != NO_WAITS && window->waits[at].wait != cell->wait)
		at = window->waits[at].next;
	if (at == NO_WAITS)
	{
		at = ++*count;
		window->waits[at] = (WaitTotal){cell->wait, total->waits};
		total->waits = at;
	}
	window->waits[at].us += cell->value;
}

/* Each look is a chance event that stands for about one period. */
static void
SumStep(Window *window, uint32 number, uint32 *wait_count)
{
	const Step *step = &window->sums.steps[number];
	const Cell *end = window->sums.cells + EndOfStep(&window->sums, number);

	for (const Cell *cell = window->sums.cells + step->first_cell; cell < end; cell++)
	{
		Total *total = &window->totals[cell->name];

		if (unlikely(total->shown_as != cell->name))
			total = &window->totals[total->shown_as];
		total->first = Min(total->first, step->start);
		total->last = Max(total->last, step->start + step->beats);
		if (cell->wait == CALL_COUNT)
		{
			total->calls += cell->value;
			continue;
		}
		total->self_us += cell->value;
		total->variance += (float) cell->value * (float) step->period_us;
		if (cell->wait != RUNNING)
			AddWait(window, total, cell, wait_count);
	}
	window->first = Min(window->first, step->start);
	window->last = Max(window->last, step->start + step->beats);
	window->lost_counts |= step->lost_counts;
}

static void
SumUpwards(Window *window)
{
	for (uint32 i = window->sums.census->used.names; i-- > 0;)
	{
		Total *total = &window->totals[i];
		uint32 parent = window->sums.names[i].parent;

		total->total_us += total->self_us;
		window->total_us += total->self_us;
		if (parent == NO_NAME)
			continue;
		window->totals[parent].total_us += total->total_us;
		window->totals[parent].first = Min(window->totals[parent].first, total->first);
		window->totals[parent].last = Max(window->totals[parent].last, total->last);
	}
}

/* Ten seconds more at either end are taken for granted. */
static void
MentionWidening(const Window *window, TimestampTz since, TimestampTz until)
{
	char *first;

	if (window->first >= window->last ||
		(TimeOfBeat(window->first + 1) > since && TimeOfBeat(window->last - 1) < until))
		return;
	first = pstrdup(timestamptz_to_str(TimeOfBeat(window->first)));
	ereport(NOTICE,
		errmsg("the history has only coarser steps for this window, and shows %s to %s", first,
			timestamptz_to_str(TimeOfBeat(window->last))));
}

Window *
ReadWindow(TimestampTz since, TimestampTz until)
{
	Window *window = palloc(sizeof(Window));
	uint32 wait_count = 0;
	Counts used;

	*window =
		(Window){CopySums(since, until), .now = GetCurrentTimestamp(), .first = PG_INT32_MAX, .last = PG_INT32_MIN};
	used = window->sums.census->used;
	window->totals = palloc_extended((Size) used.names * sizeof(Total), MCXT_ALLOC_HUGE);
	window->waits = palloc_extended(((Size) used.cells + 1) * sizeof(WaitTotal), MCXT_ALLOC_HUGE);
	HideNames(window);
	for (uint32 step = 0; step < used.steps; step++)
	{
		CHECK_FOR_INTERRUPTS();
		SumStep(window, step, &wait_count);
	}
	SumUpwards(window);
	MentionWidening(window, since, until);
	return window;
}

int64
CountCalls(const Window *window, uint32 number)
{
	const NameEntry *name = &window->sums.names[number];
	uint32 statement = name->kind == ROW_PLAN && name->parent != NO_NAME ? name->parent : number;
	int count_class =
		ClassOfCount(window->sums.names[statement].parent != NO_NAME, window->sums.names[statement].id != 0);

	if (window->totals[number].calls == 0 || IsHiddenName(window, number) || (window->lost_counts & 1 << count_class) ||
		Max(name->uncounted_from, window->first) < Min(name->uncounted_until, window->last))
		return NO_COUNT;
	return window->totals[number].calls;
}

/* Text from pg_stat_activity can end within a character, so even our own is checked. */
const char *
ImportFrom(const char *text, Oid database)
{
	const char *rest = text;
	HeapTuple tuple;
	int encoding = PG_SQL_ASCII;

	while (*rest != '\0' && !IS_HIGHBIT_SET(*rest))
		rest++;
	if (*rest == '\0')
		return text;
	if ((tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(database))) != NULL)
	{
		encoding = ((Form_pg_database) GETSTRUCT(tuple))->encoding;
		ReleaseSysCache(tuple);
	}
	return ImportText(text, encoding == GetDatabaseEncoding() ? PG_SQL_ASCII : encoding);
}

const char *
ImportLabel(const Window *window, uint32 name)
{
	if (IsHiddenName(window, name) && name != HIDDEN_NAME && window->sums.names[name].kind == ROW_OTHER)
		return BLOCKED_BY HIDDEN_LABEL;
	return ImportFrom(LabelOfName(&window->sums, name), window->sums.names[name].database);
}

const char *
ImportRemark(const Window *window, uint32 name)
{
	return ImportFrom(RemarkOfName(&window->sums, name), window->sums.names[name].database);
}
