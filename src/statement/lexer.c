/*
 * lexer.c
 *	  Splits SQL text into tokens. The rules are those of core's scan.l, and the functions are documented in lexer.h.
 *
 * Each Skip function takes the first byte of something, and returns the byte after its last. If the text ends first, or
 * we cannot tell where a string ends, it returns NULL, and there are no more tokens.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "statement/lexer.h"

static const struct
{
	const char *word;
	TokenKind kind;
} keywords[] = {{NULL}, {"and", WORD_BEFORE_OPERAND}, {"array", WORD_ARRAY}, {"between", WORD_BEFORE_OPERAND},
	{"by", WORD_BEFORE_OPERAND}, {"case", WORD_CASE}, {"cube", WORD_GROUPING}, {"current", WORD_CURRENT},
	{"declare", WORD_DECLARE}, {"default", WORD_DEFAULT}, {"distinct", WORD_DISTINCT}, {"else", WORD_WHEN_OR_ELSE},
	{"end", WORD_END}, {"execute", WORD_EXECUTE}, {"false", WORD_TRUE_OR_FALSE}, {"for", WORD_BEFORE_OPERAND},
	{"from", WORD_FROM}, {"group", WORD_GROUP_OR_ORDER}, {"grouping", WORD_GROUPING}, {"having", WORD_BEFORE_OPERAND},
	{"ilike", WORD_BEFORE_OPERAND}, {"in", WORD_IN}, {"is", WORD_IS}, {"like", WORD_BEFORE_OPERAND},
	{"limit", WORD_BEFORE_OPERAND}, {"not", WORD_NOT}, {"null", WORD_NULL}, {"offset", WORD_BEFORE_OPERAND},
	{"on", WORD_ON}, {"or", WORD_BEFORE_OPERAND}, {"order", WORD_GROUP_OR_ORDER}, {"return", WORD_BEFORE_OPERAND},
	{"returning", WORD_WHERE_OR_RETURNING}, {"rollup", WORD_GROUPING}, {"select", WORD_SELECT}, {"set", WORD_SET},
	{"then", WORD_BEFORE_OPERAND}, {"to", WORD_BEFORE_OPERAND}, {"true", WORD_TRUE_OR_FALSE}, {"values", WORD_VALUES},
	{"when", WORD_WHEN_OR_ELSE}, {"where", WORD_WHERE_OR_RETURNING}};

/* Keywords of one length and first letter form a chain of indexes into "keywords", which 0 ends. */
uint8 keyword_chains[MAX_KEYWORD_LENGTH + 1][32];
static uint8 next_keyword[lengthof(keywords)];

uint8 byte_classes[256];

static void
SetClass(const char *bytes, ByteClass class)
{
	for (; *bytes != '\0'; bytes++)
		byte_classes[(uint8) *bytes] = class;
}

static pg_noinline void
FillTables(void)
{
	for (int byte = 0; byte < 256; byte++)
		if (byte >= 128 || byte == '_' || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'))
			byte_classes[byte] = BYTE_LETTER;
	SetClass(" \t\n\r\f\v", BYTE_SPACE);
	SetClass("~!@#^&|`?+-*/%<>=", BYTE_OPERATOR);
	SetClass("$", BYTE_DOLLAR);
	SetClass("0123456789", BYTE_DIGIT);

	for (int i = 1; i < lengthof(keywords); i++)
	{
		uint8 *chain = &keyword_chains[strlen(keywords[i].word)][keywords[i].word[0] % 32];

		Assert(strlen(keywords[i].word) <= MAX_KEYWORD_LENGTH);
		next_keyword[i] = *chain;
		*chain = i;
	}
}

/* Do these bytes of a word spell "lower", which has only letters? Unlike pg_strncasecmp, this ignores the locale. */
static inline bool
Spells(const char *word, int length, const char *lower)
{
	for (int i = 0; i < length; i++)
		if ((word[i] | 0x20) != lower[i])
			return false;
	return lower[length] == '\0';
}

TokenKind
FindKeyword(const char *word, int length)
{
	for (int i = keyword_chains[length][(uint8) *word % 32]; i != 0; i = next_keyword[i])
		if (Spells(word, length, keywords[i].word))
			return keywords[i].kind;
	return TOKEN_WORD;
}

bool
IsWord(Token token, const char *word)
{
	return token.kind >= TOKEN_WORD && Spells(token.start, token.length, word);
}

/* Returns the byte at this address, or 0 beyond the end of the text. */
static inline char
ByteAt(const char *at, const char *end)
{
	return (char) (at < end ? *at : '\0');
}

static inline bool
BeginsWith(const char *at, const char *end, const char pair[2])
{
	return end - at >= 2 && at[0] == pair[0] && at[1] == pair[1];
}

const char *
SkipComment(const char *at, const char *end)
{
	int depth = 0;

	if (BeginsWith(at, end, "--"))
	{
		while (at < end && *at != '\n' && *at != '\r')
			at++;
		return at;
	}
	if (!BeginsWith(at, end, "/*"))
		return at;
	while (at < end)
	{
		CHECK_FOR_INTERRUPTS();
		if (BeginsWith(at, end, "/*"))
			depth++, at += 2;
		else if (!BeginsWith(at, end, "*/"))
			at++;
		else if (at += 2, --depth == 0)
			return at;
	}
	return NULL;
}

/* Skips white space and comments. */
static inline const char *
SkipGap(const char *at, const char *end)
{
	while (at != NULL && at < end)
	{
		CHECK_FOR_INTERRUPTS();
		if (ClassOf(*at) == BYTE_SPACE)
			at++;
		else if (BeginsWith(at, end, "--") || BeginsWith(at, end, "/*"))
			at = SkipComment(at, end);
		else
			break;
	}
	return at;
}

/* A string goes on if a line break and another quote follow its closing quote. Returns that other quote, or NULL. */
static const char *
FindContinuation(const char *at, const char *end)
{
	bool has_line_break = false;

	while (at < end && (ClassOf(*at) == BYTE_SPACE || BeginsWith(at, end, "--")))
	{
		CHECK_FOR_INTERRUPTS();
		has_line_break |= *at == '\n' || *at == '\r';
		at = *at == '-' ? SkipComment(at, end) : at + 1;
	}
	return has_line_break && ByteAt(at, end) == '\'' ? at : NULL;
}

/* Skips a string in single quotes. In a bit string, two quotes in a row do not stand for one. */
static const char *
SkipString(const char *quote, const char *end, Backslashes backslashes, bool is_bit_string)
{
	while ((quote = memchr(quote + 1, '\'', end - quote - 1)) != NULL)
	{
		const char *continuation;
		int escapes = 0;

		CHECK_FOR_INTERRUPTS();
		while (backslashes != BACKSLASHES_PLAIN && quote[-1 - escapes] == '\\')
			escapes++;
		if (escapes % 2 == 1 && backslashes == BACKSLASHES_UNKNOWN)
			return NULL;
		if (escapes % 2 == 1)
			continue;
		if (!is_bit_string && ByteAt(quote + 1, end) == '\'')
			quote++;
		else if ((continuation = FindContinuation(quote + 1, end)) != NULL)
			quote = continuation;
		else
			return quote + 1;
	}
	return NULL;
}

/* Can the rest of the text be read to its end, without a TOKEN_STRAY, if backslashes have this meaning? */
static bool
CanReadWith(const Lexer *lexer, Backslashes backslashes)
{
	Lexer trial = *lexer;
	TokenKind kind;

	trial.backslashes = backslashes;
	do
		kind = ReadToken(&trial).kind;
	while (kind != TOKEN_END && kind != TOKEN_STRAY);
	return kind == TOKEN_END && !trial.is_incomplete;
}

/*
 * Skips a string without a prefix. Whether \' ends it depends on standard_conforming_strings, which may have changed
 * since the text was parsed. But if the whole text has parsed, and only one of the two meanings lets us read it to its
 * end, then that is the right one.
 */
static const char *
SkipPlainString(Lexer *lexer, const char *quote)
{
	const char *after = SkipString(quote, lexer->end, lexer->backslashes, false);
	bool may_be_plain;

	if (after != NULL || lexer->backslashes != BACKSLASHES_UNKNOWN || lexer->origin != TEXT_PARSED)
		return after;
	may_be_plain = CanReadWith(lexer, BACKSLASHES_PLAIN);
	if (may_be_plain == CanReadWith(lexer, BACKSLASHES_ESCAPE))
		return NULL;
	lexer->backslashes = may_be_plain ? BACKSLASHES_PLAIN : BACKSLASHES_ESCAPE;
	return SkipString(quote, lexer->end, lexer->backslashes, false);
}

static const char *
SkipQuotedName(const char *quote, const char *end)
{
	while ((quote = memchr(quote + 1, '"', end - quote - 1)) != NULL && ByteAt(++quote, end) == '"')
		CHECK_FOR_INTERRUPTS();
	return quote;
}

static inline const char *
SkipWord(const char *at, const char *end)
{
	while (at < end && ClassOf(*at) >= BYTE_DOLLAR)
		at++;
	return at;
}

/* Skips the letters and digits between the two dollar signs of $tag$. */
static const char *
SkipTag(const char *at, const char *end)
{
	while (at < end && ClassOf(*at) >= BYTE_DIGIT)
		at++;
	return at;
}

/*
 * Skips a dollar-quoted string, whose opening $tag$ has "length" bytes. Each possible closing tag is read only up to
 * the next dollar sign, so the time is linear.
 */
static const char *
SkipDollarString(const char *start, ptrdiff_t length, const char *end)
{
	for (const char *at = start + length; (at = memchr(at, '$', end - at)) != NULL; at++)
	{
		const char *last = SkipTag(at + 1, end);

		CHECK_FOR_INTERRUPTS();
		if (last < end && last + 1 - at == length && memcmp(at, start, length) == 0)
			return last + 1;
	}
	return NULL;
}

static const char *
SkipDigits(const char *at, const char *end)
{
	while (at < end && (ClassOf(*at) == BYTE_DIGIT || (*at == '_' && ClassOf(ByteAt(at + 1, end)) == BYTE_DIGIT)))
		at++;
	return at;
}

/*
 * Skips a number, and any word that touches it, as in 0xFF. A letter before a quote is left for the next token, because
 * PostgreSQL 14 reads 1e'a' as a number and a string.
 */
static const char *
SkipNumber(const char *at, const char *end)
{
	at = SkipDigits(at, end);
	if (ByteAt(at, end) == '.' && ByteAt(at + 1, end) != '.')
		at = SkipDigits(at + 1, end);
	if ((ByteAt(at, end) | 0x20) == 'e' && at + 1 < end)
	{
		const char *exponent = at + 1 + (at[1] == '+' || at[1] == '-');

		if (ClassOf(ByteAt(exponent, end)) == BYTE_DIGIT)
			at = SkipDigits(exponent, end);
	}
	return ClassOf(ByteAt(at, end)) == BYTE_LETTER && ByteAt(at + 1, end) != '\'' ? SkipWord(at, end) : at;
}

/*
 * Skips an operator, which ends where a comment begins. An operator made only of the characters + - * / < > = cannot
 * end in + or -, so a=-1 has two operators. lexer->signs_end saves us from scanning such trailing signs again.
 */
static const char *
SkipOperator(Lexer *lexer, const char *start)
{
	const char *end = lexer->end;
	const char *without_signs = start + 1;
	const char *at = start;
	bool may_end_in_sign = false;

	if (start < lexer->signs_end)
		return start + 1;
	for (; at < end && ClassOf(*at) == BYTE_OPERATOR && !BeginsWith(at, end, "--") && !BeginsWith(at, end, "/*"); at++)
	{
		CHECK_FOR_INTERRUPTS();
		if (*at == '+' || *at == '-')
			continue;
		without_signs = at + 1;
		may_end_in_sign |= *at != '*' && *at != '/' && *at != '<' && *at != '>' && *at != '=';
	}
	if (may_end_in_sign)
		return at;
	lexer->signs_end = at;
	return without_signs;
}

/* Skips a token that begins with a letter. That may be the prefix of a string or of a quoted name. */
static const char *
SkipFromLetter(const char *at, const char *end, TokenKind *kind)
{
	const char *after = SkipWord(at, end);
	char prefix = (char) (after == at + 1 ? *at | 0x20 : '\0');

	*kind = TOKEN_STRING;
	if (prefix == 'e' && ByteAt(after, end) == '\'')
		return SkipString(after, end, BACKSLASHES_ESCAPE, false);
	if ((prefix == 'b' || prefix == 'x') && ByteAt(after, end) == '\'')
		return SkipString(after, end, BACKSLASHES_PLAIN, true);
	if (prefix == 'u' && BeginsWith(after, end, "&'"))
		return SkipString(after + 1, end, BACKSLASHES_PLAIN, false);
	*kind = TOKEN_QUOTED_NAME;
	if (prefix == 'u' && BeginsWith(after, end, "&\""))
		return SkipQuotedName(after + 1, end);
	*kind = ClassifyWord(at, after - at);
	return after;
}

static const char *
SkipFromDollar(const char *at, const char *end, TokenKind *kind)
{
	const char *after = at + 1;

	while (after < end && ClassOf(*after) == BYTE_DIGIT)
		after++;
	*kind = TOKEN_PARAMETER;
	if (after > at + 1)
		return after;
	after = SkipTag(after, end);
	*kind = TOKEN_STRING;
	if (after == end)
		return NULL;
	if (*after == '$')
		return SkipDollarString(at, after + 1 - at, end);
	*kind = TOKEN_STRAY;
	return at + 1;
}

static inline const char *
SkipToken(Lexer *lexer, const char *at, TokenKind *kind)
{
	const char *end = lexer->end;
	char second = ByteAt(at + 1, end);

	if (ClassOf(*at) == BYTE_LETTER)
		return SkipFromLetter(at, end, kind);
	if (ClassOf(*at) == BYTE_OPERATOR)
		return *kind = TOKEN_OPERATOR, SkipOperator(lexer, at);
	if (ClassOf(*at) == BYTE_DIGIT || (*at == '.' && ClassOf(second) == BYTE_DIGIT))
		return *kind = TOKEN_NUMBER, SkipNumber(at, end);
	switch (*at)
	{
		case '$':
			return SkipFromDollar(at, end, kind);
		case '\'':
			return *kind = TOKEN_STRING, SkipPlainString(lexer, at);
		case '"':
			return *kind = TOKEN_QUOTED_NAME, SkipQuotedName(at, end);
		case ':':
			return *kind = second == ':' ? TOKEN_CAST : TOKEN_OPERATOR, at + 1 + (second == ':' || second == '=');
		case '.':
			return *kind = second == '.' ? TOKEN_OPERATOR : TOKEN_DOT, at + 1 + (second == '.');
		case ',':
			return *kind = TOKEN_COMMA, at + 1;
		case ';':
			return *kind = TOKEN_SEMICOLON, at + 1;
		case '(':
		case '[':
			return *kind = TOKEN_OPEN, at + 1;
		case ')':
		case ']':
			return *kind = TOKEN_CLOSE, at + 1;
		default:
			return *kind = TOKEN_STRAY, at + 1;
	}
}

static pg_noinline Token
ReadAnyToken(Lexer *lexer)
{
	const char *start = SkipGap(lexer->next, lexer->end);
	TokenKind kind = TOKEN_END;
	const char *after = start != NULL && start < lexer->end ? SkipToken(lexer, start, &kind) : start;

	if (after == NULL)
	{
		lexer->is_incomplete = true;
		lexer->next = lexer->end;
		return (Token){lexer->end, 0, TOKEN_END};
	}
	lexer->next = after;
	return (Token){start, (int) (after - start), kind};
}

/* Commas and parentheses are common, so they are read here, without the cost of calling ReadAnyToken. */
Token
ReadToken(Lexer *lexer)
{
	const char *at = lexer->next;
	TokenKind kind;

	CHECK_FOR_INTERRUPTS();
	if (lexer->end - at < 2)
		return ReadAnyToken(lexer);
	at += *at == ' ';
	if (*at == ',')
		kind = TOKEN_COMMA;
	else if (*at == '(')
		kind = TOKEN_OPEN;
	else if (*at == ')')
		kind = TOKEN_CLOSE;
	else
	{
		lexer->next = at;
		return ReadAnyToken(lexer);
	}
	lexer->next = at + 1;
	return (Token){at, 1, kind};
}

Token
PeekToken(const Lexer *lexer)
{
	Lexer ahead = *lexer;

	return ReadToken(&ahead);
}

/*
 * Could the author of the text have meant this byte to begin a quote? Besides those of SQL, we count the backticks of
 * other systems, and the curly quotes of word processors in UTF-8.
 */
static bool
IsQuote(const char *at, const char *end)
{
	if (*at == '$')
		return ClassOf(ByteAt(at + 1, end)) != BYTE_DIGIT;
	return *at == '\'' || *at == '"' || *at == '`' ||
		(BeginsWith(at, end, "\xE2\x80") && ((uint8) ByteAt(at + 2, end) & 0xF8) == 0x98);
}

/* Makes the tokens end before the first quote, and before a word that touches it, which may be the string's prefix. */
static void
EndAtFirstQuote(Lexer *lexer)
{
	const char *at = lexer->next;

	for (; at < lexer->end && !IsQuote(at, lexer->end); at++)
		CHECK_FOR_INTERRUPTS();
	if (at == lexer->end)
		return;
	while (at > lexer->next && (ClassOf(at[-1]) >= BYTE_DOLLAR || at[-1] == '&'))
		at--;
	lexer->end = at;
	lexer->is_incomplete = true;
}

Lexer
StartLexer(StatementText text, TextOrigin origin)
{
	Lexer lexer = {text.start, text.start + text.length, text.start, origin, BACKSLASHES_UNKNOWN, false};

	if (unlikely(ClassOf(' ') != BYTE_SPACE))
		FillTables();
	if (origin == TEXT_UNPARSED)
		EndAtFirstQuote(&lexer);
	return lexer;
}

/*
 * Does this token contain a quote although it is no TOKEN_STRING? Its author may have meant it as a string, as "..." is
 * in other languages.
 */
static bool
HasOtherQuote(Token token)
{
	for (int i = 0; i < token.length && token.kind != TOKEN_STRING; i++)
		if (token.start[i] != '$' && IsQuote(token.start + i, token.start + token.length))
			return true;
	return false;
}

bool
HasSoundQuotes(StatementText text)
{
	Lexer lexer = StartLexer(text, TEXT_CUT);
	Token token;

	while ((token = ReadToken(&lexer)).kind != TOKEN_END && token.kind != TOKEN_STRAY)
		if (HasOtherQuote(token) ||
			(token.kind == TOKEN_STRING &&
				(ClassOf(ByteAt(lexer.next, lexer.end)) >= BYTE_DOLLAR ||
					(token.start > text.start && ClassOf(token.start[-1]) >= BYTE_DOLLAR))))
			return false;
	return token.kind == TOKEN_END && !lexer.is_incomplete;
}
