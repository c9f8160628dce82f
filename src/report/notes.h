/*
 * notes.h
 *	  What deserves a look in a line of a profile.
 */
#ifndef TSC_NOTES_H
#define TSC_NOTES_H

#include "pgtime.h"

#include "report/view.h"

#define NOTE_SEPARATOR "; "

/* What notes need to know besides the view. */
typedef struct Circumstances
{
	pg_tz *zone;
	uint32 wait_event;	  /* of a running statement, now */
	const char *blockers; /* the pids that it waits for, or NULL */
} Circumstances;

extern const char *DescribeOutcome(const Summary *summary);
extern char *FormatMoment(TimestampTz moment, const pg_tz *zone);
extern bool IsFarFromPlan(const View *view, const Line *line);

/* Is negative if too little was measured. */
extern double FindCpuPercent(const Summary *summary);

/* Returns one line of text, perhaps empty. Reads a catalog only for a hidden line. */
extern char *WriteNote(const View *view, int32 index, const Circumstances *circumstances);

#endif
