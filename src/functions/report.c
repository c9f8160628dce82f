/*
 * report.c
 *	  pg_tsc_report.
 */
#include "postgres.h"

#include "compat.h"

#include "utils/builtins.h"

#include "functions/history.h"
#include "picture/page.h"

SQL_FUNCTION(pg_tsc_report_needs_1_2_reconnect_or_restart);

Datum
pg_tsc_report_needs_1_2_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	TimestampTz since;
	TimestampTz until;
	StringInfoData html;

	GetWindowArguments(fcinfo, 0, &since, &until);
	BeginReadingHistory();
	initStringInfo(&html);
	WriteReport(&html, ReadWindow(since, until), since, until);
	PG_RETURN_TEXT_P(cstring_to_text_with_len(html.data, html.len));
}
