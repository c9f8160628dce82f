/*
 * triggers.h
 *	  Giving a profiled query's triggers their rows.
 */
#ifndef TSC_TRIGGERS_H
#define TSC_TRIGGERS_H

#include "profile/query.h"

/* For the start of a profiled run of a plan that writes. */
extern void WatchTriggers(ProfiledQuery *query);

/* Catches up with the relations that the running query has opened since. */
extern void NoticeTriggers(ProfiledQuery *query);

/* Returns the row of a trigger that is running without our knowing, or else "innermost". */
extern Row *FindTriggerCaller(ProfiledQuery *query, Row *innermost);

extern bool HasTriggers(const ProfiledQuery *query);

static inline bool
MayFireTriggers(const ProfiledQuery *query)
{
	return query->triggers != NULL;
}

#endif
