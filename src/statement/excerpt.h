/*
 * excerpt.h
 *	  Keeps chosen parts of a text that is produced bit by bit, and may be far longer than the buffer.
 *
 * The producer runs once to learn the text's length. If the text did not fit, it runs again, after PlanExcerpt has
 * chosen the parts. It may take back what it has appended, by lowering Excerpt.length.
 */
#ifndef TSC_STATEMENT_EXCERPT_H
#define TSC_STATEMENT_EXCERPT_H

typedef struct ExcerptPart
{
	int64 from; /* its offset in the whole text */
	int length;
	char *copy; /* its place in the buffer */
} ExcerptPart;

typedef struct Excerpt
{
	int64 length; /* of the whole text so far */
	int part_count;
	ExcerptPart parts[3];
} Excerpt;

/*
 * Chooses which parts of a text of "length" bytes go into a buffer of "size" bytes. A text that is too long keeps its
 * beginning and its end, and also what follows the offset "landmark", such as a FROM clause, if that lies between them.
 * For the first run, pass 0 as the length.
 */
extern Excerpt PlanExcerpt(char *buffer, int size, int64 length, int64 landmark);

extern void AppendToExcerpt(Excerpt *excerpt, const char *bytes, int64 length);

/* Joins the parts with " ... ", leaves out any character that was cut in two, and adds a zero byte. */
extern void FinishExcerpt(const Excerpt *excerpt);

#endif
