/*
 * weights.c
 *	  A look stands for the time since the last, unless the worker has to wait for a CPU.
 *
 * Then the kernel's accounts weigh it; see sampler/fairness.c. A ledger stays open
 * through a backend's idle looks, and holds all its CPU time for its statements,
 * because a late look tends to find it just after one. If that statement was in
 * progress when the look was due, the backend counts as running.
 *
 * A worker with a short slice does without. Its looks are as fair as the accounts,
 * and unlike those do not take a hypervisor's theft for sleep.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "history/store.h"
#include "history/worker.h"
#include "sampler/sampler.h"
#include "shmem.h"

/* Ledgers stay open for so many rounds after the worker was last crowded, or their backend last at work. */
#define LINGER_ROUNDS 500

/* Each takes a descriptor. With more backends at work, few of them can be on the worker's CPU. */
#define MAX_BALANCES 64

typedef struct Account
{
	CpuBalance balance;
	int idle_rounds;
	uint64 last_running; /* a name's key, or 0 */
} Account;

static Account *accounts;
static SchedulingDelay delay;
static int delayed_rounds;
static int open_balances;
static int64 period;
static TimestampTz due_at;

void
BeginWeighing(int64 period_ns, int64 late_ns)
{
	if (accounts == NULL)
	{
		accounts = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(Account));
		delay.descriptor = MayAskForShortSlice() && AskForShortSlice() ? -1 : OpenSchedStat(0);
	}
	UpdateSchedulingDelay(&delay);
	delayed_rounds = IsDelayed(&delay) ? LINGER_ROUNDS : Max(delayed_rounds - 1, 0);
	period = period_ns;
	due_at = GetCurrentTimestamp() - late_ns / ONE_MICROSECOND;
}

static bool
HasEndedSinceDue(int number)
{
	BackendStatus status = ReadStatus(&ProcGlobal->allProcs[number]);

	return !IsAtWork(&status) && status.message <= due_at && due_at < status.state_start;
}

static Weight
Owe(const Account *account, int64 ns, int64 owed_ns)
{
	uint32 node = owed_ns > 0 && account->last_running != 0 ? FindStackNode(GetSharedStore(), account->last_running)
															: NO_STACK_NODE;

	return (Weight){Max(ns, 0) / ONE_MICROSECOND, node == NO_STACK_NODE ? 0 : owed_ns / ONE_MICROSECOND, node};
}

Weight
WeighBackend(int number, pid_t pid, const BackendSample *sample, int64 elapsed_ns)
{
	Account *account = &accounts[number];
	CpuBalance *balance = &account->balance;
	bool is_at_work = sample->kind != SAMPLE_IDLE;
	bool is_running = is_at_work && sample->event == 0;
	int64 ns;

	if (balance->pid == 0 && (!is_at_work || delayed_rounds == 0 || open_balances == MAX_BALANCES))
		return (Weight){elapsed_ns / ONE_MICROSECOND};
	account->idle_rounds = is_at_work ? 0 : account->idle_rounds + 1;
	if (balance->pid != 0 && (balance->pid != pid || delayed_rounds == 0 || account->idle_rounds > LINGER_ROUNDS))
	{
		Weight last = Owe(account, elapsed_ns, balance->running_ns);

		CloseCpuBalance(balance);
		open_balances--;
		return last;
	}

	if (balance->pid == 0)
	{
		open_balances++;
		account->last_running = 0;
	}
	if (!is_at_work && HasEndedSinceDue(number))
		return Owe(account, 0, WeighSample(balance, pid, elapsed_ns, period, false));
	ns = WeighSample(balance, pid, elapsed_ns, period, !is_running);
	if (is_running && sample->kind == SAMPLE_RESOLVED)
		account->last_running = GetSharedStore()->nodes[sample->node].key;
	return Owe(account, ns, balance->missed_ns);
}
