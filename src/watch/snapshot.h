/*
 * snapshot.h
 *	  Reading another process's slot.
 */
#ifndef TSC_SNAPSHOT_H
#define TSC_SNAPSHOT_H

#include "profile/slot.h"
#include "sampler/blockers.h"

/* A slot, and what its process was doing, at one moment. */
typedef struct SlotSnapshot
{
	Slot *slot; /* a private copy */
	int number;
	Position position;
	Sample samples[MAX_SAMPLES]; /* that it has not collected yet */
	CpuReading cpu;
	int64 taken_ns;	   /* system clock */
	uint32 wait_event; /* 0 unless it is open and waiting */

	/* Set by RebuildRecord: the row for the slot's announced statement, or NO_ROW. */
	int32 parallel_statement;
} SlotSnapshot;

/* Returns false if the slot kept changing. */
extern bool TakeSlotSnapshot(int number, SlotSnapshot *snapshot);

/* Brings an open slot's times up to the moment of the snapshot. The slot must have an item. */
extern Record *RebuildRecord(SlotSnapshot *snapshot);

#endif
