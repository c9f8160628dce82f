/*
 * meters.c
 *	  Adds to the meters, and reads them without a lock.
 */
#include "postgres.h"

#include "history/meters.h"
#include "position/position.h"

static Meter *
EnsureMeter(Meter *set, int64 query_id)
{
	Meter *lowest = set;

	for (Meter *meter = set; meter < set + METERS_PER_SET; meter++)
	{
		if (meter->query_id == query_id)
			return meter;
		lowest = meter->us < lowest->us ? meter : lowest;
	}
	STORE(lowest->query_id, 0);
	__atomic_store_n(&lowest->inherited_us, lowest->us, __ATOMIC_RELEASE);
	__atomic_store_n(&lowest->query_id, query_id, __ATOMIC_RELEASE);
	return lowest;
}

void
AddToMeters(Meters *meters, WaitType type, int64 query_id, int64 us)
{
	Meter *meter = query_id != 0 ? EnsureMeter(meters->by_statement[(uint64) query_id % METER_SETS], query_id) : NULL;

	STORE(meters->by_type[type], meters->by_type[type] + us);
	if (meter)
		__atomic_store_n(&meter->us, meter->us + us, __ATOMIC_RELEASE);
}

void
ReadMeters(const Meter *set, Meter *copy)
{
	for (int i = 0; i < METERS_PER_SET; i++)
	{
		copy[i].query_id = __atomic_load_n(&set[i].query_id, __ATOMIC_ACQUIRE);
		copy[i].inherited_us = __atomic_load_n(&set[i].inherited_us, __ATOMIC_ACQUIRE);
		copy[i].us = __atomic_load_n(&set[i].us, __ATOMIC_ACQUIRE);
		if (LOAD(set[i].query_id) != copy[i].query_id)
			copy[i].query_id = 0;
		for (int earlier = 0; earlier < i; earlier++)
			if (copy[earlier].query_id == copy[i].query_id)
				copy[earlier].query_id = 0;
	}
}
