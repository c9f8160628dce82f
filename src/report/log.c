/*
 * log.c
 *	  A profile as one entry of the server's log. The figures come first, so that labels have room.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "report/log.h"
#include "report/notes.h"
#include "report/text.h"

/* Of a longer profile, about this many lines are logged. */
#define MAX_LOGGED_LINES 200
#define MAX_LOGGED_LABEL 1024
#define LOG_BYTES ((Size) 4 * MAX_LOGGED_LINES * MAX_LOGGED_LABEL)

static int
CompareSelfTimes(const void *a, const void *b, void *argument)
{
	const Line *lines = argument;
	int32 first = *(const int32 *) a;
	int32 second = *(const int32 *) b;

	if (lines[first].self_us != lines[second].self_us)
		return lines[first].self_us > lines[second].self_us ? -1 : 1;
	return first - second;
}

/* Chooses the active lines, and then the costliest, each with its parents. */
static bool *
ChooseLines(const View *view)
{
	bool *chosen = palloc(view->count * sizeof(bool));
	int32 *order = palloc(view->count * sizeof(int32));
	int count = 0;

	for (int32 i = 0; i < view->count; i++)
	{
		chosen[i] = view->lines[i].is_active;
		order[i] = i;
	}
	qsort_arg(order, view->count, sizeof(int32), CompareSelfTimes, view->lines);
	for (int32 rank = 0; rank < view->count && count < MAX_LOGGED_LINES; rank++)
		for (int32 i = order[rank]; i != NO_LINE && !chosen[i]; i = view->lines[i].parent, count++)
			chosen[i] = true;
	return chosen;
}

static const char *
FormatCount(int64 count)
{
	return count == NO_COUNT ? "" : psprintf(INT64_FORMAT, count);
}

static void
AppendLine(StringInfo out, const View *view, int32 index)
{
	const Line *line = &view->lines[index];
	const char *note = WriteNote(view, index, &(Circumstances){.zone = log_timezone});

	appendStringInfo(out, "\n%7.1f %11.3f %11.3f %8s %10s  ", PercentOfAll(view, line), Milliseconds(line->self_us),
		Milliseconds(line->total_us), FormatCount(line->loops), FormatCount(line->rows));
	appendStringInfoSpaces(out, 2 * line->depth);
	AppendOneLine(out, line->label, MAX_LOGGED_LABEL, MAX_LOGGED_LABEL);
	if (note[0] != '\0')
		appendStringInfo(out, "  (%s)", note);
}

static char *
FormatProfile(const View *view)
{
	const bool *chosen = ChooseLines(view);
	int32 left_out = 0;
	int64 left_out_us = 0;
	StringInfoData out;

	initStringInfo(&out);
	appendStringInfo(&out, "%7s %11s %11s %8s %10s  %s", "percent", "self_ms", "total_ms", "loops", "rows", "node");
	for (int32 i = 0; i < view->count; i++)
	{
		if (chosen[i])
			AppendLine(&out, view, i);
		else
		{
			left_out++;
			left_out_us += view->lines[i].self_us;
		}
	}
	if (left_out > 0)
		appendStringInfo(
			&out, "\n(%d cheaper rows left out, with %.3f ms in all)", left_out, Milliseconds(left_out_us));
	return out.data;
}

static void
LogWholeProfile(const Record *record)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr log", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const View *view = BuildView(record, NULL);

	/* Nothing is hidden here, and any user can ask to be sent LOG. */
	if (view->count > 0)
	{
		const char *profile = FormatProfile(view);

		ereport(LOG_SERVER_ONLY,
			errmsg("duration: %.3f ms  profile:\n%s", Milliseconds(view->lines[0].total_us), profile),
			errhidestmt(true), errhidecontext(true));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/* An error within an abort is dangerous, and lack of memory is the one that logging could raise. */
void
LogProfile(const Record *record)
{
	Size need = LOG_BYTES + 2 * record->count * sizeof(Line);
	void *probe = record->summary.sqlstate == ERRCODE_OUT_OF_MEMORY ? NULL : palloc_extended(need, MCXT_ALLOC_NO_OOM);

	if (probe)
	{
		pfree(probe);
		LogWholeProfile(record);
	}
	else
		ereport(LOG_SERVER_ONLY,
			errmsg("duration: %.3f ms  profile: not logged, for lack of memory",
				(double) record->summary.elapsed_ns / 1e6),
			errhidestmt(true), errhidecontext(true));
}
