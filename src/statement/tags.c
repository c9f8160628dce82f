/*
 * tags.c
 *	  Finds the comments at both ends of a statement, and copies the tags in them. See tags.h.
 *
 * A tag is a key and a value, such as controller='cart', by which a framework says what sent the statement. Usually
 * only the comments are parsed, so a long statement costs little more than a short one.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "parser/scansup.h"

#include "statement/lexer.h"
#include "statement/tags.h"

/* The values that have been found, by key. A value's "start" is NULL until then. */
typedef struct FoundTags
{
	const TagKeys *keys;
	StatementText values[MAX_TAG_KEYS];
	bool is_quoted[MAX_TAG_KEYS];
} FoundTags;

static void
NoteTag(FoundTags *found, Tag tag, bool is_quoted)
{
	for (int i = 0; i < found->keys->count; i++)
	{
		if (tag.key.start[0] != found->keys->keys[i][0] || !HasKey(tag, found->keys->keys[i]))
			continue;
		found->values[i] = tag.value;
		found->is_quoted[i] = is_quoted;
	}
}

/* Returns the quote that ends a value which begins at "at", or "end". A backslash protects the next character. */
static const char *
FindClosingQuote(const char *at, const char *end)
{
	while (at < end && *at != '\'')
		at += *at == '\\' && at + 1 < end ? 2 : 1;
	return at;
}

static const char *
FindComma(const char *at, const char *end)
{
	const char *comma = memchr(at, ',', end - at);

	return comma ? comma : end;
}

/* Reads the pairs in a comment's contents. "action: rotate the key" is prose and no tag, because of its space. */
static void
ReadComment(FoundTags *found, const char *at, const char *end)
{
	while (end > at && scanner_isspace(end[-1]))
		end--;
	for (; at < end; at = FindComma(at, end) + 1)
	{
		const char *key;

		while (scanner_isspace(*at))
			at++;
		for (key = at; at < end && *at != '=' && *at != ':' && *at != ',';)
			at++;
		if (end - at > 2 && at[0] == '=' && at[1] == '\'')
		{
			const char *quote = FindClosingQuote(at + 2, end);

			if (quote < end)
				NoteTag(found, (Tag){{key, (int) (at - key)}, {at + 2, (int) (quote - at - 2)}}, true);
			at = quote;
		}
		else if (end - at > 1 && at[0] == ':' && !scanner_isspace(at[1]))
			NoteTag(found, (Tag){{key, (int) (at - key)}, {at + 1, (int) (FindComma(at, end) - at - 1)}}, false);
	}
}

/* Reads the block comments in a text that has only comments, white space and semicolons. */
static void
ReadGap(FoundTags *found, const char *at, const char *end)
{
	while (at < end)
	{
		const char *start = at;

		if (*at != '/')
			at += *at == '-' ? strcspn(at, "\r\n") : 1;
		else if ((at = SkipBlockComment(at)) - start >= 4)
			ReadComment(found, start + 2, at - 2);
	}
}

static const char *
FindEndOfTokens(const char *start, const char *end)
{
	Lexer lexer = StartLexer((StatementText){start, (int) (end - start)}, TEXT_PARSED);

	for (Token token; (token = ReadToken(&lexer)).kind != TOKEN_END;)
		start = token.start + token.length;
	return lexer.is_incomplete ? end : start;
}

/*
 * Reads the block comments with which the text from "start" to "end" ends. It searches backwards from the end of a
 * comment to the nearest slash and star. Those could lie in a string, if comments are nested or the apparent end is
 * part of a "--" comment. So on meeting two dashes or the end of another comment, we lex the whole text forwards
 * instead.
 */
static void
ReadTrailingComments(FoundTags *found, const char *start, const char *end)
{
	for (;;)
	{
		const char *at;

		while (end > start && scanner_isspace(end[-1]))
			end--;
		if (end - start < 4 || end[-1] != '/' || end[-2] != '*')
			return;
		for (at = end - 3; at > start && (at[0] != '/' || at[1] != '*'); at--)
			if ((at[0] == '-' && at[1] == '-') || (at[0] == '*' && at[1] == '/'))
				break;
		if (at[0] != '/' || at == end - 3)
		{
			ReadGap(found, FindEndOfTokens(start, end), end);
			return;
		}
		ReadComment(found, at + 2, end - 2);
		end = at;
	}
}

static int
ValueOfHexDigit(char digit)
{
	digit = (char) pg_ascii_tolower((unsigned char) digit);
	return digit >= '0' && digit <= '9' ? digit - '0' : digit >= 'a' && digit <= 'f' ? digit - 'a' + 10 : -1;
}

/* Returns the byte that an escape such as %20 stands for, or 0 if there is no escape or the byte exceeds "highest". */
static int
DecodePercent(const char *at, const char *end, int highest)
{
	int byte;

	if (end - at < 3 || at[0] != '%' || ValueOfHexDigit(at[1]) < 0 || ValueOfHexDigit(at[2]) < 0)
		return 0;
	byte = 16 * ValueOfHexDigit(at[1]) + ValueOfHexDigit(at[2]);
	return byte <= highest ? byte : 0;
}

/*
 * Writes up to MAX_TAG_VALUE_BYTES of a value, cut between characters, and returns their number. Percent signs are
 * decoded if they stand for a byte up to "highest". Returns -1 if the result would not be valid in the database's
 * encoding.
 */
static int
DecodeValue(char *out, StatementText value, bool is_quoted, int highest)
{
	const char *end = value.start + value.length;
	const char *at = value.start;
	int length = 0;
	int valid;

	for (; at < end && length < MAX_TAG_VALUE_BYTES; length++)
	{
		int byte = is_quoted ? DecodePercent(at, end, highest) : 0;

		at += byte != 0 ? 2 : is_quoted && *at == '\\';
		out[length] = (char) (byte != 0 ? byte : *at);
		out[length] = (char) (out[length] == TAG_END ? '?' : out[length]);
		at++;
	}
	valid = pg_encoding_verifymbstr(GetDatabaseEncoding(), out, length);
	return valid == length || (at < end && valid > length - MAX_MULTIBYTE_CHAR_LEN) ? valid : -1;
}

/*
 * Decodes and writes the tag of one key. sqlcommenter's percent escapes stand for UTF-8. So if the database has another
 * encoding, or the result is invalid, only escapes of ASCII are decoded. A value that is still invalid is left out.
 */
static char *
WriteFoundTag(char *at, const FoundTags *found, int index)
{
	const char *key = found->keys->keys[index];
	char value[MAX_TAG_VALUE_BYTES];
	int length =
		GetDatabaseEncoding() == PG_UTF8 ? DecodeValue(value, found->values[index], found->is_quoted[index], 0xFF) : -1;

	if (length < 0)
		length = DecodeValue(value, found->values[index], found->is_quoted[index], 0x7F);
	return length < 0 ? at : WriteTag(at, (Tag){{key, (int) strlen(key)}, {value, length}});
}

int
WriteTags(char *buffer, const TagKeys *keys, const char *source, int after, int location, int length)
{
	FoundTags found;
	const char *start = SkipToStatement(source + after);
	const char *end = source + location + (length > 0 ? length : (int) strlen(source + location));
	char *at = buffer;

	found.keys = keys;
	for (int i = 0; i < keys->count; i++)
		found.values[i].start = NULL;

	/* If the caller missed the end of the previous statement, "after" is too early. Then start from "location". */
	if (start < source + location)
		start = SkipToStatement(source + (after = location));
	ReadGap(&found, source + after, start);
	ReadTrailingComments(&found, start, end);
	if (*end != '\0' && *SkipToStatement(end) == '\0')
		ReadGap(&found, end, SkipToStatement(end));
	for (int i = 0; i < keys->count; i++)
		if (found.values[i].start)
			at = WriteFoundTag(at, &found, i);
	*at = '\0';
	return (int) (at - buffer);
}

static char *
WritePart(char *at, StatementText part)
{
	memcpy(at, part.start, part.length);
	at[part.length] = TAG_END;
	return at + part.length + 1;
}

char *
WriteTag(char *at, Tag tag)
{
	return WritePart(WritePart(at, tag.key), tag.value);
}

bool
ReadTag(const char **at, Tag *tag)
{
	const char *key_end = strchr(*at, TAG_END);
	const char *value_end = key_end ? strchr(key_end + 1, TAG_END) : NULL;

	if (value_end == NULL)
		return false;
	*tag = (Tag){{*at, (int) (key_end - *at)}, {key_end + 1, (int) (value_end - key_end - 1)}};
	*at = value_end + 1;
	return true;
}
