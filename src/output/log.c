/*
 * log.c
 *	  A profile as one entry of the server's log. The figures come first, so that labels have room.
 */
#include "postgres.h"

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "clock/clock.h"
#include "output/output.h"

#define MAX_LOGGED_LINES 200
#define MAX_LOGGED_LABEL 1024
#define LOG_BYTES ((Size) 4 * MAX_LOGGED_LINES * MAX_LOGGED_LABEL)

/* A backend logs so many entries at once, and then so many a second. */
#define BURST_ENTRIES 100
#define ENTRIES_PER_SECOND 10

int log_format = LOG_AS_TEXT;

static int64 left_out;

static const char *
FormatCount(int64 count)
{
	return count == NO_COUNT ? "" : psprintf(INT64_FORMAT, count);
}

static void
AppendLine(StringInfo out, const View *view, int32 index)
{
	const ViewLine *line = &view->lines[index];
	const char *note = WriteNote(view, index, &(NoteContext){.zone = log_timezone});

	appendStringInfo(out, "\n%7.1f %11.3f %11.3f %8s %10s  ", PercentOfAll(view, line), Milliseconds(line->self_us),
		Milliseconds(line->total_us), FormatCount(line->loops), FormatCount(line->rows));
	appendStringInfoSpaces(out, 2 * line->depth);
	AppendLabel(out, line->label, line->kind, MAX_LOGGED_LABEL, MAX_LOGGED_LABEL);
	if (note[0] != '\0')
		appendStringInfo(out, "  (%s)", note);
}

static char *
FormatProfile(const View *view)
{
	StringInfoData out;

	if (log_format == LOG_AS_JSON)
		return FormatJsonProfile(view, &(NoteContext){.zone = log_timezone}, MAX_LOGGED_LABEL);
	initStringInfo(&out);
	appendStringInfo(&out, "%7s %11s %11s %8s %10s  %s", "percent", "self_ms", "total_ms", "loops", "rows", "node");
	for (int32 i = 0; i < view->count; i++)
		AppendLine(&out, view, i);
	return out.data;
}

static void
LogWholeProfile(const Record *record)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr log", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const View *view = ShortenView(BuildView(record, false), MAX_LOGGED_LINES);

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
static void
LogWithCare(const Record *record)
{
	Size need = LOG_BYTES + 4 * record->count * sizeof(ViewLine);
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

static void
ReportLeftOut(int code, Datum argument)
{
	if (left_out > 0)
		ereport(LOG_SERVER_ONLY, errmsg("pg_tsc_instr left %lld profiles out of the log", (long long) left_out),
			errdetail("A backend logs at most %d at once, and then %d a second.", BURST_ENTRIES, ENTRIES_PER_SECOND),
			errhint("Raise pg_tsc_instr.log_min_duration."), errhidestmt(true), errhidecontext(true));
	left_out = 0;
}

/* Each entry takes a span of time, which may lie up to a burst's length ahead. */
static bool
TakeTurnInLog(void)
{
	static int64 taken_until;
	int64 now = ReadPosixClock(COARSE_CLOCK);

	if (taken_until - now >= BURST_ENTRIES * ONE_SECOND / ENTRIES_PER_SECOND)
		return false;
	taken_until = Max(taken_until, now) + ONE_SECOND / ENTRIES_PER_SECOND;
	return true;
}

void
LogProfile(const Record *record)
{
	static bool reports_at_exit;

	if (TakeTurnInLog())
	{
		ReportLeftOut(0, 0);
		LogWithCare(record);
		return;
	}
	left_out++;
	if (!reports_at_exit && !proc_exit_inprogress)
		on_proc_exit(ReportLeftOut, 0);
	reports_at_exit = true;
}
