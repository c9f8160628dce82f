/*
 * fake_system.c
 *	  An LD_PRELOAD library that gives one server a worse machine.
 *
 * FAKE_SLOW_CLOCK		every precise clock read is a real system call
 * FAKE_SLEW			CLOCK_MONOTONIC runs at this rate, as under NTP
 * FAKE_CLOCKSOURCE		a directory that stands in for the kernel's clocksource0
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock/system.h"

#define EXPORTED __attribute__((visibility("default")))

static __typeof__(clock_gettime) *real_clock_gettime;
static bool slow;
static double slew;

EXPORTED int
clock_gettime(clockid_t id, struct timespec *time)
{
	int result;

	if (real_clock_gettime == NULL)
	{
		const char *rate = getenv("FAKE_SLEW");

		real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
		slow = getenv("FAKE_SLOW_CLOCK") != NULL;
		slew = rate ? strtod(rate, NULL) : 0;
	}

	result = slow && id != COARSE_CLOCK ? (int) syscall(SYS_clock_gettime, id, time) : real_clock_gettime(id, time);
	if (slew > 0 && id == CLOCK_MONOTONIC)
	{
		int64_t ns = (int64_t) ((double) TimespecToNs(time) * slew);

		*time = (struct timespec){ns / ONE_SECOND, ns % ONE_SECOND};
	}
	return result;
}

EXPORTED int
open(const char *path, int flags, ...)
{
	const char *directory = getenv("FAKE_CLOCKSOURCE");
	char fake[PATH_MAX];
	va_list args;
	int mode;

	va_start(args, flags);
	mode = (flags & O_CREAT) ? va_arg(args, int) : 0;
	va_end(args);
	if (directory && strstr(path, "/clocksource0/"))
	{
		snprintf(fake, sizeof(fake), "%s%s", directory, strrchr(path, '/'));
		path = fake;
	}
	return openat(AT_FDCWD, path, flags, mode);
}
