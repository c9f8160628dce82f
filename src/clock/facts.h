/*
 * facts.h
 *	  What the CPU and the kernel say about the cycle counter.
 */
#ifndef TSC_FACTS_H
#define TSC_FACTS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct CpuFacts
{
	bool has_counter;
	bool has_ordered;	 /* rdtscp, or isb */
	bool invariant;		 /* one rate in all power states */
	char hypervisor[16]; /* its CPUID signature, or empty */

	/* Claims about the frequency, each zero where there is none. */
	uint32_t crystal_hz; /* CPUID 0x15, and the ratio of the counter to it */
	uint32_t ratio_numerator;
	uint32_t ratio_denominator;
	uint32_t base_mhz;		 /* CPUID 0x16 */
	uint32_t hypervisor_khz; /* CPUID 0x40000010 */
	uint32_t cntfrq_hz;		 /* ARM64's cntfrq_el0 */
} CpuFacts;

/* Both are empty where the kernel does not tell. */
typedef struct KernelFacts
{
	char clocksource[64];
	char available[256]; /* names, separated by spaces */
} KernelFacts;

typedef struct ClockFacts
{
	CpuFacts cpu;
	KernelFacts kernel;
} ClockFacts;

extern void GatherCpuFacts(CpuFacts *facts);
extern void GatherKernelFacts(KernelFacts *facts);
extern const char *ClocksourceCommand(void);

#endif
