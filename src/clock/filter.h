/*
 * filter.h
 *	  Finding out, without dying of it, whether a system call is allowed.
 */
#ifndef TSC_FILTER_H
#define TSC_FILTER_H

#include <stdbool.h>

/* "attempt" makes the call, and says whether it worked. It must be async-signal-safe. */
extern const char *WhyCallIsUnsafe(bool (*attempt)(void));

#endif
