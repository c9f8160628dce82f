/*
 * fake_system.c
 *	  An LD_PRELOAD library that gives one server a worse machine.
 *
 * FAKE_SLOW_CLOCK		every precise clock read is a real system call
 * FAKE_STALL			in child processes, every seventh precise clock read is 1 ms late, as after a preemption
 * FAKE_SLEW			CLOCK_MONOTONIC runs at this rate, as under NTP
 * FAKE_TIME_OF_DAY		a file whose eight bytes are the seconds to add to the time of day, at any moment
 * FAKE_CLOCKSOURCE		a directory that stands in for the kernel's clocksource0
 * FAKE_HPET_ERRNO		opening /dev/hpet fails with this
 * FAKE_SLOW_OPEN		opening a path with this in it takes 10 ms, and a signal makes it fail, as on some FUSE mounts
 * FAKE_FILTER			the numbers of the system calls that a filter kills for, with commas between
 * FAKE_FILTER_ERRNO	the filter makes them fail with this instead
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "clock/clock.h"

#define EXPORTED __attribute__((visibility("default")))

static __typeof__(clock_gettime) *real_clock_gettime;
static bool slow;
static double slew;
static pid_t stalling_parent; /* with FAKE_STALL: the process that first read a clock, which is the postmaster */

EXPORTED int
clock_gettime(clockid_t id, struct timespec *time)
{
	static _Thread_local unsigned int reads;
	int result;

	if (real_clock_gettime == NULL)
	{
		const char *rate = getenv("FAKE_SLEW");

		real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
		slow = getenv("FAKE_SLOW_CLOCK") != NULL;
		stalling_parent = getenv("FAKE_STALL") ? getpid() : 0;
		slew = rate ? strtod(rate, NULL) : 0;
	}

	if (stalling_parent != 0 && id != COARSE_CLOCK && ++reads % 7 == 0 && getpid() != stalling_parent)
		usleep(1000);
	result = slow && id != COARSE_CLOCK ? (int) syscall(SYS_clock_gettime, id, time) : real_clock_gettime(id, time);
	if (slew > 0 && id == CLOCK_MONOTONIC)
	{
		int64_t ns = (int64_t) ((double) TimespecToNs(time) * slew);

		*time = (struct timespec){ns / ONE_SECOND, ns % ONE_SECOND};
	}
	return result;
}

/* C libraries differ on the type of the second argument. */
EXPORTED int MoveTimeOfDay(struct timeval *time, void *zone) __asm__("gettimeofday");

int
MoveTimeOfDay(struct timeval *time, void *zone)
{
	static __typeof__(gettimeofday) *real_gettimeofday;
	static const volatile int64_t *offset;
	int result;

	if (real_gettimeofday == NULL)
	{
		const char *path = getenv("FAKE_TIME_OF_DAY");
		int file = path ? openat(AT_FDCWD, path, O_RDONLY) : -1;

		real_gettimeofday = dlsym(RTLD_NEXT, "gettimeofday");
		if (file >= 0)
		{
			offset = mmap(NULL, sizeof(*offset), PROT_READ, MAP_SHARED, file, 0);
			close(file);
		}
	}
	result = real_gettimeofday(time, zone);
	time->tv_sec += offset ? *offset : 0;
	return result;
}

EXPORTED int
open(const char *path, int flags, ...)
{
	const char *directory = getenv("FAKE_CLOCKSOURCE");
	const char *hpet_errno = getenv("FAKE_HPET_ERRNO");
	const char *slow_path = getenv("FAKE_SLOW_OPEN");
	char fake[PATH_MAX];
	va_list args;
	int mode;

	va_start(args, flags);
	mode = (flags & O_CREAT) ? va_arg(args, int) : 0;
	va_end(args);
	if (hpet_errno && strcmp(path, "/dev/hpet") == 0)
	{
		errno = (int) strtol(hpet_errno, NULL, 10);
		return -1;
	}
	if (slow_path && strstr(path, slow_path) && poll(NULL, 0, 10) != 0)
		return -1;
	if (directory && strstr(path, "/clocksource0/"))
	{
		snprintf(fake, sizeof(fake), "%s%s", directory, strrchr(path, '/'));
		path = fake;
	}
	return openat(AT_FDCWD, path, flags, mode);
}

/* Installs the filter before the server starts, as systemd does. */
static __attribute__((constructor)) void
InstallFilter(void)
{
	char *numbers = getenv("FAKE_FILTER");
	const char *error = getenv("FAKE_FILTER_ERRNO");
	uint32_t action = error ? SECCOMP_RET_ERRNO | strtoul(error, NULL, 10) : SECCOMP_RET_KILL;
	struct sock_filter code[BPF_MAXINSNS] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
	struct sock_fprog program = {1, code};

	if (numbers == NULL)
		return;
	do
	{
		code[program.len++] = (struct sock_filter) BPF_JUMP(BPF_JMP | BPF_JEQ, strtoul(numbers, &numbers, 10), 0, 1);
		code[program.len++] = (struct sock_filter) BPF_STMT(BPF_RET, action);
	} while (*numbers++ == ',');
	code[program.len++] = (struct sock_filter) BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0)
		abort();
}
