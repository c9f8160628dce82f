/*
 * history_tree.c
 *	  Prepares the history for display: a subtree as a View, and the texts of the columns "chiefly" and "why".
 *
 * A Window is the history between two times. It is a tree of stack nodes, one for each call path that was seen. To be
 * shown, a subtree is copied into a Record, the tree of rows that also holds one statement's profile. The code that
 * formats profiles then works for the history too.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"
#include "pgtime.h"

#include "clock/clock.h"
#include "history/backend.h"
#include "output/output.h"
#include "timing/timing.h"

/* A generous bound on how long a process takes to wake, even on a virtual CPU that has to be woken first. */
#define LONGEST_WAKE_UP_US 50

/* Did this plan's statement have another plan too in the window? */
static bool
HasSiblingPlan(const WindowTree *tree, uint32 plan)
{
	const StackNode *nodes = tree->window->store.nodes;
	uint32 other = nodes[plan].parent == NO_STACK_NODE ? NO_STACK_NODE : tree->first_children[nodes[plan].parent];

	while (other != NO_STACK_NODE && (other == plan || nodes[other].kind != ROW_PLAN))
		other = tree->next_siblings[other];
	return other != NO_STACK_NODE;
}

/* Returns how far total->total_us can be off by chance. */
static double
ChanceErrorUs(const Total *total)
{
	return ChanceErrorNs((double) total->total_variance * ONE_MICROSECOND * ONE_MICROSECOND) / ONE_MICROSECOND;
}

static const char *
FormatTimePerCall(const Total *total, int64 calls)
{
	double error_ms = Milliseconds((int64) ChanceErrorUs(total));

	return FormatFigure(RoundEstimate(Milliseconds(total->total_us) / (double) calls, error_ms / (double) calls));
}

/*
 * Says when a plan was last used. If the window ends in the past while the plan is in use, the last use is not known.
 * The text then says "still in use at", so that the reader does not think that the plan went out of use at that time.
 */
static const char *
DescribeLastUse(const Window *window, uint32 plan)
{
	bool is_cut_off = window->totals[plan].last == window->last && TimeOfBucket(window->last) < window->now;

	return psprintf(
		"%s %s", is_cut_off ? "still in use at" : "last seen", FormatMoment(LastSeen(window, plan), session_timezone));
}

/* Did any sample find this plan node reading or writing a temporary file? */
static bool
WasSeenSpilling(const Window *window, uint32 node)
{
	static const char prefix[] = "IO:BufFile"; /* "IO:Buffile" from PostgreSQL 17 on */

	if (window->store.nodes[node].kind != ROW_NODE)
		return false;
	for (uint32 at = window->totals[node].waits; at != NO_WAITS; at = window->waits[at].next)
		if (pg_strncasecmp(window->store.waits[window->waits[at].wait].text, prefix, strlen(prefix)) == 0)
			return true;
	return false;
}

static const char *
ExtendRemark(const char *remark, const char *fact)
{
	return psprintf("%s%s%s", remark, remark[0] != '\0' ? NOTE_SEPARATOR : "", fact);
}

/*
 * Returns the text for the note of a stack node's row. For a plan, it says when the plan was used and how long a call
 * took. It also warns if the history, to save memory, may have folded the time of other rows into this one.
 */
static const char *
WriteRemark(const Window *window, uint32 node)
{
	int64 calls = CountTimedCalls(window, node);
	const char *remark = ImportNodeRemark(window, node);

	if (window->store.nodes[node].kind == ROW_PLAN)
	{
		remark = psprintf("first seen %s" NOTE_SEPARATOR "%s", FormatMoment(FirstSeen(window, node), session_timezone),
			DescribeLastUse(window, node));
		if (calls != NO_COUNT && window->totals[node].total_us > 0)
			remark = ExtendRemark(remark, psprintf("%s ms per call", FormatTimePerCall(&window->totals[node], calls)));
	}
	if (WasSeenSpilling(window, node))
		remark = ExtendRemark(remark, "spilled");
	if (window->store.nodes[node].has_folded && node != OTHER_NODE)
		remark = ExtendRemark(remark, "may hold folded rows");
	return remark;
}

/* Gives a row the self time of its stack node, split into waits and running, and the variance of that time. */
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

/*
 * Adds rows for a stack node and its descendants. Past MAX_DEPTH, or any other limit of a record, the whole subtree's
 * time goes to record->overflow, the one row for all that does not fit. That bounds the recursion.
 */
static void
AddSubtree(Record *record, const Row *parent, const WindowTree *tree, uint32 node)
{
	const Window *window = tree->window;
	const StackNode *stack_node = &window->store.nodes[node];
	const int64 *counts = FindMeasuredCounts(window, node);
	Row *row =
		AddStackNodeRow(record, parent, node, stack_node, ImportNodeLabel(window, node), WriteRemark(window, node));

	CHECK_FOR_INTERRUPTS();
	if (row == record->overflow)
	{
		AddTime(record, row, window->totals[node].total_us * ONE_MICROSECOND);
		row->facts.lacks_waits = true;
		return;
	}
	row->stats.loops = Max(CountCalls(window, node), 0);
	row->stats.diagnostics.spilled = counts ? counts[COUNT_TEMP_BLOCKS] : 0;
	row->facts.is_pinned = stack_node->kind == ROW_PLAN && HasSiblingPlan(tree, node);
	row->facts.lacks_waits = HidesWaits(window, node);
	AddTotal(record, row, window, node);
	for (uint32 child = tree->first_children[node]; child != NO_STACK_NODE; child = tree->next_siblings[child])
		AddSubtree(record, row, tree, child);
}

/*
 * Returns how much of the difference between a top-level statement's samples and its measured latencies may be bias.
 *
 * The history's worker takes some microseconds to wake, and how many depends on whether the backend or its client has
 * just woken too. So the samples of each execution can gain or lose that much running time, which matters if the
 * execution is hardly longer. Waits are never taken for a gain, since they may be those of an execution that has no
 * latency yet.
 */
static double
FindWakeUpBiasUs(const View *view, const Total *total, const int64 *counts)
{
	double running_us = 0;
	double difference_us;

	for (int32 i = 0; i < view->count; i++)
		running_us += (double) RunningUs(&view->lines[i]);
	difference_us = Max(running_us - (double) counts[COUNT_US], (double) counts[COUNT_US] - (double) total->total_us);
	return Min(difference_us, (double) counts[COUNT_ENDED] * LONGEST_WAKE_UP_US);
}

/*
 * Adds that bias to the errors of a statement's lines, unless chance explains the difference. We do not know which line
 * has it, so each gets all of it, up to its own time. If the samples found less than half of the measured time, that
 * limit is scaled up by the bias over the sampled time.
 */
static void
AllowForWakeUps(View *view, const Window *window, uint32 node)
{
	const Total *total = &window->totals[node];
	const int64 *counts = FindMeasuredCounts(window, node);
	double bias_us = counts && total->total_us > 0 ? FindWakeUpBiasUs(view, total, counts) : 0;
	double scale;

	if (bias_us <= ChanceErrorUs(total))
		return;
	scale = Max(bias_us / (double) total->total_us, 1);
	for (ViewLine *line = view->lines; line < view->lines + view->count; line++)
	{
		line->error_us += (int64) Min(bias_us, scale * (double) RunningUs(line));
		line->total_error_us += (int64) Min(bias_us, scale * (double) line->total_us);
	}
}

View *
ViewTree(const WindowTree *tree, uint32 node)
{
	Record *record = CreateRecord(CurrentMemoryContext);
	View *view;

	BeginSampledRecord(record);
	record->summary.outcome = OUTCOME_SUMMED;
	AddSubtree(record, NULL, tree, node);

	/* The window has already hidden what the reader may not see. */
	view = BuildView(record, false);
	AllowForWakeUps(view, tree->window, node);
	return view;
}

/*
 * What NamePlans knows of a line of the view. A plan is named after its "telling" node: the one whose label occurs in
 * the fewest of the statement's plans, or among several such the one with the most self time.
 */
typedef struct PlanFacts
{
	int32 plan;	   /* for a plan node: the line of its plan; otherwise NO_LINE */
	int plans;	   /* for a statement: how many plans it has */
	int32 telling; /* for a plan: the line of its telling node; 0 if it has no nodes */
	int sharers;   /* for a plan: how many of the statement's plans have a node with that label */
} PlanFacts;

/* The plans of one statement that have a node with one label. */
typedef struct Sharers
{
	int count;
	int32 last_plan;
} Sharers;

static Sharers *
EnsureSharers(Groups *labels, const View *view, int32 plan, int32 node)
{
	return EnsureGroup(labels, (uint64) view->lines[plan].parent, HashText(view->lines[node].label));
}

View *
NamePlans(View *view)
{
	PlanFacts *facts = palloc0(view->count * sizeof(PlanFacts));
	Groups *labels = CreateGroups(sizeof(Sharers));
	ViewLine *lines = view->lines;

	/* Line 0 is a statement, so every plan and node has a parent. */
	facts[0].plan = NO_LINE;
	for (int32 i = 1; i < view->count; i++)
	{
		int32 parent = lines[i].parent;

		facts[parent].plans += lines[i].kind == ROW_PLAN;
		facts[i].plan = lines[i].kind != ROW_NODE ? NO_LINE
			: lines[parent].kind == ROW_PLAN	  ? parent
												  : facts[parent].plan;
		if (facts[i].plan != NO_LINE)
		{
			Sharers *sharers = EnsureSharers(labels, view, facts[i].plan, i);

			sharers->count += sharers->last_plan != facts[i].plan;
			sharers->last_plan = facts[i].plan;
		}
	}
	for (int32 i = 1; i < view->count; i++)
	{
		PlanFacts *plan = facts[i].plan != NO_LINE ? &facts[facts[i].plan] : NULL;
		int count = plan ? EnsureSharers(labels, view, facts[i].plan, i)->count : 0;

		if (plan &&
			(plan->telling == 0 || count < plan->sharers ||
				(count == plan->sharers && lines[i].self_us > lines[plan->telling].self_us)))
		{
			plan->telling = i;
			plan->sharers = count;
		}
	}
	for (int32 i = 1; i < view->count; i++)
	{
		int plans = lines[i].kind == ROW_PLAN ? facts[lines[i].parent].plans : 0;

		if (plans == 1)
			lines[i].label = "Plan";
		else if (plans > 1 && lines[i].total_us == 0)
			lines[i].label = "Plan that was too quick to sample";
		else if (plans > 1 && facts[i].telling == 0)
			lines[i].label = "Plan without sampled nodes";
		else if (facts[i].sharers < plans)
			lines[i].label = psprintf("Plan with %s", lines[facts[i].telling].label);
	}
	return view;
}

/*
 * Top rows. The top row of a stack node is the node with the most self time in its subtree.
 */

uint32 *
FindTopRows(const Window *window)
{
	uint32 count = window->store.header->used.nodes;
	uint32 *top_rows = palloc(count * sizeof(uint32));

	for (uint32 node = 0; node < count; node++)
		top_rows[node] = node;

	/* A child has a higher number than its parent, so one pass backwards visits the children first. */
	for (uint32 node = count; node-- > 0;)
	{
		uint32 parent = window->store.nodes[node].parent;

		if (parent != NO_STACK_NODE &&
			window->totals[top_rows[node]].self_us > window->totals[top_rows[parent]].self_us)
			top_rows[parent] = top_rows[node];
	}
	return top_rows;
}

/* Returns a stack node's longest wait, or NULL if the node spent at least as much time running as in that wait. */
static const WaitTotal *
FindMainWait(const Window *window, uint32 node)
{
	const WaitTotal *longest = NULL;
	int64 running_us = window->totals[node].self_us;

	for (uint32 at = window->totals[node].waits; at != NO_WAITS; at = window->waits[at].next)
	{
		running_us -= window->waits[at].us;
		if (longest == NULL || window->waits[at].us > longest->us)
			longest = &window->waits[at];
	}
	return longest && longest->us > running_us ? longest : NULL;
}

static void
AppendNodeLabel(StringInfo out, const Window *window, uint32 node, int columns)
{
	appendStringInfoString(
		out, AbbreviateLabel(ImportNodeLabel(window, node), window->store.nodes[node].kind, columns));
}

/*
 * Returns the text of "chiefly", such as "Seq Scan on t: IO:DataFileRead 60%". The label is left out if top_row is the
 * root itself. Otherwise the wait is left out if it is RUNNING.
 */
static const char *
FormatTopRow(const Window *window, uint32 root, uint32 top_row, uint32 wait, double percent, int columns)
{
	StringInfoData text;

	initStringInfo(&text);
	if (top_row != root)
		AppendNodeLabel(&text, window, top_row, columns);
	if (wait != RUNNING || top_row == root)
		appendStringInfo(&text, "%s%s", top_row == root ? "" : ": ", window->store.waits[wait].text);
	appendStringInfo(&text, " %.0f%%", percent);
	return text.data;
}

const char *
DescribeTopRow(const Window *window, uint32 root, uint32 top_row, int columns)
{
	const WaitTotal *wait = HidesWaits(window, top_row) ? NULL : FindMainWait(window, top_row);

	if (window->totals[root].total_us == 0 || root == HIDDEN_NODE)
		return NULL;
	return FormatTopRow(window, root, top_row, wait ? wait->wait : RUNNING,
		100.0 * (double) (wait ? wait->us : window->totals[top_row].self_us) / (double) window->totals[root].total_us,
		columns);
}

const char *
DescribeSlowCall(const Window *window, const SlowCall *call, int columns)
{
	if (call->top_row == NO_STACK_NODE)
		return NULL;
	return FormatTopRow(window, call->statement, call->top_row,
		HidesWaits(window, call->top_row) ? RUNNING : call->top_wait, call->top_percent, columns);
}

const char *
DescribeCallsOutcome(const SlowCall *call)
{
	return DescribeOutcome(&(Summary){.outcome = call->outcome, .sqlstate = call->sqlstate});
}

const char *
DescribeShare(const Window *window, const Share *share, int columns)
{
	StringInfoData text;

	if (share->statement == HIDDEN_NODE)
		return NULL;
	initStringInfo(&text);
	AppendNodeLabel(&text, window, share->statement, columns);
	appendStringInfo(&text, " %.0f%%", 100 * share->statement_us / share->us);
	return text.data;
}

/* Appends the words for one reason of a change. Returns whether the caller should add its factor, as in " x32". */
static bool
AppendReason(StringInfo out, const Window *window, const Change *change, ChangeReason reason, const uint32 *top_rows,
	int columns)
{
	static const char *const words[REASONS] = {[REASON_NEW] = "new",
		[REASON_PLAN] = "new plan: ",
		[REASON_SPILL] = "spills to disk",
		[REASON_CALLS] = "calls",
		[REASON_ROWS] = "rows per call",
		[REASON_BUFFERS] = "buffers per row",
		[REASON_WAL] = "WAL per row",
		[REASON_WAIT] = "waits: ",
		[REASON_SLOWER] = "time"};

	if (reason == REASON_ERRORS)
		appendStringInfo(out, "%.0f error%s", change->factors[reason], change->factors[reason] == 1 ? "" : "s");
	else
		appendStringInfoString(out, words[reason]);
	if (reason == REASON_PLAN)
		AppendNodeLabel(out, window, top_rows[change->plan], columns);
	if (reason == REASON_WAIT)
		appendStringInfoString(out, ImportFromDatabase(window->store.waits[change->wait].text, InvalidOid));
	return reason > REASON_PLAN && reason != REASON_WAIT && isfinite(change->factors[reason]);
}

/* The loop wraps around so that errors come last, since they are mostly the result of the other reasons. */
const char *
DescribeChange(const Window *window, const Change *change, const uint32 *top_rows, int columns)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = REASON_ERRORS + 1; i <= REASONS; i++)
	{
		ChangeReason reason = i % REASONS;

		if (!change->holds[reason])
			continue;
		appendStringInfoString(&text, text.len > 0 ? NOTE_SEPARATOR : "");
		if (AppendReason(&text, window, change, reason, top_rows, columns))
			appendStringInfo(&text, " x%.*f", change->factors[reason] < 3, change->factors[reason]);
	}
	return text.data;
}
