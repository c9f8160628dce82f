/*
 * queue.h
 *	  How long this process has waited for a CPU.
 */
#ifndef TSC_QUEUE_H
#define TSC_QUEUE_H

#include <stdint.h>

extern int64_t ReadQueuedNs(void);

#endif
