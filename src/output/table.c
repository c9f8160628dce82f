/*
 * table.c
 *	  Shares out what the figures leave of 120 columns. Labels are cut, and notes are wrapped.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "output/output.h"

#define TABLE_WIDTH 120

/* psql's " | " between seven columns, and a space at each end. */
#define BORDERS_WIDTH (6 * 3 + 2)

/* Notes give way to labels down to this width, which holds the usual fact. */
#define MIN_NOTE_WIDTH 26

/* Indentation stops where it would leave a label less than this. */
#define MIN_LABEL_WIDTH 22
#define INDENT 2

/* Bounds a label of characters that have no width. */
#define MAX_CELL_BYTES (TABLE_WIDTH * MAX_MULTIBYTE_CHAR_LEN)

static int
FigureWidth(const char *heading, double largest, int decimals)
{
	return Max((int) strlen(heading), snprintf(NULL, 0, "%.*f", decimals, largest));
}

/* Returns the width that is left for labels and notes. */
static int
TextColumnsWidth(const View *view)
{
	ViewLine most = {0};

	for (int32 i = 0; i < view->count; i++)
	{
		most.self_us = Max(most.self_us, view->lines[i].self_us);
		most.total_us = Max(most.total_us, view->lines[i].total_us);
		most.loops = Max(most.loops, view->lines[i].loops);
		most.rows = Max(most.rows, view->lines[i].rows);
	}
	return TABLE_WIDTH - BORDERS_WIDTH - FigureWidth("percent", 100, 1) -
		FigureWidth("self_ms", Milliseconds(most.self_us), 3) -
		FigureWidth("total_ms", Milliseconds(most.total_us), 3) - FigureWidth("loops", (double) most.loops, 0) -
		FigureWidth("rows", (double) most.rows, 0);
}

/* A line too deep to indent says its depth instead. */
static void
AppendNode(StringInfo out, const ViewLine *line, int width)
{
	int deepest = Max(width - MIN_LABEL_WIDTH, 0) / INDENT;

	if (line->depth <= deepest)
		appendStringInfoSpaces(out, line->depth * INDENT);
	else
		appendStringInfo(out, "%*s[%d] ", Max(deepest - 2, 0) * INDENT, "", line->depth);
	AppendLabel(out, line->label, line->kind, width - out->len, MAX_CELL_BYTES);
}

/* Returns how many bytes go on this line: whole facts if one fits, else whole words, else characters. */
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

static void
AppendWrapped(StringInfo out, const char *text, int width)
{
	while (*text != '\0')
	{
		int length = FindBreak(text, width);

		if (out->len > 0)
			appendStringInfoChar(out, '\n');
		appendBinaryStringInfo(out, text, length);
		text += length + (text[length] == ' ');
	}
}

TableRow *
LayOutTable(const View *view, const NoteContext *note_context)
{
	TableRow *rows = palloc(view->count * sizeof(TableRow));
	int width = TextColumnsWidth(view);
	int note_width = (int) strlen("note");
	int node_width = (int) strlen("node");
	int node_limit;
	StringInfoData cell;

	for (int32 i = 0; i < view->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		rows[i].note = WriteNote(view, i, note_context);
		note_width = Max(note_width, TextWidth(rows[i].note, (int) strlen(rows[i].note)));
	}
	node_limit = width - Min(note_width, Min(MIN_NOTE_WIDTH, width / 2));

	initStringInfo(&cell);
	for (int32 i = 0; i < view->count; i++)
	{
		resetStringInfo(&cell);
		AppendNode(&cell, &view->lines[i], node_limit);
		rows[i].node = pstrdup(cell.data);
		node_width = Max(node_width, TextWidth(cell.data, cell.len));
	}
	for (int32 i = 0; i < view->count; i++)
	{
		resetStringInfo(&cell);
		AppendWrapped(&cell, rows[i].note, width - node_width);
		rows[i].note = pstrdup(cell.data);
	}
	return rows;
}
