/*
 * change_findings.c
 *	  The HTML report's findings about what differs from the earlier window, and what each kind of change usually means.
 *
 * A finding is one of the boxes at the top of the report. The report's "window" is the history between two times, and
 * it is compared with an equally long window just before it. history/changes.c has made a Change for each top-level
 * statement that got worse by more than chance explains. A Change can have several reasons, and gets its heading and
 * advice from the first, in the order of ChangeReason.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "output/report.h"

#define MAX_CHANGE_FINDINGS 3

typedef struct Meaning
{
	const char *heading;
	const char *advice; /* HTML */
	WaitType colour;
} Meaning;

static const Meaning meanings[REASONS] = {
	[REASON_ERRORS] = {"A statement fails more often", "Read the errors, timeouts among them, in the server's log.",
		TYPE_LOCK},
	[REASON_NEW] = {"A new statement", "Look for a deploy, a migration or a job.", TYPE_IO},
	[REASON_PLAN] = {"A plan got slower", SLOWER_PLAN_ADVICE, TYPE_LWLOCK},
	[REASON_SPILL] = {"A statement spills to disk",
		"Sort or hash fewer rows, or raise <code>work_mem</code> for this statement.", TYPE_IO},
	[REASON_CALLS] = {"A statement is called more often", "Look for a new loop that sends it once for each row.",
		TYPE_RUNNING},
	[REASON_ROWS] = {"A statement handles more rows",
		"Check whether its data has grown, or its parameters have changed.", TYPE_RUNNING},
	[REASON_BUFFERS] = {"A statement reads more for each row",
		"Look for a bloated table, and for an old transaction that keeps vacuum from cleaning it.", TYPE_IO},
	[REASON_WAL] = {"A statement writes more WAL", "Look for frequent checkpoints, and for a new index or trigger.",
		TYPE_IO},
	[REASON_WAIT] = {"A statement waits more", "Look the wait up in PostgreSQL's table of wait events.", TYPE_LWLOCK},
	[REASON_SLOWER] = {"A statement got slower", "It does the same work as before, so look at the machine's load.",
		TYPE_RUNNING},
};

/* In place of REASON_SLOWER if the calls are not known, as for the server's own processes. */
static const Meaning busier = {"Some work takes more time",
	"No count says why. See whether it has more to do, and look at the machine's load.", TYPE_RUNNING};

static const Meaning connecting = {
	"More is spent on connecting", "Each connection starts a process. Look at the application's pool.", TYPE_IO};

static const Meaning checkpointing = {"The checkpointer is busier",
	"Look for <code>CHECKPOINT</code> commands and base backups, and for a <code>max_wal_size</code> that is too "
	"small.",
	TYPE_IO};

/*
 * Returns the reason that gives a change its heading. Errors can be the result of the other reasons, so they come first
 * only if they rose by more than chance explains (fails_more).
 */
static ChangeReason
FindMainReason(const Change *change)
{
	for (ChangeReason reason = change->fails_more ? REASON_ERRORS : REASON_NEW; reason < REASONS; reason++)
		if (change->holds[reason])
			return reason;
	return REASON_ERRORS;
}

static const Meaning *
FindMeaning(const Window *window, const Change *change)
{
	const StackNode *node = &window->store.nodes[change->statement];

	if (node->kind == ROW_OTHER && node->id == (int64) connecting_label.key)
		return &connecting;
	if (node->kind == ROW_OTHER &&
		strcmp(LabelOfNode(&window->store, change->statement),
			psprintf(SERVER_PREFIX "%s", GetBackendTypeDesc(B_CHECKPOINTER))) == 0)
		return &checkpointing;
	if (FindMainReason(change) == REASON_SLOWER && isnan(change->calls))
		return &busier;
	return &meanings[FindMainReason(change)];
}

static bool
WaitsForLocks(const Window *window, const Change *change)
{
	return change->holds[REASON_WAIT] && FindWaitType(window->store.waits[change->wait].text) == TYPE_LOCK;
}

/*
 * Does one of "findings" already cover this change? A change that is only more waiting or a general slowdown is covered
 * by a finding about the same statement, or by one about no single statement (OTHER_NODE) that accounts for half of the
 * added time. A new plan is covered by any finding about the same statement.
 */
static bool
IsExplained(const Window *window, const List *findings, const Change *change, const Meaning *meaning)
{
	bool is_effect = meaning == &meanings[REASON_WAIT] || meaning == &meanings[REASON_SLOWER] || meaning == &busier ||
		(meaning == &meanings[REASON_NEW] && change->holds[REASON_WAIT]);
	const ListCell *lc;

	/* Sessions that wait for a row lock read the row's newer versions too, so their extra buffers are not bloat. */
	if (meaning == &meanings[REASON_BUFFERS])
		is_effect = WaitsForLocks(window, change);
	foreach (lc, findings)
	{
		const Finding *finding = lfirst(lc);

		if (finding->statement == change->statement && (is_effect || meaning == &meanings[REASON_PLAN]))
			return true;
		if (finding->statement == OTHER_NODE && is_effect && (double) finding->us >= change->added_us / 2)
			return true;
	}
	return false;
}

/*
 * Returns the time that a change's finding accounts for, by which findings are sorted. A statement that fails can take
 * less time than before, so with "fails" all of its time counts. Otherwise the added time counts, less an added wait
 * for locks if one of "findings" already names the statement as affected. So when more calls queue for one row, the
 * finding about the lock comes before the one about the calls.
 */
static int64
FindTimeOfChange(const Window *window, const List *findings, const Change *change, bool fails)
{
	const ListCell *lc;

	if (fails)
		return window->totals[change->statement].total_us;
	foreach (lc, findings)
		if (((const Finding *) lfirst(lc))->affected == change->statement && WaitsForLocks(window, change))
			return (int64) Max(change->added_us - change->factors[REASON_WAIT], 0);
	return (int64) change->added_us;
}

static const char *
DescribeWhatChanged(const ReportPage *page, const Change *change)
{
	StringInfoData text;

	initStringInfo(&text);
	appendStringInfo(&text, "Compared with the time before: <b>%s</b>.",
		Escape(DescribeChange(page->window, change, page->top_rows, NAME_COLUMNS / 2), 2 * NAME_COLUMNS));
	if (change->added_us > 0)
		appendStringInfo(&text, " That cost %s more.", FormatDuration(change->added_us));
	if (change->holds[REASON_CALLS] && !isnan(change->calls_before) && !isnan(change->calls))
		appendStringInfo(&text, " It was called %.0f times, against %.0f in as long a time before.", change->calls,
			change->calls_before);
	if (change->mean_us >= 2 * change->mean_before_us)
		appendStringInfo(&text, " A call went from %s to %s.", FormatDuration(change->mean_before_us),
			FormatDuration(change->mean_us));
	return text.data;
}

/*
 * Returns the sentences for Finding.when. For a new plan or statement, they give the time in which it was seen. For
 * errors and all other changes, FindWhenWorse finds the part of the window in which the statement was worse.
 */
static const char *
DescribeWhenChanged(const ReportPage *page, const Change *change, bool fails)
{
	const char *before = FormatRange(StartOfWindow(page->earlier), TimeOfBucket(page->earlier->last));
	TimeRange worse;

	if (!fails && (change->holds[REASON_PLAN] || change->holds[REASON_NEW]))
		return psprintf("%s The time before is %s.",
			DescribeWhenSeen(page->window, change->holds[REASON_PLAN] ? change->plan : change->statement), before);
	worse = FindWhenWorse(page->window, change, fails);
	return psprintf("Worse from about %s. The time before is %s.", FormatRange(worse.first, worse.last), before);
}

List *
AddChangeFindings(List *findings, const ReportPage *page)
{
	List *others = list_copy(findings);
	const ListCell *lc;

	foreach (lc, page->changes)
	{
		const Change *change = lfirst(lc);
		const Meaning *meaning = FindMeaning(page->window, change);
		bool fails = meaning == &meanings[REASON_ERRORS];
		Finding finding = {FindTimeOfChange(page->window, others, change, fails), meaning->colour, meaning->heading,
			NULL, NULL, change->statement, meaning->advice, change->statement};

		if (list_length(findings) == list_length(others) + MAX_CHANGE_FINDINGS)
			break;
		if (IsExplained(page->window, others, change, meaning) ||
			(!fails && PercentOfWindow(page, finding.us) < MIN_FINDING_PERCENT))
			continue;
		finding.what = DescribeWhatChanged(page, change);
		finding.when = DescribeWhenChanged(page, change, fails);
		findings = AddAnyFinding(findings, finding);
	}
	return findings;
}
