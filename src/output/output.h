/*
 * output.h
 *	  Making names and statements safe to show.
 */
#ifndef TSC_OUTPUT_H
#define TSC_OUTPUT_H

#include "lib/stringinfo.h"
#include "pgtime.h"

#include "history/window.h"
#include "profile/record.h"

/* Appends text as one line without control characters. A cut ends in an ellipsis, within both limits. */
extern void AppendOneLine(StringInfo out, const char *text, int max_columns, int max_bytes);

/* Likewise, but cuts in the middle where that saves a table's name. */
extern void AppendLabel(StringInfo out, const char *label, RowKind kind, int max_columns, int max_bytes);

/* The columns that a line takes on a terminal. */
extern int CharacterLength(const char *character);
extern int TextWidth(const char *text, int length);

/*
 * What deserves a look in a line of a profile.
 */

#define NOTE_SEPARATOR "; "

/* What notes need to know besides the view. */
typedef struct NoteContext
{
	pg_tz *zone;
	uint32 wait_event;	  /* of a running statement, now */
	const char *blockers; /* the pids that it waits for, or NULL */
} NoteContext;

extern const char *DescribeOutcome(const Summary *summary);
extern char *FormatMoment(TimestampTz moment, const pg_tz *zone);
extern bool IsFarFromPlan(const View *view, const ViewLine *line);

/* Is negative if too little was measured. */
extern double FindCpuPercent(const Summary *summary);

/* Returns one line of text, perhaps empty. Reads a catalog only for a hidden line. */
extern char *WriteNote(const View *view, int32 index, const NoteContext *note_context);

/*
 * A view for people: without the lines that took no time to speak of.
 */

/* Returns a view of at most so many lines, besides the active ones. Its shares still add up. */
extern const View *ShortenView(const View *view, int32 max_lines);

/*
 * Fitting a profile into a psql window.
 */

/* The two columns of text, for one line of a view. */
typedef struct TableRow
{
	char *node;
	char *note; /* may have several lines */
} TableRow;

extern TableRow *LayOutTable(const View *view, const NoteContext *note_context);

/*
 * A profile as folded stacks, for flame graphs.
 */

/* Receives "a;b;c microseconds". What it allocates is freed after each call. */
typedef void (*StackReceiver)(const char *stack, void *argument);

extern void FoldStacks(const View *view, StackReceiver receive, void *argument);

/*
 * A profile in the shape of EXPLAIN (ANALYZE, FORMAT JSON), for the tools that read that.
 */

/* The view must have a line. Labels are cut to so many bytes. */
extern char *FormatJsonProfile(const View *view, const NoteContext *note_context, int max_label_bytes);

/* Appends an object of each wait's milliseconds. */
extern void AppendJsonWaits(StringInfo out, const ViewLine *line);

/*
 * Writing a profile to the server's log.
 */

typedef enum LogFormat
{
	LOG_AS_TEXT,
	LOG_AS_JSON,
} LogFormat;

extern int log_format;

/* Reads no catalog and leaves no memory behind, so an abort callback may call it. */
extern void LogProfile(const Record *record);

/* Returns a name and all below it. A line's key leads back to its name. */
extern View *ViewTree(const WindowTree *tree, uint32 node);

/*
 * The row that took the most time, under each name of a window.
 */

/* Returns, for each name, the one with the most self time among it and all below it. */
extern uint32 *FindTopRows(const Window *window);

/* Returns its label, its chief wait and its share of the name above; or NULL if there is nothing to say. */
extern const char *DescribeTopRow(const Window *window, uint32 above, uint32 top_row, int columns);

#endif
