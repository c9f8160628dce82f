/*
 * shorten.c
 *	  Shortens a profile for people, by merging the lines that took little time.
 *
 * A View is a profile as an array of lines in tree order. ShortenView copies it, and puts two kinds of summary line in
 * place of what it leaves out:
 *
 *	"100 partitions of orders"    the scans of one table's partitions, with the costliest few beneath it
 *	"8 cheaper rows"              subtrees whose share of the elapsed time is under a threshold
 *
 * The self time of a summary line is all the time of the lines that it replaces, so no time is lost. If the copy is
 * still too long, the threshold is doubled and the copy is made again.
 *
 * In the profile of a statement that is still running, a line is "active" if its call is in progress. Such lines are
 * always shown. A line's "share" is its part of the elapsed time, in microseconds. It is the same as the line's time,
 * except below a Gather, where times are summed over several processes and shares are scaled down to fit the Gather's.
 */
#include "postgres.h"

#include <math.h>

#include "output/output.h"

/* The first threshold: a subtree with a smaller share of the elapsed time is cheap. */
#define CHEAP_SHARE 0.005

/* More partitions than this are grouped under a summary line, which shows this many besides the active ones. */
#define SHOWN_PARTITIONS 3

/*
 * A wrong row estimate in a cheap node is often the reason why another node is expensive. So the first few nodes with
 * wrong estimates are shown however cheap they are.
 */
#define SHOWN_ESTIMATES 5

/* The state of copying a view. The arrays are indexed by the lines of the old view. */
typedef struct Copier
{
	const View *from;
	View *to;
	double *shares;	  /* the subtree's share of the elapsed time, in microseconds */
	int32 *ends;	  /* the first line after the subtree */
	bool *is_needed;  /* the line must be shown however cheap it is */
	double cheap_us;  /* the threshold */
	ViewLine rest;	  /* the sum of the cheap lines that get no summary line under their own parent */
	int32 rest_count; /* the number of those lines */
} Copier;

static void CopySubtree(Copier *copier, int32 index, int32 parent);

/* Returns an empty summary line. */
static ViewLine
MakeSum(void)
{
	return (ViewLine){.kind = ROW_OTHER, .remark = "", .loops = NO_COUNT, .rows = NO_COUNT, .planned_rows = NO_COUNT};
}

/* Appends a line as a child of "parent", and returns its index. */
static int32
AddLine(View *view, ViewLine line, int32 parent)
{
	line.parent = parent;
	line.depth = parent == NO_LINE ? 0 : view->lines[parent].depth + 1;
	view->lines[view->count] = line;
	return view->count++;
}

/* Returns the error of the sum of two times, taking their own errors to be independent. */
static int64
AddErrors(int64 first_us, int64 second_us)
{
	return llrint(hypot((double) first_us, (double) second_us));
}

/* Adds all the time and waits of the old view's subtree at "index" to a summary line, as self time. */
static void
AddToSum(const Copier *copier, ViewLine *sum, int32 index)
{
	for (const ViewLine *line = &copier->from->lines[index]; line < &copier->from->lines[copier->ends[index]]; line++)
	{
		sum->self_us += line->self_us;
		sum->total_us += line->self_us;
		sum->share_us += line->share_us;
		sum->error_us = AddErrors(sum->error_us, line->error_us);
		sum->total_error_us = AddErrors(sum->total_error_us, line->error_us);
		sum->has_waits |= line->has_waits;
		for (int i = 0; i < line->wait_count; i++)
			AddLineWait(sum, line->waits[i].event, line->waits[i].us);
	}
}

static bool
IsWorthShowing(const Copier *copier, int32 index)
{
	return copier->is_needed[index] || copier->shares[index] >= copier->cheap_us;
}

static int32
NextSibling(const Copier *copier, int32 index)
{
	const View *view = copier->from;
	int32 next = copier->ends[index];

	return next < view->count && view->lines[next].parent == view->lines[index].parent ? next : NO_LINE;
}

/*
 * Returns "first" and the siblings directly after it that scan partitions of the same table, or NIL if "first" scans
 * no partition. The planner keeps a table's partitions together, so no others need to be searched.
 */
static List *
ListPartitions(const Copier *copier, int32 first)
{
	const ViewLine *lines = copier->from->lines;
	List *partitions = NIL;

	for (int32 i = first; i != NO_LINE && lines[i].table && strcmp(lines[i].table, lines[first].table) == 0;
		 i = NextSibling(copier, i))
		partitions = lappend_int(partitions, i);
	return partitions;
}

/* Sorts line indexes by descending share. */
static int
CompareShares(const void *a, const void *b, void *argument)
{
	const double *shares = argument;
	int first = lfirst_int((const ListCell *) a);
	int second = lfirst_int((const ListCell *) b);

	return shares[first] != shares[second] ? (shares[first] < shares[second] ? 1 : -1) : first - second;
}

/*
 * Adds a summary line for the partitions, and beneath it the costliest and the active ones. The time of the other
 * partitions becomes the summary line's self time. Its counts cover all the partitions.
 */
static void
CopyPartitions(Copier *copier, List *partitions, int32 parent)
{
	const ViewLine *lines = copier->from->lines;
	ViewLine *sum = &copier->to->lines[AddLine(copier->to, MakeSum(), parent)];
	const ListCell *lc;

	sum->label = psprintf("%d partitions of %s", list_length(partitions), lines[linitial_int(partitions)].table);
	sum->loops = sum->rows = 0;
	qsort_arg(list_head(partitions), list_length(partitions), sizeof(ListCell), CompareShares, copier->shares);
	foreach (lc, partitions)
	{
		int32 index = lfirst_int(lc);
		const ViewLine *line = &lines[index];

		sum->loops += line->loops;
		sum->rows += line->rows;
		sum->is_parallel |= line->is_parallel;
		sum->is_active |= line->is_active;
		sum->jit_hides_functions |= line->jit_hides_functions;
		sum->spill_hides_functions |= line->spill_hides_functions;
		AddDiagnostics(&sum->diagnostics, &line->diagnostics);
		if (line->is_active || (foreach_current_index(lc) < SHOWN_PARTITIONS && IsWorthShowing(copier, index)))
		{
			sum->total_us += line->total_us;
			sum->total_error_us = AddErrors(sum->total_error_us, line->total_error_us);
			CopySubtree(copier, index, (int32) (sum - copier->to->lines));
		}
		else
			AddToSum(copier, sum, index);
	}
}

static bool
ArePartitionsWorthShowing(const Copier *copier, const List *partitions)
{
	double share_us = 0;
	bool is_active = false;
	const ListCell *lc;

	foreach (lc, partitions)
	{
		share_us += copier->shares[lfirst_int(lc)];
		is_active |= copier->from->lines[lfirst_int(lc)].is_active;
	}
	return is_active || share_us >= copier->cheap_us;
}

/* Appends "sum" as the summary line for "count" cheap lines. */
static void
AddFolded(View *view, ViewLine sum, int32 count, int32 parent)
{
	sum.label = psprintf("%d cheaper row%s", count, count > 1 ? "s" : "");
	AddLine(view, sum, parent);
}

/*
 * Merges the cheap children of a line. If together they reach the threshold, they get a summary line under their own
 * parent. Otherwise, and always for children of the top line, they go to copier->rest, which ShortenView adds as the
 * last line.
 */
static void
FoldChildren(Copier *copier, const List *children, int32 parent)
{
	double share_us = 0;
	int32 count = 0;
	ViewLine sum = MakeSum();
	const ListCell *lc;

	foreach (lc, children)
	{
		share_us += copier->shares[lfirst_int(lc)];
		count += copier->ends[lfirst_int(lc)] - lfirst_int(lc);
	}
	foreach (lc, children)
		AddToSum(copier, share_us >= copier->cheap_us && parent > 0 ? &sum : &copier->rest, lfirst_int(lc));
	if (count > 0 && share_us >= copier->cheap_us && parent > 0)
		AddFolded(copier->to, sum, count, parent);
	else
		copier->rest_count += count;
}

/*
 * Copies the old view's line at "index" under the new view's line "parent", and copies or merges its children. A view
 * is at most MAX_DEPTH deep, which bounds the recursion.
 */
static void
CopySubtree(Copier *copier, int32 index, int32 parent)
{
	int32 copy = AddLine(copier->to, copier->from->lines[index], parent);
	List *cheap = NIL;

	if (index == copier->from->innermost)
		copier->to->innermost = copy;
	for (int32 child = index + 1; child < copier->ends[index]; child = copier->ends[child])
	{
		List *partitions = ListPartitions(copier, child);

		if (list_length(partitions) > SHOWN_PARTITIONS)
		{
			child = llast_int(partitions);
			if (ArePartitionsWorthShowing(copier, partitions))
				CopyPartitions(copier, partitions, copy);
			else
				cheap = list_concat(cheap, partitions);
		}
		else if (IsWorthShowing(copier, child))
			CopySubtree(copier, child, copy);
		else
			cheap = lappend_int(cheap, child);
	}
	FoldChildren(copier, cheap, copy);
}

/*
 * Finds where each subtree ends, and which lines must be shown. Those are the active lines; the pinned ones, such as
 * each plan of a statement that has several in the history; phases and blockers with a remark, which is always a
 * warning; the first few with wrong row estimates; and the ancestors of all these.
 */
static Copier
BeginCopying(const View *view)
{
	Copier copier = {view, palloc(sizeof(View)), SumShares(view), palloc0(view->count * sizeof(int32)),
		palloc0(view->count * sizeof(bool))};
	int estimates = 0;

	for (int32 i = 0; i < view->count; i++)
	{
		const ViewLine *line = &view->lines[i];
		bool warns = (line->kind == ROW_OTHER || line->kind == ROW_BLOCKER) && line->remark[0] != '\0';

		copier.is_needed[i] = line->is_active || line->is_pinned || warns ||
			(!line->table && IsFarFromPlan(view, line) && estimates++ < SHOWN_ESTIMATES);
	}
	for (int32 i = view->count - 1; i >= 0; i--)
	{
		int32 parent = Max(view->lines[i].parent, 0);

		copier.ends[i] = Max(copier.ends[i], i + 1);
		copier.ends[parent] = Max(copier.ends[parent], copier.ends[i]);
		copier.is_needed[parent] |= copier.is_needed[i];
	}
	return copier;
}

const View *
ShortenView(const View *view, int32 max_lines)
{
	Copier copier;
	ViewLine *lines;

	if (view->count == 0)
		return view;
	copier = BeginCopying(view);

	/*
	 * The copy can be longer than the original. A line for cheaper rows replaces at least one line, but a line for
	 * partitions may be added to a group of which all are still shown.
	 */
	lines = palloc((view->count + view->count / SHOWN_PARTITIONS + 1) * sizeof(ViewLine));
	copier.cheap_us = CHEAP_SHARE * (double) ElapsedUs(view) / 2;
	do
	{
		copier.cheap_us = Max(2 * copier.cheap_us, 0.5);
		copier.rest = MakeSum();
		copier.rest_count = 0;
		*copier.to = (View){view->summary, lines, 0, NO_LINE};
		CopySubtree(&copier, 0, NO_LINE);
	} while (copier.to->count >= max_lines && copier.cheap_us < (double) ElapsedUs(view));

	/* If only one line was left out, "1 cheaper row" would take its place and save nothing. */
	if (copier.rest_count == 1 && copier.to->count == view->count - 1)
		return view;
	if (copier.rest_count > 0)
		AddFolded(copier.to, copier.rest, copier.rest_count, 0);
	return copier.to;
}
