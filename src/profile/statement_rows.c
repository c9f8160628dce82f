/*
 * statement_rows.c
 *	  Follows a client's statement from hook to hook, and finds inner statements' rows.
 *
 * Nothing ties planning to the execution that follows, and other messages may
 * come between them. So the newest record is "expected" to go on, and the next
 * hook takes it up if it has the same text. From ExecutorStart on, the query
 * holds it.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "profile/profile.h"
#include "timing/timing.h"

static Record *expected;
static TimestampTz expected_in; /* the transaction's start */

bool
IsEnclosedPlan(const char *source)
{
	return enclosing.source && enclosing.frame_depth == NextFrameDepth() && IsSameSource(enclosing.source, source);
}

static Row *
AddStatement(Record *record, const Row *caller, uint64 key, Label *text, Oid role)
{
	Row *row = AddRow(record, caller, key, ROW_STATEMENT, text);

	if (row != record->overflow)
		row->facts.role = role;
	record->summary.has_several_roles |= role != record->rows[TOP_ROW]->facts.role;
	return row;
}

void
StopExpecting(const Record *record)
{
	if (record == expected)
		HoldRecord(&expected, NULL);
}

bool
IsExpected(const Record *record)
{
	return record == expected;
}

/* Takes up the expected record, or begins a new one. */
RowPlace
PlaceTopStatement(Label *text, Oid role, bool counts_parsing)
{
	uint64 key = MixKey(text->key, role);
	TimestampTz now = GetCurrentTimestamp();
	bool is_new = expected == NULL || expected->count == 0 || expected->rows[TOP_ROW]->facts.key != key ||
		expected_in != GetCurrentTransactionStartTimestamp();
	int64 before_us;

	if (is_new)
	{
		if (expected)
			EndRecord(expected);
		HoldRecord(&expected, NULL);
		HoldRecord(&expected, NewRecord());
		expected_in = GetCurrentTransactionStartTimestamp();
		AddStatement(expected, NULL, key, text, role)->stats.loops = 1;
		expected->summary.wants_waits = ModeSamples(timing_mode);
		expected->has_ended = IsParallelWorker(); /* the leader logs */
	}
	before_us = counts_parsing ? AddTimeBeforeHook(expected, now) : 0;
	if (is_new)
		expected->summary.began = now - before_us;
	return (RowPlace){expected, NULL, expected->rows[TOP_ROW]};
}

/*
 * The first shape to run takes the row that the text alone leads to, which is
 * where planning starts out, with shape 0. A row's shape is the key of its start-up.
 */
Row *
PlaceInnerStatement(Record *record, const Row *parent, Label *text, Oid role, uint64 shape)
{
	uint64 key = MixKey(text->key, role);
	Row *row = FindRowOfRole(record, parent, &key, ROW_STATEMENT, role);

	if (row && shape != 0 && row->stats.loops > 0 && FindRow(record, row, shape) == NULL)
	{
		key = MixKey(key, shape);
		row = FindRowOfRole(record, parent, &key, ROW_STATEMENT, role);
	}
	return row ? row : AddStatement(record, parent, key, text, role);
}

Label *
LabelInnerStatement(const Row *parent, StatementText text)
{
	Label *whole = LabelStatement(text);

	if (parent->is_sql_function || (parent->facts.kind == ROW_LINE && parent->static_key == whole->key))
		return whole;
	return LabelNormalized(text);
}

Row *
EnsureStartUp(Record *record, const Row *statement, uint64 shape)
{
	Row *row = FindRow(record, statement, shape);

	return row ? row : AddRow(record, statement, shape, ROW_OTHER, &start_up_label);
}

/*
 * Takes a SQL function's name from the line that it would add to an error's context.
 *
 * needs_fmgr_hook would tell too, but would keep the planner from inlining the function.
 */

#define MAX_OTHER_CALLBACKS 16

typedef void (*ContextFunction)(void *arg);

/* Those that have turned out not to be a SQL function's. SPI's copies its whole text, so none is asked twice. */
static ContextFunction other_callbacks[MAX_OTHER_CALLBACKS];

static char *
AskCallback(ErrorContextCallback *callback)
{
	ErrorContextCallback alone = {NULL, callback->callback, callback->arg};
	char *line;

	error_context_stack = &alone;
	line = GetErrorContextStack();
	error_context_stack = callback;
	return line;
}

/* Returns where the name begins, having ended the line after it; or NULL. The words are in the server's language. */
static const char *
CutOutName(char *line)
{
	const char *pattern = _("SQL function \"%s\"");
	const char *gap = strstr(pattern, "%s");
	char *name = gap && strncmp(line, pattern, gap - pattern) == 0 ? line + (gap - pattern) : NULL;

	for (char *end = name ? name + strlen(name) : NULL; end != name; end--)
	{
		if (strstr(end, gap + 2) == end)
		{
			*end = '\0';
			return name;
		}
	}
	return NULL;
}

static pg_noinline Row *
FindFunctionRow(Record *record, Row *caller, ContextFunction *verdict)
{
	char *line = AskCallback(error_context_stack);
	const char *name = line ? CutOutName(line) : NULL;
	Row *row = caller;

	if (name)
	{
		uint64 key = hash_bytes_extended((const unsigned char *) name, (int) strlen(name), 0);

		row = EnsureRowOfRole(record, caller, key, ROW_FUNCTION, GetUserId(), name);
		row->is_sql_function = row != record->overflow;
	}
	else
		*verdict = error_context_stack->callback;
	if (line)
		pfree(line);
	return row;
}

Row *
FindInnerParent(Record *record, Row *caller)
{
	for (int i = 0; error_context_stack && i < MAX_OTHER_CALLBACKS; i++)
	{
		if (other_callbacks[i] == error_context_stack->callback)
			break;
		if (other_callbacks[i] == NULL)
			return FindFunctionRow(record, caller, &other_callbacks[i]);
	}
	return caller;
}
