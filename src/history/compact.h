/*
 * compact.h
 *	  Making room in the sums, without losing any time.
 */
#ifndef TSC_COMPACT_H
#define TSC_COMPACT_H

#include "history/sums.h"

/* Afterwards the sums take well under this room. Names get other numbers, and keep their keys. */
extern void CompactSums(Sums *sums, Counts room);

#endif
