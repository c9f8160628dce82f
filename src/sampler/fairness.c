/*
 * fairness.c
 *	  Weighs looks by the kernel's accounts.
 *
 * A sampler that wakes on a backend's CPU, and cannot take it, runs when that
 * backend next sleeps. It then sees too many waits. So the time that the backend
 * ran is held for a look that finds it running, and the time that it slept for one
 * that finds it waiting. Its time in the run queue goes to the present look.
 *
 * This takes a system call a look, and shows a read from the kernel's cache as
 * running. So it is done only while the sampler does have to wait.
 */
#include "sampler/fairness.h"

#define ROUNDS_PER_READING 4
#define READINGS_REMEMBERED 16

/* The mean wait for a CPU from which looks are biased by more than the correction is. */
#define CROWDED_DELAY_NS (20 * ONE_MICROSECOND)

/* Time is held for this many periods, each with a margin for the scheduler. */
#define MAX_HELD_PERIODS 16
#define PERIOD_MARGIN_NS ONE_MILLISECOND

void
NoteRound(Crowding *crowding)
{
	CpuAccounts accounts;

	if (++crowding->rounds < ROUNDS_PER_READING || !ReadAccounts(crowding->descriptor, &accounts))
		return;
	crowding->mean_delay_ns +=
		((accounts.queued_ns - crowding->queued_ns) / crowding->rounds - crowding->mean_delay_ns) / READINGS_REMEMBERED;
	crowding->queued_ns = accounts.queued_ns;
	crowding->rounds = 0;
}

bool
IsCrowded(const Crowding *crowding)
{
	return crowding->mean_delay_ns >= CROWDED_DELAY_NS;
}

static int64_t
Withdraw(int64_t *balance, int64_t keep)
{
	int64_t amount = *balance > keep ? *balance - keep : 0;

	*balance -= amount;
	return amount;
}

/*
 * Returns the time that a look stands for, of the time since the last. A sleep
 * that no wait event has come for goes to the present look. Running that no look
 * has come for is given up, and counted as a miss.
 */
int64_t
WeighLook(Ledger *ledger, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting)
{
	CpuAccounts before = ledger->accounts;
	int64_t most = MAX_HELD_PERIODS * (period_ns + PERIOD_MARGIN_NS);
	int64_t ran;
	int64_t queued;

	ledger->missed_ns = 0;
	if (ledger->pid != pid)
	{
		CloseLedger(ledger);
		*ledger = (Ledger){.pid = pid, .descriptor = OpenAccounts(pid)};
		ReadAccounts(ledger->descriptor, &ledger->accounts);
		return elapsed_ns;
	}
	if (!ReadAccounts(ledger->descriptor, &ledger->accounts))
		return elapsed_ns;

	/* The accounts lag, so a balance can be negative for a while. */
	ran = ledger->accounts.running_ns - before.running_ns;
	queued = ledger->accounts.queued_ns - before.queued_ns;
	ledger->running_ns += ran;
	ledger->asleep_ns += elapsed_ns - ran - queued;

	if (!is_waiting)
		return queued + Withdraw(&ledger->running_ns, 0) + Withdraw(&ledger->asleep_ns, most);
	if (ledger->running_ns > most)
		ledger->missed_ns = Withdraw(&ledger->running_ns, 0);
	return queued + Withdraw(&ledger->asleep_ns, 0);
}

int64_t
HeldTime(const Ledger *ledger)
{
	return ledger->running_ns + ledger->asleep_ns;
}

void
CloseLedger(Ledger *ledger)
{
	if (ledger->pid != 0 && ledger->descriptor >= 0)
		close(ledger->descriptor);
	*ledger = (Ledger){0};
}
