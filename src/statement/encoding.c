/*
 * encoding.c
 *	  Converts text that was recorded in another database, and makes any text fit to be sent to this session's client.
 *
 * The history and other backends' profiles hold text from every database. Core's usual conversion functions raise an
 * error at the first character that is invalid or has no equivalent, so one such statement would make a whole result
 * unreadable. Here that character becomes a question mark. The exported functions are documented in statement.h.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_database.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "utils/syscache.h"

#include "statement/statement.h"

/*
 * A SQL_ASCII database sends bytes to the client unconverted, so they have to be valid in the client's encoding. But in
 * a client-only encoding such as SJIS, part of a character can look like ASCII punctuation, so we never choose one.
 */
int
TextEncoding(void)
{
	int client_encoding = pg_get_client_encoding();

	return GetDatabaseEncoding() == PG_SQL_ASCII && PG_VALID_BE_ENCODING(client_encoding) ? client_encoding
																						  : GetDatabaseEncoding();
}

/* Returns how many bytes at the beginning of "text" are ASCII. */
static int
CountAscii(const char *text)
{
	int count = 0;

	while (text[count] != '\0' && !IS_HIGHBIT_SET(text[count]))
		count++;
	return count;
}

/*
 * Returns the end of the non-ASCII character at "text". It stops early at an ASCII byte, so that an incomplete
 * character does not swallow what follows it.
 */
static const char *
SkipCharacter(const char *text, int encoding)
{
	const char *end = text + pg_encoding_mblen_bounded(encoding, text);

	do
		text++;
	while (text < end && IS_HIGHBIT_SET(*text));
	return text;
}

/*
 * Appends "text" in the wanted encoding, up to the first character that cannot be converted. Returns how many bytes of
 * "text" were consumed. "conversion" is the function that converts between the two encodings, or InvalidOid.
 */
static int
AppendConverted(StringInfo out, const char *text, int length, int encoding, int wanted, Oid conversion)
{
	int taken = 0;

	if (OidIsValid(conversion))
	{
		enlargeStringInfo(out, length * MAX_CONVERSION_GROWTH);
		taken = pg_do_encoding_conversion_buf(conversion, encoding, wanted, (unsigned char *) text, length,
			(unsigned char *) out->data + out->len, out->maxlen - out->len, true);
		out->len += (int) strlen(out->data + out->len);
		return taken;
	}

	/* Text that may be in the wanted encoding already is only verified. Of any other text, only ASCII can be kept. */
	if (encoding == PG_SQL_ASCII || encoding == wanted)
		taken = pg_encoding_verifymbstr(wanted, text, length);
	else
		taken = CountAscii(text);
	appendBinaryStringInfo(out, text, taken);
	return taken;
}

char *
ConvertText(const char *text, int encoding, int wanted)
{
	const char *end = text + strlen(text);
	Oid conversion;
	StringInfoData out;

	conversion = FindDefaultConversionProc(encoding, wanted);
	initStringInfo(&out);
	while ((text += AppendConverted(&out, text, (int) (end - text), encoding, wanted, conversion)) < end)
	{
		appendStringInfoChar(&out, '?');
		text = SkipCharacter(text, encoding);
	}
	return out.data;
}

/*
 * SQL_ASCII stands for an unknown encoding. Text in other encodings is hardly ever valid UTF-8 by chance, so text that
 * is valid is taken for UTF-8. Text in our own encoding is verified too, because pg_stat_activity's can end in the
 * middle of a character.
 */
char *
ImportText(const char *text, int encoding)
{
	int length = (int) strlen(text);

	if (CountAscii(text) == length || TextEncoding() == PG_SQL_ASCII)
		return pstrdup(text);
	if (encoding == PG_SQL_ASCII && pg_encoding_verifymbstr(PG_UTF8, text, length) == length)
		encoding = PG_UTF8;
	return ConvertText(text, encoding, TextEncoding());
}

const char *
ImportFromDatabase(const char *text, Oid database)
{
	HeapTuple tuple;
	int encoding = PG_SQL_ASCII;

	if (text[CountAscii(text)] == '\0')
		return text;
	if ((tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(database))) != NULL)
	{
		encoding = ((Form_pg_database) GETSTRUCT(tuple))->encoding;
		ReleaseSysCache(tuple);
	}
	return ImportText(text, encoding);
}

/*
 * We try the conversion that core will make for the client, and keep the characters for which it works.
 *
 * In a SQL_ASCII database, functions such as left() count bytes. They can cut a character of the client's in two, which
 * core then refuses to send. So a client whose characters can have several bytes gets only ASCII from there.
 */
const char *
ExportText(const char *text)
{
	int ours = GetDatabaseEncoding();
	int clients = pg_get_client_encoding() == PG_SQL_ASCII ? ours : pg_get_client_encoding();
	bool is_ascii_only = ours == PG_SQL_ASCII && pg_encoding_max_length(clients) > 1;
	const char *end = text + strlen(text);
	Oid conversion;
	StringInfoData converted;
	StringInfoData out;

	if (text + CountAscii(text) == end)
		return text;
	conversion = FindDefaultConversionProc(ours, clients);
	initStringInfo(&converted);
	initStringInfo(&out);
	for (;;)
	{
		int taken = is_ascii_only ? CountAscii(text)
								  : AppendConverted(&converted, text, (int) (end - text), ours, clients, conversion);

		appendBinaryStringInfo(&out, text, taken);
		if (text + taken == end)
			return out.data;
		appendStringInfoChar(&out, '?');
		text = SkipCharacter(text + taken, TextEncoding());
	}
}
