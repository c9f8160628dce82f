/*
 * store.h
 *	  The history's shared memory. Only the worker writes it, but for the two requests.
 *
 * Nobody locks it. The generation is odd while the worker changes the sums in any
 * other way than by adding, and a copy is good if it was even and the same before and after.
 */
#ifndef TSC_STORE_H
#define TSC_STORE_H

#include "storage/latch.h"

#include "history/meters.h"
#include "history/sums.h"

#define HISTORY_MEMORY_SETTING "pg_tsc_instr.history_memory"
#define MAX_LIVE_SAMPLES 64

typedef struct Store
{
	uint32 generation; /* 0 until the file has been read */
	Latch *latch;	   /* the worker's, while it runs */
	int64 period_us;
	int64 late_us;
	int64 most_late_us;
	Meters meters;

	/* Readers ask for the latest counts by adding to the first, and for a reset by setting the last. */
	uint32 requests;
	uint32 answered;
	TimestampTz reset_wanted;
} Store;

/* The looks that found the same, in the statement that a backend is running. */
typedef struct LiveSample
{
	uint64 name; /* a key */
	uint32 event;
	bool is_workers;
	int64 us;
} LiveSample;

/* What the worker keeps of each backend. It outlasts the worker, and the backend. */
typedef struct Watched
{
	uint32 seen_serial;
	uint32 seen_losses[COUNT_CLASSES];

	uint32 changes; /* odd while the rest is written */
	pid_t pid;		/* 0 unless it was at work in the last look */
	TimestampTz message;
	TimestampTz began;
	uint64 top; /* a key, as is the next */
	uint64 innermost;
	int64 rest_us; /* of the samples that had to make way */
	int count;
	LiveSample samples[MAX_LIVE_SAMPLES];
} Watched;

extern int history_memory_mb;

/* For _PG_init, while preloading. Returns whether there is a history. */
extern bool RequestStore(void);

/* Returns NULL if there is no history. Otherwise the rest may be called. */
extern Store *GetStore(void);
extern Sums *GetSharedSums(void);
extern Watched *GetWatched(int number);

/* For the worker, around a change. */
extern void BeginRewriting(void);
extern void EndRewriting(void);

/* For the worker, before each path of names and its cells. May compact the sums. */
extern void MakeRoom(void);

/* For a reader, around its copying. The first waits, and can be cancelled. */
extern uint32 BeginReading(void);
extern bool ReadingWasGood(uint32 generation);

/* Has the worker take all counts, and any reset. Waits for that only briefly. */
extern void AskWorker(void);

/* Copies the steps that overlap these times. It is one allocation, which begins with the census. */
extern Sums CopySums(TimestampTz since, TimestampTz until);

#endif
