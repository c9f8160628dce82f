/*
 * filter.c
 *	  Tries a system call in a child process, where a filter may kill for it.
 *
 * systemd's SystemCallFilter kills by default, and when a backend is killed the
 * whole server restarts. A process cannot read its filter, but a child inherits
 * it. The postmaster forks and waits under the same filter, so those are allowed.
 */
#include "filter.h"

#include <stddef.h>

#ifdef __linux__

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Asks /proc, because prctl could itself be filtered. */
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

/* The child shares the server's memory, so it runs no signal or exit handler, and dumps no core. */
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

/* Returns NULL if this process may make the call. Costs a fork, but only under a filter. */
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
