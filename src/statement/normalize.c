/*
 * normalize.c
 *	  Rebuilds a text from the tokens of core's scanner.
 */
#include "postgres.h"

#include "compat.h"

#include "parser/scanner.h"
#include "parser/scansup.h"
#include "storage/ipc.h"
#include "utils/memutils.h"

#include "statement/statement.h"

/* scanner.h promises these numbers, but only the grammar's private header names them. */
enum
{
	TOKEN_IDENT = 258,
	TOKEN_FCONST = 260,
	TOKEN_SCONST = 261,
	TOKEN_XCONST = 264,
	TOKEN_ICONST = 266,
	TOKEN_PARAM = 267,
};

/* A foreign key's queries begin so, and are known by it. */
#define EXISTENCE_CHECK "SELECT 1 FROM "

/* FindFirstStatement reads no further than this. */
#define MAX_SEARCHED_BYTES (16 * 1024)

typedef struct Token
{
	int code;
	int start;
	int end;
	core_YYSTYPE value;
} Token;

typedef struct Tokens
{
	const char *text;
	Token *all;
	int count;
	bool is_whole;
} Tokens;

static void AppendNormalized(StringInfo out, const char *text, bool may_be_block);

/* Where a string with \' ends depends on a setting, which may have changed since the text was parsed. */
static bool
IsAmbiguous(const Token *token, const char *spelling)
{
	return token->code == TOKEN_SCONST && spelling[0] == '\'' && strstr(spelling, "\\'");
}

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
		tokens->is_whole = token->code == 0;

		/* The scanner ends each token with a zero byte in its own copy. */
		if (tokens->is_whole || IsAmbiguous(token, extra.scanbuf + token->start))
			return;
		token->end = token->start + (int) strlen(extra.scanbuf + token->start);
		tokens->count++;
	}
}

/* The scanner's errors quote the text, and it has nothing but memory to clean up. So they are dropped. */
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

static bool
IsWord(const Tokens *tokens, int index, const char *word)
{
	const Token *token = index < tokens->count ? &tokens->all[index] : NULL;

	if (token && (token->code == TOKEN_IDENT || token->code == TOKEN_SCONST))
		return strcmp(token->value.str, word) == 0;
	return token && token->code > TOKEN_PARAM && token->end - token->start == (int) strlen(word) &&
		pg_strncasecmp(tokens->text + token->start, word, strlen(word)) == 0;
}

static bool
MayHaveEscapes(const char *spelling, int length)
{
	return spelling[0] == '\'' && memchr(spelling, '\\', length);
}

/* Returns the body of a DO block in PL/pgSQL, whose tokens are those of SQL; or NULL. */
static const Token *
FindBlockBody(const Tokens *tokens)
{
	const Token *body = NULL;

	if (!tokens->is_whole || !IsWord(tokens, 0, "do"))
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

static bool
IsConstant(const Tokens *tokens, const Token *token)
{
	if (token->end == strlen("SELECT 1") && strncmp(tokens->text, EXISTENCE_CHECK, strlen(EXISTENCE_CHECK)) == 0)
		return false;
	return (token->code >= TOKEN_FCONST && token->code <= TOKEN_XCONST) || token->code == TOKEN_ICONST;
}

/* What lies between two tokens is kept unless it holds a comment. */
static void
AppendGap(StringInfo out, const char *gap, int length)
{
	int blanks = 0;

	while (blanks < length && scanner_isspace(gap[blanks]))
		blanks++;
	appendBinaryStringInfo(out, blanks == length ? gap : " ", blanks == length ? length : 1);
}

static int64
FindHighestParameter(const Tokens *tokens)
{
	int highest = 0;

	for (const Token *token = tokens->all; token < tokens->all + tokens->count; token++)
		if (token->code == TOKEN_PARAM)
			highest = Max(highest, token->value.ival);
	return highest;
}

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

static void
AppendNormalized(StringInfo out, const char *text, bool may_be_block)
{
	Tokens *tokens = palloc0(sizeof(Tokens));

	tokens->text = text;
	ListTokensQuietly(tokens);
	AppendTokens(out, tokens, may_be_block ? FindBlockBody(tokens) : NULL);
	if (!tokens->is_whole)
		appendStringInfoString(out, tokens->count > 0 ? " " ELLIPSIS : ELLIPSIS);
}

/* In a process that is exiting, an error of the scanner cannot be caught. */
static bool
MayUseScanner(void)
{
	return !ExitOnAnyError && !proc_exit_inprogress;
}

/* Goes by semicolons that are tokens, and so not by those in strings and comments. */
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

	if (found.length == 0 || memchr(start, ';', found.length - 1) == NULL || !MayUseScanner())
		return found;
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
