/*
 * weights.c
 *	  Decides how much time each of the history worker's samples stands for.
 *
 * Normally that is the time since the last round of sampling. But if the worker has to wait for a CPU, it tends to get
 * one just when a backend goes to sleep, and its samples then show too little running. While the worker is delayed like
 * that, it keeps a CpuBalance for each busy backend, which weighs the samples by the CPU time in the kernel's
 * schedstat; see sampler/fairness.c.
 *
 * A balance is the backend's CPU time that no sample has been charged with yet. Each sample that finds the backend
 * running takes its weight out of that. A late sample often finds a backend idle just after a statement, so a balance
 * stays open while its backend is idle, for the samples of its next statements. If the statement was still in progress
 * when the round was due, the backend counts as running. CPU time that is left over when a balance overflows or is
 * closed is "owed": it goes to the stack node (the call path in the history's store) in which the backend was last
 * found running.
 *
 * From Linux 6.12, the worker can ask the scheduler for a short time slice, with which it preempts a running backend as
 * soon as it wakes. Such a worker uses no balances. Its samples are as fair as schedstat would make them, and
 * schedstat has the drawback that time stolen by a hypervisor looks like sleep.
 */
#include "postgres.h"

#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "history/worker.h"

/* A balance is closed this many rounds after the worker was last delayed, or after its backend was last at work. */
#define LINGER_ROUNDS 500

/*
 * Each open balance takes a file descriptor. If more backends than this are at work, few of them can be on the worker's
 * CPU, so the bias is small.
 */
#define MAX_BALANCES 64

typedef struct BackendBalance
{
	CpuBalance balance;
	int idle_rounds; /* consecutive rounds that found the backend idle */

	/*
	 * The StackNode.key of the node in which it was last found running, or 0; and the keys of that sample's application
	 * and tags.
	 */
	uint64 last_running;
	uint64 last_application;
	uint64 last_tags;
	bool had_tags;
} BackendBalance;

static BackendBalance *backend_balances; /* by PGPROC number */
static SchedulingDelay delay;
static int delayed_rounds; /* counts down from LINGER_ROUNDS; balances are used while it is above 0 */
static int open_balances;
static int64 round_period_ns;
static TimestampTz due_at; /* when the current round should have begun */

void
BeginWeighing(int64 period_ns, int64 late_ns)
{
	if (backend_balances == NULL)
	{
		backend_balances = MemoryContextAllocZero(TopMemoryContext, SharedElementCount() * sizeof(BackendBalance));
		delay.descriptor = MayAskForShortSlice() && AskForShortSlice() ? -1 : OpenSchedStat(0);
	}
	UpdateSchedulingDelay(&delay);
	delayed_rounds = IsDelayed(&delay) ? LINGER_ROUNDS : Max(delayed_rounds - 1, 0);
	round_period_ns = period_ns;
	due_at = GetCurrentTimestamp() - late_ns / ONE_MICROSECOND;
}

/* Is the backend idle now, although it was in a statement when this round was due? */
static bool
HasEndedSinceDue(int number)
{
	BackendStatus status = ReadStatus(&ProcGlobal->allProcs[number]);

	return !IsAtWork(&status) && status.message <= due_at && due_at < status.state_start;
}

static uint32
FindNameOrOther(uint64 key)
{
	uint32 node = FindStackNode(GetSharedStore(), key);

	return node == NO_STACK_NODE ? OTHER_NODE : node;
}

static void
NoteRunning(BackendBalance *backend, const BackendSample *sample)
{
	const StackNode *nodes = GetSharedStore()->nodes;

	backend->last_running = nodes[sample->node].key;
	backend->last_application = nodes[sample->sender.application].key;
	if ((backend->had_tags = sample->sender.tags != NO_TAGS))
		backend->last_tags = nodes[sample->sender.tags].key;
}

/*
 * Returns a weight of "ns" for the sample itself, with owed_ns for the node in which the backend was last found
 * running. The owed time is dropped if there is no such node in the store.
 */
static Weight
MakeWeight(const BackendBalance *backend, int64 ns, int64 owed_ns)
{
	uint32 node = owed_ns > 0 && backend->last_running != 0 ? FindStackNode(GetSharedStore(), backend->last_running)
															: NO_STACK_NODE;

	if (node == NO_STACK_NODE)
		return (Weight){Max(ns, 0) / ONE_MICROSECOND};
	return (Weight){Max(ns, 0) / ONE_MICROSECOND, owed_ns / ONE_MICROSECOND, node,
		{FindNameOrOther(backend->last_application),
			backend->had_tags ? FindNameOrOther(backend->last_tags) : NO_TAGS}};
}

Weight
WeighBackend(int number, pid_t pid, const BackendSample *sample, int64 elapsed_ns)
{
	BackendBalance *backend = &backend_balances[number];
	CpuBalance *balance = &backend->balance;
	bool is_at_work = sample->kind != SAMPLE_IDLE;
	bool is_running = is_at_work && sample->event == 0;
	int64 ns;

	if (balance->pid == 0 && (!is_at_work || delayed_rounds == 0 || open_balances == MAX_BALANCES))
		return (Weight){elapsed_ns / ONE_MICROSECOND};
	backend->idle_rounds = is_at_work ? 0 : backend->idle_rounds + 1;
	if (balance->pid != 0 && (balance->pid != pid || delayed_rounds == 0 || backend->idle_rounds > LINGER_ROUNDS))
	{
		Weight last = MakeWeight(backend, elapsed_ns, balance->running_ns);

		CloseCpuBalance(balance);
		open_balances--;
		return last;
	}

	if (balance->pid == 0)
	{
		open_balances++;
		backend->last_running = 0;
	}
	if (!is_at_work && HasEndedSinceDue(number))
		return MakeWeight(backend, 0, WeighSample(balance, pid, elapsed_ns, round_period_ns, false));
	ns = WeighSample(balance, pid, elapsed_ns, round_period_ns, !is_running);
	if (is_running && sample->kind == SAMPLE_RESOLVED)
		NoteRunning(backend, sample);
	return MakeWeight(backend, ns, balance->missed_ns);
}
