/*
 * normalize.c
 *	  Removes the constants and comments from a statement's text, and finds the end of a statement without parsing it.
 *
 * Constants and comments may hold secrets. pg_stat_statements replaces the constants whose locations parse analysis
 * has recorded. That keeps comments, and does not work for a statement that failed or for most utility statements. So
 * we split the text into tokens with core's scanner, and build a new text from the tokens:
 *
 *	  ALTER ROLE joe PASSWORD 'secret' -- new      becomes      ALTER ROLE joe PASSWORD $1
 *
 * The text need not be valid SQL. If the scanner fails, or we cannot be sure where a string ends, the rest of the text
 * is replaced by "...". The exported functions are documented in statement.h.
 */
#include "postgres.h"

#include "compat.h"

#include "parser/scanner.h"
#include "parser/scansup.h"
#include "storage/ipc.h"
#include "utils/memutils.h"

#include "statement/normalize.h"

/*
 * The scanner's token codes. scanner.h promises these numbers, but only the grammar's private header names them. The
 * codes from TOKEN_FCONST to TOKEN_XCONST are all constants, and those of keywords are above TOKEN_PARAM.
 */
enum
{
	TOKEN_IDENT = 258,
	TOKEN_FCONST = 260,
	TOKEN_SCONST = 261,
	TOKEN_XCONST = 264,
	TOKEN_ICONST = 266,
	TOKEN_PARAM = 267,
};

/* The queries that check a foreign key begin with this. We keep the 1, because people recognize those queries by it. */
#define EXISTENCE_CHECK "SELECT 1 FROM "

/* FindFirstStatement reads no further than this. */
#define MAX_SEARCHED_BYTES (16 * 1024)

typedef struct Token
{
	int code;
	int start; /* the offset of its first byte in the text */
	int end;   /* the offset just past its last byte */
	core_YYSTYPE value;
} Token;

/* A text and the tokens that were found in it. */
typedef struct Tokens
{
	const char *text;
	Token *all;
	int count;
	bool is_complete; /* the scan reached the end of the text */
} Tokens;

static void AppendNormalized(StringInfo out, const char *text, bool may_be_block);

/*
 * Could this string constant end somewhere else than the scanner thinks? "raw" is the token as it was written. Whether
 * \' ends a string depends on standard_conforming_strings, which may have changed since the text was parsed.
 */
static bool
IsAmbiguous(const Token *token, const char *raw)
{
	return token->code == TOKEN_SCONST && raw[0] == '\'' && strstr(raw, "\\'");
}

/*
 * Scans tokens->text up to its end or its first ambiguous string. If the scanner raises an error, the tokens that were
 * found before the error remain valid.
 */
static void
ListTokens(Tokens *tokens)
{
	core_yy_extra_type extra;
	core_yyscan_t scanner = scanner_init(tokens->text, &extra, &ScanKeywords, ScanKeywordTokens);
	int capacity = 32;

	tokens->all = palloc(capacity * sizeof(Token));
	ScanStandardStrings(&extra);
	for (;;)
	{
		Token *token;

		if (tokens->count == capacity)
			tokens->all = repalloc(tokens->all, (capacity *= 2) * sizeof(Token));
		token = &tokens->all[tokens->count];
		token->code = core_yylex(&token->value, &token->start, scanner);
		tokens->is_complete = token->code == 0;

		/* In scanbuf, its own copy of the text, the scanner has put a zero byte after the current token. */
		if (tokens->is_complete || IsAmbiguous(token, extra.scanbuf + token->start))
			return;
		token->end = token->start + (int) strlen(extra.scanbuf + token->start);
		tokens->count++;
	}
}

/*
 * Calls ListTokens, and discards any error. The scanner's messages quote the text, so its errors and notices must not
 * reach the client. No subtransaction is needed, because the scanner holds nothing but memory.
 *
 * Interrupts are held so that we cannot discard a cancel request by mistake. An error sets InterruptHoldoffCount to 0,
 * so we restore the count by assignment.
 */
static void
ListTokensQuietly(Tokens *tokens)
{
	MemoryContext context = CurrentMemoryContext;
	ErrorContextCallback *callbacks = error_context_stack;
	int client_level = client_min_messages;
	uint32 holdoffs = InterruptHoldoffCount;

	error_context_stack = NULL;
	client_min_messages = ERROR;
	HOLD_INTERRUPTS();
	PG_TRY();
	{
		ListTokens(tokens);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		FlushErrorState();
	}
	PG_END_TRY();
	InterruptHoldoffCount = holdoffs;
	client_min_messages = client_level;
	error_context_stack = callbacks;
}

/*
 * Is the token at "index" this lower-case word, as a keyword, an identifier or a string? "index" may be past the end.
 */
static bool
IsWord(const Tokens *tokens, int index, const char *word)
{
	const Token *token = index < tokens->count ? &tokens->all[index] : NULL;

	if (token && (token->code == TOKEN_IDENT || token->code == TOKEN_SCONST))
		return strcmp(token->value.str, word) == 0;
	return token && token->code > TOKEN_PARAM && token->end - token->start == (int) strlen(word) &&
		pg_strncasecmp(tokens->text + token->start, word, strlen(word)) == 0;
}

/* Is this a plain string constant with a backslash? Its value then depends on standard_conforming_strings. */
static bool
MayHaveEscapes(const char *raw, int length)
{
	return raw[0] == '\'' && memchr(raw, '\\', length);
}

/*
 * If the text is a DO block in PL/pgSQL, returns the string constant that is its body; otherwise NULL. PL/pgSQL has
 * the same tokens as SQL, so such a body can be normalized instead of being replaced as a whole.
 */
static const Token *
FindBlockBody(const Tokens *tokens)
{
	const Token *body = NULL;

	if (!tokens->is_complete || !IsWord(tokens, 0, "do"))
		return NULL;
	for (int i = 1; i < tokens->count; i++)
	{
		if (!IsWord(tokens, i, "language"))
			body = body ? body : &tokens->all[i];
		else if (!IsWord(tokens, ++i, "plpgsql"))
			return NULL;
	}
	return body && body->code == TOKEN_SCONST && !MayHaveEscapes(tokens->text + body->start, body->end - body->start)
		? body
		: NULL;
}

/* Is the token a constant that is to be replaced by $n? */
static bool
IsConstant(const Tokens *tokens, const Token *token)
{
	if (token->end == strlen("SELECT 1") && strncmp(tokens->text, EXISTENCE_CHECK, strlen(EXISTENCE_CHECK)) == 0)
		return false;
	return (token->code >= TOKEN_FCONST && token->code <= TOKEN_XCONST) || token->code == TOKEN_ICONST;
}

/* Appends the text between two tokens. If that holds a comment, appends one space instead. */
static void
AppendGap(StringInfo out, const char *gap, int length)
{
	int blanks = 0;

	while (blanks < length && scanner_isspace(gap[blanks]))
		blanks++;
	appendBinaryStringInfo(out, blanks == length ? gap : " ", blanks == length ? length : 1);
}

/* Returns the highest n of any $n in the text, or 0. The replaced constants are numbered on from there. */
static int64
FindHighestParameter(const Tokens *tokens)
{
	int highest = 0;

	for (const Token *token = tokens->all; token < tokens->all + tokens->count; token++)
		if (token->code == TOKEN_PARAM)
			highest = Max(highest, token->value.ival);
	return highest;
}

/* Appends the tokens, with $n for each constant. "body" is the result of FindBlockBody, or NULL. */
static void
AppendTokens(StringInfo out, const Tokens *tokens, const Token *body)
{
	int64 parameters = FindHighestParameter(tokens);

	for (const Token *token = tokens->all; token < tokens->all + tokens->count; token++)
	{
		if (token > tokens->all)
			AppendGap(out, tokens->text + token[-1].end, token->start - token[-1].end);
		if (body && token == body)
		{
			appendStringInfoString(out, "$$ ");
			AppendNormalized(out, token->value.str, false);
			appendStringInfoString(out, " $$");
		}
		else if (IsConstant(tokens, token))
			appendStringInfo(out, "$" INT64_FORMAT, ++parameters);
		else
			appendBinaryStringInfo(out, tokens->text + token->start, token->end - token->start);
	}
}

/* Appends the normalized form of a text. may_be_block is false within a DO block's body, which ends the recursion. */
static void
AppendNormalized(StringInfo out, const char *text, bool may_be_block)
{
	Tokens *tokens = palloc0(sizeof(Tokens));

	tokens->text = text;
	ListTokensQuietly(tokens);
	AppendTokens(out, tokens, may_be_block ? FindBlockBody(tokens) : NULL);
	if (!tokens->is_complete)
		appendStringInfoString(out, tokens->count > 0 ? " " ELLIPSIS : ELLIPSIS);
}

/* Could we catch an error of the scanner? In a process that is exiting, core turns every ERROR into a FATAL. */
static bool
MayUseScanner(void)
{
	return !ExitOnAnyError && !proc_exit_inprogress;
}

/* Does the work of FindFirstStatement with the scanner, so that semicolons in strings and comments do not count. */
static StatementText
ScanFirstStatement(const char *text, int length)
{
	Tokens *tokens = palloc0(sizeof(Tokens));
	int first = 0;
	int start;

	tokens->text = pnstrdup(text, length);
	ListTokensQuietly(tokens);
	while (first < tokens->count && tokens->all[first].code == ';')
		first++;
	start = first > 0 ? tokens->all[first - 1].end : 0;
	for (int i = first; i < tokens->count; i++)
		if (tokens->all[i].code == ';')
			return (StatementText){text + start, tokens->all[i].start - start};
	return (StatementText){text + start, length - start};
}

StatementText
FindFirstStatement(const char *text)
{
	const char *start = text + strspn(text, "; \t\r\n");
	StatementText found = {start, (int) strnlen(start, MAX_SEARCHED_BYTES)};
	MemoryContext scratch;
	MemoryContext caller;

	/* Most texts have no semicolon before their last byte, and so need no scan. */
	if (found.length == 0 || memchr(start, ';', found.length - 1) == NULL)
		return found;
	if (!MayUseScanner())
		return (StatementText){start, (int) strcspn(start, ";")};
	scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr scan", ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	found = ScanFirstStatement(start, found.length);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return found;
}

char *
NormalizeText(const char *text, int length)
{
	char *copy = pnstrdup(text, length);
	StringInfoData out;

	/* Without the scanner, the text ends before the first character that could begin a constant or a comment. */
	if (!MayUseScanner())
	{
		int safe = (int) strcspn(copy, "'$-/0123456789");

		return safe == length ? copy : psprintf("%.*s" ELLIPSIS, safe, copy);
	}
	initStringInfo(&out);
	AppendNormalized(&out, copy, true);
	return out.data;
}

uint64
WriteNormalized(char *buffer, int size, StatementText text, TextOrigin origin)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr scan", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	char *whole = NormalizeText(text.start, text.length);
	uint64 id = HashStatement((StatementText){whole, (int) strlen(whole)}) | 1;

	if (strlcpy(buffer, whole, size) >= size)
		strlcpy(buffer + size - sizeof(ELLIPSIS), ELLIPSIS, sizeof(ELLIPSIS));
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return id;
}

uint64
HashNormalized(StatementText text)
{
	char buffer[8];

	return WriteNormalized(buffer, sizeof(buffer), text, TEXT_PARSED);
}
