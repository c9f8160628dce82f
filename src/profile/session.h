/*
 * session.h
 *	  The records that this session holds: who refers to them, the last one, and those due in the log.
 */
#ifndef TSC_SESSION_H
#define TSC_SESSION_H

#include "profile/record.h"
#include "timing/mode.h"

#define PROFILE_SETTING "pg_tsc_instr.profile"

typedef enum ProfileScope
{
	PROFILE_OFF,
	PROFILE_EXPLAIN,
	PROFILE_ALL,
} ProfileScope;

/* What the client has sent since the last profile. Statements that read it, or only steer the session, do not count. */
typedef enum Sequel
{
	SEQUEL_PASSED_OVER, /* or there is no profile */
	SEQUEL_BEGUN,		/* one statement, which may yet turn out to be a reader or the next profile */
	SEQUEL_NONE,
} Sequel;

extern int profile_scope __attribute__((visibility("hidden")));
extern Sequel sequel __attribute__((visibility("hidden")));
extern int log_min_duration_ms;

extern Record *NewRecord(void);
extern void HoldRecord(Record **holder, Record *record);
extern Record *GetLastRecord(void);
extern void SetLastRecord(Record *record);
extern void EndRecord(Record *record);
extern const Record *TakeRecordToLog(void);

/* A client's statement is kept from the log while its commit may follow. */
extern Record *held_record __attribute__((visibility("hidden")));
extern void HoldBackRecord(Record *record);
extern void ReleaseHeldRecord(void);

static inline bool
ProfilingIsOn(void)
{
	return profile_scope != PROFILE_OFF && timing_mode != MODE_OFF;
}

#endif
