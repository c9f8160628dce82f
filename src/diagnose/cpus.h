/*
 * cpus.h
 *	  Comparing the counter between CPUs.
 */
#ifndef TSC_CPUS_H
#define TSC_CPUS_H

#include <stdbool.h>
#include <stdint.h>

/* As many as Linux can be built for. */
#define MAX_CPUS 8192

/* How far one CPU's counter is ahead of another's, in ticks. */
typedef struct CpuOffset
{
	int64_t at_least;
	int64_t at_most;
	int64_t backward_steps;
} CpuOffset;

/* Ask this first: a system-call filter may kill for the others. Returns NULL if all is well. */
extern const char *WhyCpusAreOffLimits(void);

/* On failure these set errno; to ENOSYS where a process cannot choose its CPU. */
extern int ListAllowedCpus(int *cpus);
extern bool CompareCpus(int home, int other, CpuOffset *offset);

#endif
