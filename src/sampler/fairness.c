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
#include "postgres.h"

#include "sampler/sampler.h"

#define ROUNDS_PER_READING 4
#define READINGS_REMEMBERED 16

/* The mean wait for a CPU from which looks are biased by more than the correction is. */
#define BIASING_DELAY_NS (20 * ONE_MICROSECOND)

/* Time is held for this many periods, each with a margin for the scheduler. */
#define MAX_HELD_PERIODS 16
#define PERIOD_MARGIN_NS ONE_MILLISECOND

void
NoteRound(SchedulingDelay *delay)
{
	SchedStat accounts;

	if (++delay->rounds < ROUNDS_PER_READING || !ReadSchedStat(delay->descriptor, &accounts))
		return;
	delay->mean_delay_ns +=
		((accounts.queued_ns - delay->queued_ns) / delay->rounds - delay->mean_delay_ns) / READINGS_REMEMBERED;
	delay->queued_ns = accounts.queued_ns;
	delay->rounds = 0;
}

bool
IsDelayed(const SchedulingDelay *delay)
{
	return delay->mean_delay_ns >= BIASING_DELAY_NS;
}

static int64_t
Withdraw(int64_t *credit, int64_t keep)
{
	int64_t amount = *credit > keep ? *credit - keep : 0;

	*credit -= amount;
	return amount;
}

/*
 * Returns the time that a look stands for, of the time since the last. A sleep
 * that no wait event has come for goes to the present look. Running that no look
 * has come for is given up, and counted as a miss.
 */
int64_t
WeighSample(CpuBalance *balance, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting)
{
	SchedStat before = balance->accounts;
	int64_t most = MAX_HELD_PERIODS * (period_ns + PERIOD_MARGIN_NS);
	int64_t ran;
	int64_t queued;

	balance->missed_ns = 0;
	if (balance->pid != pid)
	{
		CloseCpuBalance(balance);
		*balance = (CpuBalance){.pid = pid, .descriptor = OpenSchedStat(pid)};
		ReadSchedStat(balance->descriptor, &balance->accounts);
		return elapsed_ns;
	}
	if (!ReadSchedStat(balance->descriptor, &balance->accounts))
		return elapsed_ns;

	/* The accounts lag, so a balance can be negative for a while. */
	ran = balance->accounts.running_ns - before.running_ns;
	queued = balance->accounts.queued_ns - before.queued_ns;
	balance->running_ns += ran;
	balance->asleep_ns += elapsed_ns - ran - queued;

	if (!is_waiting)
		return queued + Withdraw(&balance->running_ns, 0) + Withdraw(&balance->asleep_ns, most);
	if (balance->running_ns > most)
		balance->missed_ns = Withdraw(&balance->running_ns, 0);
	return queued + Withdraw(&balance->asleep_ns, 0);
}

int64_t
HeldTime(const CpuBalance *balance)
{
	return balance->running_ns + balance->asleep_ns;
}

void
CloseCpuBalance(CpuBalance *balance)
{
	if (balance->pid != 0 && balance->descriptor >= 0)
		close(balance->descriptor);
	*balance = (CpuBalance){0};
}
