/*
 * trail.c
 *	  Gives this backend its trail.
 */
#include "postgres.h"

#include "position/trail.h"
#include "shmem.h"

static SharedArray trails = {"pg_tsc_instr trails", 0, sizeof(Trail)};
static Trail unshared_trail;

Trail *my_trail = &unshared_trail;

void
RequestTrails(void)
{
	RequestSharedArray(&trails);
}

/* Does nothing the second time, or in a process that has no trail. Cannot fail. */
void
ShareTrail(void)
{
	Trail *shared = my_trail == &unshared_trail && trails.header ? GetMySharedElement(&trails) : NULL;

	if (shared == NULL)
		return;
	STORE(shared->is_followed, true);
	STORE(shared->is_in_hook, false);
	STORE(shared->call, NO_CALL);
	STORE(shared->owner, NO_OWNER);
	STORE(shared->message, 0);
	__atomic_store_n(&shared->pid, MyProcPid, __ATOMIC_RELEASE);
	my_trail = shared;
}

Trail *
GetSharedTrail(int number)
{
	return GetSharedElement(&trails, number);
}
