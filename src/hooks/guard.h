/*
 * guard.h
 *	  Closing frames and logging profiles, however a statement ends.
 */
#ifndef TSC_GUARD_H
#define TSC_GUARD_H

#include "profile/open.h"

/* Sets up what a session needs only once it times or profiles something. */
extern void InstallLateHooks(void);
extern void WatchTransactions(void);
extern void LogEndedRecords(void);

/*
 * Executes a statement that enters and leaves a frame: the outermost, or one that
 * opens a record. Frames within those need no guard, which is too large to recurse with.
 */
#define GUARDED(statement) GUARDED_WITH(statement, (void) 0)
#define GUARDED_WITH(statement, cleanup) \
	do \
	{ \
		ErrorContextCallback on_message = {error_context_stack, NoteWhereStopped, NULL}; \
		volatile int guarded_depth = NextFrameDepth(); \
\
		InstallLateHooks(); \
		PG_TRY(); \
		{ \
			if (open_record == NULL) \
				error_context_stack = &on_message; \
			statement; \
		} \
		PG_CATCH(); \
		{ \
			NoteFailure(guarded_depth, geterrcode()); \
			AbandonFrames(guarded_depth); \
			cleanup; \
			PG_RE_THROW(); \
		} \
		PG_END_TRY(); \
		cleanup; \
	} while (0)

#endif
