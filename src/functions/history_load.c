/*
 * history_load.c
 *	  pg_tsc_load and pg_tsc_top_by: the history's sampled time, by who sent it.
 *
 * The "sender" of a statement is its application and the tags, pairs of a key and a value, that it came with. Both
 * functions read a Window, the history between two times, and history/senders.c does the grouping. functions.h explains
 * the suffix of the C names.
 */
#include "postgres.h"

#include "compat.h"

#include "mb/pg_wchar.h"
#include "utils/builtins.h"
#include "utils/json.h"

#include "functions/functions.h"

SQL_FUNCTION(pg_tsc_load_needs_1_3_reconnect_or_restart);
SQL_FUNCTION(pg_tsc_top_by_needs_1_3_reconnect_or_restart);

/* The values of the argument "what", other than the keys of tags. */
static const char *const dimension_names[BY_TAG] = {[BY_DATABASE] = "database",
	[BY_ROLE] = "role",
	[BY_APPLICATION] = "application",
	[BY_BACKEND_TYPE] = "backend_type",
	[BY_WAIT] = "wait",
	[BY_TABLE] = "table",
	[BY_INDEX] = "index"};

static void
AppendJsonString(StringInfo out, StatementText text)
{
	escape_json(out, ExportText(pnstrdup(text.start, text.length)));
}

/* Adds the result of ImportTags as a jsonb object. */
static void
AddTags(Rows *rows, const char *tags)
{
	StringInfoData json;

	if (tags == NULL)
	{
		AddNulls(rows, 1);
		return;
	}
	initStringInfo(&json);
	appendStringInfoChar(&json, '{');
	for (Tag tag; ReadTag(&tags, &tag);)
	{
		appendStringInfoString(&json, json.len > 1 ? "," : "");
		AppendJsonString(&json, tag.key);
		appendStringInfoChar(&json, ':');
		AppendJsonString(&json, tag.value);
	}
	appendStringInfoChar(&json, '}');
	AddValue(rows, DirectFunctionCall1(jsonb_in, CStringGetDatum(json.data)));
}

static int
CompareLoads(const void *a, const void *b)
{
	const Load *first = a;
	const Load *second = b;

	return first->period != second->period ? GREATER_FIRST(second->period, first->period)
										   : GREATER_FIRST(first->us, second->us);
}

Datum
pg_tsc_load_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	Periods periods = ReadPeriodsOfArguments(fcinfo, WITH_SENDERS | BY_ROLE_AND_DATABASE);
	const Window *window = periods.window;
	Groups *loads = GroupLoad(window, periods.buckets);
	Rows rows = BeginRows(fcinfo);

	MentionLongSteps(&periods, "whose time is spread evenly");
	SortGroups(loads, CompareLoads);
	for (uint32 i = 0; i < loads->count; i++)
	{
		const Load *load = GetGroup(loads, i);

		BeginRow(&rows);
		AddPeriodsStart(&rows, &periods, load->period);
		for (Dimension dimension = BY_DATABASE; dimension <= BY_BACKEND_TYPE; dimension++)
			AddText(&rows,
				load->statement == HIDDEN_NODE ? NULL : NameApplication(window, load->sender.application, dimension));
		AddTags(&rows, ImportTags(window, load->sender));
		AddStatementIds(&rows, window, load->statement);
		AddText(
			&rows, load->wait == RUNNING ? NULL : ImportFromDatabase(window->store.waits[load->wait].text, InvalidOid));
		AddSeconds(&rows, load->us);
		AddText(&rows, ImportNodeLabel(window, load->statement));
		EndRow(&rows);
	}
	return (Datum) 0;
}

/* Returns the dimension that "what" names. A value that is not in dimension_names is taken for a tag's key. */
static Dimension
FindDimension(const char *what)
{
	Dimension dimension = 0;

	while (dimension < BY_TAG && strcmp(dimension_names[dimension], what) != 0)
		dimension++;
	return dimension;
}

static void
RefuseWhat(const char *what)
{
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		errmsg("the history cannot be grouped by \"%.*s\"", pg_mbcliplen(what, (int) strlen(what), NAMEDATALEN), what),
		errhint("Give database, role, application, backend_type, wait, table or index, or one of the keys "
				"in " HISTORY_TAGS_SETTING ", which is \"%s\".",
			history_tags));
}

/* A tag's key that is no longer in HISTORY_TAGS_SETTING is still accepted while the history has tags with it. */
Datum
pg_tsc_top_by_needs_1_3_reconnect_or_restart(PG_FUNCTION_ARGS)
{
	const char *what = PG_ARGISNULL(0) ? "" : text_to_cstring(PG_GETARG_TEXT_PP(0));
	Dimension dimension = FindDimension(what);
	bool is_of_plans = dimension == BY_TABLE || dimension == BY_INDEX;
	Rows rows = BeginRows(fcinfo);
	const Window *window;
	const Groups *shares;

	RequireHistory();
	if (dimension == BY_TAG && !IsTagKey(&history_tag_keys, what) &&
		!HasTagKey(ReadWindow(DT_NOBEGIN, DT_NOBEGIN, 0), what))
		RefuseWhat(what);
	window = ReadWindowOfArguments(fcinfo, 1, is_of_plans ? 0 : WITH_SENDERS);
	shares = GroupByName(window, is_of_plans ? NULL : GroupLoad(window, 0), dimension, what, NO_STACK_NODE);
	for (uint32 i = 0; i < shares->count; i++)
	{
		const Share *share = GetGroup(shares, i);

		BeginRow(&rows);
		AddText(&rows, share->name);
		AddNumeric(&rows, 100 * share->us / (double) window->total_us, 1);
		AddSeconds(&rows, share->us);
		AddText(&rows, DescribeShare(window, share, 3 * LABEL_COLUMNS / 2));
		EndRow(&rows);
	}
	return (Datum) 0;
}
