/*
 * counters.c
 *	  The history's counters for dashboards, to which the worker adds. Readers read them without a lock. See shared.h.
 */
#include "postgres.h"

#include "history/shared.h"

/* A database that finds no element of by_database within this many probes is counted in by_database[0]. */
#define MAX_PROBES 32

DatabaseCounters *
EnsureDatabaseCounters(Oid database)
{
	DatabaseCounters *all = GetHistoryState()->counters.by_database;
	uint32 first = HashToSlot(MixKey(database, 0), COUNTED_DATABASES);

	for (uint32 probe = 0; probe < MAX_PROBES && OidIsValid(database); probe++)
	{
		DatabaseCounters *counters = &all[1 + (first + probe) % (COUNTED_DATABASES - 1)];

		if (!OidIsValid(counters->database))
			STORE(counters->database, database);
		if (counters->database == database)
			return counters;
	}
	return all;
}

static int64
PriorityOfCounter(const StatementCounter *counter)
{
	return counter->inherited_us + counter->us;
}

/* Returns a statement's counter. If it has none, it takes over the one with the lowest priority in the set. */
static StatementCounter *
EnsureCounter(CounterSet *set, int64 id)
{
	StatementCounter *lowest = set->counters;

	for (StatementCounter *counter = set->counters; counter < set->counters + COUNTERS_PER_SET; counter++)
	{
		if (counter->id == id)
			return counter;
		lowest = PriorityOfCounter(counter) < PriorityOfCounter(lowest) ? counter : lowest;
	}
	BeginChange(&set->changes);
	*lowest = (StatementCounter){id, 0, PriorityOfCounter(lowest)};
	EndChange(&set->changes);
	return lowest;
}

static void
AddToCounterOfId(CounterSet *sets, int64 id, int64 us)
{
	if (id != 0 && us != 0)
		AddToCounter(&EnsureCounter(&sets[(uint64) id % COUNTER_SETS], id)->us, us);
}

void
AddToStatementCounters(const StackNode *statement, int64 us)
{
	AddToCounterOfId(GetHistoryState()->counters.by_statement_id, statement->id, us);
	AddToCounterOfId(GetHistoryState()->counters.by_query_id, statement->query_id, us);
}
