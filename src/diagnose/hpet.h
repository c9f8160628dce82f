/*
 * hpet.h
 *	  Reading the High Precision Event Timer through its mapped registers.
 */
#ifndef TSC_HPET_H
#define TSC_HPET_H

#include <stdbool.h>

#include "clock/scale.h"

#ifndef HPET_DEVICE
#define HPET_DEVICE "/dev/hpet"
#endif

typedef enum HpetResult
{
	HPET_OK,
	HPET_ABSENT,
	HPET_DENIED,
	HPET_BUSY,
	HPET_UNOPENABLE,
	HPET_UNMAPPABLE,
	HPET_INVALID,
} HpetResult;

typedef struct Hpet
{
	void *registers; /* NULL unless open */
	const volatile void *counter;
	bool is_64_bit;
	int64_t extended; /* a 32-bit counter's last value, with the wraps it has made */
	TickScale scale;
} Hpet;

extern HpetResult OpenHpet(Hpet *hpet, const char *path);
extern void CloseHpet(Hpet *hpet);

/*
 * Returns the main counter. A 32-bit one wraps within minutes, so it is taken to
 * have moved by the shorter way round.
 */
static inline int64_t
ReadHpet(Hpet *hpet)
{
	if (hpet->is_64_bit)
		return *(const volatile int64_t *) hpet->counter;
	hpet->extended += (int32_t) (*(const volatile uint32_t *) hpet->counter - (uint32_t) hpet->extended);
	return hpet->extended;
}

#endif
