/*
 * pause.h
 *	  A wait that notices signals, as those of many client libraries do.
 */
#ifndef TSC_PAUSE_H
#define TSC_PAUSE_H

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Returns 1 if the first POSIX timer of this process is armed, 0 if not, and -1 if it has none. Core creates none. */
static inline int
TimerState(void)
{
	struct itimerspec left;

	if (syscall(SYS_timer_gettime, 0, &left) != 0)
		return -1;
	return left.it_value.tv_sec != 0 || left.it_value.tv_nsec != 0;
}

/* Sleeps, and returns how often a signal cut that short. */
static inline int
CountInterruptions(int ms)
{
	struct timespec left = {ms / 1000, ms % 1000 * 1000000L};
	int count = 0;

	while (nanosleep(&left, &left) != 0)
		count++;
	return count;
}

/*
 * Sleeps, and tells the client how that went. An armed timer counts as an interruption,
 * since on a busy machine the sleep may be over by the time that a signal wakes us.
 */
static inline void
Pause(const char *place)
{
	bool interrupted = TimerState() > 0 || CountInterruptions(3) > 0 || TimerState() > 0;

	elog(NOTICE, "pause in %s: %s", place, interrupted ? "interrupted" : "undisturbed");
}

#endif
