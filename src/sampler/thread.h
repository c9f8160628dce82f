/*
 * thread.h
 *	  A sampler's thread in this backend, for when there is no worker.
 */
#ifndef TSC_THREAD_H
#define TSC_THREAD_H

#include "sampler/mailbox.h"

/* Replaces a thread that has ended. Returns NULL, or why there can be none. Cannot fail. */
extern const char *StartOwnSampler(Mailbox *mailbox, Alarm *alarm);
extern void StopOwnSampler(void);

#endif
