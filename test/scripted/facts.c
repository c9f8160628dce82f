/*
 * facts.c
 *	  Takes the place of src/clock/facts.c in a test build of the library, and simulates a 3 GHz cycle counter.
 *
 * The setting scripted.machine, given when connecting, names what is wrong with the simulated machine; see the calls of
 * MachineIs for its values. The SQL functions at the end of the file make the counter misbehave during a session.
 */
#include "postgres.h"

#include "compat.h"

#include <sched.h>

#include "access/parallel.h"

#include "clock/clock.h"

SQL_FUNCTION(scripted_step);
SQL_FUNCTION(scripted_rate);
SQL_FUNCTION(scripted_cpu_offset);
SQL_FUNCTION(scripted_stutter);
SQL_FUNCTION(scripted_reads);

extern int64_t ReadScriptedCounter(void);

/* The counter read base_ticks when RAW_CLOCK read base_ns, and advances by ticks_per_ns from there. */
static double ticks_per_ns = 3;
static int64 base_ns;
static int64 base_ticks;

static int64 reads;
static bool accelerating; /* the counter gains more with each read, so it has no steady rate */
static int64 stutter_every;
static int offset_cpu = -1;
static int64 offset_ticks;

static bool
MachineIs(const char *name)
{
	const char *machine = GetConfigOption("scripted.machine", true, false);

	return machine && strcmp(machine, name) == 0;
}

void
GatherCpuFacts(CpuFacts *facts)
{
	*facts = (CpuFacts){
		.has_counter = !MachineIs("no_counter"),
		.has_ordered = !MachineIs("no_rdtscp"),
		.invariant = !MachineIs("not_invariant") && !MachineIs("hidden_invariant"),
		.hypervisor = "VMwareVMware",
		.hypervisor_khz = MachineIs("lying") ? 1000000 : 3000000,
	};
	accelerating = MachineIs("unsteady") || (MachineIs("unsteady_workers") && IsParallelWorker());
}

void
GatherKernelFacts(KernelFacts *facts)
{
	if (MachineIs("dropped"))
		*facts = (KernelFacts){"hpet", "hpet acpi_pm"};
	else if (MachineIs("not_invariant"))
		*facts = (KernelFacts){"xen", "xen tsc"};
	else if (MachineIs("unreadable"))
		*facts = (KernelFacts){"", ""};
	else
		*facts = (KernelFacts){"tsc", "tsc hpet"};
}

const char *
ClocksourceCommand(void)
{
	return NULL;
}

static int64
TicksAt(int64 ns)
{
	return base_ticks + (int64) ((double) (ns - base_ns) * ticks_per_ns);
}

int64_t
ReadScriptedCounter(void)
{
	int64 ticks = TicksAt(ReadPosixClock(RAW_CLOCK));

	reads++;
	if (accelerating)
		base_ticks += reads * 100000;
	if (stutter_every > 0 && reads % stutter_every == 0)
		ticks -= 3 * ONE_SECOND;
	return offset_cpu >= 0 && sched_getcpu() == offset_cpu ? ticks + offset_ticks : ticks;
}

/* Makes the counter jump by the given number of seconds, which may be negative. */
Datum
scripted_step(PG_FUNCTION_ARGS)
{
	base_ticks += (int64) (PG_GETARG_FLOAT8(0) * ticks_per_ns * ONE_SECOND);
	PG_RETURN_BOOL(true);
}

/* Sets the counter's frequency, in GHz. */
Datum
scripted_rate(PG_FUNCTION_ARGS)
{
	int64 now = ReadPosixClock(RAW_CLOCK);

	base_ticks = TicksAt(now);
	base_ns = now;
	ticks_per_ns = PG_GETARG_FLOAT8(0);
	PG_RETURN_BOOL(true);
}

/* Puts the counter of the given CPU ahead of the others by the given number of seconds. */
Datum
scripted_cpu_offset(PG_FUNCTION_ARGS)
{
	offset_cpu = PG_GETARG_INT32(0);
	offset_ticks = (int64) (PG_GETARG_FLOAT8(1) * ticks_per_ns * ONE_SECOND);
	PG_RETURN_BOOL(true);
}

/* Makes every nth read return the value of one second earlier. */
Datum
scripted_stutter(PG_FUNCTION_ARGS)
{
	stutter_every = PG_GETARG_INT32(0);
	reads = 0;
	PG_RETURN_BOOL(true);
}

/* Returns how often the counter has been read in this process, or since the last call of scripted_stutter. */
Datum
scripted_reads(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(reads);
}
