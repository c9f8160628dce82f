/*
 * table.c
 *	  Fits the table of pg_tsc_profile() and pg_tsc_history() into a psql window of 120 columns.
 *
 * The five numeric columns take the width that their largest values need. The two text columns share what is left:
 * labels are indented and abbreviated, and notes are wrapped. A label is wrapped too if it is still too wide when
 * abbreviated. A note is a list of short facts, such as "planned 10; spilled 24 MB".
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "output/output.h"

#define TABLE_WIDTH 120

/* psql's " | " between seven columns, and a space at each end. */
#define BORDERS_WIDTH (6 * 3 + 2)

/* Long labels may squeeze the notes down to this width, which holds a typical fact of a note on one line. */
#define MIN_NOTE_WIDTH 26

/*
 * The width of labels and notes together when several of the history's trees are rows of one result (is_alone is
 * false). It leaves 40 columns for the numbers.
 */
#define SHARED_TEXT_WIDTH 63

/* Indentation stops where it would leave a label less than this. */
#define MIN_LABEL_WIDTH 22
#define INDENT 2

/* Some characters have no width, so a label needs a limit in bytes as well as one in columns. */
#define MAX_CELL_BYTES (TABLE_WIDTH * MAX_MULTIBYTE_CHAR_LEN)

/* Returns the width of a numeric column, from its heading and its largest value. */
static int
FigureWidth(const char *heading, double largest, int decimals)
{
	return Max((int) strlen(heading), snprintf(NULL, 0, "%.*f", decimals, largest));
}

/* Returns the width that is left for labels and notes. */
static int
TextColumnsWidth(const View *view)
{
	ViewLine largest = {0};

	for (int32 i = 0; i < view->count; i++)
	{
		largest.self_us = Max(largest.self_us, view->lines[i].self_us);
		largest.total_us = Max(largest.total_us, view->lines[i].total_us);
		largest.loops = Max(largest.loops, view->lines[i].loops);
		largest.rows = Max(largest.rows, view->lines[i].rows);
	}
	return TABLE_WIDTH - BORDERS_WIDTH - FigureWidth("percent", 100, 1) -
		FigureWidth("self_ms", Milliseconds(largest.self_us), 3) -
		FigureWidth("total_ms", Milliseconds(largest.total_us), 3) - FigureWidth("loops", (double) largest.loops, 0) -
		FigureWidth("rows", (double) largest.rows, 0);
}

/*
 * Returns how many bytes of a text go on the next line of output. The break is after a whole fact if one fits, or else
 * after a whole word, or else after a character.
 */
static int
FindBreak(const char *text, int width)
{
	int after_fact = 0;
	int after_word = 0;
	int length = 0;

	while (text[length] != '\0')
	{
		int size = CharacterLength(text + length);

		if (text[length] == ' ' && length > 0)
		{
			after_word = length;
			if (text[length - 1] == NOTE_SEPARATOR[0])
				after_fact = length;
		}
		width -= TextWidth(text + length, size);
		if (width < 0 && length > 0)
			return after_fact ? after_fact : after_word ? after_word : length;
		length += size;
	}
	return length;
}

/*
 * Appends a text to a cell that is "width" wide, and whose first line is begun already. Further lines are indented by
 * "indent". Returns the width of the widest line.
 */
static int
AppendWrapped(StringInfo cell, const char *text, int width, int indent)
{
	int used = cell->len;
	int widest = used;

	while (*text != '\0')
	{
		int length = FindBreak(text, width - used);

		appendBinaryStringInfo(cell, text, length);
		widest = Max(widest, used + TextWidth(text, length));
		text += length + (text[length] == ' ');
		if (*text != '\0')
			appendStringInfo(cell, "\n%*s", used = indent, "");
	}
	return widest;
}

/*
 * Writes a line's indented label into an empty cell, and returns its width. A line too deep to indent shows its depth,
 * as "[17]".
 */
static int
AppendNode(StringInfo cell, const ViewLine *line, int width)
{
	int deepest = Max(width - MIN_LABEL_WIDTH, 0) / INDENT;
	StringInfoData label;

	if (line->depth <= deepest)
		appendStringInfoSpaces(cell, line->depth * INDENT);
	else
		appendStringInfo(cell, "%*s[%d] ", Max(deepest - 2, 0) * INDENT, "", line->depth);
	initStringInfo(&label);
	AppendOneLine(&label, AbbreviateLabel(line->label, line->kind, width - cell->len), MAX_CELL_BYTES, MAX_CELL_BYTES);
	return AppendWrapped(cell, label.data, width, cell->len + 1);
}

TableRow *
LayOutTable(const View *view, const NoteContext *note_context, bool is_alone)
{
	TableRow *rows = palloc(view->count * sizeof(TableRow));
	int width = is_alone ? TextColumnsWidth(view) : SHARED_TEXT_WIDTH;
	int note_width = is_alone ? (int) strlen("note") : MIN_NOTE_WIDTH;
	int node_width = is_alone ? (int) strlen("node") : width - MIN_NOTE_WIDTH;
	int node_limit;
	StringInfoData cell;

	for (int32 i = 0; i < view->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		rows[i].note = WriteNote(view, i, note_context);
		note_width = Max(note_width, TextWidth(rows[i].note, (int) strlen(rows[i].note)));
	}

	/* The labels get their width first, and the notes are then wrapped to whatever the labels leave. */
	node_limit = width - Min(note_width, Min(MIN_NOTE_WIDTH, width / 2));

	initStringInfo(&cell);
	for (int32 i = 0; i < view->count; i++)
	{
		int label_width;

		CHECK_FOR_INTERRUPTS();
		resetStringInfo(&cell);
		label_width = AppendNode(&cell, &view->lines[i], node_limit);
		rows[i].node = pstrdup(cell.data);
		node_width = Max(node_width, label_width);
	}
	for (int32 i = 0; i < view->count; i++)
	{
		resetStringInfo(&cell);
		AppendWrapped(&cell, rows[i].note, width - node_width, 0);
		rows[i].note = pstrdup(cell.data);
	}
	return rows;
}
