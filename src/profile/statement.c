/*
 * statement.c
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
#include "utils/timestamp.h"

#include "profile/parsing.h"
#include "profile/statement.h"
#include "timing/frames.h"

Carrier carrier;

static Record *expected;
static TimestampTz expected_in; /* the transaction's start */

bool
IsCarried(const char *source)
{
	return carrier.source && carrier.depth == NextFrameDepth() && IsSameSource(carrier.source, source);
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
Place
PlaceTopStatement(Label *text, Oid role, const char *source, int location)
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
		AddStatement(expected, NULL, key, text, role)->tally.loops = 1;
		expected->is_clients = source && !IsParallelWorker();
		expected->summary.wants_waits = ModeSamples(timing_mode);
		expected->has_ended = IsParallelWorker(); /* the leader logs */
	}
	before_us = source && expected->is_clients ? AddTimeBeforeHook(expected, source, location, now) : 0;
	if (is_new)
		expected->summary.began = now - before_us;
	return (Place){expected, NULL, expected->rows[TOP_ROW]};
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

	if (row && shape != 0 && row->tally.loops > 0 && FindRow(record, row, shape) == NULL)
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
	return LabelScrubbed(text);
}

Row *
EnsureStartUp(Record *record, const Row *statement, uint64 shape)
{
	Row *row = FindRow(record, statement, shape);

	return row ? row : AddRow(record, statement, shape, ROW_OTHER, &start_up_label);
}
