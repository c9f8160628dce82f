/*
 * check.c
 *	  Calibrates the cycle counter on first use, and checks it at both ends of everything that it times.
 *
 * A checkpoint reads the counter together with two clocks. RAW_CLOCK, which NTP leaves alone, shows whether the counter
 * has jumped or changed its rate; we call that a fault. SYSTEM_CLOCK gives the scale for converting ticks, so that our
 * times agree with core's, which come from that clock.
 *
 * A fault between measurements only leads to a new calibration. After a fault during a measurement (a TickSpan), or
 * after MAX_FAULTS faults, this process stops using the counter.
 */
#include <math.h>

#include "clock/clock.h"
#include "clock/counter.h"

/* A new checkpoint is due this long after the last, so that short queries rarely pay for one. See CheckIsDue. */
#define CHECKPOINT_NS ONE_MILLISECOND

/* older_point is replaced once it is this old. */
#define OLDER_POINT_NS ONE_SECOND

/* The rate between two checkpoints is used for conversion only if its relative error is at most this. */
#define RATIO_ERROR 0.001

/* The counter is abandoned after this many faults, even if none of them affected a measurement. */
#define MAX_FAULTS 3

typedef struct Checkpoint
{
	ClockPoint raw;
	ClockPoint system;
	int64_t coarse_ns; /* COARSE_CLOCK, which is cheap to read and advances only at each scheduler tick */
} Checkpoint;

static ClockFacts facts;
static bool have_cpu_facts;
static bool have_kernel_facts;
static bool calibrated;

static Trust trust;
static Calibration calibration;
static CounterHealth health;
static Checkpoint checkpoint;	  /* the latest */
static ClockPoint older_point;	  /* an earlier checkpoint's RAW_CLOCK point; see CheckCounter */
static uint64_t checkpoint_ticks; /* CHECKPOINT_NS in ticks */
static TickScale scale;			  /* converts ticks to SYSTEM_CLOCK, at its recent rate */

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

/* Calibrates and judges the counter anew. If that finds no rate, the old scale stays, for measurements in progress. */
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
	older_point = checkpoint.raw;
}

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

/*
 * Counts a fault in which the counter ran ahead by excess_ns (or behind, if that is negative), and recalibrates.
 * Comparing the new rate with the old tells a change of rate from a jump.
 */
static void
HandleFault(double excess_ns)
{
	CounterRate before = calibration.rate;

	/* The kernel may have noticed the fault too, and switched to another clock source. */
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

/*
 * Returns the scale between two points on SYSTEM_CLOCK, or the current scale if they are too close to give a good one.
 */
static TickScale
ScaleBetween(const ClockPoint *from, const ClockPoint *to)
{
	CounterRate rate = RateBetween(from, to);

	return rate.error <= RATIO_ERROR ? MakeScale(ONE_SECOND, rate.hz) : scale;
}

/*
 * Returns by how many nanoseconds the counter ran ahead of RAW_CLOCK between "from" and the latest checkpoint. The
 * result is negative if the counter fell behind, and zero if the difference is within tolerance.
 */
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

/*
 * Takes a checkpoint, and handles a fault if the counter is not where the calibrated rate predicts. Otherwise uses the
 * checkpoint to improve the rate and the scale.
 */
static void
CheckCounter(void)
{
	Checkpoint last = checkpoint;
	double excess_ns;
	CounterRate refined;

	TakeCheckpoint();
	if (health.abandoned)
		return;

	/*
	 * ExcessSince tolerates more over a longer time, so a small jump shows only against the last checkpoint. A small
	 * change of rate needs time to add up, so we compare with older_point too.
	 */
	if ((excess_ns = ExcessSince(&last.raw)) != 0 || (excess_ns = ExcessSince(&older_point)) != 0)
	{
		HandleFault(excess_ns);
		return;
	}
	if (checkpoint.raw.ns - older_point.ns >= OLDER_POINT_NS)
		older_point = checkpoint.raw;

	/* A jump too small to be a fault must not distort the rate or the scale, so a new rate must agree with the old. */
	refined = RateBetween(&calibration.origin, &checkpoint.raw);
	if (refined.error < calibration.rate.error && RatesAgree(refined, calibration.rate, 0))
		calibration.rate = refined;
	if (RatesAgree(RateBetween(&last.raw, &checkpoint.raw), calibration.rate, RAW_CLOCK_DRIFT))
		scale = ScaleBetween(&last.system, &checkpoint.system);
}

/*
 * Is a checkpoint due? The comparison of ticks is unsigned, so it also catches a counter that jumped backwards. A
 * counter that has slowed or stopped would put the checkpoint off, so one is also due whenever COARSE_CLOCK has moved.
 */
static bool
CheckIsDue(int64_t ticks)
{
	return (uint64_t) TicksBetween(checkpoint.system.ticks, ticks) >= checkpoint_ticks ||
		ReadPosixClock(COARSE_CLOCK) != checkpoint.coarse_ns;
}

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
 * A span during which a checkpoint was taken is converted by its own ratio of SYSTEM_CLOCK time to ticks, so that
 * neither calibration error nor NTP shows in the result.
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

	/* The counter cannot be believed, so measure the span by SYSTEM_CLOCK, from the checkpoint before its start. */
	AbandonCounter(NULL);
	ns = ReadSystemClock() - span->checkpoint.ns -
		TicksToNs(TicksBetween(span->checkpoint.ticks, span->start_ticks), scale);
	ns = ns > 0 ? ns : 0;
	return (SpanLength){end_ticks, (int64_t) ((double) ns * (double) SCALE_NS / (double) scale), scale, ns, false};
}
