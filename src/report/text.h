/*
 * text.h
 *	  Making names and statements safe to show.
 */
#ifndef TSC_TEXT_H
#define TSC_TEXT_H

#include "lib/stringinfo.h"

#include "profile/record.h"

/* Appends text as one line without control characters. A cut ends in an ellipsis, within both limits. */
extern void AppendOneLine(StringInfo out, const char *text, int max_columns, int max_bytes);

/* Likewise, but cuts in the middle where that saves a table's name. */
extern void AppendLabel(StringInfo out, const char *label, RowKind kind, int max_columns, int max_bytes);

/* The columns that a line takes on a terminal. */
extern int CharacterLength(const char *character);
extern int TextWidth(const char *text, int length);

/* What the wanted encoding lacks becomes a question mark. */
extern char *ConvertText(const char *text, int encoding, int wanted);

/* Likewise, from another database to this one. */
extern char *ImportText(const char *text, int encoding);

/* Returns "Type:Event", as in pg_stat_activity. */
extern char *WaitName(uint32 event);

/* Returns an event that stands for a name in this process. */
extern uint32 InternWaitName(const char *name);

extern const char *BlockerName(int32 blocker);

#endif
