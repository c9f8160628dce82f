/*
 * normalize.h
 *	  A statement's text without its constants and comments, any of which may be a secret, and the id of that text.
 *
 * That id, the "statementid", is a hash of the normalized text. A statement in an application's code has one id,
 * whatever values, list lengths and cursor names a driver fills in. Ids are the same on every server. They are saved in
 * the history's file, so they must not change between releases.
 *
 * All functions take time linear in the text, and can be cancelled. Except for NormalizeText, they allocate nothing
 * and raise no other error, so they also work while a transaction aborts or a process exits.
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

/* Returns the statementid of a text that has parsed, which is never 0. */
extern uint64 HashNormalized(StatementText text);

/*
 * Writes the normalized text and a zero byte to "buffer", and returns its statementid. A text that does not fit loses
 * its middle, but keeps what follows its FROM. The name of a cursor, a savepoint or a prepared statement becomes "?".
 */
extern uint64 WriteNormalized(char *buffer, int size, StatementText text, TextOrigin origin);

/*
 * Returns the normalized form of a text that has parsed, in the current memory context and of at most MAX_LABEL_BYTES.
 * It keeps the names of cursors, savepoints and prepared statements, because it is for the profile of one execution.
 */
extern char *NormalizeText(const char *text, int length);

/* Returns the first statement in the text, for when the parser has not yet told us where that ends. */
extern StatementText FindFirstStatement(const char *text);

#endif
