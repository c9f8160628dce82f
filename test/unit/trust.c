/*
 * trust.c
 *	  The trust decision, on a table of machines.
 */
#include <string.h>

#include "clock/clock.h"
#include "tap.h"

#define GOOD_CPU .has_counter = true, .has_ordered = true, .invariant = true
#define SKYLAKE GOOD_CPU, .crystal_hz = 24000000, .ratio_numerator = 250, .ratio_denominator = 2, .base_mhz = 3000
#define KVM GOOD_CPU, .hypervisor = "KVMKVMKVM"

typedef struct Machine
{
	const char *name;
	ClockFacts facts;
	double measured_hz;
	TrustLevel level;
	const char *reason; /* a part of it */
	const char *source; /* of the frequency; its start */
	const char *better; /* the clock source to suggest */
	const char *hypervisor;
} Machine;

static const Machine machines[] = {
	{"no counter", {{0}, {"timebase", "timebase"}}, 0, COUNTER_UNUSABLE, "no supported"},
	{"invariant bit hidden", {{.has_counter = true}, {"tsc", "tsc"}}, 3e9, COUNTER_TRUSTED, "keeps time"},
	{"no rdtscp", {{.has_counter = true, .invariant = true}, {"tsc", "tsc"}}, 3e9, COUNTER_TRUSTED, "keeps time"},
	{"Intel on metal", {{SKYLAKE}, {"tsc", "tsc hpet"}}, 3.0001e9, COUNTER_TRUSTED, "keeps time", "CPUID 0x15"},
	{"Intel, no crystal", {{GOOD_CPU, .ratio_numerator = 250, .base_mhz = 3000}, {"tsc", "tsc"}}, 3e9, COUNTER_TRUSTED,
		"keeps time", "CPUID 0x16"},
	{"Intel, rounded MHz", {{GOOD_CPU, .base_mhz = 2600}, {"tsc", "tsc"}}, 2.592e9, COUNTER_TRUSTED, "keeps time"},
	{"AMD on metal", {{GOOD_CPU}, {"tsc", "tsc hpet acpi_pm"}}, 2.6e9, COUNTER_TRUSTED, "keeps time"},
	{"KVM", {{KVM, .hypervisor_khz = 2500000}, {"kvm-clock", "kvm-clock tsc acpi_pm"}}, 2.5e9, COUNTER_TRUSTED,
		"offers it", "CPUID 0x40000010", "tsc", "KVM"},
	{"KVM, tsc dropped", {{KVM}, {"kvm-clock", "kvm-clock acpi_pm"}}, 2.5e9, COUNTER_DOUBTED, "dropped", NULL, NULL,
		"KVM"},
	{"KVM on acpi_pm", {{KVM}, {"acpi_pm", "kvm-clock acpi_pm"}}, 2.5e9, COUNTER_DOUBTED, "dropped", NULL, "kvm-clock",
		"KVM"},
	{"VMware", {{SKYLAKE, .hypervisor = "VMwareVMware", .hypervisor_khz = 2100000}, {"tsc", "tsc"}}, 2.1e9,
		COUNTER_TRUSTED, "keeps time", "CPUID 0x40000010", NULL, "VMware"},
	{"Hyper-V",
		{{GOOD_CPU, .hypervisor = "Microsoft Hv"}, {"hyperv_clocksource_tsc_page", "hyperv_clocksource_tsc_page tsc"}},
		2e9, COUNTER_TRUSTED, "offers it", NULL, "tsc", "Hyper-V"},
	{"Hyper-V, tsc only inside a name",
		{{GOOD_CPU, .hypervisor = "Microsoft Hv"},
			{"hyperv_clocksource_tsc_page", "hyperv_clocksource_tsc_page tsc-early"}},
		2e9, COUNTER_DOUBTED, "dropped", NULL, NULL, "Hyper-V"},
	{"Xen", {{GOOD_CPU, .hypervisor = "XenVMMXenVMM"}, {"xen", "xen tsc hpet"}}, 2.3e9, COUNTER_TRUSTED, "offers it",
		NULL, "tsc", "Xen"},
	{"CPUID lies", {{SKYLAKE, .hypervisor = "bhyve bhyve ", .hypervisor_khz = 1000}, {"tsc", "tsc"}}, 1e9,
		COUNTER_TRUSTED, "keeps time", NULL, NULL, "bhyve bhyve "},
	{"kernel dropped tsc", {{SKYLAKE}, {"hpet", "hpet acpi_pm"}}, 1e9, COUNTER_DOUBTED, "dropped"},
	{"administrator chose hpet", {{GOOD_CPU}, {"hpet", "tsc hpet"}}, 3e9, COUNTER_DOUBTED, "prefers", NULL, "tsc"},
	{"invariant bit hidden, on Xen's clock", {{.has_counter = true}, {"xen", "xen tsc"}}, 3e9, COUNTER_DOUBTED,
		"constant rate", NULL, "tsc"},
	{"nohz=off, tsc failed", {{GOOD_CPU}, {"kvm-clock", "kvm-clock acpi_pm refined-jiffies jiffies tsc"}}, 3e9,
		COUNTER_DOUBTED, "even if it failed"},
	{"nohz=off, on hpet", {{GOOD_CPU}, {"hpet", "hpet jiffies tsc"}}, 3e9, COUNTER_DOUBTED, "even if it failed"},
	{"nohz=off, on tsc", {{GOOD_CPU}, {"tsc", "tsc hpet jiffies"}}, 3e9, COUNTER_TRUSTED, "keeps time"},
	{"unreadable sysfs", {{GOOD_CPU}, {"", ""}}, 3e9, COUNTER_DOUBTED, "could not be read"},
	{"calibration failed", {{SKYLAKE}, {"tsc", "tsc"}}, 0, COUNTER_UNUSABLE, "no steady rate"},
	{"ARM64", {{GOOD_CPU, .cntfrq_hz = 25000000}, {"arch_sys_counter", "arch_sys_counter"}}, 25e6, COUNTER_TRUSTED,
		"keeps time", "cntfrq_el0"},
	{"FreeBSD", {{GOOD_CPU}, {"TSC-low", "TSC-low(1000) HPET(950)"}}, 3e9, COUNTER_TRUSTED, "keeps time"},
	{"FreeBSD guest", {{GOOD_CPU}, {"kvmclock", "kvmclock(975) TSC(800)"}}, 3e9, COUNTER_TRUSTED, "offers it", NULL,
		"TSC"},
	{"FreeBSD, bad TSC", {{GOOD_CPU}, {"kvmclock", "TSC-low(-100) kvmclock(975)"}}, 3e9, COUNTER_DOUBTED, "dropped"},
	{"macOS", {{GOOD_CPU}, {"mach_absolute_time", "mach_absolute_time"}}, 24e6, COUNTER_TRUSTED, "keeps time"},
};

static bool
Same(const char *a, const char *b)
{
	return a && b ? strcmp(a, b) == 0 : a == b;
}

int
main(void)
{
	for (size_t i = 0; i < sizeof(machines) / sizeof(machines[0]); i++)
	{
		const Machine *m = &machines[i];
		CounterRate measured = {m->measured_hz, 0.0002};
		Trust trust = JudgeCounter(&m->facts, measured);
		Frequency frequency = ChooseFrequency(&m->facts.cpu, measured);
		const char *source = m->source ? m->source : "measured";

		CHECK_FOR(m->name, trust.level == m->level && strstr(trust.reason, m->reason));
		CHECK_FOR(m->name, strncmp(frequency.source, source, strlen(source)) == 0);
		CHECK_FOR(m->name, Near(frequency.hz, m->measured_hz, m->measured_hz * 0.0003));
		CHECK_FOR(m->name, Same(BetterClocksource(&m->facts.kernel), m->better));
		CHECK_FOR(m->name, Same(HypervisorName(&m->facts.cpu), m->hypervisor));
	}
	CHECK(WhyCpuCannotCount(&machines[2].facts.cpu, false) == NULL);
	CHECK(strstr(WhyCpuCannotCount(&machines[2].facts.cpu, true), "rdtscp"));
	return DoneTesting();
}
