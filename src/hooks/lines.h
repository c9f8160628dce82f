/*
 * lines.h
 *	  Rows for PL/pgSQL's functions and their lines.
 */
#ifndef TSC_LINES_H
#define TSC_LINES_H

/* For _PG_init. */
extern void TakePluginSlot(void);

/* Has PL/pgSQL call us, until a function begins outside any profile. */
extern void FollowLines(void);

/* For the status. May run an empty block, to find out. */
extern const char *DescribeLines(void);

#endif
