/*
 * json.c
 *	  Writes each line as a plan node.
 *
 * Tools take a node's own time to be its total less its children's, and guess at what
 * EXPLAIN counts twice or averages. Our totals add up as they are. So they are shares of
 * the elapsed time, and the keys that set off such guesses are left out.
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
	const double *shares;
	int max_label_bytes;
} Writer;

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

/* Returns the end of a name, which may be quoted. */
static const char *
SkipName(const char *name)
{
	bool is_quoted = false;

	for (; *name != '\0' && (*name != ' ' || is_quoted); name++)
		is_quoted ^= *name == '"';
	return name;
}

/* Adds the name that follows these words, if they are next. Returns what follows that. */
static const char *
AddName(StringInfo out, const char *key, const char *rest, const char *words)
{
	const char *name = rest + strlen(words);

	if (strncmp(rest, words, strlen(words)) != 0)
		return rest;
	AddString(out, key, name, (int) (SkipName(name) - name));
	return SkipName(name);
}

/* Takes a node's label apart again. */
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

/* As in EXPLAIN, these are means over the loops. */
static void
AddCoresKeys(StringInfo out, const ViewLine *line, double total_us)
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

static void
AddOurKeys(Writer *writer, int32 index)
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

static void
AddPlan(Writer *writer)
{
	const View *view = writer->view;

	for (int32 i = 0; i < view->count; i++)
	{
		int next_depth = i + 1 < view->count ? view->lines[i + 1].depth : 0;

		CHECK_FOR_INTERRUPTS();
		appendStringInfoChar(&writer->out, '{');
		AddCoresKeys(&writer->out, &view->lines[i], writer->shares[i]);
		AddOurKeys(writer, i);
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
