/*
 * spills.h
 *	  Who wrote to temporary files. Nothing here allocates or fails.
 */
#ifndef TSC_SPILLS_H
#define TSC_SPILLS_H

#include "timing/running.h"

extern int64 charged_spills __attribute__((visibility("hidden")));

/* "innermost" is a node of the innermost frame, or NULL. */
extern void ChargeSpills(TimedNode *innermost);

static inline bool
HasNewSpills(void)
{
	return unlikely(pgBufferUsage.temp_blks_written != charged_spills);
}

static inline void
NoticeSpills(void)
{
	if (HasNewSpills())
		ChargeSpills(GetInnermostNode());
}

#endif
