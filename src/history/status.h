/*
 * status.h
 *	  One backend's row of pg_stat_activity. Core's own reader would copy them all, and wait for each.
 */
#ifndef TSC_STATUS_H
#define TSC_STATUS_H

#include "storage/proc.h"
#include "utils/backend_status.h"

typedef struct Status
{
	pid_t pid; /* 0 if the process has no status, or that kept changing */
	BackendState state;
	BackendType type;
	Oid database;
	Oid role;
	int64 query_id;
	TimestampTz message;
	TimestampTz transaction;
	TimestampTz state_start;
} Status;

extern Status ReadStatus(const PGPROC *process);

/* Also copies the text as it is, into track_activity_query_size bytes. */
extern Status CopyStatus(const PGPROC *process, char *text);

/* Returns the text without its constants, or NULL if the status has changed. It lasts until that does. */
extern const char *ReadStatusText(const PGPROC *process, const Status *status);

static inline bool
IsAtWork(const Status *status)
{
	return status->state == STATE_RUNNING || status->state == STATE_FASTPATH ||
		(status->state == STATE_DISABLED && (status->type == B_BACKEND || status->type == B_AUTOVAC_WORKER));
}

#endif
