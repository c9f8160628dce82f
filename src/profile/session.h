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

extern int profile_scope __attribute__((visibility("hidden")));
extern int log_min_duration_ms;

extern Record *NewRecord(void);
extern void HoldRecord(Record **holder, Record *record);
extern const Record *GetLastRecord(void);
extern void SetLastRecord(Record *record);
extern void EndRecord(Record *record);
extern const Record *TakeRecordToLog(void);

static inline bool
ProfilingIsOn(void)
{
	return profile_scope != PROFILE_OFF && timing_mode != MODE_OFF;
}

#endif
