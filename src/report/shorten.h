/*
 * shorten.h
 *	  A view for people: without the lines that took no time to speak of.
 */
#ifndef TSC_SHORTEN_H
#define TSC_SHORTEN_H

#include "report/view.h"

/* Returns a view of at most so many lines, besides the active ones. Its shares still add up. */
extern const View *ShortenView(const View *view, int32 max_lines);

#endif
