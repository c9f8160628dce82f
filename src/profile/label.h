/*
 * label.h
 *	  A row's text. It is shared, so that a statement that runs again copies and looks up nothing.
 */
#ifndef TSC_LABEL_H
#define TSC_LABEL_H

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
MakePassingLabel(const char *text)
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

#endif
