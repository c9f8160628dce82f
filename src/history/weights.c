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

#include "history/status.h"
#include "history/store.h"
#include "history/weights.h"
#include "sampler/fairness.h"
#include "shmem.h"

/* Ledgers stay open for so many rounds after the worker was last crowded, or their backend last at work. */
#define LINGER_ROUNDS 500

/* Each takes a descriptor. With more backends at work, few of them can be on the worker's CPU. */
#define MAX_LEDGERS 64

typedef struct Account
{
	Ledger ledger;
	int idle_rounds;
	uint64 last_running; /* a name's key, or 0 */
} Account;

static Account *accounts;
static Crowding crowding;
static int crowded_rounds;
static int open_ledgers;
static int64 period;
static TimestampTz due_at;

void
BeginWeighing(int64 period_ns, int64 late_ns)
{
	if (accounts == NULL)
	{
		accounts = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(Account));
		crowding.descriptor = MayAskForShortSlice() && AskForShortSlice() ? -1 : OpenAccounts(0);
	}
	NoteRound(&crowding);
	crowded_rounds = IsCrowded(&crowding) ? LINGER_ROUNDS : Max(crowded_rounds - 1, 0);
	period = period_ns;
	due_at = GetCurrentTimestamp() - late_ns / ONE_MICROSECOND;
}

static bool
HasEndedSinceDue(int number)
{
	Status status = ReadStatus(&ProcGlobal->allProcs[number]);

	return !IsAtWork(&status) && status.message <= due_at && due_at < status.state_start;
}

static Weight
Owe(const Account *account, int64 ns, int64 owed_ns)
{
	uint32 name =
		owed_ns > 0 && account->last_running != 0 ? FindName(GetSharedSums(), account->last_running) : NO_NAME;

	return (Weight){Max(ns, 0) / ONE_MICROSECOND, name == NO_NAME ? 0 : owed_ns / ONE_MICROSECOND, name};
}

Weight
WeighBackend(int number, pid_t pid, const Look *look, int64 elapsed_ns)
{
	Account *account = &accounts[number];
	Ledger *ledger = &account->ledger;
	bool is_at_work = look->name != NO_NAME;
	bool is_running = is_at_work && look->event == 0;
	int64 ns;

	if (ledger->pid == 0 && (!is_at_work || crowded_rounds == 0 || open_ledgers == MAX_LEDGERS))
		return (Weight){elapsed_ns / ONE_MICROSECOND};
	account->idle_rounds = is_at_work ? 0 : account->idle_rounds + 1;
	if (ledger->pid != 0 && (ledger->pid != pid || crowded_rounds == 0 || account->idle_rounds > LINGER_ROUNDS))
	{
		Weight last = Owe(account, elapsed_ns, ledger->running_ns);

		CloseLedger(ledger);
		open_ledgers--;
		return last;
	}

	if (ledger->pid == 0)
	{
		open_ledgers++;
		account->last_running = 0;
	}
	if (!is_at_work && HasEndedSinceDue(number))
		return Owe(account, 0, WeighLook(ledger, pid, elapsed_ns, period, false));
	ns = WeighLook(ledger, pid, elapsed_ns, period, !is_running);
	if (is_running)
		account->last_running = GetSharedSums()->names[look->name].key;
	return Owe(account, ns, ledger->missed_ns);
}
