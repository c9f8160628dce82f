/*
 * session.c
 *	  Keeps the session's records for as long as something refers to them, and queues slow ones for the log.
 *
 * A record is the profile of one statement; see record.h. Several things may need the same record, and each may be the
 * last to finish with it: the statement's query, the session's last profile, the queue for the log, and others. So
 * records are reference-counted, and live in TopMemoryContext.
 *
 * Only NewRecord allocates memory. The other functions may run during error cleanup.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "profile/profile.h"

int profile_scope = PROFILE_EXPLAIN;
int log_min_duration_ms = -1;
LaterStatements later_statements = LATER_UNPROFILED;
Record *held_record;

static Record *spare;	/* an empty record kept for reuse, so that a short statement allocates nothing */
static Record *last;	/* the session's last profile */
static Record *to_log;	/* list of the records to log, newest first; it holds a reference to each */
static Record *logging; /* what TakeRecordToLog returned last */

Record *
NewRecord(void)
{
	Record *record = spare;

	spare = NULL;
	return likely(record) ? record : CreateRecord(TopMemoryContext);
}

/* Disposes of a record that has lost its last reference. It becomes the spare if there is none. */
static pg_noinline void
DropRecord(Record *record)
{
	if (spare)
		FreeRecord(record);
	else
		ClearRecord(spare = record);
}

void
SetRecordRef(Record **holder, Record *record)
{
	Record *old = *holder;

	Assert(old == NULL || old->references > 0);
	if (record)
		record->references++;
	*holder = record;
	if (old && --old->references == 0)
		DropRecord(old);
}

Record *
GetLastRecord(void)
{
	return last;
}

void
SetLastRecord(Record *record)
{
	SetRecordRef(&last, record);
	later_statements = record ? LATER_NONE : LATER_UNPROFILED;
}

void
QueueIfSlow(Record *record, int min_duration_ms)
{
	if (min_duration_ms < 0 || record->summary.elapsed_ns < min_duration_ms * ONE_MILLISECOND)
		return;
	record->references++;
	record->next_to_log = to_log;
	to_log = record;
}

void
EndRecord(Record *record)
{
	if (record->has_ended || (!record->ran_plan && record->summary.outcome <= OUTCOME_SUSPENDED))
		return;
	record->has_ended = true;
	if (record != held_record)
		QueueIfSlow(record, log_min_duration_ms);
}

/* Releases the record that was logged last, and replaces it by the first of the queue. */
static pg_noinline const Record *
AdvanceQueue(void)
{
	SetRecordRef(&logging, to_log);
	if (logging)
	{
		logging->references--; /* the queue's reference */
		to_log = logging->next_to_log;
	}
	return logging;
}

const Record *
TakeRecordToLog(void)
{
	return likely(to_log == NULL && logging == NULL) ? NULL : AdvanceQueue();
}
