/*
 * fairness.h
 *	  Undoing the scheduler's bias on a machine where the sampler has to wait for a CPU.
 */
#ifndef TSC_FAIRNESS_H
#define TSC_FAIRNESS_H

#include "clock/scheduler.h"

/* What is known of the sampler's own waits for a CPU. */
typedef struct Crowding
{
	int descriptor;
	int rounds; /* since the last reading */
	int64_t queued_ns;
	int64_t mean_delay_ns;
} Crowding;

/* One backend's time that no look has been given yet. */
typedef struct Ledger
{
	pid_t pid; /* 0 while it is closed */
	int descriptor;
	CpuAccounts accounts;
	int64_t running_ns;
	int64_t asleep_ns;
	int64_t missed_ns; /* the running time that the last look gave up */
} Ledger;

extern void NoteRound(Crowding *crowding);
extern bool IsCrowded(const Crowding *crowding);

extern int64_t WeighLook(Ledger *ledger, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting);
extern int64_t HeldTime(const Ledger *ledger);
extern void CloseLedger(Ledger *ledger);

#endif
