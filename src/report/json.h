/*
 * json.h
 *	  A profile in the shape of EXPLAIN (ANALYZE, FORMAT JSON), for the tools that read that.
 */
#ifndef TSC_JSON_H
#define TSC_JSON_H

#include "lib/stringinfo.h"

#include "report/notes.h"

/* The view must have a line. Labels are cut to so many bytes. */
extern char *FormatJsonProfile(const View *view, const Circumstances *circumstances, int max_label_bytes);

/* Appends an object of each wait's milliseconds. */
extern void AppendJsonWaits(StringInfo out, const Line *line);

#endif
