/*
 * log.c
 *	  Writes a statement's profile as one entry of the server's log, as text or as JSON.
 *
 * In the text format the figures come before the label, so that they stay aligned however long a label is. Entries are
 * rate-limited in each backend. This code may run while a transaction aborts, so it reads no catalog and tries hard
 * not to raise an error.
 */
#include "postgres.h"

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "clock/clock.h"
#include "output/output.h"

#define MAX_LOGGED_LINES 200
#define MAX_LOGGED_LABEL 1024

/* A generous estimate of the memory that formatting and logging an entry takes. */
#define LOG_BYTES ((Size) 4 * MAX_LOGGED_LINES * MAX_LOGGED_LABEL)

/* The rate limit: a backend may log BURST_ENTRIES entries at once, and after that ENTRIES_PER_SECOND. */
#define BURST_ENTRIES 100
#define ENTRIES_PER_SECOND 10

int log_format = LOG_AS_TEXT;

/* The number of profiles that the rate limit has dropped since ReportLeftOut last ran. */
static int64 left_out;

static const char *
FormatCount(int64 count)
{
	return count == NO_COUNT ? "" : psprintf(INT64_FORMAT, count);
}

/* Pads a time that has fewer than three decimals, so that the units of a column stay aligned. */
static const char *
FormatTime(Figure figure)
{
	return psprintf("%s%*s", FormatFigure(figure), figure.decimals > 0 ? 3 - figure.decimals : 4, "");
}

static void
AppendLine(StringInfo out, const View *view, int32 index)
{
	const ViewLine *line = &view->lines[index];
	const char *note = WriteNote(view, index, &(NoteContext){.zone = log_timezone});

	appendStringInfo(out, "\n%7.1f %11s %11s %8s %10s  ", PercentOfAll(view, line), FormatTime(SelfFigure(line)),
		FormatTime(TotalFigure(line)), FormatCount(line->loops), FormatCount(line->rows));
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

/* Formats and logs a profile, in a memory context that is deleted afterwards. */
static void
LogWholeProfile(const Record *record)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr log", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	const View *view = ShortenView(BuildView(record, false), MAX_LOGGED_LINES);

	if (view->count > 0)
	{
		const char *profile = FormatProfile(view);

		/*
		 * The view was built without checking rights, so it may show what ran as other roles. A plain LOG message
		 * would reach any client that lowers client_min_messages.
		 */
		ereport(LOG_SERVER_ONLY,
			errmsg("duration: %.3f ms  profile:\n%s", Milliseconds(view->lines[0].total_us), profile),
			errhidestmt(true), errhidecontext(true));
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

/*
 * Logs the profile, or only its duration if memory is short. An error during an abort is dangerous, and running out of
 * memory is the one error that logging could raise. So we first test whether enough memory can be allocated, and do
 * not even try if the statement itself failed for lack of memory.
 */
static void
LogIfMemoryAllows(const Record *record)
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

/* Logs how many profiles the rate limit dropped, if any. The arguments are those of an on_proc_exit callback. */
static void
ReportLeftOut(int code, Datum argument)
{
	if (left_out > 0)
		ereport(LOG_SERVER_ONLY, errmsg("pg_tsc_instr left %lld profiles out of the log", (long long) left_out),
			errdetail("A backend logs at most %d at once, and then %d a second.", BURST_ENTRIES, ENTRIES_PER_SECOND),
			errhint("Raise pg_tsc_instr.log_min_duration."), errhidestmt(true), errhidecontext(true));
	left_out = 0;
}

/*
 * Returns whether another entry may be logged now, and counts it if so. Each entry reserves the next 1 /
 * ENTRIES_PER_SECOND seconds, and taken_until is the end of all reservations. An entry is refused while the
 * reservations reach BURST_ENTRIES entries into the future.
 */
static bool
PassRateLimit(void)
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

	if (PassRateLimit())
	{
		ReportLeftOut(0, 0);
		LogIfMemoryAllows(record);
		return;
	}
	left_out++;

	/* The count is reported before the next entry, or at exit in case there is no next entry. */
	if (!reports_at_exit && !proc_exit_inprogress)
		on_proc_exit(ReportLeftOut, 0);
	reports_at_exit = true;
}
