/*
 * queue.c
 *	  Reads the scheduler's account of this process.
 *
 * Elapsed time less CPU time would not do: it includes a query's own waits.
 */
#include "diagnose/queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the total time spent ready to run but not running. Zero where the kernel does not tell. */
int64_t
ReadQueuedNs(void)
{
	int64_t queued_ns = 0;

#ifdef __linux__
	FILE *file = fopen("/proc/self/schedstat", "re");
	char line[80];
	const char *second_field;

	if (file == NULL)
		return 0;
	if (fgets(line, sizeof(line), file) && (second_field = strchr(line, ' ')) != NULL)
		queued_ns = strtoll(second_field, NULL, 10);
	(void) fclose(file);
#endif
	return queued_ns;
}
