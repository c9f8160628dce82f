/*
 * normalize.h
 *	  A statement's text without its constants and comments, any of which may be a secret, and the id of that text.
 */
#ifndef TSC_STATEMENT_NORMALIZE_H
#define TSC_STATEMENT_NORMALIZE_H

#include "statement/statement.h"

/* What is known of a text. */
typedef enum TextOrigin
{
	TEXT_PARSED,  /* the parser has accepted it */
	TEXT_CUT,	  /* the beginning, cut at any byte, of a text that the parser has accepted */
	TEXT_UNPARSED /* it may not be SQL at all, and may be cut */
} TextOrigin;

/* Returns the statementid of a text that has parsed, which is never 0. Allocates nothing, and can be cancelled. */
extern uint64 HashNormalized(StatementText text);

/*
 * Writes the normalized text and a zero byte to "buffer", and returns its statementid. A text that does not fit loses
 * its middle. Allocates nothing, and raises no error but for a cancel.
 */
extern uint64 WriteNormalized(char *buffer, int size, StatementText text, TextOrigin origin);

/* Returns the whole normalized text, in the current memory context. */
extern char *NormalizeText(const char *text, int length);

/* Returns the first statement in the text, for when the parser has not yet told us where that ends. */
extern StatementText FindFirstStatement(const char *text);

#endif
