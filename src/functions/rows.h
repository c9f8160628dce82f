/*
 * rows.h
 *	  Returning rows from a set-returning function, one column at a time.
 */
#ifndef TSC_ROWS_H
#define TSC_ROWS_H

#include "funcapi.h"

#include "report/view.h"

#define MAX_COLUMNS 15

typedef struct Rows
{
	ReturnSetInfo *set;
	MemoryContext scratch; /* see BeginRow */
	MemoryContext caller;
	int column;
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Rows;

extern Rows BeginRows(FunctionCallInfo fcinfo);
extern Rows BeginTextRows(FunctionCallInfo fcinfo);

/* Optional. What is allocated from here on is freed when the row is ended or cleared. */
extern void BeginRow(Rows *rows);
extern void ClearRow(Rows *rows);

extern void AddValue(Rows *rows, Datum value);
extern void AddValueIf(Rows *rows, bool is_known, Datum value);
extern void AddNulls(Rows *rows, int count);
extern void AddText(Rows *rows, const char *text);
extern void AddNumeric(Rows *rows, double value, int decimals);
extern void AddBar(Rows *rows, double fraction);
extern void AddMilliseconds(Rows *rows, int64 us);
extern void AddCount(Rows *rows, int64 count);
extern void AddWaits(Rows *rows, const Line *line);
extern void EndRow(Rows *rows);

/* A whole row of one column. It is a StackReceiver. */
extern void AddTextRow(const char *text, void *rows);

static inline void
AddBigint(Rows *rows, int64 value)
{
	AddValue(rows, Int64GetDatum(value));
}

#endif
