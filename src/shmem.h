/*
 * shmem.h
 *	  Shared memory: its arrays, and the rules for using it without locks.
 *
 * A backend must never wait for a process that reads its state, so nothing here is
 * locked. Nearly every word has only one writer. A reader either reads single words with
 * the macros below, or copies several and uses a ChangeCounter to check that none changed meanwhile:
 *
 *	  writer						reader
 *	  BeginChange(&x->changes);		do {
 *	  x->a = ...; x->b = ...;			seen = BeginRead(&x->changes);
 *	  EndChange(&x->changes);			copy = *x;
 *									} while (!ReadWasStable(&x->changes, seen) && WaitBeforeRetry(&attempts));
 *
 * x86 keeps stores in order by itself, so no test there can find a missing barrier.
 * That is why the library's atomic operations and barriers are all defined in this file,
 * where they can be checked by reading. Only clock/, which cannot include it, has an atomic load of its own.
 */
#ifndef TSC_SHMEM_H
#define TSC_SHMEM_H

#include "storage/proc.h"

/* Read or write a word that another thread or process uses at the same time. Neither macro is a memory barrier. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_RELAXED)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELAXED)

/* A reader whose LOAD_ACQUIRE sees the value of a STORE_RELEASE also sees all that the writer stored before that. */
#define LOAD_ACQUIRE(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE_RELEASE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)

/*
 * For the few words that have several writers. Each is a full barrier. The first three return the old value.
 * COMPARE_EXCHANGE returns whether it stored "value"; if it did not, it sets "expected" to what it found.
 */
#define FETCH_ADD(word, amount) __atomic_fetch_add(&(word), amount, __ATOMIC_SEQ_CST)
#define FETCH_OR(word, bits) __atomic_fetch_or(&(word), bits, __ATOMIC_SEQ_CST)
#define EXCHANGE(word, value) __atomic_exchange_n(&(word), value, __ATOMIC_SEQ_CST)
#define COMPARE_EXCHANGE(word, expected, value) \
	__atomic_compare_exchange_n(&(word), &(expected), value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

/*
 * ReadBarrier keeps earlier loads before later loads. WriteBarrier keeps earlier stores before later stores.
 * FullBarrier keeps all earlier accesses before all later ones.
 */
#define ReadBarrier() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define WriteBarrier() __atomic_thread_fence(__ATOMIC_RELEASE)
#define FullBarrier() __atomic_thread_fence(__ATOMIC_SEQ_CST)

/* Guards data that has one writer, as st_changecount does in core. The count is odd while a change is under way. */
typedef struct ChangeCounter
{
	uint32 count;
} ChangeCounter;

/* Makes the count odd. It may be odd already, if an earlier writer died in the middle of a change. */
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

/* Makes the count even again, and different from what any reader saw before the change. */
static inline void
EndChange(ChangeCounter *changes)
{
	Assert(IsMidChange(changes->count));
	STORE_RELEASE(changes->count, changes->count + 1);
}

/*
 * Returns the count to pass to ReadWasStable. Data that is read after this call may be torn, and must not be trusted
 * until ReadWasStable has returned true.
 */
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

/*
 * shmem.c: retrying reads, and the shared arrays
 */

/*
 * Call this after a read that was not stable, with *attempts starting at 0. It counts the attempt, checks for
 * interrupts, and may sleep. Returns false when the caller should give up, which is after about half a second.
 */
extern bool WaitBeforeRetry(int *attempts);

/* Copies "size" bytes that "changes" guards. Returns false if they kept changing. */
extern bool CopyStable(const ChangeCounter *changes, void *to, const void *from, Size size);

/*
 * An array with one element for each PGPROC that can run a statement, and a header before the elements. We never
 * initialize the memory: it comes zeroed from the kernel, also after a crash, and so its pages take no RAM until they
 * are used.
 */
typedef struct SharedArray
{
	const char *name;
	Size header_size;
	Size element_size;
	char *header; /* NULL unless the library was preloaded */
} SharedArray;

/* For _PG_init, while preloading. "array" must be static, because its "header" is set later, when memory exists. */
extern void RequestSharedArray(SharedArray *array);

/* Returns the number of elements in each array, or 0 if the library was not preloaded. */
extern int SharedElementCount(void);

/* Returns the element of the process that has this number; see NumberOfProcess. */
extern void *GetSharedElement(const SharedArray *array, int number);

/* Returns this process's element; NULL without shared memory, in an auxiliary process, or while exiting. */
extern void *GetMySharedElement(const SharedArray *array);

/* Returns the index of a PGPROC. For an auxiliary process, the index is SharedElementCount() or more. */
static inline int
NumberOfProcess(const PGPROC *process)
{
	return (int) (process - ProcGlobal->allProcs);
}

#endif
