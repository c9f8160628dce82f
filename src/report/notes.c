/*
 * notes.c
 *	  Words the note of each line. A note is a list of short facts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/timestamp.h"

#include "clock/system.h"
#include "report/notes.h"
#include "report/text.h"

#define MAX_FACT_BYTES 200
#define MAX_NOTED_WAITS 3

/* A row count is far from the plan's if it is off by both of these. */
#define FAR_FACTOR 10
#define FAR_ROWS 50

/* Over less time, the share of CPU time says little. */
#define MIN_CPU_SPAN (20 * ONE_MILLISECOND)

/* The date is left out for what began within this time. */
#define RECENT_MS (12 * SECS_PER_HOUR * 1000)

static void
AddFact(StringInfo note, const char *fact)
{
	if (note->len > 0)
		appendStringInfoString(note, NOTE_SEPARATOR);
	AppendOneLine(note, fact, MAX_FACT_BYTES, MAX_FACT_BYTES);
}

/* Anything under a thousandth of all the time is not worth a reader's attention. */
static bool
Matters(const View *view, int64 us)
{
	return us > 0 && us >= view->all_us / 1000;
}

static const char *
DescribeOutcome(const Summary *summary)
{
	switch (summary->outcome)
	{
		case OUTCOME_RUNNING:
			return "running";
		case OUTCOME_SUSPENDED:
			return "suspended";
		case OUTCOME_FINISHED:
			return "finished";
		case OUTCOME_TERMINATED:
			return "terminated";
		case OUTCOME_FAILED:
			break;
	}
	if (summary->sqlstate == ERRCODE_QUERY_CANCELED)
		return "cancelled";
	return summary->sqlstate ? psprintf("failed with SQLSTATE %s", unpack_sql_state(summary->sqlstate)) : "failed";
}

static void
NoteStatement(StringInfo note, const Summary *summary, const pg_tz *zone)
{
	pg_time_t began = timestamptz_to_time_t(summary->began);
	bool is_recent = !TimestampDifferenceExceeds(summary->began, GetCurrentTimestamp(), RECENT_MS);
	char text[MAX_FACT_BYTES];

	pg_strftime(
		text, sizeof(text), is_recent ? "began %H:%M:%S" : "began %Y-%m-%d %H:%M:%S", pg_localtime(&began, zone));
	AddFact(note, text);
	AddFact(note, DescribeOutcome(summary));
	if (summary->cpu_span_ns >= MIN_CPU_SPAN)
		AddFact(note, psprintf("CPU %.0f%%", Min(100.0 * summary->cpu_ns / summary->cpu_span_ns, 100)));
	if (summary->wants_waits && summary->lacks_sampler)
		AddFact(note, "no waits: the sampler was missing");
	if (summary->is_spoiled)
		AddFact(note, "times are unreliable: the cycle counter misbehaved");
}

static void
NoteWaits(StringInfo note, const View *view, const Line *line)
{
	for (int i = 0; i < Min(line->wait_count, MAX_NOTED_WAITS); i++)
	{
		double percent = 100.0 * (double) line->waits[i].us / (double) line->self_us;

		if (percent >= 1 && Matters(view, line->waits[i].us))
			AddFact(note, psprintf("%s %.0f%%", WaitName(line->waits[i].event), percent));
	}
}

/* Too few rows mean nothing until the statement has finished. A plan never expects less than one a loop. */
static void
NoteRows(StringInfo note, const View *view, const Line *line)
{
	bool too_many = line->rows / FAR_FACTOR >= line->planned_rows && line->rows - line->planned_rows >= FAR_ROWS;
	bool too_few =
		line->planned_rows / FAR_FACTOR >= Max(line->rows, line->loops) && line->planned_rows - line->rows >= FAR_ROWS;

	if (line->loops == 0)
	{
		if (view->summary.outcome == OUTCOME_FINISHED && line->total_us == 0)
			AddFact(note, "never executed");
	}
	else if (too_many || (too_few && view->summary.outcome == OUTCOME_FINISHED))
		AddFact(note, psprintf("planned " INT64_FORMAT, line->planned_rows));
}

/* Workers hand back no waits when they end. Only a watcher has them, from the workers' slots. */
static void
NoteProcesses(StringInfo note, const View *view, const Line *line)
{
	bool is_first = line->parent == NO_LINE || !view->lines[line->parent].is_parallel;

	AddFact(note,
		psprintf("%s%d process%s", is_first ? "summed over " : "", line->processes, line->processes > 1 ? "es" : ""));
	if (is_first && line->has_waits && view->summary.outcome != OUTCOME_RUNNING)
		AddFact(note, "without workers' waits");
}

static void
NotePosition(StringInfo note, const View *view, const Circumstances *circumstances)
{
	if (view->summary.outcome != OUTCOME_RUNNING)
		AddFact(note, "stopped");
	else if (circumstances->wait_event != 0)
		AddFact(note, psprintf("waiting for %s", WaitName(circumstances->wait_event)));
	else if (view->innermost > 0)
		AddFact(note, "running");
	if (circumstances->blockers)
		AddFact(note, psprintf("blocked by %s", circumstances->blockers));
}

static void
NoteHidden(StringInfo note, Oid role)
{
	const char *name = GetUserNameFromId(role, true);

	AddFact(note, name ? psprintf("needs the privileges of %s or pg_read_all_stats", name) : "needs pg_read_all_stats");
}

char *
WriteNote(const View *view, int32 index, const Circumstances *circumstances)
{
	const Line *line = &view->lines[index];
	StringInfoData note;
	char *result;

	initStringInfo(&note);
	if (OidIsValid(line->hidden_role))
		NoteHidden(&note, line->hidden_role);
	else if (line->parent == NO_LINE)
		NoteStatement(&note, &view->summary, circumstances->zone);
	if (line->remark[0] != '\0')
		AddFact(&note, line->remark);
	NoteWaits(&note, view, line);
	if (Matters(view, line->error_us))
		AddFact(&note, psprintf("+/-%.*f ms", line->error_us < 1000 ? 3 : 1, Milliseconds(line->error_us)));
	if (line->kind == ROW_NODE)
		NoteRows(&note, view, line);
	if (line->processes > 0)
		NoteProcesses(&note, view, line);
	if (index == view->innermost)
		NotePosition(&note, view, circumstances);

	/* A buffer is a kilobyte, and a profile may have tens of thousands of lines. */
	result = pstrdup(note.data);
	pfree(note.data);
	return result;
}
