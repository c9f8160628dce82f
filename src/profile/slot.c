/*
 * slot.c
 *	  Asks for the slots.
 */
#include "postgres.h"

#include "profile/slot.h"

#define KILOBYTE 1024

static int watch_memory_kb = 60;
static SharedArray slots = {"pg_tsc_instr slots"};

void
RequestSlots(void)
{
	DefineCustomIntVariable(WATCH_MEMORY_SETTING, "Sets the shared memory in which each backend shows its statement.",
		"Of a profile that does not fit, a watcher sees the costliest rows.", &watch_memory_kb, watch_memory_kb, 8,
		16 * KILOBYTE, PGC_POSTMASTER, GUC_UNIT_KB, NULL, NULL, NULL);
	slots.element_size = SlotSize();
	RequestSharedArray(&slots);
}

uint32
SlotSize(void)
{
	return watch_memory_kb * KILOBYTE;
}

Slot *
GetSlot(int number)
{
	return GetSharedElement(&slots, number);
}

Slot *
GetMySlot(void)
{
	return GetMySharedElement(&slots);
}
