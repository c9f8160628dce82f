/*
 * markup.c
 *	  Escapes text, and words durations.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"

#include "picture/markup.h"
#include "report/text.h"

#define REPLACEMENT_CHARACTER 0xFFFD

/* XML does not allow every character. */
char *
Escape(const char *text, int max_columns)
{
	StringInfoData out;
	const unsigned char *at;

	initStringInfo(&out);
	AppendOneLine(&out, text, max_columns, 2 * max_columns);
	at = (const unsigned char *) ConvertText(out.data, GetDatabaseEncoding(), PG_UTF8);
	for (resetStringInfo(&out); *at != '\0'; at += pg_utf_mblen(at))
	{
		pg_wchar code = utf8_to_unicode(at);

		if (code < 0x80 && !strchr("<>&\"'", (int) code))
			appendStringInfoChar(&out, (char) code);
		else
			appendStringInfo(&out, "&#%u;", code == 0xFFFE || code == 0xFFFF ? REPLACEMENT_CHARACTER : code);
	}
	return out.data;
}

char *
FormatDuration(double us)
{
	static const struct
	{
		double us;
		double below;
		const char *name;
	} units[] = {{1e3, 1000, "ms"}, {1e6, 120, "s"}, {60e6, 120, "min"}, {3600e6, 0, "h"}};
	int unit = 0;
	double value;

	while (unit < (int) lengthof(units) - 1 && us / units[unit].us >= units[unit].below)
		unit++;
	value = us / units[unit].us;
	return psprintf("%.*f&#160;%s",
		value == 0 || value >= 100 ? 0
			: value >= 10		   ? 1
			: value >= 1		   ? 2
								   : 3,
		value, units[unit].name);
}
