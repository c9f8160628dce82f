/*
 * rows.c
 *	  Builds the result of a set-returning SQL function, one column at a time.
 *
 * The rows go into a tuplestore. Fractional figures are returned as numeric, rounded for reading. functions.h
 * documents the functions and has an example.
 */
#include "postgres.h"

#include "compat.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "functions/functions.h"

/* The length of a full bar. At this length, the output of every function that calls AddBar fits 120 columns. */
#define BAR_WIDTH 36

Rows
BeginRows(FunctionCallInfo fcinfo)
{
	InitMaterializedSRF(fcinfo, 0);
	return (Rows){.set = (ReturnSetInfo *) fcinfo->resultinfo};
}

/* InitMaterializedSRF wants a composite result type, so for SETOF text we set up the tuplestore ourselves. */
Rows
BeginTextRows(FunctionCallInfo fcinfo)
{
	ReturnSetInfo *set = (ReturnSetInfo *) fcinfo->resultinfo;
	MemoryContext caller;

	if (set == NULL || !IsA(set, ReturnSetInfo) || !(set->allowedModes & SFRM_Materialize))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a set of rows cannot be returned here"));

	caller = MemoryContextSwitchTo(set->econtext->ecxt_per_query_memory);
	set->setDesc = CreateTemplateTupleDesc(1);
	TupleDescInitEntry(set->setDesc, 1, "text", TEXTOID, -1, 0);
	TupleDescFinalize(set->setDesc);
	set->setResult = tuplestore_begin_heap((set->allowedModes & SFRM_Materialize_Random) != 0, false, work_mem);
	set->returnMode = SFRM_Materialize;
	MemoryContextSwitchTo(caller);
	return (Rows){.set = set};
}

void
BeginRow(Rows *rows)
{
	Assert(rows->caller == NULL && rows->column == 0);
	CHECK_FOR_INTERRUPTS();
	if (rows->scratch == NULL)
		rows->scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_tsc_instr row", ALLOCSET_DEFAULT_SIZES);
	rows->caller = MemoryContextSwitchTo(rows->scratch);
}

void
ClearRow(Rows *rows)
{
	if (rows->caller)
	{
		MemoryContextSwitchTo(rows->caller);
		MemoryContextReset(rows->scratch);
	}
	rows->caller = NULL;
	rows->column = 0;
}

void
AddValue(Rows *rows, Datum value)
{
	Assert(rows->column < MAX_COLUMNS);
	rows->nulls[rows->column] = false;
	rows->values[rows->column++] = value;
}

void
AddValueIf(Rows *rows, bool is_known, Datum value)
{
	AddValue(rows, value);
	rows->nulls[rows->column - 1] = !is_known;
}

void
AddNulls(Rows *rows, int count)
{
	while (count-- > 0)
		AddValueIf(rows, false, (Datum) 0);
}

void
AddText(Rows *rows, const char *text)
{
	if (text)
		AddValue(rows, CStringGetTextDatum(ExportText(text)));
	else
		AddNulls(rows, 1);
}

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

/* The bar is drawn in ASCII, which every client encoding has. */
void
AddBar(Rows *rows, double fraction)
{
	char bar[BAR_WIDTH + 1] = {0};

	if (fraction > 0)
		memset(bar, '#', (size_t) rint(Min(fraction, 1) * BAR_WIDTH));
	AddText(rows, bar);
}

void
AddMilliseconds(Rows *rows, int64 us)
{
	AddNumeric(rows, Milliseconds(us), 3);
}

void
AddFigure(Rows *rows, Figure figure)
{
	AddNumeric(rows, figure.ms, figure.decimals);
}

void
AddCount(Rows *rows, int64 count)
{
	AddValueIf(rows, count != NO_COUNT, Int64GetDatum(count));
}

void
AddWaits(Rows *rows, const ViewLine *line)
{
	StringInfoData json;

	if (!line->has_waits)
	{
		AddNulls(rows, 1);
		return;
	}
	initStringInfo(&json);
	AppendJsonWaits(&json, line);
	AddValue(rows, DirectFunctionCall1(jsonb_in, CStringGetDatum(json.data)));
}

void
EndRow(Rows *rows)
{
	if (rows->column != rows->set->setDesc->natts)
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
			errmsg("function's declaration does not match the pg_tsc_instr library"),
			errhint("Run ALTER EXTENSION pg_tsc_instr UPDATE."));
	tuplestore_putvalues(rows->set->setResult, rows->set->setDesc, rows->values, rows->nulls);
	ClearRow(rows);
}

void
AddTextRow(const char *text, void *rows)
{
	AddText(rows, text);
	EndRow(rows);
}
