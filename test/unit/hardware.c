/*
 * hardware.c
 *	  The real counter and clocks of whatever this runs on, and an HPET in a file.
 */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "clock/counter.h"
#include "clock/diagnose.h"
#include "clock/clock.h"
#include "tap.h"

/* Returns how often a signal cut the sleep short. */
static int
Sleep(long ms)
{
	struct timespec left = {0, ms * ONE_MILLISECOND};
	int interruptions = 0;

	while (nanosleep(&left, &left) != 0)
		interruptions++;
	return interruptions;
}

static void
TestCounter(void)
{
	const char *obstacle = PrepareCounter(COUNTER_DOUBTED, false);
	int64_t before = ReadSystemClock();
	TickSpan span;
	SpanLength length;

#if defined(COUNTER_X86_64) || defined(COUNTER_ARM64)
	CHECK(GetCpuFacts()->has_counter);
	CHECK((obstacle == NULL) == GetCpuFacts()->invariant);
#else
	CHECK(!GetCpuFacts()->has_counter && obstacle != NULL);
#endif
	if (obstacle)
		return;

	BeginTickSpan(&span);
	Sleep(100);
	length = EndTickSpan(&span);
	CHECK(length.is_reliable && length.ns >= 99900000 &&
		(double) length.ns <= (double) (ReadSystemClock() - before) * 1.001);
}

/* Each precise clock must see a sleep as at least that long, and no longer than the system clock does. */
static void
TestClocks(void)
{
	for (ClockKind kind = 0; kind < KIND_hpet; kind++)
	{
		Clock clock;
		int64_t before, start, ns;

		if (OpenClock(&clock, kind).full)
		{
			CHECK_FOR(ClockName(kind), kind == KIND_tsc || kind == KIND_tsc_ordered);
			continue;
		}
		before = ReadSystemClock();
		start = ReadClock(&clock);
		Sleep(50);
		ns = TicksToNs(ReadClock(&clock) - start, clock.scale);
		if (kind == KIND_coarse)
			CHECK(ns > 0);
		else
			CHECK_FOR(ClockName(kind), ns > 45000000 && (double) ns < (double) (ReadSystemClock() - before) * 1.1);
	}
}

static void
Poke(int fd, off_t offset, uint64_t value)
{
	if (pwrite(fd, &value, sizeof(value), offset) != sizeof(value))
		abort();
}

static void
TestHpet(void)
{
	char path[] = "/tmp/pg_tsc_instr_hpet.XXXXXX";
	int fd = mkstemp(path);
	const uint64_t period = UINT64_C(69841279) << 32;
	Hpet hpet;
	int64_t start;

	CHECK(OpenHpet(&hpet, path) == HPET_UNMAPPABLE);
	Poke(fd, 1016, 0);
	CHECK(OpenHpet(&hpet, path) == HPET_INVALID && hpet.registers == NULL);

	Poke(fd, 0, period | 1 << 13);
	Poke(fd, 0xF0, UINT64_C(0x500000007));
	CHECK(OpenHpet(&hpet, path) == HPET_OK && ReadHpet(&hpet) == INT64_C(0x500000007));
	CHECK(Near((double) TicksToNs(14318180, hpet.scale), ONE_SECOND, 100));
	CloseHpet(&hpet);

	/* A 32-bit counter, with rubbish above it, through two wraps and a step back. */
	Poke(fd, 0, period);
	Poke(fd, 0xF0, UINT64_C(0xAAFFFFFFF0));
	CHECK(OpenHpet(&hpet, path) == HPET_OK);
	start = ReadHpet(&hpet);
	for (int64_t step = 1; step <= 6; step++)
	{
		Poke(fd, 0xF0, (uint32_t) (0xFFFFFFF0 + step * 0x40000000));
		CHECK(ReadHpet(&hpet) - start == step * 0x40000000);
	}
	Poke(fd, 0xF0, 0x7FFFFFE0);
	CHECK(ReadHpet(&hpet) - start == INT64_C(0x180000000) - 0x10);
	CloseHpet(&hpet);

	close(fd);
	unlink(path);
	CHECK(OpenHpet(&hpet, path) == HPET_ABSENT);
}

int
main(void)
{
	TestCounter();
	TestClocks();
	TestHpet();
	return DoneTesting();
}
