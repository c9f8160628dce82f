/*
 * request.h
 *	  The backend's side of sampling: asking for samples, and collecting them.
 *
 * Nothing here allocates or fails, but for PrepareRequests and DescribeSampler.
 */
#ifndef TSC_REQUEST_H
#define TSC_REQUEST_H

#include "sampler/mailbox.h"

/* What the sampler has left since the last collection. */
typedef struct Collection
{
	uint32 looks;
	int64 uncovered_ns;	 /* the time that no look stands for yet */
	bool has_missed;	 /* the looks of this request leave out some time in which the process ran */
	bool has_ended;		 /* no more will come */
	const char *problem; /* why they cannot be trusted for times */
	int count;
	Sample samples[MAX_SAMPLES];
} Collection;

/* A process's CPU clock at one time of the system clock. */
typedef struct CpuReading
{
	int64 cpu_ns; /* 0 if there is no reading */
	int64 read_ns;
} CpuReading;

/* Call it once, after SharePosition. */
extern void PrepareRequests(void);

/* Begins a request, or raises the purpose of the open one. Returns NULL, or why no sample will come. */
extern const char *AskForSamples(Purpose purpose, int64 interval_ns);
extern void StopAskingForSamples(void);

/* These need an open request. */
extern bool SamplesAreWaiting(void);
extern void CollectSamples(Collection *collection);

/* The sampler's reading, from the second look of the open request, and one of now. */
extern CpuReading GetSamplersCpuReading(const Mailbox *mailbox);
extern CpuReading TakeCpuReading(const Mailbox *mailbox);
extern const Mailbox *GetMyMailbox(void);

/* For the status. */
extern const char *WhyNoSampler(void);
extern const char *DescribeSampler(void);

#endif
