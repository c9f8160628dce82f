/*
 * statement_rows.c
 *	  Finds the record and the row for a statement, whether it is the client's or one inside a function.
 *
 * A record is the tree that holds one statement's profile, and a row is a node of that tree; see record.h.
 *
 * Core does not tie the planning of a statement to the execution that follows, and other protocol messages may come
 * between the two. So the newest record is kept as the "expected" one, and the next hook continues that record if its
 * statement has the same text and role, in the same transaction. From ExecutorStart on, the query itself refers to the
 * record.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/timestamp.h"

#include "profile/profile.h"

static Record *expected;
static TimestampTz expected_in; /* the start time of the transaction in which "expected" was created */

inline bool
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
		SetRecordRef(&expected, NULL);
}

bool
IsExpected(const Record *record)
{
	return record == expected;
}

RowPlace
PlaceTopStatement(Label *text, Oid role, bool counts_parsing)
{
	uint64 key = MixKey(text->key, role);
	TimestampTz now = GetCurrentTimestamp();
	bool is_new = expected == NULL || expected->count == 0 || expected->rows[TOP_ROW]->facts.key != key ||
		expected->rows[TOP_ROW]->facts.role != role || expected_in != GetCurrentTransactionStartTimestamp();
	int64 before_us;

	if (is_new)
	{
		if (expected)
			EndRecord(expected);
		SetRecordRef(&expected, NULL);
		SetRecordRef(&expected, NewRecord());
		expected_in = GetCurrentTransactionStartTimestamp();
		AddStatement(expected, NULL, key, text, role)->stats.loops = 1;
		expected->summary.wants_waits = ModeSamples(timing_mode);
		expected->has_ended = IsParallelWorker(); /* keeps EndRecord from logging a parallel worker's record */
	}
	before_us = counts_parsing ? AddTimeBeforeHook(expected, now) : 0;
	if (is_new)
		expected->summary.began = now - before_us;
	return (RowPlace){expected, NULL, expected->rows[TOP_ROW]};
}

/*
 * Each plan of a statement gets a row of its own. Plans are told apart by plan_hash, which is 0 while the statement is
 * being planned. A statement's first row has a key made from only its text and role. Planning always finds that row,
 * and the first plan to run keeps it. Any other plan gets a row whose key includes its hash. A row does not store that
 * hash, but its child row for the time in ExecutorStart has the hash as its key; see EnsureStartUp.
 */
Row *
PlaceInnerStatement(Record *record, const Row *parent, Label *text, Oid role, uint64 plan_hash)
{
	uint64 key = MixKey(text->key, role);
	Row *row = FindRowOfRole(record, parent, &key, ROW_STATEMENT, role);

	if (row && plan_hash != 0 && row->stats.loops > 0 && FindRow(record, row, plan_hash) == NULL)
	{
		key = MixKey(key, plan_hash);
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
EnsureStartUp(Record *record, const Row *statement, uint64 plan_hash)
{
	Row *row = FindRow(record, statement, plan_hash);

	return row ? row : AddRow(record, statement, plan_hash, ROW_OTHER, &start_up_label);
}

/*
 * Functions in the language SQL
 *
 * Core has no hook for the call of such a function. needs_fmgr_hook would provide one, but would keep the planner from
 * inlining the function. However, a running SQL function has an error context callback. So when an inner statement
 * begins, we call the innermost callback, and look for the function's name in the line that it produces.
 */

#define MAX_OTHER_CALLBACKS 16

typedef void (*ContextFunction)(void *arg);

/*
 * The callbacks that have turned out not to belong to SQL functions. We call none of them a second time, because a call
 * can be expensive: SPI's callback copies the whole text of its statement.
 */
static ContextFunction other_callbacks[MAX_OTHER_CALLBACKS];

/* Returns the palloc'd context line of the innermost callback alone, or NULL if the callback adds none. */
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

/*
 * If the context line is that of a SQL function, truncates the line after the function's name and returns a pointer to
 * the name. Otherwise returns NULL. The line is in the server's language, so the pattern is translated too.
 */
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

/*
 * Returns the row of the SQL function that the innermost callback belongs to. If the callback is of another kind,
 * stores it in *free_entry, which is in other_callbacks, and returns "caller".
 */
static pg_noinline Row *
FindFunctionRow(Record *record, Row *caller, ContextFunction *free_entry)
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
		*free_entry = error_context_stack->callback;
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
