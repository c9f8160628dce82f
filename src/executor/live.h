/*
 * live.h
 *	  Showing watchers the calls that are in progress.
 */
#ifndef TSC_LIVE_H
#define TSC_LIVE_H

extern void RefreshNow(void);
extern void RefreshIfDue(void);

#endif
