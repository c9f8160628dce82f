/*
 * statement.h
 *	  A row's text. It is shared, so that a statement that runs again copies and looks up nothing.
 */
#ifndef TSC_STATEMENT_H
#define TSC_STATEMENT_H

#include "nodes/parsenodes.h"

static inline uint64
MixKey(uint64 key, uint64 value)
{
	key = (key ^ value) * UINT64CONST(0x9E3779B97F4A7C15);
	return key ^ (key >> 29);
}

/* A longer statement's text is cut. */
#define MAX_LABEL_BYTES (1024 * 1024)

#define ELLIPSIS "..."
#define ELLIPSIS_LENGTH 3

typedef struct Label
{
	const char *text;
	int32 length;
	int32 references;
	uint64 key; /* a statement's is the hash of its whole text */
} Label;

/* The labels of rows outside any plan. Their keys are the same in every process. */
extern Label parsing_label, planning_label, start_up_label, jit_label, sending_label, storing_label, overflow_label,
	no_text_label, commit_label, commit_text_label, prepare_text_label, untracked_label;

/* Returns a label that nothing refers to yet. Without a context, it lasts until its last holder lets go. */
extern Label *MakeLabel(MemoryContext context, const char *text, int length);

/* For a reader, whose memory goes all at once. */
static inline Label *
MakeTemporaryLabel(const char *text)
{
	return MakeLabel(CurrentMemoryContext, text, (int) strlen(text));
}

static inline Label *
RetainLabel(Label *label)
{
	if (label)
		label->references++;
	return label;
}

static inline void
ReleaseLabel(Label *label)
{
	if (label && --label->references == 0)
		pfree(label);
}

/*
 * A statement's own text, out of a source text that may hold several.
 */

/* Texts that begin with the same so many bytes are taken for copies, so that comparing takes constant time. */
#define COMPARED_BYTES 128

typedef struct StatementText
{
	const char *start;
	int length;
} StatementText;

extern void NoteParsed(const char *source, const Query *query, bool is_for_client);
extern StatementText CutStatement(const char *source, int location, int length);
extern bool IsFirstStatement(const char *source, int location);
extern bool IsLastStatement(const char *source, int location, int length);

/* Returns the key that LabelStatement gives a text. */
extern uint64 HashStatement(StatementText text);

/* A label lasts until the next call, unless it is retained. The second has no constants. */
extern Label *LabelStatement(StatementText text);
extern Label *LabelNormalized(StatementText text);
extern void ForgetRecentLabels(void);

static inline bool
IsSameSource(const char *a, const char *b)
{
	return a && b && (a == b || strncmp(a, b, COMPARED_BYTES) == 0);
}

/*
 * A statement's text without its constants and comments, any of which may be a secret.
 */

/*
 * Returns the text with $n for each constant. What cannot be read safely is left out,
 * with all that follows. Takes any bytes, reads no catalog, and sends no message.
 */
extern char *NormalizeText(const char *text, int length);

/* What the wanted encoding lacks becomes a question mark. */
extern char *ConvertText(const char *text, int encoding, int wanted);
/* Likewise, from another database to this one. */
extern char *ImportText(const char *text, int encoding);
extern int TextEncoding(void);

#endif
