/*
 * output.h
 *	  Showing a profile, or a tree of the history, as a table, folded stacks, JSON or a log entry.
 *
 * A statement's profile and the history both hold a tree of times, and users want such a tree in several formats. So
 * that each format is written only once, both are first turned into a View (profile/record.h). A record is the tree of
 * times that was collected for one statement, and a row is one element of that tree: a statement, a plan node, a
 * trigger, a function and so on. A View has the rows as an array of lines in tree order, with the totals computed and
 * the reader's rights applied.
 *
 * For example, pg_tsc_profile() amounts to
 *
 *	const View *view = ShortenView(BuildView(record, true), PG_INT32_MAX);
 *	TableRow *table = LayOutTable(view, &note_context, true);
 *
 * after which table[i] has the indented label and the note to print beside the figures of view->lines[i].
 *
 * Results are allocated in the current memory context. The HTML report and the flame graph are in report.h.
 */
#ifndef TSC_OUTPUT_H
#define TSC_OUTPUT_H

#include "lib/stringinfo.h"
#include "pgtime.h"

#include "history/groups.h"
#include "profile/record.h"

/*
 * text.c: cleaning, measuring and cutting text. A column is one character position on a terminal.
 */

/*
 * Appends text as a single line: each run of white space and control characters becomes one space, or is dropped at
 * either end. Text that exceeds either limit is cut and ends in an ellipsis, which counts towards the limits.
 */
extern void AppendOneLine(StringInfo out, const char *text, int max_columns, int max_bytes);

/* Returns the number of bytes in the character that begins here. */
extern int CharacterLength(const char *character);

/* Returns the number of columns that the first "length" bytes of the text take. */
extern int TextWidth(const char *text, int length);

/*
 * abbreviate.c: shortening a label by dropping its least useful parts, as in "SELECT ... FROM orders WHERE id = $1".
 */

/* Returns the label as one line. It is wider than "columns" only where that keeps a name or a fixed phrase whole. */
extern char *AbbreviateLabel(const char *label, RowKind kind, int columns);

/* Abbreviates a label, and then appends it as AppendOneLine does, so that it never exceeds the limits. */
extern void AppendLabel(StringInfo out, const char *label, RowKind kind, int max_columns, int max_bytes);

/*
 * digits.c: rounding a sampled time to the digits that are known. Output for programs is not rounded so.
 */

/* A number of milliseconds, and how many decimals of it to show. */
typedef struct Figure
{
	double ms;
	int decimals;
} Figure;

/* Rounds a time that can be off by error_ms. If that is 0, the time is exact and keeps its microseconds. */
extern Figure RoundEstimate(double ms, double error_ms);

/* Rounds up an error, to the last place that RoundEstimate shows for it. */
extern Figure RoundError(double error_ms);

extern char *FormatFigure(Figure figure);

static inline Figure
SelfFigure(const ViewLine *line)
{
	return RoundEstimate(Milliseconds(line->self_us), Milliseconds(line->error_us));
}

static inline Figure
TotalFigure(const ViewLine *line)
{
	return RoundEstimate(Milliseconds(line->total_us), Milliseconds(line->total_error_us));
}

/*
 * notes.c: the note beside each line, a list of short facts such as "planned 10; spilled 24 MB".
 */

/* What WriteNote needs to know besides the view. */
typedef struct NoteContext
{
	pg_tz *zone;		  /* in which times of day are shown */
	uint32 wait_event;	  /* what a running statement is waiting for now, or 0 */
	const char *blockers; /* the pids that block the statement now, as text, or NULL */
} NoteContext;

/* Returns the statement's state or how it ended: "running", "finished", "cancelled" and so on. */
extern const char *DescribeOutcome(const Summary *summary);

/* Returns the time of day, preceded by the date if the moment is 12 hours ago or more. */
extern char *FormatMoment(TimestampTz moment, const pg_tz *zone);

/* Is the line a plan node whose row count was badly misestimated by the planner? */
extern bool IsFarFromPlan(const View *view, const ViewLine *line);

/* Returns the percentage of the elapsed time that the statement spent on a CPU, or -1 if too little was measured. */
extern double FindCpuPercent(const Summary *summary);

/*
 * Returns the note for view->lines[index], as one line of text that may be empty. Reads a catalog only for a line that
 * is hidden from the reader, to name the role.
 */
extern char *WriteNote(const View *view, int32 index, const NoteContext *note_context);

/*
 * shorten.c: leaving out the lines that took too little time to interest a person.
 */

/*
 * Returns a view in which cheap lines are merged into lines such as "8 cheaper rows", and the scans of a table's
 * partitions are grouped under one line. No time is lost, so the shares still add up. Cheap means under 0.5% of the
 * elapsed time, or as much more as is needed to fit max_lines. Lines that must be shown, such as the active ones, can
 * exceed max_lines. The result may be the given view itself.
 */
extern const View *ShortenView(const View *view, int32 max_lines);

/*
 * table.c: fitting a view into a psql window of 120 columns.
 */

/* The two text columns for one line of a view. */
typedef struct TableRow
{
	char *node; /* the label, indented and abbreviated. One that is still too wide is wrapped */
	char *note; /* wrapped, so it may contain newlines */
} TableRow;

/*
 * Returns an array with one element for each line of the view. With is_alone, the widths are fitted to this view. Pass
 * false if several views are rows of one result: each then gets the same fixed widths.
 */
extern TableRow *LayOutTable(const View *view, const NoteContext *note_context, bool is_alone);

/*
 * stacks.c: a view as folded stacks, the input format of flame graph tools.
 */

/* Receives one stack, as "a;b;c microseconds". Whatever the receiver allocates is freed soon after it returns. */
typedef void (*StackReceiver)(const char *stack, void *argument);

/* Calls "receive" with a stack for each wait of each line, and with one for the rest of each line's self time. */
extern void FoldStacks(const View *view, StackReceiver receive, void *argument);

/*
 * json.c: a view in the shape of EXPLAIN (ANALYZE, FORMAT JSON), for plan viewers.
 */

/* Returns the JSON document. The view must not be empty. Labels are cut to max_label_bytes. */
extern char *FormatJsonProfile(const View *view, const NoteContext *note_context, int max_label_bytes);

/* Appends a JSON object that maps the name of each of the line's waits to its milliseconds. */
extern void AppendJsonWaits(StringInfo out, const ViewLine *line);

/*
 * log.c: writing a profile to the server's log.
 */

typedef enum LogFormat
{
	LOG_AS_TEXT,
	LOG_AS_JSON,
} LogFormat;

/* The setting pg_tsc_instr.log_format, a LogFormat. */
extern int log_format;

/*
 * Logs a record as one entry, unless this backend has exceeded its rate limit. Reads no catalog and leaves no memory
 * allocated, so an abort callback may call it.
 */
extern void LogProfile(const Record *record);

/*
 * history_tree.c: showing the history.
 *
 * A Window (history/window.h) is the history between two times. It is a tree of stack nodes, one for each call path
 * that was seen, and the functions take a stack node by its number.
 */

/* Returns a view of a stack node and all its descendants. NodeOfLine() gives the stack node of each line. */
extern View *ViewTree(const WindowTree *tree, uint32 node);

/*
 * Relabels the plans in a view of the history by what sets each apart from its statement's other plans, as in "Plan
 * with Seq Scan on coupons". A statement's only plan becomes "Plan". A plan whose sampled nodes all the others have too
 * keeps the label with its id. Changes the view in place, and returns it.
 */
extern View *NamePlans(View *view);

/*
 * Returns an array that gives each stack node's top row: the node with the most self time in its subtree, which may be
 * the stack node itself.
 */
extern uint32 *FindTopRows(const Window *window);

/*
 * Returns the text of the "chiefly" column for the stack node "root", such as "Seq Scan on coupons 88%": the label of
 * its top row, abbreviated to "columns", and that row's share of the root's total time. If one wait took more of the
 * top row's time than running did, the wait is named too, and the share is that of the wait. Returns NULL if the root
 * has no time or is hidden from the reader.
 */
extern const char *DescribeTopRow(const Window *window, uint32 root, uint32 top_row, int columns);

/* Like DescribeTopRow, for one slow execution and from its own samples. Returns NULL if it had none. */
extern const char *DescribeSlowCall(const Window *window, const SlowCall *call, int columns);

/* Returns how an execution ended, as DescribeOutcome does. */
extern const char *DescribeCallsOutcome(const SlowCall *call);

/*
 * Returns "chiefly" for a Share, which is the time of one role, application, table or the like: the statement that had
 * most of that time, and its percentage. Returns NULL if that statement is hidden from the reader.
 */
extern const char *DescribeShare(const Window *window, const Share *share, int columns);

/* Returns the column "why", such as "calls x32; 14 errors". "top_rows" is from FindTopRows. */
extern const char *DescribeChange(const Window *window, const Change *change, const uint32 *top_rows, int columns);

#endif
