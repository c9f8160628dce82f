/*
 * keeper.h
 *	  The history's work in the background worker's main thread.
 */
#ifndef TSC_KEEPER_H
#define TSC_KEEPER_H

extern int history_interval_ms;

/* Takes the server's setting of the history. Returns the milliseconds until it wants to be called again. */
extern long KeepHistory(bool is_on);

#endif
