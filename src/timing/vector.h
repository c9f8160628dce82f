/*
 * vector.h
 *	  Zeroing, copying and comparing a small struct of 64-bit counters in few instructions.
 *
 * Under EXPLAIN (BUFFERS), a wrapper copies pgBufferUsage before each call of a node and compares it afterwards, so
 * these functions run for every row. The "narrow" versions move 16 bytes at a time, and the "wide" ones 32.
 *
 * "size" must be a constant multiple of eight, so that the loops unroll. A Copy function and its Differs function
 * split the struct into the same pieces, so that the CPU can forward each store of the copy to the load that compares
 * it.
 */
#ifndef TSC_VECTOR_H
#define TSC_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* LanesN is N 64-bit words that are loaded or stored as one. */
typedef uint64_t Lanes1 __attribute__((may_alias));
typedef uint64_t Lanes2 __attribute__((vector_size(16), aligned(8), may_alias));

#define LANES_AT(type, base, offset) (*(type *) ((char *) (base) + (offset)))
#define UNROLLED _Pragma("GCC unroll 32")

/*
 * Omits the stack canary from a function that keeps a copy of such a struct on its stack. That is safe because the size
 * is constant, so no input can overrun the copy.
 */
#if __has_attribute(no_stack_protector)
#define NO_STACK_PROTECTOR __attribute__((no_stack_protector))
#else
#define NO_STACK_PROTECTOR
#endif

/* Like memset to zero, for which compilers would use a string instruction that is slow to start. */
static inline void
ZeroWords(void *to, size_t size)
{
	size_t at = 0;

	UNROLLED
	for (; at + 16 <= size; at += 16)
		LANES_AT(Lanes2, to, at) = (Lanes2){0, 0};
	if (at < size)
		LANES_AT(Lanes1, to, at) = 0;
}

/* CopyNarrow and DiffersNarrow use only instructions that every CPU of the platform has. */
static inline void
CopyNarrow(void *to, const void *from, size_t size)
{
	size_t at = 0;

	UNROLLED
	for (; at + 16 <= size; at += 16)
		LANES_AT(Lanes2, to, at) = LANES_AT(Lanes2, from, at);
	if (at < size)
		LANES_AT(Lanes1, to, at) = LANES_AT(Lanes1, from, at);
}

static inline bool
DiffersNarrow(const void *a, const void *b, size_t size)
{
	Lanes2 bits = {0, 0};
	size_t at = 0;

	UNROLLED
	for (; at + 16 <= size; at += 16)
		bits |= LANES_AT(Lanes2, a, at) ^ LANES_AT(Lanes2, b, at);
	return (bits[0] | bits[1] | (at < size ? LANES_AT(Lanes1, a, at) ^ LANES_AT(Lanes1, b, at) : 0)) != 0;
}

#if defined(__x86_64__) && !defined(TSC_NO_COUNTER)

/*
 * CopyWide and DiffersWide need AVX2. They can be inlined only into a function that is marked WIDE_TARGET, and such a
 * function may be called only if HasWideVectors() is true.
 */
#define WIDE_TARGET __attribute__((target("avx2")))
#define HasWideVectors() __builtin_cpu_supports("avx2")

typedef long long Lanes4 __attribute__((vector_size(32), aligned(8), may_alias));

static inline WIDE_TARGET void
CopyWide(void *to, const void *from, size_t size)
{
	size_t at = 0;

	UNROLLED
	for (; at + 32 <= size; at += 32)
		LANES_AT(Lanes4, to, at) = LANES_AT(Lanes4, from, at);
	CopyNarrow((char *) to + at, (const char *) from + at, size - at);
}

static inline WIDE_TARGET bool
DiffersWide(const void *a, const void *b, size_t size)
{
	Lanes4 bits = {0, 0, 0, 0};
	size_t at = 0;

	UNROLLED
	for (; at + 32 <= size; at += 32)
		bits |= LANES_AT(Lanes4, a, at) ^ LANES_AT(Lanes4, b, at);
	if (at + 16 <= size)
	{
		Lanes4 twice;

		/*
		 * Put the 16-byte difference into both halves. This is assembly because including immintrin.h for the intrinsic
		 * would add a second to compiling each file.
		 */
		__asm__("vinserti128 $1, %x1, %t1, %0" : "=x"(twice) : "x"(LANES_AT(Lanes2, a, at) ^ LANES_AT(Lanes2, b, at)));
		bits |= twice;
		at += 16;
	}
	return !__builtin_ia32_ptestz256(bits, bits) ||
		DiffersNarrow((const char *) a + at, (const char *) b + at, size - at);
}

#else

#define WIDE_TARGET
#define HasWideVectors() false
#define CopyWide CopyNarrow
#define DiffersWide DiffersNarrow

#endif

#endif
