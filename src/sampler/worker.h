/*
 * worker.h
 *	  The background worker that samples all backends of a server which preloads the library.
 */
#ifndef TSC_WORKER_H
#define TSC_WORKER_H

#include "sampler/mailbox.h"

typedef struct WorkerState
{
	Alarm alarm;
	pid_t pid;
	int64 stopped_ns; /* on the coarse clock; 0 if it has never run */
} WorkerState;

/* Work for the main thread. It returns the milliseconds until it is due again, and may be called sooner. */
typedef long (*Chore)(void);

/* For _PG_init, while preloading. */
extern void RegisterSamplerWorker(Chore other_work);

/* These two return NULL without shared memory. */
extern WorkerState *GetWorkerState(void);
extern Mailbox *GetMySharedMailbox(void);

extern Mailbox *GetSharedMailbox(int number);
extern bool WorkerMayReturnSoon(void);

#endif
