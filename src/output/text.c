/*
 * text.c
 *	  Cleans, measures and cuts labels for display.
 *
 * A label can be the text of a statement, of any length and with newlines and control characters in it. Widths are
 * counted in columns of a terminal, and text is never cut within a multibyte character.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "output/output.h"

/* A label that is cut in the middle keeps this many columns of its beginning. */
#define MIN_HEAD_COLUMNS 8

/* AppendLabel uses only this many bytes from the beginning of a label. */
#define MAX_SEARCHED_BYTES 8192

/* Is this white space, a control character, or Unicode's line or paragraph separator? */
static bool
IsBlank(const char *character)
{
	if (!IS_HIGHBIT_SET(*character))
		return *character <= ' ' || *character == '\x7f';
	if (GetDatabaseEncoding() != PG_UTF8)
		return false;
	return pg_dsplen(character) < 0 || strncmp(character, "\xe2\x80\xa8", 3) == 0 ||
		strncmp(character, "\xe2\x80\xa9", 3) == 0;
}

int
CharacterLength(const char *character)
{
	return pg_encoding_mblen_bounded(TextEncoding(), character);
}

void
AppendOneLine(StringInfo out, const char *text, int max_columns, int max_bytes)
{
	int start = out->len;
	int cut = start; /* the last place that leaves room for an ellipsis */
	int columns = 0;
	bool space_pending = false;

	for (; *text != '\0'; text += CharacterLength(text))
	{
		if (IsBlank(text))
		{
			space_pending = out->len > start;
			continue;
		}
		if (space_pending)
			appendStringInfoChar(out, ' ');
		appendBinaryStringInfo(out, text, CharacterLength(text));
		columns += space_pending + pg_dsplen(text);
		space_pending = false;

		if (columns > max_columns || out->len - start > max_bytes)
		{
			out->len = cut;
			appendStringInfoString(out, ELLIPSIS);
			return;
		}
		if (columns <= max_columns - ELLIPSIS_LENGTH && out->len - start <= max_bytes - ELLIPSIS_LENGTH)
			cut = out->len;
	}
}

int
TextWidth(const char *text, int length)
{
	int columns = 0;

	for (int i = 0; i < length; i += CharacterLength(text + i))
		columns += pg_dsplen(text + i);
	return columns;
}

/*
 * Finds a label's subject, the words that are most worth keeping when it is cut: " on orders" for a plan node, " FROM
 * orders" for a query, and the last word for a trigger. Returns the space before them, or NULL.
 */
static const char *
FindSubject(const char *line, RowKind kind)
{
	if (kind == ROW_NODE)
		return strstr(line, " on ");
	if (kind != ROW_STATEMENT)
		return kind == ROW_TRIGGER ? strrchr(line, ' ') : NULL;
	if (pg_strncasecmp(line, "select ", strlen("select ")) != 0 && pg_strncasecmp(line, "with ", strlen("with ")) != 0)
		return NULL;
	for (const char *space = strchr(line, ' '); space; space = strchr(space + 1, ' '))
		if (pg_strncasecmp(space, " from ", strlen(" from ")) == 0)
			return space;
	return NULL;
}

/* Returns the width of a subject's first two words, plus that of an ellipsis if more words follow. */
static int
MeasureSubject(const char *subject)
{
	const char *second = strchr(subject + 1, ' ');
	const char *end = second ? strchr(second + 1, ' ') : NULL;

	return end ? TextWidth(subject, (int) (end - subject)) + ELLIPSIS_LENGTH
			   : TextWidth(subject, (int) strlen(subject));
}

void
AppendLabel(StringInfo out, const char *label, RowKind kind, int max_columns, int max_bytes)
{
	int start = out->len;
	StringInfoData line;
	const char *subject;
	int head_columns;

	initStringInfo(&line);
	AppendOneLine(&line, label, MAX_SEARCHED_BYTES, MAX_SEARCHED_BYTES);
	subject = TextWidth(line.data, line.len) > max_columns ? FindSubject(line.data, kind) : NULL;
	head_columns = subject ? Max(max_columns - MeasureSubject(subject), MIN_HEAD_COLUMNS + ELLIPSIS_LENGTH) : 0;

	/* Cut in the middle only if the text before the subject is too long, and there is room for some of the subject. */
	if (subject && head_columns < max_columns - ELLIPSIS_LENGTH &&
		TextWidth(line.data, (int) (subject - line.data)) > head_columns)
	{
		AppendOneLine(out, line.data, head_columns, max_bytes / 2);
		appendStringInfoChar(out, ' ');
		AppendOneLine(
			out, subject, max_columns - TextWidth(out->data + start, out->len - start), max_bytes - (out->len - start));
	}
	else
		AppendOneLine(out, line.data, max_columns, max_bytes);
	pfree(line.data);
}
