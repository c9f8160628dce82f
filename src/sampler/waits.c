/*
 * waits.c
 *	  Names wait events, and sorts them into a few types.
 *
 * An extension can report any 32-bit number as its wait event. Core's functions raise an error for some numbers and
 * return NULL for others, but WaitName has a name for each.
 *
 * The type is found from the name rather than from the event's number, because a flame graph's folded stacks and the
 * stored history of the server's load keep only names.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "utils/memutils.h"

#include "sampler/sampler.h"

/*
 * The events from this one on stand for the names in interned_waits. Core uses neither this class nor the second byte,
 * which is arbitrary so that an extension is unlikely to report the same number.
 */
#define FIRST_INTERNED_WAIT 0xFFA50000
static List *interned_waits;

uint32
InternWaitName(const char *name)
{
	MemoryContext caller;

	for (int i = 0; i < list_length(interned_waits); i++)
		if (strcmp(list_nth(interned_waits, i), name) == 0)
			return FIRST_INTERNED_WAIT + i;
	caller = MemoryContextSwitchTo(TopMemoryContext);
	interned_waits = lappend(interned_waits, pstrdup(name));
	MemoryContextSwitchTo(caller);
	return FIRST_INTERNED_WAIT + list_length(interned_waits) - 1;
}

/* Returns the name under which an extension has registered an event, or NULL. */
static const char *
FindRegisteredName(uint32 event)
{
	int count;
	char **names = RegisteredWaitNames(event & WAIT_CLASS_MASK, &count);

	for (int i = 0; i < count; i++)
		if (RegisteredWait(event & WAIT_CLASS_MASK, names[i]) == event)
			return names[i];
	return NULL;
}

/*
 * Returns the name of an extension's tranche of LWLocks, or NULL. Core has no way to ask whether a tranche exists, so
 * we catch its error. Core holds no lock when it raises that error, so no subtransaction is needed. We do not try in a
 * process that is exiting, where any error becomes FATAL.
 */
static const char *
TryTrancheName(uint32 event)
{
	MemoryContext caller = CurrentMemoryContext;
	uint32 interrupt_holdoff = InterruptHoldoffCount;
	uint32 cancel_holdoff = QueryCancelHoldoffCount;
	const char *volatile name = NULL;

	if (proc_exit_inprogress)
		return NULL;
	PG_TRY();
	{
		error_context_stack = NULL;
		name = pgstat_get_wait_event(event);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		FlushErrorState();
		InterruptHoldoffCount = interrupt_holdoff;
		QueryCancelHoldoffCount = cancel_holdoff;
	}
	PG_END_TRY();
	return name;
}

/* Returns an event's name within its class, or NULL if it has none. */
static const char *
FindEventName(uint32 event)
{
	if (IsRegisteredClass(event & WAIT_CLASS_MASK) && event != PG_WAIT_EXTENSION)
		return FindRegisteredName(event);
	if (UNKNOWN_TRANCHE_IS_ERROR && (event & WAIT_CLASS_MASK) == PG_WAIT_LWLOCK &&
		(uint16) event >= LWTRANCHE_FIRST_USER_DEFINED)
		return TryTrancheName(event);
	return pgstat_get_wait_event(event);
}

/* An extension's name for a wait is in no known encoding, so only its ASCII characters are kept. */
char *
WaitName(uint32 event)
{
	char *name;

	Assert(event != 0);
	if (event - FIRST_INTERNED_WAIT < (uint32) list_length(interned_waits))
		name = pstrdup(list_nth(interned_waits, (int) (event - FIRST_INTERNED_WAIT)));
	else if (event == SOME_LOCK_WAIT)
		name = pstrdup("Lock");
	else
	{
		const char *within_class = FindEventName(event);

		name = psprintf("%s:%s", pgstat_get_wait_event_type(event), within_class ? within_class : "unknown wait event");
	}
	for (char *at = name; *at != '\0'; at++)
		if (IS_HIGHBIT_SET(*at))
			*at = '?';
	return name;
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
