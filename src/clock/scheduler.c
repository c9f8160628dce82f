/*
 * scheduler.c
 *	  What the sampler (the thread that samples where backends are) needs from the kernel: trying a system call safely,
 *	  sleeping and waking on time, and reading how much CPU time a process got.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "clock/clock.h"

/*
 * Trying a system call in a child process.
 *
 * A seccomp filter may kill a process for a call that it forbids. systemd's SystemCallFilter does that by default, and
 * when a backend is killed the whole server restarts. A process cannot read its own filter, but a child inherits the
 * filter and can be killed in its place. Forking and waiting are safe, because the postmaster does both under the same
 * filter.
 */

#ifdef __linux__

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Might this process have a seccomp filter? Asks /proc, because prctl could itself be filtered. */
static bool
MayBeFiltered(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	char line[128];
	bool unfiltered = false;

	if (status == NULL)
		return true;
	while (!unfiltered && fgets(line, sizeof(line), status))
		unfiltered = strcmp(line, "Seccomp:\t0\n") == 0;
	(void) fclose(status);
	return !unfiltered;
}

/*
 * Forks a child that runs "attempt", and returns its pid or -1. The child is attached to the server's shared memory, so
 * it must run no signal handler or exit handler, and must dump no core.
 */
static pid_t
StartAttempt(bool (*attempt)(void))
{
	sigset_t all;
	sigset_t before;
	pid_t child;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, &before);
	child = fork();
	if (child == 0)
	{
		prctl(PR_SET_DUMPABLE, 0);
		_exit(attempt() ? 0 : 1);
	}
	sigprocmask(SIG_SETMASK, &before, NULL);
	return child;
}

const char *
WhyCallIsUnsafe(bool (*attempt)(void))
{
	pid_t child;
	pid_t ended = -1;
	int status = 0;

	if (!MayBeFiltered())
		return NULL;
	child = StartAttempt(attempt);
	while (child > 0 && (ended = waitpid(child, &status, 0)) < 0 && errno == EINTR)
		continue;
	if (ended < 0)
		return "the server's system-call filter could not be tried in a child process";
	return status == 0 ? NULL : "the server's system-call filter forbids it";
}

#else

const char *
WhyCallIsUnsafe(bool (*attempt)(void))
{
	(void) attempt;
	return NULL;
}

#endif

/*
 * Sleeping, time slices and schedstat. Only Linux has futexes, short slices and schedstat files. On other platforms,
 * SleepOnWord polls, and AskForShortSlice, AskForExactTimeouts and OpenSchedStat fail.
 */

#ifdef __linux__

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

/* The shortest time slice that the kernel grants. */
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

/*
 * Keeps the scheduling policy and the nice value that the administrator chose. Kernels before 6.12 accept the call but
 * ignore the slice, so the slice is read back.
 */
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

bool
AskForExactTimeouts(void)
{
	return prctl(PR_SET_TIMERSLACK, 1UL) == 0;
}

int
OpenSchedStat(pid_t pid)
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

bool
AskForExactTimeouts(void)
{
	return false;
}

int
OpenSchedStat(pid_t pid)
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
ReadSchedStat(int descriptor, SchedStat *schedstat)
{
	char line[80];
	ssize_t length = descriptor < 0 ? 0 : pread(descriptor, line, sizeof(line) - 1, 0);
	char *rest;

	if (length <= 0)
		return false;
	line[length] = '\0';
	schedstat->running_ns = strtoll(line, &rest, 10);
	schedstat->queued_ns = strtoll(rest, NULL, 10);
	return schedstat->running_ns > 0;
}

int64_t
ReadQueuedNs(void)
{
	int descriptor = OpenSchedStat(0);
	SchedStat schedstat = {0, 0};

	if (descriptor >= 0)
	{
		ReadSchedStat(descriptor, &schedstat);
		close(descriptor);
	}
	return schedstat.queued_ns;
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
