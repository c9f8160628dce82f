/*
 * sql_functions.h
 *	  The row of a function in SQL, which has no hook and so no frame or time of its own.
 */
#ifndef TSC_SQL_FUNCTIONS_H
#define TSC_SQL_FUNCTIONS_H

#include "profile/record.h"

/* Returns the row under which a statement that begins now stands: that of its SQL function, or else its caller. */
extern Row *FindInnerParent(Record *record, Row *caller);

#endif
