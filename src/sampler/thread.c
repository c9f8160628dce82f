/*
 * thread.c
 *	  Runs the sampler (loop.c) on a thread inside this backend, for when there is no background worker.
 *
 * The thread must not disturb the backend. Starting it must not get the process killed by a system-call filter, and a
 * failure to start it is returned as a reason rather than raised as an error.
 */
#include "postgres.h"

#include <fcntl.h>

#include "storage/fd.h"

#include "sampler/sampler.h"

/* After a failure to start the thread, we do not try again for this long. */
#define RETRY_NS (3 * ONE_SECOND)

static Target target;
static Sampler sampler = {.targets = &target, .target_count = 1, .is_in_backend = true};
static bool is_started; /* a thread has yet to be joined, though it may have exited */

static void *
DoNothing(void *argument)
{
	return NULL;
}

/*
 * Starts and joins a thread, for WhyCallIsUnsafe. It always returns true, because only a filter that kills the process
 * matters here. If a filter merely makes pthread_create fail, StartSampler will report that.
 */
static bool
TryThread(void)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, DoNothing, NULL) == 0)
		pthread_join(thread, NULL);
	return true;
}

/*
 * Grows the kernel's table of file descriptors to its full size now, by briefly using a high descriptor number. Once
 * the process has a second thread, Linux stalls open() for some 10 ms whenever that table has to grow.
 */
static void
GrowDescriptorTable(void)
{
	int descriptor = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, max_safe_fds);

	if (descriptor >= 0)
		close(descriptor);
}

const char *
StartOwnSampler(Mailbox *mailbox, Alarm *alarm)
{
	static bool is_prepared;
	static int64 retry_ns;
	static char problem[128];
	const char *obstacle = NULL;
	int error;

	StopOwnSampler();
	if (retry_ns > 0 && ReadPosixClock(COARSE_CLOCK) < retry_ns)
		return problem;
	if (!is_prepared && (obstacle = WhyCallIsUnsafe(TryThread)) == NULL)
	{
		sampler.may_ask_for_slice = MayAskForShortSlice();
		GrowDescriptorTable();
		is_prepared = true;
	}

	target = (Target){my_position, mailbox, my_wait_event_info};
	sampler.alarm = alarm;
	if (obstacle == NULL && (error = StartSampler(&sampler)) != 0)
		obstacle = strerror(error);
	is_started = obstacle == NULL;
	if (is_started)
		return NULL;

	retry_ns = ReadPosixClock(COARSE_CLOCK) + RETRY_NS;
	snprintf(problem, sizeof(problem), "no thread could be started for the sampler: %s", obstacle);
	return problem;
}

void
StopOwnSampler(void)
{
	if (is_started)
		StopSampler(&sampler);
	is_started = false;
}
