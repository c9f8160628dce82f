/*
 * wait_types.h
 *	  The few types of wait that pictures and dashboards tell apart.
 */
#ifndef TSC_WAIT_TYPES_H
#define TSC_WAIT_TYPES_H

typedef enum WaitType
{
	TYPE_RUNNING,
	TYPE_IO,
	TYPE_LOCK,
	TYPE_LWLOCK,
	TYPE_CLIENT,
	TYPE_IPC,
	TYPE_TIMEOUT,
	TYPE_OTHER,
	WAIT_TYPES
} WaitType;

extern const char *const wait_type_names[WAIT_TYPES];

/* Any text that is not the name of a wait is TYPE_RUNNING. */
extern WaitType FindWaitType(const char *name);

#endif
