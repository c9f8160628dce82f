/*
 * thread.c
 *	  Hosts the sampler as a guest that the backend must not notice.
 */
#include "postgres.h"

#include <fcntl.h>

#include "storage/fd.h"
#include "utils/wait_event.h"

#include "clock/clock.h"
#include "sampler/sampler.h"

/* After a refusal, the system is not asked again for this long. */
#define RETRY_NS (3 * ONE_SECOND)

static Target target;
static Sampler sampler = {.targets = &target, .target_count = 1, .is_in_backend = true};
static bool is_started;

static void *
DoNothing(void *argument)
{
	return NULL;
}

/* Only a filter that kills matters here. One that refuses does so in the backend too. */
static bool
TryThread(void)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, DoNothing, NULL) == 0)
		pthread_join(thread, NULL);
	return true;
}

/* With a second thread, open() stalls for 10 ms whenever the table of descriptors grows. */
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
		sampler.has_short_slice = MayAskForShortSlice();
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
