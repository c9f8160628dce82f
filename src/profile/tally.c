/*
 * tally.c
 *	  Fits estimates between exact times, and finds self times that add up.
 *
 * By chance a hot node's estimate may exceed the exact time of its caller, or
 * fall short of the exact time of its callees. Going up the call tree we find
 * the least that each node can have taken; going down we shrink callees'
 * estimates until they fit their caller. Exact totals are never changed.
 */
#include "postgres.h"

#include <math.h>

#include "clock/calibrate.h"
#include "profile/tally.h"

/* Is all of its time within one caller? If not, it is a tree of its own, and its callers have "pulled" it. */
static bool
HasOneCaller(const Tally *tallies, int32 i)
{
	return tallies[i].caller < i && tallies[i].handed_on.ticks == 0 && tallies[i].handed_on.sampled == 0;
}

static int64
TicksSoFar(const Tally *tally, const RunLength *run)
{
	return tally->total.ticks + (tally->since ? TicksBetween(tally->since, run->now) : 0);
}

/* Notes what each node has to make room for, besides the callees that are its alone. */
static void
BeginTimes(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	for (int32 i = 0; i < count; i++)
		times[i] = (Times){
			.exact = (double) (ExactNs(TicksSoFar(&tallies[i], run), run) + tallies[i].core_ns),
			.needed = (double) (ExactNs(tallies[i].pulled.ticks, run) + tallies[i].aside_ns),
			.wanted = (double) tallies[i].pulled.sampled,
			.workers_self = (double) tallies[i].workers_ns,
		};
	times[0].exact = (double) run->ns;

	for (int32 i = 1; i < count; i++)
	{
		const Tally *tally = &tallies[i];
		Times *caller = &times[tally->caller];

		caller->workers_self -= (double) tally->workers_ns;
		if (HasOneCaller(tallies, i))
			continue;
		caller->needed += (double) (ExactNs(TicksSoFar(tally, run) - tally->handed_on.ticks, run) + tally->core_ns);
		caller->wanted += (double) (tally->total.sampled - tally->handed_on.sampled);
	}
}

static void
FindLeast(const Tally *tallies, int32 count, Times *times)
{
	for (int32 i = count - 1; i > 0; i--)
	{
		Times *own = &times[i];

		own->least = tallies[i].estimated ? Max(own->exact, own->needed) : own->exact;
		own->guess = Max(own->least, own->exact + (double) tallies[i].total.sampled);
		if (HasOneCaller(tallies, i))
		{
			times[tallies[i].caller].needed += own->least;
			times[tallies[i].caller].wanted += own->guess - own->least;
		}
	}
}

static void
FitIntoCallers(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	for (int32 i = 0; i < count; i++)
	{
		const Tally *tally = &tallies[i];
		const Times *caller = &times[tally->caller];
		Times *own = &times[i];
		double room;
		double granted;

		if (i > 0 && HasOneCaller(tallies, i))
			own->total = Min(caller->total, own->least + (own->guess - own->least) * caller->share);
		else
			own->total = Min((double) run->ns, own->guess);
		own->total = Max(own->total, own->exact);

		own->startup = (double) Min(ExactNs(tally->startup.ticks, run), ExactNs(tally->total.ticks, run));
		if (tally->startup.sampled > 0)
			own->startup +=
				(double) tally->startup.sampled * Min(1, (own->total - own->exact) / (double) tally->total.sampled);

		room = Max(own->total - own->needed, 0);
		granted = Min(own->wanted, i > 0 ? room : Max(room - run->hooks_ns, 0));
		own->share = own->wanted > granted ? granted / own->wanted : 1;
		own->self = room - granted;
		own->workers_self = Max(own->workers_self, 0);
	}
}

/* A self time is an estimate if the node's total is, or a callee's. Even one that no tick saw may have a tick's worth.
 */
static void
FindVariance(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	for (int32 i = 1; i < count; i++)
		if (tallies[i].estimated || tallies[i].workers_estimated)
			times[i].variance = times[tallies[i].caller].variance = 1;

	for (int32 i = 0; i < count; i++)
	{
		Times *own = &times[i];
		double rest = 1 - Min(own->self / (double) Max(run->ns, 1), 1);

		if (own->variance > 0 || tallies[i].pulled.sampled > 0)
			own->variance = run->sample_ns * (own->self * rest + own->workers_self + run->sample_ns);
	}
}

/*
 * A subplan with several callers, or clocks that differ by a hair, leave a
 * remainder. The estimates take it up if they can, and otherwise all times do.
 */
static void
MakeSelfTimesAddUp(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	double remainder = (double) run->ns;
	double all = 0;
	double estimates = 0;
	bool estimates_suffice;

	for (int32 i = 0; i < count; i++)
	{
		remainder -= times[i].self + (double) tallies[i].aside_ns;
		all += times[i].self;
		estimates += times[i].variance > 0 ? times[i].self : 0;
	}
	if (fabs(remainder) < 1 || all <= 0)
		return;

	estimates_suffice = estimates > fabs(remainder);
	for (int32 i = 0; i < count; i++)
		if (!estimates_suffice || times[i].variance > 0)
			times[i].self *= Max(1 + remainder / (estimates_suffice ? estimates : all), 0);
}

/*
 * Most runs are short and exact, and a self time is then a plain difference.
 * Returns false if that is not all there is to it.
 */
static bool
SettleExactTimes(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	times[0].self = (double) (run->ns - tallies[0].aside_ns);
	times[0].variance = 0;
	for (int32 i = 1; i < count; i++)
	{
		const Tally *tally = &tallies[i];
		int64 own = ExactNs(tally->total.ticks, run);

		if (tally->since != 0 || tally->workers_ns != 0 || !HasOneCaller(tallies, i))
			return false;
		times[i].total = (double) (own + tally->core_ns);
		times[i].startup = (double) Min(ExactNs(tally->startup.ticks, run), own);
		times[i].self = times[i].total - (double) tally->aside_ns;
		times[i].variance = 0;
		times[tally->caller].self -= times[i].total;
	}
	for (int32 i = 0; i < count; i++)
		if (times[i].self < 0)
			return false;
	return true;
}

/* Changes nothing but "times", so it serves a run that has ended, has failed, or goes on. */
void
SettleTimes(const Tally *tallies, int32 count, const RunLength *run, Times *times)
{
	if (run->sample_ns == 0 && SettleExactTimes(tallies, count, run, times))
		return;
	BeginTimes(tallies, count, run, times);
	FindLeast(tallies, count, times);
	FitIntoCallers(tallies, count, run, times);
	if (run->sample_ns > 0)
		FindVariance(tallies, count, run, times);
	MakeSelfTimesAddUp(tallies, count, run, times);
}
