/*
 * source.c
 *	  Finds statements in source texts, at a cost that does not grow with what comes before them.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "parser/scansup.h"
#include "utils/timestamp.h"

#include "profile/source.h"

/* A Parse message that takes less is not worth remembering. */
#define SLOW_PARSE_US 200

/* A statement is labelled for planning and again for starting, and others may be planned in between. */
#define RECENT_LABELS 4

static Label *recent[RECENT_LABELS];

/* The start of the last message whose time before our first hook has been counted. */
static TimestampTz counted_message;

/* The statement that was parsed last, and the last of those that a client sent. Sources are only to compare with. */
static struct
{
	const char *source;
	int location;
	int length;
	TimestampTz message;
} parsed, parsed_for_client;

static struct
{
	TimestampTz message;
	TimestampTz transaction;
	char source[COMPARED_BYTES + 1];
	int64 us;
} slow_parse;

/* The parser's own locations fit their text. Other modules may pass a text that they do not. */
static bool
FitsSource(const char *source, int location)
{
	return source == debug_query_string || (source == parsed.source && location == parsed.location) ||
		strnlen(source, location) == location;
}

/*
 * Takes a statement's location and length as core has them. A rule's action and a
 * worker's plan have none, and get no text rather than that of other statements,
 * which may hold a password.
 */
StatementText
CutStatement(const char *source, int location, int length)
{
	StatementText text = {source ? source : "", 0};
	bool is_located;

	if (location < 0 && source == parsed_for_client.source &&
		parsed_for_client.message == GetCurrentStatementStartTimestamp())
	{
		location = parsed_for_client.location;
		length = parsed_for_client.length;
	}
	is_located = source && location >= 0 && FitsSource(source, location);
	text.start += is_located ? location : 0;
	text.length = (int) (is_located && length > 0 ? strnlen(text.start, length) : strlen(text.start));

	while (text.length > 0 && scanner_isspace(text.start[0]))
		text.start++, text.length--;
	while (text.length > 0 && (scanner_isspace(text.start[text.length - 1]) || text.start[text.length - 1] == ';'))
		text.length--;
	if (!is_located && memchr(text.start, ';', text.length))
		text.length = 0;
	return text;
}

Label *
LabelStatement(StatementText text)
{
	static unsigned int oldest;
	Label *label;

	if (text.length == 0)
		return &no_text_label;
	for (int i = 0; i < RECENT_LABELS; i++)
		if (recent[i] && recent[i]->length == text.length && memcmp(recent[i]->text, text.start, text.length) == 0)
			return recent[i];

	label = MakeLabel(NULL, text.start, text.length);
	label->key = hash_bytes_extended((const unsigned char *) text.start, text.length, 0);
	ReleaseLabel(recent[oldest]);
	recent[oldest] = RetainLabel(label);
	oldest = (oldest + 1) % RECENT_LABELS;
	return label;
}

void
ForgetRecentLabels(void)
{
	for (int i = 0; i < RECENT_LABELS; i++)
	{
		ReleaseLabel(recent[i]);
		recent[i] = NULL;
	}
}

/* Over the extended protocol, parsing and its lock waits are a message of their own, which may reach no other hook. */
void
NoteParsed(const char *source, const Query *query, bool is_for_client)
{
	TimestampTz message = GetCurrentStatementStartTimestamp();
	int64 us;

	parsed.source = source;
	parsed.location = query->stmt_location;
	parsed.length = query->stmt_len;
	parsed.message = message;
	if (!is_for_client)
		return;
	parsed_for_client = parsed;
	if (message == counted_message || message == slow_parse.message ||
		(us = GetCurrentTimestamp() - message) < SLOW_PARSE_US)
		return;
	slow_parse.message = message;
	slow_parse.transaction = GetCurrentTransactionStartTimestamp();
	slow_parse.us = us;
	strncpy(slow_parse.source, source, COMPARED_BYTES);
}

/*
 * Returns the microseconds that a client's statement took before this hook, and
 * that are not yet counted. Only the first of a message has any. A semicolon in a
 * leading comment makes it seem a later one, which loses a row but shows no wrong one.
 */
int64
TakeTimeBeforeHook(const char *source, int location, TimestampTz now)
{
	TimestampTz message = GetCurrentStatementStartTimestamp();
	int64 us = 0;

	if (message == counted_message)
		return 0;
	counted_message = message;
	if (location < 0 && source == parsed_for_client.source)
		location = parsed_for_client.location;
	if (source == NULL || (location > 0 && memchr(source, ';', strnlen(source, location))))
		return 0;

	if (unlikely(slow_parse.us > 0) && slow_parse.message != message &&
		slow_parse.transaction == GetCurrentTransactionStartTimestamp() &&
		IsSameSource(slow_parse.source, debug_query_string))
		us = slow_parse.us;
	slow_parse.us = 0;
	return us + Max(now - message, 0);
}
