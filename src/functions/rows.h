/*
 * rows.h
 *	  Returning rows from a set-returning function, one column at a time.
 */
#ifndef TSC_ROWS_H
#define TSC_ROWS_H

#include "funcapi.h"

#define MAX_COLUMNS 9

typedef struct Rows
{
	ReturnSetInfo *set;
	int column;
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Rows;

extern Rows BeginRows(FunctionCallInfo fcinfo);
extern void AddValue(Rows *rows, Datum value);
extern void AddNulls(Rows *rows, int count);
extern void AddText(Rows *rows, const char *text);
extern void AddNumeric(Rows *rows, double value, int decimals);
extern void AddBar(Rows *rows, double fraction);
extern void EndRow(Rows *rows);

static inline void
AddBigint(Rows *rows, int64 value)
{
	AddValue(rows, Int64GetDatum(value));
}

#endif
