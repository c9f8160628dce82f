/*
 * meters.h
 *	  Totals that only rise, for dashboards. The sums do not: their steps expire, and their rows are folded.
 *
 * A new statement takes the lowest meter of its set, and counts on from there. So one
 * that loses its meter and comes back has no less than it had.
 */
#ifndef TSC_METERS_H
#define TSC_METERS_H

#include "report/wait_types.h"

#define METER_SETS 256
#define METERS_PER_SET 8

typedef struct Meter
{
	int64 query_id; /* 0 while it is unused or changes hands */
	int64 us;
	int64 inherited_us;
} Meter;

typedef struct Meters
{
	int64 by_type[WAIT_TYPES];
	Meter by_statement[METER_SETS][METERS_PER_SET];
} Meters;

/* For the worker. Takes 0 for a statement without an id. */
extern void AddToMeters(Meters *meters, WaitType type, int64 query_id, int64 us);

/* Copies a set. A meter that was changing hands, or that repeats a statement, comes with the id 0. */
extern void ReadMeters(const Meter *set, Meter *copy);

#endif
