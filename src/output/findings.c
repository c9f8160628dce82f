/*
 * findings.c
 *	  The findings at the top of the HTML report, which say in a few words what stands out.
 *
 * The usual causes of an incident are checked: a lock that others waited for, a plan that got slower, a slow PL/pgSQL
 * line, a rare slow call, the waits of wait_findings.c, and the changes of change_findings.c. Each Find function
 * returns the worst case of its kind, or a zeroed Finding if there is none. The numbers called node, statement, plan
 * and line are those of stack nodes. The report's window, which is the history between two times, has one such node for
 * each call path that was seen.
 *
 * The page is read by people who were not there, so WriteFinding gives every finding the same four parts.
 */
#include "postgres.h"

#include "output/report.h"

/* A plan counts as slower if a call takes more than this many times as long as with the plan that it replaced. */
#define MIN_SLOWDOWN 2

/* The number of samples that a plan may have missed by chance. See IsSlower. */
#define MISSED_SAMPLES 3

/*
 * A single call is a finding if it took at least MIN_RARE_CALL_US, and MIN_RARE_CALL_FACTOR times the mean of the
 * statement's other calls, of which there must be MIN_OTHER_CALLS.
 */
#define MIN_RARE_CALL_US (300 * 1000)
#define MIN_RARE_CALL_FACTOR 50
#define MIN_OTHER_CALLS 100

char *
DescribeWhenSeen(const Window *window, uint32 node)
{
	return psprintf("Seen from about %s.", FormatRange(FirstSeenInWindow(window, node), LastSeen(window, node)));
}

/* Returns a sentence that names where most of the time went, after a space; or "" if top_row is empty. */
static const char *
DescribeCostliestStep(const char *top_row)
{
	return top_row[0] != '\0' ? psprintf(" The costliest step was %s.", top_row) : "";
}

/*
 * Finds the lock holder for which other statements waited longest. Holders are grouped by their last statement, so the
 * transactions that take turns on one hot row can appear as several holders. The finding's time therefore includes all
 * holders of locks on the same table.
 */
static Finding
FindWorstBlocker(const ReportPage *page)
{
	const LockHolder *worst = GetGroup(page->holders, 0);
	StringInfoData text;
	int64 us = 0;
	TimestampTz first = DT_NOEND;
	TimestampTz last = DT_NOBEGIN;
	const char *state;

	if (page->holders->count == 0 || !IsBlocker(page->window, worst->hold.blocker))
		return (Finding){0};
	for (const LockHolder *holder = worst; holder < worst + page->holders->count; holder++)
		if (holder == worst || (holder->relation && worst->relation && strcmp(holder->relation, worst->relation) == 0))
		{
			us += holder->hold.us;
			first = Min(first, holder->hold.first_seen);
			last = Max(last, holder->hold.last_seen);
		}
	initStringInfo(&text);
	if (worst->relation)
		appendStringInfo(&text, "The lock was on %s. ", QuoteText(worst->relation));
	appendStringInfo(&text, "Its holder's last statement was %s", QuoteText(worst->query));
	if (DescribeHoldersSession(worst)[0] != '\0')
		appendStringInfo(&text, " (%s)", DescribeHoldersSession(worst));
	appendStringInfoChar(&text, '.');
	state = NameHolderState(worst);
	return (Finding){us, TYPE_LOCK, "Waiting for a lock", text.data, psprintf("From %s.", FormatRange(first, last)),
		page->window->totals[FindLongestQueue(page->window, worst)].top,
		state && strstr(state, "idle in")
			? "Make the holder commit sooner: it kept its transaction open between statements. "
			  "<code>idle_in_transaction_session_timeout</code> limits that."
			: "Make the holder's work shorter, or move it to a quiet time. <code>lock_timeout</code> limits the "
			  "waits."};
}

/* Is this call far slower than the others of its statement in the window? Sets *others_us to their mean. */
static bool
IsRareCall(const Window *window, const SlowCall *call, double *others_us)
{
	const int64 *counts = FindMeasuredCounts(window, call->statement);

	if (counts == NULL || counts[COUNT_ENDED] <= MIN_OTHER_CALLS || call->bucket >= window->last)
		return false;
	*others_us = (double) (counts[COUNT_US] - call->us) / (double) (counts[COUNT_ENDED] - 1);
	return *others_us > 0 && (double) call->us >= MIN_RARE_CALL_FACTOR * *others_us;
}

/*
 * Returns how many of a statement's calls in the window were slow enough to be a finding, and sets *us to their time.
 * "slowest" is one of them, and others_us is from IsRareCall. The rest are known only by their bins of latency.
 */
static int64
CountRareCalls(const Window *window, const SlowCall *slowest, double others_us, double *us)
{
	bool *matches = palloc0(window->store.header->used.nodes * sizeof(bool));
	int64 bins[LATENCY_BINS];
	int own = BinOfLatency(slowest->us);
	int64 count = 1;

	matches[slowest->statement] = true;
	(void) SumLatencies(window, matches, bins);
	bins[own] = Max(bins[own] - 1, 0);
	*us = (double) slowest->us;
	for (int bin = BinOfLatency((int64) Max(MIN_RARE_CALL_FACTOR * others_us, MIN_RARE_CALL_US)); bin <= own; bin++)
	{
		count += bins[bin];
		*us += (double) bins[bin] * Min(MiddleOfBin(bin), (double) slowest->us);
	}
	return count;
}

/*
 * Finds the slowest call of a statement that is otherwise quick. has_waits says that a lock or another wait has a
 * finding already. A call that mostly waited is then skipped, since that finding is taken to explain it.
 */
static Finding
FindRareSlowCall(const ReportPage *page, bool has_waits)
{
	for (uint32 i = 0; i < page->slow_calls->count; i++)
	{
		const SlowCall *call = GetGroup(page->slow_calls, i);
		const char *top_row = DescribeSlowCall(page->window, call, NAME_COLUMNS / 2);
		double others_us;
		double us = (double) call->us;
		int64 count = 1;
		const char *subject;

		if (call->us < MIN_RARE_CALL_US)
			break;
		if ((has_waits && call->top_wait != RUNNING) || call->outcome != OUTCOME_FINISHED ||
			!IsRareCall(page->window, call, &others_us))
			continue;

		/* The bins do not say which calls waited or failed, and those have other causes. */
		if (!has_waits && FindMeasuredCounts(page->window, call->statement)[COUNT_ERRORS] == 0)
			count = CountRareCalls(page->window, call, others_us, &us);
		subject = count > 1 ? "The slowest" : "It";

		/* A call may have begun before the window, which then has only a part of its time. */
		return (Finding){Min((int64) us, page->window->totals[call->statement].total_us), TYPE_LWLOCK,
			count > 1 ? psprintf("%s calls were slow", FormatCount(count)) : "A call was slow",
			psprintf("%s took <b>%s</b>, and the statement's other calls %s on average.%s", subject,
				FormatDuration((double) call->us), FormatDuration(others_us),
				DescribeCostliestStep(QuoteText(top_row))),
			psprintf("%s began at %s.", subject, FormatTime(call->started, DAY_PATTERN " " TIME_PATTERN)),
			call->statement,
			"Look for unusual parameters in the application's log. <code>log_min_duration_statement</code> records "
			"those of the next such call.",
			call->statement};
	}
	return (Finding){0};
}

/*
 * Is a change's new plan clearly slower than its old one? "times" is from SumWithoutLocks. A plan that got few samples,
 * or none, may have run for several sampling periods more than was recorded. Without this allowance, any later plan
 * would seem slower than it.
 */
static bool
IsSlower(const Window *window, const int64 *times, const PlanChange *change)
{
	int64 old_calls = CountTimedCalls(window, change->old_plan);
	int64 new_calls = CountTimedCalls(window, change->new_plan);
	double old_us = (double) times[change->old_plan] + MISSED_SAMPLES * (double) window->store.steps[0].period_us;

	return old_calls != NO_COUNT && new_calls != NO_COUNT &&
		(double) times[change->new_plan] / (double) new_calls > MIN_SLOWDOWN * old_us / (double) old_calls;
}

/* Returns a plan's time per call as IsSlower compares it, which must have been true. */
static const char *
FormatPlansTime(const ReportPage *page, const int64 *times, uint32 plan)
{
	if (times[plan] == page->window->totals[plan].total_us)
		return FormatTimePerCall(page, plan);
	return psprintf(
		"%s (without lock waits)", FormatDuration((double) times[plan] / (double) CountCalls(page->window, plan)));
}

/* The changes to a slower plan of one statement. There are many if each tenant's table has lost the same index. */
typedef struct Slowdown
{
	const PlanChange *costliest;
	int count;
	int64 us; /* of all the new plans */
} Slowdown;

/* Finds the statement that spent the most time in plans that are clearly slower than those they replaced. */
static Finding
FindSlowerPlan(const ReportPage *page)
{
	const int64 *times = SumWithoutLocks(page->window);
	Slowdown current = {0};
	Slowdown worst = {0};
	const PlanChange *change;
	const ListCell *lc;

	foreach (lc, page->plan_changes)
	{
		change = lfirst(lc);
		if (!IsSlower(page->window, times, change))
			continue;
		if (current.costliest == NULL || current.costliest->statement != change->statement)
			current = (Slowdown){change};
		if (times[change->new_plan] > times[current.costliest->new_plan])
			current.costliest = change;
		current.count++;
		current.us += times[change->new_plan];
		worst = current.us > worst.us ? current : worst;
	}
	if ((change = worst.costliest) == NULL)
		return (Finding){0};
	return (Finding){worst.us, TYPE_LWLOCK, "A plan got slower",
		psprintf("%s went from %s to <b>%s</b> a call.%s%s", QuoteNode(page, change->statement),
			FormatPlansTime(page, times, change->old_plan), FormatPlansTime(page, times, change->new_plan),
			worst.count > 1 ? psprintf(" That is the costliest of %d such changes.", worst.count) : "",
			DescribeCostliestStep(QuoteTopRow(page, change->new_plan))),
		psprintf("From about %s.",
			FormatRange(Max(change->at, StartOfWindow(page->window)), LastSeen(page->window, change->new_plan))),
		page->window->totals[change->statement].top, SLOWER_PLAN_ADVICE, page->window->totals[change->statement].top};
}

/* Finds the PL/pgSQL line that took the most time, not counting lock waits. */
static Finding
FindSlowLine(const ReportPage *page)
{
	Ranking lines = FindSlowLines(page->window);
	uint32 line = lines.nodes[0];

	if (lines.count == 0)
		return (Finding){0};
	return (Finding){lines.us[0], TYPE_RUNNING, "A slow line",
		psprintf("The time went to %s of %s.%s", QuoteNode(page, line),
			QuoteNode(page, page->window->store.nodes[line].parent), DescribeCostliestStep(QuoteTopRow(page, line))),
		DescribeWhenSeen(page->window, line), page->window->totals[line].top,
		"Make that step cheaper, as an index may, or run the line less often.", page->window->totals[line].top};
}

static Finding
FindCostliestStatement(const ReportPage *page)
{
	uint32 top = page->tree->roots[0];

	return (Finding){page->window->totals[top].total_us, TYPE_IO, "The costliest statement",
		psprintf("It took %s in all.%s", FormatDuration((double) page->window->totals[top].total_us),
			DescribeCostliestStep(QuoteTopRow(page, top))),
		DescribeWhenSeen(page->window, top), top,
		"This may be normal. To lower the load, begin with its tree under Statements below."};
}

/* Sorts findings by descending time. */
static int
CompareFindings(const ListCell *a, const ListCell *b)
{
	int64 difference = ((const Finding *) lfirst(b))->us - ((const Finding *) lfirst(a))->us;

	return (difference > 0) - (difference < 0);
}

static void
WriteFinding(const ReportPage *page, Finding finding)
{
	const char *senders = DescribeSenders(page, finding.affected);

	appendStringInfo(page->out, "<div class=\"finding t%d\"><h3>%s: %.0f%% of the time</h3>", finding.colour,
		finding.heading, PercentOfWindow(page, finding.us));
	appendStringInfo(page->out,
		"<dl><dt>What<dd>%s<dt>When<dd>%s<dt>Who<dd>This affected %s%s%s.<dt>Try<dd>%s</dl></div>\n", finding.what,
		finding.when, QuoteNode(page, finding.affected), senders[0] != '\0' ? ", sent chiefly by " : "", senders,
		finding.advice);
}

List *
AddAnyFinding(List *findings, Finding finding)
{
	return finding.heading ? lappend(findings, memcpy(palloc(sizeof(Finding)), &finding, sizeof(Finding))) : findings;
}

List *
AddFinding(List *findings, const ReportPage *page, Finding finding)
{
	return PercentOfWindow(page, finding.us) < MIN_FINDING_PERCENT ? findings : AddAnyFinding(findings, finding);
}

void
WriteFindings(const ReportPage *page)
{
	List *findings = AddFinding(NIL, page, FindWorstBlocker(page));
	Finding costliest = FindCostliestStatement(page);
	const ListCell *lc;

	findings = AddWaitFindings(findings, page, findings ? ((const Finding *) linitial(findings))->us : 0);
	findings = AddAnyFinding(findings, FindRareSlowCall(page, findings != NIL));
	findings = AddFinding(findings, page, FindSlowerPlan(page));
	findings = AddFinding(findings, page, FindSlowLine(page));
	findings = AddChangeFindings(findings, page);
	list_sort(findings, CompareFindings);
	if (findings == NIL)
		appendStringInfoString(page->out, "<p>Nothing stands out.</p>\n");
	appendStringInfoString(page->out, "<div class=\"findings\">\n");
	foreach (lc, findings)
		WriteFinding(page, *(const Finding *) lfirst(lc));

	/* End with the costliest statement, unless some cause is reported that accounts for half as much time. */
	if (findings == NIL || ((const Finding *) linitial(findings))->us < costliest.us / 2)
		WriteFinding(page, costliest);
	appendStringInfoString(page->out, "</div>\n");
}
