/*
 * normalizer.c
 *	  Lets tests call the lexer and the normalizer on any bytes, and core's scanner on the same.
 *
 * The library's own symbols are hidden, so this module has a copy of their code. Each text is placed just before a page
 * that cannot be read, and each buffer too, so that going a byte too far crashes the test.
 */
#include "postgres.h"

#include <sys/mman.h>
#include <unistd.h>

#include "compat.h"

#include "miscadmin.h"
#include "parser/scanner.h"
#include "utils/builtins.h"

/* A step is a check for interrupts, which comes at least once for each token read, or a byte that memchr reads. */
static int64 steps;

/* If this is positive, a cancel arrives after so many more checks. */
static int checks_before_cancel;

static void
CheckAndCount(void)
{
	steps++;
	if (checks_before_cancel > 0 && --checks_before_cancel == 0)
		InterruptPending = QueryCancelPending = true;
	CHECK_FOR_INTERRUPTS();
}

static void *
CountingMemchr(const void *bytes, int byte, size_t length)
{
	const char *found = memchr(bytes, byte, length);

	steps += found ? found - (const char *) bytes + 1 : (int64) length;
	return (void *) found;
}

#undef CHECK_FOR_INTERRUPTS
#define CHECK_FOR_INTERRUPTS() CheckAndCount()
#undef memchr
#define memchr CountingMemchr

/* NOLINTBEGIN(bugprone-suspicious-include) */
#include "statement/excerpt.c"
#include "statement/lexer.c"
#include "statement/normalize.c"
/* NOLINTEND(bugprone-suspicious-include) */

PG_MODULE_MAGIC;

SQL_FUNCTION(normalizer_write);
SQL_FUNCTION(normalizer_hash);
SQL_FUNCTION(normalizer_first);
SQL_FUNCTION(normalizer_steps);
SQL_FUNCTION(normalizer_cancel);
SQL_FUNCTION(normalizer_tokens);
SQL_FUNCTION(normalizer_core_tokens);

#define FENCED_BYTES (16 * 1024 * 1024)

/* Returns room for so many bytes at the end of one of two areas. */
static char *
Fenced(int area, int size)
{
	static char *areas[2];

	if (areas[area] == NULL)
	{
		size_t page = sysconf(_SC_PAGESIZE);
		char *mapped = mmap(NULL, FENCED_BYTES + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (mapped == MAP_FAILED || mprotect(mapped + FENCED_BYTES, page, PROT_NONE) != 0)
			elog(ERROR, "could not map memory: %m");
		areas[area] = mapped;
	}
	if (size > FENCED_BYTES)
		elog(ERROR, "the text is too long for this test");
	return areas[area] + FENCED_BYTES - size;
}

static StatementText
GetText(FunctionCallInfo fcinfo)
{
	const bytea *bytes = PG_GETARG_BYTEA_PP(0);
	int length = VARSIZE_ANY_EXHDR(bytes);

	return (StatementText){memcpy(Fenced(0, length), VARDATA_ANY(bytes), length), length};
}

/* Takes a text, its origin and the buffer's size. Returns the id, a space and the normalized text. */
Datum
normalizer_write(PG_FUNCTION_ARGS)
{
	char *buffer = Fenced(1, PG_GETARG_INT32(2));
	uint64 id = WriteNormalized(buffer, PG_GETARG_INT32(2), GetText(fcinfo), PG_GETARG_INT32(1));

	PG_RETURN_TEXT_P(cstring_to_text(psprintf(INT64_FORMAT " %s", (int64) id, buffer)));
}

Datum
normalizer_hash(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(HashNormalized(GetText(fcinfo)));
}

Datum
normalizer_first(PG_FUNCTION_ARGS)
{
	StatementText first = FindFirstStatement(text_to_cstring(PG_GETARG_TEXT_PP(0)));

	PG_RETURN_TEXT_P(cstring_to_text_with_len(first.start, first.length));
}

/* Hashes a text, and is cancelled at the given check for interrupts if there are so many. */
Datum
normalizer_cancel(PG_FUNCTION_ARGS)
{
	checks_before_cancel = PG_GETARG_INT32(1);
	HashNormalized(GetText(fcinfo));
	checks_before_cancel = 0;
	PG_RETURN_VOID();
}

/* Returns the steps since the last call. */
Datum
normalizer_steps(PG_FUNCTION_ARGS)
{
	int64 counted = steps;

	steps = 0;
	PG_RETURN_INT64(counted);
}

/* Returns each token's start and end, and "v" for a value. Takes a text and whether strings are standard. */
Datum
normalizer_tokens(PG_FUNCTION_ARGS)
{
	StatementText text = GetText(fcinfo);
	Lexer lexer = StartLexer(text, TEXT_PARSED);
	StringInfo out = makeStringInfo();
	Token token;

	lexer.backslashes = PG_GETARG_BOOL(1) ? BACKSLASHES_PLAIN : BACKSLASHES_ESCAPE;
	while ((token = ReadToken(&lexer)).kind != TOKEN_END)
		appendStringInfo(out, "%d-%d%s ", (int) (token.start - text.start), (int) (lexer.next - text.start),
			token.kind == TOKEN_NUMBER || token.kind == TOKEN_STRING || token.kind == TOKEN_PARAMETER ? "v" : "");
	PG_RETURN_TEXT_P(cstring_to_text(out->data));
}

/* The same by core's scanner, under the session's settings. scanner.h promises the numbers of the tokens. */
Datum
normalizer_core_tokens(PG_FUNCTION_ARGS)
{
	core_yy_extra_type extra;
	core_yyscan_t scanner =
		scanner_init(text_to_cstring(PG_GETARG_TEXT_PP(0)), &extra, &ScanKeywords, ScanKeywordTokens);
	StringInfo out = makeStringInfo();
	core_YYSTYPE value;
	int start;
	int code;

	/* In its own copy of the text, the scanner puts a zero byte after the current token. */
	while ((code = core_yylex(&value, &start, scanner)) != 0)
		appendStringInfo(out, "%d-%d%s ", start, start + (int) strlen(extra.scanbuf + start),
			code >= 260 && code <= 267 && code != 265 ? "v" : "");
	PG_RETURN_TEXT_P(cstring_to_text(out->data));
}
