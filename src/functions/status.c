/*
 * status.c
 *	  pg_tsc_status: which clock this session times plan nodes with, why, and what would be better.
 *
 * The result has one row for each item, with its name and its value as text.
 */
#include "postgres.h"

#include "compat.h"

#include "functions/functions.h"
#include "hooks/hooks.h"
#include "profile/slot.h"

SQL_FUNCTION(pg_tsc_status);

/* Adds one row. An empty value is shown as NULL. */
static void
AddItem(Rows *rows, const char *name, const char *value)
{
	AddText(rows, name);
	AddText(rows, value && value[0] ? value : NULL);
	EndRow(rows);
}

static char *
Decimal(int64 value)
{
	return psprintf(INT64_FORMAT, value);
}

/* Returns the nanoseconds that one read takes. The clocks that timing modes use can be read without OpenClock. */
static double
ReadCost(ClockKind kind)
{
	return QuickReadCost(&(Clock){.kind = kind}, MAX_BURST);
}

/* Says why the current mode uses the clock that it does. If the mode should sample and cannot, also says why. */
static const char *
Reason(const ClockChoice *choice, const Trust *trust)
{
	const char *reason = choice->no_counter ? choice->no_counter : trust->reason;

	if (timing_mode == MODE_OFF)
		return "the mode is off, so PostgreSQL times plan nodes itself";
	if (timing_mode == MODE_SYSTEM)
		return "the mode asks for the system clock";
	if (!choice->no_counter && trust->level == COUNTER_DOUBTED)
		return psprintf("the mode asks for the cycle counter, although\n%s", reason);
	if (ModeSamples(timing_mode) && WhyNoSampler())
		return psprintf("%s;\ntiming is exact, not sampled, because %s", reason, WhyNoSampler());
	return reason;
}

/*
 * Returns advice as SQL with comments, so that the whole text can be run, or NULL if there is none. A clock counts as
 * slow by its measured cost, not by its name. read_ns is the cost of the current mode's clock.
 */
static char *
Advice(const KernelFacts *kernel, double read_ns)
{
	double system_ns = ClockOfMode(timing_mode) == KIND_system ? read_ns : ReadCost(KIND_system);
	const char *better = BetterClocksource(kernel);
	const char *preload = PreloadAdvice();
	StringInfoData advice;

	initStringInfo(&advice);
	if (preload)
		appendStringInfo(&advice, "\n%s", preload);
	if (read_ns >= SLOW_READ_NS && !ModeSamples(timing_mode) && WhyNoSampler() == NULL)
		appendStringInfo(&advice,
			"\n-- A clock read takes %.0f ns, which distorts timed plans. Sampling avoids most reads:\n%s", read_ns,
			"SET " MODE_SETTING " = auto;");
	if (system_ns >= SLOW_READ_NS && better && ClocksourceCommand())
		appendStringInfo(&advice,
			"\n-- The system clock takes %.0f ns to read. To try a faster source, root can run:\n"
			"-- name=%s\n-- %s",
			system_ns, better, ClocksourceCommand());
	if (GetCounterHealth()->abandoned)
		appendStringInfo(&advice,
			"\n-- A new connection will try the cycle counter again. If it fails again, set\n"
			"-- " MODE_SETTING " to system, and have a member of pg_monitor run pg_tsc_check_cpus().");
	return advice.len > 0 ? advice.data + 1 : NULL;
}

/* Adds the items about the CPU's cycle counter. */
static void
AddCounterItems(Rows *rows, const Trust *trust)
{
	const CpuFacts *cpu = GetCpuFacts();
	const CounterHealth *health = GetCounterHealth();
	bool usable = trust->level != COUNTER_UNUSABLE;
	Frequency frequency = usable ? GetCounterFrequency() : (Frequency){0};

	AddItem(rows, "frequency_hz", usable ? psprintf("%.0f", frequency.hz) : NULL);
	AddItem(rows, "frequency_source", frequency.source);
	AddItem(rows, "invariant", cpu->invariant ? "yes" : "no");
	AddItem(rows, "counter_faults", Decimal(health->faults));
	AddItem(rows, "last_fault", health->last_fault ? psprintf("the cycle counter %s", health->last_fault) : NULL);
	AddItem(rows, "hypervisor", HypervisorName(cpu));
}

Datum
pg_tsc_status(PG_FUNCTION_ARGS)
{
	Rows rows = BeginRows(fcinfo);
	Trust trust = GetCounterTrust();
	const char *core_clock = ModeName(CoreUsesCounter() ? MODE_TSC : MODE_SYSTEM);
	ClockChoice choice;
	KernelFacts kernel;
	double read_ns;

	MarkStatementAsReader();
	choice = ChooseClock(timing_mode);
	read_ns = ReadCost(ClockOfMode(timing_mode));
	GatherKernelFacts(&kernel);

	AddItem(&rows, "version", EXTENSION_VERSION);
	AddItem(&rows, "mode", ModeName(timing_mode));
	AddItem(&rows, "clock", timing_mode == MODE_OFF ? core_clock : ModeName(choice.clock));
	AddItem(&rows, "reason", Reason(&choice, &trust));
	AddItem(&rows, "read_ns", psprintf("%.1f", read_ns));
	AddCounterItems(&rows, &trust);
	AddItem(&rows, "postgresql_clock", core_clock);
	AddItem(&rows, "kernel_clocksource", kernel.clocksource);
	AddItem(&rows, "available_clocksources", kernel.available);
	AddItem(&rows, "loaded_by", HowLoaded());
	AddItem(&rows, "can_be_watched", HasProfileSlots() ? "yes" : "no: it is not in shared_preload_libraries");
	AddItem(&rows, "sampler", DescribeSampler());
	AddItem(&rows, "history", DescribeHistory());
	AddItem(&rows, "plpgsql_lines", DescribeLines());
	AddItem(&rows, "queries_timed", Decimal(query_stats.count));
	AddItem(&rows, "last_query_mode", query_stats.count ? ModeName(query_stats.last_mode) : NULL);
	AddItem(&rows, "last_query_samples", query_stats.count ? Decimal(query_stats.last_samples) : NULL);
	AddItem(&rows, "why_exact", query_stats.why_exact);
	AddItem(&rows, "advice", Advice(&kernel, read_ns));
	return (Datum) 0;
}
