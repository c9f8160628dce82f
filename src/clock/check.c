/*
 * check.c
 *	  Calibrates the counter on first use, and checks it at both ends of
 *	  everything that it times.
 *
 * A checkpoint compares the counter with RAW_CLOCK, which NTP leaves alone, to
 * find faults, and with SYSTEM_CLOCK, which core's figures use, to convert
 * ticks. A fault that spoiled no measurement leads to a new calibration. After
 * one that did, this process gives the counter up.
 */
#include <math.h>

#include "clock/clock.h"
#include "clock/counter.h"

/* Checkpoints are at least this far apart, so that short queries rarely pay for one. */
#define CHECKPOINT_NS ONE_MILLISECOND

/* One checkpoint is kept for this long, as the anchor. */
#define ANCHOR_NS ONE_SECOND

/* A ratio between two checkpoints is used when it is this exact. */
#define RATIO_ERROR 0.001

/* A counter that needs this many recalibrations is given up as well. */
#define MAX_FAULTS 3

typedef struct Checkpoint
{
	ClockPoint raw;
	ClockPoint system;
	int64_t coarse_ns;
} Checkpoint;

static ClockFacts facts;
static bool have_cpu_facts;
static bool have_kernel_facts;
static bool calibrated;

static Trust trust;
static Calibration calibration;
static CounterHealth health;
static Checkpoint checkpoint;
static ClockPoint anchor;
static uint64_t checkpoint_ticks;
static TickScale scale; /* to SYSTEM_CLOCK, as it has run of late */

const CpuFacts *
GetCpuFacts(void)
{
	if (!have_cpu_facts)
		GatherCpuFacts(&facts.cpu);
	have_cpu_facts = true;
	return &facts.cpu;
}

static void
TakeCheckpoint(void)
{
	checkpoint.coarse_ns = ReadPosixClock(COARSE_CLOCK);
	checkpoint.raw = TakeClockPoint(RAW_CLOCK, 3 * calibration.point_error_ns);
	checkpoint.system = TakeClockPoint(SYSTEM_CLOCK, 3 * calibration.point_error_ns);
}

/* Starts afresh. On failure the old scale stays, for measurements in progress. */
static void
Recalibrate(void)
{
	calibration = Calibrate();
	calibrated = true;
	trust = JudgeCounter(&facts, calibration.rate);
	if (calibration.rate.hz > 0)
	{
		scale = MakeScale(ONE_SECOND, calibration.rate.hz);
		checkpoint_ticks = (uint64_t) (calibration.rate.hz * CHECKPOINT_NS / ONE_SECOND);
	}
	TakeCheckpoint();
	anchor = checkpoint.raw;
}

/* Returns NULL if the counter earns this much trust. Calibrates only if that could help. */
const char *
PrepareCounter(TrustLevel needed, bool ordered)
{
	if (!have_kernel_facts && !health.abandoned)
	{
		GetCpuFacts();
		GatherKernelFacts(&facts.kernel);
		have_kernel_facts = true;
		trust = JudgeFacts(&facts);
	}
	if (!calibrated && trust.level >= needed)
		Recalibrate();
	if (trust.level < needed)
		return trust.reason;
	return ordered ? WhyCpuCannotCount(&facts.cpu, true) : NULL;
}

const CounterHealth *
GetCounterHealth(void)
{
	return &health;
}

/* Gives the counter up for good. "fault" is NULL if there is no new one to count. */
void
AbandonCounter(const char *fault)
{
	if (fault)
	{
		health.faults++;
		health.last_fault = fault;
	}
	health.abandoned = true;
	trust = (Trust){COUNTER_UNUSABLE, "the cycle counter has proved unreliable in this session"};
}

/* Recalibrates after the counter ran ahead by "excess_ns", which also shows what went wrong. */
static void
HandleFault(double excess_ns)
{
	CounterRate before = calibration.rate;

	/* The kernel may have noticed too. */
	GatherKernelFacts(&facts.kernel);
	Recalibrate();

	health.faults++;
	if (calibration.rate.hz <= 0)
		health.last_fault = "stopped keeping a steady rate";
	else if (!RatesAgree(before, calibration.rate, RAW_CLOCK_DRIFT))
		health.last_fault = "changed its rate";
	else
		health.last_fault = excess_ns > 0 ? "stepped forwards" : "stepped backwards";

	if (calibration.rate.hz <= 0 || health.faults >= MAX_FAULTS)
		AbandonCounter(NULL);
}

/* Returns the scale between two points on SYSTEM_CLOCK, if they are far enough apart. */
static TickScale
ScaleBetween(const ClockPoint *from, const ClockPoint *to)
{
	CounterRate rate = RateBetween(from, to);

	return rate.error <= RATIO_ERROR ? MakeScale(ONE_SECOND, rate.hz) : scale;
}

/* Returns how far the counter has run ahead since "from", or zero if that is within tolerance. */
static double
ExcessSince(const ClockPoint *from)
{
	const ClockPoint *now = &checkpoint.raw;
	double elapsed_ns = (double) (now->ns - from->ns);
	double excess_ns = (double) TicksBetween(from->ticks, now->ticks) / calibration.rate.hz * ONE_SECOND - elapsed_ns;
	double tolerance_ns = (double) (FAULT_SLACK_NS + from->error_ns + now->error_ns) +
		elapsed_ns * (calibration.rate.error + RAW_CLOCK_DRIFT);

	return fabs(excess_ns) > tolerance_ns ? excess_ns : 0;
}

/* Takes a checkpoint, and holds the counter to what earlier ones predict. */
static void
CheckCounter(void)
{
	Checkpoint last = checkpoint;
	double excess_ns;
	CounterRate refined;

	TakeCheckpoint();
	if (health.abandoned)
		return;

	/* The last checkpoint shows small steps, and an older one small changes of rate. */
	if ((excess_ns = ExcessSince(&last.raw)) != 0 || (excess_ns = ExcessSince(&anchor)) != 0)
	{
		HandleFault(excess_ns);
		return;
	}
	if (checkpoint.raw.ns - anchor.ns >= ANCHOR_NS)
		anchor = checkpoint.raw;

	/* A step too small to be a fault must not get into the rate. */
	refined = RateBetween(&calibration.origin, &checkpoint.raw);
	if (refined.error < calibration.rate.error && RatesAgree(refined, calibration.rate, 0))
		calibration.rate = refined;
	if (RatesAgree(RateBetween(&last.raw, &checkpoint.raw), calibration.rate, RAW_CLOCK_DRIFT))
		scale = ScaleBetween(&last.system, &checkpoint.system);
}

/*
 * Is a checkpoint due? A counter that jumped either way says so itself. The
 * coarse clock says so for one that has slowed or stopped.
 */
static bool
CheckIsDue(int64_t ticks)
{
	return (uint64_t) TicksBetween(checkpoint.system.ticks, ticks) >= checkpoint_ticks ||
		ReadPosixClock(COARSE_CLOCK) != checkpoint.coarse_ns;
}

/* Returns the verdict as of now, calibrating or checking the counter first. */
Trust
GetCounterTrust(void)
{
	if (!PrepareCounter(COUNTER_DOUBTED, false) && CheckIsDue(ReadCounter()))
		CheckCounter();
	return trust;
}

Frequency
GetCounterFrequency(void)
{
	return ChooseFrequency(&facts.cpu, calibration.rate);
}

TickScale
GetCounterScale(void)
{
	return scale;
}

void
BeginTickSpan(TickSpan *span)
{
	span->start_ticks = ReadCounter();
	if (CheckIsDue(span->start_ticks))
	{
		CheckCounter();
		span->start_ticks = checkpoint.system.ticks;
	}
	span->checkpoint = checkpoint.system;
	span->faults = health.faults;
}

/*
 * Measures a span that contains a checkpoint by its own ratio of time to ticks,
 * so that neither calibration error nor NTP shows in the result.
 */
SpanLength
EndTickSpan(const TickSpan *span)
{
	int64_t end_ticks = ReadCounter();
	int64_t ticks = TicksBetween(span->start_ticks, end_ticks);
	int64_t ns;

	if (ticks <= 0 || CheckIsDue(end_ticks) || health.abandoned)
		CheckCounter();
	if (health.faults == span->faults && !health.abandoned)
	{
		bool has_checkpoint = checkpoint.system.ns != span->checkpoint.ns;
		TickScale own = has_checkpoint ? ScaleBetween(&span->checkpoint, &checkpoint.system) : scale;

		ticks = ticks > 0 ? ticks : 0;
		return (SpanLength){end_ticks, ticks, own, TicksToNs(ticks, own), true};
	}

	AbandonCounter(NULL);
	ns = ReadSystemClock() - span->checkpoint.ns -
		TicksToNs(TicksBetween(span->checkpoint.ticks, span->start_ticks), scale);
	ns = ns > 0 ? ns : 0;
	return (SpanLength){end_ticks, (int64_t) ((double) ns * (double) SCALE_NS / (double) scale), scale, ns, false};
}
