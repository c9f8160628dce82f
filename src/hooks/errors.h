/*
 * errors.h
 *	  Errors that no guard sees: before a statement's first hook, and in its commit.
 */
#ifndef TSC_ERRORS_H
#define TSC_ERRORS_H

/* For _PG_init. */
extern void WatchErrors(void);

/* These two are for the abort that follows. The first returns an SQLSTATE, or 0 if that is unknown. */
extern int GetReportedError(void);
extern void ProfileFailedParse(void);

#endif
