/*
 * shmem.c
 *	  Allocates the shared arrays, and retries reads that met a change. See shmem.h.
 */
#include "postgres.h"

#include "compat.h"

#include "storage/ipc.h"
#include "storage/shmem.h"

#include "shmem.h"

#define MAX_ARRAYS 5

/* A change takes microseconds, unless its writer has lost the CPU. So a reader retries at once, then after naps. */
#define QUICK_ATTEMPTS 50
#define MAX_ATTEMPTS 500
#define NAP_US 1000

static SharedArray *arrays[MAX_ARRAYS];
static int array_count;
static int element_count;

static ShmemRequestHook next_shmem_request;
static shmem_startup_hook_type next_shmem_startup;

static Size
SizeOfArray(const SharedArray *array)
{
	return add_size(CACHELINEALIGN(array->header_size), mul_size(CountBackends(), CACHELINEALIGN(array->element_size)));
}

/* On PostgreSQL 14, RequestSharedArray calls this for each array. Later versions call it once, as a hook. */
static void
tsc_shmem_request(void)
{
	static int requested;

	if (next_shmem_request)
		next_shmem_request();
	for (; requested < array_count; requested++)
		RequestAddinShmemSpace(SizeOfArray(arrays[requested]));
}

/* Runs in the postmaster, again after a crash. */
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
