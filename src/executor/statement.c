/*
 * statement.c
 *	  Follows a client's statement from hook to hook.
 *
 * Nothing ties planning to the execution that follows, and other messages may
 * come between them. So the newest record is "expected" to go on, and the next
 * hook takes it up if it has the same text. From ExecutorStart on, the query
 * holds it. The record's clock runs only while a frame of it is open.
 */
#include "postgres.h"

#include "compat.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "common/hashfn.h"
#include "parser/scansup.h"
#include "utils/timestamp.h"

#include "executor/running.h"
#include "executor/statement.h"

/* The CPU clock takes a system call. So it is read at most this often, and counts only for runs that dwarf that. */
#define CPU_READ_NS (2 * ONE_MILLISECOND)
#define CPU_SPAN_NS (20 * ONE_MILLISECOND)

/* A Parse message that takes less is not worth remembering. */
#define SLOW_PARSE_US 200

static Record *expected;
static TimestampTz expected_in; /* the transaction's start */

static Record *open_record;
static int64 cpu_ns;
static int64 cpu_read_ns;

/* The start of the last message whose time before our first hook has been counted. */
static TimestampTz counted_message;

/* The client's statement that was parsed last. */
static struct
{
	TimestampTz message;
	const char *source; /* only to compare with */
	int location;
	int length;
} parsed;

static struct
{
	TimestampTz message;
	TimestampTz transaction;
	uint64 source;
	int64 us;
} slow_parse;

static uint64
HashText(const char *text, size_t length)
{
	return hash_bytes_extended((const unsigned char *) text, (int) length, 0);
}

/* A portal has a copy of its client's text. */
bool
IsClientText(const char *source)
{
	return source && debug_query_string && (source == debug_query_string || strcmp(source, debug_query_string) == 0);
}

/*
 * Takes a statement's location and length as core has them. Other modules may pass
 * a text that they do not fit. A rule's action and a worker's plan have none, and
 * get no text rather than that of other statements, which may hold a password.
 */
StatementText
CutStatement(const char *source, int location, int length)
{
	StatementText text = {.source = source, .start = source ? source : ""};
	bool is_located;

	if (location < 0 && source == parsed.source && parsed.message == GetCurrentStatementStartTimestamp())
	{
		location = parsed.location;
		length = parsed.length;
	}
	is_located = source && location >= 0 && (source == debug_query_string || strnlen(source, location) == location);
	text.start += is_located ? location : 0;
	text.length = (int) (is_located && length > 0 ? strnlen(text.start, length) : strlen(text.start));

	while (text.length > 0 && scanner_isspace(text.start[0]))
		text.start++, text.length--;
	while (text.length > 0 && (scanner_isspace(text.start[text.length - 1]) || text.start[text.length - 1] == ';'))
		text.length--;
	if (!is_located && memchr(text.start, ';', text.length))
		text.length = 0;
	return text;
}

/* The plan within a utility statement does not know where in the source text that is. */
StatementText
CutPlannedStatement(const Frame *frame, const char *source, int location, int length)
{
	StatementText text = Carries(frame->outer, source)
		? CutStatement(source, frame->outer->carried_location, frame->outer->carried_length)
		: CutStatement(source, location, length);

	text.first_in_message = frame->record == NULL && !IsParallelWorker() && IsFirstStatement(&text);
	return text;
}

/* A semicolon in a leading comment also makes this false, which loses a row but shows no wrong one. */
bool
IsFirstStatement(const StatementText *text)
{
	return text->source && memchr(text->source, ';', text->start - text->source) == NULL;
}

/* Over the extended protocol, parsing and its lock waits are a message of their own, which may reach no other hook. */
void
NoteParsed(const char *source, const Query *query)
{
	int64 us = GetCurrentTimestamp() - GetCurrentStatementStartTimestamp();

	parsed.message = GetCurrentStatementStartTimestamp();
	parsed.source = source;
	parsed.location = query->stmt_location;
	parsed.length = query->stmt_len;
	if (us < SLOW_PARSE_US || GetCurrentStatementStartTimestamp() == counted_message ||
		GetCurrentStatementStartTimestamp() == slow_parse.message)
		return;
	slow_parse.message = GetCurrentStatementStartTimestamp();
	slow_parse.transaction = GetCurrentTransactionStartTimestamp();
	slow_parse.source = HashText(source, strlen(source));
	slow_parse.us = us;
}

/* Returns the microseconds that the client's statement took before this hook, and that are not yet counted. */
static int64
TakeTimeBeforeHook(const StatementText *text, TimestampTz now)
{
	TimestampTz message = GetCurrentStatementStartTimestamp();
	int64 us = 0;

	if (text->first_in_message && message != counted_message)
	{
		us = Max(now - message, 0);
		if (unlikely(slow_parse.us > 0) && slow_parse.message != message &&
			slow_parse.transaction == GetCurrentTransactionStartTimestamp() &&
			slow_parse.source == HashText(debug_query_string, strlen(debug_query_string)))
			us += slow_parse.us;
		slow_parse.us = 0;
	}
	counted_message = message;
	return us;
}

static int32
AddStatement(Record *record, int32 caller, uint64 key, const StatementText *text, Oid role)
{
	static const char unknown[] = "(a statement without text)";
	int32 index = text->length > 0 ? AddEntry(record, caller, key, ENTRY_STATEMENT, text->start, text->length)
								   : AddEntry(record, caller, key, ENTRY_STATEMENT, unknown, sizeof(unknown) - 1);

	if (index != record->overflow)
		record->entries[index].role = role;
	record->summary.has_several_roles |= role != record->entries[TOP_ENTRY].role;
	return index;
}

void
StopExpecting(const Record *record)
{
	if (record == expected)
		HoldRecord(&expected, NULL);
}

/* Takes up the expected record, or begins a new one. */
static Record *
FindTopRecord(const StatementText *text, const StatementKey *key)
{
	uint64 top_key = MixKey(key->text, key->role);
	TimestampTz now = GetCurrentTimestamp();
	int64 before_us = TakeTimeBeforeHook(text, now);

	if (expected == NULL || expected->count == 0 || expected->entries[TOP_ENTRY].key != top_key ||
		expected_in != GetCurrentTransactionStartTimestamp())
	{
		if (expected)
			EndRecord(expected);
		HoldRecord(&expected, NULL);
		HoldRecord(&expected, NewRecord());
		expected_in = GetCurrentTransactionStartTimestamp();
		AddStatement(expected, NO_ENTRY, top_key, text, key->role);
		expected->entries[TOP_ENTRY].loops = 1;
		expected->summary.began = now - before_us;
		expected->summary.has_waits = ModeUsesTicks(timing_mode);
		expected->has_ended = IsParallelWorker(); /* the leader logs */
	}
	if (before_us > 0)
	{
		int32 index = EnsureEntry(expected, TOP_ENTRY, ENTRY_OTHER, PARSING_LABEL);

		expected->entries[index].unsampled = true;
		expected->entries[index].self_ns += before_us * ONE_MICROSECOND;
		expected->summary.elapsed_ns += before_us * ONE_MICROSECOND;
	}
	return expected;
}

/*
 * The first shape to run takes the entry that the text alone leads to, which is
 * where planning starts out. An entry's shape is the key of its start-up.
 */
static int32
FindInnerStatement(Record *record, int32 caller, const StatementText *text, const StatementKey *key)
{
	uint64 entry_key = MixKey(key->text, key->role);
	int32 index = FindEntryOfRole(record, caller, &entry_key, ENTRY_STATEMENT, key->role);

	if (index != NO_ENTRY && key->shape != 0 && record->entries[index].loops > 0 &&
		FindEntry(record, index, key->shape) == NO_ENTRY)
	{
		entry_key = MixKey(entry_key, key->shape);
		index = FindEntryOfRole(record, caller, &entry_key, ENTRY_STATEMENT, key->role);
	}
	return index != NO_ENTRY ? index : AddStatement(record, caller, entry_key, text, key->role);
}

/*
 * Points a frame that has not been entered at its statement: a new record's top,
 * the utility statement that carries it, or an entry under the running call.
 * Completes the key. Returns false if the statement is not profiled.
 */
bool
PlaceStatement(Frame *frame, const StatementText *text, StatementKey *key, bool may_begin)
{
	if (!ProfilingIsOn() || (frame->record == NULL && !may_begin))
		return false;
	if (!OidIsValid(key->role))
	{
		key->text = HashText(text->start, text->length);
		key->role = GetUserId();
	}

	if (frame->record == NULL)
	{
		frame->record = FindTopRecord(text, key);
		frame->statement = TOP_ENTRY;
	}
	else if (Carries(frame->outer, text->source) && frame->outer->statement != NO_ENTRY &&
		frame->record->entries[frame->outer->statement].role == key->role)
		frame->statement = frame->outer->statement;
	else
		frame->statement = FindInnerStatement(frame->record, frame->entry, text, key);
	frame->entry = frame->statement;
	return true;
}

int32
EnsureStartUp(const Frame *frame, const StatementKey *key)
{
	int32 index = FindEntry(frame->record, frame->statement, key->shape);

	if (index != NO_ENTRY)
		return index;
	return AddEntry(frame->record, frame->statement, key->shape, ENTRY_OTHER, "Start-up", strlen("Start-up"));
}

/* Starts the record's clock, and shows it to watchers. Cannot fail. */
void
ResumeStatement(Record *record, int64 now_ns)
{
	HoldRecord(&open_record, record);
	record->resumed_ns = now_ns;
	if (now_ns - cpu_read_ns > CPU_READ_NS)
	{
		cpu_ns = ReadCpuClock();
		cpu_read_ns = now_ns;
	}
	record->summary.outcome = OUTCOME_RUNNING;
	SetSharedPosition(OpenSlot(record, now_ns, cpu_ns));
}

/* Stops the clock when the record's outermost frame has ended with this outcome. Cannot fail. */
void
PauseStatement(const Frame *frame, Outcome outcome)
{
	Record *record = frame->record;
	int64 ns = ReadSystemClock() - record->resumed_ns;

	if (IsWatchable())
	{
		SetSharedPosition(NULL);
		CloseSlot();
	}
	record->summary.elapsed_ns += ns;
	if (ns >= CPU_SPAN_NS)
	{
		record->summary.cpu_ns += Min(ReadCpuClock() - cpu_ns, ns);
		record->summary.cpu_span_ns += ns;
	}

	record->summary.outcome = outcome == OUTCOME_SUSPENDED && record->has_ended ? OUTCOME_FINISHED : outcome;
	if (record->ran_plan && !record->is_reader && (frame->query || outcome != OUTCOME_SUSPENDED))
		SetLastRecord(record);
	if (outcome != OUTCOME_SUSPENDED)
	{
		EndRecord(record);
		StopExpecting(record);
	}
	HoldRecord(&open_record, NULL);
}

/* Says that a query will do no more. Its record ends, unless a utility statement or a rule has more. */
void
EndStatement(Record *record, bool finished)
{
	if (record == open_record || record == expected)
		return;
	if (finished && record->summary.outcome == OUTCOME_SUSPENDED)
		record->summary.outcome = OUTCOME_FINISHED;
	EndRecord(record);
}

/* Keeps the statement that calls this from replacing the last profile, and its queries from counting as the last. */
void
NoteReader(void)
{
	if (open_record)
		open_record->is_reader = true;
	for (const Frame *frame = running.frame; frame; frame = frame->outer)
		if (frame->query)
			frame->query->is_reader = true;
}
