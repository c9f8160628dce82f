/*
 * parsing.c
 *	  Works out afterwards, from core's timestamps, how long the client's statement took before we began to time it.
 *
 * In that time the statement is parsed and takes most of its table locks. The time is added to the statement's
 * "record", the tree of "rows" that holds its profile (see record.h), normally in the row "Parsing and locks".
 *
 * No wait events are being sampled yet, so no sample shows a wait for a lock. But core keeps the start of the last lock
 * wait, as the start of its deadlock timeout. We do not know when the wait ended, and count it as lasting until the end
 * of the Span in which it began.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "profile/profile.h"

/* RememberParsingMessage ignores a message that took less than this. */
#define SLOW_PARSE_US 200

/*
 * A statement that is not the first in its message gets a row for its parsing only if that took this long, or waited
 * for a lock. Otherwise the time goes to the record's top row.
 */
#define ROW_WORTHY_US 1000

/* A stretch of time that is known only from timestamps. */
typedef struct Span
{
	int64 us;
	int64 locked_us;	   /* from the start of its last lock wait to its end; 0 if it holds none */
	TimestampTz lock_wait; /* when that lock wait began */
} Span;

/* What has been counted already, so that no time is added twice. */
static struct
{
	uint32 serial;		   /* the client.serial of the last statement whose parsing was counted */
	TimestampTz message;   /* the arrival time of the last message that was counted, or saved in "earlier" */
	TimestampTz lock_wait; /* the start of the last lock wait that was counted */
} counted;

/* The slow Parse and Bind messages of a statement that has no record yet. */
static struct
{
	TimestampTz transaction;
	char source[COMPARED_BYTES + 1];
	Span span;
} earlier;

TimestampTz
LastLockWait(void)
{
	return get_timeout_start_time(DEADLOCK_TIMEOUT);
}

void
ForgetLockWait(void)
{
	counted.lock_wait = LastLockWait();
}

bool
HasUncountedLockWait(void)
{
	return LastLockWait() != counted.lock_wait && LastLockWait() >= GetCurrentStatementStartTimestamp();
}

static Span
MeasureSpan(TimestampTz from, TimestampTz to)
{
	TimestampTz lock_wait = LastLockWait();

	if (likely(lock_wait < from || lock_wait > to))
		return (Span){Max(to - from, 0)};
	return (Span){to - from, to - lock_wait, lock_wait};
}

/*
 * Returns the span in "earlier" if it belongs to the current statement, and forgets it. A span from an earlier
 * transaction is returned only if it has a lock wait, because the client may have prepared the statement long ago.
 */
static pg_attribute_always_inline Span
TakeEarlierSpan(void)
{
	Span span = earlier.span;

	earlier.span.us = 0;
	if (likely(span.us == 0) || !IsSameSource(earlier.source, client.source ? client.source : debug_query_string))
		return (Span){0};
	return span.locked_us > 0 || earlier.transaction == GetCurrentTransactionStartTimestamp() ? span : (Span){0};
}

void
RememberParsingMessage(void)
{
	Span span = MeasureSpan(client.message, GetCurrentTimestamp());
	Span before;

	if (span.us < SLOW_PARSE_US || client.source == NULL || !IsTransactionState())
		return;
	before = TakeEarlierSpan();
	earlier.span =
		(Span){before.us + span.us, before.locked_us + span.locked_us, Max(before.lock_wait, span.lock_wait)};
	earlier.transaction = GetCurrentTransactionStartTimestamp();
	strncpy(earlier.source, client.source, COMPARED_BYTES);
	counted.message = client.message;
}

/* Notes that "us" of a row's time went to a wait for a lock, which started at "began". */
static RARELY_CALLED void
AddLockWait(Record *record, Row *row, int64 us, TimestampTz began)
{
	AddSampledWait(record, row, SOME_LOCK_WAIT, us * ONE_MICROSECOND);
	NoteBlocker(&row->stats.diagnostics, FindMyBlocker(began));
	record->summary.locked_ns += us * ONE_MICROSECOND;
	ForgetLockWait();
}

/* Adds a span to the row with this label, below the top row. Returns its microseconds. */
static pg_attribute_always_inline int64
AddSpanAs(Record *record, Label *label, Span span)
{
	Row *row = span.us > 0 ? EnsureRow(record, record->rows[TOP_ROW], ROW_OTHER, label) : NULL;

	if (row == NULL)
		return 0;
	AddTime(record, row, span.us * ONE_MICROSECOND);
	row->seen_ns = row->stats.self_ns - span.locked_us * ONE_MICROSECOND;
	if (span.locked_us > 0)
		AddLockWait(record, row, span.locked_us, span.lock_wait);
	return span.us;
}

static pg_attribute_always_inline int64
AddSpan(Record *record, Span span)
{
	return AddSpanAs(record, &parsing_label, span);
}

int64
AddUncountedLockWait(Record *record, Label *label)
{
	return HasUncountedLockWait() ? AddSpanAs(record, label, MeasureSpan(LastLockWait(), GetCurrentTimestamp())) : 0;
}

/*
 * Returns the span from a Bind message that reached no hook to the current Execute message. Such a Bind neither plans
 * nor starts a query, but takes the locks of its cached plan. We do not know when it ended, so the result is empty
 * unless a lock wait began in the span.
 */
static Span
MeasureBind(void)
{
	bool was_unseen = client.bind_message > counted.message && client.bind_message < client.message;
	Span span = was_unseen ? MeasureSpan(client.bind_message, client.message) : (Span){0};

	return span.locked_us > 0 ? span : (Span){0};
}

int64
AddTimeBeforeHook(Record *record, TimestampTz now)
{
	bool is_new = client.is_known && client.serial != counted.serial && client.parsing_since != 0;
	Span span = is_new ? MeasureSpan(client.parsing_since, now) : (Span){0};
	int64 us = span.us;

	if (!is_new)
		return profile_scope == PROFILE_ALL ? AddUncountedLockWait(record, &parsing_label) : 0;
	if (client.parsing_since == client.message)
	{
		us += AddSpan(record, TakeEarlierSpan());
		us += AddSpan(record, MeasureBind());
	}
	if (client.parsing_since == client.message || span.locked_us > 0 || span.us >= ROW_WORTHY_US)
		AddSpan(record, span);
	else
		AddTime(record, record->rows[TOP_ROW], span.us * ONE_MICROSECOND);
	counted.serial = client.serial;
	counted.message = client.message;
	return us;
}
