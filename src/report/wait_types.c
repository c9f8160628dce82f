/*
 * wait_types.c
 *	  Goes by names, which are all that folded stacks and the history have.
 */
#include "postgres.h"

#include "report/wait_types.h"

const char *const wait_type_names[] = {"running", "IO", "Lock", "LWLock", "Client", "IPC", "Timeout", "Other"};

static bool
HasType(const char *name, const char *type)
{
	size_t length = strlen(type);

	return strncmp(name, type, length) == 0 &&
		(name[length] == '\0' || (name[length] == ':' && name[length + 1] != ':'));
}

WaitType
FindWaitType(const char *name)
{
	static const char *const rarer[] = {"Activity", "Buffer", "BufferPin", "Extension", "InjectionPoint", "???"};

	for (WaitType type = TYPE_IO; type < WAIT_TYPES; type++)
		if (HasType(name, wait_type_names[type]))
			return type;
	for (int i = 0; i < (int) lengthof(rarer); i++)
		if (HasType(name, rarer[i]))
			return TYPE_OTHER;
	return TYPE_RUNNING;
}
