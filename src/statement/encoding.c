/*
 * encoding.c
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"

#include "statement/statement.h"

/* SQL_ASCII passes bytes through, which then have to make sense to the client. */
int
TextEncoding(void)
{
	return GetDatabaseEncoding() == PG_SQL_ASCII ? pg_get_client_encoding() : GetDatabaseEncoding();
}

/* Appends as much as can be had in the wanted encoding, and returns how many bytes that took. */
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
