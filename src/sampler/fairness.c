/*
 * fairness.c
 *	  Corrects the bias of samples when the sampler has to wait for a CPU.
 *
 * If the sampler wakes on a backend's CPU and cannot preempt the backend, it runs only when the backend next sleeps. It
 * then sees too many waits and too little running. To correct that, we read from the kernel's schedstat file how long
 * the backend really ran, and keep a CpuBalance. The time that the backend ran is held for the next sample that finds
 * it running. The time that it slept is held for the next sample that finds it waiting. Its time in the run queue goes
 * to the current sample.
 *
 * The correction costs a system call per sample. It also counts a wait that uses the CPU, such as a read from the
 * kernel's page cache, as running. It is therefore used only while the sampler really is delayed; see IsDelayed.
 *
 * This code runs on the sampler's thread, so it must not call into PostgreSQL.
 */
#include "postgres.h"

#include "sampler/sampler.h"

/*
 * The sampler reads its own schedstat once in ROUNDS_PER_READING rounds, and averages over about READINGS_REMEMBERED
 * readings.
 */
#define ROUNDS_PER_READING 4
#define READINGS_REMEMBERED 16

/* From this mean wait for a CPU, uncorrected samples are more biased than corrected ones. */
#define BIASING_DELAY_NS (20 * ONE_MICROSECOND)

/*
 * A balance holds up to this many sampling periods of each kind of time. Each period counts with a margin, because the
 * scheduler wakes the sampler late, which makes a short period much longer than was asked for.
 */
#define MAX_HELD_PERIODS 16
#define PERIOD_MARGIN_NS ONE_MILLISECOND

void
UpdateSchedulingDelay(SchedulingDelay *delay)
{
	SchedStat schedstat;

	if (++delay->rounds < ROUNDS_PER_READING || !ReadSchedStat(delay->descriptor, &schedstat))
		return;
	delay->mean_delay_ns +=
		((schedstat.queued_ns - delay->queued_ns) / delay->rounds - delay->mean_delay_ns) / READINGS_REMEMBERED;
	delay->queued_ns = schedstat.queued_ns;
	delay->rounds = 0;
}

bool
IsDelayed(const SchedulingDelay *delay)
{
	return delay->mean_delay_ns >= BIASING_DELAY_NS;
}

/* Takes whatever exceeds "keep" out of *credit, and returns it. */
static int64_t
Withdraw(int64_t *credit, int64_t keep)
{
	int64_t amount = *credit > keep ? *credit - keep : 0;

	*credit -= amount;
	return amount;
}

/*
 * Held time is limited to max_held_ns. A backend can sleep without reporting a wait event, so sleep beyond the limit
 * goes to the current sample even though that found the backend running. Running time that passes the limit is all
 * dropped, because no sample tells where it was spent; missed_ns reports it.
 */
int64_t
WeighSample(CpuBalance *balance, pid_t pid, int64_t elapsed_ns, int64_t period_ns, bool is_waiting)
{
	SchedStat before = balance->schedstat;
	int64_t max_held_ns = MAX_HELD_PERIODS * (period_ns + PERIOD_MARGIN_NS);
	int64_t ran;
	int64_t queued;

	balance->missed_ns = 0;
	if (balance->pid != pid)
	{
		CloseCpuBalance(balance);
		*balance = (CpuBalance){.pid = pid, .descriptor = OpenSchedStat(pid)};
		ReadSchedStat(balance->descriptor, &balance->schedstat);
		return elapsed_ns;
	}
	if (!ReadSchedStat(balance->descriptor, &balance->schedstat))
		return elapsed_ns;

	/* The kernel's totals lag, so a balance can be negative for a while. */
	ran = balance->schedstat.running_ns - before.running_ns;
	queued = balance->schedstat.queued_ns - before.queued_ns;
	balance->running_ns += ran;
	balance->asleep_ns += elapsed_ns - ran - queued;

	if (!is_waiting)
		return queued + Withdraw(&balance->running_ns, 0) + Withdraw(&balance->asleep_ns, max_held_ns);
	if (balance->running_ns > max_held_ns)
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
