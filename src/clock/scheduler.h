/*
 * scheduler.h
 *	  Sleeping and waking on time, and the kernel's accounts of where a process's time went.
 *
 * All but MayAskForShortSlice allocate nothing, so a thread may call them.
 */
#ifndef TSC_SCHEDULER_H
#define TSC_SCHEDULER_H

#include <stdbool.h>

#include "system.h"

typedef struct CpuAccounts
{
	int64_t running_ns; /* of a process that is on a CPU now, this may lag by a scheduler tick */
	int64_t queued_ns;	/* ready to run, but not running */
} CpuAccounts;

/* Sleeps while the word, which may be in shared memory, has this value. May return early. */
extern void SleepOnWord(const uint32_t *word, uint32_t value, int64_t ns);
extern void WakeSleeperOnWord(uint32_t *word);

/* A thread with a short slice takes the CPU from others as soon as it wakes. Linux grants one from 6.12. */
extern bool MayAskForShortSlice(void);
extern bool AskForShortSlice(void);

/* Returns a descriptor, or -1 where the kernel does not tell. Pid 0 is the calling thread. */
extern int OpenAccounts(pid_t pid);
extern bool ReadAccounts(int descriptor, CpuAccounts *accounts);
extern int64_t ReadQueuedNs(void);

/* A clock of this process's CPU time that others can read, and one of this thread's that its process can. */
extern clockid_t CpuClockOfProcess(void);
extern clockid_t CpuClockOfThread(void);

/* Takes a system call. Returns 0 if the clock cannot be read. */
extern int64_t ReadCpuClock(clockid_t id);

#endif
