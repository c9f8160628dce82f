/*
 * rows.c
 *	  Builds result rows, with figures rounded for reading.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "utils/builtins.h"

#include "functions/rows.h"

/* With this, every function's output fits 120 columns. */
#define BAR_WIDTH 36

Rows
BeginRows(FunctionCallInfo fcinfo)
{
	InitMaterializedSRF(fcinfo, 0);
	return (Rows){.set = (ReturnSetInfo *) fcinfo->resultinfo};
}

void
AddValue(Rows *rows, Datum value)
{
	Assert(rows->column < MAX_COLUMNS);
	rows->nulls[rows->column] = false;
	rows->values[rows->column++] = value;
}

void
AddNulls(Rows *rows, int count)
{
	while (count-- > 0)
	{
		AddValue(rows, (Datum) 0);
		rows->nulls[rows->column - 1] = true;
	}
}

/* Adds NULL for NULL. */
void
AddText(Rows *rows, const char *text)
{
	if (text)
		AddValue(rows, CStringGetTextDatum(text));
	else
		AddNulls(rows, 1);
}

/* Adds NULL for anything but a finite number. */
void
AddNumeric(Rows *rows, double value, int decimals)
{
	if (isfinite(value))
		AddValue(rows,
			DirectFunctionCall3(numeric_in, CStringGetDatum(psprintf("%.*f", decimals, value)),
				ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)));
	else
		AddNulls(rows, 1);
}

/* Draws in ASCII, which every client encoding has. */
void
AddBar(Rows *rows, double fraction)
{
	char bar[BAR_WIDTH + 1] = {0};

	if (fraction > 0)
		memset(bar, '#', (size_t) rint(Min(fraction, 1) * BAR_WIDTH));
	AddText(rows, bar);
}

void
EndRow(Rows *rows)
{
	if (rows->column != rows->set->setDesc->natts)
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
			errmsg("function's declaration does not match the pg_tsc_instr library"),
			errhint("Run ALTER EXTENSION pg_tsc_instr UPDATE."));
	tuplestore_putvalues(rows->set->setResult, rows->set->setDesc, rows->values, rows->nulls);
	rows->column = 0;
}
