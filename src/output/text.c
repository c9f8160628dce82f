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

	/* A control character has a negative width, and is shown as a space. */
	for (int i = 0; i < length && text[i] != '\0'; i += CharacterLength(text + i))
		columns += abs(pg_dsplen(text + i));
	return columns;
}
