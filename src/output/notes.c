/*
 * notes.c
 *	  Words the note of each line. A note is a list of short facts.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "clock/clock.h"
#include "output/output.h"
#include "sampler/sampler.h"

#define MAX_FACT_BYTES 200
#define MAX_NOTED_WAITS 3

/* A row count is far from the plan's if it is off by both of these. */
#define FAR_FACTOR 10
#define FAR_ROWS 50

/* A filter is noted if it threw away FAR_ROWS, and one row for every so many that it kept. */
#define KEPT_PER_REMOVED 10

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
	return us > 0 && us >= ElapsedUs(view) / 1000;
}

const char *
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
		case OUTCOME_SUMMED:
			return "summed";
		case OUTCOME_FAILED:
			break;
	}
	if (summary->sqlstate == ERRCODE_QUERY_CANCELED)
		return "cancelled";
	return summary->sqlstate ? psprintf("failed with SQLSTATE %s", unpack_sql_state(summary->sqlstate)) : "failed";
}

/* The share in the time that was measured is taken to hold for all but the lock waits outside that. */
double
FindCpuPercent(const Summary *summary)
{
	double share = summary->cpu_span_ns > 0 ? (double) summary->cpu_ns / (double) summary->cpu_span_ns : 1;

	if (summary->cpu_span_ns + summary->locked_ns < Max(MIN_CPU_SPAN, summary->elapsed_ns / 2))
		return -1;
	return 100 * Min(share, 1) * Max(1 - (double) summary->locked_ns / (double) summary->elapsed_ns, 0);
}

char *
FormatMoment(TimestampTz moment, const pg_tz *zone)
{
	pg_time_t seconds = timestamptz_to_time_t(moment);
	bool is_recent = !TimestampDifferenceExceeds(moment, GetCurrentTimestamp(), RECENT_MS);
	char text[MAX_FACT_BYTES];

	pg_strftime(text, sizeof(text), is_recent ? "%H:%M:%S" : "%Y-%m-%d %H:%M:%S", pg_localtime(&seconds, zone));
	return pstrdup(text);
}

static void
NoteStatement(StringInfo note, const Summary *summary, const pg_tz *zone)
{
	AddFact(note, psprintf("began %s", FormatMoment(summary->began, zone)));
	AddFact(note, DescribeOutcome(summary));
	if (summary->is_from_samples)
		AddFact(note, "from samples");
	if (FindCpuPercent(summary) >= 0)
		AddFact(note, psprintf("CPU %.0f%%", FindCpuPercent(summary)));
	if (summary->wants_waits && summary->lacks_sampler)
		AddFact(note, "no waits: the sampler was missing");
	if (summary->is_unreliable)
		AddFact(note, "times are unreliable: the cycle counter misbehaved");
}

static void
NoteWaits(StringInfo note, const View *view, const ViewLine *line)
{
	for (int i = 0; i < Min(line->wait_count, MAX_NOTED_WAITS); i++)
	{
		double percent = 100.0 * (double) line->waits[i].us / (double) line->self_us;

		if (percent >= 1 && Matters(view, line->waits[i].us))
			AddFact(note, psprintf("%s %.0f%%", WaitName(line->waits[i].event), percent));
	}
}

/* Too few rows mean nothing until the node has been read to its end. A plan never expects less than one a loop. */
bool
IsFarFromPlan(const View *view, const ViewLine *line)
{
	bool too_many = line->rows / FAR_FACTOR >= line->planned_rows && line->rows - line->planned_rows >= FAR_ROWS;
	bool too_few =
		line->planned_rows / FAR_FACTOR >= Max(line->rows, line->loops) && line->planned_rows - line->rows >= FAR_ROWS;

	return line->kind == ROW_NODE && line->loops > 0 &&
		(too_many || (too_few && view->summary.outcome == OUTCOME_FINISHED && !line->was_cut));
}

static void
NoteRows(StringInfo note, const View *view, const ViewLine *line)
{
	if (line->kind == ROW_NODE && line->loops == 0 && line->total_us == 0 && view->summary.outcome == OUTCOME_FINISHED)
		AddFact(note, "never executed");
	if (IsFarFromPlan(view, line))
		AddFact(note, psprintf("planned " INT64_FORMAT, line->planned_rows));
}

static void
NoteDiagnostics(StringInfo note, const ViewLine *line)
{
	const Diagnostics *diagnostics = &line->diagnostics;
	Datum spilled_bytes = Int64GetDatum(diagnostics->spilled * BLCKSZ);

	if (diagnostics->removed >= Max(FAR_ROWS, line->rows / KEPT_PER_REMOVED))
		AddFact(note, psprintf("removed " INT64_FORMAT, diagnostics->removed));
	if (diagnostics->spilled > 0)
		AddFact(note, psprintf("spilled %s", TextDatumGetCString(DirectFunctionCall1(pg_size_pretty, spilled_bytes))));
	if (diagnostics->workers_missing > 0)
		AddFact(note,
			psprintf("%d of %d workers", diagnostics->workers_planned - diagnostics->workers_missing,
				diagnostics->workers_planned));
	if (diagnostics->pruned > 0)
		AddFact(note, psprintf("pruned %d", diagnostics->pruned));
	if (diagnostics->generic_runs > 0)
		AddFact(note, "generic plan");
}

/* Workers hand back no waits when they end. Only a watcher has them, from the workers' slots. */
static void
NoteProcesses(StringInfo note, const View *view, const ViewLine *line)
{
	bool is_first = line->parent == NO_LINE || !view->lines[line->parent].is_parallel;

	AddFact(note,
		psprintf("%s%d process%s", is_first ? "summed over " : "", line->processes, line->processes > 1 ? "es" : ""));
	if (is_first && line->has_waits && view->summary.outcome != OUTCOME_RUNNING)
		AddFact(note, "without workers' waits");
}

static void
NotePosition(StringInfo note, const View *view, const NoteContext *note_context)
{
	if (view->summary.outcome != OUTCOME_RUNNING)
		AddFact(note, "stopped");
	else if (note_context->wait_event != 0)
		AddFact(note, psprintf("waiting for %s", WaitName(note_context->wait_event)));
	else if (view->innermost > 0)
		AddFact(note, "running");
}

static void
NoteHidden(StringInfo note, Oid role)
{
	const char *name = GetUserNameFromId(role, true);

	AddFact(note, name ? psprintf("needs the privileges of %s or pg_read_all_stats", name) : "needs pg_read_all_stats");
}

char *
WriteNote(const View *view, int32 index, const NoteContext *note_context)
{
	const ViewLine *line = &view->lines[index];
	StringInfoData note;
	char *result;

	initStringInfo(&note);
	if (OidIsValid(line->hidden_role))
		NoteHidden(&note, line->hidden_role);
	else if (line->parent == NO_LINE && view->summary.outcome != OUTCOME_SUMMED)
		NoteStatement(&note, &view->summary, note_context->zone);
	if (line->remark[0] != '\0')
		AddFact(&note, line->remark);
	NoteWaits(&note, view, line);
	if (Matters(view, line->error_us))
		AddFact(&note, psprintf("+/-%.*f ms", line->error_us < 1000 ? 3 : 1, Milliseconds(line->error_us)));
	NoteRows(&note, view, line);
	NoteDiagnostics(&note, line);
	if (line->processes > 0)
		NoteProcesses(&note, view, line);
	if (index == view->innermost)
		NotePosition(&note, view, note_context);
	if (index == view->innermost && note_context->blockers)
		AddFact(&note, psprintf("blocked by %s", note_context->blockers));
	else if (line->diagnostics.blocker != NO_BLOCKER)
		AddFact(&note, psprintf("blocked by %s", BlockerName(line->diagnostics.blocker)));

	/* A buffer is a kilobyte, and a profile may have tens of thousands of lines. */
	result = pstrdup(note.data);
	pfree(note.data);
	return result;
}
