/*
 * lexer.h
 *	  Splits SQL text into tokens, at the same places as core's scanner.
 *
 * Core's scanner copies the text, allocates for each name, and raises errors that quote the text. So it is slow for
 * use on every statement, and unusable while a transaction aborts or a process exits. This lexer only finds where
 * tokens begin and end. It allocates nothing, raises no error but for a cancel, and takes time linear in the text. It
 * needs no encoding, because in every server encoding a byte below 128 is an ASCII character.
 *
 * A Lexer can be copied, in order to look ahead. Only white space and comments lie between two tokens, so a caller that
 * wants the comments can walk such a gap with SkipComment.
 */
#ifndef TSC_STATEMENT_LEXER_H
#define TSC_STATEMENT_LEXER_H

#include "statement/normalize.h"

typedef enum TokenKind
{
	TOKEN_END,	 /* no more can be read; see Lexer.is_incomplete */
	TOKEN_STRAY, /* a byte that SQL has no use for, such as a backslash */
	TOKEN_NUMBER,
	TOKEN_STRING, /* of any kind, with its prefix and its continuations on later lines */
	TOKEN_PARAMETER,
	TOKEN_OPERATOR,
	TOKEN_CAST,
	TOKEN_DOT,
	TOKEN_COMMA,
	TOKEN_SEMICOLON,
	TOKEN_OPEN, /* a parenthesis or a square bracket */
	TOKEN_CLOSE,
	TOKEN_QUOTED_NAME,
	TOKEN_WORD, /* a name, or a keyword that is not listed below */

	/* The keywords that matter to normalize.c. */
	WORD_ARRAY,
	WORD_CURRENT,
	WORD_DECLARE,
	WORD_END,
	WORD_EXECUTE,
	WORD_GROUP_OR_ORDER,
	WORD_GROUPING, /* or ROLLUP or CUBE */
	WORD_IN,
	WORD_IS,
	WORD_NULL,
	WORD_SET,
	WORD_TRUE_OR_FALSE,
	WORD_VALUES,

	/* An operand can follow each keyword from here on. */
	WORD_BEFORE_OPERAND,
	WORD_CASE,
	WORD_DEFAULT,
	WORD_DISTINCT,
	WORD_FROM,
	WORD_NOT,
	WORD_ON,
	WORD_SELECT,
	WORD_WHEN_OR_ELSE,
	WORD_WHERE_OR_RETURNING,
} TokenKind;

typedef struct Token
{
	const char *start;
	int length;
	TokenKind kind;
} Token;

/*
 * What a backslash means in a string without a prefix. That depends on standard_conforming_strings when the text was
 * parsed.
 */
typedef enum Backslashes
{
	BACKSLASHES_UNKNOWN,
	BACKSLASHES_PLAIN,
	BACKSLASHES_ESCAPE
} Backslashes;

typedef struct Lexer
{
	const char *next;
	const char *end;
	const char *signs_end; /* each byte from "next" to here is known to be a + or - that stands alone */
	TextOrigin origin;
	Backslashes backslashes;
	bool is_incomplete; /* TOKEN_END comes early, because the rest of the text could be part of a constant */
} Lexer;

/*
 * Returns a lexer at the start of the text. With TEXT_UNPARSED the quotes may not pair up, so the tokens end before the
 * first quote of any kind, even one in a comment.
 */
extern Lexer StartLexer(StatementText text, TextOrigin origin);

/* Returns the next token. PeekToken leaves it to be read again. */
extern Token ReadToken(Lexer *lexer);
extern Token PeekToken(const Lexer *lexer);

/* Returns the end of the comment that begins at "at", "at" itself if none does, or NULL if it is not closed. */
extern const char *SkipComment(const char *at, const char *end);

/*
 * Can the quotes of a text that has not been parsed be trusted to pair up? They can if each string and comment ends, no
 * string touches a word, and no token is a TOKEN_STRAY or has another kind of quote, as a quoted name does. A stray
 * apostrophe nearly always breaks one of these rules.
 */
extern bool HasSoundQuotes(StatementText text);

/* Is the token this word, in any case and without quotes? "word" is in lower case. */
extern bool IsWord(Token token, const char *word);

static inline bool
IsName(Token token)
{
	return token.kind >= TOKEN_QUOTED_NAME;
}

/*
 * The lexer's tables, which token_hash.h also uses. The first StartLexer fills them.
 */

/* What a byte can be. The order matters: the bytes from BYTE_DOLLAR on continue a word. */
typedef enum ByteClass
{
	BYTE_OTHER,
	BYTE_SPACE,
	BYTE_OPERATOR,
	BYTE_DOLLAR,
	BYTE_DIGIT,
	BYTE_LETTER /* also an underscore, and any byte that is not ASCII */
} ByteClass;

#define MAX_KEYWORD_LENGTH 9

/* A word can be a keyword only if keyword_chains[its length][its first byte % 32] is not 0. */
extern uint8 keyword_chains[MAX_KEYWORD_LENGTH + 1][32] __attribute__((visibility("hidden")));
extern uint8 byte_classes[256] __attribute__((visibility("hidden")));

extern TokenKind FindKeyword(const char *word, int length);

static inline ByteClass
ClassOf(char byte)
{
	return byte_classes[(uint8) byte];
}

static pg_attribute_always_inline TokenKind
ClassifyWord(const char *word, size_t length)
{
	if (length > MAX_KEYWORD_LENGTH || keyword_chains[length][(uint8) *word % 32] == 0)
		return TOKEN_WORD;
	return FindKeyword(word, (int) length);
}

#endif
