/*
 * encoding.c
 *	  Converts text that was recorded in another database, whose encoding may differ from ours.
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

/* A SQL_ASCII database sends bytes to the client unconverted, so they have to be valid in the client's encoding. */
int
TextEncoding(void)
{
	return GetDatabaseEncoding() == PG_SQL_ASCII ? pg_get_client_encoding() : GetDatabaseEncoding();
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
		while (taken < length && !IS_HIGHBIT_SET(text[taken]))
			taken++;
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
		text += pg_encoding_mblen_bounded(encoding, text);
	}
	return out.data;
}

char *
ImportText(const char *text, int encoding)
{
	int ours = TextEncoding();

	if ((encoding == ours && ours == GetDatabaseEncoding()) || ours == PG_SQL_ASCII)
		return pstrdup(text);
	return ConvertText(text, encoding, ours);
}

/*
 * Text that came from pg_stat_activity can end in the middle of a character. So even text in our own database's
 * encoding is passed to ImportText as SQL_ASCII, in order to have it validated.
 */
const char *
ImportFromDatabase(const char *text, Oid database)
{
	const char *rest = text;
	HeapTuple tuple;
	int encoding = PG_SQL_ASCII;

	while (*rest != '\0' && !IS_HIGHBIT_SET(*rest))
		rest++;
	if (*rest == '\0')
		return text;
	if ((tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(database))) != NULL)
	{
		encoding = ((Form_pg_database) GETSTRUCT(tuple))->encoding;
		ReleaseSysCache(tuple);
	}
	return ImportText(text, encoding == GetDatabaseEncoding() ? PG_SQL_ASCII : encoding);
}
