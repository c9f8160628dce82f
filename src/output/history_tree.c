/*
 * history_tree.c
 *	  Builds the record of one statement of a window.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "pgtime.h"

#include "clock/clock.h"
#include "output/output.h"

static bool
HasRival(const WindowTree *tree, uint32 plan)
{
	const StackNode *nodes = tree->window->store.nodes;
	uint32 other = nodes[plan].parent == NO_STACK_NODE ? NO_STACK_NODE : tree->first_children[nodes[plan].parent];

	while (other != NO_STACK_NODE && (other == plan || nodes[other].kind != ROW_PLAN))
		other = tree->next_siblings[other];
	return other != NO_STACK_NODE;
}

static const char *
WriteRemark(const Window *window, uint32 node)
{
	int64 calls = CountCalls(window, node);
	const char *remark = ImportNodeRemark(window, node);

	if (window->store.nodes[node].kind == ROW_PLAN)
	{
		remark = psprintf("first seen %s" NOTE_SEPARATOR "last seen %s",
			FormatMoment(FirstSeen(window, node), session_timezone),
			FormatMoment(LastSeen(window, node), session_timezone));
		if (calls != NO_COUNT)
			remark = psprintf("%s" NOTE_SEPARATOR "%.3f ms per call", remark,
				Milliseconds(window->totals[node].total_us) / (double) calls);
	}
	if (window->store.nodes[node].has_folded && node != OTHER_NODE)
		remark = psprintf("%s%smay hold folded rows", remark, remark[0] != '\0' ? NOTE_SEPARATOR : "");
	return remark;
}

static void
AddTotal(Record *record, Row *row, const Window *window, uint32 node)
{
	const Total *total = &window->totals[node];
	int64 running_us = total->self_us;

	for (uint32 at = total->waits; at != NO_WAITS; at = window->waits[at].next)
	{
		const WaitTotal *wait = &window->waits[at];

		AddSampledTime(record, row, InternWaitName(window->store.waits[wait->wait].text), wait->us, 0);
		running_us -= wait->us;
	}
	AddSampledTime(record, row, 0, running_us, 0);
	row->stats.variance += (double) total->variance * ONE_MICROSECOND * ONE_MICROSECOND;
}

/* A record is at most MAX_DEPTH deep, which bounds the recursion. */
static void
AddSubtree(Record *record, const Row *parent, const WindowTree *tree, uint32 node)
{
	const Window *window = tree->window;
	const StackNode *facts = &window->store.nodes[node];
	Row *row = AddStackNodeRow(record, parent, node, facts, ImportNodeLabel(window, node), WriteRemark(window, node));

	CHECK_FOR_INTERRUPTS();
	if (row == record->overflow)
	{
		AddTime(record, row, window->totals[node].total_us * ONE_MICROSECOND);
		row->facts.lacks_waits = true;
		return;
	}
	row->stats.loops = Max(CountCalls(window, node), 0);
	row->facts.is_pinned = facts->kind == ROW_PLAN && HasRival(tree, node);
	row->facts.lacks_waits = HidesWaits(window, node);
	AddTotal(record, row, window, node);
	for (uint32 child = tree->first_children[node]; child != NO_STACK_NODE; child = tree->next_siblings[child])
		AddSubtree(record, row, tree, child);
}

View *
ViewTree(const WindowTree *tree, uint32 node)
{
	Record *record = CreateRecord(CurrentMemoryContext);

	BeginSampledRecord(record);
	record->summary.outcome = OUTCOME_SUMMED;
	AddSubtree(record, NULL, tree, node);
	return BuildView(record, false);
}

/*
 * Finds the costliest rows, and words them.
 */

uint32 *
FindTopRows(const Window *window)
{
	uint32 count = window->store.header->used.nodes;
	uint32 *top_rows = palloc(count * sizeof(uint32));

	for (uint32 node = 0; node < count; node++)
		top_rows[node] = node;
	for (uint32 node = count; node-- > 0;)
	{
		uint32 parent = window->store.nodes[node].parent;

		if (parent != NO_STACK_NODE &&
			window->totals[top_rows[node]].self_us > window->totals[top_rows[parent]].self_us)
			top_rows[parent] = top_rows[node];
	}
	return top_rows;
}

/* Returns NULL if the row ran for longer than it had any one wait. */
static const WaitTotal *
FindMainWait(const Window *window, uint32 node)
{
	const WaitTotal *top_row = NULL;
	int64 running_us = window->totals[node].self_us;

	for (uint32 at = window->totals[node].waits; at != NO_WAITS; at = window->waits[at].next)
	{
		running_us -= window->waits[at].us;
		if (top_row == NULL || window->waits[at].us > top_row->us)
			top_row = &window->waits[at];
	}
	return top_row && top_row->us > running_us ? top_row : NULL;
}

const char *
DescribeTopRow(const Window *window, uint32 above, uint32 top_row, int columns)
{
	const StackNode *node = &window->store.nodes[top_row];
	const WaitTotal *wait = HidesWaits(window, top_row) ? NULL : FindMainWait(window, top_row);
	StringInfoData text;

	if (window->totals[above].total_us == 0 || above == HIDDEN_NODE)
		return NULL;
	initStringInfo(&text);
	if (top_row == above)
		appendStringInfoString(&text, wait ? "" : "running");
	else
		AppendLabel(&text, ImportNodeLabel(window, top_row), node->kind, columns, MAX_MULTIBYTE_CHAR_LEN * columns);
	if (wait)
		appendStringInfo(&text, "%s%s", top_row == above ? "" : ": ", window->store.waits[wait->wait].text);
	appendStringInfo(&text, " %.0f%%",
		100.0 * (double) (wait ? wait->us : window->totals[top_row].self_us) / (double) window->totals[above].total_us);
	return text.data;
}
