/*
 * notes.c
 *	  Writes the note that is shown beside each line of a profile.
 *
 * A note is a list of short facts that deserve the reader's attention, such as "planned 10; spilled 24 MB". WriteNote,
 * at the end of the file, calls a Note function for each kind of fact. Most lines have an empty note.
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

/* A row estimate counts as wrong if it is off by a factor of FAR_FACTOR and also by FAR_ROWS rows. */
#define FAR_FACTOR 10
#define FAR_ROWS 50

/* A filter is noted if it removed at least FAR_ROWS rows, and at least one for every KEPT_PER_REMOVED it kept. */
#define KEPT_PER_REMOVED 10

/* The CPU percentage is not shown if it rests on less time than this. */
#define MIN_CPU_SPAN (20 * ONE_MILLISECOND)

/* FormatMoment leaves out the date of a moment that is more recent than this. */
#define RECENT_MS (12 * SECS_PER_HOUR * 1000)

static void
AddFact(StringInfo note, const char *fact)
{
	if (note->len > 0)
		appendStringInfoString(note, NOTE_SEPARATOR);
	AppendOneLine(note, fact, MAX_FACT_BYTES, MAX_FACT_BYTES);
}

/* Is this at least a thousandth of the elapsed time? Anything less is not worth the reader's attention. */
static bool
IsSignificant(const View *view, int64 us)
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

/*
 * CPU time is measured during only a part of the statement, cpu_span_ns. We assume that the CPU's share in that part
 * holds for the rest too, except for locked_ns, which is known to have been spent waiting for locks. The measured part
 * and those waits together must cover half of the elapsed time.
 */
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

/* Notes the facts about the statement as a whole, which go on the top line. */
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

/* Notes the line's longest waits, each as a percentage of its self time. */
static void
NoteWaits(StringInfo note, const View *view, const ViewLine *line)
{
	for (int i = 0; i < Min(line->wait_count, MAX_NOTED_WAITS); i++)
	{
		double percent = 100.0 * (double) line->waits[i].us / (double) line->self_us;

		if (percent >= 1 && IsSignificant(view, line->waits[i].us))
			AddFact(note, psprintf("%s %.0f%%", WaitName(line->waits[i].event), percent));
	}
}

/*
 * Fewer rows than planned prove nothing unless the node was read to its end, which it may not be if the statement did
 * not finish or was_cut is set, as under a Limit. The planner never estimates less than one row per loop, so a node
 * that returned less is compared as if it had returned one row per loop.
 */
bool
IsFarFromPlan(const View *view, const ViewLine *line)
{
	bool too_many = line->rows / FAR_FACTOR >= line->planned_rows && line->rows - line->planned_rows >= FAR_ROWS;
	bool too_few =
		line->planned_rows / FAR_FACTOR >= Max(line->rows, line->loops) && line->planned_rows - line->rows >= FAR_ROWS;

	return line->kind == ROW_NODE && line->loops > 0 &&
		(too_many || (too_few && view->summary.outcome == OUTCOME_FINISHED && !line->was_cut));
}

/* Notes a plan node that never ran, or whose row estimate was far off. */
static void
NoteRows(StringInfo note, const View *view, const ViewLine *line)
{
	if (line->kind == ROW_NODE && line->loops == 0 && line->total_us == 0 && view->summary.outcome == OUTCOME_FINISHED)
		AddFact(note, "never executed");
	if (IsFarFromPlan(view, line))
		AddFact(note, psprintf("planned " INT64_FORMAT, line->planned_rows));
}

/* Notes what may explain a slow line: filtered rows, spills to disk, missing workers, pruning and generic plans. */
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

/* Notes that a node's self time includes calls of costly functions, which would otherwise have rows of their own. */
static void
NoteHiddenFunctions(StringInfo note, const ViewLine *line)
{
	if (line->jit_hides_functions && line->loops > 0)
		AddFact(note, "includes functions that JIT hides");
	else if (line->spill_hides_functions && line->diagnostics.spilled > 0)
		AddFact(note, "includes functions called after the spill");
}

/*
 * Notes how many processes a line of a parallel plan sums up. Workers do not pass their waits to the leader when they
 * end. Those waits are known only while the statement runs, when a reader takes them from the workers' shared memory.
 * For any other statement, the topmost parallel line says that they are missing.
 */
static void
NoteProcesses(StringInfo note, const View *view, const ViewLine *line)
{
	bool is_first = line->parent == NO_LINE || !view->lines[line->parent].is_parallel;

	AddFact(note,
		psprintf("%s%d process%s", is_first ? "summed over " : "", line->processes, line->processes > 1 ? "es" : ""));
	if (is_first && line->has_waits && view->summary.outcome != OUTCOME_RUNNING)
		AddFact(note, "without workers' waits");
}

/* For the innermost active line, notes what the statement is doing there now, or that it stopped there. */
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

/* Notes which privileges the reader would need to see a hidden line. */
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
	if (IsSignificant(view, line->error_us))
		AddFact(&note, psprintf("+/-%s ms", FormatFigure(RoundError(Milliseconds(line->error_us)))));
	NoteRows(&note, view, line);
	NoteDiagnostics(&note, line);
	NoteHiddenFunctions(&note, line);
	if (line->processes > 0)
		NoteProcesses(&note, view, line);
	if (index == view->innermost)
		NotePosition(&note, view, note_context);
	if (index == view->innermost && note_context->blockers)
		AddFact(&note, psprintf("blocked by %s", note_context->blockers));
	else if (line->diagnostics.blocker != NO_BLOCKER)
		AddFact(&note, psprintf("blocked by %s", BlockerName(line->diagnostics.blocker)));

	/*
	 * Return a copy of the exact size: a StringInfo takes a kilobyte, and a profile may have tens of thousands of
	 * lines.
	 */
	result = pstrdup(note.data);
	pfree(note.data);
	return result;
}
