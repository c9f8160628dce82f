/*
 * trust.c
 *	  Decides whether to use the cycle counter, and which frequency to report.
 *
 * The kernel has been checking the counter since boot, on every CPU. A backend cannot do that, so we go by the kernel's
 * verdict, which shows in the clock sources that it uses and offers. CPUID's invariant bit counts for less, because
 * many hypervisors hide it so that a virtual machine can migrate.
 */
#include <string.h>

#include "clock/clock.h"

/* How far a crystal's nominal frequency may be from its real one. */
#define CRYSTAL_TOLERANCE 0.0001

/* What Linux, FreeBSD and macOS call the cycle counter as a clock source. */
static const char *const counter_sources[] = {
	"tsc", "arch_sys_counter", "TSC", "TSC-low", "ARM MPCore Timecounter", "mach_absolute_time", NULL};

/* Clock sources that the kernel of a virtual machine may prefer even when nothing is wrong with the counter. */
static const char *const paravirtual_sources[] = {"kvm-clock", "xen", "hyperv_clocksource_tsc_page",
	"hyperv_clocksource_msr", "kvmclock", "XENTIMER", "Hyper-V-TSC", "Hyper-V", NULL};

/* Paravirtual clocks that are read without leaving user space. */
static const char *const fast_paravirtual_sources[] = {
	"kvm-clock", "hyperv_clocksource_tsc_page", "kvmclock", "Hyper-V-TSC", NULL};

/* Is the kernel's current clock source in this NULL-terminated list? */
static bool
KernelUses(const KernelFacts *kernel, const char *const *names)
{
	for (; *names; names++)
		if (strcmp(kernel->clocksource, *names) == 0)
			return true;
	return false;
}

/*
 * Returns the first of "names" that the kernel offers as a clock source, or NULL. Linux drops a failed source from its
 * list. FreeBSD keeps it with a negative quality, as in "TSC-low(-100)", which does not count as an offer.
 */
static const char *
KernelOffers(const KernelFacts *kernel, const char *const *names)
{
	for (; *names; names++)
	{
		for (const char *at = strstr(kernel->available, *names); at; at = strstr(at + 1, *names))
		{
			const char *after = at + strlen(*names);

			if ((at == kernel->available || at[-1] == ' ') &&
				(after[0] == '\0' || after[0] == ' ' || (after[0] == '(' && after[1] != '-')))
				return *names;
		}
	}
	return NULL;
}

/*
 * Might the kernel's list of available clock sources include failed ones?
 *
 * Linux hides the sources that are unfit for one-shot timer ticks, which include the failed ones, but only while it
 * uses such ticks. With nohz=off and highres=off it lists every source. We recognize that case by "jiffies", a source
 * that always exists and is never fit for one-shot ticks.
 */
static bool
KernelListsFailedSources(const KernelFacts *kernel)
{
	return KernelOffers(kernel, (const char *const[]){"jiffies", "refined-jiffies", NULL}) != NULL;
}

const char *
WhyCpuCannotCount(const CpuFacts *cpu, bool ordered)
{
	if (!cpu->has_counter)
		return "this platform has no supported cycle counter";
	if (ordered && !cpu->has_ordered)
		return "the CPU has no rdtscp instruction";
	return NULL;
}

Trust
JudgeFacts(const ClockFacts *facts)
{
	const KernelFacts *kernel = &facts->kernel;
	const char *obstacle = WhyCpuCannotCount(&facts->cpu, false);

	if (obstacle)
		return (Trust){COUNTER_UNUSABLE, obstacle};
	if (kernel->clocksource[0] == '\0')
		return (Trust){COUNTER_DOUBTED, "the kernel's clock source could not be read"};
	if (KernelUses(kernel, counter_sources) && facts->cpu.invariant)
		return (Trust){COUNTER_TRUSTED, "the cycle counter is invariant and the kernel keeps time by it"};
	if (KernelUses(kernel, counter_sources))
		return (Trust){COUNTER_TRUSTED, "the kernel keeps time by the cycle counter"};
	if (!facts->cpu.invariant)
		return (Trust){COUNTER_DOUBTED, "the CPU does not promise that its cycle counter runs at a constant rate"};
	if (!KernelOffers(kernel, counter_sources))
		return (Trust){COUNTER_DOUBTED, "the kernel has dropped the cycle counter as a clock source"};
	if (KernelListsFailedSources(kernel))
		return (Trust){COUNTER_DOUBTED, "the kernel does not use the cycle counter, and lists it even if it failed"};
	if (KernelUses(kernel, paravirtual_sources))
		return (Trust){COUNTER_TRUSTED, "the cycle counter is invariant and the kernel offers it as a clock source"};
	return (Trust){COUNTER_DOUBTED, "the kernel prefers another clock source to the cycle counter"};
}

Trust
JudgeCounter(const ClockFacts *facts, CounterRate measured)
{
	Trust trust = JudgeFacts(facts);

	if (trust.level != COUNTER_UNUSABLE && measured.hz <= 0)
		return (Trust){COUNTER_UNUSABLE, "calibration found no steady rate for the cycle counter"};
	return trust;
}

Frequency
ChooseFrequency(const CpuFacts *cpu, CounterRate measured)
{
	double ratio = cpu->ratio_denominator ? (double) cpu->ratio_numerator / cpu->ratio_denominator : 0;
	const Frequency claims[] = {
		{cpu->hypervisor_khz * 1e3, "CPUID 0x40000010, confirmed by measurement"},
		{cpu->crystal_hz * ratio, "CPUID 0x15, confirmed by measurement"},
		{cpu->base_mhz * 1e6, "CPUID 0x16, confirmed by measurement"},
		{cpu->cntfrq_hz, "cntfrq_el0, confirmed by measurement"},
	};

	for (size_t i = 0; i < sizeof(claims) / sizeof(claims[0]); i++)
		if (RatesAgree(measured, (CounterRate){claims[i].hz, 0}, CRYSTAL_TOLERANCE))
			return claims[i];
	return (Frequency){measured.hz, "measured"};
}

const char *
HypervisorName(const CpuFacts *cpu)
{
	static const char *const names[][2] = {{"KVMKVMKVM", "KVM"}, {"VMwareVMware", "VMware"},
		{"Microsoft Hv", "Hyper-V"}, {"XenVMMXenVMM", "Xen"}, {"TCGTCGTCGTCG", "QEMU"}};

	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++)
		if (strcmp(cpu->hypervisor, names[i][0]) == 0)
			return names[i][1];
	return cpu->hypervisor[0] ? cpu->hypervisor : NULL;
}

const char *
BetterClocksource(const KernelFacts *kernel)
{
	const char *counter = KernelListsFailedSources(kernel) ? NULL : KernelOffers(kernel, counter_sources);

	if (KernelUses(kernel, counter_sources))
		return NULL;
	if (counter || KernelUses(kernel, fast_paravirtual_sources))
		return counter;
	return KernelOffers(kernel, fast_paravirtual_sources);
}
