/*
 * markup.h
 *	  What the pictures have in common. All that they write is ASCII, so it is right in any client's encoding.
 */
#ifndef TSC_MARKUP_H
#define TSC_MARKUP_H

#include "lib/stringinfo.h"

#include "report/wait_types.h"

/* An element of the class "t" and a WaitType has that type's colour in --type. Dark text can be read on each. */
#define TYPE_STYLE \
	".t0{--type:#5cc178}.t1{--type:#6aaaf5}.t2{--type:#f77468}.t3{--type:#f5a93f}" \
	".t4{--type:#c09af0}.t5{--type:#52c7cc}.t6{--type:#d9cb62}.t7{--type:#e8a0c4}"

/* Returns text as one line of at most so many columns, fit for an element's content or a quoted attribute. */
extern char *Escape(const char *text, int max_columns);

extern char *FormatDuration(double us);

#endif
