/*
 * json.c
 *	  Writes a profile in the shape of EXPLAIN (ANALYZE, FORMAT JSON), for plan viewers.
 *
 * A View is a profile as an array of lines in tree order. Every line becomes a plan node, even if it is a statement, a
 * trigger or a function.
 *
 * Viewers compute a node's own time as its total less its children's totals. They also try to correct for the times
 * that EXPLAIN counts twice or averages, such as those of subplans and parallel workers. Our times need no correction.
 * We therefore report each total as a share of the elapsed time, and leave out the keys that would make a viewer
 * correct it.
 */
#include "postgres.h"

#include <math.h>

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/json.h"
#include "utils/timestamp.h"

#include "output/output.h"

#define MAX_TYPE_BYTES 80

typedef struct Writer
{
	StringInfoData out;
	const View *view;
	const NoteContext *note_context;
	const double *shares; /* for each line, its subtree's share of the elapsed time, in microseconds */
	int max_label_bytes;
} Writer;

/* Appends a key, preceded by a comma unless it is the first of its object. */
static void
AddKey(StringInfo out, const char *key)
{
	appendStringInfo(out, "%s\"%s\": ", out->data[out->len - 1] == '{' ? "" : ", ", key);
}

static void
AddString(StringInfo out, const char *key, const char *text, int length)
{
	char *copy = pnstrdup(text, length);

	AddKey(out, key);
	escape_json(out, copy);
	pfree(copy);
}

static void
AddText(StringInfo out, const char *key, const char *text)
{
	AddString(out, key, text, (int) strlen(text));
}

static void
AddNumber(StringInfo out, const char *key, double value)
{
	AddKey(out, key);
	appendStringInfo(out, "%.15g", value);
}

static void
AddNumberIf(StringInfo out, bool is_known, const char *key, double value)
{
	if (is_known)
		AddNumber(out, key, value);
}

static void
AddLabel(Writer *writer, const char *key, const char *label)
{
	AddString(&writer->out, key, label, pg_mbcliplen(label, (int) strlen(label), writer->max_label_bytes));
}

/* Returns the end of the SQL identifier that begins at "name". A quoted identifier may contain spaces. */
static const char *
SkipName(const char *name)
{
	bool is_quoted = false;

	for (; *name != '\0' && (*name != ' ' || is_quoted); name++)
		is_quoted ^= *name == '"';
	return name;
}

/*
 * If "rest" begins with "words", adds the identifier after them under "key", and returns the text after that
 * identifier. Otherwise returns "rest".
 */
static const char *
AddName(StringInfo out, const char *key, const char *rest, const char *words)
{
	const char *name = rest + strlen(words);

	if (strncmp(rest, words, strlen(words)) != 0)
		return rest;
	AddString(out, key, name, (int) (SkipName(name) - name));
	return SkipName(name);
}

/* Splits a plan node's label, such as "Index Scan using orders_pkey on orders o", into EXPLAIN's keys. */
static void
AddNodeType(StringInfo out, const ViewLine *line)
{
	const char *label = line->label;
	const char *rest = label;

	while (
		*rest != '\0' && strncmp(rest, " on ", strlen(" on ")) != 0 && strncmp(rest, " using ", strlen(" using ")) != 0)
		rest++;
	AddString(out, "Node Type", label, (int) (rest - label));
	rest = AddName(out, "Index Name", rest, " using ");
	rest = AddName(out, line->node_class == NODE_BITMAP_INDEX_SCAN ? "Index Name" : "Relation Name", rest, " on ");
	AddName(out, "Alias", rest, " ");
}

/* For a line that is not a plan node, adds its shortened label as the "Node Type". */
static void
AddOtherType(StringInfo out, const ViewLine *line)
{
	StringInfoData type;

	initStringInfo(&type);
	AppendLabel(&type, line->label, line->kind, MAX_TYPE_BYTES, MAX_TYPE_BYTES);
	AddText(out, "Node Type", type.data);
	pfree(type.data);
}

void
AppendJsonWaits(StringInfo out, const ViewLine *line)
{
	appendStringInfoChar(out, '{');
	for (int i = 0; i < line->wait_count; i++)
	{
		appendStringInfoString(out, i > 0 ? ", " : "");
		escape_json(out, WaitName(line->waits[i].event));
		appendStringInfo(out, ": %.3f", Milliseconds(line->waits[i].us));
	}
	appendStringInfoChar(out, '}');
}

/*
 * Adds the keys that EXPLAIN has too. As in EXPLAIN, times and row counts are means per loop. A line gets one loop if
 * its loops are not counted, or if it took time without a counted loop.
 */
static void
AddExplainKeys(StringInfo out, const ViewLine *line, double total_us)
{
	int64 loops = line->loops > 0 ? line->loops : line->loops == NO_COUNT || total_us > 0;
	double divisor = (double) Max(loops, 1);

	if (line->kind == ROW_NODE)
		AddNodeType(out, line);
	else
		AddOtherType(out, line);
	AddNumberIf(out, line->planned_rows != NO_COUNT, "Plan Rows", (double) line->planned_rows / divisor);
	AddNumber(out, "Actual Total Time", total_us / 1000 / divisor);
	AddNumber(out, "Actual Rows", (double) Max(line->rows, 0) / divisor);
	AddNumber(out, "Actual Loops", (double) loops);
	AddNumberIf(
		out, line->diagnostics.removed > 0, "Rows Removed by Filter", (double) line->diagnostics.removed / divisor);
	AddNumberIf(out, line->diagnostics.pruned > 0, "Subplans Removed", line->diagnostics.pruned);
}

/* Adds the keys that EXPLAIN does not have. */
static void
AddProfileKeys(Writer *writer, int32 index)
{
	StringInfo out = &writer->out;
	const ViewLine *line = &writer->view->lines[index];
	const char *note = WriteNote(writer->view, index, writer->note_context);

	AddText(out, "Kind", KindName(line->kind));
	AddLabel(writer, "Label", line->label);
	AddNumber(out, "Self Time", Milliseconds(line->self_us));
	AddNumberIf(out, line->error_us > 0, "Self Time Error", Milliseconds(line->error_us));
	AddNumberIf(out, line->processes > 0, "Processes", line->processes);
	AddNumberIf(out, line->diagnostics.spilled > 0, "Spilled Bytes", (double) line->diagnostics.spilled * BLCKSZ);
	if (line->wait_count > 0)
	{
		AddKey(out, "Waits");
		AppendJsonWaits(out, line);
	}
	if (note[0] != '\0')
		AddText(out, "Note", note);
	AddKey(out, "Active");
	appendStringInfoString(out, line->is_active ? "true" : "false");
}

/*
 * Writes all lines as nested objects. The lines are in tree order, so the next line's depth tells whether to open a
 * "Plans" array or how many to close.
 */
static void
AddPlan(Writer *writer)
{
	const View *view = writer->view;

	for (int32 i = 0; i < view->count; i++)
	{
		int next_depth = i + 1 < view->count ? view->lines[i + 1].depth : 0;

		CHECK_FOR_INTERRUPTS();
		appendStringInfoChar(&writer->out, '{');
		AddExplainKeys(&writer->out, &view->lines[i], writer->shares[i]);
		AddProfileKeys(writer, i);
		appendStringInfoString(&writer->out, next_depth > view->lines[i].depth ? ", \"Plans\": [" : "}");
		for (int depth = view->lines[i].depth; depth > next_depth; depth--)
			appendStringInfoString(&writer->out, "]}");
		if (i + 1 < view->count && next_depth <= view->lines[i].depth)
			appendStringInfoString(&writer->out, ", ");
	}
}

char *
FormatJsonProfile(const View *view, const NoteContext *note_context, int max_label_bytes)
{
	Writer writer = {{0}, view, note_context, SumShares(view), max_label_bytes};
	const Summary *summary = &view->summary;
	StringInfo out = &writer.out;

	Assert(view->count > 0);
	initStringInfo(out);
	appendStringInfoString(out, "[{");
	AddLabel(&writer, "Query Text", view->lines[0].label);
	AddKey(out, "Plan");
	AddPlan(&writer);
	if (summary->query_id != 0 && !OidIsValid(view->lines[0].hidden_role))
	{
		AddKey(out, "Query Identifier");
		appendStringInfo(out, INT64_FORMAT, summary->query_id);
	}
	AddText(out, "Began", timestamptz_to_str(summary->began));
	AddText(out, "Outcome", DescribeOutcome(summary));
	AddNumberIf(out, FindCpuPercent(summary) >= 0, "CPU Percent", rint(FindCpuPercent(summary)));
	AddNumber(out, "Execution Time", Milliseconds(ElapsedUs(view)));
	appendStringInfoString(out, "}]");
	return out->data;
}
