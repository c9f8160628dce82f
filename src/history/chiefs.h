/*
 * chiefs.h
 *	  The row that took the most time, under each name of a window.
 */
#ifndef TSC_CHIEFS_H
#define TSC_CHIEFS_H

#include "history/window.h"

/* Returns, for each name, the one with the most self time among it and all below it. */
extern uint32 *FindChiefs(const Window *window);

/* Returns its label, its chief wait and its share of the name above; or NULL if there is nothing to say. */
extern const char *DescribeChief(const Window *window, uint32 above, uint32 chief, int columns);

#endif
