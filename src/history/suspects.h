/*
 * suspects.h
 *	  The usual causes of an incident, as far as a window has them.
 */
#ifndef TSC_SUSPECTS_H
#define TSC_SUSPECTS_H

#include "history/tree.h"

#define MAX_SUSPECTS 10

/* The costliest names of one kind, in that order. */
typedef struct Suspects
{
	int count;
	uint32 names[MAX_SUSPECTS];
	int64 us[MAX_SUSPECTS];
} Suspects;

/* Holders at the head of a queue, with all the time that any statement waited for them. Equal labels count as one. */
extern Suspects FindBlockers(const Window *window);

/* Statements at any depth that had several plans, with their time. */
extern Suspects FindChangedPlans(const Forest *forest);

/* Lines, with their time but for that of lines within them, and for lock waits. */
extern Suspects FindSlowLines(const Window *window);

extern bool IsBlocker(const Window *window, uint32 name);

/* Returns a statement's plans, in the order in which they were first seen. */
extern List *ListPlans(const Forest *forest, uint32 statement);

#endif
