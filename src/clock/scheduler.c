/*
 * scheduler.c
 *	  Linux has all that scheduler.h offers. Elsewhere a sleeper polls, and there are no accounts.
 */
#include "scheduler.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "filter.h"

#ifdef __linux__

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

/* The least that the kernel grants. */
#define SHORT_SLICE_NS (100 * ONE_MICROSECOND)

/* The first version of sched_setattr's argument, which older C libraries do not declare. */
typedef struct SchedulingAttributes
{
	uint32_t size;
	uint32_t policy;
	uint64_t flags;
	int32_t nice;
	uint32_t priority;
	uint64_t runtime;
	uint64_t deadline;
	uint64_t period;
} SchedulingAttributes;

void
SleepOnWord(const uint32_t *word, uint32_t value, int64_t ns)
{
	struct timespec timeout = {ns / ONE_SECOND, ns % ONE_SECOND};

	syscall(SYS_futex, word, FUTEX_WAIT, value, &timeout, NULL, 0);
}

void
WakeSleeperOnWord(uint32_t *word)
{
	syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Keeps the policy and the nice value that the administrator chose. */
bool
AskForShortSlice(void)
{
	SchedulingAttributes attributes = {0};

	if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0 || attributes.policy != SCHED_OTHER)
		return false;
	attributes.runtime = SHORT_SLICE_NS;
	return syscall(SYS_sched_setattr, 0, &attributes, 0) == 0 &&
		syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) == 0 && attributes.runtime == SHORT_SLICE_NS;
}

int
OpenAccounts(pid_t pid)
{
	char path[64];

	(void) snprintf(path, sizeof(path), pid ? "/proc/%d/schedstat" : "/proc/thread-self/schedstat", (int) pid);
	return open(path, O_RDONLY | O_CLOEXEC);
}

#else

#define POLL_NS (5 * ONE_MILLISECOND)

void
SleepOnWord(const uint32_t *word, uint32_t value, int64_t ns)
{
	if (__atomic_load_n(word, __ATOMIC_RELAXED) == value)
		nanosleep(&(struct timespec){0, ns < POLL_NS ? ns : POLL_NS}, NULL);
}

void
WakeSleeperOnWord(uint32_t *word)
{
	(void) word;
}

bool
AskForShortSlice(void)
{
	return false;
}

int
OpenAccounts(pid_t pid)
{
	(void) pid;
	return -1;
}

#endif

bool
MayAskForShortSlice(void)
{
	return WhyCallIsUnsafe(AskForShortSlice) == NULL;
}

bool
ReadAccounts(int descriptor, CpuAccounts *accounts)
{
	char line[80];
	ssize_t length = descriptor < 0 ? 0 : pread(descriptor, line, sizeof(line) - 1, 0);
	char *rest;

	if (length <= 0)
		return false;
	line[length] = '\0';
	accounts->running_ns = strtoll(line, &rest, 10);
	accounts->queued_ns = strtoll(rest, NULL, 10);
	return accounts->running_ns > 0;
}

/* Returns how long this thread has waited for a CPU, or 0. */
int64_t
ReadQueuedNs(void)
{
	int descriptor = OpenAccounts(0);
	CpuAccounts accounts = {0, 0};

	if (descriptor >= 0)
	{
		ReadAccounts(descriptor, &accounts);
		close(descriptor);
	}
	return accounts.queued_ns;
}

clockid_t
CpuClockOfProcess(void)
{
	clockid_t id = CLOCK_PROCESS_CPUTIME_ID;

#ifndef __APPLE__
	clock_getcpuclockid(getpid(), &id);
#endif
	return id;
}

clockid_t
CpuClockOfThread(void)
{
	clockid_t id = CLOCK_PROCESS_CPUTIME_ID;

#ifndef __APPLE__
	pthread_getcpuclockid(pthread_self(), &id);
#endif
	return id;
}

int64_t
ReadCpuClock(clockid_t id)
{
	struct timespec used;

	return clock_gettime(id, &used) == 0 ? TimespecToNs(&used) : 0;
}
