/*
 * history.c
 *	  Keeps records for as long as something refers to them.
 *
 * Only NewRecord and LogEndedRecords allocate; the rest may run while an error
 * is on its way out.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "clock/system.h"
#include "profile/history.h"
#include "profile/log.h"

/* A record no larger than this is kept for the next statement, which then allocates nothing. */
#define SPARE_ENTRIES 64
#define SPARE_TEXT_BYTES 16384

int profile_scope = PROFILE_EXPLAIN;
int log_min_duration_ms = -1;

static Record *spare;
static Record *last;
static Record *to_log;

/* Returns an empty record, which must be given to HoldRecord before anything can fail. */
Record *
NewRecord(void)
{
	static MemoryContext context;
	Record *record = spare;

	if (context == NULL)
		context = AllocSetContextCreate(TopMemoryContext, "pg_tsc_instr profiles", ALLOCSET_SMALL_SIZES);
	if (record == NULL)
		return CreateRecord(context);
	spare = NULL;
	ClearRecord(record);
	return record;
}

/* Makes "holder" refer to a record, or with NULL to none, and lets go of what it held. */
void
HoldRecord(Record **holder, Record *record)
{
	Record *old = *holder;

	if (record)
		record->references++;
	*holder = record;
	if (old == NULL || --old->references > 0)
		return;
	if (spare == NULL && old->capacity <= SPARE_ENTRIES && old->text_capacity <= SPARE_TEXT_BYTES)
		spare = old;
	else
		FreeRecord(old);
}

const Record *
GetLastRecord(void)
{
	return last;
}

void
SetLastRecord(Record *record)
{
	HoldRecord(&last, record);
}

/* Says that a statement is over, and queues it for the log if it took long enough. */
void
EndRecord(Record *record)
{
	if (record->has_ended || !record->ran_plan)
		return;
	record->has_ended = true;
	if (log_min_duration_ms >= 0 && record->summary.elapsed_ns >= log_min_duration_ms * ONE_MILLISECOND)
	{
		record->references++;
		record->next_to_log = to_log;
		to_log = record;
	}
}

/* A record leaves the queue first, so that one which cannot be logged is not tried again by the abort. */
void
LogEndedRecords(void)
{
	static Record *logging;

	while (unlikely(to_log))
	{
		HoldRecord(&logging, to_log);
		logging->references--;
		to_log = logging->next_to_log;

		HOLD_INTERRUPTS();
		LogProfile(logging);
		RESUME_INTERRUPTS();
		HoldRecord(&logging, NULL);
	}
}
