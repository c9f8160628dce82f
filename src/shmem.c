/*
 * shmem.c
 *	  Allocates the library's arrays in shared memory, and retries reads that overlapped a writer's change.
 *
 * Each subsystem that needs shared memory describes it in a SharedArray, so only this file has to install core's
 * shared memory hooks. shmem.h documents the exported functions, and explains how the memory is read without locks.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "storage/shmem.h"

#include "shmem.h"

/* The number of calls of RequestSharedArray in the library. */
#define MAX_ARRAYS 5

/*
 * A change takes microseconds, unless its writer has lost the CPU. So a reader first retries at once, and after
 * QUICK_ATTEMPTS sleeps for NAP_US before each further attempt.
 */
#define QUICK_ATTEMPTS 50
#define MAX_ATTEMPTS 500
#define NAP_US 1000

static SharedArray *arrays[MAX_ARRAYS];
static int array_count;
static int element_count;

static ShmemRequestHook next_shmem_request;
static shmem_startup_hook_type next_shmem_startup;

/* Each element begins on a cache line of its own, so that backends do not slow each other down by writing. */
static Size
SizeOfArray(const SharedArray *array)
{
	return add_size(CACHELINEALIGN(array->header_size), mul_size(CountBackends(), CACHELINEALIGN(array->element_size)));
}

/*
 * Asks core for the space of the arrays that have not been requested yet. On PostgreSQL 14, RequestSharedArray calls
 * this function for each array. Later versions call it once, as shmem_request_hook.
 */
static void
tsc_shmem_request(void)
{
	static int requested;

	if (next_shmem_request)
		next_shmem_request();
	for (; requested < array_count; requested++)
		RequestAddinShmemSpace(SizeOfArray(arrays[requested]));
}

/* Allocates the arrays. This runs in the postmaster at start-up, and again after a crash. */
static void
tsc_shmem_startup(void)
{
	if (next_shmem_startup)
		next_shmem_startup();

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	element_count = CountBackends();
	for (int i = 0; i < array_count; i++)
	{
		SharedArray *array = arrays[i];
		bool found;

		array->header = ShmemInitStruct(array->name, SizeOfArray(array), &found);
	}
	LWLockRelease(AddinShmemInitLock);
}

void
RequestSharedArray(SharedArray *array)
{
	Assert(process_shared_preload_libraries_in_progress && array_count < MAX_ARRAYS);
	arrays[array_count++] = array;
	InstallShmemRequestHook(tsc_shmem_request, &next_shmem_request);
	if (array_count > 1)
		return;
	next_shmem_startup = shmem_startup_hook;
	shmem_startup_hook = tsc_shmem_startup;
}

int
SharedElementCount(void)
{
	return element_count;
}

void *
GetSharedElement(const SharedArray *array, int number)
{
	Assert(number >= 0 && number < element_count);
	return array->header + CACHELINEALIGN(array->header_size) + number * CACHELINEALIGN(array->element_size);
}

void *
GetMySharedElement(const SharedArray *array)
{
	if (MyProc == NULL || NumberOfProcess(MyProc) >= element_count || proc_exit_inprogress)
		return NULL;
	return GetSharedElement(array, NumberOfProcess(MyProc));
}

bool
WaitBeforeRetry(int *attempts)
{
	CHECK_FOR_INTERRUPTS();
	if (++*attempts > QUICK_ATTEMPTS)
		pg_usleep(NAP_US);
	return *attempts < MAX_ATTEMPTS;
}

bool
CopyStable(const ChangeCounter *changes, void *to, const void *from, Size size)
{
	int attempts = 0;

	do
	{
		uint32 seen = BeginRead(changes);

		memcpy(to, from, size);
		if (ReadWasStable(changes, seen))
			return true;
	} while (WaitBeforeRetry(&attempts));
	return false;
}
