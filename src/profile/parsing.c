/*
 * parsing.c
 *	  Works out from core's timestamps what a statement did before it reached a hook.
 *
 * No sampler has been asked yet. But core keeps the start of the last lock wait, as
 * that of its deadlock timeout. Between two messages the client may have idled, so
 * time before the present message counts only if a lock wait began in it.
 */
#include "postgres.h"

#include "compat.h"

#include "access/xact.h"
#include "tcop/pquery.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

#include "profile/profile.h"
#include "sampler/sampler.h"
#include "statement/statement.h"

/* A Parse message that takes less is not worth remembering. */
#define SLOW_PARSE_US 200

typedef struct Span
{
	int64 us;
	int64 locked_us; /* from the start of its last lock wait to its end */
	TimestampTz lock_wait;
} Span;

/* The start of the last message, and of the last lock wait, whose time has been counted. */
static TimestampTz counted_message;
static TimestampTz counted_lock_wait;

static struct
{
	TimestampTz message;
	TimestampTz transaction;
	char source[COMPARED_BYTES + 1];
	Span span;
} slow_parse;

TimestampTz
LastLockWait(void)
{
	return get_timeout_start_time(DEADLOCK_TIMEOUT);
}

void
ForgetLockWait(void)
{
	counted_lock_wait = LastLockWait();
}

bool
HasUncountedLockWait(void)
{
	return LastLockWait() != counted_lock_wait && LastLockWait() >= GetCurrentStatementStartTimestamp();
}

static Span
MeasureSpan(TimestampTz from, TimestampTz to)
{
	TimestampTz lock_wait = LastLockWait();

	if (likely(lock_wait < from || lock_wait > to))
		return (Span){Max(to - from, 0)};
	return (Span){to - from, to - lock_wait, lock_wait};
}

void
NoteSlowParse(const char *source)
{
	TimestampTz message = GetCurrentStatementStartTimestamp();
	Span span;

	if (message == counted_message || message == slow_parse.message)
		return;
	span = MeasureSpan(message, GetCurrentTimestamp());
	if (span.us < SLOW_PARSE_US)
		return;
	slow_parse.message = message;
	slow_parse.transaction = GetCurrentTransactionStartTimestamp();
	slow_parse.span = span;
	strncpy(slow_parse.source, source, COMPARED_BYTES);
}

static int64
AddSpanAs(Record *record, Label *label, Span span)
{
	Row *row = span.us > 0 ? EnsureRow(record, record->rows[TOP_ROW], ROW_OTHER, label) : NULL;

	if (row == NULL)
		return 0;
	AddTime(record, row, span.us * ONE_MICROSECOND);
	row->seen_ns = row->stats.self_ns - span.locked_us * ONE_MICROSECOND;
	if (unlikely(span.locked_us > 0))
	{
		AddSampledWait(record, row, SOME_LOCK_WAIT, span.locked_us * ONE_MICROSECOND);
		NoteBlocker(&row->stats.diagnostics, FindMyBlocker(span.lock_wait));
		record->summary.locked_ns += span.locked_us * ONE_MICROSECOND;
		ForgetLockWait();
	}
	return span.us;
}

static inline int64
AddSpan(Record *record, Span span)
{
	return AddSpanAs(record, &parsing_label, span);
}

int64
AddUncountedLockWait(Record *record, Label *label)
{
	return HasUncountedLockWait() ? AddSpanAs(record, label, MeasureSpan(LastLockWait(), GetCurrentTimestamp())) : 0;
}

/* A Parse message that has its own Sync has its own transaction, and may have been sent long before. */
static Span
TakeSlowParse(TimestampTz message)
{
	Span span = slow_parse.span;

	slow_parse.span.us = 0;
	if (likely(span.us == 0) || slow_parse.message == message || !IsSameSource(slow_parse.source, debug_query_string))
		return (Span){0};
	return span.locked_us > 0 || slow_parse.transaction == GetCurrentTransactionStartTimestamp() ? span : (Span){0};
}

/* A Bind message that neither plans nor starts a query reaches no hook, but takes the locks of its plan. */
static Span
MeasureBind(TimestampTz message)
{
	TimestampTz bind = ActivePortal ? ActivePortal->creation_time : message;
	Span span = bind > counted_message && bind < message ? MeasureSpan(bind, message) : (Span){0};

	return span.locked_us > 0 ? span : (Span){0};
}

/* Of a later statement in a message, only a lock wait is known. Any statement before it has counted its own. */
int64
AddTimeBeforeHook(Record *record, const char *source, int location, TimestampTz now)
{
	TimestampTz message = GetCurrentStatementStartTimestamp();
	int64 us = 0;

	if (message != counted_message && IsFirstStatement(source, location))
	{
		us = AddSpan(record, TakeSlowParse(message));
		us += AddSpan(record, MeasureBind(message));
		us += AddSpan(record, MeasureSpan(message, now));
	}
	else if (profile_scope == PROFILE_ALL)
		us = AddUncountedLockWait(record, &parsing_label);
	counted_message = message;
	return us;
}
