/*
 * table.h
 *	  Fitting a profile into a psql window.
 */
#ifndef TSC_TABLE_H
#define TSC_TABLE_H

#include "report/notes.h"

/* The two columns of text, for one line of a view. */
typedef struct TableRow
{
	char *node;
	char *note; /* may have several lines */
} TableRow;

extern TableRow *LayOutTable(const View *view, const Circumstances *circumstances);

#endif
