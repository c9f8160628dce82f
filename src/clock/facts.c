/*
 * facts.c
 *	  Asks the CPU and the kernel about the cycle counter, with one implementation for each platform.
 *
 * This file only gathers facts; trust.c draws the conclusions. Tests replace it with test/scripted/facts.c.
 */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "clock/clock.h"
#include "clock/counter.h"

#ifdef COUNTER_X86_64
#include <cpuid.h>

typedef struct CpuidLeaf
{
	uint32_t eax, ebx, ecx, edx;
} CpuidLeaf;

static CpuidLeaf
Cpuid(uint32_t number)
{
	CpuidLeaf leaf;

	__cpuid_count(number, 0, leaf.eax, leaf.ebx, leaf.ecx, leaf.edx);
	return leaf;
}

static bool
BitIsSet(uint32_t word, int bit)
{
	return (word >> bit) & 1;
}

/* Reads the hypervisor's CPUID leaves. Call it only under a hypervisor: on bare metal they return unrelated data. */
static void
GatherHypervisorFacts(CpuFacts *facts)
{
	CpuidLeaf leaf = Cpuid(0x40000000);

	memcpy(facts->hypervisor, (uint32_t[]){leaf.ebx, leaf.ecx, leaf.edx}, 3 * sizeof(uint32_t));
	if (leaf.eax >= 0x40000010)
		facts->hypervisor_khz = Cpuid(0x40000010).eax;
}

/* In a virtual machine every CPUID instruction traps to the hypervisor, which is slow, so no leaf is read twice. */
void
GatherCpuFacts(CpuFacts *facts)
{
	uint32_t last_basic = Cpuid(0).eax;
	uint32_t last_extended = Cpuid(0x80000000).eax;
	CpuidLeaf features = Cpuid(1);

	*facts = (CpuFacts){.has_counter = BitIsSet(features.edx, 4)};
	facts->has_ordered = last_extended >= 0x80000001 && BitIsSet(Cpuid(0x80000001).edx, 27);
	facts->invariant = last_extended >= 0x80000007 && BitIsSet(Cpuid(0x80000007).edx, 8);
	if (last_basic >= 0x15)
	{
		CpuidLeaf crystal = Cpuid(0x15);

		facts->ratio_denominator = crystal.eax;
		facts->ratio_numerator = crystal.ebx;
		facts->crystal_hz = crystal.ecx;
	}
	if (last_basic >= 0x16)
		facts->base_mhz = Cpuid(0x16).eax & 0xffff;
	if (BitIsSet(features.ecx, 31))
		GatherHypervisorFacts(facts);
}

#elif defined(COUNTER_ARM64)

/* Every ARM64 CPU has a counter with a fixed rate, because the architecture requires one. */
void
GatherCpuFacts(CpuFacts *facts)
{
	uint64_t hz;

	__asm__ volatile("mrs %0, cntfrq_el0" : "=r"(hz));
	*facts = (CpuFacts){.has_counter = true, .has_ordered = true, .invariant = true, .cntfrq_hz = (uint32_t) hz};
}

#else

void
GatherCpuFacts(CpuFacts *facts)
{
	*facts = (CpuFacts){0};
}

#endif

#if defined(__linux__)

#define CLOCKSOURCE_DIR "/sys/devices/system/clocksource/clocksource0/"

/* Reads a one-line file into a zeroed buffer, without its trailing blanks. */
static void
ReadLine(const char *path, char *line, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length;

	if (fd < 0)
		return;
	length = read(fd, line, size - 1);
	close(fd);
	while (length > 0 && (line[length - 1] == '\n' || line[length - 1] == ' '))
		line[--length] = '\0';
}

void
GatherKernelFacts(KernelFacts *facts)
{
	memset(facts, 0, sizeof(*facts));
	ReadLine(CLOCKSOURCE_DIR "current_clocksource", facts->clocksource, sizeof(facts->clocksource));
	ReadLine(CLOCKSOURCE_DIR "available_clocksource", facts->available, sizeof(facts->available));
}

const char *
ClocksourceCommand(void)
{
	return "echo $name >" CLOCKSOURCE_DIR "current_clocksource";
}

#elif defined(__FreeBSD__)
#include <sys/types.h>

#include <sys/sysctl.h>

/* Reads a string into a zeroed buffer. A value that does not fit is cut short. */
static void
ReadSysctl(const char *name, char *value, size_t size)
{
	size--;
	(void) sysctlbyname(name, value, &size, NULL, 0);
}

void
GatherKernelFacts(KernelFacts *facts)
{
	memset(facts, 0, sizeof(*facts));
	ReadSysctl("kern.timecounter.hardware", facts->clocksource, sizeof(facts->clocksource));
	ReadSysctl("kern.timecounter.choice", facts->available, sizeof(facts->available));
}

const char *
ClocksourceCommand(void)
{
	return "sysctl kern.timecounter.hardware=$name";
}

#else

void
GatherKernelFacts(KernelFacts *facts)
{
#ifdef __APPLE__
	/* macOS offers no choice: its clocks are the cycle counter, scaled. */
	*facts = (KernelFacts){"mach_absolute_time", "mach_absolute_time"};
#else
	*facts = (KernelFacts){"", ""};
#endif
}

const char *
ClocksourceCommand(void)
{
	return NULL;
}

#endif
