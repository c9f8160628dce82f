/*
 * tree.h
 *	  Names as the rows of a record, so that the history is shown by the same code as a profile.
 */
#ifndef TSC_TREE_H
#define TSC_TREE_H

#include "history/window.h"
#include "report/view.h"

/* The names of a window that have anything in it, linked in the order in which they are shown. */
typedef struct Forest
{
	const Window *window;
	uint32 *first_children;
	uint32 *next_siblings;
	uint32 *tops; /* costliest first */
	uint32 top_count;
} Forest;

extern Forest *PlantForest(const Window *window);
extern uint32 ListTops(const Window *window, uint32 *tops);

/* Returns a name and all below it. A line's key leads back to its name. */
extern View *ViewTree(const Forest *forest, uint32 name);

/* For any record that is made of samples. */
extern void BeginSampledRecord(Record *record);
extern Row *AddNameRow(
	Record *record, const Row *parent, uint32 number, const NameEntry *name, const char *label, const char *remark);
extern void AddSampledTime(Record *record, Row *row, uint32 event, int64 us, int64 period_us);

/* Above those of the constant labels. */
#define FIRST_NAME_KEY 100

static inline uint64
KeyOfName(uint32 name)
{
	return (uint64) name + FIRST_NAME_KEY;
}

/* The overflow row has none. */
static inline uint32
NameOfLine(const Line *line)
{
	return line->key < FIRST_NAME_KEY ? NO_NAME : (uint32) (line->key - FIRST_NAME_KEY);
}

#endif
