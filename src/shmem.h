/*
 * shmem.h
 *	  Shared memory: its arrays, and the rules for using it without locks.
 *
 * A backend must never wait for anyone who reads about it, so nothing here is
 * locked. Each word has one writer. Readers either read single words, by the
 * macros below, or copy several and check by a ChangeCounter that they belong together:
 *
 *	  writer						reader
 *	  BeginChange(&x->changes);		do {
 *	  x->a = ...; x->b = ...;			seen = BeginRead(&x->changes);
 *	  EndChange(&x->changes);			copy = *x;
 *									} while (!ReadWasStable(&x->changes, seen) && WaitBeforeRetry(&attempts));
 *
 * x86 keeps stores in order by itself, so no test there can find a missing barrier.
 * That is why all atomic operations of the library are spelled out in this file only.
 */
#ifndef TSC_SHMEM_H
#define TSC_SHMEM_H

#include "storage/proc.h"

/* Read or write a word that another thread or process uses at the same time. They order no other access. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELAXED)

/* A reader whose LOAD_ACQUIRE sees the value of a STORE_RELEASE also sees all that the writer stored before that. */
#define LOAD_ACQUIRE(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE_RELEASE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

/* For the few words that have several writers. Each is a full barrier. The first two return the old value. */
#define FETCH_ADD(word, amount) __atomic_fetch_add(&(word), amount, __ATOMIC_SEQ_CST)
#define EXCHANGE(word, value) __atomic_exchange_n(&(word), value, __ATOMIC_SEQ_CST)
#define COMPARE_EXCHANGE(word, expected, value) \
	__atomic_compare_exchange_n(&(word), &(expected), value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

/* Keep earlier loads before later loads; earlier stores before later stores; and all accesses in order. */
#define ReadBarrier() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define WriteBarrier() __atomic_thread_fence(__ATOMIC_RELEASE)
#define FullBarrier() __atomic_thread_fence(__ATOMIC_SEQ_CST)

/* Guards data that has one writer, as st_changecount does in core. The count is odd while a change is under way. */
typedef struct ChangeCounter
{
	uint32 count;
} ChangeCounter;

/* The count may be odd already, if an earlier writer died in the middle of a change. */
static inline void
BeginChange(ChangeCounter *changes)
{
	STORE(changes->count, changes->count | 1);
	WriteBarrier();
}

static inline bool
IsMidChange(uint32 count)
{
	return count % 2 != 0;
}

static inline void
EndChange(ChangeCounter *changes)
{
	Assert(IsMidChange(changes->count));
	STORE_RELEASE(changes->count, changes->count + 1);
}

/* Returns the count to give to ReadWasStable. Until that agrees, what was read may be torn and must not be trusted. */
static inline uint32
BeginRead(const ChangeCounter *changes)
{
	return LOAD_ACQUIRE(changes->count);
}

/* Was no change under way at any time since BeginRead returned "seen"? */
static inline bool
ReadWasStable(const ChangeCounter *changes, uint32 seen)
{
	ReadBarrier();
	return !IsMidChange(seen) && LOAD(changes->count) == seen;
}

/* Counts a failed read in *attempts, which starts at 0. Returns false after about half a second. Can be cancelled. */
extern bool WaitBeforeRetry(int *attempts);

/* Copies "size" bytes that "changes" guards. Returns false if they kept changing. */
extern bool CopyStable(const ChangeCounter *changes, void *to, const void *from, Size size);

/*
 * An array with one element for each PGPROC that can run a statement, and a header
 * before them. It comes zeroed from the kernel, also after a crash, and its pages
 * take no memory until they are used.
 */
typedef struct SharedArray
{
	const char *name;
	Size header_size;
	Size element_size;
	char *header; /* NULL unless the library was preloaded */
} SharedArray;

/* For _PG_init, while preloading. */
extern void RequestSharedArray(SharedArray *array);

/* Returns the number of elements in each array, or 0 if the library was not preloaded. */
extern int SharedElementCount(void);

/* "number" is a PGPROC's, as NumberOfProcess gives it. */
extern void *GetSharedElement(const SharedArray *array, int number);

/* Returns NULL without shared memory, in an auxiliary process, and in a process that is exiting. */
extern void *GetMySharedElement(const SharedArray *array);

/* Returns the index of a PGPROC. Those of auxiliary processes are SharedElementCount() or more. */
static inline int
NumberOfProcess(const PGPROC *process)
{
	return (int) (process - ProcGlobal->allProcs);
}

#endif
