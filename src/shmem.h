/*
 * shmem.h
 *	  Arrays in shared memory, with an element for each PGPROC that can run a statement.
 *
 * They come zeroed from the kernel, also after a crash, and take no memory until they are used.
 */
#ifndef TSC_SHMEM_H
#define TSC_SHMEM_H

#include "storage/proc.h"

typedef struct SharedArray
{
	const char *name;
	Size header_size; /* before the first element */
	Size element_size;
	char *header; /* NULL unless the library was preloaded */
} SharedArray;

/* For _PG_init, while preloading. */
extern void RequestSharedArray(SharedArray *array);

/* 0 without shared memory. */
extern int SharedElementCount(void);
extern void *GetSharedElement(const SharedArray *array, int number);

/* Returns NULL without shared memory, in an auxiliary process, and in one that is exiting. */
extern void *GetMySharedElement(const SharedArray *array);

/* Auxiliary processes have numbers beyond the count. */
static inline int
NumberOfProcess(const PGPROC *process)
{
	return (int) (process - ProcGlobal->allProcs);
}

#endif
