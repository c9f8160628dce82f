/*
 * shared.c
 *	  Asks for shared memory, and divides it into slots.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "storage/shmem.h"

#include "profile/shared.h"

#define KILOBYTE 1024

static int watch_memory_kb = 60;
static char *slots;
static int slot_count;

static ShmemRequestHook next_shmem_request;
static shmem_startup_hook_type next_shmem_startup;

static Size
SharedSize(void)
{
	return mul_size(CountBackends(), SlotSize());
}

static void
tsc_shmem_request(void)
{
	if (next_shmem_request)
		next_shmem_request();
	RequestAddinShmemSpace(SharedSize());
}

/* Runs in the postmaster, again after a crash. It leaves the items untouched, so an unused slot takes one page. */
static void
tsc_shmem_startup(void)
{
	bool found;

	if (next_shmem_startup)
		next_shmem_startup();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	slots = ShmemInitStruct("pg_tsc_instr", SharedSize(), &found);
	slot_count = CountBackends();
	for (int i = 0; i < slot_count && !found; i++)
		memset(GetSlot(i), 0, sizeof(Slot));
	LWLockRelease(AddinShmemInitLock);
}

void
RequestSlots(void)
{
	if (!process_shared_preload_libraries_in_progress)
		return;

	DefineCustomIntVariable(WATCH_MEMORY_SETTING, "Sets the shared memory in which each backend shows its statement.",
		"Of a profile that does not fit, a watcher sees the costliest rows.", &watch_memory_kb, watch_memory_kb, 8,
		16 * KILOBYTE, PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL, NULL);

	InstallShmemRequestHook(tsc_shmem_request, &next_shmem_request);
	next_shmem_startup = shmem_startup_hook;
	shmem_startup_hook = tsc_shmem_startup;
}

bool
ServerCanBeWatched(void)
{
	return slot_count > 0;
}

int
SlotCount(void)
{
	return slot_count;
}

uint32
SlotSize(void)
{
	return watch_memory_kb * KILOBYTE;
}

Slot *
GetSlot(int number)
{
	Assert(number >= 0 && number < slot_count);
	return (Slot *) (slots + (Size) number * SlotSize());
}
