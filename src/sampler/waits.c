/*
 * waits.c
 *	  Names wait events, and sorts them into a few types.
 *
 * The type is found from the name rather than from the event's number, because folded stacks and the history keep only
 * names.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "sampler/sampler.h"

/* A wait class that core does not use. The rest of such an event is an index into interned_waits, a list of names. */
#define INTERNED_WAIT 0xFF000000
static List *interned_waits;

uint32
InternWaitName(const char *name)
{
	MemoryContext caller;

	for (int i = 0; i < list_length(interned_waits); i++)
		if (strcmp(list_nth(interned_waits, i), name) == 0)
			return INTERNED_WAIT | i;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	interned_waits = lappend(interned_waits, pstrdup(name));
	MemoryContextSwitchTo(caller);
	return INTERNED_WAIT | (list_length(interned_waits) - 1);
}

char *
WaitName(uint32 event)
{
	if ((event & WAIT_CLASS_MASK) == INTERNED_WAIT)
		return pstrdup(list_nth(interned_waits, (int) (event & ~WAIT_CLASS_MASK)));
	if (event == SOME_LOCK_WAIT)
		return pstrdup("Lock");
	return psprintf("%s:%s", pgstat_get_wait_event_type(event), pgstat_get_wait_event(event));
}

const char *
BlockerName(int32 blocker)
{
	return blocker == PREPARED_BLOCKER ? "a prepared transaction" : psprintf("%d", blocker);
}

const char *const wait_type_names[] = {"running", "IO", "Lock", "LWLock", "Client", "IPC", "Timeout", "Other"};

/* Is "name" either "type" itself or of the form "type:event"? Text such as the cast "Lock::text" does not count. */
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
	static const char *const other_types[] = {"Activity", "Buffer", "BufferPin", "Extension", "InjectionPoint", "???"};

	for (WaitType type = TYPE_IO; type < WAIT_TYPES; type++)
		if (HasType(name, wait_type_names[type]))
			return type;
	for (int i = 0; i < (int) lengthof(other_types); i++)
		if (HasType(name, other_types[i]))
			return TYPE_OTHER;
	return TYPE_RUNNING;
}
