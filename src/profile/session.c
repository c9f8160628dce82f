/*
 * session.c
 *	  Keeps records for as long as something refers to them.
 *
 * Only NewRecord allocates; the rest may run while an error is on its way out.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "profile/profile.h"

int profile_scope = PROFILE_EXPLAIN;
int log_min_duration_ms = -1;
LaterStatements later_statements = LATER_UNPROFILED;
Record *held_record;

static Record *spare; /* so that a short statement allocates nothing */
static Record *last;
static Record *to_log;

/* Returns an empty record, which must be given to HoldRecord before anything can fail. */
Record *
NewRecord(void)
{
	Record *record = spare;

	spare = NULL;
	return likely(record) ? record : CreateRecord(TopMemoryContext);
}

static pg_noinline void
DropRecord(Record *record)
{
	if (spare)
		FreeRecord(record);
	else
		ClearRecord(spare = record);
}

/* Makes "holder" refer to a record, or with NULL to none, and lets go of what it held. */
void
HoldRecord(Record **holder, Record *record)
{
	Record *old = *holder;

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
	HoldRecord(&last, record);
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

/* Says that a statement is over. One that was only planned is not worth the log. */
void
EndRecord(Record *record)
{
	if (record->has_ended || (!record->ran_plan && record->summary.outcome <= OUTCOME_SUSPENDED))
		return;
	record->has_ended = true;
	if (record != held_record)
		QueueIfSlow(record, log_min_duration_ms);
}

/*
 * Returns NULL, or a record that lasts until the next call. It has left the queue,
 * so that one which cannot be logged is not tried again by the abort.
 */
const Record *
TakeRecordToLog(void)
{
	static Record *logging;

	if (likely(to_log == NULL && logging == NULL))
		return NULL;
	HoldRecord(&logging, to_log);
	if (logging)
	{
		logging->references--;
		to_log = logging->next_to_log;
	}
	return logging;
}
